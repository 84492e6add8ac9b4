"""Fills holes with LaMa (Suvorov et al. 2022), through spandrel."""

import os
from collections.abc import Iterable, Mapping
from functools import cache
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from .downloads import download_file
from .errors import DownloadError, ModelLoadError
from .image_io.tensors import Array, to_array, to_tensor
from .weights import read_weights

DIRECTORY_NAME = "inpaint"  # in models/, where comfyui-inpaint-nodes keeps the same file
FILE_NAME = "big-lama.pt"
DEFAULT_REPOSITORY = "fashn-ai/LaMa"
REPOSITORY_VARIABLE = "COUNT_TOKEN_LAMA_REPOSITORY"  # another repository with FILE_NAME; empty disables the download
_SUFFIXES = (".safetensors", ".pt", ".pth", ".ckpt")  # in order of preference
_FIRST_LAYER_KEY = "1.ffc.convl2l.weight"
_SPANDREL_KEY_PREFIX = "model.model."


class LamaInpainter:
    # The geometric mean of the width and height that `fill_hole` should get at most. LaMa is trained at 256 pixels and
    # evaluated at 512; its fills lose structure as a hole outgrows those of its training.
    working_size = 384
    external_models = ()

    def __init__(self, path: Path) -> None:
        from spandrel.architectures.LaMa import LaMaArch

        weights = _select_generator_weights(read_weights(path, "LaMa model"))
        try:
            with torch.random.fork_rng(devices=[]):  # spandrel initializes the layers at random
                self._descriptor = LaMaArch().load(weights)
        except (KeyError, IndexError, RuntimeError) as error:
            raise ModelLoadError(f"{path} is not a LaMa model: its weights do not match big-lama's.") from error
        self.network: nn.Module = self._descriptor.model.eval().requires_grad_(False)
        self.networks = (self.network,)

    def fill_hole(self, image: Array, hole: Array) -> Array:
        """Return `image` [H, W, 3] in 0..1 with new pixels wherever `hole` [H, W] is above 0. Any size is accepted."""
        device = self._descriptor.device
        mask = torch.from_numpy(hole > 0)[None, None]  # a soft mask would show the network part of the object
        with torch.no_grad():
            output = self._descriptor(to_tensor(image).to(device), mask.to(device, torch.float32))
        return to_array(output.cpu())


def select_lama_files(paths: Iterable[Path]) -> list[Path]:
    """Return the files that are named after big-lama, best first. This omits fine-tunes, such as those for manga."""
    matches = [
        path
        for path in paths
        if path.name.lower().replace("_", "-").startswith("big-lama") and path.suffix in _SUFFIXES
    ]
    return sorted(matches, key=lambda path: (_SUFFIXES.index(path.suffix), len(path.name)))


def get_repository() -> str:
    return os.environ.get(REPOSITORY_VARIABLE, DEFAULT_REPOSITORY)


@cache
def download_lama(repository: str) -> Path | None:
    """Return FILE_NAME from the hub or its cache, or None. A process tries once, since a failure can be slow."""
    try:
        return download_file(repository, FILE_NAME, manual_directory=f"models/{DIRECTORY_NAME}")
    except DownloadError:
        return None


def _select_generator_weights(weights: Mapping[str, Any]) -> dict[str, Tensor]:
    """Return the generator's weights under spandrel's keys.

    Exports nest it differently ("generator.model.", "model.generator.model.", "model."), and spandrel detects only
    some of them. A training checkpoint also holds the discriminator.
    """
    if isinstance(weights.get("state_dict"), dict):
        weights = weights["state_dict"]
    keys = [key for key in weights if isinstance(key, str)]
    prefix = next((key.removesuffix(_FIRST_LAYER_KEY) for key in keys if key.endswith(f".{_FIRST_LAYER_KEY}")), "")
    return {_SPANDREL_KEY_PREFIX + key.removeprefix(prefix): weights[key] for key in keys if key.startswith(prefix)}
