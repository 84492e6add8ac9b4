"""Finds the objects that the user's strokes and clicks select."""

from collections.abc import Sequence

import numpy as np
from scipy import ndimage

from ..image_io.tensors import Array
from .patch import Patch

_MIN_OVERLAP_RATIO = 0.35  # to the overlap of the object that a stroke covers most; less is spill onto a neighbor
_MIN_COVERAGE = 0.5  # of an object; so much selects it, however large the others under the stroke are


def find_marked_indices(marks: Array, masks: Sequence[Patch]) -> set[int]:
    """Return the indices of the `masks` that `marks` [H, W] select, at any opacity.

    A closed stroke counts as filled. A stroke on no mask, as in a donut's hole, selects by box.
    """
    labels, _ = ndimage.label(ndimage.binary_fill_holes(marks > 0.25 * marks.max()), np.ones((3, 3)))
    areas = np.array([mask.values.sum() for mask in masks])
    indices: set[int] = set()
    for label, (rows, columns) in enumerate(ndimage.find_objects(labels) if masks else (), start=1):
        stroke = Patch(labels[rows, columns] == label, columns.start, rows.start)
        in_boxes = [stroke.to_array(mask.box) for mask in masks]
        overlaps = np.array([(values * mask.values).sum() for values, mask in zip(in_boxes, masks, strict=True)])
        if overlaps.any():
            is_marked = (overlaps >= _MIN_OVERLAP_RATIO * overlaps.max()) | (overlaps > _MIN_COVERAGE * areas)
            indices.update(np.flatnonzero(is_marked).tolist())
        elif enclosing := [index for index, values in enumerate(in_boxes) if values.sum() > stroke.values.sum() / 2]:
            indices.add(min(enclosing, key=areas.__getitem__))
    return indices
