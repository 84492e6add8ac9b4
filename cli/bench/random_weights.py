"""Full-size networks with random weights. Time and memory do not depend on the weights' values."""

import math
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from ...core.backends import diffusers_loader, taesd
from ...core.device import get_best_device, get_half_dtype
from ...core.sampler_config import SamplerConfig

if TYPE_CHECKING:
    from ...core.backends.diffusers_backend import DiffusersBackend

MAX_RANDOM_VALUES = 1_000_003  # per tensor; prime, and repeated, since billions would take longer than the benchmark


def create_random_weight(name: str, shape: torch.Size, generator: torch.Generator) -> torch.Tensor:
    """Return values that keep every activation finite, in half precision too."""
    if len(shape) < 2:
        return torch.ones(shape) if name.endswith("weight") else torch.zeros(shape)
    bound = 0.035 if name.endswith("_embedding.weight") else shape[1:].numel() ** -0.5
    values = torch.empty(min(shape.numel(), MAX_RANDOM_VALUES)).uniform_(-bound, bound, generator=generator)
    return values.repeat(math.ceil(shape.numel() / len(values)))[: shape.numel()].view(shape)


def randomize_weights(network: nn.Module, dtype: torch.dtype) -> Any:
    """Assign random weights to `network`, which may be on the meta device."""
    generator = torch.Generator().manual_seed(0)
    weights = {
        name: create_random_weight(name, parameter.shape, generator).to(dtype, copy=True)
        for name, parameter in network.named_parameters()
    }
    network.load_state_dict(weights, strict=False, assign=True)
    return network.eval().requires_grad_(False)


def create_random_pipeline(dtype: torch.dtype) -> Any:
    """Return a diffusers pipeline of SDXL-Turbo's architecture."""
    from accelerate import init_empty_weights
    from diffusers import AutoencoderKL, StableDiffusionXLPipeline, UNet2DConditionModel
    from transformers import CLIPTextConfig, CLIPTextModel, CLIPTextModelWithProjection

    with init_empty_weights():
        networks = {
            "unet": UNet2DConditionModel.from_config(diffusers_loader.SDXL_UNET_CONFIG),
            "vae": AutoencoderKL.from_config(diffusers_loader.SDXL_VAE_CONFIG),
            "text_encoder": CLIPTextModel(CLIPTextConfig.from_dict(diffusers_loader.CLIP_L_CONFIG)),
            "text_encoder_2": CLIPTextModelWithProjection(CLIPTextConfig.from_dict(diffusers_loader.CLIP_G_CONFIG)),
        }
    with TemporaryDirectory() as directory:
        diffusers_loader.write_sdxl_configs(Path(directory))
        components = {name: randomize_weights(network, dtype) for name, network in networks.items()}
        return StableDiffusionXLPipeline.from_pretrained(directory, **components)


def create_random_backend(
    config: SamplerConfig, dtype: torch.dtype | None = None, **options: Any
) -> "DiffusersBackend":
    """Return SDXL with TAESDXL, set up as by `ModelLoader.load_backend`, whose keyword arguments `options` are."""
    from ...core.backends.diffusers_backend import DiffusersBackend

    device = get_best_device()
    pipeline = create_random_pipeline(dtype or get_half_dtype(device))
    preview_decoder = randomize_weights(taesd.create_decoder(), torch.float32)
    diffusers_loader.move_pipeline_to_device(pipeline, preview_decoder, device)
    return DiffusersBackend(pipeline, config, preview_decoder=preview_decoder, **options)
