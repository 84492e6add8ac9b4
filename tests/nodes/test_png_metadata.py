"""A saved PNG has the count result of its image or none, and results survive an unwritable temp directory."""

import json
import uuid

import pytest
from comfy_server import create_node
from fixtures import draw_scene
from PIL import Image

from count_token.core.image_io.tensors import to_pil

pytestmark = pytest.mark.comfyui
BATCH_SLOT = 0
LIST_SLOT = 1
FOREIGN_ENTRY = {
    "name": "4_apples",
    "verified": True,
    "verdict": "Verified: 4 apples.",
    "node": "results",
    "run": "old",
}


@pytest.fixture(params=["api", "ui"])
def extra_data(request):
    """The front end sends `extra_pnginfo`, and an API client usually does not."""
    return {"extra_pnginfo": {"workflow": {"nodes": []}}} if request.param == "ui" else {}


def create_save_node(source_id, slot=0):
    """The unique prefix keeps it out of ComfyUI's cache."""
    return create_node("SaveImage", images=[source_id, slot], filename_prefix=uuid.uuid4().hex)


def create_results_node(statuses):
    """ComfyUI includes the undeclared `nonce` in the cache key, and does not pass it on."""
    return create_node("FixedResults", statuses=statuses, nonce=uuid.uuid4().hex)


def read_saved_entries(server, graph, save_id, extra_data):
    """Run `graph`. Return, for each file of node `save_id`, the entries anywhere in its metadata."""
    server.run_successfully(graph, extra_data=extra_data)
    entries_by_file = []
    for path in sorted((server.base_directory / "output").glob(graph[save_id]["inputs"]["filename_prefix"] + "*")):
        with Image.open(path) as image:
            metas = [value.get("_meta", {}) for value in json.loads(image.info["prompt"]).values()]
            entries = [entry for meta in metas for entry in meta.get("count_token", [])]
            entries_by_file.append(entries + json.loads(image.info.get("count_token", "[]")))
    return entries_by_file


def read_saved_summaries(server, graph, save_id, extra_data):
    entries_by_file = read_saved_entries(server, graph, save_id, extra_data)
    return [[entry["verdict"] for entry in entries] for entries in entries_by_file]


def test_submitted_entries_are_not_saved(server, extra_data):
    results = create_results_node("failed") | {"_meta": {"count_token": [FOREIGN_ENTRY]}}
    if extra_data:
        extra_data["extra_pnginfo"]["count_token"] = [FOREIGN_ENTRY]
    graph = {"results": results, "save": create_save_node("results")}
    ((entry,),) = read_saved_entries(server, graph, "save", extra_data)
    assert entry.pop("run") != "old"
    assert entry == {"name": "failed", "verified": False, "verdict": "Status failed.\nIndex 0.", "node": "results"}
    graph["save"] = create_save_node("results")  # `results` is now cached
    assert read_saved_entries(server, graph, "save", extra_data) == [[]]


def test_saved_file_has_entry_of_its_branch(server, extra_data):
    graph = {"verified": create_results_node("verified"), "failed": create_results_node("failed")}
    graph["scaled"] = create_node("ImageScaleBy", image=["failed", 0], upscale_method="nearest-exact", scale_by=2.0)
    graph["blended"] = create_node(
        "ImageBlend", image1=["verified", 0], image2=["failed", 0], blend_factor=1.0, blend_mode="normal"
    )
    graph["cropped"] = create_node("ImageCrop", image=["verified", 0], width=4, height=4, x=0, y=0)
    expected = {
        "verified": ["Status verified.\nIndex 0."],
        "scaled": ["Status failed.\nIndex 0."],
        "blended": [],
        "cropped": [],
    }
    graph |= {f"save_{source_id}": create_save_node(source_id) for source_id in expected}
    # The later calls are cached, and read the files of the first.
    for source_id, summaries in expected.items():
        assert read_saved_summaries(server, graph, f"save_{source_id}", extra_data) == [summaries], source_id


@pytest.mark.parametrize(
    ("statuses", "slot", "expected"),
    [
        ("verified,failed", LIST_SLOT, [["Status verified.\nIndex 0."], ["Status failed.\nIndex 1."]]),
        ("verified,verified", BATCH_SLOT, [["Status verified."], ["Status verified."]]),
        ("verified,failed", BATCH_SLOT, [[], []]),
        ("error,verified", BATCH_SLOT, [[], []]),
        ("error,verified", LIST_SLOT, [[], []]),
    ],
    ids=["list", "uniform_batch", "mixed_batch", "batch_with_missing_entry", "list_with_missing_entry"],
)
def test_batch_image_is_saved_without_other_images_entries(server, extra_data, statuses, slot, expected):
    graph = {"results": create_results_node(statuses), "save": create_save_node("results", slot)}
    assert read_saved_summaries(server, graph, "save", extra_data) == expected


def test_saved_file_has_entry_of_its_list_item(server, extra_data):
    graph = {
        "statuses": create_node("SplitText", text="failed,failed;verified;unverified;error"),
        "results": create_results_node(["statuses", 0]),
        "save": create_save_node("results"),
    }
    saved_names = [[entry["name"] for entry in file] for file in read_saved_entries(server, graph, "save", extra_data)]
    assert saved_names == [["failed"], ["failed"], ["verified"], ["unverified"], []]


@pytest.mark.parametrize(
    "request_json", [{}, {"prompt": []}, {"prompt": {"1": 5, "2": {"_meta": None}}, "extra_data": 1}]
)
def test_prompt_handler_leaves_malformed_request_unchanged(comfy_nodes, request_json):
    from count_token.nodes.metadata import remove_submitted_entries

    assert remove_submitted_entries(json.loads(json.dumps(request_json))) == request_json


def test_unwritable_temp_directory_keeps_results(server):
    (server.base_directory / "input").mkdir(exist_ok=True)
    to_pil(draw_scene(apple=5)).save(server.base_directory / "input" / "five.png")
    graph = {
        "demo": create_node("LoadCountDemo"),
        "load": create_node("LoadImage", image="five.png"),
        "fix": create_node("FixCount", images=["load", 0], noun="5 apples", count=0, seed=0, counter=["demo", 3]),
        "save": create_save_node("fix"),
    }
    temp_directory = server.base_directory / "temp"
    temp_directory.mkdir(exist_ok=True)
    backup = temp_directory.rename(server.base_directory / "temp_backup")
    temp_directory.touch()  # unlike permissions, a file at that path also stops root
    try:
        run = server.run_successfully(graph)
    finally:
        temp_directory.unlink()
        backup.rename(temp_directory)
    output = run.outputs["FixCount"]
    assert output["status"] == ["verified", None]
    assert output["images"] == []
    assert output["text"][0].startswith("Verified: 5 apples.")
    assert str(temp_directory) in output["text"][1]
    assert (server.base_directory / "output" / run.outputs["SaveImage"]["images"][0]["filename"]).exists()
