"""Binarizes instance masks, and measures their shapes and their contact with one another."""

import math
from collections.abc import Sequence

import numpy as np
import torch
from scipy import ndimage

from ...counters.boxes import PixelBox
from ...counters.types import MaskLogits
from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .patch import Patch, blur_array, merge_masks, pad_box

_MIN_ANTIALIASING_SIGMA = 0.6  # pixels
_MAX_ANTIALIASING_SIGMA = 2.0
_CONTACT_DISTANCE = 0.02  # in object sizes
_BASE_TOLERANCE = 0.08  # in object sizes; bases that differ less leave the depth order uncertain
_MIN_CONTENT_FRACTION = 0.2  # a larger hole in a mask is the object's content, such as the coffee in a cup


def to_instance_mask(mask_logits: MaskLogits) -> Patch:
    """Binarize `mask_logits`, drop small components and fill large holes. An empty mask becomes its full box."""
    x0, y0, x1, y1 = mask_logits.box.round().long().tolist()
    mask = torch.zeros(max(y1 - y0, 1), max(x1 - x0, 1))
    MaskLogits(mask_logits.box.round() - torch.tensor([x0, y0] * 2), mask_logits.logits).draw_into(mask)
    _, labels, stats, _ = cv2.connectedComponentsWithStats(mask.byte().numpy())
    areas = stats[1:, cv2.CC_STAT_AREA]
    is_kept = np.isin(labels, 1 + np.flatnonzero(areas >= 0.05 * areas.max())) if len(areas) else labels == 0
    holes, _ = ndimage.label(ndimage.binary_fill_holes(is_kept) & ~is_kept)
    is_content = np.bincount(holes.ravel()) > _MIN_CONTENT_FRACTION * is_kept.sum()
    return Patch(is_kept | (is_content[holes] & (holes > 0)), x0, y0).trim_margins()


def get_base(mask: Patch) -> Patch:
    """Return the lowest 30 % of the rows of `mask`."""
    top = round(0.7 * len(mask.values))
    return Patch(mask.values[min(top, len(mask.values) - 1) :], mask.x, mask.y + top)


def is_truncated(mask: Patch, image: Array) -> bool:
    """Return whether `mask` touches the image border."""
    height, width = image.shape[:2]
    x0, y0, x1, y1 = mask.box
    return min(x0, y0, width - x1, height - y1) < max(2, round(0.004 * max(height, width)))


def is_fragmented(mask: Patch) -> bool:
    """Return whether `mask` has several components, because an occluder such as a fork or a rider crosses it."""
    return cv2.connectedComponents(mask.values.astype(np.uint8))[0] > 2  # the background is one label


def compute_convexity_defects(mask: Patch) -> Array:
    """Return the convex hull minus `mask`, over `mask.box`, divided by the mask's area."""
    contours, _ = cv2.findContours((mask.values > 0).astype(np.uint8), cv2.RETR_EXTERNAL, cv2.CHAIN_APPROX_SIMPLE)
    hull = cv2.fillConvexPoly(np.zeros_like(mask.values), cv2.convexHull(np.concatenate(contours)), (1,))
    return hull * (1 - mask.values) / mask.values.sum()


def compute_occluded_fraction(mask: Patch, other_masks: Sequence[Patch]) -> float:
    """Return the area of the convexity defects of `mask` that `other_masks` cover, divided by the mask's area."""
    occluders = merge_masks(other_masks, mask.box)
    return float((compute_convexity_defects(mask) * occluders).sum()) if occluders.any() else 0.0


def compute_contact_fraction(mask: Patch, other_masks: Sequence[Patch]) -> float:
    """Return the fraction of a ring around `mask` that `other_masks` cover."""
    dilated = mask.dilate_mask(0.1 * mask.size)
    ring = dilated.values * (1 - mask.to_array(dilated.box))
    return float((ring * merge_masks(other_masks, dilated.box)).sum() / ring.sum())


def compute_raggedness(mask: Patch) -> float:
    """Return the fraction of the outline that smoothing removes. It is high where a segmenter was uncertain."""
    values = mask.to_array(pad_box(mask.box, 2))
    outlines = (
        cv2.findContours(region.astype(np.uint8), cv2.RETR_LIST, cv2.CHAIN_APPROX_NONE)[0]
        for region in (values > 0.5, blur_array(values, sigma=max(0.5, mask.size / 50)) > 0.5)
    )
    length, smooth_length = (sum(map(len, contours)) for contours in outlines)
    return max(0.0, 1 - smooth_length / max(1, length))


def is_resting_on(mask: Patch, support: Patch) -> bool:
    """Return whether `mask` is centered over `support`, with its base at the top of it."""
    x0, top, x1, _ = support.box
    is_over = x0 < (mask.box[0] + mask.box[2]) / 2 < x1
    return is_over and -0.05 < (mask.box[3] - top) / len(support.values) < 0.4


def get_contact_band(mask: Patch, other_masks: Sequence[Patch]) -> Array:
    """Return the part of `mask` that is next to `other_masks`, over `mask.box`."""
    distance = 2 + 2 * _CONTACT_DISTANCE * mask.size
    box = pad_box(mask.box, distance)
    return mask.values * Patch(merge_masks(other_masks, box), *box[:2]).dilate_mask(distance).to_array(mask.box)


def merge_occluders(masks: Sequence[Patch], box: PixelBox) -> Patch:
    """Return the union of `masks` in `box`, antialiased in proportion to its size, as SAM's masks are coarse."""
    sigma = min(_MAX_ANTIALIASING_SIGMA, math.sqrt((box[2] - box[0]) * (box[3] - box[1])) / 250)
    union = merge_masks(masks, box)
    return Patch(blur_array(union, sigma) if sigma > _MIN_ANTIALIASING_SIGMA else union, *box[:2])


def compute_coverage(mask: Patch, region: Patch) -> float:
    """Return the fraction of `mask` that lies in `region`."""
    return float((region.to_array(mask.box) * mask.values).sum() / mask.values.sum())


def compute_hiding_fraction(mask: Patch, other_masks: Sequence[Patch]) -> float:
    """Return the fraction of the outline of `mask` along which it is in front of `other_masks`.

    Of two objects that touch, the one in front covers more of the other's convex hull, or has the lower base.
    """
    dilated = mask.dilate_mask(2 + _CONTACT_DISTANCE * mask.size)
    ring = Patch(dilated.values * (1 - mask.to_array(dilated.box)), dilated.x, dilated.y)
    fraction = 0.0
    for other in other_masks:
        if contact := compute_coverage(ring, other):
            hiding, hidden = (
                compute_occluded_fraction(a, [b]) * a.values.sum() for a, b in ((other, mask), (mask, other))
            )
            depth_order = np.clip((mask.box[3] - other.box[3]) / (_BASE_TOLERANCE * mask.size), -1, 1)
            fraction += contact * ((hiding + 1) / (hiding + hidden + 2) + (1 + depth_order) / 2) / 2
    return float(fraction)
