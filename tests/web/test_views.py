"""Results in Nodes 2.0, subgraphs and App mode. A graph without the extension's nodes is unaffected."""

import json

import pytest
from comfy_server import create_node
from front_end import (
    block_run,
    create_page,
    get_result_texts,
    get_toast_history,
    load_front_end,
    open_api_graph,
    open_workflow,
    replace_loader_with_demo,
    run_workflow,
    save_screenshot,
    set_widgets,
    switch_tab,
    wait_for_text,
    wait_until_finished,
)
from playwright.sync_api import expect
from result_display import (
    FAILED_COLOR,
    NO_COLOR,
    SAMPLER_NODE,
    SEARCH_NODE,
    UNVERIFIED_COLOR,
    VERIFIED_COLOR,
    VERIFIED_HEADLINE,
    configure_sampler_to_fail,
    configure_search_to_fail,
    get_box_color,
    open_sampler_template,
    open_search_template,
    wait_for_drawn_output,
)

pytestmark = pytest.mark.browser


@pytest.fixture
def vue_nodes(page):
    """Enables Nodes 2.0."""
    page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', true)")
    yield
    page.evaluate("app.extensionManager.setting.set('Comfy.VueNodes.Enabled', false)")
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', false)")


def convert_to_subgraph(page, *node_types):
    """Convert the nodes of `node_types` to a subgraph, and return the new node's type."""
    script = """types => {
        const nodes = types.flatMap(type => app.graph.findNodesByType(type));
        return app.graph.convertToSubgraph(new Set(nodes)).node.type;
    }"""
    return page.evaluate(script, node_types)


def add_subgraph_instance(page, subgraph_type, statuses):
    script = """([type, statuses]) => {
        const [instance, source] = [type, 'PrimitiveString'].map(name => app.graph.add(LiteGraph.createNode(name)));
        [instance.pos, source.pos] = [[600, 500], [100, 500]];
        source.widgets[0].value = statuses;
        source.connect(0, instance, 0);
    }"""
    page.evaluate(script, [subgraph_type, statuses])


def get_headlines(page, node_type):
    """Return the first line and the color of the result box of each node of `node_type`."""
    script = """type => app.graph.findNodesByType(type)
        .map(node => node.widgets.find(w => w.name == 'count_token_text'))
        .map(box => [box.value.split('\\n')[0], box.element.style.backgroundColor])"""
    return page.evaluate(script, node_type)


def toggle_app_mode(page):
    page.evaluate("app.extensionManager.command.execute('Comfy.ToggleLinear')")


def test_vue_nodes_show_latest_result(page, vue_nodes):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE)
    box = page.locator('[data-node-id="4"] textarea[readonly]')
    assert VERIFIED_HEADLINE in box.input_value()
    assert not box.is_editable()
    page.locator('[data-node-id="4"] img[src*="type=temp"]').wait_for()  # the comparison image
    assert page.locator('[data-node-id="4"] img').count() == 1
    expect(box).to_have_css("background-color", VERIFIED_COLOR)
    page.locator('[data-node-id="4"]').get_by_text("Count Search").click()
    page.evaluate("app.extensionManager.setting.set('Comfy.RightSidePanel.IsOpen', true)")
    panel_text = "[...document.querySelectorAll('[data-testid=properties-panel] textarea')].map(e => e.value).join()"
    page.wait_for_function(f"{panel_text}.includes('{VERIFIED_HEADLINE}')")
    save_screenshot(page, "nodes_2")
    configure_search_to_fail(page, budget=5)
    run_workflow(page, "100 apples", "Try ")
    expect(box).to_have_css("background-color", FAILED_COLOR)
    page.wait_for_function(f"{panel_text}.includes('MISS') && !{panel_text}.includes('{VERIFIED_HEADLINE}')")
    save_screenshot(page, "nodes_2_failed")


@pytest.mark.parametrize("ending", ["cancel", "error"])
def test_vue_nodes_remove_previous_image(page, server, vue_nodes, ending):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE)
    images = page.locator('[data-node-id="4"] img')
    box = page.locator('[data-node-id="4"] textarea[readonly]')
    page.locator('[data-node-id="4"] img[src*="type=temp"]').wait_for()
    if ending == "cancel":
        configure_search_to_fail(page, budget=5000)
        with block_run(page, server):
            page.locator('[data-node-id="4"] img[src^="blob:"]').wait_for()
            server.request_json("/interrupt", {})
            wait_until_finished(page)
        expect(box).to_have_value("Cancelled.")
    else:
        set_widgets(page, "CountTokenInject", text="a photo of 7 giraffes")
        run_workflow(page)
        assert box.input_value().startswith("Error:")
        assert "giraffes" in box.input_value()
    expect(images).to_have_count(0)
    assert get_box_color(page, SEARCH_NODE) == (NO_COLOR if ending == "cancel" else FAILED_COLOR)
    save_screenshot(page, f"nodes_2_{ending}")


def test_subgraph_node_shows_result_of_nested_sampler(page, request):
    open_sampler_template(page)
    configure_sampler_to_fail(page)
    outer_type = convert_to_subgraph(page, convert_to_subgraph(page, SAMPLER_NODE), "CountTokenInject")
    run_workflow(page, "MISS:")
    assert get_result_texts(page)[outer_type].startswith("MISS:")
    assert get_box_color(page, outer_type) == FAILED_COLOR
    assert "MISS" not in page.evaluate("app.graphToPrompt().then(JSON.stringify)")
    save_screenshot(page, "subgraph")
    request.getfixturevalue("vue_nodes")
    expect(page.locator("[data-node-id] textarea[readonly]")).to_have_value(get_result_texts(page)[outer_type])
    save_screenshot(page, "subgraph_nodes_2")
    enter_subgraph = "node = app.canvas.graph.nodes.find(n => n.subgraph), app.canvas.openSubgraph(node.subgraph, node)"
    for _ in range(2):
        page.evaluate(f"() => {{ let node; {enter_subgraph} }}")
    page.locator('[data-node-id] img[src*="type=temp"]').wait_for()
    wait_for_text(page, "MISS:")
    save_screenshot(page, "subgraph_inside")


def test_subgraph_node_shows_final_count_then_error(page):
    open_workflow(page, "sdxl_turbo_save_embedding")
    replace_loader_with_demo(page)
    set_widgets(page, "CountTokenInject", text="a photo of 6 apples")
    set_widgets(page, SEARCH_NODE, budget=1)
    set_widgets(page, "FixCount", resolution=256)
    subgraph_type = convert_to_subgraph(page, SEARCH_NODE, "FixCount")
    page.evaluate("app.graph.findNodesByType('SaveCountToken').forEach(node => app.graph.remove(node))")
    run_workflow(page)
    assert get_result_texts(page)[subgraph_type].startswith("Verified: 6 apples.")
    assert "MISS" not in get_result_texts(page)[subgraph_type]
    assert get_box_color(page, subgraph_type) == VERIFIED_COLOR
    set_widgets(page, "CountTokenInject", text="a photo of 6 giraffes")
    run_workflow(page)
    assert get_result_texts(page)[subgraph_type].startswith("Error:")
    assert get_box_color(page, subgraph_type) == FAILED_COLOR


def test_subgraph_instances_show_separate_results(page):
    graph = {"1": create_node("FixedResults", statuses=["3", 0]), "2": create_node("PreviewImage", images=["1", 0])}
    open_api_graph(page, graph | {"3": create_node("PrimitiveString", value="verified,failed")})
    subgraph_type = convert_to_subgraph(page, "FixedResults", "PreviewImage")
    add_subgraph_instance(page, subgraph_type, statuses="unverified")
    run_workflow(page)
    assert [headline for headline, _ in get_headlines(page, subgraph_type)] == ["1 of 2 verified", "Status unverified."]
    inner_node = "app.graph.findNodesByType(type)[0].subgraph.findNodesByType('FixedResults')[0]"
    script = f"type => {inner_node}.widgets.find(w => w.name == 'count_token_text').value"
    assert page.evaluate(script, subgraph_type).startswith("1 of 3 verified\n")


def test_nested_subgraph_result_persists_outside_saved_workflow(page, server):
    """It survives a tab switch and a reload, for each of two instances."""
    other_tab = open_workflow(page, "no_download_count_sampler")
    graph = {"1": create_node("FixedResults", statuses=["3", 0]), "2": create_node("PreviewImage", images=["1", 0])}
    open_api_graph(page, graph | {"3": create_node("PrimitiveString", value="verified,failed")})
    tab = page.evaluate("app.extensionManager.workflow.activeWorkflow.filename")
    outer_type = convert_to_subgraph(page, convert_to_subgraph(page, "FixedResults"), "PreviewImage")
    add_subgraph_instance(page, outer_type, statuses="unverified")
    expected = [["1 of 2 verified", FAILED_COLOR], ["Status unverified.", UNVERIFIED_COLOR]]
    run_workflow(page)
    assert get_headlines(page, outer_type) == expected
    assert "Status " not in page.evaluate("app.graphToPrompt().then(JSON.stringify)")
    switch_tab(page, other_tab)
    assert not get_result_texts(page)
    switch_tab(page, tab)
    wait_for_text(page, "1 of 2 verified")
    assert get_headlines(page, outer_type) == expected
    page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")
    load_front_end(page, server)
    wait_for_text(page, "1 of 2 verified")
    assert get_headlines(page, outer_type) == expected
    save_screenshot(page, "subgraph_reload")


def test_app_mode_banner_shows_latest_result(page):
    other_tab = open_search_template(page)
    app_tab = open_search_template(page, {"linearData": {"inputs": [[2, "text"]], "outputs": [5]}})
    banner = page.locator("#count-token-banner summary")
    run_workflow(page, VERIFIED_HEADLINE)
    expect(banner).to_have_count(0)
    toggle_app_mode(page)
    expect(banner).to_contain_text(VERIFIED_HEADLINE)
    expect(banner.locator("..")).to_have_css("background-color", VERIFIED_COLOR)
    save_screenshot(page, "app_mode_verified")
    configure_search_to_fail(page, budget=5)
    run_workflow(page)
    expect(banner).to_contain_text("MISS:")
    expect(banner.locator("..")).to_have_css("background-color", FAILED_COLOR)
    save_screenshot(page, "app_mode_failed")
    set_widgets(page, "CountTokenInject", text="a photo of apples")
    run_workflow(page)
    expect(banner).to_contain_text("Error: The prompt has no count. Add one")
    expect(banner).not_to_contain_text("MISS:")
    for element in banner, page.get_by_test_id("linear-right-panel").locator("textarea"):
        element.click(trial=True)  # fails if another element covers it
    save_screenshot(page, "app_mode_error")
    switch_tab(page, other_tab)
    expect(banner).to_have_count(0)
    switch_tab(page, app_tab)
    expect(banner).to_contain_text("The prompt has no count")


def record_builtin_session(page, server, color):
    """Run built-in nodes in a subgraph, then to an error in App mode. Return what the page holds afterwards."""
    graph = {
        "1": create_node("EmptyImage", width=64, height=64, batch_size=1, color=color),
        "2": create_node("ImageInvert", image=["1", 0]),
        "3": create_node("SaveImage", images=["2", 0], filename_prefix=["4", 0]),
        "4": create_node("RegexReplace", string="built_in", regex_pattern="x", replace=""),
    }
    open_api_graph(page, graph)
    convert_to_subgraph(page, "ImageInvert", "RegexReplace")
    snapshot = """async () => ({
        nodes: app.graph.nodes.map(n => [n.id, [...n.size], n.widgets?.map(w => w.name), !!n.onExecutionStart]),
        prompt: (await app.graphToPrompt()).output,
        outputs: Object.entries(app.nodeOutputs).map(([id, output]) => [id, output.images?.length]),
        banner: !!document.getElementById('count-token-banner'),
        functions: [app.api.queuePrompt, app.api.dispatchCustomEvent, app.loadGraphData].map(String),
        error: app.extensionManager.lastExecutionError?.exception_message,
    })"""
    with block_run(page, server, has_previews=False) as block_name:
        wait_until_finished(page)
    wait_for_drawn_output(page, "SaveImage")
    page.wait_for_function("app.graph.getNodeById(3).widgets.length > 1")
    records = [page.evaluate(snapshot), get_toast_history(page)]
    page.evaluate(
        "app.graph.nodes.find(n => n.subgraph).subgraph.findNodesByType('RegexReplace')[0].widgets[1].value = '('"
    )
    toggle_app_mode(page)
    run_workflow(page)
    records += [page.evaluate(snapshot), get_toast_history(page)]
    return json.dumps(records).replace(f'"color": {color}', "").replace(block_name, "")


def test_builtin_graph_behaves_as_without_extension(page, server):
    reference_page = create_page(page.context.browser, server)
    reference_page.route(
        "**/extensions/count-token/*.js", lambda route: route.fulfill(body="", content_type="text/javascript")
    )
    try:
        load_front_end(reference_page, server)
        assert not reference_page.evaluate("app.extensions.some(e => e.name == 'CountToken.Results')")
        expected = record_builtin_session(reference_page, server, color=1)
    finally:
        reference_page.close()
    assert "unterminated subpattern" in expected
    assert record_builtin_session(page, server, color=2) == expected
