"""`bench counts`: every method on the same cases with the same budget, scored by an independent evaluator.

The baselines are what a user can do without a token. They run in the loop of "exact", with its counter and budget.
"""

import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import partial
from typing import TYPE_CHECKING, Any, cast

import torch
from PIL import Image
from torch import Tensor
from torchvision.ops import box_iou
from tqdm import tqdm

from ...core.backends.base import Candidate, TokenBackend
from ...core.device import gather_shards, get_rank, get_shard
from ...core.editing.compositing import Canvas
from ...core.errors import InvalidInputError
from ...core.file_io import write_atomic
from ...core.image_io.tensors import encode_png
from ...core.pipelines.arrange import run_arrange
from ...core.pipelines.configs import TOKEN_METHODS, EditConfig, IocoConfig, TokenSearchConfig
from ...core.pipelines.count_sampler import run_count_sampler
from ...core.pipelines.token_search import run_search_loop, run_token_search
from ...core.prompts.request import CountRequest
from ...core.reporting import format_counts, format_headline
from ...core.results import PipelineResult
from ...core.search.evaluator import Evaluator
from ...core.search.number_line import propose_prompt_numbers
from ...core.search.strategies import propose_next_seed
from ...core.search.trial import Proposal, SearchHistory
from ...core.validation import MAX_BUDGET, validate_range
from ...core.visualization import draw_caption, draw_chart, draw_grid
from ...counters.types import ObjectCounter
from . import harness
from .datasets import Case, create_suite, read_cases
from .harness import BenchmarkContext, Record, compute_absolute_error, compute_mean

if TYPE_CHECKING:
    from ...core.backends.diffusers_backend import DiffusersBackend

CONTACT_SHEET_CASES = 10
THUMBNAIL_SIZE = 192


def run_counts_benchmark(context: BenchmarkContext) -> Record:
    options = context.options
    validate_range("--paper-rate", options.paper_rate, 0, 10)
    validate_range("--budget", options.budget, 1, MAX_BUDGET)
    if options.prompts:
        cases = read_cases(options.prompts, context.get_case_count(), options.seed)
    else:
        suite_name = options.suite or ("demo" if context.is_demo else "coco")
        cases = create_suite(suite_name, context.get_case_count(), options.seed)
    methods = list(dict.fromkeys(options.methods))
    noun_groups = [case.prompt.subjects for case in cases]
    context.validate_evaluator(noun_groups)
    text_matcher = None
    if not context.is_demo:
        with suppress(InvalidInputError):
            text_matcher = context.loader.load_text_matcher()
    settings = (options.budget, options.paper_rate, options.paper_place, "sampler" in methods, text_matcher is None)
    directory = context.create_record_directory(context.get_fingerprint(noun_groups), cases, settings)
    _run_method(context, context.backend, cases[0], "plain")  # so that no method is charged for loading and warm-up

    def measure_case(index: int, method: str) -> Record:
        prompt = cases[index].prompt
        baseline_record = None if method == "plain" else get_record(index, "plain")
        backend = context.load_sampler_backend(cases[index].seed) if method == "sampler" else context.backend
        start_time = time.perf_counter()
        result = _run_method(context, backend, cases[index], method)
        seconds = time.perf_counter() - start_time
        best = result.best
        evaluation = context.evaluator.evaluate_image(best.image, prompt.subjects)
        baseline_boxes = torch.tensor(baseline_record["boxes"]).view(-1, 4) if baseline_record else evaluation.boxes
        return {
            "method": method,
            "prompt": prompt.text,
            "wanted": prompt.counts,
            "counts": evaluation.counts,
            "flaw": evaluation.artifact,
            "verified": result.verified,
            "move": best.strategy,
            "noise_moved": best.candidate is not None and best.candidate.has_modified_noise,
            "boxes": evaluation.boxes.tolist(),
            "in_place": compute_box_match_fraction(baseline_boxes, evaluation.boxes),
            "passes": result.cost,
            "denoiser_calls": result.denoiser_calls,
            "seconds": seconds,
            "clip_s": float(text_matcher.compute_clip_score(best.image, prompt.text)) if text_matcher else None,
            "picture": harness.encode_thumbnail(best.image, THUMBNAIL_SIZE) if index < CONTACT_SHEET_CASES else None,
        }

    def get_record(index: int, method: str) -> Record:
        return harness.load_record(directory / f"{index}_{method}.json", partial(measure_case, index, method))

    indices = tqdm(get_shard(range(len(cases))), unit="case", disable=None)
    records = gather_shards([get_record(index, method) for index in indices for method in methods])
    records_by_method = {method: [record for record in records if record["method"] == method] for method in methods}
    chart_path = directory / "error_by_count.png"
    contact_sheet_path = directory / "contact_sheet.png"
    if get_rank() == 0:
        write_atomic(contact_sheet_path, encode_png(_draw_contact_sheet(records_by_method)))
        write_atomic(chart_path, encode_png(_draw_error_chart(records_by_method)))
    return {
        "model": options.model,
        "cases": len(cases),
        "rows": [_summarize_method(method, records_by_method[method]) for method in methods],
        "chart": str(chart_path),
        "contact_sheet": str(contact_sheet_path),
    }


def _run_method(context: BenchmarkContext, backend: "DiffusersBackend", case: Case, method: str) -> PipelineResult:
    options = context.options
    prompt = case.prompt
    loader = context.loader
    if method == "sampler":
        return run_count_sampler(backend, prompt, loader=loader, counter_config=context.loss_config.counter)[0]
    if method == "arrange":
        return run_arrange(
            CountRequest.from_prompt(prompt),
            loader=loader,
            counter_config=context.loss_config.counter,
            backend=backend,
            prompt=prompt,
            canvas=Canvas(backend.sampler_config.width, backend.sampler_config.height),
            config=EditConfig(seed=case.seed),
        )
    if method not in TOKEN_METHODS:
        baseline_backend = create_baseline_backend(backend, use_scheduler="sampler" in options.methods)
        return run_baseline(method, baseline_backend, context.load_counter(prompt.subjects), case, options.budget)
    ioco = IocoConfig(learning_rate=options.paper_rate, slot_position=options.paper_place)
    config = TokenSearchConfig(method, seed=case.seed, budget=options.budget, ioco=ioco)
    result = run_token_search(backend, prompt, loader=loader, loss_config=context.loss_config, config=config)
    if method != "exact" and len(result.events) == result.cost > 1:  # no pass had a gradient
        raise InvalidInputError(f'The method "{method}" cannot run on this model. {" ".join(result.notes)}')
    return result


class SchedulerBackend:
    """A TokenBackend with no gradient, which samples as the method "sampler" does."""

    def __init__(self, backend: "DiffusersBackend") -> None:
        self.backend = backend

    def __getattr__(self, name: str) -> Any:
        return getattr(self.backend, name)

    def sample_candidate(self, candidate: Candidate) -> Tensor | None:
        return self.backend.run_scheduler(self.backend.get_conditioning(candidate), candidate.seed)


def create_baseline_backend(backend: "DiffusersBackend", *, use_scheduler: bool = False) -> TokenBackend:
    """Return a backend that samples as the token methods do if the settings allow it, or else as "sampler" does."""
    if backend.uses_token_schedule and not use_scheduler:
        return backend
    return cast(TokenBackend, SchedulerBackend(backend))


def run_baseline(method: str, backend: TokenBackend, counter: ObjectCounter, case: Case, budget: int) -> PipelineResult:
    """Run "plain", "retype" or "best-seed"."""
    history = SearchHistory(budget)

    def propose_candidates() -> Iterator[Proposal]:
        yield Proposal(Candidate.from_prompt(backend, case.prompt, case.seed), "plain", always_verify=True)
        if method == "retype":
            yield from _propose_integers(backend, history)
        while method == "best-seed":
            yield propose_next_seed(history)

    start_time = time.perf_counter()
    best = run_search_loop(Evaluator(backend, counter), history, propose_candidates())
    steps = backend.steps if isinstance(backend, SchedulerBackend) else backend.sampler_config.steps
    return PipelineResult(
        history.baseline.to_attempt(),
        best.to_attempt(),
        summary=format_headline(best.image_counts),
        notes=(),
        cost=history.pass_count,
        seconds=time.perf_counter() - start_time,
        denoiser_calls=history.pass_count * steps,
    )


def _propose_integers(backend: TokenBackend, history: SearchHistory) -> Iterator[Proposal]:
    """Rewrite the prompt's numbers: first to the estimate from the best image so far, and then to its neighbors."""
    baseline = history.baseline.candidate
    best_numbers = baseline.prompt.counts
    tried_numbers = {best_numbers}
    while True:
        count_errors = [history.best.get_count_error(index) for index in range(len(best_numbers))]
        choices = propose_prompt_numbers(best_numbers, history.best.counts, baseline.prompt.counts, count_errors)
        numbers = next((choice for choice in choices if choice not in tried_numbers), None)
        if numbers is None:
            return
        tried_numbers.add(numbers)
        vectors = tuple(backend.embed_text(str(number)) for number in numbers)
        yield Proposal(replace(baseline, vectors=vectors), "retype")
        if history.best is history.last:
            best_numbers = numbers


def compute_box_match_fraction(boxes_before: Tensor, boxes_after: Tensor) -> float | None:
    """Return the fraction of the shorter list of boxes that has an IoU of 0.5 or more with a box of the other."""
    shorter, longer = sorted((boxes_before, boxes_after), key=len)
    return float((box_iou(shorter, longer).amax(1) >= 0.5).float().mean()) if len(shorter) else None


def _get_error(record: Record) -> int:
    return compute_absolute_error(record["counts"], record["wanted"])


def _is_success(record: Record) -> bool:
    return _get_error(record) == 0 and not record["flaw"]


def _summarize_method(method: str, records: Sequence[Record]) -> Record:
    errors = list(map(_get_error, records))
    successes = list(filter(_is_success, records))
    verified = [record for record in records if record["verified"]]
    mean_keys = ("in_place", "passes", "denoiser_calls", "seconds", "clip_s", "noise_moved")
    return {
        "method": method,
        "exact": compute_mean(map(_is_success, records)),
        "right_count": compute_mean(error == 0 for error in errors),
        "clean": compute_mean(not record["flaw"] for record in records),
        "exact_13_to_25": compute_mean(_is_success(record) for record in records if 13 <= sum(record["wanted"]) <= 25),
        "within_one": compute_mean(error <= 1 for error in errors),
        **harness.summarize_errors(errors),
        "verified": compute_mean(record["verified"] for record in records),
        "false_verified": compute_mean(not _is_success(record) for record in verified) or 0.0,
        "verified_miscounted": compute_mean(_get_error(record) > 0 for record in verified) or 0.0,
        **{key: compute_mean(record[key] for record in records if record[key] is not None) for key in mean_keys},
        "hits_needing_noise": compute_mean(record["noise_moved"] for record in successes),
        "hits_by_stage": dict(Counter(record["move"] for record in successes)),
    }


def _draw_error_chart(records_by_method: dict[str, list[Record]]) -> Image.Image:
    series = {}
    for method, records in records_by_method.items():
        totals = sorted({sum(record["wanted"]) for record in records})
        groups = [[record for record in records if sum(record["wanted"]) == total] for total in totals]
        series[method] = (totals, [compute_mean(map(_get_error, group)) or 0 for group in groups])
    return draw_chart(series, x_label="target count", y_label="mean absolute error", size=(720, 380))


def _draw_contact_sheet(records_by_method: dict[str, list[Record]]) -> Image.Image:
    columns = []
    for method, records in records_by_method.items():
        columns.append([draw_caption(method, THUMBNAIL_SIZE, font_size=14)])
        for record in records[:CONTACT_SHEET_CASES]:
            caption = f"{format_counts(record['counts'])} of {format_counts(record['wanted'])} {record['flaw']}"
            columns[-1].append(harness.draw_tile(record, caption, _is_success(record)))
    return draw_grid(list(zip(*columns, strict=True)))
