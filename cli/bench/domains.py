"""`bench domains`: QUANT-Bench's leave-one-style-out protocol. Tokens are used as saved, with no search."""

import time
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from random import Random
from statistics import fmean, stdev

from ...core.backends.base import Candidate
from ...core.errors import InvalidInputError
from ...core.pipelines.configs import DEFAULT_STYLES, TokenSearchConfig, TrainingConfig
from ...core.pipelines.token_search import run_token_search
from ...core.pipelines.token_training import run_token_training
from ...core.tokens.token import Token
from .datasets import COCO_CLASSES, SUITE_COUNTS, Case, create_template_prompt
from .harness import BenchmarkContext, Record, compute_absolute_error, compute_mean, load_records, summarize_errors

DOMAIN_METHODS = ("plain", "photo-token", "joint", "count-only", "style-only", "quota")
DEFAULT_CASE_COUNT = 24
# Each training noun, with the unseen nouns of its group. The second table is the paper's.
DEMO_NOUN_GROUPS = {"apples": ("oranges", "bananas"), "cats": ("dogs", "birds"), "cups": ("cars",)}
QUOTA_NOUN_GROUPS = {
    "apples": ("tomatoes", "oranges", "strawberries"),
    "birds": ("crows", "pigeons", "seagulls"),
    "sheep": ("zebras", "horses", "cows"),
}
PROMPT_SUFFIXES = (
    " on a wooden table, soft morning light",
    ", highly detailed, 8k",
    " in the open air, wide shot, muted colours",
)
HELD_OUT_SEED_COUNT = 8
OTHER_SEED_COUNT = 4  # for each other test


@dataclass(frozen=True)
class DomainCase:
    held_out_style: str
    count: int
    noun: str
    tests: dict[str, list[Case]]


def run_domains_benchmark(context: BenchmarkContext) -> Record:
    cases = _create_cases(context)
    noun_groups = [test.prompt.nouns for case in cases for tests in case.tests.values() for test in tests]
    context.validate_evaluator(noun_groups)
    directory = context.create_record_directory(context.get_fingerprint(noun_groups), cases, context.options.seed)
    jobs = [
        (directory / f"{index}_{method}.json", partial(_measure_case, context, case, method))
        for index, case in enumerate(cases)
        for method in DOMAIN_METHODS
    ]
    records = load_records(jobs, unit="token")
    by_method = {method: [record for record in records if record["method"] == method] for method in DOMAIN_METHODS}
    rows = [_summarize_method(method, by_method[method], by_method[TrainingConfig.method]) for method in DOMAIN_METHODS]
    return {"model": context.options.model, "cases": len(cases), "rows": rows}


def _can_evaluate(context: BenchmarkContext, noun: str) -> bool:
    try:
        context.evaluator.validate_nouns([noun])
    except InvalidInputError:
        return False
    return True


def _create_cases(context: BenchmarkContext) -> list[DomainCase]:
    """Cycle the styles and spread the counts over 1 to 25. Unseen nouns that the evaluator lacks are left out."""
    rng = Random(context.options.seed)
    case_count = context.get_case_count() or DEFAULT_CASE_COUNT
    all_groups = DEMO_NOUN_GROUPS if context.is_demo else QUOTA_NOUN_GROUPS
    groups = {key: [noun for noun in nouns if _can_evaluate(context, noun)] for key, nouns in all_groups.items()}
    training_nouns = list(groups if context.is_demo else dict.fromkeys([*groups, *COCO_CLASSES]))
    cases = []
    for index in range(case_count):
        style = DEFAULT_STYLES[index % len(DEFAULT_STYLES)]
        count = SUITE_COUNTS[int((index + 0.5) * len(SUITE_COUNTS) / case_count)]
        noun = training_nouns[index % len(training_nouns)]
        in_group = groups.get(noun, [])
        out_of_group = [other for key, nouns in groups.items() if noun not in (key, *nouns) for other in nouns]
        create_prompt = partial(create_template_prompt, style, count)
        prompts = {
            "held_out": [create_prompt(noun)] * HELD_OUT_SEED_COUNT,
            "in_group": [create_prompt(rng.choice(in_group)) for _ in range(OTHER_SEED_COUNT) if in_group],
            "out_of_group": [create_prompt(rng.choice(out_of_group)) for _ in range(OTHER_SEED_COUNT) if out_of_group],
            "longer": [create_prompt(noun, rng.choice(PROMPT_SUFFIXES)) for _ in range(OTHER_SEED_COUNT)],
        }
        tests = {name: [Case(prompt, rng.randrange(2**32)) for prompt in prompts[name]] for name in prompts}
        cases.append(DomainCase(style, count, noun, tests))
    return cases


def _train_token(context: BenchmarkContext, case: DomainCase, method: str) -> Token:
    is_photo_only = method == "photo-token"
    config = TrainingConfig(
        create_template_prompt("photo", case.count, case.noun),
        styles=() if is_photo_only else [style for style in DEFAULT_STYLES if style != case.held_out_style],
        method={"photo-token": "reusable", "joint": "joint"}.get(method, "quota"),
        seed=context.options.seed,
        train_count_token=method != "style-only",
        train_style_token=method != "count-only" and not is_photo_only,
    )
    tokens, _ = run_token_training(context.backend, config, loader=context.loader, loss_config=context.loss_config)
    return tokens[0]


def _measure_case(context: BenchmarkContext, case: DomainCase, method: str) -> Record:
    backend = context.backend
    start_time = time.perf_counter()
    token = None if method == "plain" else _train_token(context, case, method)
    seconds = time.perf_counter() - start_time

    def measure_error(test: Case) -> int:
        candidate = Candidate.from_prompt(backend, test.prompt, test.seed)
        image = backend.decode_sample(backend.sample_candidate(candidate.with_token(token) if token else candidate))
        counts = context.evaluator.evaluate_image(image, test.prompt.nouns).counts
        return compute_absolute_error(counts, test.prompt.counts)

    def count_search_renders(test: Case) -> int:
        search = partial(run_token_search, backend, test.prompt, loader=context.loader, loss_config=context.loss_config)
        return len(search(config=TokenSearchConfig(seed=test.seed), tokens=[token] if token else []).events)

    # The exact search is measured without a token, and from the default method's token.
    search_tests = case.tests["held_out"][:OTHER_SEED_COUNT] if method in ("plain", TrainingConfig.method) else []
    return {
        "method": method,
        "style": case.held_out_style,
        "seconds": seconds,
        "renders": token.result["renders"] if token else 0,
        **{name: list(map(measure_error, tests)) for name, tests in case.tests.items()},
        "search": list(map(count_search_renders, search_tests)),
    }


def _summarize_method(method: str, records: Sequence[Record], default_records: Sequence[Record]) -> Record:
    """`default_records` are the default training method's, for the same cases."""
    pairs = zip(records, default_records, strict=True)
    deltas = [fmean(record["held_out"]) - fmean(default["held_out"]) for record, default in pairs]

    def pool_values(*keys: str, styles: Sequence[str] = DEFAULT_STYLES) -> list[int]:
        return [value for record in records if record["style"] in styles for key in keys for value in record[key]]

    return {
        "method": method,
        **summarize_errors(pool_values("held_out")),
        "behind_default": compute_mean(deltas),
        "standard_error": round(stdev(deltas) / len(deltas) ** 0.5, 4) if len(deltas) > 1 else None,
        "mae_without_photo": compute_mean(pool_values("held_out", styles=DEFAULT_STYLES[1:])),
        "unseen_noun_mae": compute_mean(pool_values("in_group", "out_of_group")),
        "in_group_mae": compute_mean(pool_values("in_group")),
        "out_of_group_mae": compute_mean(pool_values("out_of_group")),
        "longer_prompt_mae": compute_mean(pool_values("longer")),
        "renders": compute_mean(record["renders"] for record in records),
        "seconds": compute_mean(record["seconds"] for record in records),
        "search_renders": compute_mean(pool_values("search")),
        "mae_by_style": {style: compute_mean(pool_values("held_out", styles=[style])) for style in DEFAULT_STYLES},
    }
