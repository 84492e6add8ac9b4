"""Finds the objects that resemble an exemplar, with a small head on a frozen backbone's patch features.

The head's inputs are mostly similarities and not raw features, so it transfers from synthetic scenes to photographs.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, box_convert, nms, roi_align

from ..core.image_io.tensors import resize_image
from .backbones import FEATURE_DIM, LAYER_COUNT, Backbone
from .boxes import compute_box_ioa, compute_row_max, get_box_sizes, inset_boxes
from .calibration import MIN_SCORE
from .types import Detections

HEAD_DIRECTORY = Path(__file__).with_name("heads")  # one file per backbone
CELLS_PER_PATCH = 2  # of the head's output, along each axis
PIXELS_PER_PATCH = 4  # of the downscaled image that gives the head the edges
HEAD_DIM = 96  # channels per patch
CELL_DIM = 24  # channels per cell
TEMPLATE_SIZE = 4  # samples across an exemplar's box; one more ring surrounds it
NEIGHBOR_OFFSETS = ((0, 1), (1, 0), (1, 1), (1, -1), (0, 2), (2, 0), (0, 3), (3, 0))

# A span is the number of patches across an object.
DEFAULT_OBJECT_SPAN = 5.0
SMALL_OBJECT_SPAN = 3.5  # a feature map exceeds DEFAULT_PATCH_COUNT only to attain this
MIN_OBJECT_SPAN = 2.5  # below this, neighboring objects merge
MIN_PATCH_COUNT = 200  # per feature map
DEFAULT_PATCH_COUNT = 2600
MAX_PATCH_COUNT = 10_000
MATCH_IOU_THRESHOLD = 0.45
MAX_MATCH_COUNT = 400


def extract_template(features: Tensor, boxes: Tensor) -> Tensor:
    """Return the mean [C, 6, 6] of `features` [C, rows, columns] on a grid over `boxes`, which are in patches."""
    regions = inset_boxes(boxes, -1 / TEMPLATE_SIZE).to(features.dtype)
    return roi_align(features[None], [regions], TEMPLATE_SIZE + 2, sampling_ratio=1, aligned=True).mean(0)


def _normalize_layers(features: Tensor) -> Tensor:
    """Convert `features` [B, C, h, w] to unit vectors [B, LAYER_COUNT, FEATURE_DIM, h * w]."""
    layers = features.flatten(2).unflatten(1, (LAYER_COUNT, -1))
    return layers * (layers.square().sum(2, keepdim=True) + 1e-6).rsqrt()


def compute_affinities(features: Tensor) -> Tensor:
    """Return each patch's cosines with its neighbors, which drop at the boundary between two objects."""
    height, width = features.shape[-2:]
    units = _normalize_layers(features - features.mean((2, 3), keepdim=True)).unflatten(-1, (height, width))
    padded = F.pad(units, (3, 3, 3, 3))
    neighbors = (padded[..., 3 + y : 3 + y + height, 3 + x : 3 + x + width] for y, x in NEIGHBOR_OFFSETS)
    return torch.cat([(units * neighbor).sum(2) for neighbor in neighbors], 1)


def compute_similarities(features: Tensor, templates: Tensor, sizes: Tensor) -> Tensor:
    """Return each patch's cosines with the parts of the exemplar. `sizes` [B, 2] is its width and height in patches."""
    batch_size, _, height, width = features.shape
    mean = features.mean((2, 3), keepdim=True)
    cosines = (_normalize_layers(templates - mean).mT @ _normalize_layers(features - mean)).float()
    cosines = cosines.unflatten(2, (TEMPLATE_SIZE + 2, TEMPLATE_SIZE + 2))
    parts = cosines[:, :, 1:-1, 1:-1].flatten(2, 3)
    ring = (cosines.sum((2, 3)) - parts.sum(2)) / (4 * TEMPLATE_SIZE + 4)
    center = templates[..., 2:-2, 2:-2].mean((2, 3), keepdim=True)
    uncentered = (_normalize_layers(center).mT @ _normalize_layers(features))[:, :, 0].float()

    # Template matching: sample each part's cosine at that part's offset from the patch.
    steps = (torch.arange(TEMPLATE_SIZE) + 0.5) / TEMPLATE_SIZE - 0.5
    offsets = torch.cartesian_prod(steps, steps).flip(1) * 2 * (sizes / sizes.new_tensor([width, height]))[:, None]
    grid = F.affine_grid(torch.eye(2, 3)[None], [1, 1, height, width], align_corners=False) + offsets.view(-1, 1, 1, 2)
    part_maps = parts.transpose(1, 2).reshape(-1, LAYER_COUNT, height, width)
    correlation = F.grid_sample(part_maps, grid, align_corners=False).unflatten(0, (batch_size, -1)).mean(1)

    maps = torch.cat([parts.flatten(1, 2), parts.amax(2), ring, uncentered], 1).unflatten(-1, (height, width))
    return torch.cat([maps, correlation, (sizes / 5).log()[..., None, None].expand(-1, -1, height, width)], 1)


def get_cell_centers(row_count: int, column_count: int) -> Tensor:
    """Return the x and y [2, row_count, column_count] of the head's output cells, in patches."""
    grid = torch.meshgrid(torch.arange(column_count), torch.arange(row_count), indexing="xy")
    return (torch.stack(grid) + 0.5) / CELLS_PER_PATCH


class MatcherHead(nn.Module):
    """Attribute names are the keys of the weights in HEAD_DIRECTORY."""

    def __init__(self) -> None:
        super().__init__()
        self.project = nn.Sequential(nn.Conv2d(LAYER_COUNT * FEATURE_DIM, 32, 1), nn.Dropout2d(0.2))
        self.edges = Conv2dNormActivation(3, 16, stride=2)
        self.coarse_edges = Conv2dNormActivation(16, 16, stride=2)
        map_count = LAYER_COUNT * (TEMPLATE_SIZE**2 + 4 + len(NEIGHBOR_OFFSETS)) + 2
        input_dim = map_count + 32 + 16
        self.mix = nn.Sequential(nn.BatchNorm2d(input_dim), nn.Conv2d(input_dim, HEAD_DIM, 1), nn.ReLU())
        self.blocks = nn.ModuleList(Conv2dNormActivation(HEAD_DIM, HEAD_DIM, dilation=d) for d in (1, 1, 2, 3, 1, 2, 1))
        self.up = nn.Sequential(nn.Conv2d(HEAD_DIM, CELL_DIM * CELLS_PER_PATCH**2, 1), nn.PixelShuffle(CELLS_PER_PATCH))
        self.out = nn.Sequential(Conv2dNormActivation(CELL_DIM + 16, CELL_DIM), nn.Conv2d(CELL_DIM, 6, 3, padding=1))

    def forward(self, features: Tensor, maps: Tensor, pixels: Tensor) -> Tensor:
        """Return 6 channels per cell: center logit, foreground logit, offset to the center, and log size in patches."""
        edges = self.edges(pixels)
        hidden = self.mix(torch.cat([maps, self.project(features), self.coarse_edges(edges)], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        return self.out(torch.cat([self.up(hidden), edges], 1))


def _compute_grid(region: Tensor, object_size: Tensor, span: float) -> Tensor:
    """Return the columns and rows at which `object_size` [2] is `span` patches. Elongated objects are squeezed."""
    return get_box_sizes(region) * span / (object_size * object_size.prod().sqrt()).sqrt().clamp(min=1)


@dataclass(frozen=True)
class Exemplar:
    template: Tensor  # [C, 6, 6]
    size: Tensor  # width and height in patches

    def resize_to(self, feature_map: "FeatureMap", size: Tensor) -> "Exemplar":
        """Return the exemplar for `feature_map`, in whose image the objects are about `size` [2] pixels."""
        return Exemplar(self.template, get_box_sizes(feature_map.to_patches(torch.cat([size, 2 * size]))))


@dataclass(frozen=True)
class FeatureMap:
    """The head's inputs for a region of an image."""

    features: Tensor  # [C, rows, columns]
    crop: Tensor  # [1, 3, h, w]: the region's pixels
    region: Tensor  # [4], in the image's pixels

    @cached_property
    def affinities(self) -> Tensor:
        return compute_affinities(self.features[None])

    @cached_property
    def pixels(self) -> Tensor:
        size = [PIXELS_PER_PATCH * length for length in self.features.shape[1:]]
        return F.interpolate(self.crop.cpu(), size, mode="area")

    @property
    def _patches_per_pixel(self) -> Tensor:
        return (torch.tensor(self.features.shape[:0:-1]) / get_box_sizes(self.region)).repeat(2)

    def to_patches(self, boxes: Tensor) -> Tensor:
        return (boxes - self.region[:2].repeat(2)) * self._patches_per_pixel

    def to_pixels(self, boxes: Tensor) -> Tensor:
        return boxes / self._patches_per_pixel + self.region[:2].repeat(2)

    def shrink_to_span(self, object_size: Tensor) -> "FeatureMap":
        """Return a copy in which `object_size` [2] pixels are at most about DEFAULT_OBJECT_SPAN patches."""
        grid = _compute_grid(self.region, object_size, DEFAULT_OBJECT_SPAN)
        grid *= max(1, math.sqrt(MIN_PATCH_COUNT / grid.prod()))
        row_count, column_count = (
            grid.flip(0).round().clamp(min=2).minimum(torch.tensor(self.features.shape[1:])).int().tolist()
        )
        return replace(self, features=resize_image(self.features[None], (row_count, column_count), antialias=False)[0])

    def get_object_span(self, boxes: Tensor) -> float:
        return float(get_box_sizes(self.to_patches(boxes)).mean(0).prod().sqrt())

    def extract_exemplar(self, boxes: Tensor) -> Exemplar:
        boxes = self.to_patches(boxes)
        return Exemplar(extract_template(self.features, boxes), get_box_sizes(boxes).mean(0))

    def extract_descriptors(self, boxes: Tensor) -> Tensor:
        """Return unit vectors [N, FEATURE_DIM]: the last layer's mean over the middle of each box."""
        regions = self.to_patches(inset_boxes(boxes, 0.2))
        pooled = roi_align(self.features[None, -FEATURE_DIM:], [regions], 1, sampling_ratio=4, aligned=True)
        return F.normalize(pooled[..., 0, 0])


class ExemplarMatcher:
    external_models: Sequence[Any] = ()

    def __init__(self, backbone: Backbone) -> None:
        with torch.device("meta"):  # random initialization would advance the global generator
            head = MatcherHead()
        head.load_state_dict(load_file(HEAD_DIRECTORY / f"{backbone.name}.safetensors"), assign=True)
        self.backbone = backbone
        self.head = head.float().eval().requires_grad_(False)
        self.networks: list[nn.Module] = [backbone.network]  # the head stays on the CPU

    def compute_feature_map(
        self,
        image: Tensor,
        object_size: Tensor,
        *,
        region: Tensor | None = None,
        span: float = DEFAULT_OBJECT_SPAN,
        max_patches: int = DEFAULT_PATCH_COUNT,
    ) -> FeatureMap:
        """Scale `region` so that `object_size` [2] pixels are about `span` patches."""
        region = torch.tensor([0, 0, *image.shape[:-3:-1]]) if region is None else region.round().long()
        x0, y0, x1, y1 = region.tolist()
        grid = _compute_grid(region, object_size, span)
        limit = min(max_patches, max(DEFAULT_PATCH_COUNT, float(grid.prod()) * (SMALL_OBJECT_SPAN / span) ** 2))
        grid *= math.sqrt(float(grid.prod().clamp(MIN_PATCH_COUNT, limit) / grid.prod()))
        column_count, row_count = grid.round().clamp(min=2).int().tolist()
        crop = image[..., y0:y1, x0:x1]
        return FeatureMap(self.backbone.extract_features(crop, row_count, column_count), crop, region.float())

    def predict_cells(self, feature_map: FeatureMap, exemplar: Exemplar) -> Tensor:
        """Return the head's output [6, rows * CELLS_PER_PATCH, columns * CELLS_PER_PATCH]."""
        features = feature_map.features[None]
        maps = compute_similarities(features, exemplar.template[None], exemplar.size[None])
        return self.head(features, torch.cat([maps, feature_map.affinities], 1), feature_map.pixels)[0]

    def find_matches(self, feature_map: FeatureMap, exemplar: Exemplar) -> Detections:
        output = self.predict_cells(feature_map, exemplar)
        heatmap = output[0].sigmoid()
        is_peak = (F.max_pool2d(heatmap[None], 3, stride=1, padding=1)[0] == heatmap) & (heatmap > MIN_SCORE)
        cells = torch.cat([get_cell_centers(*output.shape[1:]) + output[2:4], output[4:].exp()]).permute(1, 2, 0)
        boxes = feature_map.to_pixels(box_convert(cells[is_peak], "cxcywh", "xyxy"))
        region = feature_map.region
        return suppress_matches(boxes.clamp(region[:2].repeat(2), region[2:].repeat(2)), heatmap[is_peak])


def suppress_matches(boxes: Tensor, scores: Tensor) -> Detections:
    """Remove duplicates and parts. As in Soft-NMS, a match loses score as more of it lies in a better one."""
    indices = nms(boxes, scores, MATCH_IOU_THRESHOLD)[:MAX_MATCH_COUNT]
    ioa = compute_row_max(compute_box_ioa(boxes[indices], boxes[indices]).tril(-1))
    scores, order = (scores[indices] * (1.3 - ioa).clamp(max=1) * (ioa < 0.75)).sort(descending=True, stable=True)
    return Detections(boxes[indices][order], scores)[scores > 0]
