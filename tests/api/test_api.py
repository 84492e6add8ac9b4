"""The public API, as docs/python-api.md shows it."""

import re
from pathlib import Path
from unittest.mock import Mock, patch

import numpy as np
import pytest
import torch
from fixtures import REPOSITORY_ROOT, draw_scene
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps
from torchvision.ops import masks_to_boxes

import count_token
from count_token import InvalidInputError, SamplerConfig
from count_token.api.images import load_counting_image, load_editing_image
from count_token.core.image_io.tensors import to_pil


@pytest.fixture(scope="module")
def apples():
    return to_pil(draw_scene(apple=5))


def count_apples(image, **options):
    return count_token.count_objects(image, "apples", detector="demo", **options)


def to_rotated_with_exif(image):
    rotated = image.transpose(Image.Transpose.ROTATE_90)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated.save("rotated.png", exif=exif)
    return Image.open("rotated.png")


def to_path(image):
    image.save("image.png")
    return Path("image.png")


IMAGE_CONVERTERS = {
    "path": to_path,
    "string": lambda image: str(to_path(image)),
    "rgba": lambda image: image.convert("RGBA"),
    "exif": to_rotated_with_exif,
    "uint8": np.asarray,
    "uint16": lambda image: np.asarray(image).astype(np.uint16) * 257,
    "float64": lambda image: np.asarray(image) / 255,
    "channels first": lambda image: torch.tensor(np.asarray(image)).permute(2, 0, 1),
    "ComfyUI": lambda image: (torch.tensor(np.asarray(image))[None] / 255).requires_grad_(),
}


@pytest.mark.parametrize("input_type", IMAGE_CONVERTERS)
def test_count_objects_gives_same_boxes_for_every_input_type(apples, input_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = count_apples(IMAGE_CONVERTERS[input_type](apples))
    assert (result.count, result.verified) == (5, True)
    torch.testing.assert_close(result.detections.boxes, count_apples(apples).detections.boxes, atol=0.01, rtol=0)


@given(st.integers(5, 40), st.integers(5, 40), st.integers(1, 4), st.booleans(), st.booleans())
def test_array_layout_does_not_change_pixels(height, width, channel_count, is_channels_first, is_batched):
    expected = np.random.default_rng(height).random((height, width, channel_count), np.float32)
    array = np.moveaxis(expected, 2, 0) if is_channels_first else expected
    pixels, _ = load_editing_image(array[None] if is_batched else array)
    np.testing.assert_array_equal(pixels, expected)
    assert not np.shares_memory(pixels, expected)


@pytest.mark.parametrize(
    ("image", "cause"),
    [
        (np.full((64, 64, 3), 255.0), "float in 0..1, not float64 from 255.0"),
        (np.full((64, 64, 3), np.nan), "from nan"),
        (np.zeros((64, 64, 3), int), "not int64"),
        (torch.zeros(2, 3, 64, 64), r"one image .* \[2, 3, 64, 64\]"),
        (np.zeros((64, 64, 5)), "1 to 4 channels"),
        (np.zeros((0, 64, 3)), "1 to 4 channels"),
        (b"PNG", "not bytes"),
        ("absent.png", "absent.png"),
    ],
)
def test_count_objects_rejects_invalid_image(image, cause):
    with pytest.raises(InvalidInputError, match=cause):
        count_apples(image)


def test_count_objects_returns_full_size_coordinates_when_image_is_reduced(apples):
    expected = count_apples(apples).detections.boxes * 12
    detections = count_apples(apples.resize((3072, 3072)), with_masks=True).detections
    torch.testing.assert_close(detections.boxes, expected, atol=30, rtol=0)
    mask = torch.zeros(1, 3072, 3072)
    detections.masks[4].draw_into(mask[0])
    torch.testing.assert_close(masks_to_boxes(mask), expected[4:], atol=60, rtol=0)


def test_count_objects_counts_given_boxes_without_loading_model(apples, monkeypatch):
    monkeypatch.setattr("count_token.core.model_loader.ModelLoader.load_counter", Mock(side_effect=AssertionError))
    boxes = [[10, 10, 40, 40], torch.tensor([50, 10, 80, 40]), np.array([240, 10, 300, 40])]
    result = count_token.count_objects(apples, "apples, cats", boxes=boxes, box_labels=["cat", "apples", "cat"])
    assert (result.counts, result.verified, result.confidence) == ((1, 2), True, 1)
    assert result.detections.boxes.tolist() == [[50, 10, 80, 40], [10, 10, 40, 40], [240, 10, 256, 40]]


def test_count_objects_segments_given_boxes(apples):
    boxes = count_apples(apples).detections.boxes[:2]
    detections = count_apples(apples, boxes=boxes, with_masks=True).detections
    assert (detections.boxes.tolist(), len(detections.masks)) == (boxes.tolist(), 2)


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"boxes": [[1, 2, 3]]}, r"shape \[1, 3\]"),
        ({"boxes": [[1, 2, 3, 4], [1, 2]]}, "`boxes` must be"),
        ({"boxes": "boxes.json"}, "`boxes` must be"),
        ({"boxes": 3}, "`boxes` must be"),
        ({"boxes": [[300, 0, 340, 40]]}, "outside the image"),
        ({"boxes": [[1, 2, 3, 4]], "box_labels": "apple"}, "one noun per box"),
        ({"box_labels": ["apple"]}, "`boxes` is None"),
        ({"exemplar": [1, 2, 3]}, "`exemplar` must be"),
    ],
)
@pytest.mark.parametrize("function_name", ["count_objects", "fix_count"])
def test_invalid_boxes_are_rejected(apples, function_name, options, cause):
    with pytest.raises(InvalidInputError, match=cause):
        getattr(count_token, function_name)(apples, "3 apples", detector="demo", **options)


@given(st.integers(20, 60), st.integers(-3, 3), st.integers(1, 8))
def test_counting_image_has_exact_upright_size_when_reduced(width, height_offset, orientation):
    image = Image.new("RGB", (width, width + height_offset))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    image.info["exif"] = exif.tobytes()
    with patch("count_token.core.image_io.tensors._MAX_COUNTING_PIXELS", 200):
        counting_image = load_counting_image(image)
    assert counting_image.reduction_factor > 1
    assert (counting_image.width, counting_image.height) == ImageOps.exif_transpose(image).size


def test_count_objects_is_unverified_when_target_differs(apples):
    result = count_apples(apples, count=6)
    assert (result.count, result.verified, result.status) == (5, False, count_token.CountStatus.FAILED)


@pytest.mark.slow
def test_detection_box_works_as_exemplar(apples):
    box = count_apples(apples).detections.boxes[0]
    assert count_token.count_objects(apples, exemplar=count_apples(apples).detections.boxes[:2]).count == 5
    assert count_token.count_objects(draw_scene(apple=3), exemplar=count_token.load_exemplar(apples, box)).count == 3


def test_fix_count_needs_no_noun_on_demo_model_when_exemplar_is_given(apples):
    box = count_apples(apples).detections.boxes[0]
    assert count_token.fix_count(apples, count=5, exemplar=box, model="demo").count == 5


def test_models_load_once(apples, monkeypatch):
    count_token.fix_count(apples, "5 apples", model="demo")
    for loading_function in ("model_loader.load_detector", "backends.diffusers_loader.load_pipeline"):
        monkeypatch.setattr(f"count_token.core.{loading_function}", Mock(side_effect=AssertionError))
    assert count_token.generate_image("3 cats", budget=1).cost == 1


def test_loading_restores_progress_bar_settings():
    import diffusers
    import transformers

    count_token.generate_image("3 cats", budget=1)
    assert diffusers.utils.logging.is_progress_bar_enabled()
    assert transformers.utils.logging.set_tqdm_hook(None) is None


@pytest.mark.parametrize("input_type", ["path", "rgba", "uint8"])
def test_fix_count_changes_only_masked_pixels(apples, input_type, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    result = count_token.fix_count(IMAGE_CONVERTERS[input_type](apples), "apples", 3, detector="demo")
    assert (result.count, result.verified) == (3, True)
    assert result.image.mode == ("RGBA" if input_type == "rgba" else "RGB")
    is_unchanged = result.changed_mask.numpy() == 0
    np.testing.assert_array_equal(np.asarray(result.image)[is_unchanged, :3], np.asarray(apples)[is_unchanged])
    assert count_apples(count_token.save_result(result, "out").images["image"]).count == 3


@pytest.mark.parametrize("method", ["exact", "sampler", "arrange"])
def test_api_matches_command_under_defaults(cli, method):
    _, output, _ = cli("generate", "a photo of 4 cats", "--method", method, "--json")
    if method == "arrange":
        result = count_token.arrange_objects("a photo of 4 cats")
    else:
        result = count_token.generate_image("a photo of 4 cats", method=method)
    np.testing.assert_array_equal(result.image, Image.open(output["image"]))


def test_arrange_objects_repeats_given_object_without_model():
    size = SamplerConfig(width=384, height=256)
    result = count_token.arrange_objects("6 apples", objects=draw_scene(apple=1), sampler_config=size, detector="demo")
    assert (result.count, result.verified, result.image.size, result.cost) == (6, True, (384, 256), 0)


def test_progress_callback_can_cancel():
    with pytest.raises(KeyError):
        count_token.generate_image("3 cats", on_progress=Mock(side_effect=KeyError))


def test_manual_names_every_public_name():
    manual = (REPOSITORY_ROOT / "docs" / "python-api.md").read_text()
    assert [name for name in count_token.__all__ if not re.search(f"`{name}\\b", manual)] == []
    assert all(getattr(count_token, name).__name__ == name for name in count_token.__all__)
