"""A piecewise linear path through the embeddings of the number words, which gives any real number a vector."""

from bisect import bisect
from collections.abc import Iterator, Sequence
from itertools import product

import torch
from torch import Tensor

from ..backends.base import Candidate, TokenBackend
from ..tokens.token import Slot

# Each is one token of CLIP's vocabulary, which "nineteen" is not.
NUMBER_WORDS = (
    "one two three four five six seven eight nine ten eleven twelve thirteen fourteen fifteen sixteen seventeen "
    "eighteen twenty thirty forty fifty sixty seventy eighty ninety hundred"
)
WORD_VALUES = (*range(1, 19), *range(20, 101, 10))
MIN_NUMBER = 0.0  # below 1, the path extrapolates from "two" through "one"
MAX_NUMBER = 100.0
INTEGER_SEARCH_RADIUS = 3  # around the best prompt number


class NumberLine:
    def __init__(self, backend: TokenBackend) -> None:
        self.backend = backend
        self.word_vectors = backend.embed_text(NUMBER_WORDS)

    def get_vector(self, number: float) -> Tensor:
        """Return the [1, width] interpolation between the two words nearest to `number`."""
        index = min(max(bisect(WORD_VALUES, number), 1), len(WORD_VALUES) - 1)
        low, high = WORD_VALUES[index - 1 : index + 1]
        return self.word_vectors[index - 1].lerp(self.word_vectors[index], (number - low) / (high - low))[None]

    def get_slot_vector(self, candidate: Candidate, target_index: int) -> Tensor:
        """Return the [rows, width] vector in a number slot, with the number in row 0. Digits become their word."""
        vector = candidate.vectors[candidate.slots.index(Slot("number", target_index))]
        prompt = candidate.prompt
        raw_vector = self.backend.embed_text(prompt.text[slice(*prompt.targets[target_index].span)])
        return self.get_vector(prompt.get_written_count(target_index)) if torch.equal(vector, raw_vector) else vector

    def find_number(self, vector: Tensor) -> float:
        """Return the number whose vector is nearest to `vector`."""
        starts = self.word_vectors[:-1]
        segments = self.word_vectors.diff(dim=0)
        t = ((vector - starts) * segments).sum(1) / segments.square().sum(1).clamp(min=1e-12)
        t = t.clamp(max=1).maximum(torch.tensor([MIN_NUMBER - 1] + [0] * (len(t) - 1)))
        index = int((starts + t[:, None] * segments - vector).norm(dim=1).argmin())
        return WORD_VALUES[index] + float(t[index]) * (WORD_VALUES[index + 1] - WORD_VALUES[index])


def estimate_prompt_number(
    prompt_number: float, measured_count: float, target_count: float, step_exponent: float = 1.0
) -> float:
    """Return the number that should give `target_count`, given that `prompt_number` gave `measured_count`.

    A model's count is roughly proportional to the prompt's number. The offset of 1 stops small counts from dominating.
    """
    ratio = (target_count + 1) / (measured_count + 1)
    return min(max((prompt_number + 1) * ratio**step_exponent - 1, MIN_NUMBER), MAX_NUMBER)


def propose_prompt_numbers(
    prompt_numbers: Sequence[int],
    measured_counts: Sequence[int],
    target_counts: Sequence[int],
    count_errors: Sequence[float],
) -> Iterator[tuple[int, ...]]:
    """Yield an integer per noun: first the estimates, then the neighbors of `prompt_numbers`. A 0 ("no") stays 0."""
    yield tuple(
        max(1, round(estimate_prompt_number(number, count, target_count))) if number else 0
        for number, count, target_count in zip(prompt_numbers, measured_counts, target_counts, strict=True)
    )
    for distance, (index, number) in product(range(1, INTEGER_SEARCH_RADIUS + 1), enumerate(prompt_numbers)):
        for step in (-distance, distance) if count_errors[index] > 0 else (distance, -distance):
            if number and 1 <= number + step <= MAX_NUMBER:
                yield (*prompt_numbers[:index], number + step, *prompt_numbers[index + 1 :])
