"""Corrects the count of an existing image: erases or copies objects, resamples them, counts again and retries."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np
import torch
from torch import Tensor

from ...counters.boxes import is_densely_occluded
from ...counters.types import Assessment, ImageCounts
from ..backends.base import Backend, ImageEditor
from ..editing.channels import get_alpha, has_transparent_background, merge_channels
from ..editing.patch import Patch, get_image_box, merge_masks, pad_columns
from ..editing.planner import Edit, EditConstraints, EditPlanner, NoRoomError
from ..editing.scene import Instance, add_other_objects
from ..errors import EditError, InvalidInputError
from ..image_io.tensors import Array, to_array, to_rgb, to_tensor
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.morphology import format_count
from ..prompts.prompt import Prompt
from ..prompts.request import CountRequest
from ..prompts.rewrite import create_background_prompt
from ..reporting import (
    API_TERMS,
    InterfaceTerms,
    format_correction_advice,
    format_given_note,
    format_retouch_advice,
    format_room_advice,
)
from ..results import Attempt, PipelineResult, ProgressCallback
from ..validation import MAX_EDIT_PIXELS, validate_range
from . import edit_checks, inpainting
from .acceptance import AcceptanceRule, needs_correction, validate_counter_config
from .configs import EditConfig
from .edit_context import EditContext
from .edit_search import MergedObjectsError, search_edits, search_given_edits
from .edit_selection import get_lowest_quality
from .extension import ExtendedScene, extend_scene
from .given_boxes import count_given_boxes
from .inpainting import InpaintedEdit, InpaintPrompts
from .instruction_edit import search_instruction_edits

COUNTED_IOU_THRESHOLD = 0.6  # above it, a box of any class is one of the counted objects
MAX_OTHER_OBJECTS = 30  # that are segmented


def run_fix(
    image: Tensor,
    request: CountRequest,
    *,
    loader: ModelLoader,
    counter_config: CounterConfig | None = None,
    backend: Backend | None = None,
    editor: ImageEditor | None = None,
    prompt: Prompt | None = None,
    boxes: Tensor | None = None,
    box_labels: Sequence[str] = (),
    constraints: EditConstraints = EditConstraints(),
    config: EditConfig = EditConfig(),
    to_srgb: Callable[[Array], Array] | None = None,
    baseline_counts: ImageCounts | None = None,
    notes: Sequence[str] = (),
    terms: InterfaceTerms = API_TERMS,
    on_progress: ProgressCallback | None = None,
) -> PipelineResult:
    """Return `image` [1, 1 to 4, H, W] with an accepted edit, which may need retouching, or else unchanged.

    Args:
        backend: Resamples the edited regions. Without it, they are only filled or pasted.
        editor: An instruction-edit model, which gets the first try.
        prompt: Gives the backend's text, and the other objects that an edit must keep.
        boxes: The user's xyxy boxes [N, 4]. They are the count, and the counter only confirms the edits.
        box_labels: The noun of each of `boxes`, which several nouns require.
        to_srgb: Converts [H, W, 3] from the color space of `image`, for counting.
        baseline_counts: The counter's counts of `image`, if they are known.
        notes: Lines to add to the summary.
        terms: The caller's names for its inputs, for the advice in the summary.
    """
    validate_range("The number of pixels to edit", image.shape[-2] * image.shape[-1], 1, MAX_EDIT_PIXELS)
    validate_counter_config(counter_config)
    given_counts = None if boxes is None else count_given_boxes(boxes, box_labels, request, image.shape[-2:])
    use_demo_counter = counter_config is None and bool(backend and backend.is_demo)
    counter = loader.load_counter(counter_config, request.nouns, is_demo=use_demo_counter)
    context = EditContext(loader, counter, backend, config, on_progress, to_srgb, list(notes), editor=editor)
    rgb_image = to_array(to_rgb(image[0].movedim(0, -1)))
    baseline = Attempt("plain", image, given_counts or baseline_counts or context.count_objects(rgb_image, request))
    if given_counts:
        context.notes.append(format_given_note(given_counts))

    def keep_baseline(reason: str = "", *, is_disputed: bool = False) -> PipelineResult:
        if not given_counts and (is_disputed or not all(result.verified for result in baseline.counts.results)):
            context.notes.append(format_correction_advice(baseline.counts, terms, is_edit=True))
        description = f"The image is unchanged, because {reason}." if reason else "The image is untouched."
        result = context.create_result(baseline, baseline, description)
        return replace(result, failure_reason=reason, changed_mask=torch.zeros(image.shape[-2:]))

    if baseline.counts.matches_target:
        if constraints.has_erase_marks:
            context.notes.append("What you marked is not erased, since that would take the count below its target.")
        return keep_baseline()
    if (max_id := max(constraints.erase_priority_ids, default=0)) > baseline.counts.count:
        raise InvalidInputError(f"There is no object number {max_id} to erase: {baseline.counts.count} were counted.")
    assessment = _assess_with_constraints(baseline.counts, constraints)
    if assessment is Assessment.UNCOUNTABLE:
        if given_counts:
            return keep_baseline("there is no box, so there is no object to copy")
        return keep_baseline("nothing is edited on a noun that the counter cannot detect")
    if not needs_correction(assessment):
        return keep_baseline("it may be right")

    prompts = InpaintPrompts(prompt.text, create_background_prompt(prompt)) if prompt else InpaintPrompts()
    detected_counts = None if boxes is None else baseline_counts or context.count_objects(rgb_image, request)
    try:
        candidate, changed_mask = propose_edit(baseline, rgb_image, constraints, prompts, context, detected_counts)
    except EditError as error:
        if isinstance(error, NoRoomError) and not constraints.can_extend:
            context.notes.append(format_room_advice(terms))
        return keep_baseline(str(error), is_disputed=isinstance(error, MergedObjectsError))
    rule = AcceptanceRule(to_tensor(rgb_image), assessment, prompt, counter, loader, allows_retouch=True)
    candidate_image = to_rgb(candidate.image[0].movedim(0, -1))
    if reason := rule.get_rejection_reason(candidate_image, candidate.counts, candidate.quality, is_same_scene=True):
        return keep_baseline(f"the edit was rejected: {reason}")
    if candidate.needs_retouch:
        context.notes.append(format_retouch_advice(terms))
    elif not candidate.counts.verified:
        context.notes.append(f"Look at the edits in {terms.comparison}. If one is wrong, change the seed.")
    result = context.create_result(baseline, candidate, candidate.description)
    return replace(result, changed_mask=torch.from_numpy(changed_mask))


def _assess_with_constraints(counts: ImageCounts, constraints: EditConstraints) -> Assessment:
    """Return the assessment of `counts`. A user who marks what to erase or where to add has confirmed the miscount."""
    confirms_overcount = constraints.has_erase_marks and max(counts.count_errors) > 0
    confirms_undercount = constraints.placement_mask is not None and min(counts.count_errors) < 0
    if (confirms_overcount or confirms_undercount) and counts.assessment is not Assessment.UNCOUNTABLE:
        return Assessment.CERTAINLY_WRONG
    return counts.assessment


def propose_edit(
    source: Attempt,
    image: Array,
    constraints: EditConstraints,
    prompts: InpaintPrompts,
    context: EditContext,
    detected_counts: ImageCounts | None = None,
) -> tuple[Attempt, Array]:
    """Erase or copy objects until the count is nearest to its target. `image` is `source.image` as RGB [H, W, 3].

    Args:
        detected_counts: The counter's counts of `image`, if `source.counts` are the user's boxes.

    Returns:
        A candidate with the channels of `source.image`, not yet accepted, and the mask [H, W] of what changed.

    Raises:
        EditError: No edit brings the count nearer.
    """
    instances, other_masks = segment_scene(image, source.counts, detected_counts or source.counts, context)
    if detected_counts:
        instances = _prefer_detected_instances(instances, source.counts, detected_counts)
    channels = to_array(source.image)
    alpha = get_alpha(channels)
    edits_alpha = alpha is not None and has_transparent_background(alpha, [instance.mask for instance in instances])
    if alpha is not None and not edits_alpha:
        protected_mask = np.float32(0) if constraints.protected_mask is None else constraints.protected_mask
        constraints = replace(constraints, protected_mask=np.maximum(protected_mask, alpha < 0.5))
    planner = EditPlanner(
        image,
        instances,
        constraints,
        context.config.seed,
        other_masks=other_masks,
        get_inpainter=context.load_inpainter,
    )

    def search_scene(scene: ExtendedScene) -> tuple[list[InpaintedEdit], ImageCounts]:
        counts = scene.translate_counts(source.counts)
        if detected_counts:
            return search_given_edits(scene.planner, counts, scene.translate_counts(detected_counts), prompts, context)
        return search_edits(scene.planner, counts, prompts, context)

    scene = ExtendedScene(planner)
    try:
        drawn = None if edits_alpha else search_instruction_edits(planner, source.counts, context, detected_counts)
        changes, counts = drawn or search_scene(scene)
    except NoRoomError:
        if not constraints.can_extend or constraints.placement_mask is not None:
            raise
        scene = extend_scene(planner, source.counts, prompts, context)
        changes, counts = search_scene(scene)
    if not changes:
        raise EditError("no edit brought the count nearer")
    all_changes = [*scene.changes, *changes]
    changed_mask = np.ceil(merge_masks(inpainting.get_layers(all_changes), get_image_box(scene.planner.image)))
    edits = [change.edit for change in changes]
    edited_rgb = inpainting.apply_edits(scene.planner.image, changes)
    edited = merge_channels(
        pad_columns(channels, scene.margins), edited_rgb, changed_mask, edits if edits_alpha else []
    )
    context.notes += _describe_ignored_marks(planner, edits)
    return Attempt(
        "edit",
        to_tensor(edited),
        counts,
        source=source,
        description=_describe_edits(changes, counts, scene.margins, context),
        count_change=sum(edit.count_change for edit in edits),
        quality=get_lowest_quality(all_changes),
        margins=scene.margins,
    ), changed_mask


def segment_scene(
    image: Array, counts: ImageCounts, detected_counts: ImageCounts, context: EditContext
) -> tuple[list[Instance], list[Patch]]:
    """Return the objects of `counts`, and the masks of the others that the counter saw for `detected_counts`."""
    for result, count_error in zip(counts.results, counts.count_errors, strict=True):
        if count_error and (result.is_occluded or (result.reason and is_densely_occluded(result.detections.boxes))):
            raise EditError("they overlap densely, so no object is complete and no background is visible")
    boxes = counts.detections.boxes
    other_boxes = max((result.scene_boxes for result in detected_counts.results), key=len)
    other_boxes = other_boxes[~edit_checks.has_overlapping_box(other_boxes, boxes, COUNTED_IOU_THRESHOLD)]
    masks = iter(context.segment_boxes(image, boxes, other_boxes[:MAX_OTHER_OBJECTS]))
    instances: list[Instance] = []
    for noun_index, result in enumerate(counts.results):
        for index, score in enumerate(result.detections.scores.tolist()):
            has_wrong_color = index in result.color_mismatches
            instances.append(Instance(noun_index, len(instances) + 1, next(masks), score, has_wrong_color))
    return add_other_objects(instances, list(masks))


def _prefer_detected_instances(
    instances: Sequence[Instance], given: ImageCounts, detected: ImageCounts
) -> list[Instance]:
    """Score the user's objects so that the planner edits those that the counter detects, which it can confirm."""
    scores: list[float] = []
    for given_result, result, count_error in zip(given.results, detected.results, given.count_errors, strict=True):
        is_detected = edit_checks.has_overlapping_box(given_result.detections.boxes, result.detections.boxes)
        scores += (~is_detected if count_error > 0 else is_detected).float().tolist()  # a low score is erased first
    return [replace(instance, score=score) for instance, score in zip(instances, scores, strict=True)]


def _describe_ignored_marks(planner: EditPlanner, edits: Sequence[Edit]) -> list[str]:
    if planner.constraints.has_erase_marks and not planner.marked_ids:
        return ["The marks for erasing touch no counted object, so they were not used."]
    kept_ids = sorted(planner.marked_ids - {edit.instance.instance_id for edit in edits if edit.count_change < 0})
    reason = "The target count needs no more erasures, the `keep` mask covers them, or erasing them failed."
    return [f"Marked, but not erased: no. {', '.join(map(str, kept_ids))}. {reason}"] if kept_ids else []


def _describe_edits(
    changes: Sequence[InpaintedEdit], counts: ImageCounts, margins: tuple[int, int], context: EditContext
) -> str:
    edits = [change.edit for change in changes]
    request = counts.request
    sentences = [f"Extended the image by {sum(margins)} pixels."] if any(margins) else []
    erasures = sorted((edit for edit in edits if edit.count_change < 0), key=lambda edit: edit.instance.instance_id)
    if erasures:
        sentences.append(f"Erased no. {', '.join(str(edit.instance.instance_id) for edit in erasures)}.")
    sentences += [
        f"An object is still counted where no. {edit.instance.instance_id} was."
        for edit in erasures
        if edit_checks.is_still_detected(edit, counts)
    ]
    if copy_counts := Counter(edit.instance.noun_index for edit in edits if edit.count_change > 0):
        copies = [format_count(count, request.nouns[index]) for index, count in sorted(copy_counts.items())]
        sentences.append(f"Added {' and '.join(copies)}.")
    pasted_count = sum(not (change.inpainted_layer or change.instruction) for change in changes)
    if context.backend and context.config.strength and pasted_count:
        sentences.append(f"Edits that are not resampled, since that spoiled them or was not possible: {pasted_count}.")
    return " ".join(sentences)
