"""Decides which object is best erased, and which pixels go with it."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..image_io.tensors import Array
from .fill import Inpainter, fill_region
from .instance_masks import (
    compute_contact_fraction,
    compute_hiding_fraction,
    is_resting_on,
    is_truncated,
    merge_occluders,
)
from .missed_parts import find_missed_parts
from .patch import Patch, get_image_box, get_union_box, merge_masks, pad_box
from .rows import count_enclosing_pairs
from .scene import Instance
from .shadows import estimate_shadow

_MARGIN = 0.05  # around an erased object, in object sizes
_FEATHER = 0.04


def compute_erasure_costs(image: Array, instances: Sequence[Instance], other_masks: Sequence[Patch]) -> list[float]:
    """Return how visible each erasure would be.

    It is low for a small, uncertain or truncated object at a row's end that touches, hides and carries nothing.
    """
    masks = [instance.mask for instance in instances]
    median_size = np.median([mask.size for mask in masks])
    costs = []
    for instance, pair_count in zip(instances, count_enclosing_pairs(masks), strict=True):
        mask = instance.mask
        neighbors = [other for other in (*masks, *other_masks) if other is not mask]
        cost = np.log(mask.size / median_size) + 10 * mask.values.sum() / (image.shape[0] * image.shape[1])
        cost += 2 * instance.score - (0.5 if is_truncated(mask, image) else 0)
        cost += 2 * compute_contact_fraction(mask, neighbors) + 12 * compute_hiding_fraction(mask, neighbors)
        carried_count = sum(other in instance.attachments or is_resting_on(other, mask) for other in neighbors)
        costs.append(float(cost + 0.7 * min(pair_count, 2) + 2 * min(carried_count, 2)))
    return costs


def erase_object(
    image: Array, instance: Instance, neighbor_masks: Sequence[Patch], inpainter: Inpainter, margin_factor: float = 1
) -> Patch:
    """Return a layer that covers the object, its attachments and its shadow with a margin, but no `neighbor_masks`."""
    mask = instance.mask
    shadow = estimate_shadow(image, mask, [*neighbor_masks, *instance.attachments])
    parts = [mask, *instance.attachments, Patch(shadow.values > 0.02, shadow.x, shadow.y)]
    parts.append(find_missed_parts(image, mask, neighbor_masks))
    box = get_union_box(parts)
    covered = Patch(ndimage.binary_fill_holes(merge_masks(parts, box)), *box[:2]).trim_margins()
    hole = covered.dilate_mask(1.5 + margin_factor * _MARGIN * mask.size, feather=1.5 + _FEATHER * mask.size)
    box = pad_box(hole.box, 0, get_image_box(image))
    hole = Patch(hole.to_array(box) * (1 - merge_occluders(neighbor_masks, box).values), *box[:2])
    return fill_region(image, hole, neighbor_masks, inpainter)
