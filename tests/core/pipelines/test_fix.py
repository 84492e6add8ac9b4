"""Fixing a count on the demo, and the `fix` command."""

import json
from functools import partial
from pathlib import Path

import cv2
import numpy as np
import pytest
import torch
from fixtures import draw_scene
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image, ImageCms
from square_world import (
    STUB_REASON,
    FixedCounterLoader,
    RecordingBackend,
    UnreliableCounter,
    create_cancelling_callback,
    draw_squares,
    find_squares,
)

from count_token.core.editing.planner import EditConstraints
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import read_image, to_array, to_pil, to_tensor
from count_token.core.model_loader import CounterConfig
from count_token.core.pipelines.fix import run_fix
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import parse_edit_request

DEMO_COUNTER = CounterConfig("demo")


def run_demo_fix(image, text, backend=None, *, loader, **options):
    request = parse_edit_request(text)
    return run_fix(image, request, loader=loader, counter_config=DEMO_COUNTER, backend=backend, **options)


@pytest.fixture
def fix_image(loader):
    return partial(run_demo_fix, loader=loader)


@settings(max_examples=8)
@given(st.integers(256, 700), st.floats(0.8, 1.25), st.sampled_from([-2, -1, 1, 3]), st.booleans(), st.booleans())
def test_fix_changes_only_colors_inside_mask(fix_image, width, aspect_ratio, count_change, has_alpha, has_backend):
    source = cv2.resize(to_array(draw_scene(apple=5)), (width, round(width * aspect_ratio)))
    if has_alpha:
        source = np.dstack([source, np.broadcast_to(np.linspace(0.9, 1, width, dtype=np.float32), source.shape[:2])])
    backend = RecordingBackend() if has_backend else None
    result = fix_image(to_tensor(source.copy()), f"{5 + count_change} apples", backend)
    edited = to_array(result.best.image)
    is_unchanged = result.changed_mask.numpy() == 0
    assert result.count == 5 + count_change
    assert 0 < result.changed_mask.mean() < 0.3
    assert np.array_equal(edited[is_unchanged], source[is_unchanged])
    assert np.array_equal(edited[..., 3:], source[..., 3:])


@pytest.mark.parametrize("target_count", [3, 6])
def test_fix_edits_alpha_when_background_is_transparent(fix_image, target_count):
    image = draw_scene(apple=4)
    alpha = ((image - draw_scene(apple=0)).abs().amax(1, keepdim=True) > 0.25).float()
    result = fix_image(torch.cat([image * alpha, alpha], 1), f"{target_count} apples")
    assert float(result.best.image[:, 3].sum() / alpha.sum()) == pytest.approx(target_count / 4, rel=0.2)


def test_fix_inpaints_at_backend_resolution_when_image_is_large(fix_image):
    backend = RecordingBackend()
    image = to_tensor(cv2.resize(to_array(draw_scene(apple=5)), (4096, 4096)))
    result = fix_image(image, "4 apples", backend)
    assert result.verified
    assert set(backend.sizes) == {(256, 256)}
    assert not ((to_array(result.best.image) != to_array(image)).any(2) & (result.changed_mask.numpy() == 0)).any()


def test_fix_uses_one_render_per_prompt(fix_image, demo_evaluator):
    backend = RecordingBackend()
    prompt = parse_prompt("a photo of 2 apples and 4 cats")
    result = fix_image(draw_scene(apple=5, cat=2), "2 apples and 4 cats", backend, prompt=prompt)
    assert result.verified
    assert demo_evaluator.evaluate_image(result.best.image, ["apples", "cats"]).counts == (2, 4)
    erasure_text, addition_text = backend.texts
    assert "apple" not in erasure_text
    assert addition_text == prompt.text


@pytest.mark.parametrize(("target_count", "expected_strengths"), [(4, [0.45]), (6, [0.45, 0.27])])
def test_fix_backs_off_resampling_when_it_undoes_edit(fix_image, target_count, expected_strengths):
    source = draw_scene(apple=5)
    backend = RecordingBackend(lambda image, strength: source if strength > 0.3 else image)
    assert fix_image(source, f"{target_count} apples", backend).verified
    assert backend.strengths == pytest.approx(expected_strengths)


def test_fix_discards_resampling_when_it_draws_shape_in_erased_region(fix_image):
    stripes = (torch.arange(256) // 12 % 2)[:, None] * 0.15
    result = fix_image(draw_scene(apple=5), "4 apples", RecordingBackend(lambda image, _: image - stripes))
    assert result.verified
    assert torch.equal(result.best.image, fix_image(draw_scene(apple=5), "4 apples").best.image)


def test_fix_discards_resampling_when_backend_returns_nan(fix_image):
    result = fix_image(draw_scene(apple=5), "6 apples", RecordingBackend(lambda image, _: image * torch.nan))
    assert result.verified
    assert result.best.image.isfinite().all()
    assert "not resampled" in result.best.description


@pytest.mark.parametrize(("target_count", "expected_verified"), [(5, False), (3, True)])
def test_fix_verifies_only_erasure_when_baseline_is_unverified(loader, monkeypatch, target_count, expected_verified):
    counter = loader.load_counter(DEMO_COUNTER, ["apples"])
    count_objects = counter.count_objects

    def count_with_unverified_baseline(image, nouns):
        (result,) = count_objects(image, nouns)
        return [result.with_reason(STUB_REASON) if result.count == 4 else result]

    monkeypatch.setattr(counter, "count_objects", count_with_unverified_baseline)
    result = run_demo_fix(draw_scene(apple=4), f"{target_count} apples", loader=FixedCounterLoader(counter))
    assert (result.count, result.verified) == (target_count, expected_verified)


@pytest.mark.parametrize(
    ("scene", "expected_headline"),
    [({"apple": 7}, "Verified"), ({"apple": 6, "partial_strength": 0.45}, "NOT VERIFIED")],
)
def test_fix_keeps_image_when_count_may_be_right(fix_image, scene, expected_headline):
    image = draw_scene(**scene)
    backend = RecordingBackend()
    result = fix_image(image, "7 apples", backend)
    assert torch.equal(result.best.image, draw_scene(**scene))
    assert not result.changed_mask.any()
    assert not backend.texts
    assert result.verified == (expected_headline == "Verified")
    assert result.summary.startswith(expected_headline)


@pytest.mark.parametrize(
    ("count", "target_count", "mask_value", "expected_reason"),
    [(45, 20, 0, "overlap densely"), (0, 2, 0, "cannot detect"), (5, 3, 1, "`keep` mask"), (5, 6, 1, "no room")],
)
def test_fix_keeps_image_when_edit_is_impossible(fix_image, count, target_count, mask_value, expected_reason):
    constraints = EditConstraints(protected_mask=np.full((256, 256), mask_value, np.float32))
    result = fix_image(draw_scene(apple=count), f"{target_count} apples", constraints=constraints)
    assert torch.equal(result.best.image, draw_scene(apple=count))
    assert not result.changed_mask.any()
    assert not result.verified
    assert result.summary.startswith("MISS" if count else "NOT VERIFIED")
    assert expected_reason in result.summary


@pytest.mark.parametrize("stage", ["Counting", "Cutting out", "Erasing", "Placing", "Resampling"])
def test_fix_can_be_cancelled_at_every_stage(fix_image, stage):
    on_progress = create_cancelling_callback(stage)
    with pytest.raises(KeyboardInterrupt):
        fix_image(draw_scene(apple=3, cat=2), "2 apples and 3 cats", RecordingBackend(), on_progress=on_progress)


def test_fix_rejects_counter_without_boxes(loader):
    with pytest.raises(InvalidInputError, match="CLIP-Count alone has no boxes"):
        run_fix(draw_scene(apple=3), parse_edit_request("2 apples"), loader=loader, counter_config=CounterConfig(None))


def test_fix_command_preserves_source_file_data(cli, demo_evaluator):
    source = to_pil(draw_scene(cup=6)).convert("RGBA")
    source.putpixel((0, 0), (1, 2, 3, 0))
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    source.save("six cups.png", icc_profile=profile)
    exit_status, output, _ = cli(
        "fix", "six cups.png", "--noun", "cups", "--count", 4, "--model", "demo-base", "--json"
    )
    assert (exit_status, output["before"], output["count"], output["verified"], output["passes"]) == (0, 6, 4, True, 1)
    saved = Image.open(output["image"])
    is_unchanged = np.asarray(Image.open(output["mask"])) == 0
    assert is_unchanged[0, 0]
    assert np.array_equal(np.asarray(saved)[is_unchanged], np.asarray(source)[is_unchanged])
    assert saved.info["icc_profile"] == profile
    assert json.loads(saved.info["count_token"])[0]["verified"]
    assert demo_evaluator.evaluate_image(read_image(Path(output["image"]))[0], ["cups"]).counts == (4,)


def test_fix_command_reports_unverified_when_noun_is_not_detected(cli):
    to_pil(draw_scene(cup=6)).save("cups.png")
    exit_status, stdout, _ = cli("fix", "cups.png", "--noun", "2 cats", "--detector", "demo")
    assert exit_status == 3
    assert stdout.startswith("NOT VERIFIED")
    assert "2_cats_unverified_00001.png" in stdout


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--count 3", "Say what to count"),
        ("--noun cups", "Say how many"),
        ("--noun cups --count 101", "from 0 to 100"),
        ("--noun cups --count 3 --erase x", "not a whole number"),
        ("--noun cups --count 3 --prompt cups", "Add --model"),
        ("--noun cups --count 3", "Cannot read the image"),
    ],
)
def test_fix_command_rejects_invalid_input(cli, arguments, expected_message):
    exit_status, _, stderr = cli("fix", "missing.png", *arguments.split())
    assert exit_status == 2
    assert expected_message in stderr


def test_fix_benchmark_evaluates_edited_images(cli):
    Path("set").mkdir()
    for name, count in (("correct", 3), ("mislabeled", 4)):
        to_pil(draw_scene(dog=count)).save(f"set/{name}.png")
    Path("set/labels.csv").write_text("file,noun,count\ncorrect.png,dogs,3\nmislabeled.png,dogs,1\n")
    _, output, _ = cli("bench", "fix", "set", "--model", "demo", "--json")
    assert [(row["edits"], row["right_count"]) for row in output["rows"]] == [(6, 1), (4, 1), (2, 1), (2, 1)]


def test_fix_accepts_any_noun_on_demo_backend_when_counter_is_given(fix_image, loader):
    result = fix_image(draw_scene(dog=2), "2 puppies", loader.load_backend("demo"))
    assert result.count == 2


def fix_squares(image, target_count, **constraints):
    loader = FixedCounterLoader(UnreliableCounter())
    request = parse_edit_request(f"{target_count} apples")
    return run_fix(image, request, loader=loader, constraints=EditConstraints(**constraints))


@pytest.mark.parametrize(
    ("target_count", "erase_priority_ids", "expected_note"),
    [(4, (1, 2), "Marked, but not erased: no. 2."), (6, (3,), "not erased: no. 3."), (5, (2,), "marked is not erased")],
)
def test_fix_names_marked_objects_that_stay(target_count, erase_priority_ids, expected_note):
    result = fix_squares(draw_squares(5), target_count, erase_priority_ids=erase_priority_ids)
    assert result.count == target_count
    assert expected_note in result.summary


@pytest.mark.parametrize(("is_on_object", "expected_text"), [(True, "Erased no. 3."), (False, "touch no counted")])
def test_fix_follows_click(is_on_object, expected_text):
    x, y = find_squares(draw_squares(5), "apple")[2, :2].int() + 2 if is_on_object else (90, 90)
    marks = np.zeros((96, 96), np.float32)
    marks[y, x] = 1
    assert expected_text in fix_squares(draw_squares(5), 4, erase_priority_mask=marks).summary


@pytest.mark.parametrize("is_mirrored", [False, True])
def test_fix_extends_image_only_when_allowed(is_mirrored):
    image = draw_squares(2)[..., 25:41, 5:39]
    image = image.flip(-1) if is_mirrored else image
    refusal = fix_squares(image, 4)
    assert torch.equal(refusal.best.image, image)
    assert "allow `extend`" in refusal.summary
    result = fix_squares(image, 4, can_extend=True)
    left, right = result.best.margins
    assert (bool(left), bool(right)) == (is_mirrored, not is_mirrored)
    assert len(find_squares(result.best.image, "apple")) == result.count == 4
    is_unchanged = result.changed_mask == 0
    padded = torch.nn.functional.pad(image, (left, right), value=-1)
    assert is_unchanged.any()
    assert torch.equal(result.best.image[..., is_unchanged], padded[..., is_unchanged])
