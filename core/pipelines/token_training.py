"""Token training: learns tokens that are right on average over seeds, styles and nouns, and need no search at use.

The method "quota" is QUOTA's dual loop (Sun et al., arXiv 2411.19534).
"""

from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ..backends.base import Candidate, TokenBackend
from ..budget import Budget
from ..errors import InvalidInputError
from ..model_loader import LossConfig, ModelLoader
from ..prompts.prompt import Prompt
from ..results import ProgressCallback, ProgressEvent
from ..search.evaluator import Evaluator
from ..search.loss import Loss, load_loss
from ..search.number_line import NumberLine, estimate_prompt_number
from ..search.render_cache import RenderCache, TensorDict
from ..search.trial import Proposal
from ..tokens.token import Slot, Token, Vectors, create_number_slots, unflatten_vectors
from ..validation import COUNT_SAMPLER_HINT
from .configs import TrainingConfig

# Fractions of the budget. The gradient rounds get the rest.
CALIBRATION_FRACTION = 0.3
VALIDATION_FRACTION = 0.225
TEST_FRACTION = 0.15
CALIBRATION_ROUNDS = 4
CHECKPOINT_COUNT = 3  # to validate: after calibration, after half of the gradient rounds, and after all of them
LEARNING_RATE = 0.05  # per render, relative to the tokens' norm
MAX_WEIGHTED_ERROR = 3  # objects; a larger error does not lengthen the step
META_TRAIN_STYLE_COUNT = 2  # per inner loop, as in the paper
GradientFn = Callable[[Tensor], Tensor]  # of one style's loss, on a new seed at each call


class Sample(NamedTuple):
    prompt: Prompt
    seed: int


def run_token_training(
    backend: TokenBackend,
    config: TrainingConfig,
    *,
    loader: ModelLoader,
    loss_config: LossConfig | None = None,
    counts: Sequence[int] = (),
    cache_directory: Path | None = None,
    on_progress: ProgressCallback | None = None,
) -> tuple[list[Token], list[ProgressEvent]]:
    """Return the trained tokens, and an event for every render.

    Args:
        counts: One token is trained for each, starting from the previous one. Empty selects the prompt's count.
        cache_directory: Keeps finished renders for a resumed run, until `delete_render_caches` gets the tokens.
    """
    loss = load_loss(loader, loss_config, config.all_nouns, is_demo=backend.is_demo, in_same_image=False)
    for noun_index in range(max(1, len(config.nouns))):
        loss.counter.validate_nouns(_get_prompt_variant(config, style_index=0, noun_index=noun_index).subjects)
    prompt = config.prompt
    prompts = [prompt if count == prompt.counts[0] else prompt.with_count(count) for count in counts] or [prompt]
    tokens: list[Token] = []
    events: list[ProgressEvent] = []

    def report_progress(event: ProgressEvent) -> None:
        if on_progress:
            used_budget = len(tokens) * config.budget + event.used_budget
            on_progress(replace(event, used_budget=used_budget, total_budget=len(prompts) * config.budget))

    with backend.load_models(loss.counter, loss.text_matcher):
        cache = _open_render_cache(backend, loss, config, counts, cache_directory) if cache_directory else None
        for prompt in prompts:
            trainer = TokenTrainer(backend, loss, replace(config, prompt=prompt), cache, on_progress=report_progress)
            tokens.append(trainer.train_token(tokens[-1] if tokens else None))
            events += trainer.events
    return tokens, events


def _get_prompt_variant(config: TrainingConfig, *, style_index: int, noun_index: int) -> Prompt:
    """Return the prompt with one of `config.styles` and one of `config.nouns`. The indices wrap around."""
    prompt = config.prompt.with_noun(config.nouns[noun_index % len(config.nouns)]) if config.nouns else config.prompt
    return prompt.with_style(config.styles[style_index % len(config.styles)]) if config.styles else prompt


@torch.no_grad()
def _open_render_cache(
    backend: TokenBackend, loss: Loss, config: TrainingConfig, counts: Sequence[int], directory: Path
) -> RenderCache:
    latent = backend.sample_candidate(Candidate.from_prompt(backend, config.prompt, seed=0))
    signature = {
        "latent": latent.nan_to_num(),
        "image": backend.decode_sample(latent, use_preview_decoder=False).nan_to_num(),
        "preview": backend.decode_sample(latent, use_preview_decoder=True).nan_to_num(),
    }
    settings = repr((config, tuple(counts), backend.sampler_config, loss.get_fingerprint()))
    return RenderCache(directory, settings, signature)


class TokenTrainer:
    """Trains one token."""

    def __init__(
        self,
        backend: TokenBackend,
        loss: Loss,
        config: TrainingConfig,
        cache: RenderCache | None = None,
        *,
        on_progress: ProgressCallback | None = None,
    ) -> None:
        self.backend = backend
        self.loss = loss
        self.config = config
        self.cache = cache
        self.on_progress = on_progress
        self.evaluator = Evaluator(backend, loss.counter)
        self.number_line = NumberLine(backend)
        self.rng = Random(f"{config.seed} {config.prompt.counts}")
        self.number_slots = create_number_slots(config.prompt) if config.train_count_token else ()
        self.slots = (Slot("style"), *self.number_slots) if config.train_style_token else self.number_slots
        self.target_counts = torch.tensor(config.prompt.counts)
        self.budget = Budget(config.budget)  # in renders, including cached ones
        self.pass_count = 0  # forward passes that this run made
        self.events: list[ProgressEvent] = []

    def train_token(self, initial_token: Token | None = None) -> Token:
        """Calibrate on the number line, descend the gradient, select on validation seeds, and measure on test seeds."""
        config = self.config
        validation_set = self._create_samples(max(1, int(VALIDATION_FRACTION * config.budget / CHECKPOINT_COUNT)))
        test_set = self._create_samples(int(TEST_FRACTION * config.budget / 2))
        vectors, numbers = self._get_initial_state(initial_token)
        if numbers:
            vectors = self._calibrate_numbers(vectors, numbers)
        with self.budget.reserve(CHECKPOINT_COUNT * len(validation_set) + 2 * len(test_set)):
            checkpoints = [vectors, *self._descend_gradient(vectors)]
        best = min(checkpoints, key=lambda checkpoint: self._measure_error(checkpoint, validation_set, "validate"))
        return Token(
            prompt=config.prompt,
            slots=self.slots,
            vectors=best,
            widths=self.backend.encoder_widths,
            method=config.method,
            seed=config.seed,
            result=self._measure_result(best, test_set),
            sampler_config=self.backend.sampler_config,
            cache_directory=self.cache.directory if self.cache else None,
        )

    def _get_initial_state(self, initial_token: Token | None) -> tuple[Vectors, list[float]]:
        """Return the initial vectors, and the position on the number line of each number slot."""
        prompt = self.config.prompt
        indices = range(len(self.number_slots))
        if initial_token:
            number_vectors = initial_token.vectors[-len(indices) :]
            positions = [self.number_line.find_number(number_vectors[index]) for index in indices]
            numbers = list(map(estimate_prompt_number, positions, initial_token.prompt.counts, prompt.counts))
            return initial_token.vectors, numbers
        numbers = [prompt.get_written_count(index) for index in indices]
        style_vectors = [self.backend.embed_text("style")] if self.config.train_style_token else []
        return (*style_vectors, *map(self.number_line.get_vector, numbers)), numbers

    def _calibrate_numbers(self, vectors: Vectors, numbers: list[float]) -> Vectors:
        """Robbins-Monro on the number line: adjust each number until the mean count equals its target."""
        number_line = self.number_line
        style_vectors = vectors[: -len(numbers)]
        residuals = [row - number_line.get_vector(number_line.find_number(row)) for row in vectors[-len(numbers) :]]

        def get_vectors(positions: Sequence[float]) -> Vectors:
            pairs = zip(positions, residuals, strict=True)
            return (*style_vectors, *(number_line.get_vector(position) + residual for position, residual in pairs))

        sample_count = int(CALIBRATION_FRACTION * self.config.budget) // CALIBRATION_ROUNDS
        for round_index in range(CALIBRATION_ROUNDS):
            counts = self._measure_counts(get_vectors(numbers), self._create_samples(sample_count), "calibrate").mean(0)
            counts = counts.where(counts.isfinite(), self.target_counts)
            estimate_number = partial(estimate_prompt_number, step_exponent=1.25 / max(1, round_index))
            numbers = list(map(estimate_number, numbers, counts.tolist(), self.config.prompt.counts))
        return get_vectors(numbers)

    def _descend_gradient(self, vectors: Vectors) -> list[Vectors]:
        """Spend the unreserved budget. Return the vectors after half of the rounds and after all of them."""
        style_indices = range(max(len(self.config.styles), 2))
        styles_per_round = min(META_TRAIN_STYLE_COUNT + 1, len(style_indices))
        available_renders = int(self.budget.limit - self.budget.used - self.budget.reserved)
        round_count = available_renders // self.config.gradient_cost // styles_per_round
        apply_update = apply_quota_update if self.config.method == "quota" else apply_joint_update
        phi = parameters_to_vector(vectors)
        initial_rate = LEARNING_RATE * float(phi.norm())
        checkpoints = []
        for round_index in range(round_count):
            round_styles = self.rng.sample(style_indices, styles_per_round)
            held_out, *meta_train = (partial(self._compute_gradient, index, vectors) for index in round_styles)
            phi = apply_update(phi, meta_train, held_out, initial_rate * (1 - round_index / round_count))
            if not self.evaluator.has_gradient:
                break
            if round_index + 1 in (round_count // 2, round_count):
                checkpoints.append(unflatten_vectors(phi, vectors))
        return checkpoints

    def _compute_gradient(self, style_index: int, initial_vectors: Vectors, theta: Tensor) -> Tensor:
        """Return the unit gradient times the capped count error: a detector's gradient has an unreliable norm."""
        sample = self._create_sample(style_index)
        outputs = self._render_sample(unflatten_vectors(theta, initial_vectors), sample, "train")
        grad = outputs.get("grad", torch.zeros_like(theta)).double()
        error = float((outputs["counts"] - self.target_counts).abs().sum())
        return (grad / grad.norm().clamp(min=1e-30)).float() * min(1.0, error / MAX_WEIGHTED_ERROR)

    def _measure_result(self, vectors: Vectors, test_set: Sequence[Sample]) -> dict[str, Any]:
        """Return `Token.result`."""
        mae = self._measure_error(vectors, test_set, "test")
        baseline_mae = self._measure_error(None, test_set, "plain")
        if max(mae, baseline_mae) == torch.inf:
            raise InvalidInputError("The model or the counter gives NaN, so no token can be measured. Try float32.")
        comparison = f"the mean count error is {mae:.1f}; the baseline's is {baseline_mae:.1f}"
        sentences = [f"Over {len(test_set)} unseen seeds {comparison}.", *self.evaluator.notes]
        if mae >= baseline_mae:
            sentences.insert(0, "NO BETTER than the unmodified prompt.")
        if not any(any(event.counts) for event in self.events):
            sentences.append(f"No image showed the objects. {COUNT_SAMPLER_HINT}")
        return {
            "mae": mae,
            "plain_mae": baseline_mae,
            "seeds": len(test_set),
            "renders": len(self.events),
            "passes": self.pass_count,
            "summary": " ".join(sentences),
        }

    def _measure_error(self, vectors: Vectors | None, samples: Sequence[Sample], stage: str) -> float:
        """Return the mean absolute count error, or infinity if every render has NaN."""
        counts = self._measure_counts(vectors, samples, stage)
        return float((counts - self.target_counts).abs().sum(1).mean().nan_to_num(torch.inf))

    def _measure_counts(self, vectors: Vectors | None, samples: Sequence[Sample], stage: str) -> Tensor:
        """Return the counts [renders, targets], without the renders that have NaN."""
        outputs = [self._render_sample(vectors, sample, stage) for sample in samples]
        counts = torch.stack([output["counts"] for output in outputs]).float()
        return counts[[not output["has_nan"] for output in outputs]]

    def _create_samples(self, sample_count: int) -> list[Sample]:
        """Return samples on new seeds, with the styles in turn."""
        first_style_index = self.rng.randrange(2**16)
        return [self._create_sample(first_style_index + offset) for offset in range(sample_count)]

    def _create_sample(self, style_index: int) -> Sample:
        prompt = _get_prompt_variant(self.config, style_index=style_index, noun_index=self.rng.randrange(2**16))
        return Sample(prompt, self.rng.randrange(2**62))

    def _render_sample(self, vectors: Vectors | None, sample: Sample, stage: str) -> TensorDict:
        """Return `counts`, `has_nan` and, in the stage "train", `grad`. `vectors` of None renders the baseline."""
        key = repr((stage, sample.prompt.text, sample.seed, vectors and parameters_to_vector(vectors).tolist()))
        outputs = self.cache.read_entry(key) if self.cache else {}
        image = None
        if not outputs:
            candidate = Candidate.from_prompt(self.backend, sample.prompt, sample.seed)
            if vectors:
                candidate = replace(candidate, slots=self.slots, vectors=vectors)
            objective = partial(self.loss.compute_counting_loss, sample.prompt) if stage == "train" else None
            proposal = Proposal(candidate, stage, always_verify=stage in ("test", "plain"), objective=objective)
            trial = self.evaluator.evaluate_proposal(proposal)
            self.pass_count += trial.cost
            image = trial.image
            outputs = {"counts": torch.tensor(trial.counts), "has_nan": torch.tensor(trial.has_nan)}
            if trial.gradient:
                outputs["grad"] = trial.gradient.vector
            if self.cache and (trial.gradient or not objective):  # a resumed run must detect a missing gradient again
                self.cache.write_entry(key, outputs)
        self.budget.spend(1)
        event = ProgressEvent(
            stage,
            counts=tuple(outputs["counts"].tolist()),
            target_counts=sample.prompt.counts,
            used_budget=int(self.budget.used),
            total_budget=self.config.budget,
        )
        self.events.append(event)
        if self.on_progress:
            self.on_progress(replace(event, image=image))
        return outputs


def apply_quota_update(phi: Tensor, meta_train: Sequence[GradientFn], held_out: GradientFn, rate: float) -> Tensor:
    """Eq. 5 and 6 to first order: adapt on the meta-train styles, then correct the result on the held-out style.

    As in the authors' code, the adapted tokens are kept. No graph outlives its render, so memory is constant.
    """
    theta = phi - rate * sum(get_gradient(phi) for get_gradient in meta_train)  # Eq. 10
    return theta - rate * held_out(theta)  # Eq. 12


def apply_joint_update(phi: Tensor, meta_train: Sequence[GradientFn], held_out: GradientFn, rate: float) -> Tensor:
    """Joint training at QUOTA's cost: the same renders, all at `phi`."""
    return phi - rate * sum(get_gradient(phi) for get_gradient in [*meta_train, held_out])
