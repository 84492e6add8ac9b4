"""The commands and JSON fields that releases 0.1.0 and 0.2.0 documented. Benchmark rows are in test_bench.py."""

import shlex
from unittest.mock import Mock

import pytest
from fixtures import draw_scene

from count_token.cli import main
from count_token.cli.commands import COMMANDS
from count_token.core.image_io.tensors import to_pil

COUNTER_OPTIONS = "--json --detector yolos --threshold 0.4"
MODEL_OPTIONS = "--model m --seed 1 --width 64 --height 64 --steps 2 --clip-count c.ckpt --semantic-weight 5 --out o"
RESAMPLING_OPTIONS = "--model m --steps 2 --cfg 2 --negative n --seed 1 --out o"
RELEASED_COMMANDS = [
    f"generate p {MODEL_OPTIONS} --method paper-static --budget 9 --new-seeds --token t --count 3 --noun n --dry-run",
    "generate p --method sampler --cfg 6 --negative n --sampler heun --without retype edit arrange",
    "generate p --method arrange --layout rows",
    "count a.jpg b --noun n --like 1,2,3,4 --expect 2",
    f"fix a.jpg --noun n --count 7 --like 1,2,3,4 --erase 2,5 --prompt p {RESAMPLING_OPTIONS}",
    f"train p {MODEL_OPTIONS} --styles a b --nouns c d --counts 1-25 --method joint --budget 40",
    f"bench counts {MODEL_OPTIONS} --cases 2 --judge j --suite fsc147 --prompts p --paper-rate 0.1 --paper-place after",
    "bench counts --methods plain retype best-seed paper paper-static exact arrange sampler --budget 9",
    "bench counts --cfg 2 --negative n --sampler euler",
    f"bench domains {MODEL_OPTIONS} --cases 2 --judge j",
    "bench counters d --labels l --cases 2 --masks a b",
    f"bench fix d --labels l --cases 2 --judge j {RESAMPLING_OPTIONS}",
    "bench collages d --cases 2 --seed 1 --out o",
    f"bench speed {MODEL_OPTIONS} --cases 1",
    f"bench stages a.jpg --noun n {MODEL_OPTIONS} --cfg 2 --negative n --sampler euler",
]
GENERATE_FIELDS = "targets ignored verified image sheet seed seconds"


@pytest.mark.parametrize("command", RELEASED_COMMANDS)
def test_parser_accepts_released_options(monkeypatch, command):
    arguments = shlex.split(f"{command} {COUNTER_OPTIONS}")
    monkeypatch.setitem(COMMANDS, arguments[0], Mock(return_value=({}, "")))
    assert main(arguments) == 0
    COMMANDS[arguments[0]].assert_called_once()


@pytest.mark.parametrize(
    ("method", "fields", "target_fields"),
    [
        ("exact", "token tokens prompt noise_moved", "plain_count"),
        ("sampler", "prompt moves passes denoiser_calls", "plain_count"),
        ("arrange", "", ""),
    ],
)
def test_generate_json_has_released_fields(cli, method, fields, target_fields):
    _, output, _ = cli("generate", "a photo of 3 cats", "--method", method, "--budget", 4, "--json")
    assert output.keys() >= {*GENERATE_FIELDS.split(), *fields.split()}
    assert output["targets"][0].keys() == {"noun", "target", "count", *target_fields.split()}


def test_fix_json_has_released_fields(cli):
    to_pil(draw_scene(apple=3)).save("a.png")
    _, output, _ = cli("fix", "a.png", "--noun", "2 apples", "--detector", "demo", "--json")
    assert output.keys() >= set("image mask sheet verdict passes seconds".split())
    assert (output["before"], output["count"], output["verified"]) == (3, 2, True)


def test_count_json_has_released_fields(cli):
    to_pil(draw_scene(apple=3)).save("a.png")
    _, output, _ = cli("count", "a.png", "--noun", "apples", "--detector", "demo", "--json")
    assert output["errors"] == []
    assert output["images"][0].keys() >= set("file count verified doubt counted boxes nouns".split())
