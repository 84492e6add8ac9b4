"""Counts the objects in an existing image."""

from collections.abc import Callable, Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ...counters.boxes import get_box_centers
from ...counters.types import CountResult, ImageCounts, ObjectCounter
from ..errors import InvalidInputError
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.request import CountRequest
from .given_boxes import count_given_boxes
from .masks import add_masks


def run_count(
    image: Tensor,
    request: CountRequest,
    *,
    loader: ModelLoader,
    counter_config: CounterConfig | None = None,
    boxes: Tensor | None = None,
    box_labels: Sequence[str] = (),
    ignore_mask: Tensor | None = None,
    region_mask: Tensor | None = None,
    with_masks: bool = False,
    check_cancelled: Callable[[], None] = lambda: None,
) -> ImageCounts:
    """Count the nouns of `request` in the RGB `image` [1, 3, H, W].

    Args:
        boxes: The user's xyxy boxes [N, 4]. They are the count, and no counter runs.
        box_labels: The noun of each of `boxes`, which several nouns require.
        ignore_mask: [H, W], 1 where the image is replaced by white before counting.
        region_mask: [H, W]. Only objects whose box center has a value above 0.5 are counted.
        with_masks: Whether to compute `Detections.masks`, which may download and run SAM.
        check_cancelled: May raise between SAM's passes.
    """
    if region_mask is not None and not region_mask.any():
        raise InvalidInputError(
            "The region mask is empty, so there is nowhere to count. "
            'In Count Objects, paint `mask`, or set `mask_marks` to "what to ignore".'
        )
    image = apply_ignore_mask(image, ignore_mask)
    counter: ObjectCounter | None = None
    if boxes is not None:
        results = count_given_boxes(boxes, box_labels, request, image.shape[-2:]).results
    elif counter_config and counter_config.detector is None and counter_config.density_counter:
        with loader.use_networks(counter_config.density_counter):
            results = counter_config.density_counter.count_objects(image, request.nouns)
    else:
        counter = loader.load_counter(counter_config, request.nouns)
        with loader.use_networks(counter):
            results = counter.count_objects(image, request.nouns)
    counts = ImageCounts(request, results)
    if with_masks:  # before the region filter, so that no mask holds a neighbor from outside the region
        counts = add_masks(
            image,
            counts,
            loader=loader,
            counter_config=counter_config,
            counter=counter,
            check_cancelled=check_cancelled,
        )
    if region_mask is None:
        return counts
    return ImageCounts(request, [_filter_by_region(result, region_mask) for result in counts.results])


def apply_ignore_mask(image: Tensor, ignore_mask: Tensor | None) -> Tensor:
    """Return `image` [1, 3, H, W] as `run_count` counts it: blended to white by `ignore_mask` [H, W]."""
    return image if ignore_mask is None else image.lerp(torch.ones(()), ignore_mask)


def _filter_by_region(result: CountResult, region_mask: Tensor) -> CountResult:
    if len(result.detections) != result.count:
        raise InvalidInputError("CLIP-Count alone has no boxes, so it cannot count in a region. Add Count Detector.")
    result = result.filter_objects(_is_in_region(result.detections.boxes, region_mask))
    return replace(result, ambiguous_boxes=result.ambiguous_boxes[_is_in_region(result.ambiguous_boxes, region_mask)])


def _is_in_region(boxes: Tensor, region_mask: Tensor) -> Tensor:
    height, width = region_mask.shape
    x, y = get_box_centers(boxes).long().T
    return region_mask[y.clamp(0, height - 1), x.clamp(0, width - 1)] > 0.5
