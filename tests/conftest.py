"""Imports the package by its location, as ComfyUI does, so that the tests run on this checkout under any name."""

import importlib.util
import json
import logging
import os
import sys
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

# huggingface_hub reads its timeouts at import. Fixed values keep the download tests independent of the environment.
os.environ["HF_HUB_ETAG_TIMEOUT"] = "600"
os.environ["HF_HUB_DOWNLOAD_TIMEOUT"] = "300"
os.environ["COUNT_TOKEN_LAMA_REPOSITORY"] = ""  # no test downloads LaMa, in this process or in a subprocess

spec = importlib.util.spec_from_file_location("count_token", Path(__file__).parents[1] / "__init__.py")
sys.modules["count_token"] = importlib.util.module_from_spec(spec)
spec.loader.exec_module(sys.modules["count_token"])

pytest_plugins = ["comfy_fixtures"]

settings.register_profile(
    "seeded", derandomize=True, deadline=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def logged_deprecations(monkeypatch):
    """Fail a test in which transformers or diffusers logs a deprecation, at any verbosity."""
    messages = []
    log_warning = logging.Logger.warning

    def record_warning(logger, message, *args, **options):
        if logger.name.startswith(("transformers", "diffusers")) and "deprecated" in str(message):
            messages.append(message)
        log_warning(logger, message, *args, **options)

    monkeypatch.setattr(logging.Logger, "warning", record_warning)
    yield messages
    assert not messages


@pytest.fixture(scope="session")
def loader():
    from count_token.core.model_loader import ModelLoader

    return ModelLoader()


@pytest.fixture(scope="session")
def demo_evaluator():
    from count_token.cli.bench.evaluators import DemoEvaluator

    return DemoEvaluator()


@pytest.fixture
def hub(tmp_path, monkeypatch):
    """A mock hub with no files, which this process downloads from into an empty cache."""
    import huggingface_hub
    from hub_server import HubServer, set_hub_endpoint

    with HubServer() as server:
        set_hub_endpoint(server.url, monkeypatch)
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
        monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", False)
        monkeypatch.setattr("time.sleep", lambda _: None)  # between the library's retries
        yield server
    huggingface_hub.close_session()


@pytest.fixture(scope="session")
def demo_model_cache():
    """The demo's networks, by category and source, as the last command left them in its loader."""
    return {}


@pytest.fixture
def cli(capsys, tmp_path, monkeypatch, demo_model_cache):
    """A function that runs a command in a temporary directory, and returns its exit status, stdout and stderr.

    With --json, stdout is parsed. Each command has a new loader, as in a new process, but `demo_model_cache` fills it.
    """
    from count_token import demo
    from count_token.api.models import get_loader
    from count_token.cli import main

    monkeypatch.chdir(tmp_path)
    demo_keys = [("detector", str(demo.DETECTOR_PATH)), *(("pipeline", name) for name in demo.UNET_DIRECTORIES)]

    def run_command(*arguments):
        get_loader.cache_clear()
        cache = get_loader().cache
        for (category, source), entry in demo_model_cache.items():
            cache[category][source] = entry
        demo_model_cache.clear()
        exit_status = main(list(map(str, arguments)))
        if "bench" not in arguments:  # a benchmark may instrument its networks
            demo_model_cache.update({key: cache[key[0]][key[1]] for key in demo_keys if key[1] in cache[key[0]]})
        stdout, stderr = capsys.readouterr()
        if stdout and "--json" in arguments:
            return exit_status, json.loads(stdout), stderr
        return exit_status, stdout, stderr

    return run_command
