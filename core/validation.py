"""Input limits, and the checks that enforce them."""

from collections.abc import Collection

from PIL import ImageColor

from .errors import InvalidInputError

MAX_COUNT = 100
MAX_TARGETS = 8
MAX_PROMPT_LENGTH = 50_000  # characters. The longest in ComfyUI's templates has 28,000.
MIN_RESOLUTION = 64  # width or height of a generated image, in pixels
MAX_RESOLUTION = 2048
MAX_PAGE_SIZE = 4096  # width or height of a collage that is not resampled; A4 at 300 dpi is 2,480 x 3,508
MAX_TOKEN_STEPS = 8  # denoising steps in token search and training
MAX_SAMPLER_STEPS = 200  # denoising steps anywhere else
MAX_BUDGET = 5000  # forward passes in token search, or renders in training
MAX_RENDERS = 100  # per image in Count Sampler
MIN_TRAINING_RENDERS = 30
MAX_SEED = 2**64 - 2  # ancestral samplers also use seed + 1
MAX_THRESHOLD = 0.99
MAX_BATCH_SIZE = 1024
MAX_PIXELS = 120_000_000  # of an image to count
MAX_EDIT_PIXELS = 70_000_000  # of an image to edit, which is held in several copies; 8,192 x 8,192 fits
MAX_MASK_PIXELS = 2**30  # in all masks of one node output, at four bytes per pixel
MAX_ASPECT_RATIO = 250
MAX_LIST_LENGTH = 200  # styles or nouns to train on
COUNT_SAMPLER_HINT = "Count Sampler gives the count on any model, with any steps and cfg."  # in token errors


def validate_range(name: str, value: float, low: float, high: float) -> None:
    if not low <= value <= high:
        raise InvalidInputError(f"{name} must be from {low} to {high}, not {value}.")


def validate_choice(name: str, value: str, choices: Collection[str]) -> None:
    if value not in choices:
        raise InvalidInputError(f'Unknown {name} "{value}". Choose one of {", ".join(choices)}.')


def validate_size(width: int, height: int) -> None:
    """Check the size of an image to generate. 0 selects the model's default."""
    for name, size in (("width", width), ("height", height)):
        if size:
            validate_range(name, size, MIN_RESOLUTION, MAX_RESOLUTION)
        if size % 8:
            raise InvalidInputError(f"{name} must be a multiple of 8, not {size}.")


def validate_canvas_size(width: int, height: int, *, is_resampled: bool) -> None:
    """Check the size of a collage. 0 selects the default. Only one that is resampled has a generated image's limits."""
    for name, size in (("width", width), ("height", height)):
        if size:
            validate_range(name, size, MIN_RESOLUTION, MAX_PAGE_SIZE)
    if is_resampled:
        try:
            validate_size(width, height)
        except InvalidInputError as error:
            advice = f"With `strength` 0, nothing is resampled, and any size up to {MAX_PAGE_SIZE} is allowed."
            raise InvalidInputError(f"{error} {advice}") from error


def parse_color(color: str) -> tuple[float, ...] | None:
    """Return "transparent" or a CSS color as straight RGBA in 0..1, or None if `color` is blank."""
    name = color.strip().lower()
    if not name:
        return None
    try:
        channels = ImageColor.getrgb("#0000" if name == "transparent" else name)
    except ValueError:
        channels = None
    if channels is None or max(channels) > 255:
        raise InvalidInputError(
            f'`background_color` must be "transparent" or a color such as "white" or "#ffe8c0", not "{color:.40}".'
        )
    return tuple(channel / 255 for channel in (*channels, 255)[:4])
