"""Lays out one box per object, for models whose prompt can state where each object is."""

import math
from collections.abc import Sequence
from random import Random

import numpy as np

from ..errors import InvalidInputError
from ..image_io.tensors import Array
from ..validation import MAX_COUNT, validate_range
from .compositing import MAX_OBJECT_SIZE, LayoutConfig
from .layouts import compute_layout, create_region_map
from .patch import PixelBox

MIN_BOX_EDGE = 32  # pixels: two of the 16-pixel patches of MOSS-Image, FLUX 3 and Ideogram 4
MIN_RELATIVE_BOX_EDGE = 1 / 48  # of the image's longer edge; below it, the layout map cannot resolve a gap
MAX_BOX_ASPECT_RATIO = 8
MAX_TOP_MARGIN = 0.9
_FOOTPRINT_LENGTH = 256  # pixels


def compute_box_layout(
    counts: Sequence[int],
    width: int,
    height: int,
    config: LayoutConfig,
    *,
    aspect_ratio: float = 1.0,
    top_margin: float = 0.0,
    seed: int = 0,
) -> list[list[PixelBox]]:
    """Return `counts[i]` boxes for each noun i. All have one size, lie inside the image, and do not overlap.

    Args:
        config: Its `region` is [height, width]. None is the whole image.
        aspect_ratio: A box's width over its height.
        top_margin: The fraction of the image's height, from the top, that gets no box.
    """
    validate_range("The number of objects", sum(counts), 0, MAX_COUNT)
    validate_range("`aspect_ratio`", aspect_ratio, 1 / MAX_BOX_ASPECT_RATIO, MAX_BOX_ASPECT_RATIO)
    validate_range("`top_margin`", top_margin, 0, MAX_TOP_MARGIN)
    noun_indices = [noun_index for noun_index, count in enumerate(counts) for _ in range(count)]
    boxes: list[list[PixelBox]] = [[] for _ in counts]
    if not noun_indices:
        return boxes

    region_map, scale = create_region_map(create_allowed_mask(width, height, config.region, top_margin))
    if not region_map.any():
        raise InvalidInputError("`region` has no area that is below `top_margin` and away from the image's border.")
    unit_wh = np.array([aspect_ratio, 1]) / max(aspect_ratio, 1)
    footprint = np.ones((_FOOTPRINT_LENGTH * unit_wh[::-1]).round().astype(int), np.float32)
    max_length = (config.size or MAX_OBJECT_SIZE) * min(width, height)
    min_edge = math.ceil(max(MIN_BOX_EDGE, MIN_RELATIVE_BOX_EDGE * max(width, height)))
    if max_length * unit_wh.min() < min_edge:
        raise InvalidInputError(
            f"`size` {config.size:g} and `aspect_ratio` {aspect_ratio:g} give boxes with an edge of "
            f"{max_length * unit_wh.min():.0f} pixels in a {width} x {height} image. The minimum is {min_edge}."
        )

    rng = Random(seed)
    centers, length = compute_layout(
        config.layout, [footprint] * len(noun_indices), region_map, max_length * scale, rng
    )
    box_wh = (length / scale * unit_wh).round().astype(int)
    if box_wh.min() < min_edge:
        raise InvalidInputError(
            f'The layout "{config.layout}" has no room for {len(noun_indices)} boxes of {min_edge} pixels or more in '
            f'a {width} x {height} image. Choose "grid", a larger `region` or a smaller count.'
        )
    if config.layout == "scattered":
        rng.shuffle(noun_indices)
    corners = (centers / scale - box_wh / 2).round().astype(int)
    for noun_index, box in zip(noun_indices, np.hstack([corners, corners + box_wh]).tolist(), strict=True):
        boxes[noun_index].append(tuple(box))
    return boxes


def create_allowed_mask(width: int, height: int, region: Array | None, top_margin: float) -> Array:
    """Return a mask [height, width] of `region`, or of the whole image, without the rows of `top_margin`."""
    mask = np.ones((height, width), np.float32) if region is None else region.astype(np.float32)
    mask[: round(top_margin * height)] = 0
    return mask
