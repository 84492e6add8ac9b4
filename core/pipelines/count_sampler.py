"""Count Sampler: samples the user's image, counts it, and runs strategies only if the count is wrong."""

import time
from collections import deque
from collections.abc import Iterable
from dataclasses import replace
from typing import Any

from ...counters.types import Assessment, ObjectCounter
from ..backends.base import Backend, ImageEditor
from ..budget import Budget
from ..errors import is_out_of_memory
from ..image_io.tensors import to_array, to_tensor
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.prompt import Prompt
from ..prompts.request import CountRequest
from ..prompts.rewrite import find_other_nouns
from ..prompts.variants import PromptVariant
from ..reporting import (
    format_absence_advice,
    format_counts,
    format_edit_summary,
    format_rewrite,
    format_undetected_advice,
)
from ..results import Attempt, GenerationParams, PipelineResult, ProgressCallback, ProgressEvent
from .acceptance import AcceptanceRule, count_generated_image, needs_correction, validate_counter_config
from .configs import CountSamplerConfig
from .sampler_state import SamplerState
from .strategies import STRATEGIES, list_likely_variants

NO_REWRITE_NOTE = (
    "The number cannot be rewritten, since `positive` is not an encoding of the prompt's text alone. "
    "To allow it, connect Count Prompt's `text` to your text encoder."
)


class CountSamplerRun:
    """Samples a batch as the built-in sampler does, on creation, and then corrects its images in order.

    It stops before it uses a new text, so that the caller can encode all the likely ones while the encoder is loaded.
    """

    def __init__(
        self,
        backend: Backend,
        prompt: Prompt,
        *,
        loader: ModelLoader,
        counter_config: CounterConfig | None = None,
        config: CountSamplerConfig = CountSamplerConfig(),
        editor: ImageEditor | None = None,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        validate_counter_config(counter_config)
        counter = loader.load_counter(
            counter_config, prompt.subjects, is_demo=backend.is_demo, other_nouns=find_other_nouns(prompt)
        )
        on_progress = on_progress or (lambda event: None)
        start_time = time.perf_counter()
        baselines = _sample_baselines(backend, prompt, loader, counter, on_progress)
        self._start_time = time.perf_counter()  # of the current image's search
        self._baseline_seconds = (self._start_time - start_time) / len(baselines)
        self._pending_states: deque[SamplerState] = deque()
        for image_backend, baseline in zip(backend.split_batch(), baselines, strict=True):
            budget = Budget(limit=config.budget * backend.steps, used=backend.steps)
            state = SamplerState(
                image_backend, prompt, config, loader, counter, on_progress, budget, baseline, baseline, editor
            )
            self._pending_states.append(state)
        self._prompt = prompt
        self._requested_texts = {prompt.text}
        self.results: list[PipelineResult] = []  # of the finished images

    def run_until_blocked(self) -> dict[str, PromptVariant]:
        """Return the variants to encode before the next call, by their texts, or none if every image is finished."""
        while self._pending_states:
            if required_variants := self._run_strategies(self._pending_states[0]):
                likely_variants = [variant for state in self._pending_states for variant in list_likely_variants(state)]
                variants = required_variants | self._select_new_variants(likely_variants)
                self._requested_texts.update(variants)
                return variants
            end_time = time.perf_counter()
            seconds = self._baseline_seconds + end_time - self._start_time
            self.results.append(_create_result(self._pending_states.popleft(), seconds))
            self._start_time = end_time
        return {}

    def _select_new_variants(self, variants: Iterable[PromptVariant]) -> dict[str, PromptVariant]:
        variants_by_text = {variant.create_text(self._prompt): variant for variant in variants}
        return {text: variant for text, variant in variants_by_text.items() if text not in self._requested_texts}

    def _run_strategies(self, state: SamplerState) -> dict[str, PromptVariant]:
        """Run the first applicable strategy until a candidate is accepted with no ambiguous box, or none applies.

        Returns:
            The variants that the next strategy needs and that were not requested yet, or none if the search has ended.
        """
        baseline = state.baseline
        rule = AcceptanceRule(baseline.image, baseline.counts.assessment, state.prompt, state.counter, state.loader)
        try:
            while state.needs_search and (work := next(filter(None, (plan(state) for plan in STRATEGIES)), None)):
                if variants := self._select_new_variants(work.variants):
                    return variants
                state.tried_strategies.append(work.strategy)
                if candidate := work.run():
                    state.add_candidate(candidate, rule)
        except (RuntimeError, MemoryError) as error:
            if not is_out_of_memory(error):
                raise
            state.notes.append("The search ran out of memory, so it stopped.")
        return {}


def run_count_sampler(backend: Backend, prompt: Prompt, **options: Any) -> list[PipelineResult]:
    """Return a result for each image, on a backend that encodes texts itself. `options` are CountSamplerRun's."""
    run = CountSamplerRun(backend, prompt, **options)
    while run.run_until_blocked():
        pass
    return run.results


def _sample_baselines(
    backend: Backend, prompt: Prompt, loader: ModelLoader, counter: ObjectCounter, on_progress: ProgressCallback
) -> list[Attempt]:
    request = CountRequest.from_prompt(prompt)
    params = GenerationParams(prompt.text, prompt.counts, backend.seed)
    on_progress(ProgressEvent("Sampling"))
    latents = backend.sample_latents(params.text, params.seed, on_step=lambda step, estimate: True, counter=None)
    assert latents is not None
    baselines = []
    for latent in latents.split(1):
        image = backend.decode_latent(latent)
        on_progress(ProgressEvent("Counting", image))
        counts = count_generated_image(image, request, counter=counter, loader=loader)
        baselines.append(Attempt("plain", to_tensor(to_array(image)), counts, latent, params))
    return baselines


def _create_result(state: SamplerState, seconds: float) -> PipelineResult:
    best = state.best
    assert best.params
    strategies = []
    details = []
    if best.params.text != state.prompt.text:
        strategies.append("retype")
        details.append(f"The prompt was changed to {format_rewrite(best.params)}.")
    if best.params.seed != state.backend.seed:
        strategies.append("seed")
        details.append(f"The seed is {best.params.seed}.")
    if best.source:
        strategies.append(best.strategy)
    if state.candidates:
        details.append(f"Tried: {' → '.join(map(_format_attempt, [state.baseline, *state.candidates]))}.")
    overview = "No strategy changed the sampler's image."
    if strategies:
        overview = f"Strategies used: {', '.join(strategies)}. {best.description}".strip()

    notes = state.prompt.get_caveats()
    if state.config.allow_rewrite and not state.backend.can_rewrite_prompt:
        notes.append(NO_REWRITE_NOTE)
    if not best.counts.verified:
        notes += _get_advice(state)
    cost = round(state.budget.used / state.backend.steps, 2)
    text = "\n".join([overview, *details])
    summary = format_edit_summary(state.baseline, best, description=text, notes=notes, cost=cost, seconds=seconds)
    result = PipelineResult(state.baseline, best, summary, notes, cost, seconds, denoiser_calls=int(state.budget.used))
    return replace(result, strategies=strategies, tried_strategies=state.tried_strategies)


def _format_attempt(attempt: Attempt) -> str:
    """Return the strategy with its parameter, and then the counts: "retype 4 (9)"."""
    assert attempt.params
    parameters = {"retype": f" {format_counts(attempt.params.prompt_numbers)}", "seed": f" {attempt.params.seed}"}
    counts = format_counts(attempt.counts.counts)
    if attempt.latent is None:
        counts = f"about {counts}, aborted early"
    return f"{attempt.strategy}{parameters.get(attempt.strategy, '')} ({counts})"


def _get_advice(state: SamplerState) -> list[str]:
    """Return the summary's last lines for a result that is not verified."""
    baseline_counts = state.baseline.counts
    prompt = state.prompt
    if prompt.has_unverified_total:
        return ['So nothing else was tried. State the total, as in "add 2 apples so that there are 7".']
    if baseline_counts.assessment is Assessment.UNCOUNTABLE:
        pairs = zip(prompt.targets, baseline_counts.counts, strict=True)
        lines = [format_undetected_advice(target.subject) for target, count in pairs if target.count and not count]
        return [*lines, "The counter cannot detect the noun as typed, so nothing else was tried."]
    if state.best.counts.is_accepted and 0 in prompt.counts:
        return [format_absence_advice(prompt.subjects[prompt.counts.index(0)])]
    if not needs_correction(baseline_counts.assessment):
        return ["It may be right, so nothing else was tried. Check the numbered boxes."]
    has_pending_arrange = state.can_arrange and "arrange" not in state.tried_strategies
    options = {
        "allowing rewrites (`retype`)": not state.config.allow_rewrite and state.backend.starts_from_noise,
        "allowing edits": not state.config.allow_edit,
        "setting arrange to on": not state.can_arrange,
        "allowing new seeds": not state.config.allow_new_seeds and state.backend.starts_from_noise,
        "a larger budget": has_pending_arrange or not state.budget.can_spend(state.backend.steps),
    }
    suggestions = [*(option for option, can_help in options.items() if can_help), "another scene"]
    return [*dict.fromkeys(state.notes), f"Try {', '.join(suggestions)}, or another seed."]
