"""Fit and cross-validate the quality check on `scripts/labels/edits.jsonl`: `python -m scripts.fit_quality`."""

import json
import zlib
from collections import defaultdict
from collections.abc import Callable, Sequence
from dataclasses import asdict, replace

import numpy as np
from scipy.optimize import minimize
from scipy.special import expit

from count_token.core.editing.quality import MODEL_PATH, EditQuality, QualityModel, get_model_name

from ..box_labels import LABEL_DIRECTORY
from .samples import Sample, read_samples

FOLD_COUNT = 5
L2_PENALTY = 6.0  # on the weights of standardized features
PIXEL_L2_PENALTY = 2.0  # without DINOv2 there are far fewer weights
EMBEDDING_NORM = 3.0  # its root mean square, beside defects with a deviation of 1 each
THRESHOLD = 0.6  # a bad edit that is reported as verified is worse than a good one that is not
REFERENCE_BAD_REJECTION_RATE = 0.85  # a second operating point for the report
PIXEL_GOOD_REJECTION_RATE = 0.02  # without DINOv2 only gross defects fail
BOOTSTRAP_COUNT = 1000

Models = dict[int, QualityModel]  # by count change


def get_fold(sample: Sample) -> int:
    return zlib.crc32(sample.file.encode()) % FOLD_COUNT


def fit_regression(samples: Sequence[Sample], uses_backbone: bool) -> QualityModel:
    """Fit a logistic regression in which no defect can raise the probability."""
    entries = [sample.get_features(uses_backbone) for sample in samples]
    names = list(entries[0].defects)
    features = np.array([list(entry.defects.values()) for entry in entries])
    if uses_backbone:
        features = np.hstack([features, np.array([entry.embedding for entry in entries])])
    mean, deviation = features.mean(0), features.std(0)
    deviation[len(names) :] = np.linalg.norm(deviation[len(names) :]) / EMBEDDING_NORM
    inputs = np.column_stack([(features - mean) / deviation, np.ones(len(samples))])
    targets = np.array([sample.is_good for sample in samples])
    penalty = L2_PENALTY if uses_backbone else PIXEL_L2_PENALTY

    def compute_loss(parameters: np.ndarray) -> tuple[float, np.ndarray]:
        logits = inputs @ parameters
        weights = np.append(parameters[:-1], 0)
        loss = (np.logaddexp(0, logits) - targets * logits).sum() + penalty * weights @ weights
        return loss, inputs.T @ (expit(logits) - targets) + 2 * penalty * weights

    bounds = [(None, 0 if index < len(names) else None) for index in range(inputs.shape[1])]
    parameters = minimize(compute_loss, np.zeros(len(bounds)), jac=True, bounds=bounds).x
    weights = (parameters[:-1] / deviation).round(4).tolist()
    bias = round(float(parameters[-1] - mean @ weights), 4)
    return QualityModel(dict(zip(names, weights, strict=False)), weights[len(names) :], bias, threshold=0)


def fit_regressions(samples: Sequence[Sample], uses_backbone: bool) -> Models:
    return {
        count_change: fit_regression([item for item in samples if item.count_change == count_change], uses_backbone)
        for count_change in (-1, 1)
    }


def fit_models(samples: Sequence[Sample], uses_backbone: bool) -> Models:
    """Fit the regressions. The threshold of those without DINOv2 is set on cross-validated probabilities."""
    threshold = THRESHOLD
    if not uses_backbone:
        # Pixels show only gross defects, and take a copy behind other objects for one that covers them.
        samples = [sample for sample in samples if sample.method != "fix"]
        pairs = zip(samples, predict_held_out(samples, uses_backbone, fit_regressions), strict=True)
        good_probabilities = [quality.probability for sample, quality in pairs if sample.is_good]
        threshold = np.quantile(good_probabilities, PIXEL_GOOD_REJECTION_RATE)
    models = fit_regressions(samples, uses_backbone)
    return {key: replace(model, threshold=round(float(threshold), 4)) for key, model in models.items()}


def predict_held_out(
    samples: Sequence[Sample], uses_backbone: bool, fit: Callable[[Sequence[Sample], bool], Models]
) -> list[EditQuality]:
    """Return each sample's quality from models that have not seen its source image."""
    models = {
        fold: fit([sample for sample in samples if get_fold(sample) != fold], uses_backbone)
        for fold in set(map(get_fold, samples))
    }
    return [
        models[get_fold(sample)][sample.count_change].predict_quality(sample.get_features(uses_backbone))
        for sample in samples
    ]


def format_rejection_rate(pairs: Sequence[tuple[Sample, EditQuality]]) -> str:
    """Return the rate, with its standard error from a bootstrap over source images."""
    files = sorted({sample.file for sample, _ in pairs})
    totals = np.zeros((len(files), 2))
    for sample, quality in pairs:
        totals[files.index(sample.file)] += not quality.is_acceptable, 1
    resampled = totals[np.random.default_rng(0).integers(len(files), size=(BOOTSTRAP_COUNT, len(files)))].sum(1)
    rejected_count, count = totals.sum(0)
    error = (resampled[:, 0] / resampled[:, 1]).std()
    return f"{rejected_count:3.0f} of {count:3.0f}, {100 * rejected_count / count:3.0f} ± {100 * error:2.0f} %"


def print_report(pairs: Sequence[tuple[Sample, EditQuality]]) -> None:
    groups = defaultdict(list, all=list(pairs))
    for pair in pairs:
        groups[f"{pair[0].method} {'copies' if pair[0].count_change > 0 else 'erasures'}"].append(pair)
    for name, group in groups.items():
        bad, good = ([pair for pair in group if pair[0].is_good == is_good] for is_good in (False, True))
        auc = np.mean([first.probability > second.probability for _, first in good for _, second in bad])
        print(f"{name:17} bad rejected {format_rejection_rate(bad)}; good {format_rejection_rate(good)}; AUC {auc:.2f}")
    threshold = np.quantile(
        [quality.probability for sample, quality in pairs if not sample.is_good], REFERENCE_BAD_REJECTION_RATE
    )
    rate = np.mean([quality.probability < threshold for sample, quality in pairs if sample.is_good])
    print(f"At {threshold:.2f}: bad rejected {REFERENCE_BAD_REJECTION_RATE:.0%}; good {rate:.0%}")


if __name__ == "__main__":
    all_samples = read_samples(LABEL_DIRECTORY)
    fields = {}
    for has_backbone in (True, False):
        print("With DINOv2" if has_backbone else "Without DINOv2")
        print_report(list(zip(all_samples, predict_held_out(all_samples, has_backbone, fit_models), strict=True)))
        for change, fitted_model in fit_models(all_samples, has_backbone).items():
            fields[get_model_name(change, uses_backbone=has_backbone)] = asdict(fitted_model)
    MODEL_PATH.write_text(json.dumps(fields) + "\n")
