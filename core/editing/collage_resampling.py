"""Confines the resampling of a collage to its objects, and restores the background around them.

A model redraws the background too. A distilled one does so badly, since it was trained on few noise levels.
"""

from collections.abc import Sequence

import numpy as np

from ...counters.boxes import PixelBox
from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .fill import blend_seamlessly
from .patch import Patch, blur_array, get_image_box, merge_masks, resize_array

_MARGIN_RATIO = 0.12  # of an object's size: room for its contact shadow and a changed outline
_OPAQUE_CONTRAST_RANGE = 0.03, 0.22  # of the color difference from the background at which a pixel is foreground
_TRANSPARENT_CONTRAST_RATIO = 0.35  # below that fraction of it, the pixel is background
_MIN_SHADOW_GAIN = 0.6  # the fraction of light that a shadow leaves
_OUTLINE_TOLERANCE_RATIO = 0.08  # of an object's size
_MAX_STRAY_CONTRAST = 0.025  # on a uniform background


class CollageRestorer:
    def __init__(self, collage: Array, background: Array, object_masks: Sequence[Patch]) -> None:
        """`collage` [H, W, 3] is `background` with an object at each of `object_masks`."""
        self.collage = collage
        self.background = background
        self.object_masks = object_masks
        self.object_size = float(np.mean([mask.size for mask in object_masks]))
        margin = _MARGIN_RATIO * self.object_size
        box = get_image_box(collage)
        self.resampling_mask = merge_masks([mask.dilate_mask(margin, feather=margin) for mask in object_masks], box)
        self._is_pasted = merge_masks(object_masks, box) > 0.5
        depths = cv2.distanceTransform(self._is_pasted.astype(np.uint8), cv2.DIST_L2, 5)
        self._interior = (depths / margin - 1).clip(0, 1)  # stays opaque, even in the background's color
        contrasts = np.abs(collage - background).max(2)[self._is_pasted]
        object_contrast = np.median(contrasts) if len(contrasts) else 0
        self._opaque_contrast = float(np.clip(object_contrast / 2, *_OPAQUE_CONTRAST_RANGE))
        # Outside the pasted objects, any nearby color of the background is background: a horizon may have moved.
        smoothed = blur_array(background, sigma=max(0.5, margin / 4))
        kernel = np.ones((2 * round(3 * margin) + 1,) * 2, np.uint8)
        is_pasted = self._is_pasted[..., None]
        self._min_colors = np.where(is_pasted, background, np.minimum(background, cv2.erode(smoothed, kernel)))
        self._max_colors = np.where(is_pasted, background, np.maximum(background, cv2.dilate(smoothed, kernel)))

    def restore_background(self, output: Array) -> Array:
        """Return the objects of the resampled `output` over the background. Outside the mask, it is the collage."""
        # The color drift is measured on the background and does not apply to the objects, which it would fade.
        corrected = blend_seamlessly(output, self.collage, self.resampling_mask < 1)
        nearest_colors = corrected.clip(self._min_colors, self._max_colors)
        contrast = np.abs(corrected - nearest_colors).max(2) / self._opaque_contrast
        alpha = ((contrast - _TRANSPARENT_CONTRAST_RATIO) / (1 - _TRANSPARENT_CONTRAST_RATIO)).clip(0, 1)
        alpha = np.maximum(alpha, self._interior)
        darkening = (1 - alpha) * (1 - _compute_shadow_gain(corrected, nearest_colors))
        shaded = self.background * (1 - blur_array(darkening, sigma=max(1, self.object_size / 30))[..., None])
        foreground = corrected + alpha[..., None] * (output - corrected)
        keyed = shaded + alpha[..., None] * (foreground - shaded)
        return (self.collage + self.resampling_mask[..., None] * (keyed - self.collage)).clip(0, 1)

    def has_stray_content(self, image: Array, object_boxes: Sequence[PixelBox]) -> bool:
        """Return whether `image` differs from the background outside the objects by more than shadows would.

        That is a stain or a fragment of another object, neither of which a counter reports.

        Args:
            object_boxes: Where each of the pasted objects is in `image`. Its mask is moved and scaled to that box.
        """
        silhouettes = [
            Patch(resize_array(mask.values, max(1, x1 - x0), max(1, y1 - y0)), x0, y0).dilate_mask(
                _OUTLINE_TOLERANCE_RATIO * self.object_size
            )
            for mask, (x0, y0, x1, y1) in zip(self.object_masks, object_boxes, strict=True)
        ]
        is_background = merge_masks([*silhouettes, *self.object_masks], get_image_box(image)) < 0.5
        background = self.background
        residual = (image - _compute_shadow_gain(image, background)[..., None] * background) * is_background[..., None]
        sigma = max(1, self.object_size / 10)
        texture = np.median(np.abs(background - blur_array(background, sigma)).max(2))
        return bool(np.abs(blur_array(residual, sigma)).max() > _MAX_STRAY_CONTRAST + 2 * texture)


def _compute_shadow_gain(image: Array, background: Array) -> Array:
    """Return the factor [H, W] on `background` that is nearest to `image`, within the range of a shadow."""
    return ((image * background).sum(2) / np.square(background).sum(2).clip(min=1e-4)).clip(_MIN_SHADOW_GAIN, 1)
