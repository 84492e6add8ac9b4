"""Reads weights without unrestricted unpickling, fingerprints them, and diagnoses damaged files."""

import argparse
import hashlib
import json
import pickle
import zipfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import load_file

from .errors import InvalidInputError, ModelLoadError, get_first_line
from .torchscript import is_torchscript, read_torchscript_weights

# What torch and safetensors raise for a file that is empty, truncated or in another format.
WEIGHT_LOAD_ERRORS = (OSError, EOFError, RuntimeError, ValueError, LookupError, pickle.UnpicklingError, SafetensorError)
_TORCH_SUFFIXES = (".bin", ".ckpt", ".pt", ".pth")
_ZIP_SIGNATURE = b"PK\x03\x04"


def compute_fingerprint(*networks: torch.nn.Module) -> str:
    """Return the SHA-256 of the weights of `networks`, which is independent of their file names."""
    digest = hashlib.sha256()
    for network in networks:
        for tensor in network.state_dict().values():
            digest.update(tensor.cpu().contiguous().view(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def read_weights(path: Path, description: str) -> dict[str, Any]:
    """Read only the data of a safetensors, torch or TorchScript file. Errors say that it "is not a `description`"."""
    try:
        if path.suffix == ".safetensors":
            return load_file(path)
        if is_torchscript(path):
            return read_torchscript_weights(path)
        with torch.serialization.safe_globals([argparse.Namespace]):
            weights = torch.load(path, map_location="cpu", weights_only=True)
    except (*WEIGHT_LOAD_ERRORS, zipfile.BadZipFile, zlib.error) as error:
        if _is_damaged(path) or isinstance(error, zipfile.BadZipFile | zlib.error):
            raise ModelLoadError(f"{path.name} is not a {description}: {_describe_damaged_file(path)}") from error
        cause = "it is missing, empty or truncated"
        if class_name := str(error).partition("GLOBAL ")[2].partition(" ")[0]:
            cause = f"it holds a {class_name}, which is not safe to load"
        raise ModelLoadError(f"{path} is not a {description}: {cause}.") from error
    if not isinstance(weights, dict):
        raise ModelLoadError(f"{path} is not a {description}: it holds no named weights.")
    return weights


@contextmanager
def translate_load_errors(model: Path | str) -> Iterator[None]:
    """Turn a library's failure to load `model` (a path or a hub id) into a ModelLoadError that names the cause."""
    try:
        yield
    except (InvalidInputError, torch.OutOfMemoryError):
        raise
    except WEIGHT_LOAD_ERRORS as error:
        directory = Path(model)
        if not directory.exists():
            directory = _get_hub_cache_directory() / "--".join(["models", *str(model).split("/")]) / "snapshots"
        damaged_file = next(filter(_is_damaged, sorted(directory.rglob("*"))), None)
        cause = _describe_damaged_file(damaged_file) if damaged_file else get_first_line(error)
        raise ModelLoadError(f"Cannot load {model}: {cause}") from error


def _is_damaged(path: Path) -> bool:
    """Return whether `path` is an existing safetensors, torch or JSON file that is truncated or malformed."""
    try:
        if path.suffix == ".safetensors":
            with safe_open(path, "pt"):
                return False
        if path.suffix == ".json":
            json.loads(path.read_bytes())
        elif path.suffix in _TORCH_SUFFIXES:
            with path.open("rb") as file:  # torch's legacy format is not a ZIP archive
                return _ZIP_SIGNATURE.startswith(file.read(4)) and not zipfile.is_zipfile(file)
    except (SafetensorError, ValueError):
        return True
    except OSError:
        return False
    return False


def _get_hub_cache_directory() -> Path:
    from huggingface_hub import constants

    return Path(constants.HF_HUB_CACHE)


def _describe_damaged_file(path: Path) -> str:
    """Return one line with the path of a damaged file and the remedy."""
    if path.is_relative_to(_get_hub_cache_directory()):
        # A snapshot holds symbolic links. If only the link were deleted, the hub would restore it to the same data.
        return f"the cached {path.name} is truncated or damaged. Delete {path.resolve()} to download it again."
    return f"{path} is truncated or damaged. Copy or download it again."
