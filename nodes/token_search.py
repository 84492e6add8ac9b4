"""Count Search, Count Token Trainer, and the loss that they optimize."""

from typing import Any

from comfy_api.latest import io
from torch import Tensor

from ..core.backends.comfy.token_backend import ComfyTokenBackend
from ..core.errors import InvalidInputError
from ..core.model_loader import CounterConfig, LossConfig
from ..core.pipelines.configs import TOKEN_METHODS, TRAINING_METHODS, TokenSearchConfig, TrainingConfig
from ..core.pipelines.token_search import run_token_search
from ..core.pipelines.token_training import run_token_training
from ..core.prompts.lists import parse_counts, parse_list
from ..core.reporting import create_metadata, get_file_stem
from ..core.sampler_config import TOKEN_SAMPLERS, SamplerConfig
from ..core.search.reporting import get_token_status
from ..core.validation import MAX_BUDGET, MAX_RESOLUTION, MAX_TOKEN_STEPS, MIN_TRAINING_RENDERS, validate_range
from ..core.visualization import draw_comparison, draw_training_chart
from ..counters import clip
from . import io_types
from .io_types import CounterType, CountLossType, CountPrompt, CountPromptType, CountTokenType, SeededNoise
from .metadata import METADATA_INPUTS, record_entry
from .model_loader import MODEL_LOADER
from .model_paths import get_token_directory
from .ui import NodeProgress, create_node_output

MAX_SEMANTIC_WEIGHT = 100


class CountLoss(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        weight_tooltip = "The paper uses 5. At 0, CLIP is not loaded."
        clip_tooltip = "OpenAI's CLIP for the penalty. It downloads on first use."
        return io_types.create_schema(
            node_id="CountLoss",
            display_name="Count Loss",
            description="The counting loss, with CLIP's penalty for drifting from the noun (IoCo Eq. 7).",
            search_aliases=["counting loss", "semantic penalty", "objective"],
            inputs=[
                CounterType.Input("counter", tooltip="From any counter node, or from Load Count Demo."),
                io.Float.Input(
                    "semantic_weight", default=0.0, min=0.0, max=MAX_SEMANTIC_WEIGHT, step=0.5, tooltip=weight_tooltip
                ),
                io.Combo.Input("clip_model", options=list(clip.HUB_IDS), advanced=True, tooltip=clip_tooltip),
            ],
            outputs=[CountLossType.Output("loss", tooltip="For Count Search or Count Token Trainer.")],
        )

    @classmethod
    def execute(cls, counter: CounterConfig, semantic_weight: float, clip_model: str) -> io.NodeOutput:
        validate_range("semantic_weight", semantic_weight, 0, MAX_SEMANTIC_WEIGHT)
        text_matcher = MODEL_LOADER.load_text_matcher(clip_model) if semantic_weight else None
        return io.NodeOutput(LossConfig(counter=counter, semantic_weight=semantic_weight, text_matcher=text_matcher))


def _create_model_inputs() -> list[io.Input]:
    return [
        io.Model.Input("model", tooltip="A few-step SDXL, SD 1.5 or SD 2 model, such as SDXL-Turbo, with any LoRAs."),
        io.Vae.Input("vae", tooltip="The model's VAE."),
        CountPromptType.Input("prompt", tooltip="From Count Token Inject."),
    ]


def _create_render_inputs(*, advanced: bool | None = None) -> list[io.Input]:
    size_tooltip = "In pixels. 0 is the model's default: 512, or 256 for the demo."
    steps_tooltip = "Steps of SDTurboScheduler. 0 is the model's default: 1, or 8 for demo-base."
    return [
        io.Int.Input("width", default=0, min=0, max=MAX_RESOLUTION, step=8, advanced=advanced, tooltip=size_tooltip),
        io.Int.Input("height", default=0, min=0, max=MAX_RESOLUTION, step=8, advanced=advanced, tooltip=size_tooltip),
        io.Int.Input("steps", default=0, min=0, max=MAX_TOKEN_STEPS, advanced=advanced, tooltip=steps_tooltip),
    ]


def _create_optional_inputs() -> list[io.Input]:
    sigmas_tooltip = f"Instead of `steps`, for Lightning, Hyper, DMD2 and LCM: up to {MAX_TOKEN_STEPS} steps."
    sampler_tooltip = "euler_ancestral for Turbo, euler for Lightning, lcm for DMD2 and LCM."
    return [
        CountLossType.Input("loss", tooltip=f"From Count Loss. {io_types.DEFAULT_COUNTER_TOOLTIP}"),
        io.Sigmas.Input("sigmas", tooltip=sigmas_tooltip),
        io.Combo.Input("sampler", options=list(TOKEN_SAMPLERS), advanced=True, tooltip=sampler_tooltip),
    ]


def _create_backend(
    prompt: CountPrompt,
    *,
    model: Any,
    vae: Any,
    width: int,
    height: int,
    steps: int,
    sigmas: Tensor | None = None,
    sampler: str = TOKEN_SAMPLERS[0],
) -> ComfyTokenBackend:
    """Create the backend from the sockets that Count Search and Count Token Trainer share."""
    sigma_values = () if sigmas is None else tuple(sigmas.flatten().tolist())
    if sigmas is not None and len(sigma_values) < 2:
        raise InvalidInputError(
            f"`sigmas` holds no step: it needs 2 or more values, not {len(sigma_values)}. Give the scheduler at least "
            "one step, and a denoise above 0."
        )
    config = SamplerConfig(width=width, height=height, steps=steps, sampler=sampler, sigmas=sigma_values)
    clip = prompt.get_clip()
    return ComfyTokenBackend(model, clip, vae, config, load_preview_decoder=MODEL_LOADER.load_preview_decoder)


class IterativeOptimizeLoop(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        defaults = TokenSearchConfig()
        method_tooltip = "exact: correct this image. reusable: a token that is close on any seed. paper: IoCo's loop."
        budget_tooltip = "The maximum number of forward passes. A gradient step counts as three."
        seeds_tooltip = "Try other seeds, and so other compositions, when the token stops improving."
        return io_types.create_schema(
            node_id="IterativeOptimizeLoop",
            display_name="Count Search (Iterative Optimize Loop)",
            description="Searches for a token whose image has the prompt's count, and reports whether it found one.",
            search_aliases=["exact count", "fix count", "number of objects", "IoCo"],
            inputs=[
                *_create_model_inputs(),
                io_types.create_seed_input("The search keeps this seed's composition."),
                *_create_render_inputs(),
                io.Combo.Input("method", options=list(TOKEN_METHODS), tooltip=method_tooltip),
                io.Int.Input(
                    "budget", default=defaults.budget, min=1, max=MAX_BUDGET, advanced=True, tooltip=budget_tooltip
                ),
                io.Boolean.Input("new_seeds", default=defaults.allow_new_seeds, tooltip=seeds_tooltip),
            ],
            optional=_create_optional_inputs(),
            outputs=[
                io.Image.Output("image", tooltip="The best image, whether or not its count is verified."),
                io.Latent.Output("latent", tooltip="Its latent."),
                io.Conditioning.Output("conditioning", tooltip="With `noise`, it reproduces the image in a sampler."),
                io.Noise.Output("noise", tooltip="The seed's noise, or the noise that the search optimized."),
                CountTokenType.Output("token", tooltip="For Save Count Token."),
                io.Int.Output("count", tooltip="The measured count, summed over the nouns."),
                io.Boolean.Output("verified", tooltip="True only if the count equals the target and is verified."),
                io.Image.Output("sheet", tooltip="Before and after with numbered boxes, and the count by step."),
                io.String.Output("verdict", tooltip="A text summary."),
                io.String.Output("name", tooltip=io_types.FILE_STEM_TOOLTIP),
            ],
            hidden=list(METADATA_INPUTS),
        )

    @classmethod
    def execute(
        cls,
        prompt: CountPrompt,
        seed: int,
        method: str,
        budget: int,
        new_seeds: bool,
        loss: LossConfig | None = None,
        **backend_inputs: Any,
    ) -> io.NodeOutput:
        config = TokenSearchConfig(method=method, seed=seed, budget=budget, allow_new_seeds=new_seeds)
        backend = _create_backend(prompt, **backend_inputs)
        result = run_token_search(
            backend,
            prompt.prompt,
            loader=MODEL_LOADER,
            loss_config=loss,
            config=config,
            tokens=prompt.tokens,
            on_progress=NodeProgress().show_search_event,
        )
        candidate = result.best.candidate
        assert candidate is not None and result.best.latent is not None
        comparison = io_types.to_comfy_image(draw_comparison(result))
        record_entry(create_metadata(result), cls.hidden)
        return create_node_output(
            io_types.to_comfy_image(result.best.image),
            {"samples": backend.to_comfy_latent(result.best.latent).cpu()},
            backend.slot_encoder.encode_conditioning(candidate.prompt, candidate.slots, candidate.vectors),
            SeededNoise(candidate.seed, candidate.noise if candidate.has_modified_noise else None),
            [result.token],
            result.count,
            result.verified,
            comparison,
            result.summary,
            get_file_stem(candidate.prompt, verified=result.verified),
            messages=[(result.summary, result.status)],
            previews=[comparison],
        )


class MetaDomainTrainer(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        styles_tooltip = 'Two or more. Each replaces "photo" in "a photo of".'
        budget_tooltip = "Renders per count."
        seed_tooltip = "Selects the training seeds. Keep it to resume."
        method_tooltip = "quota: the paper's inner and outer loop. joint: every style at once."
        return io_types.create_schema(
            node_id="MetaDomainTrainer",
            display_name="Count Token Trainer (Meta Domain)",
            description="Trains a count token and a style token for any seed and style. Queue it again to resume.",
            search_aliases=["train count token", "QUOTA", "textual inversion", "reusable embedding"],
            inputs=[
                *_create_model_inputs(),
                io.String.Input("styles", default=", ".join(TrainingConfig.styles), tooltip=styles_tooltip),
                io.Int.Input(
                    "budget",
                    default=TrainingConfig.budget,
                    min=MIN_TRAINING_RENDERS,
                    max=MAX_BUDGET,
                    tooltip=budget_tooltip,
                ),
                io.String.Input("nouns", default="", tooltip='Such as "apples, cats". Empty uses the prompt\'s noun.'),
                io.String.Input("counts", default="", tooltip='Such as "1-25". Empty uses the prompt\'s count.'),
                io_types.create_seed_input(seed_tooltip, control_after_generate=False),
                *_create_render_inputs(advanced=True),
                io.Combo.Input("method", options=list(TRAINING_METHODS), advanced=True, tooltip=method_tooltip),
            ],
            optional=_create_optional_inputs(),
            outputs=[
                CountTokenType.Output("token", tooltip="The count and style tokens, for Save Count Token."),
                io.Image.Output("chart", tooltip="The loss of every render."),
            ],
        )

    @classmethod
    def execute(
        cls,
        prompt: CountPrompt,
        styles: str,
        budget: int,
        nouns: str,
        counts: str,
        seed: int,
        method: str,
        loss: LossConfig | None = None,
        **backend_inputs: Any,
    ) -> io.NodeOutput:
        config = TrainingConfig(
            prompt.prompt,
            styles=parse_list(styles, "styles"),
            nouns=parse_list(nouns, "nouns"),
            method=method,
            budget=budget,
            seed=seed,
        )
        target_counts = parse_counts(counts)
        tokens, events = run_token_training(
            _create_backend(prompt, **backend_inputs),
            config,
            loader=MODEL_LOADER,
            loss_config=loss,
            counts=target_counts,
            cache_directory=get_token_directory().parent / ".count_token_resume",
            on_progress=NodeProgress().show_training_event,
        )
        chart = io_types.to_comfy_image(draw_training_chart(events))
        messages = [(token.format_description(), get_token_status([token])) for token in tokens]
        return create_node_output(tokens, chart, messages=messages, previews=[chart])
