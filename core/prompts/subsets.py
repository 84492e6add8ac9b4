"""Finds numbers that select objects of a source image, as in "make two apples green", and so are not totals."""

from collections.abc import Callable

from ..errors import InvalidInputError
from .morphology import format_count
from .phrases import Mention
from .target import Target
from .tokenizer import TokenizedPrompt
from .vocabulary import COLOR_NAMES

TRANSFORMATION_VERBS = frozenset("turn change convert transform".split())
# These act only on objects that exist.
MODIFICATION_VERBS = TRANSFORMATION_VERBS.union(
    "move color colour recolor recolour enlarge shrink resize rotate flip blur".split()
)
CREATION_VERBS = frozenset("put place draw paint make give".split())  # they can also describe a new image
VERB_PREFIXES = frozenset("please now just you".split())
SIZE_COMPARATIVES = frozenset("bigger larger smaller taller shorter".split())


def _is_imperative(text: TokenizedPrompt, index: int) -> bool:
    return not text.is_paragraph and (index == 0 or text[index - 1] in VERB_PREFIXES)


def get_subset_sign(text: TokenizedPrompt, mention: Mention) -> int | None:
    """Return -1 for "turn two apples into pears", 0 for "make two apples green", and None if `mention` selects none."""
    verb, following = text[mention.start - 1], text[mention.end]
    if not _is_imperative(text, mention.start - 1) or (following == "to" and mention.end + 1 in text.numbers):
        return None  # "change 5 apples to 3"
    if verb in MODIFICATION_VERBS:
        return -1 if verb in TRANSFORMATION_VERBS and following == "into" else 0
    has_complement = following in SIZE_COMPARATIVES.union(COLOR_NAMES, ("a", "an") if verb == "give" else ())
    return 0 if verb in CREATION_VERBS and has_complement else None


def validate_total(text: TokenizedPrompt, mention: Mention, target: Target, count_source: Callable[[str], int]) -> None:
    """Reject "put two apples on the table" and "move the two apples" if the source has another number, other than 0."""
    verb_index = mention.start - (2 if text[mention.start - 1] == "the" else 1)
    if not (_is_imperative(text, verb_index) and text[verb_index] in MODIFICATION_VERBS | CREATION_VERBS):
        return
    if (source_count := count_source(target.subject)) not in (0, target.count):
        raise InvalidInputError(
            f"{text.quote_words(verb_index, mention.end)} is ambiguous, since the source image has "
            f'{format_count(source_count, target.subject)}. Write "add {target}" for a change, or "make it {target}" '
            "for a total."
        )
