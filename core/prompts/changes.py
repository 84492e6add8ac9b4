"""Finds the changes that an edit instruction states, such as "add two apples" and "remove all the cups"."""

from bisect import bisect_left
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import lru_cache

from ..errors import InvalidInputError
from .mentions import find_articles, find_mentions, is_detail
from .morphology import get_lemma, is_plural
from .phrases import MAX_PHRASE_WORDS, Mention, attach_noun
from .subsets import get_subset_sign
from .tokenizer import Number, TokenizedPrompt
from .vocabulary import ABSTRACT_NOUNS, COLOR_NAMES, CONVERSION_VERBS, MEDIUM_NOUNS, POSITION_WORDS, VAGUE_AMOUNTS

ADDITION_VERBS = frozenset("add insert duplicate".split())
REMOVAL_VERBS = frozenset("remove delete erase subtract eliminate".split())
REPLACEMENT_VERBS = frozenset("replace swap".split())
PHRASAL_REMOVAL_VERBS = {"take": {"away", "out", "off"}, "get": {"rid"}, "paint": {"out"}}  # verb to particles
# These verbs give an instruction only with a comparative, as in "draw 2 more cats".
PLACEMENT_VERBS = frozenset("put place draw paint make show give include".split())
EDIT_VERBS = ADDITION_VERBS.union(REMOVAL_VERBS, REPLACEMENT_VERBS, PHRASAL_REMOVAL_VERBS, PLACEMENT_VERBS)
COMPARATIVE_WORDS = frozenset("more fewer less extra additional another".split())
# An imperative starts its clause, or follows one of these words.
IMPERATIVE_PREFIXES = frozenset("please then and now also just only you to".split())
RESULT_PREFIXES = frozenset("so leaving leave until make making total keep keeping".split())
RESULT_SUFFIXES = frozenset("remain remains remaining altogether total".split())
EDIT_PREPOSITIONS = frozenset("to on in at from behind beside near under above around between of".split())
DETERMINERS = frozenset("the these those its their".split())
RELATIVE_AMOUNTS = frozenset("double triple quadruple halve half twice third quarter".split())
INEXACT_AMOUNTS = VAGUE_AMOUNTS | RELATIVE_AMOUNTS | {"more", "fewer", "less"}
AMOUNT_LINKS = frozenset("a of the as amount in away out rid".split())  # "a lot of", "twice as many", "take away some"


@dataclass(frozen=True)
class Change:
    mention: Mention  # with the noun that the change applies to, if the text names one
    start: int  # index of the instruction's first word
    sign: int  # 1 adds objects, -1 removes them, and 0 only modifies them
    is_exhaustive: bool = False  # "remove all the apples"
    is_inexact: bool = False  # "add a few apples", "double the apples"


def _is_edit_verb(text: TokenizedPrompt, index: int) -> bool:
    word = text[index]
    if text.words[index].is_quoted or (text[index - 1][:1].isalnum() and text[index - 1] not in IMPERATIVE_PREFIXES):
        return False
    if word in PHRASAL_REMOVAL_VERBS:
        clause = text.get_clause(index + 1)
        if not PHRASAL_REMOVAL_VERBS[word].isdisjoint(clause) and MEDIUM_NOUNS.isdisjoint(clause):  # not "take a photo"
            return True
    if word in PLACEMENT_VERBS:
        return not COMPARATIVE_WORDS.isdisjoint(text.get_words(index + 1, index + 4))
    return word not in PHRASAL_REMOVAL_VERBS


@lru_cache(maxsize=8)
def find_edit_verbs(text: TokenizedPrompt) -> tuple[int, ...]:
    """Return the indices of the words that start an edit instruction such as "remove 2 apples"."""
    return tuple(index for index in text.find_indices(EDIT_VERBS) if _is_edit_verb(text, index))


def starts_with_instruction(text: TokenizedPrompt) -> bool:
    """Return whether the text addresses an edit model. A description may have "Add soft shadows" further on."""
    start = next((index for index in range(3) if text[index] not in ("please", "can", "you")), 0)
    is_conversion = text[start] in (*CONVERSION_VERBS, "make", "edit") and text[start + 1] in (
        "it",
        "this",
        "them",
        "the",
    )
    return is_conversion or start in find_edit_verbs(text)


def _is_edit_result(text: TokenizedPrompt, mention: Mention, start: int) -> bool:
    """Return whether `mention` is the count after an edit. Words before the index `start` are not searched."""
    prefix = text.get_link(start, mention.start)
    suffix = text.get_clause(mention.end)[:3]
    if RESULT_PREFIXES.intersection(prefix) or RESULT_SUFFIXES.intersection(suffix):
        return True
    if "except" in prefix[-2:] or (prefix[-1:] == ["but"] and "all" in prefix):  # "remove all but two apples"
        return True
    has_modal = "be" in prefix and any(verb in prefix for verb in ("should", "must", "will"))
    return has_modal or suffix in (["left"], ["are", "left"], ["is", "left"], ["in", "all"])


def _get_sign(text: TokenizedPrompt, mention: Mention, verb_index: int) -> int:
    if text[mention.number.end] in ("fewer", "less"):
        return -1
    if text[verb_index] in REPLACEMENT_VERBS:
        return -1 if {"with", "for", "by"}.isdisjoint(text.get_link(verb_index, mention.start)) else 1
    is_phrasal = not PHRASAL_REMOVAL_VERBS.get(text[verb_index], set()).isdisjoint(text.get_clause(verb_index + 1))
    return -1 if is_phrasal or text[verb_index] in REMOVAL_VERBS else 1


def _is_verb_object(text: TokenizedPrompt, mention: Mention, verb_index: int, previous_start: int) -> bool:
    """Return whether the verb changes the count of `mention`. `previous_start` is that of the previous number."""
    link = text.get_link(verb_index + 1, mention.start)
    if "," in link and previous_start < verb_index:  # "remove background, 3 cats"
        return False
    if "don't" in link or "not" in link:  # "add 2 apples but don't move the 3 pears"
        return False
    if text[mention.start - 1] in DETERMINERS and EDIT_PREPOSITIONS.intersection(link) and link[0] != "rid":
        return False  # "add a hat to the 3 cats", "remove 2 of the 3 cups"
    if mention.start not in text.numbers and link:  # an article, as in "add 2 apples to a bowl"
        is_replacement = text[verb_index] in REPLACEMENT_VERBS and link[-1] in ("with", "for", "by")
        is_particle = link in (["away"], ["out"], ["off"], ["in"], ["rid", "of"])
        if not (is_replacement or is_particle or link[-1] in ("and", ",") or text[mention.start] == "another"):
            return False
    if not mention.noun and text.get_clause(mention.end)[:1] == [] and link[-1:] == ["of"]:  # "instead of 6"
        return False
    return not _is_edit_result(text, mention, verb_index + 1)


def _resolve_partitive(text: TokenizedPrompt, mention: Mention) -> Mention:
    """Return `mention` with the noun of "two of the three cups"."""
    start = mention.number.end + 1
    if mention.noun or text[start - 1] != "of" or text[start] not in DETERMINERS:
        return mention
    start = text.numbers[start + 1].end if start + 1 in text.numbers else start + 1
    plural_mention = attach_noun(text, replace(mention.number, value=2), start)
    return (
        replace(mention, noun=plural_mention.noun, adjectives=plural_mention.adjectives) if plural_mention else mention
    )


def _find_definite_removals(text: TokenizedPrompt) -> Iterator[Change]:
    """Yield "remove all the apples" and "remove the leftmost dog", but not "remove the apples on the left"."""
    for verb_index in find_edit_verbs(text):
        start = end = verb_index + {"get": 3, "take": 2, "paint": 2}.get(text[verb_index], 1)
        while end < start + 3 and text[end] in ("all", "of", "the", "every"):
            end += 1
        if end == start or end in text.numbers or not (mention := attach_noun(text, Number(start, end, 1), end)):
            continue
        is_exhaustive = text[start] in ("all", "every") or is_plural(text[mention.end - 1])
        clause = text.get_clause(mention.end)
        is_subset = (
            mention.adjectives.difference(COLOR_NAMES)
            or POSITION_WORDS.intersection(clause)
            or "except" in clause
            or clause[:1] == ["but"]
        )
        is_removal = _get_sign(text, mention, verb_index) < 0 and text[verb_index] not in REPLACEMENT_VERBS
        if is_removal and mention.noun and not is_detail(text, mention) and not (is_exhaustive and is_subset):
            yield Change(mention, verb_index, -1, is_exhaustive)


def _find_inexact_changes(text: TokenizedPrompt) -> Iterator[Change]:
    """Yield "add a few apples", "remove half of the apples", "double the apples" and "fewer apples"."""
    verb_indices = find_edit_verbs(text)
    amount_words = INEXACT_AMOUNTS | AMOUNT_LINKS
    end = 0
    for index in text.find_indices(INEXACT_AMOUNTS):
        if index < end:
            continue
        start = end = index
        while text[start - 1] in AMOUNT_LINKS:
            start -= 1
        while text[end] in amount_words:
            end += 1
        verb_index = verb_indices[count - 1] if (count := bisect_left(verb_indices, start)) else None
        is_object = verb_index is not None and text.is_same_sentence(verb_index, start)
        is_object = is_object and (verb_index == start - 1 or text[start - 1] == "and")
        is_imperative = not text[start - 1].isalnum() or text[start - 1] in IMPERATIVE_PREFIXES
        is_scaling = is_imperative and text[index] in RELATIVE_AMOUNTS - {"half"} and text[index + 1] in ("the", "as")
        is_comparative = index == 0 and text[index] in COMPARATIVE_WORDS
        if not (is_object or is_scaling or is_comparative) or any(i in text.numbers for i in range(start, end)):
            continue
        noun_start = text.numbers[end].end if end in text.numbers else end  # "half of the six apples"
        mention = attach_noun(text, Number(start, end, 2), noun_start)
        if mention and mention.has_agreement and not (is_detail(text, mention) or mention.head in ABSTRACT_NOUNS):
            yield Change(mention, start, 1, is_inexact=True)


def validate_amount(text: TokenizedPrompt, change: Change) -> None:
    """Check that `change` states a number of objects."""
    if change.is_inexact:
        mention = change.mention
        category = (
            "vague" if RELATIVE_AMOUNTS.isdisjoint(text.get_words(mention.start, mention.number.end)) else "relative"
        )
        raise InvalidInputError(
            f"{text.quote_words(mention.start, mention.end)} is a {category} amount. "
            'Give a number, as in "add 2 apples", or the total, as in "so that there are 5 apples".'
        )


def claims_source_total(text: TokenizedPrompt, change: Change) -> bool:
    """Return True for "remove the two dogs", and False for "remove the two dogs on the left"."""
    mention, following = change.mention, text[change.mention.end]
    is_restricted = mention.adjectives.difference(COLOR_NAMES) or (
        following.isalnum() and following not in ("with", "for", "by", "and", "from")
    )
    is_definite = text[mention.start - 1] in ("the", "all") and mention.start in text.numbers
    return change.sign < 0 and is_definite and not (is_restricted or POSITION_WORDS & {*text.get_clause(mention.end)})


@lru_cache(maxsize=8)
def find_changes(text: TokenizedPrompt) -> tuple[Change, ...]:
    """Return the changes in text order. After a mention of the same noun, "2 more apples" is a term of a sum."""
    verb_indices = find_edit_verbs(text)
    articles = [item for item in find_articles(text, verb_indices) if not is_detail(text, item)]
    quantities = [mention for mention in find_mentions(text) if mention.is_quantity and mention.notation != "sheet"]
    changes = [*_find_definite_removals(text), *_find_inexact_changes(text)]
    lemmas: set[str] = set()
    previous_start = -1
    for mention in sorted([*quantities, *articles], key=lambda mention: mention.start):
        verb_count = bisect_left(verb_indices, mention.start)
        if mention.start in text.numbers and (sign := get_subset_sign(text, mention)) is not None:
            changes.append(Change(_resolve_partitive(text, mention), mention.start - 1, sign))
        elif verb_count and text.is_same_sentence(verb_index := verb_indices[verb_count - 1], mention.start):
            if _is_verb_object(text, mention, verb_index, previous_start):
                changes.append(
                    Change(_resolve_partitive(text, mention), verb_index, _get_sign(text, mention, verb_index))
                )
        elif text[mention.number.end] in ("more", "fewer", "less") and not (
            mention.lemma in lemmas if mention.noun else lemmas
        ):
            changes.append(Change(mention, mention.start, 1 if text[mention.number.end] == "more" else -1))
        lemmas.add(mention.lemma)
        previous_start = mention.start
    return tuple(sorted(changes, key=lambda change: change.mention.start))


def find_antecedent(text: TokenizedPrompt, change: Change) -> str:
    """Return the noun of "remove one" in "there are too many apples, remove one", or "" if there is none."""
    for index in reversed(range(max(change.mention.start - 4 * MAX_PHRASE_WORDS, 0), change.mention.start)):
        if text[index].isalpha() and is_plural(text[index]) and text[index - 1] not in ("it", "that"):
            return text[index]
    return ""


def exclude_changes(text: TokenizedPrompt, counts: Sequence[Mention]) -> list[Mention]:
    """Return the `counts` that describe the output image.

    If a change applies to a noun, only a stated result counts for it: 3 in "add a cat so that there are 3 cats".
    A change without a noun, as in "remove two of them", applies to every noun that precedes it.
    """
    changes = find_changes(text)
    change_starts = {change.mention.start for change in changes}
    changed_lemmas = {get_lemma(change.mention.noun) for change in changes}
    last_anaphor = max((change.start for change in changes if not change.mention.noun), default=-1)

    def is_total(mention: Mention) -> bool:
        is_anaphor_near = not text.is_paragraph or mention.start > last_anaphor - 4 * MAX_PHRASE_WORDS
        is_changed = mention.lemma in changed_lemmas or (mention.start < last_anaphor and is_anaphor_near)
        return not is_changed or _is_edit_result(text, mention, text.words[mention.start].sentence_start)

    return [mention for mention in counts if mention.start not in change_starts and is_total(mention)]
