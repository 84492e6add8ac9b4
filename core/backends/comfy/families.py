"""Which models, VAEs and latents Count Token accepts, and each family's native resolution.

The tables name ComfyUI's classes in comfy/supported_models.py. A subclass shares the entry of its base class.
"""

import math
from collections.abc import Mapping
from typing import Any, TypeVar

import comfy.model_sampling
import torch
from torch import Tensor

from ...errors import InvalidInputError
from ..base import get_noise_ratio
from .preview import is_preview_vae

ValueT = TypeVar("ValueT")

DEFAULT_RESOLUTION = 1024
# From ComfyUI's templates, or else from the defaults of the family's latent node.
NATIVE_RESOLUTIONS = {
    "SD15": 512,
    "SD20": 512,
    "QwenImage": 1328,
    "Lens": 1440,
    "Ideogram46": 1440,
    "HiDreamO1": 2048,
    "HunyuanImage21": 2048,
    "MiniMaxH3Image": 2048,
    "SenseNovaU15": 2048,
}
LAYERED_FAMILIES = ("QwenImage", "MingImage")  # their latent's time axis holds layers
_UNSUPPORTED_FAMILIES = {
    "an audio model. Connect an image model": ("StableAudio ACEStep ACEStep15 AceMusicFlash YuE2 MiniMaxMusic3"),
    "a 3D model. Connect an image model": "Hunyuan3Dv2 Direct3DV3 TripoSplat Trellis2",
    "a model for videos or other views of an image, with no text prompt. Use Fix Count on that image": (
        "SVD_img2vid Stable_Zero123"
    ),
    "a model that analyzes images. Connect one that generates them": "LotusD DepthAnything3 RT_DETR_v4 SAM3",
    "an upscaler or refiner, whose input image decides the count. Correct the count before this stage": (
        "SD_X4Upscaler SeedVR2 PiD KandinskyImageSR HunyuanImage21Refiner HunyuanVideo15_SR_Distilled WAN22_RelayVSR"
    ),
    "one stage of Stable Cascade, which needs both for an image. Use Fix Count on the final image, without `model`": (
        "Stable_Cascade_C"
    ),
}
REFUSAL_CAUSES = {name: cause for cause, names in _UNSUPPORTED_FAMILIES.items() for name in names.split()}


def _find_family_entry(table: Mapping[str, ValueT], config_class: type) -> ValueT | None:
    return next((table[cls.__name__] for cls in config_class.__mro__ if cls.__name__ in table), None)


def get_native_resolution(config_class: type) -> int:
    """Return the size of the square image that the family generates best, in pixels."""
    return _find_family_entry(NATIVE_RESOLUTIONS, config_class) or DEFAULT_RESOLUTION


def validate_family(config_class: type) -> None:
    """Reject a family that does not generate a still image from a prompt."""
    if cause := _find_family_entry(REFUSAL_CAUSES, config_class):
        raise InvalidInputError(f"`model` is {config_class.__name__}, {cause}.")


def get_start_sigma(model_sampling: Any, strength: float) -> float:
    """Return the sigma at which the model's input has the noise ratio of `strength`, whatever its schedule's shift.

    A pixel-space model's `noise_scale` is not divided out: it makes up for the noise that averages out over a patch.
    """
    ratio = get_noise_ratio(strength)
    if isinstance(model_sampling, comfy.model_sampling.CONST):  # rectified flow: (1 - sigma) * signal + sigma * noise
        return ratio / (1 + ratio)
    return ratio * float(getattr(model_sampling, "sigma_data", 1))  # signal + sigma * noise


def get_streams(samples: Any) -> list[Tensor]:
    """Return the tensors of a nested latent, or a plain one alone. The first is the image, and the second audio."""
    return list(samples.unbind()) if samples.is_nested else [samples]


def validate_vae(model: Any, vae: Any) -> None:
    """Reject a VAE whose latents have another shape than those of `model`, or that does not give images."""
    if vae is None or vae.first_stage_model is None:
        raise InvalidInputError("`vae` is empty: its file holds no VAE. Load the model's VAE with Load VAE.")
    latent_format = model.get_model_object("latent_format")
    dimensions = latent_format.latent_dimensions
    # A nested format declares the channels of its widest stream.
    empty_latent = latent_format.fix_empty_latent(torch.zeros(1, latent_format.latent_channels, *[1] * dimensions))
    properties = {"latent channels": (vae.latent_channels, get_streams(empty_latent)[0].shape[1])}
    if type(vae.first_stage_model).__module__.startswith("comfy."):  # another extension's VAE may convert the latent
        properties["latent dimensions"] = (vae.latent_dim, dimensions)
        properties["pixels per latent cell"] = (get_cell_size(model, vae), latent_format.spacial_downscale_ratio)
    for name, (actual, expected) in properties.items():
        if actual != expected:
            raise InvalidInputError(
                f"`vae` is from another model family than `model`: it has {actual} {name}, not {expected}. "
                "Connect the model's VAE."
            )
    if (channels := getattr(vae, "conv_out_channels", vae.output_channels)) not in (3, 4):
        raise InvalidInputError(f"`vae` decodes to {channels} channels, not to RGB or RGBA. Connect the model's VAE.")


def get_cell_size(model: Any, vae: Any) -> int:
    """Return the pixels along one latent cell. A tiny VAE may declare another: TAEF2 declares 8, and decodes 16."""
    if is_preview_vae(vae):
        return int(model.get_model_object("latent_format").spacial_downscale_ratio)
    return int(vae.spacial_compression_decode())


def validate_still_latent(model: Any, samples: Tensor) -> None:
    """Reject an image stream that is not [B, C, H, W] or [B, C, 1, H, W]."""
    if samples.ndim < 4:
        raise InvalidInputError(f"`latent_image` has the shape {list(samples.shape)}, which is audio or 3D data.")
    if (frame_count := math.prod(samples.shape[2:-2])) == 1:
        return
    if type(model.model.model_config).__name__ in LAYERED_FAMILIES:
        raise InvalidInputError(
            f"`latent_image` holds {frame_count} layers, and Count Sampler counts in one image. "
            "Correct the count before the image is split into layers, or use Fix Count on one layer."
        )
    raise InvalidInputError(
        f"`latent_image` is a video of {frame_count} latent frames. Count Sampler counts in still images."
    )
