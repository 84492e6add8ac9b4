"""A small fitted model gives each candidate a probability, and those give one for the count.

`scripts/fit_confidence` fits and cross-validates it. Tensors may have a leading batch axis.
"""

import json
import math
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors import safe_open
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import box_area, box_iou

from ..core.validation import MAX_COUNT
from .boxes import compute_box_ioa, compute_occlusion, is_densely_occluded
from .calibration import COUNT_THRESHOLD, UNNAMED_VERIFIED_CONFIDENCE, VERIFIED_CONFIDENCE
from .candidates import Candidates
from .matcher import HEAD_DIRECTORY, MIN_OBJECT_SPAN
from .types import MIN_CROWD_SIZE, CountResult, Detections, UnverifiedReason

HIDDEN_DIM = 24
RELATION_COUNT = 8
MEMBER_COUNT = 4  # of the ensemble
WEAKEST_OBJECT_FEATURES = ("unique_mean", "class_margin", "detector_mean", "exemplar_cosine")  # by example, two are 0
COUNT_FEATURE_COUNT = 7 + len(WEAKEST_OBJECT_FEATURES)
SIMILARITY_TEMPERATURE = 0.1  # the drop in cosine over which a candidate's influence on another falls by a factor of e
AMBIGUOUS_PROBABILITY = 0.15  # of being wrong about a candidate, from which its region is shown to the user
UNEXPLAINED_ERROR_FRACTION = 0.3  # of the wrong counts; no candidate accounts for them
UNEXPLAINED_ERROR_DECAY = 0.3  # the ratio of the probabilities of two consecutive such errors
MAX_CROWD_CONFIDENCE = 0.35  # below it, many objects are a crowd, which may hide any number more
MAX_LISTED_ERROR = 30
EMPTY_CONFIDENCE = 0.9  # of a count of 0 that has no candidate


def compute_pair_features(candidates: Candidates) -> Tensor:
    """Return [4, N, N]: IoU, the fraction of i in j, that of j in i, and similarity. The diagonals are 0."""
    ioa = compute_box_ioa(candidates.boxes, candidates.boxes)
    similarities = ((candidates.cosines - 1) / SIMILARITY_TEMPERATURE).exp()
    return torch.stack([box_iou(candidates.boxes, candidates.boxes), ioa, ioa.T, similarities]) * (
        1 - torch.eye(len(ioa))
    )


def _create_mlp(input_dim: int) -> nn.Sequential:
    return nn.Sequential(nn.Linear(input_dim, HIDDEN_DIM), nn.SiLU(), nn.Linear(HIDDEN_DIM, 1), nn.Flatten(-2))


class CandidateNetwork(nn.Module):
    """Scores each candidate alone, and then twice among the others, which reveal duplicates, parts and groups."""

    def __init__(self, feature_count: int) -> None:
        super().__init__()
        self.unary = _create_mlp(feature_count)
        self.relational = _create_mlp(feature_count + RELATION_COUNT)

    def forward(self, features: Tensor, pair_features: Tensor) -> list[Tensor]:
        """Return the logits [N] of each of the three rounds, for `features` [N, F]."""
        iou, inside, contains, similarities = pair_features.unbind(-3)
        rounds = [self.unary(features)]
        for _ in range(2):
            logits = rounds[-1]
            others = logits.sigmoid()[..., None, :]
            stronger = others * (2 * (logits[..., None, :] - logits[..., None])).sigmoid()
            relations = [
                2 * (iou * stronger).amax(-1),
                (inside**2 * stronger).amax(-1),
                (contains**2 * stronger).amax(-1),
                (iou * others).amax(-1),
                (inside * others).sum(-1).clamp(max=1.5),
                (contains**3 * others).sum(-1).clamp(max=2.5),
                (similarities * others).sum(-1) / (similarities.sum(-1) + 0.02),
                (similarities * (1 - iou) * others).amax(-1),
            ]
            rounds.append(rounds[0] + self.relational(torch.cat([features, 2 * torch.stack(relations, -1)], -1)))
        return rounds


def compute_count_distribution(probabilities: Tensor) -> Tensor:
    """Return the distribution [N + 1] of the number of successes in independent trials with `probabilities` [N]."""
    distribution = F.pad(torch.ones_like(probabilities[..., :1]), (0, probabilities.shape[-1]))
    for probability in probabilities.split(1, dim=-1):
        distribution = distribution.lerp(distribution.roll(1, -1), probability)
    return distribution


def compute_count_features(candidates: Candidates, probabilities: Tensor) -> Tensor:
    """Return what predicts whether the most probable count is true: objects are not independent, and may be hidden."""
    mode_probability, count = compute_count_distribution(probabilities).max(0)
    is_counted = probabilities.argsort(descending=True, stable=True).argsort() < max(int(count), 1)
    counted = candidates.boxes[is_counted]
    similarities = candidates.cosines[:, is_counted].amax(1).clamp(min=0) ** 4
    uncounted_anchors = candidates.features["anchor_mean"] * similarities * ~is_counted
    occlusion = compute_occlusion(counted)
    areas = box_area(counted).clamp(min=1)
    features = [
        mode_probability.logit(1e-3),
        mode_probability,
        count.log1p(),
        2 * occlusion.mean(),
        occlusion.max(),
        (areas.max() / areas.min()).log().clamp(max=4) / 2,
        uncounted_anchors.max(),
        *(candidates.features.get(name, probabilities * 0)[is_counted].min() for name in WEAKEST_OBJECT_FEATURES),
    ]
    return torch.stack(features)


class CountEstimate(NamedTuple):
    probabilities: Tensor  # [N]: that a candidate is one object
    confidence: float  # that the most probable count is the true count


class ConfidenceModel(nn.Module):
    def __init__(self, feature_names: Sequence[str]) -> None:
        super().__init__()
        self.feature_names = list(feature_names)
        self.members = nn.ModuleList(CandidateNetwork(len(feature_names)) for _ in range(MEMBER_COUNT))
        self.count_layer = nn.Linear(COUNT_FEATURE_COUNT, 1)

    def stack_features(self, candidates: Candidates) -> Tensor:
        return torch.stack([candidates.features[name] for name in self.feature_names], 1)

    @torch.no_grad()
    def forward(self, candidates: Candidates) -> CountEstimate:
        inputs = self.stack_features(candidates), compute_pair_features(candidates)
        probabilities = torch.stack([member(*inputs)[-1] for member in self.members]).sigmoid().mean(0)
        confidence = self.count_layer(compute_count_features(candidates, probabilities)).sigmoid()
        return CountEstimate(probabilities, float(confidence))


def load_confidence_model(name: str) -> ConfidenceModel:
    """Load the model "noun" or "example"."""
    path = HEAD_DIRECTORY / f"{name}_confidence.safetensors"
    with safe_open(path, "pt") as file, torch.device("meta"):  # random initialization would advance the generator
        model = ConfidenceModel(json.loads(file.metadata()["features"]))
    model.load_state_dict(load_file(path), assign=True)
    return model.eval().requires_grad_(False)


def _distribute_errors(distribution: Tensor, count: int, confidence: float) -> dict[int, float]:
    """Divide 1 - `confidence` among the other counts. The keys are the true count minus `count`."""
    errors = torch.arange(-min(count, MAX_LISTED_ERROR), MAX_LISTED_ERROR + 1)
    errors = errors[errors != 0]
    explained = F.normalize(F.pad(distribution, (0, MAX_LISTED_ERROR))[count + errors], p=1, dim=0)
    unexplained = F.normalize(UNEXPLAINED_ERROR_DECAY ** (errors.abs() / max(1, math.sqrt(count / 6))), p=1, dim=0)
    probabilities = (1 - confidence) * explained.lerp(unexplained, UNEXPLAINED_ERROR_FRACTION)
    return dict(zip(errors.tolist(), probabilities.tolist(), strict=True))


def create_empty_result(
    reason: UnverifiedReason = UnverifiedReason.NOT_DETECTED, confidence: float = EMPTY_CONFIDENCE
) -> CountResult:
    return replace(CountResult.from_detections(Detections.create_empty(), reason), confidence=confidence)


def _get_required_confidence(candidates: Candidates, counted_indices: Tensor) -> float:
    detector_features = candidates.features.get("detector_mean")  # twice the score; there is none by example
    is_unnamed = detector_features is not None and detector_features[counted_indices].mean() / 2 < COUNT_THRESHOLD
    return UNNAMED_VERIFIED_CONFIDENCE if is_unnamed else VERIFIED_CONFIDENCE


def create_count_result(candidates: Candidates, estimate: CountEstimate) -> CountResult:
    """Return the most probable count. It is verified if its confidence is high enough."""
    probabilities, order = estimate.probabilities.sort(descending=True, stable=True)
    boxes = candidates.boxes if candidates.object_boxes is None else candidates.object_boxes
    detections = Detections(boxes[order], probabilities)
    distribution = compute_count_distribution(probabilities)
    count = int(distribution.argmax())
    result = replace(
        CountResult.from_detections(detections[:count]),
        confidence=estimate.confidence,
        error_probabilities=_distribute_errors(distribution, count, estimate.confidence),
    )
    uncertainties = torch.cat([1 - probabilities[:count], probabilities[count:]])
    is_ambiguous = uncertainties >= uncertainties.max().clamp(max=AMBIGUOUS_PROBABILITY)
    if not count:
        result = result.with_reason(UnverifiedReason.NOT_DETECTED)
        is_ambiguous = uncertainties >= AMBIGUOUS_PROBABILITY
    elif count > MAX_COUNT:
        result = result.with_reason(UnverifiedReason.TOO_MANY, max_count=MAX_COUNT).with_estimated_range()
    elif candidates.object_span < MIN_OBJECT_SPAN:
        result = result.with_reason(UnverifiedReason.TOO_SMALL).with_estimated_range()
    elif estimate.confidence >= _get_required_confidence(candidates, order[:count]):
        return result
    elif is_densely_occluded(result.detections.boxes):
        result = replace(result, is_occluded=True).with_reason(UnverifiedReason.DENSE_OCCLUSION).with_estimated_range()
    elif count >= MIN_CROWD_SIZE and estimate.confidence < MAX_CROWD_CONFIDENCE:
        result = replace(result, is_occluded=True).with_reason(UnverifiedReason.CROWDED).with_estimated_range()
    elif unconfirmed_count := int(is_ambiguous[:count].sum()):
        result = result.with_reason(UnverifiedReason.UNCONFIRMED_OBJECTS, count=unconfirmed_count)
    else:
        result = result.with_reason(UnverifiedReason.EXTRA_MATCHES, count=int(is_ambiguous.sum()))
    return replace(result, ambiguous_boxes=detections.boxes[is_ambiguous])
