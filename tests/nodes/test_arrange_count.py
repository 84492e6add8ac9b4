"""Arrange Count's cutouts and pages."""

import pytest
import torch
from fixtures import draw_scene
from node_runner import run_node
from torchvision.ops import masks_to_boxes

from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import CounterConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("comfy_nodes")]
DEMO_COUNTER = CounterConfig("demo")


def load_letter():
    """Return a red H that fills its image's corners, as Load Image gives it."""
    mask = torch.zeros(1, 60, 60)
    mask[:, :20, 20:40] = mask[:, 40:, 20:40] = 1
    return {"objects": (1 - mask[..., None]) * torch.tensor([1.0, 0, 0]), "objects_mask": mask}


@pytest.mark.slow
def test_a4_page_has_exact_copies_on_color():
    options = {"width": 2480, "height": 3508, "variation": False, "background_color": "#0000ff"}
    result = run_node("ArrangeCount", noun="30 letters", layout="rows", **options, **load_letter())
    (image,) = result["image"]
    assert image.shape == (3508, 2480, 3)
    assert image[0, 0].tolist() == [0, 0, 1]
    assert (result["count"], result["verified"]) == (30, True)
    assert result["object_masks"].shape == (30, 3508, 2480)
    copies = [image[box["y"] :, box["x"] :][: box["height"], : box["width"]] for box in result["bboxes"][0]]
    assert all(torch.equal(copy, copies[0]) for copy in copies)
    assert copies[0][..., 0].mean() == pytest.approx(7 / 9, abs=0.01)


def test_transparent_page_has_alpha_of_object_masks():
    options = {"width": 200, "height": 150, "background_color": "transparent"}
    result = run_node("ArrangeCount", noun="5 letters", **options, **load_letter())
    assert torch.allclose(result["image"][0, ..., 3], result["object_masks"].sum(0), atol=1e-5)
    assert result["sheet"].shape[-1] == 3


def test_background_and_color_together_are_rejected():
    with pytest.raises(InvalidInputError, match="Give only one"):
        run_node("ArrangeCount", background=torch.ones(1, 64, 64, 3), background_color="red", **load_letter())


def arrange_masked_apples(image, mask):
    options = {"width": 256, "height": 256, "size": 0.14, "counter": DEMO_COUNTER}
    return run_node("ArrangeCount", noun="6 apples", objects=image, objects_mask=mask, **options)


def test_painted_mask_is_refined_to_object():
    image = draw_scene(apple=1).movedim(1, -1)
    exact_mask = run_node("CountObjects", images=image, noun="apples", counter=DEMO_COUNTER)["mask"]
    x0, y0, x1, y1 = masks_to_boxes(exact_mask > 0.5)[0].long().tolist()
    paint = torch.zeros_like(exact_mask)
    paint[:, y0 - 4 : y1 + 5, x0 - 4 : x1 + 5] = 1
    result = arrange_masked_apples(image, paint)
    assert "refined" in result["verdict"]
    is_object = result["object_masks"].sum(0) > 0.5
    assert (result["image"][0][is_object][:, 2] < 0.35).float().mean() > 0.8  # the ground has more blue


def test_mask_of_several_detected_objects_is_split():
    image = draw_scene(apple=2).movedim(1, -1)
    mask = run_node("CountObjects", images=image, noun="apples", counter=DEMO_COUNTER)["mask"]
    result = arrange_masked_apples(torch.cat([image, mask[..., None]], -1), None)
    assert result["verified"]
    detected = run_node("CountObjects", images=result["image"], noun="apples", counter=DEMO_COUNTER)
    assert detected["counts"] == [6]
