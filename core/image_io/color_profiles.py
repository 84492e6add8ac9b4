"""Reads an image file's color space, and converts pixels from it to sRGB with Little CMS."""

import io
import struct
from dataclasses import dataclass, field
from typing import Any

import numpy as np
from numpy.typing import NDArray
from PIL import Image, ImageCms, PngImagePlugin

_PNG_SIGNATURE_LENGTH = 8
_PNG_COLOR_CHUNK_TYPES = (b"cICP", b"sRGB", b"gAMA", b"cHRM")
_PNG_FIXED_POINT = 100_000  # the unit of gAMA and cHRM
_SRGB_GAMMA_RANGE = (2.15, 2.25)  # encoders write 2.2 for sRGB

# White, red, green and blue as CIE xy, by the ColourPrimaries code of ITU-T H.273.
_SRGB_CHROMATICITIES = (0.3127, 0.3290, 0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
_CHROMATICITIES_BY_CODE = {
    5: (0.3127, 0.3290, 0.640, 0.330, 0.290, 0.600, 0.150, 0.060),  # BT.601, 625 lines
    6: (0.3127, 0.3290, 0.630, 0.340, 0.310, 0.595, 0.155, 0.070),  # BT.601, 525 lines
    9: (0.3127, 0.3290, 0.708, 0.292, 0.170, 0.797, 0.131, 0.046),  # BT.2020
    11: (0.3140, 0.3510, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # DCI-P3
    12: (0.3127, 0.3290, 0.680, 0.320, 0.265, 0.690, 0.150, 0.060),  # Display P3
}
# By its TransferCharacteristics code. BT.709 and HLG are near enough to the sRGB curve for counting.
_GAMMAS_BY_CODE = {4: 2.2, 5: 2.8, 8: 1.0, 17: 2.6}
_PQ_TRANSFER_CODE = 16
_PQ_WHITE = 203 / 10_000  # the reference white of ITU-R BT.2408, over PQ's peak
_CURVE_INPUTS = np.linspace(0, 1, 1024)  # a curve is the linear light of these; sRGB's is from IEC 61966-2-1
_SRGB_CURVE = np.where(_CURVE_INPUTS <= 0.04045, _CURVE_INPUTS / 12.92, ((_CURVE_INPUTS + 0.055) / 1.055) ** 2.4)
_MAX_SRGB_DEVIATION = 1  # in 8-bit levels. A profile within it is sRGB, and its transform is skipped.


@dataclass(frozen=True)
class ColorProfile:
    """A color space. The default is untagged sRGB."""

    icc_profile: bytes | None = None  # as the file embeds it
    png_chunks: dict[bytes, bytes] = field(default_factory=dict)  # cICP, sRGB, gAMA and cHRM, by chunk type
    transform: ImageCms.ImageCmsTransform | None = None  # to sRGB; None if no conversion is needed

    def to_srgb(self, image: Image.Image) -> Image.Image:
        """Convert an L, LA, RGB, RGBA or CMYK `image` to sRGB, in mode RGB or RGBA."""
        has_alpha = image.mode in ("LA", "RGBA")
        if self.transform is None:
            return _convert_mode(image, "RGBA" if has_alpha else "RGB")
        converted = self.transform.apply(_convert_mode(image, self.transform.input_mode))
        if has_alpha:
            converted.putalpha(image.getchannel("A"))
        return converted


def _convert_mode(image: Image.Image, mode: str) -> Image.Image:
    return image if image.mode == mode else image.convert(mode)


def _compute_pq_curve() -> NDArray[np.float64]:
    """Return the linear light of `_CURVE_INPUTS` by SMPTE ST 2084, clipped at reference white."""
    power = _CURVE_INPUTS ** (32 / 2523)
    luminance = ((power - 107 / 128).clip(min=0) / (2413 / 128 - 2392 / 128 * power)) ** (8192 / 1305)
    return (luminance / _PQ_WHITE).clip(max=1)


def _build_icc_profile(chromaticities: tuple[float, ...], curve: NDArray[np.float64] | None) -> bytes | None:
    """Return an RGB profile, or None for sRGB. A `curve` of None is sRGB's."""
    if curve is None and np.allclose(chromaticities, _SRGB_CHROMATICITIES, atol=1e-3):
        return None
    import imagecodecs

    curve = _SRGB_CURVE if curve is None else curve
    try:
        return imagecodecs.cms_profile(
            "rgb", whitepoint=chromaticities[:2], primaries=chromaticities[2:], transferfunction=curve.astype("float32")
        )
    except imagecodecs.CmsError:  # degenerate primaries
        return None


def _convert_cicp_to_icc(cicp: bytes) -> bytes | None:
    primaries_code, transfer_code = cicp[:2]
    curve = _CURVE_INPUTS ** _GAMMAS_BY_CODE[transfer_code] if transfer_code in _GAMMAS_BY_CODE else None
    if transfer_code == _PQ_TRANSFER_CODE:
        curve = _compute_pq_curve()
    return _build_icc_profile(_CHROMATICITIES_BY_CODE.get(primaries_code, _SRGB_CHROMATICITIES), curve)


def _convert_gamma_to_icc(chunks: dict[bytes, bytes]) -> bytes | None:
    """Return the profile that the gAMA and cHRM chunks describe."""
    chromaticities: tuple[float, ...] = _SRGB_CHROMATICITIES
    if len(chunks.get(b"cHRM", b"")) == 32:
        chromaticities = tuple(value / _PNG_FIXED_POINT for value in struct.unpack(">8I", chunks[b"cHRM"]))
    curve = None
    if encoding_exponent := int.from_bytes(chunks.get(b"gAMA", b"")[:4], "big") / _PNG_FIXED_POINT:
        gamma = 1 / encoding_exponent
        curve = None if _SRGB_GAMMA_RANGE[0] < gamma < _SRGB_GAMMA_RANGE[1] else _CURVE_INPUTS**gamma
    return _build_icc_profile(chromaticities, curve)


def _build_transform(icc_profile: bytes | None, mode: str) -> ImageCms.ImageCmsTransform | None:
    """Return the transform from `mode` to sRGB, or None if `icc_profile` is missing, damaged or for another mode."""
    if not icc_profile:
        return None
    try:
        return ImageCms.buildTransform(io.BytesIO(icc_profile), ImageCms.createProfile("sRGB"), mode, "RGB")
    except ImageCms.PyCMSError:
        return None


def _is_identity(transform: ImageCms.ImageCmsTransform) -> bool:
    if transform.input_mode == "CMYK":
        return False
    color_cube = (np.indices((16, 16, 16), np.uint8) * 17).reshape(3, 64, 64).transpose(1, 2, 0)
    probe = Image.fromarray(color_cube).convert(transform.input_mode)
    deviation = np.asarray(transform.apply(probe), int) - np.asarray(probe.convert("RGB"), int)
    return bool(np.abs(deviation).max() <= _MAX_SRGB_DEVIATION)


def _read_png_color_chunks(file: Any) -> dict[bytes, bytes]:
    file.fp.seek(_PNG_SIGNATURE_LENGTH)
    stream = PngImagePlugin.ChunkStream(file.fp)
    chunks: dict[bytes, bytes] = {}
    while True:
        chunk_type, position, length = stream.read()
        if chunk_type in (b"IDAT", b"IEND"):
            return chunks
        if chunk_type in _PNG_COLOR_CHUNK_TYPES:
            chunks.setdefault(chunk_type, file.fp.read(length))
        file.fp.seek(position + length + 4)  # 4 bytes of CRC


def _read_nclx_as_cicp(file: Any) -> dict[bytes, bytes]:
    if file.format == "HEIF" and not file.info.get("icc_profile") and (nclx := file.info.get("nclx_profile")):
        primaries_code = nclx["color_primaries"]
        transfer_code = nclx["transfer_characteristics"]
        if primaries_code in _CHROMATICITIES_BY_CODE or transfer_code in (*_GAMMAS_BY_CODE, _PQ_TRANSFER_CODE):
            return {b"cICP": bytes([primaries_code, transfer_code, 0, 1])}  # RGB, full range
    return {}


def read_color_profile(file: Any) -> ColorProfile:
    """Return the color space of a Pillow image `file`. Call it before `file` is decoded.

    The precedence is PNG's: cICP, the ICC profile, sRGB, then gAMA with cHRM. An unusable profile is ignored, as
    image viewers ignore it.
    """
    chunks = _read_png_color_chunks(file) if file.format == "PNG" else _read_nclx_as_cicp(file)
    icc_profile = file.info.get("icc_profile")
    # Pillow opens a 16-bit gray PNG with alpha as RGBA.
    is_gray = Image.getmodebase(file.mode) == "L" or (file.format == "PNG" and file.tile[0][3] == "LA;16B")
    mode = "CMYK" if file.mode == "CMYK" else "L" if is_gray and file.mode not in ("P", "PA") else "RGB"
    transform = _build_transform(icc_profile, mode) if isinstance(icc_profile, bytes) else None
    if transform is None:
        icc_profile = None
    if len(chunks.get(b"cICP", b"")) == 4:
        transform = _build_transform(_convert_cicp_to_icc(chunks[b"cICP"]), "RGB")
    elif icc_profile is None and b"sRGB" not in chunks:
        transform = _build_transform(_convert_gamma_to_icc(chunks), "RGB")
    return ColorProfile(icc_profile, chunks, None if transform is None or _is_identity(transform) else transform)
