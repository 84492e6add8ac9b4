"""Sampling settings in KSampler's terms, and each model's defaults for them."""

import math
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

from .. import demo
from . import validation
from .errors import InvalidInputError
from .validation import COUNT_SAMPLER_HINT, MAX_TOKEN_STEPS, validate_choice, validate_range, validate_size

VAE_SCALE_FACTOR = 8  # pixels per latent cell in SD 1.5, SD 2 and SDXL
TOKEN_SAMPLERS = ("euler_ancestral", "euler", "lcm")  # ComfyUI's names; the first is the default
TURBO_TIMESTEPS = range(999, 0, -100)  # of ComfyUI's SDTurboScheduler
DIFFUSERS_SCHEDULERS = {  # diffusers' class for each ComfyUI sampler name
    "euler": "EulerDiscreteScheduler",
    "euler_ancestral": "EulerAncestralDiscreteScheduler",
    "heun": "HeunDiscreteScheduler",
    "dpmpp_2m": "DPMSolverMultistepScheduler",
    "uni_pc": "UniPCMultistepScheduler",
    "ddim": "DDIMScheduler",
    "lcm": "LCMScheduler",
}

DEFAULT_STEPS = 20  # KSampler's
TURBO_RESOLUTION = 512
STABLE_DIFFUSION_FAMILY = "SD"  # SD 1.5, SD 2 and SDXL
# By ComfyUI's class name, from its blueprints; 5 is the default of diffusers' SDXL pipeline. Any other family gets
# cfg 1, which suits the guidance-distilled ones and oversaturates no image.
CFG_BY_FAMILY = {
    STABLE_DIFFUSION_FAMILY: 5.0,
    "QwenImage": 4.0,
    "ZImage": 4.0,
    "Lumina2": 4.0,
    "Anima": 4.0,
    "ErnieImage": 4.0,
}
EIGHT_STEP_TURBO_FAMILIES = ("ZImage", "Krea2", "ErnieImage")
STABILITY_TURBO_NAME = re.compile(r"sd[\W_]?(xl[\W_]?)?turbo")
DISTILLED_NAME = re.compile(r"turbo|lightning|schnell|hyper[\W_]?(sd|flux)|(?<![a-z])(lcm|dmd2?)(?![a-z])")
BASE_NAME = re.compile(r"(sd|stable.diffusion).*base|v1-5")
STEPS_IN_NAME = re.compile(r"(?<!\d)([1-8])[\W_]?steps?")


@dataclass(frozen=True)
class SamplerConfig:
    """0, None and empty values select the model's defaults.

    A searched token gives its count only when it is sampled in the same way again, so it stores one of these.
    """

    width: int = 0
    height: int = 0
    steps: int = 0
    cfg: float | None = None
    negative: str = ""
    sampler: str = ""
    sigmas: tuple[float, ...] = ()  # for tokens: the noise level of each step, and then 0; overrides `steps`
    scheduler: str = ""  # ComfyUI's scheduler, or the node that gives `sigmas`
    model: str = ""  # the model's name, if it is known

    def __post_init__(self) -> None:
        validate_size(self.width, self.height)
        validate_range("steps", self.steps, 0, validation.MAX_SAMPLER_STEPS)
        if self.cfg is not None:
            validate_range("cfg", self.cfg, 0, 100)
        validate_range("The negative prompt's length", len(self.negative), 0, validation.MAX_PROMPT_LENGTH)
        if self.negative.strip() and self.cfg == 1:
            raise InvalidInputError("A negative prompt does nothing at cfg 1. Raise --cfg, or leave --negative out.")
        if self.sigmas:
            if not 1 <= (steps := len(self.sigmas) - 1) <= MAX_TOKEN_STEPS:
                raise InvalidInputError(
                    f"The steps in `sigmas` must be from 1 to {MAX_TOKEN_STEPS}, not {steps}. {COUNT_SAMPLER_HINT}"
                )
            if self.sigmas[-1] or not all(math.inf > sigma > next_sigma for sigma, next_sigma in pairwise(self.sigmas)):
                values = ", ".join(f"{sigma:.4g}" for sigma in self.sigmas)
                raise InvalidInputError(f"`sigmas` must fall at every step and end at 0, got {values}.")

    @property
    def latent_shape(self) -> tuple[int, int, int, int]:
        return 1, 4, self.height // VAE_SCALE_FACTOR, self.width // VAE_SCALE_FACTOR

    @property
    def is_few_step(self) -> bool:
        """Whether it samples as SDXL-Turbo does: at most MAX_TOKEN_STEPS steps, at cfg 1."""
        return self.steps <= MAX_TOKEN_STEPS and self.cfg in (None, 1)

    def validate_for_tokens(self) -> None:
        """Check that token search and training can sample with these settings."""
        hint = f'{COUNT_SAMPLER_HINT} On the command line, use the method "sampler".'
        if self.steps > MAX_TOKEN_STEPS:
            raise InvalidInputError(f"For a token, steps must be from 1 to {MAX_TOKEN_STEPS}, not {self.steps}. {hint}")
        if not self.is_few_step:
            raise InvalidInputError(f"For a token, cfg must be 1, not {self.cfg:g}. {hint}")
        validate_choice("sampler", self.sampler or TOKEN_SAMPLERS[0], TOKEN_SAMPLERS)

    def resolve_defaults(
        self,
        model_name: str,
        *,
        family: str = STABLE_DIFFUSION_FAMILY,
        native_resolution: int = 0,
        is_token_search: bool = False,
    ) -> "SamplerConfig":
        """Return a copy with the model's name, and its default size, steps and cfg where none are set.

        Weights do not show whether a model is distilled, so its name decides. Up to MAX_TOKEN_STEPS `steps` also imply
        a distilled model, and so cfg 1.

        Args:
            model_name: The name of the model's file, directory or hub repository.
            family: STABLE_DIFFUSION_FAMILY, or the name of ComfyUI's model class.
            native_resolution: The size at which the architecture is trained. With 0, before the model is loaded, the
                size stays unresolved.
            is_token_search: The token methods are for SDXL-Turbo, so an uninformative name is taken for it.
        """
        name = model_name.lower()
        steps = len(self.sigmas) - 1 if self.sigmas else self.steps
        resolution = native_resolution
        cfg = 1.0
        is_distilled = bool(DISTILLED_NAME.search(name)) or family == "FluxSchnell"
        if model_name in demo.MIN_STEPS:
            resolution = demo.IMAGE_SIZE
            steps = steps or demo.MIN_STEPS[model_name]
        elif STABILITY_TURBO_NAME.search(name) or (is_token_search and not is_distilled and not BASE_NAME.search(name)):
            resolution = min(native_resolution, TURBO_RESOLUTION)
            steps = steps or 1
        elif is_distilled:
            family_steps = 8 if family in EIGHT_STEP_TURBO_FAMILIES else 4
            steps_match = STEPS_IN_NAME.search(name)
            steps = steps or (int(steps_match[1]) if steps_match else family_steps)
        else:
            steps = steps or DEFAULT_STEPS
            cfg = CFG_BY_FAMILY.get(family, 1.0) if steps > MAX_TOKEN_STEPS else 1.0
        return replace(
            self,
            width=self.width or resolution,
            height=self.height or resolution,
            steps=steps,
            cfg=cfg if self.cfg is None else self.cfg,
            model=model_name,
        )

    def with_token_schedule(self, get_sigmas: Callable[[Sequence[int]], Sequence[float]]) -> "SamplerConfig":
        """Return the settings that a token stores: a sampler, and `sigmas` or else those of SDTurboScheduler.

        Args:
            get_sigmas: Maps the model's timesteps to its noise levels.
        """
        config = replace(self, cfg=None, sampler=self.sampler or TOKEN_SAMPLERS[0], scheduler="")
        if self.sigmas:
            return config
        return replace(config, sigmas=(*get_sigmas(TURBO_TIMESTEPS[: self.steps]), 0.0), scheduler="SDTurboScheduler")
