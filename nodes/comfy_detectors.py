"""ComfyUI's built-in SAM 3 and RT-DETR as detectors, and the choice of a detector for Host Counter's inputs.

Their networks are called directly, with the same preprocessing as in their nodes. The nodes load their model on every
call, which could unload the diffusion model in the middle of a search.
"""

from collections.abc import Iterator, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from comfy import model_management
from comfy.ldm.rt_detr.rtdetr_v4 import COCO_CLASSES
from torch import Tensor, nn

from ..core.errors import InvalidInputError
from ..core.prompts.morphology import get_lemma
from ..counters.calibration import SIGMOID_CALIBRATION
from ..counters.detector import Detector, FixedClassDetector
from ..counters.types import Detections, MaskLogits
from .wevisone_detector import WeVisOneDetector, is_wevisone

RT_DETR_INPUT_SIZE = 640
SAM3_INPUT_SIZE = 1008
SAM3_SYNTAX_TO_SPACES = str.maketrans(",:()", "    ")  # these characters are syntax to its tokenizer


class ComfyDetector(Detector):
    # Meta's Sam3Processor counts at 0.5, and transformers drops SAM 3's boxes below 0.3: the same as for RT-DETR.
    calibration = SIGMOID_CALIBRATION
    is_scalable = False
    activation_bytes = 2**30

    def __init__(self, model: Any) -> None:
        self.model = model
        self.network = model.model.diffusion_model
        self.external_models = [model]

    @property
    def networks(self) -> list[nn.Module]:
        return []  # ComfyUI loads `network` through `external_models`

    @property
    def device(self) -> torch.device:
        return self.model.load_device

    def _preprocess_images(self, images: Tensor, size: int) -> Tensor:
        resized_images = F.interpolate(images.detach(), (size, size), mode="bilinear")
        return resized_images.to(self.device, self.model.model.get_dtype())


def _get_box_scale(images: Tensor) -> Tensor:
    """Return [W, H, W, H], which converts normalized xyxy boxes to pixels of `images` [B, 3, H, W]."""
    height, width = images.shape[-2:]
    return images.new_tensor([width, height, width, height])


class RtDetrDetector(FixedClassDetector, ComfyDetector):
    name = "RT-DETR"

    def __init__(self, model: Any) -> None:
        super().__init__(model)
        self.labels = dict(enumerate(COCO_CLASSES))

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        with torch.inference_mode():  # normalized boxes, because float16 cannot hold a large image's coordinates
            outputs = self.network(self._preprocess_images(images, RT_DETR_INPUT_SIZE), (1, 1))
        boxes, scores, labels = (
            torch.stack([output[key] for output in outputs]) for key in ("boxes", "scores", "labels")
        )
        return boxes.float() * _get_box_scale(images), scores.float()[..., None] * F.one_hot(labels, len(self.labels))


class Sam3Detector(ComfyDetector):
    name = "SAM 3"
    activation_bytes = 2 * 2**30
    is_authoritative = True

    def __init__(self, model: Any, clip: Any) -> None:
        super().__init__(model)
        self.clip = clip
        self._encoded_nouns: dict[str, tuple[Tensor, Tensor]] = {}  # the embeddings and the attention mask

    def get_class_indices(self, nouns: Sequence[str]) -> list[list[int]]:
        """Return one class per noun. Also run the text encoder, since a counter calls this before other models load."""
        self._encode_nouns(nouns)
        return [[index] for index in range(len(nouns))]

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        boxes = []
        scores = []
        for image in images:
            noun_boxes, noun_scores = zip(
                *((entry.boxes, entry.scores[:, None]) for entry in self._detect_nouns(image[None], nouns)), strict=True
            )
            boxes.append(torch.cat(noun_boxes))
            scores.append(torch.block_diag(*noun_scores))
        return torch.stack(boxes), torch.stack(scores)

    def segment_objects(self, image: Tensor, noun: str) -> Detections | None:
        return next(self._detect_nouns(image.to(self.device), [noun]))

    @torch.inference_mode()
    def _encode_nouns(self, nouns: Sequence[str]) -> None:
        for noun in set(nouns) - set(self._encoded_nouns):
            tokens = self.clip.tokenize(get_lemma(noun).translate(SAM3_SYNTAX_TO_SPACES))
            ((embeddings, options),) = self.clip.encode_from_tokens_scheduled(tokens)
            self._encoded_nouns[noun] = embeddings, options["attention_mask"]

    def _detect_nouns(self, image: Tensor, nouns: Sequence[str]) -> Iterator[Detections]:
        """Yield the proposals for each noun in `image` [1, 3, H, W], from one pass of the backbone.

        This is `SAM3Detector.forward` in two parts. Its public `forward_from_trunk` drops the presence logit.
        """
        self._encode_nouns(nouns)
        detector: Any = self.network.detector
        pixels = self._preprocess_images(image, SAM3_INPUT_SIZE)
        with torch.inference_mode():
            features, positions, _, _ = detector.backbone["vision_backbone"](pixels)
        box_scale = _get_box_scale(image)
        image_box = box_scale * box_scale.new_tensor([0, 0, 1, 1])
        for noun in nouns:
            model_management.throw_exception_if_processing_interrupted()
            embeddings, attention_mask = self._encoded_nouns[noun]
            with torch.inference_mode():
                text_features = detector.backbone["language_backbone"]["resizer"](embeddings.to(pixels))
                boxes, logits, mask_logits, decoder_output = detector._detect(
                    features, positions, text_features, attention_mask.to(pixels.device).bool()
                )
            # A box's logit assumes that the noun is in the image, and the presence logit says whether it is.
            yield Detections(
                boxes=boxes[0].float() * box_scale,
                scores=logits[0].float().sigmoid() * decoder_output["presence"][0].float().sigmoid(),
                masks=[MaskLogits(image_box, entry) for entry in mask_logits[0]],
            )


def create_comfy_detector(model: Any, clip: Any) -> Detector:
    """Return the detector for a MODEL and a CLIP, either of which may be None."""
    if is_wevisone(clip):
        if model is not None:
            raise InvalidInputError("`clip` is WeVisOne-VL, which counts by itself. Disconnect `model`.")
        return WeVisOneDetector(clip)
    if model is None:
        actual = "Nothing is connected" if clip is None else f"`clip` is a {type(clip.cond_stage_model).__name__}"
        raise InvalidInputError(
            f"{actual}. Connect WeVisOne-VL from Load CLIP to `clip`, or SAM 3 or RT-DETR to `model`."
        )
    family = model.model.model_config.unet_config.get("image_model", "")
    if family == "RT_DETR_v4":
        return RtDetrDetector(model)
    if family not in ("SAM3", "SAM31"):
        raise InvalidInputError(
            f"`model` is a {type(model.model).__name__}. Connect SAM 3 from Load Checkpoint, or RT-DETR from Load "
            "Diffusion Model."
        )
    if "SAM3" not in type(getattr(clip, "cond_stage_model", None)).__name__:
        raise InvalidInputError(
            "SAM 3 needs its text encoder. Connect `clip` from the same Load Checkpoint as `model`."
        )
    return Sam3Detector(model, clip)
