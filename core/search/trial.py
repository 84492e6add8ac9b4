"""The records of a token search: a candidate before it is rendered, the candidate afterwards, and the history."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

from torch import Tensor

from ...counters.calibration import HIGH_THRESHOLD
from ...counters.types import CountResult, Detections, ImageCounts
from ..backends.base import Candidate, create_noise
from ..budget import Budget
from ..image_io.tensors import shrink_image
from ..prompts.request import CountRequest
from ..results import Attempt, ProgressEvent
from .loss import compute_ranking_loss

GRADIENT_COST = 3  # in forward passes
MAX_THUMBNAILS = 4
THUMBNAIL_SIZE = 192
MIN_PASSES_FOR_UNREACHABLE = 20
Objective = Callable[[Tensor, Sequence[Detections]], Tensor]  # of an image and its detections per noun


@dataclass(frozen=True)
class Proposal:
    candidate: Candidate
    strategy: str  # only a label for the reports
    always_verify: bool = False  # for the user's prompt or token, which ends the search as soon as it is verified
    objective: Objective | None = None  # if set, differentiate it with respect to the candidate's vectors
    differentiate_noise: bool = False  # with respect to the noise instead

    @property
    def cost(self) -> int:
        return GRADIENT_COST if self.objective else 1


@dataclass(frozen=True)
class Gradient:
    objective_value: float
    vector: Tensor  # flat, for all the candidate's vectors or for its noise


@dataclass(frozen=True)
class Trial:
    candidate: Candidate
    strategy: str
    latent: Tensor
    image: Tensor  # [1, 3, H, W]
    is_preview: bool  # `image` comes from the preview decoder
    detections: Sequence[Detections]  # per noun, from a single pass
    biases: tuple[int, ...]  # per noun: the expected verified count minus the single-pass count
    results: Sequence[CountResult] = ()  # per noun; empty until verification has run
    gradient: Gradient | None = None
    has_nan: bool = False  # in the image or its scores

    @property
    def cost(self) -> int:
        return GRADIENT_COST if self.gradient else 1

    @property
    def target_counts(self) -> tuple[int, ...]:
        return self.candidate.prompt.counts

    @property
    def detection_counts(self) -> tuple[int, ...]:
        return tuple(detections.positive_count for detections in self.detections)

    @property
    def detection_targets(self) -> tuple[int, ...]:
        """The `detection_counts` at which verification is expected to give `target_counts`."""
        return tuple(max(0, count - bias) for count, bias in zip(self.target_counts, self.biases, strict=True))

    @property
    def counts(self) -> tuple[int, ...]:
        """The counts of `results` or, before verification, an estimate of them."""
        if self.results:
            return tuple(result.count for result in self.results)
        return tuple(max(0, count + bias) for count, bias in zip(self.detection_counts, self.biases, strict=True))

    @property
    def absolute_error(self) -> int:
        return sum(abs(count - target) for count, target in zip(self.counts, self.target_counts, strict=True))

    @cached_property
    def loss(self) -> float:
        return math.inf if self.has_nan else float(compute_ranking_loss(self.detections, self.detection_targets))

    @property
    def image_counts(self) -> ImageCounts:
        return ImageCounts(CountRequest.from_prompt(self.candidate.prompt), self.results)

    @property
    def is_accepted(self) -> bool:
        return bool(self.results) and not self.has_nan and self.image_counts.is_accepted

    @property
    def is_unambiguous(self) -> bool:
        """Whether every score is far from the threshold."""
        return not any(len(detections.ambiguous_boxes) for detections in self.detections)

    @property
    def sort_key(self) -> tuple[bool, bool, int, float]:
        """Lower is better."""
        return self.has_nan, not self.is_accepted, self.absolute_error, self.loss

    def get_count_error(self, target_index: int) -> float:
        """Return count - target. If that is 0, a low-confidence extra box gives +0.5 and such a counted box -0.5."""
        if error := self.counts[target_index] - self.target_counts[target_index]:
            return error
        detections = self.detections[target_index]
        overshoot = 0.5 if detections.candidate_count > detections.positive_count else 0.0
        undershoot = 0.5 if detections.high_confidence_count < detections.positive_count else 0.0
        return overshoot - undershoot

    def to_attempt(self) -> Attempt:
        return Attempt(self.strategy, self.image, self.image_counts, latent=self.latent, candidate=self.candidate)


def select_best_trial(*trials: Trial) -> Trial:
    """Return the trial with the lowest `sort_key`, and the first of equal ones."""
    return min(trials, key=lambda trial: trial.sort_key)


class SearchHistory:
    """The state of one search. Strategies read it, and only the search loop writes it.

    It keeps four trials and a small event for each of the rest, so memory does not grow with the budget.
    """

    baseline: Trial
    last: Trial
    best: Trial  # by estimated counts
    best_checked: Trial | None = None  # among the trials on which verification has run

    def __init__(self, max_passes: int) -> None:
        self.budget = Budget(max_passes)
        self.events: list[ProgressEvent] = []  # the last MAX_THUMBNAILS that were the best so far keep a thumbnail
        self.has_gradient = True  # until the backend or the counter fails to give one

    @property
    def pass_count(self) -> int:
        return int(self.budget.used)

    def is_unreachable(self, target_index: int) -> bool:
        """Return whether all images so far had far too few confident detections of a noun to be verified."""
        target_count = self.baseline.target_counts[target_index]
        shortfall = target_count - self._max_confident_counts[target_index]
        return self.pass_count >= MIN_PASSES_FOR_UNREACHABLE and shortfall > max(10, target_count / 3)

    def sample_normal(self, *shape: int) -> Tensor:
        """Return standard normal values, seeded by the search's seed and `pass_count`."""
        return create_noise(Random(f"{self.baseline.candidate.seed} {self.pass_count}").getrandbits(63), shape)

    def add_trial(self, trial: Trial) -> ProgressEvent:
        """Record `trial`, and return its event with the full-size image."""
        if not self.events:
            self.baseline = self.best = trial
            self._max_confident_counts = [0] * len(trial.target_counts)
        confident_counts = [detections.count_above(HIGH_THRESHOLD) for detections in trial.detections]
        self._max_confident_counts = list(map(max, self._max_confident_counts, confident_counts))
        self.budget.spend(trial.cost)
        self.last = trial
        self.best = select_best_trial(self.best, trial)
        if trial.results:
            self.best_checked = select_best_trial(self.best_checked or trial, trial)
        event = ProgressEvent(
            trial.strategy,
            counts=trial.counts,
            target_counts=trial.target_counts,
            used_budget=self.pass_count,
            total_budget=int(self.budget.limit),
        )
        thumbnail = shrink_image(trial.image, THUMBNAIL_SIZE).cpu() if self.best is trial else None
        self.events.append(replace(event, image=thumbnail))
        thumbnail_indices = [index for index, entry in enumerate(self.events) if entry.image is not None]
        for index in thumbnail_indices[:-MAX_THUMBNAILS]:
            self.events[index] = replace(self.events[index], image=None)
        return replace(event, image=trial.image)
