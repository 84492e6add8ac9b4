"""What an edit makes of rows, of objects that are not counted, and of the user's marks. No network runs."""

import cv2
import numpy as np
import pytest
from disc_scenes import HORIZON_ROW, IMAGE_BOX, create_background, create_disc_mask, create_planner
from hypothesis import given, settings
from hypothesis import strategies as st

from count_token.core.editing.fill import PATCH_MATCH, Inpainter, fill_region
from count_token.core.editing.marks import find_marked_indices
from count_token.core.editing.patch import Patch, blur_array, merge_masks
from count_token.core.editing.planner import EditConstraints, EditPlanner, NoRoomError
from count_token.core.editing.rows import count_enclosing_pairs
from count_token.core.editing.scene import add_other_objects
from count_token.core.errors import EditError

ROW = [(60, 200, 20), (120, 200, 20), (180, 200, 20), (240, 200, 20)]  # x, y and radius
TOUCHING_MASKS = [create_disc_mask(x, 200, 25) for x in (60, 111, 162)]
OTHER_COLOR = (0.1, 0.1, 0.8)


def create_scene(discs, other_masks, **constraints):
    """Return a planner for `discs`, with uncounted objects behind them."""
    planner = create_planner(discs)
    instances, other_masks = add_other_objects(planner.instances, other_masks)
    planner.image[merge_masks(other_masks, IMAGE_BOX) > 0] = OTHER_COLOR
    return EditPlanner(planner.image, instances, EditConstraints(**constraints), seed=0, other_masks=other_masks)


def apply_edit(planner, edit):
    image = planner.image.copy()
    edit.layer.draw_on(image)
    return image


def draw_stroke(points, thickness):
    return cv2.polylines(np.zeros((300, 400), np.float32), [np.array(points)], False, color=1, thickness=thickness)


@given(st.integers(0, 2), st.integers(-12, 12), st.integers(-12, 12), st.integers(1, 9), st.floats(0.05, 1))
def test_click_selects_object_under_it(index, dx, dy, thickness, opacity):
    marks = opacity * draw_stroke([(60 + 51 * index + dx, 200 + dy)] * 2, thickness)
    assert find_marked_indices(marks, TOUCHING_MASKS) == {index}


@pytest.mark.parametrize(
    ("marks", "expected_indices"),
    [
        pytest.param(draw_stroke([(90, 180), (132, 220), (111, 200), (90, 220), (132, 180)], 3), {1}, id="cross"),
        pytest.param(create_disc_mask(111, 200, 33).to_array(IMAGE_BOX), {1}, id="spill"),
        pytest.param(draw_stroke([(85, 165), (137, 165), (137, 235), (85, 235), (85, 165)], 1), {1}, id="outline"),
        pytest.param(draw_stroke([(40, 200), (130, 200)], 3), {0, 1}, id="line"),
        pytest.param(draw_stroke([(37, 177)] * 2, 2), {0}, id="corner of the box"),
        pytest.param(draw_stroke([(300, 100), (320, 110)], 5), set(), id="background"),
    ],
)
def test_stroke_selects_intended_objects(marks, expected_indices):
    assert find_marked_indices(marks, TOUCHING_MASKS) == expected_indices


@given(st.integers(1, 4), st.integers(2, 6))
def test_only_grid_corners_lie_between_no_neighbors(row_count, column_count):
    masks = [Patch(np.ones((20, 20)), 30 * x, 30 * y) for y in range(row_count) for x in range(column_count)]
    is_corner = np.outer(*(np.isin(range(count), (0, count - 1)) for count in (row_count, column_count)))
    assert (np.equal(count_enclosing_pairs(masks), 0) == is_corner.ravel()).all()


def test_erasure_selects_row_end_when_inner_object_is_slightly_smaller():
    planner = create_planner([ROW[0], (120, 202, 18), *ROW[2:]])
    assert {instance.instance_id for instance in planner.select_erasures(0, count=2)} == {1, 4}


def test_erasure_selects_occluded_object_before_its_occluder():
    assert create_planner([(100, 195, 25), (130, 205, 22)]).select_erasures(0, count=1)[0].instance_id == 1


def test_erasure_avoids_object_that_carries_another():
    planner = create_scene([(100, 200, 18), (250, 200, 20)], [create_disc_mask(100, 175, 10)])
    assert planner.select_erasures(0, count=1)[0].instance_id == 2


def test_erasure_takes_attachment_along():
    planner = create_scene([(100, 200, 20)], [create_disc_mask(100, 172, 12)])
    assert np.abs(apply_edit(planner, planner.plan_erasure(0, planner.image, [])) - create_background()).max() < 0.2


def test_erasure_neither_changes_nor_clones_uncounted_neighbor():
    planner = create_scene([(100, 200, 20)], [create_disc_mask(143, 200, 22)])
    is_blue = apply_edit(planner, planner.plan_erasure(0, planner.image, []))[HORIZON_ROW + 5 :, :, 2] > 0.5
    assert np.array_equal(is_blue, create_disc_mask(143, 200, 22).to_array(IMAGE_BOX)[HORIZON_ROW + 5 :] > 0)


def test_scene_omits_parts_and_supporting_surfaces():
    planner = create_scene([(100, 200, 20)], [create_disc_mask(100, 200, 8), create_disc_mask(100, 200, 60)])
    assert not planner.other_masks


@settings(max_examples=5)
@given(st.integers(0, 1000))
def test_addition_continues_row(seed):
    x0, _, x1, y1 = create_planner(ROW, seed=seed).plan_addition(0, []).mask.box
    assert ((x0 + x1) / 2, y1, x1 - x0) == pytest.approx((300, 221, 41), abs=7)


def test_addition_completes_grid():
    discs = [(x, y, 15) for y in (150, 200, 250) for x in (100, 150, 200) if (x, y) != (150, 200)]
    x0, y0, x1, y1 = create_planner(discs).plan_addition(0, []).mask.box
    assert ((x0 + x1) / 2, (y0 + y1) / 2) == pytest.approx((150, 200), abs=5)


def test_addition_stands_behind_others_when_row_is_full():
    planner = create_planner([(x, 245, 45) for x in (70, 200, 330)])
    edit = planner.plan_addition(0, [])
    is_object = merge_masks(planner.get_masks_after([]), IMAGE_BOX) > 0
    assert (edit.mask.to_array(IMAGE_BOX) * is_object).any()
    is_interior = cv2.erode(is_object.astype(np.uint8), np.ones((7, 7)))  # the outline is antialiased
    assert (edit.layer.mask.to_array(IMAGE_BOX) * is_interior).max() < 1e-3
    assert edit.mask.box[3] <= 291
    assert edit.mask.size > 0.8 * 91


def test_addition_is_refused_when_uncounted_objects_take_all_room():
    assert create_scene([(200, 250, 30)], []).plan_addition(0, [])
    walls = [Patch(np.ones((200, 160)), x, 100) for x in (0, 240)]
    with pytest.raises(NoRoomError):
        create_scene([(200, 250, 30)], walls).plan_addition(0, [])


@pytest.mark.parametrize("inpainter", [PATCH_MATCH, Inpainter(lambda image, *_: image, working_size=64)])
def test_fill_restores_texture_that_working_resolution_lacks(inpainter):
    image = create_background()[HORIZON_ROW:] + np.random.default_rng(1).normal(0, 0.04, (210, 400, 1)).astype("f")
    filled = image.copy()
    fill_region(image, create_disc_mask(200, 100, 50), [], inpainter).draw_on(filled)
    original, result = ((pixels - blur_array(pixels, 1))[70:130, 170:230].std() for pixels in (image, filled))
    assert result == pytest.approx(original, rel=0.15)
    assert not np.allclose(filled[70:130, 170:230], image[70:130, 170:230], atol=0.02)


@settings(max_examples=20)
@given(st.integers(1, 40), st.integers(1, 40), st.floats(0, 1))
def test_fill_has_background_color_or_raises_when_little_is_visible(width, height, neighbor_fraction):
    image = create_background()[-height:, :width]
    neighbor = Patch(np.ones((height, max(1, round(neighbor_fraction * width)))))
    try:
        layer = fill_region(image, Patch(np.ones((height, (width + 1) // 2)), x=width // 2), [neighbor], PATCH_MATCH)
    except EditError:
        assert neighbor.box[2] + 0.15 * neighbor.size + 10 > width // 2
    else:
        assert layer.values[..., :3].mean((0, 1)) == pytest.approx((0.45, 0.6, 0.3), abs=0.05)
