"""The result of a Count Sampler that runs the user's encoder again, and so reports through an ephemeral node."""

import pytest
from comfy_server import create_node
from front_end import (
    UNIQUE_NUMBERS,
    get_result_texts,
    get_toast_history,
    load_front_end,
    open_api_graph,
    run_workflow,
    save_screenshot,
    set_widgets,
    wait_for_images,
)
from result_display import FAILED_COLOR, SAMPLER_NODE, get_box_color, wait_for_drawn_output

pytestmark = pytest.mark.browser


def open_failing_graph(page, texts):
    """Open a graph that samples each of `texts` on the demo model, with a budget for one rewrite."""
    settings = {"seed": 100 + next(UNIQUE_NUMBERS), "steps": 1, "cfg": 1, "denoise": 1, "budget": 2, "edit": False}
    settings |= {"sampler_name": "euler", "scheduler": "simple", "arrange": "off"}
    links = {"model": ["1", 0], "positive": ["4", 0], "negative": ["4", 0], "latent_image": ["5", 0]}
    graph = {
        "1": create_node("LoadCountDemo"),
        "2": create_node("SplitText", text=";".join(texts)),
        "3": create_node("CountPrompt", text=["2", 0]),
        "4": create_node("CLIPTextEncode", clip=["1", 1], text=["3", 1]),
        "5": create_node("EmptyLatentImage", width=256, height=256, batch_size=1),
        "6": create_node(SAMPLER_NODE, prompt=["3", 0], vae=["1", 2], **links, **settings),
        "7": create_node("PreviewImage", images=["6", 1]),
    }
    open_api_graph(page, graph)
    set_widgets(page, SAMPLER_NODE, control_after_generate="fixed")


def get_latest_job(server):
    (job,) = server.request_json("/history?max_items=1").values()
    return job


def count_ephemeral_outputs(server):
    return sum(node_id != meta["display_node"] for node_id, meta in get_latest_job(server)["meta"].items())


def test_result_of_expansion_is_shown_again_when_cached(page, server):
    open_failing_graph(page, ["a photo of 90 apples"])
    run_workflow(page)
    assert count_ephemeral_outputs(server) == 1
    text = get_result_texts(page)[SAMPLER_NODE]
    assert text.startswith("MISS:")
    assert get_box_color(page, SAMPLER_NODE) == FAILED_COLOR
    assert len(get_toast_history(page)) == 1
    comparison_filename = wait_for_drawn_output(page, SAMPLER_NODE)
    save_screenshot(page, "expansion")
    run_workflow(page)
    assert count_ephemeral_outputs(server) == 0
    assert get_result_texts(page)[SAMPLER_NODE] == text
    assert wait_for_drawn_output(page, SAMPLER_NODE) == comparison_filename


@pytest.mark.slow
def test_results_of_list_expansions_survive_reload(page, server):
    open_failing_graph(page, ["a photo of 90 apples", "a photo of 80 cups"])
    run_workflow(page)
    assert count_ephemeral_outputs(server) == 2
    text = get_result_texts(page)[SAMPLER_NODE]
    assert text.startswith("0 of 2 verified")
    assert text.index("90 apples") < text.index("80 cups")
    filenames = wait_for_images(page, SAMPLER_NODE, 2)
    page.evaluate("app.extensionManager.workflow.activeWorkflow.changeTracker.captureCanvasState()")
    load_front_end(page, server)
    assert wait_for_images(page, SAMPLER_NODE, 2) == filenames
    assert get_result_texts(page)[SAMPLER_NODE] == text
