"""Converts the masks that the API accepts. Reading one from a file imports no torch."""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path

import numpy as np
from numpy.typing import NDArray
from PIL import ExifTags, Image

from ..core.errors import InvalidInputError, UnreadableImageError
from ..core.image_io.decoding import TRANSPOSED_ORIENTATIONS, apply_orientation, open_image
from ..core.image_io.opencv import cv2
from ..core.image_io.source_image import FloatArray
from .images import ImageInput, load_editing_image, to_channels

MARK_THRESHOLD = 0.25  # of the range of values: above JPEG's ringing, and below a stroke at 30 % opacity
TONE_TOLERANCE = 0.1  # of that range, within which a value counts as the darkest or the brightest
MIN_TWO_TONE_FRACTION = 0.5  # of an opaque mask's pixels; a photograph has fewer at the two extremes
MAX_ASPECT_ERROR = 0.02  # relative, in addition to one pixel of rounding
MIN_COPY_CORRELATION = 0.9  # between the opaque part of a mask and the image, if the mask was painted on a copy
COMPARISON_SIZE = 128, 128
MAX_ERASE_FRACTION = 0.8  # of the image; a mask that marks more is inverted


@dataclass(frozen=True)
class UserMask:
    """A mask as it was saved, before it is fitted to an image."""

    name: str  # of the parameter or the option, for messages
    channels: FloatArray  # upright [h, w, 1 to 4]

    def fit_to_image(
        self, image: ImageInput, pixels: FloatArray, *, max_fraction: float = 1.0
    ) -> tuple[FloatArray | None, str]:
        """Return the mask [H, W] of 0 and 1, or None if it is empty, and a note on how it was read.

        Args:
            pixels: `image`, upright and as [H, W, 1 to 4].
            max_fraction: The largest part of the image that the mask may mark.
        """
        is_marked = None
        if _split_alpha(self.channels)[0].any() or np.ptp(self.channels[..., -1]):  # a blank mask may have any size
            is_marked, description = self._find_marks(self._orient_channels(image, pixels), pixels)
        if is_marked is None or not is_marked.any():
            return None, f"{self.name} marks nothing, so it is not used."
        coverage = f"its {description} part, {100 * is_marked.mean():.3g} % of the image"
        if is_marked.mean() > max_fraction:
            raise InvalidInputError(f"{self.name} marks {coverage}. Invert it, or paint white on black.")
        mask = _resize_values(is_marked, pixels.shape[1::-1]) > 0  # a thin stroke survives a reduction
        return mask.astype(np.float32), f"{self.name} marks {coverage}."

    def _orient_channels(self, image: ImageInput, pixels: FloatArray) -> FloatArray:
        """Return the channels in the proportions of `pixels`. A mask may be drawn on the unrotated pixels of a file."""
        if _has_same_proportions(self.channels, pixels):
            return self.channels
        if isinstance(image, str | PathLike | Image.Image):
            with open_image(image if isinstance(image, Image.Image) else Path(image)) as file:
                orientation = file.getexif().get(ExifTags.Base.Orientation)
            if orientation in TRANSPOSED_ORIENTATIONS and _has_same_proportions(self.channels.swapaxes(0, 1), pixels):
                return apply_orientation(self.channels, orientation)
        mask_size, image_size = (f"{values.shape[1]} x {values.shape[0]}" for values in (self.channels, pixels))
        raise InvalidInputError(
            f"{self.name} is {mask_size} pixels, but the image is {image_size}. A mask must have the same proportions."
        )

    def _find_marks(self, channels: FloatArray, pixels: FloatArray) -> tuple[NDArray[np.bool_], str]:
        """Return what `channels` mark, at their size, and an adjective for that part."""
        gray, alpha = _split_alpha(channels)
        if alpha.min() < 1 - TONE_TOLERANCE:
            return _find_alpha_marks(gray, alpha, pixels)
        tolerance = TONE_TOLERANCE * np.ptp(gray)
        if ((gray <= gray.min() + tolerance) | (gray >= gray.max() - tolerance)).mean() < MIN_TWO_TONE_FRACTION:
            raise InvalidInputError(
                f"{self.name} is not a mask: it has no transparency, and mostly intermediate tones. "
                "Paint white on black, or save a PNG from ComfyUI's mask editor."
            )
        return _threshold_values(gray), "bright"


def load_mask(mask: "ImageInput | UserMask", name: str) -> UserMask:
    """Decode `mask`, unless it is decoded already. `name` is that of its parameter or option."""
    if isinstance(mask, UserMask):
        return mask
    if not isinstance(mask, str | PathLike | Image.Image):
        return UserMask(name, to_channels(mask, name, is_mask=True))
    try:
        return UserMask(name, load_editing_image(mask)[0])
    except UnreadableImageError as error:
        raise InvalidInputError(f"{name}: {error}") from error


def _has_same_proportions(mask: FloatArray, pixels: FloatArray) -> bool:
    ratio = (mask.shape[0] * pixels.shape[1]) / (mask.shape[1] * pixels.shape[0])
    return abs(ratio - 1) <= MAX_ASPECT_ERROR + 1 / min(*mask.shape[:2], *pixels.shape[:2])


def _split_alpha(channels: FloatArray) -> tuple[FloatArray, FloatArray]:
    """Return the mean of the color channels and the alpha, both [H, W]."""
    if channels.shape[2] in (2, 4):
        return channels[..., :-1].mean(2), channels[..., -1]
    return channels.mean(2), np.broadcast_to(np.float32(1), channels.shape[:2])


def _resize_values(values: np.ndarray, size: tuple[int, ...]) -> np.ndarray:
    return cv2.resize(np.ascontiguousarray(values, np.float32), size, interpolation=cv2.INTER_AREA)


def _threshold_values(values: FloatArray) -> NDArray[np.bool_]:
    value_range = np.ptp(values)
    return values > (values.min() + MARK_THRESHOLD * value_range if value_range else 0.5)


def _find_alpha_marks(gray: FloatArray, alpha: FloatArray, pixels: FloatArray) -> tuple[NDArray[np.bool_], str]:
    """ComfyUI's mask editor makes a copy of the image transparent; a paint program puts strokes on a clear layer."""
    image_gray, image_alpha = _split_alpha(pixels)
    is_opaque = _resize_values(alpha, COMPARISON_SIZE) > 1 - TONE_TOLERANCE / 10
    samples = np.stack([_resize_values(values, COMPARISON_SIZE)[is_opaque] for values in (gray, image_gray)])
    has_contrast = is_opaque.any() and np.ptp(samples, axis=1).min() > TONE_TOLERANCE
    if has_contrast and np.corrcoef(samples)[0, 1] > MIN_COPY_CORRELATION:
        added_transparency = _resize_values(image_alpha, alpha.shape[::-1]) - alpha
        return added_transparency > MARK_THRESHOLD * max(added_transparency.max(), TONE_TOLERANCE), "transparent"
    is_painted = _threshold_values(alpha)
    if is_painted.mean() <= 0.5 or np.median(gray[is_painted]) > 1 - TONE_TOLERANCE:
        return is_painted, "opaque"
    return _threshold_values(1 - alpha), "transparent"
