"""Composites N cutouts on a background, unoccluded and separated from one another."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from random import Random

import numpy as np

from ..errors import InvalidInputError
from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from ..validation import (
    MAX_EDIT_PIXELS,
    MAX_PAGE_SIZE,
    MAX_RESOLUTION,
    parse_color,
    validate_canvas_size,
    validate_choice,
    validate_range,
)
from . import LAYOUTS
from .cutouts import Cutout
from .layouts import MAP_RESOLUTION, compute_layout, create_region_map
from .patch import Patch, blur_array, resize_array, scale_array

MAX_OBJECT_SIZE = 0.6  # an object's length over the image's shorter dimension, unless the user sets `size`
_MIN_OBJECT_LENGTH = 8  # pixels
_MIN_LENGTH_RATIO = 0.92  # of a copy, to the length that the layout allows
_MAX_LENGTH_RATIO = 0.98
_MAX_DIRECT_DOWNSCALE = 4  # a larger cutout is scaled once for all copies, which is faster but interpolates twice


@dataclass(frozen=True)
class Canvas:
    """The size of a collage, and the user's background if there is one: RGB, or premultiplied RGBA if it has alpha."""

    width: int
    height: int
    background: Array | None = None

    @property
    def has_alpha(self) -> bool:
        return self.background is not None and self.background.shape[2] == 4

    @staticmethod
    def from_request(
        width: int,
        height: int,
        default_size: int,
        background: Array | None = None,
        *,
        color: str = "",
        is_resampled: bool = True,
    ) -> "Canvas":
        """A `width` or `height` of 0 follows `background`, or is `default_size`. The background is never stretched.

        Args:
            color: A background instead of `background`, for `parse_color`.
            is_resampled: Whether a model may resample the collage, which lowers the size limit.
        """
        rgba = parse_color(color)
        if rgba and background is not None:
            raise InvalidInputError("Both `background` and `background_color` are set. Give only one of them.")
        if background is None:
            validate_canvas_size(width, height, is_resampled=is_resampled)
            width, height = width or default_size, height or default_size
            if rgba is None:
                return Canvas(width, height)
            *rgb, alpha = rgba
            pixel = np.array(rgb if alpha == 1 else [*np.multiply(rgb, alpha), alpha], np.float32)
            return Canvas(width, height, np.broadcast_to(pixel, (height, width, len(pixel))))
        source_height, source_width = background.shape[:2]
        if not (width or height):
            validate_range("The number of pixels in `background`", source_width * source_height, 1, MAX_EDIT_PIXELS)
            return Canvas(source_width, source_height, background)
        scale = max(width / source_width, height / source_height)
        width = width or max(1, round(scale * source_width))
        height = height or max(1, round(scale * source_height))
        max_size = MAX_RESOLUTION if is_resampled else MAX_PAGE_SIZE
        if max(width, height) > max_size:
            raise InvalidInputError(
                f"A {source_width} x {source_height} `background` would give a {width} x {height} image; the limit is "
                f"{max_size} per dimension. Set both `width` and `height` to crop it."
            )
        # ImageOps.fit would quantize the float32 colors to 8 bits.
        crop_width, crop_height = (max(1, round(size / scale)) for size in (width, height))
        left = (source_width - crop_width) // 2
        top = (source_height - crop_height) // 2
        cropped = background[top : top + crop_height, left : left + crop_width]
        return Canvas(width, height, resize_array(cropped, width, height))


@dataclass(frozen=True)
class LayoutConfig:
    layout: str = LAYOUTS[0]
    size: float = 0.0  # the objects' maximum length over the image's shorter dimension; 0 is automatic
    region: Array | None = None  # a mask [H, W] of where objects may go; None is the estimated ground
    has_variation: bool = True  # in size, rotation and tint; without it, the copies of a cutout are identical

    def __post_init__(self) -> None:
        validate_choice("layout", self.layout, LAYOUTS)
        validate_range("size", self.size, 0, 1)
        if self.region is None and self.layout == "inside the mask":
            raise InvalidInputError('The layout "inside the mask" needs a mask in `region`.')
        if self.region is not None and not (self.region > 0.5).any():
            raise InvalidInputError("`region` is empty: no value exceeds 0.5. Paint it, or disconnect it.")


def estimate_ground_mask(background: Array) -> Array:
    """Return a mask [H, W] of what is below the horizon or a table's far edge, or all ones if neither is visible."""
    strips = blur_array(resize_array(background, width=16, height=64)[..., :3], sigma=0.7)
    gradients = np.linalg.norm(strips[4:] - strips[:-4], axis=2)[:42]  # the lowest third is always ground
    edge_rows = gradients.argmax(0)
    is_level = np.ptp(np.quantile(edge_rows, [0.1, 0.9])) < 8
    is_sharp = np.median(gradients.max(0)) > 0.04 + 2 * np.median(gradients)
    mask = np.ones(background.shape[:2], np.float32)
    if is_level and is_sharp:
        mask[: round((np.median(edge_rows) + 1) * len(mask) / 64)] = 0
    return mask


def create_collage(
    background: Array,
    cutouts: Sequence[Cutout],
    config: LayoutConfig,
    *,
    max_length: float,
    seed: int,
    check_cancelled: Callable[[], None],
) -> tuple[Array, list[Patch]]:
    """Return the collage and a mask per cutout. `max_length`, in pixels, applies unless `config.size` is set.

    A `background` of premultiplied RGBA gives a collage of straight RGBA.
    """
    rng = Random(seed)
    region, scale = create_region_map(estimate_ground_mask(background) if config.region is None else config.region)
    small_masks = {cutout: _create_layout_mask(cutout) for cutout in set(cutouts)}
    min_dimension = min(background.shape[:2])
    max_length = config.size * min_dimension or min(max_length, MAX_OBJECT_SIZE * min_dimension)
    if region.any():
        masks = [small_masks[cutout] for cutout in cutouts]
        centers, length = compute_layout(config.layout, masks, region, max_length * scale, rng)
    if not region.any() or length / scale < min(_MIN_OBJECT_LENGTH, 0.99 * max_length):
        raise InvalidInputError(
            f"There is no room for {len(cutouts)} objects of {_MIN_OBJECT_LENGTH} pixels or more in this layout."
        )
    image = background.copy()
    scaled_cutouts = {
        cutout: cutout.scale_by(_MAX_LENGTH_RATIO * length / scale / cutout.length) for cutout in small_masks
    }
    foregrounds: list[Patch] = []
    for cutout, center in zip(cutouts, centers / scale, strict=True):
        check_cancelled()
        copy = scaled_cutouts[cutout]
        if config.has_variation:
            ratio = rng.uniform(_MIN_LENGTH_RATIO, _MAX_LENGTH_RATIO)
            source = copy if cutout.length > _MAX_DIRECT_DOWNSCALE * copy.length else cutout
            copy = source.jitter_appearance(ratio * length / scale / source.length, rng)
        copy = copy.translate_by(*(center - np.array(copy.foreground.values.shape[1::-1]) / 2))
        copy.to_layer(occluders=foregrounds).draw_on(image)
        foregrounds.append(copy.foreground)
    if image.shape[2] == 4:
        _unpremultiply_colors(image)
    return image, [foreground.mask for foreground in foregrounds]


def _create_layout_mask(cutout: Cutout) -> Array:
    """Return the area that `cutout` reserves. With detached parts it is the convex hull, so that none interlock."""
    mask = scale_array(cutout.foreground.mask.values, min(1, MAP_RESOLUTION / cutout.length))
    is_covered = (mask > 0.05).astype(np.uint8)
    if cv2.connectedComponents(is_covered)[0] > 2:  # the background is one label
        return cv2.fillConvexPoly(np.zeros_like(mask), cv2.convexHull(cv2.findNonZero(is_covered)), (1,))
    return mask


def _unpremultiply_colors(image: Array) -> None:
    """Convert `image` [H, W, 4] to straight alpha in place. Transparent pixels are white, for nodes that drop alpha."""
    colors, alpha = image[..., :3], image[..., 3:]
    np.divide(colors, alpha, out=colors, where=alpha > 0)
    np.copyto(colors, 1, where=alpha == 0)
    image.clip(0, 1, out=image)
