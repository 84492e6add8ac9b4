"""Count Sampler's search, on diffusers' schedulers."""

import re
from pathlib import Path

import pytest
import torch
from fixtures import draw_scene
from hypothesis import given, settings
from hypothesis import strategies as st
from square_world import FixedCounterLoader
from stub_counter import StubCounter, create_grid_boxes

from count_token.cli.bench.replay import ReplayBackend
from count_token.core.backends.diffusers_backend import DiffusersBackend
from count_token.core.backends.diffusers_loader import load_pipeline
from count_token.core.errors import DownloadError
from count_token.core.image_io.tensors import read_image, to_pil
from count_token.core.pipelines.configs import CountSamplerConfig
from count_token.core.pipelines.count_sampler import CountSamplerRun, run_count_sampler
from count_token.core.pipelines.sampler_state import CHECK_FRACTIONS, EarlyStopMonitor, get_edit_tolerance
from count_token.core.pipelines.source_counts import parse_prompt_with_source
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import CountRequest
from count_token.core.prompts.rewrite import rewrite_counts
from count_token.core.sampler_config import DIFFUSERS_SCHEDULERS, SamplerConfig
from count_token.counters.types import CountResult, CountStatus, Detections, UnverifiedReason

SMALL_CONFIG = SamplerConfig(width=64, height=64, steps=4, cfg=1.0)
COMMAND = "generate", "a photo of 9 cups", "--method", "sampler", "--model", "demo-base", "--steps", 10, "--cfg", 3


def load_backend(loader, sampler_config=SMALL_CONFIG):
    return loader.load_backend("demo-base", sampler_config, is_count_sampler=True)


def sample_image(backend, text, loader, config=CountSamplerConfig()):
    (result,) = run_count_sampler(backend, parse_prompt(text), loader=loader, config=config)
    return result


@pytest.mark.parametrize(
    ("text", "counts", "expected"),
    [
        ("a photo of seven red apples, 35mm", [4], "a photo of 4 red apples, 35mm"),
        ("(3 Cats:1.2) and 12 dogs", [1, 12], "(1 Cat:1.2) and 12 dogs"),
        ("one mouse beside a dozen eggs", [2, 7], "2 mice beside 7 eggs"),
        ("no dogs, 3 cats", [0, 2], "2 cats"),
        ("a 3x3 grid of icons", [7], "a 3x3 grid of icons"),
        ("a pair of boots", [3], "3 boots"),
        ("3 cats and no dogs on a sofa", [2, 0], "2 cats on a sofa"),
        ("a street without cars, 3 people", [0, 2], "a street, 2 people"),
    ],
)
def test_rewrite_changes_only_numbers(text, counts, expected):
    assert rewrite_counts(parse_prompt(text), counts) == expected


@given(st.lists(st.integers(1, 100), min_size=4, max_size=4), st.sampled_from(["sheep", "red apples", "people"]))
def test_rewritten_prompt_parses_to_new_counts(counts, noun):
    prompt = parse_prompt(f"an oil painting of {counts[0]} {noun} and {counts[1]} cups, 8k")
    assert parse_prompt(rewrite_counts(prompt, counts[2:])).counts == tuple(counts[2:])


@given(st.integers(1, 15), st.lists(st.lists(st.floats(0, 1), max_size=20), min_size=1, max_size=4))
def test_monitor_never_aborts_when_estimates_are_near_or_empty(target_count, scores_by_check):
    monitor = EarlyStopMonitor(CountRequest(("cats",), (target_count,)))
    for raw_scores in scores_by_check:
        scores = torch.tensor(sorted(raw_scores, reverse=True))
        if (scores > 0.9).any():  # then the other objects are visible too, if only with low scores
            scores = torch.cat([scores, torch.zeros(target_count)]).clamp(min=0.11)
        scores[target_count + get_edit_tolerance(target_count) :].clamp_(max=0.49)
        assert not monitor.should_abort([Detections(create_grid_boxes(len(scores), (64, 64)), scores)], 0.6)


@pytest.mark.parametrize(("count", "score", "expected_fraction"), [(12, 0.99, 0.3), (12, 0.6, 0.4), (1, 0.99, 0.6)])
def test_monitor_aborts_later_when_scores_are_low_or_objects_are_missing(count, score, expected_fraction):
    detections = [Detections(create_grid_boxes(count, (64, 64)), torch.full((count,), score))]
    monitor = EarlyStopMonitor(CountRequest(("cats",), (6,)))
    abort_fraction = next(fraction for fraction in CHECK_FRACTIONS if monitor.should_abort(detections, fraction))
    assert abort_fraction == expected_fraction


def test_sampler_never_aborts_baseline(loader):
    counter = StubCounter(5, detection_count=20)
    result = sample_image(load_backend(loader, SamplerConfig()), "5 apples", FixedCounterLoader(counter))
    assert (result.cost, counter.detect_call_count, counter.verify_call_count) == (1, 1, 1)


@settings(max_examples=30)
@given(
    st.builds(
        CountSamplerConfig, st.floats(1, 7), st.booleans(), st.booleans(), st.sampled_from(["on", "off"]), st.booleans()
    ),
    st.lists(st.integers(0, 12), min_size=1, max_size=6),
    st.sampled_from([0, 5, 14]),
)
def test_sampler_obeys_config_for_any_counts(loader, config, counts, detection_count):
    backend = load_backend(loader)
    stub_loader = FixedCounterLoader(StubCounter(*counts, detection_count=detection_count))
    unet_calls = []
    with backend.unet.register_forward_hook(lambda *_: unet_calls.append(1)):
        result = sample_image(backend, "a photo of 5 apples", stub_loader, config)
    assert result.denoiser_calls == len(unet_calls) <= 4 * config.budget
    is_allowed = {
        "retype": config.allow_rewrite,
        "edit": config.allow_edit,
        "arrange": config.arrange == "on",
        "seed": config.allow_new_seeds,
    }
    assert all(is_allowed[strategy] for strategy in result.tried_strategies)
    assert result.verified == (result.count == 5)
    assert 5 in counts or not result.verified
    assert torch.equal(backend.decode_latent(result.best.latent), result.best.image)


@pytest.mark.parametrize(("count", "expected_strategies"), [(1, []), (15, ["edit"])])
def test_sampler_edits_large_error_only_when_half_of_objects_are_present(loader, count, expected_strategies):
    config = CountSamplerConfig(allow_rewrite=False, arrange="off")
    result = sample_image(load_backend(loader), "8 apples", FixedCounterLoader(StubCounter(count)), config)
    assert result.tried_strategies == expected_strategies


def test_sampler_returns_baseline_when_segmenter_download_fails(loader):
    class OfflineLoader(FixedCounterLoader):
        def load_segmenter(self):
            raise DownloadError("Cannot find or download it.")

    counter = StubCounter(6)
    counter.requires_verifier = True
    result = sample_image(load_backend(loader), "5 apples", OfflineLoader(counter))
    assert result.best is result.baseline
    assert "An edit was not possible. Cannot find" in result.notes[0]


@pytest.mark.parametrize("sampler", DIFFUSERS_SCHEDULERS)
def test_backend_render_matches_diffusers_pipeline(sampler):
    pipeline = load_pipeline("demo-base", torch.float32)
    pipeline.scheduler.register_to_config(prediction_type="epsilon")  # which every scheduler supports
    config = SamplerConfig(width=64, height=64, steps=4, cfg=1.5, negative="a sketch", sampler=sampler)
    backend = DiffusersBackend(pipeline, config, model_name="demo-base", is_count_sampler=True)
    latent = backend.sample_latents("7 apples", 5, on_step=lambda *_: True, counter=None)
    pipeline.scheduler = backend._create_scheduler()
    options = {"height": 64, "width": 64, "num_inference_steps": 4, "guidance_scale": 1.5, "output_type": "latent"}
    generator = torch.Generator().manual_seed(5)
    expected = pipeline("7 apples", negative_prompt="a sketch", generator=generator, **options).images
    assert torch.dist(latent, expected) < 1e-4 * expected.norm()


@pytest.mark.parametrize(
    ("text", "config", "expected_strategies"),
    [
        ("a photo of 13 apples", CountSamplerConfig(), ["retype", "edit"]),
        ("a cartoon of 3 cats and 4 cups", CountSamplerConfig(allow_edit=False), ["retype"]),
        ("a painting of 24 birds", CountSamplerConfig(allow_rewrite=False), ["arrange"]),
    ],
)
def test_sampler_strategy_reaches_target_count(loader, demo_evaluator, text, config, expected_strategies):
    result = sample_image(load_backend(loader, SamplerConfig(steps=8, cfg=3.0)), text, loader, config)
    prompt = parse_prompt(text)
    evaluation = demo_evaluator.evaluate_image(result.best.image, prompt.subjects)
    assert result.verified
    assert (evaluation.counts, evaluation.artifact) == (prompt.counts, "")
    assert result.strategies == expected_strategies


def test_generate_command_reaches_target_count(cli, demo_evaluator):
    exit_status, output, _ = cli(*COMMAND, "--negative", "a sketch", "--sampler", "dpmpp_2m", "--json")
    assert exit_status == 0
    assert demo_evaluator.evaluate_image(read_image(Path(output["image"]))[0], ["cups"]).counts == (9,)
    assert output["passes"] == output["denoiser_calls"] / 10
    assert re.fullmatch(r"a photo of [2-8] cups", output["prompt"])


def test_generate_command_returns_baseline_when_all_strategies_are_disabled(cli):
    exit_status, output, _ = cli(*COMMAND, "--without", "retype", "edit", "arrange", "--json")
    assert exit_status == 3
    assert "unverified" in output["image"]
    assert (output["passes"], output["moves"]) == (1, [])


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        (["--cfg", 3], 'use the method "sampler"'),
        (["--without", "edit"], "--without is for"),
        (["--method", "sampler", "--negative", "dogs"], "does nothing at cfg 1"),
        (["--method", "sampler", "--budget", 0], "budget must be"),
        (["--method", "sampler", "--steps", 201], "steps must be"),
        (["--method", "sampler", "--seed", -1], "seed must be"),
    ],
)
def test_generate_command_rejects_invalid_options(cli, arguments, expected_message):
    exit_status, _, stderr = cli("generate", "7 apples", *arguments)
    assert exit_status == 2
    assert expected_message in stderr


def test_counts_benchmark_gives_all_methods_same_steps(cli):
    options = "--model", "demo-base", "--steps", 9, "--cfg", 3, "--cases", 1, "--budget", 2, "--json"
    _, output, _ = cli("bench", "counts", "--methods", "plain", "best-seed", "sampler", *options)
    baseline_row, seed_row, sampler_row = output["rows"]
    assert (baseline_row["denoiser_calls"], seed_row["denoiser_calls"], sampler_row["exact"]) == (9, 18, 1)


def test_stages_benchmark_times_sum_to_total(cli):
    to_pil(draw_scene(apple=4)).save("four.png")
    _, output, _ = cli("bench", "stages", "four.png", "--noun", "apples", "--model", "demo-base", "--json")
    seconds = {row["stage"]: row["seconds"] for row in output["rows"]}
    total = seconds.pop("all but sampling") + seconds["sampling"]
    assert output["is_hit"]
    assert output["renders"] > 1
    assert sum(seconds.values()) == pytest.approx(total, abs=0.05)
    assert min(seconds.values()) >= 0
    assert seconds["careful counts"] > 0


@pytest.mark.parametrize("baseline_count", [7, 9])
def test_unverified_source_count_leaves_baseline_unverified(loader, baseline_count):
    counter = StubCounter(5, baseline_count)
    verify_counts = counter.verify_counts
    counter.count_objects = lambda *args: [verify_counts(*args, [])[0].with_reason(UnverifiedReason.CROWDED)]
    stub_loader = FixedCounterLoader(counter)
    prompt = parse_prompt_with_source("add two apples", 0, "", [draw_scene(apple=5)], loader=stub_loader)
    (result,) = run_count_sampler(load_backend(loader), prompt, loader=stub_loader)
    assert (prompt.counts, result.count) == ((7,), baseline_count)
    assert (result.status, result.tried_strategies) == (CountStatus.UNVERIFIED, [])
    assert "the count of the source image is not verified" in result.summary.splitlines()[0]


@given(st.integers(1, 12), st.lists(st.integers(0, 14), min_size=1, max_size=8), st.booleans())
def test_run_requests_each_text_before_sampling_it(target_count, counts, allow_new_seeds):
    prompt = parse_prompt(f"{target_count} apples")
    encoded_texts = {prompt.text}

    class CheckingBackend(ReplayBackend):
        def sample_latents(self, text, seed, **options):
            assert text in encoded_texts
            return super().sample_latents(text, seed, **options)

    config = CountSamplerConfig(allow_edit=False, arrange="off", allow_new_seeds=allow_new_seeds)
    loader = FixedCounterLoader(StubCounter(*counts))
    run = CountSamplerRun(CheckingBackend(torch.zeros(1, 3, 64, 64), seed=0), prompt, loader=loader, config=config)
    while variants := run.run_until_blocked():
        assert not encoded_texts & set(variants)
        assert [variant.create_text(prompt) for variant in variants.values()] == list(variants)
        encoded_texts.update(variants)
    assert len(run.results) == 1


def test_addition_to_source_without_objects_is_verified(loader):
    counter = StubCounter(2)
    empty_result = CountResult(0, Detections.create_empty(), UnverifiedReason.NOT_DETECTED)
    counter.count_objects = lambda *args: [empty_result]
    stub_loader = FixedCounterLoader(counter)
    prompt = parse_prompt_with_source("add two apples", 0, "", [draw_scene(cat=1)], loader=stub_loader)
    (result,) = run_count_sampler(load_backend(loader), prompt, loader=stub_loader)
    assert (result.count, result.verified) == (2, True)
