"""Count By Example with several examples."""

import pytest
import torch
from fixtures import draw_scene
from node_runner import run_node

from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import CounterConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
IMAGE = draw_scene(apple=6).movedim(1, -1)
BBOXES = [{"x": 20, "y": 30, "width": 40, "height": 30}, {"x": 150, "y": 100, "width": 30, "height": 40}]
EXPECTED_BOXES = [[20, 30, 60, 60], [150, 100, 180, 140]]


def paint_boxes(bboxes):
    mask = torch.zeros(1, 256, 256)
    for box in bboxes:
        mask[0, box["y"] : box["y"] + box["height"], box["x"] : box["x"] + box["width"]] = 1
    return mask


@pytest.mark.parametrize(
    "inputs",
    [
        {"bboxes": BBOXES},
        {"bboxes": [BBOXES, BBOXES[:1]]},
        {"mask": paint_boxes([*BBOXES, {"x": 200, "y": 200, "width": 5, "height": 5}])},
    ],
    ids=["list", "list_per_image", "mask_with_accidental_stroke"],
)
def test_every_marked_region_is_an_example(inputs, monkeypatch):
    monkeypatch.setattr("count_token.nodes.counters.MODEL_LOADER.load_exemplar_counter", lambda _, boxes: boxes)
    assert run_node("CountByExample", image=IMAGE, **inputs)["counter"].exemplar_counter.tolist() == EXPECTED_BOXES


@pytest.mark.parametrize(
    ("inputs", "message"),
    [
        ({"bboxes": [[]]}, "number of examples"),
        ({"bboxes": BBOXES * 501}, "number of examples"),
        ({"mask": 0.3 * paint_boxes(BBOXES)}, "no value above 0.5"),
    ],
    ids=["no_boxes", "too_many_boxes", "translucent_mask"],
)
def test_invalid_examples_are_rejected(inputs, message):
    with pytest.raises(InvalidInputError, match=message):
        run_node("CountByExample", image=IMAGE, **inputs)


@pytest.mark.slow
def test_three_painted_examples_count_all_objects():
    result = run_node("CountObjects", images=IMAGE, noun="apples", counter=CounterConfig(detector="demo"))
    mask = result["object_masks"][::2].amax(0, keepdim=True)
    (counter,) = run_node("CountByExample", image=IMAGE, mask=mask)
    assert len(counter.exemplar_counter.boxes) == 3
    assert run_node("CountObjects", images=IMAGE, noun="", counter=counter)["counts"] == [6]
