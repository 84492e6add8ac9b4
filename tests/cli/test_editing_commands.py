"""`fix` on several files and with masks, and the options of `generate --method arrange`."""

import json
from pathlib import Path

import numpy as np
import pytest
from fixtures import draw_scene
from PIL import Image, ImageDraw
from sprite_grids import draw_grid

from count_token.cli import fix
from count_token.core.errors import DownloadError
from count_token.core.image_io.tensors import to_pil

OPTIONS = "--noun", "apples", "--detector", "demo", "--json"


def write_grid(path, count):
    """Save a row of `count` apples above an empty band, and return their boxes."""
    image, boxes, _ = draw_grid(["apple"] * count)
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    to_pil(image).save(path)
    return boxes.int().tolist()


def write_mask(path, box):
    mask = Image.new("L", (380, 200))
    ImageDraw.Draw(mask).rectangle(box, fill=255)
    mask.save(path)


def get_changed_center(entry):
    return np.argwhere(np.asarray(Image.open(entry["mask"]))).mean(0)[::-1]


def is_inside(point, box):
    return box[0] < point[0] < box[2] and box[1] < point[1] < box[3]


def test_masks_choose_what_is_erased(cli):
    boxes = write_grid("a.png", 3)
    x, y = np.reshape(boxes[1], (2, 2)).mean(0)
    write_mask("click.jpg", (x, y, x + 2, y + 2))
    _, first, _ = cli("fix", "a.png", *OPTIONS, "--count", 2, "--erase-mask", "click.jpg")
    assert is_inside(get_changed_center(first), boxes[1])
    assert "--erase-mask marks its bright part" in first["verdict"]
    assert first["images"] == [{key: first[key] for key in first.keys() - {"images", "errors", "skipped"}}]

    _, second, _ = cli("fix", "a.png", *OPTIONS, "--count", 1, "--keep", first["mask"])
    is_kept = np.asarray(Image.open(first["mask"])) > 0
    assert second["count"] == 1
    assert np.array_equal(*(np.asarray(Image.open(path))[is_kept] for path in (second["image"], "a.png")))


def test_copy_goes_inside_mask(cli):
    write_grid("a.png", 2)
    write_mask("corner.png", region := (260, 95, 379, 199))
    _, output, _ = cli("fix", "a.png", *OPTIONS, "--count", 3, "--add-in", "corner.png")
    assert output["count"] == 3
    assert is_inside(get_changed_center(output), region)


def test_extended_image_is_saved_with_original_pixels(cli):
    grid, boxes, _ = draw_grid(["apple"] * 2)
    image = to_pil(grid).crop((5, 10, 200, 106))
    image.save("a.png")
    Image.new("1", image.size, 1).save("all.png")
    boxes = json.dumps([[x0 - 5, y0 - 10, x1 - x0, y1 - y0] for x0, y0, x1, y1 in boxes.tolist()])
    _, output, _ = cli("fix", "a.png", *OPTIONS, "--count", 3, "--boxes", boxes, "--keep", "all.png", "--extend")
    pixels, mask = (np.asarray(Image.open(output[key])) for key in ("image", "mask"))
    margin = pixels.shape[1] - image.width
    assert (output["count"], mask.shape) == (3, pixels.shape[:2])
    assert margin > 0
    columns = np.s_[:, margin:] if mask[:, 0].all() else np.s_[:, :-margin]
    assert np.array_equal(pixels[columns], image)


def test_batch_continues_after_bad_files_and_overwrites_nothing(cli):
    for path in ("a.png", "deep/a.png", "out/2_apples_a_00001.png"):
        write_grid(path, 2)
    Path("b.png").write_bytes(Path("a.png").read_bytes()[:300])
    Image.new("RGB", (64, 64)).save("c.png")
    write_mask("keep.png", (0, 0, 9, 9))
    inputs = {path: path.read_bytes() for path in Path().rglob("*.png")}
    exit_status, output, stderr = cli("fix", ".", *OPTIONS, "--count", 2, "--keep", "keep.png")
    assert [(entry["file"], entry["image"]) for entry in output["images"]] == [
        ("a.png", "out/2_apples_a_00002.png"),
        ("deep/a.png", "out/2_apples_a_00003.png"),
    ]
    assert [entry["file"] for entry in output["errors"]] == ["b.png", "c.png"]
    assert [entry["file"] for entry in output["skipped"]] == ["keep.png", "out/2_apples_a_00001.png"]
    assert (exit_status, output["verified"], stderr.count("\n")) == (2, False, 1)
    assert "c.png: --keep is 380 x 200 pixels, but the image is 64 x 64" in stderr
    assert inputs == {path: path.read_bytes() for path in inputs}


@pytest.mark.parametrize(("name", "expected_status"), [("b.png", 0), ("blank.png", 3), ("raw.CR3", 3)])
def test_batch_status_agrees_with_every_image(cli, name, expected_status):
    write_grid("in/a.png", 2)
    image = Image.open("in/a.png") if name == "b.png" else Image.new("RGB", (64, 64), "white")
    image.save(Path("in", name), "PNG")
    exit_status, output, _ = cli("fix", "in", *OPTIONS, "--count", 2)
    assert (exit_status, output["verified"], output["needs_retouch"]) == (expected_status, not expected_status, False)
    assert all(entry["verified"] != ("unverified" in entry["image"]) for entry in output["images"])
    assert "image" not in output


@pytest.mark.parametrize(("error", "expected_files"), [(MemoryError(), "ac"), (DownloadError("No SAM."), "a")])
def test_batch_keeps_finished_images_after_failure(cli, monkeypatch, error, expected_files):
    def fail_on_second_image(path, fix_count=fix.fix_count, **arguments):
        if path.stem == "b":
            raise error
        return fix_count(path, **arguments)

    monkeypatch.setattr(fix, "fix_count", fail_on_second_image)
    for stem in "abc":
        write_grid(f"in/{stem}.png", 2)
    exit_status, output, _ = cli("fix", "in", *OPTIONS, "--count", 2)
    assert [Path(entry["file"]).stem for entry in output["images"]] == list(expected_files)
    assert (exit_status, len(output["errors"])) == (2, 3 - len(expected_files))


def test_batch_takes_each_images_boxes_from_count(cli):
    write_grid("in/a.png", 2)
    write_grid("in/b.png", 3)
    _, counts, _ = cli("count", "in", *OPTIONS)
    del counts["images"][1]["boxes"][0]
    _, output, _ = cli("fix", "in", *OPTIONS, "--count", 2, "--boxes", json.dumps(counts))
    assert [entry["before"] for entry in output["images"]] == [2, 2]
    assert "output of count --json" in cli("fix", "in", *OPTIONS, "--count", 2, "--boxes", "[[1, 1, 9, 9]]")[2]


def test_arrange_saves_exact_copies_on_transparent_page(cli):
    to_pil(draw_scene(apple=1)).save("apple.png")
    page = "--width", 2051, "--height", 301, "--background-color", "transparent", "--no-variation"
    exit_status, output, _ = cli(
        "generate", "5 apples", "--method", "arrange", "--objects", "apple.png", *page, *OPTIONS[2:]
    )
    image = Image.open(output["image"])
    assert (exit_status, output["count"], output["passes"]) == (0, 5, 0)
    assert (image.mode, image.size, image.getchannel("A").getextrema()) == ("RGBA", (2051, 301), (0, 255))


def test_arrange_repeats_object_under_mask(cli):
    image, boxes, _ = draw_grid(["apple", "cat"])
    to_pil(image).save("pair.png")
    write_mask("cat.png", boxes[1].tolist())
    inputs = "--objects", "pair.png", "--object-mask", "cat.png", "--background-color", "white"
    _, output, _ = cli("generate", "3 cats", "--method", "arrange", *inputs, "--width", 256, *OPTIONS[2:])
    assert (output["count"], Image.open(output["image"]).getpixel((0, 0))) == (3, (255, 255, 255))


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        ("--no-variation", '--no-variation is for the method "arrange"'),
        ("--method arrange --width 2480", "With `strength` 0"),
        ("--method arrange --width 5000 --strength 0", "width must be"),
        ("--method arrange --strength 2", "strength must be"),
        ("--method arrange --background-color plaid", '"plaid"'),
    ],
)
def test_dry_run_rejects_invalid_arrange_option(cli, arguments, cause):
    exit_status, _, stderr = cli("generate", "7 apples", "--dry-run", *arguments.split())
    assert exit_status == 2
    assert cause in stderr
