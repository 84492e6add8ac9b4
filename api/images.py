"""Converts the images that the API accepts. Reading a file to edit imports no torch."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

import numpy as np
from PIL import Image

from ..core.errors import InvalidInputError
from ..core.image_io.decoding import decode_8_bit, open_image
from ..core.image_io.source_image import FloatArray, SourceImage, read_source_image

if TYPE_CHECKING:
    from torch import Tensor

ImageInput: TypeAlias = "str | PathLike[str] | Image.Image | np.ndarray | Tensor"
MAX_CHANNELS = 4
RANGE_TOLERANCE = 0.01  # resampling filters overshoot 0..1 slightly


@dataclass(frozen=True)
class CountingImage:
    pixels: "Tensor"  # upright sRGB [1, 3, H, W], reduced by `reduction_factor`
    reduction_factor: int
    width: int  # this and `height` are of the upright image before the reduction
    height: int


def load_counting_image(image: "ImageInput | CountingImage") -> CountingImage:
    """Decode `image` for the counter, unless it is decoded already."""
    from ..core.image_io.tensors import read_image

    if isinstance(image, CountingImage):
        return image
    if not isinstance(image, str | PathLike | Image.Image):
        pixels = to_opaque_srgb(to_channels(image), None)
        return CountingImage(pixels, reduction_factor=1, width=pixels.shape[3], height=pixels.shape[2])
    source = image if isinstance(image, Image.Image) else Path(image)
    pixels, reduction_factor = read_image(source)
    height, width = pixels.shape[2:]
    if reduction_factor > 1:
        width, height = _read_unreduced_size(source, width, height)
    return CountingImage(pixels, reduction_factor, width=width, height=height)


def _read_unreduced_size(source: Path | Image.Image, reduced_width: int, reduced_height: int) -> tuple[int, int]:
    """Return the upright width and height. The header's size may be transposed, which the reduced size shows."""
    with open_image(source) as file:
        if reduced_width == reduced_height and file.width != file.height:
            return decode_8_bit(file).size
        short_size, long_size = sorted(file.size)
    return (long_size, short_size) if reduced_width > reduced_height else (short_size, long_size)


def load_editing_image(image: ImageInput) -> tuple[FloatArray, SourceImage | None]:
    """Return the pixels [H, W, 1 to 4] in their native color space, and the file that they came from, if any."""
    if isinstance(image, str | PathLike | Image.Image):
        source_image = read_source_image(image if isinstance(image, Image.Image) else Path(image))
        return source_image.to_channels(), source_image
    return to_channels(image), None


def load_srgb_image(image: ImageInput) -> "Tensor":
    """Return the sRGB image [1, 1 to 4, H, W], with its alpha."""
    from ..core.image_io.tensors import to_tensor

    pixels, source_image = load_editing_image(image)
    return to_tensor(source_image.to_srgb(pixels) if source_image else pixels)


def to_opaque_srgb(pixels: FloatArray, source_image: SourceImage | None) -> "Tensor":
    """Convert `pixels` [H, W, 1 to 4] to sRGB [1, 3, H, W] over white."""
    import torch

    from ..core.image_io.tensors import to_array, to_rgb, to_tensor

    image = to_rgb(torch.from_numpy(pixels))
    return to_tensor(source_image.to_srgb(to_array(image))) if source_image else image


def to_channels(image: Any, name: str = "`image`", *, is_mask: bool = False) -> FloatArray:
    """Copy an array or a tensor of one image, with its channels first or last, to float32 [H, W, 1 to 4].

    A mask may also hold booleans, or integers of any type. `name` is the parameter's, for errors.
    """
    import torch

    if isinstance(image, torch.Tensor):
        image = (image.float() if image.is_floating_point() else image).numpy(force=True)
    if not isinstance(image, np.ndarray):
        raise InvalidInputError(
            f"{name} must be a path, a PIL image, an array or a tensor, not {type(image).__name__}."
        )
    pixels = np.atleast_3d(image[0] if image.ndim == 4 and len(image) == 1 else image)
    if pixels.ndim == 3 and pixels.shape[0] <= MAX_CHANNELS < pixels.shape[2]:
        pixels = np.moveaxis(pixels, 0, 2)
    if image.ndim < 2 or pixels.ndim != 3 or pixels.shape[2] > MAX_CHANNELS or not pixels.size:
        raise InvalidInputError(f"{name} must be one image with 1 to 4 channels, not of shape {list(image.shape)}.")
    if pixels.dtype in (np.uint8, np.uint16):
        return np.divide(pixels, np.iinfo(pixels.dtype).max, dtype=np.float32, order="C")
    if is_mask and pixels.dtype.kind in "biu":
        pixels = pixels / max(pixels.max(), 1)
    if pixels.dtype.kind != "f" or not -RANGE_TOLERANCE <= pixels.min() <= pixels.max() <= 1 + RANGE_TOLERANCE:
        actual = f"{pixels.dtype} from {pixels.min()} to {pixels.max()}"
        raise InvalidInputError(f"{name} must be uint8, uint16, or float in 0..1, not {actual}.")
    return np.ascontiguousarray(pixels.clip(0, 1), dtype=np.float32)
