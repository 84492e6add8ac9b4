"""Converts between ComfyUI's BOUNDING_BOX values and xyxy tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from numbers import Real
from typing import Any

import torch
from comfy_api.latest import io
from torch import Tensor

from ..core.errors import InvalidInputError
from .io_types import BoundingBoxType

BOX_KEYS = ("x", "y", "width", "height")
MAX_COORDINATE = 1e9
ELEMENT_GRID_SIZE = 1000  # a layout element's coordinates run from 0 to this, along both edges of the image


@dataclass(frozen=True)
class LabeledBoxes:
    """The boxes of one image."""

    boxes: Tensor  # [N, 4]: x0, y0, x1, y1 in pixels
    labels: tuple[str, ...]  # one per box; "" if it has none
    notes: tuple[str, ...] = ()  # for the user


class BoundingBoxes(list[list[dict[str, Any]]]):
    """A BOUNDING_BOX with a list of boxes for each image.

    Most of ComfyUI's nodes take that form, but Crop Image takes one box and reads it with `get`.
    """

    def get(self, key: str, default: Any = None) -> Any:
        """Return a field of the smallest box that contains all of the boxes."""
        boxes = [box for image_boxes in self for box in image_boxes]
        if not boxes:
            raise InvalidInputError("`bboxes` is empty, because no object was counted, so there is nothing to crop.")
        left = max(0, min(box["x"] for box in boxes))
        top = max(0, min(box["y"] for box in boxes))
        right = max(box["x"] + box["width"] for box in boxes)
        bottom = max(box["y"] + box["height"] for box in boxes)
        return {"x": left, "y": top, "width": right - left, "height": bottom - top}.get(key, default)


def create_bboxes_input(tooltip: str) -> io.Input:
    return BoundingBoxType.Input("bboxes", extra_dict={"forceInput": True}, tooltip=tooltip)


def create_bounding_box(xywh: Sequence[int], *, score: float, label: str) -> dict[str, Any]:
    return dict(zip(BOX_KEYS, xywh, strict=True), score=score, label=label)


def create_layout_element(xyxy: Sequence[int], width: int, height: int, description: str) -> dict[str, Any]:
    """Return an item of Create Bounding Boxes' `elements`, whose `bbox` is y0, x0, y1, x1."""
    x0, y0, x1, y1 = xyxy
    fractions = y0 / height, x0 / width, y1 / height, x1 / width
    return {"type": "obj", "bbox": [round(ELEMENT_GRID_SIZE * value) for value in fractions], "desc": description}


def parse_bounding_boxes(bboxes: Any) -> list[LabeledBoxes]:
    """Parse one box, a list of boxes, or such a list per image. The result has at least one entry."""
    if isinstance(bboxes, Mapping):
        bboxes = [bboxes]
    if not isinstance(bboxes, list | tuple):
        raise InvalidInputError(
            f"`bboxes` must be a box, a list of boxes, or such a list per image, not {type(bboxes).__name__}."
        )
    is_per_image = bool(bboxes) and all(isinstance(item, list | tuple) for item in bboxes)
    return [_parse_image_boxes(image_boxes) for image_boxes in (bboxes if is_per_image else [bboxes])]


def parse_batch_boxes(bboxes: Any, image_count: int) -> list[LabeledBoxes]:
    """Return one entry per image. As in ComfyUI's nodes, a single list of boxes applies to every image."""
    box_lists = parse_bounding_boxes(bboxes)
    if len(box_lists) not in (1, image_count):
        raise InvalidInputError(
            f"`bboxes` has {len(box_lists)} lists of boxes for {image_count} images. Give one, or one per image."
        )
    if len(box_lists) == image_count:
        return box_lists
    return [replace(box_lists[0], notes=(f"The same boxes were used for all {image_count} images.",))] * image_count


def _parse_image_boxes(boxes: Sequence[Any]) -> LabeledBoxes:
    corners = [_parse_corners(box, number) for number, box in enumerate(boxes, start=1)]
    labels = tuple(str(box.get("label") or "").strip() for box in boxes)
    return LabeledBoxes(torch.tensor(corners, dtype=torch.float32).view(-1, 4), labels)


def _parse_corners(box: Any, number: int) -> list[float]:
    if not isinstance(box, Mapping):
        raise InvalidInputError(
            f"Box {number} of `bboxes` must have x, y, width and height, but it is of type {type(box).__name__}."
        )
    for key in BOX_KEYS:
        value = box.get(key)
        is_valid = isinstance(value, Real) and -MAX_COORDINATE < box[key] < MAX_COORDINATE
        if not is_valid:
            raise InvalidInputError(f"`{key}` of box {number} of `bboxes` must be in pixels, not {value!r:.40}.")
    x, y, width, height = (float(box[key]) for key in BOX_KEYS)
    return [x, y, x + width, y + height]
