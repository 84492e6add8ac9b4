"""Writes files atomically under safe, unused names, and lists the images in a directory tree."""

import os
import re
import unicodedata
import uuid
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from dataclasses import dataclass, field
from enum import Enum
from pathlib import Path

from .errors import InvalidInputError

_IMAGE_SUFFIXES = ".apng .avif .avifs .bmp .gif .heic .heif .hif .jfif .jpe .jpeg .jpg .png .tif .tiff .webp".split()
# Many raw formats are TIFF containers, of which Pillow would decode only the thumbnail.
_UNSUPPORTED_IMAGE_SUFFIXES = (
    ".arw .cr2 .cr3 .dds .dng .exr .hdr .j2k .jp2 .jxl .mpo .nef .orf .pbm .pef .pgm .pnm .ppm .psd .qoi .raf .rw2 "
    ".svg .tga .xcf"
).split()
# Such as 7_apples_00001_sheet.png from `fix` and `generate`, and apples_00001_chart.png from `train`.
_REPORT_FILE_NAME = re.compile(r"\d+_[\w-]*_\d{5,9}_(sheet|mask)\.png|[\w-]+_\d{5,9}_chart\.png")


def sanitize_name(name: str) -> str:
    """Return a file name that `embedding:name` can refer to: it has no path separator, space, dot or bracket."""
    letters = "".join(char for char in unicodedata.normalize("NFKD", name) if not unicodedata.combining(char))
    return re.sub(r"[^\w-]+", "_", unicodedata.normalize("NFC", letters)).strip("_-").lower()[:48] or "count"


@contextmanager
def _prepare_directory(directory: Path) -> Iterator[None]:
    """Create `directory`, and turn an OSError in the block into an InvalidInputError that names it."""
    try:
        directory.mkdir(parents=True, exist_ok=True)
        yield
    except OSError as error:
        raise InvalidInputError(f"Cannot write to {directory}: {error.strerror or error}.") from error


def ensure_writable(directory: Path) -> None:
    """Create `directory` and check its permissions, so that an invalid one is rejected before a long job."""
    with _prepare_directory(directory):
        if not os.access(directory, os.W_OK):
            raise PermissionError("permission denied")


def write_atomic(path: Path, data: bytes) -> None:
    """Create or replace `path`. A reader never sees a partial file."""
    partial_path = path.with_name(f".{uuid.uuid4().hex}.part")
    with _prepare_directory(path.parent):
        try:
            partial_path.write_bytes(data)
            partial_path.replace(path)
        finally:
            partial_path.unlink(missing_ok=True)


def write_numbered_files(
    directory: Path, name: str, encode_files: Callable[[str], dict[str, bytes]], reserved_names: Iterable[str] = ()
) -> tuple[str, list[Path]]:
    """Write `encode_files(stem)` for the next stem of name_00001, name_00002, ..., and return the stem and the paths.

    The stems of the file names in `reserved_names` count as used. An error leaves none of the files.
    """
    name = sanitize_name(name)
    with _prepare_directory(directory):
        used_names = [*(path.name for path in directory.iterdir()), *reserved_names]
        matches = (re.match(rf"{re.escape(name)}_(\d{{5,9}})", used_name) for used_name in used_names)
        number = max((int(match[1]) for match in matches if match), default=0)
        while True:
            number += 1
            stem = f"{name}_{number:05}"
            files = {directory / file_name: data for file_name, data in encode_files(stem).items()}
            # FileExistsError means that another process is saving under this stem.
            with suppress(FileExistsError), ExitStack() as rollback:
                for path, data in files.items():
                    _create_file(path, data)
                    rollback.callback(path.unlink)
                rollback.pop_all()
                return stem, list(files)


def _publish_file(partial_path: Path, path: Path) -> None:
    """Give a complete file its final name atomically. Raises FileExistsError if `path` exists."""
    try:
        os.link(partial_path, path)
    except FileExistsError:
        raise
    except OSError:  # FAT, exFAT and many network file systems have no hard links
        # `partial_path` locks the name against other writers of this package, so this check does not race with them.
        if os.path.lexists(path):
            raise FileExistsError(path) from None
        partial_path.rename(path)
    else:
        partial_path.unlink()


def _create_file(path: Path, data: bytes) -> None:
    """Create `path` with all of `data`, or not at all. A killed process leaves at most a hidden .part file."""
    partial_path = path.with_name(f".{path.name}.part")
    file = partial_path.open("xb")
    try:
        with file:
            file.write(data)
        _publish_file(partial_path, path)
    except BaseException:
        partial_path.unlink(missing_ok=True)
        raise


class SkipReason(Enum):
    HIDDEN = "hidden"
    NOT_AN_IMAGE = "not an image"
    REPORT = "a sheet, mask, chart, overlay or export of count-token"
    NAMED_BY_OPTION = "a mask of this command, or in its output directory"
    ALREADY_LISTED = "a link to a directory that is already listed"
    UNSUPPORTED_FORMAT = "an unsupported image format"
    UNREADABLE_DIRECTORY = "an unreadable directory"

    @property
    def may_hide_images(self) -> bool:
        """Whether the entry may be, or hold, an image that the user expects to be counted."""
        return self in (SkipReason.UNSUPPORTED_FORMAT, SkipReason.UNREADABLE_DIRECTORY)


@dataclass
class ImageListing:
    images: list[Path] = field(default_factory=list)
    skipped: dict[Path, SkipReason] = field(default_factory=dict)


def _get_skip_reason(file: Path) -> SkipReason | None:
    if file.suffix.lower() in _UNSUPPORTED_IMAGE_SUFFIXES:
        return SkipReason.UNSUPPORTED_FORMAT
    if file.suffix.lower() not in _IMAGE_SUFFIXES or file.is_fifo():  # reading a pipe would block
        return SkipReason.NOT_AN_IMAGE
    return SkipReason.REPORT if _REPORT_FILE_NAME.fullmatch(file.name) else None


def _add_directory(directory: Path, listing: ImageListing, visited: set[Path]) -> None:
    if directory.resolve() in visited:
        listing.skipped[directory] = SkipReason.ALREADY_LISTED
        return
    visited.add(directory.resolve())
    try:
        entries = sorted((entry.is_dir(), entry) for entry in directory.iterdir())
    except OSError:
        listing.skipped[directory] = SkipReason.UNREADABLE_DIRECTORY
        return
    for is_directory, entry in entries:
        if entry.name.startswith("."):
            listing.skipped[entry] = SkipReason.HIDDEN
        elif is_directory:
            _add_directory(entry, listing, visited)
        elif reason := _get_skip_reason(entry):
            listing.skipped[entry] = reason
        else:
            listing.images.append(entry)


def list_images(directory: Path) -> ImageListing:
    """List the images of `directory` sorted by name, and then those of each subdirectory."""
    listing = ImageListing()
    _add_directory(directory, listing, visited=set())
    return listing
