"""The strategies of token search, which change the number, the token, the noise or the seed.

A strategy is a generator of proposals. When it resumes, `history.last` is the trial of its last proposal.
"""

import math
from collections.abc import Callable, Generator, Iterator
from dataclasses import replace
from functools import partial
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.utils import parameters_to_vector

from ..backends.base import Candidate, TokenBackend, create_noise
from ..pipelines.configs import IocoConfig
from ..tokens.token import Slot, create_number_slots, unflatten_vectors
from ..validation import MAX_SEED
from .loss import Loss
from .number_line import NumberLine, estimate_prompt_number
from .trial import Proposal, SearchHistory, Trial, select_best_trial

MAX_TOKEN_PASSES_PER_NOUN = 20  # no token perturbation starts after this many, or after half of the budget
MAX_BRACKETING_PASSES = 5
MAX_NUMBER_BISECTIONS = 6
PERTURBATION_ADJECTIVES = ("scattered", "distant", "nearby", "small", "large")
BLEND_SHARPNESS = 2.0  # inverse softmax temperature: 0 gives the adjectives' mean, and infinity one of them
TOKEN_STEP_SIZE = 0.05  # relative to the token's norm, so that it does not depend on the scale of the embeddings
NOISE_PERTURBATION_ANGLE = 0.15  # angles are in radians
NOISE_STEP_ANGLE = 0.01  # ReNO (arXiv 2406.04312) takes 0.004 with a momentum of 0.9
MAX_NOISE_ANGLE = 0.3  # from the seed's noise, which preserves the composition
MAX_GRADIENT_STEPS = 3
MAX_LINE_SEARCH_PASSES = 4  # along one gradient
MAX_DESCENT_BISECTIONS = 3
CLIP_EMBEDDING_RMS = 0.02  # at initialization. Adam's learning rate is absolute, so larger embeddings scale it up.
CandidatePath = Callable[[float], Candidate]
StepFn = Callable[[Candidate, Tensor, float], Candidate]  # takes a direction and a step size
Subsearch = Generator[Proposal, None, Trial]  # returns its best trial


class PathPoint(NamedTuple):
    position: float
    trial: Trial


def propose_exact(
    backend: TokenBackend, loss: Loss, history: SearchHistory, *, allow_new_seeds: bool
) -> Iterator[Proposal]:
    """The method "exact". It changes the token before the noise, since a token alone needs no custom node."""
    target_indices = range(len(history.baseline.target_counts))
    yield from _search_number_line(backend, history, history.best)
    while history.pass_count < min(MAX_TOKEN_PASSES_PER_NOUN * len(target_indices), history.budget.limit / 2):
        yield perturb_token(backend, history)
        yield from _search_number_line(backend, history, history.last)
    if history.best.absolute_error:  # at the target count, the noise's gradient resolves an ambiguous box sooner
        yield from _descend_gradient(history, loss, history.best, _shift_token, TOKEN_STEP_SIZE)

    while allow_new_seeds:
        yield propose_next_seed(history)
        yield from _search_number_line(backend, history, history.last)
    start = history.best
    while not any(map(history.is_unreachable, target_indices)):  # a small rotation changes only a few objects
        yield from _descend_gradient(history, loss, start, _rotate_noise, NOISE_STEP_ANGLE, differentiate_noise=True)
        yield _perturb_noise(history)
        start = yield from _search_number_line(backend, history, history.last)


def propose_ioco_steps(
    backend: TokenBackend, loss: Loss, history: SearchHistory, config: IocoConfig
) -> Iterator[Proposal]:
    """IoCo's loop as published (Zafar et al., arXiv 2408.11721): Eq. 8 with Adam, starting from the word "some"."""
    baseline = history.baseline.candidate
    slots = create_number_slots(baseline.prompt, config.slot_position)
    vectors = baseline.vectors if config.slot_position == "number" else (backend.embed_text("some"),) * len(slots)
    e_count = [vector.clone() for vector in vectors]
    rms = float(torch.cat(vectors).square().mean().sqrt())
    optimizer = torch.optim.AdamW(e_count, lr=config.learning_rate * max(1, rms / CLIP_EMBEDDING_RMS))
    objective = partial(loss.compute_counting_loss, baseline.prompt, mask_density=False)

    min_loss = math.inf
    stale_iterations = 0
    for _ in range(config.max_iterations):
        candidate = replace(baseline, slots=slots, vectors=tuple(vector.clone() for vector in e_count))
        yield Proposal(candidate, "paper", objective=objective)
        if (gradient := history.last.gradient) is None:
            return
        stale_iterations += 1
        if gradient.objective_value < min_loss:
            min_loss = gradient.objective_value
            stale_iterations = 0
        if stale_iterations >= config.max_stale_iterations:
            return
        for vector, grad in zip(e_count, unflatten_vectors(gradient.vector, e_count), strict=True):
            vector.grad = grad
        optimizer.step()


def _search_number_line(backend: TokenBackend, history: SearchHistory, trial: Trial) -> Subsearch:
    """Search each target's number in turn. Several targets get two rounds, since each number changes every count."""
    target_indices = [index for index, count in enumerate(trial.target_counts) if count]
    for target_index in target_indices * min(len(target_indices), 2):
        trial = yield from _search_number(backend, history, trial, target_index)
    return trial


def _search_number(backend: TokenBackend, history: SearchHistory, start: Trial, target_index: int) -> Subsearch:
    """Step along the number line until the target count is bracketed, and then bisect."""
    number_line = NumberLine(backend)
    target_count = start.target_counts[target_index]
    slot_index = start.candidate.slots.index(Slot("number", target_index))
    vector = number_line.get_slot_vector(start.candidate, target_index)
    last = PathPoint(number_line.find_number(vector[0]), start)
    residual = vector[:1] - number_line.get_vector(last.position)  # the part of row 0 that is off the number line

    def get_candidate(number: float) -> Candidate:
        rows = torch.cat([number_line.get_vector(number) + residual, vector[1:]])
        return start.candidate.with_vector(slot_index, rows)

    bisect = partial(_bisect_bracket, history, get_candidate, target_index=target_index, strategy="number")
    best = start
    step_exponent = 1.0
    for _ in range(MAX_BRACKETING_PASSES):
        last_error = last.trial.get_count_error(target_index)
        number = estimate_prompt_number(last.position, target_count + last_error, target_count, step_exponent)
        if last.trial.has_nan or not last_error or number == last.position:
            break
        yield Proposal(get_candidate(number), "number")
        trial = history.last
        error = trial.get_count_error(target_index)
        if not trial.has_nan and not error:
            return trial
        if not trial.has_nan and error * last_error < 0:
            return (yield from bisect(last, PathPoint(number, trial), max_passes=MAX_NUMBER_BISECTIONS))
        if abs(error) > abs(last_error) / 2:  # longer steps cross a plateau
            step_exponent *= 2
        last = PathPoint(number, trial)
        best = select_best_trial(best, trial)
    return best


def perturb_token(backend: TokenBackend, history: SearchHistory) -> Proposal:
    """Give each number of the best token a second row, a random blend of adjectives, to get another layout.

    A random direction in embedding space only changes the number, which leads back to the same image.
    """
    candidate = history.best.candidate
    number_line = NumberLine(backend)
    adjectives = torch.stack([backend.embed_text(word).mean(0) for word in PERTURBATION_ADJECTIVES])
    logits = BLEND_SHARPNESS * history.sample_normal(len(candidate.prompt.targets), len(adjectives))
    for target_index, blend in enumerate(logits.softmax(1) @ adjectives):
        if candidate.prompt.counts[target_index]:  # the "no" of "no dogs" stays as it is
            rows = torch.stack([number_line.get_slot_vector(candidate, target_index)[0], blend])
            candidate = candidate.with_vector(candidate.slots.index(Slot("number", target_index)), rows)
    return Proposal(candidate, "token")


def _shift_token(candidate: Candidate, direction: Tensor, step_size: float) -> Candidate:
    flat_vectors = parameters_to_vector(candidate.vectors)
    shifted = flat_vectors + step_size * flat_vectors.norm() * direction / direction.norm()
    return replace(candidate, vectors=unflatten_vectors(shifted, candidate.vectors))


def _perturb_noise(history: SearchHistory) -> Proposal:
    """Rotate the best noise in a random direction. It can fix a count that no token does, but must then be saved."""
    candidate = history.best.candidate
    direction = history.sample_normal(*candidate.noise.shape)
    return Proposal(_rotate_noise(candidate, direction, NOISE_PERTURBATION_ANGLE), "noise")


def _rotate_noise(candidate: Candidate, direction: Tensor, angle: float) -> Candidate:
    seed_noise = create_noise(candidate.seed, candidate.noise.shape)
    noise = _rotate_toward(candidate.noise, direction.view_as(seed_noise), min(angle, MAX_NOISE_ANGLE))
    if torch.cosine_similarity(seed_noise.flatten(), noise.flatten(), dim=0) < math.cos(MAX_NOISE_ANGLE):
        noise = _rotate_toward(seed_noise, noise, MAX_NOISE_ANGLE)
    return replace(candidate, noise=noise)


def _rotate_toward(noise: Tensor, direction: Tensor, angle: float) -> Tensor:
    """A rotation preserves the norm, so `noise` stays typical of what the model was trained on."""
    tangent = direction - noise * (direction * noise).sum() / noise.square().sum()
    return math.cos(angle) * noise + math.sin(angle) * tangent * noise.norm() / tangent.norm().clamp(min=1e-30)


def propose_next_seed(history: SearchHistory) -> Proposal:
    """Return the best prompt or token on the seed after the last one, which loses the composition."""
    seed = (history.last.candidate.seed + 1) % (MAX_SEED + 1)
    return Proposal(history.best.candidate.with_seed(seed), "seed")


def _bisect_bracket(
    history: SearchHistory,
    path: CandidatePath,
    start: PathPoint,
    end: PathPoint,
    *,
    target_index: int,
    strategy: str,
    max_passes: int,
) -> Subsearch:
    """Find a zero of the count error, whose signs at `start` and `end` differ. A count mostly changes in steps of 1."""
    best = select_best_trial(start.trial, end.trial)
    for _ in range(max_passes):
        start_error = start.trial.get_count_error(target_index)
        fraction = start_error / (start_error - end.trial.get_count_error(target_index))
        position = start.position + min(max(fraction, 0.25), 0.75) * (end.position - start.position)
        yield Proposal(path(position), strategy)
        trial = history.last
        if trial.has_nan:
            break
        error = trial.get_count_error(target_index)
        if not error:
            return trial
        best = select_best_trial(best, trial)
        if error * start_error < 0:
            end = PathPoint(position, trial)
        else:
            start = PathPoint(position, trial)
    return best


def _search_line(
    history: SearchHistory, path: CandidatePath, start: Trial, step_size: float, strategy: str
) -> Generator[Proposal, None, tuple[float, Trial]]:
    """Return the initial step size for the next line, and the best trial on `path`, which descends from `start`."""
    best = PathPoint(0.0, start)
    for _ in range(MAX_LINE_SEARCH_PASSES):
        yield Proposal(path(step_size), strategy)
        trial = history.last
        point = PathPoint(step_size, trial)
        for index in range(len(trial.counts)):
            if not trial.has_nan and trial.get_count_error(index) * best.trial.get_count_error(index) < 0:
                bisected = yield from _bisect_bracket(
                    history, path, best, point, target_index=index, strategy=strategy, max_passes=MAX_DESCENT_BISECTIONS
                )
                return step_size / 2, select_best_trial(best.trial, bisected)
        if trial.sort_key < best.trial.sort_key:
            best = point
        elif best.position:
            break
        elif trial.has_nan or trial.absolute_error > start.absolute_error or trial.loss > 1.05 * start.loss:
            step_size /= 3
            continue
        step_size *= 2.5
    return best.position or step_size, best.trial


def _descend_gradient(
    history: SearchHistory,
    loss: Loss,
    trial: Trial,
    take_step: StepFn,
    step_size: float,
    *,
    differentiate_noise: bool = False,
) -> Iterator[Proposal]:
    """Alternate one gradient with a line search of forward passes, until a direction does not improve on `trial`."""
    strategy = "noise gradient" if differentiate_noise else "token gradient"
    for _ in range(MAX_GRADIENT_STEPS):
        if not history.has_gradient:
            return
        objective = partial(loss.compute_ranking_loss, trial.candidate.prompt, trial.detection_targets)
        yield Proposal(trial.candidate, strategy, objective=objective, differentiate_noise=differentiate_noise)
        gradient = history.last.gradient
        if gradient is None or not gradient.vector.any():
            return
        direction = -gradient.vector / gradient.vector.abs().max()  # so that its norm cannot underflow
        path = partial(take_step, trial.candidate, direction)
        step_size, best = yield from _search_line(history, path, trial, step_size, strategy)
        if best is trial:
            return
        trial = best
