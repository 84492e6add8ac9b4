"""Reads the model-labelled boxes in `scripts/labels`. The images are not in this repository: see docs/benchmarks.md."""

import json
from dataclasses import dataclass
from pathlib import Path

import torch
from torch import Tensor

LABEL_DIRECTORY = Path(__file__).with_name("labels")


@dataclass(frozen=True)
class ImageBoxes:
    """The xyxy boxes [N, 4] of one image, by noun."""

    objects: dict[str, Tensor]
    unsure: dict[str, Tensor]  # hybrids, slivers and heaps, which are neither positives nor negatives
    anchors: dict[str, Tensor]  # [N, 2]: a point on each object's distinctive part, in the training set only


def _to_tensors(rows_by_noun: dict[str, list[list[int]]], column_count: int) -> dict[str, Tensor]:
    return {noun: torch.tensor(rows).float().view(-1, column_count) for noun, rows in rows_by_noun.items()}


def read_box_labels(name: str) -> dict[str, ImageBoxes]:
    """Return the rows of `scripts/labels/{name}.jsonl` by file name."""
    labels = {}
    for row in map(json.loads, (LABEL_DIRECTORY / f"{name}.jsonl").read_text().splitlines()):
        labels[row["file"]] = ImageBoxes(
            objects=_to_tensors(row["objects"], column_count=4),
            unsure=_to_tensors(row.get("unsure", {}), column_count=4),
            anchors=_to_tensors(row.get("anchors", {}), column_count=2),
        )
    return labels
