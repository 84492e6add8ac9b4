"""The quality check: what it rejects, how edits are chosen by it, and how a failure is reported."""

import json
from pathlib import Path

import numpy as np
import pytest
import torch
from fixtures import draw_scene
from PIL import Image
from square_world import FixedCounterLoader, RecordingBackend, UnreliableCounter, draw_squares

from count_token.cli.bench.replay import ReplayBackend
from count_token.core.editing.patch import Patch, blur_array, crop_array
from count_token.core.editing.planner import Edit, EditConstraints, Instance
from count_token.core.editing.quality import EditQuality
from count_token.core.image_io.tensors import to_pil
from count_token.core.pipelines.configs import CountSamplerConfig, EditConfig
from count_token.core.pipelines.count_sampler import run_count_sampler
from count_token.core.pipelines.edit_context import EditContext
from count_token.core.pipelines.edit_selection import MAX_CANDIDATE_COUNT
from count_token.core.pipelines.fix import run_fix
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import parse_edit_request
from count_token.core.visualization import STATUS_COLORS
from count_token.counters.types import CountStatus

PASS = EditQuality(is_acceptable=True, probability=0.9)
FAIL = EditQuality(is_acceptable=False, probability=0.1)
DISK_RADIUS = 30


@pytest.fixture
def script_qualities(monkeypatch):
    """A function that makes the check return `qualities` in turn, repeating the last. It returns the checked edits."""

    def set_qualities(*qualities):
        edits = []

        def check_quality(context, image, edit, layers, other_masks):
            edits.append(edit)
            return qualities[min(len(edits), len(qualities)) - 1]

        monkeypatch.setattr(EditContext, "check_quality", check_quality)
        return edits

    return set_qualities


def fix_squares(target_count, **options):
    loader = FixedCounterLoader(UnreliableCounter())
    return run_fix(draw_squares(5), parse_edit_request(f"{target_count} apples"), loader=loader, **options)


def is_applied(edit, result):
    return bool(crop_array(result.changed_mask.numpy(), edit.mask.box)[edit.mask.values > 0.5].all())


def create_disk_mask(x, y):
    offsets = np.arange(-DISK_RADIUS, DISK_RADIUS + 1)
    return Patch(np.hypot(*np.meshgrid(offsets, offsets)) <= DISK_RADIUS, x - DISK_RADIUS, y - DISK_RADIUS)


def create_layer(colors, mask):
    return Patch.from_colors(crop_array(colors, mask.box), mask.values, mask.box)


def create_background(texture_amplitude):
    noise = blur_array(np.random.default_rng(0).standard_normal((200, 400)).astype(np.float32), sigma=1)
    return (np.array([0.4, 0.55, 0.3], np.float32) + texture_amplitude * noise[..., None]).clip(0, 1)


def draw_disk(image, mask):
    result = image.copy()
    create_layer(np.broadcast_to(np.float32([0.9, 0.1, 0.1]), image.shape), mask).draw_on(result)
    return result


def draw_striped_post(image, x):
    result = image.copy()
    result[20:180, x - 22 : x + 22] = (np.arange(160) // 8 % 2)[:, None, None] * np.float32([0.9, 0.9, 0.6])
    return result


@pytest.fixture(params=[True, False], ids=["dinov2", "pixels"])
def check_edit(request, loader):
    counter = UnreliableCounter()
    counter.requires_verifier = request.param
    context = EditContext(loader, counter, None, EditConfig())
    return lambda image, edit, other_masks=(): context.check_quality(image, edit, [edit.layer], other_masks)


def create_erasure(mask, fill, margin):
    return Edit(Instance(0, 1, mask, score=1), -1, mask, create_layer(fill, mask.dilate_mask(margin)))


@pytest.mark.parametrize("texture_amplitude", [0, 0.2])
def test_check_passes_erasure_when_it_restores_background(check_edit, texture_amplitude):
    background = create_background(texture_amplitude)
    mask = create_disk_mask(100, 100)
    assert check_edit(draw_disk(background, mask), create_erasure(mask, background, margin=4)).is_acceptable


def test_check_fails_erasure_when_it_smears_another_object(check_edit):
    background = draw_striped_post(create_background(0.2), x=145)
    mask = create_disk_mask(100, 100)
    smear = create_erasure(mask, blur_array(background, sigma=20), margin=25)
    assert not check_edit(draw_disk(background, mask), smear).is_acceptable


def test_check_prefers_copy_on_free_ground_to_one_that_covers_another_object(check_edit):
    source_mask, mask = create_disk_mask(80, 100), create_disk_mask(280, 100)
    image = draw_disk(create_background(0.05), source_mask)
    copy = Edit(Instance(0, 1, source_mask, score=1), 1, mask, create_layer(draw_disk(image, mask), mask))
    free_quality = check_edit(image, copy, [source_mask])
    assert free_quality.is_acceptable
    assert check_edit(draw_striped_post(image, x=280), copy, [source_mask]).probability < free_quality.probability - 0.2


@pytest.mark.parametrize("target_count", [4, 6])
@pytest.mark.parametrize("failure_count", [0, 1])
def test_fix_stops_at_first_candidate_that_passes(script_qualities, target_count, failure_count):
    edits = script_qualities(*[FAIL] * failure_count, PASS)
    result = fix_squares(target_count)
    assert [is_applied(edit, result) for edit in edits] == [False] * failure_count + [True]
    assert (result.verified, result.needs_retouch, result.quality) == (True, False, PASS.probability)


def test_fix_returns_best_candidate_when_all_fail(script_qualities):
    edits = script_qualities(FAIL, EditQuality(is_acceptable=False, probability=0.2), FAIL)
    result = fix_squares(4)
    assert len(edits) == MAX_CANDIDATE_COUNT
    assert [is_applied(edit, result) for edit in edits] == [False, True, False]
    assert (result.count, result.verified, result.needs_retouch, result.quality) == (4, False, True, 0.2)


def test_fix_reports_worst_of_several_edits(script_qualities):
    script_qualities(*[FAIL] * MAX_CANDIDATE_COUNT, PASS)
    result = fix_squares(3)
    assert (result.count, result.needs_retouch, result.quality) == (3, True, FAIL.probability)


def test_fix_erases_marked_object_when_it_fails_check(script_qualities):
    edits = script_qualities(FAIL, PASS)
    result = fix_squares(4, constraints=EditConstraints(erase_priority_ids=(3,)))
    assert [edit.instance.instance_id for edit in edits] == [3]
    assert result.needs_retouch


def test_fix_discards_resampling_when_only_it_fails_check(script_qualities):
    script_qualities(PASS, FAIL, PASS)
    result = fix_squares(6, backend=RecordingBackend())
    assert result.verified
    assert result.cost == 1
    assert torch.equal(result.best.image, fix_squares(6).best.image)


def test_fix_is_verified_when_resampling_repairs_edit(script_qualities):
    script_qualities(*[FAIL] * MAX_CANDIDATE_COUNT, PASS)
    assert fix_squares(6, backend=RecordingBackend()).verified


@pytest.mark.parametrize("quality", [PASS, FAIL])
def test_sampler_accepts_edit_only_if_it_passes(script_qualities, quality):
    script_qualities(quality)
    (result,) = run_count_sampler(
        ReplayBackend(draw_squares(5), seed=0),
        parse_prompt("a photo of 4 apples"),
        loader=FixedCounterLoader(UnreliableCounter()),
        config=CountSamplerConfig(allow_rewrite=False, arrange="off"),
    )
    assert result.verified == quality.is_acceptable
    assert torch.equal(result.best.image, draw_squares(5)) != quality.is_acceptable
    assert ("failed the quality check" in result.summary) != quality.is_acceptable


def test_fix_command_outputs_agree_when_edit_needs_retouch(script_qualities, cli):
    script_qualities(FAIL)
    to_pil(draw_scene(apple=5)).save("apples.png")
    exit_status, data, _ = cli("fix", "apples.png", "--noun", "4 apples", "--detector", "demo", "--json")
    assert (exit_status, data["count"], data["verified"]) == (3, 4, False)
    assert (data["quality"], data["needs_retouch"]) == (FAIL.probability, True)
    assert data["verdict"].startswith("NEEDS RETOUCH")
    assert Path(data["image"]).name.startswith("4_apples_unverified")
    with Image.open(data["image"]) as image, Image.open(data["mask"]) as mask, Image.open(data["sheet"]) as sheet:
        assert json.loads(image.text["count_token"])[0]["verified"] is False
        assert mask.getbbox()
        assert sheet.getpixel((0, 0)) == Image.new("RGB", (1, 1), STATUS_COLORS[CountStatus.UNVERIFIED]).getpixel(
            (0, 0)
        )
