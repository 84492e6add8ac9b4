"""The nodes' schemas keep what saved workflows and API clients depend on, and every socket is documented."""

import json

import pytest
from fixtures import DATA_DIRECTORY, REPOSITORY_ROOT
from node_runner import get_node_classes

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("comfy_nodes")]
# /object_info at commit bbc4f20, with no model files, in the form that `get_contract` returns.
RELEASED_CONTRACTS = json.loads((DATA_DIRECTORY / "released_object_info.json").read_text(encoding="utf-8"))
# The differences that CHANGELOG.md lists.
NEW_NODE_IDS = "CountPrompt", "CountLayout", "CountEditor"
INTERNAL_NODE_IDS = "CountTextVariant", "CountSamplerResume"
NODES_WITH_LIST_OUTPUTS = {"CountSampler", "CountSamplerAdvanced", "FixCount"}
NODES_WITH_AUTOMATIC_CFG = {"FixCount", "ArrangeCount"}
NODES_WITH_EDITOR_INPUT = {"CountSampler", "CountSamplerAdvanced", "FixCount"}
NODES_WITH_BBOXES_INPUT = {"CountObjects", "FixCount"}


def get_input_contract(name, input_type, widget_options):
    """Return [name, type, options] without the tooltip. ComfyUI's lists of samplers and schedulers appear by name."""
    from comfy.samplers import KSampler

    options = {key: value for key, value in widget_options.items() if key != "tooltip"}
    for key in ("multiline", "multiselect"):  # V3 schemas state these defaults explicitly
        if options.get(key) is False:
            del options[key]
    for list_name in ("SAMPLERS", "SCHEDULERS"):
        if options.get("options") == getattr(KSampler, list_name):
            options["options"] = list_name
    return [name, input_type, options]


def get_contract(node_id):
    info = get_node_classes()[node_id].GET_NODE_INFO_V1()
    contract = {key: info[key] for key in ("display_name", "is_input_list", "output_node")}
    for section in ("required", "optional"):
        inputs = info["input"].get(section, {})
        contract[section] = [get_input_contract(name, *declaration) for name, declaration in inputs.items()]
    outputs = zip(info["output_name"], info["output"], info["output_is_list"], strict=True)
    return contract | {"outputs": [list(output) for output in outputs]}


def apply_documented_changes(node_id, contract):
    if node_id in NODES_WITH_LIST_OUTPUTS:
        contract = contract | {"outputs": [[name, output_type, True] for name, output_type, _ in contract["outputs"]]}
    if node_id in NODES_WITH_AUTOMATIC_CFG:
        optional_inputs = [
            [name, input_type, options | {"default": 0.0} if name == "cfg" else options]
            for name, input_type, options in contract["optional"]
        ]
        contract = contract | {"optional": optional_inputs}
    if node_id in NODES_WITH_BBOXES_INPUT:
        contract = contract | {"optional": [*contract["optional"], ["bboxes", "BOUNDING_BOX", {"forceInput": True}]]}
    if node_id == "FixCount":
        contract = contract | {"optional": [*contract["optional"], ["extend", "BOOLEAN", {"default": False}]]}
    if node_id in NODES_WITH_EDITOR_INPUT:
        contract = contract | {"optional": [*contract["optional"], ["editor", "COUNT_EDITOR", {}]]}
    if node_id == "ArrangeCount":
        required_inputs = [
            [name, input_type, options | {"max": 4096, "step": 4} if name in ("width", "height") else options]
            for name, input_type, options in contract["required"]
        ]
        new_inputs = [["variation", "BOOLEAN", {"default": True}], ["background_color", "STRING", {"default": ""}]]
        contract = contract | {"required": required_inputs, "optional": [*contract["optional"], *new_inputs]}
    if node_id == "YOLODynamicScale":
        (name, input_type, options), *others = contract["required"]
        contract = contract | {"required": [[name, input_type, {"options": [*options["options"], "clip"]}], *others]}
    if node_id == "HostCounter":  # WeVisOne-VL has no MODEL
        contract = contract | {"required": [], "optional": [*contract["required"], *contract["optional"]]}
        contract["display_name"] = "Host Counter (WeVisOne-VL, SAM 3, RT-DETR)"
    return contract


def test_extension_registers_released_node_ids():
    assert list(get_node_classes()) == [*RELEASED_CONTRACTS, *NEW_NODE_IDS, *INTERNAL_NODE_IDS]


@pytest.mark.parametrize("node_id", RELEASED_CONTRACTS)
def test_schema_matches_released_contract(node_id, monkeypatch):
    monkeypatch.setattr("count_token.nodes.model_paths.get_directories", lambda key: [])  # other tests save files
    assert get_contract(node_id) == apply_documented_changes(node_id, RELEASED_CONTRACTS[node_id])


@pytest.mark.parametrize("node_id", [*RELEASED_CONTRACTS, *NEW_NODE_IDS])
def test_node_documents_every_socket(node_id):
    schema = get_node_classes()[node_id].GET_SCHEMA()
    help_page = (REPOSITORY_ROOT / "web" / "docs" / f"{node_id}.md").read_text(encoding="utf-8")
    assert schema.description
    assert schema.search_aliases
    for socket in [*schema.inputs, *schema.outputs]:
        assert socket.tooltip, socket.id
        assert f"`{socket.id}`" in help_page
