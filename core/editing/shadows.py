"""Estimates an object's shadow."""

from collections.abc import Sequence

import numpy as np

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .patch import Patch, blur_array, crop_array, get_image_box, merge_masks, pad_box, resize_array, scale_array

_SHADOW_RESOLUTION = 40  # pixels across an object while its shadow is estimated
_SHADOW_RADIUS = 0.7  # the maximum distance of a shadow from its object, in object sizes
_MIN_SHADOW_OPACITY = 0.04


def estimate_shadow(image: Array, mask: Patch, other_masks: Sequence[Patch]) -> Patch:
    """Return the opacity of the object's shadow: the fraction of light missing in the dark region connected to it."""
    box = pad_box(mask.box, 1.5 * _SHADOW_RADIUS * mask.size, get_image_box(image))
    scale = min(1.0, _SHADOW_RESOLUTION / mask.size)
    radius = _SHADOW_RADIUS * mask.size * scale
    is_object, is_other = (scale_array(merge_masks(masks, box), scale) > 0 for masks in ([mask], other_masks))
    is_ground = ~(is_object | is_other)
    if not is_ground.any():
        return Patch(np.zeros((1, 1), np.float32), mask.x, mask.y)
    weight = is_ground.astype(np.float32)
    gray = scale_array(crop_array(image, box), scale).mean(2)
    luminance = blur_array(gray * weight, sigma=1) / blur_array(weight, sigma=1).clip(min=1e-3)
    # A closing fills dark regions that are narrower than its kernel, and preserves a horizon or a table's edge.
    kernel = np.ones((2 * round(radius) + 1,) * 2)
    unshadowed = cv2.morphologyEx(luminance * weight, cv2.MORPH_CLOSE, kernel, borderType=cv2.BORDER_REPLICATE)
    darkness = (1 - luminance / unshadowed.clip(min=1e-3)).clip(0, 1)
    darkness -= np.median(darkness[is_ground])  # textured ground is darker than its local maxima everywhere
    roughness = -np.quantile(darkness[is_ground], 0.15)

    object_distance = cv2.distanceTransform((~is_object).astype(np.uint8), cv2.DIST_L2, 5)
    other_distance = cv2.distanceTransform((~is_other).astype(np.uint8), cv2.DIST_L2, 5)
    min_row = (mask.box[3] - box[1] - 0.8 * min(mask.values.shape)) * scale  # a tall object casts it at its base
    is_dark = is_ground & (np.arange(len(gray))[:, None] > min_row) & (darkness > _MIN_SHADOW_OPACITY + 2 * roughness)
    is_dark &= object_distance < np.minimum(radius, 2 * other_distance.clip(max=radius))
    _, labels = cv2.connectedComponents((is_dark | is_object).astype(np.uint8))
    is_connected = np.isin(labels, labels[is_object]) & is_dark
    shadow = darkness * is_connected * (3 * (1 - object_distance / radius)).clip(0, 1)
    # Extend it under the object's edge, or a bright line would separate the two.
    shadow = np.where(is_object, cv2.dilate(shadow, np.ones((5, 5))), shadow)
    return Patch(resize_array(blur_array(shadow, sigma=0.7), box[2] - box[0], box[3] - box[1]), *box[:2])
