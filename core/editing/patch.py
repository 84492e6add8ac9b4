"""Rectangular parts of an image. An edit touches only its patch, so its cost is independent of the image's size."""

import math
from collections.abc import Iterable
from dataclasses import dataclass

import numpy as np

from ...counters.boxes import PixelBox
from ..image_io.opencv import cv2
from ..image_io.tensors import Array


@dataclass(frozen=True, eq=False)
class Patch:
    """A mask [H, W] or a premultiplied RGBA layer [H, W, 4] with its top left corner at (x, y). It is 0 elsewhere."""

    values: Array
    x: int = 0
    y: int = 0

    def __post_init__(self) -> None:
        object.__setattr__(self, "values", self.values.astype(np.float32, copy=False))

    @staticmethod
    def from_colors(colors: Array, alpha: Array, box: PixelBox) -> "Patch":
        """Return the layer of `colors` [H, W, 3] premultiplied by `alpha` [H, W]. Both cover `box`."""
        return Patch(np.dstack([colors.clip(0, 1) * alpha[..., None], alpha]), *box[:2]).trim_margins()

    @property
    def box(self) -> PixelBox:
        return self.x, self.y, self.x + self.values.shape[1], self.y + self.values.shape[0]

    @property
    def size(self) -> float:
        """The geometric mean of the width and the height."""
        return math.sqrt(self.values.shape[0] * self.values.shape[1])

    @property
    def mask(self) -> "Patch":
        return self if self.values.ndim == 2 else Patch(self.values[..., 3], self.x, self.y)

    def get_overlap_slices(self, box: PixelBox) -> list[tuple[slice, slice]]:
        """Return the intersection with `box` as two indices: into `values`, and into an array that covers `box`."""
        x0, y0 = max(self.x, box[0]), max(self.y, box[1])
        x1, y1 = max(x0, min(self.box[2], box[2])), max(y0, min(self.box[3], box[3]))
        return [(slice(y0 - y, y1 - y), slice(x0 - x, x1 - x)) for x, y in ((self.x, self.y), box[:2])]

    def to_array(self, box: PixelBox) -> Array:
        """Return a copy of the values, cropped and zero-padded to `box`."""
        values = np.zeros((box[3] - box[1], box[2] - box[0], *self.values.shape[2:]), np.float32)
        source, destination = self.get_overlap_slices(box)
        values[destination] = self.values[source]
        return values

    def trim_margins(self) -> "Patch":
        x, y, width, height = cv2.boundingRect((self.mask.values > 0).astype(np.uint8))
        return Patch(self.values[y : y + height, x : x + width], self.x + x, self.y + y)

    def translate_by(self, dx: float, dy: float) -> "Patch":
        return Patch(self.values, self.x + round(dx), self.y + round(dy))

    def scale_by(self, factor: float) -> "Patch":
        """Scale the size and the position, to match an image that was resized by `factor`."""
        x0, y0, x1, y1 = (round(factor * edge) for edge in self.box)
        return Patch(resize_array(self.values, max(1, x1 - x0), max(1, y1 - y0)), x0, y0)

    def dilate_mask(self, distance: float, feather: float = 1) -> "Patch":
        """Return the mask dilated by `distance` pixels, with a linear falloff over `feather` more."""
        box = pad_box(self.box, distance + feather)
        distances = cv2.distanceTransform((self.mask.to_array(box) < 0.5).astype(np.uint8), cv2.DIST_L2, 5)
        return Patch(((distance + feather - distances) / feather).clip(0, 1), *box[:2])

    def draw_on(self, image: Array, origin: tuple[int, int] = (0, 0)) -> None:
        """Composite the layer over `image`, which is modified and has its top left corner at `origin`."""
        source, destination = self.get_overlap_slices(Patch(image, *origin).box)
        rgba = self.values[source]
        image[destination] = image[destination] * (1 - rgba[..., 3:]) + rgba[..., : image.shape[2]]


def merge_masks(masks: Iterable[Patch], box: PixelBox) -> Array:
    """Return the pixelwise maximum of `masks` inside `box`."""
    union = np.zeros((box[3] - box[1], box[2] - box[0]), np.float32)
    for patch in masks:
        source, destination = patch.get_overlap_slices(box)
        union[destination] = np.maximum(union[destination], patch.mask.values[source])
    return union


def get_union_box(patches: Iterable[Patch]) -> PixelBox:
    x0, y0, x1, y1 = zip(*(patch.box for patch in patches), strict=True)
    return min(x0), min(y0), max(x1), max(y1)


def get_image_box(image: Array) -> PixelBox:
    return 0, 0, image.shape[1], image.shape[0]


def pad_box(box: PixelBox, margin: float, bounds: PixelBox | None = None) -> PixelBox:
    margin = math.ceil(margin)
    x0, y0, x1, y1 = box[0] - margin, box[1] - margin, box[2] + margin, box[3] + margin
    left, top, right, bottom = bounds or (x0, y0, x1, y1)
    return max(x0, left), max(y0, top), min(x1, right), min(y1, bottom)


def crop_array(values: Array, box: PixelBox) -> Array:
    return values[box[1] : box[3], box[0] : box[2]]


def pad_columns(values: Array, margins: tuple[int, int], value: float | None = None) -> Array:
    """Add `margins` columns at the left and the right, which hold `value`, or else repeat the outermost column."""
    widths = [(0, 0), margins, (0, 0)][: values.ndim]
    return np.pad(values, widths, "edge") if value is None else np.pad(values, widths, constant_values=value)


def resize_array(values: Array, width: int, height: int) -> Array:
    is_smaller = width * height < values.shape[0] * values.shape[1]
    return cv2.resize(values, (width, height), interpolation=cv2.INTER_AREA if is_smaller else cv2.INTER_LINEAR)


def scale_array(values: Array, factor: float) -> Array:
    return resize_array(values, max(1, round(factor * values.shape[1])), max(1, round(factor * values.shape[0])))


def blur_array(values: Array, sigma: float) -> Array:
    if sigma > 8:  # blur at a lower resolution, so that the time does not grow with `sigma`
        return resize_array(blur_array(scale_array(values, 4 / sigma), sigma=4), values.shape[1], values.shape[0])
    return cv2.GaussianBlur(values, (0, 0), sigma)
