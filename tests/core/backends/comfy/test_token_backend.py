"""ComfyTokenBackend gives the images of the built-in nodes and of DiffusersBackend."""

import logging
from functools import partial

import pytest
import torch
from fixtures import compute_brightness, compute_slopes, render_candidate
from node_runner import (
    apply_random_lora,
    create_blended_candidate,
    load_demo_models,
    open_token_backend,
    run_search,
    sample_with_builtin_nodes,
    save_candidate,
)

from count_token.core.backends.base import Candidate
from count_token.core.errors import GradientUnavailableError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.sampler_config import TOKEN_SAMPLERS

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
LONG_PROMPT = "a photo of 7 apples, " + "very detailed, (sharp:1.2), " * 20


@pytest.mark.parametrize(
    ("text", "steps", "has_lora"),
    [
        ("a photo of 7 apples", 1, False),
        ("a photo of 7 apples", 4, False),
        ("a photo of 7 apples", 1, True),
        ("photo,(7 red apples:1.3),on a table", 1, False),
        ("apples,7 apples,", 1, False),
        (LONG_PROMPT, 1, False),
        ("word " * 70 + "7 big red apples on a table", 1, False),
    ],
)
def test_saved_token_reproduces_image_in_builtin_nodes(demo_models, caplog, text, steps, has_lora):
    model, clip, vae = demo_models
    if has_lora:
        image_without_lora = sample_with_builtin_nodes(model, clip, vae, text)
        model, clip = apply_random_lora(model, clip)
        assert (sample_with_builtin_nodes(model, clip, vae, text) - image_without_lora).abs().max() > 1e-2
    with open_token_backend(model, clip, vae, steps=steps) as backend:
        candidate = create_blended_candidate(backend, text)
        image = render_candidate(backend, candidate)
        with torch.enable_grad():
            assert (render_candidate(backend, candidate) - image).abs().max() < 1e-4
    with caplog.at_level(logging.WARNING):
        token_prompt = save_candidate(candidate, backend.encoder_widths)
        expected = sample_with_builtin_nodes(model, clip, vae, token_prompt, steps=steps)
    assert (image - expected).abs().max() < 1e-4
    assert not caplog.records


@pytest.mark.parametrize("sampler", TOKEN_SAMPLERS)
@pytest.mark.parametrize(
    ("scheduler", "steps", "first_step"), [("sgm_uniform", 4, 0), ("karras", 8, 0), ("simple", 8, 2)]
)
def test_backend_matches_builtin_nodes_when_given_sigmas(scheduler, steps, first_step, sampler):
    import comfy.samplers

    models = load_demo_models("demo-base")
    model_sampling = models[0].get_model_object("model_sampling")
    sigmas = comfy.samplers.calculate_sigmas(model_sampling, scheduler, steps)[first_step:]
    with open_token_backend(*models, sampler=sampler, sigmas=tuple(sigmas.tolist())) as backend:
        candidate = create_blended_candidate(backend)
        image = render_candidate(backend, candidate)
    token_prompt = save_candidate(candidate, backend.encoder_widths)
    assert (image - sample_with_builtin_nodes(*models, token_prompt, sigmas=sigmas, sampler=sampler)).abs().max() < 1e-4
    assert backend.sampler_config.steps == steps - first_step


@pytest.mark.parametrize("text", ["a photo of 7 apples", r"a (photo) of ((7 apples:1.3) \(red\))", LONG_PROMPT])
def test_backend_matches_diffusers_backend(demo_models, loader, text):
    with open_token_backend(*demo_models) as backend:
        reference = loader.load_backend("demo")
        candidate = create_blended_candidate(backend, text)
        assert torch.equal(candidate.vectors[0], create_blended_candidate(reference, text).vectors[0])
        assert (render_candidate(backend, candidate) - render_candidate(reference, candidate)).abs().max() < 1e-4
        *_, gradient = compute_slopes(partial(compute_brightness, backend, candidate), candidate.vectors[0], 5e-5)
        *_, expected = compute_slopes(partial(compute_brightness, reference, candidate), candidate.vectors[0], 5e-5)
    assert torch.dist(gradient, expected) < 1e-3 * expected.norm()


@pytest.fixture
def patched_models(demo_models):
    """The demo with a patch on the UNet's forward pass."""
    model, clip, vae = demo_models
    model = model.clone()
    model.set_model_output_block_patch(lambda h, skip, options: (h, 0.98 * skip.detach()))
    return model, clip, vae


def test_backend_applies_model_patch(demo_models, patched_models):
    with open_token_backend(*patched_models) as backend:
        image = render_candidate(backend, Candidate.from_prompt(backend, parse_prompt("7 apples"), seed=1))
    assert (image - sample_with_builtin_nodes(*patched_models, "7 apples")).abs().max() < 1e-4
    assert (image - sample_with_builtin_nodes(*demo_models, "7 apples")).abs().max() > 1e-3


def test_backend_has_no_gradient_when_model_is_patched(patched_models):
    with open_token_backend(*patched_models) as backend, torch.enable_grad(), pytest.raises(GradientUnavailableError):
        render_candidate(backend, create_blended_candidate(backend))
    assert "only forward passes" in run_search(patched_models).ui["text"][0]
