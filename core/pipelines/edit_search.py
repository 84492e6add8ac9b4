"""Plans, resamples, recounts and retries edits until an image has its target count."""

from collections.abc import Sequence

import numpy as np

from ...counters.types import ImageCounts
from ..editing.planner import EditPlanner
from ..errors import EditError
from . import edit_checks, inpainting
from .configs import MAX_STRENGTH
from .edit_context import EditContext
from .edit_selection import check_resampled_edits, select_edit
from .inpainting import InpaintedEdit, InpaintPrompts

MAX_EDIT_ROUNDS = 5
WEAKER_STRENGTH_FACTOR = 0.6
STRONGER_STRENGTH_FACTOR = 1.3


class MergedObjectsError(EditError):
    """The recount after an edit showed that the count of the original is too low."""


def search_given_edits(
    planner: EditPlanner, given: ImageCounts, detected: ImageCounts, prompts: InpaintPrompts, context: EditContext
) -> tuple[list[InpaintedEdit], ImageCounts]:
    """Return the best round's changes and their counts. The user's boxes alone decide how many edits there are."""
    changes = _plan_edits(planner, given.count_errors, [], context)
    rounds = []
    for _ in range(MAX_EDIT_ROUNDS):
        try:
            changes = _plan_edits(planner, given.count_errors, changes, context)
            changes = inpainting.resample_edits(planner, changes, prompts, context)
            changes = check_resampled_edits(planner, changes, context)
        except EditError:
            break
        after = context.count_objects(inpainting.apply_edits(planner.image, changes), given.request)
        counts, failed = edit_checks.confirm_given_edits(changes, given, detected, after)
        rounds.append((len(failed), changes, counts))
        if not failed:
            break
        changes = _retry_edits(planner, changes, failed, WEAKER_STRENGTH_FACTOR)
    return min(rounds, key=lambda entry: entry[0])[1:] if rounds else ([], given)


def search_edits(
    planner: EditPlanner, before: ImageCounts, prompts: InpaintPrompts, context: EditContext
) -> tuple[list[InpaintedEdit], ImageCounts]:
    """Return the best round's changes and their counts. There are no changes if no round came nearer.

    If a recount separates objects that one box of `before` held, the edits are planned again for the higher count.
    A round that merges them again is never the best: retrying until the count fits would select the counter's error.
    """
    count_errors = before.count_errors
    changes = _plan_edits(planner, count_errors, [], context)  # only this first plan's EditError reaches the caller
    best: tuple[list[InpaintedEdit], ImageCounts] = [], before
    best_rank = initial_rank = sum(map(abs, count_errors)), False, 0
    merged_counts = np.zeros(len(count_errors), int)
    for _ in range(MAX_EDIT_ROUNDS):
        try:
            changes = _plan_edits(planner, count_errors, changes, context)
            changes = inpainting.resample_edits(planner, changes, prompts, context)
            changes = check_resampled_edits(planner, changes, context)
        except EditError:
            break
        after = context.count_objects(inpainting.apply_edits(planner.image, changes), before.request)
        if edit_checks.has_split_copy(changes, before, after):
            raise MergedObjectsError("a recount found several objects in the copy of one box")
        split_counts = np.array(edit_checks.count_merged_objects(changes, before, after))
        if (split_counts > merged_counts).any():
            count_errors = (count_errors + (split_counts - merged_counts).clip(min=0)).tolist()
            merged_counts = np.maximum(merged_counts, split_counts)
            best = [], before
            best_rank = initial_rank
            continue
        if (split_counts < merged_counts).any():
            break
        failed = edit_checks.find_failed_edits(changes, before, after)
        after = _inherit_unverified_reasons(before, edit_checks.check_copies(changes, before, after), changes)
        rank = sum(map(abs, after.count_errors)), not after.verified, len(failed)
        if rank < best_rank:
            best = changes, after
            best_rank = rank
        can_be_verified = not before.unverified_reason and all(change.quality.is_acceptable for change in changes)
        is_solved = after.verified if can_be_verified else after.matches_target
        if failed:  # the generator redrew an erased object, or did not keep a copy
            changes = _retry_edits(planner, changes, failed, WEAKER_STRENGTH_FACTOR)
        elif before.unverified_reason and not after.matches_target and _has_revealed_objects(before, after):
            count_errors = [old + new for old, new in zip(count_errors, after.count_errors, strict=True)]
        elif changes and not is_solved:  # an edit caused a miscount or a failed verification
            weakest = edit_checks.find_weakest_edit(changes, after)
            changes = _retry_edits(planner, changes, [weakest], STRONGER_STRENGTH_FACTOR)
        else:
            break
    if merged_counts.any():
        finding = f"a recount found {merged_counts.sum()} more in the original, where one box held several"
        if not (best[0] and best[1].matches_target):
            raise MergedObjectsError(finding)
        context.notes.append(f"{finding.capitalize()}.")
    return best


def _plan_edits(
    planner: EditPlanner, count_errors: Sequence[int], changes: Sequence[InpaintedEdit], context: EditContext
) -> list[InpaintedEdit]:
    """Return `changes`, shortened or extended so that they cancel each noun's count error. Erasures come first."""
    planned = []
    remaining = [-count_error for count_error in count_errors]
    for change in changes:
        noun_index = change.edit.instance.noun_index
        if remaining[noun_index] * change.edit.count_change > 0:
            remaining[noun_index] -= change.edit.count_change
            planned.append(change)
    image = inpainting.apply_edits(planner.image, planned)
    strength = context.config.strength
    for noun_index in np.argsort(remaining).tolist():
        for _ in range(abs(remaining[noun_index])):
            change = select_edit(planner, noun_index, int(np.sign(remaining[noun_index])), image, planned, context)
            change.edit.layer.draw_on(image)
            planned.append(change.with_strength(strength if context.can_resample(strength) else 0))
    return planned


def _retry_edits(
    planner: EditPlanner, changes: Sequence[InpaintedEdit], failed: Sequence[InpaintedEdit], strength_factor: float
) -> list[InpaintedEdit]:
    """Retry each `failed` change at another strength, then without resampling, and finally discard it."""
    retried = [change for change in changes if change not in failed]
    for change in failed:
        if change.strength:
            strength = 0 if change.is_retry else min(strength_factor * change.strength, MAX_STRENGTH)
            retried.append(change.with_strength(strength, is_retry=True))
        else:
            planner.failed_edits.append(change.edit)
    return retried


def _inherit_unverified_reasons(
    before: ImageCounts, after: ImageCounts, changes: Sequence[InpaintedEdit]
) -> ImageCounts:
    """Keep a noun unverified unless an object of it was erased. A copy of a false detection biases the verifier."""
    erased_nouns = {change.edit.instance.noun_index for change in changes if change.edit.count_change < 0}
    results = list(after.results)
    for index, old in enumerate(before.results):
        if old.reason and not results[index].reason and index not in erased_nouns:
            results[index] = results[index].with_reason(old.reason, **old.reason_values)
    return ImageCounts(after.request, results)


def _has_revealed_objects(before: ImageCounts, after: ImageCounts) -> bool:
    """Return whether every remaining error is an overcount after erasing, which can uncover a hidden object.

    An undercount after copying gets no more copies: it means that a copy hid an object from the counter.
    """
    pairs = zip(before.count_errors, after.count_errors, strict=True)
    return all(new_error == 0 or (old_error > 0 and new_error > 0) for old_error, new_error in pairs)
