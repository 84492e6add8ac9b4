"""Stores edits' features with their model-labelled grades. The images are not in this repository."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from safetensors.numpy import load_file, save_file

from count_token.core.editing.patch import Patch
from count_token.core.editing.planner import Edit
from count_token.core.editing.quality import extract_patch_features
from count_token.core.editing.quality_features import EditFeatures, measure_edit
from count_token.core.image_io.tensors import Array
from count_token.counters.backbones import Backbone

LABEL_NAME = "edits.jsonl"
EMBEDDING_NAME = "edits.safetensors"  # a row for each line


@dataclass(frozen=True)
class Sample:
    file: str  # the source image
    count_change: int
    method: str  # what made the edit
    grade: str  # "keep", the name of the worst defect, or "" until it is graded
    features: EditFeatures
    pixel_features: EditFeatures

    @property
    def is_good(self) -> bool:
        return self.grade == "keep"

    def get_features(self, uses_backbone: bool) -> EditFeatures:
        return self.features if uses_backbone else self.pixel_features


def measure_sample(
    image: Array, edit: Edit, masks: Sequence[Patch], backbone: Backbone, *, file: str, method: str
) -> Sample:
    """Return the ungraded sample of `edit`. `masks` are those of all objects in `image`."""
    measure_features = partial(
        measure_edit, image, edit, [edit.layer], [mask for mask in masks if mask is not edit.mask]
    )
    features = measure_features(partial(extract_patch_features, backbone))
    return Sample(file, edit.count_change, method, "", features, measure_features(None))


def write_samples(samples: Sequence[Sample], directory: Path) -> None:
    lines = []
    for sample in samples:
        defects = {name: round(value, 4) for name, value in sample.features.defects.items()}
        row: dict[str, Any] = {key: getattr(sample, key) for key in ("file", "count_change", "method", "grade")}
        lines.append(json.dumps(row | {"defects": defects, "pixel_defect_count": len(sample.pixel_features.defects)}))
    (directory / LABEL_NAME).write_text("\n".join(lines) + "\n")
    embeddings = np.array([sample.features.embedding for sample in samples], np.float16)
    save_file({"embeddings": embeddings}, directory / EMBEDDING_NAME)


def read_samples(directory: Path) -> list[Sample]:
    """Return the graded samples of `directory`."""
    rows = map(json.loads, (directory / LABEL_NAME).read_text().splitlines())
    samples = []
    for row, embedding in zip(rows, load_file(directory / EMBEDDING_NAME)["embeddings"], strict=True):
        defects = row.pop("defects")
        pixel_defects = dict(list(defects.items())[: row.pop("pixel_defect_count")])
        features = EditFeatures(defects, embedding.astype(float))
        samples.append(Sample(**row, features=features, pixel_features=EditFeatures(pixel_defects)))
    return [sample for sample in samples if sample.grade]
