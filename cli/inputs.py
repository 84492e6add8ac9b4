"""Lists the images that a command's files and directories stand for."""

from collections.abc import Sequence
from pathlib import Path

from ..core.errors import InvalidInputError
from ..core.file_io import ImageListing, SkipReason, list_images
from ..core.validation import MAX_BATCH_SIZE, validate_range
from .annotations import is_count_output

MAX_PRINTED_PATHS = 5  # per skip reason; --json lists all


def list_input_images(paths: Sequence[Path], option_paths: Sequence[Path] = ()) -> ImageListing:
    """Expand the directories in `paths`. A file that is given by name is never skipped.

    Args:
        option_paths: The files and directories that other options name. They are skipped inside a directory.
    """
    inputs = ImageListing()
    for path in paths:
        listing = _list_directory(path, option_paths) if path.is_dir() else ImageListing(images=[path])
        if not listing.images:
            message = f"There are no images in the directory {path}."
            raise InvalidInputError(" ".join([message, *describe_skipped_files(listing)]))
        inputs.images += listing.images
        inputs.skipped |= listing.skipped
    for path in inputs.images:
        inputs.skipped.pop(path, None)
    validate_range("The number of images, subdirectories included,", len(inputs.images), 1, MAX_BATCH_SIZE)
    if not any(path.exists() for path in inputs.images):
        raise InvalidInputError(f"Cannot read the image {inputs.images[0]}: there is no image at that path.")
    return inputs


def _list_directory(directory: Path, option_paths: Sequence[Path]) -> ImageListing:
    """List the images in `directory`, without `option_paths` and the overlays and datasets of an earlier `count`."""
    listing = list_images(directory)
    excluded_paths = [path.resolve() for path in option_paths if not directory.resolve().is_relative_to(path.resolve())]
    for path in listing.images:
        if is_count_output(path, directory):
            listing.skipped[path] = SkipReason.REPORT
        elif any(map(path.resolve().is_relative_to, excluded_paths)):
            listing.skipped[path] = SkipReason.NAMED_BY_OPTION
    listing.images = [path for path in listing.images if path not in listing.skipped]
    return listing


def has_missed_images(listing: ImageListing) -> bool:
    """Return whether a skipped entry may be, or hold, an image that the user expects to be read."""
    return any(reason.may_hide_images for reason in listing.skipped.values())


def serialize_skipped_files(listing: ImageListing) -> list[dict[str, str]]:
    return [{"file": str(path), "reason": reason.value} for path, reason in listing.skipped.items()]


def describe_skipped_files(listing: ImageListing) -> list[str]:
    lines = []
    for reason in SkipReason:
        if paths := [str(path) for path, path_reason in listing.skipped.items() if path_reason is reason]:
            remainder = f" and {len(paths) - MAX_PRINTED_PATHS} more" if len(paths) > MAX_PRINTED_PATHS else ""
            lines.append(f"Skipped ({reason.value}): {', '.join(paths[:MAX_PRINTED_PATHS])}{remainder}.")
    return lines
