"""Opens image files, validates their headers and decodes their pixels."""

import warnings
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image, ImageOps, PngImagePlugin, UnidentifiedImageError

from ..errors import InvalidInputError, UnreadableImageError, get_first_line
from ..validation import MAX_ASPECT_RATIO, MAX_PIXELS

UINT16_MAX = 65535
_WHITE_LEVELS = (1, 255, 1023, 4095, 16383, UINT16_MAX)  # 1, 8, 10, 12, 14 and 16 bits
_FORMATS_WITH_PRIMARY_IMAGE = ("MPO", "HEIF")  # their other frames are previews, depth maps or burst shots
_PNG_BIT_DEPTH_OFFSET = 24  # in the file: IHDR is always the first chunk
_TIFF_PLANAR = 2  # PlanarConfiguration
_TIFF_PREMULTIPLIED = (1,)  # ExtraSamples
_TIFF_WHITE_IS_ZERO = 0  # PhotometricInterpretation
_FLIPPED_AXES = {2: (1,), 3: (0, 1), 4: (0,), 6: (1,), 7: (0, 1), 8: (0,)}  # by EXIF orientation, after transposing
TRANSPOSED_ORIENTATIONS = (5, 6, 7, 8)


def validate_image_size(name: str, width: int, height: int, max_pixels: int = MAX_PIXELS) -> None:
    if width * height > max_pixels:
        raise InvalidInputError(f"{name} has {width} x {height} pixels; the limit is {max_pixels}.")
    if MAX_ASPECT_RATIO * min(width, height) < max(width, height, 1):
        raise InvalidInputError(f"{name} is {width} x {height} pixels, too thin; the limit is {MAX_ASPECT_RATIO}:1.")


def _open_file(path: Path) -> Any:
    """Open `path` by its content. The HEIF plugin is not registered, since that would affect all of Pillow's users."""
    try:
        file = Image.open(path)
    except UnidentifiedImageError:
        import pillow_heif

        if not pillow_heif.is_supported(path):
            raise
        return pillow_heif.HeifImageFile(path)
    if file.format == "TIFF":
        file.filename = ""  # disables memory mapping, with which Pillow 11 scrambles a rotated TIFF
    return file


@contextmanager
def open_image(source: Path | Image.Image, max_pixels: int = MAX_PIXELS) -> Iterator[Any]:
    """Yield the Pillow image file at a path, with no pixel decoded, or a copy of a Pillow image. Its size is validated.

    Any error inside the block becomes an UnreadableImageError that names the path.
    """
    name = "image" if isinstance(source, Image.Image) else f"image {source}"
    try:
        with (
            warnings.catch_warnings(),
            patch.object(PngImagePlugin, "MAX_TEXT_CHUNK", PngImagePlugin.MAX_TEXT_MEMORY),  # for a large workflow
        ):
            warnings.simplefilter("ignore", Image.DecompressionBombWarning)  # `max_pixels` is the limit
            warnings.simplefilter("ignore", UserWarning)  # Pillow warns about each damaged tag that it skips
            with source.copy() if isinstance(source, Image.Image) else _open_file(source) as file:
                validate_image_size(f"The {name}", file.width, file.height, max_pixels)
                if getattr(file, "is_animated", False) and file.format not in _FORMATS_WITH_PRIMARY_IMAGE:
                    raise InvalidInputError(f"The {name} has several frames or pages. Save one separately.")
                yield file
    except MemoryError:
        raise
    except InvalidInputError as error:
        raise UnreadableImageError(str(error)) from error
    except Exception as error:  # each decoder raises different exception types for a damaged file
        cause = getattr(error, "strerror", None) or get_first_line(error)
        if isinstance(error, ModuleNotFoundError):
            cause += '. Install the command\'s requirements: pip install ".[cli]"'
        raise UnreadableImageError(f"Cannot read the {name}: {cause.rstrip('.')}.") from error


def is_deep_grayscale(image: Image.Image) -> bool:
    """Return whether `image` has one channel of more than 8 bits, which Pillow's `convert` would clip."""
    return image.mode.startswith(("I", "F"))


def _is_planar_tiff(file: Any) -> bool:
    return file.format == "TIFF" and file.tag_v2.get(ExifTags.Base.PlanarConfiguration) == _TIFF_PLANAR


def get_bit_depth(file: Any) -> int:
    """Return the bits per channel in `file`, which Pillow's mode does not show. Call it before `file` is decoded."""
    if file.format == "PNG":
        file.fp.seek(_PNG_BIT_DEPTH_OFFSET)
        return file.fp.read(1)[0]
    if file.format == "TIFF":
        return max(file.tag_v2.get(ExifTags.Base.BitsPerSample, (1,)))
    if file.format == "HEIF":
        return file.info["bit_depth"]
    if file.mode == "F" or (file.mode == "I" and file.format is None):
        return 32
    return 16 if is_deep_grayscale(file) else 8


def decode_deep_grayscale(file: Any) -> tuple[NDArray[np.float32], float, NDArray[np.bool_] | None]:
    """Return the upright values [H, W], their white level, and which pixels are opaque (None if there is no tRNS).

    Sensors often fill only the low bits, so the white level is the smallest usual one that holds every value.
    """
    ImageOps.exif_transpose(file, in_place=True)
    values = np.asarray(file).astype(np.float32)
    if not np.isfinite(values).all() or values.min() < 0:
        raise ValueError("it holds negative, NaN or infinite values. Save it as an 8-bit or 16-bit image")
    is_16_bit_tiff = file.format == "TIFF" and file.mode.startswith("I;16")
    if is_16_bit_tiff and file.tag_v2.get(ExifTags.Base.PhotometricInterpretation) == _TIFF_WHITE_IS_ZERO:
        values = UINT16_MAX - values  # Pillow inverts only up to 8 bits
    max_value = float(values.max())
    levels = (1,) if file.mode == "F" else _WHITE_LEVELS
    white_level = next((level for level in levels if max_value <= level), max_value)
    return values, white_level, values != file.info["transparency"] if "transparency" in file.info else None


def decode_8_bit(file: Any) -> Image.Image:
    """Return the upright image in the file's color space, in mode L, LA, RGB, RGBA or CMYK. LAB becomes sRGB."""
    if is_deep_grayscale(file):
        values, white_level, is_opaque = decode_deep_grayscale(file)
        image = Image.fromarray((values * (255 / white_level)).round().astype(np.uint8))
        if is_opaque is not None:
            image.putalpha(Image.fromarray(is_opaque))
        return image
    if _is_planar_tiff(file) and get_bit_depth(file) == 16 and file.mode in ("RGB", "RGBA"):
        return Image.fromarray((decode_16_bit_color(file) >> 8).astype(np.uint8))  # Pillow before 13.1 misreads it
    ImageOps.exif_transpose(file, in_place=True)
    if file.mode == "CMYK":
        return file
    mode = "L" if file.mode in ("1", "L", "LA") else "RGB"
    if file.has_transparency_data:
        mode += "A"
    return file if file.mode == mode else file.convert(mode)


def decode_16_bit_color(file: Any) -> NDArray[np.uint16]:
    """Return the upright pixels [H, W, 2 to 4] of a PNG, TIFF or HEIF file, which Pillow would reduce to 8 bits."""
    import imagecodecs

    if file.format == "HEIF":
        import pillow_heif

        return np.array(pillow_heif.open_heif(file.filename, convert_hdr_to_8bit=False))  # libheif rotates it
    file.fp.seek(0)
    if file.format == "PNG":
        pixels = imagecodecs.png_decode(file.fp.read())
    else:
        pixels = imagecodecs.tiff_decode(file.fp.read())
        if _is_planar_tiff(file):
            pixels = np.moveaxis(pixels, 0, -1)
        if file.tag_v2.get(ExifTags.Base.ExtraSamples) == _TIFF_PREMULTIPLIED:
            colors = pixels[..., :3] * (UINT16_MAX / pixels[..., 3:].clip(min=1).astype(np.float32))
            pixels[..., :3] = colors.round().clip(max=UINT16_MAX)
        pixels = pixels[..., : len(file.mode)]
    return apply_orientation(pixels, file.getexif().get(ExifTags.Base.Orientation))


def apply_orientation(pixels: NDArray[Any], orientation: int) -> NDArray[Any]:
    """Return `pixels` [H, W, C] upright, given their EXIF `orientation`."""
    if orientation in TRANSPOSED_ORIENTATIONS:
        pixels = pixels.swapaxes(0, 1)
    return np.ascontiguousarray(np.flip(pixels, _FLIPPED_AXES.get(orientation, ())))
