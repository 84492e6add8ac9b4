"""Detects a prompt that is not in English, and finds its numbers."""

import re
from collections.abc import Iterator
from contextlib import suppress
from functools import lru_cache

from text_to_num import text2num

from ..validation import MAX_COUNT
from .morphology import is_known_word
from .non_counts import is_measure, is_suffix
from .tokenizer import Number, TokenizedPrompt
from .vocabulary import FUNCTION_WORDS, NON_ENGLISH_FUNCTION_WORDS

NUMBER_LANGUAGES = ("de", "es", "fr", "it", "nl", "pt")  # those of text2num besides English
CJK_DIGITS = dict(zip("一二三四五六七八九两兩", (1, 2, 3, 4, 5, 6, 7, 8, 9, 2, 2), strict=True))
# A numeral before a classifier. "第三个" is an ordinal, and "一个" is an article.
CJK_COUNT_PATTERN = re.compile(
    "(?<![第一二三四五六七八九十百])([二三四五六七八九]?十[一二三四五六七八九]?|[二三四五六七八九两兩])"
    "(?=[个個只隻条條张張位名朵颗顆辆輛本匹头頭把支杯瓶块塊棵座件人羽枚台つ])"
)
MIN_NON_LATIN_LETTERS = 20  # fewer are a name or a tag
MIN_UNKNOWN_WORD_FRACTION = 0.4


def _is_non_latin(word: str) -> bool:
    return word[:1].isalpha() and word[0] > "ɏ" and word[0] != "μ"


def _has_non_latin_count(text: TokenizedPrompt) -> bool:
    """Return whether most letters are of another script, or a word of that script is counted."""
    words = [word.text for word in text.words if not word.is_quoted and word.text[0].isalpha()]
    non_latin = " ".join(filter(_is_non_latin, words))
    if not non_latin or CJK_COUNT_PATTERN.search(non_latin):
        return bool(non_latin)
    numbers = [number for number in text.numbers.values() if 1 <= number.value <= MAX_COUNT]
    nouns = [text.words[item.end] for item in numbers if text[item.start].isdecimal() and _is_non_latin(text[item.end])]
    if any(not (noun.is_quoted or noun.follows_bracket) for noun in nouns):
        return True
    is_majority = 2 * len(non_latin) > len(" ".join(words))
    return is_majority and (len(non_latin) >= MIN_NON_LATIN_LETTERS or all(is_measure(text, item) for item in numbers))


@lru_cache(maxsize=1024)
def _parse_number_word(word: str) -> int | None:
    """Return the value of a word such as "cinq". The word for 1 is also an article, so it has none."""
    for language in NUMBER_LANGUAGES if word.isalpha() and not is_known_word(word) else ():
        with suppress(ValueError):
            return value if 1 < (value := text2num(word, language)) <= MAX_COUNT else None
    return None


def _get_written_word(text: TokenizedPrompt, index: int) -> str:
    """Return a word with its accents."""
    return text.prose[slice(*text.get_span(index, index + 1))].lower()


@lru_cache(maxsize=8)
def is_english(text: TokenizedPrompt) -> bool:
    """Return False if the description is in another language. Names, loanwords and lettering may be in any."""
    if not text.prose.isascii() and _has_non_latin_count(text):
        return False
    words = [word.text for word in text.words if not word.is_quoted and word.text[0].isalpha()]
    evidence_count = sum(word in NON_ENGLISH_FUNCTION_WORDS for word in words)
    if not text.numbers and not text.is_paragraph:
        evidence_count += sum(bool(_parse_number_word(_get_written_word(text, i))) for i in range(len(text.words)))
    if evidence_count <= sum(word in FUNCTION_WORDS and word not in ("a", "in", "no", "i", "as") for word in words):
        return True
    return sum(not is_known_word(word) for word in words) < MIN_UNKNOWN_WORD_FRACTION * len(words)


def _is_count(text: TokenizedPrompt, number: Number) -> bool:
    is_valid = number.form == "scalar" and text[number.start].isdecimal() and 1 <= number.value <= MAX_COUNT
    is_suffixed = is_suffix(text, number) and not _is_non_latin(text[number.start - 1])
    return is_valid and text[number.end][:1].isalpha() and not (is_suffixed or is_measure(text, number))


def find_non_english_counts(text: TokenizedPrompt) -> Iterator[tuple[tuple[int, int], int]]:
    """Yield the character span and the value of every number that can be a count in a text of another language."""
    for index, word in enumerate(text.words):
        if word.is_quoted:
            continue
        if number := text.numbers.get(index):
            if _is_count(text, number):
                yield (word.start, word.end), int(number.value)
        elif _is_non_latin(word.text):
            for match in CJK_COUNT_PATTERN.finditer(text.prose, word.start, word.end):
                tens, ten, units = match[1].rpartition("十")
                yield match.span(), (10 * CJK_DIGITS.get(tens, 1) if ten else 0) + CJK_DIGITS.get(units, 0)
        elif value := _parse_number_word(_get_written_word(text, index)):
            yield (word.start, word.end), value
