"""Learned embedding vectors, and their slots in a prompt."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Literal

from torch import Tensor

from ..errors import InvalidInputError
from ..prompts.prompt import Prompt
from ..sampler_config import SamplerConfig

SlotPosition = Literal["number", "before", "after", "style"]  # replacing or next to the number, or after the medium
Vectors = tuple[Tensor, ...]  # [rows, width] per slot, with the text encoders' columns concatenated
Template = tuple[str, ...]  # the prompt's text before, between and after its slots


@dataclass(frozen=True)
class Slot:
    position: SlotPosition
    target_index: int = 0  # into the prompt's targets


@dataclass(frozen=True)
class Token:
    """Everything that was learned for one prompt."""

    prompt: Prompt
    slots: tuple[Slot, ...]
    vectors: Vectors
    widths: dict[str, int]  # the number of columns by text encoder, such as {"clip_l": 768, "clip_g": 1280}
    method: str
    seed: int
    result: dict[str, Any] = field(default_factory=dict)  # the measurements
    noise: Tensor | None = None  # the initial latent noise, only if the search changed it from the seed's
    sampler_config: SamplerConfig | None = None  # format 1 did not store it
    cache_directory: Path | None = None  # of the training renders, which are kept until the token is saved

    @property
    def is_searched(self) -> bool:
        """Whether it was optimized for one image, as opposed to trained over many."""
        return "verified" in self.result

    @property
    def is_failure(self) -> bool:
        """Whether its image was not verified or, if it was trained, its error is no lower than the baseline's."""
        if self.is_searched:
            return not self.result["verified"]
        return self.result.get("mae", 0) >= self.result.get("plain_mae", math.inf)

    def format_prompt(self, names: Sequence[str]) -> str:
        """Return the prompt's text with `embedding:name` in every slot."""
        return fill_template(create_template(self.prompt, self.slots), [f"embedding:{name}" for name in names])

    def format_description(self) -> str:
        return f"{self.prompt}, by {self.method}. {self.result.get('summary', 'Not measured.')}"


def create_number_slots(prompt: Prompt, position: SlotPosition = "number") -> tuple[Slot, ...]:
    return tuple(Slot(position, target_index) for target_index in range(len(prompt.targets)))


def unflatten_vectors(flat: Tensor, like: Sequence[Tensor]) -> Vectors:
    """Invert `parameters_to_vector(like)`. Unlike `vector_to_parameters`, it keeps the graph and modifies nothing."""
    parts = flat.split([vector.numel() for vector in like])
    return tuple(part.view_as(vector) for part, vector in zip(parts, like, strict=True))


def create_template(prompt: Prompt, slots: Sequence[Slot]) -> Template:
    """Split the prompt's text at `slots`, which must be in text order."""
    _, medium_end = prompt.find_medium_span() or (0, 0)
    offsets = [0]
    for slot in slots:
        start, end = prompt.targets[slot.target_index].span
        spans = {"number": (start, end), "before": (start, start), "after": (end, end)}
        offsets += spans.get(slot.position, (medium_end, medium_end))
    offsets.append(len(prompt.text))
    return tuple(prompt.text[start:end] for start, end in zip(offsets[::2], offsets[1::2], strict=True))


def fill_template(template: Template, words: Sequence[str]) -> str:
    """Insert one of `words` per slot, with the surrounding spaces that `embedding:name` needs."""
    return " ".join(" ".join(f"{text} {word}" for text, word in zip(template, [*words, ""], strict=True)).split())


def find_token(tokens: Sequence[Token], prompt: Prompt) -> Token:
    """Return the token that was learned for the counts of `prompt`."""
    for token in tokens:
        if token.prompt.counts == prompt.counts:
            return token
    available = ", ".join(" and ".join(map(str, counts)) for counts in sorted(token.prompt.counts for token in tokens))
    raise InvalidInputError(
        f"The prompt asks for {prompt}, but the token is for {available}. Use that number, or another token."
    )


def find_compatible_token(tokens: Sequence[Token], prompt: Prompt, widths: dict[str, int]) -> Token:
    """Return the token for the counts of `prompt`, and check that it fits text encoders of these `widths`."""
    token = find_token(tokens, prompt)
    if token.widths != widths:
        raise InvalidInputError(
            f"The token is for another model family: it has {_format_widths(token.widths)}, "
            f"and this model's text encoders take {_format_widths(widths)}."
        )
    return token


def _format_widths(widths: dict[str, int]) -> str:
    return " + ".join(f"{key} {width}" for key, width in widths.items())
