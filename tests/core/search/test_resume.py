"""No finished work is lost, and no resumed work comes from other weights or settings."""

import shutil
import subprocess
import sys
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fake_backends import FakeBackend, run_fake_training
from fixtures import REPOSITORY_ROOT, create_token

from count_token import demo
from count_token.core.file_io import write_numbered_files
from count_token.core.model_loader import CounterConfig, LossConfig
from count_token.core.pipelines.configs import TrainingConfig
from count_token.core.pipelines.token_training import run_token_training
from count_token.core.prompts.parser import parse_prompt
from count_token.core.search.render_cache import delete_render_caches
from count_token.core.tokens.file import encode_token_files, load_tokens
from count_token.counters.yolo import isolate_ultralytics

TRAINING_CONFIG = TrainingConfig(
    parse_prompt("a photo of 9 cats"), ("photo", "sketch"), budget=30, train_style_token=False
)


def train_with_cache(cache_directory, backend=None, config=TRAINING_CONFIG, **options):
    """Return the number of passes that the training needed, and its tokens."""
    backend = backend or FakeBackend()
    tokens, _ = run_fake_training(backend, config, cache_directory=cache_directory, **options)
    return backend.pass_count, tokens


def write_modified_yolo(path):
    with isolate_ultralytics():
        from ultralytics.nn.tasks import torch_safe_load

        checkpoint, _ = torch_safe_load(str(demo.DETECTOR_PATH), safe_only=True)
    next(checkpoint["model"].parameters()).data *= 1.01
    torch.save(checkpoint, path)


@pytest.mark.slow
def test_render_cache_is_keyed_by_detector_weights(tmp_path, loader):
    def count_new_renders(detector_name):
        events = []
        run_token_training(
            loader.load_backend("demo", is_token_search=True),
            TRAINING_CONFIG,
            loader=loader,
            loss_config=LossConfig(CounterConfig(str(tmp_path / detector_name))),
            cache_directory=tmp_path / "resume",
            on_progress=events.append,
        )
        return sum(event.image is not None for event in events)

    shutil.copy(demo.DETECTOR_PATH, tmp_path / "best.pt")
    assert count_new_renders("best.pt") > 20
    (tmp_path / "best.pt").rename(tmp_path / "renamed.pt")
    write_modified_yolo(tmp_path / "best.pt")
    assert count_new_renders("best.pt") > 20
    assert count_new_renders("renamed.pt") == 0


def test_benchmark_reuses_only_valid_records(cli):
    def get_record_directory():
        _, report, _ = cli("bench", "counts", "--cases", 1, "--methods", "plain", "--detector", "best.pt", "--json")
        return Path(report["chart"]).parent

    shutil.copy(demo.DETECTOR_PATH, "best.pt")
    directory = get_record_directory()
    (directory / "0_plain.json").write_text('{"method": "pl')
    assert get_record_directory() == directory
    assert "counts" in (directory / "0_plain.json").read_text()
    write_modified_yolo("best.pt")
    assert get_record_directory() != directory


def test_render_cache_is_not_reused_when_decoder_differs_slightly(tmp_path):
    class DarkerBackend(FakeBackend):
        def decode_sample(self, latent, **options):
            return 0.995 * super().decode_sample(latent, **options)

    assert train_with_cache(tmp_path)[0] > 20
    assert train_with_cache(tmp_path)[0] == 1
    assert train_with_cache(tmp_path, DarkerBackend())[0] > 20


def test_delete_render_caches_keeps_other_trainings(tmp_path):
    _, tokens = train_with_cache(tmp_path, counts=[3])
    train_with_cache(tmp_path, counts=[4, 5, 6])
    delete_render_caches(tokens)
    assert train_with_cache(tmp_path, counts=[4, 5, 6])[0] == 1
    assert train_with_cache(tmp_path, counts=[3])[0] > 20


def test_training_finishes_when_cache_is_deleted(tmp_path):
    _, (token,) = train_with_cache(tmp_path, on_progress=lambda event: shutil.rmtree(tmp_path))
    _, (expected,) = train_with_cache(tmp_path)
    assert torch.equal(token.vectors[0], expected.vectors[0])


def test_training_repeats_only_truncated_renders(tmp_path):
    _, (expected,) = train_with_cache(tmp_path)
    for path in sorted(expected.cache_directory.iterdir())[::6]:
        path.write_bytes(path.read_bytes()[:-3])
    pass_count, (token,) = train_with_cache(tmp_path)
    assert 1 < pass_count <= 16
    assert torch.equal(token.vectors[0], expected.vectors[0])


def test_resumed_training_reports_missing_gradient(tmp_path):
    config = replace(TRAINING_CONFIG, budget=60)
    _, (expected,) = train_with_cache(tmp_path, FakeBackend(fault="no backward"), config)
    _, (resumed,) = train_with_cache(tmp_path, FakeBackend(fault="no backward"), config)
    assert "No backward pass" in expected.format_description()
    assert resumed.format_description() == expected.format_description()


def test_load_tokens_lists_missing_members_when_save_was_killed(tmp_path):
    tokens = [create_token(f"{count} apples", seed=count) for count in range(1, 26)]
    write_numbered_files(tmp_path / "source", "set", lambda stem: encode_token_files(tokens, stem))
    (tmp_path / "count_token").symlink_to(REPOSITORY_ROOT)
    script = (
        "import os, sys; from pathlib import Path; from count_token.core.file_io import write_numbered_files;"
        "files = {path.name: path.read_bytes() for path in sorted(Path('source').iterdir())};"
        "sys.addaudithook(lambda event, args: event == 'open' and '_n12.' in str(args[0]) and os._exit(9));"
        "write_numbered_files(Path('saved'), 'set', lambda stem: files)"
    )
    assert subprocess.run([sys.executable, "-c", script], cwd=tmp_path).returncode == 9
    saved_paths = sorted((tmp_path / "saved").iterdir())
    assert [path.name for path in saved_paths] == [f"set_00001_n{count}.safetensors" for count in (1, 10, 11)]
    expected_missing = [str(count) for count in range(2, 26) if count not in (10, 11)]
    assert load_tokens(saved_paths[0]).missing_members == expected_missing


@pytest.fixture
def full_disk(monkeypatch):
    """Writing the second token file fails with ENOSPC."""
    if not Path("/dev/full").exists():
        pytest.skip("no /dev/full")
    open_path = Path.open
    token_paths = []

    def open_file(path, mode="r", *args, **options):
        file = open_path(path, mode, *args, **options)
        if "r" not in mode and ".safetensors" in path.suffixes:
            token_paths.append(path)
            if len(token_paths) == 2:
                file.close()
                return open_path(Path("/dev/full"), "wb", buffering=0)
        return file

    monkeypatch.setattr(Path, "open", open_file)


def test_train_command_keeps_only_render_cache_when_disk_is_full(cli, full_disk):
    command = ("train", "a photo of 5 cups", "--budget", 30, "--json")
    exit_status, stdout, stderr = cli(*command)
    assert (exit_status, stdout) == (2, "")
    assert stderr.splitlines()[-1].endswith("Cannot write to out: No space left on device.")
    assert [path.name for path in Path("out").iterdir()] == [".resume"]
    exit_status, report, _ = cli(*command)
    assert exit_status == 0
    assert report["results"][0]["passes"] == 0
    assert len(report["tokens"]) == 2
