"""Tells a node whether other nodes use some of its outputs, so that it can skip computing them.

ComfyUI caches a node by its inputs, whatever is linked to its outputs. So a node returns `is_output_linked` from
`fingerprint_inputs`, which makes the answer part of the cache key, and asks `can_skip_outputs` when it executes.
"""

from collections.abc import Collection, Mapping
from typing import Any

from comfy_api.latest import io
from comfy_execution.graph_utils import is_link
from comfy_execution.utils import get_executing_context
from server import PromptServer


def is_output_linked(slots: Collection[int]) -> bool:
    """Return whether the running graph links one of the current node's output `slots`, or True if that is unknown."""
    context = get_executing_context()
    if context is None or not hasattr(PromptServer, "instance"):
        return True
    # `fingerprint_inputs` gets an empty hidden prompt, so the graph comes from the queue.
    running_items, _ = PromptServer.instance.prompt_queue.get_current_queue_volatile()
    graph: Mapping[str, Any] = next((item[2] for item in running_items if item[1] == context.prompt_id), {})
    if context.node_id not in graph:  # another node's expansion created it
        return True
    values = (value for node in graph.values() for value in node.get("inputs", {}).values())
    return any(is_link(value) and value[0] == context.node_id and value[1] in slots for value in values)


def can_skip_outputs(slots: Collection[int], hidden: io.HiddenHolder) -> bool:
    """Return whether none of `slots` is linked, and the cache key says so: a submitted graph can preset that key."""
    context = get_executing_context()
    if context is None or is_output_linked(slots):
        return False
    return hidden.prompt[context.node_id].get("is_changed") == [False]
