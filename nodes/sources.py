"""The nodes at the start of a graph: the prompt, the demo model, a list of counts and a dot pattern."""

from typing import Any

from comfy_api.latest import io

from .. import demo
from ..core.backends.comfy.demo_loader import load_demo_models
from ..core.backends.comfy.token_backend import ClipSlotEncoder
from ..core.editing.layouts import draw_dot_pattern
from ..core.errors import InvalidInputError
from ..core.model_loader import CounterConfig
from ..core.prompts.lists import parse_counts
from ..core.prompts.parser import parse_prompt
from ..core.tokens.token import Token, find_compatible_token
from ..core.validation import MAX_COUNT, MAX_RESOLUTION, MIN_RESOLUTION, validate_choice, validate_range
from ..counters.types import CountStatus
from . import io_types
from .encoder_graph import INJECT_NODE_ID
from .io_types import CounterType, CountPrompt, CountPromptType, CountTokenType
from .model_paths import get_directories
from .ui import create_node_output


class CountTokenInject(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io_types.create_schema(
            node_id=INJECT_NODE_ID,
            display_name="Count Token Inject",
            description="Parses the count and the noun in a prompt. A saved token, if given, replaces the number.",
            search_aliases=["number of objects", "how many", "text encode"],
            inputs=[
                io.Clip.Input("clip", tooltip="The model's CLIP, of any family."),
                io_types.create_text_input(),
            ],
            optional=[
                *io_types.create_override_inputs(),
                CountTokenType.Input("token", tooltip="A saved token, or a set with one per count."),
            ],
            outputs=[
                CountPromptType.Output("prompt", tooltip="For any node's `prompt`."),
                io.Conditioning.Output("conditioning", tooltip="For any sampler. It includes the token, if any."),
            ],
        )

    @classmethod
    def execute(
        cls, clip: Any, text: str, count: int = 0, noun: str = "", token: list[Token] | None = None
    ) -> io.NodeOutput:
        prompt = parse_prompt(text, count=count, noun=noun)
        lines = [io_types.format_prompt_message(prompt, text)]
        if token:
            encoder = ClipSlotEncoder(clip)
            selected_token = find_compatible_token(token, prompt, encoder.encoder_widths)
            conditioning = encoder.encode_conditioning(prompt, selected_token.slots, selected_token.vectors)
            lines.append(f"The token, when it was made: {selected_token.format_description()}")
            count_prompt = CountPrompt(prompt, clip, tokens=[selected_token], conditioning=conditioning)
            status = CountStatus.FAILED if selected_token.is_failure else None
        else:
            conditioning = clip.encode_from_tokens_scheduled(clip.tokenize(prompt.text))
            count_prompt = CountPrompt(prompt, clip, conditioning=conditioning)
            status = None
        return create_node_output(count_prompt, conditioning, messages=[("\n".join(lines), status)])


class LoadCountDemo(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        model_tooltip = "demo takes 1 to 4 steps, like SDXL-Turbo. demo-base takes 8 to 20 steps and cfg, like SDXL."
        return io_types.create_schema(
            node_id="LoadCountDemo",
            display_name="Load Count Demo",
            description=(
                "A small bundled model that needs no download. It generates apples, oranges, bananas, cats, dogs, "
                "birds, cups and cars at 256 px, as a photo, painting, cartoon or sketch, and it miscounts on purpose."
            ),
            search_aliases=["demo model", "toy checkpoint", "example"],
            optional=[io.Combo.Input("model", options=list(demo.UNET_DIRECTORIES), tooltip=model_tooltip)],
            outputs=[
                io.Model.Output("model", tooltip="A small UNet."),
                io.Clip.Output("clip", tooltip="Two small CLIP encoders."),
                io.Vae.Output("vae", tooltip="A small VAE."),
                CounterType.Output("counter", tooltip="A YOLO trained on the demo's scenes."),
            ],
        )

    @classmethod
    def execute(cls, model: str = "demo") -> io.NodeOutput:
        validate_choice("model", model, demo.UNET_DIRECTORIES)
        embedding_directories = [str(directory) for directory in get_directories("embeddings")]
        return io.NodeOutput(*load_demo_models(model, embedding_directories), CounterConfig(detector="demo"))


class CountList(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io_types.create_schema(
            node_id="CountList",
            display_name="Count List",
            description="A list of counts. Connected to Count Token Inject, it gives an image and a token per count.",
            search_aliases=["counting book", "range of numbers", "int list"],
            inputs=[io.String.Input("counts", default="2-6", tooltip="Counts and ranges, such as 1-10 or 2, 4, 6-8.")],
            outputs=[io.Int.Output("count", is_output_list=True, tooltip="The counts, in ascending order.")],
        )

    @classmethod
    def execute(cls, counts: str) -> io.NodeOutput:
        parsed_counts = list(parse_counts(counts))
        if not parsed_counts:
            raise InvalidInputError("`counts` is empty. Give counts or ranges, such as 1-10.")
        return io.NodeOutput(parsed_counts)


class CountPattern(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return io_types.create_schema(
            node_id="CountPattern",
            display_name="Count Pattern",
            description="Draws N dots, as the control image for IoCo's ControlNet baseline.",
            search_aliases=["dots", "controlnet pattern", "layout"],
            inputs=[
                io.Int.Input("count", default=7, min=1, max=MAX_COUNT, tooltip="The number of dots."),
                io.Int.Input("width", default=512, min=MIN_RESOLUTION, max=MAX_RESOLUTION, step=8, tooltip="Pixels."),
                io.Int.Input("height", default=512, min=MIN_RESOLUTION, max=MAX_RESOLUTION, step=8, tooltip="Pixels."),
                io_types.create_seed_input("Varies the dots' positions."),
            ],
            outputs=[io.Image.Output("image", tooltip="White dots on black, none touching.")],
        )

    @classmethod
    def execute(cls, count: int, width: int, height: int, seed: int) -> io.NodeOutput:
        validate_range("count", count, 1, MAX_COUNT)
        validate_range("width", width, MIN_RESOLUTION, MAX_RESOLUTION)
        validate_range("height", height, MIN_RESOLUTION, MAX_RESOLUTION)
        return io.NodeOutput(io_types.to_comfy_image(draw_dot_pattern(count, width=width, height=height, seed=seed)))
