"""Creates the edits that make a text request another count. Rewrites and the `count` override share them."""

import json
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import NamedTuple

from .changes import Change, find_edit_verbs, starts_with_instruction
from .fields import is_excluded_field
from .language import find_non_english_counts, is_english
from .morphology import inflect_noun, inflect_written_noun, is_modifier, is_plural
from .phrases import Mention, find_noun
from .references import References, find_references
from .target import Target
from .text_edits import TextEdit, create_deletions, find_clause, shift_span
from .tokenizer import MAX_NUMBER_WORDS, TokenizedPrompt, parse_value

DESCRIPTION_KEYS = frozenset("prompt caption description scene subject summary instruction".split())
VAGUE_QUANTIFIERS = frozenset("several some many multiple numerous various".split())


class CountEdits(NamedTuple):
    edits: list[TextEdit]
    number_span: tuple[int, int]  # of the first number, in the text after `edits`
    is_exact: bool = True  # the new text requests exactly the new count


def _replace_number(text: TokenizedPrompt, mention: Mention, value: int) -> Iterator[TextEdit]:
    """Yield the edit of the number first, and then that of its noun if it must agree."""
    if value == mention.value and mention.number.form == "scalar":
        return
    is_collective = text[mention.number.end - 1] == "of" and text[mention.start] not in ("a", "one", "all")
    is_collective = is_collective and text[mention.start - 1].isalpha()  # "a playful trio of"
    yield TextEdit(
        *text.get_span(mention.start, mention.number.end), f"group of {value}" if is_collective else str(value)
    )
    has_written_noun = mention.noun and mention.end > mention.number.end and mention.notation == "phrase"
    if has_written_noun and (1 in (value, mention.value) or (not mention.has_agreement and " " not in mention.noun)):
        head_index = mention.end - len(mention.noun.split()) if " of " in mention.noun else mention.end - 1
        start, end = text.get_span(head_index, head_index + 1)
        is_head = text[head_index] in (*mention.noun.split(), "one", "ones")
        if is_head and (mention.has_agreement or mention.confidence):
            yield TextEdit(start, end, inflect_written_noun(value, text.raw_text[start:end]))


def _distribute_count(values: Sequence[int], count: int) -> list[int]:
    """Return terms near `values` that sum to `count`. The last ones are 0 if `count` is less than their number."""
    terms = [min(value, count) for value in values]
    while (count_error := sum(terms) - count) != 0:
        if count_error < 0:
            terms[terms.index(min([term for term in terms if term > 1] or terms))] += 1
        else:
            terms[len(terms) - 1 - terms[::-1].index(max(terms))] -= 1
    return terms


def _get_group_values(references: References, count: int) -> list[int]:
    """Return the number to write for every group."""
    if len(references.groups) == 1:
        return [max(round(count / references.factors[0]), 1)]
    return _distribute_count([int(group.value) for group in references.groups], count)


def _edit_total(text: TokenizedPrompt, references: References, count: int) -> Iterator[TextEdit]:
    """Yield the edits of every number that depends on the total. A part that cannot be adjusted loses its clause."""
    values = _get_group_values(references, count)
    terms = list(zip(references.groups, values, strict=True))
    count = sum(value * factor for value, factor in zip(values, references.factors, strict=True))
    terms += [(mention, count) for mention in references.repeats]
    terms += [(mention, 0) for mention in references.subsets if mention.value >= count]
    for parts in references.breakdowns:
        values = _distribute_count([int(part.value) for part in parts], count)
        is_usable = 0 not in values and references.count not in values  # a part must not read as the old total
        # The "old" of "1 old" is an adjective, which must not be inflected.
        parts = [part if part.head == references.groups[0].head else replace(part, noun="") for part in parts]
        terms += [(part, value if is_usable else 0) for part, value in zip(parts, values, strict=True)]
    deleted: list[int] = []
    for mention, value in terms:
        if value:
            yield from _replace_number(text, mention, value)
        else:
            deleted += find_clause(text, mention.start, stops_at_conjunction=True)
    for mention in references.layouts:
        if mention.number.form == "grid":
            deleted += range(mention.start, mention.number.end)
        elif text[mention.start - 1] == "of":
            deleted += range(mention.start - 1, mention.end)
        else:
            deleted += find_clause(text, mention.start)
    for index in references.collectives:
        start, end = text.get_span(index, index + 1)
        word = "all" if text[index] == "both" else "group"
        yield TextEdit(start, end, word.title() if text.words[index].is_capitalized else word)
    yield from create_deletions(text, deleted)


def _get_change_size(change: Change, target: Target) -> int:
    return target.source_count or 0 if change.is_exhaustive else int(change.mention.value)


def _edit_changes(
    text: TokenizedPrompt, references: References, target: Target, count: int
) -> tuple[list[TextEdit], int]:
    """Return the edits of an instruction's changes for the total `count`, and the total that they reach.

    A change stays at 1 or more, because its verb is not reversed.
    """
    changes = references.changes
    first = changes[0]
    sizes = [_get_change_size(change, target) for change in changes]
    net_change = sum(change.sign * size for change, size in zip(changes, sizes, strict=True))
    stated_count = references.count if target.source_count is None else target.count
    if target.source_count is not None and net_change != target.count - target.source_count:
        sizes = [abs(target.count - target.source_count)]  # the changes repeat one another, or are misstated
    elif count == stated_count or (first.is_exhaustive and target.source_count is None):
        return [], count
    else:
        changes = [first]
    size = max(int(sizes[0] + first.sign * (count - stated_count)), 1)
    edits: list[TextEdit] = []
    for change in changes:
        if change.is_exhaustive and size != sizes[0]:
            edits += _replace_number(text, _with_value(change.mention, sizes[0]), size)
        elif not change.is_exhaustive:
            edits += _replace_number(text, change.mention, size)
    return edits, int(stated_count + first.sign * (size - sizes[0]))


def _with_value(mention: Mention, value: int) -> Mention:
    return replace(mention, number=replace(mention.number, value=value))


def _insert_before_noun(text: TokenizedPrompt, target: Target, count: int) -> list[TextEdit]:
    """Insert `count` before the noun and its adjectives. It replaces an article, or a number inside quotes."""
    ranges = find_noun(text, target.subject)
    ranges = [item for item in ranges if not (text.is_paragraph and text.words[item[0]].is_quoted)]
    plural_ranges = [item for item in ranges if is_plural(text[item[1] - 1])]
    # One of several singular mentions is a single object, or modifies another noun.
    if not (ranges := plural_ranges or (ranges if len(ranges) == 1 and not text.is_paragraph else [])):
        return []
    noun_start, noun_end = ranges[0]
    start = noun_start
    while (
        start > noun_start - MAX_NUMBER_WORDS
        and text[start - 1][:1].isalpha()
        and text[start - 1] not in VAGUE_QUANTIFIERS
        and is_modifier(text[start - 1])
    ):
        start -= 1
    follows_quoted_number = text.words[start].is_quoted and parse_value(text[start - 1])
    if follows_quoted_number or text[start - 1] in ("a", "an", "the", *VAGUE_QUANTIFIERS):
        number_edit = TextEdit(*text.get_span(start - 1, start), str(count))
    elif text[start] == "few" and text[start - 1] == "a":
        number_edit = TextEdit(*text.get_span(start - 1, start + 1), str(count))
    else:
        number_edit = TextEdit(text.words[start].start, text.words[start].start, f"{count} ")
    span = text.get_span(noun_start, noun_end)
    return [number_edit, TextEdit(*span, inflect_written_noun(count, text.raw_text[slice(*span)]))]


def _insert_phrase(text: TokenizedPrompt, target: Target, count: int, *, is_instruction: bool) -> TextEdit:
    """Add a phrase with `count` and the noun to the text, or to the JSON string that describes the scene."""
    phrase = f"{count} {inflect_noun(count, target.subject)}"
    start, end = 0, len(text.raw_text)
    strings = [
        item for item in text.fields if item.syntax == "string" and not is_excluded_field(item, len(text.fields))
    ]
    if text.raw_text.lstrip().startswith(("{", "[", "`")) and strings:
        field = max(
            strings,
            key=lambda item: (
                not DESCRIPTION_KEYS.isdisjoint(item.key.split()),
                -len(item.keys),
                item.end - item.start,
            ),
        )
        phrase, start, end = json.dumps(phrase, ensure_ascii=False)[1:-1], field.start, field.end
    elif match := re.match(r"""(?:```\w*)?[\s\[]*\{(?=\s*(["}]))""", text.raw_text):
        member = f'"subject": {json.dumps(phrase, ensure_ascii=False)}'
        return TextEdit(match.end(), match.end(), member if match[1] == "}" else f"{member}, ")
    if is_instruction:
        offset = start + len(text.raw_text[start:end].rstrip(" .\n"))
        return TextEdit(offset, end, f", so that there are {phrase}")
    separator = "\n" if text.fields and not strings else ". " if text.is_paragraph else ", "
    return TextEdit(start, start, phrase + (separator if text.words else ""))


def _locate_number(edits: list[TextEdit], span: tuple[int, int]) -> tuple[int, int]:
    """Return where the number at `span` is after `edits`."""
    start, end = shift_span(edits, span)
    number_edit = next((edit for edit in edits if (edit.start, edit.end) == span), None)
    if number_edit and (match := re.search(r"\d+", number_edit.replacement)):
        return start + match.start(), start + match.end()
    return start, end


def _edit_non_english(text: TokenizedPrompt, target: Target, count: int) -> CountEdits | None:
    """Replace every number that has the value of the target's, or of the text's only count."""
    numbers = dict(find_non_english_counts(text))
    values = set(numbers.values())
    value = target.count if target.count in values or len(values) != 1 else min(values)
    if not (spans := [span for span in numbers if numbers[span] == value]):
        return None
    edits = [TextEdit(*span, str(count)) for span in spans if count != value]
    return CountEdits(edits, _locate_number(edits, spans[0]))


def create_count_edits(
    text: TokenizedPrompt, target: Target, others: Sequence[Target], count: int, *, can_insert: bool = True
) -> CountEdits:
    """Return the edits after which `text` requests the total `count` of `target`.

    Args:
        others: The prompt's other targets, whose numbers stay.
        can_insert: Allows an English phrase in a text of another language that has no number to replace.
    """
    references = find_references(text, target, others)
    if not (is_english(text) or (references.groups and text[references.groups[0].end - 1] in target.noun.split())):
        if result := _edit_non_english(text, target, count):
            return result
        if not can_insert:
            return CountEdits([], (0, 0))
        references = References()
    edits: list[TextEdit] = []
    reached_count = count
    has_change = bool(references.changes and (references.groups or target.source_count is not None))
    if has_change:
        edits, reached_count = _edit_changes(text, references, target, count)
    if references.groups:
        first = references.groups[0]
        if not references.is_fixed and (reached_count != references.count or first.number.form == "range"):
            edits += _edit_total(text, references, reached_count)
        is_expressible = not references.is_fixed and (len(references.groups) > 1 or count % references.factors[0] == 0)
        is_exact = count == references.count or (is_expressible and count == reached_count)
    elif has_change:
        first, is_exact = references.changes[0].mention, count == reached_count
    else:
        is_instruction = bool(
            references.changes or starts_with_instruction(text) or (find_edit_verbs(text) and not text.is_paragraph)
        )
        edits = [] if is_instruction or not is_english(text) else _insert_before_noun(text, target, count)
        edits = edits or [_insert_phrase(text, target, count, is_instruction=is_instruction)]
        return CountEdits(edits, _locate_number(edits, (edits[0].start, edits[0].end)))
    return CountEdits(edits, _locate_number(edits, text.get_span(first.start, first.number.end)), is_exact)
