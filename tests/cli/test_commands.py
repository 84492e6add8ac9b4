"""Each command's files, JSON and exit status, on the demo."""

import json
import subprocess
import sys
from pathlib import Path
from unittest.mock import Mock

import pytest
import torch
from fixtures import REPOSITORY_ROOT, create_token, draw_scene
from PIL import Image
from safetensors.torch import save_file

from count_token.cli.commands import COMMANDS
from count_token.core.image_io.tensors import read_image, to_pil
from count_token.core.tokens.file import encode_token_files, load_tokens

COUNT_OPTIONS = "--noun", "apples", "--detector", "demo"


def read_pixels(path):
    return read_image(Path(path))[0]


def run_script(script, directory):
    """Run `script` in a new interpreter that imports this checkout, and return its stdout."""
    (directory / "count_token").symlink_to(REPOSITORY_ROOT)
    process = subprocess.run([sys.executable, "-c", script], cwd=directory, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout


def test_generate_saves_token_that_reproduces_target_count(cli, demo_evaluator, demo_model_cache):
    demo_model_cache.clear()  # loading must print nothing
    exit_status, first, stderr = cli("generate", "A photo of Seven Apples", "--json")
    (target,) = first["targets"]
    assert (exit_status, first["verified"], stderr) == (0, True, "")
    assert (target["noun"], target["target"], target["count"]) == ("apples", 7, 7)
    assert target["plain_count"] > 7
    assert demo_evaluator.evaluate_image(read_pixels(first["image"]), ["apples"]).counts == (7,)
    assert first["prompt"] == "A photo of embedding:7_apples_00001 Apples"
    assert Path(first["sheet"]).exists()

    _, second, _ = cli("generate", "A photo of Seven Apples", "--token", first["token"], "--json")
    assert second["passes"] == 2
    assert second["image"] != first["image"]
    assert read_pixels(second["image"]).equal(read_pixels(first["image"]))


def test_generate_marks_files_unverified_when_search_fails(cli):
    exit_status, output, _ = cli("generate", "a photo of 100 apples", "--budget", 4, "--json")
    assert (exit_status, output["verified"]) == (3, False)
    assert "unverified" in output["image"]
    assert load_tokens(Path(output["token"])).tokens[0].result["verified"] is False
    with Image.open(output["image"]) as image:
        (metadata,) = json.loads(image.info["count_token"])
    assert metadata["verified"] is False
    assert metadata["verdict"].startswith("MISS: counted ")


def test_dry_run_lists_targets_with_ignored_numbers(cli):
    text = "3 big apples and 2 small apples, no cats, 35mm"
    targets = [{"noun": "apples", "target": 5, "groups": [3, 2]}, {"noun": "cats", "target": 0}]
    assert cli("generate", text, "--dry-run", "--json")[1] == {"targets": targets, "ignored": ["35mm"]}
    assert cli("generate", text, "--dry-run")[1].splitlines() == [
        "Counting 5 apples and 0 cats.",
        "The split into 3 + 2 apples is not checked, only their total.",
        "Not taken as counts: 35mm.",
    ]
    assert cli("generate", "3 red apples and 2 green apples", "--dry-run", "--json")[1]["targets"] == [
        {"noun": "apples", "target": 3, "colour": "red"},
        {"noun": "apples", "target": 2, "colour": "green"},
    ]


def test_generate_uses_requested_size(cli):
    exit_status, output, _ = cli("generate", "one cat", "--width", 1024, "--height", 448, "--budget", 3, "--json")
    assert read_pixels(output["image"]).shape[-2:] == (448, 1024)
    assert exit_status == 3 or output["targets"][0]["count"] == 1


def test_count_verifies_only_unambiguous_image(cli):
    to_pil(draw_scene(apple=4)).save("a.png")
    to_pil(draw_scene(apple=4, partial_strength=0.5)).save("b.png")
    exit_status, output, _ = cli("count", "a.png", "b.png", "--noun", "Apples", "--detector", "demo", "--json")
    assert exit_status == 0
    assert [(image["file"], image["verified"]) for image in output["images"]] == [("a.png", True), ("b.png", False)]
    assert output["images"][0]["count"] == 4


def test_count_continues_when_image_is_truncated(cli):
    Path("in").mkdir()
    for name, count in (("a.png", 2), ("b.JPG", 3), ("c.png", 4), (".hidden.png", 1)):
        to_pil(draw_scene(apple=count)).save(f"in/{name}")
    Path("in/c.png").write_bytes(Path("in/c.png").read_bytes()[:999])
    Path("in/notes.txt").touch()
    exit_status, output, stderr = cli("count", "in", "absent.png", *COUNT_OPTIONS, "--json")
    assert [(Path(image["file"]).name, image["count"]) for image in output["images"]] == [("a.png", 2), ("b.JPG", 3)]
    assert [Path(entry["file"]).name for entry in output["errors"]] == ["c.png", "absent.png"]
    assert (exit_status, stderr.count("\n")) == (2, 1)
    assert "c.png" in stderr
    assert "absent.png" in stderr


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("MPS backend out of memory"), MemoryError()])
def test_main_reports_out_of_memory_in_one_line(cli, monkeypatch, error):
    monkeypatch.setitem(COMMANDS, "generate", Mock(side_effect=error))
    exit_status, _, stderr = cli("generate", "7 apples")
    assert (exit_status, stderr.count("\n")) == (2, 1)
    assert "Out of memory" in stderr


def test_main_raises_unexpected_error(cli, monkeypatch):
    monkeypatch.setitem(COMMANDS, "generate", Mock(side_effect=RuntimeError("shape mismatch")))
    with pytest.raises(RuntimeError, match="shape mismatch"):
        cli("generate", "7 apples")


@pytest.mark.parametrize("command", [["count", "a.png", "--noun", "apples"], ["bench", "counters", "."]])
def test_default_detector_is_detr_without_generator(cli, monkeypatch, loader, command):
    load_detector = Mock(return_value=loader.load_detector("demo"))
    monkeypatch.setattr("count_token.core.model_loader.load_detector", load_detector)
    to_pil(draw_scene(apple=4)).save("a.png")
    Path("labels.csv").write_text("file,noun,count\na.png,apples,4\n")
    assert cli(*command)[0] == 0
    assert [call.args[0].source for call in load_detector.call_args_list] == ["facebook/detr-resnet-50"]


def test_train_saves_token_pair_with_chart(cli):
    _, output, _ = cli("train", "a photo of 5 cups", "--styles", "photo,sketch", "cartoon", "--budget", 30, "--json")
    assert output["prompt"] == "a photo embedding:5_cups_00001_style of embedding:5_cups_00001 cups"
    assert "unseen seeds" in load_tokens(Path(output["tokens"][1])).tokens[0].format_description()
    assert output["results"][0].keys() >= {"count", "prompt", "mae", "plain_mae", "renders"}
    assert Path(output["chart"]).exists()
    assert not list(Path("out/.resume").iterdir())


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["generate", "a photo of apples"], "no count"),
        (["generate", "7 giraffes"], 'The demo model cannot draw "giraffes". It draws apples, '),
        (["generate", "7 puppies"], 'cannot draw "puppies"'),
        (["count", "a.png", "--noun", "giraffes", "--detector", "demo"], 'cannot count "giraffes"'),
        (["count", "flux", "--noun", "cats"], "no images in the directory"),
        (["count", "x" * 300, "--noun", "cats"], "too long"),
        (["generate", "7 apples", "--out", "x" * 300], "too long"),
        (["generate", "7 apples", "--token", "x" * 300], "too long"),
        (["generate", "7 apples \udcff"], "not text"),
        (["generate", "7 apples", "--token", "sd15.safetensors"], "another model family"),
        (["generate", "8 apples", "--token", "sd15.safetensors"], "the token is for 7"),
        (["generate", "7 apples", "--steps", "9"], "steps must be from 1 to 8"),
        (["generate", "7 apples", "--width", "4096"], "width must be"),
        (["generate", "7 apples", "--width", "250"], "multiple of 8"),
        (["generate", "7 apples", "--seed", "-1"], "seed must be"),
        (["generate", "7 apples", "--budget", "0"], "budget must be"),
        (["generate", "7 apples", "--method", "best"], "invalid choice"),
        (["generate", "7 apples", "--out", "sd15.safetensors"], "Cannot write"),
        (["generate", "7 apples, embedding:x"], "only in ComfyUI"),
        (["generate", "7 apples", "--detector", "demo", "--model", "flux.safetensors"], "not a complete SDXL"),
        (["generate", "7 apples", "--detector", "demo", "--model", "flux"], "is a FluxPipeline"),
        (["generate", "7 apples", "--detector", "demo", "--model", "absent.safetensors"], "no checkpoint"),
        (
            ["generate", "7 apples", "--detector", "demo", "--model", "some/model"],
            "huggingface.co/some/model in a directory",
        ),
        (["generate", "7 apples", "--detector", "some/model"], "huggingface.co/some/model in a directory"),
        (["count", "absent.png", "--noun", "cats"], "no image"),
        (["count", "a.png", "--noun", "cats", "--out", "out"], "--out is for --export"),
        (["count", "a.png", "--noun", "cats", "--export", "coco", "--overlay", "a.png"], "Cannot write to a.png"),
        (["count", "flux.safetensors", "--noun", "cats", "--export", "yolo", "--overlay", "out/a"], "Cannot read"),
        (["fix", "flux.safetensors", "--noun", "3 cats", "--out", "out/a/b"], "Cannot read the image"),
        (["count", "flux.safetensors", "--noun", "cats", "--detector", "demo"], "Cannot read the image"),
        (["train", "7 apples", "--styles", "photo"], "two or more entries, not 1"),
        (["train", "7 apples", "--styles"], "two or more entries, not 0"),
        (["train", "7 apples", "--counts", "1-500"], "Each number must be"),
        ([], "required"),
    ],
)
def test_invalid_input_exits_2_with_one_line(cli, monkeypatch, arguments, cause):
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    Path("sd15.safetensors").write_bytes(*encode_token_files([create_token(widths={"clip_l": 768})], "t").values())
    save_file({"double_blocks.0.weight": torch.zeros(1)}, "flux.safetensors")
    Path("flux").mkdir()
    Image.new("RGB", (64, 64)).save("a.png")
    Path("flux/model_index.json").write_text('{"_class_name": "FluxPipeline"}')
    exit_status, stdout, stderr = cli(*arguments)
    assert (exit_status, stdout, stderr.count("\n")) == (2, "", 1)
    assert cause in stderr
    assert not Path("out").exists()


def test_dry_run_imports_no_torch(tmp_path):
    script = (
        "import sys, count_token, count_token.cli;"
        "count_token.parse_prompt, count_token.count_objects, count_token.SamplerConfig, count_token.DownloadError;"
        "count_token.cli.main(['generate', '3 cats and two dogs', '--dry-run', '--json']);"
        "assert 'torch' not in sys.modules"
    )
    expected = '{"targets": [{"noun": "cats", "target": 3}, {"noun": "dogs", "target": 2}], "ignored": []}\n'
    assert run_script(script, tmp_path) == expected


def test_count_imports_no_generator_library(tmp_path):
    to_pil(draw_scene(apple=4)).save(tmp_path / "a.png")
    script = (
        "import sys, count_token.cli;"
        f"count_token.cli.main(['count', 'a.png', *{COUNT_OPTIONS}]);"
        "print(sorted({'diffusers', 'comfy', 'count_token.core.backends'} & set(sys.modules)))"
    )
    assert run_script(script, tmp_path) == "a.png: 4 apples, verified\n[]\n"


def test_count_json_has_entry_per_noun(cli):
    to_pil(draw_scene(apple=3, cat=2)).save("scene.png")
    _, output, _ = cli("count", "scene.png", "--noun", "3 apples and 4 cats", "--detector", "demo", "--json")
    (image,) = output["images"]
    nouns = [(len(noun["boxes"]), noun["doubt"], noun["verified"]) for noun in image["nouns"]]
    assert nouns == [(3, "", True), (2, "", False)]
    assert image["boxes"] == image["nouns"][0]["boxes"] + image["nouns"][1]["boxes"]
    assert (image["width"], image["height"]) == (256, 256)
    assert [len(noun["scores"]) for noun in image["nouns"]] == [3, 2]
    assert image["confidence"] == pytest.approx(image["nouns"][0]["confidence"] * image["nouns"][1]["confidence"])


@pytest.mark.parametrize(
    "command",
    [
        ["count", "--noun", "rotten apples", "--expect", 5],
        ["fix", "--noun", "rotten apples", "--count", 3],
        ["fix", "--noun", "3 rotten apples"],
    ],
)
def test_wider_class_is_neither_verified_nor_edited(cli, command):
    to_pil(draw_scene(apple=5)).save("apples.png")
    exit_status, output, _ = cli(command[0], "apples.png", *command[1:], "--detector", "demo", "--json")
    assert (exit_status, output["verified"]) == (3, False)
    assert output.get("images", [output])[0]["count"] == 5
