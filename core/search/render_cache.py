"""A training's finished renders on disk. Training is deterministic given their results, so a second run resumes."""

import hashlib
import shutil
from collections.abc import Iterable
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import load, save
from torch import Tensor

from ..file_io import ensure_writable, write_atomic
from ..tokens.token import Token

SIGNATURE_TOLERANCE = 1e-4  # relative to the norm. Another number of threads changes a signature by about 1e-6.
SIGNATURE_FILE = "model"
TensorDict = dict[str, Tensor]


def _compute_digest(data: bytes) -> str:
    return hashlib.sha256(data).hexdigest()[:20]


def _read_tensors(path: Path) -> TensorDict:
    """Return {} for a missing or truncated file, so that its render is repeated."""
    try:
        return load(path.read_bytes())
    except (FileNotFoundError, SafetensorError):
        return {}


def _has_signature(directory: Path, signature: TensorDict) -> bool:
    stored = _read_tensors(directory / SIGNATURE_FILE)
    return stored.keys() == signature.keys() and all(
        stored[name].shape == tensor.shape and torch.dist(tensor, stored[name]) <= SIGNATURE_TOLERANCE * tensor.norm()
        for name, tensor in signature.items()
    )


class RenderCache:
    def __init__(self, root_directory: Path, settings: str, signature: TensorDict) -> None:
        """`signature` is the model's output for the unmodified prompt, which distinguishes weights and LoRAs."""
        ensure_writable(root_directory)
        signature = {name: tensor.float().cpu().contiguous() for name, tensor in signature.items()}
        prefix = _compute_digest(settings.encode())
        data = save(signature)
        matches = (path for path in sorted(root_directory.glob(f"{prefix}_*")) if _has_signature(path, signature))
        self.directory = next(matches, root_directory / f"{prefix}_{_compute_digest(data)}")
        write_atomic(self.directory / SIGNATURE_FILE, data)

    def read_entry(self, key: str) -> TensorDict:
        return _read_tensors(self.directory / _compute_digest(key.encode()))

    def write_entry(self, key: str, tensors: TensorDict) -> None:
        data = save({name: tensor.contiguous() for name, tensor in tensors.items()})
        write_atomic(self.directory / _compute_digest(key.encode()), data)


def delete_render_caches(tokens: Iterable[Token]) -> None:
    """Delete the caches of `tokens`, and no others. Call it after they are saved."""
    for directory in {token.cache_directory for token in tokens if token.cache_directory}:
        shutil.rmtree(directory, ignore_errors=True)
