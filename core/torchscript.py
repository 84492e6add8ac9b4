"""Reads the tensors of a TorchScript archive as data. `torch.jit.load` would compile and run the archive's code."""

import pickle
import zipfile
from collections import OrderedDict
from collections.abc import Iterator
from io import BytesIO
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor

_STORAGE_DTYPES = {
    "FloatStorage": torch.float32,
    "DoubleStorage": torch.float64,
    "HalfStorage": torch.float16,
    "BFloat16Storage": torch.bfloat16,
    "LongStorage": torch.int64,
    "IntStorage": torch.int32,
    "BoolStorage": torch.bool,
}


class _ArchiveUnpickler(pickle.Unpickler):
    """Resolves a global to a plain container, a dtype or a tensor constructor, and never imports one."""

    def __init__(self, archive: zipfile.ZipFile) -> None:
        self._archive = archive
        self._root = _get_root_name(archive)
        super().__init__(BytesIO(archive.read(f"{self._root}/data.pkl")))

    def find_class(self, module: str, name: str) -> Any:
        if module.partition(".")[0] == "__torch__":  # a module class that the archive's code defines
            return SimpleNamespace
        if module == "torch" and name in _STORAGE_DTYPES:
            return _STORAGE_DTYPES[name]
        if module == "torch.jit._pickle":  # each of its functions tags a list or a dict with a type
            return lambda value, *_: value
        if (module, name) == ("torch._utils", "_rebuild_tensor_v2"):
            return lambda storage, offset, size, stride, *_: torch.as_strided(storage, size, stride, offset)
        if (module, name) == ("collections", "OrderedDict"):
            return OrderedDict
        raise pickle.UnpicklingError(f"GLOBAL {module}.{name} is not allowed")  # the wording of `torch.load`

    def persistent_load(self, storage_id: Any) -> Tensor:
        _, dtype, key, *_ = storage_id
        data = bytearray(self._archive.read(f"{self._root}/data/{key}"))
        return torch.frombuffer(data, dtype=dtype) if data else torch.empty(0, dtype=dtype)


def is_torchscript(path: Path) -> bool:
    if not zipfile.is_zipfile(path):
        return False
    with zipfile.ZipFile(path) as archive:
        return f"{_get_root_name(archive)}/constants.pkl" in archive.namelist()


def read_torchscript_weights(path: Path) -> dict[str, Tensor]:
    """Return the tensors of the module in `path` on the CPU, under the keys of its `state_dict`."""
    with zipfile.ZipFile(path) as archive:
        try:
            return dict(_walk_tensors(_ArchiveUnpickler(archive).load()))
        except (TypeError, AttributeError) as error:
            raise pickle.UnpicklingError(f"data.pkl is malformed: {error}") from error


def _get_root_name(archive: zipfile.ZipFile) -> str:
    return archive.namelist()[0].partition("/")[0]


def _walk_tensors(module: SimpleNamespace, prefix: str = "") -> Iterator[tuple[str, Tensor]]:
    for name, value in vars(module).items():
        if isinstance(value, Tensor):
            yield prefix + name, value
        elif isinstance(value, SimpleNamespace):
            yield from _walk_tensors(value, f"{prefix}{name}.")
