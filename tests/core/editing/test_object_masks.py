"""Masks and mattes of the objects to arrange, on synthetic images. No network runs."""

import cv2
import numpy as np
import pytest
from disc_scenes import HORIZON_ROW, create_background, create_disc_mask
from hypothesis import given, settings
from hypothesis import strategies as st

from count_token.core.editing.collage_resampling import CollageRestorer
from count_token.core.editing.matting import estimate_plain_background, extract_matted_cutout
from count_token.core.editing.object_masks import (
    find_group_members,
    is_edge_aligned,
    is_transparency_mask,
    merge_touching_masks,
    select_foreground_masks,
    select_painted_mask,
    split_components,
)
from count_token.core.editing.patch import Patch, blur_array, merge_masks

IMAGE_BOX = 0, 0, 400, 300
RED = 0.8, 0.1, 0.1


def draw_masks(image, masks, color=RED):
    alpha = merge_masks(masks, IMAGE_BOX)[..., None]
    return (image * (1 - alpha) + alpha * color).astype(np.float32)


def create_line_mask(start, end, width):
    return Patch(cv2.line(np.zeros((300, 400), np.float32), start, end, color=1, thickness=width)).trim_margins()


def find_groups(proposals):
    image = create_background()
    return merge_touching_masks(select_foreground_masks(proposals, image), image)


def test_first_group_is_largest_connected_foreground():
    full_object = create_disc_mask(200, 180, 103)
    part = create_disc_mask(200, 200, 30)
    ground = Patch(np.ones((300 - HORIZON_ROW, 400)), y=HORIZON_ROW)
    assert find_groups([part, ground, full_object, create_disc_mask(30, 30, 15)])[0].box == full_object.box
    assert find_groups([part, create_disc_mask(260, 200, 30)])[0].box == (170, 170, 291, 231)
    assert find_groups([ground, create_disc_mask(50, 50, 3)]) == []


@settings(max_examples=6)
@given(st.floats(0, 6.28), st.integers(2, 5), st.sampled_from([0, 20]), st.floats(0.6, 1))
def test_matte_keeps_thin_parts_outside_mask(angle, width, gap, brightness):
    body = create_disc_mask(200, 150, 60)
    direction = np.array([np.cos(angle), np.sin(angle)])
    part = create_line_mask(
        *(((200, 150) + r * direction).round().astype(int).tolist() for r in (58 + gap, 120)), width
    )
    image = draw_masks(draw_masks(np.full((300, 400, 3), brightness), [part], color=(0, 0, 0)), [body])
    alpha = extract_matted_cutout(image, body).foreground.mask.to_array(IMAGE_BOX)
    assert np.array_equal(alpha > 0.5, merge_masks([body, part], IMAGE_BOX) > 0)
    assert np.median(alpha[part.to_array(IMAGE_BOX) > 0]) > 0.99


def test_matte_excludes_soft_shadow_and_neighbor():
    body = create_disc_mask(150, 150, 60)
    shadow = blur_array(create_disc_mask(150, 195, 35).to_array(IMAGE_BOX), sigma=8)[..., None]
    image = draw_masks(np.ones(3) - 0.5 * shadow, [body, create_disc_mask(270, 150, 45)])
    assert np.abs(np.subtract(extract_matted_cutout(image, body).foreground.box, body.box)).max() <= 3


@pytest.mark.parametrize("hidden_color", [(0, 0, 0), (1, 1, 1), RED])
def test_transparency_is_recognized_when_object_fills_corners(hidden_color):
    doorway = Patch(np.ones((150, 120)), 140, 150)
    image = draw_masks(np.full((300, 400, 3), RED), [create_disc_mask(200, 70, 30)], color=(1, 1, 0))
    assert is_transparency_mask(draw_masks(image, [doorway], hidden_color), doorway.to_array(IMAGE_BOX))


@pytest.mark.parametrize("center_y", [150, 280])
def test_object_mask_is_not_taken_for_transparency(center_y):
    mask = create_disc_mask(200, center_y, 50)
    assert not is_transparency_mask(draw_masks(create_background(), [mask]), mask.to_array(IMAGE_BOX))


@given(st.integers(8, 30), st.sampled_from([-1, 1]))
@settings(max_examples=10)
def test_only_exact_mask_is_edge_aligned(error, sign):
    mask = create_disc_mask(200, 180, 60)
    image = draw_masks(create_background(), [mask])
    assert is_edge_aligned(image, mask)
    assert not is_edge_aligned(image, create_disc_mask(200, 180, 60 + sign * error))


@pytest.mark.parametrize(
    "paint",
    [
        create_disc_mask(158, 145, 66),
        create_line_mask((140, 150), (165, 150), width=10),
        Patch(cv2.circle(np.zeros((300, 400), np.float32), (150, 150), radius=65, color=1, thickness=4)),
    ],
    ids=["rough", "stroke", "loop"],
)
def test_paint_selects_whole_object(paint):
    expected = create_disc_mask(150, 150, 50)
    masks = [expected, create_disc_mask(255, 150, 50), create_disc_mask(150, 150, 25)]
    assert select_painted_mask(masks, paint, create_background()).box == expected.box


def test_group_has_members_only_when_they_are_of_similar_size():
    first, second, small = (
        create_disc_mask(100, 150, 50),
        create_disc_mask(200, 150, 48),
        create_disc_mask(165, 150, 15),
    )
    assert find_group_members(find_groups([first, second])[0], [first, second]) == [first, second]
    assert find_group_members(find_groups([first, small])[0], [first, small]) == []


def test_split_components_gives_small_part_to_nearest_object():
    masks = [create_disc_mask(100, 150, 40), create_disc_mask(300, 150, 40), create_disc_mask(300, 90, 5)]
    components = split_components(Patch(merge_masks(masks, IMAGE_BOX)))
    assert [component.box for component in components] == [masks[0].box, (260, 85, 341, 191)]


def test_plain_background_has_neither_detected_nor_undetected_objects():
    background = np.full((300, 400, 3), 0.5, np.float32)
    background[:HORIZON_ROW] = 0.9
    detected = create_disc_mask(150, HORIZON_ROW + 20, 70)
    plain_background = estimate_plain_background(
        draw_masks(background, [detected, create_disc_mask(330, 230, 12)]), [detected]
    )
    assert np.abs(plain_background - plain_background[:, :1]).max() < 0.01
    assert np.allclose(plain_background[[0, -1], 0, 0], [0.9, 0.5], atol=0.01)


def test_textured_background_gives_no_plain_background():
    assert estimate_plain_background(np.random.default_rng(0).random((256, 256, 3), np.float32), []) is None


def create_restorer():
    background = np.full((300, 400, 3), 0.5, np.float32)
    masks = [create_disc_mask(120, 150, 40), create_disc_mask(280, 150, 40)]
    return CollageRestorer(draw_masks(background, masks), background, masks)


@settings(max_examples=8)
@given(st.floats(-0.2, 0.2))
def test_restorer_keeps_resampled_objects_on_original_background(drift):
    restorer = create_restorer()
    blue = 0.1, 0.1, 0.9
    image = restorer.restore_background(draw_masks(restorer.background + drift, restorer.object_masks, blue))
    assert np.abs(image - draw_masks(restorer.background, restorer.object_masks, blue)).max() < 0.02
    assert (image == restorer.collage)[restorer.resampling_mask == 0].all()


def test_stray_content_is_fragment_but_not_shadow():
    restorer = create_restorer()
    boxes = [mask.box for mask in restorer.object_masks]
    spot = [create_disc_mask(158, 112, 7)]
    assert restorer.has_stray_content(draw_masks(restorer.collage, spot), boxes)
    assert not restorer.has_stray_content(draw_masks(restorer.collage, spot, color=(0.35, 0.35, 0.35)), boxes)
