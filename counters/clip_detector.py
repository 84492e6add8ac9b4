"""The detector "clip", for any noun: a COCO detector finds objects whatever their class, and CLIP names them."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn
from torchvision.ops import nms

from ..core.errors import InvalidInputError
from .boxes import NMS_IOU_THRESHOLD
from .calibration import IDENTITY_CALIBRATION, LOW_THRESHOLD
from .detector import OBJECTNESS_CLASS_COUNT, Detector
from .labels import COCO_LABELS, find_label, is_synonym
from .naming import ObjectNamer, compute_class_margins

MAX_NAMED_BOX_COUNT = 48  # in a single pass; the verifier has no such limit


class ClipDetector(Detector):
    name = "clip"
    calibration = IDENTITY_CALIBRATION
    activation_bytes = 2 * 2**30

    def __init__(self, box_detector: Detector, namer: ObjectNamer) -> None:
        self.box_detector = box_detector
        self.namer = namer
        self.network = box_detector.network

    @property
    def networks(self) -> list[nn.Module]:
        return [self.network, self.namer.network]

    def get_class_indices(self, nouns: Sequence[str]) -> list[list[int]]:
        for index, noun in enumerate(nouns):
            if synonym := next((other for other in nouns[:index] if is_synonym(noun, other)), None):
                raise InvalidInputError(f'"{synonym}" and "{noun}" are the same class. Give one total.')
        return [[index] for index in range(len(nouns))]

    def get_box_source(self, nouns: Sequence[str]) -> tuple[Detector, list[str]]:
        return self.box_detector, [noun for noun in nouns if is_synonym(noun, find_label(noun, COCO_LABELS) or "")]

    def predict_boxes(self, images: Tensor, nouns: Sequence[str], input_scale: float) -> tuple[Tensor, Tensor]:
        boxes, class_scores = self.box_detector.predict_boxes(images, nouns, input_scale)
        objectness = class_scores.topk(OBJECTNESS_CLASS_COUNT).values.sum(-1).cpu()
        classes = [self.namer.embed_classes(noun, nouns) for noun in nouns]
        scores = torch.zeros(*objectness.shape, len(nouns))
        for index, image_boxes in enumerate(boxes.detach().cpu().nan_to_num(0)):
            rows = nms(image_boxes, objectness[index].detach(), NMS_IOU_THRESHOLD)[:MAX_NAMED_BOX_COUNT]
            rows = rows[~(objectness[index, rows] < LOW_THRESHOLD * objectness[index].max())]
            embeddings = self.namer.embed_crops(images[index, None], image_boxes[rows])
            margins = torch.stack([compute_class_margins(embeddings, entry) for entry in classes], 1)
            scores[index, rows] = objectness[index, rows, None] * margins.sigmoid()
        return boxes, scores
