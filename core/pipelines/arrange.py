"""Lays out N complete objects, and resamples them at the highest strength that keeps their count."""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import cycle, islice
from random import Random

import numpy as np
from torch import Tensor
from torchvision.ops import box_iou

from ...counters.boxes import PixelBox, compute_box_ioa, compute_row_max
from ...counters.registry import can_count_with_detr
from ...counters.types import CountResult, Detections, ImageCounts, UnverifiedReason
from ..backends.base import CONNECTED_PROMPT, Backend
from ..editing.collage_resampling import CollageRestorer
from ..editing.compositing import Canvas, LayoutConfig, create_collage
from ..editing.cutouts import Cutout
from ..editing.instance_masks import is_truncated
from ..editing.matting import estimate_plain_background
from ..editing.patch import Patch, resize_array
from ..errors import InvalidInputError
from ..image_io.tensors import Array, to_array, to_rgb, to_tensor
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.background import EMPTY_SCENE
from ..prompts.morphology import format_count, singularize_word
from ..prompts.prompt import Prompt
from ..prompts.request import CountRequest
from ..prompts.rewrite import create_background_prompt, create_object_prompt, get_medium
from ..results import Attempt, PipelineResult, ProgressCallback
from ..validation import MAX_COUNT, validate_range
from .acceptance import validate_counter_config
from .configs import EditConfig
from .cutout_extraction import CutoutExtractor, select_separate_cutouts
from .edit_context import EditContext, to_boxes
from .given_boxes import create_given_result

OBJECT_PROMPT_COUNTS = 1, 3, 5  # the number of objects that each render of one noun requests
MAX_RESAMPLING_RENDERS = 3
STRENGTH_STEP = 0.15  # until the bisection has both bounds
POSITION_IOU_THRESHOLD = 0.5  # above it, an object has kept its position
MIN_OBJECT_IOA = 0.5  # below it, a detection belongs to the background and not to a pasted object
DEFAULT_BACKGROUND_GRAY = 0.92


def run_arrange(
    request: CountRequest,
    *,
    loader: ModelLoader,
    counter_config: CounterConfig | None = None,
    backend: Backend | None = None,
    prompt: Prompt | None = None,
    objects: Tensor | None = None,
    object_masks: Tensor | None = None,
    canvas: Canvas,
    layout: LayoutConfig = LayoutConfig(),
    config: EditConfig = EditConfig(),
    on_progress: ProgressCallback | None = None,
) -> PipelineResult:
    """Return an image with the objects of `request`. The result's baseline is the collage.

    Exact copies and a canvas with alpha are not resampled. With alpha, the image is straight RGBA.

    Args:
        counter_config: If None, a single noun that DETR cannot count in the collage is counted by example.
        objects: [N, 1 to 4, H, W], with one object in each image. If None, `backend` generates them from `prompt`.
        object_masks: [M, h, w] at any size: one for all images, one for each, or one for each object of a single image.
    """
    validate_range("The number of objects", sum(request.target_counts), 1, MAX_COUNT)
    validate_counter_config(counter_config)
    if objects is None and not (backend and prompt):
        raise InvalidInputError("Without `objects`, both a model and a prompt are required to generate them.")
    use_demo_counter = counter_config is None and bool(backend and backend.is_demo)
    allow_exemplar = counter_config is None and not use_demo_counter
    counter = None
    if not allow_exemplar or len(request.nouns) > 1 or can_count_with_detr(request.nouns):
        counter = loader.load_counter(counter_config, request.nouns, is_demo=use_demo_counter)
    context = EditContext(loader, counter, backend, config, on_progress)
    arranger = Arranger(request, prompt, context, allow_exemplar=allow_exemplar, allow_several=layout.has_variation)

    max_length = np.inf
    if objects is None:
        assert backend
        cutouts = [arranger.generate_cutouts(i) if count else [] for i, count in enumerate(request.target_counts)]
        # Resampling works best if objects are no larger than the model generated them.
        scale = np.sqrt(canvas.width * canvas.height) / backend.resolution
        max_length = scale * np.mean([cutout.length for noun_cutouts in cutouts for cutout in noun_cutouts])
    else:
        cutouts = arranger.extract_user_cutouts(objects, object_masks)
    is_ambiguous = bool(arranger.extractor.ambiguous_cutouts)
    can_vary = layout.has_variation and not canvas.has_alpha and not is_ambiguous
    is_resampled = can_vary and config.strength > 0 and backend is not None
    background = arranger.create_background(canvas)
    image, masks = arranger.paste_objects(cutouts, background, layout, max_length)
    is_uniform = bool((background == background[0, 0]).all())
    # The counter must see the collage if it is to count a resampling, or to find the same objects in the background.
    measured_counts = arranger.count_collage(image, masks) if is_resampled or not is_uniform else None
    best = collage = _create_attempt(image, measured_counts or _count_pasted_objects(request, masks), masks)
    if is_resampled:
        best = arranger.resample_collage(collage, masks, prompt.text if prompt else CONNECTED_PROMPT)
    if best is collage and (is_ambiguous or not (measured_counts and measured_counts.verified)):
        counts = arranger.count_known_objects(cutouts, masks, None if is_uniform else background)
        best = collage = replace(collage, counts=counts)
    context.notes[:] = dict.fromkeys(context.notes)
    result = context.create_result(collage, best, best.description)
    return replace(result, object_masks=[mask for noun_masks in masks for mask in noun_masks])


@dataclass
class Arranger:
    """The stages of arranging, which Count Sampler also runs. Cutouts and masks are in one list per noun."""

    request: CountRequest
    prompt: Prompt | None
    context: EditContext
    allow_exemplar: bool = False  # count by example if `context.counter` is None, or fails on the collage
    allow_several: bool = True  # take every separate object of an image, and not only the largest

    def __post_init__(self) -> None:
        self.extractor = CutoutExtractor(self.context, allow_undetected=self.allow_exemplar)
        self._plain_background: Array | None = None  # the plain background of a render
        self._background: Array | None = None  # of the latest collage
        if self.context.config.budget is None:
            self.context.render_budget.limit += len(self.request.nouns) - 1

    def generate_cutouts(self, noun_index: int) -> list[Cutout]:
        """Render one noun alone and cut it out. A detector can select among several, so later renders request more."""
        assert self.prompt and self.context.backend
        noun = self.prompt.subjects[noun_index]
        resolution = self.context.backend.resolution
        empty_image = np.zeros((resolution, resolution, 3), np.float32)
        for object_count in OBJECT_PROMPT_COUNTS:
            text = create_object_prompt(self.prompt, noun_index, 1 if self.allow_exemplar else object_count)
            image = self.context.inpaint_image(text, empty_image, strength=1)
            cutouts = self._extract_generated_cutouts(image, noun)
            if complete_cutouts := [cutout for cutout in cutouts if not is_truncated(cutout.foreground, image)]:
                return self._limit_cutouts(complete_cutouts)
        raise InvalidInputError(
            f"The model generated no complete, separate {singularize_word(noun)} in {len(OBJECT_PROMPT_COUNTS)} "
            "renders. Try another seed."
        )

    def extract_user_cutouts(self, objects: Tensor, object_masks: Tensor | None) -> list[list[Cutout]]:
        """Cut out each object by its mask, else by its alpha, else by segmentation. See `run_arrange` for shapes."""
        nouns = self.request.nouns
        object_count = len(objects) if object_masks is None or len(objects) > 1 else len(object_masks)
        validate_range("The number of objects", object_count, 1, MAX_COUNT)
        if len(nouns) not in (1, object_count):
            raise InvalidInputError(
                f"There are {object_count} objects for {len(nouns)} nouns. Give one for each, in their order."
            )
        if object_masks is not None and len(object_masks) not in (1, object_count):
            raise InvalidInputError(
                f"There are {len(object_masks)} masks for {object_count} objects. Give one, or one for each."
            )
        cutouts: list[list[Cutout]] = [[] for _ in nouns]
        for index in range(object_count):
            if index < len(objects):
                image, alpha = _split_alpha(objects[index])
            mask = None
            if object_masks is not None:
                mask = object_masks[index % len(object_masks)].float().cpu().numpy()
                mask = resize_array(mask, width=image.shape[1], height=image.shape[0]).clip(0, 1)
            noun_index = index % len(nouns)
            image_cutouts = self.extractor.extract_user_object(image, alpha, mask, nouns[noun_index])
            if not image_cutouts:
                raise InvalidInputError(
                    f'No separate object was detected in image {index + 1} of `objects` for "{nouns[noun_index]}". '
                    "Mark it in `objects_mask`."
                )
            cutouts[noun_index] += self._limit_cutouts(image_cutouts)
        return cutouts

    def _limit_cutouts(self, cutouts: list[Cutout]) -> list[Cutout]:
        return cutouts if self.allow_several else [max(cutouts, key=lambda cutout: cutout.length)]

    def _extract_generated_cutouts(self, image: Array, noun: str) -> list[Cutout]:
        """Return the separate objects. A detector goes first, since SAM alone may cut two that touch as one."""
        if self.context.counter:
            detections = self.context.count_objects(image, CountRequest((noun,))).detections
            if len(detections):
                return self.extract_separate_cutouts(image, detections, has_one_noun=True)
        cutouts = self.extractor.extract_undetected_object(image, noun)
        if cutouts:
            self._record_plain_background(image, [cutout.foreground.mask for cutout in cutouts])
        return cutouts

    def extract_separate_cutouts(
        self, image: Array, detections: Detections, *, has_one_noun: bool = False
    ) -> list[Cutout]:
        """Cut out the `detections` that have a high score, lie inside the render `image` and touch no other.

        `has_one_noun` says that `image` lacks the request's other nouns, which would stay in its background.
        """
        masks = self.context.segment_boxes(image, detections.boxes)
        if has_one_noun or len(self.request.nouns) == 1:
            self._record_plain_background(image, masks)
        return select_separate_cutouts(image, masks, detections.scores, is_render=True)

    def _record_plain_background(self, image: Array, masks: Sequence[Patch]) -> None:
        if (
            self.prompt
            and not _has_scene(self.prompt)
            and (plain_background := estimate_plain_background(image, masks)) is not None
        ):
            self._plain_background = plain_background

    def create_layout(
        self, cutouts: Sequence[Sequence[Cutout]], canvas: Canvas, layout: LayoutConfig
    ) -> tuple[Attempt, list[list[Patch]]]:
        """Return the collage with the counter's counts, and its objects' masks."""
        image, masks = self.paste_objects(cutouts, self.create_background(canvas), layout)
        return _create_attempt(image, self.count_collage(image, masks), masks), masks

    def create_background(self, canvas: Canvas) -> Array:
        """Return the user's background, else the prompt's scene, else the render's background, else light gray.

        A prompt without a scene leaves a caption with no content. A model that samples without guidance, as a
        distilled one does, draws an arbitrary or incoherent image for that.
        """
        if canvas.background is not None:
            return canvas.background
        if self._plain_background is not None:
            return resize_array(self._plain_background, canvas.width, canvas.height)
        background = np.full((canvas.height, canvas.width, 3), DEFAULT_BACKGROUND_GRAY, np.float32)
        if self.prompt and self.context.backend:
            return self.context.inpaint_image(create_background_prompt(self.prompt), background, strength=1)
        return background

    def paste_objects(
        self, cutouts: Sequence[Sequence[Cutout]], background: Array, layout: LayoutConfig, max_length: float = np.inf
    ) -> tuple[Array, list[list[Patch]]]:
        """Return the collage and its objects' masks. `max_length` limits an object's size, in pixels."""
        context = self.context
        self._background = background
        instances = [
            (noun_index, cutout)
            for noun_index, target_count in enumerate(self.request.target_counts)
            for cutout in islice(cycle(cutouts[noun_index]), target_count)
        ]
        seed = context.config.seed
        if layout.layout == "scattered":
            Random(seed).shuffle(instances)
        context.report_stage("Laying out")
        objects = [cutout for _, cutout in instances]
        image, object_masks = create_collage(
            background, objects, layout, max_length=max_length, seed=seed, check_cancelled=context.check_cancelled
        )
        masks: list[list[Patch]] = [[] for _ in cutouts]
        for (noun_index, _), mask in zip(instances, object_masks, strict=True):
            masks[noun_index].append(mask)
        return image, masks

    def count_known_objects(
        self, cutouts: Sequence[Sequence[Cutout]], masks: Sequence[Sequence[Patch]], background: Array | None
    ) -> ImageCounts:
        """Return the number of pasted objects, plus those that the counter finds in `background` if it is given."""
        context = self.context
        context.notes.append("This is the count of the pasted copies. Check that each shows one whole object.")
        results = list(_count_pasted_objects(self.request, masks).results)
        if background is not None:
            extras = context.count_objects(background, self.request).results
            results = list(map(_add_background_objects, results, extras))
            for extra, noun in zip(extras, self.request.nouns, strict=True):
                if extra.count:
                    context.notes.append(f"The background already has {format_count(extra.count, noun)}.")
        for index, noun_cutouts in enumerate(cutouts):
            copies = islice(cycle(noun_cutouts), len(masks[index]))
            if ambiguous_count := sum(cutout in self.extractor.ambiguous_cutouts for cutout in copies):
                result = results[index].with_reason(UnverifiedReason.UNCONFIRMED_OBJECTS, count=ambiguous_count)
                results[index] = result.with_range(result.count, result.count + ambiguous_count)
                context.notes.append("A cutout seems to hold several objects. Mark one of them in `objects_mask`.")
        return ImageCounts(self.request, results)

    def count_collage(self, image: Array, masks: Sequence[Sequence[Patch]]) -> ImageCounts:
        """Count the collage `image` with the counter. If the detector fails, count by example from here on."""
        context = self.context
        boxes = to_boxes(masks[0])
        if context.counter:
            counts = context.count_objects(image, self.request)
            # An exemplar might not match the objects that the background already had.
            has_others = (compute_row_max(compute_box_ioa(counts.detections.boxes, boxes)) < MIN_OBJECT_IOA).any()
            if counts.verified or has_others or len(self.request.nouns) > 1 or not self.allow_exemplar:
                return counts
        context.notes.append("They are counted by example: as things that are like the first, whatever that is.")
        config = CounterConfig(exemplar_counter=context.loader.load_exemplar_counter(to_tensor(image), boxes[:1]))
        context.counter = context.loader.load_counter(config, self.request.nouns)
        return context.count_objects(image, self.request)

    def resample_collage(
        self, collage: Attempt, masks: Sequence[Sequence[Patch]], text: str, *, maximize_strength: bool = True
    ) -> Attempt:
        """Bisect the strength, and return the strongest resampling that keeps the layout, or else `collage`.

        Without `maximize_strength`, return the first one that keeps it.
        """
        context = self.context
        best = collage
        source = to_array(collage.image)
        assert self._background is not None
        restorer = CollageRestorer(source, self._background, [mask for noun_masks in masks for mask in noun_masks])
        low = 0.0
        high = 1.0
        strength = context.config.strength
        for _ in range(MAX_RESAMPLING_RENDERS):
            if not (0 < strength < 1 and context.can_resample(strength)):
                break
            output = context.inpaint_image(text, source, strength=strength, mask=restorer.resampling_mask)
            image = restorer.restore_background(output)
            counts = context.count_objects(image, self.request)
            is_kept = counts.is_accepted and _has_kept_layout(counts, collage.counts, masks)
            if is_kept and not restorer.has_stray_content(image, _match_boxes(restorer.object_masks, counts)):
                description = f"{collage.description.removesuffix('.')}, and resampled at {strength:.2f}."
                best = Attempt("resampled", to_tensor(image), counts, source=collage, description=description)
                low = strength
                if not maximize_strength:
                    break
            else:
                high = strength
            if low and high < 1:
                strength = (low + high) / 2
            else:
                strength += STRENGTH_STEP if low else -STRENGTH_STEP
        if best is collage and context.backend and context.config.strength:
            context.notes.append("No resampling kept the count and the background, so this is the collage itself.")
        return best


def _has_scene(prompt: Prompt) -> bool:
    """Return whether `prompt` says more than its objects and its medium."""
    caption = create_background_prompt(prompt).strip(" .!").lower()
    return caption not in (EMPTY_SCENE, f"{get_medium(prompt).lower()} of {EMPTY_SCENE}")


def _split_alpha(image: Tensor) -> tuple[Array, Array | None]:
    """Return `image` [1 to 4, H, W] as colors [H, W, 3], and its alpha [H, W] if it has one."""
    channels = image.movedim(0, -1).cpu()
    if channels.shape[-1] not in (2, 4):
        return to_array(to_rgb(channels)), None
    return to_array(to_rgb(channels[..., :-1])), to_array(to_rgb(channels[..., -1]))[..., 0]


def _create_attempt(image: Array, counts: ImageCounts, masks: Sequence[Sequence[Patch]]) -> Attempt:
    return Attempt("collage", to_tensor(image), counts, description=f"Laid out {sum(map(len, masks))}.")


def _count_pasted_objects(request: CountRequest, masks: Sequence[Sequence[Patch]]) -> ImageCounts:
    return ImageCounts(request, [create_given_result(to_boxes(noun_masks)) for noun_masks in masks])


def _add_background_objects(pasted: CountResult, extra: CountResult) -> CountResult:
    """Return the sum of both counts, with the doubts of `extra`. To have detected none is no doubt here."""
    if not extra.count and extra.reason in (UnverifiedReason.NOT_DETECTED, UnverifiedReason.NO_EXEMPLAR_MATCH):
        return pasted
    detections = replace(Detections.from_parts([pasted.detections, extra.detections]), class_ids=None)
    total = CountResult.from_detections(detections)
    return replace(extra, count=total.count, detections=total.detections, color_mismatches=(), label="")


def _match_boxes(masks: Sequence[Patch], counts: ImageCounts) -> list[PixelBox]:
    """Return the detected box that overlaps each of `masks` most."""
    boxes = counts.detections.boxes
    return boxes[box_iou(to_boxes(masks), boxes).argmax(1)].round().long().tolist()


def _has_kept_layout(counts: ImageCounts, collage_counts: ImageCounts, masks: Sequence[Sequence[Patch]]) -> bool:
    """Return whether every mask still has its object, and no noun has more ambiguous boxes than in the collage."""
    return all(
        (compute_row_max(box_iou(to_boxes(noun_masks), new.detections.boxes)) > POSITION_IOU_THRESHOLD).all()
        and len(new.ambiguous_boxes) <= len(old.ambiguous_boxes)
        for noun_masks, new, old in zip(masks, counts.results, collage_counts.results, strict=True)
    )
