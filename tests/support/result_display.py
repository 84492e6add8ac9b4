"""Steps and queries shared by the browser tests of the result display."""

from comfy_server import CORRECT_BASELINE_SEED, create_node
from front_end import UNIQUE_NUMBERS, open_api_graph, open_workflow, set_widgets, wait_for_images

SEARCH_NODE = "IterativeOptimizeLoop"
SAMPLER_NODE = "CountSampler"
VERIFIED_HEADLINE = "Verified: 7 apples."
VERIFIED_COLOR = "rgb(31, 81, 48)"
UNVERIFIED_COLOR = "rgb(138, 90, 0)"
FAILED_COLOR = "rgb(176, 35, 35)"
NO_COLOR = ""


def open_search_template(page, extra=None):
    """Open the search template, set to succeed in one pass that the server has not cached. Return the tab name."""
    tab = open_workflow(page, "no_download_token_search", extra)
    set_widgets(page, SEARCH_NODE, seed=CORRECT_BASELINE_SEED, budget=150 + next(UNIQUE_NUMBERS))
    return tab


def open_sampler_template(page):
    tab = open_workflow(page, "no_download_count_sampler")
    set_widgets(page, SAMPLER_NODE, steps=11)  # no other test uses this value, so the run is not cached
    return tab


def open_fixed_results(page, statuses):
    save_node = create_node("SaveImage", images=["1", 0], filename_prefix="fixed")
    open_api_graph(page, {"1": create_node("FixedResults", statuses=statuses), "2": save_node})


def configure_search_to_fail(page, budget):
    """Request more objects than the demo model can draw."""
    set_widgets(page, "CountTokenInject", text="a photo of 100 apples")
    set_widgets(page, SEARCH_NODE, seed=next(UNIQUE_NUMBERS), new_seeds=True, budget=budget)


def configure_sampler_to_fail(page):
    """The demo draws about twice the requested count, and one render leaves no budget to correct it."""
    set_widgets(page, SAMPLER_NODE, seed=100 + next(UNIQUE_NUMBERS), budget=1, edit=False)


def get_box_color(page, node_type):
    widget = "app.graph.findNodesByType(type)[0].widgets.find(w => w.name == 'count_token_text')"
    return page.evaluate(f"type => {widget}.element.style.backgroundColor", node_type)


def wait_for_drawn_output(page, node_type):
    """Wait until the canvas draws the node's one output image, and not a live preview. Return its file name."""
    (filename,) = wait_for_images(page, node_type, 1)
    script = "([type, filename]) => app.graph.findNodesByType(type)[0].imgs?.[0].src.includes(filename)"
    page.wait_for_function(script, arg=[node_type, filename])
    return filename
