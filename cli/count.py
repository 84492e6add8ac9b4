"""The `count` command."""

from argparse import Namespace
from collections.abc import Sequence
from contextlib import ExitStack
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..api import options as api_options
from ..api.counting import count_objects, load_exemplar
from ..core.errors import InvalidInputError, UnreadableImageError
from ..core.prompts.request import parse_request
from .annotations import export_dataset, save_overlay
from .arguments import DEFAULT_OUTPUT_DIRECTORY, parse_exemplar_boxes
from .boxes_json import compute_boxes_checksum
from .inputs import describe_skipped_files, has_missed_images, list_input_images, serialize_skipped_files
from .output import CommandOutput, create_output_directory

if TYPE_CHECKING:
    from ..api.images import CountingImage
    from ..counters.types import ImageCounts


def run_count_command(options: Namespace) -> CommandOutput:
    exemplar_boxes = parse_exemplar_boxes(options)
    noun = api_options.get_noun(options.noun, has_exemplar=bool(exemplar_boxes))
    request = parse_request(noun, options.expect)
    if options.out and not options.export:
        raise InvalidInputError("--out is for --export. Add --export coco or --export yolo, or use --overlay.")
    export_directory = (options.out or DEFAULT_OUTPUT_DIRECTORY) if options.export else None
    listing = list_input_images(options.images)
    with ExitStack() as stack:
        for directory in filter(None, (options.overlay, export_directory)):
            stack.enter_context(create_output_directory(directory))
        data, lines = _count_images(listing.images, noun, exemplar_boxes, options)
        if options.overlay:
            lines.append(f"Saved the overlays in {options.overlay}.")
        if export_directory:
            lines.append(_export_images(data, options.export, export_directory))
    data["skipped"] = serialize_skipped_files(listing)
    if request.target_counts:
        is_complete = not data["errors"] and not has_missed_images(listing)
        data["verified"] = is_complete and all(entry["verified"] for entry in data["images"])
    return data, "\n".join([*lines, *describe_skipped_files(listing)])


def _count_images(
    paths: Sequence[Path], noun: str, exemplar_boxes: list[list[float]], options: Namespace
) -> tuple[dict[str, Any], list[str]]:
    """Count each image and save its overlay. Returns the JSON fields `images` and `errors`, and the text's lines."""
    from tqdm import tqdm

    from ..api.images import load_counting_image
    from ..core.reporting import COMMAND_TERMS, format_correction_advice

    counter_arguments = {"detector": options.detector, "threshold": options.threshold}
    counter_arguments["exemplar"] = load_exemplar(paths[0], exemplar_boxes) if exemplar_boxes else None
    entries = []
    errors = []
    lines = []
    advice = []
    for path in tqdm(paths, unit="image", leave=False, disable=None):
        try:
            image = load_counting_image(path)
        except UnreadableImageError as error:  # the other images are still counted
            errors.append({"file": str(path), "error": str(error)})
            continue
        counts = count_objects(image, noun, options.expect, **counter_arguments)
        entries.append(_serialize_counts(path, image, counts))
        if options.overlay:
            entries[-1]["overlay"] = str(save_overlay(path, image, counts, options.overlay))
        lines.append(f"{path}: {counts}")
        if not all(result.verified for result in counts.results):
            advice = [format_correction_advice(counts, COMMAND_TERMS)]
    if not entries:
        raise InvalidInputError(" ".join(entry["error"] for entry in errors))
    return {"images": entries, "errors": errors}, [*lines, *advice]


def _serialize_counts(path: Path, image: "CountingImage", counts: "ImageCounts") -> dict[str, Any]:
    entry = {"file": str(path), "width": image.width, "height": image.height, **counts.to_json()}
    return entry | {"boxes_checksum": compute_boxes_checksum(entry["boxes"])}


def _export_images(data: dict[str, Any], format_name: str, output_directory: Path) -> str:
    """Export the `images` of `data`, add the new paths to it, and return a line for the user."""
    entries = data["images"]
    directory, image_paths = export_dataset(entries, format_name, output_directory)
    data["export"] = str(directory)
    for entry, image_path in zip(entries, image_paths, strict=True):
        entry["exported_file"] = str(image_path)
    verified_count = sum(entry["verified"] for entry in entries)
    return f"Exported to {directory}. Verified images: {verified_count} of {len(entries)}."
