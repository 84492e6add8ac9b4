"""Finds the noun of every number in a prompt, and the confidence that the number is a count of objects."""

from collections.abc import Iterable, Iterator
from dataclasses import replace
from functools import lru_cache

from ..validation import MAX_COUNT
from . import morphology, vocabulary
from .morphology import is_noun, is_participle, is_plural, singularize_word
from .non_counts import is_non_count
from .notations import parse_notation
from .phrases import MAX_PHRASE_WORDS, Mention, MentionConfidence, attach_noun, parse_noun_phrase
from .tokenizer import FRACTION_VALUE, LINE_BREAK, Number, TokenizedPrompt

PLURAL_GROUP_NOUNS = frozenset(f"{noun}s" for noun in vocabulary.GROUP_NOUNS)
POSSESSION_WORDS = frozenset("with has have having".split())


def is_detail(text: TokenizedPrompt, mention: Mention) -> bool:
    noun = morphology.get_lemma(mention.noun)
    previous = text[mention.start - 1]
    return (
        morphology.get_head_noun(mention.noun) in vocabulary.IMAGE_PROPERTY_NOUNS
        or noun in vocabulary.ANATOMY_NOUNS | vocabulary.SETTING_NOUNS
        or (noun in vocabulary.PART_NOUNS and previous in POSSESSION_WORDS)
        or (noun in vocabulary.LAYOUT_NOUNS | vocabulary.SHAPE_NOUNS and previous in ("in", "into"))
        or (noun in vocabulary.LAYOUT_NOUNS and text[mention.end] != "of")
    )


def _describes_input(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return True for "the three attached photos" and "the two images provided"."""
    end = mention.end + 1 if mention.head in vocabulary.MEDIUM_NOUNS else mention.end
    return not vocabulary.INPUT_WORDS.isdisjoint(text.get_words(mention.start - 1, end))


def _describes_each_object(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return True for the sentence "Each macaron has two shells", but not for "Each of the 3 boys has 2 kites"."""
    start = text.words[mention.start].sentence_start
    is_possessed = text[start] in ("each", "every") and text[mention.start - 1] in POSSESSION_WORDS
    return (
        is_possessed
        and start > 0
        and not any(index in text.numbers for index in range(start, start + 4) if index < mention.start)
    )


def _is_ambiguous(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return whether `mention` may be a title, a year or an adjective."""
    previous = text[mention.start - 1]
    is_list_item = previous in ("and", "&") or not previous.isalnum() or is_plural(previous)
    can_be_title = text.words[mention.start].is_capitalized and not is_list_item and previous != "of"
    if can_be_title and not text.words[mention.start - 1].is_capitalized:
        return True
    if 1800 <= mention.value <= 2100 or text.get_words(mention.start, mention.number.end) == ["single"]:
        return True
    is_invalid_count = mention.value % 1 != 0 or mention.value > MAX_COUNT
    return not mention.has_agreement and (is_invalid_count or (" " in mention.noun and previous not in ("and", "&")))


def _compute_confidence(text: TokenizedPrompt, mention: Mention) -> MentionConfidence:
    start, end = mention.start, mention.end
    previous, first, following = (text[index] for index in (start - 1, start, mention.number.end))
    if first in ("no", "without"):
        is_requested = is_plural(text[end - 1]) or previous in ("and", "but", "with", "is") or first == "without"
        is_object = mention.noun and morphology.get_head_noun(mention.noun) not in vocabulary.NEGATIVE_PROMPT_NOUNS
        is_count = is_requested and is_object and not is_detail(text, mention)
        return MentionConfidence.HIGH if is_count else MentionConfidence.NONE
    is_adjective = not mention.has_agreement and (previous in ("a", "an") or following in vocabulary.MEASURE_WORDS)
    if (is_adjective and mention.number.form != "grid") or text[end] in ("view", "angle", "profile"):
        return MentionConfidence.NONE  # "a 4 door sedan"
    is_verb = singularize_word(following) != following and text[end - 1] == following
    if first == "one" and mention.value == 1 and (is_verb or (following == "piece" and text[end] != "of")):
        return MentionConfidence.NONE  # "one sits", "one piece"
    if previous == "of" and text[start - 4] in ("in", "into") and text[start - 2] in PLURAL_GROUP_NOUNS:
        return MentionConfidence.DETAIL  # "12 eggs in 3 rows of 4 eggs"
    if _describes_input(text, mention) or _describes_each_object(text, mention):
        return MentionConfidence.DETAIL
    if is_detail(text, mention):
        is_first_clause = start <= text.first_clause_end
        is_subject = is_first_clause and previous not in ("in", "into", "on", "from")
        return MentionConfidence.LOW if is_subject and (mention.value > 1 or not previous) else MentionConfidence.DETAIL
    follows_noun = previous.isalpha() and is_noun(previous) and not (is_plural(previous) or is_participle(previous))
    if follows_noun and not mention.has_agreement and not text.words[start].follows_bracket:
        return MentionConfidence.DETAIL  # "far cry 5 landscape"
    return MentionConfidence.LOW if _is_ambiguous(text, mention) else MentionConfidence.HIGH


def _extend_piece_noun(text: TokenizedPrompt, mention: Mention) -> Mention:
    """Return "pieces of dark chocolate" for "pieces", which alone names no object."""
    if mention.lemma != "piece" or text[mention.end] != "of":
        return mention
    start = mention.end + 1
    if not (phrase := parse_noun_phrase(text.words[start : start + MAX_PHRASE_WORDS], expects_plural=False)):
        return mention
    end = start + phrase.head_index + 1
    return replace(mention, noun=" ".join(text.get_words(mention.end - 1, end)), end=end)


def _parse_mention(text: TokenizedPrompt, number: Number) -> Mention:
    """Return `number` with its noun and confidence, if it counts a noun."""
    if mention := parse_notation(text, number):
        is_object = mention.notation == "sheet" or not is_detail(text, mention)
        return mention if is_object else replace(mention, confidence=MentionConfidence.DETAIL)
    start = number.end
    container = singularize_word(text[number.start - 2]) if text[number.start - 1] == "of" else ""
    if is_non_count(text, number) or (number.form == "grid" and container not in ("grid", "set", "sheet")):
        return Mention(number, number.end, notation="non_count")
    if not number.value and text[start] in ("a", "an", "any"):  # "without any dogs"
        start += 1
    if container and text[start] == LINE_BREAK:  # a line-wrapped "photo of 7 apples"
        start += 1
    mention = attach_noun(text, number, start)
    if container in vocabulary.PEOPLE_COLLECTIVES and not (mention and mention.has_agreement and mention.noun):
        return Mention(number, number.end, noun="people", confidence=MentionConfidence.HIGH)
    is_subject = text.get_link(text.words[number.start].sentence_start, number.start) == ["each", "of", "the"]
    if not mention or (is_subject and text[start + 1] in ("a", "an", "the", "its")):  # "Each of the 7 casts a shadow"
        return Mention(number, number.end)
    mention = _extend_piece_noun(text, mention)
    if text[number.end - 2] == "pair" and mention.noun in (*vocabulary.PAIRED_NOUNS, "glasses"):  # 1 object, not 2
        confidence = MentionConfidence.DETAIL if mention.noun == "glasses" else MentionConfidence.LOW
        return replace(mention, number=replace(number, value=1), confidence=confidence)
    if singularize_word(mention.noun) in vocabulary.FRACTION_NOUNS and text[mention.end] == "of":
        return replace(mention, number=replace(number, value=FRACTION_VALUE), confidence=MentionConfidence.HIGH)
    if text[number.start - 1] == "-" and text.words[number.start].is_attached:
        mention = replace(mention, number=replace(number, start=number.start - 1, value=-number.value))
    return replace(mention, confidence=_compute_confidence(text, mention))


def _restates_total(text: TokenizedPrompt, group: Mention, size: Mention, totals: dict[float, Mention]) -> bool:
    """Return True for "two rows" and "six" in "12 eggs, two rows of six". `totals` are the earlier counts by value."""
    is_product = size.start == group.end + 1 and text[group.end] == "of" and group.head in vocabulary.GROUP_NOUNS
    total = totals.get(group.value * size.value) if is_product else None
    if total is None or text[group.start - 1] in ("and", "plus"):
        return False
    return not (size.noun and size.has_agreement) or size.head == total.head


@lru_cache(maxsize=8)
def find_mentions(text: TokenizedPrompt) -> tuple[Mention, ...]:
    """Return one mention for every number of `text`."""
    mentions: list[Mention] = []
    totals: dict[float, Mention] = {}
    last_count = None
    for number in text.numbers.values():
        if last_count and number.start < last_count.end:  # the number modifies that count's noun
            mentions.append(Mention(number, number.end, notation="non_count"))
            continue
        mention = _parse_mention(text, number)
        is_part = mention.confidence and mention.lemma in vocabulary.PART_NOUNS
        if is_part and last_count and last_count.lemma in vocabulary.PART_NOUNS and number.start <= last_count.end + 2:
            mention = replace(mention, confidence=last_count.confidence)  # "with 3 windows and 1 door"
        if mentions and _restates_total(text, mentions[-1], mention, totals):
            mentions[-1] = replace(mentions[-1], confidence=MentionConfidence.DETAIL)
            mention = replace(mention, confidence=min(mention.confidence, MentionConfidence.DETAIL))
        if mention.confidence:
            last_count = totals[mention.value] = mention
        mentions.append(mention)
    return tuple(mentions)


def find_articles(text: TokenizedPrompt, indices: Iterable[int]) -> Iterator[Mention]:
    """Yield phrases such as "a green apple" and "half an apple", which count only if they add to a counted noun.

    In a paragraph, "a" and "an" are searched only in the sentences of the words at `indices`.
    """
    sentence_starts = {text.words[index].sentence_start for index in indices}
    used_indices = {index for mention in find_mentions(text) for index in range(mention.start, mention.end)}
    for index in text.find_indices({"a", "an", "another"}) if sentence_starts else ():
        word = text.words[index]
        is_near = word.sentence_start in sentence_starts or word.text == "another" or not text.is_paragraph
        is_vague = text[index + 1] in vocabulary.VAGUE_AMOUNTS
        if is_near and index not in used_indices and not (word.is_quoted or is_vague):
            is_fraction = text[index - 2 if text[index - 1] == "of" else index - 1] in vocabulary.FRACTION_NOUNS
            mention = attach_noun(text, Number(index, index + 1, value=1), start=index + 1)
            if mention and mention.has_agreement:
                yield replace(mention, number=replace(mention.number, value=FRACTION_VALUE if is_fraction else 1))
