"""The overlays and datasets of `count`."""

import io
import json
from contextlib import redirect_stdout
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
import supervision as sv
import torch
import yaml
from fixtures import draw_scene
from image_files import write_heic
from PIL import ExifTags, Image

from count_token import CountResult, Detections
from count_token.cli import main
from count_token.cli.annotations import DATASET_ENCODERS, export_dataset
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil

COUNT_OPTIONS = "--noun", "apples, cats", "--detector", "demo"


def create_wide_scene(**counts):
    return to_pil(draw_scene(**counts)).crop((0, 4, 256, 252))


@pytest.fixture(scope="module")
def input_directory(tmp_path_factory):
    directory = tmp_path_factory.mktemp("inputs")
    (directory / "sub").mkdir()
    create_wide_scene(apple=3, cat=2).save(directory / "a.png")
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    rotated = create_wide_scene(apple=2, cat=1).transpose(Image.Transpose.ROTATE_90)
    rotated.save(directory / "sub/A.jpg", exif=exif, quality=95)
    write_heic(directory / "sub/a.heic", np.asarray(create_wide_scene(apple=1, cat=3)))
    to_pil(draw_scene(apple=4, cat=1, partial_strength=0.5)).convert("RGBA").save(directory / "doubted.png")
    Image.new("RGB", (96, 64), "white").save(directory / "empty [é].png")
    (directory / "damaged.png").write_bytes(b"PNG")
    return directory


@pytest.fixture(scope="module")
def outputs(input_directory):
    """The JSON of one run per format. Both write into the directory that they count."""
    results = {}
    for format_name in DATASET_ENCODERS:
        arguments = ["--export", format_name, "--out", str(input_directory), "--overlay", str(input_directory)]
        with redirect_stdout(io.StringIO()) as stdout:
            assert main(["count", str(input_directory), *COUNT_OPTIONS, *arguments, "--json"]) == 2
        results[format_name] = json.loads(stdout.getvalue())
    return results


def load_dataset(format_name, directory):
    if format_name == "coco":
        return sv.DetectionDataset.from_coco(f"{directory}/images", f"{directory}/annotations.json")
    return sv.DetectionDataset.from_yolo(f"{directory}/images", f"{directory}/labels", f"{directory}/data.yaml")


@pytest.mark.parametrize("format_name", DATASET_ENCODERS)
def test_supervision_loads_counted_boxes(outputs, format_name):
    entries = outputs[format_name]["images"]
    dataset = load_dataset(format_name, outputs[format_name]["export"])
    assert dataset.classes == ["apple", "cat"]
    assert len(dataset) == len(entries) == 5
    assert sorted(entry["count"] for entry in entries)[:3] == [0, 3, 4]
    for entry in entries:
        detections = dataset.annotations[entry["exported_file"]]
        expected = np.array([[x, y, x + width, y + height] for x, y, width, height in entry["boxes"]]).reshape(-1, 4)
        np.testing.assert_allclose(detections.xyxy, expected, atol=0.01)
        assert detections.class_id.tolist() == [0] * entry["nouns"][0]["count"] + [1] * entry["nouns"][1]["count"]


def test_exported_image_is_upright_without_exif(outputs):
    (entry,) = [entry for entry in outputs["coco"]["images"] if entry["file"].endswith("A.jpg")]
    with Image.open(entry["exported_file"]) as image:
        assert image.size == (entry["width"], entry["height"]) == (256, 248)
        assert not image.getexif()
        assert np.abs(np.asarray(image, int) - np.asarray(create_wide_scene(apple=2, cat=1))).mean() < 3


def test_upright_png_is_copied_unchanged(outputs):
    entry = outputs["coco"]["images"][0]
    assert Path(entry["exported_file"]).read_bytes() == Path(entry["file"]).read_bytes()


def test_equal_names_get_distinct_files(outputs):
    for key in ("overlay", "exported_file"):
        assert len({Path(entry[key]).stem.lower() for entry in outputs["yolo"]["images"]}) == 5


def test_file_names_state_unverified_counts(outputs):
    entries = outputs["coco"]["images"]
    assert {entry["verified"] for entry in entries} == {True, False}
    for entry in entries:
        for key in ("overlay", "exported_file"):
            assert ("unverified" in Path(entry[key]).name) is not entry["verified"]


def test_coco_images_state_verification(outputs):
    images = json.loads(Path(outputs["coco"]["export"], "annotations.json").read_text())["images"]
    for key in ("verified", "doubt", "confidence"):
        assert [image[key] for image in images] == [entry[key] for entry in outputs["coco"]["images"]]


def test_yolo_trains_on_verified_images_only(outputs):
    directory = Path(outputs["yolo"]["export"])
    image_list = directory / yaml.safe_load((directory / "data.yaml").read_text())["train"]
    expected = [Path(entry["exported_file"]) for entry in outputs["yolo"]["images"] if entry["verified"]]
    assert [directory / line for line in image_list.read_text().splitlines()] == expected


def test_second_count_skips_earlier_outputs(outputs):
    first, second = outputs.values()
    assert [entry["file"] for entry in second["images"]] == [entry["file"] for entry in first["images"]]
    expected = {entry[key] for entry in first["images"] for key in ("overlay", "exported_file")}
    assert expected <= {entry["file"] for entry in second["skipped"]}
    assert not expected & {entry["overlay"] for entry in second["images"]}


def test_count_reads_dataset_given_by_name(cli, outputs):
    _, output, _ = cli("count", outputs["coco"]["export"], *COUNT_OPTIONS, "--json")
    assert len(output["images"]) == 5


def test_export_keeps_existing_directory(outputs, tmp_path):
    (tmp_path / "coco_00001").mkdir()
    directory, _ = export_dataset(outputs["coco"]["images"][:1], "coco", tmp_path)
    assert (directory.name, list((tmp_path / "coco_00001").iterdir())) == ("coco_00002", [])


def test_failed_export_leaves_no_file(outputs, tmp_path, monkeypatch):
    monkeypatch.setitem(DATASET_ENCODERS, "coco", Mock(side_effect=OSError(28, "No space left on device")))
    with pytest.raises(InvalidInputError, match="No space left"):
        export_dataset(outputs["coco"]["images"][:1], "coco", tmp_path)
    assert not list(tmp_path.iterdir())


def test_reduced_image_has_full_size_json_with_reduced_overlay(cli, monkeypatch):
    result = CountResult(
        1,
        Detections(torch.tensor([[100.0, 50, 151, 101]]), torch.tensor([0.75])),
        confidence=0.5,
        ambiguous_boxes=torch.tensor([[10.0, 20, 60, 70]]),
    )
    monkeypatch.setattr("count_token.counters.color_filter.ColorFilterCounter.count_objects", lambda *_: [result])
    monkeypatch.setattr("count_token.core.image_io.tensors._MAX_COUNTING_PIXELS", 20_000)
    Image.new("RGB", (301, 201), "gray").save("a.png")
    _, output, _ = cli("count", "a.png", "--noun", "apples", "--detector", "demo", "--overlay", "o", "--json")
    (entry,) = output["images"]
    assert (entry["width"], entry["height"], entry["confidence"]) == (301, 201, 0.5)
    fields = [entry["nouns"][0][key] for key in ("boxes", "scores", "doubted_boxes")]
    assert fields == [[[200, 100, 101, 101]], [0.75], [[20, 40, 100, 100]]]
    is_drawn = (np.asarray(Image.open(entry["overlay"])) != 128).any(2)
    assert is_drawn.shape == (101, 151)
    assert is_drawn[70:100, 100].all()
    assert not is_drawn[80:100, :90].any()
