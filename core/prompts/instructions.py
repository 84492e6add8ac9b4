"""Writes the instructions with which an edit model erases or adds objects. Positions are (x, y) in 0..1."""

from collections.abc import Sequence

from num2words import num2words

from .morphology import inflect_noun

Position = tuple[float, float]
PRESERVATION_SENTENCE = "Keep everything else exactly as it is, including the framing and the colors."
MIN_SEPARATION = 0.04  # along an axis, for an object to be called the first on it
_SIDES = (("left", "leftmost"), ("right", "rightmost")), (("top", "topmost"), ("bottom", "lowest"))
_AREA_NAMES = (
    ("at the top left", "at the top", "at the top right"),
    ("on the left", "in the center", "on the right"),
    ("at the bottom left", "at the bottom", "at the bottom right"),
)


def _get_area_name(position: Position) -> str:
    column, row = (min(2, max(0, int(3 * value))) for value in position)
    return _AREA_NAMES[row][column]


def describe_object(noun: str, position: Position, other_positions: Sequence[Position]) -> str:
    """Return a phrase that tells one object from the others: "the leftmost cat", "the second cat from the top"."""
    noun = inflect_noun(1, noun)
    if not other_positions:
        return f"the {noun}"
    options = []
    for axis, sides in enumerate(_SIDES):
        offsets = [other[axis] - position[axis] for other in other_positions]
        is_ambiguous = min(map(abs, offsets)) < MIN_SEPARATION
        for sign, (side, superlative) in zip((1, -1), sides, strict=True):
            rank = sum(sign * offset < 0 for offset in offsets)
            phrase = f"the {num2words(rank + 1, to='ordinal')} {noun} from the {side}"
            options.append((is_ambiguous, rank, axis, phrase if rank else f"the {superlative} {noun}"))
    is_ambiguous, _, _, phrase = min(options)
    area_name = _get_area_name(position)
    if is_ambiguous and area_name not in map(_get_area_name, other_positions):
        return f"the {noun} {area_name}"
    return f"{phrase} ({area_name})" if is_ambiguous else phrase


def create_erasure_instruction(noun: str, positions: Sequence[Position], erased_indices: Sequence[int]) -> str:
    """Return the instruction to erase the objects at `erased_indices` of `positions`."""
    phrases = [describe_object(noun, positions[i], [*positions[:i], *positions[i + 1 :]]) for i in erased_indices]
    shadows = "its shadow" if len(phrases) == 1 else "their shadows"
    return f"Remove {' and '.join(phrases)}, with {shadows}. {PRESERVATION_SENTENCE}"


def create_addition_instruction(noun: str, count: int, position: Position | None = None) -> str:
    """Return the instruction to add `count` objects at `position`, or else next to the others."""
    location = "next to the others" if position is None else f"{_get_area_name(position)} of the image"
    objects = f"{num2words(count)} more {inflect_noun(count, noun)}"
    return f"Add {objects} {location}, matching their size, style and lighting. {PRESERVATION_SENTENCE}"
