"""Finds the parts into which a text divides a total: "7 apples, four in front and three behind"."""

from collections.abc import Sequence
from functools import lru_cache

from .mentions import find_mentions
from .phrases import Mention, MentionConfidence
from .tokenizer import TokenizedPrompt
from .vocabulary import ADDITIVE_WORDS, COLOR_NAMES

MAX_PARTS = 12
MAX_PART_DISTANCE = 40  # in words
MAX_OPEN_TOTALS = 8
INTRODUCTION_WORDS = frozenset("with including which them : - – —".split())


def _can_start_breakdown(text: TokenizedPrompt, total: Mention, part: Mention) -> bool:
    """Return False if `part` is a further group, as in "4 red apples, 2 green apples and 2 yellow apples"."""
    link = text.get_link(total.end, part.start)
    total_colors, part_colors = (mention.adjectives.intersection(COLOR_NAMES) for mention in (total, part))
    if total_colors and part_colors - total_colors:
        return False
    if total.notation == part.notation == "field" or (ADDITIVE_WORDS - {"other"}).intersection(
        [*link[-1:], *part.adjectives]
    ):
        return False
    clause = text.get_clause(total.end)
    if not text.is_same_sentence(total.start, part.start):
        return {"left", "right"}.isdisjoint(clause)
    if INTRODUCTION_WORDS.intersection(link[-2:]) or text.words[part.start].follows_bracket:
        return True
    if link[-1:] in (["and"], ["plus"], ["&"], ["+"]):
        return False
    return not part.noun or part.head != total.head or not (clause or (total.adjectives and part.adjectives))


def _collect_parts(total: Mention, quantities: Sequence[Mention]) -> list[Mention]:
    """Return the first `quantities` if they sum to `total`. Those with another noun must be ones, and half at most."""
    parts: list[Mention] = []
    for part in quantities:
        if parts and part.start - parts[-1].end > MAX_PART_DISTANCE:
            break
        parts.append(part)
        if (part_sum := sum(item.value for item in parts)) >= total.value:
            # "Ginger" is a noun in the lexicon, and "four sit" parses as one.
            others = [item for item in parts if item.noun and item.has_agreement and item.head != total.head]
            is_same_noun = all(item.value == 1 for item in others) and 2 * len(others) <= len(parts)
            return parts if part_sum == total.value and len(parts) > 1 and is_same_noun else []
    return []


@lru_cache(maxsize=8)
def find_breakdowns(text: TokenizedPrompt) -> tuple[tuple[Mention, tuple[Mention, ...]], ...]:
    """Return every breakdown as its total and its parts."""
    quantities = [
        mention
        for mention in find_mentions(text)
        if mention.is_quantity
        and mention.number.form == "scalar"
        and mention.value % 1 == 0
        and not (mention.confidence == MentionConfidence.DETAIL and mention.has_agreement)
    ]
    totals: dict[str, Mention] = {}  # the largest count by head noun
    breakdowns = []
    index = 0
    while index < len(quantities):
        mention = quantities[index]
        for total in reversed(list(totals.values())[-MAX_OPEN_TOTALS:]):
            parts = _collect_parts(total, quantities[index : index + MAX_PARTS])
            if parts and _can_start_breakdown(text, total, mention):
                breakdowns.append((total, tuple(parts)))
                index += len(parts)
                break
        else:
            if mention.noun and mention.confidence and mention.value >= totals.get(mention.head, mention).value:
                totals[mention.head] = mention
            index += 1
    return tuple(breakdowns)
