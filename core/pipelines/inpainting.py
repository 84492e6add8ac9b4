"""Resamples edits with the generator, and finds from a new count which of them failed."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
from torch import Tensor

from ...counters.boxes import PixelBox, compute_box_ioa, plan_crops
from ..backends.base import CONNECTED_PROMPT, Backend
from ..editing.fill import blend_seamlessly
from ..editing.patch import Patch, blur_array, crop_array, get_image_box, merge_masks, pad_box
from ..editing.planner import Edit, EditPlanner
from ..editing.quality import UNEDITED_QUALITY, EditQuality
from ..image_io.tensors import Array
from .edit_context import EditContext, to_boxes
from .latent_edit import LatentEditContext

CROP_CONTEXT_RATIO = 3  # the size of a crop over the size of its edit
MAX_FULL_IMAGE_DOWNSCALE = 1.5  # resampling an uncropped image that is shrunk further would blur the edit
MAX_COLOR_DRIFT = 0.04  # more is visible on a uniform background
OVERLAP_IOA_THRESHOLD = 0.3


@dataclass(frozen=True)
class InpaintPrompts:
    addition: str = CONNECTED_PROMPT  # the text for a region that must show an object
    erasure: str = ""  # and for one that must show none


@dataclass(frozen=True, eq=False)
class InpaintedEdit:
    edit: Edit
    strength: float  # 0 disables resampling
    inpainted_layer: Patch | None = None  # the generator's output, drawn over `edit.layer`
    is_retry: bool = False
    pasted_quality: EditQuality = UNEDITED_QUALITY  # of `edit.layer` alone
    inpainted_quality: EditQuality | None = None  # with `inpainted_layer`, once that is checked
    instruction: str = ""  # with which an ImageEditor drew `edit.layer`; empty for a fill or a paste

    @property
    def quality(self) -> EditQuality:
        return self.inpainted_quality or self.pasted_quality

    def with_strength(self, strength: float, *, is_retry: bool = False) -> "InpaintedEdit":
        """Return the same edit without its resampling, to be resampled at `strength`."""
        return InpaintedEdit(self.edit, strength, is_retry=is_retry, pasted_quality=self.pasted_quality)

    def has_overlap(self, boxes: Tensor) -> bool:
        layer_box = to_boxes([self.inpainted_layer or self.edit.layer])
        overlap = compute_box_ioa(boxes, layer_box)[:, 0].maximum(compute_box_ioa(layer_box, boxes)[0])
        return bool((overlap > OVERLAP_IOA_THRESHOLD).any())


def get_layers(changes: Sequence[InpaintedEdit]) -> list[Patch]:
    """Return the layers of `changes` in drawing order."""
    inpainted_layers = [change.inpainted_layer for change in changes if change.inpainted_layer]
    return [change.edit.layer for change in changes] + inpainted_layers


def apply_edits(image: Array, changes: Sequence[InpaintedEdit]) -> Array:
    """Return a copy of `image` [H, W, 3] with the layers of `changes`."""
    result = image.copy()
    for layer in get_layers(changes):
        layer.draw_on(result)
    return result


def resample_edits(
    planner: EditPlanner, changes: Sequence[InpaintedEdit], prompts: InpaintPrompts, context: EditContext
) -> list[InpaintedEdit]:
    """Inpaint the pending `changes`. Those with the same text and strength share a render if they fit in one crop.

    A change gets strength 0 if the budget runs out, or if the generator draws a new shape where an object was erased.
    """
    pending = [change for change in changes if change.strength and not change.inpainted_layer]
    if not (pending and (backend := context.backend)):
        return list(changes)
    image = apply_edits(planner.image, changes)
    object_masks = planner.get_masks_after([change.edit for change in changes])
    latent_context = context if isinstance(context, LatentEditContext) and context.can_resample_latent else None
    inpaint_image = latent_context.resample_latent if latent_context else context.inpaint_image
    updated = {change: change.with_strength(0) for change in pending}
    for (text, strength), group in _group_changes(pending, prompts, backend).items():
        masks = [_create_inpaint_mask(change.edit, object_masks, planner) for change in group]
        full_region = get_image_box(image), list(range(len(masks)))
        for box, indices in [full_region] if latent_context else _select_regions(masks, image, backend):
            if not context.can_resample(strength):
                break
            region_mask = merge_masks([masks[i] for i in indices], box)
            output = Patch(inpaint_image(text, crop_array(image, box), strength=strength, mask=region_mask), *box[:2])
            for i in indices:
                keeps_fill = group[i].edit.count_change < 0 and strength < 1
                erased_size = group[i].edit.mask.size if keeps_fill else None
                if layer := _blend_output(output, image, masks[i], [*masks, *object_masks], erased_size):
                    updated[group[i]] = replace(group[i], inpainted_layer=planner.clip_layer(layer))
        if latent_context:  # the next group continues from this one's latent
            image = apply_edits(planner.image, [updated.get(change, change) for change in changes])
            if all(updated[change].inpainted_layer for change in group):
                latent_context.keep_last_output(image)
    return [updated.get(change, change) for change in changes]


def _group_changes(
    changes: Sequence[InpaintedEdit], prompts: InpaintPrompts, backend: Backend
) -> dict[tuple[str, float], list[InpaintedEdit]]:
    """Group `changes` by text and strength. An inpainting model draws a hole from pure noise, as it was trained to."""
    groups = defaultdict(list)
    for change in changes:
        if change.edit.count_change > 0:
            groups[prompts.addition, change.strength].append(change)
        else:
            groups[prompts.erasure, 1.0 if backend.is_inpainting_model else change.strength].append(change)
    return groups


def _create_inpaint_mask(edit: Edit, object_masks: Sequence[Patch], planner: EditPlanner) -> Patch:
    """Return the region of `edit` with a feathered margin, without any other object or protected pixel."""
    edited_pixels = Patch(edit.layer.mask.values > 0.02, edit.layer.x, edit.layer.y)
    dilated = edited_pixels.dilate_mask(distance=0.08 * edit.mask.size, feather=2 + 0.12 * edit.mask.size)
    box = pad_box(dilated.box, margin=0, bounds=get_image_box(planner.image))
    alpha = dilated.to_array(box) * (1 - merge_masks([mask for mask in object_masks if mask is not edit.mask], box))
    if (protected_mask := planner.constraints.protected_mask) is not None:
        alpha *= crop_array(protected_mask, box) == 0
    return Patch(alpha, *box[:2])


def _select_regions(masks: Sequence[Patch], image: Array, backend: Backend) -> list[tuple[PixelBox, list[int]]]:
    """Return the regions of `image` to resample, each with the indices of its `masks`."""
    if backend.can_crop:
        return list(plan_crops(to_boxes(masks), image.shape[:2], backend.resolution, CROP_CONTEXT_RATIO))
    is_too_large = image.shape[0] * image.shape[1] > (MAX_FULL_IMAGE_DOWNSCALE * backend.resolution) ** 2
    return [] if is_too_large else [(get_image_box(image), list(range(len(masks))))]


def _blend_output(
    output: Patch, image: Array, mask: Patch, all_masks: Sequence[Patch], erased_size: float | None
) -> Patch | None:
    """Return `output` under `mask` as a layer. With `erased_size`, return None if it has a shape that the fill lacks.

    A round trip through the VAE shifts colors, which would show as a seam. So they are matched to the pixels of
    `image` outside `all_masks`.
    """
    box = pad_box(mask.box, margin=0.2 * mask.size, bounds=output.box)
    source = crop_array(image, box)
    is_background = merge_masks(all_masks, box) == 0
    colors = blend_seamlessly(output.to_array(box), source, is_background)
    alpha = mask.to_array(box)
    if erased_size is not None:
        drift = np.abs(blur_array(colors - source, erased_size / 10)).max(2) * alpha
        texture = np.abs(source - blur_array(source, erased_size / 2)).max(2)[is_background]
        if drift.max() > MAX_COLOR_DRIFT + 2 * (np.quantile(texture, 0.25) if len(texture) else 1):
            return None
    return Patch.from_colors(colors, alpha, box)
