"""Finds the fields of JSON and of `key: value` lines, with their offsets. The JSON need not be valid."""

import re
from collections.abc import Iterator
from functools import lru_cache
from typing import NamedTuple

from . import vocabulary

JSON_START_PATTERN = re.compile(r"""\A\s*\[(?=\s*["{])|\{(?=\s*(?:["“'][^\n{}|]{1,80}?["”']\s*[:,]|\w+\s*:\s*["']))""")
# A quote closes a string only before a delimiter, so an unescaped inner quote is tolerated.
STRING_REGEX = "|".join(
    rf"{left}((?:[^{right}\\\n]+|\\.|{right}(?![ \t\r]*(?:[,:}}\]]|//|$)))*){right}?"
    for left, right in ('""', "''", "“”")
)
JSON_TOKEN_PATTERN = re.compile(rf"""(?:{STRING_REGEX}|([^\s{{}}\[\],:"][^{{}}\[\],:"\n]*))(\s*:)?|[{{}}\[\]]""", re.M)
BARE_GROUP, COLON_GROUP = 4, 5  # of JSON_TOKEN_PATTERN; groups 1 to 3 are the contents of strings
ESCAPE_PATTERN = re.compile(r"\\(?:u[0-9a-fA-F]{4}|.)")
ESCAPE_MASKS = {r"\n": " \n", r"\"": ' "'}
LINE_PATTERN = re.compile(
    r"""^([ \t]*(?:[-*•] +)?)(?:["*]{0,2}([A-Za-z][A-Za-z_ /&-]{0,30})["*]{0,2} ?[:=][ \t*]*)?(.*)""", re.M
)
QUOTED_VALUE_PATTERN = re.compile(r""""[^"]+"|'[^']+'|“[^”]+”""")
MAX_KEY_WORDS = 3  # more words before a colon are prose
MAX_DEPTH = 16  # deeper keys are left out of a field's path


class Field(NamedTuple):
    keys: tuple[str, ...]  # from the outermost to the innermost, in lower case with spaces between words
    start: int  # character offsets of the value, without its quotes
    end: int
    object_offset: int  # of the enclosing object, which siblings share
    syntax: str  # "string" or "bare" in JSON, or "line"

    @property
    def key(self) -> str:
        return self.keys[-1] if self.keys else ""


@lru_cache(maxsize=1024)
def _normalize_key(key: str) -> str:
    """Return "apple count" for "appleCount" or "apple_count"."""
    return " ".join(re.findall(r"[^\W_]+", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", key).lower()))


@lru_cache(maxsize=1024)
def _is_negative_key(key: str) -> bool:
    return not vocabulary.NEGATIVE_KEYS.isdisjoint(key.split())


def is_excluded_field(field: Field, field_count: int) -> bool:
    """Return whether `field` holds negatives, lettering or camera settings. A lone field is the whole description."""
    is_setting = any(key.rpartition(" ")[2] in vocabulary.NON_SCENE_KEYS for key in field.keys)
    return (is_setting and field_count > 1) or any(map(_is_negative_key, field.keys))


def _scan_json(text: str, offset: int) -> tuple[list[Field], int]:
    """Return the scalar values of the object or array at `offset`, and the offset of its end."""
    fields = []
    containers: list[tuple[tuple[str, ...], int]] = [((), offset)]  # keys and offset
    local_keys: tuple[str, ...] = ()
    for match in JSON_TOKEN_PATTERN.finditer(text, offset):
        parent_keys, object_offset = containers[-1]
        if match[COLON_GROUP]:
            local_keys = (_normalize_key(match[0]),)
            continue
        if group := match.lastindex:
            syntax = "bare" if group == BARE_GROUP else "string"
            fields.append(Field(parent_keys + local_keys, *match.span(group), object_offset, syntax))
        elif match[0] in "{[":
            containers.append(((parent_keys + local_keys)[:MAX_DEPTH], match.start()))
        elif containers.pop() and len(containers) == 1:
            return fields, match.end()
        local_keys = ()
    return fields, len(text)


def _scan_lines(text: str, start: int, end: int) -> Iterator[Field]:
    """Yield the values of `key: value` lines, and the lines under a key that has no value."""
    containers: list[tuple[int, tuple[str, ...], int]] = []  # indentation, keys and offset
    object_offset = start
    for match in LINE_PATTERN.finditer(text, start, end):
        indentation, key, value = len(match[1]), _normalize_key(match[2] or ""), match[3].rstrip(", \t\r")
        if key.count(" ") >= MAX_KEY_WORDS:
            continue
        previous_depth = len(containers)
        while containers and (key or not value) and containers[-1][0] >= indentation:
            containers.pop()
        parent_keys = containers[-1][1] if containers else ()
        if len(containers) < previous_depth or (match[1].strip() and key in vocabulary.NOUN_KEYS):
            object_offset = match.start()
        if key and not value:
            containers.append((indentation, (*parent_keys, key)[:MAX_DEPTH], match.start()))
            object_offset = match.start()
        elif value and (key or parent_keys):
            keys = (*parent_keys, key) if key else parent_keys
            yield Field(keys, match.start(3), match.start(3) + len(value), object_offset, "line")


def _mask_json(text: str, fields: list[Field], start: int, end: int) -> Iterator[str]:
    """Yield `text[start:end]` with spaces for keys and syntax, and a semicolon after every value."""
    offset = start
    for field in fields:
        value = text[field.start : field.end]
        if "\\" in value:
            value = ESCAPE_PATTERN.sub(lambda match: ESCAPE_MASKS.get(match[0], " " * len(match[0])), value)
        yield (";" if field.start > offset else "").ljust(field.start - offset) + value
        offset = field.end
    yield (";" if end > offset else "").ljust(end - offset)


def _mask_lines(text: str, fields: list[Field], start: int, end: int) -> Iterator[str]:
    """Yield `text[start:end]` without the quotes around a whole value, unless its key marks lettering."""
    offset = start
    for field in fields:
        is_lettering = field.key.rpartition(" ")[2] in vocabulary.LETTERING_KEYS
        if not is_lettering and QUOTED_VALUE_PATTERN.fullmatch(text, field.start, field.end):
            yield f"{text[offset : field.start]} {text[field.start + 1 : field.end - 1]} "
            offset = field.end
    yield text[offset:end]


def parse_fields(text: str) -> tuple[str, list[Field]]:
    """Return `text` as prose of the same length, in which every JSON value is a sentence, and its fields in order."""
    pieces: list[str] = []
    fields: list[Field] = []
    offset = 0
    while offset < len(text):
        match = JSON_START_PATTERN.search(text, offset)
        json_start = match.end() - 1 if match else len(text)
        line_fields = list(_scan_lines(text, offset, json_start))
        pieces += _mask_lines(text, line_fields, offset, json_start)
        json_fields, offset = _scan_json(text, json_start)
        pieces += _mask_json(text, json_fields, json_start, offset)
        fields += line_fields + json_fields
    return "".join(pieces), fields
