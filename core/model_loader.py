"""Loads and caches every network that the pipelines use: generators, counters, the segmenter and LaMa."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar, cast

import torch
from torch import Tensor, nn

from .. import demo
from ..counters import clip
from ..counters.backbones import Backbone, DinoBackbone, ResNetBackbone
from ..counters.clip_count import DensityCounter, load_clip_count
from ..counters.clip_detector import ClipDetector
from ..counters.color_filter import ColorFilterCounter, get_base_nouns
from ..counters.detection_counter import DetectionCounter
from ..counters.detector import Detector
from ..counters.exemplar_counter import ExemplarCounter, validate_exemplar_boxes
from ..counters.matcher import ExemplarMatcher
from ..counters.naming import ObjectNamer
from ..counters.registry import DETECTORS, load_detector, resolve_detector
from ..counters.segmentation import Segmenter
from ..counters.types import ObjectCounter
from ..counters.verification import VerifyingCounter
from . import lama
from .device import get_best_device, get_half_dtype
from .errors import InvalidInputError, ModelLoadError
from .prompts.morphology import get_head_noun, pluralize_noun
from .sampler_config import SamplerConfig
from .validation import MAX_THRESHOLD, validate_range

if TYPE_CHECKING:
    from .backends.diffusers_backend import DiffusersBackend

ModelT = TypeVar("ModelT")
NetworkModel = ObjectCounter | DensityCounter | Segmenter | ExemplarMatcher | ObjectNamer | lama.LamaInpainter


@dataclass(frozen=True)
class CounterConfig:
    """A counter that is not loaded yet, since the nouns decide what the detector "auto" is."""

    detector: str | None = "auto"  # a name, a hub id or a path; None is `density_counter` alone
    threshold: float = 0.0  # 0 is the detector's default
    density_counter: DensityCounter | None = None
    exemplar_counter: ObjectCounter | None = None  # replaces the detector
    external_detector: Detector | None = None  # one of ComfyUI's, which replaces `detector`

    def __post_init__(self) -> None:
        validate_range("threshold", self.threshold, 0, MAX_THRESHOLD)


@dataclass(frozen=True)
class LossConfig:
    counter: CounterConfig | None = None
    semantic_weight: float = 0.0
    text_matcher: clip.TextMatcher | None = None  # None is the default of `ModelLoader.load_text_matcher`

    def __post_init__(self) -> None:
        validate_range("semantic weight", self.semantic_weight, 0, 100)


def validate_demo_nouns(nouns: Sequence[str]) -> None:
    """Reject nouns that the demo models were not trained on, which no detector and no budget can make up for."""
    for noun in nouns:
        if get_head_noun(noun) not in demo.DEMO_NOUNS:
            known_nouns = ", ".join(map(pluralize_noun, demo.DEMO_NOUNS))
            raise InvalidInputError(
                f'The demo model cannot draw "{noun}". It draws {known_nouns}. For others, use a real model.'
            )


class ModelLoader:
    """Loads a model once, on first use. A subclass for an application overrides the methods up to `use_networks`."""

    max_cached_models: int | None = None  # of each category

    def __init__(self) -> None:
        self.cache: dict[str, dict[str, tuple[float, Any]]] = defaultdict(dict)  # by category, then by source
        self.inpainter_note = ""  # for the user: what went wrong in the last `load_inpainter`

    def get_model_directory(self, hub_id: str) -> Path:
        """Return where the user's copy of a hub model is, or would be."""
        return Path("models") / hub_id.partition("/")[2]

    def get_inpainter_directories(self) -> list[Path]:
        """Return where the user's copy of LaMa may be, in order of priority."""
        return [Path("models") / lama.DIRECTORY_NAME]

    def track_downloads(self) -> AbstractContextManager[object]:
        """Return the context in which models download."""
        return nullcontext()

    def move_network_to_device(self, network: nn.Module) -> None:
        network.to(get_best_device())

    def use_networks(self, model: NetworkModel) -> AbstractContextManager[object]:
        """Return the context in which the networks of `model` may run."""
        return nullcontext()

    def load_counter(
        self,
        config: CounterConfig | None,
        nouns: Sequence[str],
        *,
        is_demo: bool = False,
        in_same_image: bool = True,
        other_nouns: Sequence[str] = (),
    ) -> ObjectCounter:
        """Return a counter that checks colors too. Nouns that it cannot count raise InvalidInputError.

        Args:
            config: None selects the demo's YOLO if `is_demo`, and otherwise the detector "auto".
            is_demo: Whether a demo model generates the images.
            in_same_image: Whether `nouns` appear in one image, so that the counter must distinguish them.
            other_nouns: The prompt's other nouns, which compete with `nouns` for each object.
        """
        if is_demo:
            validate_demo_nouns(nouns)
        config = config or CounterConfig("demo" if is_demo else "auto")
        noun_groups = [nouns] if in_same_image else [[noun] for noun in nouns]
        counter = ColorFilterCounter(
            config.exemplar_counter or self._load_detection_counter(config, noun_groups, other_nouns)
        )
        for group in noun_groups:
            counter.validate_nouns(group)
        return counter

    def load_detector(self, name: str, noun_groups: Sequence[Sequence[str]] = ()) -> Detector:
        """Load a detector by name, hub id or path. For "auto", `noun_groups` decide which."""
        spec = resolve_detector(name, noun_groups)
        options = {}
        if spec in DETECTORS.values():
            options["manual_download_directory"] = self.get_model_directory(spec.source)
            spec = replace(spec, source=self._find_source(spec.source))
        detector = self._load_on_device("detector", spec.source, lambda: load_detector(spec, **options))
        return ClipDetector(detector, self.load_namer()) if spec.is_class_agnostic else detector

    def load_exemplar_counter(self, image: Tensor, boxes: Tensor) -> ExemplarCounter:
        """Return a counter of what resembles the objects in the xyxy `boxes` [N, 4] of `image`."""
        boxes = validate_exemplar_boxes(boxes, *image.shape[-2:])  # before any download
        return ExemplarCounter(self.load_matcher(DinoBackbone), self.load_matcher(ResNetBackbone), image, boxes)

    def load_segmenter(self) -> Segmenter:
        source = self._find_source(Segmenter.hub_id)
        directory = self.get_model_directory(Segmenter.hub_id)
        return self._load_on_device("segmenter", source, lambda: Segmenter(source, directory))

    def load_inpainter(self) -> lama.LamaInpainter | None:
        """Load LaMa from the user's file, or else from the hub, or return None. This sets `inpainter_note`."""
        problems: list[str] = []
        inpainter = None
        for path in self._find_inpainter_files(problems):
            try:
                inpainter = self._load_on_device("inpainter", str(path), partial(lama.LamaInpainter, path))
                break
            except ModelLoadError as error:
                problems.append(str(error))
        if problems and not inpainter:
            problems.insert(0, "Holes are filled with patches, since LaMa is not available.")
        self.inpainter_note = " ".join(problems)
        return inpainter

    def load_density_counter(self, path: Path) -> DensityCounter:
        """Load CLIP-Count from the checkpoint at `path`."""
        directory = self.get_model_directory(clip.HUB_IDS["ViT-B-16"]).parent
        return self._load_on_device("density", str(path), lambda: DensityCounter(load_clip_count(path, directory)))

    def load_text_matcher(self, model_name: str = "ViT-B-32") -> clip.TextMatcher:
        directory = self.get_model_directory(clip.HUB_IDS[model_name]).parent
        return self._load_on_device("clip", model_name, lambda: clip.TextMatcher(clip.load_clip(model_name, directory)))

    def load_preview_decoder(self, name: str) -> nn.Module | None:
        """Load the TAESD decoder `name` for diffusers on the CPU, or return None, which only slows a search."""
        from .backends import taesd

        with self.track_downloads():
            path = taesd.download_decoder(name)
        return self._load_cached("preview", str(path), lambda: taesd.load_decoder(name, path)) if path else None

    def load_backend(self, model: str, config: SamplerConfig = SamplerConfig(), **options: Any) -> "DiffusersBackend":
        """Return a new DiffusersBackend, with the keyword arguments `options`, on the cached pipeline of `model`.

        `model` is a built-in model, a hub id, a diffusers directory or a checkpoint file.
        """
        from .backends.diffusers_backend import DiffusersBackend
        from .backends.diffusers_loader import load_pipeline, move_pipeline_to_device
        from .backends.taesd import is_tiny_vae

        def load_networks() -> tuple[Any, nn.Module | None]:
            device = get_best_device()
            pipeline = load_pipeline(model, torch.float32 if model in demo.UNET_DIRECTORIES else get_half_dtype(device))
            decoder_name = "taesdxl" if hasattr(pipeline, "text_encoder_2") else "taesd"
            preview_decoder = None if is_tiny_vae(pipeline.vae) else self.load_preview_decoder(decoder_name)
            move_pipeline_to_device(pipeline, preview_decoder, device)
            return pipeline, preview_decoder

        pipeline, preview_decoder = self._load_cached("pipeline", model, load_networks)
        return DiffusersBackend(pipeline, config, preview_decoder=preview_decoder, model_name=model, **options)

    def _load_detection_counter(
        self, config: CounterConfig, noun_groups: Sequence[Sequence[str]], other_nouns: Sequence[str]
    ) -> DetectionCounter:
        detector = config.external_detector or self.load_detector(config.detector or "auto", noun_groups)
        with torch.inference_mode(False):  # what the detector caches for the nouns may be needed for a gradient
            for nouns in noun_groups:  # reject them before the verifier is downloaded
                detector.get_class_indices(get_base_nouns(nouns))
        if not detector.requires_verifier:
            return DetectionCounter(detector, config.threshold, config.density_counter)
        networks = self.load_matcher(DinoBackbone), self.load_namer()
        return VerifyingCounter(detector, *networks, config.threshold, config.density_counter, other_nouns)

    def load_namer(self) -> ObjectNamer:
        directory = self.get_model_directory(clip.HUB_IDS["ViT-B-32"]).parent
        return self._load_on_device("namer", "ViT-B-32", lambda: ObjectNamer(clip.load_clip("ViT-B-32", directory)))

    def load_matcher(self, backbone_class: type[Backbone]) -> ExemplarMatcher:
        source = self._find_source(backbone_class.hub_id)
        directory = self.get_model_directory(backbone_class.hub_id)

        def create_matcher() -> ExemplarMatcher:
            backbone = backbone_class(source, directory)
            self.move_network_to_device(backbone.network)
            return ExemplarMatcher(backbone)

        return self._load_cached("matcher", source, create_matcher)

    def _find_inpainter_files(self, problems: list[str]) -> Iterator[Path]:
        """Yield the user's LaMa files, and then download one. A failed download is appended to `problems`."""
        directories = self.get_inpainter_directories()
        for directory in directories:
            yield from lama.select_lama_files(directory.rglob("*"))
        if repository := lama.get_repository():
            with self.track_downloads():
                path = lama.download_lama(repository)
            if path:
                yield path
            else:
                url = f"https://huggingface.co/{repository}"
                problems.append(f"Cannot download {lama.FILE_NAME} from {url}. Put that file in {directories[0]}.")

    def _find_source(self, hub_id: str) -> str:
        """Return the user's copy of a hub model, or `hub_id` if there is none."""
        directory = self.get_model_directory(hub_id)
        return str(directory) if directory.is_dir() else hub_id

    def _load_on_device(self, category: str, source: str, load_model: Callable[[], ModelT]) -> ModelT:
        """Call `_load_cached` for a model with a `network`, and move that to its device."""

        def load_and_move_model() -> Any:
            model: Any = load_model()
            self.move_network_to_device(model.network)
            return model

        return self._load_cached(category, source, load_and_move_model)

    def _load_cached(self, category: str, source: str, load_model: Callable[[], ModelT]) -> ModelT:
        """Return the model of `source`, and call `load_model` only if it is not cached or its file has changed."""
        models = self.cache[category]
        modified_time = Path(source).stat().st_mtime if Path(source).exists() else 0
        cached_time, model = models.pop(source, (None, None))
        if cached_time != modified_time:
            with torch.inference_mode(False), self.track_downloads():  # inference tensors would allow no gradient
                model = load_model()
        models[source] = (modified_time, model)
        if self.max_cached_models and len(models) > self.max_cached_models:
            del models[next(iter(models))]  # the least recently used
        return cast(ModelT, model)
