"""Count Editor, which gives Fix Count and Count Sampler a model that edits by instruction."""

from typing import Any

from comfy.samplers import KSampler
from comfy_api.latest import io
from torch import Tensor

from ..core.backends.comfy.backend import ComfyBackend, ComfySamplerInputs
from ..core.backends.comfy.conditioning import PromptConditioning
from ..core.backends.comfy.editor import ComfyEditor
from ..core.backends.comfy.models import resolve_sampler_config
from ..core.errors import InvalidInputError
from ..core.sampler_config import SamplerConfig
from ..core.validation import MAX_RESOLUTION, MAX_SAMPLER_STEPS, MIN_RESOLUTION, validate_range
from . import io_types
from .edit_inputs import SAMPLER_TOOLTIP


class CountEditor(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model_tooltip = "An edit model, such as Qwen-Image 2.1, Qwen-Image-Edit, Flux.2 or Flux Kontext."
        default_tooltip = "As in your editing workflow. 0 is the model's default."
        return io_types.create_schema(
            node_id="CountEditor",
            display_name="Count Editor",
            description="Lets an instruction-edit model erase and add the objects for Fix Count or Count Sampler.",
            search_aliases=["Kontext", "Qwen Image Edit", "instruction edit", "remove object", "add object"],
            inputs=[
                io.Model.Input("model", tooltip=model_tooltip),
                io.Clip.Input("clip", tooltip="The model's text encoder."),
                io.Vae.Input("vae", tooltip="The model's VAE."),
            ],
            optional=[
                io.Int.Input("steps", default=0, min=0, max=MAX_SAMPLER_STEPS, tooltip=default_tooltip),
                io.Float.Input("cfg", default=0.0, min=0.0, max=100.0, step=0.1, tooltip=default_tooltip),
                io.Combo.Input("sampler", options=KSampler.SAMPLERS, advanced=True, tooltip=SAMPLER_TOOLTIP),
                io.Combo.Input("scheduler", options=KSampler.SCHEDULERS, advanced=True, tooltip=SAMPLER_TOOLTIP),
                io.Int.Input("resolution", default=0, min=0, max=MAX_RESOLUTION, step=32, tooltip=default_tooltip),
                io.Sigmas.Input("sigmas", tooltip="Such as Flux2Scheduler's. They replace `steps` and `scheduler`."),
            ],
            outputs=[io_types.CountEditorType.Output("editor", tooltip="For Fix Count's or Count Sampler's `editor`.")],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        clip: Any,
        vae: Any,
        steps: int = 0,
        cfg: float = 0.0,
        sampler: str = "euler",
        scheduler: str = "simple",
        resolution: int = 0,
        sigmas: Tensor | None = None,
    ) -> io.NodeOutput:
        if clip is None:
            raise InvalidInputError("`clip` is empty: its file holds no text encoder. Load it with Load CLIP.")
        if resolution:
            validate_range("resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)
        if sigmas is not None:
            steps = len(sigmas) - 1
            validate_range("The number of steps in `sigmas`", steps, 1, MAX_SAMPLER_STEPS)
        config = SamplerConfig(steps=steps, cfg=cfg or None, sampler=sampler, scheduler=scheduler)
        config = resolve_sampler_config(model, config)
        inputs = ComfySamplerInputs.from_ksampler(model, [], [], config)
        if sigmas is not None:
            inputs = inputs._replace(sigmas=sigmas)
        backend = ComfyBackend(inputs, vae, PromptConditioning(), resolution or config.width)
        return io.NodeOutput(ComfyEditor(backend, clip))
