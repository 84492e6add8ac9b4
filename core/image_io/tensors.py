"""Converts between files, Pillow images, arrays and the package's image layout: float32 [1, C, H, W] in [0, 1]."""

import io
import json
import math
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, PngImagePlugin
from torch import Tensor

from ..errors import InvalidInputError
from .color_profiles import read_color_profile
from .decoding import decode_8_bit, open_image, validate_image_size

Array = np.ndarray  # float32 in [0, 1]: an image [H, W, C], a mask [H, W] or a premultiplied RGBA layer [H, W, 4]
_MAX_COUNTING_PIXELS = 3000 * 3000  # no detector uses a higher resolution, even with tiles


def to_rgb(image: Tensor) -> Tensor:
    """Validate `image` [H, W] or [H, W, 1 to 4] in [0, 1], and composite it over white as [1, 3, H, W]."""
    image = (image[..., None] if image.ndim == 2 else image).float()
    if image.ndim != 3 or not 1 <= image.shape[-1] <= 4:
        raise InvalidInputError(f"`image` must be [H, W, C] with 1 to 4 channels, got shape {list(image.shape)}.")
    validate_image_size("The image", width=image.shape[1], height=image.shape[0])
    if not all(extremum.isfinite() for extremum in image.aminmax()):  # NaN propagates, and no mask is allocated
        raise InvalidInputError("The image holds NaN or infinite values.")
    if image.shape[-1] in (2, 4):
        image = 1 - image[..., -1:] + image[..., -1:] * image[..., :-1]
    return image.expand(-1, -1, 3).clamp(0, 1).permute(2, 0, 1)[None]


def flatten_alpha(image: Tensor) -> Tensor:
    """Return RGBA `image` [1, 4, H, W] composited over white, and an RGB image as it is."""
    return to_rgb(image[0].movedim(0, -1)) if image.shape[1] == 4 else image


def has_transparency(image: Tensor) -> bool:
    """Return whether `image` [1, 3 or 4, H, W] has a pixel that is more transparent than opaque."""
    return bool((image[:, 3:] < 0.5).any())


def to_tensor(image: Array) -> Tensor:
    """Return `image` [H, W, C] as a view [1, C, H, W]."""
    return torch.from_numpy(image).permute(2, 0, 1)[None]


def to_array(image: Tensor) -> Array:
    """Return a CPU `image` [1, C, H, W] as a contiguous array [H, W, C], without a copy if its strides allow."""
    return image[0].permute(1, 2, 0).contiguous().numpy()


def from_pil(image: Image.Image) -> Tensor:
    """Convert an L, LA, RGB or RGBA `image` to [1, 3, H, W], composited over white."""
    return to_rgb(torch.from_numpy(np.array(image)) / 255)


def to_pil(image: Tensor) -> Image.Image:
    """Convert `image` [1, 1 to 4, H, W] to mode L, LA, RGB or RGBA."""
    return Image.fromarray((255 * image[0].detach().permute(1, 2, 0)).round_().byte().squeeze(2).cpu().numpy())


def get_reduction_factor(height: int, width: int) -> int:
    """Return the factor by which an image is reduced for counting."""
    return math.ceil(math.sqrt(height * width / _MAX_COUNTING_PIXELS))


def read_image(source: Path | Image.Image) -> tuple[Tensor, int]:
    """Return `source` as an upright sRGB image [1, 3, H, W], and the factor by which it was reduced for counting."""
    with open_image(source) as file:
        profile = read_color_profile(file)
        image = decode_8_bit(file)
        factor = get_reduction_factor(image.height, image.width)
        image = profile.to_srgb(image.reduce(factor))
    return from_pil(image), factor


def encode_png(image: Image.Image, **metadata: Any) -> bytes:
    """Encode `image` with each `metadata` value as a JSON text chunk, as ComfyUI does."""
    buffer = io.BytesIO()
    info = PngImagePlugin.PngInfo()
    for key, value in metadata.items():
        info.add_text(key, json.dumps(value))
    image.save(buffer, "PNG", pnginfo=info)
    return buffer.getvalue()


def resize_image(images: Tensor, size: tuple[int, int], mode: str = "bilinear", antialias: bool = True) -> Tensor:
    """Resize `images` [B, C, H, W] to `size` (height, width). It is differentiable on every device."""
    if images.shape[-2:] == size:
        return images
    source = images.cpu() if antialias and images.is_mps else images  # MPS lacks antialiasing and its backward pass
    return F.interpolate(source, size, mode=mode, antialias=antialias).to(images.device)


def shrink_image(images: Tensor, max_size: int) -> Tensor:
    """Downscale `images` [B, C, H, W] so that neither H nor W exceeds `max_size`."""
    height, width = images.shape[-2:]
    scale = min(1.0, max_size / max(height, width))
    return resize_image(images, (max(1, round(height * scale)), max(1, round(width * scale))))
