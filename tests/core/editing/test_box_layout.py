"""One box per object, for layout prompts."""

from itertools import chain

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from torchvision.ops import box_iou

from count_token.core.editing import LAYOUTS
from count_token.core.editing.box_layout import MIN_BOX_EDGE, compute_box_layout
from count_token.core.editing.compositing import LayoutConfig
from count_token.core.errors import InvalidInputError
from count_token.core.validation import MAX_COUNT


def assert_separate(boxes):
    corners = torch.tensor(boxes, dtype=torch.float32)
    assert not box_iou(corners, corners).triu(1).any()


@settings(max_examples=25)
@given(
    counts=st.lists(st.integers(0, 5), min_size=1, max_size=3).filter(sum),
    width=st.integers(768, 2048),
    height=st.integers(1024, 2048),
    layout=st.sampled_from(LAYOUTS),
    size=st.sampled_from([0.0, 0.1, 0.3, 1.0]),
    aspect_ratio=st.floats(0.7, 1.5),
    top_margin=st.floats(0, 0.3),
    seed=st.integers(0, 2**32),
)
def test_boxes_are_separate_inside_region(counts, width, height, layout, size, aspect_ratio, top_margin, seed):
    region = np.ones((height, width), np.float32)
    region[:, : width // 5] = 0
    config = LayoutConfig(layout, size, region)
    options = {"aspect_ratio": aspect_ratio, "top_margin": top_margin, "seed": seed}
    noun_boxes = compute_box_layout(counts, width, height, config, **options)
    assert [len(boxes) for boxes in noun_boxes] == counts
    boxes = list(chain(*noun_boxes))
    assert_separate(boxes)
    for x0, y0, x1, y1 in boxes:
        assert width // 5 <= x0 <= x1 - MIN_BOX_EDGE <= width - MIN_BOX_EDGE
        assert top_margin * height <= y0 <= y1 - MIN_BOX_EDGE <= height - MIN_BOX_EDGE
        assert (x1 - x0) / (y1 - y0) == pytest.approx(aspect_ratio, rel=0.04)
        assert max(x1 - x0, y1 - y0) <= (size or 1) * min(width, height) + 0.5


@pytest.mark.parametrize("layout", ["scattered", "grid", "rows"])
@pytest.mark.parametrize(("count", "min_edge"), [(7, 190), (MAX_COUNT, 48)])
def test_automatic_size_gives_large_boxes(layout, count, min_edge):
    (boxes,) = compute_box_layout([count], 1216, 1024, LayoutConfig(layout))
    assert len(boxes) == count
    assert_separate(boxes)
    assert min(x1 - x0 for x0, _, x1, _ in boxes) >= min_edge


def test_scattered_boxes_avoid_hole_in_region():
    region = np.ones((512, 1024), np.float32)
    region[:400, 300:700] = 0
    (boxes,) = compute_box_layout([9], 1024, 512, LayoutConfig("scattered", region=region))
    assert all(region[y0:y1, x0:x1].all() for x0, y0, x1, y1 in boxes)


def test_total_of_zero_gives_no_box():
    assert compute_box_layout([0], 1024, 1024, LayoutConfig()) == [[]]


def test_seed_determines_scattered_layout():
    first, repeated, other = (compute_box_layout([3, 2], 1024, 1024, LayoutConfig(), seed=seed) for seed in (1, 1, 2))
    assert first == repeated != other


@pytest.mark.parametrize(
    ("counts", "config", "top_margin", "message"),
    [
        ([60, 41], LayoutConfig(), 0, "from 0 to 100, not 101"),
        ([100], LayoutConfig("ring"), 0, '"ring" has no room for 100 boxes of 32 pixels'),
        ([3], LayoutConfig(size=0.02), 0, "`size` 0.02 .* 20 pixels .* The minimum is 32"),
        ([3], LayoutConfig(region=np.tri(1024, k=-900, dtype=np.float32)[::-1]), 0.5, "no area .* below `top_margin`"),
    ],
)
def test_impossible_layout_is_rejected(counts, config, top_margin, message):
    with pytest.raises(InvalidInputError, match=message):
        compute_box_layout(counts, 1024, 1024, config, top_margin=top_margin)
