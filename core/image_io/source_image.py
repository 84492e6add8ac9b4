"""An image file that is being edited.

Edits are made in the file's color space and bit depth, so no color is clipped to sRGB. Only the counter and the
comparison image see a conversion.
"""

import io
import json
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, PngImagePlugin

from ..validation import MAX_EDIT_PIXELS
from . import decoding
from .color_profiles import ColorProfile, read_color_profile
from .decoding import UINT16_MAX
from .metadata import RESULT_KEY, ImageMetadata, read_metadata
from .opencv import cv2

FloatArray = NDArray[np.float32]
_SRGB_PROFILE = ColorProfile(png_chunks={b"sRGB": b"\0"})
_PNG_COMPRESSION_LEVEL = 4  # as in ComfyUI's Save Image
_PNG_HEADER_LENGTH = 33  # the signature and IHDR, which ancillary chunks must follow


@dataclass(frozen=True)
class SourceImage:
    pixels: NDArray[Any]  # upright, uint8 or uint16 [H, W, 1 to 4]
    white_level: float  # the value of the color channels that an edit sees as 1
    profile: ColorProfile
    metadata: ImageMetadata
    conversion_note: str = ""  # for the user, if PNG cannot hold the file's values

    @property
    def _channel_scales(self) -> FloatArray:
        scales = np.full(self.pixels.shape[2], self.white_level, np.float32)
        if len(scales) in (2, 4):
            scales[-1] = np.iinfo(self.pixels.dtype).max
        return scales

    def to_channels(self) -> FloatArray:
        """Return the pixels as float32 [H, W, 1 to 4] in [0, 1]."""
        scales = self._channel_scales
        return np.divide(self.pixels, scales if np.ptp(scales) else scales[0], dtype=np.float32)

    def to_srgb(self, channels: FloatArray) -> FloatArray:
        """Convert float32 `channels` [H, W, 1 to 4] from this image's color space to sRGB."""
        if self.profile.transform is None:
            return channels
        converted = self.profile.to_srgb(Image.fromarray(cv2.convertScaleAbs(channels, alpha=255)))
        return np.divide(np.asarray(converted), 255, dtype=np.float32)

    def encode_edit(
        self,
        channels: FloatArray,
        changed_mask: FloatArray,
        result_metadata: dict[str, Any],
        margins: tuple[int, int] = (0, 0),
    ) -> bytes:
        """Return a PNG that has `channels` where `changed_mask` [H, W] is positive, and the file's values elsewhere.

        `margins` are the columns that the edit added at the left and at the right.
        """
        pixels = np.pad(self.pixels, [(0, 0), margins, (0, 0)])
        is_changed = changed_mask > 0
        pixels[is_changed] = (channels[is_changed].clip(0, 1) * self._channel_scales).round()
        text = self.metadata.text | {RESULT_KEY: json.dumps([result_metadata])}
        return _encode_pixels(pixels, self.profile, replace(self.metadata, text=text))


def _encode_pixels(pixels: NDArray[Any], profile: ColorProfile, metadata: ImageMetadata) -> bytes:
    """Encode uint8 or uint16 `pixels` [H, W, 1 to 4] as a PNG of mode L, LA, RGB or RGBA."""
    info = PngImagePlugin.PngInfo()
    for chunk_type, data in profile.png_chunks.items():
        info.add(chunk_type, data)
    for key, value in metadata.text.items():
        info.add_text(key, value)
    options = {"pnginfo": info, "icc_profile": profile.icc_profile, "dpi": metadata.dpi, "exif": metadata.exif}
    buffer = io.BytesIO()
    if pixels.dtype == np.uint8 or pixels.shape[2] == 1:
        image = Image.fromarray(pixels[..., 0] if pixels.shape[2] == 1 else pixels)
        image.save(buffer, "PNG", compress_level=_PNG_COMPRESSION_LEVEL, **options)
        return buffer.getvalue()

    # Pillow writes no 16-bit color, and imagecodecs no metadata, so their chunks are combined.
    import imagecodecs

    encoded = memoryview(imagecodecs.png_encode(pixels, level=1, filter=imagecodecs.PNG.FILTER.SUB))
    buffer.write(encoded[:_PNG_HEADER_LENGTH])
    for chunk_type, data, _ in PngImagePlugin.getchunks(Image.new("RGB", (1, 1)), **options):
        if chunk_type not in (b"IHDR", b"IDAT", b"IEND"):
            PngImagePlugin.putchunk(buffer, chunk_type, data)
    buffer.write(encoded[_PNG_HEADER_LENGTH:])
    return buffer.getvalue()


def _read_deep_grayscale(file: Any, profile: ColorProfile, bit_depth: int) -> SourceImage:
    metadata = read_metadata(file)
    values, white_level, is_opaque = decoding.decode_deep_grayscale(file)
    note = ""
    if file.mode == "F" or (file.format in ("TIFF", None) and bit_depth != 16):
        full_scale = white_level if file.mode == "F" or bit_depth > 16 else 2**bit_depth - 1
        values = (values * (UINT16_MAX / full_scale)).round()
        white_level = round(white_level * UINT16_MAX / full_scale)
        note = f"The {bit_depth}-bit values were scaled to 16 bits, because PNG cannot hold them."
    planes = [values] if is_opaque is None else [values, is_opaque * UINT16_MAX]
    return SourceImage(np.dstack(planes).astype(np.uint16), white_level, profile, metadata, note)


def read_source_image(source: Path | Image.Image) -> SourceImage:
    """Read a file or a Pillow image. A file of more than MAX_EDIT_PIXELS is rejected from its header."""
    with decoding.open_image(source, MAX_EDIT_PIXELS) as file:
        profile = read_color_profile(file)
        bit_depth = decoding.get_bit_depth(file)
        if decoding.is_deep_grayscale(file):
            return _read_deep_grayscale(file, profile, bit_depth)
        if bit_depth > 8 and file.mode in ("RGB", "RGBA"):
            return SourceImage(decoding.decode_16_bit_color(file), UINT16_MAX, profile, read_metadata(file))
        metadata = read_metadata(file)
        image = decoding.decode_8_bit(file)
        if file.mode in ("CMYK", "LAB"):
            note = f"The colors were converted from {file.mode} to 8-bit sRGB, because PNG cannot hold {file.mode}."
            return SourceImage(np.asarray(profile.to_srgb(image)), 255, _SRGB_PROFILE, metadata, note)
        return SourceImage(np.atleast_3d(np.asarray(image)), 255, profile, metadata)
