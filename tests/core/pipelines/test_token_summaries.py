"""The summaries, advice and charts of token search and training."""

from dataclasses import replace

import cv2
import pytest
from fake_backends import FakeBackend, run_fake_search
from fixtures import create_token

from count_token.core.pipelines.configs import TokenSearchConfig
from count_token.core.pipelines.token_search import run_token_search
from count_token.core.prompts.parser import parse_prompt
from count_token.core.results import ProgressEvent
from count_token.core.sampler_config import SamplerConfig
from count_token.core.search.reporting import format_count_history, format_event, format_reuse_instructions
from count_token.core.visualization import draw_training_chart


def run_demo_search(loader, text, sampler_config=SamplerConfig(), **config_fields):
    backend = loader.load_backend("demo", sampler_config, is_token_search=True)
    return run_token_search(backend, parse_prompt(text), loader=loader, config=TokenSearchConfig(**config_fields))


def create_event(count, target_count):
    return ProgressEvent("train", counts=(count,), target_counts=(target_count,), used_budget=1, total_budget=9)


@pytest.mark.parametrize(
    ("config_fields", "expected_advice"),
    [
        ({}, "Try allowing new seeds, a larger budget, or another seed."),
        ({"allow_new_seeds": True}, "Try a larger budget, or another seed."),
        ({"method": "paper"}, "Try the exact method, or another seed."),
    ],
)
def test_advice_omits_enabled_options(config_fields, expected_advice):
    lines = run_fake_search(FakeBackend("constant"), "one cat", budget=2, **config_fields).summary.splitlines()
    assert lines[0].startswith("MISS: counted ")
    assert lines[0].endswith(" cats, not 1 cat.")
    assert lines[-1] == expected_advice


def test_advice_names_noun_when_it_is_never_detected():
    lines = run_fake_search(FakeBackend("empty"), "9 cats", budget=20).summary.splitlines()
    assert lines[0] == "MISS: counted 0 cats, not 9 cats."
    assert lines[-1].startswith("The counter saw no cats in any")


def test_search_stops_early_when_count_is_unreachable(loader):
    result = run_demo_search(loader, "a photo of 60 apples")
    assert result.cost < 50
    assert not result.verified
    assert result.summary.endswith("No image had near 60 apples that the counter could tell apart. Ask for fewer.")


def test_summary_states_caveat_when_groups_are_summed(loader, demo_evaluator):
    result = run_demo_search(loader, "a photo of 3 large apples and 3 small apples, 8k")
    assert demo_evaluator.evaluate_image(result.best.image, ["apples"]).counts == (6,)
    assert result.summary.startswith("Verified: 6 apples.")
    assert "3 + 3 apples is not checked" in result.summary
    assert "Not taken as counts: 8k." in result.summary


@pytest.mark.parametrize("seed", [0, *(pytest.param(seed, marks=pytest.mark.slow) for seed in (1, 2))])
def test_zero_target_is_verified_only_when_noun_is_absent(loader, demo_evaluator, seed):
    result = run_demo_search(loader, "a photo of 3 cats and no dogs", seed=seed, budget=30)
    assert not result.verified or demo_evaluator.evaluate_image(result.best.image, ["cats", "dogs"]).counts == (3, 0)
    assert bool(result.best.counts.counts[1]) == result.summary.endswith("Leave them out of the prompt.")


def test_verified_image_has_no_partial_object_at_double_resolution(loader):
    result = run_demo_search(loader, "a photo of 7 apples", SamplerConfig(width=512, height=512), seed=4, budget=25)
    red, green, _ = result.best.image[0].cpu()
    _, _, components, _ = cv2.connectedComponentsWithStats((red - green > 0.22).byte().numpy())  # the sand has 0.15
    assert result.verified
    assert (components[1:, cv2.CC_STAT_AREA] > 100).sum() == 7


def test_token_is_failure_when_no_better_than_baseline():
    sampler_config = SamplerConfig(width=64, height=64, steps=1, sigmas=(1.0, 0.0))
    token = create_token(sampler_config=sampler_config, result={"mae": 2.0, "plain_mae": 2.0})
    assert token.is_failure
    assert "any seed" not in format_reuse_instructions(token, "")
    assert not replace(token, result={"mae": 1.9, "plain_mae": 2.0}).is_failure


def test_training_chart_labels_every_token():
    def draw_chart_bytes(second_count):  # the losses are equal, so only a label can differ
        events = [create_event(count + 1, count) for count in (3, 3, second_count, second_count)]
        return draw_training_chart(events).tobytes()

    assert draw_chart_bytes(8) == draw_chart_bytes(8) != draw_chart_bytes(12)


def test_progress_text_distinguishes_count_from_target():
    events = [create_event(count, 8) for count in (10, 10, 8)]
    assert format_event(events[0]) == "train: counted 10, target 8"
    assert format_count_history(events) == "10 → 8, target 8"
