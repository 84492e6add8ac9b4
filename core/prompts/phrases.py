"""Parses the noun phrase that follows a number or an article."""

from collections.abc import Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Literal

from ..validation import MAX_COUNT
from . import morphology, vocabulary
from .morphology import can_be_verb, is_compound, is_modifier, is_noun, is_participle, is_plural
from .non_counts import is_measure, is_name_end, is_suffix
from .tokenizer import LINE_BREAK, Number, TokenizedPrompt, Word
from .vocabulary import COLORS_AND_SIZES, FUNCTION_WORDS

MAX_PHRASE_WORDS = 14  # from a number to its noun


class MentionConfidence(IntEnum):
    NONE = 0
    DETAIL = 1  # "with four legs", "3 colors": counted only if the user sets `noun` to it
    LOW = 2  # "1985 cars", "single bed": counted only if the prompt has no mention of HIGH confidence
    HIGH = 3


@dataclass(frozen=True)
class NounPhrase:
    noun: str  # "wine glasses" in "3 tall wine glasses"; empty if only adjectives follow, as in "2 green ones"
    adjectives: frozenset[str]
    has_agreement: bool  # the noun is singular after 1, and plural after other numbers
    head_index: int  # of the noun's last word


@dataclass(frozen=True)
class Mention:
    """A number with the fields of its `NounPhrase`."""

    number: Number
    end: int  # index of the word after the noun
    noun: str = ""
    adjectives: frozenset[str] = frozenset()
    has_agreement: bool = False
    confidence: MentionConfidence = MentionConfidence.NONE
    # "3 apples", `"count": 3`, "apple x3" or "a 3-count box of apples", "a 3-panel comic", and "Formula 3".
    notation: Literal["phrase", "field", "detached", "sheet", "non_count"] = "phrase"

    @property
    def start(self) -> int:
        return self.number.start

    @property
    def value(self) -> float:
        return self.number.value

    @property
    def lemma(self) -> str:
        return morphology.get_lemma(self.noun)

    @property
    def head(self) -> str:
        return morphology.get_head_noun(self.noun)

    @property
    def is_quantity(self) -> bool:
        return self.notation != "non_count" and self.value != 0


def _is_adjective_separator(words: Sequence[Word], index: int) -> bool:
    """Return whether a comma, "and" or line break follows an adjective: "big, red apples", "black and white cats"."""
    return words[index].text in (",", "and", LINE_BREAK) and index > 0 and is_modifier(words[index - 1].text)


def _has_next_noun(words: Sequence[Word], index: int) -> bool:
    return index + 1 < len(words) and words[index + 1].text[0].isalpha() and is_noun(words[index + 1].text)


def _is_title_end(words: Sequence[Word], index: int) -> bool:
    """Return whether the plural at `index` ends a name that modifies the next noun, as in "Star Wars figures"."""
    if not _has_next_noun(words, index) or words[index + 1].follows_bracket:
        return False
    word = words[index]
    if vocabulary.PLURAL_TITLES.intersection([word.text, f"{words[index - 1].text} {word.text}"]):
        return not is_participle(words[index + 1].text)
    name_end = next((i for i in range(index, len(words)) if not words[i].is_capitalized), len(words))
    following = [word.text for word in words[name_end : name_end + 2]]  # "figures", or "action figures"
    is_name = word.is_capitalized and (name_end > index + 1 or (index > 0 and words[index - 1].is_capitalized))
    if not (is_name and following and following[0].isalpha() and is_noun(following[0])):
        return False
    return is_plural(following[0]) or (not can_be_verb(following[0]) and is_plural(following[-1]))


def _find_plural_head(words: Sequence[Word]) -> int | None:
    for index, word in enumerate(words):
        if _is_adjective_separator(words, index):
            continue
        if not word.text[0].isalpha() or word.text in FUNCTION_WORDS:
            break
        if word.text in vocabulary.ACTION_VERBS and index and not is_modifier(words[index - 1].text):
            break  # "3 cat chasing birds"
        next_words = [word.text for word in words[index + 1 : index + 2] if not word.follows_bracket]
        precedes_plural = next_words and next_words[0][0].isalpha() and is_plural(next_words[0])
        is_attributive = precedes_plural and morphology.is_attributive_plural(word.text)
        if is_plural(word.text) and not is_attributive and not _is_title_end(words, index):
            return index
    return None


def _find_singular_head(words: Sequence[Word]) -> int | None:
    head_index = None
    for index, word in enumerate(words):
        head = words[head_index].text if head_index is not None else ""
        has_noun = head and head not in COLORS_AND_SIZES
        precedes_adjective = word.text != LINE_BREAK and index + 1 < len(words) and is_modifier(words[index + 1].text)
        if _is_adjective_separator(words, index) and precedes_adjective and not has_noun:
            continue  # "one red, ripe tomato"
        if not word.text[0].isalpha() or word.text in FUNCTION_WORDS:
            break
        is_complete = head and not is_modifier(head) and not is_compound(head, word.text)
        if is_complete and (word.follows_bracket or is_modifier(word.text) or is_plural(word.text)):
            break  # "one cat sleeping", "one dog runs"
        if has_noun and is_participle(word.text) and not _has_next_noun(words, index):
            break  # "one chicken sleeping"
        if is_noun(word.text):
            head_index = index
    return head_index


def parse_noun_phrase(words: Sequence[Word], *, expects_plural: bool) -> NounPhrase | None:
    """Parse the `words` after a number. Nouns that modify the head belong to the noun; adjectives and titles do not."""
    agreeing_index = _find_plural_head(words) if expects_plural else _find_singular_head(words)
    head_index = _find_singular_head(words) if agreeing_index is None else agreeing_index
    if head_index is None:
        return None
    start = head_index
    while start and (previous := words[start - 1].text)[0].isalpha() and not _is_title_end(words, start - 1):
        if not is_compound(previous, words[start].text) and (is_modifier(previous) or not is_noun(previous)):
            break
        start -= 1
    noun = " ".join(word.text for word in words[start : head_index + 1])
    adjectives = frozenset(word.text for word in words[:start] if word.text[0].isalpha()) - {"and"}
    if noun in COLORS_AND_SIZES or words[head_index].text in ("one", "ones", "more", "other", "others"):
        adjectives |= set(noun.split()) - {"one", "ones"}
        return NounPhrase("", adjectives, has_agreement=True, head_index=head_index)
    return NounPhrase(noun, adjectives, has_agreement=agreeing_index is not None, head_index=head_index)


def attach_noun(text: TokenizedPrompt, number: Number, start: int) -> Mention | None:
    """Parse the noun of `number` from the word `start` on. Skips names and measures, as in "3 Formula 1 cars"."""
    end = min(start + MAX_PHRASE_WORDS, len(text.words))
    skipped: set[int] = set()
    for nested in (text.numbers[index] for index in range(start, end) if index in text.numbers):
        if is_suffix(text, nested) or is_name_end(text, nested, is_nested=True):
            first, name_end = text.extend_range(nested.start, nested.end)
            if first == nested.start and text[first - 1][:1].isalpha():
                first -= 1
            while first > start and text.words[first - 1].is_capitalized and not is_plural(text[first - 1]):
                first -= 1  # the rest of "Air Max 90"
            skipped.update(range(first, name_end))
        elif nested.form == "grid":
            skipped.update(range(nested.start, nested.end))
        elif is_measure(text, nested) or text[nested.end] in vocabulary.MEASURE_WORDS:
            skipped.update(range(nested.start, nested.end + (2 if text[nested.end] == "-" else 1)))
        elif nested.start == start and number.value in range(2, MAX_COUNT) and text[start].isdecimal():
            skipped.update(range(*text.extend_range(start, nested.end)))  # "3 9V batteries"
        else:
            end = nested.start
            break
    for excluded in (skipped, ()):  # in "3 Boeing 747s" the name is the noun
        indices = [index for index in range(start, end) if index not in excluded]
        if phrase := parse_noun_phrase([text.words[index] for index in indices], expects_plural=number.value != 1):
            return Mention(number, indices[phrase.head_index] + 1, phrase.noun, phrase.adjectives, phrase.has_agreement)
    return None


def find_noun(text: TokenizedPrompt, noun: str, start: int = 0, end: int | None = None) -> list[tuple[int, int]]:
    """Return the word ranges of the singular and plural forms of `noun` that start in a range of words."""
    forms = [form.split() for form in morphology.get_noun_forms(" ".join(TokenizedPrompt(noun))) if form]
    first_words = {form[0] for form in forms}
    words = text.get_words(start, len(text.words) if end is None else end)
    indices = [index for index, word in enumerate(words, start) if word in first_words]
    return [(i, i + len(forms[0])) for i in indices if text.get_words(i, i + len(forms[0])) in forms]
