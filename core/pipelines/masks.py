"""Gives each counted object a mask: the detector's if it has one, and otherwise SAM's."""

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from ...counters.detector import Detector
from ...counters.segmentation import estimate_masks, select_mask, separate_masks
from ...counters.types import ImageCounts, MaskLogits, ObjectCounter
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.morphology import split_color


@torch.no_grad()
def add_masks(
    image: Tensor,
    counts: ImageCounts,
    *,
    loader: ModelLoader,
    counter_config: CounterConfig | None = None,
    counter: ObjectCounter | None = None,
    check_cancelled: Callable[[], None] = lambda: None,
) -> ImageCounts:
    """Return `counts` with disjoint masks in `image` [1, 3, H, W]. The demo's come from colors, with no download.

    Args:
        counter: The loaded `counter_config` that gave `counts`, or None if they are the user's boxes.
    """
    config = counter_config or CounterConfig()
    boxes = counts.detections.boxes
    detector_masks: list[MaskLogits | None] = [None] * len(boxes)
    if counter and (detector := _load_mask_detector(config, loader)):
        with loader.use_networks(counter):
            detector_masks = _select_detector_masks(image, counts, detector)
    remaining_boxes = boxes[[mask is None for mask in detector_masks]]
    is_demo = not counter.requires_verifier if counter else config.detector == "demo"
    if is_demo or not len(remaining_boxes):
        other_masks = iter(estimate_masks(image, remaining_boxes))
    else:
        segmenter = loader.load_segmenter()
        with loader.use_networks(segmenter):
            other_masks = iter(segmenter.segment_boxes(image, remaining_boxes, check_cancelled))
    masks = iter(separate_masks([mask or next(other_masks) for mask in detector_masks], boxes))
    results = []
    for result in counts.results:
        noun_masks = [next(masks) for _ in range(len(result.detections))]
        results.append(replace(result, detections=replace(result.detections, masks=noun_masks)))
    return replace(counts, results=results)


def _load_mask_detector(config: CounterConfig, loader: ModelLoader) -> Detector | None:
    """Return the detector of `config` if it may have masks, as one of ComfyUI's or a YOLO file may."""
    if config.exemplar_counter:
        return None
    if config.external_detector:
        return config.external_detector
    return loader.load_detector(config.detector) if config.detector and Path(config.detector).is_file() else None


def _select_detector_masks(image: Tensor, counts: ImageCounts, detector: Detector) -> list[MaskLogits | None]:
    masks = []
    for noun, result in zip(counts.request.nouns, counts.results, strict=True):
        proposals = detector.segment_objects(image, split_color(noun)[1]) if result.count else None
        masks += [select_mask(proposals, box) if proposals else None for box in result.detections.boxes]
    return masks
