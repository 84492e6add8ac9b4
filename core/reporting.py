"""Summaries, file names and metadata that all pipelines share."""

from collections.abc import Sequence
from dataclasses import dataclass

from ..counters.types import Assessment, CountStatus, ImageCounts
from .editing.quality import UNEDITED_QUALITY, EditQuality
from .file_io import sanitize_name
from .prompts.morphology import format_count, pluralize_noun
from .prompts.prompt import Prompt
from .prompts.request import CountRequest
from .results import Attempt, GenerationParams, PipelineResult

OPEN_VOCABULARY_ADVICE = "To count the noun as typed, use the detector owlv2, Host Counter or Count By Example."
MAX_QUOTED_PROMPT_LENGTH = 120
MAX_STEM_LENGTH = 36  # before the suffix, so that truncation never removes it


@dataclass(frozen=True)
class InterfaceTerms:
    """What one interface calls the inputs and outputs that advice refers to."""

    overlay: str  # where the boxes of a count are shown
    comparison: str  # and those of an edit
    boxes: str
    edit_marks: str
    other_counter: str  # an imperative clause
    changed_mask: str
    placement_mask: str
    extend: str


NODE_TERMS = InterfaceTerms(
    overlay="`boxes`",
    comparison="`sheet`",
    boxes="`bboxes` (from Create Bounding Boxes)",
    edit_marks="what to erase (`erase_numbers`, `erase`) or where to add (`add_in`)",
    other_counter="connect a better `counter`, such as Host Counter",
    changed_mask="`mask`",
    placement_mask="`add_in`",
    extend="`extend`",
)
COMMAND_TERMS = InterfaceTerms(
    overlay="the --overlay image",
    comparison="the sheet",
    boxes="fix --boxes",
    edit_marks="what to erase (--erase, --erase-mask) or where to add (--add-in)",
    other_counter="choose another --detector",
    changed_mask="the saved mask",
    placement_mask="--add-in",
    extend="--extend",
)
API_TERMS = InterfaceTerms(
    overlay="the result",
    comparison="the result",
    boxes="`boxes`",
    edit_marks="what to erase (`erase`, `erase_mask`) or where to add (`add_in`)",
    other_counter="choose another `detector`",
    changed_mask="`changed_mask`",
    placement_mask="`add_in`",
    extend="`extend`",
)


def format_counts(counts: Sequence[int]) -> str:
    """Return one count per noun, such as "3+2"."""
    return "+".join(map(str, counts))


def format_rewrite(params: GenerationParams) -> str:
    """Return the quoted text of a rewritten prompt, or only its numbers if the text is long."""
    is_short = len(params.text) <= MAX_QUOTED_PROMPT_LENGTH
    return f'"{params.text}"' if is_short else f"a count of {format_counts(params.prompt_numbers)}"


def format_measured_counts(counts: ImageCounts) -> str:
    """Return "3+2", or "about 3+2" if a count failed verification."""
    text = format_counts(counts.counts)
    return text if all(result.is_reliable for result in counts.results) else f"about {text}"


def format_quality_failure(quality: EditQuality) -> str:
    return f"an edit failed the quality check, at {quality.probability:.2f}"


def format_headline(counts: ImageCounts, quality: EditQuality = UNEDITED_QUALITY) -> str:
    """Return the first line of a summary. Its first words follow the attempt's status."""
    nouns = [result.label or noun for result, noun in zip(counts.results, counts.request.nouns, strict=True)]
    text = " and ".join(map(format_count, counts.counts, nouns))
    if counts.matches_target and not quality.is_acceptable:
        doubt = "" if counts.verified else f", and {counts.unverified_reason}"
        return f"NEEDS RETOUCH: counted {text}, but {format_quality_failure(quality)}{doubt}."
    if counts.status is CountStatus.VERIFIED:
        return f"Verified: {text}."
    if counts.status is CountStatus.FAILED:
        return f"MISS: counted {text}, not {counts.request}."
    if counts.matches_target or counts.assessment is Assessment.UNCOUNTABLE:
        return f"NOT VERIFIED: counted {text}, but {counts.unverified_reason}."
    return f"NOT VERIFIED: counted {text}, but there may be {counts.request}: {counts.unverified_reason}."


def format_confidence(confidence: float) -> str:
    """Return a sentence with the percentage, rounded down so that it never claims certainty."""
    return f"Confidence in the count: {min(int(100 * confidence), 99)} %."


def format_given_note(counts: ImageCounts) -> str:
    return f"The count of {format_counts(counts.counts)} is that of your boxes, not the counter's."


def format_correction_advice(counts: ImageCounts, terms: InterfaceTerms, *, is_edit: bool = False) -> str:
    """Return what to do about an unverified count. `is_edit` is for fixing, which also takes marks."""
    location = terms.comparison if is_edit else terms.overlay
    regions = "numbered boxes"
    if any(len(result.ambiguous_boxes) for result in counts.results):
        regions = 'doubted regions, marked "?",'
    marks = f"mark {terms.edit_marks}, " if is_edit else ""
    return (
        f"Look at the {regions} in {location}. If the count is wrong, give every object's box in {terms.boxes}, "
        f"{marks}or {terms.other_counter}."
    )


def format_retouch_advice(terms: InterfaceTerms) -> str:
    return f"Retouch or inpaint the image inside {terms.changed_mask}, or mark {terms.edit_marks}."


def format_room_advice(terms: InterfaceTerms) -> str:
    return f"Mark a larger position in {terms.placement_mask}, or leave that out and allow {terms.extend}."


def format_undetected_advice(noun: str) -> str:
    return f"The counter saw no {pluralize_noun(noun)} in any image. If you see some, choose another detector."


def format_absence_advice(noun: str) -> str:
    """Return the advice for a target count of 0, which no detector can verify."""
    return f"The other counts are verified. Look for {pluralize_noun(noun)} yourself."


def format_edit_summary(
    baseline: Attempt, best: Attempt, *, description: str, notes: Sequence[str], cost: float, seconds: float
) -> str:
    """Return the summary of Count Sampler, fixing or arranging. `cost` is in renders."""
    cost_line = f"Renders: {cost:g}, in {seconds:.1f} s."
    if best is not baseline and baseline.strategy != "collage":
        cost_line = f"It had {format_measured_counts(baseline.counts)}. {cost_line}"
    lines = [format_headline(best.counts, best.quality), description, cost_line, *notes]
    if any(result.label for result in best.counts.results):
        lines.append(OPEN_VOCABULARY_ADVICE)
    return "\n".join(filter(None, lines))


def get_file_stem(request_or_prompt: CountRequest | Prompt, *, verified: bool) -> str:
    """Return a name such as "7_apples" or "7_apples_unverified"."""
    stem = sanitize_name(str(request_or_prompt))[:MAX_STEM_LENGTH]
    return stem if verified else f"{stem}_unverified"


def create_metadata_entry(name: str, summary: str, *, verified: bool) -> dict[str, str | bool]:
    """Return the entry that a saved image's metadata lists under the key `count_token`."""
    return {"name": name, "verified": verified, "verdict": summary}


def create_metadata(result: PipelineResult) -> dict[str, str | bool]:
    name = get_file_stem(result.best.counts.request, verified=result.verified)
    return create_metadata_entry(name, result.summary, verified=result.verified)
