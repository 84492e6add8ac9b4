"""Editing by instruction, with a scripted model that drifts and sometimes fails."""

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_editor import ROW_CENTERS, SCENE_SIZE, ScriptedEditor, add_drift, draw_discs
from square_world import FixedCounterLoader, UnreliableCounter, find_squares

from count_token.cli.bench.replay import ReplayBackend
from count_token.core.editing.patch import blur_array
from count_token.core.editing.planner import EditConstraints
from count_token.core.editing.quality import EditQuality
from count_token.core.editing.restoration import compare_images
from count_token.core.image_io.tensors import to_array, to_tensor
from count_token.core.pipelines.configs import CountSamplerConfig, EditConfig
from count_token.core.pipelines.count_sampler import run_count_sampler
from count_token.core.pipelines.edit_context import EditContext
from count_token.core.pipelines.fix import run_fix
from count_token.core.prompts.instructions import create_addition_instruction, describe_object
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import CountRequest

LOADER = FixedCounterLoader(UnreliableCounter())
SOURCE = draw_discs(ROW_CENTERS)
WITHOUT_FIRST = draw_discs(ROW_CENTERS[1:])
WITHOUT_LAST = draw_discs(ROW_CENTERS[:-1])
NEW_CENTER = 232, 130
WITH_NEW = draw_discs([*ROW_CENTERS, NEW_CENTER])
USED_NOTE = "The edit model was told"


def create_mask(x0, y0, x1, y1):
    mask = np.zeros(SCENE_SIZE, np.float32)
    mask[y0:y1, x0:x1] = 1
    return mask


def fix_scene(editor, target_count, *, source=SOURCE, config=EditConfig(), boxes=None, **constraints):
    """Run Fix Count, and check that no pixel changed outside its mask."""
    request = CountRequest(("apples",), (target_count,))
    options = {"editor": editor, "config": config, "boxes": boxes, "constraints": EditConstraints(**constraints)}
    result = run_fix(to_tensor(source), request, loader=LOADER, **options)
    is_unchanged = result.changed_mask.numpy() == 0
    assert np.array_equal(to_array(result.best.image)[is_unchanged], source[is_unchanged])
    return result


def assert_restored(result, expected):
    assert result.verified, result.summary
    assert USED_NOTE in result.summary
    assert np.abs(blur_array(to_array(result.best.image) - expected, 2)).max() < 0.06


@settings(max_examples=5)
@given(st.integers(0, 10**6))
def test_comparison_finds_only_erased_object_for_any_drift(seed):
    assert not compare_images(SOURCE, add_drift(SOURCE, seed, max_shift=6)).regions
    difference = compare_images(SOURCE, add_drift(WITHOUT_FIRST, seed, max_shift=6))
    (region,) = difference.regions
    assert np.abs(np.array(region.box) - [26, 116, 59, 149]).max() <= 5
    assert np.abs(difference.aligned.values - WITHOUT_FIRST)[10:-10, 10:-10].mean() < 0.008


@pytest.mark.parametrize(("target_count", "output"), [(3, WITHOUT_FIRST), (3, WITHOUT_LAST), (5, WITH_NEW)])
def test_fix_restores_image_around_model_edit(target_count, output):
    result = fix_scene(ScriptedEditor(output), target_count)
    assert_restored(result, output)
    assert result.cost == 1
    assert result.changed_mask.mean() < 0.08


@pytest.mark.parametrize(
    ("target_count", "output", "reason"),
    [
        (3, SOURCE, "it changed nothing"),
        (3, draw_discs(ROW_CENTERS[2:]), "it erased too many objects"),
        (3, draw_discs(ROW_CENTERS[1:], has_sign=True), "it changed other parts"),
        (3, SOURCE[::-1].copy(), "it changed other parts"),
        (3, WITH_NEW, "it erased no object"),
        (5, draw_discs(ROW_CENTERS, has_sign=True), "it added no object"),
        (5, draw_discs([*ROW_CENTERS, NEW_CENTER], has_sign=True), "it changed other parts"),
        (5, draw_discs([*ROW_CENTERS, NEW_CENTER, (60, 170)]), "it added too many objects"),
        (5, draw_discs([*ROW_CENTERS[1:], NEW_CENTER, (60, 170)]), "it changed or covered another object"),
    ],
)
def test_fix_names_why_output_is_rejected(target_count, output, reason, monkeypatch):
    monkeypatch.setattr("count_token.core.pipelines.fix.search_edits", lambda planner, counts, *_: ([], counts))
    result = fix_scene(ScriptedEditor(output), target_count, config=EditConfig(budget=1))
    assert result.best is result.baseline
    assert reason in result.notes[0]


@pytest.mark.parametrize(("target_count", "output"), [(3, SOURCE), (5, SOURCE[::-1].copy())])
@pytest.mark.slow
def test_fix_falls_back_when_every_output_is_rejected(target_count, output):
    editor = ScriptedEditor(output)
    result = fix_scene(editor, target_count)
    assert len(set(editor.seeds)) == len(editor.seeds) == 3
    assert result.notes[0].startswith("The edit model was not used")
    assert torch.equal(result.best.image, fix_scene(None, target_count).best.image)


@pytest.mark.parametrize(
    "constraints",
    [
        {"erase_priority_ids": (4,)},
        {"erase_priority_mask": create_mask(186, 128, 192, 134)},
        {"protected_mask": create_mask(0, 0, 160, 192)},
    ],
)
def test_fix_retries_when_model_erases_object_against_marks(constraints):
    editor = ScriptedEditor(WITHOUT_FIRST, WITHOUT_LAST)
    assert_restored(fix_scene(editor, 3, **constraints), WITHOUT_LAST)
    assert [text.startswith("Remove the rightmost apple,") for text in editor.instructions] == [True, True]


@pytest.mark.parametrize(
    "constraints",
    [{"placement_mask": create_mask(210, 105, 256, 155)}, {"protected_mask": create_mask(0, 150, 70, 192)}],
)
@pytest.mark.slow
def test_fix_retries_when_model_adds_object_against_marks(constraints):
    editor = ScriptedEditor(draw_discs([*ROW_CENTERS, (65, 170)]), WITH_NEW)
    assert_restored(fix_scene(editor, 5, **constraints), WITH_NEW)
    assert len(editor.seeds) == 2
    assert ("bottom right of the image" in editor.instructions[0]) == ("placement_mask" in constraints)


@pytest.mark.parametrize(("target_count", "output"), [(3, WITHOUT_LAST), (5, WITH_NEW)])
def test_fix_retries_when_edit_fails_quality_check(target_count, output, monkeypatch):
    qualities = iter([EditQuality(False, 0.1), EditQuality(True, 0.8)])
    monkeypatch.setattr(EditContext, "check_quality", lambda *args: next(qualities))
    result = fix_scene(ScriptedEditor(output), target_count)
    assert_restored(result, output)
    assert (result.cost, result.quality) == (2, 0.8)


@pytest.mark.slow
def test_fix_continues_from_partial_edit():
    expected = draw_discs(ROW_CENTERS[1:-1])
    editor = ScriptedEditor(WITHOUT_FIRST, expected)
    assert_restored(fix_scene(editor, 2), expected)
    assert [text.count("apple") for text in editor.instructions] == [2, 1]


@pytest.mark.slow
def test_fix_splits_one_output_into_several_edits():
    expected = draw_discs(ROW_CENTERS[2:])
    result = fix_scene(ScriptedEditor(expected), 2)
    assert_restored(result, expected)
    assert "Erased no. 1, 2." in result.summary


@pytest.mark.slow
def test_fix_stops_instructing_when_budget_is_spent():
    editor = ScriptedEditor(SOURCE)
    result = fix_scene(editor, 3, config=EditConfig(budget=2))
    assert len(editor.seeds) == result.cost == 2
    assert "`budget` has no render left" in result.notes[0]


@pytest.mark.slow
def test_fix_confirms_model_edit_of_given_boxes():
    boxes = find_squares(to_tensor(SOURCE), "apples")
    assert_restored(fix_scene(ScriptedEditor(WITH_NEW), 5, boxes=boxes), WITH_NEW)


def test_model_gets_crop_of_large_image():
    def erase_from_crop(crop):
        assert crop.shape[:2] == (96, 96)
        (y, x), *_ = np.argwhere((crop[0, 0] == SOURCE).all(2))
        return WITHOUT_LAST[y : y + 96, x : x + 96]

    result = fix_scene(ScriptedEditor(erase_from_crop, resolution=64), 3, erase_priority_ids=(4,))
    assert_restored(result, WITHOUT_LAST)


@pytest.mark.parametrize(("budget", "expected_renders"), [(2, 0), (3, 1), (8, 2)])
@pytest.mark.slow
def test_sampler_instructs_editor_first_within_budget(budget, expected_renders):
    editor = ScriptedEditor(SOURCE, WITHOUT_LAST)
    backend = ReplayBackend(to_tensor(SOURCE), seed=7)
    config = CountSamplerConfig(budget=budget, arrange="off")
    (result,) = run_count_sampler(backend, parse_prompt("3 apples"), loader=LOADER, config=config, editor=editor)
    assert len(editor.seeds) == expected_renders
    assert (result.strategies, result.verified) == (["edit"], True)
    assert result.cost <= budget
    assert (USED_NOTE in result.summary) == (expected_renders == 2)


@settings(max_examples=25)
@given(st.lists(st.integers(0, 19), min_size=2, max_size=8, unique=True), st.sampled_from([0, 1]))
def test_descriptions_differ_for_objects_in_one_line(offsets, axis):
    positions = [(0.5, offset / 20) if axis else (offset / 20, 0.5) for offset in offsets]
    phrases = [describe_object("mice", item, [other for other in positions if other != item]) for item in positions]
    assert len(set(phrases)) == len(positions)
    assert phrases[offsets.index(min(offsets))] == ("the topmost mouse" if axis else "the leftmost mouse")


def test_addition_instruction_states_count():
    assert create_addition_instruction("red cups", 1).startswith("Add one more red cup next to the others")
    assert create_addition_instruction("cup", 2, (0.1, 0.9)).startswith("Add two more cups at the bottom left")
