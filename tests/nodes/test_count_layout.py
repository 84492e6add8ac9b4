"""Count Layout, through ComfyUI's built-in layout prompt nodes."""

import json

import numpy as np
import pytest
import torch
from node_runner import run_node
from PIL import Image, ImageColor

from count_token.core.errors import InvalidInputError
from count_token.core.visualization import NOUN_COLORS

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("comfy_nodes")]
TEXT = "a photo of 3 shiny red apples and 2 cups on a table"
DESCRIPTIONS = ["shiny red apple"] * 3 + ["cup"] * 2
WIDTH, HEIGHT = 1344, 768
GRID_TO_PIXELS = np.array([HEIGHT, WIDTH, HEIGHT, WIDTH]) / 1000


def run_layout(text=TEXT, **inputs):
    prompt = run_node("CountPrompt", text=text)["prompt"]
    return run_node("CountLayout", prompt=prompt, **{"width": WIDTH, "height": HEIGHT} | inputs)


def get_yxyx(result):
    (boxes,) = result["bboxes"]
    return np.array([[box["y"], box["x"], box["y"] + box["height"], box["x"] + box["width"]] for box in boxes])


@pytest.fixture(scope="module")
def layout_result(comfy_nodes):
    return run_layout()


def test_moss_prompt_has_box_per_object(layout_result):
    from comfy_extras.nodes_moss_image import MOSSImageLayoutPrompt

    items = json.loads(MOSSImageLayoutPrompt.execute(TEXT, layout_result["elements"], WIDTH, HEIGHT)[0])["items"]
    assert [(item["label"], item["caption"]) for item in items] == [("object", text) for text in DESCRIPTIONS]
    boxes = np.array([item["bbox"] for item in items]) + 500 * GRID_TO_PIXELS  # its origin is the image's center
    assert boxes == pytest.approx(get_yxyx(layout_result), abs=2)


def test_flux3_prompt_has_box_per_object(layout_result):
    from comfy_extras.nodes_flux import Flux3LayoutPrompt

    rows = json.loads(Flux3LayoutPrompt.execute(TEXT, layout_result["elements"])[0].removeprefix(TEXT))
    assert [row["desc"] for row in rows] == DESCRIPTIONS
    assert GRID_TO_PIXELS * [row["bbox"] for row in rows] == pytest.approx(get_yxyx(layout_result), abs=1)


def test_ideogram_prompt_has_box_per_object(layout_result):
    from comfy_extras.nodes_json_prompt import BuildJsonPromptIdeogram

    caption = BuildJsonPromptIdeogram.execute(layout_result["elements"], {"style": "none"}, TEXT, "a table")[0]
    elements = json.loads(json.dumps(caption))["compositional_deconstruction"]["elements"]
    assert [(element["type"], element["desc"]) for element in elements] == [("obj", text) for text in DESCRIPTIONS]
    assert GRID_TO_PIXELS * [element["bbox"] for element in elements] == pytest.approx(get_yxyx(layout_result), abs=1)


def test_box_editor_converts_bboxes_to_same_elements(layout_result):
    from comfy_extras.nodes_bounding_boxes import CreateBoundingBoxes

    assert CreateBoundingBoxes.execute(WIDTH, HEIGHT, bboxes=layout_result["bboxes"])[2] == layout_result["elements"]


def test_preview_shows_boxes_in_noun_colors(layout_result):
    import folder_paths

    (saved,) = layout_result.ui["images"]
    with Image.open(f"{folder_paths.get_temp_directory()}/{saved['filename']}") as preview:
        corners = (get_yxyx(layout_result) * preview.width / WIDTH + 4).astype(int).tolist()
        colors = [preview.getpixel((x, y)) for y, x, _, _ in corners]
    assert colors == [ImageColor.getrgb(NOUN_COLORS[index]) for index in (0, 0, 0, 1, 1)]
    first_line, second_line = layout_result.ui["text"][0].splitlines()
    assert first_line.startswith("Boxes 1 to 3: shiny red apple, ")
    assert second_line.startswith("Boxes 4 to 5: cup, ")


@pytest.mark.parametrize("region_type", ["mask", "box"])
def test_boxes_stay_in_region(region_type):
    region = {"x": WIDTH // 2, "y": HEIGHT // 4, "width": WIDTH, "height": HEIGHT}  # it may extend past the image
    if region_type == "mask":
        region = torch.zeros(1, 64, 64)
        region[:, 16:, 32:] = 1
    top, left, _, _ = get_yxyx(run_layout(region=region)).min(0)
    assert top >= HEIGHT // 4
    assert left >= WIDTH // 2


def test_zero_count_has_no_box():
    assert [element["desc"] for element in run_layout("no dogs and 2 cats")["elements"]] == ["cat", "cat"]


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"width": 0}, "`width` must be from 64 to 4096, not 0"),
        ({"layout": "inside the mask"}, "needs a mask in `region`"),
        ({"region": []}, "`region` is empty"),
    ],
)
def test_invalid_input_is_rejected(inputs, message):
    with pytest.raises(InvalidInputError, match=message):
        run_layout(**inputs)
