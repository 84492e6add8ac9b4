"""One count that a prompt requests."""

from dataclasses import dataclass, field

from .morphology import format_count


@dataclass(frozen=True)
class Target:
    count: int  # the total in the output image
    noun: str  # as written, in lower case
    span: tuple[int, int]  # character offsets of the target's first number in `Prompt.text`; empty if there is none
    group_counts: tuple[int, ...] = field(default=(), compare=False)  # the terms whose sum is `count`
    is_derived: bool = field(default=False, compare=False)  # `count` is a sum, a product or a repeated number
    color: str = ""  # that every object must have
    source_count: int | None = None  # in the image being edited, if the text states a change and no total

    @property
    def subject(self) -> str:
        return f"{self.color} {self.noun}".strip()

    def __str__(self) -> str:
        return format_count(self.count, self.subject)
