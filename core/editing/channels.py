"""Merges an edit, which is RGB over white, into an image's 1 to 4 channels."""

from collections.abc import Sequence

from ..image_io.tensors import Array
from .patch import Patch, crop_array, merge_masks
from .planner import Edit


def get_alpha(channels: Array) -> Array | None:
    return channels[..., -1] if channels.shape[2] in (2, 4) else None


def has_transparent_background(alpha: Array, masks: Sequence[Patch]) -> bool:
    """Return whether the objects' surroundings are mostly transparent, so that `alpha` holds their shapes."""
    transparency = Patch(1 - alpha)
    transparent_area = ring_area = 0
    for mask in masks:
        dilated = mask.dilate_mask(0.2 * mask.size)
        ring = dilated.values * (1 - merge_masks(masks, dilated.box))
        transparent_area += ((transparency.to_array(dilated.box) > 0.9) * ring).sum()
        ring_area += ring.sum()
    return transparent_area > 0.5 * ring_area


def merge_channels(channels: Array, edited_image: Array, changed_mask: Array, alpha_edits: Sequence[Edit]) -> Array:
    """Return `channels` [H, W, 1 to 4] with `edited_image`, which is RGB over white, where `changed_mask` is positive.

    Only `alpha_edits` change the alpha channel.
    """
    result = channels.copy()
    is_changed = changed_mask > 0
    colors = edited_image[is_changed]
    if (alpha := get_alpha(result)) is not None:
        for edit in alpha_edits:
            layer_alpha = crop_array(alpha, edit.layer.box)
            layer_alpha += edit.layer.mask.values * ((1 if edit.count_change > 0 else 0) - layer_alpha)
        colors = (1 - (1 - colors) / alpha[is_changed][:, None].clip(min=1e-3)).clip(0, 1)
    is_gray = channels.shape[2] < 3
    result[..., : 1 if is_gray else 3][is_changed] = colors.mean(1, keepdims=True) if is_gray else colors
    return result
