import json
import os
import socket
import subprocess
import sys

import pytest
import torch
from fake_backends import FakeBackend, FakeCounter, get_word_vector
from fixtures import REPOSITORY_ROOT, draw_scene
from PIL import Image

from count_token.cli.bench.counts import compute_box_match_fraction, run_baseline
from count_token.cli.bench.datasets import COCO_CLASSES, Case, create_suite, read_cases, read_labels
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.prompts.parser import parse_prompt
from count_token.core.tokens.file import load_tokens


def run_fake_baseline(method, response, count=9):
    case = Case(parse_prompt(f"{count} cats"), seed=0)
    return run_baseline(method, FakeBackend(response), FakeCounter(), case, budget=150)


def run_distributed(rank_count, directory, *arguments):
    """Run a command under torchrun, and return its JSON."""
    if not (directory / "count_token").exists():
        (directory / "count_token").symlink_to(REPOSITORY_ROOT)
    with socket.create_server(("127.0.0.1", 0)) as server:
        rendezvous = ["--master-addr=127.0.0.1", f"--master-port={server.getsockname()[1]}"]
    launcher = [sys.executable, "-m", "torch.distributed.run", f"--nproc-per-node={rank_count}", *rendezvous]
    command = [*launcher, "-m", "count_token.cli", *arguments, "--json"]
    environment = os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": socket.if_nameindex()[0][1]}
    process = subprocess.run(command, cwd=directory, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return json.loads(process.stdout)


def test_demo_suite_is_balanced():
    cases = create_suite("demo", 100, seed=0)
    assert sorted(case.prompt.counts[0] for case in cases) == sorted([*range(1, 26)] * 4)
    assert len({(case.prompt.text.split()[1], case.prompt.nouns) for case in cases}) == 32


def test_suites_have_published_sizes():
    assert len(COCO_CLASSES) == 19
    assert len(create_suite("coco", 0, seed=0)) == 475
    assert len(create_suite("fsc147", 0, seed=0)) == 3675


def test_case_seeds_are_disjoint_when_suite_seed_differs():
    first_seeds, second_seeds = ({case.seed for case in create_suite("demo", 100, seed)} for seed in (0, 1))
    assert first_seeds.isdisjoint(second_seeds)


@pytest.mark.parametrize(
    ("file_name", "text"),
    [
        ("geneval.jsonl", '{"tag": "counting", "prompt": "two cats, asleep"}\r\n\r\n{"prompt": "3 cups"}\n'),
        ("cococount.json", '[{"prompt": "two cats, asleep", "seed": 5}, {"prompt": "3 cups", "seed": 6}]'),
        ("list.txt", "\ufefftwo cats, asleep\r\n\r\n3 cups"),
        ("table.csv", "\ufeffMy prompts;\r\n\r\n Prompt ;Seed\r\ntwo cats, asleep;5,0\r\n;\r\n3 cups;\r\n"),
        ("table.CSV", 'prompt\n"two cats, asleep"\n3 cups\n'),
        ("table.tsv", "id\tprompt\n1\ttwo cats, asleep\n2\t3 cups\n"),
    ],
)
def test_read_cases_parses_supported_formats(tmp_path, file_name, text):
    (tmp_path / file_name).write_bytes(text.encode())
    cases = read_cases(tmp_path / file_name, case_count=0, seed=0)
    assert [case.prompt.text for case in cases] == ["two cats, asleep", "3 cups"]
    assert (cases[0].seed == 5) == ("seed" in text.lower())


@pytest.mark.parametrize(
    ("data", "message"),
    [
        (b"prompt\n3 cats\ncats\n", "line 3: The prompt has no count"),
        (b"prompt,seed\n3 cats,1,asleep\n", "line 2 has more cells"),
        (b"text\n3 cats\n", "columns prompt"),
        ("prompt\n3 cats\n".encode("utf-16"), "CSV UTF-8"),
        (b"prompt\n", "no prompts"),
    ],
)
def test_read_cases_raises_when_file_is_invalid(tmp_path, data, message):
    (tmp_path / "prompts.csv").write_bytes(data)
    with pytest.raises(InvalidInputError, match=message):
        read_cases(tmp_path / "prompts.csv", case_count=0, seed=0)


def test_read_labels_raises_when_count_is_fractional(tmp_path):
    (tmp_path / "cats.png").touch()
    (tmp_path / "labels.csv").write_text("file,noun,count\ncats.png,cats,2.5\n")
    with pytest.raises(InvalidInputError, match=r'line 2: "2\.5"'):
        read_labels(tmp_path)


def test_counters_benchmark_compares_counts_with_labels(cli, tmp_path):
    to_pil(draw_scene(apple=3)).save(tmp_path / "Zoë's 3.png")
    to_pil(draw_scene(cat=5)).save(tmp_path / "b.png")
    (tmp_path / "labels.csv").write_text("File;Noun;Count\nZoë's 3.png;Apples;3\nb.png;cats;7\n", encoding="utf-8-sig")
    _, report, _ = cli("bench", "counters", tmp_path, "--detector", "demo", "--json")
    assert [image["detector"] for image in report["images"]] == [3, 5]  # a YOLO proposes each object many times
    verification_row = report["rows"][-1]
    assert [verification_row[key] for key in ("exact", "mae", "verified", "verified_outside_range")] == [1, 1.0, 2, 1]


def test_collages_benchmark_counts_generated_collages(cli, tmp_path):
    for noun, color in (("apples", "red"), ("oranges", "orange")):
        (tmp_path / noun).mkdir()
        Image.new("RGBA", (20, 30), color).save(tmp_path / noun / "cutout.png")
    _, report, _ = cli("bench", "collages", tmp_path, "--cases", 2, "--detector", "demo", "--json")
    assert [image["noun"] for image in report["images"]] == ["apples", "oranges"]
    assert [row["method"] for row in report["rows"]] == ["detector", "steering", "careful"]


def test_benchmark_fails_when_evaluator_is_guidance_detector(cli):
    exit_status, _, stderr = cli("bench", "counts", "--judge", "demo", "--cases", 1)
    assert exit_status == 2
    assert "shares weights" in stderr


def test_best_seed_spends_full_budget_when_count_is_unreachable():
    assert run_fake_baseline("best-seed", "empty").cost == 150


def test_best_seed_stops_when_count_is_verified():
    result = run_fake_baseline("best-seed", "undercount", count=2)
    assert result.verified
    assert result.cost < 50


def test_rewrite_baseline_uses_integers_on_same_seed():
    digit_vectors = torch.stack([get_word_vector(str(digit)) for digit in range(10)])
    results = [run_fake_baseline("retype", "linear", count) for count in range(5, 25)]
    candidates = [result.best.candidate for result in results]
    assert sum(result.verified for result in results) >= 5
    assert all(candidate.seed == 0 for candidate in candidates)
    assert all((row == digit_vectors).all(1).any() for candidate in candidates for row in candidate.vectors[0])


def test_box_match_fraction_is_relative_to_smaller_count():
    boxes = torch.tensor([[x, 0.0, x + 10, 10] for x in range(0, 80, 20)])
    assert compute_box_match_fraction(boxes, boxes[:2] + 1) == compute_box_match_fraction(boxes[:2], boxes) == 1
    assert compute_box_match_fraction(boxes, torch.cat([boxes[:1], boxes[1:] + 7])) == 0.25
    assert compute_box_match_fraction(boxes, boxes[:0]) is None


@pytest.mark.slow
def test_counts_benchmark_resumes_with_all_rows(cli, tmp_path):
    _, report, _ = cli("bench", "counts", "--cases", 1, "--json")
    rows = report["rows"]
    assert [row["method"] for row in rows] == ["plain", "retype", "best-seed", "paper", "paper-static", "exact"]
    released_keys = {"exact", "within_one", "false_verified", "mae", "rmse", "seconds", "passes", "noise_moved"}
    assert all(row.keys() >= released_keys | {"right_count", "clean", "in_place", "denoiser_calls"} for row in rows)
    assert (tmp_path / report["chart"]).exists()
    assert (tmp_path / report["contact_sheet"]).exists()
    next(tmp_path.rglob("0_exact.json")).unlink()
    _, resumed_report, _ = cli("bench", "counts", "--cases", 1, "--json")
    assert resumed_report["rows"][:5] == rows[:5]
    assert resumed_report["rows"][5]["seconds"] != rows[5]["seconds"]


@pytest.mark.slow
def test_counts_benchmark_is_independent_of_rank_count(tmp_path):
    def get_rows(rank_count):
        arguments = ["bench", "counts", "--cases", "5", "--methods", "plain", "retype", "exact"]
        report = run_distributed(rank_count, tmp_path, *arguments, "--out", str(rank_count))
        return [row | {"seconds": 0} for row in report["rows"]]

    assert get_rows(1) == get_rows(2)


@pytest.mark.slow
def test_train_command_saves_one_set_when_run_on_two_ranks(tmp_path):
    report = run_distributed(2, tmp_path, "train", "a photo of 3 apples", "--counts", "3-5", "--budget", "30")
    assert [token.prompt.counts for token in load_tokens(tmp_path / report["tokens"][0]).tokens] == [(3,), (4,), (5,)]


@pytest.mark.slow
def test_domains_benchmark_ranks_tokens_above_baseline(cli):
    _, report, _ = cli("bench", "domains", "--cases", 1, "--json")
    rows = {row["method"]: row for row in report["rows"]}
    assert rows["quota"]["mae"] < rows["plain"]["mae"]
    assert rows["joint"]["unseen_noun_mae"] < rows["plain"]["unseen_noun_mae"]


@pytest.mark.slow
def test_speed_benchmark_reports_every_stage(cli):
    _, report, _ = cli("bench", "speed", "--model", "demo", "--cases", 1, "--json")
    assert [row["method"] for row in report["rows"]] == ["reference", "ours"]
    assert report["rows"][1]["step_stages"].keys() == {"text", "unet", "decoder", "counter", "backward"}
