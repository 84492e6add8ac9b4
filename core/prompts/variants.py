"""The texts that Count Sampler derives from a prompt, as values that apply to any wording of that prompt."""

from typing import Literal, NamedTuple

from .prompt import Prompt
from .rewrite import create_background_prompt, create_object_prompt, rewrite_counts


class PromptVariant(NamedTuple):
    """It holds only strings and integers, so that ComfyUI can cache its encoding."""

    operation: Literal["rewrite", "background", "object"]
    numbers: tuple[int, ...] = ()  # rewrite: one per target. object: the target's index, and the number of objects.

    def create_text(self, prompt: Prompt) -> str:
        if self.operation == "rewrite":
            return rewrite_counts(prompt, self.numbers)
        if self.operation == "object":
            return create_object_prompt(prompt, *self.numbers)
        return create_background_prompt(prompt)


BACKGROUND_VARIANT = PromptVariant("background")
