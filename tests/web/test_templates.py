"""The templates in ComfyUI's front end."""

import pytest
from comfy_server import (
    CORRECT_BASELINE_SEED,
    TEMPLATE_NAMES,
    create_node,
    find_node_id,
    get_token_filename,
    read_workflow,
)
from fixtures import draw_scene
from front_end import (
    connect_demo_counter,
    export_api_graph,
    get_result_texts,
    open_api_graph,
    open_workflow,
    run_workflow,
    save_screenshot,
    set_widgets,
    wait_for_images,
)

from count_token.core.image_io.tensors import read_image, to_pil

pytestmark = pytest.mark.browser
NODES_WITH_NAME_OUTPUT = {"IterativeOptimizeLoop", "LoadCountToken", "FixCount", "ArrangeCount"}
NODES_WITH_NAME_OUTPUT |= {"CountSampler", "CountSamplerAdvanced"}
OVERLAPPING_NODES_SCRIPT = """app.graph.nodes.flatMap((node, index) => app.graph.nodes.slice(0, index)
    .filter(other => LiteGraph.overlapBounding(node.getBounding(), other.getBounding()))
    .map(other => [node.type, other.type]))"""
# As a user would: Count Sampler gets the KSampler's links and values, and Count Token Inject the positive prompt's.
REPLACE_KSAMPLER_SCRIPT = """() => {
    const replaceNode = (oldNode, type) => {
        const newNode = app.graph.add(LiteGraph.createNode(type));
        newNode.pos = [...oldNode.pos];
        for (const link of [...app.graph.links.values()]) {
            const [source, target] = [link.origin_id, link.target_id].map(id => app.graph.getNodeById(id));
            if (target == oldNode) source.connect(link.origin_slot, newNode, oldNode.inputs[link.target_slot].name);
            if (source == oldNode)
                newNode.connect(newNode.outputs.findIndex(o => o.type == link.type), target, link.target_slot);
        }
        oldNode.widgets.forEach((widget, index) => newNode.widgets[index].value = widget.value);
        app.graph.remove(oldNode);
        return newNode;
    };
    const [ksampler] = app.graph.findNodesByType('KSampler');
    const inject = replaceNode(ksampler.getInputNode(ksampler.findInputSlot('positive')), 'CountTokenInject');
    const sampler = replaceNode(ksampler, 'CountSampler');
    inject.connect(0, sampler, sampler.findInputSlot('prompt'));
    app.graph.findNodesByType('LoadCountDemo')[0].connect(2, sampler, sampler.findInputSlot('vae'));
}"""


def count_saved_objects(server, evaluator, filename, noun):
    return evaluator.evaluate_image(read_image(server.base_directory / "output" / filename)[0], [noun]).counts[0]


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_template_opens_intact(page, server, name):
    page.clear_page_errors()
    open_workflow(page, name)
    assert not page.page_errors()
    assert page.evaluate("app.graph.nodes.every(node => LiteGraph.registered_node_types[node.type])")
    assert not page.evaluate(OVERLAPPING_NODES_SCRIPT)
    save_screenshot(page, name)
    assert export_api_graph(page) == server.load_workflow(name)
    page.evaluate("app.graph.nodes.forEach(node => node.mode = LiteGraph.ALWAYS)")
    assert export_api_graph(page) == server.load_workflow(name, unmute=True)


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_template_documents_its_requirements(name):
    nodes = read_workflow(name)["nodes"]
    assert any(node["type"] == "MarkdownNote" for node in nodes)
    for node in nodes:
        if node["type"] in ("CheckpointLoaderSimple", "UNETLoader", "CLIPLoader", "VAELoader", "ControlNetLoader"):
            assert node["properties"]["models"][0]["name"] == node["widgets_values"][0]


@pytest.mark.parametrize("name", ["count_objects", "krea2_count_sampler", "z_image_count_sampler"])
def test_template_connects_wevisone_when_unmuted(server, name):
    graph = server.load_workflow(name, unmute=True)
    counter_id = find_node_id(graph, "HostCounter")
    assert counter_id not in server.load_workflow(name)
    assert graph[graph[counter_id]["inputs"]["clip"][0]]["inputs"]["clip_name"].startswith("wevisone_vl")
    assert [counter_id, 0] in [node["inputs"].get("counter") for node in graph.values()]


def test_count_template_validates_without_wevisone_file(page, server):
    (server.base_directory / "input").mkdir(exist_ok=True)
    to_pil(draw_scene(apple=7)).save(server.base_directory / "input" / "example.png")
    open_workflow(page, "count_objects")
    assert server.request_json("/test/validate", export_api_graph(page)) == {"error": None, "node_errors": {}}


@pytest.mark.parametrize("name", TEMPLATE_NAMES)
def test_template_names_saved_image_by_status(server, name):
    inputs = {node["class_type"]: node["inputs"] for node in server.load_workflow(name).values()}
    if inputs.keys() & NODES_WITH_NAME_OUTPUT:
        assert isinstance(inputs["SaveImage"]["filename_prefix"], list)


@pytest.mark.parametrize(
    ("name", "expected_text"),
    [
        ("no_download_token_search", "Verified: 7 apples."),
        pytest.param("no_download_train_token", "on average", marks=pytest.mark.slow),
        pytest.param("bbc4f20/two_nouns", "Verified: 3 cats and 2 dogs.", marks=pytest.mark.slow),
        pytest.param("bbc4f20/sigmas", "Verified: ", marks=pytest.mark.slow),
        pytest.param("bbc4f20/count_list", "Verified: 6 ", marks=pytest.mark.slow),
    ],
)
def test_token_template_saves_embedding(page, server, name, expected_text):
    open_workflow(page, name)
    if name == "no_download_train_token":
        set_widgets(page, "MetaDomainTrainer", budget=60)
    run_workflow(page, expected_text, "Saved in output/embeddings")
    embedding_name = get_result_texts(page)["SaveCountToken"].split("embedding:")[1].split()[0]
    assert (server.base_directory / "output" / "embeddings" / f"{embedding_name}.safetensors").exists()
    assert not any("count_token_text" in node["inputs"] for node in export_api_graph(page).values())
    save_screenshot(page, name.replace("/", "_"))


@pytest.mark.parametrize(
    ("name", "node_type", "apple_count"), [("fix_count", "FixCount", 9), ("arrange_copies", "ArrangeCount", 1)]
)
def test_editing_template_reaches_target_count(page, server, demo_evaluator, name, node_type, apple_count):
    to_pil(draw_scene(apple=apple_count)).save(server.base_directory / "input" / f"{name}.png")
    open_workflow(page, name)
    connect_demo_counter(page, node_type)
    set_widgets(page, "LoadImage", image=f"{name}.png")
    set_widgets(page, node_type, noun="7 apples")
    if node_type == "ArrangeCount":  # the demo's counter detects only objects of the demo's size
        set_widgets(page, node_type, width=256, height=256, size=0.14)
    run_workflow(page, "Verified: 7 apples.")
    (filename,) = wait_for_images(page, "SaveImage", 1)
    assert filename.startswith("7_apples_0")
    assert count_saved_objects(server, demo_evaluator, filename, "apples") == 7
    wait_for_images(page, node_type, 1)
    if node_type == "FixCount":
        wait_for_images(page, "MaskPreview", 1)
    save_screenshot(page, name)


def test_counting_book_saves_image_per_count(page, server, demo_evaluator):
    open_workflow(page, "bbc4f20/counting_book")
    set_widgets(page, "CountList", counts="1-2")
    run_workflow(page, "✓ Verified: 1 apple.", "✓ Verified: 2 apples.")
    for count, filename in enumerate(wait_for_images(page, "SaveImage", 2), 1):
        assert filename.startswith(f"{count}_apple")
        assert "unverified" not in filename
        assert count_saved_objects(server, demo_evaluator, filename, "apples") == count
    wait_for_images(page, "ArrangeCount", 2)
    save_screenshot(page, "counting_book")


@pytest.fixture(scope="module")
def token_filename(server):
    graph = server.load_workflow("no_download_token_search", IterativeOptimizeLoop={"seed": CORRECT_BASELINE_SEED})
    return get_token_filename(server.run_successfully(graph))


def test_reproduce_template_renders_saved_result(page, token_filename):
    open_workflow(page, "reproduce_saved_image")
    set_widgets(page, "LoadCountToken", file=token_filename)
    run_workflow(page, "Verified: 7 apples.")
    wait_for_images(page, "SaveImage", 1)
    save_screenshot(page, "reproduce_saved_image")


def test_load_token_runs_without_other_nodes(page, token_filename):
    open_api_graph(page, {"1": create_node("LoadCountToken", file=token_filename)})
    run_workflow(page, f"a photo of embedding:{token_filename.removesuffix('.safetensors')} apples")


def test_count_sampler_replaces_ksampler(page, server, demo_evaluator):
    settings = {"seed": 5, "steps": 12, "cfg": 3, "sampler_name": "dpmpp_2m", "scheduler": "normal", "denoise": 1}
    links = {"model": ["1", 0], "positive": ["2", 0], "negative": ["3", 0], "latent_image": ["4", 0]}
    builtin_graph = {
        "1": create_node("LoadCountDemo", model="demo-base"),
        "2": create_node("CLIPTextEncode", clip=["1", 1], text="a cartoon of 11 cups"),
        "3": create_node("CLIPTextEncode", clip=["1", 1], text=""),
        "4": create_node("EmptyLatentImage", width=256, height=256, batch_size=1),
        "5": create_node("KSampler", **settings, **links),
        "6": create_node("VAEDecode", samples=["5", 0], vae=["1", 2]),
        "7": create_node("SaveImage", images=["6", 0], filename_prefix="swapped"),
    }
    open_api_graph(page, builtin_graph)
    page.evaluate(REPLACE_KSAMPLER_SCRIPT)
    graph = export_api_graph(page)
    assert settings.items() <= graph[find_node_id(graph, "CountSampler")]["inputs"].items()
    run_workflow(page, "Verified: 11 cups.", "Strategies used: ")
    (filename,) = wait_for_images(page, "SaveImage", 1)
    assert count_saved_objects(server, demo_evaluator, filename, "cups") == 11
    wait_for_images(page, "CountSampler", 1)
    save_screenshot(page, "swapped")


def test_server_serves_help_page(page):
    assert page.evaluate("fetch('/extensions/count-token/docs/CountObjects.md').then(r => r.status)") == 200
