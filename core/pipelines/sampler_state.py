"""The state of Count Sampler's search for one image, and the rendering and editing that its strategies share."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from random import Random
from typing import NamedTuple

import torch
from torch import Tensor

from ...counters.calibration import LOW_THRESHOLD
from ...counters.types import CountResult, Detections, ImageCounts, ObjectCounter, UnverifiedReason
from ..backends.base import Backend, ImageEditor
from ..budget import Budget
from ..image_io.tensors import has_transparency, to_array, to_tensor
from ..model_loader import ModelLoader
from ..prompts.prompt import Prompt
from ..prompts.request import CountRequest
from ..prompts.rewrite import has_only_objects_and_scene
from ..prompts.variants import PromptVariant
from ..results import Attempt, GenerationParams, ProgressCallback, ProgressEvent
from ..validation import MAX_SEED
from .acceptance import AcceptanceRule, count_generated_image, needs_correction
from .configs import CountSamplerConfig, EditConfig
from .latent_edit import LatentEditContext

CHECK_FRACTIONS = 0.3, 0.4, 0.5, 0.6  # of the steps. Earlier, a detector finds little; later, an abort saves little.
MIN_UNDERCOUNT_FRACTION = 0.5  # of the steps. Earlier, a missing object may still appear.


class Work(NamedTuple):
    """The next step that a strategy proposes."""

    strategy: str  # its name in results
    run: Callable[[], Attempt | None]  # returns a candidate, or else None after adding the reason to `state.notes`
    variants: Sequence[PromptVariant] = ()  # the texts that `run` needs


def get_edit_tolerance(target_count: int) -> int:
    """Return the largest count error at which an edit is preferred to another render."""
    return max(2, math.ceil(target_count / 4))


def get_total_error(attempt: Attempt) -> int:
    return sum(map(abs, attempt.counts.count_errors))


def get_rank(attempt: Attempt) -> tuple[bool, bool, int, int]:
    """Return the sort key (aborted, not accepted, count error, ambiguous boxes if accepted). Lower is better."""
    counts = attempt.counts
    ambiguous_count = sum(len(result.ambiguous_boxes) for result in counts.results) if counts.is_accepted else 0
    return attempt.latent is None, not counts.is_accepted, get_total_error(attempt), ambiguous_count


@dataclass
class SamplerState:
    backend: Backend  # for this image alone
    prompt: Prompt
    config: CountSamplerConfig
    loader: ModelLoader
    counter: ObjectCounter
    on_progress: ProgressCallback
    budget: Budget  # in denoising steps
    baseline: Attempt
    best: Attempt  # the earliest accepted candidate of the lowest rank, or else `baseline`
    editor: ImageEditor | None = None
    candidates: list[Attempt] = field(default_factory=list)
    edit_sources: list[Attempt] = field(default_factory=list)  # the renders that an edit was tried on
    tried_strategies: list[str] = field(default_factory=list)
    notes: list[str] = field(default_factory=list)  # for the user

    @property
    def request(self) -> CountRequest:
        return self.baseline.counts.request

    @property
    def renders(self) -> list[Attempt]:
        """The attempts that were sampled from the start, finished or aborted."""
        return [self.baseline, *(attempt for attempt in self.candidates if not attempt.source)]

    @property
    def can_arrange(self) -> bool:
        if self.config.arrange != "auto":
            return self.config.arrange == "on"
        if has_transparency(self.baseline.image):  # a collage is opaque
            return False
        return not self.backend.is_guided and has_only_objects_and_scene(self.prompt)

    @property
    def needs_search(self) -> bool:
        """An accepted candidate that is unverified, or has an ambiguous box, does not end the search."""
        if self.best is self.baseline:
            return needs_correction(self.baseline.counts.assessment)
        return any(get_rank(self.best))

    def add_candidate(self, candidate: Attempt, rule: AcceptanceRule) -> None:
        """Record `candidate`, and make it the best if `rule` accepts it and it outranks every earlier accepted one."""
        self.candidates.append(candidate)
        if candidate.latent is None:
            return
        is_same_scene = candidate.strategy == "edit" and candidate.source is self.baseline
        if reason := rule.get_rejection_reason(
            candidate.image, candidate.counts, candidate.quality, is_same_scene=is_same_scene
        ):
            if candidate.counts.matches_target:
                self.notes.append(f"A result of {candidate.strategy} was rejected: {reason}.")
        elif self.best is self.baseline or get_rank(candidate) < get_rank(self.best):
            self.best = candidate

    def create_edit_context(self, source: Attempt) -> LatentEditContext:
        """Its seed is not a render's, since the noise that formed an erased object would form it again."""
        seed = Random(f"{self.backend.seed} {len(self.tried_strategies)}").randint(0, MAX_SEED)
        return LatentEditContext(
            loader=self.loader,
            counter=self.counter,
            backend=self.backend,
            config=EditConfig(seed=seed),
            on_progress=self.on_progress,
            editor=self.editor,
            source=source,
            step_budget=self.budget,
        )

    def render_candidate(self, strategy: str, params: GenerationParams, *, stage: str, can_abort: bool) -> Attempt:
        """Sample and count an image. If `can_abort`, stop as soon as its count cannot end near the target."""
        backend = self.backend
        monitor = EarlyStopMonitor(self.request)
        check_steps = {math.ceil(fraction * backend.steps) for fraction in CHECK_FRACTIONS} - {backend.steps}
        can_check = can_abort and backend.can_preview and self.counter.can_run_during_sampling
        counter = self.counter if can_check else None
        aborted: Attempt | None = None

        def check_estimate(step: int, estimate: Tensor) -> bool:
            nonlocal aborted
            if not (can_check and step in check_steps):
                return True
            preview = backend.decode_preview(estimate)
            # Not in `use_networks`: the backend keeps the counter loaded, and a load would disturb the sampling.
            with torch.inference_mode(False), torch.no_grad():
                detections = self.counter.detect_objects(preview, self.request.nouns)
            if monitor.should_abort(detections, step_fraction=step / backend.steps):
                counts = ImageCounts(self.request, [_estimate_final_count(entry) for entry in detections])
                aborted = Attempt(strategy, preview.cpu(), counts, latent=None, params=params)
            return aborted is None

        self.on_progress(ProgressEvent(stage))
        initial_calls = backend.denoiser_calls
        try:
            latent = backend.sample_latents(params.text, params.seed, on_step=check_estimate, counter=counter)
        finally:  # the search survives running out of memory
            self.budget.spend(backend.denoiser_calls - initial_calls)
        if latent is None:
            assert aborted
            return aborted
        image = backend.decode_latent(latent)
        self.on_progress(ProgressEvent("Counting", image))
        counts = count_generated_image(image, self.request, counter=self.counter, loader=self.loader)
        return Attempt(strategy, to_tensor(to_array(image)), counts, latent, params)


class EarlyStopMonitor:
    """Decides from the sampler's blurred estimates whether one render cannot end near the target count.

    Aborting a correct render is worse than finishing a wrong one. So each bound uses the most conservative score
    threshold, and must be exceeded in two consecutive checks unless the scores are high.
    """

    def __init__(self, request: CountRequest) -> None:
        self.request = request
        self._previous_signs = [0] * len(request.nouns)

    def should_abort(self, detections: list[Detections], step_fraction: float) -> bool:
        """Check the next estimate. `detections` has one entry per noun."""
        signs = []
        is_conclusive = False
        for entry, target_count in zip(detections, self.request.target_counts, strict=True):
            tolerance = get_edit_tolerance(target_count)
            has_emerged = step_fraction >= MIN_UNDERCOUNT_FRACTION and entry.high_confidence_count > 0
            if entry.positive_count > target_count + tolerance:
                signs.append(1)
            else:
                signs.append(-1 if has_emerged and entry.candidate_count < target_count - tolerance else 0)
            is_conclusive |= entry.high_confidence_count > target_count + tolerance
        is_repeated = any(sign and sign == previous for sign, previous in zip(signs, self._previous_signs, strict=True))
        self._previous_signs = signs
        return is_conclusive or is_repeated


def _estimate_final_count(detections: Detections) -> CountResult:
    """Blurred objects have low scores, so those above LOW_THRESHOLD count."""
    return CountResult.from_detections(detections[: detections.count_above(LOW_THRESHOLD)], UnverifiedReason.ABORTED)
