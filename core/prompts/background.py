"""Removes every mention of the targets from a text, which leaves the description of the scene."""

import re
from collections.abc import Iterator, Sequence

from .morphology import (
    can_be_verb,
    get_head_noun,
    get_noun_forms,
    is_modifier,
    is_participle,
    is_plural,
    singularize_word,
)
from .phrases import Mention
from .references import find_absence, find_references
from .target import Target
from .text_edits import TextEdit, apply_edits, create_deletions, find_clause
from .tokenizer import CLAUSE_SEPARATORS, MAX_LINK_WORDS, TokenizedPrompt
from .vocabulary import FUNCTION_WORDS, STYLE_NOUNS

EMPTY_SCENE = "an empty scene"
SCENE_PREPOSITIONS = frozenset("on in at against under over across inside atop upon during".split())
PRONOUN_SUBJECTS = frozenset("they their each all some".split())


def _find_clause_start(text: TokenizedPrompt, index: int) -> int:
    start = index
    while start > max(index - MAX_LINK_WORDS, 0) and text[start - 1] not in CLAUSE_SEPARATORS:
        start -= 1
    return start


def _is_main_subject(text: TokenizedPrompt, index: int) -> bool:
    """Return whether the phrase at `index` opens its clause, or follows only a medium and "of"."""
    clause = text.get_words(_find_clause_start(text, index), index)[::-1]
    head = next((word for word in clause if word not in FUNCTION_WORDS), None)
    return head is None or (clause[0] == "of" and singularize_word(head) in STYLE_NOUNS)


def _find_predicate_end(text: TokenizedPrompt, noun_end: int) -> int:
    """Return the index at which the words that describe the noun before `noun_end` end.

    They extend to the next location or clause separator: "chasing a ball" in "4 dogs chasing a ball in a park".
    """
    end = noun_end
    while text[noun_end] != "and" and text[end] and text[end] not in SCENE_PREPOSITIONS | CLAUSE_SEPARATORS:
        if text.words[end].follows_bracket or end > noun_end + MAX_LINK_WORDS:
            return noun_end
        end += 1
    return end


def _find_link_start(text: TokenizedPrompt, index: int) -> int:
    """Return the index of the words that link the phrase at `index` to its head: "holding", "full of"."""
    start = index
    while start > max(index - MAX_LINK_WORDS, 0):
        if text[start - 1] not in FUNCTION_WORDS | {"full", ",", "&"} and not is_participle(text[start - 1]):
            break
        start -= 1
    is_verb = start == index and is_plural(text[index - 1]) and can_be_verb(text[index - 1])
    return index - 1 if is_verb else start  # "a woman holds 3 balloons"


def _find_statement(text: TokenizedPrompt, index: int, subject_sentences: set[int]) -> range:
    """Return the clause that holds the word at `index`, or the sentence if it is a later one about the objects."""
    clause_start = _find_clause_start(text, index)
    sentence = range(text.words[index].sentence_start, text.get_sentence_end(index))
    is_prose = text[sentence[-1]] == "." and len(sentence) < MAX_LINK_WORDS
    if is_prose and clause_start == sentence.start and sentence.start not in subject_sentences:
        return sentence
    return range(find_clause(text, clause_start).start, find_clause(text, index).stop)


def _find_noun_indices(text: TokenizedPrompt, forms: set[str]) -> list[int]:
    """Return the indices of `forms`, also inside words such as "apple's" and "apple-red"."""
    return text.find_indices({word for word in set(text) if not forms.isdisjoint([word, *re.split("[-']", word)])})


def _find_mentions(text: TokenizedPrompt, targets: Sequence[Target]) -> tuple[list[Mention], list[int]]:
    """Return the phrases that introduce the targets, and the word indices of all other mentions of their counts."""
    phrases, indices = [], []
    for target in targets:
        references = find_references(text, target, [other for other in targets if other is not target])
        phrases += references.groups if target.count else find_absence(text, target)
        parts = [part for breakdown in references.breakdowns for part in breakdown]
        indices += [item.start for item in (*references.repeats, *references.subsets, *references.layouts, *parts)]
        indices += references.collectives
    indices += [phrase.start for phrase in phrases if phrase.notation != "phrase"]
    return sorted((phrase for phrase in phrases if phrase.notation == "phrase"), key=lambda item: item.start), indices


def _create_edits(text: TokenizedPrompt, targets: Sequence[Target], forms: set[str]) -> Iterator[TextEdit]:
    phrases, indices = _find_mentions(text, targets)
    deleted: set[int] = set()
    replaced = range(0)
    for phrase in phrases:
        end = _find_predicate_end(text, phrase.end)
        start = phrase.start - (text[phrase.start - 1] in ("exactly", "precisely"))
        if phrase is phrases[0] and _is_main_subject(text, start):
            replaced = range(start, end)
            yield TextEdit(*text.get_span(start, end), EMPTY_SCENE)
        else:
            deleted.update(range(_find_link_start(text, start), end))
    subject_sentences = {text.words[phrase.start].sentence_start for phrase in phrases}
    subject_clauses = {_find_clause_start(text, phrase.start) for phrase in phrases}
    pronouns = [i for i in text.find_indices(PRONOUN_SUBJECTS) if phrases and i > phrases[0].start]
    pronouns = [i for i in pronouns if text[i - 1] in CLAUSE_SEPARATORS and text.is_paragraph]
    for index in sorted([*indices, *pronouns, *_find_noun_indices(text, forms)]):
        if index in deleted or index in replaced:
            continue
        if _find_clause_start(text, index) in subject_clauses:
            start = index
            while start > index - 4 and text[start - 1][:1].isalpha() and is_modifier(text[start - 1]):
                start -= 1
            end = text.numbers[index].end if index in text.numbers else index + 1
            deleted.update(range(_find_link_start(text, start), _find_predicate_end(text, end)))
        else:
            deleted.update(_find_statement(text, index, subject_sentences))
    yield from create_deletions(text, deleted.difference(replaced))


def remove_targets(text: TokenizedPrompt, targets: Sequence[Target]) -> str:
    """Return the text without the counts and nouns of `targets`."""
    forms = {form for target in targets for form in get_noun_forms(get_head_noun(target.noun)) if form}
    forms |= {word for target in targets for word in TokenizedPrompt(target.noun).get_words(0, MAX_LINK_WORDS)[-1:]}
    scene = apply_edits(text.raw_text, _create_edits(text, targets, forms))
    if any(field.syntax != "line" for field in text.fields):  # keys are not words of the text
        alternatives = "|".join(map(re.escape, sorted(forms)))
        return re.sub(rf"(?i)(?<![^\W_])(?<!\\)(?:{alternatives})(?![^\W_])(?=[\w ]{{0,40}}\"\s*:)", "object", scene)
    scene = scene.strip() if text.is_paragraph else " ".join(scene.split())
    return scene if any(character.isalnum() for character in scene) else EMPTY_SCENE
