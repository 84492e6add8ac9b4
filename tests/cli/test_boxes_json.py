"""`fix --boxes`, and the forms of JSON that it reads."""

import json
from contextlib import suppress
from pathlib import Path

import pytest
from fixtures import draw_scene
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

from count_token.cli.boxes_json import compute_boxes_checksum, load_boxes_json, select_boxes
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil

IMAGE_PATH = Path("in/a.png")
FIRST, SECOND, THIRD, NEW = ([left, 5, 10, 20] for left in (0, 10, 20, 30))


def read_boxes(argument, image_path, nouns):
    return select_boxes(load_boxes_json(argument), image_path, nouns)


@pytest.fixture(autouse=True)
def image_files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    Path("in").mkdir()
    for path in (IMAGE_PATH, "a.png"):
        Image.new("RGB", (64, 48)).save(path)


def create_entry(file=str(IMAGE_PATH), **boxes_by_noun):
    boxes = [box for noun_boxes in boxes_by_noun.values() for box in noun_boxes]
    nouns = [{"noun": noun, "boxes": noun_boxes} for noun, noun_boxes in boxes_by_noun.items()]
    entry = {"file": file, "width": 64, "height": 48, "boxes": boxes, "nouns": nouns}
    return entry | {"boxes_checksum": compute_boxes_checksum(boxes)}


def read_xywh(document, nouns=("apples",)):
    boxes, labels = read_boxes(json.dumps(document), IMAGE_PATH, nouns)
    return [[x0, y0, x1 - x0, y1 - y0] for x0, y0, x1, y1 in boxes], labels


@pytest.mark.parametrize("edited_list", ["image", "noun"])
def test_fix_uses_corrected_count_output(cli, edited_list):
    to_pil(draw_scene(apple=5)).save("a.png")
    options = "a.png", "--noun", "apples", "--detector", "demo", "--json"
    _, output, _ = cli("count", *options)
    (entry,) = output["images"]
    del (entry if edited_list == "image" else entry["nouns"][0])["boxes"][0]
    Path("corrected.json").write_text(json.dumps(output, indent=2), encoding="utf-16", newline="\r\n")
    _, fixed, _ = cli("fix", *options, "--count", 3, "--boxes", "corrected.json")
    assert (fixed["before"], fixed["count"]) == (4, 3)
    assert cli("count", fixed["image"], *options[1:])[1]["images"][0]["count"] == 4


def test_fix_rejects_box_outside_image(cli):
    exit_status, _, stderr = cli("fix", "a.png", "--noun", "2 apples", "--boxes", "[[100, 0, 9, 9]]")
    assert (exit_status, Path("out").exists()) == (2, False)
    assert "64 x 48" in stderr


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_file_is_read_when_name_resembles_json(encoding):
    Path("[1] boxes.json").write_text("[[1, 2.5, 3, 4]]\n", encoding=encoding)
    assert read_boxes("[1] boxes.json", IMAGE_PATH, ["apples"])[0] == [[1, 2.5, 4, 6.5]]


def test_comfyui_boxes_keep_labels():
    document = [{"x": 0, "y": 5, "width": 10, "height": 20, "label": "cat"}, SECOND]
    assert read_xywh(document) == ([FIRST, SECOND], ["cat", ""])


@pytest.mark.parametrize("edited_boxes", [[FIRST], [FIRST, NEW], [FIRST, SECOND, NEW], []])
@pytest.mark.parametrize("edited_lists", [{"image"}, {"noun"}, {"image", "noun"}])
def test_edited_list_takes_precedence(edited_boxes, edited_lists):
    entry = create_entry(apples=[FIRST, SECOND])
    for name in edited_lists:
        (entry if name == "image" else entry["nouns"][0])["boxes"] = edited_boxes
    assert read_xywh({"images": [entry]})[0] == edited_boxes


def test_deletion_from_image_list_keeps_nouns():
    entry = create_entry(apples=[FIRST, SECOND], cats=[THIRD]) | {"boxes": [SECOND, THIRD]}
    assert read_xywh(entry, ["cat", "apples"]) == ([THIRD, SECOND], ["cat", "apples"])


def test_boxes_of_other_nouns_are_omitted():
    assert read_xywh(create_entry(apples=[], cats=[THIRD])) == ([], [])


@pytest.mark.parametrize("file", ["in/a.png", "in/../in/a.png", "C:\\photos\\in\\a.png", "moved/a.png"])
def test_entry_is_selected_by_path(file):
    entries = [create_entry("a.png", apples=[FIRST]), create_entry(file, apples=[SECOND]), create_entry("b.png")]
    assert read_xywh({"images": entries})[0] == [SECOND]


@pytest.mark.parametrize(
    ("document", "cause"),
    [
        (FIRST, "box 1 must be four numbers"),
        ([FIRST, [1, 2, 3]], "box 2 must be four numbers"),
        ([[1, 2, "3", 4]], "four numbers"),
        ([[1, 2, float("nan"), 4]], "four numbers"),
        ([[1, 2, -3, 4]], "at least 1 pixel"),
        ({"annotations": []}, "or the output of count --json"),
        (create_entry("a.png", apples=[FIRST]), "one entry whose `file` is in/a.png, but it has 0"),
        ({"images": [create_entry("x/a.png"), create_entry("y/a.png")]}, "it has 2"),
        (create_entry(apples=[FIRST]) | {"width": 128}, "128 x 48 pixels, but in/a.png is 64 x 48"),
        (create_entry(apples=[FIRST]) | {"boxes": [NEW], "boxes_checksum": ""}, "differ from those of its `nouns`"),
        (create_entry(apples=[FIRST], cats=[]) | {"boxes": [FIRST, NEW]}, "has no noun"),
        (create_entry(dogs=[FIRST], cats=[]), 'no `noun` "apples"'),
    ],
)
def test_invalid_document_is_rejected(document, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_xywh(document)


@pytest.mark.parametrize(
    ("argument", "cause"),
    [
        ("[\n[1, 2, 3, 4],\n]", "not valid JSON at line [23]"),
        ("[" * 100_000, "not valid JSON"),
        ("absent.json", "No such file"),
        ("a.png", "not Unicode text"),
        ("", "must be JSON"),
    ],
    ids=["trailing comma", "deep nesting", "absent file", "binary file", "empty"],
)
def test_unreadable_json_is_rejected(argument, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_boxes(argument, IMAGE_PATH, ["apples"])


JSON_VALUES = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats() | st.text(max_size=3),
    lambda values: st.lists(values, max_size=4) | st.dictionaries(st.sampled_from(["noun", "boxes", "label"]), values),
    max_leaves=8,
)


@given(st.sampled_from(["images", *create_entry()]), JSON_VALUES)
def test_corrupted_field_raises_only_invalid_input_error(key, value):
    with suppress(InvalidInputError):
        read_xywh(create_entry(apples=[FIRST], cats=[SECOND]) | {key: value})
