"""Separates objects from a plain background by color, which keeps the thin parts that a segmenter's mask lacks."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .cutouts import Cutout, extract_cutout
from .patch import Patch, crop_array, get_image_box, merge_masks, pad_box, resize_array, scale_array

_FIT_RESOLUTION = 64  # pixels across the region in which a background is fitted
_MAX_PLAIN_RESIDUAL = 0.04  # a color difference from the background model
_MIN_PLAIN_FRACTION = 0.7  # of the pixels outside the masks
_MIN_ALONE_FRACTION = 0.85  # the rest is the object's parts and shadow
_MIN_CONTRAST = 0.12  # of a part, as a color difference from the background
_MASK_ERROR_RATIO = 0.012  # of an object's length: how far a segmenter's outline may be off
_MAX_ATTACHED_AREA_RATIO = 0.3  # of a part to the mask; a larger one is another object, such as a cup's saucer
_MAX_DETACHED_AREA_RATIO = 0.1
_MAX_DETACHED_DISTANCE_RATIO = 0.25  # of the object's length
_MIN_NEIGHBOR_GAP_RATIO = 0.08  # likewise, between a part and another object
_MAX_FILLED_AREA_RATIO = 0.03  # of all holes; smaller ones are details in the background's color, such as eyes
_BACKGROUND_RESOLUTION = 256
_BACKGROUND_KERNEL_SIZE = 41  # of the median filter, at that resolution
_MIN_VISIBLE_BACKGROUND_FRACTION = 0.25
_MIN_PLAIN_BACKGROUND_FRACTION = 0.9


def extract_matted_cutout(
    image: Array, mask: Patch, other_masks: Sequence[Patch] = (), *, always_keep_shadow: bool = False
) -> Cutout:
    """Extract the object in `mask`. On a plain background, add its parts outside `mask`, and unmix its edge.

    Detached parts and the shadow are taken only if the object is alone there. Among other things, they would mostly
    be those things. `always_keep_shadow` is for renders, whose collage is resampled.
    """
    length = max(mask.values.shape)
    box = pad_box(mask.box, length, get_image_box(image))
    pixels = crop_array(image, box)
    is_masked = mask.to_array(box) > 0.5
    is_other = merge_masks(other_masks, box) > 0
    background = _fit_background(pixels, ~(is_masked | is_other))
    contrast = np.abs(pixels - background).max(2)
    is_plain = contrast[~(is_masked | is_other)] < _MAX_PLAIN_RESIDUAL
    plain_fraction = np.count_nonzero(is_plain) / max(1, len(is_plain))
    is_alone = bool(plain_fraction > _MIN_ALONE_FRACTION)
    tolerance = _MASK_ERROR_RATIO * length
    is_interior = _compute_distances(~is_masked) > tolerance
    if plain_fraction > _MIN_PLAIN_FRACTION and is_interior.any():
        distances = _compute_distances(is_masked)
        is_object = is_interior | ((contrast > _MIN_CONTRAST) & ~is_other & (distances <= tolerance))
        is_object |= _find_parts(contrast, distances, is_other, length, allow_detached=is_alone)
        is_filled = ndimage.binary_fill_holes(is_object)
        if is_filled.sum() < (1 + _MAX_FILLED_AREA_RATIO) * is_object.sum():
            is_object = is_filled
        alpha = _estimate_alpha(is_object, contrast)
        colors = (pixels - (1 - alpha[..., None]) * background).clip(0, alpha[..., None])
        shadow = extract_cutout(image, Patch(is_object, *box[:2]).trim_margins(), other_masks).shadow
        cutout = Cutout(Patch(np.dstack([colors, alpha]), *box[:2]).trim_margins(), shadow)
    else:
        cutout = extract_cutout(image, _close_notches(mask), other_masks)
    return cutout if is_alone or always_keep_shadow else cutout.crop_to(cutout.foreground.mask)


def _close_notches(mask: Patch) -> Patch:
    """Return the morphological closing of `mask`, which a segmenter leaves ragged at reflections."""
    radius = _MASK_ERROR_RATIO * mask.size
    dilated = mask.dilate_mask(radius)
    is_closed = _compute_distances(np.pad(dilated.values == 0, 1, constant_values=True))[1:-1, 1:-1] > radius + 1
    return Patch(np.maximum(Patch(is_closed, dilated.x, dilated.y).to_array(mask.box), mask.values), mask.x, mask.y)


def _compute_distances(is_target: Array) -> Array:
    """Return each pixel's distance from the nearest one of `is_target`."""
    return cv2.distanceTransform((~is_target).astype(np.uint8), cv2.DIST_L2, 5)


def _fit_background(pixels: Array, is_candidate: Array) -> Array:
    """Return a robust quadratic fit [H, W, 3] to `pixels` where `is_candidate`."""
    scale = min(1, _FIT_RESOLUTION / max(is_candidate.shape))
    small_pixels = scale_array(pixels, scale)
    is_sample = scale_array(is_candidate.astype(np.float32), scale) > 0.99
    if not is_sample.any():
        return np.full_like(pixels, np.inf)  # no pixel is plain
    y, x = np.indices(is_sample.shape) / max(is_sample.shape)
    basis = np.dstack([np.ones_like(x), x, y, x * x, x * y, y * y])
    model = np.median(small_pixels[is_sample], axis=0)
    for _ in range(4):
        residuals = np.abs(small_pixels - model).max(2)
        is_inlier = is_sample & (residuals <= np.quantile(residuals[is_sample], _MIN_PLAIN_FRACTION))
        model = basis @ np.linalg.lstsq(basis[is_inlier], small_pixels[is_inlier], rcond=None)[0]
    return resize_array(model.astype(np.float32), pixels.shape[1], pixels.shape[0])


def _find_parts(contrast: Array, distances: Array, is_other: Array, length: int, *, allow_detached: bool) -> Array:
    """Return the pixels of the small, sharp-edged shapes near a mask. `distances` [H, W] are from that mask.

    A shadow is not sharp: the background just around it is darkened too.
    """
    tolerance = _MASK_ERROR_RATIO * length
    is_shape = (contrast > _MIN_CONTRAST) & (distances > tolerance)
    label_count, components, stats, _ = cv2.connectedComponentsWithStats(is_shape.astype(np.uint8))
    labels = np.asarray(components, np.int32)
    if label_count == 1:
        return is_shape
    indices = np.arange(label_count)
    gaps = np.array(ndimage.minimum(distances, labels, indices))
    area_ratios = stats[:, cv2.CC_STAT_AREA] / np.count_nonzero(distances == 0)
    is_part = (gaps < tolerance + 2) & (area_ratios < _MAX_ATTACHED_AREA_RATIO)
    if allow_detached:
        is_part |= (gaps < _MAX_DETACHED_DISTANCE_RATIO * length) & (area_ratios < _MAX_DETACHED_AREA_RATIO)

    radius = max(2, round(length / 200))
    is_ring = (_compute_distances(is_shape) > radius) & (distances > tolerance)
    ring_labels = cv2.dilate(labels.astype(np.float32), np.ones((4 * radius + 1,) * 2, np.uint8)).astype(int)[is_ring]
    ring_sizes = np.bincount(ring_labels, minlength=label_count)
    plain_sizes = np.bincount(ring_labels, contrast[is_ring] < _MAX_PLAIN_RESIDUAL, minlength=label_count)
    is_part &= plain_sizes > _MIN_PLAIN_FRACTION * ring_sizes

    is_excluded = np.pad(
        _compute_distances(is_other)[1:-1, 1:-1] < _MIN_NEIGHBOR_GAP_RATIO * length, 1, constant_values=True
    )
    is_part[labels[is_excluded]] = False  # it belongs to another object, or continues beyond the border
    is_part[0] = False
    return is_part[labels]


def _estimate_alpha(is_object: Array, contrast: Array) -> Array:
    """Return `is_object` with an antialiased edge: a pixel's contrast over the highest one beside it."""
    kernel = np.ones((3, 3), np.uint8)
    is_edge = cv2.morphologyEx(is_object.astype(np.uint8), cv2.MORPH_GRADIENT, kernel) > 0
    peak = cv2.dilate(contrast * is_object, kernel, iterations=2)
    coverage = ((contrast - _MAX_PLAIN_RESIDUAL) / (peak - _MAX_PLAIN_RESIDUAL).clip(min=1e-3)).clip(0, 1)
    smoothed = cv2.blur(is_object.astype(np.float32), (3, 3))
    return np.where(is_edge, np.where(peak > _MIN_CONTRAST, coverage, smoothed), is_object).astype(np.float32)


def estimate_plain_background(image: Array, object_masks: Sequence[Patch]) -> Array | None:
    """Return the plain background of `image` without any object, at a low resolution, or None if it is not plain.

    Holes are interpolated along rows, and a median filter removes undetected objects. Both preserve a horizon.
    """
    scale = _BACKGROUND_RESOLUTION / max(image.shape[:2])
    pixels = scale_array(image, scale).copy()
    holes = [mask.scale_by(scale).dilate_mask(2 + 0.15 * scale * mask.size) for mask in object_masks]
    is_visible = merge_masks(holes, get_image_box(pixels)) == 0
    if is_visible.mean() < _MIN_VISIBLE_BACKGROUND_FRACTION:
        return None
    columns = np.arange(pixels.shape[1])
    has_samples = is_visible.any(1)
    for row, is_known in zip(pixels, is_visible, strict=True):
        for channel in row.T if is_known.any() else ():
            channel[:] = np.interp(columns, columns[is_known], channel[is_known])
    nearest_rows = ndimage.distance_transform_edt(~has_samples, return_distances=False, return_indices=True)[0]
    quantized = (255 * pixels[nearest_rows]).round().astype(np.uint8)
    plain_background = cv2.medianBlur(quantized, _BACKGROUND_KERNEL_SIZE).astype(np.float32) / 255
    is_plain = np.abs(plain_background - pixels).max(2) < _MAX_PLAIN_RESIDUAL
    return plain_background if is_plain[is_visible].mean() > _MIN_PLAIN_BACKGROUND_FRACTION else None
