"""The files of `count`: overlays, and datasets in COCO and YOLO format. None replaces an existing file."""

import io
import json
import re
import shutil
import unicodedata
import uuid
from collections.abc import Mapping, Sequence
from itertools import count
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeAlias

from ..core.errors import InvalidInputError
from ..core.file_io import sanitize_name, write_numbered_files
from ..core.prompts.morphology import get_lemma

if TYPE_CHECKING:
    from ..api.images import CountingImage
    from ..counters.types import ImageCounts

ImageEntry: TypeAlias = Mapping[str, Any]  # an element of `images` in the JSON of `count`

DATASET_MARKER = ".count-token-export"  # identifies a dataset after its directory is renamed
OVERLAY_NAME_PATTERN = re.compile(r"[\w-]+_\d{5,9}_overlay\.png")
MAX_OVERLAY_STEM_LENGTH = 36  # `sanitize_name` must not truncate "_unverified"
MAX_DATASET_STEM_BYTES = 200  # leaves room for the suffixes in a 255-byte file name
COPIED_FORMAT_SUFFIXES = {"JPEG": ".jpg", "MPO": ".jpg", "PNG": ".png"}
LOSSY_FORMATS = ("JPEG", "MPO", "HEIF", "AVIF")
JPEG_QUALITY = 95


def is_count_output(path: Path, input_directory: Path) -> bool:
    """Return whether the image at `path` is an overlay, or is in a dataset that lies below `input_directory`."""
    dataset_directory = path.parent.parent
    is_in_dataset = input_directory in dataset_directory.parents and (dataset_directory / DATASET_MARKER).exists()
    return is_in_dataset or bool(OVERLAY_NAME_PATTERN.fullmatch(path.name))


def save_overlay(path: Path, image: "CountingImage", counts: "ImageCounts", output_directory: Path) -> Path:
    """Draw `counts`, whose boxes are in the pixels of the file at `path`, on `image`. Returns the new file."""
    from ..api.boxes import scale_counts
    from ..core.image_io.tensors import encode_png
    from ..core.reporting import create_metadata_entry
    from ..core.visualization import draw_numbered_boxes

    _, _, height, width = image.pixels.shape
    overlay = draw_numbered_boxes(image.pixels, scale_counts(counts, 1 / image.reduction_factor, (height, width)))
    name = _add_status_suffix(sanitize_name(path.stem)[:MAX_OVERLAY_STEM_LENGTH], verified=counts.verified)
    data = encode_png(overlay, count_token=[create_metadata_entry(name, str(counts), verified=counts.verified)])
    _, (overlay_path,) = write_numbered_files(output_directory, name, lambda stem: {f"{stem}_overlay.png": data})
    return overlay_path


def export_dataset(entries: Sequence[ImageEntry], format_name: str, output_directory: Path) -> tuple[Path, list[Path]]:
    """Write the images and boxes of `entries` to a new directory such as coco_00001, which appears only when complete.

    Returns:
        The directory, and the path in it of each entry's image.
    """
    partial_directory = output_directory / f".{uuid.uuid4().hex}.part"
    try:
        (partial_directory / "images").mkdir(parents=True)
        (partial_directory / DATASET_MARKER).write_text("`count-token count` skips this directory.\n")
        file_names = []
        for entry, stem in zip(entries, _create_unique_stems(entries), strict=True):
            suffix, data = _encode_dataset_image(Path(entry["file"]))
            file_names.append(stem + suffix)
            (partial_directory / "images" / file_names[-1]).write_bytes(data)
        class_names = [get_lemma(noun_entry["noun"]) for noun_entry in entries[0]["nouns"]]
        for name, text in DATASET_ENCODERS[format_name](entries, file_names, class_names).items():
            (partial_directory / name).parent.mkdir(exist_ok=True)
            (partial_directory / name).write_bytes(text.encode())
        directory = _publish_directory(partial_directory, format_name)
    except OSError as error:
        raise InvalidInputError(f"Cannot write to {output_directory}: {error.strerror or error}.") from error
    finally:
        shutil.rmtree(partial_directory, ignore_errors=True)
    return directory, [directory / "images" / file_name for file_name in file_names]


def _publish_directory(partial_directory: Path, name: str) -> Path:
    """Rename `partial_directory` to name_00001, or to the number after the highest one that is in use."""
    while True:
        used_names = (path.name.lower() for path in partial_directory.parent.iterdir())
        matches = (re.fullmatch(rf"{name}_(\d{{5,}})", used_name) for used_name in used_names)
        number = 1 + max((int(match[1]) for match in matches if match), default=0)
        directory = partial_directory.with_name(f"{name}_{number:05}")
        try:
            return partial_directory.rename(directory)
        except OSError:  # a rename never replaces a directory that has files, such as a concurrent export's
            if not directory.exists():
                raise


def _add_status_suffix(stem: str, *, verified: bool) -> str:
    return stem if verified else f"{stem}_unverified"


def _create_unique_stems(entries: Sequence[ImageEntry]) -> list[str]:
    """Return file stems that differ on every file system. YOLO pairs an image with its labels by the stem alone."""
    stems: dict[str, str] = {}  # by case-folded stem
    for entry in entries:
        printable_stem = "".join(char if char.isprintable() else "_" for char in Path(entry["file"]).stem)
        encoded_stem = unicodedata.normalize("NFC", printable_stem).encode()[:MAX_DATASET_STEM_BYTES]
        base = encoded_stem.decode(errors="ignore").lstrip(".") or "image"
        numbered_stems = (f"{base}_{number}" if number > 1 else base for number in count(1))
        candidates = (_add_status_suffix(stem, verified=entry["verified"]) for stem in numbered_stems)
        stem = next(candidate for candidate in candidates if candidate.casefold() not in stems)
        stems[stem.casefold()] = stem
    return list(stems.values())


def _encode_dataset_image(path: Path) -> tuple[str, bytes]:
    """Return the suffix and content of an image that every tool decodes to the pixels that were counted.

    Tools differ in whether they apply the EXIF orientation, transparency and 16 bits, so such a file is converted.
    """
    from PIL import ExifTags, Image

    from ..core.image_io.color_profiles import read_color_profile
    from ..core.image_io.decoding import decode_8_bit, get_bit_depth, open_image

    with open_image(path) as file:
        is_opaque_8_bit = get_bit_depth(file) == 8 and file.mode in ("L", "RGB") and not file.has_transparency_data
        profile = read_color_profile(file)
        is_portable = is_opaque_8_bit and file.format in COPIED_FORMAT_SUFFIXES
        if is_portable and file.getexif().get(ExifTags.Base.Orientation, 1) == 1:
            return COPIED_FORMAT_SUFFIXES[file.format], path.read_bytes()
        srgb_image = profile.to_srgb(decode_8_bit(file))
        image = Image.new("RGB", srgb_image.size, "white")  # a new image has none of the file's metadata
        image.paste(srgb_image, mask=srgb_image if srgb_image.mode == "RGBA" else None)
        is_lossy = file.format in LOSSY_FORMATS
    buffer = io.BytesIO()
    image.save(buffer, "JPEG" if is_lossy else "PNG", quality=JPEG_QUALITY)
    return ".jpg" if is_lossy else ".png", buffer.getvalue()


def _encode_coco(entries: Sequence[ImageEntry], file_names: list[str], class_names: list[str]) -> dict[str, str]:
    images = []
    annotations: list[dict[str, Any]] = []
    for image_id, (entry, file_name) in enumerate(zip(entries, file_names, strict=True), start=1):
        fields = {key: entry[key] for key in ("width", "height", "verified", "confidence", "doubt")}
        images.append({"id": image_id, "file_name": file_name, "source_file": entry["file"], **fields})
        for category_id, noun_entry in enumerate(entry["nouns"], start=1):
            for box, score in zip(noun_entry["boxes"], noun_entry["scores"], strict=True):
                ids = {"id": len(annotations) + 1, "image_id": image_id, "category_id": category_id}
                geometry = {"bbox": box, "area": box[2] * box[3], "segmentation": [], "iscrowd": 0}
                annotations.append(ids | geometry | {"score": score, "verified": noun_entry["verified"]})
    categories = [{"id": number, "name": name, "supercategory": name} for number, name in enumerate(class_names, 1)]
    header = {"info": {"description": "Model-labelled by count-token"}, "licenses": [], "categories": categories}
    return {"annotations.json": json.dumps(header | {"images": images, "annotations": annotations})}


def _encode_yolo(entries: Sequence[ImageEntry], file_names: list[str], class_names: list[str]) -> dict[str, str]:
    """Return the files by relative path. A label has no field for the status, so data.yaml lists verified images."""
    files = {"verified.txt": "", "unverified.txt": ""}
    for entry, file_name in zip(entries, file_names, strict=True):
        files["verified.txt" if entry["verified"] else "unverified.txt"] += f"./images/{file_name}\n"
        files[f"labels/{Path(file_name).stem}.txt"] = "".join(
            f"{class_id} {_format_yolo_box(box, entry['width'], entry['height'])}\n"
            for class_id, noun_entry in enumerate(entry["nouns"])
            for box in noun_entry["boxes"]
        )
    names = json.dumps(class_names, ensure_ascii=False)  # JSON is valid YAML
    return files | {"data.yaml": f"train: verified.txt\nval: verified.txt\nnc: {len(class_names)}\nnames: {names}\n"}


def _format_yolo_box(box: Sequence[int], image_width: int, image_height: int) -> str:
    """Convert an xywh `box` in pixels to its center and size, as fractions of the image."""
    x, y, width, height = box
    center = (x + width / 2) / image_width, (y + height / 2) / image_height
    return " ".join(f"{value:.8f}" for value in (*center, width / image_width, height / image_height))


DATASET_ENCODERS = {"coco": _encode_coco, "yolo": _encode_yolo}
