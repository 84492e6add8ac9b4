"""Count Objects: masks, boxes, regions, target counts and the `matching` filter; and the counter nodes."""

import numpy as np
import pytest
import torch
from comfy_server import create_node
from fixtures import draw_scene
from node_runner import get_node_classes, run_node
from PIL import Image
from torchvision.ops import masks_to_boxes

from count_token import demo
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.model_loader import CounterConfig
from count_token.counters.types import ImageCounts

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
DEMO_COUNTER = CounterConfig(detector="demo")
LEFT_HALF_MASK = (torch.arange(64) < 32).float().expand(1, 64, 64)


def create_images(*counts, noun="apple"):
    return torch.cat([draw_scene(**{noun: count}) for count in counts]).movedim(1, -1)


def run_count_objects(images, noun="apples", counter=DEMO_COUNTER, **inputs):
    """Return the outputs and the UI payload in one dict."""
    result = run_node("CountObjects", images=images, noun=noun, counter=counter, **inputs)
    return result.outputs | result.ui


def to_xyxy(bboxes):
    return torch.tensor([[box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]] for box in bboxes])


def test_object_outputs_follow_numbered_order():
    images = create_images(6, 2, noun="cup")
    result = run_count_objects(images, "cups")
    boxes = torch.cat([to_xyxy(image_bboxes) for image_bboxes in result["bboxes"]])
    assert result["object_masks"].shape == (8, 256, 256)
    assert (masks_to_boxes(result["object_masks"]) - boxes).abs().max() < 8
    assert torch.equal(result["mask"][1], result["object_masks"][6:].amax(0))
    assert result["bboxes"][0][0]["label"] == "cup"
    fourth_object = run_count_objects(images, "cups", number=4)
    assert fourth_object["bboxes"] == [result["bboxes"][0][3:4], []]
    assert torch.equal(fourth_object["object_masks"], result["object_masks"][3:4])


def test_region_mask_keeps_objects_with_center_inside():
    images = create_images(9)
    left_bboxes = [box for box in run_count_objects(images)["bboxes"][0] if box["x"] + box["width"] / 2 < 128]
    assert 0 < len(left_bboxes) < 9
    assert run_count_objects(images, mask=LEFT_HALF_MASK, mask_marks="where to count")["bboxes"] == [left_bboxes]


def test_empty_ignore_mask_changes_nothing():
    """Load Image gives such a mask for an opaque image."""
    assert run_count_objects(create_images(9, 3), mask=torch.zeros(1, 64, 64))["counts"] == [9, 3]


@pytest.mark.parametrize(
    ("mask", "mask_marks", "message"),
    [(torch.zeros(1, 64, 64), "where to count", "is empty"), (torch.ones(3, 64, 64), "what to ignore", "3 masks")],
)
def test_count_objects_rejects_invalid_mask(mask, mask_marks, message):
    with pytest.raises(InvalidInputError, match=message):
        run_count_objects(create_images(9, 3), mask=mask, mask_marks=mask_marks)


def test_count_objects_reports_status_per_image():
    result = run_count_objects(
        torch.cat([draw_scene(apple=1), draw_scene(apple=4, partial_strength=0.5)]).movedim(1, -1)
    )
    assert result["status"] == ["verified", "unverified"]
    assert result["text"][0].startswith("Image 1: 1 apple, verified.")
    assert ["`bboxes`" in text for text in result["text"]] == [False, True]


def test_count_objects_fails_when_count_differs_from_target(demo_models):
    images = torch.cat([create_images(7, 4), draw_scene(apple=6, partial_strength=0.45).movedim(1, -1)])
    prompt = run_node("CountTokenInject", clip=demo_models[1], text="a photo of 7 apples")["prompt"]
    for inputs in ({"wanted": 7}, {"noun": "seven apples"}, {"noun": "cats", "prompt": prompt}):
        result = run_count_objects(images, **inputs)
        assert result["counts"] == [7, 4, 7]
        assert result["verified"] == [True, False, False]
        assert torch.equal(result["matching"], images[:1])
        assert result["text"][1].startswith("Image 2: MISS: wanted 7 apples, but counted 4 apples.")
        assert result["status"][1] == "failed"
    assert len(run_count_objects(images, wanted=7, pass_unverified=True)["matching"]) == 2


def test_mask_limit_blocks_only_object_masks(monkeypatch):
    monkeypatch.setattr("count_token.nodes.io_types.MAX_MASK_PIXELS", 2 * 256**2)
    result = run_count_objects(create_images(3))
    assert result["counts"] == [3]
    assert "would fill the memory" in result["object_masks"].message


def test_count_objects_shows_confidence(monkeypatch):
    monkeypatch.setattr(ImageCounts, "confidence", 0.879)
    assert run_count_objects(create_images(2))["text"] == ["2 apples, verified. Confidence in the count: 87 %."]


def test_count_objects_gives_advice_once_per_batch():
    texts = run_count_objects(create_images(0, 0))["text"]
    assert ["`bboxes`" in text for text in texts[:2]] == [True, False]


def test_count_objects_counts_given_boxes_per_image():
    images = create_images(4, 2)
    first_boxes, second_boxes = run_count_objects(images)["bboxes"]
    added_box = {"x": 0, "y": 0, "width": 9, "height": 9}
    result = run_count_objects(images, "3 apples", bboxes=[first_boxes[1:], [*second_boxes, added_box]])
    assert result["counts"] == [3, 3]
    assert result["verified"] == [True, True]
    assert len(result["object_masks"]) == 6
    assert all("your boxes" in text and "Confidence" not in text for text in result["text"])
    assert "same boxes were used for all 2" in run_count_objects(images, bboxes=added_box)["text"][1]


def test_count_objects_assigns_output_boxes_by_label():
    images = draw_scene(apple=3, cat=2).movedim(1, -1)
    (bboxes,) = run_count_objects(images, "apples, cats")["bboxes"]
    assert run_count_objects(images, "1 cat and 3 apples", bboxes=bboxes[:-1])["verified"] == [True]


def test_count_objects_accepts_create_bounding_boxes():
    from comfy_extras.nodes_bounding_boxes import CreateBoundingBoxes

    images = create_images(3)
    (bboxes,) = run_count_objects(images)["bboxes"]
    edited_bboxes = CreateBoundingBoxes.execute(width=256, height=256, editor_state=bboxes[1:]).args[1]
    result = run_count_objects(images, bboxes=edited_bboxes)
    assert sorted(to_xyxy(result["bboxes"][0]).tolist()) == sorted(to_xyxy(bboxes[1:]).tolist())


def test_masks_are_computed_only_when_linked(server):
    save_input_image(server, to_pil(draw_scene(apple=3)), "three.png")
    graph = {
        "demo": create_node("LoadCountDemo"),
        "load": create_node("LoadImage", image="three.png"),
        "count": create_node("CountObjects", images=["load", 0], noun="apples", counter=["demo", 3]),
    }
    server.run_successfully(graph)
    graph["mask"] = create_node("MaskToImage", mask=["count", 5])
    graph["probe"] = create_node("SaveTensorProbe", images=["mask", 0], name="linked")
    stale_graph = graph | {"count": graph["count"] | {"is_changed": [False]}}  # selects the cached run
    (error,) = (data for _, event_type, data in server.run_graph(stale_graph).events if event_type == "execution_error")
    assert "computed no masks" in error["exception_message"]
    server.run_successfully(graph)
    assert server.load_tensor("linked").flatten(1).any(1).tolist() == [True] * 3


@pytest.fixture(scope="module")
def seven_object_masks(comfy_nodes):
    with torch.inference_mode():
        return run_count_objects(create_images(7))["object_masks"]


def save_input_image(server, image, name):
    (server.base_directory / "input").mkdir(exist_ok=True)
    image.save(server.base_directory / "input" / name)


def test_load_image_mask_hides_transparent_objects(server, seven_object_masks):
    is_transparent = torch.nn.functional.max_pool2d(seven_object_masks[:3].amax(0)[None], 13, stride=1, padding=6)[0]
    image = to_pil(draw_scene(apple=7))
    image.putalpha(Image.fromarray(255 * (1 - is_transparent.numpy().astype(np.uint8))))
    save_input_image(server, image, "cutout.png")
    graph = {
        "demo": create_node("LoadCountDemo"),
        "load": create_node("LoadImage", image="cutout.png"),
        "count": create_node("CountObjects", images=["load", 0], mask=["load", 1], noun="apples", counter=["demo", 3]),
    }
    assert server.run_successfully(graph).outputs["CountObjects"]["text"][0].startswith("4 apples")


def create_filter_graph(server, noun):
    """Return a graph that counts two black images and one of 7 apples, and uses `matching` and object 4."""
    save_input_image(server, to_pil(draw_scene(apple=7)), "seven.png")
    crop_widgets = {"output_width": 64, "output_height": 64, "padding": 0, "keep_aspect": "stretch"}
    return {
        "demo": create_node("LoadCountDemo"),
        "seven": create_node("LoadImage", image="seven.png"),
        "empty": create_node("EmptyImage", width=256, height=256, batch_size=2, color=0),
        "batch": create_node("ImageBatch", image1=["empty", 0], image2=["seven", 0]),
        "count": create_node("CountObjects", images=["batch", 0], noun=noun, counter=["demo", 3], number=4),
        "save": create_node("SaveImage", images=["count", 7], filename_prefix="passed"),
        "mask": create_node("MaskToImage", mask=["count", 5]),
        "probe": create_node("SaveTensorProbe", images=["mask", 0], name="fourth"),
        "crop": create_node("CropByBBoxes", image=["batch", 0], bboxes=["count", 6], **crop_widgets),
        "preview": create_node("PreviewImage", images=["crop", 0]),
    }


def test_count_outputs_work_in_builtin_nodes(server, seven_object_masks):
    run = server.run_successfully(create_filter_graph(server, "7 apples"))
    assert len(run.outputs["SaveImage"]["images"]) == 1
    assert len(run.outputs["PreviewImage"]["images"]) == 1
    assert (server.load_tensor("fourth")[..., 0] != seven_object_masks[3:4]).sum() < 20


def test_matching_skips_downstream_nodes_when_no_image_matches(server):
    run = server.run_successfully(create_filter_graph(server, "8 apples"))
    assert "SaveImage" not in run.outputs
    assert "No image matches" in run.outputs["CountObjects"]["text"][-1]


@pytest.mark.slow
def test_count_by_example_accepts_every_way_to_mark_example():
    images = create_images(6)
    second_object = run_count_objects(images, number=2)
    painted_mask = second_object["mask"].clone()
    painted_mask[0, :2, :2] = 1  # an accidental brush stroke
    box_widgets = {key: second_object["bboxes"][0][0][key] for key in ("x", "y", "width", "height")}
    for inputs in ({"mask": painted_mask}, {"bboxes": second_object["bboxes"]}, box_widgets):
        (counter,) = run_node("CountByExample", image=images, **inputs)
        assert run_count_objects(images, "", counter)["counts"] == [6]


@pytest.mark.slow
def test_count_by_example_guides_token_search(demo_models):
    model, clip, vae = demo_models
    images = create_images(6)
    (counter,) = run_node("CountByExample", image=images, bboxes=run_count_objects(images, number=2)["bboxes"])
    prompt = run_node("CountTokenInject", clip=clip, text="a photo of 4 apples")["prompt"]
    (loss,) = run_node("CountLoss", counter=counter)
    result = run_node("IterativeOptimizeLoop", model=model, vae=vae, prompt=prompt, steps=1, budget=8, loss=loss)
    assert result["count"] == run_count_objects(result["image"])["counts"][0] == 4


def test_count_objects_rejects_missing_object_number():
    with pytest.raises(InvalidInputError, match="`number` is 9, but there is no such object: 5 apples"):
        run_count_objects(create_images(5), number=9)
    assert run_count_objects(create_images(9, 5), number=9)["status"] == ["verified", "failed"]


def test_count_objects_keeps_other_counts_when_image_is_invalid():
    images = create_images(3, 4)
    images[0, 0, 0, 0] = torch.nan
    result = run_count_objects(images)
    assert result["counts"] == [0, 4]
    assert result["verified"] == [False, True]
    assert "NaN" in result["text"][0]


@pytest.mark.parametrize("number", [0, 2])
def test_bboxes_work_in_crop_image(number):
    from comfy_extras.nodes_images import ImageCropV2

    images = create_images(3)
    bboxes = run_count_objects(images, number=number)["bboxes"]
    left, top = to_xyxy(bboxes[0])[:, :2].amin(0)
    right, bottom = to_xyxy(bboxes[0])[:, 2:].amax(0)
    assert torch.equal(ImageCropV2.execute(images, bboxes).args[0], images[:, top:bottom, left:right])
    with pytest.raises(InvalidInputError, match="nothing to crop"):
        ImageCropV2.execute(images, run_count_objects(create_images(0))["bboxes"])


class GpuTensor(torch.Tensor):
    """Like a CUDA tensor, it cannot be combined with a CPU tensor until `cpu` is called."""

    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        if any(type(argument) is torch.Tensor and argument.ndim for argument in args):
            raise RuntimeError(f"{function.__name__} got tensors on two devices")
        result = super().__torch_function__(function, types, args, kwargs)
        return result.as_subclass(torch.Tensor) if function is torch.Tensor.cpu else result


@pytest.mark.parametrize("mask_marks", ["what to ignore", "where to count"])
def test_count_objects_accepts_gpu_inputs(mask_marks):
    images = create_images(9)
    expected = run_count_objects(images, mask=LEFT_HALF_MASK, mask_marks=mask_marks)
    gpu_mask = LEFT_HALF_MASK.as_subclass(GpuTensor)
    result = run_count_objects(images.as_subclass(GpuTensor), mask=gpu_mask, mask_marks=mask_marks)
    assert result["bboxes"] == expected["bboxes"]


@pytest.mark.parametrize("directory_key", ["ultralytics", "ultralytics_bbox"])
def test_count_detector_loads_listed_yolo_file(tmp_path, monkeypatch, directory_key):
    import folder_paths

    model_directory = tmp_path / "Zoë's models"
    model_directory.mkdir()
    (model_directory / "custom.pt").write_bytes(demo.DETECTOR_PATH.read_bytes())
    monkeypatch.setitem(folder_paths.folder_names_and_paths, directory_key, ([str(model_directory)], set()))
    _, detector_widget = get_node_classes()["YOLODynamicScale"].INPUT_TYPES()["required"]["detector"]
    (counter,) = run_node("YOLODynamicScale", detector=detector_widget["options"][-1])
    rgba_images = torch.nn.functional.pad(create_images(0, 2, 5), (0, 1), value=1)
    result = run_count_objects(rgba_images, counter=counter)
    assert result["text"][2].startswith("Image 3: 5 apples, verified.")
    assert result["counts"] == [0, 2, 5]
    assert result["verified"] == [False, True, True]  # a count of 0 is never verified
    assert result["boxes"].shape == result["heat_map"].shape == (3, 256, 256, 3)
    mask_areas = result["mask"].sum((1, 2))
    assert mask_areas[0] == 0 < mask_areas[1] < mask_areas[2] < 5 * 46**2
    with pytest.raises(InvalidInputError, match="Zoë's models"):
        run_node("YOLODynamicScale", detector="bbox/absent.pt")
