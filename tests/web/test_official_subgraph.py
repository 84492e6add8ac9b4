"""Count Prompt and Count Sampler, added in the browser inside the subgraph of the official Z-Image-Turbo template."""

import pytest
from dummy_checkpoints import write_preview_decoders
from front_end import (
    get_result_texts,
    open_workflow_data,
    run_workflow,
    save_screenshot,
    set_widgets,
    wait_for_images,
)
from official_templates import IMAGE_SIZE, SMALL_LOADER_TYPES, STEP_COUNT, read_template
from result_display import VERIFIED_COLOR, get_box_color

pytestmark = [pytest.mark.browser, pytest.mark.slow]
# Functions for `edit_graph`, which act on the graph that the canvas shows.
EDITOR_SCRIPT = """
    const graph = app.canvas.graph;
    const findNode = type => graph.findNodesByType(type)[0];
    const setWidget = (node, name, value) => node.widgets.find(widget => widget.name == name).value = value;
    const addNode = (type, position) => Object.assign(graph.add(LiteGraph.createNode(type)), {pos: [...position]});
    const connectNodes = (source, output, target, input) => {
        if (!source.connect(output, target, target.findInputSlot(input))) throw Error(`cannot connect ${input}`);
    };
    const copyInputLink = (source, name, target) => {
        const link = graph.getLink(source.inputs.find(input => input.name == name).link);
        const input = target.inputs.find(input => input.name == name);
        if (link.originIsIoNode) graph.inputNode.slots[link.origin_slot].connect(input, target);
        else connectNodes(graph.getNodeById(link.origin_id), link.origin_slot, target, name);
    };
    const replaceNode = (oldNode, type) => {
        const node = addNode(type, oldNode.pos);
        for (const {name, value} of oldNode.widgets)
            if (node.widgets.some(widget => widget.name == name)) setWidget(node, name, value);
        for (const {name, link} of [...oldNode.inputs])
            if (link != null && node.findInputSlot(name) >= 0) copyInputLink(oldNode, name, node);
        for (const link of [...graph.links.values()].filter(link => link.origin_id == oldNode.id))
            node.connect(link.origin_slot, graph.getNodeById(link.target_id), link.target_slot);
        graph.remove(oldNode);
        return node;
    };
"""


def edit_graph(page, script, argument=None):
    page.evaluate(f"argument => {{ {EDITOR_SCRIPT} {script} }}", argument)


def enter_subgraph(page):
    edit_graph(page, "const node = graph.nodes.find(n => n.subgraph); app.canvas.openSubgraph(node.subgraph, node)")
    page.wait_for_function("app.canvas.graph !== app.graph")


def exit_subgraph(page):
    page.evaluate("app.extensionManager.command.execute('Comfy.Graph.ExitSubgraph')")
    page.wait_for_function("app.canvas.graph === app.graph")


def replace_loaders(page):
    script = """for (const [type, smallType] of Object.entries(argument))
        setWidget(replaceNode(findNode(type), smallType), 'family', 'z_image')"""
    edit_graph(page, script, SMALL_LOADER_TYPES)


def add_count_nodes(page):
    script = """
        const encoder = findNode('CLIPTextEncode');
        const prompt = addNode('CountPrompt', [encoder.pos[0], encoder.pos[1] - 300]);
        copyInputLink(encoder, 'text', prompt);
        connectNodes(prompt, 'text', encoder, 'text');
        const sampler = replaceNode(findNode('KSampler'), 'CountSampler');
        connectNodes(prompt, 'prompt', sampler, 'prompt');
        connectNodes(findNode('SmallVaeLoader'), 0, sampler, 'vae');
        connectNodes(addNode('StubCounterLoader', [sampler.pos[0], sampler.pos[1] - 300]), 0, sampler, 'counter');
    """
    edit_graph(page, script)


def set_stub_counts(page, counts):
    counter = "graph.nodes.find(node => node.subgraph).subgraph.findNodesByType('StubCounterLoader')[0]"
    edit_graph(page, f"setWidget({counter}, 'counts', argument)", counts)


def test_subgraph_node_shows_verdict_of_nodes_added_inside(page, server):
    write_preview_decoders(server.base_directory / "models")
    open_workflow_data(page, read_template("image_z_image_turbo"))
    subgraph_type = page.evaluate("app.graph.nodes.find(node => node.subgraph).type")
    enter_subgraph(page)
    replace_loaders(page)
    add_count_nodes(page)
    save_screenshot(page, "template_inside")
    exit_subgraph(page)
    set_widgets(page, subgraph_type, text="a photo of 5 apples", width=IMAGE_SIZE, height=IMAGE_SIZE, steps=STEP_COUNT)

    set_stub_counts(page, "5")
    run_workflow(page, "Verified: 5 apples.", "No strategy")
    assert get_result_texts(page)[subgraph_type].startswith("Verified: 5 apples.")
    assert get_box_color(page, subgraph_type) == VERIFIED_COLOR
    (first_filename,) = wait_for_images(page, "SaveImage", 1)
    save_screenshot(page, "template_correct")

    set_widgets(page, subgraph_type, text="a photo of 7 apples")
    set_stub_counts(page, "14,7")
    run_workflow(page, "Verified: 7 apples.", "Strategies used: retype.")
    verdict = get_result_texts(page)[subgraph_type]
    assert verdict.startswith("Verified: 7 apples.")
    assert "plain (14) → retype" in verdict
    assert get_box_color(page, subgraph_type) == VERIFIED_COLOR
    assert wait_for_images(page, "SaveImage", 1) != [first_filename]
    save_screenshot(page, "template_rewritten")
