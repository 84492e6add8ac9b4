"""The quality check: logistic regressions from an edit's features to the probability that a retoucher would keep it."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from scipy.special import expit

from ...counters.backbones import LAYER_COUNT, Backbone
from ...counters.matcher import HEAD_DIRECTORY
from ..image_io.tensors import Array, to_tensor
from .quality_features import EditFeatures

MODEL_PATH = HEAD_DIRECTORY / "edit_quality.json"


@dataclass(frozen=True, order=True)
class EditQuality:
    """A better edit compares as greater."""

    is_acceptable: bool
    probability: float


UNEDITED_QUALITY = EditQuality(is_acceptable=True, probability=1.0)


@dataclass(frozen=True)
class QualityModel:
    weights: Mapping[str, float]  # by the name of the defect
    embedding_weights: Sequence[float]  # empty without DINOv2
    bias: float
    threshold: float  # the lowest acceptable probability

    def predict_quality(self, features: EditFeatures) -> EditQuality:
        logit = self.bias + sum(weight * features.defects[name] for name, weight in self.weights.items())
        if features.embedding is not None:
            logit += np.dot(self.embedding_weights, features.embedding)
        probability = float(expit(logit))
        return EditQuality(probability >= self.threshold, probability)


def get_model_name(count_change: int, *, uses_backbone: bool) -> str:
    return f"{'erasure' if count_change < 0 else 'copy'}_{'dinov2' if uses_backbone else 'pixels'}"


@cache
def load_quality_models() -> dict[str, QualityModel]:
    """Return the models that `scripts/fit_quality` fitted, by `get_model_name`."""
    return {name: QualityModel(**fields) for name, fields in json.loads(MODEL_PATH.read_bytes()).items()}


@torch.no_grad()
def extract_patch_features(backbone: Backbone, image: Array, row_count: int, column_count: int) -> Array:
    """Return unit vectors [row_count * column_count, C], in which every layer of `backbone` has the same weight."""
    features = backbone.extract_features(to_tensor(image), row_count, column_count).flatten(1).T
    return F.normalize(F.normalize(features.unflatten(1, (LAYER_COUNT, -1)), dim=2).flatten(1)).numpy()
