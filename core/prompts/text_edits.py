"""Replacements and deletions in a prompt that keep its JSON and its brackets valid."""

import re
from collections.abc import Collection, Iterable, Iterator
from itertools import groupby
from typing import NamedTuple

from .tokenizer import CLAUSE_SEPARATORS, MAX_LINK_WORDS, SENTENCE_ENDS, TokenizedPrompt

CLOSING_BRACKET_PATTERN = re.compile(r" *(?::\s*-?[\d.]+\s*)?[)\]]")  # with its weight, if any
DASHES = frozenset("–—")
CLAUSE_LINKS = frozenset("and with while plus the other remaining including , : - – —".split())


class TextEdit(NamedTuple):
    start: int  # character offsets
    end: int
    replacement: str


def apply_edits(text: str, edits: Iterable[TextEdit]) -> str:
    """Return `text` with `edits`. An edit that starts inside an earlier one is skipped."""
    pieces = []
    offset = 0
    for edit in sorted(edits, key=lambda edit: (edit.start, edit.start != edit.end, -edit.end)):
        if edit.start >= offset:
            pieces += [text[offset : edit.start], edit.replacement]
            offset = edit.end
    return "".join(pieces) + text[offset:]


def shift_span(edits: Iterable[TextEdit], span: tuple[int, int]) -> tuple[int, int]:
    """Return the character offsets that the unedited `span` has after `edits`."""
    preceding = [edit for edit in edits if edit.start < span[0] >= edit.end]
    shift = sum(len(edit.replacement) - (edit.end - edit.start) for edit in preceding)
    return span[0] + shift, span[1] + shift


def find_clause(text: TokenizedPrompt, index: int, *, stops_at_conjunction: bool = False) -> range:
    """Return the words from `index` to the end of their clause, with the conjunction or comma before them."""
    start, end = index, index + 1
    while text[start - 1] in CLAUSE_LINKS and start > index - MAX_LINK_WORDS:
        start -= 1
    terminators = CLAUSE_SEPARATORS | DASHES | {"", "and" if stops_at_conjunction else ""}
    while text[end] not in terminators and end < index + MAX_LINK_WORDS and not text.words[end].follows_bracket:
        end += 1
    return range(start, end)


def _is_written(text: TokenizedPrompt, index: int, marks: Collection[str]) -> bool:
    """Return whether the word at `index` is one of `marks` in the raw text, and does not stand for JSON syntax."""
    return text[index] in marks and text.raw_text[slice(*text.get_span(index, index + 1))].lower() == text[index]


def _create_deletion(text: TokenizedPrompt, start: int, end: int) -> TextEdit:
    """Delete a range of words in one sentence. At the sentence's start, the punctuation after it goes too."""
    start_offset, end_offset = text.get_span(start, end)
    field = text.get_field(start)
    if field and field.syntax == "bare":
        return TextEdit(field.start, field.end, "0")
    is_first = start == text.words[start].sentence_start or (field and text.words[start - 1].start < field.start)
    if is_first:
        while (
            end < len(text.words) and text.is_same_sentence(start, end) and _is_written(text, end, (*",.:;!?", "and"))
        ):
            end_offset = text.words[end].end
            end += 1
        end_offset += text.raw_text.startswith(" ", end_offset)
        start_offset = len(text.prose[:start_offset].rstrip("(["))
    else:
        start_offset = text.words[start - 1].end
    # Brackets and quotes are not words. Those that pair with one outside the range stay.
    deleted = text.prose[start_offset:end_offset]
    brackets = "".join(re.findall(r"[()\[\]{}]", deleted))
    for pair in ("()", "[]", "{}") * 3:
        brackets = brackets.replace(pair, "")
    while brackets.endswith(("(", "[")) and (match := CLOSING_BRACKET_PATTERN.match(text.prose, end_offset)):
        brackets, end_offset = brackets[:-1], match.end()
    return TextEdit(start_offset, end_offset, brackets)


def _is_delimiter(text: TokenizedPrompt, index: int) -> bool:
    """Return whether the word at `index` ends a sentence, or is the colon of a `key: value` line."""
    is_key_end = text[index] == ":" and text[index + 1] and not text.get_field(index) and text.get_field(index + 1)
    return text[index] in SENTENCE_ENDS or bool(is_key_end)


def create_deletions(text: TokenizedPrompt, indices: Iterable[int]) -> Iterator[TextEdit]:
    """Yield the edits that delete the words at `indices`. The end of a sentence or of a JSON value is kept."""
    sorted_indices = sorted(index for index in set(indices) if not _is_delimiter(text, index))
    for _, run in groupby(enumerate(sorted_indices), key=lambda item: item[1] - item[0]):
        run_indices = [index for _, index in run]
        yield _create_deletion(text, run_indices[0], run_indices[-1] + 1)
