"""The model loader for ComfyUI: its model directories, download progress on the node, and its memory management."""

import logging
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager
from pathlib import Path

import torch
from latent_preview import VIDEO_TAES
from torch import nn

from ..core import lama
from ..core.backends.comfy.memory import open_stage
from ..core.backends.comfy.preview import PreviewDecoder, read_decoder
from ..core.backends.taesd import download_decoder
from ..core.downloads import watch_downloads
from ..core.errors import ModelLoadError
from ..core.model_loader import ModelLoader, NetworkModel
from .model_paths import MODEL_DIRECTORY_KEY, get_default_model_directory, get_directories, list_files
from .ui import NodeProgress

INFERENCE_ACTIVATION_BYTES = 2**30  # to keep free for one count or one segmentation


class ComfyModelLoader(ModelLoader):
    max_cached_models = 2  # kept between runs; ComfyUI offloads them when it needs the GPU memory

    def get_model_directory(self, hub_id: str) -> Path:
        name = hub_id.partition("/")[2]
        candidates = (directory / name for directory in get_directories(MODEL_DIRECTORY_KEY))
        return next(filter(Path.is_dir, candidates), get_default_model_directory() / name)

    def get_inpainter_directories(self) -> list[Path]:
        return get_directories(lama.DIRECTORY_NAME)

    def load_preview_decoder(self, name: str) -> PreviewDecoder | None:
        """Load ComfyUI's decoder `name` from models/vae_approx, or else from the hub. None only disables previews."""
        prefix = name if name in VIDEO_TAES else f"{name}_decoder"
        paths = list_files("vae_approx", [".safetensors", ".pth", ".pt"]).values()
        user_path = next((path for path in paths if path.name.startswith(prefix)), None)
        with self.track_downloads():
            path = user_path or download_decoder(name)
        try:
            return self._load_cached("preview", str(path), lambda: read_decoder(name, path)) if path else None
        except ModelLoadError as error:
            logging.warning("Count Token: only finished images are counted. %s", error)
            return None

    def track_downloads(self) -> AbstractContextManager[object]:
        return watch_downloads(NodeProgress().show_download)

    def move_network_to_device(self, network: nn.Module) -> None:
        """Leave `network` on the CPU. ComfyUI moves it in `use_networks`."""

    @contextmanager
    def use_networks(self, model: NetworkModel) -> Iterator[None]:
        """Load the networks on every use, because sampling may have offloaded them since the last one."""
        stage = open_stage(model.external_models, model.networks, INFERENCE_ACTIVATION_BYTES)
        with stage, torch.inference_mode(False):  # what a detector caches now may later be needed for a gradient
            yield


MODEL_LOADER = ComfyModelLoader()
