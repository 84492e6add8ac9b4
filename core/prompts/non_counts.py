"""Recognizes numbers that are no quantity: names, measures, settings, list markers, idioms and lettering."""

import re

from ..validation import MAX_COUNT
from . import morphology, vocabulary
from .morphology import can_be_verb, is_modifier, is_plural, singularize_word
from .tokenizer import CLAUSE_SEPARATORS, Number, TokenizedPrompt
from .vocabulary import FUNCTION_WORDS


def is_suffix(text: TokenizedPrompt, number: Number) -> bool:
    """Return True for the numbers of "f/2", "v5", "AK-47", "$5" and "owl:2", and False for "3 cats/2 dogs"."""
    index = number.start
    previous = text[index - 1]
    if not text.words[index].is_attached or (previous == "/" and is_plural(text[index - 2])):
        return False
    return previous.isalnum() or previous in "#$€£/^=@" or (previous in ":-–" and text.words[index - 1].is_attached)


def is_name_end(text: TokenizedPrompt, number: Number, *, is_nested: bool = False) -> bool:
    """Return whether `number` ends a name, as in "Formula 1". A nested one is between another number and its noun."""
    word = text.words[number.start]
    previous = text[number.start - 1]
    if word.follows_bracket or not number.value or not previous[:1].isalpha() or previous in FUNCTION_WORDS:
        return False
    if not (word.text[0].isdecimal() or word.is_capitalized):
        return previous in vocabulary.SPELLED_LABEL_WORDS
    starts_clause = text[number.start - 2] in ("", *CLAUSE_SEPARATORS)
    if previous in vocabulary.LABEL_WORDS or (previous == "top" and (starts_clause or text[number.start - 2] == "the")):
        return True
    is_capitalized = text.words[number.start - 1].is_capitalized
    if is_plural(previous):  # "4 Windows 95 computers", but not "3 cats 2 dogs"
        precedes_capital = number.end < len(text.words) and text.words[number.end].is_capitalized
        return is_nested and is_capitalized and not precedes_capital
    if is_modifier(previous):
        return is_nested and number.value > MAX_COUNT
    if number.value > MAX_COUNT or (is_capitalized and not can_be_verb(previous) and not starts_clause):
        return True
    return morphology.can_be_name(previous) and (is_capitalized or is_nested)


def is_measure(text: TokenizedPrompt, number: Number) -> bool:
    """Return True for "35mm", "8-bit" and "a 5 year old", and False for "3 pounds of" and "4 night lights"."""
    unit = text[number.end]
    if unit in ("-", "%", "°", "'"):
        return unit != "-" or text.words[number.end].is_attached
    if unit in ("percent", "per"):
        return unit == "percent" or text[number.end + 1] == "cent"
    if "-" in unit and text.words[number.end].is_attached:  # "20th-century", "3D-printed"
        unit = unit.partition("-")[0]
    modifies_noun = unit in vocabulary.UNITS_OR_NOUNS and is_plural(text[number.end + 1])
    return singularize_word(unit) in vocabulary.UNIT_WORDS and text[number.end + 1] != "of" and not modifies_noun


def _is_index(text: TokenizedPrompt, number: Number) -> bool:
    """Return True for the list markers "1)", "(1)" and "01", and for the numbers of "image 2" and "Panel 3 shows"."""
    word = text.words[number.start]
    previous, following = text[number.start - 1], text[number.end]
    is_enclosed = text.prose[max(word.start - 1, 0) : word.end + 1] == f"({word.text})"
    if (re.fullmatch(r"0\d+", word.text) and (text.is_paragraph or text.fields)) or (is_enclosed and text.is_paragraph):
        return word.text.isdecimal()
    if word.sentence_start == number.start and text.prose.startswith((")", ". ", "]"), word.end):
        return word.text.isdecimal() and not word.follows_bracket
    is_label = singularize_word(previous) in vocabulary.INDEXED_NOUNS and not word.follows_bracket
    is_verb = following in vocabulary.PRESENTATION_VERBS or following in FUNCTION_WORDS
    return is_label and word.text.isdecimal() and (text.is_paragraph or is_verb or not following.isalpha())


def is_non_count(text: TokenizedPrompt, number: Number) -> bool:
    """Return whether `number` is part of an idiom, lettering, a setting, a name or a measure."""
    previous, first, following = (text[index] for index in (number.start - 1, number.start, number.end))
    if vocabulary.NUMBER_IDIOMS.intersection([f"{previous} {first}", f"{first} {following}"]):
        return True
    if text.words[number.start].is_quoted or previous in vocabulary.LETTERING_VERBS:
        return True
    is_upper = following and text.quote_words(number.start, number.end + 1).isupper() and not text.raw_text.isupper()
    if is_upper and previous in ("reading", "text", "word", "words"):
        return True
    if (field := text.get_field(number.start)) and field.syntax == "bare" and not text[number.end].isalpha():
        return True
    return _is_index(text, number) or is_suffix(text, number) or is_name_end(text, number) or is_measure(text, number)
