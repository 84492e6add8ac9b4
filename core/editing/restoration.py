"""Compares an edit model's output with its input. Such a model redraws every pixel, a little shifted and recolored."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
from scipy import ndimage

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .fill import blend_seamlessly
from .patch import Patch, blur_array, crop_array, merge_masks, pad_box, resize_array, scale_array

WORKING_SIZE = 512  # the geometric mean of the width and height at which images are compared, in pixels
MIN_TRACKED_POINTS = 6
MAX_DRIFT = 0.1  # of a corner, in image sizes. More is another framing.
CHANGE_THRESHOLD = 0.1  # of a color channel. A changed region has pixels above it.
EXTENT_THRESHOLD = 0.025  # a region extends as far as this difference, which takes in a soft shadow
MAX_EXTENT_THRESHOLD = 0.06  # to which the model's noise may raise it
MIN_REGION_FRACTION = 1e-4  # of the image, for the pixels of a region that are above CHANGE_THRESHOLD
MAX_SHADOW_GAP = 0.25  # between an object and a region that belongs to it, in object sizes
MAX_OBJECT_REGION_RATIO = 3  # of its regions' area to its box's: the object, a shadow and a reflection
MAX_OTHER_REGION_RATIO = 0.5  # of the other regions' area to the objects'
TEXTURE_FRACTION = 0.005  # of the image. Other regions of up to this area are taken for redrawn texture.


@dataclass(frozen=True)
class ImageDifference:
    aligned: Patch  # the RGB output, at the position and in the colors of the input
    regions: list[Patch]  # the masks of the connected regions that changed

    @cached_property
    def changed_mask(self) -> Patch:
        return Patch(merge_masks(self.regions, self.aligned.box), self.aligned.x, self.aligned.y)

    def select_object_regions(self, object_masks: Sequence[Patch]) -> list[Patch] | None:
        """Return the regions of some erased or added objects, or None if much more changed than they explain."""
        surroundings = [mask.dilate_mask(MAX_SHADOW_GAP * mask.size) for mask in object_masks]
        regions = [region for region in self.regions if (merge_masks(surroundings, region.box) * region.values).any()]
        area = sum(region.values.sum() for region in regions)
        other_area = sum(region.values.sum() for region in self.regions) - area
        max_area = MAX_OBJECT_REGION_RATIO * sum(mask.values.size for mask in object_masks)
        object_area = sum(mask.values.sum() for mask in object_masks)
        max_other_area = max(MAX_OTHER_REGION_RATIO * object_area, TEXTURE_FRACTION * self.aligned.size**2)
        return regions if area <= max_area and other_area <= max_other_area else None

    def create_layer(self, image: Array, regions: Sequence[Patch], kept_masks: Sequence[Patch]) -> Patch:
        """Return the output in `regions` as a layer for `image`, with a feathered margin that spares `kept_masks`."""
        margins = [region.dilate_mask(2 + 0.04 * region.size, feather=2 + 0.08 * region.size) for region in regions]
        x0, y0, x1, y1 = zip(*(margin.box for margin in margins), strict=True)
        box = pad_box((min(x0), min(y0), max(x1), max(y1)), margin=8, bounds=self.aligned.box)
        alpha = np.maximum(merge_masks(regions, box), merge_masks(margins, box) * (1 - merge_masks(kept_masks, box)))
        is_unchanged = (alpha < 0.5) & (self.changed_mask.to_array(box) == 0)
        colors = blend_seamlessly(self.aligned.to_array(box), crop_array(image, box), is_unchanged)
        return Patch.from_colors(colors, alpha, box)


def split_layer(layer: Patch, masks: Sequence[Patch]) -> list[Patch]:
    """Return a part of `layer` for each of `masks`, with the pixels that are nearest to that mask."""
    distances = [ndimage.distance_transform_edt(mask.to_array(layer.box) < 0.5) for mask in masks]
    nearest = np.argmin(distances, axis=0)[..., None]
    return [Patch(layer.values * (nearest == i), layer.x, layer.y).trim_margins() for i in range(len(masks))]


def compare_images(source: Array, output: Array, origin: tuple[int, int] = (0, 0)) -> ImageDifference:
    """Compare RGB images of one scene. `output` may have another size. `source` is a crop that starts at `origin`."""
    height, width = source.shape[:2]
    small_source = scale_array(source, min(1.0, WORKING_SIZE / Patch(source).size))
    small_height, small_width = small_source.shape[:2]
    output = resize_array(output, width, height)
    small_output = resize_array(output, small_width, small_height)
    if (transform := _estimate_drift(small_source, small_output)) is not None:
        scale = np.array([width / small_width, height / small_height])
        to_full = np.vstack([np.column_stack([np.diag(scale), (scale - 1) / 2]), [0, 0, 1]])
        output = _warp_image(output, to_full @ transform @ np.linalg.inv(to_full))
        small_output = resize_array(output, small_width, small_height)
        is_visible = _warp_image(np.ones_like(small_output[..., 0]), transform, pads_with_zeros=True) > 0.5
    else:
        is_visible = np.ones((small_height, small_width), bool)
    gain, offset = _fit_colors(small_output, small_source)
    reachable_source = small_source.clip(offset, gain + offset)  # the output lacks the highlights that it clipped
    labels = _label_changes(reachable_source, small_output * gain + offset, is_visible)
    regions = []
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels), 1):
        region = Patch(labels[rows, columns] == label, columns.start, rows.start)
        regions.append(region.scale_by(Patch(source).size / Patch(small_source).size).translate_by(*origin))
    return ImageDifference(Patch((output * gain + offset).clip(0, 1), *origin), regions)


def _warp_image(image: Array, transform: Array, *, pads_with_zeros: bool = False) -> Array:
    """Sample `image` at the positions to which the affine `transform` [3, 3] maps each pixel."""
    border_mode = cv2.BORDER_CONSTANT if pads_with_zeros else cv2.BORDER_REPLICATE
    flags = cv2.INTER_CUBIC | cv2.WARP_INVERSE_MAP
    return cv2.warpAffine(image, transform[:2], image.shape[1::-1], flags=flags, borderMode=border_mode)


def _extract_detail(image: Array) -> Array:
    """Return an 8-bit high-pass [H, W], which a color shift does not affect."""
    gray = cv2.cvtColor(image, cv2.COLOR_RGB2GRAY)
    return (128 + 255 * (gray - blur_array(gray, 8))).clip(0, 255).astype(np.uint8)


def _estimate_drift(source: Array, output: Array) -> Array | None:
    """Return the affine map [3, 3] from `source` to `output`, or None if they match as well without one.

    It tracks corners (Lucas and Kanade 1981), and RANSAC leaves out those on the edited objects.
    """
    source_detail, output_detail = _extract_detail(source), _extract_detail(output)
    points = cv2.goodFeaturesToTrack(source_detail, maxCorners=500, qualityLevel=0.005, minDistance=8)
    if points is None:
        return None
    tracked, status, _ = cv2.calcOpticalFlowPyrLK(source_detail, output_detail, points, points.copy())
    is_tracked = status.ravel() > 0
    if is_tracked.sum() < MIN_TRACKED_POINTS:
        return None
    affine, _ = cv2.estimateAffine2D(points[is_tracked], tracked[is_tracked], ransacReprojThreshold=1)
    if affine is None:
        return None
    height, width = source.shape[:2]
    corners = np.array([[0, 0, 1], [width, 0, 1], [0, height, 1], [width, height, 1]])
    if not 0.25 < np.abs(corners @ affine.T - corners[:, :2]).max() < MAX_DRIFT * Patch(source).size:
        return None
    transform = np.vstack([affine, [0, 0, 1]])
    details = _warp_image(output_detail, transform), output_detail
    warped_error, error = (cv2.absdiff(detail, source_detail).mean() for detail in details)
    return transform if warped_error < error else None


def _fit_colors(output: Array, source: Array) -> tuple[Array, Array]:
    """Return the gain [3] and offset [3] that map `output` to `source`, by least squares on the unchanged pixels."""
    x, y = (blur_array(image, 2)[::4, ::4].reshape(-1, 3) for image in (output, source))
    gain, offset = np.ones(3, np.float32), np.median(y - x, axis=0)
    for _ in range(3):
        errors = np.abs(x * gain + offset - y).max(1)
        is_inlier = errors <= 0.01 + 3 * np.median(errors)
        x_mean, y_mean = x[is_inlier].mean(0), y[is_inlier].mean(0)
        covariance = ((x - x_mean) * (y - y_mean))[is_inlier].mean(0)
        gain = ((covariance + 1e-4) / (x[is_inlier].var(0) + 1e-4)).clip(0.7, 1.4)  # near 1 for a flat image
        offset = y_mean - gain * x_mean
    return gain, offset


def _compute_difference(first: Array, second: Array) -> Array:
    """Return how far [H, W] either image is outside the other's 3 x 3 range, which tolerates a pixel's misalignment."""
    first, second = blur_array(first, 1.5), blur_array(second, 1.5)
    kernel = np.ones((3, 3), np.uint8)
    distances = [
        np.maximum(image - cv2.dilate(other, kernel), cv2.erode(other, kernel) - image)
        for image, other in ((first, second), (second, first))
    ]
    return np.maximum(*distances).max(2).clip(min=0)


def _label_changes(source: Array, output: Array, is_visible: Array) -> Array:
    """Return the changed regions as labels [H, W] from 1, by hysteresis thresholding."""
    difference = _compute_difference(source, output) * is_visible
    threshold = np.clip(3 * np.quantile(difference, 0.6), EXTENT_THRESHOLD, MAX_EXTENT_THRESHOLD)
    kernel = cv2.getStructuringElement(cv2.MORPH_ELLIPSE, (5, 5))
    is_changed = cv2.morphologyEx((difference > threshold).astype(np.uint8), cv2.MORPH_CLOSE, kernel)
    labels, label_count = ndimage.label(ndimage.binary_fill_holes(is_changed))
    strong_areas = np.bincount(labels[difference > CHANGE_THRESHOLD], minlength=label_count + 1)
    is_region = strong_areas >= max(4, MIN_REGION_FRACTION * labels.size)
    return ndimage.label(is_region[labels] & (labels > 0))[0]
