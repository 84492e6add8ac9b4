"""Fits a ConfidenceModel to labelled boxes, and its count layer to labelled counts."""

from collections.abc import Sequence
from random import Random
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_iou

from count_token.counters.candidates import Candidates
from count_token.counters.confidence import (
    ConfidenceModel,
    compute_count_distribution,
    compute_count_features,
    compute_pair_features,
)
from count_token.counters.verification import MAX_SECOND_PASS_SPAN

from .samples import Sample

BATCH_SIZE = 48
STEP_COUNT = 450
LEARNING_RATE = 0.02
WEIGHT_DECAY = 0.05
FEATURE_NOISE = 0.25  # standard deviation
MAX_CANDIDATE_COUNT = 100  # a crowd with more is left out
MATCH_IOU_THRESHOLD = 0.25
PROBABILITY_GAIN = 1.0  # beside the IoU, when a labelled box is assigned
PHOTO_WEIGHT = 3.0  # of an image with no prompt, since there are few
VARIANT_WEIGHTS = {"absent": 0.5, "unnamed": 0.6}
COUNT_LAYER_PENALTY = 1.0


class Batch(NamedTuple):
    """Samples with about as many candidates, padded to N."""

    features: Tensor  # [B, N, F]
    pair_features: Tensor  # [B, 4, N, N]
    weights: Tensor  # [B, N]; 0 for the padding
    ious: list[np.ndarray]  # each [candidates, true and then unsure boxes]
    true_counts: list[int]


def _pad_tensor(tensor: Tensor, shape: Sequence[int]) -> Tensor:
    return F.pad(
        tensor,
        [
            amount
            for size, target in zip(tensor.shape[::-1], shape[::-1], strict=False)
            for amount in (0, target - size)
        ],
    )


def _create_batch(model: ConfidenceModel, pairs: Sequence[tuple[Sample, Candidates]]) -> Batch:
    size = max(len(candidates.boxes) for _, candidates in pairs)
    features = [_pad_tensor(model.stack_features(entry), (size, len(model.feature_names))) for _, entry in pairs]
    pair_features = [_pad_tensor(compute_pair_features(entry), (size, size)) for _, entry in pairs]
    weights = torch.zeros(len(pairs), size)
    ious = []
    true_counts = []
    for row, (sample, candidates) in zip(weights, pairs, strict=True):
        assert sample.true_boxes is not None
        row[: len(candidates.boxes)] = VARIANT_WEIGHTS.get(sample.variant, 1.0 if sample.label.prompt else PHOTO_WEIGHT)
        ious.append(box_iou(candidates.boxes, torch.cat([sample.true_boxes, sample.unsure_boxes])).numpy())
        true_counts.append(len(sample.true_boxes))
    return Batch(torch.stack(features), torch.stack(pair_features), weights, ious, true_counts)


def _assign_targets(batch: Batch, probabilities: np.ndarray) -> Tensor:
    """Give each labelled box to one candidate, by overlap and probability. An unsure box has the target 0.5."""
    targets = np.zeros_like(probabilities)
    for index, (iou, true_count) in enumerate(zip(batch.ious, batch.true_counts, strict=True)):
        gains = (iou + PROBABILITY_GAIN * probabilities[index, : len(iou), None]) * (iou > MATCH_IOU_THRESHOLD)
        rows, columns = linear_sum_assignment(gains, maximize=True)
        targets[index, rows] = np.where(columns < true_count, 1, 0.5) * (gains[rows, columns] > 0)
    return torch.from_numpy(targets)


def _compute_loss(network: torch.nn.Module, batch: Batch) -> Tensor:
    rounds = network(batch.features + FEATURE_NOISE * torch.randn_like(batch.features), batch.pair_features)
    targets = _assign_targets(batch, rounds[-1].detach().sigmoid().numpy())
    losses = [F.binary_cross_entropy_with_logits(logits, targets, batch.weights, reduction="sum") for logits in rounds]
    return (0.2 * (losses[0] + losses[1]) + losses[2]) / len(targets)


def fit_members(samples: Sequence[Sample]) -> ConfidenceModel:
    """Return a model whose `count_layer` is not fitted yet."""
    pairs = [
        (sample, entry) for sample in samples for entry in sample.passes if entry and sample.true_boxes is not None
    ]
    pairs = sorted(
        (pair for pair in pairs if len(pair[1].boxes) <= MAX_CANDIDATE_COUNT), key=lambda pair: len(pair[1].boxes)
    )
    torch.manual_seed(0)
    rng = Random(0)
    model = ConfidenceModel(list(pairs[0][1].features))
    batches = [_create_batch(model, pairs[start : start + BATCH_SIZE]) for start in range(0, len(pairs), BATCH_SIZE)]
    for network in model.members:
        optimizer = torch.optim.AdamW(network.parameters(), LEARNING_RATE, weight_decay=WEIGHT_DECAY, fused=True)
        scheduler = torch.optim.lr_scheduler.OneCycleLR(optimizer, LEARNING_RATE, STEP_COUNT, pct_start=0.1)
        order = [batch for _ in range(STEP_COUNT // len(batches) + 1) for batch in rng.sample(batches, len(batches))]
        for batch in order[:STEP_COUNT]:
            optimizer.zero_grad()
            _compute_loss(network, batch).backward()
            torch.nn.utils.clip_grad_norm_(network.parameters(), max_norm=2.0)
            optimizer.step()
            scheduler.step()
    return model


def describe_outcomes(model: ConfidenceModel, sample: Sample) -> list[tuple[Tensor, bool]]:
    """Return each pass's inputs to `count_layer`, and whether its count is right. Use a model that has not seen it."""
    outcomes = []
    has_large_objects = sample.passes[0] and sample.passes[0].object_span >= MAX_SECOND_PASS_SPAN
    for candidates in filter(None, sample.passes[:1] if has_large_objects else sample.passes):
        probabilities = model(candidates).probabilities
        count = int(compute_count_distribution(probabilities).argmax())
        if sample.label.is_unambiguous and (count or sample.variant != "absent"):
            outcomes.append((compute_count_features(candidates, probabilities), count == sample.label.count))
    return outcomes


def fit_count_layer(model: ConfidenceModel, outcomes: Sequence[tuple[Tensor, bool]]) -> None:
    """Fit a logistic regression with an L2 penalty."""
    features = torch.stack([row for row, _ in outcomes])
    targets = torch.tensor([is_right for _, is_right in outcomes]).float()
    layer = model.count_layer
    optimizer = torch.optim.LBFGS(layer.parameters(), max_iter=200, line_search_fn="strong_wolfe")

    def compute_loss() -> Tensor:
        optimizer.zero_grad()
        loss = F.binary_cross_entropy_with_logits(layer(features)[:, 0], targets, reduction="sum")
        loss = loss + COUNT_LAYER_PENALTY * layer.weight.square().sum()
        loss.backward()
        return loss

    optimizer.step(compute_loss)
