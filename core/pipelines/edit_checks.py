"""Compares the counts of an image before and after its edits, object by object."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from torch import Tensor
from torchvision.ops import box_iou

from ...counters.boxes import compute_box_ioa, compute_row_max
from ...counters.types import CountResult, ImageCounts, UnverifiedReason
from ..editing.planner import Edit
from .edit_context import to_boxes
from .given_boxes import create_given_result
from .inpainting import InpaintedEdit

MATCH_IOU_THRESHOLD = 0.4
UNCHANGED_IOU_THRESHOLD = 0.7  # between the detections of one object before and after an edit elsewhere
MIN_OVERLAP_IOU = 0.1  # below it, a detection is not at an edit
SPLIT_IOA_THRESHOLD = 0.7  # of a detection, in the box that it is split from


@dataclass(frozen=True)
class _NounEdits:
    """The edits of one noun, and the boxes [N, 4] that they should leave."""

    changes: list[InpaintedEdit]
    copies: list[InpaintedEdit]  # those of `changes` that add an object
    kept_boxes: Tensor
    erased_boxes: Tensor
    copy_boxes: Tensor

    @staticmethod
    def from_changes(changes: Sequence[InpaintedEdit], before: ImageCounts, noun_index: int) -> "_NounEdits":
        noun_changes = [change for change in changes if change.edit.instance.noun_index == noun_index]
        copies = [change for change in noun_changes if change.edit.count_change > 0]
        erased_ids = {change.edit.instance.instance_id for change in noun_changes if change not in copies}
        first_id = sum(before.counts[:noun_index]) + 1
        boxes = before.results[noun_index].detections.boxes
        is_erased = torch.tensor([first_id + index in erased_ids for index in range(len(boxes))], dtype=torch.bool)
        copy_boxes = to_boxes([change.edit.mask for change in copies])
        return _NounEdits(noun_changes, copies, boxes[~is_erased], boxes[is_erased], copy_boxes)

    @property
    def expected_boxes(self) -> Tensor:
        return torch.cat([self.kept_boxes, self.copy_boxes])


def _match_boxes(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the bool mask [N, M] of the pairs in which each box is the other's best match."""
    iou = box_iou(boxes1, boxes2)
    is_mutual_best = (iou == compute_row_max(iou)[:, None]) & (iou == compute_row_max(iou.T))
    is_match = (iou > MATCH_IOU_THRESHOLD) & is_mutual_best
    return is_match & (is_match.cumsum(0) == 1) & (is_match.cumsum(1) == 1)  # a tie goes to the first box


def has_overlapping_box(boxes: Tensor, others: Tensor, iou_threshold: float = MATCH_IOU_THRESHOLD) -> Tensor:
    """Return the bool mask [N] of the `boxes` whose IoU with one of `others` exceeds `iou_threshold`."""
    return compute_row_max(box_iou(boxes, others)) > iou_threshold


def find_failed_edits(changes: Sequence[InpaintedEdit], before: ImageCounts, after: ImageCounts) -> list[InpaintedEdit]:
    """Return the `changes` that overlap an unexpected object, a missing one, or a new ambiguous box."""
    failed = []
    for noun_index, new in enumerate(after.results):
        edits = _NounEdits.from_changes(changes, before, noun_index)
        is_match = _match_boxes(new.detections.boxes, edits.expected_boxes)
        unexpected_boxes = new.detections.boxes[~is_match.any(1)]
        missing_boxes = edits.expected_boxes[~is_match.any(0)]
        ambiguous_boxes = new.ambiguous_boxes[~has_overlapping_box(new.ambiguous_boxes, edits.kept_boxes)]
        error_boxes = torch.cat([unexpected_boxes, missing_boxes, ambiguous_boxes])
        failed += [change for change in edits.changes if change.has_overlap(error_boxes)]
    return failed


def find_weakest_edit(changes: Sequence[InpaintedEdit], counts: ImageCounts) -> InpaintedEdit:
    """Return the likeliest cause of a failed verification: the copy with the lowest score, or else the last erasure."""

    def get_score(change: InpaintedEdit) -> float:
        if change.edit.count_change < 0:
            return np.inf
        detections = counts.results[change.edit.instance.noun_index].detections
        is_match = box_iou(to_boxes([change.edit.mask]), detections.boxes) > MATCH_IOU_THRESHOLD
        return float(compute_row_max(is_match * detections.scores))

    return min(reversed(changes), key=get_score)


def count_merged_objects(changes: Sequence[InpaintedEdit], before: ImageCounts, after: ImageCounts) -> list[int]:
    """Return, per noun, how many objects `before` lacked because one box held several that `after` separates.

    A detection at an edit may be caused by that edit, so it is no evidence.
    """
    edit_boxes = to_boxes([change.edit.mask for change in changes])
    merged_counts = []
    for noun_index, new in enumerate(after.results):
        kept_boxes = _NounEdits.from_changes(changes, before, noun_index).kept_boxes
        boxes = new.detections.boxes
        boxes = boxes[~has_overlapping_box(boxes, edit_boxes, MIN_OVERLAP_IOU)]
        boxes = boxes[~has_overlapping_box(boxes, kept_boxes, UNCHANGED_IOU_THRESHOLD)]
        merged_counts.append(_count_splits(boxes, kept_boxes))
    return merged_counts


def has_split_copy(changes: Sequence[InpaintedEdit], before: ImageCounts, after: ImageCounts) -> bool:
    """Return whether `after` has several objects in a copy that was not resampled, and so in its source too."""
    pasted_changes = [change for change in changes if not change.inpainted_layer]
    for noun_index, new in enumerate(after.results):
        edits = _NounEdits.from_changes(pasted_changes, before, noun_index)
        boxes = new.detections.boxes
        is_unsplit = has_overlapping_box(boxes, edits.expected_boxes, UNCHANGED_IOU_THRESHOLD)
        if _count_splits(boxes[~is_unsplit & ~has_overlapping_box(boxes, edits.kept_boxes)], edits.copy_boxes):
            return True
    return False


def _count_splits(part_boxes: Tensor, parent_boxes: Tensor) -> int:
    """Return the number of `part_boxes` that lie in one of `parent_boxes`, besides the first in each."""
    if not len(parent_boxes):
        return 0
    ioa, parent_indices = compute_box_ioa(part_boxes, parent_boxes).max(1)
    return int((parent_indices[ioa > SPLIT_IOA_THRESHOLD].bincount() - 1).clamp(min=0).sum())


def check_copies(changes: Sequence[InpaintedEdit], before: ImageCounts, after: ImageCounts) -> ImageCounts:
    """Return `after`, unverified if a copy is not detected: a right count then holds another, unplanned object."""
    results = []
    for noun_index, new in enumerate(after.results):
        copy_boxes = _NounEdits.from_changes(changes, before, noun_index).copy_boxes
        undetected_count = int((~has_overlapping_box(copy_boxes, new.detections.boxes, MIN_OVERLAP_IOU)).sum())
        results.append(_mark_unconfirmed(new, undetected_count) if undetected_count and not new.reason else new)
    return ImageCounts(after.request, results)


def _mark_unconfirmed(result: CountResult, edit_count: int) -> CountResult:
    return replace(result, confidence=0.0).with_reason(UnverifiedReason.UNCONFIRMED_EDITS, count=edit_count)


def confirm_given_edits(
    changes: Sequence[InpaintedEdit], given: ImageCounts, before: ImageCounts, after: ImageCounts
) -> tuple[ImageCounts, list[InpaintedEdit]]:
    """Return the `given` counts after `changes`, and the changes that the counter contradicts.

    `before` and `after` are the counter's results. Only their difference is evidence, so an object that the counter
    misses, merges or invents in both has no effect. An edit of an object that it missed is unconfirmed, not failed.
    """
    results = []
    failed = []
    for noun_index, (old, new) in enumerate(zip(before.results, after.results, strict=True)):
        edits = _NounEdits.from_changes(changes, given, noun_index)
        old_boxes, new_boxes = old.detections.boxes, new.detections.boxes
        removed_boxes = old_boxes[~has_overlapping_box(old_boxes, new_boxes, UNCHANGED_IOU_THRESHOLD)]
        is_match = _match_boxes(new_boxes, edits.expected_boxes)
        is_kept_detected, is_copy_detected = is_match.any(0).split([len(edits.kept_boxes), len(edits.copies)])
        is_added = ~has_overlapping_box(new_boxes, old_boxes, UNCHANGED_IOU_THRESHOLD)
        added_boxes = torch.cat([new_boxes[is_added & ~is_match.any(1)], _find_new_ambiguous_boxes(old, new, edits)])
        was_detected = _match_boxes(torch.cat([edits.kept_boxes, edits.erased_boxes]), removed_boxes).any(1)
        lost_boxes = edits.kept_boxes[was_detected[: len(edits.kept_boxes)] & ~is_kept_detected]

        error_boxes = torch.cat([added_boxes, lost_boxes])
        unconfirmed = []
        for change in edits.changes:
            source_box = given.detections.boxes[change.edit.instance.instance_id - 1, None]
            if change.edit.count_change > 0:
                is_confirmed = bool(is_copy_detected[edits.copies.index(change)])
                is_contradicted = not is_confirmed and bool(has_overlapping_box(source_box, old_boxes))
            else:
                is_contradicted = bool(has_overlapping_box(source_box, new_boxes[~is_match.any(1)]))
                is_confirmed = bool(has_overlapping_box(source_box, removed_boxes, MIN_OVERLAP_IOU))
            if is_contradicted or change.has_overlap(error_boxes):
                failed.append(change)
            if change in failed or not is_confirmed:
                unconfirmed.append(change.edit.mask)
        result = create_given_result(edits.expected_boxes)
        if unconfirmed or len(lost_boxes):
            result = replace(result, ambiguous_boxes=torch.cat([to_boxes(unconfirmed), lost_boxes]))
            result = _mark_unconfirmed(result, max(len(unconfirmed), 1))
        results.append(result)
    return ImageCounts(given.request, results), failed


def _find_new_ambiguous_boxes(old: CountResult, new: CountResult, edits: _NounEdits) -> Tensor:
    """Return the ambiguous boxes of `new` that are neither on an expected object nor ambiguous in `old`."""
    known_boxes = torch.cat([edits.expected_boxes, old.ambiguous_boxes])
    return new.ambiguous_boxes[~has_overlapping_box(new.ambiguous_boxes, known_boxes)]


def is_still_detected(erasure: Edit, after: ImageCounts) -> bool:
    boxes = after.results[erasure.instance.noun_index].detections.boxes
    return bool(has_overlapping_box(to_boxes([erasure.mask]), boxes, UNCHANGED_IOU_THRESHOLD))
