"""A result belongs to one run of one workflow, across cancels, errors, tab switches and reloads."""

import pytest
from front_end import (
    block_run,
    get_result_texts,
    get_toast_history,
    load_front_end,
    run_workflow,
    save_screenshot,
    set_widgets,
    submit_prompt,
    switch_tab,
    wait_for_images,
    wait_for_text,
    wait_until_finished,
)
from result_display import (
    FAILED_COLOR,
    NO_COLOR,
    SAMPLER_NODE,
    SEARCH_NODE,
    VERIFIED_COLOR,
    VERIFIED_HEADLINE,
    configure_sampler_to_fail,
    configure_search_to_fail,
    get_box_color,
    open_fixed_results,
    open_sampler_template,
    open_search_template,
    wait_for_drawn_output,
)

pytestmark = pytest.mark.browser
PROGRESS_TEXTS_SCRIPT = """app.graph.nodes.flatMap(node => node.widgets ?? [])
    .filter(widget => widget.type == 'progressText').map(widget => widget.value)"""


def has_search_image(page):
    """Whether Count Search, node 4 of the search template, has an output image or a live preview."""
    return page.evaluate("!!(app.graph.getNodeById(4).imgs?.length || app.nodeOutputs[4]?.images?.length)")


def test_cancel_clears_previous_result(page, server):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE, "Saved in")
    configure_search_to_fail(page, budget=5000)
    with block_run(page, server):
        assert get_result_texts(page) == {"CountTokenInject": "Counting 100 apples."}
        page.wait_for_function("app.graph.getNodeById(4).imgs?.[0].src.startsWith('blob:')")
        server.request_json("/interrupt", {})
        wait_until_finished(page)
    wait_for_text(page, "Cancelled.")
    assert get_result_texts(page) == {"CountTokenInject": "Counting 100 apples.", SEARCH_NODE: "Cancelled."}
    save_screenshot(page, "cancel")
    assert not has_search_image(page)
    assert get_box_color(page, SEARCH_NODE) == NO_COLOR


def test_live_preview_is_discarded_when_it_loads_after_cancel(page, server):
    open_search_template(page)
    configure_search_to_fail(page, budget=5000)
    defer_preview_loads = """() => {
        const original = Object.getOwnPropertyDescriptor(HTMLImageElement.prototype, 'src');
        window.deferredImages = [];
        function set(url) {
            if (!url.startsWith('blob:') || !this.onload) original.set.call(this, url);
            else deferredImages.push(this);
        }
        Object.defineProperty(HTMLImageElement.prototype, 'src', {...original, set});
        window.finishPreviewLoads = async () => {
            Object.defineProperty(HTMLImageElement.prototype, 'src', original);
            app.canvas.draw(true, true);
            for (const image of deferredImages) image.dispatchEvent(new Event('load'));
            await new Promise(requestAnimationFrame);
        };
    }"""
    page.evaluate(defer_preview_loads)
    try:
        with block_run(page, server):
            page.wait_for_function("deferredImages.length > 0")
            server.request_json("/interrupt", {})
            wait_until_finished(page)
    finally:
        page.evaluate("finishPreviewLoads()")
    assert not has_search_image(page)


def test_error_replaces_previous_result(page):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE)
    set_widgets(page, "CountTokenInject", text="a photo of apples")
    run_workflow(page, "The prompt has no count. Add one")
    assert list(get_result_texts(page)) == ["CountTokenInject"]
    assert not has_search_image(page)
    page.keyboard.press("Escape")
    save_screenshot(page, "error")
    set_widgets(page, "CountTokenInject", text="a photo of 7 apples")
    run_workflow(page, VERIFIED_HEADLINE)
    assert "Error" not in str(get_result_texts(page))


def test_validation_failure_clears_previous_result(page):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE, "Saved in")
    set_widgets(page, SEARCH_NODE, budget=10**6)
    submit_prompt(page)
    assert not get_result_texts(page)
    assert not has_search_image(page)
    page.keyboard.press("Escape")


def test_result_stays_in_its_tab_when_graph_ids_are_equal(page, server):
    other_tab = open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE, "Saved in")
    texts_before = get_result_texts(page)
    outputs_before = page.evaluate("JSON.stringify(app.nodeOutputs)")
    graph_id = page.evaluate("app.rootGraph.id")
    running_tab = open_search_template(page)
    page.evaluate("id => app.rootGraph.id = id", graph_id)  # as for one file that is opened twice
    assert not get_result_texts(page)
    configure_search_to_fail(page, budget=5)
    with block_run(page, server):
        switch_tab(page, other_tab)
    wait_until_finished(page)
    assert get_result_texts(page) == texts_before
    assert page.evaluate("JSON.stringify(app.nodeOutputs)") == outputs_before
    assert not get_toast_history(page)
    save_screenshot(page, "other_tab")
    switch_tab(page, running_tab)
    wait_for_text(page, "MISS")
    assert get_result_texts(page)[SEARCH_NODE].startswith("MISS")
    wait_for_images(page, "SaveImage", 1)
    save_screenshot(page, "running_tab")


def test_result_is_shown_when_run_ends_in_inactive_tab(page, server):
    other_tab = open_search_template(page)
    sampler_tab = open_sampler_template(page)
    comparison_filenames = set()
    for is_verified, expected_text, expected_color in (
        (True, VERIFIED_HEADLINE, VERIFIED_COLOR),
        (False, "MISS:", FAILED_COLOR),
    ):
        if not is_verified:
            configure_sampler_to_fail(page)
        with block_run(page, server):
            page.wait_for_function(f"{PROGRESS_TEXTS_SCRIPT}.length > 0")
            switch_tab(page, other_tab)
        wait_until_finished(page)
        assert not get_result_texts(page)
        assert not page.evaluate(PROGRESS_TEXTS_SCRIPT)
        assert not get_toast_history(page)
        switch_tab(page, sampler_tab)
        wait_for_text(page, expected_text)
        assert get_result_texts(page)[SAMPLER_NODE].startswith(expected_text)
        assert get_box_color(page, SAMPLER_NODE) == expected_color
        assert not page.evaluate(PROGRESS_TEXTS_SCRIPT)
        assert ("unverified" not in wait_for_drawn_output(page, "SaveImage")) == is_verified
        comparison_filenames.add(wait_for_drawn_output(page, SAMPLER_NODE))
        assert len(get_toast_history(page)) == (0 if is_verified else 1)
        save_screenshot(page, "tab_switch_verified" if is_verified else "tab_switch_failed")
    assert len(comparison_filenames) == 2


def test_outputs_are_shown_when_run_ends_before_prompt_response(page):
    """The front end drops such a run's outputs, since it learns a job's workflow from that response."""
    open_fixed_results(page, "failed")
    run_workflow(page)
    previous_filename = wait_for_drawn_output(page, "SaveImage")
    set_widgets(page, "FixedResults", statuses="verified")

    def delay_response(route):
        response = route.fetch()
        wait_until_finished(page)
        route.fulfill(response=response)

    page.route("**/api/prompt", delay_response, times=1)
    submit_prompt(page)
    assert get_result_texts(page)["FixedResults"].startswith("Status verified.")
    assert get_box_color(page, "FixedResults") == VERIFIED_COLOR
    assert wait_for_drawn_output(page, "SaveImage") != previous_filename


def test_result_persists_outside_saved_workflow(page, server):
    """It survives an undo, a cached run and a reload."""
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE, "Saved in")
    texts_before = get_result_texts(page)
    comparison_filename = wait_for_drawn_output(page, SEARCH_NODE)
    tracker = "app.extensionManager.workflow.activeWorkflow.changeTracker"
    page.evaluate(f"app.graph.nodes[0].pos = [0, 0]; {tracker}.captureCanvasState(); {tracker}.undo()")
    assert page.evaluate("app.graph.nodes[0].pos[0]")
    assert get_result_texts(page) == texts_before
    run_workflow(page)
    assert get_result_texts(page) == texts_before
    assert "Verified" not in page.evaluate("JSON.stringify(app.graph.serialize())")
    load_front_end(page, server)
    wait_for_text(page, VERIFIED_HEADLINE)
    assert get_result_texts(page) == texts_before
    assert wait_for_drawn_output(page, SEARCH_NODE) == comparison_filename
    save_screenshot(page, "reload")


@pytest.mark.slow
def test_result_is_shown_when_run_ends_during_reload(page, server):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE)
    configure_search_to_fail(page, budget=5)
    with block_run(page, server):
        page.goto(f"{server.url}/queue")
    server.wait_until_idle()
    load_front_end(page, server)
    wait_for_text(page, "Saved in")
    assert get_result_texts(page)[SEARCH_NODE].startswith(("MISS", "NOT VERIFIED"))


def test_result_is_shown_when_run_ends_during_disconnect(page, server):
    open_search_template(page)
    configure_search_to_fail(page, budget=5)
    with block_run(page, server):
        page.evaluate("() => { window.oldSocket = app.api.socket; app.api.socket = null }")  # its messages are ignored
    server.wait_until_idle()
    texts_before_reconnect = get_result_texts(page)
    page.evaluate("() => { app.api.socket = oldSocket; oldSocket.close() }")
    wait_for_text(page, "MISS:")
    assert SEARCH_NODE not in texts_before_reconnect
    assert wait_for_drawn_output(page, "SaveImage").startswith("100_apples_unverified")
