"""A parsed prompt and its count targets."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from ..errors import InvalidInputError
from .count_edits import create_count_edits
from .morphology import format_count, get_head_noun, inflect_noun, inflect_written_noun
from .phrases import find_noun
from .target import Target
from .text_edits import apply_edits, shift_span
from .tokenizer import parse_value, tokenize_prompt
from .vocabulary import MEDIUM_NOUNS

__all__ = ["Prompt", "Target", "format_phrases"]

MAX_LISTED_PHRASES = 6


def format_phrases(phrases: Sequence[str]) -> str:
    """Join the first few of `phrases`, and give the number of the others."""
    listed = ", ".join(phrases[:MAX_LISTED_PHRASES])
    return f"{listed} and {len(phrases) - MAX_LISTED_PHRASES} more" if len(phrases) > MAX_LISTED_PHRASES else listed


@dataclass(frozen=True)
class Prompt:
    text: str  # the text that the model receives
    targets: tuple[Target, ...]
    ignored_numbers: tuple[str, ...] = field(default=(), compare=False)  # phrases whose number is not a target
    is_instruction: bool = field(default=False, compare=False)  # the text tells an edit model what to change
    is_english: bool = field(default=True, compare=False)  # the language in which the user wrote it
    has_unverified_total: bool = False  # a count is based on a `source_count` that is not verified

    @property
    def nouns(self) -> tuple[str, ...]:
        return tuple(target.noun for target in self.targets)

    @property
    def subjects(self) -> tuple[str, ...]:
        """The nouns with their colors, as a counter takes them."""
        return tuple(target.subject for target in self.targets)

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(target.count for target in self.targets)

    def __str__(self) -> str:
        return " and ".join(map(str, self.targets))

    def get_caveats(self) -> list[str]:
        """Return a sentence for every number or sum in the text that no count checks."""
        summed_targets = [target for target in self.targets if len(target.group_counts) > 1]
        sums = [f"{' + '.join(map(str, target.group_counts))} {target.noun}" for target in summed_targets]
        caveats = [f"The split into {terms} is not checked, only their total." for terms in sums]
        if self.ignored_numbers:
            caveats.append(f"Not taken as counts: {format_phrases(self.ignored_numbers)}.")
        return caveats

    def format_summary(self) -> str:
        changes = []
        for target in self.targets:
            if (source_count := target.source_count) is not None:
                source = format_count(source_count, target.subject) if len(self.targets) > 1 else source_count
                difference = target.count - source_count
                operation = f"{'plus' if difference > 0 else 'minus'} {abs(difference)}" if difference else "unchanged"
                changes.append(f"{source} in the source, {operation}")
        heading = f"Counting {self}: {'; '.join(changes)}." if changes else f"Counting {self}."
        return "\n".join([heading, *self.get_caveats()])

    def get_written_count(self, target_index: int) -> float:
        """Return the number in a target's span: 2 for "2 cats here and 2 cats there", whose count is 4.

        The span of "add 2 cats" holds a change, so the result is the total.
        """
        target = self.targets[target_index]
        value = parse_value(self.text[slice(*target.span)])
        return target.count if value is None or target.source_count is not None else value

    def replace_text(self, start: int, end: int, replacement: str) -> "Prompt":
        """Return a copy with `replacement` for `text[start:end]`, and with the targets' spans shifted to match."""
        shift = len(replacement) - (end - start)
        targets = []
        for target in self.targets:
            span_start, span_end = target.span
            span_start += shift if span_start >= end else 0
            span_end += shift if span_end >= end and span_end > start else 0
            targets.append(replace(target, span=(span_start, span_end)))
        return replace(self, text=self.text[:start] + replacement + self.text[end:], targets=tuple(targets))

    def with_first_target(self, **changes: Any) -> "Prompt":
        """Return a copy whose first target has the field values in `changes`. The text is unchanged."""
        return replace(self, targets=(replace(self.targets[0], **changes), *self.targets[1:]))

    def _find_noun_span(self) -> tuple[int, int] | None:
        text = tokenize_prompt(self.text)
        ranges = find_noun(text, self.nouns[0], text.get_index(self.targets[0].span[1]))
        return text.get_span(*ranges[0]) if ranges else None

    def with_inflected_noun(self) -> "Prompt":
        """Return a copy in which the first target's noun agrees with its count. Letter case is preserved."""
        if not (span := self._find_noun_span()):
            return self
        inflected = inflect_written_noun(self.counts[0], self.text[slice(*span)])
        return self.replace_text(*span, inflected).with_first_target(noun=inflect_noun(self.counts[0], self.nouns[0]))

    def with_count(self, count: int, *, allow_mismatch: bool = False) -> "Prompt":
        """Return a copy with `count` as the first target's count, wherever the text mentions it.

        Args:
            allow_mismatch: Accepts a text that cannot state `count`, such as "a 3x3 grid", instead of raising.
        """
        target, *others = self.targets
        result = create_count_edits(tokenize_prompt(self.text), target, others, count)
        if not (result.is_exact or allow_mismatch):
            raise InvalidInputError(
                f"The prompt gives its {target} in more than one number, which cannot make {count}. "
                "Change them in the text."
            )
        target = replace(target, count=count, noun=inflect_noun(count, target.noun), group_counts=())
        targets = [replace(other, span=shift_span(result.edits, other.span)) for other in others]
        text = apply_edits(self.text, result.edits)
        return replace(self, text=text, targets=(replace(target, span=result.number_span), *targets))

    def with_noun(self, noun: str) -> "Prompt":
        """Return a copy with `noun` as the first target's noun."""
        if len(self.targets[0].group_counts) > 1 or not (span := self._find_noun_span()):
            raise InvalidInputError(f'"{noun}" can replace "{self.nouns[0]}" only if the prompt has it just once.')
        return self.replace_text(*span, noun).with_first_target(noun=noun.lower()).with_inflected_noun()

    def find_medium_span(self) -> tuple[int, int] | None:
        """Return the character offsets of "an oil painting" in "an oil painting of 7 apples"."""
        match = re.search(r'(?:^|[,(\n"])\s*([^,()\n"]+?)\s+of\b', self.text[: self.targets[0].span[0]], re.IGNORECASE)
        return match.span(1) if match else None

    def with_style(self, style: str) -> "Prompt":
        """Return a copy with `style` for a medium such as "a photo". "A bowl of 7 apples" gets it as a prefix."""
        span = self.find_medium_span()
        medium = f"{'an' if style[0].lower() in 'aeiou' else 'a'} {style}"
        if span and get_head_noun(self.text[slice(*span)]) in MEDIUM_NOUNS:
            return self.replace_text(*span, medium)
        return self.replace_text(0, 0, f"{medium} of ")
