"""Count Sampler, with the inputs of KSampler and with those of SamplerCustomAdvanced."""

from functools import partial
from typing import Any

from comfy.samplers import KSampler
from comfy_api.latest import io
from comfy_execution.utils import get_executing_context
from torch import Tensor

from ..core.backends.comfy.backend import ComfyBackend, ComfySamplerInputs
from ..core.backends.comfy.conditioning import GraphConditioning
from ..core.backends.comfy.editor import ComfyEditor, is_known_editor
from ..core.model_loader import CounterConfig
from ..core.pipelines.configs import ARRANGE_MODES, CountSamplerConfig
from ..core.pipelines.count_sampler import CountSamplerRun
from ..core.sampler_config import SamplerConfig
from ..core.validation import MAX_RENDERS, MAX_SAMPLER_STEPS
from . import io_types
from .encoder_graph import EncoderGraph
from .io_types import DEFAULT_COUNTER_TOOLTIP, CounterType, CountPrompt, CountPromptType, SeededNoise
from .metadata import METADATA_INPUTS
from .model_loader import MODEL_LOADER
from .sampler_call import SamplerCall
from .ui import NodeProgress, create_report_outputs

BUILTIN_TOOLTIP = "As in the built-in sampler."


def _create_sampler_schema(*, sampler_inputs: list[io.Input], **schema_fields: Any) -> io.Schema:
    """Return a schema with the built-in node's `sampler_inputs`, followed by Count Sampler's inputs."""
    defaults = CountSamplerConfig()
    budget_tooltip = "The maximum number of renders per image."
    rewrite_tooltip = "Sample again with another number in the prompt."
    edit_tooltip = "Erase or add objects when the count is close."
    arrange_tooltip = "Lay the objects out anew. auto: only if a collage keeps every input and all of the prompt."
    seeds_tooltip = "Try other seeds, and so other compositions, when the other strategies fail."
    return io_types.create_schema(
        inputs=[
            *sampler_inputs,
            CountPromptType.Input("prompt", tooltip="From Count Prompt or Count Token Inject."),
            io.Vae.Input("vae", tooltip="The model's VAE."),
        ],
        optional=[
            CounterType.Input("counter", tooltip=DEFAULT_COUNTER_TOOLTIP),
            io.Float.Input("budget", default=defaults.budget, min=1, max=MAX_RENDERS, step=0.5, tooltip=budget_tooltip),
            io.Boolean.Input("retype", default=defaults.allow_rewrite, tooltip=rewrite_tooltip),
            io.Boolean.Input("edit", default=defaults.allow_edit, tooltip=edit_tooltip),
            io.Combo.Input("arrange", options=list(ARRANGE_MODES), tooltip=arrange_tooltip),
            io.Boolean.Input("new_seeds", default=defaults.allow_new_seeds, tooltip=seeds_tooltip),
            io_types.create_editor_input(),
        ],
        outputs=[
            io.Latent.Output(
                "latent", is_output_list=True, tooltip="The built-in sampler's, unless a correction was accepted."
            ),
            io.Image.Output("images", is_output_list=True, tooltip="The decoded latent, which is what was counted."),
            *create_report_outputs(is_list=True),
        ],
        hidden=[*METADATA_INPUTS, io.Hidden.dynprompt],
        enable_expand=True,
        **schema_fields,
    )


def _sample_batch(
    sampler_inputs: ComfySamplerInputs,
    *,
    noise: Any,
    hidden: io.HiddenHolder,
    latent_image: dict[str, Any],
    prompt: CountPrompt,
    vae: Any,
    counter: CounterConfig | None = None,
    budget: float = CountSamplerConfig.budget,
    retype: bool = CountSamplerConfig.allow_rewrite,
    edit: bool = CountSamplerConfig.allow_edit,
    arrange: str = CountSamplerConfig.arrange,
    new_seeds: bool = CountSamplerConfig.allow_new_seeds,
    editor: ComfyEditor | None = None,
) -> io.NodeOutput:
    """Run Count Sampler. The parameters from `latent_image` on are the sockets that both nodes have."""
    config = CountSamplerConfig(
        budget=budget, allow_rewrite=retype, allow_edit=edit, arrange=arrange, allow_new_seeds=new_seeds
    )
    encoder_graph = _find_encoder_graph(prompt, hidden)
    conditioning = prompt.to_prompt_conditioning()
    if encoder_graph:
        conditioning = GraphConditioning(prompt.prompt.text, has_only_prompt=encoder_graph.has_only_prompt)
    backend = ComfyBackend.from_latent(
        sampler_inputs,
        vae,
        conditioning,
        noise=noise,
        latent=latent_image,
        load_preview_decoder=MODEL_LOADER.load_preview_decoder,
    )
    has_clip = prompt.clip is not None or bool(encoder_graph and encoder_graph.clip_link)
    if editor is None and has_clip and is_known_editor(backend.guider):
        editor = ComfyEditor(backend, prompt.clip)
    start_run = partial(
        CountSamplerRun,
        backend,
        prompt.prompt,
        loader=MODEL_LOADER,
        counter_config=counter,
        config=config,
        editor=editor,
        on_progress=NodeProgress().show_stage,
    )
    return SamplerCall(start_run, backend, encoder_graph, hidden, editor).start_sampling()


def _find_encoder_graph(prompt: CountPrompt, hidden: io.HiddenHolder) -> EncoderGraph | None:
    """Return the user's nodes that can encode other texts, if `prompt` has no CLIP and ComfyUI runs a graph."""
    context = get_executing_context()
    if prompt.clip is not None or context is None:
        return None
    encoder_graph = EncoderGraph(hidden.dynprompt, context.node_id)
    return encoder_graph if encoder_graph.can_encode else None


class CountSampler(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _create_sampler_schema(
            node_id="CountSampler",
            display_name="Count Sampler",
            description="A KSampler that gives the prompt's count on any model, or reports that it could not.",
            search_aliases=["KSampler", "exact count", "number of objects", "how many", "Flux count"],
            sampler_inputs=[
                io.Model.Input("model", tooltip="Any image model."),
                io.Int.Input(
                    "seed", default=0, min=0, max=2**64 - 1, control_after_generate=True, tooltip=BUILTIN_TOOLTIP
                ),
                io.Int.Input("steps", default=20, min=1, max=MAX_SAMPLER_STEPS, tooltip=BUILTIN_TOOLTIP),
                io.Float.Input("cfg", default=8.0, min=0.0, max=100.0, step=0.1, round=0.01, tooltip=BUILTIN_TOOLTIP),
                io.Combo.Input("sampler_name", options=KSampler.SAMPLERS, tooltip=BUILTIN_TOOLTIP),
                io.Combo.Input("scheduler", options=KSampler.SCHEDULERS, tooltip=BUILTIN_TOOLTIP),
                io.Conditioning.Input("positive", tooltip="The prompt's encoding, through any nodes."),
                io.Conditioning.Input("negative", tooltip=BUILTIN_TOOLTIP),
                io.Latent.Input("latent_image", tooltip=BUILTIN_TOOLTIP),
                io.Float.Input("denoise", default=1.0, min=0.0, max=1.0, step=0.01, tooltip=BUILTIN_TOOLTIP),
            ],
        )

    @classmethod
    def execute(
        cls,
        model: Any,
        seed: int,
        steps: int,
        cfg: float,
        sampler_name: str,
        scheduler: str,
        positive: Any,
        negative: Any,
        denoise: float,
        **shared_inputs: Any,
    ) -> io.NodeOutput:
        config = SamplerConfig(steps=steps, cfg=cfg, sampler=sampler_name, scheduler=scheduler)
        sampler_inputs = ComfySamplerInputs.from_ksampler(model, positive, negative, config, denoise=denoise)
        return _sample_batch(sampler_inputs, noise=SeededNoise(seed), hidden=cls.hidden, **shared_inputs)


class CountSamplerAdvanced(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return _create_sampler_schema(
            node_id="CountSamplerAdvanced",
            display_name="Count Sampler (Advanced)",
            description="A SamplerCustomAdvanced that gives the prompt's count, or reports that it could not.",
            search_aliases=["SamplerCustomAdvanced", "custom sampler", "guider", "exact count"],
            sampler_inputs=[
                io.Noise.Input("noise", tooltip=BUILTIN_TOOLTIP),
                io.Guider.Input("guider", tooltip="Its positive is the prompt's encoding, through any nodes."),
                io.Sampler.Input("sampler", tooltip=BUILTIN_TOOLTIP),
                io.Sigmas.Input("sigmas", tooltip="They must end at 0."),
                io.Latent.Input("latent_image", tooltip=BUILTIN_TOOLTIP),
            ],
        )

    @classmethod
    def execute(cls, noise: Any, guider: Any, sampler: Any, sigmas: Tensor, **shared_inputs: Any) -> io.NodeOutput:
        sampler_inputs = ComfySamplerInputs(guider, sampler, sigmas)
        return _sample_batch(sampler_inputs, noise=noise, hidden=cls.hidden, **shared_inputs)
