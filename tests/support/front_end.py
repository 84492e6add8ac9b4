"""Drives ComfyUI's front end in Chromium."""

import itertools
import os
import shutil
import uuid
from contextlib import contextmanager
from pathlib import Path

import pytest
from comfy_server import read_workflow
from playwright.sync_api import expect, sync_playwright

TIMEOUT_MS = 120_000
CHROMIUM_FLAGS = ["--disable-gpu", "--disable-quic", "--disable-background-networking", "--disable-component-update"]
FRONT_END_SETTINGS = {
    "Comfy.TutorialCompleted": True,
    "Comfy.OnboardingCoachmarks.Seen": ["appMode", "firstRun"],
    "Comfy.Minimap.Visible": False,
    # ComfyUI's live previews then compete with the comparison image, as this extension's do.
    "Comfy.Execution.PreviewMethod": "latent2rgb",
}
UNIQUE_NUMBERS = itertools.count(1)  # for tab names, and for seeds that the server has not cached


@contextmanager
def open_front_end(server):
    chromium = shutil.which("chromium") or shutil.which("chromium-browser") or shutil.which("google-chrome")
    if not chromium:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("Chromium is not on the PATH")
    server.request_json("/settings", FRONT_END_SETTINGS)
    expect.set_options(timeout=TIMEOUT_MS)
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=chromium, args=CHROMIUM_FLAGS)
        page = create_page(browser, server)
        load_front_end(page, server)
        yield page
        browser.close()


def create_page(browser, server):
    """Return a blank page whose requests to anything but `server` are aborted."""
    page = browser.new_page(viewport={"width": 1500, "height": 900})
    page.set_default_timeout(TIMEOUT_MS)
    page.route(lambda url: url.startswith("http") and not url.startswith(server.url), lambda route: route.abort())
    page.on("dialog", lambda dialog: dialog.accept())  # "Leave the page?"
    return page


def load_front_end(page, server):
    """Load or reload the front end, and start to record its previews, finished runs and toasts."""
    page.goto(server.url)
    page.wait_for_function("!!(window.app?.graph && window.LiteGraph?.registered_node_types.CountObjects)")
    page.wait_for_function("!!app.extensionManager.workflow.activeWorkflow")
    page.wait_for_function("!app.extensionManager.spinner && !!app.api.clientId")
    script = """() => {
        window.previewCount = window.finishedRunCount = 0;
        app.api.addEventListener('b_preview', () => previewCount++);
        app.api.addEventListener('executing', ({detail}) => detail === null && finishedRunCount++);
        window.toastElements = [];
        const recorded = new WeakSet();
        const recordToasts = () => {
            for (const toast of document.querySelectorAll('[data-testid=toast]'))
                if (!recorded.has(toast)) recorded.add(toast), toastElements.push(toast);
        };
        new MutationObserver(recordToasts).observe(document.body, {childList: true, subtree: true});
    }"""
    page.evaluate(script)


def close_inactive_tabs(page):
    """Dismiss all toasts, and close the inactive tabs, which would overflow the tab bar."""
    script = """async () => {
        app.extensionManager.toast.dismissAll();
        const store = app.extensionManager.workflow;
        for (const workflow of store.openWorkflows.filter(w => !store.isActive(w))) await store.closeWorkflow(workflow);
    }"""
    page.evaluate(script)


def open_workflow(page, name, extra=None):
    """Open a workflow (see `read_workflow`) in a new tab, with `extra` added to its metadata. Return the tab name."""
    workflow = read_workflow(name)
    workflow["extra"] |= extra or {}
    return open_workflow_data(page, workflow)


def open_workflow_data(page, workflow):
    """Open `workflow`, in the front end's format, in a new tab. Return the tab name."""
    tab = f"tab{next(UNIQUE_NUMBERS)}"
    page.evaluate("([workflow, tab]) => app.loadGraphData(workflow, true, true, tab).then(() => 0)", [workflow, tab])
    page.keyboard.press("Escape")  # closes the list of missing models
    return tab


def open_api_graph(page, graph):
    tab = f"tab{next(UNIQUE_NUMBERS)}"
    page.evaluate("([graph, tab]) => app.loadApiJson(graph, tab).then(() => 0)", [graph, tab])


def export_api_graph(page):
    """Return the API-format graph that the Run button would submit, without `_meta`."""
    graph = page.evaluate("app.graphToPrompt().then(prompt => prompt.output)")
    return {node_id: {"class_type": node["class_type"], "inputs": node["inputs"]} for node_id, node in graph.items()}


def switch_tab(page, tab):
    page.locator(".workflow-tabs").get_by_text(tab, exact=True).locator("visible=true").first.click()
    page.wait_for_function("tab => app.extensionManager.workflow.activeWorkflow.filename == tab", arg=tab)


def set_widgets(page, node_type, **values):
    script = """([type, values]) => {
        const [node] = app.graph.findNodesByType(type);
        for (const [name, value] of Object.entries(values)) node.widgets.find(w => w.name == name).value = value;
    }"""
    page.evaluate(script, [node_type, values])


def connect_demo_counter(page, node_type):
    """Connect the demo's counter to the node of `node_type`, so that no detector is downloaded."""
    script = """type => {
        const [node] = app.graph.findNodesByType(type);
        const demo = app.graph.add(LiteGraph.createNode('LoadCountDemo'));
        demo.pos = [40, 900];
        demo.connect(demo.findOutputSlot('counter'), node, node.findInputSlot('counter'));
    }"""
    page.evaluate(script, node_type)


def replace_loader_with_demo(page):
    script = """() => {
        const [loader] = app.graph.findNodesByType('CheckpointLoaderSimple');
        const demo = app.graph.add(LiteGraph.createNode('LoadCountDemo'));
        demo.pos = [...loader.pos];
        for (const link of [...app.graph.links.values()].filter(link => link.origin_id == loader.id))
            demo.connect(link.origin_slot, app.graph.getNodeById(link.target_id), link.target_slot);
        app.graph.remove(loader);
    }"""
    page.evaluate(script)


def get_result_texts(page):
    """Return the text of each non-empty result box, by node type."""
    script = "app.graph.nodes.map(n => [n.type, n.widgets?.find(w => w.name == 'count_token_text')?.value])"
    return {node_type: text for node_type, text in page.evaluate(script) if text}


def get_toast_history(page):
    """Return the text of each toast since the last `submit_prompt`, including those that have expired."""
    return page.evaluate("toastElements.map(element => element.textContent)")


def wait_for_text(page, text):
    """Wait until a visible text box contains `text`."""
    page.wait_for_function(
        "text => [...document.querySelectorAll('textarea')].some(e => e.value.includes(text) && e.checkVisibility())",
        arg=text,
    )


def wait_for_images(page, node_type, image_count):
    """Wait until the node of `node_type` shows `image_count` output images, and return their file names."""
    script = """([type, count]) => {
        const [node] = app.graph.findNodesByType(type);
        if (!app.canvas.visible_nodes.includes(node)) app.canvas.centerOnNode(node);  // only a drawn node loads images
        const images = app.nodeOutputs[node.id]?.images;
        return images?.length == count && node.imgs?.length == count && images.map(image => image.filename);
    }"""
    return page.wait_for_function(script, arg=[node_type, image_count]).json_value()


def save_screenshot(page, name):
    """Save a screenshot for the docs, if COUNT_TOKEN_SCREENSHOTS names a directory."""
    if directory := os.environ.get("COUNT_TOKEN_SCREENSHOTS"):
        page.wait_for_timeout(1200)
        page.screenshot(path=Path(directory) / f"{name}.png")


def submit_prompt(page):
    script = """() => {
        window.previewCount = window.finishedRunCount = 0;
        window.toastElements = [];
        return app.queuePrompt(0);
    }"""
    page.evaluate(script)


def wait_until_finished(page):
    """Wait until the page has handled the last event of the run that was submitted last."""
    page.wait_for_function("finishedRunCount > 0")


def run_workflow(page, *expected_texts):
    """Run the open workflow, and wait until it has finished and each of `expected_texts` is visible."""
    submit_prompt(page)
    wait_until_finished(page)
    for text in expected_texts:
        wait_for_text(page, text)


@contextmanager
def block_run(page, server, has_previews=True):
    """Queue the open workflow, and block it after its first live preview until the `with` statement exits.

    The run starts after the page has the response to POST /prompt. The front end drops any earlier event.
    It blocks at the next progress update, so the node must need more than one pass.
    """
    name = uuid.uuid4().hex
    script = """name => {
        const node = app.graph.findNodesByType('BlockRun')[0] ?? app.graph.add(LiteGraph.createNode('BlockRun'));
        node.pos = [-2000, 0];
        node.widgets[0].value = name;
    }"""
    page.evaluate(script, name)
    try:
        submit_prompt(page)
        (server.base_directory / f"{name}.start").touch()
        if has_previews:
            page.wait_for_function("previewCount > 0")
        yield name
    finally:
        for suffix in "start", "resume":
            (server.base_directory / f"{name}.{suffix}").touch()
