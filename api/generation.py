"""Generates images, and trains tokens."""

from collections.abc import Collection, Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from .. import demo
from ..core.pipelines import configs
from ..core.pipelines.configs import CountSamplerConfig, TokenSearchConfig, TrainingConfig
from ..core.prompts.parser import parse_prompt
from ..core.prompts.prompt import Prompt
from ..core.sampler_config import SamplerConfig
from . import options
from .models import create_counter_config, get_loader, validate_nouns
from .options import PathInput

if TYPE_CHECKING:
    from ..core.results import PipelineResult, ProgressCallback, ProgressEvent
    from ..core.tokens.token import Token


def generate_image(
    prompt: str | Prompt,
    *,
    model: PathInput = "demo",
    method: str = TokenSearchConfig.method,
    seed: int = 0,
    budget: int | None = None,
    new_seeds: bool = False,
    without: Collection[str] = (),
    token: PathInput | None = None,
    sampler_config: SamplerConfig = options.DEFAULT_SAMPLER_CONFIG,
    detector: str = "auto",
    threshold: float = 0.0,
    clip_count: PathInput | None = None,
    semantic_weight: float = 0.0,
    on_progress: "ProgressCallback | None" = None,
) -> "PipelineResult":
    """Generate an image with the counts in `prompt`. `detector` and `threshold` are as in `count_objects`.

    Args:
        model: demo, demo-base, or an SDXL, SD 1.5 or SD 2 model: a hub id, a diffusers directory or a checkpoint.
        method: "sampler" is Count Sampler. "exact", "reusable", "paper" and "paper-static" search a few-step model for
            a token, which is returned as `token`.
        budget: Renders for "sampler" (default 8), or forward passes for the others (default 150).
        new_seeds: Allows seeds after `seed`, which changes the composition.
        without: The strategies that "sampler" must not use, of "retype", "edit" and "arrange".
        token: A saved token file to start the search from.
        sampler_config: Size, steps, cfg, negative prompt and sampler, where they differ from the model's defaults.
        clip_count: CLIP-Count's checkpoint, to guide the token search with its density map.
        semantic_weight: The weight of IoCo's CLIP penalty in the token search.
    """
    prompt = parse_prompt(prompt) if isinstance(prompt, str) else prompt
    config = options.create_generation_config(
        method, seed=seed, budget=budget, new_seeds=new_seeds, without=without, token=token
    )
    options.resolve_sampler_config(sampler_config, model, is_token_search=isinstance(config, TokenSearchConfig))
    loader = get_loader()
    counter_config = create_counter_config(detector, threshold, model=model, clip_count=clip_count)
    validate_nouns(prompt.subjects, counter_config, model)
    if isinstance(config, CountSamplerConfig):
        from ..core.pipelines.count_sampler import run_count_sampler

        backend = loader.load_backend(str(model), sampler_config, seed=seed, is_count_sampler=True)
        (result,) = run_count_sampler(
            backend, prompt, loader=loader, counter_config=counter_config, config=config, on_progress=on_progress
        )
        return result

    from ..core.model_loader import LossConfig
    from ..core.pipelines.token_search import run_token_search
    from ..core.tokens.file import load_tokens
    from ..core.tokens.token import find_token

    tokens = [find_token(load_tokens(Path(token)).tokens, prompt)] if token else []
    loss_config = LossConfig(counter_config, semantic_weight)
    backend = loader.load_backend(str(model), sampler_config, is_token_search=True)
    return run_token_search(
        backend, prompt, loader=loader, loss_config=loss_config, config=config, tokens=tokens, on_progress=on_progress
    )


def train_tokens(
    prompt: str | Prompt,
    *,
    counts: Sequence[int] = (),
    styles: Sequence[str] = configs.DEFAULT_STYLES,
    nouns: Sequence[str] = (),
    model: PathInput = "demo",
    method: str = TrainingConfig.method,
    seed: int = 0,
    budget: int = TrainingConfig.budget,
    cache_directory: PathInput | None = None,
    sampler_config: SamplerConfig = options.DEFAULT_SAMPLER_CONFIG,
    detector: str = "auto",
    threshold: float = 0.0,
    clip_count: PathInput | None = None,
    semantic_weight: float = 0.0,
    on_progress: "ProgressCallback | None" = None,
) -> "tuple[list[Token], list[ProgressEvent]]":
    """Train tokens that are near their count on any seed (QUOTA). Returns them, and one event per render.

    Args:
        counts: One token is trained for each. The default is the prompt's count.
        styles: Two or more. Each replaces "photo" in "a photo of".
        nouns: To train on, in place of the prompt's.
        method: "quota", or "joint" for all styles at once.
        budget: Renders per token.
        cache_directory: Keeps finished renders until `save_tokens`, so that an interrupted call can resume.
    """
    prompt = parse_prompt(prompt) if isinstance(prompt, str) else prompt
    config = TrainingConfig(prompt, styles=tuple(styles), nouns=tuple(nouns), method=method, budget=budget, seed=seed)
    options.resolve_sampler_config(sampler_config, model, is_token_search=True)

    from ..core.model_loader import LossConfig
    from ..core.pipelines.token_training import run_token_training

    counter_config = create_counter_config(detector, threshold, model=model, clip_count=clip_count)
    get_loader().load_counter(
        counter_config, config.all_nouns, is_demo=model in demo.UNET_DIRECTORIES, in_same_image=False
    )
    loss_config = LossConfig(counter_config, semantic_weight)
    return run_token_training(
        get_loader().load_backend(str(model), sampler_config, is_token_search=True),
        config,
        loader=get_loader(),
        loss_config=loss_config,
        counts=counts,
        cache_directory=Path(cache_directory) if cache_directory else None,
        on_progress=on_progress,
    )
