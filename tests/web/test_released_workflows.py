"""Workflows of earlier releases: tests/data/workflows/<commit>.json has a subset of their templates, without notes."""

import json

import pytest
from comfy_server import RELEASED_WORKFLOW_DIRECTORY, read_workflow
from front_end import export_api_graph, open_workflow, run_workflow, set_widgets

pytestmark = pytest.mark.browser
WORKFLOW_NAMES = [
    f"{path.stem}/{name}"
    for path in sorted(RELEASED_WORKFLOW_DIRECTORY.glob("*.json"))
    for name in json.loads(path.read_text(encoding="utf-8"))
]
FILE_DIRECTORIES = {  # by the node whose first widget is a file name
    "CheckpointLoaderSimple": "models/checkpoints",
    "ControlNetLoader": "models/controlnet",
    "UNETLoader": "models/diffusion_models",
    "CLIPLoader": "models/text_encoders",
    "VAELoader": "models/vae",
    "CLIPCountPotential": "models/count_token",
    "LoadCountToken": "models/embeddings",
    "LoadImage": "input",
}


@pytest.fixture(scope="module")
def placeholder_files(server):
    """An empty file for each model and image that a workflow names. Validation only checks that it exists."""
    nodes = [node for name in WORKFLOW_NAMES for node in read_workflow(name)["nodes"]]
    paths = {
        server.base_directory / FILE_DIRECTORIES[node["type"]] / node["widgets_values"][0]
        for node in nodes
        if node["type"] in FILE_DIRECTORIES
    }
    missing_paths = [path for path in paths if not path.exists()]
    for path in missing_paths:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.touch()
    yield
    for path in missing_paths:
        path.unlink()


@pytest.mark.parametrize("name", WORKFLOW_NAMES)
def test_released_workflow_passes_validation(page, server, placeholder_files, name):
    open_workflow(page, name)
    graph = export_api_graph(page)
    assert graph == server.load_workflow(name)
    assert server.request_json("/test/validate", graph) == {"error": None, "node_errors": {}}


def test_validation_fails_when_released_value_is_unknown(server):
    graph = server.load_workflow("08c804b/demo", IterativeOptimizeLoop={"method": "removed"})
    assert server.request_json("/test/validate", graph)["node_errors"]


@pytest.mark.parametrize(
    ("name", "count"), [pytest.param("08c804b/demo", 4, marks=pytest.mark.slow), ("bbc4f20/demo", 3)]
)
def test_released_demo_runs(page, name, count):
    open_workflow(page, name)
    set_widgets(page, "CountTokenInject", text=f"a photo of {count} apples")
    run_workflow(page, f"Verified: {count} apples.", "embedding:")
