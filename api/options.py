"""Validates the API's arguments, and converts them to the pipelines' settings. It loads no model."""

from collections.abc import Collection, Sequence
from os import PathLike
from pathlib import Path

from ..core.editing import LAYOUTS
from ..core.errors import InvalidInputError
from ..core.pipelines.configs import TOKEN_METHODS, CountSamplerConfig, EditConfig, TokenSearchConfig
from ..core.prompts.parser import parse_prompt
from ..core.prompts.prompt import Prompt
from ..core.prompts.request import CountRequest, parse_edit_request
from ..core.sampler_config import SamplerConfig
from ..core.validation import MAX_COUNT, MAX_RENDERS, MAX_SEED, parse_color, validate_choice, validate_range

PathInput = str | PathLike[str]
OPTIONAL_STRATEGIES = ("retype", "edit", "arrange")
MASKLESS_LAYOUTS = LAYOUTS[:-1]
DEFAULT_SAMPLER_CONFIG = SamplerConfig()


def get_noun(noun: str, *, has_exemplar: bool) -> str:
    """Return `noun`, which only an exemplar makes optional."""
    if not (noun or has_exemplar):
        raise InvalidInputError(
            "Say what to count: a noun (--noun apples), or an exemplar box around one object (--like X,Y,W,H)."
        )
    return noun or "objects"


def validate_box_labels(box_labels: Sequence[str], *, has_boxes: bool) -> None:
    if isinstance(box_labels, str) or not all(isinstance(label, str) for label in box_labels):
        raise InvalidInputError(f"`box_labels` must be a list with one noun per box, not {box_labels!r:.80}.")
    if len(box_labels) and not has_boxes:
        raise InvalidInputError("`box_labels` names the objects in `boxes`, but `boxes` is None.")


def parse_fix_targets(
    noun: str, count: int | None, prompt_text: str, *, has_model: bool, has_exemplar: bool
) -> tuple[CountRequest, Prompt | None]:
    """Return the target counts of an edit, and the prompt for the model that resamples it."""
    if prompt_text and not has_model:
        raise InvalidInputError("--prompt is for the model that resamples. Add --model, or give --noun instead.")
    if prompt_text and not noun:
        prompt = parse_prompt(prompt_text, count or 0)
        return _get_prompt_request(prompt, count), prompt
    request = parse_edit_request(get_noun(noun, has_exemplar=has_exemplar), count)
    if prompt_text and len(request.nouns) == 1:
        return request, parse_prompt(prompt_text, max(request.target_counts[0], 1), request.nouns[0])
    if has_model and any(request.target_counts):
        return request, parse_prompt(prompt_text or f"a photo of {request}")
    return request, None


def _get_prompt_request(prompt: Prompt, count: int | None) -> CountRequest:
    """Return the targets of `prompt`. `count` overrides the number of a single target, even with 0."""
    request = CountRequest.from_prompt(prompt)
    if count is not None and len(request.nouns) == 1:
        request = CountRequest(request.nouns, (count,))
    elif count is not None and count != sum(request.target_counts):
        raise InvalidInputError(
            f"--count {count} needs one noun, but --prompt has {request}. Add --noun, or remove --count."
        )
    validate_range("The number of objects", sum(request.target_counts), 0, MAX_COUNT)
    return request


def resolve_sampler_config(config: SamplerConfig, model: PathInput, *, is_token_search: bool = False) -> SamplerConfig:
    """Return `config` with the steps and cfg that the name of `model` implies, and validate the result."""
    config = config.resolve_defaults(Path(model).name, is_token_search=is_token_search)
    if is_token_search:
        config.validate_for_tokens()
    return config


def create_generation_config(
    method: str, *, seed: int, budget: int | None, new_seeds: bool, without: Collection[str], token: PathInput | None
) -> CountSamplerConfig | TokenSearchConfig:
    validate_choice("method", method, (*TOKEN_METHODS, "sampler"))
    validate_method_options(method, without=without, token=token)
    if method in TOKEN_METHODS:
        pass_budget = TokenSearchConfig.budget if budget is None else budget
        return TokenSearchConfig(method, seed=seed, budget=pass_budget, allow_new_seeds=new_seeds)
    validate_range("seed", seed, 0, MAX_SEED)
    return CountSamplerConfig(
        budget=CountSamplerConfig.budget if budget is None else budget,
        allow_rewrite="retype" not in without,
        allow_edit="edit" not in without,
        arrange="off" if "arrange" in without else CountSamplerConfig.arrange,
        allow_new_seeds=new_seeds,
    )


def validate_method_options(method: str, *, without: Collection[str], token: PathInput | None) -> None:
    """Reject an option that `method` would ignore."""
    for strategy in without:
        validate_choice("strategy", strategy, OPTIONAL_STRATEGIES)
    if without and method != "sampler":
        raise InvalidInputError(f'--without is for the method "sampler", not "{method}".')
    if token and method not in TOKEN_METHODS:
        raise InvalidInputError(f'The method "{method}" uses no token. Leave out --token, or use the method "exact".')


def is_collage_resampled(model: PathInput, *, strength: float, variation: bool, background_color: str) -> bool:
    """Return whether a model may resample a collage, which lowers its size limit."""
    rgba = parse_color(background_color)
    return bool(model and strength and variation) and (rgba is None or rgba[3] == 1)


def create_arrange_config(prompt: Prompt, *, layout: str, seed: int, budget: int | None, strength: float) -> EditConfig:
    validate_choice("layout", layout, MASKLESS_LAYOUTS)
    validate_range("The number of objects", sum(prompt.counts), 1, MAX_COUNT)
    if budget is not None:
        min_budget = 1 + len([count for count in prompt.counts if count])  # the background, and one render per noun
        validate_range(f"--budget for arranging {prompt}", budget, min_budget, MAX_RENDERS)
    return EditConfig(seed=seed, budget=budget, strength=strength)
