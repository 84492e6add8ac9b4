"""Masks for boxes: selected from a detector's, estimated from colors or predicted by SAM, and made disjoint."""

from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.ops import box_iou, clip_boxes_to_image, roi_align
from torchvision.transforms.functional import normalize

from ..core.device import autocast_half
from ..core.image_io.opencv import cv2
from ..core.image_io.tensors import resize_image
from .backbones import IMAGENET_MEAN, IMAGENET_STD, fetch_model_directory, load_pretrained
from .boxes import get_box_centers, get_box_sizes, plan_crops
from .types import Detections, MaskLogits

MASK_SIZE = 96  # pixels across an estimated mask
MASK_MARGIN_RATIO = 0.2  # of the box, at each edge
BINS_PER_CHANNEL = 10  # of the color histograms
BOX_FILTER_MATRIX = F.normalize(torch.ones(MASK_SIZE, MASK_SIZE).triu(-2).tril(2), p=1)  # a 5-pixel mean per row
COLOR_ITERATION_COUNT = 5

CONTAINED_MASK_FRACTION = 0.5  # of a mask; with more of it in a larger one, that one holds it as a neighbor
DUPLICATE_MASK_FRACTION = 0.8  # of the larger mask; with more in common, both show one object
NEIGHBOR_MARGIN_RATIO = 0.01  # of the square root of a held neighbor's region, removed around it so that no rim stays
LOGIT_QUANTIZATION = 8  # int8 steps per logit

SAM_INPUT_SIZE = 1024  # pixels; its masks have a quarter of that
SAM_CONTEXT_RATIO = 16  # object lengths across a crop, so that an object spans at least 16 mask cells
SAM_BATCH_SIZE = 8  # boxes or points
SAM_POINT_GRID = torch.cartesian_prod(*[torch.linspace(0.2, 0.8, 5)] * 2)  # fractions of the width and height
SAM_MIN_STABILITY = 0.85  # a mask's area at a higher threshold over that at a lower one, as SAM's authors test it
SAM_MIN_PREDICTED_IOU = 0.7


def _crop_maps(maps: Tensor, box: Tensor, size: int = MASK_SIZE) -> Tensor:
    """Resample `box` of `maps` [C, H, W] to [C, size, size]."""
    return roi_align(maps[None].float(), [box[None].float()], size, aligned=True)[0]


def _get_mask_region(box: Tensor, image: Tensor) -> Tensor:
    margin = (MASK_MARGIN_RATIO * get_box_sizes(box)).clamp(min=2)
    return clip_boxes_to_image(torch.cat([box[:2] - margin, box[2:] + margin]), image.shape[-2:]).round()


def select_mask(proposals: Detections, box: Tensor) -> MaskLogits | None:
    """Return the mask of the high-scoring proposal that fits `box` [4] best, cropped to `box`, if there is one."""
    iou = box_iou(proposals.boxes.cpu(), box[None])[:, 0]
    scores = proposals.scores.cpu() * (iou > 0.6)
    if proposals.masks is None or not scores.any():
        return None
    mask = proposals.masks[int((iou * (scores > scores.max() / 2)).argmax())]
    region = mask.box.cpu()
    scale = (torch.tensor(mask.logits.shape[::-1]) / get_box_sizes(region)).repeat(2)
    mask_box = (box.round() - region[:2].repeat(2)) * scale
    return MaskLogits(box.round(), _crop_maps(mask.logits[None].cpu(), mask_box, 2 * MASK_SIZE)[0])


def _apply_box_filter(values: Tensor) -> Tensor:
    """Return the 5 x 5 local mean. Two matrix products are far faster than pooling."""
    return BOX_FILTER_MATRIX @ values @ BOX_FILTER_MATRIX.T


def _create_guided_filter(guide: Tensor) -> Callable[[Tensor], Tensor]:
    """Return He et al.'s guided filter (2013), which smooths values but not across the edges of `guide`."""
    guide_mean = _apply_box_filter(guide)
    variance = _apply_box_filter(guide**2) - guide_mean**2 + 0.003

    def smooth_values(values: Tensor) -> Tensor:
        mean = _apply_box_filter(values)
        slope = (_apply_box_filter(guide * values) - guide_mean * mean) / variance
        return (_apply_box_filter(slope) * guide + _apply_box_filter(mean - slope * guide_mean)).mean(0, keepdim=True)

    return smooth_values


def _refine_by_color(pixels: Tensor, prior: Tensor, is_in_box: Tensor) -> Tensor:
    """Return mask logits. As GrabCut does, alternate between estimating two color histograms and assigning pixels."""
    channel_bins = (pixels * BINS_PER_CHANNEL).long().clamp(0, BINS_PER_CHANNEL - 1)
    bins = (channel_bins * BINS_PER_CHANNEL ** torch.arange(3).view(3, 1, 1)).sum(0)
    smooth_values = _create_guided_filter(pixels)
    probability = prior[None].sigmoid() * is_in_box
    for _ in range(COLOR_ITERATION_COUNT):
        weights = (probability, 1 - probability)
        counts = torch.stack([bins.flatten().bincount(w.flatten(), BINS_PER_CHANNEL**3) / w.sum() for w in weights])
        blurred = F.avg_pool3d(counts.unflatten(1, [BINS_PER_CHANNEL] * 3), 3, stride=1, padding=1).flatten(1)
        foreground, background = (counts + blurred + 1e-4).log()
        probability = (prior[None] + (foreground - background)[bins]).sigmoid() * is_in_box
        probability = smooth_values(probability).clamp(1e-4, 1 - 1e-4)
    return probability[0].logit()


def estimate_masks(image: Tensor, boxes: Tensor) -> list[MaskLogits]:
    """Return one mask per box. The box locates the object, and its colors give the edge."""
    image = image.cpu().contiguous()  # or roi_align would copy the image for each object
    steps = (torch.arange(MASK_SIZE) + 0.5) / MASK_SIZE
    grid = torch.stack(torch.meshgrid(steps, steps, indexing="xy"), -1)
    masks = []
    for box in boxes:
        region = _get_mask_region(box, image)
        positions = grid * get_box_sizes(region) + region[:2]
        offsets = (positions - get_box_centers(box)) / (get_box_sizes(box) / 2).clamp(min=0.5)  # 1 at the box's edge
        prior = 0.9 - offsets.norm(dim=-1)
        is_in_box = offsets.abs().amax(-1) < 1.03
        logits = _refine_by_color(_crop_maps(image[0], region), prior, is_in_box)
        masks.append(MaskLogits(region, logits))
    return masks


class _PixelMask:
    """A mask at the image's resolution, with int8 logits to save memory."""

    def __init__(self, mask: MaskLogits, object_box: Tensor) -> None:
        self.region = mask.box.round().long()
        self.object_box = object_box
        width, height = get_box_sizes(self.region).clamp(min=1).tolist()
        logits = resize_image(mask.logits[None, None], (height, width), antialias=False)[0, 0]
        self.logits = (LOGIT_QUANTIZATION * logits).ceil().clamp(-127, 127).to(torch.int8).numpy()
        self.area = np.count_nonzero(self.logits > 0)  # before any pixel is removed
        self.is_modified = False

    def crop_logits(self, box: Tensor) -> np.ndarray:
        x0, y0, x1, y1 = (box - self.region[:2].repeat(2)).tolist()
        return self.logits[y0:y1, x0:x1]

    def remove_pixels(self, box: Tensor, is_removed: np.ndarray) -> None:
        self.crop_logits(box)[is_removed] = -LOGIT_QUANTIZATION
        self.is_modified = True

    def compute_box_fit(self) -> float:
        """Return the IoU of the mask's bounding box with the object's box."""
        x, y, width, height = cv2.boundingRect((self.logits > 0).astype(np.uint8))
        mask_box = torch.tensor([x, y, x + width, y + height]) + self.region[:2].repeat(2)
        return float(box_iou(mask_box[None].float(), self.object_box[None]))


def _separate_pair(first: _PixelMask, second: _PixelMask) -> None:
    """Remove each pixel that both masks have from one of them."""
    box = torch.cat([first.region[:2].maximum(second.region[:2]), first.region[2:].minimum(second.region[2:])])
    smaller, larger = sorted((first, second), key=lambda mask: mask.area)
    is_shared = (smaller.crop_logits(box) > 0) & (larger.crop_logits(box) > 0)
    shared_area = np.count_nonzero(is_shared)
    if shared_area > CONTAINED_MASK_FRACTION * smaller.area:
        owner, other = smaller, larger
        if shared_area > DUPLICATE_MASK_FRACTION * larger.area and other.compute_box_fit() > owner.compute_box_fit():
            owner, other = other, owner
        kernel_size = 1 + 2 * max(1, round(NEIGHBOR_MARGIN_RATIO * owner.logits.size**0.5))
        other.remove_pixels(box, cv2.dilate(is_shared.view(np.uint8), np.ones((kernel_size,) * 2, np.uint8)) > 0)
    elif shared_area:
        prefers_smaller = smaller.crop_logits(box) >= larger.crop_logits(box)
        larger.remove_pixels(box, is_shared & prefers_smaller)
        smaller.remove_pixels(box, is_shared & ~prefers_smaller)


def separate_masks(masks: Sequence[MaskLogits], boxes: Tensor) -> list[MaskLogits]:
    """Return `masks`, of the objects in `boxes` [N, 4], with no pixel in more than one.

    A mask that holds most of a smaller one loses all of it, since a large box also prompts for its neighbors.
    Any other shared pixel goes to the higher logit.
    """
    regions = torch.stack([mask.box.round() for mask in masks]) if masks else boxes
    pairs = (box_iou(regions, regions) > 0).triu(1).nonzero()
    pixel_masks = {index: _PixelMask(masks[index], boxes[index]) for index in pairs.unique().tolist()}
    for first, second in pairs.tolist():
        _separate_pair(pixel_masks[first], pixel_masks[second])
    separated = list(masks)
    for index, mask in pixel_masks.items():
        if mask.is_modified:
            separated[index] = MaskLogits(regions[index], torch.from_numpy(mask.logits) / LOGIT_QUANTIZATION)
    return separated


class Segmenter:
    """SAM 2.1 (Ravi et al. 2024), for masks exact enough for cutouts. `check_cancelled` may raise between passes."""

    hub_id = "facebook/sam2.1-hiera-tiny"
    external_models: Sequence[Any] = ()

    def __init__(self, source: str, manual_download_directory: Path | str) -> None:
        from transformers import Sam2Model

        self.network = load_pretrained(Sam2Model, fetch_model_directory(source, manual_download_directory), source)
        self.networks: Sequence[nn.Module] = [self.network]

    def _embed_image(self, image: Tensor) -> list[Tensor]:
        pixels = resize_image(image, (SAM_INPUT_SIZE, SAM_INPUT_SIZE)).to(self.network.device)
        with autocast_half(self.network.device):
            levels = self.network.get_image_embeddings(normalize(pixels, IMAGENET_MEAN, IMAGENET_STD))
        return [level.float() for level in levels]

    @torch.no_grad()
    def segment_point_grid(self, image: Tensor, check_cancelled: Callable[[], None]) -> list[MaskLogits]:
        """Return the stable masks at a grid of points: objects, their parts, and the background."""
        embeddings = self._embed_image(image)
        masks = []
        for points in SAM_POINT_GRID.split(SAM_BATCH_SIZE):
            check_cancelled()
            prompts = (SAM_INPUT_SIZE * points)[None, :, None].to(self.network.device)
            output = self.network(image_embeddings=embeddings, input_points=prompts, multimask_output=True)
            masks += list(output.pred_masks[output.iou_scores > SAM_MIN_PREDICTED_IOU].cpu())
        box = torch.tensor([0.0, 0, *image.shape[:1:-1]])
        return [MaskLogits(box, mask) for mask in masks if (mask > 1).sum() > SAM_MIN_STABILITY * (mask > -1).sum()]

    @torch.no_grad()
    def segment_boxes(self, image: Tensor, boxes: Tensor, check_cancelled: Callable[[], None]) -> list[MaskLogits]:
        """Return one mask for each of `boxes` [N, 4]."""
        masks = {}
        for (x0, y0, x1, y1), indices in plan_crops(boxes, image.shape[-2:], SAM_INPUT_SIZE, SAM_CONTEXT_RATIO):
            embeddings = self._embed_image(image[..., y0:y1, x0:x1])
            origin = torch.tensor([x0, y0] * 2)
            extent = torch.tensor([x1 - x0, y1 - y0] * 2)
            for batch_indices in torch.tensor(indices).split(SAM_BATCH_SIZE):
                check_cancelled()
                prompts = ((boxes[batch_indices] - origin) / extent * SAM_INPUT_SIZE)[None].to(self.network.device)
                output = self.network(image_embeddings=embeddings, input_boxes=prompts, multimask_output=False)
                for index, logits in zip(batch_indices.tolist(), output.pred_masks[0].cpu(), strict=True):
                    region = _get_mask_region(boxes[index], image)
                    size = int(get_box_sizes(region).max().clamp(16, 256))
                    mask_box = (region - origin) / extent * len(logits[0])
                    masks[index] = MaskLogits(region, _crop_maps(logits, mask_box, size)[0])
        return [masks[index] for index in range(len(boxes))]
