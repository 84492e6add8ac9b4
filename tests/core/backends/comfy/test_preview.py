"""Intermediate checks decode as ComfyUI's previewer does."""

import logging
from types import SimpleNamespace

import numpy as np
import pytest
import torch
from fixtures import compute_slopes
from model_families import create_minimax_h3, create_sd15
from node_runner import SamplerInputs, assert_tensors_match, run_node
from safetensors.torch import save_file
from stub_counter import StubCounter

from count_token.core.model_loader import CounterConfig
from count_token.core.sampler_config import SamplerConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]


@pytest.fixture
def decoder_directory(comfy_nodes, tmp_path, monkeypatch):
    """An empty models/vae_approx."""
    folder_paths = comfy_nodes.folder_paths
    monkeypatch.setitem(folder_paths.folder_names_and_paths, "vae_approx", ([str(tmp_path)], {".safetensors"}))
    monkeypatch.setattr(folder_paths, "filename_list_cache", {})
    return tmp_path


def get_latent_format(name):
    from comfy import latent_formats

    return getattr(latent_formats, name)()


def create_decoder_weights(latent_format):
    """Return random weights in ComfyUI's format, whose images have contrast."""
    from comfy.taesd.taehv import TAEHV
    from comfy.taesd.taesd import TAESD

    channels = 24 if latent_format.taesd_decoder_name == "taeh3" else latent_format.latent_channels
    is_video = latent_format.latent_dimensions == 3
    weights = (TAEHV(channels) if is_video else TAESD(latent_channels=channels).taesd_decoder).state_dict()
    generator = torch.Generator().manual_seed(0)
    for weight in weights.values():
        bound = 1.9 * weight[0].numel() ** -0.5 if weight.ndim > 1 else 0.1
        weight.uniform_(-bound, bound, generator=generator)
    [weight for key, weight in weights.items() if key.endswith("bias")][-1].fill_(0.5)
    return weights


def create_estimate(latent_format):
    channels = 24 if latent_format.taesd_decoder_name == "taeh3" else latent_format.latent_channels
    time_axis = [1] * (latent_format.latent_dimensions - 2)
    return torch.randn(1, channels, *time_axis, 2, 3, generator=torch.Generator().manual_seed(1))


def load_decoder(latent_format, vae=None):
    from count_token.core.backends.comfy.preview import load_family_decoder
    from count_token.nodes.model_loader import ComfyModelLoader

    model = SimpleNamespace(get_model_object=lambda name: latent_format)
    vae = vae or SimpleNamespace(first_stage_model=None)
    return load_family_decoder(model, vae, ComfyModelLoader().load_preview_decoder)


def assert_matches_previewer(decoder, latent_format, monkeypatch):
    import latent_preview

    from count_token.core.backends.comfy.preview import decode_estimate

    estimate = create_estimate(latent_format)
    image = decode_estimate(decoder, estimate)
    assert torch.equal(estimate, create_estimate(latent_format))
    assert latent_preview.args.preview_method is latent_preview.LatentPreviewMethod.NoPreviews
    monkeypatch.setattr(latent_preview.args, "preview_method", latent_preview.LatentPreviewMethod.TAESD)
    previewer = latent_preview.get_previewer(estimate.device, latent_format)
    expected = np.asarray(previewer.decode_latent_to_preview(estimate)).astype(int)
    actual = (255 * image[0, :3]).byte().movedim(0, -1).numpy()
    assert actual.shape == expected.shape
    assert np.abs(actual - expected).max() <= 1
    assert expected.std((0, 1)).min() > 5


@pytest.mark.parametrize(
    "format_name",
    ["SD15", "SDXL", "SD3", "Flux", "Flux2", "QwenImage21", "Wan21", "MiniMaxH3AV"]
    + [pytest.param(name, marks=pytest.mark.slow) for name in ("Wan22", "HunyuanVideo", "HunyuanVideo15")],
)
def test_decoder_matches_comfyui_previewer(decoder_directory, monkeypatch, format_name):
    latent_format = get_latent_format(format_name)
    path = decoder_directory / f"{latent_format.taesd_decoder_name}.safetensors"
    save_file(create_decoder_weights(latent_format), path)
    assert_matches_previewer(load_decoder(latent_format), latent_format, monkeypatch)


def test_video_decoder_checks_nested_latent_without_changing_it(decoder_directory):
    save_file(create_decoder_weights(get_latent_format("MiniMaxH3AV")), decoder_directory / "taeh3.safetensors")
    sampler = SamplerInputs(create_minimax_h3(), size=64)
    counter = StubCounter(11, 5, detection_count=5)
    inputs = {"prompt": sampler.prompt, "vae": sampler.vae, "counter": CounterConfig(exemplar_counter=counter)}
    (latent,) = run_node("CountSampler", **sampler.inputs, **inputs, edit=False)["latent"]
    assert counter.detect_call_count == 4  # two renders and two estimates
    expected = sampler.run_ksampler(positive=sampler.encode_positive("a photo of 2 apples"))
    assert_tensors_match(latent["samples"].unbind()[0], expected.unbind()[0])


def test_token_gradient_passes_through_decoder(decoder_directory):
    from count_token.core.backends.comfy.token_backend import ComfyTokenBackend
    from count_token.nodes.model_loader import ComfyModelLoader

    save_file(create_decoder_weights(get_latent_format("SD15")), decoder_directory / "taesd_decoder.safetensors")
    config = SamplerConfig(width=64, height=64)
    backend = ComfyTokenBackend(*create_sd15(), config, ComfyModelLoader().load_preview_decoder)
    assert backend.has_preview_decoder
    with backend.load_models():
        analytic, numeric, _ = compute_slopes(
            lambda latent: backend.decode_sample(latent, use_preview_decoder=True).double().square().mean(),
            create_estimate(get_latent_format("SD15")),
            step=0.01,
        )
    assert analytic == pytest.approx(numeric, rel=0.05)
    assert analytic > 0


def test_pixel_space_estimate_is_image(monkeypatch, comfy_nodes):
    latent_format = get_latent_format("ChromaRadiance")
    (vae,) = comfy_nodes.VAELoader().load_vae("pixel_space")
    assert_matches_previewer(load_decoder(latent_format, vae), latent_format, monkeypatch)


def test_hub_decoder_matches_autoencoder_tiny(tmp_path):
    from diffusers import AutoencoderTiny

    from count_token.core.backends.comfy.preview import decode_estimate, read_decoder

    reference = AutoencoderTiny(latent_channels=16)
    reference.decoder.layers[-1].bias.data.fill_(0.5)
    save_file(reference.state_dict(), tmp_path / "taef1.safetensors")
    estimate = create_estimate(get_latent_format("Flux"))
    image = decode_estimate(read_decoder("taef1", tmp_path / "taef1.safetensors"), estimate)
    assert torch.allclose(image, reference.decode(estimate).sample / 2 + 0.5, atol=1e-5)


@pytest.mark.parametrize("format_name", ["Flux2", "Wan21"])
def test_missing_or_invalid_decoder_only_disables_previews(decoder_directory, caplog, format_name):
    latent_format = get_latent_format(format_name)
    assert load_decoder(latent_format) is None
    weights = {key: torch.zeros(1, 16) for key in ("decoder.1.weight", "decoder.22.bias")}
    save_file(weights, decoder_directory / f"{latent_format.taesd_decoder_name}.safetensors")
    with caplog.at_level(logging.WARNING):
        assert load_decoder(latent_format) is None
    assert "is not a TAESD decoder" in caplog.text
