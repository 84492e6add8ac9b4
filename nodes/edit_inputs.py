"""The inputs that Fix Count and Arrange Count share."""

from dataclasses import dataclass
from typing import Any

from comfy.samplers import KSampler
from comfy_api.latest import io

from ..core.backends.comfy.backend import ComfyBackend
from ..core.backends.comfy.conditioning import PromptConditioning
from ..core.errors import InvalidInputError
from ..core.model_loader import CounterConfig
from ..core.pipelines.configs import MAX_STRENGTH, EditConfig
from ..core.prompts.request import CountRequest, parse_edit_request
from ..core.sampler_config import SamplerConfig
from ..core.validation import MAX_RESOLUTION, MAX_SAMPLER_STEPS
from .io_types import CounterType, CountPrompt, CountPromptType

COUNT_TOOLTIP = "The target count. 0 reads it from `noun`."
SAMPLER_TOOLTIP = "As in your sampler."


def create_edit_inputs() -> list[io.Input]:
    """Return the optional inputs that both nodes share. `EditInputs` holds their values."""
    strength_tooltip = "The noise of the first resampling: on every model, that of this denoise on SDXL."
    steps_tooltip = "For a full image, as in your sampler. 0 is the model's default."
    cfg_tooltip = "As in your sampler. 0 is the model's default."
    resolution_tooltip = "The model's native resolution. 0 is its default."
    return [
        CounterType.Input("counter", tooltip="Replaces the counter that the node selects."),
        CountPromptType.Input("prompt", tooltip="From Count Prompt or Count Token Inject. It replaces `noun`."),
        io.Model.Input("model", tooltip="Any model, to resample with. Without it, nothing is resampled."),
        io.Vae.Input("vae", tooltip="The model's VAE."),
        io.Conditioning.Input("positive", tooltip="As in your sampler. Optional with Count Token Inject."),
        io.Conditioning.Input("negative", tooltip=SAMPLER_TOOLTIP),
        io.Float.Input(
            "strength", default=EditConfig.strength, min=0.0, max=MAX_STRENGTH, step=0.05, tooltip=strength_tooltip
        ),
        io.Int.Input("steps", default=0, min=0, max=MAX_SAMPLER_STEPS, tooltip=steps_tooltip),
        io.Float.Input("cfg", default=0.0, min=0.0, max=100.0, step=0.1, tooltip=cfg_tooltip),
        io.Combo.Input("sampler", options=KSampler.SAMPLERS, advanced=True, tooltip=SAMPLER_TOOLTIP),
        io.Combo.Input("scheduler", options=KSampler.SCHEDULERS, advanced=True, tooltip=SAMPLER_TOOLTIP),
        io.Int.Input("resolution", default=0, min=0, max=MAX_RESOLUTION, step=32, tooltip=resolution_tooltip),
    ]


@dataclass(frozen=True)
class EditInputs:
    counter: CounterConfig | None = None
    prompt: CountPrompt | None = None
    model: Any = None
    vae: Any = None
    positive: Any = None
    negative: Any = None
    strength: float = EditConfig.strength
    steps: int = 0
    cfg: float = 0.0
    sampler: str = "euler"
    scheduler: str = "simple"
    resolution: int = 0

    def create_request(self, noun: str, count: int) -> CountRequest:
        if self.prompt is None:
            return parse_edit_request(noun.strip() or "objects", count or None)
        if count and self.prompt.prompt.counts != (count,):
            raise InvalidInputError(
                f"`prompt` sets the target counts, but `count` is {count}. Set it to 0, or disconnect `prompt`."
            )
        return CountRequest.from_prompt(self.prompt.prompt)

    def create_backend(self) -> ComfyBackend | None:
        if self.model is None:
            return None
        return ComfyBackend.from_model(
            self.model,
            self.vae,
            self.prompt.to_prompt_conditioning() if self.prompt else PromptConditioning(),
            positive=self.positive,
            negative=self.negative,
            config=SamplerConfig(
                steps=self.steps, cfg=self.cfg or None, sampler=self.sampler, scheduler=self.scheduler
            ),
            resolution=self.resolution,
        )
