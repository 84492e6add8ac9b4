"""The `fix` command."""

from argparse import Namespace
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any

from ..api import options as api_options
from ..api.counting import load_exemplar
from ..api.editing import fix_count
from ..api.models import create_counter_config, validate_nouns
from ..core.errors import DownloadError, InvalidInputError, ModelLoadError, is_out_of_memory
from ..core.prompts.lists import parse_counts
from .arguments import MASK_OPTIONS, get_model_arguments, parse_exemplar_boxes
from .boxes_json import load_boxes_json, select_boxes
from .inputs import describe_skipped_files, has_missed_images, list_input_images, serialize_skipped_files
from .output import OUT_OF_MEMORY_MESSAGE, CommandOutput, create_output_directory, save_command_result, show_progress

if TYPE_CHECKING:
    from ..core.results import ProgressCallback


def run_fix_command(options: Namespace) -> CommandOutput:
    request, _ = api_options.parse_fix_targets(
        options.noun, options.count, options.prompt, has_model=bool(options.model), has_exemplar=any(options.like)
    )
    arguments = _get_fix_arguments(options)
    boxes_document = None if options.boxes is None else load_boxes_json(options.boxes)
    mask_paths = [path for name in MASK_OPTIONS if (path := getattr(options, name))]
    listing = list_input_images(options.images, [*mask_paths, options.out])
    is_batch = len(listing.images) > 1 or has_missed_images(listing)
    names_each_image = isinstance(boxes_document, dict) and "images" in boxes_document
    if len(listing.images) > 1 and options.boxes is not None and not names_each_image:
        raise InvalidInputError("For several images, --boxes must be the output of count --json, which names each.")

    def fix_image(path: Path, on_progress: "ProgressCallback") -> CommandOutput:
        boxes, labels = (None, []) if options.boxes is None else select_boxes(boxes_document, path, request.nouns)
        result = fix_count(path, boxes=boxes, box_labels=labels, on_progress=on_progress, **arguments)
        data, text = save_command_result(result, options.out, source_name=path.stem if is_batch else "")
        data |= {"quality": result.quality, "needs_retouch": result.needs_retouch}
        return {"file": str(path), **data, "before": result.baseline.counts.count}, text

    data: dict[str, Any]
    with create_output_directory(options.out):
        if is_batch:
            if arguments["exemplar"]:
                arguments["exemplar"] = load_exemplar(listing.images[0], arguments["exemplar"])
            else:  # a noun that cannot be counted fails here, and not once for each image
                counter_config = create_counter_config(options.detector, options.threshold, model=options.model)
                validate_nouns(request.nouns, counter_config, options.model)
            data, text = _fix_images(listing.images, fix_image)
            data["verified"] = data["verified"] and not has_missed_images(listing)
        else:
            with show_progress() as on_progress:
                entry, text = fix_image(listing.images[0], on_progress)
            data = entry | {"images": [entry], "errors": []}
    return data | {"skipped": serialize_skipped_files(listing)}, "\n".join([text, *describe_skipped_files(listing)])


def _get_fix_arguments(options: Namespace) -> dict[str, Any]:
    """Return the arguments of `fix_count` that all images share, with the masks decoded."""
    arguments = get_model_arguments(options) | {name: getattr(options, name) for name in ("noun", "count", "prompt")}
    arguments |= {"erase": parse_counts(options.erase), "exemplar": parse_exemplar_boxes(options) or None}
    for name, option in MASK_OPTIONS.items():
        if path := getattr(options, name):
            from ..api.masks import load_mask

            arguments[name] = load_mask(path, option)
    return arguments | {"extend": options.extend, "is_command_line": True}


def _fix_images(paths: Sequence[Path], fix_image: Callable[[Path, "ProgressCallback"], CommandOutput]) -> CommandOutput:
    """Call `fix_image` on each of `paths`. An image that fails is listed in `errors`, and the others continue."""
    entries = []
    errors = []
    texts = []
    for index, path in enumerate(paths):
        try:
            with show_progress(prefix=f"{index + 1}/{len(paths)} {path.name}: ") as on_progress:
                entry, text = fix_image(path, on_progress)
        except (DownloadError, ModelLoadError) as error:  # it would recur, after as long a wait, for every image
            message = f"{error} Images that were not processed: {len(paths) - index}, from {path} on."
            errors += [{"file": str(remaining_path), "error": message} for remaining_path in paths[index:]]
            break
        except (InvalidInputError, OSError) as error:
            errors.append({"file": str(path), "error": str(error) if str(path) in str(error) else f"{path}: {error}"})
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            errors.append({"file": str(path), "error": f"{path}: {OUT_OF_MEMORY_MESSAGE}"})
        else:
            entries.append(entry)
            texts.append(f"{path}: {text}\n")
    if not entries:
        raise InvalidInputError(" ".join(dict.fromkeys(entry["error"] for entry in errors)))
    verified_count = sum(entry["verified"] for entry in entries)
    retouch_count = sum(entry["needs_retouch"] for entry in entries)
    texts.append(f"Verified images: {verified_count} of {len(paths)}. In need of retouching: {retouch_count}.")
    data = {
        "verified": verified_count == len(paths),
        "needs_retouch": retouch_count > 0,
        "quality": min(entry["quality"] for entry in entries),
    }
    return data | {"images": entries, "errors": errors}, "\n".join(texts)
