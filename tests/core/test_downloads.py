"""Downloads report progress, can be cancelled, and recover from failures and from damaged cache files."""

import logging
import os
import re
import shutil
import signal
import subprocess
import sys
from functools import partial
from pathlib import Path
from threading import Event
from types import SimpleNamespace

import pytest
import torch
import transformers
from fixtures import REPOSITORY_ROOT, draw_scene
from hub_server import set_hub_endpoint
from huggingface_hub.utils._xet_progress_reporting import XetDownloadProgressReporter
from safetensors.torch import save
from tiny_detectors import create_tiny_model

from count_token import demo
from count_token.core.backends import taesd
from count_token.core.backends.diffusers_loader import load_pipeline
from count_token.core.downloads import download_file, run_download, watch_downloads
from count_token.core.errors import DownloadError, ModelLoadError
from count_token.core.model_loader import ModelLoader
from count_token.counters.backbones import DinoBackbone
from count_token.counters.registry import load_detector, resolve_detector

WEIGHTS_NAME = "diffusion_pytorch_model.safetensors"


@pytest.fixture
def hub(hub, monkeypatch):
    hub.files = {WEIGHTS_NAME: bytes(16 * 2**20)}
    monkeypatch.setattr(taesd, "_retry_times", {})
    return hub


@pytest.fixture
def taesd_hub(hub):
    weights = {key: torch.zeros(value.shape) for key, value in taesd.create_decoder().state_dict().items()}
    hub.files = {WEIGHTS_NAME: save(weights)}
    return hub


@pytest.fixture
def taesd_clock(monkeypatch):
    """A fake clock for the TAESD download, which advances by `step` seconds at every call."""
    state = SimpleNamespace(seconds=0.0, step=0.0)

    def read_clock():
        state.seconds += state.step
        return state.seconds

    monkeypatch.setattr(taesd, "time", SimpleNamespace(monotonic=read_clock))
    return state


def download_weights(manual_directory=""):
    return download_file("some/model", WEIGHTS_NAME, manual_directory=manual_directory)


def truncate_file(path):
    path.write_bytes(path.read_bytes()[: path.stat().st_size // 2])


def get_path_to_delete(error):
    return Path(re.search(r"Delete (.+) to download it again\.$", str(error.value))[1])


def start_generate_command(hub, directory):
    """Start `generate` in a subprocess, with a model from `hub`."""
    (directory / "count_token").symlink_to(REPOSITORY_ROOT)
    return subprocess.Popen(
        [sys.executable, "-m", "count_token.cli", "generate", "3 cats", "--model", "some/model", "--detector", "demo"],
        cwd=directory,
        env=os.environ | hub.get_environment(directory / "cache"),
        stderr=subprocess.PIPE,
        text=True,
        preexec_fn=partial(signal.signal, signal.SIGINT, signal.SIG_DFL),  # a shell's background job ignores SIGINT
    )


@pytest.mark.parametrize("family", ["detr", "owlv2"])
def test_detector_needs_no_connection_when_cached(hub, tmp_path, family):
    def compute_scores(source):
        detector = load_detector(resolve_detector(source))
        return detector.detect_boxes(draw_scene(apple=3), ["apples", "cats", "dogs"]).scores

    for component in create_tiny_model(family):
        component.save_pretrained(tmp_path / "published")
    hub.serve_directory(tmp_path / "published")
    expected = compute_scores(str(tmp_path / "published"))
    assert compute_scores("some/detector").equal(expected)
    hub.fault = "forbidden"
    hub.request_count = 0
    assert compute_scores("some/detector").equal(expected)
    assert hub.request_count == 0


@pytest.mark.parametrize("fault", ["forbidden", "truncated", "stalled", "proxy"])
def test_download_error_names_manual_directory(hub, monkeypatch, fault):
    hub.fault = fault
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_DOWNLOAD_TIMEOUT", 0.1 if fault == "stalled" else 30)
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**30)  # so that no retry gains any bytes
    if fault == "proxy":
        for name, value in {"https_proxy": hub.url, "no_proxy": ""}.items():
            monkeypatch.setenv(name, value)
            monkeypatch.setenv(name.upper(), value)
        set_hub_endpoint(hub.url.replace("http", "https"), monkeypatch)
    with pytest.raises(DownloadError, match=r"^Cannot find or download some/model \(.+\)\. .+ in models/here\.$"):
        download_weights(manual_directory="models/here")
    assert ModelLoader().load_preview_decoder("taesdxl") is None  # it is optional, so its failure is not an error


def test_download_is_complete_when_retried_after_truncation(hub, monkeypatch):
    hub.fault = "truncated"
    monkeypatch.setattr("huggingface_hub.constants.DOWNLOAD_CHUNK_SIZE", 2**30)
    with pytest.raises(DownloadError):
        download_weights()
    hub.fault = ""
    assert download_weights().read_bytes() == hub.files[WEIGHTS_NAME]


def test_progress_callback_cancels_download_when_stalled(hub):
    hub.fault = "stalled"
    events = []

    def cancel_download(repository, received_bytes, total_bytes):
        events.append((repository, received_bytes, total_bytes))
        if received_bytes:
            raise KeyboardInterrupt

    with watch_downloads(cancel_download), pytest.raises(KeyboardInterrupt):
        download_weights()
    repository, received_bytes, total_bytes = events[-1]
    assert repository == "some/model"
    assert 0 < received_bytes < total_bytes == len(hub.files[WEIGHTS_NAME])


@pytest.mark.slow
def test_generate_command_runs_model_from_hub(hub, tmp_path):
    ignore = shutil.ignore_patterns("unet_base")
    hub.serve_directory(shutil.copytree(demo.MODEL_DIRECTORY, tmp_path / "published", ignore=ignore))
    with start_generate_command(hub, tmp_path) as process:
        _, stderr = process.communicate()
    assert process.returncode == 0, stderr
    assert (tmp_path / "out" / "3_cats_00001.png").exists()


def test_generate_command_exits_on_sigint_when_download_is_stalled(hub, tmp_path):
    hub.serve_directory(demo.MODEL_DIRECTORY)
    hub.fault = "stalled"
    with start_generate_command(hub, tmp_path) as process:
        try:
            assert hub.stalled.wait(timeout=120)
            process.send_signal(signal.SIGINT)
            assert "Traceback" not in process.communicate(timeout=60)[1]
            assert process.returncode == 130
        finally:
            process.kill()


def test_taesd_download_is_retried_when_failure_was_fast(taesd_hub, taesd_clock):
    loader = ModelLoader()
    taesd_hub.fault = "forbidden"
    assert loader.load_preview_decoder("taesd") is None
    taesd_hub.fault = ""
    decoder = loader.load_preview_decoder("taesd")
    assert isinstance(decoder, torch.nn.Module)
    assert loader.load_preview_decoder("taesd") is decoder


def test_taesd_retry_waits_for_interval_when_failure_was_slow(taesd_hub, taesd_clock):
    loader = ModelLoader()
    taesd_hub.fault = "forbidden"
    taesd_clock.step = 30
    assert loader.load_preview_decoder("taesd") is None
    taesd_hub.fault = ""
    taesd_hub.request_count = 0
    assert loader.load_preview_decoder("taesd") is None
    assert taesd_hub.request_count == 0
    taesd_clock.seconds += 600
    assert isinstance(loader.load_preview_decoder("taesd"), torch.nn.Module)


@pytest.mark.parametrize("file_name", ["model.safetensors", "pytorch_model.bin", "config.json"])
def test_backbone_loads_when_reported_cache_file_is_deleted(hub, tmp_path, file_name):
    published = tmp_path / "published"
    network = transformers.Dinov2Model(transformers.Dinov2Config(hidden_size=12, num_hidden_layers=1, image_size=28))
    network.save_pretrained(published)
    if file_name.endswith(".bin"):
        (published / "model.safetensors").unlink()
        torch.save(network.state_dict(), published / file_name)
    (published / "preprocessor_config.json").write_text("{}")
    hub.serve_directory(published)
    truncate_file(download_file("some/dino", file_name, manual_directory=""))
    with pytest.raises(ModelLoadError, match=f"some/dino: the cached {file_name} is truncated") as error:
        DinoBackbone("some/dino", manual_download_directory="")
    get_path_to_delete(error).unlink()
    backbone = DinoBackbone("some/dino", manual_download_directory="")
    assert backbone.network.embeddings.cls_token.equal(network.embeddings.cls_token)


def test_taesd_loads_when_reported_cache_file_is_deleted(taesd_hub):
    loader = ModelLoader()
    truncate_file(download_file("madebyollin/taesd", WEIGHTS_NAME, manual_directory=""))
    with pytest.raises(ModelLoadError) as error:
        loader.load_preview_decoder("taesd")
    get_path_to_delete(error).unlink()
    assert isinstance(loader.load_preview_decoder("taesd"), torch.nn.Module)


def test_load_error_names_truncated_file_in_model_directory(tmp_path):
    directory = shutil.copytree(demo.MODEL_DIRECTORY, tmp_path / "model")
    path = directory / "vae" / WEIGHTS_NAME
    truncate_file(path)
    with pytest.raises(ModelLoadError, match=re.escape(f"{path} is truncated or damaged. Copy")):
        load_pipeline(str(directory), torch.float32)


@pytest.mark.parametrize(
    ("written_bytes", "transferred_bytes", "expected"),
    [(620, 620, 620), (0, 200, 200), (620, 500, 620), (300, 700, 620)],
)
def test_xet_progress_counts_bytes_once(written_bytes, transferred_bytes, expected):
    is_reported = Event()
    is_observed = Event()
    observed = []

    def report_progress(bar_class):
        options = {"reconstruction_desc": "file", "total": 620, "log_level": logging.INFO, "tqdm_class": bar_class}
        with XetDownloadProgressReporter(**options) as reporter:
            report = SimpleNamespace(
                total_bytes=620,
                total_bytes_completed=written_bytes,
                total_transfer_bytes_completed=transferred_bytes,
                total_bytes_completion_rate=1.0,
                total_transfer_bytes_completion_rate=1.0,
            )
            reporter.update_progress(report)
            is_reported.set()
            is_observed.wait(60)

    def record_progress(*progress):
        if is_reported.is_set():
            observed.append(progress)
            is_observed.set()

    with watch_downloads(record_progress):
        run_download("some/model", report_progress, manual_directory="")
    assert observed[-1] == ("some/model", expected, 620)
