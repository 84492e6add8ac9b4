"""Fit and cross-validate the confidence models: `python -m scripts.fit_confidence WORK_DIRECTORY DIRECTORY...`.

Each DIRECTORY has images and a labels.csv, as `count-token bench counters` takes them. It resumes.
"""

import argparse
import json
import zlib
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from safetensors.torch import save_file

from count_token.cli.bench.counters import summarize_confidence
from count_token.counters.confidence import ConfidenceModel, create_count_result, create_empty_result
from count_token.counters.matcher import HEAD_DIRECTORY
from count_token.counters.types import Assessment, CountResult, assess_count
from count_token.counters.verification import needs_second_pass

from .fitting import describe_outcomes, fit_count_layer, fit_members
from .samples import Sample, load_samples

FOLD_COUNT = 5


def get_fold(sample: Sample) -> int:
    return zlib.crc32(sample.label.file.name.encode()) % FOLD_COUNT


def predict_count(model: ConfidenceModel, sample: Sample) -> CountResult:
    """Return what the counter would, from the cached passes."""
    results = [create_count_result(entry, model(entry)) if entry else create_empty_result() for entry in sample.passes]
    return results[-1] if needs_second_pass(sample.passes[0], results[0]) else results[0]


def cross_validate(samples: Sequence[Sample]) -> tuple[ConfidenceModel, list[CountResult]]:
    """Return the model of all `samples`, and each sample's result from a model that has not seen its image."""
    models = [fit_members([sample for sample in samples if get_fold(sample) != fold]) for fold in range(FOLD_COUNT)]
    outcomes = [
        (get_fold(sample), row) for sample in samples for row in describe_outcomes(models[get_fold(sample)], sample)
    ]
    for fold, model in enumerate(models):
        fit_count_layer(model, [row for row_fold, row in outcomes if row_fold != fold])
    final_model = fit_members(samples)
    fit_count_layer(final_model, [row for _, row in outcomes])
    return final_model, [predict_count(models[get_fold(sample)], sample) for sample in samples]


def print_report(pairs: Sequence[tuple[Sample, CountResult]]) -> None:
    groups = defaultdict(list)
    for sample, result in pairs:
        groups[sample.subset, sample.variant, "clear" if sample.label.is_unambiguous else "unclear"].append(
            (sample.label, result)
        )
    print("subset, variant: cases, exact, verified, verified and wrong; label is probably right, certainly wrong")
    for key, group in sorted(groups.items()):
        assessments = [assess_count(result, label.count) for label, result in group]
        columns = [
            len(group),
            sum(result.count == label.count for label, result in group),
            sum(result.verified for _, result in group),
            sum(result.verified and result.count != label.count for label, result in group),
            assessments.count(Assessment.PROBABLY_RIGHT),
            assessments.count(Assessment.CERTAINLY_WRONG),
        ]
        print(f"{' '.join(key):32}", *(f"{value:4}" for value in columns))
    scored = [pair for pair in pairs if pair[0].label.is_unambiguous and pair[0].variant not in ("absent", "unnamed")]
    print(
        *summarize_confidence([(result.confidence, result.count == sample.label.count) for sample, result in scored]),
        sep="\n",
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("work_directory", type=Path)
    parser.add_argument("directories", type=Path, nargs="+")
    options = parser.parse_args()
    all_samples = load_samples(options.directories, options.work_directory)
    for name, is_example in (("noun", False), ("example", True)):
        samples = [sample for sample in all_samples if (sample.variant == "example") == is_example]
        model, results = cross_validate(samples)
        print_report(list(zip(samples, results, strict=True)))
        save_file(
            model.state_dict(),
            HEAD_DIRECTORY / f"{name}_confidence.safetensors",
            {"features": json.dumps(model.feature_names)},
        )
