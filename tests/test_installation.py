"""Installs work outside the checkout and without libGL, and a conflicting one is named with its remedy."""

import os
import subprocess
import sys
from importlib import metadata

import pytest
from fixtures import REPOSITORY_ROOT, draw_scene
from packaging.requirements import Requirement

from count_token import demo
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.opencv import cv2
from count_token.core.image_io.tensors import to_pil
from count_token.counters.yolo import MIN_ULTRALYTICS_VERSION, isolate_ultralytics, load_yolo

NO_LIBGL_SCRIPT = """
import ctypes, sys
try:
    ctypes.CDLL("libGL.so.1")
    sys.exit("libGL is loadable")
except OSError:
    pass
import count_token.cli
sys.exit(count_token.cli.main(["fix", "in.png", "--noun", "4 apples", "--detector", "demo"]))
"""
LIST_NODES_SCRIPT = """
import asyncio, sys
sys.path.insert(0, sys.argv[1])
from comfy.cli_args import args
args.cpu = True
import count_token
extension = asyncio.run(count_token.comfy_entrypoint())
print([node.INPUT_TYPES() for node in asyncio.run(extension.get_node_list())])
assert not {"diffusers", "ultralytics", "open_clip", "matplotlib"} & set(sys.modules)
"""


def read_requirements(platform):
    lines = (REPOSITORY_ROOT / "requirements.txt").read_text().splitlines()
    requirements = [Requirement(line) for line in lines if not line.startswith("#")]
    return {
        r.name: str(r.specifier) for r in requirements if not r.marker or r.marker.evaluate({"sys_platform": platform})
    }


@pytest.mark.parametrize(
    ("platform", "opencv", "ultralytics"),
    [
        ("linux", "opencv-python-headless", "ultralytics-opencv-headless"),
        ("win32", "opencv-python", "ultralytics"),
        ("darwin", "opencv-python", "ultralytics"),
    ],
)
def test_requirements_name_one_opencv_build(platform, opencv, ultralytics):
    requirements = read_requirements(platform)
    assert {name for name in requirements if name.startswith(("opencv", "ultralytics"))} == {opencv, ultralytics}
    assert requirements[ultralytics] == f">={MIN_ULTRALYTICS_VERSION}"


@pytest.mark.skipif(sys.platform != "linux", reason="only OpenCV's Linux build needs libGL")
def test_demo_edit_runs_without_libgl(tmp_path):
    if list(metadata.distributions(name="opencv-python")) and not os.environ.get("CI"):
        pytest.skip("this environment has opencv-python, which requirements.txt does not install")
    (tmp_path / "libGL.so.1").write_bytes(b"")  # the loader stops at this file, before the system's
    (tmp_path / "count_token").symlink_to(REPOSITORY_ROOT)
    to_pil(draw_scene(apple=5)).save(tmp_path / "in.png")
    environment = os.environ | {"LD_LIBRARY_PATH": str(tmp_path)}
    command = [sys.executable, "-c", NO_LIBGL_SCRIPT]
    process = subprocess.run(command, cwd=tmp_path, env=environment, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert process.stdout.startswith("Verified: 4 apples.")


@pytest.mark.parametrize("use_opencv", [lambda: cv2.resize, lambda: load_yolo(demo.DETECTOR_PATH)], ids=["cv2", "YOLO"])
def test_unloadable_opencv_error_names_remedy(monkeypatch, use_opencv):
    monkeypatch.setitem(sys.modules, "cv2", None)
    with pytest.raises(InvalidInputError, match=r"Cannot import OpenCV .+ --no-deps opencv-python-headless"):
        use_opencv()


def test_missing_ultralytics_error_names_remedy(monkeypatch):
    monkeypatch.setitem(sys.modules, "ultralytics", None)
    with pytest.raises(InvalidInputError, match=r"Cannot import ultralytics .+ --no-deps ultralytics"):
        load_yolo(demo.DETECTOR_PATH)


def test_outdated_ultralytics_loads_no_file(monkeypatch):
    with isolate_ultralytics():
        monkeypatch.setattr("ultralytics.__version__", "8.3.40")
    with pytest.raises(InvalidInputError, match=r"8\.3\.40 is installed.+ --no-deps ultralytics"):
        load_yolo(demo.DETECTOR_PATH)


@pytest.mark.comfyui
def test_nodes_import_when_opencv_is_unloadable(tmp_path, comfyui_directory):
    (tmp_path / "cv2.py").write_text("raise ImportError('libGL.so.1: cannot open shared object file')")
    (tmp_path / "count_token").symlink_to(REPOSITORY_ROOT)
    command = [sys.executable, "-c", LIST_NODES_SCRIPT, comfyui_directory]
    process = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    assert "erase_numbers" in process.stdout


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_installed_command_runs_outside_checkout(tmp_path, source):
    """Installs the last commit, without its requirements, ahead of this environment's editable install."""
    pip = [sys.executable, "-m", "pip"]
    requirement = f"git+{REPOSITORY_ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, requirement], check=True)
        (requirement,) = tmp_path.glob("*.whl")
    site_directory = tmp_path / "site"
    subprocess.run([*pip, "install", "--no-deps", "--target", site_directory, requirement], check=True)
    assert not (site_directory / "count_token" / "scripts").exists()

    def run_python(*arguments):
        environment = os.environ | {"PYTHONPATH": str(site_directory)}
        return subprocess.check_output([sys.executable, *arguments], cwd=tmp_path, env=environment, text=True)

    assert run_python("-c", "import count_token; print(count_token.__file__)").startswith(str(site_directory))
    for method in ("exact", "sampler"):
        stdout = run_python(
            site_directory / "bin" / "count-token", "generate", "a photo of 7 apples", "--method", method
        )
        assert stdout.startswith("Verified: 7 apples.")
