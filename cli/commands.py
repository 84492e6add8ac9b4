"""The commands. Each calls the Python API, and returns its JSON data and its text."""

from argparse import Namespace
from typing import Any

from ..api import options as api_options
from ..api.editing import arrange_objects
from ..api.generation import generate_image, train_tokens
from ..api.models import get_loader
from ..core.errors import InvalidInputError
from ..core.pipelines.configs import TOKEN_METHODS, EditConfig
from ..core.prompts.lists import parse_counts, parse_list
from ..core.prompts.parser import parse_prompt
from ..core.prompts.prompt import Prompt
from ..core.validation import MAX_THRESHOLD, validate_canvas_size, validate_range
from .arguments import ARRANGE_OPTIONS, get_model_arguments, get_sampler_config
from .count import run_count_command
from .fix import run_fix_command
from .output import CommandOutput, create_output_directory, save_command_result, show_progress


def run_generate_command(options: Namespace) -> CommandOutput:
    options.model = options.model or ("" if options.objects else "demo")
    prompt = parse_prompt(options.prompt, options.count, options.noun)
    arguments = _validate_generate_options(prompt, options)
    data: dict[str, Any] = {"targets": _serialize_targets(prompt), "ignored": prompt.ignored_numbers}
    if options.dry_run:
        return data, prompt.format_summary()

    with create_output_directory(options.out), show_progress() as on_progress:
        arguments["on_progress"] = on_progress
        if options.method == "arrange":
            result = arrange_objects(prompt, **arguments)
        else:
            guidance = {"clip_count": options.clip_count, "semantic_weight": options.semantic_weight}
            result = generate_image(prompt, **guidance, **arguments)
        result_data, text = save_command_result(result, options.out)

    for index, target in enumerate(data["targets"]):
        target["count"] = result.best.counts.counts[index]
        if options.method != "arrange":
            target["plain_count"] = result.baseline.counts.counts[index]
    data |= {"seed": options.seed, "notes": result.notes}
    if params := result.best.params:
        data |= {"seed": params.seed, "prompt": params.text, "moves": result.strategies}
    return data | result_data, text


def _validate_generate_options(prompt: Prompt, options: Namespace) -> dict[str, Any]:
    """Check what --dry-run can check, and return the arguments of the API function for --method."""
    validate_range("threshold", options.threshold, 0, MAX_THRESHOLD)
    arrange_arguments = {name: value for name in ARRANGE_OPTIONS if (value := getattr(options, name)) is not None}
    if options.method == "arrange":
        return _validate_arrange_options(prompt, options, arrange_arguments)
    if arrange_arguments:
        option = ARRANGE_OPTIONS[next(iter(arrange_arguments))]
        raise InvalidInputError(f'{option} is for the method "arrange", not "{options.method}".')
    is_token_search = options.method in TOKEN_METHODS
    api_options.resolve_sampler_config(get_sampler_config(options), options.model, is_token_search=is_token_search)
    arguments = {name: getattr(options, name) for name in ("method", "budget", "new_seeds", "without", "token")}
    api_options.create_generation_config(seed=options.seed, **arguments)
    return arguments | get_model_arguments(options)


def _validate_arrange_options(prompt: Prompt, options: Namespace, arguments: dict[str, Any]) -> dict[str, Any]:
    """`arguments` holds those of ARRANGE_OPTIONS that were given. The size is the canvas's, and not the model's."""
    api_options.validate_method_options(options.method, without=options.without, token=options.token)
    model_arguments = get_model_arguments(Namespace(**vars(options) | {"width": 0, "height": 0}))
    api_options.resolve_sampler_config(model_arguments["sampler_config"], options.model)
    strength = arguments.get("strength", EditConfig.strength)
    layout_arguments = {"layout": options.layout, "budget": options.budget, "strength": strength}
    api_options.create_arrange_config(prompt, seed=options.seed, **layout_arguments)
    is_resampled = api_options.is_collage_resampled(
        options.model,
        strength=strength,
        variation=arguments.get("variation", True),
        background_color=arguments.get("background_color", ""),
    )
    validate_canvas_size(options.width, options.height, is_resampled=is_resampled)
    return arguments | model_arguments | layout_arguments | {"width": options.width, "height": options.height}


def _serialize_targets(prompt: Prompt) -> list[dict[str, Any]]:
    entries = []
    for target in prompt.targets:
        entry: dict[str, Any] = {"noun": target.noun, "target": target.count}
        if len(target.group_counts) > 1:
            entry["groups"] = target.group_counts
        if target.color:
            entry["colour"] = target.color
        entries.append(entry)
    return entries


def run_train_command(options: Namespace) -> CommandOutput:
    prompt = parse_prompt(options.prompt)
    counts = parse_counts(",".join(options.counts))
    arguments = {name: getattr(options, name) for name in ("method", "budget", "clip_count", "semantic_weight")}
    arguments |= {name: parse_list(",".join(getattr(options, name)), name) for name in ("styles", "nouns")}
    arguments |= get_model_arguments(options) | {"cache_directory": options.out / ".resume"}

    from ..api.export import save_tokens
    from ..core.device import gather_shards, get_rank, get_shard

    shards = []
    with show_progress() as on_progress:
        if shard := get_shard(counts or prompt.counts[:1]):
            shards.append(train_tokens(prompt, counts=shard, on_progress=on_progress, **arguments))
    shards = gather_shards(shards)
    if get_rank():
        return {}, ""

    tokens = [token for shard_tokens, _ in shards for token in shard_tokens]
    events = [event for _, shard_events in shards for event in shard_events]
    files = save_tokens(tokens, options.out, name=prompt.nouns[0] if counts else "", events=events)
    results = []
    lines = []
    for token, text in zip(tokens, files.prompts, strict=True):
        results.append({"count": token.prompt.counts[0], "prompt": text, **token.result})
        lines.append(f"{token.format_description()}\n  {text}")
    token_paths = list(map(str, files.token_files))
    data = {"tokens": token_paths, "prompt": files.prompts[0], "chart": str(files.images["chart"]), "results": results}
    return data, "\n".join([*lines, f"Saved {len(token_paths)} files and a chart in {options.out}."])


def run_bench_command(options: Namespace) -> CommandOutput:
    from .bench.commands import run_benchmark

    return run_benchmark(options, get_loader())


COMMANDS = {
    "generate": run_generate_command,
    "count": run_count_command,
    "fix": run_fix_command,
    "train": run_train_command,
    "bench": run_bench_command,
}
