"""The pipelines' settings and their defaults, validated before any model loads."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import InvalidInputError
from ..prompts.prompt import Prompt
from ..validation import MAX_BUDGET, MAX_RENDERS, MAX_SEED, MIN_TRAINING_RENDERS, validate_choice, validate_range

ARRANGE_MODES = ("auto", "on", "off")  # auto: only if a collage keeps every input and all that the prompt describes
TOKEN_METHODS = ("exact", "reusable", "paper", "paper-static")
TRAINING_METHODS = ("quota", "joint")
DEFAULT_STYLES = ("photo", "painting", "cartoon", "sketch")
MAX_STRENGTH = 0.95
DEFAULT_CANVAS_SIZE = 1024  # for arranging with neither a model nor a background


@dataclass(frozen=True)
class CountSamplerConfig:
    budget: float = 8  # renders per image; a partial render counts by its steps
    allow_rewrite: bool = True
    allow_edit: bool = True
    arrange: str = "auto"
    allow_new_seeds: bool = False

    def __post_init__(self) -> None:
        validate_range("budget", self.budget, 1, MAX_RENDERS)
        validate_choice("arrange mode", self.arrange, ARRANGE_MODES)


@dataclass(frozen=True)
class EditConfig:
    """For fixing and arranging."""

    seed: int = 0
    strength: float = 0.45  # of the first resampling
    budget: int | None = None  # renders; None is 6, and in arranging one more for each further noun

    def __post_init__(self) -> None:
        validate_range("seed", self.seed, 0, MAX_SEED)
        validate_range("strength", self.strength, 0, MAX_STRENGTH)


@dataclass(frozen=True)
class IocoConfig:
    learning_rate: float = 0.01
    slot_position: Literal["before", "number", "after"] = "before"
    max_iterations: int = 50
    max_stale_iterations: int = 16  # without a new lowest loss


@dataclass(frozen=True)
class TokenSearchConfig:
    method: str = "exact"
    seed: int = 0
    budget: int = 150  # forward passes; a gradient step costs three, so this is IoCo's 50 steps
    allow_new_seeds: bool = False
    ioco: IocoConfig = IocoConfig()

    def __post_init__(self) -> None:
        validate_choice("method", self.method, TOKEN_METHODS)
        validate_range("seed", self.seed, 0, MAX_SEED)
        min_budget = 2 * MIN_TRAINING_RENDERS if self.method == "reusable" else 1
        validate_range("budget", self.budget, min_budget, MAX_BUDGET)


@dataclass(frozen=True)
class TrainingConfig:
    prompt: Prompt
    styles: Sequence[str] = DEFAULT_STYLES  # empty keeps the prompt's
    nouns: Sequence[str] = ()  # empty keeps the prompt's
    method: str = "quota"
    budget: int = 160  # renders per token; QUOTA's code uses 550
    seed: int = 0
    gradient_cost: int = 1  # the part of `budget` that one gradient step uses
    train_count_token: bool = True
    train_style_token: bool = True

    def __post_init__(self) -> None:
        validate_range("budget", self.budget, MIN_TRAINING_RENDERS, MAX_BUDGET)
        validate_range("seed", self.seed, 0, MAX_SEED)
        if self.method != "reusable":  # token search sets it, with no styles
            validate_choice("method", self.method, TRAINING_METHODS)
            if len(self.styles) < 2:
                raise InvalidInputError(
                    f"`styles` needs two or more entries, not {len(self.styles)}, because each round holds one out. "
                    'Give a list such as "photo, painting, sketch".'
                )
        for noun in self.nouns:
            self.prompt.with_noun(noun)

    @property
    def all_nouns(self) -> tuple[str, ...]:
        """The nouns that take turns as the first target, and then those of the other targets."""
        return (*(self.nouns or self.prompt.nouns[:1]), *self.prompt.nouns[1:])
