"""Gradients through ComfyUI's networks are correct, however it stores and moves their weights."""

from functools import partial
from unittest.mock import Mock

import pytest
import torch
from fixtures import compute_brightness, compute_slopes
from node_runner import apply_random_lora, create_blended_candidate, open_token_backend, run_search

from count_token.core.backends.diffusers_backend import DiffusersBackend
from count_token.core.backends.diffusers_loader import load_pipeline
from count_token.core.model_loader import CounterConfig
from count_token.core.sampler_config import SamplerConfig
from count_token.core.search.evaluator import Evaluator
from count_token.core.search.loss import load_loss
from count_token.core.search.trial import Proposal

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]


def compute_vector_slopes(backend):
    candidate = create_blended_candidate(backend)
    return compute_slopes(partial(compute_brightness, backend, candidate), candidate.vectors[0], 5e-5)


def compute_checked_gradient(models, *, tolerance=0.03, use_checkpointing=False, **sampler_config):
    """Return the gradient for the token, after comparing it with a finite difference."""
    with open_token_backend(*models, **sampler_config) as backend:
        backend.use_checkpointing = use_checkpointing
        analytic, numeric, gradient = compute_vector_slopes(backend)
    assert numeric == pytest.approx(analytic, rel=tolerance)
    return gradient


@pytest.fixture
def kl_vaes():
    """One small random AutoencoderKL, which is SDXL's VAE class, for diffusers and for ComfyUI."""
    import comfy.sd
    import diffusers

    with torch.inference_mode(False):
        torch.manual_seed(0)
        blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
        vae = diffusers.AutoencoderKL(block_out_channels=[32] * 4, scaling_factor=0.13025, **blocks)
    shape = {"double_z": True, "z_channels": 4, "resolution": 256, "in_channels": 3, "out_ch": 3, "ch": 32}
    config = {"embed_dim": 4, "ddconfig": shape | {"ch_mult": [1] * 4, "num_res_blocks": 1, "attn_resolutions": []}}
    return vae, comfy.sd.VAE(vae.state_dict(), config={"params": config}, dtype=torch.float32)


@pytest.mark.slow
def test_kl_vae_gradient_matches_diffusers_when_attention_has_no_backward(demo_models, kl_vaes, monkeypatch):
    """ComfyUI's attention is replaced by one with no backward pass, like sage attention."""
    from comfy.ldm.modules import attention
    from comfy.ldm.modules.diffusionmodules.model import pytorch_attention

    diffusers_vae, comfy_vae = kl_vaes
    detached = attention.wrap_attn(lambda *args, **kwargs: attention.attention_pytorch(*args, **kwargs).detach())
    for name in ("optimized_attention", "optimized_attention_masked"):
        monkeypatch.setattr(attention, name, detached)
    monkeypatch.setattr("comfy.clip_model.optimized_attention_for_device", lambda *_, **__: detached)
    comfy_vae.first_stage_model.decoder.mid.attn_1.optimized_attention = lambda *qkv: pytorch_attention(*qkv).detach()
    with torch.inference_mode(False):
        pipeline = load_pipeline("demo", torch.float32)
        pipeline.vae = diffusers_vae
        *_, expected = compute_vector_slopes(DiffusersBackend(pipeline, SamplerConfig(width=128, height=64, steps=1)))
    for use_checkpointing in (False, True):
        gradient = compute_checked_gradient(
            (*demo_models[:2], comfy_vae), tolerance=0.1, use_checkpointing=use_checkpointing, width=128, height=64
        )
        assert torch.dist(gradient, expected) < 1e-3 * expected.norm()


def test_gradient_matches_finite_difference(demo_models):
    model, clip, vae = demo_models
    compute_checked_gradient(demo_models)
    compute_checked_gradient(demo_models, steps=2)
    compute_checked_gradient((*apply_random_lora(model, clip), vae))
    with open_token_backend(*demo_models) as backend:
        candidate = create_blended_candidate(backend)
        slopes = compute_slopes(
            lambda noise: compute_brightness(backend, candidate, noise=noise), candidate.noise, 1e-3
        )
    analytic, numeric, _ = slopes
    assert numeric == pytest.approx(analytic, rel=0.03)


def test_gradient_is_unchanged_when_weights_stream_through_one_buffer(demo_models, monkeypatch):
    import comfy.ops

    expected = compute_checked_gradient(demo_models)
    cast_bias_weight = comfy.ops.cast_bias_weight
    buffer = torch.empty(2**23)

    def stream_weight(*args, **kwargs):
        weight, *other_outputs = cast_bias_weight(*args, **kwargs)
        return buffer[: weight.numel()].view(weight.shape).copy_(weight), *other_outputs

    monkeypatch.setattr(comfy.ops, "cast_bias_weight", stream_weight)
    assert torch.allclose(compute_checked_gradient(demo_models), expected, atol=1e-5 * expected.norm())


def test_gradient_is_correct_when_weights_are_cast_at_every_use(demo_models, monkeypatch):
    """In low-VRAM mode ComfyUI applies a LoRA at each use. It casts fp8 weights in the same way."""
    model, clip = apply_random_lora(*demo_models[:2])
    models = (model, clip, demo_models[2])
    expected = compute_checked_gradient(models)
    model.unpatch_model(torch.device("cpu"))
    model.patch_model(torch.device("cpu"), lowvram_model_memory=1)
    monkeypatch.setattr("comfy.model_management.load_models_gpu", lambda *_, **__: None)
    layers = [module for module in model.model.modules() if isinstance(module, torch.nn.Linear | torch.nn.Conv2d)]
    assert any(layer.weight_function for layer in layers)
    assert torch.dist(compute_checked_gradient(models), expected) < 1e-3 * expected.norm()

    for layer in layers:
        layer.weight = torch.nn.Parameter(layer.weight.to(torch.float8_e4m3fn), requires_grad=False)
        layer.comfy_cast_weights = True
    compute_checked_gradient(models)


def test_gradient_is_restored_when_bypass_lora_is_removed(demo_models):
    import comfy.sd

    model, clip, vae = demo_models
    expected = compute_checked_gradient(demo_models)
    bypassed_model, _ = apply_random_lora(model, None, load_lora=comfy.sd.load_bypass_lora_for_models)
    assert "replaced the forward pass" in run_search((bypassed_model, clip, vae)).ui["text"][0]
    assert torch.allclose(compute_checked_gradient(demo_models), expected, atol=1e-4 * expected.norm())
    assert any("forward" in vars(layer) for layer in model.model.modules())


def test_counter_has_gradient_when_comfyui_has_moved_it(demo_models):
    from count_token.nodes.model_loader import MODEL_LOADER

    network = MODEL_LOADER.load_counter(CounterConfig("demo"), ["apples"]).networks[0]
    network.double().float()  # like a move to the GPU and back, this leaves inference tensors
    assert next(network.parameters()).is_inference()
    assert "No backward pass" not in run_search(demo_models).ui["text"][0]


def test_gradient_is_unchanged_when_memory_runs_out(demo_models, loader, monkeypatch):
    loss = load_loss(loader, None, ["apples"], is_demo=True)

    def compute_gradient(backend, failure_count):
        """The first failure turns on checkpointing, and the second one offloading."""
        outcomes = iter(
            [Mock(side_effect=torch.OutOfMemoryError)] * failure_count + [type(backend).render_with_gradient]
        )
        monkeypatch.setattr(backend, "render_with_gradient", lambda *args, **kw: next(outcomes)(backend, *args, **kw))
        backend.use_checkpointing = False
        candidate = create_blended_candidate(backend)
        evaluator = Evaluator(backend, loss.counter)
        objective = partial(loss.compute_ranking_loss, candidate.prompt, [7])
        trial = evaluator.evaluate_proposal(Proposal(candidate, strategy="", objective=objective))
        assert backend.use_checkpointing == (failure_count > 0)
        assert evaluator.offload_activations == (failure_count > 1)
        return trial.gradient.vector

    with open_token_backend(*demo_models) as comfy_backend:
        for backend in (comfy_backend, DiffusersBackend(load_pipeline("demo", torch.float32), model_name="demo")):
            expected, *gradients = (compute_gradient(backend, failure_count) for failure_count in range(3))
            assert expected.any()
            assert all(torch.equal(gradient, expected) for gradient in gradients)
