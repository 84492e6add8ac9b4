"""Measures the defects of one edit on a crop around it."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .instance_masks import (
    compute_contact_fraction,
    compute_convexity_defects,
    compute_hiding_fraction,
    compute_raggedness,
)
from .missed_parts import find_missed_parts
from .patch import Patch, blur_array, crop_array, get_image_box, merge_masks, pad_box, scale_array
from .planner import Edit

CONTEXT_MARGIN = 0.55  # around the object, in object sizes
MAX_CROP_SIZE = 320  # the geometric mean of a crop's width and height, in pixels
PATCH_COUNT = 100  # of a crop's DINOv2 features
NOISE_LEVEL = 0.5  # in CIELAB units per pixel. It keeps a ratio near 1 on a flat background.

FeatureExtractor = Callable[[Array, int, int], Array]  # (image, rows, columns) to unit vectors [rows * columns, C]


@dataclass(frozen=True)
class EditFeatures:
    defects: dict[str, float]  # each is higher for a worse edit
    embedding: Array | None = None  # [C]: DINOv2's mean over an erasure's fill, or over a copy's surroundings


@dataclass(frozen=True)
class EditCrop:
    """sRGB images [H, W, 3] and bool masks [H, W] around one object."""

    before: Array
    after: Array
    is_object: Array
    is_changed: Array
    is_neighbor: Array  # another counted object
    object_size: float  # in pixels of the crop

    @staticmethod
    def from_layers(
        image: Array,
        mask: Patch,
        layers: Sequence[Patch],
        other_masks: Sequence[Patch],
        to_srgb: Callable[[Array], Array] | None = None,
    ) -> "EditCrop":
        """Crop `image` around `mask`, without and with `layers`."""
        box = pad_box(mask.box, CONTEXT_MARGIN * mask.size + 4, get_image_box(image))
        before = crop_array(image, box)
        after = before.copy()
        for layer in layers:
            layer.draw_on(after, origin=box[:2])
        scale = min(1.0, MAX_CROP_SIZE / Patch(before).size)
        before, after = (scale_array(pixels, scale).clip(0, 1) for pixels in (before, after))
        if to_srgb:
            before, after = to_srgb(before), to_srgb(after)
        is_object, is_changed, is_neighbor = (
            scale_array(merge_masks(patches, box), scale) > 0.3 for patches in ([mask], layers, other_masks)
        )
        return EditCrop(before, after, is_object, is_changed, is_neighbor, scale * mask.size)

    def dilate_mask(self, mask: Array, distance: float) -> Array:
        """Dilate by `distance` object sizes, and by at least two pixels."""
        return cv2.distanceTransform((~mask).astype(np.uint8), cv2.DIST_L2, 3) <= max(2, distance * self.object_size)

    @cached_property
    def is_background(self) -> Array:
        return ~self.dilate_mask(self.is_object | self.is_neighbor, 0.04)

    @cached_property
    def is_below(self) -> Array:
        """What the object stands on."""
        rows = np.flatnonzero(self.is_object.any(1))
        is_low = np.arange(len(self.is_object))[:, None] >= (np.quantile(rows, 0.85) if len(rows) else 0)
        return self.dilate_mask(self.is_object & is_low, 0.2) & is_low & ~self.is_object

    @cached_property
    def grid_shape(self) -> tuple[int, int]:
        height, width = self.is_object.shape
        row_count = min(max(2, round(math.sqrt(PATCH_COUNT * height / width))), PATCH_COUNT // 2)
        return row_count, round(PATCH_COUNT / row_count)

    def to_patch_weights(self, mask: Array) -> Array:
        """Return the fraction [rows * columns] of each patch that lies in `mask`."""
        return cv2.resize(mask.astype(np.float32), self.grid_shape[::-1], interpolation=cv2.INTER_AREA).ravel()


def _compute_mean(values: Array, weights: Array) -> float:
    """Return the weighted mean, or 0 if there is no weight."""
    return float((values * weights).sum() / max(weights.sum(), 1e-6))


def _compute_peak(values: Array, weights: Array) -> float:
    """Return the weighted power mean of order 4, in which the highest values dominate."""
    return _compute_mean(values**4, weights) ** 0.25


def _pool_features(features: Array, weights: Array) -> Array:
    return weights @ features / max(weights.sum(), 1e-6)


def _to_lab(image: Array) -> Array:
    return cv2.cvtColor(image, cv2.COLOR_RGB2Lab)


def _compute_gradient(lab: Array, sigma: float) -> Array:
    """Return the magnitude [H, W] of the color gradient at the scale `sigma`."""
    blurred = blur_array(lab, sigma)
    squares = sum(cv2.Sobel(blurred, cv2.CV_32F, dx, 1 - dx, scale=1 / 8) ** 2 for dx in (0, 1))
    return np.sqrt(np.sum(squares, 2))


def _compute_color_distance(first: Array, second: Array) -> Array:
    return np.linalg.norm(first - second, axis=-1)


def _compute_mean_color(lab: Array, mask: Array) -> Array:
    return lab[mask].mean(0) if mask.any() else lab.mean((0, 1))


def _compute_color_spread(lab: Array, mask: Array) -> float:
    return math.log(3 + np.linalg.norm(lab[mask if mask.any() else ~mask].std(0)))


def _compute_nearest_distance(queries: Array, references: Array, reference_weights: Array) -> Array:
    """Return each query's cosine distance to the nearest reference whose weight is at least half of the highest."""
    return 1 - (queries @ references[reference_weights >= reference_weights.max() / 2].T).max(1)


def _compute_mean_distance(first: Array, first_weights: Array, second: Array, second_weights: Array) -> float:
    """Return the cosine distance between two weighted means of patch features."""
    means = first_weights @ first, second_weights @ second
    return float(1 - means[0] @ means[1] / max(np.linalg.norm(means[0]) * np.linalg.norm(means[1]), 1e-6))


def measure_erasure(
    crop: EditCrop, edit: Edit, other_masks: Sequence[Patch], extract_features: FeatureExtractor | None
) -> EditFeatures:
    """Return the features of an erasure. Without `extract_features`, those of DINOv2 are left out."""
    before, after = _to_lab(crop.before), _to_lab(crop.after)
    sigma = max(1, crop.object_size / 50)
    old_edges, new_edges = (crop.object_size / 100 * _compute_gradient(lab, sigma) for lab in (before, after))
    texture = _compute_gradient(after, sigma=0.5)
    is_hole = crop.is_changed & ~crop.dilate_mask(crop.is_neighbor, 0.03)
    is_ring = crop.dilate_mask(crop.is_changed, 0.15) & ~crop.is_changed & crop.is_background
    is_boundary = (
        crop.dilate_mask(crop.is_changed, 0.04) & crop.dilate_mask(~crop.is_changed, 0.08) & crop.is_background
    )
    is_collateral = crop.is_changed & crop.is_background
    object_area = max(1, crop.is_object.sum())
    color_change = _compute_color_distance(blur_array(before, sigma), blur_array(after, sigma))
    hole_texture, ring_texture = (NOISE_LEVEL + _compute_mean(texture, mask) for mask in (is_hole, is_ring))
    defects = {
        "lost_texture": max(0, math.log(ring_texture / hole_texture)),
        "lost_edges": math.log1p(10 * ((old_edges - new_edges).clip(min=0) * is_collateral).sum() / object_area),
        "collateral_change": math.log1p((color_change * is_collateral).sum() / object_area),
        "surrounding_edges": math.log(NOISE_LEVEL + _compute_mean(old_edges**2, is_ring)),
        "fill_edges": math.log(0.1 + _compute_mean(new_edges, is_hole)),
        "surrounding_colors": _compute_color_spread(
            before, crop.dilate_mask(crop.is_object, 0.25) & crop.is_background
        ),
        "contact": math.sqrt(compute_contact_fraction(edit.mask, other_masks)),
        "cut_structures": math.log(NOISE_LEVEL + _compute_peak(new_edges, is_boundary)),
        "hidden_neighbors": math.sqrt(compute_hiding_fraction(edit.mask, other_masks)),
    }
    if extract_features:
        old, new = (extract_features(image, *crop.grid_shape) for image in (crop.before, crop.after))
        hole, ring = map(crop.to_patch_weights, (is_hole, is_ring))
        outside = crop.to_patch_weights(~crop.is_changed & ~crop.is_neighbor)
        context = crop.to_patch_weights(crop.dilate_mask(crop.is_changed, 0.15))
        novelty = _compute_nearest_distance(new, old, 1 - crop.to_patch_weights(crop.is_object))
        defects |= {
            "fill_novelty": _compute_mean(_compute_nearest_distance(new, old, outside), hole),
            "fill_distance": _compute_mean_distance(new, hole, new, ring),  # as PROVE's RC-S compares them
            "peak_novelty": _compute_peak(novelty, context),
        }
        return EditFeatures(defects, _pool_features(new, hole))
    return EditFeatures(defects)


def measure_copy(
    crop: EditCrop,
    source: EditCrop,
    edit: Edit,
    other_masks: Sequence[Patch],
    extract_features: FeatureExtractor | None,
) -> EditFeatures:
    """Return the features of a copy. `source` is the crop of the object that was copied."""
    before, after, original = _to_lab(crop.before), _to_lab(crop.after), _to_lab(source.before)
    edges = crop.object_size / 100 * _compute_gradient(before, sigma=max(1, crop.object_size / 50))
    source_edges = source.object_size / 100 * _compute_gradient(original, sigma=max(1, source.object_size / 50))
    is_visible = crop.is_object & ~crop.is_neighbor
    is_support = crop.is_below & ~crop.is_neighbor
    base_visibility = is_support.sum() / max(1, crop.is_below.sum())
    is_source_ring = source.dilate_mask(source.is_object, 0.2) & source.is_background
    shadow = _compute_color_distance(before, after) * ~crop.dilate_mask(crop.is_object, 0.08)
    ground_colors = _compute_mean_color(before, is_support), _compute_mean_color(original, source.is_below)
    source_mask = edit.instance.mask
    source_neighbors = [mask for mask in other_masks if mask is not source_mask]
    missed_parts = Patch(np.zeros((1, 1)))
    if source.is_object.any():
        missed_parts = find_missed_parts(
            source.before, Patch(source.is_object).trim_margins(), [Patch(source.is_neighbor)]
        )
    defects = {
        "source_raggedness": compute_raggedness(source_mask),
        "missed_parts": math.sqrt(missed_parts.values.sum() / max(1, source.is_object.sum())),
        "covered_edges": math.log(
            NOISE_LEVEL
            + _compute_mean(edges**2, is_visible & crop.dilate_mask(~crop.dilate_mask(crop.is_neighbor, 0.05), 0))
        ),
        "covered_colors": _compute_color_spread(before, is_visible),
        "overlap": math.sqrt(_compute_mean(crop.is_neighbor, crop.dilate_mask(crop.is_object, 0.02))),
        "shadow": math.log1p(shadow.sum() / max(1, crop.is_object.sum())),
        "peak_shadow": math.log(3 + np.quantile(shadow, 0.99)),
        "ground_color": base_visibility * math.log1p(_compute_color_distance(*ground_colors) / 5),
        "scale_change": abs(math.log(edit.mask.size / source_mask.size)),
        "source_contact": math.sqrt(compute_contact_fraction(source_mask, source_neighbors)),
        "source_concavity": math.sqrt(compute_convexity_defects(source_mask).sum()),
        "source_clutter": math.log(NOISE_LEVEL + _compute_mean(source_edges**2, is_source_ring)),
    }
    if extract_features:
        old, new = (extract_features(image, *crop.grid_shape) for image in (crop.before, crop.after))
        reference = extract_features(source.before, *source.grid_shape)
        copy, below = map(crop.to_patch_weights, (is_visible, is_support))
        source_object, source_below = map(source.to_patch_weights, (source.is_object, source.is_below))
        ring = crop.to_patch_weights(crop.dilate_mask(crop.is_object, 0.2) & crop.is_background)
        source_ring = source.to_patch_weights(is_source_ring)
        context = crop.to_patch_weights(crop.dilate_mask(crop.is_changed, 0.15))
        defects |= {
            "copy_distance": _compute_mean_distance(new, copy, reference, source_object),
            "peak_copy_distance": _compute_peak(_compute_nearest_distance(new, reference, source_object), copy),
            "support_distance": base_visibility * _compute_mean_distance(new, below, reference, source_below),
            "surroundings_distance": _compute_mean_distance(new, ring, reference, source_ring),
            "covered_content": _compute_mean(_compute_nearest_distance(old, new, 1 - copy), copy),
            "covered_variance": float(1 - (_pool_features(old, copy) ** 2).sum()),
        }
        return EditFeatures(defects, _pool_features(new, context * crop.to_patch_weights(crop.is_background)))
    return EditFeatures(defects)


def measure_edit(
    image: Array,
    edit: Edit,
    layers: Sequence[Patch],
    other_masks: Sequence[Patch],
    extract_features: FeatureExtractor | None,
    to_srgb: Callable[[Array], Array] | None = None,
) -> EditFeatures:
    """Return the features of `edit`, which draws `layers` on `image`. `other_masks` are the other counted objects."""
    crop = EditCrop.from_layers(image, edit.mask, layers, other_masks, to_srgb)
    if edit.count_change < 0:
        return measure_erasure(crop, edit, other_masks, extract_features)
    source_neighbors = [mask for mask in other_masks if mask is not edit.instance.mask]
    source = EditCrop.from_layers(image, edit.instance.mask, [], source_neighbors, to_srgb)
    return measure_copy(crop, source, edit, other_masks, extract_features)
