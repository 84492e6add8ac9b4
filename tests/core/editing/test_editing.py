"""Erasing and copying on synthetic images with known masks. No network runs."""

from random import Random

import numpy as np
import pytest
import torch
from disc_scenes import HORIZON_ROW, IMAGE_BOX, OBJECT_COLOR, create_background, create_disc_mask, create_planner
from hypothesis import example, given, settings
from hypothesis import strategies as st

from count_token.core.editing.fill import blend_seamlessly
from count_token.core.editing.instance_masks import to_instance_mask
from count_token.core.editing.patch import Patch
from count_token.core.editing.planner import EditConstraints, EditPlanner, Instance
from count_token.core.errors import EditError
from count_token.counters.boxes import plan_crops
from count_token.counters.types import MaskLogits

OVERLAPPING_DISCS = [(100, 200, 20), (130, 205, 20)]  # x, y and radius
ISOLATED_DISC = (300, 200, 20)


def erase_one_object(planner):
    image = planner.image.copy()
    planner.plan_erasure(noun_index=0, current_image=planner.image, edits=[]).layer.draw_on(image)
    return image


def plan_copies(planner, count):
    edits = []
    for _ in range(count):
        edits.append(planner.plan_addition(noun_index=0, edits=edits))
    return edits


@settings(max_examples=15)
@given(st.integers(0, 400), st.integers(HORIZON_ROW + 40, 290), st.integers(10, 30))
@example(200, HORIZON_ROW, 20)
def test_erasure_restores_background_when_object_has_shadow(x, y, radius):
    is_wrong = np.abs(erase_one_object(create_planner([(x, y, radius)])) - create_background()).max(2) > 0.1
    assert is_wrong[HORIZON_ROW + 8 :].sum() + is_wrong[: HORIZON_ROW - 8].sum() < 0.1 * radius**2


def test_erasure_does_not_clone_small_nearby_objects():
    planner = create_planner([(200, 200, 30)])
    planner.image[150:260:25, 100:140] = planner.image[150:260:25, 260:300] = 1
    assert erase_one_object(planner)[165:240, 165:235].max() < 0.75


def test_blend_preserves_colors_when_edge_is_misaligned():
    background = create_background()
    is_known = create_disc_mask(200, HORIZON_ROW, 60).to_array(IMAGE_BOX) == 0
    result = blend_seamlessly(np.roll(background, -3, axis=0) + 0.1, background, is_known)
    assert np.abs(result - background)[HORIZON_ROW + 5 : HORIZON_ROW + 50, 170:230].mean() < 0.02


@pytest.mark.parametrize(
    ("discs", "options", "expected_id"),
    [
        pytest.param([*OVERLAPPING_DISCS, ISOLATED_DISC], {}, 3, id="isolated"),
        pytest.param([ISOLATED_DISC, (5, 200, 20), (200, 200, 20)], {}, 2, id="truncated"),
        pytest.param([ISOLATED_DISC, (100, 200, 20)], {"scores": [0.99, 0.6]}, 2, id="low confidence"),
        pytest.param([(100, 200, 70), ISOLATED_DISC], {}, 2, id="small"),
        pytest.param([*OVERLAPPING_DISCS, ISOLATED_DISC], {"erase_priority_ids": (1,)}, 1, id="marked"),
    ],
)
def test_erasure_selects_cheapest_object(discs, options, expected_id):
    planner = create_planner(discs, **options)
    assert planner.plan_erasure(noun_index=0, current_image=planner.image, edits=[]).instance.instance_id == expected_id


def test_erasure_leaves_neighbor_unchanged():
    planner = create_planner(OVERLAPPING_DISCS, erase_priority_ids=(1,))
    is_neighbor = planner.instances[1].mask.to_array(IMAGE_BOX) > 0
    assert np.array_equal(erase_one_object(planner)[is_neighbor], planner.image[is_neighbor])


@settings(max_examples=4)
@given(st.integers(0, 1000))
def test_addition_positions_copies_on_free_ground_at_perspective_size(seed):
    planner = create_planner([(60, 115, 10), (330, 125, 12), (200, 190, 18), (80, 250, 25)], seed=seed)
    edits = plan_copies(planner, count=6)
    assert sum(mask.to_array(IMAGE_BOX) > 0.5 for mask in planner.get_masks_after(edits)).max() == 1
    for edit in edits:
        expected_size = np.interp(edit.mask.box[3], [125, 137, 208, 275], [21, 25, 37, 51])
        assert edit.mask.box[3] > HORIZON_ROW
        assert 0.65 < edit.mask.size / expected_size < 1.35


@settings(max_examples=8)
@given(st.integers(3, 20), st.integers(30, 60), st.integers(30, 150))
@example(3, 60, 150)
@example(5, 40, 40)
def test_addition_stays_on_ground_when_source_is_near_bottom_border(gap, width, height):
    image = create_background()
    mask = Patch(np.ones((height, width)), x=100, y=300 - gap - height)
    image[mask.to_array(IMAGE_BOX) > 0] = OBJECT_COLOR
    planner = EditPlanner(image, [Instance(0, instance_id=1, mask=mask, score=0.99)], EditConstraints(), seed=0)
    (edit,) = plan_copies(planner, count=1)
    assert abs(edit.mask.box[3] - mask.box[3]) < mask.size


def test_addition_copies_only_fully_visible_objects():
    planner = create_planner([(100, 200, 20), (115, 205, 20), (395, 200, 20)])
    assert {edit.instance.instance_id for edit in plan_copies(planner, count=4)} == {2}


@pytest.mark.parametrize("occluded_index", [np.s_[19:22], np.s_[25:, 15:25]], ids=["split", "notched"])
def test_addition_skips_object_when_occluder_is_undetected(occluded_index):
    planner = create_planner([(100, 200, 20), (300, 200, 20)], scores=[0.99, 0.9])
    planner.instances[0].mask.values[occluded_index] = 0
    assert {edit.instance.instance_id for edit in plan_copies(planner, count=3)} == {2}


@pytest.mark.parametrize(
    ("discs", "placement_mask", "cause"),
    [
        ([], None, "none to copy"),
        ([(395, 200, 20)], None, "truncated by the image border"),
        ([(200, 150, 140)], None, "no room for a copy on the ground"),
        ([(100, 200, 30)], create_disc_mask(300, 200, 5).to_array(IMAGE_BOX), "no room for a copy in the `add_in`"),
    ],
)
def test_addition_error_names_cause(discs, placement_mask, cause):
    with pytest.raises(EditError, match=cause):
        plan_copies(create_planner(discs, placement_mask=placement_mask), count=1)


@pytest.mark.parametrize(("hole_radius", "is_filled"), [(40, True), (10, False)], ids=["cup content", "cup handle"])
def test_instance_mask_fills_only_large_holes(hole_radius, is_filled):
    outer, inner = (create_disc_mask(100, 100, radius).to_array((0, 0, 200, 200)) for radius in (50, hole_radius))
    mask_logits = MaskLogits(torch.tensor([0, 0, 200, 200.0]), torch.from_numpy(2 * (outer - inner) - 1))
    assert to_instance_mask(mask_logits).values[50, 50] == is_filled


@given(st.integers(64, 5000), st.integers(64, 5000), st.integers(1, 12), st.integers(0, 1000))
def test_plan_crops_puts_every_box_in_one_crop(width, height, count, seed):
    rng = Random(seed)
    corners = [(rng.randrange(width - 20), rng.randrange(height - 20)) for _ in range(count)]
    boxes = torch.tensor([[x, y, min(x + rng.randint(5, 400), width), y + 20.0] for x, y in corners])
    crops = list(plan_crops(boxes, (height, width), min_crop_size=512, context_ratio=3))
    assert sorted(index for _, indices in crops for index in indices) == list(range(count))
    for (x0, y0, x1, y1), indices in crops:
        assert 0 <= x0 <= boxes[indices, 0].min() <= boxes[indices, 2].max() <= x1 <= width
        assert 0 <= y0 <= boxes[indices, 1].min() <= boxes[indices, 3].max() <= y1 <= height
        assert x1 - x0 <= 1200
