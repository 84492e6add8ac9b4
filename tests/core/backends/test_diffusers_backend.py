"""DiffusersBackend against diffusers' pipelines and against finite differences."""

import diffusers
import pytest
import torch
import transformers
from fixtures import compute_brightness, compute_slopes, render_candidate

from count_token import demo
from count_token.core.backends import taesd
from count_token.core.backends.base import Candidate
from count_token.core.backends.diffusers_backend import DiffusersBackend
from count_token.core.backends.diffusers_loader import load_pipeline
from count_token.core.errors import ModelLoadError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.sampler_config import TURBO_TIMESTEPS, SamplerConfig
from count_token.core.search.evaluator import ScaledBackward
from count_token.core.search.number_line import NumberLine

PROMPT = parse_prompt("a photo of 12 apples")
WEIGHTS_FILE = "diffusion_pytorch_model.safetensors"


@pytest.mark.parametrize(("model", "steps", "tolerance"), [("demo", 1, 1e-4), ("demo-base", 8, 1e-3)])
def test_demo_matches_sdxl_pipeline(model, steps, tolerance):
    pipeline = load_pipeline(model, torch.float32)
    pipeline.scheduler.set_timesteps(steps)
    sigmas = pipeline.scheduler.sigmas
    backend = DiffusersBackend(pipeline, SamplerConfig(sampler="euler", sigmas=tuple(sigmas.tolist())))
    candidate = Candidate.from_prompt(backend, PROMPT, seed=5)
    latents = candidate.noise * (1 + sigmas[0] ** 2).sqrt() / pipeline.scheduler.init_noise_sigma
    expected = pipeline(PROMPT.text, num_inference_steps=steps, guidance_scale=0, latents=latents, output_type="pt")
    assert (render_candidate(backend, candidate) - expected.images).abs().max() < tolerance


def create_random_sd_pipeline(text_width, prediction_type):
    torch.manual_seed(0)
    unet_blocks = {"down_block_types": ["CrossAttnDownBlock2D"], "up_block_types": ["CrossAttnUpBlock2D"]}
    vae_blocks = {"down_block_types": ["DownEncoderBlock2D"] * 4, "up_block_types": ["UpDecoderBlock2D"] * 4}
    text_config = transformers.CLIPTextConfig(hidden_size=text_width, num_hidden_layers=1, intermediate_size=8)
    betas = {"beta_start": 0.00085, "beta_end": 0.012, "beta_schedule": "scaled_linear"}
    return diffusers.StableDiffusionPipeline(
        vae=diffusers.AutoencoderKL(block_out_channels=[32] * 4, **vae_blocks),
        text_encoder=transformers.CLIPTextModel(text_config),
        tokenizer=transformers.CLIPTokenizer.from_pretrained(demo.MODEL_DIRECTORY / "tokenizer"),
        unet=diffusers.UNet2DConditionModel(
            sample_size=8, block_out_channels=[32], layers_per_block=1, cross_attention_dim=text_width, **unet_blocks
        ),
        scheduler=diffusers.EulerAncestralDiscreteScheduler(
            prediction_type=prediction_type, timestep_spacing="leading", **betas
        ),
        safety_checker=None,
        feature_extractor=None,
        requires_safety_checker=False,
    )


@pytest.mark.parametrize(
    ("encoder_key", "text_width", "prediction_type", "steps"),
    [("clip_l", 768, "epsilon", 1), ("clip_l", 768, "epsilon", 4), ("clip_h", 1024, "v_prediction", 2)],
)
def test_backend_matches_sd_pipeline(tmp_path, encoder_key, text_width, prediction_type, steps):
    pipeline = create_random_sd_pipeline(text_width, prediction_type)
    pipeline.save_pretrained(tmp_path)
    backend = DiffusersBackend(load_pipeline(str(tmp_path), torch.float32), SamplerConfig(steps=steps))
    assert backend.encoder_widths == {encoder_key: text_width}

    def set_turbo_timesteps(*_, **__):
        pipeline.scheduler.timesteps = torch.tensor(TURBO_TIMESTEPS[:steps]).float()
        pipeline.scheduler.sigmas = torch.tensor(backend.sampler_config.sigmas)
        pipeline.scheduler._step_index = None

    pipeline.scheduler.set_timesteps = set_turbo_timesteps
    candidate = Candidate.from_prompt(backend, PROMPT, seed=5)
    noise = {"latents": candidate.noise, "generator": torch.Generator().manual_seed(6)}
    expected = pipeline(PROMPT.text, num_inference_steps=steps, guidance_scale=0, output_type="pt", **noise)
    assert (render_candidate(backend, candidate) - expected.images).abs().max() < 1e-4


@pytest.mark.parametrize("steps", [1, 2])
def test_gradient_matches_finite_difference(steps):
    backend = DiffusersBackend(load_pipeline("demo", torch.float32), SamplerConfig(steps=steps))
    candidate = Candidate.from_prompt(backend, PROMPT, seed=1)

    def compute_vector_slopes():
        return compute_slopes(lambda v: compute_brightness(backend, candidate, vector=v), candidate.vectors[0], 5e-5)

    analytic, numeric, gradient = compute_vector_slopes()
    assert numeric == pytest.approx(analytic, rel=0.03)
    assert all(columns.any() for columns in gradient.split([32, 64], dim=1))
    analytic, numeric, _ = compute_slopes(
        lambda n: compute_brightness(backend, candidate, noise=n), candidate.noise, 1e-3
    )
    assert numeric == pytest.approx(analytic, rel=0.03)

    backend.use_checkpointing = True
    _, _, checkpointed_gradient = compute_vector_slopes()
    assert backend.unet.is_gradient_checkpointing
    assert torch.allclose(checkpointed_gradient, gradient, atol=1e-5 * gradient.norm())


@pytest.mark.parametrize("loss_scale", [1e-12, 1.0, 1e12])
def test_scaled_backward_keeps_float16_gradient(loss_scale):
    torch.manual_seed(0)
    weight = 3000 * torch.rand(8, 512)
    x = torch.zeros(8, requires_grad=True)
    image = (x.half() @ weight.half()).float()
    (gradient,) = ScaledBackward()(loss_scale * image.sum(), image, [x])
    assert torch.allclose(gradient, loss_scale * weight.sum(1), rtol=0.01, atol=0)


def test_preview_decoder_matches_autoencoder_tiny(tmp_path):
    reference = diffusers.AutoencoderTiny()
    reference.decoder.layers[-1].bias.data.fill_(0.5)
    reference.save_pretrained(tmp_path)
    decoder = taesd.load_decoder("taesdxl", tmp_path / WEIGHTS_FILE)
    latent = torch.randn(1, 4, 4, 6)
    assert torch.allclose(taesd.decode_latents(decoder, latent), reference.decode(latent).sample / 2 + 0.5, atol=1e-5)


def test_load_decoder_rejects_other_architecture():
    with pytest.raises(ModelLoadError, match="not a TAESD decoder"):
        taesd.load_decoder("taesdxl", demo.MODEL_DIRECTORY / "vae" / WEIGHTS_FILE)


def test_number_words_are_single_tokens_in_clip_vocabulary(loader):
    backend = loader.load_backend("demo")
    number_line = NumberLine(backend)
    numbers = [0.25, 7, 12.5, 24]
    assert len(number_line.word_vectors) == 27
    assert torch.allclose(number_line.get_vector(100), backend.embed_text("hundred"))
    assert [round(number_line.find_number(number_line.get_vector(number)), 3) for number in numbers] == numbers
