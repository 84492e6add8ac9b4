"""Parses counts that are not a number before a noun: count fields, "apple x5", "24-count", "4-panel" and "3x3 grid"."""

import re
from collections import defaultdict
from dataclasses import replace
from functools import lru_cache
from itertools import dropwhile

from . import vocabulary
from .fields import Field
from .morphology import get_head_noun, inflect_noun, is_plural, singularize_word
from .phrases import MAX_PHRASE_WORDS, Mention, MentionConfidence, NounPhrase, attach_noun, parse_noun_phrase
from .tokenizer import Number, TokenizedPrompt
from .vocabulary import FUNCTION_WORDS

# Its groups hold the noun of "number of apples" or "apple count".
COUNT_KEY_PATTERN = re.compile(
    r"(?:total |exact )?(?:count|quantity|qty|amount|number"
    r"|(?:number of|num of|count of|num|n) (.+)|(.+) (?:count|quantity))"
)
SHEET_WORDS = frozenset("grid collage layout storyboard sheet matrix panel panels mosaic".split())
PANEL_WORDS = frozenset("panel frame grid scene cell".split())  # as in "a 4-panel comic"
PANEL_NOUN = "panels"
MAX_CONTEXT_WORDS = 4


@lru_cache(maxsize=8)
def _index_noun_fields(text: TokenizedPrompt) -> dict[int, dict[str, Field]]:
    """Return the fields that can name an object, by their object's offset and their key."""
    fields: dict[int, dict[str, Field]] = defaultdict(dict)
    for field in text.fields:
        is_null = text.prose[field.start : field.end].strip().lower() in ("null", "none")
        if (key := field.key.rpartition(" ")[2]) in vocabulary.NOUN_KEYS and not is_null:
            fields[field.object_offset].setdefault(key, field)
    return dict(fields)


def _parse_phrase(raw_text: str) -> NounPhrase | None:
    """Parse the noun phrase that starts `raw_text`, after any article or number."""
    text = TokenizedPrompt(raw_text)
    words = text.words[text.numbers[0].end if 0 in text.numbers else 0 :]
    words = list(dropwhile(lambda word: word.text in ("a", "an", "the"), words))
    phrase = parse_noun_phrase(words[:MAX_PHRASE_WORDS], expects_plural=True)
    return phrase if phrase and phrase.noun else None


def _find_field_noun(text: TokenizedPrompt, field: Field, key_noun: str) -> NounPhrase | None:
    """Return the noun of a count field. It is in the field's key, in a sibling field, or in its object's key."""
    siblings = _index_noun_fields(text).get(field.object_offset, {})
    names = [siblings[key] for key in vocabulary.NOUN_KEYS if key in siblings]
    candidates = [text.prose[name.start : name.end][:200] for name in names] + list(field.keys[-2:-1])
    is_specific = key_noun and get_head_noun(key_noun) not in vocabulary.GENERIC_NOUNS
    phrases = list(filter(None, map(_parse_phrase, [key_noun] if is_specific else [key_noun, *candidates])))
    specific = [phrase for phrase in phrases if get_head_noun(phrase.noun) not in vocabulary.GENERIC_NOUNS]
    return next(iter(specific or phrases), None)


def _parse_count_field(text: TokenizedPrompt, number: Number) -> Mention | None:
    """Parse `"count": 6`, `"apple_count": 6` or `apples: 6`."""
    field = text.get_field(number.start)
    if not field or not field.key or number.form == "grid" or text[number.start] in ("no", "without"):
        return None
    start, end = text.get_span(number.start, number.end)
    if text.prose[field.start : start].strip().lower() not in ("", "exactly"):
        return None
    remainder = text.prose[end : field.end].strip()
    match = COUNT_KEY_PATTERN.fullmatch(field.key)
    if match and remainder[:1] in ("", "(", ",", "#"):
        phrase = _find_field_noun(text, field, match[1] or match[2] or "")
    elif not remainder and is_plural(field.key.rpartition(" ")[2]) and number.value % 1 == 0:
        phrase = _parse_phrase(field.key)
    else:
        return None
    if not phrase or (field.key == "number" and not phrase.has_agreement):  # the index of a panel or a player
        return None
    if singularize_word(phrase.noun) in vocabulary.UNIT_WORDS or number.value % 1:
        return None
    noun = inflect_noun(int(number.value), phrase.noun)
    return Mention(number, number.end, noun, phrase.adjectives, True, MentionConfidence.HIGH, "field")


def _find_preceding_noun(text: TokenizedPrompt, end: int) -> NounPhrase | None:
    """Parse the noun phrase whose last word is before the index `end`."""
    start = end
    while start > end - MAX_CONTEXT_WORDS and text[start - 1][:1].isalpha() and text[start - 1] not in FUNCTION_WORDS:
        start -= 1
    phrase = parse_noun_phrase(text.words[start:end], expects_plural=True)
    return phrase if phrase and phrase.noun else None


def _find_result_noun(text: TokenizedPrompt, index: int) -> NounPhrase | None:
    """Return the noun before the "to" of "reduce the apples to 3", or the "except" of "remove all apples except 2"."""
    words = text.get_link(text.words[index].sentence_start, index)
    if text[index] == "to":
        is_result = is_plural(text[index - 1]) and not vocabulary.CONVERSION_VERBS.isdisjoint(words[:3])
    else:
        is_result = not {"remove", "delete", "erase"}.isdisjoint(words[:3])
    is_object = singularize_word(text[index - 1]) not in vocabulary.UNIT_WORDS
    return _find_preceding_noun(text, index) if is_result and is_object else None


def _parse_detached_count(text: TokenizedPrompt, number: Number) -> Mention | None:
    """Parse "apple x5", "a 24-count box of crayons" or "reduce the apples to 3"."""
    start, end = number.start, number.end
    phrase = None
    if text[start - 1] in ("x", "×") and not text.words[start - 1].is_capitalized:  # not "BMW X5"
        is_name = text[start - 1] == "x" and text.words[start - 1].is_attached
        if not is_name and text.extend_range(start, end)[1] == end and text[start - 2] not in ("zoom", "scale"):
            phrase = _find_preceding_noun(text, start - 1)
    elif text[end] == "-" and text[end + 1] in ("count", "pack") and "of" in text.get_words(end + 2, end + 4):
        noun_start = end + 3 if text[end + 2] == "of" else end + 4
        phrase = parse_noun_phrase(text.words[noun_start : noun_start + MAX_PHRASE_WORDS], expects_plural=True)
    elif text[start - 1] in ("to", "except", "but") and not text[end].isalnum():
        phrase = _find_result_noun(text, start - 1)
    if not (phrase and phrase.noun) or number.value % 1:
        return None
    noun = inflect_noun(int(number.value), phrase.noun)
    return Mention(number, end, noun, phrase.adjectives, True, MentionConfidence.HIGH, "detached")


def _parse_sheet(text: TokenizedPrompt, number: Number) -> Mention | None:
    """Parse "a 3x3 grid of icons", "icons in a 3x3 grid", "a 2x2 collage" or "a 4-panel comic"."""
    start, end = number.start, number.end
    sheet = Mention(number, end, PANEL_NOUN, frozenset(), True, MentionConfidence.HIGH, "sheet")
    if number.form != "grid":
        is_hyphenated = text[end] == "-" and text[end + 1] in PANEL_WORDS
        is_adjective = text[end] == "panel" and text[end + 1] in ("comic", "manga", *SHEET_WORDS)
        return sheet if number.value > 1 and (is_hyphenated or is_adjective) else None
    clause = text.get_clause(end)[:MAX_CONTEXT_WORDS]
    field = text.get_field(start)
    is_layout_field = field and not clause and not SHEET_WORDS.isdisjoint(field.key.split())
    if (SHEET_WORDS.isdisjoint(clause) and not is_layout_field) or number.value % 1 or number.value > 1000:
        return None
    if "of" in clause and (mention := attach_noun(text, number, end + clause.index("of") + 1)):
        return replace(mention, confidence=sheet.confidence, notation="sheet") if mention.has_agreement else sheet
    if text[start - 2] == "in":
        noun_end = start - 3 if text[start - 3] == "arranged" else start - 2
        if (phrase := _find_preceding_noun(text, noun_end)) and phrase.has_agreement:
            return replace(sheet, noun=phrase.noun, adjectives=phrase.adjectives)
    return sheet


def parse_notation(text: TokenizedPrompt, number: Number) -> Mention | None:
    if text.words[number.start].is_quoted or not number.value:
        return None
    return _parse_count_field(text, number) or _parse_detached_count(text, number) or _parse_sheet(text, number)
