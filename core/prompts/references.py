"""Finds every mention of one target's count in a text: its terms, repeats, breakdowns and changes."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace

from ..errors import InvalidInputError
from . import vocabulary
from .breakdowns import find_breakdowns
from .changes import DETERMINERS, Change, find_changes
from .mentions import find_articles, find_mentions
from .morphology import get_head_noun, get_lemma, is_compound, singularize_word
from .notations import PANEL_NOUN
from .phrases import Mention, MentionConfidence
from .selection import resolve_nouns, select_counts
from .target import Target
from .tokenizer import TokenizedPrompt
from .totals import ANAPHORIC_WORDS, EXACTNESS_WORDS, find_mention_color, is_coreferent, multiply_counts, sum_groups

COLLECTIVE_VALUES = {"pair": 2, "duo": 2, "both": 2, "trio": 3, "threesome": 3, "quartet": 4, "quintet": 5, "sextet": 6}
SOURCE_WORDS = frozenset("existing original current".split())


@dataclass
class References:
    groups: list[Mention] = field(default_factory=list)  # the terms of the total, with their written values
    factors: list[int] = field(default_factory=list)  # by group: 3 for the 2 of "3 plates with 2 donuts each"
    repeats: list[Mention] = field(default_factory=list)  # "all seven", `"count": 7`
    collectives: list[int] = field(default_factory=list)  # the word indices of "trio" and "both"
    breakdowns: list[Sequence[Mention]] = field(default_factory=list)
    subsets: list[Mention] = field(default_factory=list)  # "two of them", "one duck is wet"
    layouts: list[Mention] = field(default_factory=list)  # "3x3", and the 4 of "in 3 rows of 4"
    changes: list[Change] = field(default_factory=list)
    is_fixed: bool = False  # no number can express another total: "a 3x3 grid", "2 dogs on each sofa"

    @property
    def count(self) -> float:
        """The total that the text states."""
        return sum(group.value * factor for group, factor in zip(self.groups, self.factors, strict=True))


def _is_target_noun(text: TokenizedPrompt, mention: Mention, target: Target, others: Sequence[Target]) -> bool:
    """Return whether `mention` names `target`, and not one of the `others`, by its noun and color."""
    lemma = get_lemma(target.noun)
    if mention.lemma != lemma:
        words = mention.noun.split()
        is_other_class = len(words) > 1 and is_compound(*words[-2:])  # "hot dogs" are not dogs
        is_variant = f" {mention.lemma}".endswith(f" {lemma}") or lemma.endswith(f" {mention.lemma}")
        if not is_variant or is_other_class or any(get_lemma(other.noun) == mention.lemma for other in others):
            return False
    color = find_mention_color(text, mention)
    if any(get_lemma(other.noun) == lemma for other in others):
        return color == target.color
    return not (color and target.color) or color == target.color


def _is_anchor(text: TokenizedPrompt, mention: Mention, target: Target) -> bool:
    return text.words[mention.start].start == target.span[0] < target.span[1]


def _is_echo(text: TokenizedPrompt, mention: Mention, antecedent: Mention, others: Sequence[Target]) -> bool:
    """Return whether a number without the target's noun refers back to it: "all seven", "the seven fruits"."""
    previous, following = text[mention.start - 1], text.get_words(mention.number.end, mention.number.end + 2)
    if mention.noun and mention.has_agreement:
        if any(mention.head == get_head_noun(other.noun) for other in others):
            return False
        is_generic = mention.head in vocabulary.GENERIC_NOUNS | vocabulary.CATEGORY_NOUNS
        return is_generic or is_coreferent(text, mention, antecedent)
    if previous == "of":
        return singularize_word(text[mention.start - 2]) in vocabulary.GROUP_NOUNS | {"total", "count", "each", "all"}
    is_marked = previous in ANAPHORIC_WORDS | EXACTNESS_WORDS | {"is", "are", "be", "count", ":"}
    return is_marked or following in (["of", "them"], ["in", "total"], ["in", "all"]) or following[:1] == ["total"]


def _is_layout(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return True for the 4 of "in 3 rows of 4", "in rows of 4" and "4 per row"."""
    plural = text[mention.start - 2]
    is_row_size = text[mention.start - 1] == "of" and plural != singularize_word(plural) in vocabulary.GROUP_NOUNS
    clause = text.get_clause(mention.end)[-2:]
    return is_row_size or (clause[:1] in (["per"], ["each"]) and clause[-1] in vocabulary.GROUP_NOUNS)


def _find_factors(text: TokenizedPrompt, target: Target) -> dict[int, int] | None:
    """Return the multiplier of every count by its word index, or None if the text is ambiguous."""
    counts = select_counts(text, target.noun)
    written_values = {mention.start: mention.value for mention in counts}
    with suppress(InvalidInputError):
        objects, _ = multiply_counts(text, counts)
        return {item.start: int(item.value / written_values[item.start]) for item in objects if item.value}
    return None


def _sum_mentions(text: TokenizedPrompt, named: list[Mention], articles: list[Mention], count: int) -> list[Mention]:
    """Return the terms of the total. If they are ambiguous, a mention of the expected `count` is the total."""
    if named[0].value == count:
        return named[:1]
    with suppress(InvalidInputError):
        return sum_groups(text, named, articles).groups
    return [next((mention for mention in named if mention.value == count), named[0])]


def _set_total(
    references: References, text: TokenizedPrompt, named: list[Mention], target: Target, others: Sequence[Target]
) -> None:
    """Set the groups and factors of `references` from the mentions that have the target's noun."""
    counts = [mention for mention in named if mention.number.form != "grid"] or named[:1]
    counts = [
        item for item in counts if item.confidence > MentionConfidence.DETAIL or _is_anchor(text, item, target)
    ] or counts
    factors = _find_factors(text, target)
    articles = list(find_articles(text, [mention.start for mention in counts]))
    change_starts = {change.mention.start for change in find_changes(text)}
    articles = [item for item in articles if item.start not in change_starts]
    articles = [article for article in articles if _is_target_noun(text, article, target, others)]
    references.groups = _sum_mentions(text, counts, articles, target.count)
    first = references.groups[0]
    is_total = first.value == target.count or factors is None
    references.factors = [1 if is_total else max((factors or {}).get(group.start, 1), 1) for group in references.groups]
    is_unresolved = factors is None and first.value != target.count and "each" in text.get_clause(first.end)
    references.is_fixed = is_unresolved or first.number.form == "grid"


def _find_collectives(text: TokenizedPrompt, count: float, target: Target) -> list[int]:
    """Return the indices of "the trio" and "both are" if they stand for `count` objects."""
    indices = []
    for index in text.find_indices({word for word, value in COLLECTIVE_VALUES.items() if value == count}):
        if text[index] == "both":
            is_noun = get_lemma(text[index + 1]) in (get_head_noun(target.noun), *vocabulary.CATEGORY_NOUNS)
            is_collective = is_noun or text[index + 1] in ("are", "have") or text[index + 2] == "them"
        else:
            is_collective = text[index + 1] != "of"
        if is_collective and not text.words[index].is_quoted:
            indices.append(index)
    return indices


def _classify_other_mentions(
    references: References,
    text: TokenizedPrompt,
    unused: list[Mention],
    named_starts: set[int],
    others: Sequence[Target],
) -> None:
    """Add the `unused` mentions that depend on the total to the repeats, layouts and subsets of `references`."""
    count = references.count
    is_sheet = any(mention.notation == "sheet" and mention.value == count for mention in find_mentions(text))
    other_counts = {get_head_noun(other.noun): other.count for other in others}
    is_nearest = True  # no other target with the same count was mentioned since this one
    for mention in unused:
        is_named = mention.start in named_starts
        is_other = mention.head in other_counts and not is_named
        is_nearest = is_named or (is_nearest and other_counts.get(mention.head) != count)
        if mention.number.form == "grid":
            references.layouts += [mention] if mention.value == count else []
        elif _is_layout(text, mention) and mention.value < count and (is_named or not mention.noun) and is_nearest:
            references.layouts.append(mention)
        elif mention.value == count:
            is_panel = is_sheet and not is_other and (mention.noun == PANEL_NOUN or mention.has_agreement)
            is_echo = not is_named and is_nearest and _is_echo(text, mention, references.groups[0], others)
            if is_named or (count > 1 and (is_panel or is_echo)):
                references.repeats.append(mention)
        elif mention.value < count and (is_named or text.get_words(mention.end, mention.end + 2) == ["of", "them"]):
            references.subsets.append(mention)


def _is_source(text: TokenizedPrompt, mention: Mention) -> bool:
    """Return True for "of the three cups" and "five existing apples", which describe the source image."""
    is_partitive = text[mention.start - 1] in DETERMINERS and text[mention.start - 2] == "of"
    return is_partitive or bool(SOURCE_WORDS.intersection(mention.adjectives))


def _is_change_repeat(text: TokenizedPrompt, mention: Mention, target: Target) -> bool:
    """Return whether `mention` has the size of the target's change, and does not describe the source image."""
    if target.source_count is None or mention.value != abs(target.count - target.source_count):
        return False
    is_definite = text[mention.start - 1] in DETERMINERS and mention.value == target.source_count
    return not (is_definite or _is_source(text, mention))


def find_references(text: TokenizedPrompt, target: Target, others: Sequence[Target] = ()) -> References:
    """Return the mentions of the count of `target`. `text` may state another count than `target`, or none."""
    quantities = [mention for mention in find_mentions(text) if mention.is_quantity]
    counts = resolve_nouns(text, [mention for mention in quantities if mention.confidence])
    if anchor := next((mention for mention in counts if _is_anchor(text, mention, target)), None):
        is_same_noun = _is_target_noun(text, anchor, target, others)
        target = target if is_same_noun else replace(target, noun=anchor.noun, color="")  # "3 granny smiths" as apples
    named = [mention for mention in counts if _is_target_noun(text, mention, target, others)]
    references = References()
    for change in find_changes(text):
        is_named = _is_target_noun(text, change.mention, target, others) if change.mention.noun else not others
        if not change.is_inexact and (is_named or _is_anchor(text, change.mention, target)):
            references.changes.append(change)
    used_starts = {change.mention.start for change in references.changes}
    if target.source_count is not None:
        sign = 1 if target.count > target.source_count else -1
        repeats = [item for item in named if item.start not in used_starts and _is_change_repeat(text, item, target)]
        references.changes += [Change(mention, mention.start, sign) for mention in repeats]
        used_starts.update(mention.start for mention in repeats)
        named = [item for item in named if item.value == target.count and not _is_source(text, item)]
    elif references.changes:  # the other numbers describe the source image
        named = [item for item in named if item.value == target.count or _is_anchor(text, item, target)]
    named_starts = {mention.start for mention in named}
    for total, parts in find_breakdowns(text):
        if total.start in named_starts:
            references.breakdowns.append(parts)
            used_starts.update(part.start for part in parts)
    if named := [mention for mention in named if mention.start not in used_starts]:
        _set_total(references, text, named, target, others)
        used_starts.update(group.start for group in references.groups)
        unused = [mention for mention in quantities if mention.start not in used_starts]
        _classify_other_mentions(references, text, unused, named_starts, others)
        references.collectives = _find_collectives(text, references.count, target)
    return references


def find_absence(text: TokenizedPrompt, target: Target) -> list[Mention]:
    """Return the mentions such as "no dogs" of a target whose count is 0."""
    mentions = [mention for mention in find_mentions(text) if mention.noun and not mention.value]
    return [item for item in mentions if item.lemma == get_lemma(target.noun) or _is_anchor(text, item, target)]
