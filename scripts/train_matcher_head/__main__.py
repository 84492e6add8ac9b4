"""Train the matcher's heads on procedural scenes: `python -m scripts.train_matcher_head WORK_DIRECTORY`. It resumes."""

import argparse
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from random import Random

import numpy as np
import torch
import torch.nn.functional as F
from safetensors.torch import save_file
from torch import Tensor

from count_token.counters import matcher
from count_token.counters.backbones import PATCH_SIZE, Backbone, DinoBackbone, ResNetBackbone

from ..optimization import fit_model, save_atomic
from .objects import Variant, sample_class
from .scenes import Scene, sample_scene

Sample = dict[str, Tensor]
Stage = tuple[Sequence[int], int, float]  # shard seeds, steps, learning rate
FINE_TUNING_STAGE: Stage = ([*range(20), *range(50, 55), *range(90, 114)], 1500, 2e-3)
TRAINING_STAGES: dict[type[Backbone], list[Stage]] = {
    DinoBackbone: [(range(90), 5000, 4e-3), FINE_TUNING_STAGE],
    ResNetBackbone: [(range(90), 3500, 4e-3), FINE_TUNING_STAGE],
}
BATCH_SIZE = 16
PAIRS_PER_SHARD = 50
GRID_SIZE = 24  # width and height of a scene, in patches
CELL_CENTERS = matcher.get_cell_centers(GRID_SIZE * matcher.CELLS_PER_PATCH, GRID_SIZE * matcher.CELLS_PER_PATCH)
OBJECT_SIZE_RANGES = {"basic": (2.7, 7), "varied": (1.7, 10), "detailed": (3.5, 7)}  # in patches
# An object's weight rises from 0 to 1 between these visible fractions of its area.
MIN_VISIBILITY = 0.12
FULL_WEIGHT_VISIBILITY = 0.3


def _compute_ground_truth(scene: Scene) -> Sample:
    """Return the objects' boxes in patches and visible fractions, and the target maps on the head's output grid."""
    cells = CELL_CENTERS.flatten(1).T
    boxes = torch.zeros(len(scene.areas), 4)
    visibility = torch.zeros(len(scene.areas))
    heat_map = torch.zeros(len(cells))
    nearest = torch.full((len(cells),), -1)
    for index, area in enumerate(scene.areas):
        points = (torch.from_numpy(np.argwhere(scene.instance_map == index)).flip(1) + 0.5) / PATCH_SIZE
        if len(points) < 20:
            continue
        boxes[index] = torch.cat([points.amin(0), points.amax(0)])
        visibility[index] = len(points) / area
        # The distance is 1 at the edge of the ellipse that has the object's centroid and covariance.
        offsets = cells - points.mean(0)
        distances = ((offsets @ (points.T.cov() + 0.1 * torch.eye(2)).inverse()) * offsets).sum(1).sqrt() / 2
        object_heat = (1.55 - 2.2 * distances).clamp(0, 1)
        nearest[object_heat > heat_map] = index
        heat_map = heat_map.maximum(object_heat)
    stride = PATCH_SIZE // matcher.CELLS_PER_PATCH
    instances = torch.from_numpy(scene.instance_map[stride // 2 :: stride, stride // 2 :: stride]).long()
    heat_map = heat_map.view_as(instances)
    nearest = nearest.view_as(instances).where(heat_map > 0, instances)
    return {"boxes": boxes, "visibility": visibility, "heat_map": heat_map, "instances": instances, "nearest": nearest}


@torch.no_grad()
def _create_sample(backbone: Backbone, scene: Scene) -> Sample:
    image = torch.from_numpy(scene.image).permute(2, 0, 1)[None] / 255
    with torch.autocast("cpu", torch.bfloat16):
        features = backbone.compute_patch_features(image).float()
    return _compute_ground_truth(scene) | {
        "features": features[0].bfloat16(),
        "affinities": matcher.compute_affinities(features)[0].bfloat16(),
        "pixels": F.interpolate(image, GRID_SIZE * matcher.PIXELS_PER_PATCH, mode="area")[0].bfloat16(),
        "class_ids": torch.tensor(scene.class_ids).long(),
    }


def _create_shard(backbone: Backbone, seed: int) -> list[Sample]:
    """Return pairs of samples. A pair has the same classes, so that an exemplar can come from another image."""
    variant: Variant = "basic" if seed < 50 else "varied" if seed < 90 else "detailed"
    min_size, max_size = OBJECT_SIZE_RANGES[variant]
    rng = np.random.default_rng(seed)
    samples: list[Sample] = []
    while len(samples) < 2 * PAIRS_PER_SHARD:
        classes = [sample_class(rng, variant) for _ in range(rng.choice([1, 1, 2, 2, 3]))]
        sizes = PATCH_SIZE * np.exp(rng.uniform(np.log(min_size), np.log(max_size), 2))
        pair = [sample_scene(rng, classes, GRID_SIZE * PATCH_SIZE, object_size, variant) for object_size in sizes]
        if all(any((s.instance_map == i).sum() > 0.8 * area for i, area in enumerate(s.areas)) for s in pair):
            samples += [_create_sample(backbone, scene) for scene in pair]
    return samples


def _find_unoccluded(sample: Sample) -> list[int]:
    return (sample["visibility"] > 0.75).nonzero().flatten().tolist()


def load_samples(backbone: Backbone, cache_directory: Path, shard_seeds: Sequence[int]) -> list[Sample]:
    samples = []
    for seed in shard_seeds:
        if not (path := cache_directory / f"shard_{seed}.pt").exists():
            save_atomic(_create_shard(backbone, seed), path)
        samples += torch.load(path, weights_only=True, mmap=True)
    pairs = zip(samples[::2], samples[1::2], strict=True)
    return [sample for pair in pairs if all(map(_find_unoccluded, pair)) for sample in pair]


def _sample_task(rng: Random, samples: list[Sample]) -> Sample:
    """Return a scene, the template of exemplars of one class, and the head's targets for that class."""
    index = rng.randrange(len(samples))
    scene = samples[index]
    source_choice = rng.random()
    is_negative = source_choice < 0.04
    source = rng.choice(samples) if is_negative else samples[index ^ 1] if source_choice < 0.16 else scene
    class_id = source["class_ids"][rng.choice(_find_unoccluded(source))]
    candidates = [candidate for candidate in _find_unoccluded(source) if source["class_ids"][candidate] == class_id]
    boxes = source["boxes"][rng.choices(candidates, k=rng.choice([1, 1, 1, 1, 2, 3, 6]))]
    jitter = torch.tensor([[rng.gauss(0, 0.05) for _ in range(4)] for _ in boxes])
    boxes = boxes + (boxes[:, 2:] - boxes[:, :2]).repeat(1, 2) * jitter
    is_target = (scene["class_ids"] == class_id) & (not is_negative)
    weights = ((scene["visibility"] - MIN_VISIBILITY) / (FULL_WEIGHT_VISIBILITY - MIN_VISIBILITY)).clamp(0, 1)
    cell_weights = F.pad(weights.where(is_target, 0), (0, 1))[scene["nearest"]]  # the padding is for the index -1
    return {key: scene[key] for key in ("features", "affinities", "pixels")} | {
        "template": matcher.extract_template(source["features"].float(), boxes).bfloat16(),
        "size": (boxes[:, 2:] - boxes[:, :2]).mean(0),
        "heat_map": scene["heat_map"] * cell_weights,
        "foreground": F.pad(is_target, (0, 1))[scene["instances"]].float(),
        "box": scene["boxes"][scene["nearest"]].permute(2, 0, 1),
        "has_box": cell_weights > 0,
    }


def compute_loss(head: matcher.MatcherHead, samples: list[Sample], step: int) -> Tensor:
    rng = Random(step)
    batch = torch.utils.data.default_collate([_sample_task(rng, samples) for _ in range(BATCH_SIZE)])
    similarities = matcher.compute_similarities(batch["features"], batch["template"], batch["size"])
    inputs = (batch["features"], torch.cat([similarities, batch["affinities"]], dim=1), batch["pixels"])
    with torch.autocast("cpu", torch.bfloat16):
        output = head(*(tensor.contiguous(memory_format=torch.channels_last) for tensor in inputs))
    heat_logits, foreground_logits, offsets, log_sizes = output.float().split([1, 1, 2, 2], dim=1)
    top_left, bottom_right = batch["box"].split(2, dim=1)
    sizes = (bottom_right - top_left).clamp(min=0.5)
    target_offsets = (bottom_right + top_left) / 2 - CELL_CENTERS
    box_errors = ((offsets - target_offsets).abs() / sizes * 2 + (log_sizes - sizes.log()).abs()).sum(1)
    box_weights = (batch["heat_map"] + 0.1).where(batch["has_box"], 0) / sizes.prod(1).sqrt()
    return (
        5 * F.binary_cross_entropy_with_logits(heat_logits[:, 0], batch["heat_map"])
        + F.binary_cross_entropy_with_logits(foreground_logits[:, 0], batch["foreground"])
        + 0.5 * (box_weights * box_errors).sum() / box_weights.sum()
    )


def train_head(backbone: Backbone, work_directory: Path, stages: Sequence[Stage]) -> matcher.MatcherHead:
    work_directory.mkdir(parents=True, exist_ok=True)
    torch.manual_seed(0)
    head = matcher.MatcherHead()
    for shard_seeds, steps, lr in stages:
        samples = load_samples(backbone, work_directory, shard_seeds)
        checkpoint = work_directory / f"head_{len(shard_seeds)}_{steps}.pt"
        fit_model(head, partial(compute_loss, head, samples), steps, lr, checkpoint)
    return head


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    work_directory = parser.parse_args().work_directory
    for backbone_class, stages in TRAINING_STAGES.items():
        backbone = backbone_class(backbone_class.hub_id, manual_download_directory="the Hugging Face cache")
        head = train_head(backbone, work_directory / backbone.name, stages)
        save_file(head.half().state_dict(), matcher.HEAD_DIRECTORY / f"{backbone.name}.safetensors")
