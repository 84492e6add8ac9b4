"""Counts from the user's boxes, which overrule the counter, before and after an edit."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from ...counters.boxes import get_box_sizes
from ...counters.labels import find_label, is_synonym
from ...counters.types import CountResult, Detections, ImageCounts, UnverifiedReason
from ..errors import InvalidInputError
from ..prompts.request import CountRequest
from ..validation import validate_range

MAX_GIVEN_BOXES = 1000  # per image


def count_given_boxes(
    boxes: Tensor, labels: Sequence[str], request: CountRequest, image_size: Sequence[int]
) -> ImageCounts:
    """Return one object per xyxy box of `boxes` [N, 4], numbered as a counter numbers them.

    The counts are verified unless there is no box, since that is also the output of a detector that failed.

    Args:
        labels: The noun of each box. It may be empty if `request` has one noun.
        image_size: The height and width, to which the boxes are clipped.
    """
    boxes = _validate_boxes(boxes, image_size)
    if labels and len(labels) != len(boxes):
        raise InvalidInputError(f"There are {len(labels)} labels for {len(boxes)} boxes. Give one per box, or none.")
    noun_indices = torch.tensor(_assign_nouns(labels or [""] * len(boxes), request.nouns))
    results = [create_given_result(boxes[noun_indices == index]) for index in range(len(request.nouns))]
    if not len(boxes):
        results = [replace(result, confidence=0.0).with_reason(UnverifiedReason.NOT_DETECTED) for result in results]
    return ImageCounts(request, results)


def create_given_result(boxes: Tensor) -> CountResult:
    return CountResult.from_detections(Detections(boxes, torch.ones(len(boxes))))


def _validate_boxes(boxes: Tensor, image_size: Sequence[int]) -> Tensor:
    """Return `boxes` as float32 on the CPU, clipped to the image."""
    if boxes.ndim != 2 or boxes.shape[1] != 4:
        raise InvalidInputError(f"The boxes must have the shape [N, 4], not {list(boxes.shape)}.")
    validate_range("The number of boxes", len(boxes), 0, MAX_GIVEN_BOXES)
    boxes = boxes.detach().float().cpu()
    height, width = image_size
    clipped = clip_boxes_to_image(boxes, (height, width))
    for number, (box, clipped_box) in enumerate(zip(boxes, clipped, strict=True), start=1):
        description = "Box {}, from ({:g}, {:g}) to ({:g}, {:g}),".format(number, *box.tolist())
        if not (box.isfinite().all() and (get_box_sizes(box) >= 1).all()):
            raise InvalidInputError(f"{description} must be finite, and at least 1 pixel wide and high.")
        if (get_box_sizes(clipped_box) < 1).any():
            raise InvalidInputError(
                f"{description} lies outside the image. Give the boxes in its pixels: it is {width} x {height}."
            )
    return clipped


def _assign_nouns(labels: Sequence[str], nouns: Sequence[str]) -> list[int]:
    """Return the index in `nouns` for each of `labels`.

    A single noun takes every box, unless the labels show that only some of the boxes are of that noun.
    """
    indices = {label: _find_noun_index(label, nouns) for label in set(labels) if label}
    if len(nouns) == 1 and all(index is None for index in indices.values()):
        return [0] * len(labels)
    noun_indices = []
    for number, label in enumerate(labels, start=1):
        index = indices.get(label, 0 if len(nouns) == 1 else None)
        if index is None:
            choices = " or ".join(f'"{noun}"' for noun in nouns)
            if not label:
                raise InvalidInputError(f"Box {number} has no label that says {choices}. Give one noun at a time.")
            raise InvalidInputError(f'Box {number} is labeled "{label:.40}", not {choices}. Remove or relabel it.')
        noun_indices.append(index)
    return noun_indices


def _find_noun_index(label: str, nouns: Sequence[str]) -> int | None:
    """Return the index of the only noun that equals `label`, or else is a wider or a narrower class of it."""
    synonyms = [index for index, noun in enumerate(nouns) if is_synonym(noun, label)]
    wider = [index for index, noun in enumerate(nouns) if find_label(label, (noun,))]
    narrower = [index for index, noun in enumerate(nouns) if find_label(noun, (label,))]
    indices = synonyms or wider or narrower
    return indices[0] if len(indices) == 1 else None
