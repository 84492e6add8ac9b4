"""Reads the JSON of `--boxes`: a list of boxes, or the output of `count --json` with the user's corrections."""

import json
import operator
import os
import unicodedata
import zlib
from collections.abc import Sequence
from itertools import takewhile
from pathlib import Path, PureWindowsPath
from typing import Any

from ..core.errors import InvalidInputError, get_first_line
from ..core.prompts.morphology import get_lemma
from ..core.validation import MAX_EDIT_PIXELS

MAX_JSON_BYTES = 64 * 2**20
MAX_COORDINATE = 10**9
MAX_QUOTED_LENGTH = 80
ERROR_CONTEXT_LENGTH = 30  # characters on each side of a syntax error
BOX_KEYS = ("x", "y", "width", "height")  # of ComfyUI's bounding boxes

Box = list[float]  # x0, y0, x1, y1


def compute_boxes_checksum(boxes: Sequence[Sequence[float]]) -> str:
    """Return a CRC-32 of the xywh `boxes`. `count` lists each box twice, and this shows which list was edited."""
    return f"crc32:{zlib.crc32(json.dumps([list(map(float, box)) for box in boxes]).encode()):08x}"


def select_boxes(entry: Any, image_path: Path, nouns: Sequence[str]) -> tuple[list[Box], list[str]]:
    """Return the boxes of `nouns` in `image_path`, and their labels. `entry` is from `load_boxes_json`."""
    if isinstance(entry, list):
        return _parse_boxes(entry), _parse_labels(entry)
    if not isinstance(entry, dict) or not entry.keys() & {"images", "nouns", "boxes"}:
        raise InvalidInputError(
            f"--boxes must be a list such as [[40, 25, 80, 60]], or the output of count --json, "
            f"not {_quote_value(entry)}."
        )
    if entry.keys() & {"images", "file"}:
        entry = _find_image_entry(entry.get("images", [entry]), image_path)
    if entry.keys() >= {"width", "height"}:
        _validate_image_size(entry, image_path)
    if "nouns" not in entry:
        return _parse_boxes(entry.get("boxes")), _parse_labels(entry["boxes"])
    return _select_nouns(_parse_boxes_by_noun(entry), nouns)


def load_boxes_json(argument: str) -> Any:
    """Parse `argument`, which is JSON or the path of a JSON file."""
    source: str | bytes = argument.strip()
    name = "--boxes"
    # Path.exists raises an error for JSON that is longer than a file name.
    if source[:1] not in ("[", "{") or os.path.exists(argument):  # noqa: PTH110
        name = f"The --boxes file {argument}"
        try:
            with Path(argument).open("rb") as file:
                source = file.read(MAX_JSON_BYTES + 1)
        except OSError as error:
            raise InvalidInputError(
                f"--boxes must be JSON such as [[40, 25, 80, 60]], or a file. Cannot read {_quote_value(argument)}: "
                f"{error.strerror}."
            ) from error
        if len(source) > MAX_JSON_BYTES:
            raise InvalidInputError(f"{name} is too large; the limit is {MAX_JSON_BYTES} bytes.")
    try:
        return json.loads(source)  # detects UTF-8, UTF-16 and UTF-32, with or without a byte order mark
    except json.JSONDecodeError as error:
        context = error.doc[max(error.pos - ERROR_CONTEXT_LENGTH, 0) : error.pos + ERROR_CONTEXT_LENGTH]
        context = " ".join(context.split())
        raise InvalidInputError(
            f"{name} is not valid JSON at line {error.lineno}, column {error.colno}, near `{context}`: {error.msg}. "
            "JSON has straight double quotes, no comments, and no comma before ] or }."
        ) from error
    except UnicodeDecodeError as error:
        raise InvalidInputError(f"{name} is not Unicode text. Save it as UTF-8.") from error
    except (ValueError, RecursionError) as error:
        raise InvalidInputError(f"{name} is not valid JSON: {get_first_line(error)}.") from error


def _quote_value(value: Any) -> str:
    text = json.dumps(value, ensure_ascii=False)
    return text if len(text) <= MAX_QUOTED_LENGTH else f"{text[:MAX_QUOTED_LENGTH]}..."


def _validate_entries(entries: Any, list_key: str, name_key: str) -> None:
    if not isinstance(entries, list) or not all(
        isinstance(entry, dict) and isinstance(entry.get(name_key), str) for entry in entries
    ):
        raise InvalidInputError(
            f"In --boxes, `{list_key}` must be a list of objects with a `{name_key}`, as count --json writes it, "
            f"not {_quote_value(entries)}."
        )


def _find_image_entry(entries: Any, image_path: Path) -> dict[str, Any]:
    """Return the entry for `image_path`. If its `file` no longer exists, the trailing path components decide."""

    def count_common_parts(entry: dict[str, Any]) -> int:
        paths = entry["file"], str(image_path.absolute())
        # PureWindowsPath splits at both separators, so the JSON may come from another system.
        parts = [PureWindowsPath(unicodedata.normalize("NFC", path)).parts[::-1] for path in paths]
        return sum(takewhile(bool, map(operator.eq, *parts)))

    _validate_entries(entries, "images", "file")
    if not image_path.exists():
        raise InvalidInputError(f"There is no image at {image_path}.")
    moved_entries = [entry for entry in entries if not os.path.exists(entry["file"])]  # noqa: PTH110
    max_part_count = max(map(count_common_parts, moved_entries), default=0)
    matches = [entry for entry in entries if entry not in moved_entries and image_path.samefile(entry["file"])]
    matches = matches or [entry for entry in moved_entries if count_common_parts(entry) == max_part_count > 0]
    if len(matches) != 1:
        raise InvalidInputError(
            f"--boxes must have one entry whose `file` is {image_path}, but it has {len(matches)} among "
            f"{_quote_value([entry['file'] for entry in matches or entries])}."
        )
    return matches[0]


def _validate_image_size(entry: dict[str, Any], image_path: Path) -> None:
    from ..core.image_io.decoding import decode_8_bit, open_image

    with open_image(image_path, MAX_EDIT_PIXELS) as file:
        width, height = decode_8_bit(file).size
    if (entry["width"], entry["height"]) != (width, height):
        raise InvalidInputError(
            f"--boxes is for an image of {_quote_value(entry['width'])} x {_quote_value(entry['height'])} pixels, "
            f"but {image_path} is {width} x {height}."
        )


def _parse_boxes_by_noun(entry: dict[str, Any]) -> dict[str, list[Box]]:
    """Return the boxes by the noun's lemma. Either the image's `boxes` or those of its `nouns` may have been edited."""
    _validate_entries(entry["nouns"], "nouns", "noun")
    boxes_by_noun: dict[str, list[Box]] = {}
    for noun_entry in entry["nouns"]:
        boxes_by_noun.setdefault(get_lemma(noun_entry["noun"]), []).extend(_parse_boxes(noun_entry.get("boxes")))
    if "boxes" not in entry:
        return boxes_by_noun
    image_boxes = _parse_boxes(entry["boxes"])
    noun_boxes = [box for boxes in boxes_by_noun.values() for box in boxes]
    if sorted(image_boxes) == sorted(noun_boxes) or _is_unedited(image_boxes, entry):
        return boxes_by_noun
    if not _is_unedited(noun_boxes, entry):
        raise InvalidInputError(
            f"In --boxes, the image's `boxes` ({len(image_boxes)}) differ from those of its `nouns` "
            f"({len(noun_boxes)}). Make them equal, or delete the image's `boxes`."
        )
    if len(boxes_by_noun) == 1:
        return dict.fromkeys(boxes_by_noun, image_boxes)
    if new_boxes := [box for box in image_boxes if box not in noun_boxes]:
        raise InvalidInputError(
            f"In --boxes, the new box {_quote_value(_to_xywh(new_boxes[0]))} has no noun. "
            "Put it in the `boxes` of one of "
            "the `nouns`, and delete the image's `boxes`."
        )
    return {noun: [box for box in boxes if box in image_boxes] for noun, boxes in boxes_by_noun.items()}


def _is_unedited(boxes: list[Box], entry: dict[str, Any]) -> bool:
    return compute_boxes_checksum(list(map(_to_xywh, boxes))) == entry.get("boxes_checksum")


def _select_nouns(boxes_by_noun: dict[str, list[Box]], nouns: Sequence[str]) -> tuple[list[Box], list[str]]:
    """Return the boxes of `nouns`, and their labels. A single noun may differ, as after `count --like`."""
    if len(boxes_by_noun) == len(nouns) == 1:
        return next(iter(boxes_by_noun.values())), []
    if missing_nouns := [noun for noun in nouns if get_lemma(noun) not in boxes_by_noun]:
        raise InvalidInputError(
            f'--boxes has no `noun` "{missing_nouns[0]}", only {_quote_value(list(boxes_by_noun))}.'
        )
    pairs = [(box, noun) for noun in nouns for box in boxes_by_noun[get_lemma(noun)]]
    return [box for box, _ in pairs], [noun for _, noun in pairs]


def _parse_labels(items: list[Any]) -> list[str]:
    labels = [item.get("label") or "" if isinstance(item, dict) else "" for item in items]
    if not all(isinstance(label, str) for label in labels):
        raise InvalidInputError(f"In --boxes, each `label` must be a noun, not {_quote_value(labels)}.")
    return labels


def _parse_boxes(items: Any) -> list[Box]:
    if not isinstance(items, list):
        raise InvalidInputError(
            f"In --boxes, `boxes` must be a list such as [[40, 25, 80, 60]], not {_quote_value(items)}."
        )
    return [_parse_box(item, number) for number, item in enumerate(items, start=1)]


def _parse_box(item: Any, number: int) -> Box:
    values: Any = [item.get(key) for key in BOX_KEYS] if isinstance(item, dict) else item
    has_four_values = isinstance(values, list) and len(values) == 4
    if not has_four_values or not all(type(value) in (int, float) and abs(value) < MAX_COORDINATE for value in values):
        raise InvalidInputError(
            f"In --boxes, box {number} must be four numbers, [left, top, width, height] in pixels, "
            f"not {_quote_value(item)}. "
            "A list of one box is [[40, 25, 80, 60]]."
        )
    x, y, width, height = values
    if min(width, height) < 1:
        raise InvalidInputError(
            f"In --boxes, box {number} must be at least 1 pixel wide and high: {_quote_value(item)}."
        )
    return [x, y, x + width, y + height]


def _to_xywh(box: Box) -> list[float]:
    x0, y0, x1, y1 = box
    return [x0, y0, x1 - x0, y1 - y0]
