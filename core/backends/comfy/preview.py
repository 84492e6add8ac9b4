"""ComfyUI's preview decoders, with the scaling of its previewer (latent_preview.py), whatever the preview setting."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import comfy.sd
import torch
from comfy.pixel_space_convert import PixelspaceConversionVAE
from comfy.taesd.taehv import TAEHV
from comfy.taesd.taesd import TAESD
from latent_preview import VIDEO_TAES
from torch import Tensor, nn

from ...errors import ModelLoadError
from ...weights import read_weights
from ..taesd import convert_diffusers_weights

# A network of ComfyUI's TAESD, or a VAE that is as cheap: a tiny autoencoder, or the pixel-space identity.
PreviewDecoder = Any
DecoderLoader = Callable[[str], PreviewDecoder | None]  # `ModelLoader.load_preview_decoder`


def read_decoder(name: str, path: Path) -> PreviewDecoder:
    """Load the decoder `name`, such as "taef2" or "taeh3", from a file in ComfyUI's or diffusers' format."""
    weights = read_weights(path, "TAESD decoder")
    try:
        if name in VIDEO_TAES:
            return _create_video_decoder(weights)
        weights = convert_diffusers_weights(weights, "decoder") or weights
        channels = weights["1.weight"].shape[1]
        decoder = TAESD(latent_channels=4 * channels if name == "taef2" else channels).taesd_decoder  # 2 x 2 patches
        decoder.load_state_dict(weights)
    except (KeyError, RuntimeError) as error:
        raise ModelLoadError(f"{path} is not a TAESD decoder: its weights do not match those of {name}.") from error
    return decoder.eval().requires_grad_(False)


def _create_video_decoder(weights: dict[str, Tensor]) -> Any:
    """ComfyUI's VAE selects the variant and its scaling. It accepts missing weights, which raise KeyError here."""
    vae = comfy.sd.VAE(dict(weights))
    if not isinstance(vae.first_stage_model, TAEHV):
        raise KeyError("decoder")
    if missing_keys := vae.first_stage_model.decoder.state_dict(prefix="decoder.").keys() - weights.keys():
        raise KeyError(min(missing_keys))
    return vae


def is_preview_vae(vae: Any) -> bool:
    """Return whether `vae` is as cheap as a preview decoder."""
    return isinstance(vae.first_stage_model, (TAESD, TAEHV, PixelspaceConversionVAE))


def load_family_decoder(model: Any, vae: Any, load_decoder: DecoderLoader) -> PreviewDecoder | None:
    """Return `vae` if it is cheap, and else the preview decoder of the model's latent format, if that is available."""
    if is_preview_vae(vae):
        return vae
    name = model.get_model_object("latent_format").taesd_decoder_name
    return load_decoder(name.removesuffix("_decoder")) if name else None


def decode_estimate(decoder: PreviewDecoder, estimate: Tensor) -> Tensor:
    """Decode a latent in the model's scale to a float32 image [1, 3 or 4, H, W] in 0..1, on the latent's device.

    The decoder must be loaded. `VAE.decode` is not called, since it would load models in mid-sampling.
    """
    if isinstance(decoder, nn.Module):
        image = decoder(estimate.to(next(decoder.parameters())).contiguous(memory_format=torch.channels_last))
    else:
        network = decoder.first_stage_model
        latent = estimate.to(decoder.device, decoder.vae_dtype, copy=True)  # `process_output` works in place
        if isinstance(network, TAESD):  # its `decode` expects the scale of LATENT
            image = network.taesd_decoder(latent)
        else:
            image = decoder.process_output(network.decode(latent))
    return (image[:, :, 0] if image.ndim == 5 else image).to(estimate.device, torch.float32).clamp(0, 1)
