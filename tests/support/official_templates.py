"""ComfyUI's official templates as API-format graphs on small models, and the edits that a user makes to them."""

import copy
import json
import uuid
from dataclasses import dataclass
from importlib.resources import files

import numpy as np
from comfy_server import create_node
from front_end import export_api_graph, open_workflow_data
from PIL import Image
from torch import Tensor

TEMPLATE_DIRECTORY = files("comfyui_workflow_templates_json") / "templates"
IMAGE_SIZE = 128
STEP_COUNT = 3
COUNT_SAMPLER_TYPES = {"KSampler": "CountSampler", "SamplerCustomAdvanced": "CountSamplerAdvanced"}
LORA_LOADER_TYPES = "LoraLoader", "LoraLoaderModelOnly", "LoadLoraModel"
SMALL_LOADER_TYPES = {"UNETLoader": "SmallModelLoader", "CLIPLoader": "SmallClipLoader", "VAELoader": "SmallVaeLoader"}
CONDITIONING_INPUTS = "guider", "positive", "conditioning"
TEXT_INPUTS = "text", "prompt"
# Of a switch whose enhancer is off, of Preview Any, and of a string primitive.
TYPED_TEXT_INPUTS = "on_false", "source", "value"


@dataclass(frozen=True)
class TemplateRun:
    """What SaveRunProbe saved. An event is a dict with a `type`: "generate", "encode" or "render"."""

    images: Tensor
    latent: Tensor
    verdict: str
    events: list

    def select_events(self, event_type):
        return [event for event in self.events if event["type"] == event_type]


def read_template(name):
    return json.loads((TEMPLATE_DIRECTORY / f"{name}.json").read_text(encoding="utf-8"))


def list_local_image_templates():
    """Yield the names of the image templates that have a sampler and local weights, the most used first."""
    groups = [group for group in read_template("index") if group.get("type") == "image"]
    entries = [entry for group in groups for entry in group["templates"] if "Video" not in entry.get("tags", [])]
    for entry in sorted(entries, key=lambda entry: -entry.get("usage", 0)):
        workflow = read_template(entry["name"])
        graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
        node_types = {node["type"] for graph in graphs for node in graph["nodes"]}
        if any("Sampler" in node_type for node_type in node_types) and "SaveVideo" not in node_types:
            yield entry["name"]


def convert_template(page, name):
    """Return the API-format graph that the front end submits for the template `name`."""
    open_workflow_data(page, read_template(name))
    return export_api_graph(page)


def is_link(value):
    return isinstance(value, list)


def find_node_ids(graph, *class_types):
    return [node_id for node_id, node in graph.items() if node["class_type"] in class_types]


def find_sampler_id(graph):
    (sampler_id,) = find_node_ids(graph, *COUNT_SAMPLER_TYPES, *COUNT_SAMPLER_TYPES.values())
    return sampler_id


def get_input_name(node, names):
    return next(name for name in names if name in node["inputs"])


def find_encoder_id(graph):
    """Return the id of the node that encodes the sampler's positive text."""
    node_id = find_sampler_id(graph)
    while "clip" not in graph[node_id]["inputs"]:
        node_id, _ = graph[node_id]["inputs"][get_input_name(graph[node_id], CONDITIONING_INPUTS)]
    return node_id


def find_typed_text_inputs(graph):
    """Return (node id, input name) of each widget that holds the user's prompt. A subgraph's input may fill several."""
    encoder = graph[find_encoder_id(graph)]
    value = encoder["inputs"][get_input_name(encoder, TEXT_INPUTS)]
    while is_link(value):
        node = graph[value[0]]
        value = node["inputs"][get_input_name(node, TYPED_TEXT_INPUTS)]
    return find_inputs(graph, value)


def find_inputs(graph, value):
    return [
        (node_id, name) for node_id, node in graph.items() for name in node["inputs"] if node["inputs"][name] == value
    ]


def write_input_images(server, graph):
    """Write a different image for each Load Image node of `graph`."""
    (server.base_directory / "input").mkdir(exist_ok=True)
    for seed, node_id in enumerate(find_node_ids(graph, "LoadImage")):
        pixels = np.random.default_rng(seed).integers(0, 256, (8, 8, 3), dtype=np.uint8)
        image = Image.fromarray(pixels).resize((IMAGE_SIZE, IMAGE_SIZE))
        image.save(server.base_directory / "input" / graph[node_id]["inputs"]["image"])


def create_small_graph(graph, family, *, text, reply=""):
    """Return `graph` with the prompt `text`, small sizes and the models of `family`, whose enhancer writes `reply`."""
    graph = copy.deepcopy(graph)
    for node_id, name in find_typed_text_inputs(graph):
        graph[node_id]["inputs"][name] = text
    encoder_clip_id, _ = graph[find_encoder_id(graph)]["inputs"]["clip"]
    for node_id, node in graph.items():
        class_type, inputs = node["class_type"], node["inputs"]
        if class_type == "CLIPLoader":
            clip_family = family if node_id == encoder_clip_id else "enhancer"
            graph[node_id] = create_node(SMALL_LOADER_TYPES[class_type], family=clip_family, reply=reply, run_id="")
        elif class_type in SMALL_LOADER_TYPES:
            graph[node_id] = create_node(SMALL_LOADER_TYPES[class_type], family=family, run_id="")
        elif class_type in LORA_LOADER_TYPES:
            links = {name: inputs[name] for name in ("model", "clip") if name in inputs}
            graph[node_id] = create_node("SmallLoraLoader", **links)
        elif class_type.startswith("Empty"):
            inputs |= {"width": IMAGE_SIZE, "height": IMAGE_SIZE}
        elif "resize_type.megapixels" in inputs:
            inputs["resize_type.megapixels"] = (IMAGE_SIZE / 1024) ** 2
        elif "steps" in inputs:
            inputs["steps"] = STEP_COUNT
    return graph


def replace_encoder_text(graph, text):
    """Return `graph` with `text` typed into its encoder node."""
    graph = copy.deepcopy(graph)
    encoder = graph[find_encoder_id(graph)]
    encoder["inputs"][get_input_name(encoder, TEXT_INPUTS)] = text
    return graph


def add_count_nodes(graph, counts, *, source_count=None, **sampler_inputs):
    """Return `graph` with Count Prompt on the wire of the typed prompt, and Count Sampler in place of its sampler.

    Args:
        counts: What the sampler's counter reads in successive images.
        source_count: If given, the first loaded image is Count Prompt's `source`, and has that many objects.
    """
    graph = copy.deepcopy(graph)
    consumers = find_typed_text_inputs(graph)
    node_id, name = consumers[0]
    text = graph[node_id]["inputs"][name]
    if graph[node_id]["class_type"].startswith("PrimitiveString"):
        text = [node_id, 0]
        consumers = find_inputs(graph, text)
    for node_id, name in consumers:
        graph[node_id]["inputs"][name] = ["count_prompt", 1]
    graph["count_prompt"] = create_node("CountPrompt", text=text)
    if source_count is not None:
        graph["source_counter"] = create_node("StubCounterLoader", counts=str(source_count), run_id="")
        source = [find_node_ids(graph, "LoadImage")[0], 0]
        graph["count_prompt"]["inputs"] |= {"source": source, "counter": ["source_counter", 0]}

    graph["counter"] = create_node("StubCounterLoader", counts=",".join(map(str, counts)), run_id="")
    (decoder_id,) = find_node_ids(graph, "VAEDecode")
    sampler = graph[find_sampler_id(graph)]
    sampler["class_type"] = COUNT_SAMPLER_TYPES[sampler["class_type"]]
    sampler["inputs"] |= {"prompt": ["count_prompt", 0], "vae": graph[decoder_id]["inputs"]["vae"]}
    sampler["inputs"] |= {"counter": ["counter", 0], **sampler_inputs}
    return graph


def run_template(server, graph):
    """Run `graph` with no cached model output, and return the image that it saves, its latent and its events."""
    graph = copy.deepcopy(graph)
    run_id = uuid.uuid4().hex
    (save_id,) = find_node_ids(graph, "SaveImage", "SaveImageAdvanced")
    sampler_id = find_sampler_id(graph)
    probe = create_node("SaveRunProbe", images=graph[save_id]["inputs"]["images"], latent=[sampler_id, 0], run_id="")
    if (class_type := graph[sampler_id]["class_type"]) not in COUNT_SAMPLER_TYPES:
        output_names = server.request_json(f"/object_info/{class_type}")[class_type]["output_name"]
        probe["inputs"]["verdict"] = [sampler_id, output_names.index("verdict")]
    graph["probe"] = probe
    for node in graph.values():
        if "run_id" in node["inputs"]:
            node["inputs"]["run_id"] = run_id
    run = server.run_successfully(graph)
    assert len(run.outputs[graph[save_id]["class_type"]]["images"]) == 1
    return TemplateRun(**server.load_tensor(run_id))
