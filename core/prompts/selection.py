"""Selects the mentions that are meant to be counted. In a paragraph, most numbers are incidental."""

from collections.abc import Sequence
from dataclasses import replace

from ..validation import MAX_COUNT
from . import vocabulary
from .breakdowns import find_breakdowns
from .mentions import POSSESSION_WORDS, find_mentions
from .morphology import get_lemma
from .notations import PANEL_NOUN
from .phrases import Mention, MentionConfidence
from .tokenizer import CLAUSE_SEPARATORS, TokenizedPrompt

OPENING_WORDS = 25  # a paragraph names its subject within these
MAX_LIST_GAP = 10  # words between two counts of one list
LIST_LINKS = frozenset("and & + plus , beside to".split())
ABSENCE_LINKS = frozenset("and but with".split())
HYPOTHETICAL_WORDS = frozenset("not never cannot don't avoid if unless example e".split())  # "e" starts "e.g."
DISTRIBUTIVE_WORDS = frozenset("each every per".split())
ABSTRACT_SUFFIXES = ("tion", "sion", "ness", "ity", "ism", "ence", "ology")


def resolve_nouns(text: TokenizedPrompt, mentions: Sequence[Mention]) -> list[Mention]:
    """Give a number the noun of its neighbor, as in "3 red and 2 green apples" and "3 red apples and 2 green ones"."""
    counts = list(mentions)
    for i in reversed(range(len(counts) - 1)):
        mention, following = counts[i], counts[i + 1]
        has_antecedent = i > 0 and text.is_same_sentence(counts[i - 1].start, mention.start) and counts[i - 1].noun
        is_listed = {"and", ","}.issuperset(text.get_link(mention.end, following.start))
        if is_listed and not (mention.noun or has_antecedent or "others" in mention.adjectives):
            counts[i] = replace(mention, noun=following.noun)
    for i in range(1, len(counts)):
        is_near = not text.is_paragraph or text.is_same_sentence(counts[i - 1].start, counts[i].start)
        if is_near and not counts[i].noun and "others" not in counts[i].adjectives:
            counts[i] = replace(counts[i], noun=counts[i - 1].noun)
    return [mention for mention in counts if mention.noun]


def _is_explicit(text: TokenizedPrompt, mention: Mention) -> bool:
    return mention.notation in ("field", "detached") or text[mention.start - 1] in ("exactly", "precisely")


def _is_object_count(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return whether `mention` asserts that the image has that many visible objects."""
    if mention.notation == "sheet":
        return True
    start, head = mention.start, mention.head
    is_abstract = head in vocabulary.ABSTRACT_NOUNS or head.endswith(ABSTRACT_SUFFIXES)
    is_invalid = mention.value % 1 != 0 or not 0 <= mention.value <= MAX_COUNT
    is_tag = mention.end == start + 2 and text.words[start + 1].is_attached and len(mention.noun) > 2  # "2girl"
    if (
        is_abstract
        or not (mention.has_agreement or is_tag)
        or (is_invalid and mention.confidence < MentionConfidence.HIGH)
    ):
        return False
    return HYPOTHETICAL_WORDS.isdisjoint(text.get_words(max(text.words[start].sentence_start, start - 4), start))


def _is_sentence_subject(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return True for "Two dogs sleep", "On the rug, two dogs sleep" and "On the rug lie two dogs"."""
    prefix = text.get_link(text.words[mention.start].sentence_start, mention.start)
    words = [word for word in prefix if word.isalnum()]
    if not words:
        return True
    has_location = words[0] in vocabulary.FUNCTION_WORDS and words[0] not in ("a", "an", "the", "its", "her", "his")
    is_inverted = prefix[-1] in vocabulary.PRESENTATION_VERBS or (prefix[-1] == "," and prefix.count(",") == 1)
    return has_location and is_inverted and words[0] not in DISTRIBUTIVE_WORDS


def _can_lead(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return whether `mention` can be a paragraph's first count. "One" and "a single" are mostly articles."""
    if mention.value != 1 or mention.number.form == "range":
        return mention.value != 0
    is_subject = text[mention.start - 1] in ("", "of", *CLAUSE_SEPARATORS, *vocabulary.PRESENTATION_VERBS)
    is_opening = mention.start < OPENING_WORDS and mention.confidence == MentionConfidence.HIGH
    return _is_explicit(text, mention) or (is_opening and (is_subject or text[mention.start] == "1"))


def _can_follow(text: TokenizedPrompt, mention: Mention, previous: Mention) -> bool:
    """Return whether `mention` is a further count after the count `previous`."""
    link = text.get_link(previous.end, mention.start)
    is_listed = text.is_same_sentence(previous.start, mention.start) and len(link) <= MAX_LIST_GAP
    if is_listed and previous.notation == "field":  # "count": "3 (1 woman, 2 men)"
        return False
    if mention.value == 0:
        return is_listed and (text[mention.start] == "without" or bool(ABSENCE_LINKS.intersection(link[-1:])))
    if mention.confidence < previous.confidence or mention.number.form == "range":
        return False
    is_distributed = not DISTRIBUTIVE_WORDS.isdisjoint([*link[-3:], *text.get_clause(mention.end)])
    if _is_explicit(text, mention) and not is_distributed:
        return True
    if mention.value == 1:
        is_article = text[mention.start] in ("a", "single", "pair")
        return is_listed and not is_article and bool(LIST_LINKS.intersection(link[-1:]))
    if is_listed:
        return is_distributed or len(link) == 1 or POSSESSION_WORDS.isdisjoint(link[-1:])
    return not is_distributed and _is_sentence_subject(text, mention)


def _select_in_paragraph(text: TokenizedPrompt, mentions: Sequence[Mention]) -> list[Mention]:
    """Return the first count, the counts that are listed with it or are a sentence's subject, and their repeats."""
    candidates = [mention for mention in mentions if _is_object_count(text, mention)]
    leaders = [mention for mention in candidates if _can_lead(text, mention)]
    if not leaders:
        return []
    counts = [max(leaders, key=lambda mention: (mention.confidence, -mention.start))]
    lemmas = {counts[0].lemma}
    for mention in candidates[candidates.index(counts[0]) + 1 :]:
        is_repeat = mention.lemma in lemmas and mention.value and mention.number.form != "range"
        is_alias = mention.head in vocabulary.GENERIC_NOUNS and not is_repeat
        if is_repeat or (not is_alias and _can_follow(text, mention, counts[-1])):
            counts.append(mention)
            lemmas.add(mention.lemma)
    return counts


def _resolve_sheet(text: TokenizedPrompt, counts: Sequence[Mention]) -> list[Mention]:
    """Apply the first grid or "4-panel" in `counts`. It is the layout of a count, or it is itself the count.

    The other numbers of a paragraph about a sheet are for one of its panels, so they are not totals of the image.
    """
    others = [mention for mention in counts if mention.notation != "sheet"]
    sheet = next((mention for mention in counts if mention.notation == "sheet"), None)
    if sheet is None:
        return others
    equals = [mention for mention in others if mention.value == sheet.value and mention.has_agreement]
    first = next((mention for mention in others if mention.value > 1 and mention.start < sheet.start), None)
    is_layout = first and (first.start < OPENING_WORDS or text.is_same_sentence(first.start, sheet.start))
    if is_layout and first in equals and text.is_paragraph:
        return equals[:1]
    if is_layout or (equals and not text.is_paragraph):
        return others
    if not text.is_paragraph:
        return sorted([sheet, *others], key=lambda mention: mention.start)
    equals = [mention for mention in equals if _is_object_count(text, mention)]
    if equals:
        return equals[:1]
    return [sheet if _is_object_count(text, replace(sheet, notation="phrase")) else replace(sheet, noun=PANEL_NOUN)]


def _drop_stock_negatives(text: TokenizedPrompt, counts: Sequence[Mention]) -> list[Mention]:
    """Keep "no dogs" only in the sentence of a count, or as the sentence that follows it."""
    sentence_starts = {text.words[mention.start].sentence_start for mention in counts if mention.value}
    sentence_ends = {text.get_sentence_end(start) for start in sentence_starts}

    def is_requested(mention: Mention) -> bool:
        is_near = text.words[mention.start].sentence_start in sentence_starts or mention.start in sentence_ends
        return (is_near or not sentence_starts) and mention.head not in vocabulary.ABSTRACT_NOUNS

    return [mention for mention in counts if mention.value or is_requested(mention)]


def select_counts(text: TokenizedPrompt, noun: str = "") -> list[Mention]:
    """Return the mentions to count: those of HIGH confidence, or else those of LOW, and any count of `noun`."""
    part_starts = {part.start for _, parts in find_breakdowns(text) for part in parts}
    mentions = [mention for mention in find_mentions(text) if mention.confidence and mention.start not in part_starts]
    has_high = any(item.confidence == MentionConfidence.HIGH and item.noun and item.value for item in mentions)
    min_confidence = MentionConfidence.HIGH if has_high and not text.is_paragraph else MentionConfidence.LOW
    counts = resolve_nouns(text, [mention for mention in mentions if mention.confidence >= min_confidence])
    counts = _resolve_sheet(text, counts)
    counts = _select_in_paragraph(text, counts) if text.is_paragraph else _drop_stock_negatives(text, counts)
    matches = [mention for mention in mentions if noun and mention.lemma == get_lemma(noun)]
    matches = [mention for mention in matches if mention.notation != "sheet"] or matches[:1]
    counts_by_start = {mention.start: mention for mention in [*matches, *counts]}
    return [counts_by_start[start] for start in sorted(counts_by_start)]
