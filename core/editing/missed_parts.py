"""Finds the parts of an object that its mask lacks, such as horns, ears or a handle, by their colors."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage
from scipy.spatial import KDTree

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .patch import Patch, crop_array, get_image_box, merge_masks, pad_box, resize_array, scale_array

_RESOLUTION = 64  # pixels across the object
_SEARCH_RADIUS = 0.75  # in object sizes; the background's colors come from beyond it
_MIN_COLOR_DISTANCE = 10  # in CIELAB, from all but _OUTLIER_FRACTION of the background
_OUTLIER_FRACTION = 0.02
_BACKGROUND_SAMPLE_COUNT = 600
_MAX_PART_AREA = 0.3  # relative to the object's


def find_missed_parts(image: Array, mask: Patch, other_masks: Sequence[Patch]) -> Patch:
    """Return the regions that have no color of the background, end near `mask`, and touch it more than any other."""
    box = pad_box(mask.box, 1.6 * _SEARCH_RADIUS * mask.size, get_image_box(image))
    scale = min(1.0, _RESOLUTION / mask.size)
    lab = cv2.cvtColor(scale_array(crop_array(image, box), scale), cv2.COLOR_RGB2Lab)
    is_object, is_other = (scale_array(merge_masks(masks, box), scale) > 0 for masks in ([mask], other_masks))
    distance, other_distance = (
        cv2.distanceTransform((~region).astype(np.uint8), cv2.DIST_L2, 3) for region in (is_object, is_other)
    )
    is_near = distance < _SEARCH_RADIUS * mask.size * scale
    background = lab[~is_near & (other_distance > 3)]
    is_part = np.zeros_like(is_near)
    if len(background):
        samples = background[np.linspace(0, len(background) - 1, _BACKGROUND_SAMPLE_COUNT).astype(int)]
        is_candidate = is_near & ~is_object & (other_distance > 2)
        color_distances, _ = KDTree(samples).query(lab[is_candidate], [round(_OUTLIER_FRACTION * len(samples))])
        is_part[is_candidate] = color_distances[:, 0] > _MIN_COLOR_DISTANCE
    labels, part_count = ndimage.label(is_part, np.ones((3, 3)))
    is_outside = ndimage.binary_dilation(~is_near)
    is_outside[round((mask.box[3] - box[1]) * scale) :] = True  # what reaches below the base is the ground
    is_outside[:, [0, -1]] = True
    area, contact, other_contact, open_end = (
        np.bincount(labels[region], minlength=part_count + 1)
        for region in (is_part, distance < 2, other_distance < 4, is_outside)
    )
    is_kept = (2 * contact > other_contact) & (open_end == 0) & (area > 0) & (area < _MAX_PART_AREA * is_object.sum())
    return Patch(resize_array(is_kept[labels].astype(np.float32), box[2] - box[0], box[3] - box[1]) > 0.3, *box[:2])
