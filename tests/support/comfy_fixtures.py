"""Fixtures for a real ComfyUI: imported into the test process, as a server, and in a browser.

pytest loads this plugin for every test, so each fixture imports what it needs.
"""

import importlib
import os
import sys

import pytest
from locate_comfyui import find_comfyui_directory


@pytest.fixture(scope="session")
def comfyui_directory():
    reason = "ComfyUI is not at COMFYUI_PATH, above this checkout, or at ~/comfy/ComfyUI"
    return find_comfyui_directory() or pytest.skip(reason)


@pytest.fixture(scope="session")
def comfy_nodes(comfyui_directory, tmp_path_factory):
    """ComfyUI's `nodes` module, with a temporary base directory and this extension loaded."""
    from node_runner import get_node_classes

    sys.path.insert(0, str(comfyui_directory))
    from comfy.cli_args import args

    args.cpu = "COUNT_TOKEN_GPU" not in os.environ
    args.base_directory = str(tmp_path_factory.mktemp("comfyui"))
    importlib.import_module("utils.install_util")  # before `nodes` puts comfy/utils.py ahead of that package
    nodes = importlib.import_module("nodes")
    get_node_classes()
    return nodes


@pytest.fixture
def inference_mode(comfy_nodes):
    """Runs the test in torch.inference_mode, as ComfyUI runs a node."""
    import torch

    with torch.inference_mode():
        yield


@pytest.fixture
def demo_models(inference_mode):
    """The demo's (model, clip, vae)."""
    from node_runner import load_demo_models

    return load_demo_models()


@pytest.fixture(scope="session")
def server(comfyui_directory, tmp_path_factory):
    from comfy_server import ComfyServer

    with ComfyServer(comfyui_directory, tmp_path_factory.mktemp("server")) as comfy_server:
        yield comfy_server


@pytest.fixture(scope="session")
def session_page(server):
    from front_end import open_front_end

    with open_front_end(server) as page:
        yield page


@pytest.fixture
def page(session_page):
    """A Playwright page with the front end of `server`. All tests share it, because it takes seconds to load."""
    from front_end import close_inactive_tabs

    yield session_page
    close_inactive_tabs(session_page)
