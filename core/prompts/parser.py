"""Parses a prompt into its targets, and applies the user's `count` and `noun` overrides."""

from collections.abc import Callable, Sequence
from dataclasses import replace

from ..errors import InvalidInputError
from ..validation import MAX_COUNT, MAX_TARGETS, validate_range
from .changes import (
    Change,
    claims_source_total,
    exclude_changes,
    find_antecedent,
    find_changes,
    starts_with_instruction,
    validate_amount,
)
from .language import is_english
from .mentions import find_articles, find_mentions
from .morphology import format_count, get_lemma, inflect_noun, is_plural, split_color
from .non_counts import is_measure, is_name_end
from .phrases import Mention, MentionConfidence, find_noun
from .prompt import Prompt, format_phrases
from .references import find_absence, find_references
from .selection import select_counts
from .subsets import validate_total
from .target import Target
from .tokenizer import WILDCARD_PATTERN, TokenizedPrompt, normalize_text, tokenize_prompt, validate_text
from .totals import (
    Total,
    compute_totals,
    exclude_coreferent_totals,
    find_mention_color,
    multiply_counts,
    validate_count,
)

CountSourceFn = Callable[[str], int]  # returns the number of objects in the source image for a subject: "red apples"


def parse_prompt(text: str, count: int = 0, noun: str = "", *, count_source: CountSourceFn | None = None) -> Prompt:
    """Parse the counts and nouns of `text`. `count` or `noun` overrides that part, and both override the parser.

    Args:
        count_source: Called only if `text` is an instruction, such as "add two apples", that states no total.
    """
    validate_text(text)
    tokenized = tokenize_prompt(text)
    noun = normalize_text(noun).lower()
    if count:
        validate_range("count", count, 1, MAX_COUNT)
    if count and noun:
        return _override_target(tokenized, count, noun)
    if not is_english(tokenized):
        raise InvalidInputError("The prompt is in another language than English. Set count, and noun in English.")
    for wildcard in WILDCARD_PATTERN.findall(tokenized.prose):
        if any(number.value for number in TokenizedPrompt(wildcard[1:-1]).numbers.values()):
            phrase = " ".join(wildcard.split())
            raise InvalidInputError(f'"{phrase}" is an unresolved wildcard. Give one of its choices.')
    prompt = _parse_targets(tokenized, count, noun, count_source)
    if count or noun:
        prompt = _select_target(prompt, count, noun)
    if not any(target.count or target.source_count is not None for target in prompt.targets):
        raise InvalidInputError(f"The count must be from 1 to {MAX_COUNT}. The prompt asks only for {prompt}.")
    if len(prompt.targets) > MAX_TARGETS:
        raise InvalidInputError(f"The prompt has {len(prompt.targets)} counts; the limit is {MAX_TARGETS}.")
    return prompt


def locate_targets(prompt: Prompt, text: str) -> Prompt:
    """Return the targets of `prompt` located in `text`, which is another wording of it, such as an LLM's expansion.

    `text` may state other counts, or none. A target that it does not mention has an empty span.
    """
    if text == prompt.text:
        return prompt
    tokenized = tokenize_prompt(text)
    targets = [replace(target, span=(0, 0)) for target in prompt.targets]
    located = tuple(replace(target, span=_locate_target(tokenized, target, targets)) for target in targets)
    return replace(prompt, text=text, targets=located)


def _locate_target(text: TokenizedPrompt, target: Target, targets: Sequence[Target]) -> tuple[int, int]:
    """Return the span of the first number of `target`, which is one of `targets`."""
    if target.count == 0 and target.source_count is None:
        mentions = find_absence(text, target)
    else:
        references = find_references(text, target, [other for other in targets if other is not target])
        mentions = references.groups or [change.mention for change in references.changes]
    if not mentions and len(targets) == 1 and target.source_count is None and not find_noun(text, target.noun):
        mentions = [mention for mention in select_counts(text)[:1] if mention.value == target.count]  # a synonym
    return text.get_span(mentions[0].start, mentions[0].number.end) if mentions else (0, 0)


def _is_instruction(text: TokenizedPrompt, targets: Sequence[Target]) -> bool:
    changed_lemmas = {change.mention.lemma for change in find_changes(text)}
    is_changed = any(target.source_count is not None or get_lemma(target.noun) in changed_lemmas for target in targets)
    return is_changed or starts_with_instruction(text)


def _parse_targets(text: TokenizedPrompt, count: int, noun: str, count_source: CountSourceFn | None) -> Prompt:
    """Return every target of `text`. `count` replaces a lone invalid number, and `noun` admits a detail."""
    counts = exclude_changes(text, select_counts(text, split_color(noun)[1]))
    changes = _select_changes(text, counts, noun)
    if changes and not counts and count and changes[0].mention.noun:
        return _override_target(text, count, changes[0].mention.noun)
    for change in changes:
        validate_amount(text, change)
    if changes and not (counts or count_source):
        raise InvalidInputError(
            f"{text.quote_words(changes[0].start, changes[0].mention.end)} is a change, not a total. "
            "Connect the source image to Count Prompt's `source`, "
            'or state the total, as in "so that there are 5 apples".'
        )
    if not (counts or changes):
        raise InvalidInputError(_explain_missing_count(text))
    if count and len(counts) == 1:
        number = counts[0].number
        if number.form == "range" or number.value not in range(1, MAX_COUNT + 1):
            return _override_target(text, count, f"{find_mention_color(text, counts[0])} {counts[0].noun}".strip())
    for mention in counts:
        validate_count(text, mention)
    objects, groups = multiply_counts(text, counts)
    change_starts = {change.mention.start for change in find_changes(text)}
    articles = find_articles(text, [mention.start for mention in objects])
    totals = compute_totals(text, objects, [article for article in articles if article.start not in change_starts])
    totals = exclude_coreferent_totals(text, totals, split_color(noun)[1])
    used = [*groups, *(mention for total in totals for mention in total.groups + total.repeats)]
    targets = [_create_target(text, total, counts) for total in totals]
    if count_source:
        for total, target in zip(totals, targets, strict=True):
            validate_total(text, total.groups[0], target, count_source)
        targets += _apply_changes(text, changes, noun, count_source)
        used += [change.mention for change in changes]
    for target in targets[:MAX_TARGETS]:
        references = find_references(text, target, [other for other in targets if other is not target])
        used += [*references.repeats, *(change.mention for change in references.changes)]
    targets.sort(key=lambda target: target.span)
    return Prompt(text.raw_text, tuple(targets), _format_ignored_numbers(text, used), _is_instruction(text, targets))


def _select_changes(text: TokenizedPrompt, counts: Sequence[Mention], noun: str) -> list[Change]:
    """Return the changes whose total `counts` do not state. Beside other counts, "add a hat" is not one to check."""
    lemmas = {mention.lemma for mention in counts}
    changes = [change for change in find_changes(text) if change.mention.lemma not in lemmas]
    if noun and (matches := [item for item in changes if item.mention.lemma == get_lemma(split_color(noun)[1])]):
        return matches
    if counts or text.is_paragraph:
        numbered = [
            change for change in changes if change.mention.confidence > MentionConfidence.DETAIL and change.mention.noun
        ]
        if counts or numbered:
            return [] if get_lemma(split_color(noun)[1]) in lemmas else numbered
    details = {change.mention.start for change in changes if change.mention.confidence == MentionConfidence.DETAIL}
    changes = [change for change in changes if change.mention.start not in details]
    return changes if starts_with_instruction(text) or not text.is_paragraph else []


def _apply_changes(
    text: TokenizedPrompt, changes: Sequence[Change], noun: str, count_source: CountSourceFn
) -> list[Target]:
    """Return one target per subject, with its count in the source image plus its changes."""
    changes_by_subject: dict[str, list[Change]] = {}
    subject = ""
    for change in changes:
        mention = change.mention
        validate_count(text, mention)
        if noun and (len(changes) == 1 or not mention.noun):
            color, override = split_color(noun)
            subject = f"{color or find_mention_color(text, replace(mention, noun=override))} {override}"
        elif mention.noun:
            subject = f"{find_mention_color(text, mention)} {mention.noun}"
        elif not (subject := subject or find_antecedent(text, change)):
            phrase = text.quote_words(change.start, mention.end)
            raise InvalidInputError(f"{phrase} does not name the objects. Name them in the prompt, or set noun.")
        changes_by_subject.setdefault(inflect_noun(2, subject.strip()), []).append(change)
    if len(changes_by_subject) > MAX_TARGETS:
        raise InvalidInputError(f"The prompt has {len(changes_by_subject)} counts; the limit is {MAX_TARGETS}.")
    return [_create_source_target(text, *item, count_source(item[0])) for item in changes_by_subject.items()]


def _create_source_target(text: TokenizedPrompt, subject: str, changes: Sequence[Change], source_count: int) -> Target:
    count = source_count
    source = format_count(source_count, subject)
    if claims_source_total(text, changes[0]) and changes[0].mention.value != source_count:
        mention = changes[0].mention
        raise InvalidInputError(
            f"The prompt says {text.quote_words(mention.start - 1, mention.end)}, but the source image has {source}. "
            f'Write "all the {subject}", or "{mention.value:g} of the {subject}".'
        )
    for change in changes:
        count = 0 if change.is_exhaustive else count + change.sign * int(change.mention.value)
    if count < 0:
        raise InvalidInputError(f"The prompt removes {source_count - count}, but the source image has {source}.")
    if count > MAX_COUNT:
        raise InvalidInputError(
            f"The source image has {source}, so the prompt comes to {count}; the limit is {MAX_COUNT}."
        )
    color, noun = split_color(subject)
    span = text.get_span(changes[0].mention.start, changes[0].mention.number.end)
    return Target(count, inflect_noun(count, noun), span, color=color, source_count=source_count)


def _create_target(text: TokenizedPrompt, total: Total, written_counts: Sequence[Mention]) -> Target:
    """Convert `total` to a target. `written_counts` are the mentions before multiplication."""
    first = total.groups[0]
    nouns = [group.noun for group in total.groups]
    noun = next(filter(is_plural, nouns), inflect_noun(total.count, first.noun)) if len(nouns) > 1 else first.noun
    return Target(
        count=total.count,
        noun=noun.removeprefix(f"{total.color} "),
        span=text.get_span(first.start, first.number.end),
        group_counts=tuple(int(group.value) for group in total.groups),
        is_derived=len(nouns) > 1 or bool(total.repeats) or first not in written_counts or first.number.form == "grid",
        color=total.color,
    )


def _format_ignored_numbers(text: TokenizedPrompt, used: Sequence[Mention]) -> tuple[str, ...]:
    """Return the numbers that are not in `used`, with their context: "35mm", "Formula 1", "four legs".

    In a paragraph, those that are most like a count come first.
    """
    used_ends = {mention.number.end for mention in used}
    mentions = [mention for mention in find_mentions(text) if mention.number.end not in used_ends]
    if text.is_paragraph:
        mentions.sort(key=lambda mention: (not mention.value, -mention.confidence))
    phrases = []
    for mention in mentions:
        field = text.get_field(mention.start)
        is_setting = field and field.syntax == "bare" and not mention.noun
        if not is_setting and (mention.value or mention.noun or text[mention.start].isdecimal()):
            start, end = text.extend_range(mention.start, mention.end, punctuation="./:#$€£%°×+-")
            if (start, end) == (mention.start, mention.number.end) and mention.notation == "non_count":
                start -= 1 if is_name_end(text, mention.number, is_nested=True) else 0
                end += 1 if is_measure(text, mention.number) else 0
            phrase = text.quote_words(start, end).strip('".:')
            phrases.append(f"{phrase} {mention.noun}" if mention.notation == "field" else phrase)
    return tuple(dict.fromkeys(phrases))


def _explain_missing_count(text: TokenizedPrompt) -> str:
    mentions = find_mentions(text)
    details = (mention for mention in mentions if mention.confidence == MentionConfidence.DETAIL and mention.noun)
    if not text.is_paragraph and (detail := next(details, None)):
        phrase = text.quote_words(detail.start, detail.end)
        return f'The prompt has no count: {phrase} is a detail. To count that, set noun to "{detail.noun}".'
    if len(mentions) == 1 and mentions[0].number.end == len(text.words) and text[mentions[0].start - 1] in ("", "of"):
        phrase = text.quote_words(mentions[0].start, mentions[0].end)
        return f'Nothing to count follows {phrase}. Name the objects after the number, as in "7 apples".'
    ignored_numbers = _format_ignored_numbers(text, used=[])
    note = f" (not taken as counts: {format_phrases(ignored_numbers)})" if ignored_numbers else ""
    return f'The prompt has no count{note}. Add one, as in "a photo of 7 apples", or set count and noun.'


def _select_target(prompt: Prompt, count: int, noun: str) -> Prompt:
    """Apply `count` or `noun`, of which only one is set."""
    matches = [item for item in prompt.targets if noun and get_lemma(noun) in map(get_lemma, (item.noun, item.subject))]
    targets = tuple(matches) or prompt.targets
    ignored_numbers = tuple(str(target) for target in prompt.targets if target not in targets) + prompt.ignored_numbers
    selection = replace(prompt, targets=targets, ignored_numbers=ignored_numbers)
    if len(targets) > 1:
        if len(set(map(get_lemma, selection.nouns))) == 1 and count in (0, sum(selection.counts)):
            return selection  # one noun in several colors
        choices = " or ".join(f'"{subject}"' for subject in prompt.subjects)
        raise InvalidInputError(f"The prompt has several counts. Set noun to {choices}, or clear count and noun.")
    (target,) = targets
    if count and count != target.count:
        selection = selection.with_count(count)
    color, noun = split_color(noun or selection.nouns[0])
    if not color and get_lemma(noun) == get_lemma(target.noun):
        color = target.color
    return selection.with_first_target(noun=noun, color=color)


def _override_target(text: TokenizedPrompt, count: int, subject: str) -> Prompt:
    """Return a prompt whose only target is `count` of `subject`, whatever `text` says."""
    color, noun = split_color(subject)
    target = Target(count, noun, span=(0, 0), color=color)
    candidates = exclude_changes(text, select_counts(text, noun)) if is_english(text) else []
    matches = [mention for mention in candidates if mention.lemma == get_lemma(noun) and mention.value]
    matches = [mention for mention in matches if color in mention.adjectives] or matches
    if not matches and len(candidates) == 1 and not find_noun(text, noun):
        matches = candidates  # "3 granny smiths", counted as apples
    if matches:
        target = replace(target, span=text.get_span(matches[0].start, matches[0].number.end))
    prompt = Prompt(
        text.raw_text,
        (target,),
        _format_ignored_numbers(text, used=matches) if is_english(text) else (),
        is_instruction=_is_instruction(text, [target]),
        is_english=is_english(text),
    )
    return prompt.with_count(count, allow_mismatch=True)
