"""Lets an instruction-edit model erase or add objects, and keeps only those changes, counted and checked."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from ...counters.boxes import PixelBox, plan_crops
from ...counters.types import Assessment, ImageCounts
from ..backends.base import ImageEditor
from ..editing.instance_masks import compute_coverage
from ..editing.patch import Patch, crop_array, get_image_box
from ..editing.planner import Edit, EditPlanner, get_edit_masks
from ..editing.restoration import ImageDifference, compare_images, split_layer
from ..editing.scene import Instance
from ..errors import EditError
from ..image_io.tensors import to_array, to_tensor
from ..prompts.instructions import Position, create_addition_instruction, create_erasure_instruction
from ..prompts.morphology import split_color
from ..validation import MAX_SEED
from . import edit_checks
from .edit_context import EditContext, to_boxes
from .inpainting import CROP_CONTEXT_RATIO, MAX_FULL_IMAGE_DOWNSCALE, InpaintedEdit, apply_edits
from .latent_edit import LatentEditContext

MAX_REJECTED_OUTPUTS = 3  # per image
MAX_OBJECTS_PER_INSTRUCTION = 3
MAX_CHANGED_FRACTION = 0.6  # of the model's input
CHANGED_OBJECT_FRACTION = 0.4  # of an object's mask. With more changed, it was erased, covered or redrawn.
MAX_PROTECTED_FRACTION = 0.02  # of an added object
MIN_PLACEMENT_FRACTION = 0.8  # of an added object or of the `add_in` mask, whichever is smaller, that they share
MIN_DRAWN_QUALITY = 0.3  # on removal models' results, a higher threshold fails good ones as often as bad ones
OTHER_CHANGES_REASON = "it changed other parts of the image"

EditOutcome = tuple[list[InpaintedEdit], ImageCounts]


class _RejectedOutputError(Exception):
    """One output of the model is unusable. The message is a clause."""


def search_instruction_edits(
    planner: EditPlanner, before: ImageCounts, context: EditContext, detected: ImageCounts | None = None
) -> EditOutcome | None:
    """Return changes that reach the target counts, and the counts after them.

    It returns None if `context` has no editor, or if the editor fails, for which `context.notes` get the reason.

    Args:
        detected: The counter's counts of the image, if `before` are the user's boxes.
    """
    if context.editor is None:
        return None
    search = _InstructionSearch(planner, before, context, context.editor, detected)
    try:
        for noun_index in np.argsort(before.count_errors)[::-1].tolist():  # erasures make room for additions
            while count_error := search.counts.count_errors[noun_index]:
                search.edit_noun(noun_index, count_error)
        outcome = search.changes, search.counts
    except EditError as error:
        if search.unverified_outcome is None:
            context.notes.append(f"The edit model was not used, because {error}.")
            return None
        outcome = search.unverified_outcome
    instructions = dict.fromkeys(change.instruction.partition(". ")[0] for change in outcome[0])
    context.notes += [f'The edit model was told: "{instruction}."' for instruction in instructions]
    return outcome


@dataclass
class _InstructionSearch:
    planner: EditPlanner
    before: ImageCounts
    context: EditContext
    editor: ImageEditor
    detected: ImageCounts | None
    changes: list[InpaintedEdit] = field(default_factory=list)  # accepted so far
    rejection_reasons: list[str] = field(default_factory=list)
    unverified_outcome: EditOutcome | None = None  # it may replace the image if no output is verified

    def __post_init__(self) -> None:
        self.image = self.planner.image  # with `changes`
        self.counts = self.before  # of `image`
        self._counter_counts = self.detected or self.before  # the same, unless the user gave boxes

    @property
    def edits(self) -> list[Edit]:
        return [change.edit for change in self.changes]

    def edit_noun(self, noun_index: int, count_error: int) -> None:
        """Try one instruction on successive seeds, until an output removes some or all of `count_error`.

        Raises:
            EditError: No object may be erased, too many outputs were rejected, or the budget is spent.
        """
        instruction, box = self._plan_instruction(noun_index, count_error)
        source = crop_array(self.image, box)
        seed = (self.context.config.seed + int(self.context.render_budget.used)) % (MAX_SEED + 1)
        outputs = self.editor.generate_edits(instruction, to_tensor(source), seed=seed)
        while len(self.rejection_reasons) < MAX_REJECTED_OUTPUTS and self._spend_render():
            self.context.report_stage(instruction.partition(". ")[0])
            output = to_array(next(outputs).nan_to_num(0).clamp(0, 1))
            try:
                difference = compare_images(source, output, origin=box[:2])
                self._accept_output(difference, instruction, noun_index, count_error)
                return
            except _RejectedOutputError as error:
                self.rejection_reasons.append(str(error))
        reasons = list(dict.fromkeys(self.rejection_reasons))
        if len(self.rejection_reasons) < MAX_REJECTED_OUTPUTS:
            reasons.append("`budget` has no render left for it")
        raise EditError("; ".join(reasons))

    def _spend_render(self) -> bool:
        """Charge one render, and return whether the budget had it besides the resampling of a fill or a paste."""
        context = self.context
        backend = context.backend
        step_count = backend.get_step_cost(1) if backend else 0
        has_budget = context.render_budget.can_spend(2 if backend else 1)
        if isinstance(context, LatentEditContext):
            reserved_steps = context.backend.get_step_cost(context.config.strength)
            has_budget &= context.step_budget.can_spend(step_count + reserved_steps)
        if has_budget:
            context.spend_budget(step_count)
        return has_budget

    def _get_instances(self, noun_index: int) -> list[Instance]:
        """Return the original objects of a noun that are not erased."""
        erased_masks = get_edit_masks(self.edits, count_change=-1)
        instances = self.planner.instances
        return [item for item in instances if item.noun_index == noun_index and item.mask not in erased_masks]

    def _get_erasable_instances(self, noun_index: int) -> list[Instance]:
        remaining = self._get_instances(noun_index)
        ranked = self.planner.select_erasures(noun_index, len(self.planner.instances))
        return [instance for instance in ranked if instance in remaining]

    def _plan_instruction(self, noun_index: int, count_error: int) -> tuple[str, PixelBox]:
        """Return an instruction, and the part of the image that the model gets with it."""
        noun = self.before.request.nouns[noun_index]
        count = min(abs(count_error), MAX_OBJECTS_PER_INSTRUCTION)
        instances = self._get_instances(noun_index)
        if count_error < 0:
            if not instances:
                raise EditError("there is no object for a new one to match")
            if (placement_mask := self.planner.constraints.placement_mask) is None:
                box = self._select_crop([instance.mask for instance in instances])[0]
                return create_addition_instruction(noun, count), box
            region = Patch(placement_mask).trim_margins()
            nearest = min(instances, key=lambda instance: _compute_distance(instance.mask, region))
            box = self._select_crop([region, nearest.mask])[0]
            return create_addition_instruction(noun, count, _get_position(region, box)), box
        if len(candidates := self._get_erasable_instances(noun_index)) < count_error:
            raise EditError("the remaining objects overlap the `keep` mask")
        box, indices = self._select_crop([instance.mask for instance in candidates[:count]])
        targets = [candidates[index] for index in indices]
        if any(instance.has_wrong_color for instance in instances):
            noun = split_color(noun)[1]
        others = [_get_position(instance.mask, box) for instance in instances if instance not in targets]
        positions = [_get_position(instance.mask, box) for instance in targets]
        positions += [position for position in others if 0 <= min(position) <= max(position) <= 1]
        return create_erasure_instruction(noun, positions, range(len(targets))), box

    def _select_crop(self, masks: Sequence[Patch]) -> tuple[PixelBox, list[int]]:
        """Return the full image, unless downscaling it would blur the edit, and the indices of the `masks` in it."""
        if Patch(self.image).size <= MAX_FULL_IMAGE_DOWNSCALE * self.editor.resolution:
            return get_image_box(self.image), list(range(len(masks)))
        crop_size = round(MAX_FULL_IMAGE_DOWNSCALE * self.editor.resolution)
        return next(plan_crops(to_boxes(masks), self.image.shape[:2], crop_size, CROP_CONTEXT_RATIO))

    def _accept_output(self, difference: ImageDifference, instruction: str, noun_index: int, count_error: int) -> None:
        """Add the output's edits to `changes`, or raise _RejectedOutputError. The cheaper checks come first."""
        if not difference.regions:
            raise _RejectedOutputError("it changed nothing")
        if difference.changed_mask.values.mean() > MAX_CHANGED_FRACTION:
            raise _RejectedOutputError(OTHER_CHANGES_REASON)
        after = None
        if count_error > 0:
            edits = self._extract_erasures(difference, noun_index, count_error)
        else:
            edits, after = self._extract_additions(difference, noun_index, -count_error)
        changes = [*self.changes, *(self._check_quality(edit, edits, instruction) for edit in edits)]
        image = apply_edits(self.planner.image, changes)
        after = after or self.context.count_objects(image, self.before.request)
        counts = self._check_counts(changes, after)
        if counts.matches_target and not (counts.is_accepted or self.before.unverified_reason):
            if self.before.assessment is Assessment.CERTAINLY_WRONG:
                self.unverified_outcome = self.unverified_outcome or (changes, counts)
            raise _RejectedOutputError("its count could not be verified")
        self.changes, self.image, self.counts, self._counter_counts = changes, image, counts, after

    def _extract_erasures(self, difference: ImageDifference, noun_index: int, max_count: int) -> list[Edit]:
        """Return an edit for each erased object. Another than the named one will do, unless the user chose that."""
        erased = [item for item in self._get_instances(noun_index) if _is_changed(item.mask, difference)]
        if not erased:
            raise _RejectedOutputError("it erased no object")
        if len(erased) > max_count:
            raise _RejectedOutputError("it erased too many objects")
        candidates = self._get_erasable_instances(noun_index)
        marked = [item for item in candidates if self.planner.is_marked(item)]
        for preferred in marked, [item for item in candidates if item in marked or item.has_wrong_color]:
            spare_count = max(0, max_count - len(preferred))
            if not set(erased) <= set(candidates) or len(set(erased) - set(preferred)) > spare_count:
                raise _RejectedOutputError("it erased the wrong object")
        masks = [instance.mask for instance in erased]
        self._validate_kept_objects(difference, [Edit(item, -1, item.mask, item.mask) for item in erased])
        erased_masks = [*masks, *(mask for instance in erased for mask in instance.attachments)]
        layer = self._create_layer(difference, [*self._select_regions(difference, erased_masks), *erased_masks])
        layers = split_layer(layer, masks)
        return [Edit(instance, -1, instance.mask, part) for instance, part in zip(erased, layers, strict=True)]

    def _extract_additions(
        self, difference: ImageDifference, noun_index: int, max_count: int
    ) -> tuple[list[Edit], ImageCounts | None]:
        """Return an edit for each new object, and the counter's counts after them if those are known."""
        self._validate_kept_objects(difference, [])
        layer = self._create_layer(difference, difference.regions)
        image = self.image.copy()
        layer.draw_on(image)
        after = self.context.count_objects(image, self.before.request)
        boxes = self._find_new_boxes(after, noun_index, difference)
        if not len(boxes):
            raise _RejectedOutputError("it added no object")
        if len(boxes) > max_count:
            raise _RejectedOutputError("it added too many objects")
        masks = self.context.segment_boxes(image, boxes)
        for mask in masks:
            self._validate_position(mask)
        regions = self._select_regions(difference, masks)
        has_all_regions = len(regions) == len(difference.regions)
        layers = split_layer(layer if has_all_regions else self._create_layer(difference, regions), masks)
        edits = []
        for mask, part in zip(masks, layers, strict=True):
            reference = min(self._get_instances(noun_index), key=lambda item: _compute_distance(item.mask, mask))
            edits.append(Edit(reference, 1, mask, part))
        return edits, after if has_all_regions else None

    def _find_new_boxes(self, after: ImageCounts, noun_index: int, difference: ImageDifference) -> Tensor:
        """Return the detections that were not there before. One where nothing changed is the counter's variation."""
        boxes = after.results[noun_index].detections.boxes
        old_boxes = self._counter_counts.results[noun_index].detections.boxes
        boxes = boxes[~edit_checks.has_overlapping_box(boxes, old_boxes)]
        changed_fractions = [difference.changed_mask.to_array(box).mean() for box in boxes.round().int().tolist()]
        return boxes[boxes.new_tensor(changed_fractions) > CHANGED_OBJECT_FRACTION / 2]

    def _validate_kept_objects(self, difference: ImageDifference, erasures: Sequence[Edit]) -> None:
        if any(_is_changed(mask, difference) for mask in self.planner.get_masks_after([*self.edits, *erasures])):
            raise _RejectedOutputError("it changed or covered another object")

    def _validate_position(self, mask: Patch) -> None:
        constraints = self.planner.constraints
        protected_mask, placement_mask = constraints.protected_mask, constraints.placement_mask
        if protected_mask is not None and compute_coverage(mask, Patch(protected_mask)) > MAX_PROTECTED_FRACTION:
            raise _RejectedOutputError("it drew in the `keep` mask")
        if placement_mask is not None:
            region = Patch(placement_mask)
            if max(compute_coverage(mask, region), compute_coverage(region, mask)) < MIN_PLACEMENT_FRACTION:
                raise _RejectedOutputError("it drew outside the `add_in` mask")

    def _select_regions(self, difference: ImageDifference, object_masks: Sequence[Patch]) -> list[Patch]:
        if (regions := difference.select_object_regions(object_masks)) is None:
            raise _RejectedOutputError(OTHER_CHANGES_REASON)
        return regions

    def _create_layer(self, difference: ImageDifference, regions: Sequence[Patch]) -> Patch:
        kept_masks = [mask for mask in self.planner.get_masks_after(self.edits) if mask not in regions]
        layer = self.planner.clip_layer(difference.create_layer(self.image, regions, kept_masks))
        if not layer.values.size:
            raise _RejectedOutputError("it drew in the `keep` mask")
        return layer

    def _check_quality(self, edit: Edit, output_edits: Sequence[Edit], instruction: str) -> InpaintedEdit:
        """Rate `edit` on the image with the other edits of its output.

        The check's model for additions knows only pasted copies, and fails an object that differs from its source. So
        a drawn object is rated as the erasure that undoes it, which measures what changed around it.
        """
        image = apply_edits(self.image, [InpaintedEdit(other, 0) for other in output_edits if other is not edit])
        masks = self.planner.get_masks_after([*self.edits, *output_edits])
        erasure = edit
        if edit.count_change > 0:
            box = edit.layer.box
            original_layer = Patch.from_colors(crop_array(image, box), edit.layer.mask.values, box)
            erasure = replace(edit, count_change=-1, layer=original_layer)
            edit.layer.draw_on(image)
        other_masks = [mask for mask in masks if mask is not edit.mask]
        quality = self.context.check_quality(image, erasure, [erasure.layer], other_masks)
        if not (quality.is_acceptable or quality.probability >= MIN_DRAWN_QUALITY):
            raise _RejectedOutputError("its edit failed the quality check")
        return InpaintedEdit(
            edit, strength=0, pasted_quality=replace(quality, is_acceptable=True), instruction=instruction
        )

    def _check_counts(self, changes: Sequence[InpaintedEdit], after: ImageCounts) -> ImageCounts:
        """Return the counts after `changes`, if the counter's result `after` has just the expected objects."""
        if self.detected:
            counts, failed = edit_checks.confirm_given_edits(changes, self.before, self.detected, after)
        else:
            counts, failed = after, edit_checks.find_failed_edits(changes, self.before, after)
        expected_counts = list(self.before.counts)
        for change in changes:
            expected_counts[change.edit.instance.noun_index] += change.edit.count_change
        if failed or list(counts.counts) != expected_counts:
            raise _RejectedOutputError("a recount contradicted its edit")
        return counts


def _is_changed(mask: Patch, difference: ImageDifference) -> bool:
    return compute_coverage(mask, difference.changed_mask) > CHANGED_OBJECT_FRACTION


def _get_position(mask: Patch, box: PixelBox) -> Position:
    """Return the center of the box of `mask`, as a fraction of `box`."""
    x0, y0, x1, y1 = mask.box
    return ((x0 + x1) / 2 - box[0]) / (box[2] - box[0]), ((y0 + y1) / 2 - box[1]) / (box[3] - box[1])


def _compute_distance(first: Patch, second: Patch) -> float:
    """Return a distance that is low for masks of a similar position and size."""
    return math.dist(first.box, second.box)
