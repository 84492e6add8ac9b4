"""The name and defaults of a ComfyUI MODEL."""

from pathlib import Path
from typing import Any

import comfy.samplers
from comfy import latent_formats

from .... import demo
from ...errors import InvalidInputError
from ...sampler_config import STABLE_DIFFUSION_FAMILY, SamplerConfig
from .families import get_native_resolution

DEMO_NAME_OPTION = "count_token_model"  # the model option that holds a demo model's name


def is_demo_model(model: Any) -> bool:
    return DEMO_NAME_OPTION in model.model_options


def get_model_name(model: Any) -> str:
    """Return the name of the demo or of the checkpoint file, or "" if the loader did not record it."""
    _, loader_arguments, *_ = model.cached_patcher_init or (None, [""])
    return model.model_options.get(DEMO_NAME_OPTION) or Path(str(loader_arguments[0])).name


def resolve_sampler_config(model: Any, config: SamplerConfig, *, is_token_search: bool = False) -> SamplerConfig:
    """Return `config` with the defaults of MODEL."""
    latent_format = type(model.model.latent_format)
    config_class = type(model.model.model_config)
    is_stable_diffusion = latent_format in (latent_formats.SD15, latent_formats.SDXL)
    return config.resolve_defaults(
        get_model_name(model),
        family=STABLE_DIFFUSION_FAMILY if is_stable_diffusion else config_class.__name__,
        native_resolution=get_native_resolution(config_class),
        is_token_search=is_token_search,
    )


def _is_other_model(expected_name: str, actual_name: str) -> bool:
    """Return whether two names are known to differ. A hub repository's name cannot be compared with a file's."""
    if not expected_name or expected_name == actual_name:
        return False
    names = (expected_name, actual_name)
    return any(name in demo.UNET_DIRECTORIES for name in names) or all(
        name.endswith((".safetensors", ".ckpt")) for name in names
    )


class ModelBoundSampler(comfy.samplers.KSAMPLER):
    """The SAMPLER of a saved token. Only a sampler sees the MODEL that a graph of built-in nodes samples with."""

    def __init__(self, sampler_name: str, model_name: str) -> None:
        sampler = comfy.samplers.sampler_object(sampler_name)
        super().__init__(sampler.sampler_function, sampler.extra_options, sampler.inpaint_options)
        self.model_name = model_name

    def sample(self, guider: Any, *args: Any, **kwargs: Any) -> Any:
        actual_name = get_model_name(guider.model_patcher)
        if _is_other_model(self.model_name, actual_name):
            raise InvalidInputError(
                f'The token was made on the model "{self.model_name}", and does not give its count on '
                f'"{actual_name or "this one"}". Load that model. For a renamed copy, connect KSamplerSelect.'
            )
        return super().sample(guider, *args, **kwargs)
