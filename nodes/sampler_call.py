"""One call of a Count Sampler node, which may pause while ComfyUI runs the user's encoder on other texts.

To pause, the node returns a graph expansion. For each text it has a Count Text Variant and clones of the user's
encoder and conditioning nodes. They end in a Count Sampler Resume, which continues the call and gives its outputs.
"""

from collections.abc import Callable, Mapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch
from comfy.sampler_helpers import convert_cond
from comfy_api.latest import io
from comfy_execution.graph_utils import GraphBuilder
from comfy_execution.utils import CurrentNodeContext, get_executing_context

from ..core.backends.comfy.backend import ComfyBackend
from ..core.backends.comfy.conditioning import GraphConditioning
from ..core.backends.comfy.editor import ComfyEditor
from ..core.pipelines.count_sampler import CountSamplerRun
from ..core.prompts.parser import locate_targets
from ..core.prompts.variants import PromptVariant
from .encoder_graph import EncoderGraph, Link
from .io_types import CountPrompt, CountPromptType, create_internal_schema, to_comfy_image
from .ui import BatchOutputs, create_node_output

OUTPUT_COUNT = 7  # of Count Sampler
CLIP_INPUT = "clip"  # of Count Sampler Resume


class _DeferredPayloads(list[dict[str, Any]]):
    """Gets the UI payload with which a paused call ends.

    For its history and its cache, ComfyUI keeps a deep copy of a node's first payload only. So that holds this list.
    """

    def __deepcopy__(self, memo: object) -> "_DeferredPayloads":
        return self


class SamplerCall:
    def __init__(
        self,
        start_run: Callable[[], CountSamplerRun],
        backend: ComfyBackend,
        encoder_graph: EncoderGraph | None,
        hidden: io.HiddenHolder,
        editor: ComfyEditor | None,
    ) -> None:
        """`start_run` samples the baselines. With `encoder_graph`, `backend.prompt` must be a GraphConditioning.

        An `editor` that has no CLIP gets that of the user's encoder at the first pause.
        """
        self._editor = editor
        self._start_run = start_run
        self._backend = backend
        self._encoder_graph = encoder_graph
        self._hidden = hidden
        self._context = get_executing_context()
        self._run: CountSamplerRun | None = None
        self._requested_texts: list[str] = []
        self._deferred_payloads = _DeferredPayloads()

    def start_sampling(self) -> io.NodeOutput:
        """Return the sampler's outputs, or an expansion that gives them."""
        output = self._advance_run()
        payload = output.ui or create_node_output(messages=[]).ui
        output.ui = payload | {"deferred": [self._deferred_payloads]}
        return output

    def resume_sampling(self, encodings: Mapping[str, list[Any]]) -> io.NodeOutput:
        """Continue with the clones' outputs, which `encodings` has under "<text index>_<sampler input>"."""
        assert self._context and isinstance(self._backend.prompt, GraphConditioning)
        conditioning: list[dict[str, Any]] = [{} for _ in self._requested_texts]
        for key, values in encodings.items():
            value = _get_list_item(values, self._context.list_index)
            if self._editor and key == CLIP_INPUT:
                self._editor.clip = value
                continue
            text_index, name = key.split("_", 1)
            conditioning[int(text_index)] |= value.original_conds if name == "guider" else {name: convert_cond(value)}
        for text, entries_by_name in zip(self._requested_texts, conditioning, strict=True):
            self._backend.prompt.add_text(text, entries_by_name)
        output = self._advance_run()
        if not output.expand:
            self._deferred_payloads.append(output.ui)
        return output

    def _advance_run(self) -> io.NodeOutput:
        device = self._backend.model.load_device
        with (
            CurrentNodeContext(*self._context) if self._context else nullcontext(),  # for progress and metadata
            torch.random.fork_rng([device] if device.type == "cuda" else []),  # ComfyUI's noise seeds the global RNG
        ):
            self._run = self._run or self._start_run()
            while variants := self._run.run_until_blocked():
                if self._encoder_graph:
                    return self._create_expansion(self._encoder_graph, variants)
                self._backend.prompt.encode_texts(variants)
            results, self._run = self._run.results, None  # ComfyUI keeps this object until the next graph runs
            outputs = BatchOutputs(self._hidden)
            latents = []
            for result in results:
                outputs.add_result(result)
                assert result.best.latent is not None
                latents.append(result.best.latent)
            images = torch.cat([to_comfy_image(result.best.image) for result in results])
            return outputs.to_node_output(self._backend.create_latent_output(latents), images)

    def _create_expansion(self, encoder_graph: EncoderGraph, variants: Mapping[str, PromptVariant]) -> io.NodeOutput:
        assert self._context
        builder = GraphBuilder()
        constants = {"prompt": list(encoder_graph.prompt_link), "list_index": self._context.list_index}

        def create_variant_link(variant: PromptVariant, link: Link) -> list[Any]:
            return builder.node(CountTextVariant.__name__, text=list(link), variant=variant, **constants).out(0)

        encodings: dict[str, list[Any]] = {}
        for text_index, variant in enumerate(variants.values()):
            links = encoder_graph.clone_nodes(builder, partial(create_variant_link, variant))
            encodings |= {f"{text_index}_{name}": link for name, link in links.items()}
        if self._editor and self._editor.clip is None and encoder_graph.clip_link:
            encodings[CLIP_INPUT] = list(encoder_graph.clip_link)
        self._requested_texts = list(variants)
        resume_node = builder.node(CountSamplerResume.__name__, "resume", call=self, **encodings)
        return io.NodeOutput(*map(resume_node.out, range(OUTPUT_COUNT)), expand=builder.finalize())


def _get_list_item(values: list[Any], list_index: int | None) -> Any:
    """Return the item that ComfyUI gives to call `list_index` of a node. It repeats a short list's last item."""
    return values[min(list_index or 0, len(values) - 1)]


class CountTextVariant(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        return create_internal_schema(
            node_id=cls.__name__,
            display_name="Count Text Variant",
            inputs=[CountPromptType.Input("prompt"), io.String.Input("text", force_input=True)],
            outputs=[io.String.Output()],
        )

    @classmethod
    def execute(
        cls, prompt: list[CountPrompt], text: list[str], variant: list[PromptVariant], list_index: list[int | None]
    ) -> io.NodeOutput:
        """`text` is what the user's encoder got, which an enhancer may have made from `prompt`."""
        count_prompt = _get_list_item(prompt, list_index[0])
        encoder_prompt = locate_targets(count_prompt.prompt, _get_list_item(text, list_index[0]))
        return io.NodeOutput(variant[0].create_text(encoder_prompt))


class CountSamplerResume(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        # Each of the sampler's output lists is one value here, since ComfyUI flattens the lists of an expansion.
        outputs = [io.AnyType.Output() for _ in range(OUTPUT_COUNT)]
        return create_internal_schema(
            node_id=cls.__name__, display_name="Count Sampler Resume", outputs=outputs, enable_expand=True
        )

    @classmethod
    def execute(cls, call: list[SamplerCall], **encodings: list[Any]) -> io.NodeOutput:
        return call[0].resume_sampling(encodings)
