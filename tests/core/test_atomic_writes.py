"""A file appears complete under its final name, or not at all, and replaces no other file."""

import errno
import os
import signal
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest
from fixtures import REPOSITORY_ROOT
from hypothesis import given
from hypothesis import strategies as st

from count_token.core.file_io import sanitize_name, write_numbered_files

# Exceeding RLIMIT_FSIZE makes the kernel kill the process in the middle of a write.
KILLED_WRITE_SCRIPT = """
import os, resource, signal, sys
from pathlib import Path
from count_token.core.file_io import write_numbered_files, write_atomic

def reject_link(*_):
    raise PermissionError

if sys.argv[1] == "no hard links":
    os.link = reject_link
signal.signal(signal.SIGXFSZ, signal.SIG_DFL)
resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
resource.setrlimit(resource.RLIMIT_FSIZE, (1000, 1000))
if sys.argv[1] == "write_atomic":
    write_atomic(Path("out/a_00001.png"), bytes(10))
    write_atomic(Path("out/a_00001.png"), bytes(5000))
write_numbered_files(Path("out"), "a", lambda stem: {f"{stem}.png": bytes(10), f"{stem}_mask.png": bytes(5000)})
"""


@pytest.fixture(params=["hard links", "no hard links"])
def file_system(request, monkeypatch):
    def reject_link(*_):
        raise OSError(errno.EPERM, "Operation not permitted")

    if request.param == "no hard links":
        monkeypatch.setattr(os, "link", reject_link)


@pytest.mark.parametrize("case", ["hard links", "no hard links", "write_atomic"])
def test_write_leaves_no_truncated_file_when_process_is_killed(tmp_path, case):
    (tmp_path / "count_token").symlink_to(REPOSITORY_ROOT)
    process = subprocess.run([sys.executable, "-B", "-c", KILLED_WRITE_SCRIPT, case], cwd=tmp_path)
    assert process.returncode == -signal.SIGXFSZ
    sizes = {path.name: path.stat().st_size for path in (tmp_path / "out").iterdir() if path.suffix != ".part"}
    assert sizes == {"a_00001.png": 10}


def test_write_uses_next_stem_when_partial_file_remains(tmp_path, file_system):
    (tmp_path / ".a_00001.png.part").write_bytes(b"truncated")
    _, (path,) = write_numbered_files(tmp_path, "a", lambda stem: {f"{stem}.png": b"new"})
    assert (path.name, path.read_bytes()) == ("a_00002.png", b"new")


def test_write_preserves_file_when_it_appears_after_listing(tmp_path, file_system):
    def build_files(stem):
        if stem == "a_00001":
            (tmp_path / "a_00001_mask.png").write_bytes(b"other")
        return {f"{stem}.png": b"image", f"{stem}_mask.png": b"mask"}

    write_numbered_files(tmp_path, "a", build_files)
    assert {path.name: path.read_bytes() for path in tmp_path.iterdir()} == {
        "a_00001_mask.png": b"other",
        "a_00002.png": b"image",
        "a_00002_mask.png": b"mask",
    }


def test_concurrent_writes_keep_every_file(tmp_path, file_system):
    def write_pair(index):
        data = bytes([index])
        return write_numbered_files(tmp_path, "a", lambda stem: {f"{stem}.png": data, f"{stem}_b.png": data})[1]

    with ThreadPoolExecutor(8) as pool:
        pairs = list(pool.map(write_pair, range(64)))
    assert [[path.read_bytes()[0] for path in pair] for pair in pairs] == [[index] * 2 for index in range(64)]
    assert len(list(tmp_path.iterdir())) == 128


def test_write_skips_stem_when_name_is_reserved(tmp_path):
    stem, _ = write_numbered_files(
        tmp_path, "a", lambda stem: {stem: b""}, reserved_names=["a_00001_style.safetensors"]
    )
    assert stem == "a_00002"


@given(st.text() | st.sampled_from(["../../x", "C:\\x", "/etc/x", "..", "a b(c)", "*"]))
def test_sanitize_name_returns_short_name_without_special_characters(name):
    sanitized = sanitize_name(name)
    assert 0 < len(sanitized.encode()) < 200
    assert all(char.isalnum() or char in "_-" for char in sanitized)


def test_sanitize_name_keeps_words():
    assert sanitize_name("my tokens/7 red apples (v2)") == "my_tokens_7_red_apples_v2"
    assert sanitize_name("Zoë's café") == "zoe_s_cafe"
