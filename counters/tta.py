"""Test-time augmentation: views of an image, and the fusion of their detections. No gradient passes through it."""

import io
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import product

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_area, box_iou, nms
from torchvision.transforms.functional import pil_to_tensor

from ..core.image_io.tensors import to_pil
from .boxes import NMS_IOU_THRESHOLD, is_inside_region, select_countable_boxes
from .calibration import COUNT_THRESHOLD, HIGH_THRESHOLD, LOW_THRESHOLD, MIN_SCORE
from .types import CountResult, Detections, UnverifiedReason

TileGrid = tuple[int, int]  # rows, columns
TileDetections = tuple[Detections, Tensor]  # with the tile's `View.region`

MAX_UNTILED_ASPECT_RATIO = 2.2  # a detector downscales a more elongated image
SMALL_OBJECT_RATIO = 0.04  # an object's size over the image's shorter edge
MIN_TILE_SIZE = 640  # pixels; the detector would only upscale a smaller tile
MAX_TILE_COUNT = 24


@dataclass(frozen=True)
class View:
    image: Tensor
    input_scale: float  # the detector's input size, relative to its default
    is_mirrored: bool = False
    origin: tuple[int, int] = (0, 0)  # x and y in the source image
    region: Tensor | None = None  # of a tile: the box in the source image where it truncates no object

    def restore_boxes(self, boxes: Tensor) -> Tensor:
        """Convert `boxes` [N, 4] from the view's pixels to the source image's."""
        if self.is_mirrored:
            width = self.image.shape[-1]
            boxes = boxes[:, [2, 1, 0, 3]] * boxes.new_tensor([-1, 1, -1, 1]) + boxes.new_tensor([width, 0, width, 0])
        return boxes + boxes.new_tensor(self.origin * 2)


@dataclass(frozen=True)
class FusedDetections:
    detections: Detections  # one box per object, with its score over all views
    view_counts: list[int]  # per view of the full image, starting with the unmodified one


def compress_jpeg(image: Tensor) -> Tensor:
    buffer = io.BytesIO()
    to_pil(image).save(buffer, "JPEG", quality=75)  # torchvision deprecates its codecs
    return pil_to_tensor(Image.open(buffer))[None] / 255


def create_small_view(image: Tensor) -> View:
    """Return a mirrored JPEG view. Either transform undoes an adversarial perturbation; a resize alone does not."""
    return View(compress_jpeg(image).flip(-1), 0.64, is_mirrored=True)


def create_augmented_views(image: Tensor) -> list[View]:
    small_view = create_small_view(image)
    return [View(image.flip(-1), 1.0, is_mirrored=True), View(small_view.image.flip(-1), 0.8), small_view]


def _get_tile_ranges(length: int, tile_count: int) -> list[tuple[int, int]]:
    """Return the start and stop of each tile along one axis. Neighbors overlap by a third."""
    size = max(1, round(3 * length / (2 * tile_count + 1)))
    return [(start, start + size) for start in torch.linspace(0, length - size, tile_count).round().int().tolist()]


def create_tile_views(image: Tensor, grid: TileGrid) -> Iterator[View]:
    height, width = image.shape[-2:]
    for (y0, y1), (x0, x1) in product(_get_tile_ranges(height, grid[0]), _get_tile_ranges(width, grid[1])):
        margin = torch.tensor([x1 - x0, y1 - y0, x0 - x1, y0 - y1]) / 60
        is_inner_edge = torch.tensor([x0 > 0, y0 > 0, x1 < width, y1 < height])
        region = torch.tensor([x0, y0, x1, y1]) + margin.where(is_inner_edge, -margin * torch.inf)
        yield View(image[..., y0:y1, x0:x1], 0.7, origin=(x0, y0), region=region)


def choose_tile_grid(boxes: Tensor, image_size: Sequence[int], *, is_crowded: bool = False) -> TileGrid | None:
    """Return a grid for a crowd, for small or no objects, or for an elongated image. Other images need no tiles."""
    short_edge, long_edge = sorted(image_size)
    short_count = 1
    if is_crowded or not len(boxes) or box_area(boxes).sqrt().median() < SMALL_OBJECT_RATIO * short_edge:
        short_count = max(2, min(3, math.ceil(short_edge / MIN_TILE_SIZE)))
    elif long_edge <= MAX_UNTILED_ASPECT_RATIO * short_edge:
        return None
    long_count = max(short_count, round(((2 * short_count + 1) * long_edge / short_edge / 1.25 - 1) / 2))
    long_count = min(MAX_TILE_COUNT // short_count, long_count)
    return (short_count, long_count) if image_size[0] < image_size[1] else (long_count, short_count)


def _match_views(views: Sequence[Detections], tiles: Sequence[TileDetections]) -> tuple[Tensor, Tensor]:
    """Return one box per object, and its scores [N, views + tiles]: 0 if undetected, NaN if outside the tile."""
    merged = Detections.from_parts([*views, *(detections for detections, _ in tiles)])
    boxes = merged.boxes[nms(merged.boxes, merged.scores, NMS_IOU_THRESHOLD)]
    scores = torch.zeros(len(views) + len(tiles), len(boxes))
    for row, (detections, region) in zip(scores, [*((view, None) for view in views), *tiles], strict=True):
        if len(detections):
            row.scatter_reduce_(0, box_iou(detections.boxes, boxes).argmax(1), detections.scores, "amax")
        if region is not None:
            row[(row == 0) & ~is_inside_region(boxes, region)] = torch.nan
    return boxes, scores.T


def fuse_views(
    views: Sequence[Detections], tiles: Sequence[TileDetections], image_size: Sequence[int]
) -> FusedDetections:
    """Fuse the detections in `views` of the full image, and in `tiles`."""
    boxes, all_scores = _match_views(views, tiles)
    view_scores, tile_scores = all_scores.tensor_split([len(views)], dim=1)
    if tiles:  # they have half the weight
        scores = torch.stack([view_scores.mean(1), tile_scores.nanmean(1)]).nanmean(0)
    else:  # of four views, the middle two outvote an outlier
        scores = view_scores.sort(1).values[:, 1:-1].mean(1)
    views = [view[select_countable_boxes(view.boxes, view.scores, image_size)] for view in views]
    return FusedDetections(
        detections=Detections(boxes, scores)[select_countable_boxes(boxes, scores, image_size)],
        view_counts=[view.positive_count for view in views],
    )


def verify_by_views(fused: FusedDetections, *, is_crowded: bool) -> CountResult:
    """Return the count of the detector alone, which is verified if its views and nearby thresholds agree."""
    detections = fused.detections
    if is_crowded:  # all scores drop in a crowd, so weak boxes count
        candidates = detections[detections.scores > MIN_SCORE]
        return CountResult.from_detections(candidates, UnverifiedReason.CROWDED).with_estimated_range()
    result = CountResult.from_detections(detections[detections.scores > COUNT_THRESHOLD])
    unmodified_count, *augmented_counts = fused.view_counts
    min_count, max_count = detections.count_above(HIGH_THRESHOLD), detections.count_above(LOW_THRESHOLD)
    if unmodified_count != result.count or augmented_counts.count(result.count) < len(augmented_counts) - 1:
        result = result.with_reason(UnverifiedReason.VIEWS_DISAGREE, counts=", ".join(map(str, fused.view_counts)))
    elif not detections.is_stable:
        result = result.with_reason(UnverifiedReason.THRESHOLD_SENSITIVE, min_count=min_count, max_count=max_count)
    else:
        return result
    return result.with_range(min(min_count, *fused.view_counts), max(max_count, *fused.view_counts))
