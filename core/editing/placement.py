"""Finds a position for a copy: on free ground like that under the other objects, at the size that perspective gives."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from random import Random
from typing import NamedTuple

import numpy as np

from ...counters.boxes import PixelBox
from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .instance_masks import get_base, get_contact_band, is_truncated
from .patch import Patch, blur_array, get_image_box, merge_masks, resize_array, scale_array
from .rows import find_continuations

_OBJECT_RESOLUTION = 24  # map pixels across a typical object
_MAX_MAP_SIZE = 512
_COPY_SCALES = 1.1 ** np.arange(-7, 5)
_COLOR_DISTANCE_UNIT = 14.0  # the CIELAB distance between two different surfaces
# Object sizes above the highest base, beyond which is the wall or the sky: for one row, and for a deep scene.
_MAX_RISE_RANGE = 0.12, 0.6
_MIN_GROUND_HEIGHT = 6  # map pixels below an object, for its ground to be visible past its blurred edge
_MIN_SCALE = 0.85  # relative to the size that perspective gives the source, or a small object, at that row
_MAX_SCALE = 1.1
_PRIOR_PERSPECTIVE_SLOPE = 0.25  # of log(size) per object size downward, if the objects stand in one row
_HIDDEN_GROUND_DISTANCE = 0.8  # assumed behind an object
_MAX_HEAD_OCCLUSION = 0.15  # of the top third of a copy
_EXPOSED_CONTACT_WEIGHT = 12
_CONTINUATION_WEIGHT = 0.7  # the cost of a position that is an object size or more from where a row would continue
_PREFERRED_GAP = 0.5  # between objects, in object sizes


@dataclass(frozen=True)
class PlacementConstraints:
    min_gap: float  # to other objects, in object sizes
    max_occlusion: float  # the fraction of the copy that other objects may cover
    max_ground_distance: float  # from the ground under the other objects, in _COLOR_DISTANCE_UNIT


CONSTRAINT_LEVELS = (  # the second, behind other objects, applies if the first allows no position
    PlacementConstraints(min_gap=0.06, max_occlusion=0, max_ground_distance=1.0),
    PlacementConstraints(min_gap=0, max_occlusion=0.45, max_ground_distance=1.2),
)


@dataclass(frozen=True)
class Placement:
    cost: float
    scale: float
    x: float  # of the center of the copy's bottom edge
    y: float


class _Surroundings(NamedTuple):
    """The maps that change with every copy."""

    occupancy: Array
    base_rows: Array  # `occupancy` times the image row of that object's base
    penalty: Array  # for crowding, and for positions that have failed
    row_distance: Array  # to the nearest base point that continues a row, in object sizes, and at most 1


class PlacementMap:
    """A low-resolution map of the free space in an image, and of the surface that one noun's objects stand on."""

    def __init__(
        self,
        image: Array,
        masks: Sequence[Patch],
        obstacles: Sequence[Patch],
        region: Array | None,
        protected_mask: Array | None,
    ) -> None:
        """`masks` are the noun's objects. A copy lies in `region`, and covers no obstacle or protected pixel."""
        self.object_size = float(np.median([mask.size for mask in masks]))
        self.scale = min(1.0, _OBJECT_RESOLUTION / self.object_size, _MAX_MAP_SIZE / max(image.shape[:2]))
        small_image = scale_array(image, self.scale)
        self.box = get_image_box(small_image)
        complete_masks = [mask for mask in masks if not is_truncated(mask, image)]
        self.perspective_slope = _fit_perspective_slope(complete_masks)
        self.min_log_size = np.quantile([self._get_log_size(mask) for mask in complete_masks], 0.25)
        self.base_rows = [mask.box[3] for mask in masks]
        self.max_rise = np.interp(np.ptp(self.base_rows) / self.object_size, (0.5, 2), _MAX_RISE_RANGE)
        self.masks = masks
        self.obstacles = obstacles
        self.occupancy = self._rasterize_masks(obstacles)
        self.protected = self._rasterize_masks([] if protected_mask is None else [Patch(protected_mask > 0)])
        self.region = None if region is None else resize_array(region, *self.box[2:])

        masks = [mask.scale_by(self.scale) for mask in masks]
        surroundings = [mask.dilate_mask(3 + 0.2 * mask.size) for mask in masks]
        ground: Iterable[Patch] = map(_get_region_below, masks)
        if all(mask.box[3] + _MIN_GROUND_HEIGHT > self.box[3] for mask in masks):
            ground = (get_base(mask).dilate_mask(3 + 0.2 * mask.size) for mask in masks)
        is_free = cv2.dilate(self.occupancy, np.ones((5, 5))) == 0
        features = _compute_features(small_image)
        self.ground_distance = _compute_feature_distance(features, is_free & (merge_masks(ground, self.box) > 0))
        self.ground_distance[self.occupancy > 0.5] = _HIDDEN_GROUND_DISTANCE
        surroundings_distance = _compute_feature_distance(features, is_free & (merge_masks(surroundings, self.box) > 0))
        self.background_distance = np.minimum(surroundings_distance, self.ground_distance)
        distances = cv2.distanceTransform((merge_masks(masks, self.box) < 0.5).astype(np.uint8), cv2.DIST_L2, 3)
        self.object_distance = distances / (self.object_size * self.scale)

    def find_placement(
        self, source: Patch, constraints: PlacementConstraints, copies: list[Patch], failures: list[Patch], rng: Random
    ) -> Placement | None:
        """Return the cheapest placement for a copy of `source`, with noise, away from `copies` and from `failures`."""
        surroundings = self._map_surroundings(copies, failures)
        noise = np.random.default_rng(rng.getrandbits(32)).random((8, 8), np.float32)
        contact_band = get_contact_band(source, [mask for mask in self.obstacles if mask is not source])
        placements = []
        for scale in _COPY_SCALES:
            if cost_map := self._compute_costs(source, contact_band, scale, constraints, surroundings):
                costs, (left, _, right, bottom) = cost_map
                costs = costs + 0.15 * resize_array(noise, *costs.shape[::-1])
                y, x = np.unravel_index(costs.argmin(), costs.shape)
                if costs[y, x] < np.inf:
                    base = (x + (right - left) / 2) / self.scale, (y + bottom) / self.scale
                    placements.append(Placement(float(costs[y, x]), float(scale), *base))
        return min(placements, key=lambda placement: placement.cost, default=None)

    def _get_log_size(self, mask: Patch) -> float:
        """Return the logarithm of the size that `mask` would have at the top row."""
        return float(np.log(mask.size) - self.perspective_slope * mask.box[3])

    def _map_surroundings(self, copies: Sequence[Patch], failures: Sequence[Patch]) -> _Surroundings:
        occupancy = np.maximum(self.occupancy, self._rasterize_masks(copies))
        objects = [*self.obstacles, *copies]
        base_rows = self._rasterize_masks([Patch(mask.values * mask.box[3], mask.x, mask.y) for mask in objects])
        clearance = cv2.distanceTransform(np.pad(occupancy < 0.5, 1).astype(np.uint8), cv2.DIST_L2, 3)[1:-1, 1:-1]
        unit = self.object_size * self.scale
        crowding = (1 - clearance / (_PREFERRED_GAP * unit)).clip(min=0)
        is_off_row = np.ones(occupancy.shape, np.uint8)
        points = (find_continuations([*self.masks, *copies]) * self.scale).astype(int)
        x, y = points[((points >= 0) & (points < self.box[2:])).all(1)].T
        is_off_row[y, x] = 0
        row_distance = (cv2.distanceTransform(is_off_row, cv2.DIST_L2, 3) / unit).clip(max=1)
        penalty = 4 * self._rasterize_masks(failures) + 4 * crowding**2
        return _Surroundings(occupancy, base_rows, penalty, row_distance)

    def _rasterize_masks(self, masks: Sequence[Patch]) -> Array:
        return merge_masks([mask.scale_by(self.scale) for mask in masks], self.box)

    def _compute_costs(
        self,
        source: Patch,
        contact_band: Array,
        scale: float,
        constraints: PlacementConstraints,
        surroundings: _Surroundings,
    ) -> tuple[Array, PixelBox] | None:
        """Return the cost at every position of a copy's top left corner, and the copy's box including its gap."""
        height, width = (max(2, round(size * scale * self.scale)) for size in source.values.shape[:2])
        mask = Patch(resize_array(source.mask.values, width, height))
        padded = mask.dilate_mask(1 + constraints.min_gap * np.sqrt(mask.values.size))
        if len(padded.values) >= self.box[3] or padded.values.shape[1] >= self.box[2]:
            return None
        kernel, base_kernel = (np.maximum(patch.to_array(padded.box), 1e-6) for patch in (mask, get_base(mask)))
        rows = (np.arange(self.box[3] - len(kernel) + 1)[:, None] - padded.y + height) / self.scale
        scale_error = np.log(scale) - self.perspective_slope * (rows - source.box[3])
        min_error = np.log(_MIN_SCALE) + min(0, self.min_log_size - self._get_log_size(source))
        is_valid = (scale_error > min_error) & (scale_error < np.log(_MAX_SCALE))
        if not is_valid.any():
            return None
        tolerance = 0.3 / padded.values.sum()
        occlusion = _compute_masked_mean(surroundings.occupancy, padded.values)
        is_valid = is_valid & (occlusion < tolerance + constraints.max_occlusion)
        is_valid &= _compute_masked_mean(self.protected, padded.values) < tolerance
        if constraints.max_occlusion:
            head_kernel = np.maximum(Patch(mask.values[: 1 + height // 3]).to_array(padded.box), 1e-6)
            is_valid &= _compute_masked_mean(surroundings.occupancy, head_kernel) < _MAX_HEAD_OCCLUSION
            is_behind = _compute_masked_mean(surroundings.base_rows, padded.values) > rows * occlusion
            is_valid &= is_behind | (occlusion < tolerance)
        background_cost = np.sqrt(_compute_masked_mean(self.background_distance**2 + surroundings.penalty, kernel))
        row_distance = surroundings.row_distance[height - padded.y - 1 :, width // 2 - padded.x :]
        costs = 6 * scale_error**2 + 0.3 * np.log(scale) ** 2 + background_cost
        costs += _CONTINUATION_WEIGHT * row_distance[: costs.shape[0], : costs.shape[1]]
        if contact_band.any():  # where the source touches a neighbor, it may be cut
            band_kernel = np.maximum(Patch(resize_array(contact_band, width, height)).to_array(padded.box), 1e-6)
            exposure = 1 - _compute_masked_mean(surroundings.occupancy, band_kernel)
            costs += _EXPOSED_CONTACT_WEIGHT * contact_band.sum() / source.values.sum() * exposure
        if self.region is not None:
            coverage = _compute_masked_mean(self.region, kernel)
            return np.where(is_valid & (coverage > 0.5), 0.2 * costs + 4 * (1 - coverage), np.inf), padded.box
        ground_cost = _compute_masked_mean(self.ground_distance, base_kernel)
        rise = ((min(self.base_rows) - rows) / self.object_size).clip(min=0)
        drop = ((rows - max(self.base_rows)) / self.object_size).clip(min=0)
        costs = costs + ground_cost + 2 * rise + drop + 0.1 * _compute_masked_mean(self.object_distance, kernel)
        is_valid = is_valid & (ground_cost < constraints.max_ground_distance) & (rise < self.max_rise)
        return np.where(is_valid, costs, np.inf), padded.box


def _fit_perspective_slope(masks: Sequence[Patch]) -> float:
    """Return the increase of log(size) per image row, by a ridge regression towards _PRIOR_PERSPECTIVE_SLOPE."""
    rows, sizes = np.array([(mask.box[3], mask.size) for mask in masks]).T
    rows = rows - rows.mean()
    prior_weight = 0.25 * np.median(sizes) ** 2
    covariance = rows @ np.log(sizes) + prior_weight * _PRIOR_PERSPECTIVE_SLOPE / np.median(sizes)
    return max(0.0, float(covariance / (rows @ rows + prior_weight)))


def _compute_features(image: Array) -> Array:
    """Return [H, W, 4]: the CIELAB color, with less weight on lightness, and the local roughness."""
    lab = cv2.cvtColor(image, cv2.COLOR_RGB2Lab)
    roughness = blur_array(np.linalg.norm(lab - blur_array(lab, sigma=1.5), axis=2), sigma=1)
    return np.dstack([blur_array(lab, sigma=0.8) * np.array([0.6, 1, 1], np.float32), 1.5 * roughness])


def _compute_feature_distance(features: Array, is_reference: Array) -> Array:
    """Return every pixel's distance to the nearest fifth of the reference pixels, in _COLOR_DISTANCE_UNIT."""
    if not is_reference.any():
        return np.full(is_reference.shape, 2, np.float32)
    samples = features[is_reference][np.linspace(0, is_reference.sum() - 1, 40).astype(int)]
    squares = (features**2).sum(2, keepdims=True) - 2 * features @ samples.T + (samples**2).sum(1)
    return (np.sqrt(np.partition(squares, 7, axis=2)[..., 7].clip(min=0)) / _COLOR_DISTANCE_UNIT).clip(max=3)


def _get_region_below(mask: Patch) -> Patch:
    """Return the base of `mask` extended downward, over what the object stands on or is occluded by."""
    base = get_base(mask)
    depth = 4 + round(0.2 * mask.size)
    values = np.pad(base.values, ((0, depth), (0, 0)))
    return Patch(cv2.dilate(values, np.ones((depth, 1)), anchor=(0, depth - 1)), base.x, base.y)


def _compute_masked_mean(values: Array, mask: Array) -> Array:
    """Return the mean of `values` under `mask`, at every position of the mask's top left corner."""
    return cv2.matchTemplate(values, mask / mask.sum(), cv2.TM_CCORR).clip(min=0)  # rounding can go below 0
