from dataclasses import replace

import pytest
import torch
from fake_backends import FakeBackend, run_fake_training
from hypothesis import given
from hypothesis import strategies as st

from count_token.core.pipelines.configs import TrainingConfig
from count_token.core.pipelines.token_training import apply_joint_update, apply_quota_update, run_token_training
from count_token.core.prompts.parser import parse_prompt

TRAINING_CONFIG = TrainingConfig(
    parse_prompt("a photo of 9 cats"), ("photo", "sketch", "cartoon"), budget=60, train_style_token=False
)
# The gradients of the losses (x - c)^2 / 2.
META_TRAIN_GRADIENTS = [lambda x: x - 1.0, lambda x: x - 3.0]


def get_held_out_gradient(x):
    return x - 10.0


@given(start=st.floats(-5, 5), rate=st.floats(0.01, 0.2))
def test_quota_update_corrects_adapted_value_on_quadratics(start, rate):
    phi = torch.tensor(start, dtype=torch.float64)
    adapted = 2 + (start - 2) * (1 - 2 * rate)  # 2 is the optimum of the meta-train losses
    updated = apply_quota_update(phi, META_TRAIN_GRADIENTS, get_held_out_gradient, rate)
    assert updated.item() == pytest.approx(adapted - rate * (adapted - 10))


@given(start=st.floats(-5, 5), rate=st.floats(0.01, 0.2))
def test_joint_update_sums_gradients_on_quadratics(start, rate):
    phi = torch.tensor(start, dtype=torch.float64)
    updated = apply_joint_update(phi, META_TRAIN_GRADIENTS, get_held_out_gradient, rate)
    assert updated.item() == pytest.approx(start - rate * (2 * (start - 2) + start - 10))


def test_training_varies_held_out_style_between_rounds():
    texts = []

    class RecordingBackend(FakeBackend):
        def render_with_gradient(self, candidate, **options):
            texts.append(candidate.prompt.text)
            return super().render_with_gradient(candidate, **options)

    run_fake_training(RecordingBackend(), replace(TRAINING_CONFIG, budget=160))
    rounds = [texts[index : index + 3] for index in range(0, len(texts), 3)]
    assert all(len(set(round_texts)) == 3 for round_texts in rounds)
    assert len({round_texts[-1] for round_texts in rounds}) == 3


@given(budget=st.integers(45, 200), fault=st.sampled_from(["", "no backward", "NaN scores"]))
def test_training_stays_within_budget(budget, fault):
    (token,), events = run_fake_training(FakeBackend(fault=fault), replace(TRAINING_CONFIG, budget=budget))
    assert len(events) == token.result["renders"] <= budget
    assert token.vectors[0].isfinite().all()


def test_training_resumes_to_same_tokens_when_cancelled(tmp_path):
    def cancel_training(event):
        if event.used_budget == 100:
            raise KeyboardInterrupt

    def train_set(backend, cache_directory=tmp_path, **options):
        return run_fake_training(backend, TRAINING_CONFIG, counts=[4, 5], cache_directory=cache_directory, **options)[0]

    uninterrupted_backend, cancelled_backend, resumed_backend = (FakeBackend() for _ in range(3))
    expected_tokens = train_set(uninterrupted_backend, cache_directory=tmp_path / "separate")
    with pytest.raises(KeyboardInterrupt):
        train_set(cancelled_backend, on_progress=cancel_training)
    other_model_tokens = train_set(FakeBackend("oscillates"))
    for expected, resumed in zip(expected_tokens, train_set(resumed_backend), strict=True):
        assert torch.equal(resumed.vectors[0], expected.vectors[0])
        assert resumed.format_description() == expected.format_description()
    # Each run takes one pass for the cache's signature.
    assert cancelled_backend.pass_count + resumed_backend.pass_count == uninterrupted_backend.pass_count + 1
    (uncached_token,), _ = run_fake_training(FakeBackend("oscillates"), TRAINING_CONFIG, counts=[4])
    assert torch.equal(other_model_tokens[0].vectors[0], uncached_token.vectors[0])


@pytest.mark.slow
def test_training_halves_error_on_unseen_demo_seeds(loader):
    prompt = parse_prompt("a photo of 12 apples")
    config = TrainingConfig(prompt, styles=("photo", "painting", "cartoon"), nouns=("apples", "cups"), budget=80)
    (token,), _ = run_token_training(loader.load_backend("demo", is_token_search=True), config, loader=loader)
    assert token.result["mae"] < token.result["plain_mae"] / 2
    assert token.format_prompt("SC") == "a photo embedding:S of embedding:C apples"
