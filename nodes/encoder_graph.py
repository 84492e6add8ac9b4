"""Finds the user's nodes that turn Count Prompt's text into a sampler's conditioning, and clones them for another text.

An encoder is a node on the way to the positive conditioning that takes a string derived from that text. Only encoders
and the conditioning and guider nodes after them are cloned, so no prompt enhancer or earlier sampler runs again.
"""

from collections.abc import Callable, Iterator, Sequence
from functools import cache
from typing import Any

from comfy_execution.graph import DynamicPrompt
from comfy_execution.graph_utils import GraphBuilder, is_link

import nodes as comfy_nodes

COUNT_PROMPT_NODE_ID = "CountPrompt"
INJECT_NODE_ID = "CountTokenInject"  # as an encoder, it rejects a text with no count
TEXT_SLOT = 1  # of Count Prompt's outputs
CONDITIONING_TYPES = ("CONDITIONING", "GUIDER")
GENERIC_TYPES = ("*", "COMFY_MATCHTYPE_V3")  # of a switch or a reroute, whose output has the type of its inputs
RENDERED_TYPES = ("IMAGE", "LATENT", "MASK")  # what is derived from these is not the prompt's text any more
CONTENT_FREE_TYPES = ("CLIP", "VAE", "MODEL", "INT", "FLOAT", "BOOLEAN", "COMBO")  # they add nothing to the image

Link = tuple[str, int]  # a node's id and the slot of its output


class EncoderGraph:
    """The part of the running graph between Count Prompt and the sampler `sampler_id`."""

    def __init__(self, graph: DynamicPrompt, sampler_id: str) -> None:
        self._graph = graph
        self._get_link_type = cache(self._resolve_link_type)
        sampler_links = self._get_links(sampler_id)
        self.prompt_link = sampler_links["prompt"]
        self.sampler_links = {name: link for name, link in sampler_links.items() if self._is_conditioning(link)}
        self._prompt_node_ids = {node_id for node_id, _ in self._find_prompt_outputs(self.prompt_link)}
        self._positive_node_ids = self._find_conditioning_nodes(sampler_id, with_negative=False)
        self._text_inputs = {
            (node_id, name)
            for node_id in self._positive_node_ids
            for name, link in self._get_links(node_id).items()
            if not _is_negative(name) and self._is_prompt_text(link)
        }
        encoder_ids = {node_id for node_id, _ in self._text_inputs}
        encoder_links = [link for node_id in sorted(encoder_ids) for link in self._get_links(node_id).values()]
        self.clip_link = next((link for link in encoder_links if self._get_link_type(link) == "CLIP"), None)
        self._cloned_node_ids = {
            node_id
            for node_id in self._find_conditioning_nodes(sampler_id)
            if encoder_ids & {node_id, *self._find_conditioning_nodes(node_id)}
        }

    @property
    def can_encode(self) -> bool:
        """Whether there is an encoder that takes any text, and running it again costs no money and writes no file."""
        if any(self._get_class_type(node_id) == INJECT_NODE_ID for node_id in self._cloned_node_ids):
            return False
        classes = [self._get_node_class(node_id) for node_id in self._cloned_node_ids]
        flags = [getattr(node_class, flag, False) for node_class in classes for flag in ("API_NODE", "OUTPUT_NODE")]
        return bool(classes) and not any(flags)

    @property
    def has_only_prompt(self) -> bool:
        """Whether Count Prompt's unchanged text is all the content that reaches the positive conditioning."""
        return self._positive_node_ids <= self._cloned_node_ids and not any(
            self._is_other_content(node_id, name)
            for node_id in self._positive_node_ids
            for name in self._graph.get_node(node_id)["inputs"]
        )

    def clone_nodes(self, builder: GraphBuilder, replace_text: Callable[[Link], list[Any]]) -> dict[str, list[Any]]:
        """Add the clones to `builder`, and return the links that replace the sampler's conditioning inputs, by name.

        Args:
            replace_text: Returns the link that an encoder's clone gets in place of a link to a string.
        """
        clones = {node_id: builder.node(self._get_class_type(node_id)) for node_id in sorted(self._cloned_node_ids)}
        for node_id, clone in clones.items():
            clone.inputs.update(self._graph.get_node(node_id)["inputs"])
            for name, link in self._get_links(node_id).items():
                if (node_id, name) in self._text_inputs:
                    clone.set_input(name, replace_text(link))
                elif link[0] in clones and self._is_conditioning(link):
                    clone.set_input(name, clones[link[0]].out(link[1]))
        links = self.sampler_links.items()
        return {name: clones[node_id].out(slot) for name, (node_id, slot) in links if node_id in clones}

    def _get_class_type(self, node_id: str) -> str:
        return self._graph.get_node(node_id)["class_type"]

    def _get_node_class(self, node_id: str) -> Any:
        return comfy_nodes.NODE_CLASS_MAPPINGS[self._get_class_type(node_id)]

    def _get_links(self, node_id: str) -> dict[str, Link]:
        inputs = self._graph.get_node(node_id)["inputs"]
        return {name: (value[0], int(value[1])) for name, value in inputs.items() if is_link(value)}

    def _resolve_link_type(self, link: Link) -> str:
        node_id, slot = link
        declared_type = self._get_node_class(node_id).RETURN_TYPES[slot]
        if isinstance(declared_type, list):  # the options of a combo
            return "COMBO"
        if str(declared_type) not in GENERIC_TYPES:
            return str(declared_type)
        input_types = [self._get_link_type(input_link) for input_link in self._get_links(node_id).values()]
        priorities = (*CONDITIONING_TYPES, *RENDERED_TYPES, "STRING", *CONTENT_FREE_TYPES)
        return next((name for name in priorities if name in input_types), GENERIC_TYPES[0])

    def _is_conditioning(self, link: Link) -> bool:
        return self._get_link_type(link) in CONDITIONING_TYPES

    def _iter_upstream_links(self, links: Sequence[Link], can_follow: Callable[[str, Link], bool]) -> Iterator[Link]:
        """Yield `links`, and once each, the inputs of their nodes that `can_follow` accepts by name and link."""
        pending = list(links)
        visited = set(links)
        while pending:
            link = pending.pop()
            yield link
            if self._get_class_type(link[0]) == COUNT_PROMPT_NODE_ID:
                continue
            for name, input_link in self._get_links(link[0]).items():
                if input_link not in visited and can_follow(name, input_link):
                    visited.add(input_link)
                    pending.append(input_link)

    def _find_conditioning_nodes(self, node_id: str, *, with_negative: bool = True) -> set[str]:
        """Return the ids of the nodes from which conditioning flows into `node_id`."""

        def can_follow(name: str, link: Link) -> bool:
            return self._is_conditioning(link) and (with_negative or not _is_negative(name))

        links = [link for name, link in self._get_links(node_id).items() if can_follow(name, link)]
        return {source_id for source_id, _ in self._iter_upstream_links(links, can_follow)}

    def _find_prompt_outputs(self, link: Link) -> set[Link]:
        """Return the outputs of Count Prompt nodes that `link` is derived from, other than through an image."""
        links = self._iter_upstream_links([link], lambda _, other: self._get_link_type(other) not in RENDERED_TYPES)
        return {output for output in links if self._get_class_type(output[0]) == COUNT_PROMPT_NODE_ID}

    def _is_prompt_text(self, link: Link) -> bool:
        """A text that is also derived from `prompt` has a box per object, which another number would contradict."""
        if self._get_link_type(link) != "STRING":
            return False
        slots = {slot for node_id, slot in self._find_prompt_outputs(link) if node_id in self._prompt_node_ids}
        return slots == {TEXT_SLOT}

    def _is_other_content(self, node_id: str, name: str) -> bool:
        if _is_negative(name):
            return False
        link = self._get_links(node_id).get(name)
        if (node_id, name) in self._text_inputs:  # an enhancer may have added to it
            return link not in [(prompt_node_id, TEXT_SLOT) for prompt_node_id in self._prompt_node_ids]
        if link:
            return self._get_link_type(link) not in (*CONDITIONING_TYPES, *CONTENT_FREE_TYPES)
        declarations = self._get_node_class(node_id).INPUT_TYPES()
        input_type, *_ = (declarations.get("required", {}) | declarations.get("optional", {})).get(name, [None])
        return input_type == "STRING" and bool(self._graph.get_node(node_id)["inputs"][name].strip())


def _is_negative(input_name: str) -> bool:
    return "negative" in input_name
