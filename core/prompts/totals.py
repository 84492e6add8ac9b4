"""Reduces mentions to one total per noun: multiplies "each" counts, and sums groups."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Collection, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from ..errors import InvalidInputError
from ..validation import MAX_COUNT
from . import morphology, vocabulary
from .morphology import get_lemma, is_participle, is_plural, singularize_word
from .phrases import Mention, MentionConfidence
from .tokenizer import CLAUSE_SEPARATORS, REGION_BREAK, TokenizedPrompt
from .vocabulary import ADDITIVE_WORDS, COLOR_NAMES, FUNCTION_WORDS, GROUP_NOUNS, POSITION_WORDS

OPPOSITE_POSITIONS = (("left", "right"), ("foreground", "background"), ("top", "bottom"))
MAX_NEIGHBORS = 8  # mentions on each side of an "each" that it can refer to
DISTRIBUTIVE_PREPOSITIONS = frozenset("in on at for inside under around behind beside above from".split())
ANAPHORIC_WORDS = frozenset("the these those all both which them including where".split())
LOCATION_WORDS = FUNCTION_WORDS - {"is", "are", "was", "were", "has", "have", "that", "which", "who"}
EXACTNESS_WORDS = frozenset("exactly precisely only just total".split())
REQUIREMENT_WORDS = frozenset("must should sure ensure".split())
FULL_IMAGE_WORDS = frozenset("image picture photo scene frame total all altogether visible overall".split())


@dataclass(frozen=True)
class Total:
    groups: list[Mention]  # the terms of the sum
    repeats: list[Mention]  # mentions that restate a group or the sum
    color: str = ""

    @property
    def count(self) -> int:
        return int(sum(group.value for group in self.groups))


def _is_direct_link(text: TokenizedPrompt, start: int, end: int) -> bool:
    """Return whether the words from `start` to `end` name no other object."""
    return end - start <= 4 and {"a", "an", "and", *CLAUSE_SEPARATORS}.isdisjoint(text.get_words(start, end))


def _find_multiplicand(text: TokenizedPrompt, index: int, left: list[Mention], right: list[Mention]) -> Mention | None:
    """Return the mention that the "each" at `index` multiplies. `left` and `right` are sorted by distance from it."""
    if text[index] in ("per", "apiece") or text[index - 1] in DISTRIBUTIVE_PREPOSITIONS:  # "2 eggs in each"
        is_same_clause = left and CLAUSE_SEPARATORS.isdisjoint(text.get_link(left[0].end, index))
        return left[0] if is_same_clause else next(iter(right), None)
    if right and _is_direct_link(text, index, right[0].start):  # "each holding 2 balloons"
        is_partitive = text[index + 1] == "of" and text[right[0].start - 1] in ("of", "the")
        return next(iter(right[1:] if is_partitive else right), None)  # "each of 3 boys has 2 balloons"
    if len(left) > 1 and left[0].end == index and text[index] == "each":  # but not "2 dogs and 3 cats each in a hat"
        return left[0] if not text.get_clause(index + 1) or _is_direct_link(text, left[1].end, left[0].start) else None
    return None


def _find_multipliers(text: TokenizedPrompt, mentions: Sequence[Mention]) -> dict[Mention, Mention]:
    """Map every multiplicand to its multiplier: the donuts to the plates in "3 plates with 2 donuts each"."""
    multipliers = {}
    for index in text.find_indices({"each", "every", "per", "apiece", "both"}):
        word = text[index]
        left_end = bisect_right(mentions, index, key=lambda mention: mention.end)
        right_start = bisect_left(mentions, index, key=lambda mention: mention.start)
        left = list(reversed(mentions[max(left_end - MAX_NEIGHBORS, 0) : left_end]))
        right = [
            item
            for item in mentions[right_start : right_start + MAX_NEIGHBORS]
            if text.is_same_sentence(index, item.start)
        ]
        is_distributive = word in ("each", "every", "per", "apiece") and text[index + 1] != "other"
        is_distributive = is_distributive and text[index + 2] not in ("except", "but")  # "every apple except one"
        is_both = word == "both" and left and left[0].value == 2
        if not ((is_distributive or is_both) and (multiplicand := _find_multiplicand(text, index, left, right))):
            continue
        if text.is_paragraph and (multiplicand.notation != "phrase" or abs(index - multiplicand.end) > 5):
            continue
        next_words = [singularize_word(next_word) for next_word in text.get_clause(index + 1)[:4]]
        candidates = [mention for mention in [*reversed(left), *right] if mention.head in next_words]
        if multiplicand.end > index or not next_words or text[index - 1] == text[multiplicand.end - 1]:
            candidates += left
        if not (multiplier := next((mention for mention in candidates if mention is not multiplicand), None)):
            raise InvalidInputError(
                f"{text.quote_words(multiplicand.start, multiplicand.end)} is for each of how many? "
                'Give the total, or both numbers, as in "3 plates with 2 donuts each".'
            )
        multipliers[multiplicand] = multiplier
    return multipliers


def multiply_counts(text: TokenizedPrompt, mentions: Sequence[Mention]) -> tuple[list[Mention], list[Mention]]:
    """Return the mentions of objects with multiplied values, and those of groups, as in "3 rows of 4 apples"."""
    multipliers = _find_multipliers(text, mentions)
    multiplier_set = set(multipliers.values())
    groups = []
    for first, second in pairwise(mentions):
        link = " ".join(text.get_link(first.end, second.start))
        if link == "of" and singularize_word(first.noun) in GROUP_NOUNS:
            multipliers[second] = first
            multiplier_set.add(first)
            groups.append(first)
        if (link == "of" and first.value > 1) or (link == "and" and (first in multipliers or second in multipliers)):
            other = first if link == "and" and second in multipliers else second
            is_total = text.get_words(other.end, other.end + 2) in (["in", "all"], ["in", "total"])
            if not (is_total or other in multipliers or other in multiplier_set):
                phrase = text.quote_words(other.start, other.end)
                raise InvalidInputError(f'Is {phrase} for each, or in all? Write "each" or "in all" after it.')

    def compute_value(mention: Mention, visited: tuple[Mention, ...] = ()) -> float:
        multiplier = multipliers.get(mention)
        factor = (
            compute_value(multiplier, (*visited, mention))
            if multiplier and len(visited) < MAX_NEIGHBORS and multiplier not in visited
            else 1
        )
        return mention.value * factor

    group_starts = {group.start for group in groups}
    objects = [mention for mention in mentions if mention.start not in group_starts]
    for mention in objects:
        if singularize_word(mention.noun) in GROUP_NOUNS and text[mention.end] == "of":
            phrase = text.quote_words(mention.start, mention.end + 1)
            raise InvalidInputError(f'{phrase} can count groups or objects. Give the total, as in "12 apples".')
    return [replace(item, number=replace(item.number, value=compute_value(item))) for item in objects], groups


def validate_count(text: TokenizedPrompt, mention: Mention) -> None:
    """Check that `mention` is one integer from 0 to MAX_COUNT."""
    phrase = text.quote_words(mention.start, mention.end)
    if mention.number.form == "range":
        raise InvalidInputError(f"{phrase} is a range. Give one number.")
    if mention.value % 1 or text.get_words(mention.end, mention.end + 3) == ["and", "a", "half"]:
        raise InvalidInputError(f"The prompt asks for part of an object, at {phrase}. Give a whole number.")
    if not 0 <= mention.value <= MAX_COUNT:
        raise InvalidInputError(f"The count must be from 1 to {MAX_COUNT}, and {phrase} is not.")


def is_coreferent(text: TokenizedPrompt, mention: Mention, antecedent: Mention) -> bool:
    """Return whether `mention` can be another name for an equal count: "the four felines" after "4 cats".

    Within one clause it is another object, as in "3 cats chase the three mice", unless its noun is a category.
    """
    previous = text[mention.start - 1]
    if previous == "same" or text.get_words(mention.start - 3, mention.start) == ["the", "group", "of"]:
        previous = "the"
    if mention.value < 2 or previous not in ("the", "this", "these", "those", "all"):
        return False
    if mention.head in vocabulary.GENERIC_NOUNS | vocabulary.CATEGORY_NOUNS:
        return True
    is_part = text[mention.end] == "of" or mention.head in vocabulary.PART_NOUNS | vocabulary.ABSTRACT_NOUNS
    is_same_clause = CLAUSE_SEPARATORS.isdisjoint(text.get_link(antecedent.end, mention.start))
    is_same_clause = is_same_clause and text.is_same_sentence(antecedent.start, mention.start)
    return mention.confidence > MentionConfidence.DETAIL and not (is_part or is_same_clause)


def exclude_coreferent_totals(text: TokenizedPrompt, totals: Sequence[Total], noun: str) -> list[Total]:
    """Return the `totals` that are not another name for an earlier one or for their sum. That of `noun` stays."""
    kept: list[Total] = []
    antecedents: dict[float, Mention] = {}  # by count
    count_sum = 0
    for total in totals:
        first = total.groups[0]
        antecedent = antecedents.get(first.value)
        is_selected = first.lemma in (get_lemma(noun), antecedent and antecedent.lemma)
        if antecedent is None or is_selected or not is_coreferent(text, first, antecedent):
            kept.append(total)
            count_sum += total.count
            antecedents[total.count] = antecedents[count_sum] = first
    return kept


def _is_restatement(text: TokenizedPrompt, total: Total, mention: Mention) -> bool:
    """Return whether `mention` repeats the count of `total`, as in "4 dogs play. There are exactly 4 dogs"."""
    link = text.get_link(total.groups[-1].end, mention.start)
    clause = text.get_clause(mention.end)
    group_clause = text.get_clause(total.groups[-1].end)
    if mention.value != total.count or REGION_BREAK in link:
        return False
    if POSITION_WORDS.intersection(clause) and POSITION_WORDS.intersection(group_clause) and clause != group_clause:
        return False
    if FULL_IMAGE_WORDS.intersection(clause) or (EXACTNESS_WORDS.intersection(link[-2:]) and link[-2:-1] != ["and"]):
        return True
    if REQUIREMENT_WORDS.intersection(link) and not clause:
        return True
    has_two_locations = all(words and words[0] in LOCATION_WORDS for words in (clause, group_clause))
    starts_sentence = bool(set(".!?").intersection(link)) or (link[-2:-1] == ["there"] and not clause)
    return starts_sentence and not (has_two_locations and clause != group_clause)


def _is_distinct_group(text: TokenizedPrompt, group: Mention, mention: Mention) -> bool:
    """Return whether a later sentence of a paragraph gives another color or another side, and so other objects."""
    colors, other_colors = (item.adjectives.intersection(COLOR_NAMES) for item in (group, mention))
    if colors and other_colors:
        return colors.isdisjoint(other_colors)
    words, other_words = (
        text.get_words(item.start - 4, item.start) + text.get_clause(item.end) for item in (group, mention)
    )
    return any(
        first in words and second in other_words for pair in OPPOSITE_POSITIONS for first, second in (pair, pair[::-1])
    )


def _is_grand_total(text: TokenizedPrompt, total: Total, mention: Mention) -> bool:
    """Return whether `mention` includes the earlier groups: "Two ducks swim ahead. There are five ducks in all"."""
    verb = text[text.words[mention.start].sentence_start]
    if verb in vocabulary.CONVERSION_VERBS and text[mention.start - 1] in ("to", "into"):
        return True  # "change the five apples to three apples"
    clause = text.get_clause(mention.end)[:2]
    is_marked = "total" in [*text.get_words(mention.start - 2, mention.start), *clause] or clause == ["in", "all"]
    return mention.value > total.count and (is_marked or text[mention.start - 1] == "all")


def _is_new_group(text: TokenizedPrompt, total: Total, previous: Mention, mention: Mention) -> bool:
    """Return whether `mention` adds to `total`. `previous` is the noun's last mention before it."""
    group = total.groups[-1]
    link = text.get_link(previous.end, mention.start)
    previous_word = text[mention.start - 1]
    clause = text.get_clause(mention.end)
    group_clause = text.get_clause(group.end)
    if ADDITIVE_WORDS.intersection([previous_word, text[mention.start], *mention.adjectives]):
        return True
    if previous_word in ANAPHORIC_WORDS and mention.value <= total.count:  # "3 cats, the 3 cats asleep"
        return False
    if mention.notation == group.notation == "field":
        return True
    if text.is_paragraph and not text.is_same_sentence(group.start, mention.start) and mention.value <= total.count:
        return _is_distinct_group(text, group, mention)
    verb = clause[0] if clause else ""
    is_statement = verb in ("is", "are", "has", "have") or (morphology.can_be_verb(verb) and is_plural(verb))
    can_be_subset = mention.value < total.count
    if can_be_subset and (is_statement or (previous is not group and previous.value < total.count)):
        return False  # "5 ducks, one duck is wet"
    if mention.adjectives - group.adjectives and group.adjectives - mention.adjectives:  # red ones and green ones
        return True
    if _is_restatement(text, total, mention):
        return False
    if CLAUSE_SEPARATORS.isdisjoint(link) or previous_word in ("and", "plus", "&", "+") or "there" in link:
        return not (can_be_subset and previous_word == "with" and clause)  # "5 ducks with one duck in front"
    differs = verb and group_clause and clause != group_clause and is_participle(verb) == is_participle(group_clause[0])
    has_two_positions = POSITION_WORDS.intersection(clause) and POSITION_WORDS.intersection(group_clause)
    if differs and (mention.value == group.value or has_two_positions):
        return True
    if mention.value > total.count or (mention.value == total.count == 1 if REGION_BREAK in link else differs):
        phrases = f"{text.quote_words(group.start, group.end)} and {text.quote_words(mention.start, mention.end)}"
        choices = f"{max(total.count, int(mention.value))} or {total.count + int(mention.value)}"
        raise InvalidInputError(f'Do {phrases} make {choices}? Join two groups with "and", or give one total.')
    return False


def sum_groups(text: TokenizedPrompt, counts: Sequence[Mention], articles: Sequence[Mention]) -> Total:
    """Return the total of one noun's `counts` and `articles`. A repeat or a subset adds nothing."""
    mentions = sorted([*counts, *articles], key=lambda mention: mention.start)
    while mentions[0].start < counts[0].start and not mentions[0].adjectives:
        if CLAUSE_SEPARATORS.isdisjoint(text.get_link(mentions[0].end, mentions[1].start)):
            break
        del mentions[0]  # "a cat, 3 cats"
    total = Total(groups=[mentions[0]], repeats=[])
    for previous, mention in pairwise(mentions):
        validate_count(text, previous)
        validate_count(text, mention)
        if _is_grand_total(text, total, mention):
            total = Total(groups=[mention], repeats=[])
        elif _is_new_group(text, total, previous, mention):
            total.groups.append(mention)
        elif mention.value in (total.groups[-1].value, total.count):
            total.repeats.append(mention)
        if total.count > MAX_COUNT:
            break
    if total.count > MAX_COUNT:
        phrase = morphology.format_count(total.count, mentions[0].noun)
        raise InvalidInputError(f"The prompt comes to {phrase}; the limit is {MAX_COUNT}.")
    return total


def _generalize_noun(mention: Mention, lemmas: Collection[str]) -> Mention:
    """Reduce "metal chairs" to "chairs" if "chair" is in `lemmas`. A compound such as "hot dogs" is unchanged."""
    words = mention.noun.split() if " of " not in mention.noun else []
    for i in reversed(range(1, len(words))):
        if get_lemma(" ".join(words[i:])) in lemmas and not morphology.is_compound(words[i - 1], words[i]):
            return replace(mention, noun=" ".join(words[i:]), adjectives=mention.adjectives.union(words[:i]))
    return mention


def find_mention_color(text: TokenizedPrompt, mention: Mention) -> str:
    words = text.get_words(mention.number.end, mention.end) or [*sorted(mention.adjectives), *mention.noun.split()]
    head = mention.noun.rpartition(" ")[2]
    modifiers = words[:-1] if words and singularize_word(words[-1]) == singularize_word(head) else words
    return morphology.find_color([*modifiers, head])


def _split_by_color(text: TokenizedPrompt, total: Total) -> list[Total]:
    """Return one total per color if every group has a color and no later number repeats their sum, else [total]."""
    groups_by_color: dict[str, list[Mention]] = {}
    for group in total.groups:
        groups_by_color.setdefault(find_mention_color(text, group), []).append(group)
    if "" in groups_by_color or (total.repeats and len(groups_by_color) > 1):
        return [total]
    return [Total(groups, total.repeats, color) for color, groups in groups_by_color.items()]


def compute_totals(text: TokenizedPrompt, counts: Sequence[Mention], articles: Sequence[Mention] = ()) -> list[Total]:
    """Return one total per noun and color, in the order of their first numbers."""
    lemmas = dict.fromkeys(get_lemma(mention.noun) for mention in counts)
    counts_by_lemma, articles_by_lemma = defaultdict(list), defaultdict(list)
    for mention in counts:
        generalized = _generalize_noun(mention, lemmas)
        counts_by_lemma[generalized.lemma].append(generalized)
    for mention in articles:
        generalized = _generalize_noun(mention, lemmas)
        articles_by_lemma[generalized.lemma].append(generalized)
    totals = []
    for lemma, noun_counts in counts_by_lemma.items():
        totals += _split_by_color(text, sum_groups(text, noun_counts, articles_by_lemma[lemma]))
    return sorted(totals, key=lambda total: total.groups[0].start)
