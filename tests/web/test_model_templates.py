"""The templates for current models, against the official templates that they follow."""

import json
import re

import pytest
from comfy_server import create_node, find_node_id, read_workflow
from official_templates import (
    IMAGE_SIZE,
    SMALL_LOADER_TYPES,
    STEP_COUNT,
    convert_template,
    find_node_ids,
    find_sampler_id,
    is_link,
    read_template,
    run_template,
    write_input_images,
)

OFFICIAL_NAMES = {
    "z_image_count_sampler": "image_z_image_turbo",
    "krea2_count_sampler": "image_krea2_turbo_t2i",
    "qwen_image_edit_count": "image_qwen_image_2_1_image_edit",
    "moss_image_count_layout": "image_moss_image_t2i_bboxes",
}
USER_INPUTS = "text", "prompt", "images.", "seed"  # prefixes of the inputs that are content and not settings


def list_models(workflow):
    """Return the (directory, name, URL) of each model file that a node which is not muted names."""
    graphs = [workflow, *workflow.get("definitions", {}).get("subgraphs", [])]
    nodes = [node for graph in graphs for node in graph["nodes"] if not node["mode"]]
    models = [model for node in nodes for model in node["properties"].get("models", [])]
    return {(model["directory"], model["name"], model["url"]) for model in models}


def resolve_input(graph, value):
    """Return a constant, or the tree of nodes and settings behind a link, with every switch resolved."""
    if not is_link(value):
        return value
    node_id, slot = value
    class_type, inputs = graph[node_id]["class_type"], graph[node_id]["inputs"]
    if class_type == "ComfySwitchNode":
        return resolve_input(graph, inputs["on_true" if resolve_input(graph, inputs["switch"]) else "on_false"])
    if class_type == "PrimitiveBoolean":
        return inputs["value"]
    return class_type, slot, resolve_settings(graph, node_id)


def resolve_settings(graph, node_id):
    inputs = graph[node_id]["inputs"]
    return {name: resolve_input(graph, value) for name, value in inputs.items() if not name.startswith(USER_INPUTS)}


@pytest.fixture
def model_files(server, name):
    """An empty file for each model of the template `name`. Validation only checks that it exists."""
    models = list_models(read_workflow(name))
    paths = [server.base_directory / "models" / directory / filename for directory, filename, _ in models]
    missing_paths = [path for path in paths if not path.exists()]
    for path in missing_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    yield
    for path in missing_paths:
        path.unlink()


@pytest.mark.parametrize("name", OFFICIAL_NAMES)
def test_template_has_official_download_links(name):
    workflow = read_workflow(name)
    models = list_models(workflow)
    assert len(models) == 3
    assert models <= list_models(read_template(OFFICIAL_NAMES[name]))
    (note,) = (node["widgets_values"][0] for node in workflow["nodes"] if node["type"] == "MarkdownNote")
    assert all(f"({url}) in `models/{directory}`" in note for directory, _, url in models)


@pytest.mark.comfyui
@pytest.mark.parametrize("name", OFFICIAL_NAMES)
def test_template_passes_validation(server, model_files, name):
    graph = server.load_workflow(name)
    write_input_images(server, graph)
    assert server.request_json("/test/validate", graph) == {"error": None, "node_errors": {}}


@pytest.mark.slow
@pytest.mark.browser
@pytest.mark.parametrize("name", OFFICIAL_NAMES)
def test_template_has_official_settings(page, server, name):
    graph = server.load_workflow(name)
    official_graph = convert_template(page, OFFICIAL_NAMES[name])
    expected = resolve_settings(official_graph, find_sampler_id(official_graph))
    expected |= {"vae": resolve_settings(official_graph, find_node_id(official_graph, "VAEDecode"))["vae"]}
    settings = resolve_settings(graph, find_sampler_id(graph))
    assert {key: settings[key] for key in expected} == expected
    for enhancer_id in find_node_ids(graph, "TextGenerateV2"):
        official_id = find_node_id(official_graph, "TextGenerateV2")
        assert resolve_settings(graph, enhancer_id) == resolve_settings(official_graph, official_id)


def run_on_small_models(server, name, family, *, counts, reply=""):
    """Run a template with a counter that reads `counts` in successive images, and 3 objects in a source image."""
    graph = server.load_workflow(
        name,
        CountSampler={"steps": STEP_COUNT, "counter": ["counter", 0], "edit": False},
        CountPrompt={"counter": ["source_counter", 0]},
        EmptySD3LatentImage={"width": IMAGE_SIZE, "height": IMAGE_SIZE},
        ResolutionSelector={"megapixels": 0.1},
    )
    write_input_images(server, graph)
    for node_id in find_node_ids(graph, *SMALL_LOADER_TYPES):
        class_type = graph[node_id]["class_type"]
        inputs = {"reply": reply} if class_type == "CLIPLoader" else {}
        graph[node_id] = create_node(SMALL_LOADER_TYPES[class_type], family=family, run_id="", **inputs)
    graph["counter"] = create_node("StubCounterLoader", counts=counts, run_id="")
    graph["source_counter"] = create_node("StubCounterLoader", counts="3", run_id="")
    run = run_template(server, graph)
    return run, [event["text"] for event in run.select_events("encode")]


@pytest.mark.slow
@pytest.mark.comfyui
@pytest.mark.parametrize(
    ("name", "family", "counts", "expected_pattern", "generation_count"),
    [
        ("z_image_count_sampler", "z_image", "6,7", "a photo of 8 apples on a wooden table", 0),
        ("krea2_count_sampler", "krea2", "6,7", "Soft light falls on 8 apples.", 1),
        ("qwen_image_edit_count", "qwen_image_21", "4,5", "Add (3|three) apples", 0),
    ],
)
def test_template_rewrites_wrong_count(server, name, family, counts, expected_pattern, generation_count):
    run, texts = run_on_small_models(server, name, family, counts=counts, reply="Soft light falls on 7 apples.")
    assert any(re.fullmatch(expected_pattern, text) for text in texts), texts
    assert len(run.select_events("generate")) == generation_count
    assert run.verdict.startswith(f"Verified: {counts[-1]} apples.")


@pytest.mark.slow
@pytest.mark.comfyui
def test_layout_template_keeps_boxes_when_count_is_wrong(server):
    run, texts = run_on_small_models(server, "moss_image_count_layout", "moss_image", counts="6,7")
    (layout,) = (json.loads(text) for text in set(texts) if "apple" in text)
    assert layout["summary"]["caption"] == "a photo of 7 apples on a wooden table"
    assert [item["caption"] for item in layout["items"]] == ["apple"] * 7
    assert run.verdict.startswith("Verified: 7 apples.")
