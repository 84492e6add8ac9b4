"""Fills a hole at a reduced resolution, by LaMa or PatchMatch, and restores its detail and its colors."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np
import patchmatch
from numpy.lib.stride_tricks import sliding_window_view
from scipy import ndimage, sparse
from scipy.sparse.csgraph import laplacian
from scipy.sparse.linalg import spsolve

from ..errors import EditError
from ..image_io.opencv import cv2
from ..image_io.tensors import Array
from .instance_masks import get_base
from .patch import Patch, crop_array, get_image_box, merge_masks, pad_box, resize_array, scale_array

_CONTEXT_MARGINS = 1.0, 0.4  # beside, and above and below a hole, in hole sizes
_SEAM_WIDTH = 2  # working pixels around a hole that are filled too, to measure the fill's color offset
_PATCH_MATCH_RADIUS = 3
_ROW_WEIGHT = 0.04
_OBJECT_MARGIN = 0.05  # in object sizes; it holds what a mask has missed, and is no source of patches
_BASE_MARGIN = 0.14  # likewise at the base, for its contact shadow
_SPOT_CONTRAST = 0.08
_DETAIL_PATCH_SIZE = 9  # in working pixels
_DETAIL_STRIDE = 6
_MAX_DETAIL_SOURCES = 12_000
_BLEND_RESOLUTION = 48
_DATA_WEIGHT = 4.0  # of a known color, relative to the smoothness term


@dataclass(frozen=True)
class Inpainter:
    fill_hole: Callable[[Array, Array, Array], Array]  # (image, is_hole, is_excluded) to an image [H, W, 3]
    working_size: int  # the largest geometric mean of the width and height that `fill_hole` gets
    max_scale: float = 1.0  # of that image, relative to the original


def _fill_with_patches(image: Array, is_hole: Array, is_excluded: Array) -> Array:
    """Prefer patches from the same rows, since backgrounds are horizontal bands, such as sky and ground."""
    coordinates = np.zeros(image.shape, np.float32)
    coordinates[..., 0] = np.linspace(0, 0.5, len(image))[:, None]  # the library's coordinates wrap around at 1
    pixels = patchmatch.inpaint_regularity(
        cv2.convertScaleAbs(image, alpha=255),
        is_hole,
        coordinates,
        global_mask=is_excluded,
        patch_size=_PATCH_MATCH_RADIUS,
        guide_weight=_ROW_WEIGHT,
    )
    return np.divide(pixels, 255, dtype=np.float32)


PATCH_MATCH = Inpainter(_fill_with_patches, working_size=136, max_scale=0.6)  # Barnes et al. 2009


def fill_region(image: Array, hole: Patch, object_masks: Sequence[Patch], inpainter: Inpainter) -> Patch:
    """Return a layer that fills the soft mask `hole`. No patch is copied from `object_masks` or their margins."""
    wide, tall = (pad_box(hole.box, margin * hole.size + 8, get_image_box(image)) for margin in _CONTEXT_MARGINS)
    window = wide[0], tall[1], wide[2], tall[3]
    source = crop_array(image, window)
    alpha = hole.to_array(window)
    scale = min(inpainter.max_scale, inpainter.working_size / Patch(source).size)
    small_source = scale_array(source, scale)
    small_is_hole = ndimage.binary_dilation(scale_array(np.ceil(alpha), scale) > 0, iterations=_SEAM_WIDTH)
    small_masks = [mask.translate_by(-window[0], -window[1]).scale_by(scale) for mask in object_masks]
    margins = [mask.dilate_mask(1 + _OBJECT_MARGIN * mask.size) for mask in small_masks]
    margins += [get_base(mask).dilate_mask(_BASE_MARGIN * mask.size) for mask in small_masks]
    small_is_excluded = (merge_masks(margins, get_image_box(small_source)) > 0) | _find_spots(small_source)
    small_is_excluded &= ~small_is_hole
    is_usable = ~(small_is_hole | small_is_excluded)
    if not is_usable.any():
        raise EditError("no background is visible to fill the hole from")
    small_fill = inpainter.fill_hole(small_source, small_is_hole, small_is_excluded)
    height, width = alpha.shape
    colors = resize_array(small_fill, width, height)
    if scale < 1:
        colors += _transfer_detail(
            source - resize_array(small_source, width, height), small_fill, small_is_hole, is_usable
        )
    is_seam = (resize_array(small_is_hole.astype(np.float32), width, height) > 0.5) & (alpha == 0)
    is_seam &= merge_masks(object_masks, window) == 0
    return Patch.from_colors(blend_seamlessly(colors, source, is_seam), alpha, window)


def _find_spots(image: Array) -> Array:
    """Return the mask of small or thin things that stand out from the texture, which a fill would otherwise clone."""
    contrast = np.abs(image - cv2.medianBlur(image, 5)).max(2)
    is_spot = contrast > _SPOT_CONTRAST + 4 * np.quantile(contrast, 0.75)
    is_texture = cv2.blur(contrast.clip(max=_SPOT_CONTRAST), (11, 11)) > _SPOT_CONTRAST / 2
    return ndimage.binary_dilation(is_spot & ~is_texture)


def _transfer_detail(detail: Array, small_fill: Array, is_hole: Array, is_usable: Array) -> Array:
    """Give each patch of the hole the `detail` [H, W, 3] of the usable patch that is most like it in `small_fill`.

    `detail` is what downscaling removed. The method is that of Yi et al. 2020, with one source for each patch.
    """
    size = min(_DETAIL_PATCH_SIZE, *is_hole.shape)
    patches = sliding_window_view(small_fill, (size, size), axis=(0, 1))
    is_usable = ndimage.binary_erosion(is_usable)  # the detail at its edge is that of an object or the image border
    sources = np.argwhere(sliding_window_view(is_usable, (size, size)).all((2, 3)))
    if not len(sources):
        return np.zeros_like(detail)
    corners = [sorted({*range(0, length, _DETAIL_STRIDE), length - 1}) for length in patches.shape[:2]]
    targets = np.array([(y, x) for y in corners[0] for x in corners[1] if is_hole[y : y + size, x : x + size].any()])
    sources = sources[:: 1 + len(sources) // _MAX_DETAIL_SOURCES]
    queries, keys = (patches[tuple(indices.T)].reshape(len(indices), -1) for indices in (targets, sources))
    matches = sources[((keys**2).sum(1) - 2 * queries @ keys.T).argmin(1)]

    factors = np.array(detail.shape[:2]) / is_hole.shape
    height, width = extent = np.ceil(size * factors).astype(int).clip(max=detail.shape[:2])
    result = np.zeros_like(detail)
    for pair in (np.stack([targets, matches], 1) * factors).astype(int).clip(max=detail.shape[:2] - extent):
        destination, origin = (np.s_[y : y + height, x : x + width] for y, x in pair)
        result[destination] = detail[origin]  # a mean of overlapping patches would have less contrast
    return result


def blend_seamlessly(source: Array, image: Array, is_known: Array) -> Array:
    """Shift the colors of `source` to match `image` at the edge of `is_known`: seamless cloning (Pérez et al. 2003).

    OpenCV's `seamlessClone` would also take on the color of an object that touches the hole.
    """
    if not is_known.any():
        return source
    difference = image - source
    # Reject outliers: the difference at a misaligned edge is not a color shift, and would diffuse as a stain.
    deviation = np.abs(difference - np.median(difference[is_known], axis=0)).max(2)
    return source + _diffuse_colors(difference, is_known & (deviation < 0.04 + 4 * np.median(deviation[is_known])))


def _diffuse_colors(values: Array, is_known: Array) -> Array:
    """Interpolate `values` [H, W, 3] from where `is_known`, by solving Laplace's equation at low resolution."""
    scale = min(1.0, _BLEND_RESOLUTION / np.sqrt(is_known.size))
    coverage = scale_array(is_known.astype(np.float32), scale)
    if not coverage.any():
        return np.broadcast_to(values.mean((0, 1)), values.shape)
    sums = scale_array(values * is_known[..., None], scale).reshape(-1, 3)
    vertical, horizontal = (laplacian(sparse.eye(n, k=1) + sparse.eye(n, k=-1)) for n in coverage.shape)
    smoothness = sparse.kronsum(horizontal, vertical, format="csr")
    solution = spsolve(smoothness + sparse.diags(_DATA_WEIGHT * coverage.ravel()), _DATA_WEIGHT * sums)
    return resize_array(solution.reshape(*coverage.shape, 3).astype(np.float32), is_known.shape[1], is_known.shape[0])
