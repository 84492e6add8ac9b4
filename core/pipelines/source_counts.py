"""Turns an edit instruction, such as "add two apples", into a total by counting the source image."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

from torch import Tensor

from ...counters.types import CountResult
from ..errors import InvalidInputError
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.parser import parse_prompt
from ..prompts.prompt import Prompt
from ..prompts.request import CountRequest
from ..validation import MAX_BATCH_SIZE, validate_range
from .count import run_count


def parse_prompt_with_source(
    text: str,
    count: int,
    noun: str,
    source_images: Sequence[Tensor],
    *,
    loader: ModelLoader,
    counter_config: CounterConfig | None = None,
) -> Prompt:
    """Parse `text` as `parse_prompt` does. The RGB `source_images` [1, 3, H, W] are counted only if needed."""
    validate_range("The number of source images", len(source_images), 1, MAX_BATCH_SIZE)
    source_results: list[CountResult] = []

    @cache
    def count_source(subject: str) -> int:
        request = CountRequest((subject,))
        counts = [run_count(image, request, loader=loader, counter_config=counter_config) for image in source_images]
        source_results.extend(image_counts.results[0] for image_counts in counts)
        values = sorted({image_counts.count for image_counts in counts})
        if len(values) > 1:
            raise InvalidInputError(
                f"The images of `source` hold {values[0]} to {values[-1]} {subject}, so the change has no one total. "
                "Give one image at a time."
            )
        return values[0]

    prompt = parse_prompt(text, count=count, noun=noun, count_source=count_source)
    # A count of 0 is never verified. But a detector that finds these objects in the result would have found them here.
    return replace(prompt, has_unverified_total=not all(result.is_reliable for result in source_results))
