"""Computes the positions of N objects in a region, and the largest size at which none touches another."""

import math
import warnings
from collections.abc import Sequence
from random import Random

import numpy as np
from PIL import Image, ImageDraw
from scipy.cluster.vq import kmeans2

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .patch import Patch, get_image_box, scale_array

MAP_RESOLUTION = 512  # the longer dimension of the map in which a layout is computed
_LLOYD_SAMPLES = 6000
_LLOYD_ITERATIONS = 40
_OBJECT_GAP = 0.05  # around every object, relative to its length
_RANDOM_WALK_STEPS = 12  # per scattered object


def create_region_map(region: Array) -> tuple[Array, float]:
    """Return a mask [H, W] as a boolean map for `compute_layout`, with an empty border, and the map's scale."""
    scale = MAP_RESOLUTION / max(region.shape)
    region_map = scale_array(region, scale) > 0.5
    margin = 1 + min(region_map.shape) // 64
    region_map[:margin] = region_map[-margin:] = region_map[:, :margin] = region_map[:, -margin:] = False
    return region_map, scale


def compute_layout(
    layout: str, masks: Sequence[Array], region: Array, max_length: float, rng: Random
) -> tuple[Array, float]:
    """Return the xy centers [N, 2] of `masks` in a boolean `region`, and the object length, found by bisection."""
    is_irregular = layout in ("scattered", "inside the mask")
    mean_wh = np.mean([np.array(mask.shape[::-1]) / max(mask.shape) for mask in masks], axis=0)
    if is_irregular:
        initial_centers = _compute_lloyd_centers(len(masks), region, mean_wh, rng)
    else:  # a regular layout fills the region's bounding box
        x, y, width, height = cv2.boundingRect(region.astype(np.uint8))
        region = Patch(np.ones((height, width)), x, y).to_array(get_image_box(region)) > 0
        initial_centers = _compute_regular_centers(layout, len(masks), (x, y), np.array([width, height]), mean_wh)
    centers = initial_centers
    low, high = 0.0, max_length
    for iteration in range(9):
        length = (low + high) / 2 if iteration else high
        fitted_centers = _fit_centers(masks, initial_centers, region, length, rng if is_irregular else None)
        if fitted_centers is None:
            high = length
        else:
            centers = fitted_centers
            low = length
        if low == high:
            break
    if low and layout == "scattered":
        centers = _randomize_centers(masks, centers, region, low, rng)
    return centers, low


def _compute_regular_centers(layout: str, count: int, corner: Sequence[int], extent: Array, object_wh: Array) -> Array:
    if layout == "ring":
        angles = 2 * np.pi * np.arange(count) / count
        radius = extent.min() / 2 / (1 + math.sin(math.pi / count)) if count > 1 else 0.0
        return extent / 2 + corner + radius * np.column_stack([np.sin(angles), -np.cos(angles)])
    column_count = min(count, 5 if count <= 30 else 10)  # rows of five or ten, as in counting exercises
    if layout == "grid":  # the largest cells, and then a full last row
        scales = {n: (extent / object_wh / (n, math.ceil(count / n))).min() for n in range(1, count + 1)}
        column_count = max(scales, key=lambda n: (scales[n], count % n == 0))
    row, column = np.divmod(np.arange(count), column_count)
    if layout == "grid":
        column = column + np.where(row == row[-1], (-count % column_count) / 2, 0)  # center the last row
    return extent * np.column_stack([(column + 0.5) / column_count, (row + 0.5) / (row[-1] + 1)]) + corner


def _compute_lloyd_centers(count: int, region: Array, object_wh: Array, rng: Random) -> Array:
    """Spread points evenly by Lloyd's algorithm (1982), from a farthest-point start, which leaves no part crowded."""
    pixels = np.argwhere(region)[:, ::-1] + 0.5
    samples = pixels[np.random.default_rng(rng.getrandbits(32)).integers(len(pixels), size=_LLOYD_SAMPLES)] / object_wh
    points = samples[:1]
    while len(points) < count:
        squared_distances = ((samples[:600, None] - points) ** 2).sum(2).min(1)
        points = np.vstack([points, samples[squared_distances.argmax()]])
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", UserWarning)  # in a tiny region a cluster can be empty; it keeps its center
        points, _ = kmeans2(samples, points, iter=_LLOYD_ITERATIONS, minit="matrix")
    columns, rows = (points * object_wh).astype(int).T
    # The centroid of a concave cell can lie outside the region.
    nearest_inside = samples[((samples[:, None] - points) ** 2).sum(2).argmin(0)]
    return np.where(region[rows, columns, None], points, nearest_inside) * object_wh


def _update_occupancy(occupancy: Array, footprint: Array, center: Array, change: int = 1) -> bool:
    """Add `footprint` at `center` if its cells are free, or remove it if `change` is -1. Return whether it did."""
    x, y = (center - np.array(footprint.shape[::-1]) / 2).round().astype(int)
    cells = occupancy[max(y, 0) : y + footprint.shape[0], max(x, 0) : x + footprint.shape[1]]
    if min(x, y) < 0 or cells.shape != footprint.shape or (change > 0 and cells[footprint].any()):
        return False
    cells += change * footprint
    return True


def _create_footprints(masks: Sequence[Array], length: float) -> list[Array]:
    """Return `masks` scaled to `length` and dilated by the gap, as booleans. A repeated mask is processed once."""
    footprints = {}
    for mask in masks:
        if id(mask) not in footprints:
            scaled = Patch(scale_array(mask, length / max(mask.shape)) > 0.02)  # a thin part covers little of a cell
            footprints[id(mask)] = scaled.dilate_mask(_OBJECT_GAP * length, feather=0.5).values > 0
    return [footprints[id(mask)] for mask in masks]


def _fit_centers(
    masks: Sequence[Array], centers: Array, region: Array, length: float, rng: Random | None
) -> Array | None:
    """Return centers at which objects of `length` fit, or None. With `rng`, a colliding object may be shifted."""
    occupancy = (~region).astype(np.int16)
    fitted_centers = []
    for footprint, center in zip(_create_footprints(masks, length), centers, strict=True):
        offsets = [(rng.gauss(0, k / 60), rng.gauss(0, k / 60)) for k in range(20)] if rng else [(0, 0)]
        for candidate in center + length * np.array(offsets):
            if _update_occupancy(occupancy, footprint, candidate):
                fitted_centers.append(candidate)
                break
        else:
            return None
    return np.array(fitted_centers)


def _randomize_centers(masks: Sequence[Array], centers: Array, region: Array, length: float, rng: Random) -> Array:
    """Move every object by a collision-free random walk, which removes the regularity of Lloyd's centers."""
    occupancy = (~region).astype(np.int16)
    footprints = _create_footprints(masks, length)
    centers = centers.copy()
    for footprint, center in zip(footprints, centers, strict=True):
        _update_occupancy(occupancy, footprint, center)
    for index, footprint in list(enumerate(footprints)) * _RANDOM_WALK_STEPS:
        _update_occupancy(occupancy, footprint, centers[index], change=-1)
        candidate = centers[index] + 0.25 * length * np.array([rng.gauss(0, 1), rng.gauss(0, 1)])
        if _update_occupancy(occupancy, footprint, candidate):
            centers[index] = candidate
        else:
            _update_occupancy(occupancy, footprint, centers[index])
    return centers


def draw_dot_pattern(count: int, width: int, height: int, seed: int) -> Image.Image:
    """Draw the control image of IoCo's ControlNet baseline: white discs on black, in separate cells of a grid."""
    column_count = min(count, math.ceil(math.sqrt(count * width / height)))
    row_count = math.ceil(count / column_count)
    cell_width, cell_height = width / column_count, height / row_count
    radius = 0.3 * min(cell_width, cell_height)
    rng = Random(seed)
    image = Image.new("RGB", (width, height))
    for cell in rng.sample(range(row_count * column_count), count):
        x = (cell % column_count + 0.5) * cell_width + rng.uniform(-1, 1) * (cell_width / 2 - 1.5 * radius)
        y = (cell // column_count + 0.5) * cell_height + rng.uniform(-1, 1) * (cell_height / 2 - 1.5 * radius)
        ImageDraw.Draw(image).ellipse((x - radius, y - radius, x + radius, y + radius), fill="white")
    return image
