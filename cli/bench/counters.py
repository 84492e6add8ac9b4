"""`bench counters` and `bench collages`: the counter's counts and masks against labels."""

import json
import math
import time
from collections import defaultdict
from collections.abc import Sequence
from itertools import pairwise
from pathlib import Path
from statistics import fmean

import torch
from PIL import Image, ImageDraw
from torchvision.ops import nms
from torchvision.transforms.functional import pil_to_tensor
from tqdm import tqdm

from ...core.image_io.tensors import read_image
from ...core.model_loader import CounterConfig
from ...core.pipelines.masks import add_masks
from ...core.prompts.request import CountRequest
from ...core.weights import translate_load_errors
from ...counters.color_filter import get_base_nouns
from ...counters.labels import COCO_LABELS, find_label
from ...counters.types import ImageCounts, MaskLogits, count_generated_objects
from .datasets import Label, read_labels, write_collages
from .harness import BenchmarkContext, Record, compute_mean, summarize_errors

MIN_LARGE_COUNT = 8  # for the columns `many` and `exact_many`
MIN_CROWD_COUNT = 40
CROWD_UNDERCOUNT_LIMIT = 25  # a crowd with a lower count is in the column `crowds_read_low`
NMS_IOU_THRESHOLD = 0.7  # ultralytics' default
COUNT_METHODS = ("detector", "steering", "careful")  # the detector with NMS, single-pass detection, and verification
CONFIDENCE_BIN_COUNT = 4
Polygons = list[list[float]]  # of one object
Annotations = dict[tuple[str, str], dict[int, Polygons]]  # by file name and class name, then by annotation id


def run_counters_benchmark(context: BenchmarkContext) -> Record:
    options = context.options
    labels = read_labels(options.directory, options.labels)
    return _measure_labels(context, labels[: context.get_case_count() or None], _read_annotations(options.masks))


def run_collages_benchmark(context: BenchmarkContext) -> Record:
    options = context.options
    output_directory = options.out / "collages"
    write_collages(options.directory, output_directory, context.get_case_count(min_count=1), options.seed)
    return _measure_labels(context, read_labels(output_directory), annotations={})


def _read_annotations(paths: Sequence[Path]) -> Annotations:
    """Read the objects of COCO's instances_*.json files, without crowd regions."""
    annotations: Annotations = defaultdict(dict)
    for path in paths:
        with translate_load_errors(path):
            data = json.loads(path.read_bytes())
            file_names = {image["id"]: image["file_name"] for image in data["images"]}
            class_names = {category["id"]: category["name"] for category in data["categories"]}
            for annotation in data["annotations"]:
                if not annotation["iscrowd"]:
                    key = (file_names[annotation["image_id"]], class_names[annotation["category_id"]])
                    annotations[key][annotation["id"]] = annotation["segmentation"]
    return annotations


def _measure_labels(context: BenchmarkContext, labels: Sequence[Label], annotations: Annotations) -> Record:
    for noun in {label.noun for label in labels if not label.exemplar_box}:
        context.load_counter([noun])
    _measure_image(context, labels[0], annotations={})  # so that no row is charged for warm-up
    pairs = [(label, _measure_image(context, label, annotations)) for label in tqdm(labels, unit="image", disable=None)]
    subsets = [[(label, record) for label, record in pairs if record["by"] == mode] for mode in ("noun", "example")]
    rows = [_summarize_method(method, subset) for subset in subsets if subset for method in COUNT_METHODS]
    outcomes = [
        (record["confidence"], record["careful"] == label.count) for label, record in pairs if label.is_unambiguous
    ]
    return {
        "rows": rows,
        "confidence_bins": summarize_confidence(outcomes),
        "images": [{**record, "label": label.count} for label, record in pairs],
    }


@torch.no_grad()
def _measure_image(context: BenchmarkContext, label: Label, annotations: Annotations) -> Record:
    image, scale = read_image(label.file)
    nouns = [label.noun]
    if label.exemplar_box:
        exemplar_counter = context.loader.load_exemplar_counter(image, torch.tensor([label.exemplar_box]) / scale)
        counter = context.loader.load_counter(CounterConfig(exemplar_counter=exemplar_counter), nouns)
    else:
        counter = context.load_counter(nouns)
    start_time = time.perf_counter()
    (detections,) = counter.detect_objects(image, nouns)
    detection_seconds = time.perf_counter() - start_time
    start_time = time.perf_counter()
    (result,) = count_generated_objects(counter, image, nouns)
    total_seconds = time.perf_counter() - start_time

    detector_count = detections.positive_count  # an exemplar counter has no detector, so its single pass stands in
    detector_seconds = detection_seconds
    if not label.exemplar_box:
        detector = context.load_detector(nouns)
        output = detector.detect_boxes(image, get_base_nouns(nouns))
        is_positive = output.scores[0, :, 0] > detector.calibration.with_threshold(context.options.threshold).threshold
        detector_count = len(nms(output.boxes[0, is_positive], output.scores[0, is_positive, 0], NMS_IOU_THRESHOLD))
        detector_seconds = time.perf_counter() - start_time - total_seconds
    true_objects = list(annotations.get((label.file.name, find_label(label.noun, COCO_LABELS) or ""), {}).values())
    counts = ImageCounts(CountRequest(tuple(nouns)), [result])
    if true_objects:
        counts = add_masks(
            image, counts, loader=context.loader, counter_config=context.loss_config.counter, counter=counter
        )
    return {
        "file": label.file.name,
        "noun": label.noun,
        "by": "example" if label.exemplar_box else "noun",
        "detector": detector_count,
        "steering": detections.positive_count,
        "careful": result.count,
        "verified": result.verified,
        "confidence": result.confidence,
        "doubt": result.reason_text,
        "crowded": detections.is_crowded,
        "cost": {
            "detector": 1.0,
            "steering": detection_seconds / detector_seconds,
            "careful": total_seconds / detector_seconds,
        },
        "mask_ious": _compute_mask_ious(counts.detections.masks or [], true_objects, *image.shape[-2:]),
    }


def _compute_mask_ious(
    masks: Sequence[MaskLogits], true_objects: list[Polygons], height: int, width: int
) -> list[float]:
    """Return each true object's highest IoU with any of `masks`, which is about 0 if it was not detected."""
    predictions = torch.zeros(len(masks) + 1, height, width, dtype=torch.bool)
    for mask, prediction in zip(masks, predictions, strict=False):
        mask.draw_into(prediction)
    ious = []
    for polygons in true_objects:
        canvas = Image.new("L", (width, height))
        for polygon in polygons:
            ImageDraw.Draw(canvas).polygon(polygon, fill=1)
        true_mask = pil_to_tensor(canvas)[0].bool()
        ious.append(float(((predictions & true_mask).sum((1, 2)) / (predictions | true_mask).sum((1, 2))).max()))
    return ious


def _summarize_method(method: str, pairs: Sequence[tuple[Label, Record]]) -> Record:
    counts = [(label, record[method]) for label, record in pairs]
    errors = [abs(count - label.count) for label, count in counts if label.is_unambiguous]
    large = [count == label.count for label, count in counts if label.is_unambiguous and label.count >= MIN_LARGE_COUNT]
    checked_pairs = pairs if method == "careful" else []
    verified = [(label, record[method]) for label, record in checked_pairs if record["verified"]]
    crowd_counts = [count for label, count in counts if label.count >= MIN_CROWD_COUNT]
    return {
        "method": method,
        "by": pairs[0][1]["by"],
        "clear": len(errors),
        "exact": errors.count(0),
        **summarize_errors(errors),
        "many": len(large),
        "exact_many": sum(large),
        "verified_clear": sum(label.is_unambiguous for label, _ in verified),
        "verified": len(verified),
        "verified_wrong": sum(label.is_unambiguous and count != label.count for label, count in verified),
        "verified_outside_range": sum(not label.min_count <= count <= label.max_count for label, count in verified),
        "crowds_read_low": sum(count < CROWD_UNDERCOUNT_LIMIT for count in crowd_counts),
        "cost_uncrowded": compute_mean(record["cost"][method] for _, record in pairs if not record["crowded"]),
        "mask_iou": compute_mean(iou for _, record in checked_pairs for iou in record["mask_ious"]),
    }


def summarize_confidence(outcomes: Sequence[tuple[float, bool]]) -> list[Record]:
    """Compare stated confidences with whether the counts were right, in bins of equal size."""
    ordered = sorted(outcomes, key=lambda outcome: outcome[0])
    edges = [len(ordered) * index // CONFIDENCE_BIN_COUNT for index in range(CONFIDENCE_BIN_COUNT + 1)]
    rows = []
    for members in filter(None, (ordered[start:stop] for start, stop in pairwise(edges))):
        stated, observed = map(fmean, zip(*members, strict=True))
        standard_error = math.sqrt(stated * (1 - stated) / len(members))
        rows.append({"cases": len(members), "stated": stated, "observed": observed, "standard_error": standard_error})
    return rows
