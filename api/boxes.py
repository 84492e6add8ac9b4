"""Converts the boxes that the API accepts, and scales boxes between an image and its reduced copy."""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeAlias

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from ..core.errors import InvalidInputError, get_first_line
from ..counters.types import CountResult, ImageCounts

BoxInput: TypeAlias = "Sequence[float] | Sequence[Sequence[float]] | Sequence[Tensor] | np.ndarray | Tensor"


def to_boxes(boxes: BoxInput, name: str) -> Tensor:
    """Convert one xyxy box, or N of them, to a float tensor [N, 4]. `name` is the parameter's, for errors."""
    requirement = f"`{name}` must be boxes of 4 numbers: x0, y0, x1, y1"
    try:
        rows = [row.tolist() if isinstance(row, Tensor | np.ndarray | np.generic) else row for row in boxes]
        tensor = torch.tensor(rows, dtype=torch.float32)
    except (TypeError, ValueError, OverflowError, RuntimeError) as error:
        raise InvalidInputError(f"{requirement} ({get_first_line(error)}).") from error
    if rows and (tensor.ndim > 2 or tensor.shape[-1] != 4):
        raise InvalidInputError(f"{requirement}, not of shape {list(tensor.shape)}.")
    return tensor.reshape(-1, 4)


def scale_counts(counts: ImageCounts, scale: float, size: tuple[int, int]) -> ImageCounts:
    """Multiply every coordinate by `scale`, and clip the boxes to an image of `size` (height, width)."""

    def scale_result(result: CountResult) -> CountResult:
        detections = replace(result.detections, boxes=clip_boxes_to_image(result.detections.boxes * scale, size))
        if detections.masks is not None:
            detections = replace(detections, masks=[replace(mask, box=mask.box * scale) for mask in detections.masks])
        ambiguous_boxes = clip_boxes_to_image(result.ambiguous_boxes * scale, size)
        return replace(result, detections=detections, ambiguous_boxes=ambiguous_boxes)

    return replace(counts, results=list(map(scale_result, counts.results)))
