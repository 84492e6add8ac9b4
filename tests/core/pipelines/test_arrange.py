"""Arranging objects on the demo, and the method `arrange`."""

from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import torch
from disc_scenes import create_disc_mask
from fixtures import draw_scene
from square_world import RecordingBackend, create_cancelling_callback

from count_token.core.editing.compositing import Canvas, LayoutConfig
from count_token.core.image_io.tensors import read_image, to_array, to_tensor
from count_token.core.model_loader import CounterConfig
from count_token.core.pipelines.arrange import Arranger, run_arrange
from count_token.core.pipelines.configs import EditConfig
from count_token.core.pipelines.edit_context import EditContext
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import CountRequest
from count_token.counters.types import CountStatus

DEMO_COUNTER = CounterConfig("demo")
REQUEST = CountRequest(("apples",), (4,))
BOTTOM_ROW_LAYOUT = LayoutConfig("rows", size=0.14, region=np.pad(np.ones((60, 256), np.float32), ((196, 0), (0, 0))))


@pytest.mark.parametrize(("max_strength", "expected"), [(1, "0.75"), (0.55, "0.53"), (0.4, "0.38"), (0.2, "0.15")])
def test_arrange_selects_highest_strength_that_keeps_layout(loader, max_strength, expected):
    other_layout = draw_scene(apple=4)
    result = run_arrange(
        REQUEST,
        loader=loader,
        counter_config=DEMO_COUNTER,
        backend=RecordingBackend(lambda image, strength: image if strength < max_strength else other_layout),
        objects=draw_scene(apple=1),
        canvas=Canvas(256, 256, to_array(draw_scene(apple=0))),
        layout=BOTTOM_ROW_LAYOUT,
    )
    assert result.verified
    assert f"resampled at {expected}" in result.best.description
    assert result.cost == 3


def test_arranger_keeps_detector_when_background_has_objects(loader, monkeypatch):
    monkeypatch.setattr(loader, "load_exemplar_counter", lambda *_: pytest.fail("it would match only the copies"))
    background = draw_scene(apple=0)
    background[..., :190, :] = draw_scene(apple=6)[..., :190, :]
    context = EditContext(loader, loader.load_counter(DEMO_COUNTER, ["apples"]), backend=None, config=EditConfig())
    arranger = Arranger(REQUEST, prompt=None, context=context, allow_exemplar=True)
    cutouts = arranger.extract_user_cutouts(draw_scene(apple=1), object_masks=None)
    collage, _ = arranger.create_layout(cutouts, Canvas(256, 256, to_array(background)), BOTTOM_ROW_LAYOUT)
    assert collage.counts.count > 4
    assert collage.counts.status is CountStatus.FAILED


def arrange_apples(loader, objects, canvas, **options):
    return run_arrange(REQUEST, loader=loader, counter_config=DEMO_COUNTER, objects=objects, canvas=canvas, **options)


def create_sticker(*centers):
    """Return an RGBA image of blue discs, which the demo's counter does not detect."""
    alpha = sum(create_disc_mask(x, y, 20).to_array((0, 0, 200, 100)) for x, y in centers)
    return to_tensor(np.dstack([0 * alpha, 0 * alpha, alpha, alpha]))


def test_arrange_knows_count_of_pasted_objects_without_any_network():
    canvas = Canvas.from_request(320, 240, default_size=0, color="white")
    request = CountRequest(("stickers",), (30,))
    result = run_arrange(request, loader=Mock(spec=[]), objects=create_sticker((50, 50)), canvas=canvas)
    assert result.verified
    assert result.count == len(result.object_masks) == 30


def test_arrange_adds_background_objects_to_pasted_count(loader):
    background = draw_scene(apple=0)
    background[..., :190, :] = draw_scene(apple=6)[..., :190, :]
    (existing,) = loader.load_counter(DEMO_COUNTER, ["apples"]).count_objects(background, ["apples"])
    canvas = Canvas(256, 256, to_array(background))
    result = arrange_apples(loader, create_sticker((50, 50)), canvas, layout=BOTTOM_ROW_LAYOUT)
    assert result.count == 4 + existing.count > 4
    assert result.status is CountStatus.FAILED
    assert "The background already has" in result.summary


def test_arrange_does_not_verify_cutout_with_several_shapes(loader):
    result = arrange_apples(loader, create_sticker((50, 50), (120, 50)), Canvas(256, 256))
    assert result.status is CountStatus.UNVERIFIED
    assert "several objects" in result.summary


def test_arrange_does_not_verify_cutout_with_several_detected_objects(loader):
    alpha = torch.nn.functional.pad(torch.ones(1, 1, 250, 250), (3, 3, 3, 3))
    result = arrange_apples(loader, torch.cat([draw_scene(apple=3), alpha], 1), Canvas(256, 256))
    assert result.status is CountStatus.UNVERIFIED


def test_arrange_does_not_trust_pasted_count_after_resampling(loader):
    backend = RecordingBackend(lambda image, strength: draw_scene(apple=0))
    canvas = Canvas(256, 256, to_array(draw_scene(apple=0)))
    result = arrange_apples(loader, draw_scene(apple=1), canvas, backend=backend, layout=BOTTOM_ROW_LAYOUT)
    assert result.cost == 3
    assert result.best is result.baseline


@pytest.mark.slow
def test_arrange_takes_background_from_object_render_only_without_scene(loader):
    def count_background_renders(text):
        texts = []
        backend = loader.load_backend("demo")
        inpaint_image = backend.inpaint_image
        backend.inpaint_image = lambda text, *args, **options: (
            texts.append(text) or inpaint_image(text, *args, **options)
        )
        prompt = parse_prompt(text)
        options = {"backend": backend, "prompt": prompt, "canvas": Canvas(256, 256), "config": EditConfig(strength=0)}
        run_arrange(CountRequest.from_prompt(prompt), loader=loader, **options)
        return sum("empty scene" in text for text in texts)

    assert count_background_renders("a photo of 3 cats") == 0
    assert count_background_renders("a photo of 3 cats on a beach") == 1


@pytest.mark.slow
def test_arrange_cuts_out_named_object_of_photograph(loader):
    from skimage.data import coffee

    objects = to_tensor(coffee() / np.float32(255))
    canvas = Canvas.from_request(512, 512, default_size=0, color="transparent")
    result = run_arrange(CountRequest(("cups",), (3,)), loader=loader, objects=objects, canvas=canvas)
    assert result.verified
    for mask in result.object_masks:
        height, width = mask.values.shape
        assert height > width  # the saucer is wider than it is high
        assert mask.values[height // 4 : height // 2, width // 4 : -width // 4].min() > 0.99  # the coffee


@pytest.mark.parametrize("stage", ["Drawing", "Laying out"])
def test_arrange_can_be_cancelled_at_every_stage(loader, stage):
    prompt = parse_prompt("a photo of 3 cats")
    with pytest.raises(KeyboardInterrupt):
        run_arrange(
            CountRequest.from_prompt(prompt),
            loader=loader,
            backend=loader.load_backend("demo-base"),
            prompt=prompt,
            canvas=Canvas(256, 256),
            on_progress=create_cancelling_callback(stage),
        )


def test_generate_command_arranges_two_nouns(cli, demo_evaluator):
    options = "--method", "arrange", "--layout", "rows", "--model", "demo-base", "--json"
    exit_status, output, _ = cli("generate", "a cartoon of 9 cats and 5 cups", *options)
    assert exit_status == 0
    assert [target["count"] for target in output["targets"]] == [9, 5]
    assert output["passes"] <= 7
    assert demo_evaluator.evaluate_image(read_image(Path(output["image"]))[0], ["cats", "cups"]).counts == (9, 5)


def test_counts_benchmark_evaluates_arranged_image(cli):
    _, output, _ = cli("bench", "counts", "--model", "demo-base", "--methods", "arrange", "--cases", 1, "--json")
    (row,) = output["rows"]
    assert row["right_count"] == 1
    assert 16 < row["denoiser_calls"] < 48
