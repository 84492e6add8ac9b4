"""Parsers of list inputs: styles, nouns, counts and box coordinates."""

import re

from ..errors import InvalidInputError
from ..validation import MAX_COUNT, MAX_LIST_LENGTH, validate_range
from .morphology import get_lemma
from .tokenizer import normalize_text


def parse_list(text: str, name: str) -> tuple[str, ...]:
    """Split `text` at commas, semicolons, tabs and line breaks. `name` is the input's plural name in error messages."""
    items = tuple(item for part in re.split(r"[,;\t\r\n，、]", text) if (item := normalize_text(part).strip("\"' ")))
    lemmas = [get_lemma(item) for item in items]
    if duplicate := next((item for i, item in enumerate(items[:MAX_LIST_LENGTH]) if lemmas[i] in lemmas[:i]), None):
        raise InvalidInputError(f'"{duplicate}" is in the {name} twice. List each once.')
    if len(items) > MAX_LIST_LENGTH:
        raise InvalidInputError(f"There are {len(items)} {name}; the limit is {MAX_LIST_LENGTH}.")
    return items


def parse_counts(text: str) -> tuple[int, ...]:
    """Return the sorted counts or instance ids of a text such as "1-25", "2, 4, 6-8" or "#2 and #5"."""
    counts: set[int] = set()
    unprefixed = re.sub(r"(?i)#|\bno\.", " ", text)
    for item in parse_list(re.sub(r"(?i)\band\b|(?<=\d) +(?=\d)", ",", unprefixed), "numbers"):
        if not (match := re.fullmatch(r"(\d{1,9})(?: ?(?:-|–|to|\.\.) ?(\d{1,9}))?", item)):
            raise InvalidInputError(f'"{item}" is not a whole number, or a range such as 1-25.')
        first, last = sorted((int(match[1]), int(match[2] or match[1])))
        validate_range("Each number", first, 1, MAX_COUNT)
        validate_range("Each number", last, 1, MAX_COUNT)
        counts.update(range(first, last + 1))
    return tuple(sorted(counts))


def parse_box(text: str) -> list[float]:
    """Convert "X,Y,W,H" in pixels to an xyxy box."""
    parts = re.split(r"[,;\s]+", normalize_text(text).strip("()[] "))
    if len(parts) != 4 or not all(re.fullmatch(r"-?\d{1,9}(\.\d+)?", part) for part in parts):
        raise InvalidInputError(f'"{text}" is not a box. Give left, top, width, height in pixels, such as 40,25,80,60.')
    x, y, width, height = map(float, parts)
    return [x, y, x + width, y + height]
