"""The base class of all detectors. To add one, subclass it and list its loader in `registry.DETECTORS`."""

from abc import ABC, abstractmethod
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, nn

from .calibration import ScoreCalibration
from .labels import find_class_indices
from .tta import View
from .types import Detections

VIEWS_PER_BATCH = 4  # for a scalable detector
OBJECTNESS_CLASS_COUNT = 4  # a detector spreads the score of an unfamiliar object over several classes


@dataclass(frozen=True)
class DetectorOutput:
    """All Q proposals of one pass, with raw scores and before any threshold."""

    boxes: Tensor  # [B, Q, 4]
    scores: Tensor  # [B, Q, nouns] in 0..1, differentiable in the image
    objectness: Tensor  # [B, Q]: the score for being an object of any class


class Detector(ABC):
    name: str
    network: nn.Module
    calibration: ScoreCalibration
    activation_bytes: float  # approximate memory of one pass with gradients
    external_models: Sequence[Any] = ()  # ComfyUI ModelPatchers that must be loaded while it runs
    is_scalable = True  # it takes any input size, so a small view costs less than a large one
    requires_verifier = True
    is_authoritative = False  # it is more accurate than the verifier, which then only rates the count of one pass
    has_scores = True  # if false, a box scores 1, or less if the answer is incomplete
    can_run_during_sampling = True

    @property
    def networks(self) -> list[nn.Module]:
        """The networks that the caller places on the GPU."""
        return [self.network]

    @property
    def device(self) -> torch.device:
        return next(self.network.parameters()).device

    @abstractmethod
    def get_class_indices(self, nouns: Sequence[str]) -> list[list[int]]:
        """Return the output classes of each noun. Raises InvalidInputError for a noun that it cannot count."""

    @abstractmethod
    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        """Return boxes [B, Q, 4] and raw scores [B, Q, classes] for `images` [B, 3, H, W] on `self.device`."""

    def get_label(self, noun: str) -> str:
        """Return the name of the class that is counted for `noun`."""
        return noun

    def get_box_source(self, nouns: Sequence[str]) -> tuple["Detector", list[str]]:
        """Return the detector whose boxes the verifier takes, and those of `nouns` that it has a class for."""
        return self, list(nouns)

    def resize_view(self, image: Tensor, input_scale: float) -> Tensor:
        """Optionally resize `image` to the network's input size, so that more views fit in one batch."""
        return image

    def segment_objects(self, image: Tensor, noun: str) -> Detections | None:
        """Return all proposals for `noun` with their masks and raw scores, or None if the network has no masks."""
        return None

    def detect_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float = 1.0) -> DetectorOutput:
        """Run one pass. `input_scale` multiplies the input size of a scalable detector."""
        boxes, scores = self.predict_boxes(images.to(self.device), nouns, input_scale)
        columns = [scores[..., indices].amax(-1, keepdim=True) for indices in self.get_class_indices(nouns)]
        noun_scores = torch.cat([scores[..., :0], *columns], dim=-1)
        objectness = scores.detach().topk(min(OBJECTNESS_CLASS_COUNT, scores.shape[-1])).values.sum(-1).clamp(max=1)
        # Post-processing is small and has many branches, and not every device has an NMS kernel.
        return DetectorOutput(boxes.detach().float().cpu(), noun_scores.float().cpu(), objectness.float().cpu())

    def detect_in_views(self, views: Sequence[View], nouns: Sequence[str]) -> list[DetectorOutput]:
        """Return one output per view, without a batch axis, and with boxes in the source image's pixels."""
        images = [self.resize_view(view.image, view.input_scale) for view in views]
        indices_by_size = defaultdict(list)
        for index, view in enumerate(views):
            indices_by_size[images[index].shape, view.input_scale].append(index)
        outputs = {}
        for (shape, input_scale), indices in indices_by_size.items():
            for batch_indices in torch.tensor(indices).split(VIEWS_PER_BATCH if self.is_scalable else 1):
                batch = [images[index] for index in batch_indices]  # a single image skips the copy in `cat`
                output = self.detect_boxes(torch.cat(batch) if len(batch) > 1 else batch[0], nouns, input_scale)
                for row, index in enumerate(batch_indices.tolist()):
                    scale = torch.tensor(views[index].image.shape[:1:-1]) / torch.tensor(shape[:1:-1])
                    boxes = views[index].restore_boxes(output.boxes[row] * scale.repeat(2))
                    outputs[index] = DetectorOutput(boxes, output.scores[row], output.objectness[row])
        return [outputs[index] for index in range(len(views))]


class FixedClassDetector(Detector):
    """A detector that knows only the classes that it was trained on."""

    labels: dict[int, str]

    def get_class_indices(self, nouns: Sequence[str]) -> list[list[int]]:
        return find_class_indices(nouns, self.labels, self.name)

    def get_label(self, noun: str) -> str:
        return self.labels[self.get_class_indices([noun])[0][0]]
