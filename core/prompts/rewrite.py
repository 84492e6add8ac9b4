"""Derives other prompts from a parsed prompt, and finds what it describes besides its targets."""

import json
import re
from collections.abc import Iterator, Sequence
from itertools import filterfalse, groupby

from . import morphology, vocabulary
from .background import EMPTY_SCENE, remove_targets
from .count_edits import create_count_edits
from .language import is_english
from .mentions import find_mentions
from .morphology import can_be_verb, get_head_noun, get_lemma, inflect_noun, is_modifier, is_participle, is_plural
from .phrases import MAX_PHRASE_WORDS, find_noun, parse_noun_phrase
from .prompt import Prompt
from .references import find_absence
from .target import Target
from .text_edits import TextEdit, apply_edits, create_deletions
from .tokenizer import TokenizedPrompt, Word, tokenize_prompt
from .totals import is_coreferent
from .vocabulary import FUNCTION_WORDS, MEDIUM_NOUNS, STYLE_NOUNS

SCENE_NOUNS = frozenset(
    "table tabletop desk counter countertop floor ground surface cloth tablecloth paper wall backdrop background "
    "grass lawn meadow field pasture park garden forest beach sand desert snow savanna savannah hill landscape sky "
    "cloud water pond lake river sea ocean street road farm room kitchen studio scene horizon sun sunlight sunset "
    "sunrise daylight night day dusk dawn morning evening winter spring summer autumn".split()
)
MAX_OTHER_NOUNS = 8  # every one is a text query for an open-vocabulary detector
MAX_OTHER_PHRASE_WORDS = 8


def find_phrase_span(prompt: Prompt, target_index: int) -> tuple[int, int, int]:
    """Return the character offsets of a target's start, of the end of its number, and of the end of its noun."""
    text = tokenize_prompt(prompt.text)
    start, number_end = prompt.targets[target_index].span
    index = text.get_index(number_end)
    ranges = find_noun(text, prompt.nouns[target_index], index, index + MAX_PHRASE_WORDS) if start < number_end else []
    is_phrase = ranges and text[index] not in (";", ".") and not (text.fields and text[index] == "\n")
    return start, number_end, text.get_span(*ranges[0])[1] if is_phrase else number_end


def get_medium(prompt: Prompt) -> str:
    """Return "an oil painting" for "an oil painting of 7 apples", and "" for "a bowl of 7 apples"."""
    span = prompt.find_medium_span()
    phrase = prompt.text[slice(*span)] if span else ""
    return phrase if get_head_noun(phrase) in MEDIUM_NOUNS else ""


def _delete_absence(text: TokenizedPrompt, target: Target) -> Iterator[TextEdit]:
    indices: list[int] = []
    for mention in find_absence(text, target):
        start = mention.start - (text[mention.start - 1] in ("and", "with", "but", "&"))
        indices += range(start - (text[start - 1] == ","), mention.end)
    return create_deletions(text, indices)


def rewrite_counts(prompt: Prompt, counts: Sequence[int]) -> str:
    """Return the prompt's text, changed wherever it must be to request the totals `counts`, one for each target.

    A product such as "3 rows of 4" gets the nearest total, and a count that only a grid states stays unchanged.
    A target of 0, as in "no dogs", is removed with its conjunction, because naming dogs makes a model draw them.
    """
    text = tokenize_prompt(prompt.text)
    edits: list[TextEdit] = []
    for target, count in zip(prompt.targets, counts, strict=True):
        others = [other for other in prompt.targets if other is not target]
        if target.count == 0 and target.source_count is None:
            edits += _delete_absence(text, target)
        else:
            edits += create_count_edits(text, target, others, count, can_insert=prompt.is_english).edits
    return apply_edits(prompt.text, [*edits, *_edit_target_sums(text, prompt, counts)])


def _edit_target_sums(text: TokenizedPrompt, prompt: Prompt, counts: Sequence[int]) -> Iterator[TextEdit]:
    """Yield the edits of a sum of targets: "five apples" in an expansion of "3 red apples and 2 green apples"."""
    mentions = find_mentions(text) if len(counts) > 1 else ()
    for mention in mentions:
        indices = [index for index, noun in enumerate(prompt.nouns) if get_lemma(noun) == mention.lemma]
        if not indices and mention.value == sum(prompt.counts) and is_coreferent(text, mention, mentions[0]):
            indices = list(range(len(counts)))  # "the five animals" after "3 cats and 2 dogs"
        is_sum = len(indices) > 1 and mention.value == sum(prompt.counts[index] for index in indices)
        if is_sum and (total := sum(counts[index] for index in indices)) != mention.value:
            yield TextEdit(*text.get_span(mention.start, mention.number.end), str(total))


def create_background_prompt(prompt: Prompt) -> str:
    """Return the prompt's scene with no mention of a target, or an instruction to remove the targets.

    "A photo of 3 cats and 2 dogs on a sofa" gives "A photo of an empty scene on a sofa", and "a woman holding
    3 balloons" gives "a woman".
    """
    if prompt.is_instruction:
        return f"Remove the {' and the '.join(inflect_noun(2, subject) for subject in prompt.subjects)}."
    text = tokenize_prompt(prompt.text)
    if is_english(text) and (prompt.is_english or text.is_paragraph):
        return remove_targets(text, prompt.targets)
    # The noun cannot be found in another language, so none of the text can stay.
    return json.dumps({"scene": EMPTY_SCENE}) if any(field.syntax != "line" for field in text.fields) else EMPTY_SCENE


def create_object_prompt(prompt: Prompt, target_index: int, count: int = 1) -> str:
    """Return a prompt for `count` objects of one target, with its medium and adjectives, on a uniform background."""
    target = prompt.targets[target_index]
    _, number_end, end = find_phrase_span(prompt, target_index)
    written = re.sub(r"^(?:of|more)\s", "", " ".join(prompt.text[number_end:end].lower().split()))
    modifiers = written.split()[: -len(target.noun.split())]
    if not written or any((word != "and" and word in FUNCTION_WORDS) or word.isdecimal() for word in modifiers):
        modifiers = target.color.split()  # "two of the three cups"
    phrase = " ".join([*modifiers, inflect_noun(count, target.noun)])
    subject = f"a single {phrase}, centered" if count == 1 else f"{count} {phrase}, far apart"
    medium = get_medium(prompt)
    return f"{medium + ' of ' if medium else ''}{subject}, plain background"


def _split_other_phrases(prompt: Prompt) -> list[list[Word]]:
    """Return the runs of words outside the targets' phrases, split at punctuation and function words."""
    spans = [find_phrase_span(prompt, index) for index in range(len(prompt.targets))]

    def is_separator(word: Word) -> bool:
        is_in_target = any(start <= word.start < end for start, _, end in spans)
        return is_in_target or word.text in FUNCTION_WORDS or not word.text[0].isalnum()

    runs = groupby(tokenize_prompt(prompt.text).words, is_separator)
    return [list(run) for is_skipped, run in runs if not is_skipped]


def _is_scene_or_style(phrase: list[Word]) -> bool:
    words = [word.text for word in phrase]
    if any(word in vocabulary.ACTION_VERBS for word in words):
        return False
    if morphology.singularize_word(words[-1]) in SCENE_NOUNS | STYLE_NOUNS:
        return True
    is_setting = any(word[0].isdecimal() for word in words) and words[-1] in vocabulary.UNIT_WORDS  # "8k", "35 mm"
    is_action = is_participle(words[-1]) and words[-1].endswith("ing")
    return is_setting or (not is_action and all(is_modifier(word) and not morphology.is_noun(word) for word in words))


def has_only_objects_and_scene(prompt: Prompt) -> bool:
    """Return whether a collage of the targets on a background can show all that `prompt` describes.

    This is an allow-list: every other phrase must be a known scene, a medium or a style.
    """
    return not prompt.is_instruction and all(map(_is_scene_or_style, _split_other_phrases(prompt)))


def find_other_nouns(prompt: Prompt) -> list[str]:
    """Return the singular nouns that `prompt` names besides its targets, its scene and its style."""
    excluded_heads = {get_head_noun(noun) for noun in prompt.nouns} | SCENE_NOUNS | STYLE_NOUNS
    nouns: list[str] = []
    for words in filterfalse(_is_scene_or_style, _split_other_phrases(prompt)):
        if len(set(nouns)) >= MAX_OTHER_NOUNS:
            break
        # A verb or a number ends one noun phrase and starts the next, as in "woman holding 2 kites".
        runs = groupby(words, lambda word: word.text in vocabulary.ACTION_VERBS or word.text[0].isdecimal())
        for run in (list(run)[:MAX_OTHER_PHRASE_WORDS] for is_boundary, run in runs if not is_boundary):
            ends_in_verb = len(run) > 1 and can_be_verb(run[-1].text) and not is_modifier(run[-2].text)
            if ends_in_verb and is_plural(run[-1].text) and not morphology.is_compound(run[-2].text, run[-1].text):
                run.pop()  # "a woman holds"
            phrase = parse_noun_phrase(run, expects_plural=True)
            if phrase and phrase.noun and get_head_noun(phrase.noun) not in excluded_heads:
                nouns.append(morphology.get_lemma(phrase.noun))
    return list(dict.fromkeys(nouns))[:MAX_OTHER_NOUNS]
