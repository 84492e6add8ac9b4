"""Fixes an image's count, and arranges objects on a canvas."""

from collections.abc import Collection, Sequence
from dataclasses import replace
from typing import TYPE_CHECKING

from ..core.editing import LAYOUTS
from ..core.errors import InvalidInputError
from ..core.pipelines import configs
from ..core.pipelines.configs import EditConfig
from ..core.prompts.parser import parse_prompt
from ..core.prompts.prompt import Prompt
from ..core.prompts.request import CountRequest
from ..core.sampler_config import SamplerConfig
from ..core.validation import validate_canvas_size
from . import options
from .counting import Exemplar
from .models import create_counter_config, get_loader, validate_nouns
from .options import PathInput

if TYPE_CHECKING:
    from torch import Tensor

    from ..core.image_io.source_image import FloatArray
    from ..core.results import PipelineResult, ProgressCallback
    from .boxes import BoxInput
    from .images import ImageInput
    from .masks import UserMask


def fix_count(
    image: "ImageInput",
    noun: str = "",
    count: int | None = None,
    *,
    erase: Collection[int] = (),
    erase_mask: "ImageInput | UserMask | None" = None,
    keep: "ImageInput | UserMask | None" = None,
    add_in: "ImageInput | UserMask | None" = None,
    extend: bool = False,
    model: PathInput = "",
    prompt: str = "",
    seed: int = 0,
    sampler_config: SamplerConfig = options.DEFAULT_SAMPLER_CONFIG,
    exemplar: "Exemplar | None" = None,
    detector: str = "auto",
    threshold: float = 0.0,
    boxes: "BoxInput | None" = None,
    box_labels: Sequence[str] = (),
    on_progress: "ProgressCallback | None" = None,
    is_command_line: bool = False,
) -> "PipelineResult":
    """Erase or copy objects until `image` has the target count. It is unchanged unless an edit is accepted.

    `image`, `noun`, `count`, `exemplar`, `detector`, `threshold`, `boxes` and `box_labels` are as in `count_objects`.
    With `boxes`, the counter only confirms the edits. An edit that fails the quality check is returned with
    `needs_retouch`, and is not verified.

    Args:
        erase: Objects to erase first, numbered from 1 in the order of `count_objects`' detections.
        erase_mask: Any stroke or click on an object erases it first. A mask is an image, or a boolean array or
            tensor, with the proportions of `image`: white on black, or with alpha as a mask editor saves it.
        keep: A mask under which no pixel changes.
        add_in: A mask inside which copies go.
        extend: Widens an image that has no room for a copy.
        model: Resamples the edits; as in `generate_image`. Without it, nothing is resampled.
        prompt: What the image shows, for `model`. Without `noun`, it also gives the targets.
        is_command_line: Whether the summary's advice names the command's options, and not these parameters.
    """
    options.validate_box_labels(box_labels, has_boxes=boxes is not None)
    request, parsed_prompt = options.parse_fix_targets(
        noun, count, prompt, has_model=bool(model), has_exemplar=exemplar is not None
    )
    config = EditConfig(seed=seed)
    options.resolve_sampler_config(sampler_config, model)

    from .images import load_editing_image, to_opaque_srgb
    from .masks import MAX_ERASE_FRACTION, load_mask

    pixels, source_image = load_editing_image(image)  # a bad file is rejected before torch is imported
    notes = [source_image.conversion_note] if source_image and source_image.conversion_note else []

    def fit_mask(mask: "ImageInput | UserMask | None", name: str, max_fraction: float = 1.0) -> "FloatArray | None":
        if mask is None:
            return None
        values, note = load_mask(mask, name).fit_to_image(image, pixels, max_fraction=max_fraction)
        notes.append(note)
        return values

    protected_mask = fit_mask(keep, "`keep`")
    placement_mask = fit_mask(add_in, "`add_in`")
    erase_priority_mask = fit_mask(erase_mask, "`erase_mask`", MAX_ERASE_FRACTION)

    from ..core.editing.planner import EditConstraints
    from ..core.image_io.tensors import to_tensor
    from ..core.pipelines.fix import run_fix
    from ..core.pipelines.given_boxes import count_given_boxes
    from ..core.reporting import API_TERMS, COMMAND_TERMS
    from ..counters.exemplar_counter import ExemplarCounter
    from .boxes import to_boxes

    given_boxes = None if boxes is None else to_boxes(boxes, "boxes")
    if given_boxes is not None:
        count_given_boxes(given_boxes, box_labels, request, pixels.shape[:2])  # rejects them before a model loads
    loader = get_loader()
    if exemplar is not None and not isinstance(exemplar, ExemplarCounter):
        exemplar = loader.load_exemplar_counter(to_opaque_srgb(pixels, source_image), to_boxes(exemplar, "exemplar"))
    counter_config = create_counter_config(detector, threshold, model=model, exemplar_counter=exemplar)
    validate_nouns(request.nouns, counter_config, model)
    result = run_fix(
        to_tensor(pixels),
        request,
        loader=loader,
        counter_config=counter_config,
        backend=loader.load_backend(str(model), sampler_config) if model else None,
        prompt=parsed_prompt,
        boxes=given_boxes,
        box_labels=box_labels,
        constraints=EditConstraints(
            protected_mask=protected_mask,
            placement_mask=placement_mask,
            erase_priority_mask=erase_priority_mask,
            erase_priority_ids=tuple(erase),
            can_extend=extend,
        ),
        config=config,
        to_srgb=source_image.to_srgb if source_image else None,
        notes=notes,
        terms=COMMAND_TERMS if is_command_line else API_TERMS,
        on_progress=on_progress,
    )
    return replace(result, source_image=source_image)


def arrange_objects(
    prompt: str | Prompt,
    *,
    objects: "ImageInput | None" = None,
    background: "ImageInput | None" = None,
    object_mask: "ImageInput | None" = None,
    background_color: str = "",
    variation: bool = True,
    width: int = 0,
    height: int = 0,
    strength: float = EditConfig.strength,
    layout: str = LAYOUTS[0],
    model: PathInput | None = None,
    seed: int = 0,
    budget: int | None = None,
    sampler_config: SamplerConfig = options.DEFAULT_SAMPLER_CONFIG,
    detector: str = "auto",
    threshold: float = 0.0,
    on_progress: "ProgressCallback | None" = None,
) -> "PipelineResult":
    """Lay out exactly the objects in `prompt`, and resample them as strongly as keeps their count.

    Args:
        objects: An image of the object to repeat, cut out by its alpha if it has one. By default `model` draws it.
        background: By default `model` draws the prompt's scene, or it is light gray.
        object_mask: Marks the object in `objects`, as `fix_count`'s masks do. Rough strokes are refined.
        background_color: In place of `background`: "transparent", or a color such as "white" or "#ffe8c0".
        variation: Varies the copies' size, rotation and tint. Without it, they are identical, and not resampled.
        width: With `height`, the size of the result. 0 follows `background`, or else `sampler_config`.
        strength: The noise of the first resampling. With 0, nothing is resampled, and a size may be up to 4,096.
        layout: scattered, grid, rows or ring.
        model: As in `generate_image`. The default is the demo without `objects`, and no model with them.
        budget: The maximum number of renders, including those of the objects and the background.
    """
    prompt = parse_prompt(prompt) if isinstance(prompt, str) else prompt
    config = options.create_arrange_config(prompt, layout=layout, seed=seed, budget=budget, strength=strength)
    model = model or ("demo" if objects is None else "")
    options.resolve_sampler_config(sampler_config, model)
    is_resampled = options.is_collage_resampled(
        model, strength=strength, variation=variation, background_color=background_color
    )
    validate_canvas_size(width, height, is_resampled=is_resampled)

    from ..core.editing.compositing import Canvas, LayoutConfig
    from ..core.image_io.tensors import to_array
    from ..core.pipelines.arrange import run_arrange
    from .images import load_editing_image, load_srgb_image, to_opaque_srgb

    object_image = None if objects is None else load_srgb_image(objects)
    object_masks = None if object_mask is None else _load_object_mask(object_mask, objects, object_image)
    background_image = None if background is None else to_array(to_opaque_srgb(*load_editing_image(background)))
    counter_config = create_counter_config(detector, threshold, model=model)
    if counter_config:
        validate_nouns(prompt.subjects, counter_config, model)
    backend = get_loader().load_backend(str(model), sampler_config) if model else None
    size = backend.sampler_config if backend and background is None else sampler_config
    canvas = Canvas.from_request(
        width or size.width,
        height or size.height,
        configs.DEFAULT_CANVAS_SIZE,
        background_image,
        color=background_color,
        is_resampled=is_resampled,
    )
    return run_arrange(
        CountRequest.from_prompt(prompt),
        loader=get_loader(),
        counter_config=counter_config,
        backend=backend,
        prompt=prompt,
        objects=object_image,
        object_masks=object_masks,
        canvas=canvas,
        layout=LayoutConfig(layout, has_variation=variation),
        config=config,
        on_progress=on_progress,
    )


def _load_object_mask(mask: "ImageInput", objects: "ImageInput | None", object_image: "Tensor | None") -> "Tensor":
    """Return `mask` as [1, H, W] at the size of `object_image`, which is `objects` decoded."""
    import torch

    from ..core.image_io.tensors import to_array
    from .masks import load_mask

    if objects is None or object_image is None:
        raise InvalidInputError("`object_mask` marks the object in `objects`, but no `objects` image is given.")
    values, _ = load_mask(mask, "`object_mask`").fit_to_image(objects, to_array(object_image))
    if values is None:
        raise InvalidInputError("`object_mask` marks nothing. Paint the object white on black, or leave the mask out.")
    return torch.from_numpy(values)[None]
