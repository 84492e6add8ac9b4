"""Finds rows and grids among objects: which lie inside one, and where one would continue."""

from collections.abc import Sequence

import numpy as np
from scipy.spatial.distance import cdist

from ..image_io.tensors import Array
from .patch import Patch

_MAX_STEP_RATIO = 1.7  # of a neighbor's distance to that of the nearest neighbor
_MAX_OPPOSITE_COSINE = -0.9


def _get_base_points(masks: Sequence[Patch]) -> Array:
    return np.array([((mask.box[0] + mask.box[2]) / 2, mask.box[3]) for mask in masks])


def _get_neighbor_steps(points: Array) -> list[Array]:
    """Return the offsets [K, 2] from each of `points` [N, 2] to its neighbors."""
    distances = cdist(points, points)
    distances[distances == 0] = np.inf
    nearest = distances.min(1, keepdims=True)
    is_neighbor = (distances <= _MAX_STEP_RATIO * np.maximum(nearest, nearest.T)) & (distances < np.inf)
    return [points[row] - point for point, row in zip(points, is_neighbor, strict=True)]


def count_enclosing_pairs(masks: Sequence[Patch]) -> list[int]:
    """Return, per object, how many pairs of neighbors it lies between. It is 0 at a row's end and a grid's corner."""
    counts = []
    for steps in _get_neighbor_steps(_get_base_points(masks)):
        directions = steps / np.linalg.norm(steps, axis=1, keepdims=True)
        counts.append(int((directions @ directions.T < _MAX_OPPOSITE_COSINE).sum()) // 2)
    return counts


def find_continuations(masks: Sequence[Patch]) -> Array:
    """Return the base points [M, 2] that extend a row by one step, halve a step, or complete a cell of a grid."""
    points = _get_base_points(masks)
    continuations = [np.zeros((0, 2))]
    for point, steps in zip(points, _get_neighbor_steps(points), strict=True):
        first, second = np.triu_indices(len(steps), 1)
        continuations += [point - steps, point + steps / 2, point + steps[first] + steps[second]]
    return np.concatenate(continuations)
