"""The result box and the failure toast on the canvas."""

import json

import pytest
from front_end import (
    get_result_texts,
    get_toast_history,
    open_workflow,
    replace_loader_with_demo,
    run_workflow,
    save_screenshot,
    set_widgets,
    wait_for_images,
)
from PIL import Image
from result_display import (
    FAILED_COLOR,
    NO_COLOR,
    SEARCH_NODE,
    UNVERIFIED_COLOR,
    VERIFIED_COLOR,
    VERIFIED_HEADLINE,
    get_box_color,
    open_fixed_results,
    open_search_template,
)

pytestmark = pytest.mark.browser


def test_saved_image_has_result_metadata(page, server):
    open_search_template(page)
    run_workflow(page, VERIFIED_HEADLINE, "Saved in")
    (filename,) = wait_for_images(page, "SaveImage", 1)
    with Image.open(server.base_directory / "output" / filename) as image:
        (metadata,) = json.loads(image.info["count_token"])
    assert metadata["verified"]
    assert metadata["verdict"].startswith(VERIFIED_HEADLINE)
    assert filename.startswith(metadata["name"])


def test_prompt_widget_keeps_height_beside_result_box(page):
    open_search_template(page)
    page.wait_for_function("app.graph.findNodesByType('CountTokenInject')[0].widgets[0].computedHeight >= 90")


def test_failed_search_shows_toast(page):
    open_workflow(page, "no_download_token_search")
    set_widgets(page, "CountTokenInject", text="a photo of 100 apples")
    set_widgets(page, SEARCH_NODE, budget=5)
    run_workflow(page, "Try allowing new seeds")
    assert any("MISS: counted" in text for text in get_toast_history(page))
    save_screenshot(page, "failed")


def test_failed_search_shows_toast_only_when_fix_count_is_bypassed(page):
    open_workflow(page, "sdxl_turbo_save_embedding")
    replace_loader_with_demo(page)
    set_widgets(page, "CountTokenInject", text="a photo of 6 apples")
    set_widgets(page, SEARCH_NODE, budget=1)
    set_widgets(page, "FixCount", resolution=256)
    run_workflow(page, "Erased no.")
    assert get_result_texts(page)[SEARCH_NODE].startswith("MISS")
    wait_for_images(page, "FixCount", 1)
    assert not any("not 6 apples" in text for text in get_toast_history(page))
    save_screenshot(page, "fixed_search")
    page.evaluate("app.graph.findNodesByType('FixCount')[0].mode = 4")
    set_widgets(page, SEARCH_NODE, budget=2)
    run_workflow(page)
    assert any("not 6 apples" in text for text in get_toast_history(page))


def test_box_summarizes_list_statuses(page):
    open_workflow(page, "bbc4f20/count_list")
    set_widgets(page, "CountList", counts="2, 60")
    set_widgets(page, SEARCH_NODE, budget=6)
    run_workflow(page, "1 of 2 verified")
    assert get_result_texts(page)[SEARCH_NODE].startswith("1 of 2 verified")
    assert "✓ Verified: 2 " in get_result_texts(page)[SEARCH_NODE]
    save_screenshot(page, "list")


@pytest.mark.parametrize(
    ("statuses", "expected_header", "expected_marks", "expected_color"),
    [
        ("verified,failed,verified,verified", "3 of 4 verified", "✓✗✓✓", FAILED_COLOR),
        ("note,verified,unverified", "1 of 2 verified", "<✓?", UNVERIFIED_COLOR),
        ("verified,note,verified", "2 of 2 verified", "✓<✓", VERIFIED_COLOR),
        ("unverified,note", "Status unverified.\nIndex 0.", "<", UNVERIFIED_COLOR),
        ("note", "<b>A note</b>", "", NO_COLOR),
    ],
)
def test_box_summarizes_batch_statuses(page, statuses, expected_header, expected_marks, expected_color):
    open_fixed_results(page, statuses)
    if statuses == "note":  # Save Image rejects an empty batch
        page.evaluate("app.graph.getNodeById(1).connect(0, app.graph.add(LiteGraph.createNode('PreviewAny')), 0)")
        page.evaluate("app.graph.remove(app.graph.getNodeById(2))")
    run_workflow(page)
    header, *entries = get_result_texts(page)["FixedResults"].split("\n\n")
    assert (header, "".join(entry[0] for entry in entries)) == (expected_header, expected_marks)
    assert get_box_color(page, "FixedResults") == expected_color
    save_screenshot(page, f"batch_{statuses.replace(',', '_')}")
