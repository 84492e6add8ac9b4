"""What to count in an existing image: a noun, a list of nouns, or a prompt with target counts."""

import re
from dataclasses import dataclass

from ..errors import InvalidInputError
from ..validation import MAX_COUNT, MAX_TARGETS, validate_range
from .lists import parse_list
from .morphology import format_count, is_noun, is_plural
from .parser import parse_prompt
from .prompt import Prompt
from .rewrite import find_phrase_span
from .tokenizer import TokenizedPrompt, normalize_text, parse_value
from .vocabulary import COLOR_NAMES


@dataclass(frozen=True)
class CountRequest:
    nouns: tuple[str, ...]  # with their colors, if any
    target_counts: tuple[int, ...] = ()  # one per noun, or empty
    has_unverified_total: bool = False  # a target count is based on an unverified count of a source image

    @staticmethod
    def from_prompt(prompt: Prompt) -> "CountRequest":
        return CountRequest(prompt.subjects, prompt.counts, prompt.has_unverified_total)

    def __str__(self) -> str:
        return " and ".join(map(format_count, self.target_counts, self.nouns))


def _split_conjunction(item: str) -> list[str]:
    """Return two nouns for "cats and dogs", and one for "black and white cats" or "salt and pepper shakers"."""
    nouns: list[str] = []
    for part in re.split(r"\s(?:and|&|\+)\s", re.sub(r"^and\s", "", item)):
        previous_word = nouns[-1].split()[-1] if nouns else ""
        follows_noun = is_noun(previous_word) and (previous_word not in COLOR_NAMES or previous_word == "orange")
        if not nouns or is_plural(previous_word) or (follows_noun and not is_plural(part.split()[-1])):
            nouns.append(part)
        else:
            nouns[-1] += f" and {part}"
    return nouns


def _parse_counted_nouns(text: str) -> CountRequest:
    """Parse counts and nouns. The words between a number and its noun restrict it, as in "3 rotten apples"."""
    prompt = parse_prompt(text)
    nouns = []
    for index, target in enumerate(prompt.targets):
        _, number_end, noun_end = find_phrase_span(prompt, index)
        words = list(TokenizedPrompt(prompt.text[number_end:noun_end]))
        modifiers = [word for word in words[: -len(target.noun.split())] if word.isalpha() and word != "of"]
        has_other_number = any(parse_value(word) is not None for word in words)  # "3 red and 2 green apples"
        is_restricted = not (target.is_derived or has_other_number) and set(modifiers) - {target.color}
        nouns.append(" ".join([*modifiers, target.noun]) if is_restricted else target.subject)
    return CountRequest(tuple(nouns), prompt.counts)


def parse_request(text: str, target_count: int | None = None) -> CountRequest:
    """Parse nouns with optional counts. `target_count` needs a single noun, and overrides its count in `text`."""
    words = normalize_text(text).lower().split()
    is_number = [parse_value(word) is not None and word not in ("a", "an") for word in words]
    try:
        request = _parse_counted_nouns(text) if any(is_number) else None
    except InvalidInputError:
        if is_number[0]:
            raise
        request = None  # the number is part of a noun, as in "formula 1 cars"
    if request is None:
        items = parse_list(text.lower(), "nouns")
        request = CountRequest(tuple(noun for item in items for noun in _split_conjunction(item)))
    if not request.nouns:
        raise InvalidInputError("The noun is empty. Name what to count, such as apples.")
    validate_range("The number of nouns", len(request.nouns), 1, MAX_TARGETS)
    if target_count is None:
        return request
    validate_range("The target count", target_count, 0, MAX_COUNT)
    if len(request.nouns) > 1:
        raise InvalidInputError(
            f'A target count applies to one noun, not {len(request.nouns)}. For several, write "3 cats and 2 dogs".'
        )
    return CountRequest(request.nouns, (target_count,))


def parse_edit_request(text: str, target_count: int | None = None) -> CountRequest:
    """Parse as `parse_request` does, and require a count for every noun."""
    request = parse_request(text, target_count)
    if not request.target_counts:
        raise InvalidInputError('Say how many there should be: set the count, or write it in, as in "7 apples".')
    validate_range("The number of objects", sum(request.target_counts), 0, MAX_COUNT)
    return request
