"""Interprets the user's mask of an object, and selects an object's mask among a segmenter's proposals."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .patch import Patch, blur_array, crop_array, get_image_box, merge_masks, pad_box, scale_array

_MAX_FLAT_RANGE = 2 / 255  # of the colors in a region that has only one
_EDGE_RESOLUTION = 256  # pixels across a mask while its outline is compared with the image's edges
_MIN_EDGE_GRADIENT = 0.015  # per pixel
_MIN_ALIGNED_FRACTION = 0.8  # of the outline of an exact mask
_MIN_PROPOSAL_FRACTION = 0.002  # of the image's area
_MAX_BORDER_FRACTION = 0.3  # a mask that covers more of one image border is background
_MIN_CONTAINED_FRACTION = 0.8
_MIN_PAINTED_IOU = 0.5  # below it, the paint is a stroke on the object and not its shape
_MIN_SIMILAR_AREA_RATIO = 0.4  # of two objects of one kind
_MIN_MEMBER_FRACTION = 0.7  # of a group's area, which its objects cover


def is_transparency_mask(colors: Array, mask: Array) -> bool:
    """Return whether `mask` [H, W] is 1 outside the object in `colors` [H, W, 3], as Load Image's is.

    An object that is cropped tightly can fill the corners. Its transparent pixels then reach the border elsewhere,
    and hide one color: black, white, or the object's, in which case the image has no edge along the mask's outline.
    """
    if mask[[0, 0, -1, -1], [0, -1, 0, -1]].mean() > 0.5:
        return True
    hidden_colors = colors[mask > 0.99]
    if not len(hidden_colors) or max(mask[[0, -1]].max(), mask[:, [0, -1]].max()) < 0.5:
        return False
    if np.ptp(hidden_colors, axis=0).max() > _MAX_FLAT_RANGE:
        return False
    is_black_or_white = hidden_colors.max() < _MAX_FLAT_RANGE or hidden_colors.min() > 1 - _MAX_FLAT_RANGE
    return bool(is_black_or_white) or not is_edge_aligned(colors, Patch(mask).trim_margins())


def is_edge_aligned(image: Array, mask: Patch) -> bool:
    """Return whether the outline of `mask` follows edges in `image`, as a segmenter's does and a brush's does not."""
    box = pad_box(mask.box, 0.1 * mask.size + 2, get_image_box(image))
    scale = min(1, _EDGE_RESOLUTION / max(mask.values.shape))
    is_inside = (scale_array(mask.to_array(box), scale) > 0.5).astype(np.uint8)
    kernel = np.ones((3, 3), np.uint8)
    is_outline = cv2.morphologyEx(is_inside, cv2.MORPH_GRADIENT, kernel) > 0
    if not is_outline.any():
        return True
    pixels = blur_array(scale_array(crop_array(image, box), scale), sigma=1)
    gradients = cv2.morphologyEx(pixels, cv2.MORPH_GRADIENT, kernel).max(2) / 2
    nearby_gradients = cv2.dilate(gradients, kernel)
    threshold = max(_MIN_EDGE_GRADIENT, 1.5 * np.median(nearby_gradients))  # a texture has edges everywhere
    return bool((nearby_gradients[is_outline] > threshold).mean() > _MIN_ALIGNED_FRACTION)


def split_components(mask: Patch) -> list[Patch]:
    """Return the connected components of `mask` that are about as large as its largest, with their soft edges."""
    labels, label_count = ndimage.label(mask.values > 0.5, np.ones((3, 3)))
    if label_count < 2:
        return [mask]
    areas = np.bincount(labels.ravel())[1:]
    large_labels = 1 + np.flatnonzero(areas >= _MIN_SIMILAR_AREA_RATIO * areas.max())
    if len(large_labels) < 2:
        return [mask]
    # Every other pixel, such as one of a detached stem, joins the nearest large component.
    nearest = ndimage.distance_transform_edt(
        ~np.isin(labels, large_labels), return_distances=False, return_indices=True
    )
    owners = labels[tuple(nearest)]
    return [Patch(mask.values * (owners == label), mask.x, mask.y).trim_margins() for label in large_labels]


def select_foreground_masks(proposals: Sequence[Patch], image: Array) -> list[Patch]:
    """Return the `proposals` that are neither specks nor background, without near duplicates, largest first."""
    height, width = image.shape[:2]
    gap = _get_border_width(image)
    borders = (0, 0, width, gap), (0, height - gap, width, height), (0, 0, gap, height), (width - gap, 0, width, height)
    masks: list[Patch] = []
    for mask in sorted(proposals, key=_get_area, reverse=True):
        is_inside = max(mask.to_array(border).mean() for border in borders) < _MAX_BORDER_FRACTION
        is_large = _get_area(mask) > _MIN_PROPOSAL_FRACTION * height * width
        if is_inside and is_large and all(compute_mask_iou(mask, other) < 0.95 for other in masks):
            masks.append(mask)
    return masks


def merge_touching_masks(masks: Sequence[Patch], image: Array) -> list[Patch]:
    """Return the union of each connected group of `masks`, largest first. The seams between masks are closed."""
    gap = _get_border_width(image)
    union = merge_masks(masks, get_image_box(image))
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (gap | 1, gap | 1))
    labels, group_count = ndimage.label(cv2.dilate(union, kernel))
    closed = cv2.morphologyEx(union, cv2.MORPH_CLOSE, kernel)
    groups = [Patch(closed * (labels == label)).trim_margins() for label in range(1, group_count + 1)]
    return sorted(groups, key=_get_area, reverse=True)


def select_painted_mask(masks: Sequence[Patch], paint: Patch, image: Array) -> Patch | None:
    """Return the object that `paint` covers roughly, encircles or lies on, or None if `masks` have none.

    `masks` are from `select_foreground_masks`. Several that the paint covers, such as a horse and its rider, are one.
    """
    paint = Patch(ndimage.binary_fill_holes(paint.values > 0.5), paint.x, paint.y)
    reach = paint.dilate_mask(0.05 * paint.size)
    covered = [mask for mask in masks if compute_contained_fraction(mask, reach) > _MIN_CONTAINED_FRACTION]
    best = max([*masks, *merge_touching_masks(covered, image)], key=lambda m: compute_mask_iou(m, paint), default=None)
    if best is not None and compute_mask_iou(best, paint) < _MIN_PAINTED_IOU:
        if containers := [mask for mask in masks if compute_contained_fraction(paint, mask) > _MIN_CONTAINED_FRACTION]:
            return containers[0]
        return next(iter(merge_touching_masks(covered, image)), None)
    return best


def find_group_members(group: Patch, masks: Sequence[Patch]) -> list[Patch]:
    """Return two or more disjoint `masks` of similar sizes that make up most of `group`, or an empty list."""
    members: list[Patch] = []
    for mask in sorted(masks, key=_get_area, reverse=True):
        is_part = _get_area(mask) < _MIN_MEMBER_FRACTION * _get_area(group)
        is_similar = not members or _get_area(mask) > _MIN_SIMILAR_AREA_RATIO * _get_area(members[0])
        is_disjoint = all(compute_contained_fraction(mask, member) < 0.2 for member in members)
        if is_part and is_similar and is_disjoint and compute_contained_fraction(mask, group) > _MIN_CONTAINED_FRACTION:
            members.append(mask)
    return members if sum(map(_get_area, members)) > _MIN_MEMBER_FRACTION * _get_area(group) else []


def is_similar_neighbor(other: Patch, mask: Patch) -> bool:
    """Return whether `other` lies outside `mask`, and is too large to be a part of its object."""
    return _get_area(other) > _MIN_SIMILAR_AREA_RATIO * _get_area(mask) and compute_mask_iou(other, mask) < 0.05


def compute_contained_fraction(mask: Patch, container: Patch) -> float:
    """Return the fraction of the area of `mask` that lies in `container`."""
    inside, outside = mask.get_overlap_slices(container.box)
    return float((mask.values[inside] * container.values[outside]).sum()) / _get_area(mask)


def compute_mask_iou(first: Patch, second: Patch) -> float:
    intersection = compute_contained_fraction(first, second) * _get_area(first)
    return intersection / (_get_area(first) + _get_area(second) - intersection)


def _get_area(mask: Patch) -> float:
    return float(mask.values.sum())


def _get_border_width(image: Array) -> int:
    return 1 + max(image.shape[:2]) // 100
