"""Splits a prompt into words, numbers and weighted runs. Offsets refer to the raw text, which the model receives."""

import re
import unicodedata
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cached_property, lru_cache
from itertools import takewhile
from typing import Literal, NamedTuple

from text_to_num import text2num

from ..errors import InvalidInputError
from ..validation import MAX_PROMPT_LENGTH
from .fields import Field, is_excluded_field, parse_fields
from .vocabulary import FUNCTION_WORDS

LINE_BREAK = "\n"
REGION_BREAK = "\f"  # the token of the keyword BREAK, which separates a prompt's regions
CLAUSE_SEPARATORS = frozenset([*",;.!?:|", LINE_BREAK, REGION_BREAK])
SENTENCE_ENDS = frozenset([*".;!?", LINE_BREAK, REGION_BREAK])
ANSI_PATTERN = re.compile(r"(?:\x1b|\\u001[bB])(?:\[[\d;:?]*[A-Za-z]|\(B)")  # terminal colors, raw or JSON-escaped
WILDCARD_PATTERN = re.compile(r"\{[^{}|]*\|[^{}]*\}")
# LoRA tags, embeddings, wildcards, weights and brackets.
SYNTAX_REGEX = rf"<[^<>]*>|embedding:[^\s,]+|{WILDCARD_PATTERN.pattern}|:\s*-?[\d.]+\s*(?=[)\]])|[()\[\]{{}}\\*\"“”]"
# A comma is part of the number in "1,000" and "2,5 apples", but separates the tags of "f/1.8,5 apples".
DIGITS_REGEX = r"\d+(?:,\d{3}\b)+|(?:^|(?<=of )|(?<=and )|(?<=, ))\d+,\d+|(?:(?<![\w.])\.)?\d+(?:[./⁄]\d+)*"
NUMERO_REGEX = r"[Nn]o\.?(?= ?\d)"  # "No. 5"
LATIN_REGEX = "[A-Za-zÀ-ÖØ-öø-ɏμ]+"
# The number word of "three-panel" is a separate word, as the digit of "3-panel" is.
PANEL_COUNT_REGEX = (
    r"(?i:(?:two|three|four|five|six|seven|eight|nine|ten|twelve)(?=-(?:panel|frame|grid|scene|count)\b))"
)
LETTERS_REGEX = rf"{PANEL_COUNT_REGEX}|{LATIN_REGEX}(?:[-'’]{LATIN_REGEX})*|[^\W\d_A-Za-z]+"
WORD_PATTERN = re.compile(rf"(?=[^ ])(?:{SYNTAX_REGEX}|({DIGITS_REGEX}|{NUMERO_REGEX}|{LETTERS_REGEX}|\n|[^\s_]))")
QUOTATION_PATTERN = re.compile(
    r"""(?=["“«'‘])(?<!\w)(?:"[^"]+"|“[^“”]+”|«[^«»]+»|['‘](?=[^\W\d]|\d+ )[^'‘’\n]+['’](?!\w))"""
)
WEIGHT_PATTERN = re.compile(r"\\[()]|:\s*(-?(?:\d+\.?\d*|\.\d+))\s*\)|[()]")
NON_CARDINAL_PATTERN = re.compile(r"^and\b|\band$|(s|th|first|second|third)\b")  # text2num also accepts these
IDIOM_VALUES = {
    "half a dozen": 6, "a half dozen": 6, "half dozen": 6, "a baker's dozen": 13, "a dozen": 12, "dozen": 12,
    "one single": 1, "a single": 1, "single": 1, "a lone": 1, "a pair of": 2, "one pair of": 2, "pair of": 2,
    "a couple of": 2, "a trio of": 3, "trio of": 3, "a quartet of": 4, "quartet of": 4,
    "a duo of": 2, "duo of": 2, "a quintet of": 5, "quintet of": 5, "no": 0, "without": 0,
}  # fmt: skip
IDIOM_WORDS = frozenset(word for idiom in IDIOM_VALUES for word in idiom.split()) - {"of"}
RANGE_PREFIXES = ("at least", "at most", "more than", "fewer than", "less than", "up to", "a few", "several")
RANGE_LINKS = ("-", "–", "—", "~", "to", "or")
GRID_LINKS = ("x", "×", "by")
NUMBER_LINKS = ("and", *RANGE_LINKS, *GRID_LINKS)
MAX_NUMBER_WORDS = 6
MAX_LINK_WORDS = 60
FRACTION_VALUE = 0.5  # represents every number that is not an integer
# A text that reaches one of these sizes is a paragraph, in which most numbers are incidental.
MIN_PARAGRAPH_FUNCTION_WORDS = 15
MIN_PARAGRAPH_WORDS = 120
MIN_PARAGRAPH_FIELDS = 3


class Word(NamedTuple):
    text: str  # in lower case; numbers and punctuation marks are words too
    start: int  # character offset
    end: int
    is_capitalized: bool
    is_attached: bool  # no character separates it from the previous word
    follows_bracket: bool  # a bracket separates it from the previous word
    is_quoted: bool  # it is lettering, or in a field that does not describe the scene
    sentence_start: int  # word index


@dataclass(frozen=True)
class Number:
    start: int  # word index
    end: int  # exclusive
    value: float
    form: Literal["scalar", "range", "grid"] = "scalar"  # "3", "3 to 5", "3x3"


class TokenizedPrompt:
    """A raw text and its words. The `start` and `end` parameters are word indices, with `end` exclusive."""

    def __init__(self, raw_text: str) -> None:
        self.raw_text = raw_text
        self.prose, self.fields = parse_fields(ANSI_PATTERN.sub(lambda match: " " * len(match[0]), raw_text))
        self.words = _split_words(self.prose, self.fields)
        self._texts = [word.text for word in self.words]

    def __getitem__(self, index: int) -> str:
        """Return the word at `index`, or "" if `index` is negative or past the end."""
        return self._texts[index] if 0 <= index < len(self._texts) else ""

    def __iter__(self) -> Iterator[str]:
        return iter(self._texts)

    @cached_property
    def numbers(self) -> dict[int, Number]:
        """The numbers, written as digits, words, dozens, ranges or grids, by the index of their first word."""
        return {number.start: number for number in _find_numbers(self._texts)}

    @cached_property
    def is_paragraph(self) -> bool:
        return (
            len(self.words) >= MIN_PARAGRAPH_WORDS
            or len(self.fields) >= MIN_PARAGRAPH_FIELDS
            or sum(word in FUNCTION_WORDS for word in self) >= MIN_PARAGRAPH_FUNCTION_WORDS
        )

    @cached_property
    def first_clause_end(self) -> int:
        return next((index for index, word in enumerate(self) if word in CLAUSE_SEPARATORS), len(self.words))

    def find_indices(self, words: Collection[str]) -> list[int]:
        return [index for index, word in enumerate(self._texts) if word in words]

    def get_index(self, offset: int) -> int:
        """Return the index of the first word that starts at or after the character `offset`."""
        return bisect_left(self.words, offset, key=lambda word: word.start)

    def get_field(self, index: int) -> Field | None:
        """Return the field whose value holds the word at `index`."""
        offset = self.words[index].start
        field_index = bisect_right(self.fields, offset, key=lambda field: field.start) - 1
        return self.fields[field_index] if field_index >= 0 and offset < self.fields[field_index].end else None

    def get_sentence_end(self, index: int) -> int:
        """Return the index after the sentence that holds the word at `index`, with its final punctuation mark."""
        return bisect_right(self.words, self.words[index].sentence_start, key=lambda word: word.sentence_start)

    def is_same_sentence(self, index: int, other_index: int) -> bool:
        return self.words[index].sentence_start == self.words[other_index].sentence_start

    def get_words(self, start: int, end: int) -> list[str]:
        return self._texts[max(start, 0) : max(end, 0)]

    def get_link(self, start: int, end: int) -> list[str]:
        """Return the last MAX_LINK_WORDS words of a range, so that the time to inspect them is bounded."""
        return self.get_words(max(start, end - MAX_LINK_WORDS), end)

    def get_clause(self, start: int) -> list[str]:
        """Return up to 8 words from `start` to the next punctuation mark or "and"."""
        return list(takewhile(lambda word: word.isalnum() and word != "and", self.get_words(start, start + 8)))

    def extend_range(self, start: int, end: int, punctuation: str = "-") -> tuple[int, int]:
        """Extend a word range over the letters, digits and `punctuation` attached to it, as in "R2-D2"."""

        def can_include(index: int, boundary: int) -> bool:
            is_attached = 0 < boundary < len(self.words) and self.words[boundary].is_attached
            return is_attached and (self[index].isalnum() or self[index] in punctuation)

        min_start, max_end = start - MAX_NUMBER_WORDS, end + MAX_NUMBER_WORDS
        while start > min_start and can_include(start - 1, boundary=start):
            start -= 1
        while end < max_end and can_include(end, boundary=end):
            end += 1
        return start, end

    def get_span(self, start: int, end: int) -> tuple[int, int]:
        """Return the character offsets of a word range."""
        return self.words[start].start, self.words[end - 1].end

    def quote_words(self, start: int, end: int) -> str:
        """Return the raw text of a word range in double quotes, for a message."""
        return '"' + " ".join(self.prose[slice(*self.get_span(start, end))].split()) + '"'


@lru_cache(maxsize=8)
def tokenize_prompt(raw_text: str) -> TokenizedPrompt:
    """Return the words of a whole prompt, which every rewrite of it shares."""
    return TokenizedPrompt(raw_text)


def validate_text(text: str) -> None:
    if len(text) > MAX_PROMPT_LENGTH:
        raise InvalidInputError(f"The text has {len(text)} characters; the limit is {MAX_PROMPT_LENGTH}.")
    if match := re.search("[\0\ud800-\udfff]", text):
        raise InvalidInputError(
            f"Character {match.start() + 1} is not text: U+{ord(match[0]):04X}. Enter it again, or save it as UTF-8."
        )


@lru_cache(maxsize=4096)
def _normalize_character(character: str) -> str:
    """Remove accents, full-width forms and invisible marks. Symbols such as "²" and "™" become spaces."""
    if character.isspace():
        return LINE_BREAK if character in "\r\n\u2028\u2029" else " "
    is_emoji = unicodedata.category(character) in ("So", "Sk") and character != "°"
    if is_emoji or unicodedata.decomposition(character).startswith(("<super>", "<sub>")):
        return " "
    decomposed = unicodedata.normalize("NFKD", character)
    return "".join(part for part in decomposed if unicodedata.category(part)[0] not in "CM")


def normalize_text(text: str) -> str:
    """Return a noun or a list item in NFKC form, without control characters or repeated whitespace."""
    validate_text(text)
    composed = unicodedata.normalize("NFKC", text)
    printable = "".join(char for char in composed if char.isspace() or unicodedata.category(char)[0] != "C")
    return " ".join(printable.split())


def _normalize_prose(prose: str) -> tuple[str, Sequence[int]]:
    """Return `prose` with normalized characters, and the offset in `prose` of each of them."""
    forms = {ord(character): _normalize_character(character) for character in set(prose)}
    if all(len(form) == 1 for form in forms.values()):
        return prose.translate(forms), range(len(prose))
    return prose.translate(forms), [offset for offset, character in enumerate(prose) for _ in forms[ord(character)]]


def _create_quotation_mask(normalized: str, raw_offsets: Sequence[int], fields: Sequence[Field]) -> bytearray:
    """Return 1 for every character of `normalized` that is lettering or in an excluded field, and otherwise 0."""
    # Quotes around the prompt or its first tag come from pasting, and do not mark lettering.
    is_pasted = re.match(rf"\s*{QUOTATION_PATTERN.pattern} *([,;.\n]|$)", normalized)
    spans = [] if is_pasted else [match.span() for match in QUOTATION_PATTERN.finditer(normalized)]
    excluded_fields = [field for field in fields if is_excluded_field(field, len(fields))]
    spans += [(bisect_left(raw_offsets, field.start), bisect_left(raw_offsets, field.end)) for field in excluded_fields]
    mask = bytearray(len(normalized))
    for start, end in spans:
        mask[start:end] = b"\1" * (end - start)
    return mask


def _split_words(prose: str, fields: Sequence[Field]) -> list[Word]:
    normalized, raw_offsets = _normalize_prose(prose)
    quotation_mask = _create_quotation_mask(normalized, raw_offsets, fields)
    words: list[Word] = []
    previous_end = -1
    sentence_start = 0
    follows_bracket = False
    for match in WORD_PATTERN.finditer(normalized.replace("’", "'")):
        if not (written := match[1]):
            follows_bracket = follows_bracket or match[0] in "()[]"
            continue
        start, end = match.span()
        token = written.lower()
        if written == "BREAK":
            token = written = REGION_BREAK
        elif token in ("no", "no.") and re.match(NUMERO_REGEX, normalized[start : end + 2]):
            token = "number"
        raw_start, raw_end = raw_offsets[start], raw_offsets[end - 1] + 1
        is_capitalized, is_attached, is_quoted = written[0].isupper(), start == previous_end, quotation_mask[start] > 0
        words.append(
            Word(token, raw_start, raw_end, is_capitalized, is_attached, follows_bracket, is_quoted, sentence_start)
        )
        previous_end = end
        follows_bracket = False
        if token in SENTENCE_ENDS:
            sentence_start = len(words)
    return words


@lru_cache(maxsize=8192)
def _can_be_in_number(word: str) -> bool:
    """Return whether `word` can start a number, or continue a spelled one."""
    if word.lstrip(".")[:1].isdecimal() or IDIOM_WORDS.issuperset(word.split("-")):
        return True
    with suppress(ValueError):
        return word.isascii() and text2num(word, "en") >= 0
    return False


def _parse_cardinal(words: Sequence[str]) -> tuple[float, int] | None:
    """Return the value at the start of `words` and its length in words, or None if there is none."""
    if words and words[0].lstrip(".")[:1].isdecimal():
        digits = re.sub(r"[,.](?=\d{3}\b)", "", words[0].removeprefix("0."))  # "1,000" and "1.000" are a thousand
        is_integer = re.fullmatch(r"\d+(\.0+)?", digits) and not words[0].startswith(("0.", "."))
        value = float(digits[:15]) if is_integer else FRACTION_VALUE
        return (12 * value, 2) if words[1:2] == ["dozen"] else (value, 1)
    words = list(takewhile(lambda word: word in ("and", "of") or _can_be_in_number(word), words))
    for length in range(len(words), 0, -1):
        phrase = " ".join(words[:length])
        if (idiom_value := IDIOM_VALUES.get(phrase.replace("-", " "))) is not None:
            return idiom_value, length
        if (
            phrase != "a"
            and all(word[0].isalpha() for word in words[:length])
            and not NON_CARDINAL_PATTERN.search(phrase)
        ):
            phrase = re.sub(r"^a (?=hundred|thousand|million)|^(?=hundred\b|thousand\b)", "one ", phrase)
            with suppress(ValueError):
                return text2num(phrase.removesuffix(" dozen"), "en") * (12 if phrase.endswith(" dozen") else 1), length
    return None


def _parse_number(words: list[str], start: int) -> Number | None:
    if not (cardinal := _parse_cardinal(words[start : start + MAX_NUMBER_WORDS])):
        return None
    value, length = cardinal
    end = start + length
    link = words[end] if end < len(words) else ""
    if link in NUMBER_LINKS and (second_cardinal := _parse_cardinal(words[end + 1 : end + 1 + MAX_NUMBER_WORDS])):
        second_value, second_length = second_cardinal
        is_between = link == "and" and words[start - 1 : start] == ["between"]
        if second_value and (is_between or link in RANGE_LINKS):
            return Number(start, end + 1 + second_length, value, "range")
        if link in GRID_LINKS:
            return Number(start, end + 1 + second_length, value * second_value, "grid")
    if link == "+" or " ".join(words[end : end + 2]) in ("or more", "or fewer", "or less", "or so"):
        return Number(start, end + 1 if link == "+" else end + 2, value, "range")
    if words[end : end + 3] == ["and", "a", "half"]:
        return Number(start, end + 3, FRACTION_VALUE)
    for prefix_length in (1, 2):
        if value and start >= prefix_length and " ".join(words[start - prefix_length : start]) in RANGE_PREFIXES:
            return Number(start - prefix_length, end, value, "range")
    has_suffix = link in ("x", "×") or (words[end - 1], link) == ("single", ",")  # "3x apples", "a single, ripe banana"
    return Number(start, end + 1 if has_suffix else end, value)


def _find_numbers(words: list[str]) -> Iterator[Number]:
    first_words = set(filter(_can_be_in_number, set(words)))
    end = 0
    for start in [index for index, word in enumerate(words) if word in first_words]:
        is_article = words[start] == "a" and first_words.isdisjoint(words[start + 1 : start + 2])
        if start >= end and not is_article and (number := _parse_number(words, start)):
            yield number
            end = number.end


def parse_value(raw_text: str) -> float | None:
    """Return the value of the number that starts `raw_text`, 1 for an article, and None for a range or no number."""
    words = list(TokenizedPrompt(raw_text))
    number = Number(0, 1, value=1) if words in (["a"], ["an"]) else _parse_number(words, 0)
    return number.value if number and number.form != "range" else None


def parse_weights(text: str) -> list[tuple[str, float]]:
    """Split `text` into (run, weight) pairs by ComfyUI's syntax, so that a prompt means the same outside ComfyUI.

    "(words)" multiplies the enclosing weight by 1.1, and "(words:1.3)" replaces it. An unclosed bracket has no effect.
    """
    runs: list[tuple[str, list[int]]] = []  # with the indices of the brackets that enclose the run
    explicit_weights: list[float | None] = []  # by bracket index
    open_brackets: list[int] = []
    offset = 0
    for match in WEIGHT_PATTERN.finditer(text):
        if match[0].startswith("\\") or (match[0] != "(" and not open_brackets):
            continue
        runs.append((text[offset : match.start()], open_brackets.copy()))
        offset = match.end()
        if match[0] == "(":
            open_brackets.append(len(explicit_weights))
            explicit_weights.append(None)
        else:
            explicit_weights[open_brackets.pop()] = float(match[1]) if match[1] else None
    runs.append((text[offset:], open_brackets))

    def compute_weight(brackets: list[int]) -> float:
        weight = 1.0
        for bracket in brackets:
            if (explicit_weight := explicit_weights[bracket]) is not None:
                weight = explicit_weight
            elif bracket not in open_brackets:
                weight *= 1.1
        return weight

    return [(re.sub(r"\\([()])", r"\1", run), compute_weight(brackets)) for run, brackets in runs if run]
