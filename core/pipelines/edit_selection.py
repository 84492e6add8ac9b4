"""Runs the quality check on edits: it chooses among the planner's candidates, and discards a harmful resampling."""

from collections.abc import Sequence
from dataclasses import replace

from ..editing.planner import EditPlanner
from ..editing.quality import EditQuality
from ..errors import EditError
from ..image_io.tensors import Array
from .edit_context import EditContext
from .inpainting import InpaintedEdit, apply_edits, get_layers

MAX_CANDIDATE_COUNT = 3  # per edit


def select_edit(
    planner: EditPlanner,
    noun_index: int,
    count_change: int,
    image: Array,
    changes: Sequence[InpaintedEdit],
    context: EditContext,
) -> InpaintedEdit:
    """Return the first candidate that passes the check, or else the best. `image` has `changes` applied.

    Raises:
        EditError: The planner has no candidate.
    """
    edits = [change.edit for change in changes]
    candidates: list[InpaintedEdit] = []
    while len(candidates) < MAX_CANDIDATE_COUNT and not (candidates and candidates[-1].quality.is_acceptable):
        rejected = [candidate.edit for candidate in candidates]
        context.report_stage("Erasing" if count_change < 0 else "Placing")
        try:
            if count_change < 0:
                edit = planner.plan_erasure(noun_index, image, edits, rejected)
            else:
                edit = planner.plan_addition(noun_index, edits, rejected)
        except EditError:
            if not candidates:
                raise
            break
        other_masks = [mask for mask in planner.get_masks_after(edits) if mask is not edit.mask]
        quality = context.check_quality(image, edit, [edit.layer], other_masks)
        candidates.append(InpaintedEdit(edit, strength=0, pasted_quality=quality))
    return max(candidates, key=lambda candidate: candidate.quality)


def check_resampled_edits(
    planner: EditPlanner, changes: Sequence[InpaintedEdit], context: EditContext
) -> list[InpaintedEdit]:
    """Check each new resampling in `changes`. One that fails is discarded if its edit passes without it."""
    checked = list(changes)
    object_masks = planner.get_masks_after([change.edit for change in changes])
    for index, change in enumerate(changes):
        if change.inpainted_layer and not change.inpainted_quality:
            image = apply_edits(planner.image, [other for other in changes if other is not change])
            other_masks = [mask for mask in object_masks if mask is not change.edit.mask]
            quality = context.check_quality(image, change.edit, get_layers([change]), other_masks)
            is_harmful = change.pasted_quality.is_acceptable and not quality.is_acceptable
            checked[index] = change.with_strength(0) if is_harmful else replace(change, inpainted_quality=quality)
    return checked


def get_lowest_quality(changes: Sequence[InpaintedEdit]) -> EditQuality:
    return min(change.quality for change in changes)
