"""The acceptance rule, in Count Sampler and in Fix Count."""

import json
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fixtures import draw_scene
from hypothesis import example, given, settings
from hypothesis import strategies as st
from PIL import Image
from square_world import (
    IMAGE_SIZE,
    STUB_REASON,
    FixedCounterLoader,
    UnreliableBackend,
    UnreliableCounter,
    create_detections,
    draw_squares,
    find_squares,
)
from stub_counter import create_grid_boxes

from count_token.cli.bench.replay import ReplayBackend
from count_token.core.editing.planner import EditConstraints
from count_token.core.image_io.tensors import read_image, to_pil
from count_token.core.model_loader import ModelLoader
from count_token.core.pipelines.configs import CountSamplerConfig
from count_token.core.pipelines.count_sampler import run_count_sampler
from count_token.core.pipelines.fix import run_fix
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import parse_edit_request
from count_token.core.reporting import create_metadata
from count_token.core.visualization import STATUS_COLORS
from count_token.counters.color_filter import ColorFilterCounter
from count_token.counters.types import Assessment, CountResult, CountStatus, Detections, UnverifiedReason, assess_count

NOT_DETECTED = UnverifiedReason.NOT_DETECTED


class TransformingCounter(UnreliableCounter):
    """Returns `transform_result(image, result)` in place of each correct result."""

    def __init__(self, transform_result):
        super().__init__()
        self.transform_result = transform_result

    def verify_counts(self, image, nouns, detections):
        (result,) = super().verify_counts(image, nouns, detections)
        return [self.transform_result(image, result)]


def create_overriding_counter(fields_by_count):
    """Return a counter that replaces the fields of its result for the given counts."""
    return TransformingCounter(lambda image, result: replace(result, **fields_by_count.get(result.count, {})))


def create_count_result(count, reason=None, **fields):
    detections = create_detections(create_grid_boxes(count, (IMAGE_SIZE, IMAGE_SIZE)))
    return replace(CountResult.from_detections(detections, reason), **fields)


def sample_image(text, backend, counter=None, **config_fields):
    loader = FixedCounterLoader(counter or UnreliableCounter())
    config = CountSamplerConfig(**config_fields)
    (result,) = run_count_sampler(backend, parse_prompt(text), loader=loader, config=config)
    return result


def fix_image(image, text, counter, **options):
    return run_fix(image, parse_edit_request(text), loader=FixedCounterLoader(counter), **options)


@pytest.mark.parametrize(
    ("result", "target_count", "expected"),
    [
        (create_count_result(5), 5, Assessment.PROBABLY_RIGHT),
        (create_count_result(5), 4, Assessment.CERTAINLY_WRONG),
        (create_count_result(5, error_probabilities={1: 0.07}), 6, Assessment.CERTAINLY_WRONG),
        (create_count_result(5, STUB_REASON, error_probabilities={1: 0.3}), 6, Assessment.PROBABLY_RIGHT),
        (create_count_result(5, STUB_REASON, error_probabilities={1: 0.3}), 4, Assessment.CERTAINLY_WRONG),
        (create_count_result(5, STUB_REASON, error_probabilities={-1: 0.02}), 4, Assessment.PROBABLY_WRONG),
        (create_count_result(5, STUB_REASON, error_probabilities={-1: 0.001}), 4, Assessment.CERTAINLY_WRONG),
        (create_count_result(8, STUB_REASON).with_range(7, 8), 7, Assessment.PROBABLY_RIGHT),
        (create_count_result(8, STUB_REASON).with_range(7, 8), 6, Assessment.PROBABLY_WRONG),
        (create_count_result(8, STUB_REASON).with_range(7, 8), 5, Assessment.CERTAINLY_WRONG),
        (create_count_result(16, STUB_REASON, is_occluded=True).with_estimated_range(), 18, Assessment.PROBABLY_RIGHT),
        (create_count_result(16, STUB_REASON, is_occluded=True).with_estimated_range(), 40, Assessment.PROBABLY_WRONG),
        (create_count_result(0, NOT_DETECTED), 3, Assessment.UNCOUNTABLE),
        (create_count_result(0, NOT_DETECTED), 0, Assessment.PROBABLY_RIGHT),
        (create_count_result(0), 3, Assessment.CERTAINLY_WRONG),
        (create_count_result(5, label="cat"), 4, Assessment.UNCOUNTABLE),
    ],
)
def test_assessment_follows_plausible_range(result, target_count, expected):
    assert assess_count(result, target_count) is expected


@settings(max_examples=150)
@given(st.integers(2, 7), st.integers(-3, 3), st.booleans(), st.sampled_from([0, 0.3, 0.6]), st.integers(0, 2**32))
@example(target=2, error=2, has_dog=True, error_rate=0.6, seed=143)  # two resamplings give the planner one image
def test_sampler_obeys_rule_when_counter_is_unreliable(cli, monkeypatch, target, error, has_dog, error_rate, seed):
    baseline = draw_squares(max(0, target + error), has_dog)
    counter = UnreliableCounter(error_rate, seed)
    monkeypatch.setattr(ModelLoader, "load_counter", lambda *_, **__: counter)
    monkeypatch.setattr(ModelLoader, "load_backend", lambda *_, **__: UnreliableBackend(baseline, target, seed))
    text = f"{target} apples and a dog" if has_dog else f"a photo of {target} apples"
    exit_status, output, _ = cli("generate", text, "--method", "sampler", "--new-seeds", "--budget", 5, "--json")

    image, _ = read_image(Path(output["image"]))
    (before,) = counter.count_objects(baseline, ["apples"])
    (after,) = counter.count_objects(image, ["apples"])
    is_verified = output["verified"]
    passes_verification = after.count == target and not after.reason
    # A copy inherits the unverified reason of its source, so only the baseline must be verified whenever it passes.
    assert is_verified == passes_verification if torch.equal(image, baseline) else is_verified <= passes_verification
    if before.count == 0 or before.min_count <= target <= before.max_count:
        assert torch.equal(image, baseline)
        assert output["passes"] == 1
    elif not torch.equal(image, baseline):
        assert after.count == target
        assert is_verified or not 2 * before.min_count <= target + before.count <= 2 * before.max_count
        assert len(find_squares(image, "dog")) >= has_dog

    (metadata,) = json.loads(Image.open(output["image"]).info["count_token"])
    banner_color = "#{:02x}{:02x}{:02x}".format(*Image.open(output["sheet"]).getpixel((0, 0)))
    claims = {
        "exit status": {0: True, 3: False}[exit_status],
        "file name": "unverified" not in Path(output["image"]).name,
        "metadata": metadata["verified"],
        "metadata name": "unverified" not in metadata["name"],
        "text": output["verdict"].startswith("Verified"),
        "color": banner_color == STATUS_COLORS[CountStatus.VERIFIED],
    }
    assert claims == dict.fromkeys(claims, is_verified)


@pytest.mark.parametrize(
    ("fields", "expected_text"),
    [
        (
            {"reason": STUB_REASON, "error_probabilities": {1: 0.3}},
            f"5 apples, but there may be 6 apples: {STUB_REASON.value}",
        ),
        ({"label": "fruit"}, "cannot tell apples from other fruit"),
        ({"count": 0, "detections": Detections.create_empty(), "reason": NOT_DETECTED}, NOT_DETECTED.value),
    ],
)
def test_baseline_is_kept_unverified_when_it_may_be_right(fields, expected_text):
    image = draw_squares(5)
    counter = create_overriding_counter({5: fields})
    sampler_result = sample_image("6 apples", ReplayBackend(image, 0), counter)
    assert sampler_result.cost == 1
    for result in (sampler_result, fix_image(image, "6 apples", counter)):
        assert torch.equal(result.best.image, image)
        assert result.status is CountStatus.UNVERIFIED
        assert result.summary.startswith("NOT VERIFIED")
        assert expected_text in result.summary


def test_fix_is_unverified_when_wider_class_is_counted():
    result = fix_image(draw_squares(4), "4 apples", create_overriding_counter({4: {"label": "fruit"}}))
    assert not result.verified
    assert create_metadata(result)["name"] == "4_apples_unverified"


@pytest.mark.parametrize(("probability", "expected_count"), [(0.001, 4), (0.02, 6)])
def test_unverified_edit_is_accepted_only_when_baseline_is_certainly_wrong(probability, expected_count):
    fields_by_count = {6: {"reason": STUB_REASON, "error_probabilities": {-2: probability}}, 4: {"reason": STUB_REASON}}
    counter = create_overriding_counter(fields_by_count)
    backend = ReplayBackend(draw_squares(6), 0)
    sampler_result = sample_image("4 apples", backend, counter, arrange="off", allow_rewrite=False)
    for result in (sampler_result, fix_image(draw_squares(6), "4 apples", counter)):
        assert len(find_squares(result.best.image, "apple")) == result.count == expected_count
        assert not result.verified


def test_fix_overrides_plausible_range_when_object_is_marked():
    counter = create_overriding_counter({5: {"reason": STUB_REASON, "error_probabilities": {-1: 0.3}}})
    assert fix_image(draw_squares(5), "4 apples", counter).count == 5
    result = fix_image(draw_squares(5), "4 apples", counter, constraints=EditConstraints(erase_priority_ids=(2,)))
    assert "Erased no. 2." in result.best.description


def test_fix_adds_no_extra_copy_when_every_copy_hides_an_object():
    def hide_first_object(image, result):
        is_visible = torch.ones(result.count, dtype=torch.bool)
        is_visible[0] = result.count <= 3
        return result.filter_objects(is_visible).with_reason(STUB_REASON)

    result = fix_image(draw_squares(3), "4 apples", TransformingCounter(hide_first_object))
    assert len(find_squares(result.best.image, "apple")) <= 4
    assert not result.verified


def test_fix_relocates_copy_when_it_hides_an_object():
    edited_images = []

    def hide_object_in_first_edit(image, result):
        if result.count > 3:
            edited_images.append(image)
        is_hidden = result.count > 3 and torch.equal(image, edited_images[0])
        is_first = (result.detections.boxes == create_grid_boxes(1, (IMAGE_SIZE, IMAGE_SIZE)).round()).all(1)
        return result.filter_objects(~(is_first & is_hidden)).with_reason(STUB_REASON)

    result = fix_image(draw_squares(3), "4 apples", TransformingCounter(hide_object_in_first_edit))
    assert len(find_squares(result.best.image, "apple")) == result.count == 4
    assert not torch.equal(result.best.image, edited_images[0])


@pytest.mark.parametrize("green_indices", [(0, 1), (1, 3), (3, 4)])
def test_sampler_erases_objects_of_wrong_color(green_indices):
    image = draw_squares(5)
    boxes = create_grid_boxes(5, (IMAGE_SIZE, IMAGE_SIZE)).round().int()
    for left, top, right, bottom in boxes[list(green_indices)].tolist():
        image[0, :, top:bottom, left:right] = torch.tensor([0.0, 1, 0])[:, None, None]

    class AnyColorCounter(UnreliableCounter):
        def detect_objects(self, image, nouns):
            red, green, blue = image.unbind(1)
            return super().detect_objects(torch.stack([red.maximum(green), red.minimum(green), blue], 1), nouns)

    result = sample_image("3 red apples", ReplayBackend(image, 0), ColorFilterCounter(AnyColorCounter()))
    assert result.verified
    assert f"Erased no. {green_indices[0] + 1}, {green_indices[1] + 1}." in result.best.description


def test_sampler_only_rewrites_when_fewer_than_half_are_present():
    result = sample_image("5 apples", ReplayBackend(draw_squares(1), 0), arrange="off")
    assert set(result.tried_strategies) == {"retype"}


def test_sampler_stops_rewriting_when_model_ignores_count():
    counter = create_overriding_counter({4: {"reason": STUB_REASON}})
    result = sample_image("4 apples", ReplayBackend(draw_squares(6), 0), counter, arrange="off", budget=20)
    assert result.tried_strategies == ["edit", "retype", "retype"]
    assert "Tried: plain (6) → edit (4) → retype" in result.summary


@pytest.mark.parametrize(("text", "expected"), [("a photo of 5 apples", True), ("a woman holding 5 apples", False)])
def test_sampler_arranges_only_when_prompt_is_objects_in_scene(text, expected):
    result = sample_image(text, ReplayBackend(draw_squares(3), 0), allow_edit=False, allow_rewrite=False)
    assert ("arrange" in result.tried_strategies) == expected


def test_generate_command_does_not_arrange_when_prompt_has_other_objects(cli, monkeypatch):
    backend = ReplayBackend(draw_scene(apple=3), 0)
    backend.is_demo = True
    monkeypatch.setattr(ModelLoader, "load_backend", lambda *_, **__: backend)
    _, output, _ = cli("generate", "a bowl of 5 apples", "--method", "sampler", "--without", "edit", "retype", "--json")
    assert (output["moves"], output["passes"]) == ([], 1)


@pytest.mark.parametrize("has_dog", [True, False])
def test_sampler_accepts_render_only_when_other_object_is_kept(has_dog):
    backend = UnreliableBackend(draw_squares(3, has_dog=True), target_count=5, seed=0)
    backend.draw_random_image = lambda: draw_squares(5, has_dog)
    result = sample_image("5 apples next to a dog", backend, allow_edit=False)
    assert result.verified == has_dog
    assert ("it lost the dog" in result.summary) != has_dog


def test_fix_rejects_edit_when_it_erases_other_object():
    def count_dog_as_apple(image, result):
        boxes = torch.cat([find_squares(image, "dog"), find_squares(image, "apple")])
        return CountResult.from_detections(create_detections(boxes))

    image = draw_squares(3, has_dog=True)
    counter = TransformingCounter(count_dog_as_apple)
    constraints = EditConstraints(erase_priority_ids=(1,))
    result = fix_image(image, "3 apples", counter, constraints=constraints, prompt=parse_prompt("3 apples and a dog"))
    assert torch.equal(result.best.image, image)
    assert "it lost the dog" in result.failure_reason


def test_sampler_returns_baseline_when_strategy_runs_out_of_memory():
    def raise_out_of_memory(*_, **__):
        raise torch.OutOfMemoryError

    backend = ReplayBackend(draw_squares(4), 0)
    backend.inpaint_image = raise_out_of_memory
    result = sample_image("5 apples", backend)
    assert torch.equal(result.best.image, draw_squares(4))
    assert "ran out of memory" in result.summary


def test_replay_benchmark_scores_results_by_label_plus_edits(cli):
    Path("images").mkdir()
    to_pil(draw_scene(dog=3)).save("images/three.png")
    rows = [
        "file,noun,requested,count,clear",
        "three.png,dogs,3,3,1",  # correct, and kept
        "three.png,dogs,4,3,1",  # corrected
        "three.png,dogs,2,4,1",  # by the label the counter overlooked one, so erasing one is not enough
        "three.png,dogs,5,3,0",
        "three.png,violins,5,3,1",
    ]
    Path("images/labels.csv").write_text("\n".join(rows))
    exit_status, output, _ = cli("bench", "replay", "images", "--detector", "demo", "--json")
    keys = "subset", "cases", "unchanged", "verified", "false_verified", "right", "attempted"
    assert [tuple(row[key] for key in keys) for row in output["rows"]] == [
        ("correct", 1, 1, 1, 0, 1, 0),
        ("incorrect", 2, 0, 1, 0.5, 0.5, 1),
    ]
    assert (exit_status, output["skipped"], output["rows"][0]["renders"]) == (0, 2, 1)
    assert len(list(Path(output["directory"]).glob("*.sheet.png"))) == 2


def test_replay_benchmark_fails_when_requested_column_is_missing(cli):
    Path("labels.csv").write_text("file,noun,count\nthree.png,dogs,3\n")
    exit_status, _, stderr = cli("bench", "replay", ".")
    assert exit_status == 2
    assert "requested" in stderr
