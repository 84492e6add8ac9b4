"""Token search: finds the embedding, and if necessary the noise, that gives one prompt its count on one seed."""

import time
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace

from ..backends.base import Candidate, TokenBackend
from ..errors import InvalidInputError
from ..model_loader import LossConfig, ModelLoader
from ..prompts.prompt import Prompt
from ..reporting import format_counts, format_headline
from ..results import PipelineResult, ProgressCallback
from ..search.evaluator import Evaluator
from ..search.loss import Loss, load_loss
from ..search.reporting import format_reproduction_note, get_search_advice
from ..search.strategies import propose_exact, propose_ioco_steps
from ..search.trial import GRADIENT_COST, Proposal, SearchHistory, Trial, select_best_trial
from ..tokens.token import Token, create_number_slots, find_compatible_token
from .configs import TokenSearchConfig, TrainingConfig
from .token_training import TokenTrainer

REFINEMENT_PASSES = 20


def run_token_search(
    backend: TokenBackend,
    prompt: Prompt,
    *,
    loader: ModelLoader,
    loss_config: LossConfig | None = None,
    config: TokenSearchConfig = TokenSearchConfig(),
    tokens: Sequence[Token] = (),
    on_progress: ProgressCallback | None = None,
) -> PipelineResult:
    """Return the best image and its token. Its count is never worse than that of the unmodified prompt.

    Args:
        tokens: A saved set. The search starts from the member for the counts of `prompt`.
    """
    loss = load_loss(loader, loss_config, prompt.subjects, is_demo=backend.is_demo)
    is_ioco = config.method in ("paper", "paper-static")
    token = find_compatible_token(tokens, prompt, backend.encoder_widths) if tokens else None
    if token and is_ioco:
        raise InvalidInputError(f'Method "{config.method}" starts from the word "some". Use "exact" with a token.')
    with backend.load_models(loss.counter, loss.text_matcher):
        start_time = time.perf_counter()
        trained_token = None
        if config.method == "reusable":
            token = trained_token = _train_reusable_token(backend, loss, prompt, config, token, on_progress)
        evaluator = Evaluator(backend, loss.counter, use_preview_decoder=not is_ioco)
        history = SearchHistory(config.budget)
        best = run_search_loop(
            evaluator,
            history,
            _propose_candidates(backend, loss, history, prompt, config, token),
            refinement_passes=0 if is_ioco else REFINEMENT_PASSES,
            on_progress=None if trained_token else on_progress,
        )
        seconds = time.perf_counter() - start_time

    notes = evaluator.notes
    if trained_token and best.candidate is history.baseline.candidate:
        notes.append("On this seed the token does not improve on the baseline, so the image is made without it.")
    pass_count = history.pass_count + (trained_token.result["passes"] if trained_token else 0)
    baseline_counts = format_counts(history.baseline.counts)
    lines = [
        format_headline(best.image_counts),
        f"The unmodified prompt gave {baseline_counts}. Passes: {pass_count}, in {seconds:.1f} s.",
        trained_token.result["summary"] if trained_token else format_reproduction_note(best.candidate),
        *prompt.get_caveats(),
        *notes,
    ]
    if not best.image_counts.verified:
        lines.append(get_search_advice(best, history, config))
    baseline = history.baseline.to_attempt()
    return PipelineResult(
        baseline=baseline,
        best=baseline if best is history.baseline else best.to_attempt(),
        summary="\n".join(lines),
        notes=notes,
        cost=pass_count,
        seconds=seconds,
        denoiser_calls=pass_count * backend.sampler_config.steps,
        token=trained_token or _create_token(backend, best, history.baseline, config.method),
        events=history.events,
    )


def _train_reusable_token(
    backend: TokenBackend,
    loss: Loss,
    prompt: Prompt,
    config: TokenSearchConfig,
    initial_token: Token | None,
    on_progress: ProgressCallback | None,
) -> Token:
    """Train on other seeds. Two passes of the budget remain, to render `config.seed` with and without the token."""
    training_config = TrainingConfig(
        prompt,
        styles=(),
        method="reusable",
        budget=config.budget - 2,
        seed=config.seed,
        gradient_cost=GRADIENT_COST,
        train_style_token=False,
    )
    has_trainable_shape = (
        initial_token is not None
        and initial_token.slots == create_number_slots(prompt)
        and all(len(vector) == 1 for vector in initial_token.vectors)
    )
    trainer = TokenTrainer(backend, loss, training_config, on_progress=on_progress)
    return trainer.train_token(initial_token if has_trainable_shape else None)


def _propose_candidates(
    backend: TokenBackend,
    loss: Loss,
    history: SearchHistory,
    prompt: Prompt,
    config: TokenSearchConfig,
    token: Token | None,
) -> Iterator[Proposal]:
    """Yield the unmodified prompt, then `token`, and then the proposals of `config.method`."""
    baseline = Candidate.from_prompt(backend, prompt, config.seed)
    yield Proposal(baseline, "plain", always_verify=True)
    if token:
        yield Proposal(baseline.with_token(token), "token", always_verify=True)
    if config.method == "exact":
        yield from propose_exact(backend, loss, history, allow_new_seeds=config.allow_new_seeds)
    elif config.method == "paper":
        yield from propose_ioco_steps(backend, loss, history, config.ioco)
    elif config.method == "paper-static":
        yield from propose_ioco_steps(backend, replace(loss, use_dynamic_scale=False), history, config.ioco)


def run_search_loop(
    evaluator: Evaluator,
    history: SearchHistory,
    proposals: Iterable[Proposal],
    *,
    refinement_passes: int = REFINEMENT_PASSES,
    on_progress: ProgressCallback | None = None,
) -> Trial:
    """Evaluate `proposals` until a count is verified or the budget ends. Return the best trial, with its `results`.

    The first image to pass verification often does so narrowly. Unless it is unambiguous or `always_verify` is set,
    the search continues until `refinement_passes` passes bring no better one.
    """
    for proposal in proposals:
        if not history.budget.can_spend(proposal.cost):
            break
        trial = evaluator.evaluate_proposal(proposal)
        if _should_verify(trial):
            trial = evaluator.verify_trial(trial)
        event = history.add_trial(trial)
        history.has_gradient = evaluator.has_gradient
        if on_progress:
            on_progress(event)
        if trial.is_accepted and (trial.is_unambiguous or proposal.always_verify):
            break
        if trial.is_accepted and trial is history.best:  # withhold all of the budget but the refinement passes
            history.budget.reserved = max(0, history.budget.limit - history.pass_count - refinement_passes)
    best = history.best if history.best.results else evaluator.verify_trial(history.best)
    return select_best_trial(history.best_checked or best, best)


def _should_verify(trial: Trial) -> bool:
    """Return whether `trial` has a stable count on target, or is crowded, where a single pass counts far too few."""
    if trial.results:
        return False
    is_on_target = trial.target_counts in (trial.counts, trial.detection_counts)
    is_stable = is_on_target and all(detections.is_stable for detections in trial.detections)
    return is_stable or any(detections.is_crowded for detections in trial.detections)


def _create_token(backend: TokenBackend, best: Trial, baseline: Trial, method: str) -> Token:
    candidate = best.candidate
    return Token(
        prompt=candidate.prompt,
        slots=candidate.slots,
        vectors=candidate.vectors,
        widths=backend.encoder_widths,
        method=method,
        seed=candidate.seed,
        result={
            "counts": list(best.counts),
            "plain_counts": list(baseline.counts),
            "verified": best.image_counts.verified,
            "summary": f"{format_headline(best.image_counts)} {format_reproduction_note(candidate)}",
        },
        noise=candidate.noise if candidate.has_modified_noise else None,
        sampler_config=backend.sampler_config,
    )
