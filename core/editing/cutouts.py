"""Extracts objects with their shadows for pasting elsewhere."""

from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .patch import Patch, blur_array, crop_array, get_image_box, merge_masks, pad_box
from .shadows import estimate_shadow


@dataclass(frozen=True)
class Cutout:
    foreground: Patch  # premultiplied RGBA
    shadow: Patch  # the opacity of a black layer

    @staticmethod
    def from_mask(image: Array, mask: Patch) -> "Cutout":
        """Return the pixels of `image` with exactly `mask` as their alpha, and no shadow."""
        foreground = Patch.from_colors(crop_array(image, mask.box), mask.values, mask.box)
        return Cutout(foreground, Patch(np.zeros((1, 1)), foreground.x, foreground.y))

    @property
    def length(self) -> int:
        return max(self.foreground.values.shape[:2])

    def translate_by(self, dx: float, dy: float) -> "Cutout":
        return Cutout(self.foreground.translate_by(dx, dy), self.shadow.translate_by(dx, dy))

    def crop_to(self, mask: Patch) -> "Cutout":
        """Return the part of the foreground where `mask` is not 0, and no shadow."""
        values = self.foreground.to_array(mask.box) * (mask.values > 0)[..., None]
        return Cutout(Patch(values, mask.x, mask.y), Patch(np.zeros((1, 1)), mask.x, mask.y))

    def scale_by(self, factor: float) -> "Cutout":
        """Return a scaled copy whose foreground is at the origin."""
        at_origin = self.translate_by(-self.foreground.x, -self.foreground.y)
        return Cutout(at_origin.foreground.scale_by(factor), at_origin.shadow.scale_by(factor))

    def jitter_appearance(self, scale: float, rng: Random) -> "Cutout":
        """Return a scaled copy at the origin, slightly stretched, rotated and tinted.

        It is never mirrored, which would reverse its lighting and any text.
        """
        rotation = cv2.getRotationMatrix2D((0, 0), rng.uniform(-3, 3), 1)[:, :2]
        matrix = rotation @ np.diag([1, 1] + np.array([1, -1]) * rng.uniform(-0.025, 0.025))
        tint = rng.uniform(0.96, 1.03) * np.array([rng.uniform(0.99, 1.01) for _ in range(3)], np.float32)
        foreground, shadow = (_warp_patch(patch.scale_by(scale), matrix) for patch in (self.foreground, self.shadow))
        foreground.values[..., :3] = np.minimum(foreground.values[..., :3] * tint, foreground.values[..., 3:])
        foreground = foreground.trim_margins()
        return Cutout(foreground, shadow).translate_by(-foreground.x, -foreground.y)

    def to_layer(self, occluders: Sequence[Patch]) -> Patch:
        """Return the foreground over its shadow as one RGBA layer, which is transparent inside `occluders`."""
        x0, y0, x1, y1 = zip(self.foreground.box, self.shadow.box, strict=True)
        box = min(x0), min(y0), max(x1), max(y1)
        rgba = self.foreground.to_array(box)
        rgba[..., 3] += self.shadow.to_array(box) * (1 - rgba[..., 3])
        return Patch(rgba * (1 - merge_masks(occluders, box))[..., None], *box[:2]).trim_margins()


def _warp_patch(patch: Patch, matrix: Array) -> Patch:
    x0, y0, x1, y1 = patch.box
    corners = np.array([[x0, y0], [x1, y0], [x0, y1], [x1, y1]]) @ matrix.T
    low = np.floor(corners.min(0)).astype(int) - 1
    high = np.ceil(corners.max(0)).astype(int) + 1
    affine = np.column_stack([matrix, corners[0] - low])
    values = cv2.warpAffine(patch.values, affine, (high - low).tolist(), flags=cv2.INTER_CUBIC)
    return Patch(values.clip(0, 1) * (values > 0.004), *low.tolist())


def extract_cutout(image: Array, mask: Patch, other_masks: Sequence[Patch] = ()) -> Cutout:
    """Extract the object in `mask`, with a soft edge slightly inside it, so that no background fringe is copied."""
    box = pad_box(mask.box, 3, get_image_box(image))
    alpha = (2 * blur_array(mask.to_array(box), sigma=max(0.6, mask.size / 200)) - 0.8).clip(0, 1)
    alpha = alpha if alpha.any() else mask.to_array(box)
    shadow = estimate_shadow(image, mask, other_masks)
    # Feather the shadow, since the image border or a neighbor may have cropped it.
    inset = cv2.distanceTransform(np.pad(np.ones_like(shadow.values, np.uint8), 1), cv2.DIST_L2, 3)[1:-1, 1:-1]
    shadow = Patch(shadow.values * (inset / (0.15 * mask.size)).clip(max=1), shadow.x, shadow.y)
    shadow_box = pad_box(shadow.box, 0.1 * mask.size)
    shadow = Patch(blur_array(shadow.to_array(shadow_box), sigma=mask.size / 30), *shadow_box[:2])
    return Cutout(Patch.from_colors(crop_array(image, box), alpha, box), shadow)
