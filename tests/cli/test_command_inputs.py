"""What `count` reads from a directory, and what `fix` rejects before any work."""

import os
import re
import struct
import subprocess
import sys
import zlib
from pathlib import Path
from unittest.mock import Mock

import numpy as np
import pytest
from fixtures import REPOSITORY_ROOT, draw_scene
from image_files import write_heic
from PIL import Image

from count_token.api.options import parse_fix_targets
from count_token.cli import main
from count_token.core.errors import InvalidInputError
from count_token.core.file_io import SkipReason, list_images
from count_token.core.image_io.tensors import to_pil
from count_token.counters.registry import DETECTORS

COUNT_OPTIONS = "--noun", "apples", "--detector", "demo"


def write_apples(path, count):
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    to_pil(draw_scene(apple=count)).save(path)


def get_counts(result):
    return [(Path(image["file"]).as_posix(), image["count"]) for image in result["images"]]


def test_count_reads_heic_in_directory_tree(cli):
    write_apples("in/b.png", 5)
    write_apples("in/a/deep/c.png", 3)
    write_heic("in/IMG.HEIC", np.asarray(to_pil(draw_scene(apple=4))))
    exit_status, result, _ = cli("count", "in", *COUNT_OPTIONS, "--expect", 5, "--json")
    assert sorted(get_counts(result)[:2]) == [("in/IMG.HEIC", 4), ("in/b.png", 5)]
    assert get_counts(result)[2:] == [("in/a/deep/c.png", 3)]
    assert (exit_status, result["errors"], result["skipped"]) == (3, [], [])


def test_count_reports_every_skipped_entry(cli):
    write_apples("in/a.png", 2)
    write_apples("in/.cache/b.png", 2)
    Path("in/notes.txt").touch()
    Path("in/loop").symlink_to(".")
    os.mkfifo("in/pipe.png")
    exit_status, result, _ = cli("count", "in", *COUNT_OPTIONS, "--expect", 2, "--json")
    assert (exit_status, get_counts(result)) == (0, [("in/a.png", 2)])
    assert {entry["file"]: SkipReason(entry["reason"]) for entry in result["skipped"]} == {
        "in/.cache": SkipReason.HIDDEN,
        "in/notes.txt": SkipReason.NOT_AN_IMAGE,
        "in/pipe.png": SkipReason.NOT_AN_IMAGE,
        "in/loop": SkipReason.ALREADY_LISTED,
    }
    assert "Skipped (not an image): in/notes.txt, in/pipe.png." in cli("count", "in", *COUNT_OPTIONS)[1].splitlines()


@pytest.mark.parametrize(("name", "expected_status"), [("raw.CR3", 3), ("empty.png", 2)])
def test_count_is_unverified_when_image_is_not_counted(cli, name, expected_status):
    write_apples("in/a.png", 2)
    Path("in", name).touch()
    exit_status, result, _ = cli("count", "in", *COUNT_OPTIONS, "--expect", 2, "--json")
    assert (exit_status, result["verified"]) == (expected_status, False)


def test_unreadable_directory_is_reported(tmp_path, monkeypatch):
    def deny_access(directory):
        raise PermissionError(directory)

    monkeypatch.setattr(Path, "iterdir", deny_access)
    assert list_images(tmp_path).skipped == {tmp_path: SkipReason.UNREADABLE_DIRECTORY}


def test_count_skips_report_files_unless_named(cli):
    write_apples("out/photo_00001_mask.png", 4)
    _, fixed, _ = cli("fix", "out/photo_00001_mask.png", *COUNT_OPTIONS, "--count", 4, "--json")
    _, generated, _ = cli("generate", "a photo of 4 apples", "--budget", 2, "--json")
    _, result, _ = cli("count", "out", *COUNT_OPTIONS, "--json")
    assert {image["file"] for image in result["images"]} == {
        fixed["image"],
        generated["image"],
        "out/photo_00001_mask.png",
    }
    reports = {entry["file"] for entry in result["skipped"] if entry["reason"] == SkipReason.REPORT.value}
    assert reports == {fixed["sheet"], fixed["mask"], generated["sheet"]}
    assert len(cli("count", fixed["sheet"], *COUNT_OPTIONS, "--json")[1]["images"]) == 1


def test_fix_keeps_existing_output_directory_when_image_is_invalid(cli):
    Path("out").mkdir()
    assert cli("fix", "absent.png", "--noun", "3 apples", "--out", "out/new")[0] == 2
    assert list(Path().rglob("*")) == [Path("out")]


@pytest.mark.parametrize("command", [["count"], ["fix", "--count", 2]])
def test_repeated_like_option_gives_several_exemplars(cli, monkeypatch, command):
    load_exemplar_counter = Mock(side_effect=InvalidInputError("no matcher"))
    monkeypatch.setattr("count_token.core.model_loader.ModelLoader.load_exemplar_counter", load_exemplar_counter)
    write_apples("a.png", 3)
    cli(*command, "a.png", "--like", "1,2,30,40", "--like", "50,60,10,20")
    assert load_exemplar_counter.call_args.args[1].tolist() == [[1, 2, 31, 42], [50, 60, 60, 80]]


@pytest.mark.parametrize("command", ["count", "fix"])
def test_help_names_every_detector(capsys, command):
    with pytest.raises(SystemExit):
        main([command, "--help"])
    assert set(re.findall(r"[\w-]+", re.sub(r"-\n +", "-", capsys.readouterr().out))) >= {"clip", *DETECTORS}


@pytest.mark.parametrize("size", [(10_000, 8_000), (11_000, 10_000)])
def test_fix_rejects_oversized_image_from_header(tmp_path, size):
    """The file has no pixels for its size, so only a check of the header can name the limit."""
    Image.new("RGB", (1, 1)).save(tmp_path / "large.png")
    data = bytearray((tmp_path / "large.png").read_bytes())
    data[16:24] = struct.pack(">II", *size)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    (tmp_path / "large.png").write_bytes(data)
    (tmp_path / "count_token").symlink_to(REPOSITORY_ROOT)
    script = (
        "import sys; from count_token.cli import main;"
        "print(main(['fix', 'large.png', '--noun', '3 apples']), 'torch' in sys.modules)"
    )
    process = subprocess.run([sys.executable, "-c", script], cwd=tmp_path, capture_output=True, text=True)
    assert process.stdout == "2 False\n"
    assert (
        process.stderr == f"count-token: The image large.png has {size[0]} x {size[1]} pixels; the limit is 70000000.\n"
    )


@pytest.mark.parametrize(
    ("prompt", "options", "cause"),
    [
        ("a photo of 3 cats and 2 dogs", ["--count", 0], "--count 0 needs one noun"),
        ("3 red apples and 2 green apples", ["--count", 0], "--count 0 needs one noun"),
        ("3 apples and no cats", ["--count", 0], "--count 0 needs one noun"),
        ("a photo of 3 cats and 2 dogs", ["--count", 4], "several counts"),
        ("a photo of 3 cats", ["--count", -1], "count must be"),
        ("60 cats and 60 dogs", [], "number of objects must be from 0 to 100"),
    ],
)
def test_fix_rejects_count_that_does_not_fit_prompt(cli, prompt, options, cause):
    write_apples("in.png", 5)
    exit_status, output, error = cli("fix", "in.png", "--model", "demo-base", "--prompt", prompt, *options)
    assert (exit_status, output, error.count("\n")) == (2, "", 1)
    assert cause in error


@pytest.mark.parametrize(
    ("prompt", "count", "expected"),
    [
        ("3 cats and 2 dogs", None, "3 cats and 2 dogs"),
        ("3 cats", 0, "0 cats"),
        ("3 cats", 6, "6 cats"),
        ("3 red apples and 2 green apples", 5, "3 red apples and 2 green apples"),
    ],
)
def test_fix_request_has_one_count_per_noun(prompt, count, expected):
    request, _ = parse_fix_targets("", count, prompt, has_model=True, has_exemplar=False)
    assert str(request) == expected
