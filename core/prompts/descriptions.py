"""Describes one object of a target, for a layout prompt."""

from itertools import dropwhile, takewhile

from .morphology import inflect_noun
from .prompt import Prompt
from .rewrite import find_phrase_span
from .tokenizer import TokenizedPrompt, parse_value
from .vocabulary import ACTION_VERBS, FUNCTION_WORDS

MAX_MODIFIER_WORDS = 8  # more words between a number and its noun are not one noun phrase
MAX_COMPLEMENT_WORDS = 3


def describe_object(prompt: Prompt, target_index: int) -> str:
    """Return a target's singular noun phrase: "large cup of coffee" for "7 large cups of coffee on a table"."""
    target = prompt.targets[target_index]
    # The adjectives of one term of a sum, as in "3 big apples and 2 small apples", do not describe the others.
    if len(target.group_counts) > 1:
        return inflect_noun(1, target.subject)
    _, number_end, noun_end = find_phrase_span(prompt, target_index)
    modifiers = _get_modifiers(prompt.text[number_end:noun_end], len(TokenizedPrompt(target.noun).words))
    parts = modifiers or target.color, inflect_noun(1, target.noun), _get_complement(prompt.text[noun_end:])
    return " ".join(filter(None, parts))


def _get_modifiers(phrase: str, noun_word_count: int) -> str:
    """Return the words of `phrase` before its noun, or "" if they are not all adjectives of that noun."""
    words = list(dropwhile(lambda word: word.text in FUNCTION_WORDS, TokenizedPrompt(phrase).words[:-noun_word_count]))
    if not 0 < len(words) <= MAX_MODIFIER_WORDS:
        return ""
    for word in words:
        is_count = parse_value(word.text) is not None and not phrase.startswith("-", word.end)  # not "2-story"
        if is_count or (word.text in FUNCTION_WORDS and word.text != "and"):
            return ""
    return " ".join(phrase[words[0].start : words[-1].end].lower().split())


def _get_complement(following_text: str) -> str:
    """Return "of hot pizza" if `following_text`, which follows a noun, is " of hot pizza on a plate"."""
    first_word, *words = list(TokenizedPrompt(following_text.partition("\n")[0])) or [""]
    terminators = FUNCTION_WORDS | ACTION_VERBS
    complement = list(takewhile(lambda word: word.isalpha() and word not in terminators, words))
    return " ".join(["of", *complement[:MAX_COMPLEMENT_WORDS]]) if first_word == "of" and complement else ""
