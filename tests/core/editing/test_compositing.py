"""Cutouts and collages on synthetic images. No network runs."""

from itertools import combinations
from unittest.mock import Mock

import cv2
import numpy as np
import pytest
from disc_scenes import (
    HORIZON_ROW,
    create_background,
    create_disc_mask,
    create_ellipse_mask,
)
from hypothesis import given, settings
from hypothesis import strategies as st

from count_token.core.editing import LAYOUTS
from count_token.core.editing.compositing import Canvas, LayoutConfig, create_collage, estimate_ground_mask
from count_token.core.editing.cutouts import Cutout, extract_cutout
from count_token.core.editing.patch import Patch, crop_array
from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.rewrite import create_background_prompt, create_object_prompt


def test_ground_mask_starts_at_horizon():
    assert abs(estimate_ground_mask(create_background())[:, 0].argmax() - HORIZON_ROW) < 10


def test_ground_mask_covers_image_when_there_is_no_horizon():
    assert estimate_ground_mask(create_background()[HORIZON_ROW:]).all()


@settings(max_examples=15)
@given(st.sampled_from(LAYOUTS), st.integers(1, 100), st.integers(0, 1000), st.floats(0.3, 3))
def test_collage_has_requested_count_of_separate_objects(layout, count, seed, aspect_ratio):
    mask = Patch(create_ellipse_mask((200, 150), (round(30 * aspect_ratio), 30))).trim_margins()
    cutouts = [extract_cutout(np.zeros((300, 400, 3), np.float32), mask)] * count
    background = np.ones((1024, 1280, 3), np.float32)
    region = None
    if layout == "inside the mask":
        region = cv2.circle(np.zeros((1024, 1280), np.float32), (640, 512), radius=400, color=1, thickness=-1)
    config = LayoutConfig(layout, region=region)
    image, masks = create_collage(background, cutouts, config, max_length=np.inf, seed=seed, check_cancelled=Mock())
    is_object = image[..., 0] < 0.5
    assert cv2.connectedComponents(is_object.astype(np.uint8))[0] - 1 == len(masks) == count
    assert not (is_object[[0, -1]].any() or is_object[:, [0, -1]].any())
    assert region is None or region[is_object].all()
    assert all(0.75 < a.values.sum() / b.values.sum() < 1.34 for a, b in combinations(masks[:8], 2))


@given(st.integers(0, 64), st.integers(0, 64), st.integers(30, 300), st.integers(30, 300))
def test_background_fills_canvas(latent_width, latent_height, source_width, source_height):
    width, height = 8 * latent_width, 8 * latent_height
    background = np.zeros((source_height, source_width, 3), np.float32)
    derived_size = round(max(width * source_height / source_width, height * source_width / source_height))
    if 0 in (width, height) and derived_size > 2048:
        with pytest.raises(InvalidInputError, match="the limit is 2048"):
            Canvas.from_request(width, height, default_size=1024, background=background)
        return
    canvas = Canvas.from_request(width, height, default_size=1024, background=background)
    assert canvas.background.shape[:2] == (canvas.height, canvas.width)
    assert width in (0, canvas.width)
    assert height in (0, canvas.height)


def test_canvas_raises_when_derived_size_exceeds_limit():
    background = np.zeros((100, 400, 3), np.float32)
    with pytest.raises(InvalidInputError, match="8192 x 2048"):
        Canvas.from_request(0, 2048, default_size=1024, background=background)
    assert Canvas.from_request(2048, 2048, default_size=1024, background=background).background.shape == (2048, 2048, 3)


def paste_discs(background, count, config, radius=40):
    mask = create_disc_mask(200, 150, radius)
    cutout = Cutout.from_mask(np.random.default_rng(0).random((300, 400, 3), np.float32), mask)
    return create_collage(background, [cutout] * count, config, max_length=np.inf, seed=0, check_cancelled=Mock())


@settings(max_examples=6)
@given(st.sampled_from(LAYOUTS[:4]), st.integers(2, 30), st.booleans())
def test_copies_are_identical_only_without_variation(layout, count, has_variation):
    config = LayoutConfig(layout, has_variation=has_variation)
    image, masks = paste_discs(np.zeros((400, 500, 3), np.float32), count, config)
    copies = [crop_array(image, mask.box)[mask.values > 0] for mask in masks]
    assert all(np.array_equal(copies[0], copy) for copy in copies) != has_variation


def test_transparent_collage_equals_opaque_one_over_its_color():
    config = LayoutConfig("grid")
    rgba, _ = paste_discs(Canvas.from_request(304, 200, 0, color="transparent").background, 6, config)
    opaque, _ = paste_discs(Canvas.from_request(304, 200, 0, color="#f00").background, 6, config)
    alpha = rgba[..., 3:]
    assert alpha[0, 0] == 0
    assert ((alpha > 0) & (alpha < 1)).any()
    assert np.allclose(alpha * rgba[..., :3] + (1 - alpha) * (1, 0, 0), opaque, atol=1e-5)


@pytest.mark.parametrize("size", [(2480, 3508), (3508, 2480)])
def test_canvas_allows_a4_only_without_resampling(size):
    assert Canvas.from_request(*size, 0, color="white", is_resampled=False).background.shape == (*size[::-1], 3)
    with pytest.raises(InvalidInputError, match="With `strength` 0"):
        Canvas.from_request(*size, 0, color="white")


@pytest.mark.parametrize("color", ["whiet", "#12", "rgb(300, 0, 0)"])
def test_canvas_rejects_invalid_color(color):
    with pytest.raises(InvalidInputError, match="`background_color` must be"):
        Canvas.from_request(64, 64, 0, color=color)


@pytest.mark.parametrize(
    ("text", "background_text", "object_text"),
    [
        ("a photo of 7 apples", "a photo of an empty scene", "a photo of a single apple"),
        ("3 cats and 2 dogs on a sofa", "an empty scene on a sofa", "a single cat"),
        ("a sketch of five red cups on a tray", "a sketch of an empty scene on a tray", "a sketch of a single red cup"),
    ],
)
def test_collage_prompts_separate_background_from_object(text, background_text, object_text):
    prompt = parse_prompt(text)
    assert create_background_prompt(prompt) == background_text
    assert create_object_prompt(prompt, target_index=0).startswith(object_text + ",")
