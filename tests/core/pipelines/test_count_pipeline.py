"""Counting an existing image."""

from dataclasses import replace
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import draw_scene
from hypothesis import given, settings
from hypothesis import strategies as st
from square_world import FixedCounterLoader, UnreliableCounter, draw_squares, find_squares

from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import CounterConfig
from count_token.core.pipelines.count import run_count
from count_token.core.prompts.request import CountRequest
from count_token.core.visualization import draw_numbered_boxes
from count_token.counters.clip_count import DensityCounter
from count_token.counters.segmentation import separate_masks
from count_token.counters.types import Detections, MaskLogits

DEMO_COUNTER = CounterConfig("demo")
APPLES = CountRequest(("apples",))


def test_count_returns_mask_for_every_object(loader):
    request = CountRequest(("apples", "cats"))
    counts = run_count(draw_scene(apple=3, cat=2), request, loader=loader, counter_config=DEMO_COUNTER, with_masks=True)
    assert counts.counts == (3, 2)
    assert len(counts.detections.masks) == 5


def test_count_uses_density_counter_when_detector_is_none(loader, monkeypatch):
    density_counter = DensityCounter(torch.nn.Identity(), scale=1)
    monkeypatch.setattr(density_counter, "compute_density", lambda image, noun: torch.ones(2, 2))
    config = CounterConfig(detector=None, density_counter=density_counter)
    image = draw_scene(apple=3)
    request = CountRequest(("apples",))
    assert run_count(image, request, loader=loader, counter_config=config, with_masks=True).count == 4
    with pytest.raises(InvalidInputError, match="cannot count in a region"):
        run_count(image, request, loader=loader, counter_config=config, region_mask=torch.ones(256, 256))


def draw_masks(masks, size=96):
    pixels = torch.zeros(len(masks), size, size)
    for mask, mask_pixels in zip(masks, pixels, strict=True):
        mask.draw_into(mask_pixels)
    return pixels


def create_box_masks(boxes, logit=1.0):
    return [MaskLogits(box, torch.full((4, 4), logit)) for box in boxes]


class BoxSegmenterLoader(FixedCounterLoader):
    """Its counter allows downloads. Its segmenter fills each box, and records how many it was given."""

    def __init__(self):
        super().__init__(UnreliableCounter())
        self.counter.requires_verifier = True
        self.box_counts = []

    def load_segmenter(self):
        return self

    def segment_boxes(self, image, boxes, check_cancelled):
        self.box_counts.append(len(boxes))
        return create_box_masks(boxes)


def test_count_runs_segmenter_only_for_requested_masks_of_real_detector():
    loader = BoxSegmenterLoader()
    image = draw_squares(3)
    boxes = find_squares(image, "apple")
    run_count(image, APPLES, loader=loader)
    run_count(draw_squares(0), APPLES, loader=loader, with_masks=True)
    run_count(image, APPLES, loader=loader, counter_config=DEMO_COUNTER, boxes=boxes, with_masks=True)
    assert not loader.box_counts
    run_count(image, APPLES, loader=loader, with_masks=True)
    run_count(image, APPLES, loader=loader, boxes=boxes[:2], with_masks=True)
    assert loader.box_counts == [3, 2]


def test_count_keeps_detector_masks():
    loader = BoxSegmenterLoader()
    image = draw_squares(3)
    boxes = find_squares(image, "apple")[:1]
    proposals = Detections(boxes, torch.ones(1), masks=create_box_masks(boxes, logit=5.0))
    config = CounterConfig(external_detector=SimpleNamespace(segment_objects=lambda image, noun: proposals))
    masks = run_count(image, APPLES, loader=loader, counter_config=config, with_masks=True).detections.masks
    assert [round(float(mask.logits.max())) for mask in masks] == [5, 1, 1]


def test_mask_excludes_contained_neighbor_with_lower_logits():
    boxes = torch.tensor([[10.0, 10, 40, 90], [10, 50, 40, 90]])
    masks = create_box_masks(boxes[:1], logit=9.0) + create_box_masks(boxes[1:])
    outer, inner = draw_masks(separate_masks(masks, boxes))
    assert torch.equal(inner, draw_masks(masks)[1])
    assert outer[10:48, 10:40].all()
    assert not outer[50:].any()


@settings(max_examples=30)
@given(st.integers(0, 8), st.integers(0, 2**32))
def test_separated_masks_are_disjoint_subsets(mask_count, seed):
    generator = torch.Generator().manual_seed(seed)
    corners = 70 * torch.rand(mask_count, 2, generator=generator) - 10
    boxes = torch.cat([corners, corners + 1 + 60 * torch.rand(mask_count, 2, generator=generator)], 1)
    masks = [MaskLogits(box, 0.5 + torch.randn(5, 7, generator=generator)) for box in boxes]
    original = draw_masks(masks)
    separated = draw_masks(separate_masks(masks, boxes))
    assert (separated.sum(0) <= 1).all()
    assert (separated <= original).all()
    assert separated.sum() >= 0.8 * original.sum(0).clamp(max=1).sum()


def test_overlay_marks_doubted_region_unlike_counted_object():
    image = draw_squares(0)
    box = torch.tensor([[20.0, 20, 70, 70]])
    counts = run_count(image, APPLES, loader=None, boxes=box)
    doubted_result = replace(counts.results[0].filter_objects(torch.tensor([False])), ambiguous_boxes=box)
    overlays = [draw_numbered_boxes(image, item) for item in (counts, replace(counts, results=[doubted_result]))]
    assert [(np.asarray(overlay) == (255, 196, 0)).all(2).any() for overlay in overlays] == [False, True]
