"""Count Prompt, which states the counts for a graph that keeps its existing text encoder."""

from comfy_api.latest import io
from torch import Tensor

from ..core.image_io.tensors import to_rgb
from ..core.model_loader import CounterConfig
from ..core.pipelines.source_counts import parse_prompt_with_source
from ..core.prompts.parser import parse_prompt
from . import io_types
from .encoder_graph import COUNT_PROMPT_NODE_ID
from .io_types import DEFAULT_COUNTER_TOOLTIP, CounterType, CountPrompt, CountPromptType
from .model_loader import MODEL_LOADER
from .ui import create_node_output


class CountPromptNode(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        source_tooltip = 'The image being edited. "Add two apples" is counted against it.'
        return io_types.create_schema(
            node_id=COUNT_PROMPT_NODE_ID,
            display_name="Count Prompt",
            description="Reads the counts in a prompt, and passes the text on to any enhancer or text encoder.",
            search_aliases=["number of objects", "how many", "exact count", "edit count"],
            inputs=[io_types.create_text_input()],
            optional=[
                *io_types.create_override_inputs(),
                io.Image.Input("source", tooltip=source_tooltip),
                CounterType.Input("counter", tooltip=f"For `source`. {DEFAULT_COUNTER_TOOLTIP}"),
            ],
            outputs=[
                CountPromptType.Output("prompt", tooltip="For Count Sampler's `prompt`."),
                io.String.Output("text", tooltip="For your prompt enhancer or text encoder."),
            ],
        )

    @classmethod
    def execute(
        cls,
        text: str,
        count: int = 0,
        noun: str = "",
        source: Tensor | None = None,
        counter: CounterConfig | None = None,
    ) -> io.NodeOutput:
        if source is None:
            prompt = parse_prompt(text, count=count, noun=noun)
        else:
            images = [to_rgb(channels.cpu()) for channels in source]
            prompt = parse_prompt_with_source(text, count, noun, images, loader=MODEL_LOADER, counter_config=counter)
        message = io_types.format_prompt_message(prompt, text)
        return create_node_output(CountPrompt(prompt), prompt.text, messages=[(message, None)])
