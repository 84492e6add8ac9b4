"""What the benchmarks share: the models that the options select, resumable records on disk, and their statistics."""

import base64
import hashlib
import io
import json
from argparse import Namespace
from collections.abc import Callable, Iterable, Sequence
from contextlib import suppress
from functools import cached_property, partial
from pathlib import Path
from statistics import fmean
from typing import TYPE_CHECKING, Any

import torch
from PIL import Image
from torch import Tensor
from tqdm import tqdm

from ... import demo
from ...core.device import gather_shards, get_shard
from ...core.errors import InvalidInputError
from ...core.file_io import ensure_writable, write_atomic
from ...core.image_io.tensors import encode_png, to_pil
from ...core.model_loader import LossConfig, ModelLoader
from ...core.pipelines.configs import TOKEN_METHODS
from ...core.search.loss import load_loss
from ...core.validation import validate_range
from ...core.visualization import STATUS_COLORS, TEXT_COLOR, add_caption
from ...counters.detection_counter import DetectionCounter
from ...counters.detector import Detector
from ...counters.types import CountStatus, ObjectCounter
from ..arguments import get_loss_config, get_sampler_config
from .evaluators import DemoEvaluator, DetectorEvaluator

if TYPE_CHECKING:
    from ...core.backends.diffusers_backend import DiffusersBackend

MAX_CASES = 100_000
YOLOS_EVALUATION_THRESHOLD = 0.4  # as in the papers' code
Record = dict[str, Any]


class BenchmarkContext:
    """The options of one run. Each model loads on first use, so that invalid input fails before any does."""

    def __init__(self, options: Namespace, loader: ModelLoader) -> None:
        self.options = options
        self.loader = loader
        self.is_demo = options.model in demo.UNET_DIRECTORIES
        # A run with a token method, or with only their baselines, takes a model of unknown type for SDXL-Turbo.
        methods = set(vars(options).get("methods", ()))
        has_token_method = options.benchmark in ("domains", "speed") or not methods.isdisjoint(TOKEN_METHODS)
        self.is_token_search = has_token_method or (bool(methods) and methods.isdisjoint({"sampler", "arrange"}))
        config = get_sampler_config(options)
        self.sampler_config = config.resolve_defaults(Path(options.model).name, is_token_search=self.is_token_search)
        if has_token_method:
            self.sampler_config.validate_for_tokens()
            if options.sampler:
                raise InvalidInputError(f'--sampler {options.sampler} is for the method "sampler", not for tokens.')

    def get_case_count(self, min_count: int = 0) -> int:
        validate_range("--cases", self.options.cases, min_count, MAX_CASES)
        return self.options.cases

    @cached_property
    def loss_config(self) -> LossConfig:
        return get_loss_config(self.options)

    @cached_property
    def backend(self) -> "DiffusersBackend":
        """For every pipeline but Count Sampler."""
        return self.loader.load_backend(self.options.model, self.sampler_config, is_token_search=self.is_token_search)

    def load_sampler_backend(self, seed: int) -> "DiffusersBackend":
        """Return a backend for one run of Count Sampler."""
        load_backend = partial(self.loader.load_backend, is_token_search=self.is_token_search, is_count_sampler=True)
        return load_backend(self.options.model, self.sampler_config, seed=seed)

    def load_counter(self, nouns: Sequence[str]) -> ObjectCounter:
        return self.loader.load_counter(self.loss_config.counter, nouns, is_demo=self.is_demo)

    def load_detector(self, nouns: Sequence[str]) -> Detector:
        """Return the detector inside `load_counter(nouns)`."""
        name = self.options.detector
        return self.loader.load_detector("demo" if self.is_demo and name == "auto" else name, [nouns])

    @cached_property
    def evaluator(self) -> DemoEvaluator | DetectorEvaluator:
        if self.options.evaluator != "auto":
            return DetectorEvaluator(DetectionCounter(self.loader.load_detector(self.options.evaluator)))
        if self.is_demo:
            return DemoEvaluator()
        return DetectorEvaluator(DetectionCounter(self.loader.load_detector("yolos"), YOLOS_EVALUATION_THRESHOLD))

    def validate_evaluator(self, noun_groups: Iterable[Sequence[str]]) -> None:
        """Check that the counter and the evaluator both know the nouns, and that they share no weights."""
        for nouns in set(map(tuple, noun_groups)):
            self.load_counter(nouns)
            self.evaluator.validate_nouns(nouns)
            if isinstance(self.evaluator, DetectorEvaluator):
                networks = (self.load_detector(nouns).network, self.evaluator.detector.network)
                pairs = zip(*(network.parameters() for network in networks), strict=False)
                if any(a.ndim > 1 and a.shape == b.shape and a.any() and torch.equal(a, b) for a, b in pairs):
                    raise InvalidInputError("--judge shares weights with the guidance detector. Choose another.")

    def get_fingerprint(self, noun_groups: Iterable[Sequence[str]]) -> str:
        """Return a string that is equal for equal weights and settings of the generator, losses and evaluator."""
        fingerprints = [self.backend.get_fingerprint()] if self.options.model else []
        for nouns in {self.load_detector(nouns): nouns for nouns in noun_groups}.values():  # one group per detector
            fingerprints.append(load_loss(self.loader, self.loss_config, nouns, is_demo=self.is_demo).get_fingerprint())
        return repr((fingerprints, self.evaluator.get_fingerprint()))

    def create_record_directory(self, *settings: object) -> Path:
        """Return the directory for this benchmark's records. `settings` must cover all that changes a record."""
        digest = hashlib.sha256(repr(settings).encode()).hexdigest()[:10]
        directory = self.options.out / f"{self.options.benchmark}_{digest}"
        ensure_writable(directory)
        return directory


def load_record(path: Path, measure_record: Callable[[], Record]) -> Record:
    """Read the record at `path`. If it is missing or truncated, measure and write it first."""
    with suppress(FileNotFoundError, ValueError):
        return json.loads(path.read_bytes())
    write_atomic(path, json.dumps(measure_record()).encode())
    return json.loads(path.read_bytes())


def load_records(jobs: Sequence[tuple[Path, Callable[[], Record]]], unit: str) -> list[Record]:
    """Call `load_record` for every job, sharded over the ranks. `unit` labels the progress bar."""
    return gather_shards([load_record(*job) for job in tqdm(get_shard(jobs), unit=unit, disable=None)])


def encode_thumbnail(image: Tensor, size: int) -> str:
    """Return a PNG in base64, for a record's field `picture`."""
    thumbnail = to_pil(image)
    thumbnail.thumbnail((size, size))
    return base64.b64encode(encode_png(thumbnail)).decode()


def draw_tile(record: Record, caption: str, is_success: bool | None = None) -> Image.Image:
    """Return the record's thumbnail over `caption`, for a contact sheet."""
    color = TEXT_COLOR
    if is_success is not None:
        color = STATUS_COLORS[CountStatus.VERIFIED if is_success else CountStatus.FAILED]
    return add_caption(Image.open(io.BytesIO(base64.b64decode(record["picture"]))), caption, font_size=14, color=color)


def compute_mean(values: Iterable[float]) -> float | None:
    """Return the mean to 4 decimals, or None if `values` is empty."""
    value_list = list(values)
    return round(fmean(value_list), 4) if value_list else None


def compute_absolute_error(counts: Sequence[int], target_counts: Sequence[int]) -> int:
    return sum(abs(count - target_count) for count, target_count in zip(counts, target_counts, strict=True))


def summarize_errors(absolute_errors: Sequence[int]) -> Record:
    mse = compute_mean(error**2 for error in absolute_errors)
    return {"mae": compute_mean(absolute_errors), "rmse": mse and round(mse**0.5, 4)}
