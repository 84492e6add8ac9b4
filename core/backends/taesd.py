"""Downloads TAESD's preview decoders (Bohan 2023), and runs them on diffusers. ComfyUI's are in comfy/preview.py."""

import logging
import time
from collections import OrderedDict
from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor, nn

from ..downloads import download_file
from ..errors import InvalidInputError, ModelLoadError
from ..weights import read_weights

LATENT_CHANNELS = {"taesd": 4, "taesdxl": 4, "taesd3": 16, "taef1": 16}  # by the name of each decoder that downloads
MAX_FAST_FAILURE_SECONDS = 2.0  # a download that fails sooner is retried on every run
RETRY_INTERVAL_SECONDS = 600.0  # after a slower failure, which would stall every run while offline
_retry_times: dict[str, float] = {}  # by decoder name, on the monotonic clock


def is_tiny_vae(vae: nn.Module) -> bool:
    """Return whether a VAE of diffusers is itself a TAESD."""
    return type(vae).__name__ == "AutoencoderTiny"


def create_decoder(channels: int = 4) -> nn.Module:
    """Return an AutoencoderTiny's decoder, under that model's keys. It maps a latent in the UNet's scale to -1..1."""
    from diffusers import AutoencoderTiny

    with torch.device("meta"):
        return nn.Sequential(OrderedDict(decoder=AutoencoderTiny(latent_channels=channels).decoder))


def convert_diffusers_weights(weights: Mapping[str, Tensor], part: str) -> dict[str, Tensor]:
    """Return the "encoder" or "decoder" `part` of an AutoencoderTiny under TAESD's keys."""
    offset = 1 if part == "decoder" else 0  # TAESD's clamp is a layer
    entries = ((key.split(".", 3), tensor) for key, tensor in weights.items() if key.startswith(f"{part}.layers."))
    return {f"{int(index) + offset}.{suffix}": tensor for (_, _, index, suffix), tensor in entries}


def download_decoder(name: str) -> Path | None:
    """Return the weights of `name` from the hub, or None if it has none, or the download fails or is not due."""
    start_time = time.monotonic()
    if name not in LATENT_CHANNELS or start_time < _retry_times.get(name, start_time):
        return None
    try:
        file_name = "diffusion_pytorch_model.safetensors"
        return download_file(f"madebyollin/{name}", file_name, manual_directory="models/vae_approx")
    except InvalidInputError as error:
        logging.info("Count Token: no %s, so only finished images are counted (%s)", name, error.__cause__)
        end_time = time.monotonic()
        if end_time - start_time > MAX_FAST_FAILURE_SECONDS:
            _retry_times[name] = end_time + RETRY_INTERVAL_SECONDS
        return None


def load_decoder(name: str, path: Path) -> nn.Module:
    """Load the decoder `name` of LATENT_CHANNELS from an AutoencoderTiny's file."""
    weights = read_weights(path, "TAESD decoder")
    decoder = create_decoder(channels=LATENT_CHANNELS[name])
    try:
        decoder.load_state_dict({key: weights[key] for key in decoder.state_dict()}, assign=True)
    except (KeyError, RuntimeError) as error:
        raise ModelLoadError(f"{path} is not a TAESD decoder: its weights do not match those of {name}.") from error
    return decoder.float().eval().requires_grad_(False)


def decode_latents(decoder: nn.Module, latents: Tensor) -> Tensor:
    """Return the float32 images [B, 3, H, W] in 0..1, on the device of `decoder`."""
    weight = next(decoder.parameters())
    images = decoder(latents.to(weight).contiguous(memory_format=torch.channels_last))
    return (images.float() / 2 + 0.5).clamp(0, 1)
