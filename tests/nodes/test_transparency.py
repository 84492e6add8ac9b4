"""The workflows that start with Load Image respect an image's transparency."""

from dataclasses import dataclass

import numpy as np
import pytest
import torch
from comfy_server import create_node, find_node_id
from fixtures import draw_scene
from node_runner import run_node
from PIL import Image
from scipy import ndimage

from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.model_loader import CounterConfig

pytestmark = pytest.mark.comfyui


@dataclass
class AppleScene:
    image: torch.Tensor  # [1, H, W, 3]
    box_widgets: list  # per apple: x, y, width and height
    object_masks: np.ndarray  # bool [5, H, W]


@pytest.fixture(scope="module")
def scene(comfy_nodes):
    image = draw_scene(apple=5).movedim(1, -1)
    with torch.inference_mode():
        result = run_node("CountObjects", images=image, noun="apples", counter=CounterConfig(detector="demo"))
    box_widgets = [{key: box[key] for key in ("x", "y", "width", "height")} for box in result["bboxes"][0]]
    return AppleScene(image, box_widgets, result["object_masks"].numpy() > 0.5)


@pytest.fixture(scope="module")
def transparency(scene):
    """Bool masks [H, W] of what is transparent: two of the apples, the background, or the left half."""
    return {
        "holes": ndimage.binary_dilation(scene.object_masks[:2].any(0), iterations=6),
        "background": ~scene.object_masks.any(0),
        "half": np.tile(np.arange(256) < 128, (256, 1)),
    }


def load_template(server, name, scene, is_transparent, **overrides):
    """Return the template's graph on the scene with this transparency, and the file's RGBA pixels."""
    pixels = np.dstack([to_pil(scene.image.movedim(-1, 1)), np.where(is_transparent, 0, 255).astype(np.uint8)])
    (server.base_directory / "input").mkdir(exist_ok=True)
    Image.fromarray(pixels).save(server.base_directory / "input" / "transparent.png")
    return server.load_workflow(name, LoadImage={"image": "transparent.png"}, **overrides), pixels


def run_with_demo_counter(server, graph, class_type):
    graph[find_node_id(graph, class_type)]["inputs"]["counter"] = ["demo", 3]
    return server.run_successfully(graph | {"demo": create_node("LoadCountDemo")})


def read_saved_pixels(server, run):
    (saved,) = run.outputs["SaveImage"]["images"]
    assert "unverified" not in saved["filename"]
    return np.asarray(Image.open(server.base_directory / "output" / saved["filename"]))


def test_fix_template_returns_same_rgba_when_extra_objects_are_transparent(server, scene, transparency):
    graph, pixels = load_template(server, "fix_count", scene, transparency["holes"], FixCount={"noun": "3 apples"})
    saved_pixels = read_saved_pixels(server, run_with_demo_counter(server, graph, "FixCount"))
    np.testing.assert_array_equal(saved_pixels, pixels)


def test_fix_template_erases_object_from_alpha(server, scene, transparency):
    graph, _ = load_template(server, "fix_count", scene, transparency["background"], FixCount={"noun": "4 apples"})
    is_opaque = read_saved_pixels(server, run_with_demo_counter(server, graph, "FixCount"))[..., 3] > 127
    assert sorted(round(is_opaque[mask].mean()) for mask in scene.object_masks) == [0, 1, 1, 1, 1]
    assert not is_opaque[transparency["background"]].any()


def test_fix_template_erases_clicked_object_without_making_it_transparent(server, scene):
    graph, pixels = load_template(server, "fix_count", scene, np.zeros((256, 256), bool), unmute=True)
    marks_id, _ = graph[find_node_id(graph, "FixCount")]["inputs"]["erase"]
    y, x = np.argwhere(scene.object_masks[2]).mean(0).astype(int)
    painted = pixels.copy()
    painted[y : y + 2, x : x + 2, 3] = 0
    Image.fromarray(painted).save(server.base_directory / "input" / "painted.png")
    graph[marks_id]["inputs"]["image"] = "painted.png"
    graph[find_node_id(graph, "FixCount")]["inputs"]["noun"] = "4 apples"
    saved_pixels = read_saved_pixels(server, run_with_demo_counter(server, graph, "FixCount"))
    is_changed = (saved_pixels != pixels).any(2)
    assert [round(is_changed[mask].mean()) for mask in scene.object_masks] == [0, 0, 1, 0, 0]
    assert saved_pixels[..., 3].min() == 255


def test_count_template_ignores_transparent_objects(server, scene, transparency):
    graph, _ = load_template(server, "count_objects", scene, transparency["holes"], CountObjects={"noun": "apples"})
    run = run_with_demo_counter(server, graph, "CountObjects")
    assert run.outputs["CountObjects"]["text"][0].startswith("3 apples")


def test_example_workflow_ignores_transparent_objects(server, scene, transparency):
    workflow = "bbc4f20/count_by_example"
    graph, _ = load_template(server, workflow, scene, transparency["holes"], CountByExample=scene.box_widgets[4])
    assert server.run_successfully(graph).outputs["CountObjects"]["text"][0].startswith("3 objects")


def test_example_box_counts_objects_on_transparent_background(inference_mode, scene, transparency):
    mask = torch.from_numpy(transparency["background"]).float()[None]
    (counter,) = run_node("CountByExample", image=scene.image, mask=mask, **scene.box_widgets[0])
    assert run_node("CountObjects", images=scene.image, noun="", counter=counter)["counts"] == [5]


@pytest.mark.parametrize(
    ("mask_name", "message"),
    [("background", "transparent background"), ("half", "transparent background")],
)
def test_count_by_example_rejects_transparency_as_example(scene, transparency, mask_name, message):
    with pytest.raises(InvalidInputError, match=message):
        run_node("CountByExample", image=scene.image, mask=torch.from_numpy(transparency[mask_name]).float()[None])


def test_count_by_example_rejects_painted_mask_with_box(scene):
    mask = torch.from_numpy(scene.object_masks[:1]).float()
    with pytest.raises(InvalidInputError, match=r"in one way.+connect it to Count Objects"):
        run_node("CountByExample", image=scene.image, mask=mask, **scene.box_widgets[1])
