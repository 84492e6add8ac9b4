"""The text about tokens: a search's progress, advice after a failure, and how to use a saved token."""

from collections.abc import Sequence
from itertools import groupby

import torch.nn.functional as F
from torch import Tensor

from ... import demo
from ...counters.types import CountStatus
from ..backends.base import Candidate
from ..image_io.tensors import shrink_image
from ..pipelines.configs import TokenSearchConfig
from ..prompts.morphology import pluralize_noun
from ..reporting import OPEN_VOCABULARY_ADVICE, format_absence_advice, format_counts, format_undetected_advice
from ..results import ProgressEvent
from ..sampler_config import SamplerConfig
from ..tokens.token import Token
from ..validation import COUNT_SAMPLER_HINT, MAX_BUDGET
from .trial import SearchHistory, Trial

# Sharp images have edges of 0.12 or more. A many-step model's first estimate has 0.02, and a blurred photograph 0.04.
MIN_EDGE_CONTRAST = 0.06
MAX_HISTORY_ENTRIES = 6
REPRODUCE_TEMPLATE = "reproduce_saved_image"


def format_event(event: ProgressEvent) -> str:
    """Return a line such as "train: counted 10, target 8"."""
    return f"{event.stage}: counted {format_counts(event.counts)}, target {format_counts(event.target_counts)}"


def format_count_history(events: Sequence[ProgressEvent]) -> str:
    """Return a line such as "12 → 9 → 7, target 7"."""
    entries = [format_counts(counts) for counts, _ in groupby(event.counts for event in events)]
    if len(entries) > MAX_HISTORY_ENTRIES:
        entries = [entries[0], "…", *entries[2 - MAX_HISTORY_ENTRIES :]]
    return f"{' → '.join(entries)}, target {format_counts(events[-1].target_counts)}"


def format_reproduction_note(candidate: Candidate) -> str:
    if candidate.has_modified_noise:
        return f"The noise differs from that of seed {candidate.seed}, so the token needs it to reproduce the image."
    return f"The token and seed {candidate.seed} are enough to reproduce the image."


def _is_blurred(image: Tensor) -> bool:
    thumbnail = shrink_image(image.cpu(), 256)
    edges = (thumbnail - F.avg_pool2d(thumbnail, 5, stride=1, padding=2, count_include_pad=False)).abs().amax(1)
    return bool(edges.quantile(0.998) < MIN_EDGE_CONTRAST)


def get_search_advice(best: Trial, history: SearchHistory, config: TokenSearchConfig) -> str:
    """Return what to try when `best` is not verified. It names only what can help in this case."""
    if any(result.label for result in best.results):
        return OPEN_VOCABULARY_ADVICE
    is_blurred = _is_blurred(history.baseline.image) and _is_blurred(best.image)
    for index, target in enumerate(best.candidate.prompt.targets):
        noun = pluralize_noun(target.subject)
        if not target.count and best.counts[index]:
            return f'Naming {noun} makes the model draw them, even after "no". Leave them out of the prompt.'
        if not target.count and best.is_accepted:
            return format_absence_advice(noun)
        if target.count and not best.counts[index] and not any(event.counts[index] for event in history.events):
            return f"{format_undetected_advice(noun)} If not, the model may need more steps. {COUNT_SAMPLER_HINT}"
        if is_blurred:
            return f"The images are blurred, so the model needs more steps. {COUNT_SAMPLER_HINT}"
        if history.is_unreachable(index):
            return f"No image had near {target.count} {noun} that the counter could tell apart. Ask for fewer."
    is_useful = {
        "the exact method": config.method != "exact",
        "allowing new seeds": config.method == "exact" and not config.allow_new_seeds,
        "a larger budget": config.method == "exact" and config.budget < MAX_BUDGET,
        "a scene with the objects well apart": any(detections.is_crowded for detections in best.detections),
    }
    options = [option for option in is_useful if is_useful[option]] or ["another scene"]
    return f"Try {', '.join(options)}, or another seed."


def get_token_status(tokens: Sequence[Token]) -> CountStatus:
    """Return FAILED if any of `tokens` failed its search or its training, else VERIFIED."""
    return CountStatus.FAILED if any(token.is_failure for token in tokens) else CountStatus.VERIFIED


def _format_sampler_config(config: SamplerConfig) -> str:
    if config.scheduler:
        schedule = f"{config.scheduler} with {config.steps} {'steps' if config.steps > 1 else 'step'}"
    else:
        schedule = f"the sigmas that it was given ({', '.join(f'{sigma:.9g}' for sigma in config.sigmas)})"
    return f"{config.width} x {config.height}, {config.sampler}, cfg 1, and {schedule}"


def format_reuse_instructions(token: Token, file_name: str) -> str:
    """Return how to use `token` in ComfyUI. `file_name` is any one of its files."""
    config = token.sampler_config
    if config is None and token.widths == demo.TEXT_ENCODER_WIDTHS:
        return "It was made on an earlier demo model, and does not give its count on this one. Make it again."
    if config is None:
        return "This file stores no size or steps. If they were not 512 x 512 and 1 step, set them on the sampler."
    settings = _format_sampler_config(config)
    if not token.is_searched:
        usage = "Train it with a larger budget." if token.is_failure else "It is for any seed, in any graph."
        return f"{usage} It was trained at {settings}."
    model = f"the model {config.model}" if config.model else "the same model"
    steps = f"open the {REPRODUCE_TEMPLATE} workflow, and choose {file_name} and {model}, with any LoRAs as before."
    if token.noise is not None:
        return f"Built-in nodes alone may give another count, since this image needs the saved noise. For it, {steps}"
    return f"Built-in nodes give this image from that prompt, with seed {token.seed}, {settings}. Or {steps}"
