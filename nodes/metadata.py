"""Writes each image's count result, and no other image's, into the metadata of the file that a save node makes.

ComfyUI has one PROMPT and one EXTRA_PNGINFO object per run, and every save node serializes them into every file. A
fixed value there would also describe the run's other images, so the stored value resolves when it is serialized.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import islice, takewhile
from typing import Any
from weakref import WeakValueDictionary

from comfy_api.latest import io
from comfy_execution.utils import ExecutionContext, get_executing_context
from torch import Tensor

METADATA_KEY = "count_token"
METADATA_INPUTS = (io.Hidden.prompt, io.Hidden.extra_pnginfo)  # the hidden inputs that `record_entry` needs
IMAGE_INPUT_NAMES = ("images", "image", "samples")
# Built-in nodes that map each input image to one output image with the same objects.
COUNT_PRESERVING_NODES = frozenset(
    {"VAEDecode", "VAEDecodeTiled", "ImageScaleBy", "ImageScaleToTotalPixels", "ImageUpscaleWithModel", "SaveImage"}
)

Entry = dict[str, Any]


@dataclass
class _NodeCall:
    """One call of a node. ComfyUI makes one for each item of a list input."""

    entries: list[Entry] = field(default_factory=list)  # one per image
    batch_sizes: dict[int, list[int]] = field(default_factory=dict)  # by output slot, one per list item

    def split_entries(self, slot: int) -> list[list[Entry]]:
        """Return, for each list item of output `slot`, the entries that hold for every image in that item."""
        batch_sizes = self.batch_sizes.get(slot, [0])
        if sum(batch_sizes) != len(self.entries):  # they cannot be matched to the images
            return [[] for _ in batch_sizes]
        entries = iter(self.entries)
        return [_merge_entries(list(islice(entries, batch_size))) for batch_size in batch_sizes]


class _LazyEntries(list[Entry]):
    """Iterates over the entries of the image that the executing node is saving.

    The underlying list stays empty, so any other reader, such as the history, gets no entry.
    """

    def __init__(self, graph: Mapping[str, Any]) -> None:
        super().__init__()
        self.graph = graph
        self.calls: dict[str, dict[int, _NodeCall]] = {}  # by node id, then by list index

    def get_call(self, context: ExecutionContext) -> _NodeCall:
        return self.calls.setdefault(context.node_id, {}).setdefault(context.list_index or 0, _NodeCall())

    def __iter__(self) -> Iterator[Entry]:
        context = get_executing_context()
        source = _find_image_source(self.graph, context.node_id) if context else None
        if source is None:
            return iter(())
        node_id, slot = source
        calls = self.calls.get(node_id, {})
        items = [entries for index in sorted(calls) for entries in calls[index].split_entries(slot)]
        if not items or sorted(calls) != list(range(len(calls))):  # an unrecorded call shifts the later indices
            return iter(())
        return iter(items[min(context.list_index or 0, len(items) - 1)])  # ComfyUI repeats a short list's last item

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """Copy as a plain list, without the graph."""
        return list, (list(self),)


_entries_by_node: WeakValueDictionary[tuple[str, str], _LazyEntries] = WeakValueDictionary()  # by prompt id and node id


def _get_batch_size(value: Any) -> int:
    """Return the number of images in an IMAGE or a LATENT, and 0 for any other type."""
    tensor = value.get("samples") if isinstance(value, dict) else value
    return len(tensor) if isinstance(tensor, Tensor) else 0


def _merge_entries(entries: list[Entry]) -> list[Entry]:
    """Return one entry with what a batch's `entries` have in common, or none if `name` or `verified` differs."""
    if len(entries) < 2:
        return entries
    first = entries[0]
    if any((entry["name"], entry["verified"]) != (first["name"], first["verified"]) for entry in entries):
        return []
    rows = zip(*(entry["verdict"].splitlines() for entry in entries), strict=False)
    summary = "\n".join(row[0] for row in takewhile(lambda row: len(set(row)) == 1, rows))
    common = {key: value for key, value in first.items() if all(entry.get(key) == value for entry in entries)}
    return [common | {"verdict": summary}]


def _find_image_source(graph: Mapping[str, Any], node_id: str) -> tuple[str, int] | None:
    """Return the node id and output slot that `node_id` gets its image from, looking through COUNT_PRESERVING_NODES."""
    inputs = graph.get(node_id, {}).get("inputs", {})
    links = [inputs[name] for name in IMAGE_INPUT_NAMES if isinstance(inputs.get(name), list)]
    if len(links) != 1:
        return None
    source_id, slot = links[0]
    if graph[source_id]["class_type"] in COUNT_PRESERVING_NODES:
        return _find_image_source(graph, source_id)
    return source_id, slot


def record_entry(entry: Mapping[str, Any], hidden: io.HiddenHolder) -> None:
    """Attach `entry` to the executing node's next image. Call it once per image, in order, before `record_outputs`.

    It is stored in `hidden.extra_pnginfo`, or for an API request without one, in the node's `_meta` in `hidden.prompt`.
    """
    context = get_executing_context()
    if context is None or context.node_id not in hidden.prompt:
        return
    container = hidden.extra_pnginfo
    if container is None:
        container = hidden.prompt[context.node_id].setdefault("_meta", {})
    if not isinstance(container.get(METADATA_KEY), _LazyEntries):
        container[METADATA_KEY] = _LazyEntries(hidden.prompt)
    lazy_entries = container[METADATA_KEY]
    _entries_by_node[context.prompt_id, context.node_id] = lazy_entries
    lazy_entries.get_call(context).entries.append({**entry, "node": context.node_id, "run": context.prompt_id})


def record_outputs(outputs: Sequence[Any]) -> None:
    """Record the batch sizes of the executing node's `outputs`, by which its entries are matched to their images."""
    context = get_executing_context()
    lazy_entries = _entries_by_node.get((context.prompt_id, context.node_id)) if context else None
    if lazy_entries is None:
        return
    batch_sizes = lazy_entries.get_call(context).batch_sizes
    for slot, output in enumerate(outputs):
        batch_sizes[slot] = [_get_batch_size(item) for item in (output if isinstance(output, list) else [output])]


def remove_submitted_entries(request: dict[str, Any]) -> dict[str, Any]:
    """Remove the entries in a POST /prompt `request`. A graph taken from a saved file contains that file's."""
    nodes = _get_dict(request, "prompt")
    containers = [_get_dict(_get_dict(nodes, node_id), "_meta") for node_id in nodes]
    for container in [*containers, _get_dict(_get_dict(request, "extra_data"), "extra_pnginfo")]:
        container.pop(METADATA_KEY, None)
    return request


def _get_dict(parent: Mapping[str, Any], key: str) -> dict[str, Any]:
    """Return `parent[key]` if it is a dict, else an empty one: ComfyUI validates a request only after its handlers."""
    value = parent.get(key)
    return value if isinstance(value, dict) else {}
