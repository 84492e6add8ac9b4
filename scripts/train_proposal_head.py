"""Train the proposal head: `python -m scripts.train_proposal_head IMAGE_DIRECTORY WORK_DIRECTORY`. It resumes.

IMAGE_DIRECTORY holds the files of `labels/training.jsonl`, none of which is in a benchmark.
"""

import argparse
import math
from functools import partial
from pathlib import Path
from random import Random
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor
from torchvision.ops import box_area, box_iou, generalized_box_iou_loss

from count_token.core.image_io.tensors import read_image
from count_token.counters.backbones import Backbone, DinoBackbone
from count_token.counters.boxes import compute_row_max, get_box_centers, get_box_sizes
from count_token.counters.matcher import get_cell_centers
from count_token.counters.proposals import HEAD_PATH, HeadOutput, ProposalHead, get_patch_centers

from .box_labels import ImageBoxes, read_box_labels
from .optimization import fit_model, save_atomic

VIEW_COUNT = 3  # per image: the whole, and mirrored crops
GRID_SIZE = 32  # patches
MIN_GRID_SIZE = 20  # to which a batch's features are downscaled
BATCH_SIZE = 8
STEP_COUNT = 1500
LEARNING_RATE = 5e-3
POSITIVES_PER_OBJECT = 10
MIN_VISIBLE_FRACTION = 0.4  # of a box that a crop truncates
BOX_LOSS_WEIGHT = 2.5
UNIQUE_LOSS_WEIGHT = 1.5
ANCHOR_LOSS_WEIGHT = 1.5
ANCHOR_BOX_LOSS_WEIGHT = 4.0
ANCHOR_SIGMA_RATIO = 0.075  # of an object's size
MIN_ANCHOR_SIGMA = 0.42  # patches


class Sample(NamedTuple):
    """Coordinates are in 0..1. An anchor is a box with no area."""

    features: Tensor
    boxes: Tensor
    anchors: Tensor
    ignored_boxes: Tensor


def _mirror_boxes(boxes: Tensor) -> Tensor:
    return torch.stack([1 - boxes[:, 2], boxes[:, 1], 1 - boxes[:, 0], boxes[:, 3]], 1)


def _sample_region(name: str, view_index: int, size: int) -> tuple[int, int, int, int]:
    if not view_index:
        return 0, 0, size, size
    rng = Random(f"{name} {view_index}")
    scale = rng.uniform(0.55, 0.85) if view_index % 2 else rng.uniform(0.75, 1)
    aspect = math.exp(rng.uniform(-0.15, 0.15))
    width, height = (round(size * min(1, fraction)) for fraction in (scale * aspect, scale / aspect))
    x, y = rng.randint(0, size - width), rng.randint(0, size - height)
    return x, y, x + width, y + height


@torch.no_grad()
def create_sample(backbone: Backbone, path: Path, labels: ImageBoxes, view_index: int) -> Sample:
    image, _ = read_image(path)
    x0, y0, x1, y1 = _sample_region(path.name, view_index, min(image.shape[-2:]))
    crop = image[..., y0:y1, x0:x1]
    objects = torch.cat(list(labels.objects.values()))
    parts = (
        objects,
        torch.cat([labels.anchors[noun] for noun in labels.objects]).repeat(1, 2),
        torch.cat([objects[:0], *labels.unsure.values()]),
    )
    boxes, anchors, unsure = (
        (part - torch.tensor([x0, y0] * 2)) / torch.tensor([x1 - x0, y1 - y0] * 2) for part in parts
    )
    if view_index:
        crop = crop.flip(-1)
        boxes, anchors, unsure = map(_mirror_boxes, (boxes, anchors, unsure))
    is_object = box_area(boxes.clamp(0, 1)) > MIN_VISIBLE_FRACTION * box_area(boxes)
    features = backbone.extract_features(crop, GRID_SIZE, GRID_SIZE).half()
    return Sample(features, boxes[is_object].clamp(0, 1), anchors[is_object], torch.cat([unsure, boxes[~is_object]]))


def _contains_points(boxes: Tensor, points: Tensor) -> Tensor:
    return ((points > boxes[:, None, :2]) & (points < boxes[:, None, 2:])).all(-1)


@torch.no_grad()
def _assign_patches(output: HeadOutput, boxes: Tensor, centers: Tensor) -> tuple[Tensor, Tensor, Tensor, Tensor]:
    """Return each patch's dense target, unique target, box loss weight and object index.

    As in TOOD (Feng et al. 2021), an object's positives are the patches that already predict it best.
    """
    distances = (
        ((centers - get_box_centers(boxes)[:, None]) / get_box_sizes(boxes).clamp(min=1)[:, None]).square().sum(-1)
    )
    is_inside = _contains_points(boxes, centers).scatter_(1, distances.argmin(1, keepdim=True), True)
    iou = box_iou(boxes, output.boxes)
    alignment = is_inside * output.dense_logits.sigmoid().sqrt() * (iou + 0.02) ** 3 * (-4 * distances).exp()
    is_top = is_inside & (alignment >= alignment.topk(POSITIVES_PER_OBJECT).values[:, -1:])
    is_positive = is_top.any(0)
    indices = torch.where(is_positive, (is_top * (iou + 1e-3)).argmax(0), is_inside.float().argmax(0))
    is_top &= F.one_hot(indices, len(boxes)).T.bool()
    alignment = F.normalize(alignment * is_top, p=torch.inf)
    dense_targets = alignment.amax(0).sqrt() * (0.5 + (iou * is_top).amax(1)).clamp(max=1)[indices]
    best_patches = (alignment.sqrt() * output.unique_logits.sigmoid()).argmax(1)[is_top.any(1)]
    unique_targets = torch.zeros_like(dense_targets).index_fill(0, best_patches, 1)
    # Patches that lie in one box only regress to it too, with a low weight.
    weights = (-8 * distances.gather(0, indices[None])[0]).exp() * (12 / is_inside.sum(1).clamp(min=24))[indices]
    return dense_targets, unique_targets, dense_targets + weights * ((is_inside.sum(0) == 1) & ~is_positive), indices


def _compute_box_loss(output: HeadOutput, boxes: Tensor, ignored_boxes: Tensor, centers: Tensor) -> Tensor:
    dense_targets = unique_targets = torch.zeros(len(centers))
    box_loss = torch.zeros(())
    if len(boxes):
        dense_targets, unique_targets, box_weights, indices = _assign_patches(output, boxes, centers)
        box_loss = box_weights @ generalized_box_iou_loss(output.boxes, boxes[indices])
    weights = ((dense_targets > 0) | ~_contains_points(ignored_boxes, centers).any(0)).float()
    compute_entropy = partial(F.binary_cross_entropy_with_logits, weight=weights, reduction="sum")
    unique_loss = compute_entropy(output.unique_logits, unique_targets)
    return (
        compute_entropy(output.dense_logits, dense_targets)
        + BOX_LOSS_WEIGHT * box_loss
        + UNIQUE_LOSS_WEIGHT * unique_loss
    )


def _compute_anchor_loss(
    output: HeadOutput, boxes: Tensor, anchors: Tensor, ignored_boxes: Tensor, centers: Tensor
) -> Tensor:
    """Each anchor is a Gaussian peak, and the patches near it regress to its box. Every object has the same weight."""
    cells = get_cell_centers(*output.anchor_logits.shape).flatten(1).T
    sigmas = (ANCHOR_SIGMA_RATIO * box_area(boxes).sqrt()).clamp(min=MIN_ANCHOR_SIGMA)[:, None]
    distances = torch.cdist(anchors[:, :2], cells) / sigmas
    peaks = (1.25 * (-(distances**2) / 2).exp()).clamp(max=1)
    targets = compute_row_max(peaks.T)
    densities = ((distances < 3) * (MIN_ANCHOR_SIGMA / sigmas) ** 1.5).T
    weights = compute_row_max(densities).where(densities.any(1), 0.5 * ~_contains_points(ignored_boxes, cells).any(0))
    loss = F.binary_cross_entropy_with_logits(output.anchor_logits.flatten(), targets, weights, reduction="sum")
    if not len(boxes):
        return ANCHOR_LOSS_WEIGHT * loss
    box_weights, indices = F.normalize(
        (-((torch.cdist(anchors[:, :2], centers) / (sigmas + 0.2)) ** 2) / 2).exp(), p=1, eps=0.3
    ).max(0)
    return ANCHOR_LOSS_WEIGHT * loss + ANCHOR_BOX_LOSS_WEIGHT * box_weights @ generalized_box_iou_loss(
        output.anchor_boxes, boxes[indices]
    )


def compute_loss(head: ProposalHead, samples: list[Sample], step: int) -> Tensor:
    """Mirroring and resizing are applied to the features, which is far cheaper than running the backbone again."""
    rng = Random(step)
    row_count = rng.randint(MIN_GRID_SIZE, GRID_SIZE)
    column_count = round(row_count * rng.uniform(0.9, 1.1))
    batch = [
        Sample(sample.features.flip(-1), *map(_mirror_boxes, sample[1:])) if rng.random() < 0.5 else sample
        for sample in rng.sample(samples, BATCH_SIZE)
    ]
    stacked = torch.stack([sample.features for sample in batch]).contiguous(memory_format=torch.channels_last).float()
    outputs = head(F.interpolate(stacked, (row_count, column_count), mode="bilinear"))
    centers = get_patch_centers(row_count, column_count)
    loss = torch.zeros(())
    for sample, *rows in zip(batch, *outputs, strict=True):
        boxes, anchors, ignored_boxes = (part * torch.tensor([column_count, row_count] * 2) for part in sample[1:])
        loss = loss + _compute_box_loss(HeadOutput(*rows), boxes, ignored_boxes, centers)
        loss = loss + _compute_anchor_loss(HeadOutput(*rows), boxes, anchors, ignored_boxes, centers)
    return loss / max(1, 5 * sum(len(sample.boxes) for sample in batch))


def train_head(image_directory: Path, work_directory: Path) -> ProposalHead:
    work_directory.mkdir(parents=True, exist_ok=True)
    backbone = DinoBackbone(DinoBackbone.hub_id, manual_download_directory="the Hugging Face cache")
    samples = []
    for name, labels in read_box_labels("training").items():
        for view_index in range(VIEW_COUNT):
            if not (path := work_directory / f"{name}_{view_index}.pt").exists():
                save_atomic(tuple(create_sample(backbone, image_directory / name, labels, view_index)), path)
            samples.append(Sample(*torch.load(path, weights_only=True, mmap=True)))
    torch.manual_seed(0)
    head = ProposalHead()
    fit_model(head, partial(compute_loss, head, samples), STEP_COUNT, LEARNING_RATE, work_directory / "head.pt")
    return head


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("image_directory", type=Path)
    parser.add_argument("work_directory", type=Path)
    options = parser.parse_args()
    save_file(train_head(options.image_directory, options.work_directory).half().state_dict(), HEAD_PATH)
