"""Pretrained networks: loading from transformers, and the matcher's backbones.

The backbones were never trained for detection, so their errors are independent of any detector's.
"""

import json
import math
from abc import ABC, abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from itertools import product
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torchvision.models import resnet18
from torchvision.transforms.functional import normalize

from ..core.device import autocast_half
from ..core.downloads import download_file
from ..core.errors import ModelLoadError
from ..core.image_io.tensors import resize_image
from ..core.weights import read_weights, translate_load_errors

PATCH_SIZE = 14  # pixels
LAYER_COUNT = 2  # a middle layer separates neighboring objects, and the last one separates classes
FEATURE_DIM = 384  # per layer
IMAGENET_MEAN = [0.485, 0.456, 0.406]
IMAGENET_STD = [0.229, 0.224, 0.225]
WINDOW_SIZE = 42  # patches; attention costs the square of a window's area
WINDOW_OVERLAP = 6


@contextmanager
def silence_transformers() -> Iterator[None]:
    """Suppress transformers' loading bar, and its report on unused weights."""
    from transformers.utils import logging

    level = logging.get_verbosity()
    logging.set_verbosity_error()
    hook = logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **options | {"disable": True}))
    try:
        yield
    finally:
        logging.set_verbosity(level)
        logging.set_tqdm_hook(hook)


def fetch_model_directory(source: str, manual_download_directory: Path | str) -> Path:
    """Return `source` if it is a directory. Otherwise download that hub id, and return its directory in the cache."""
    if Path(source).is_dir():
        return Path(source)
    fetch_file = partial(download_file, source, manual_directory=manual_download_directory)
    with translate_load_errors(source):
        is_owl = json.loads(fetch_file("config.json").read_bytes()).get("model_type") == "owlv2"
    fetch_file("preprocessor_config.json", "processor_config.json")
    if is_owl:
        fetch_file("tokenizer_config.json")
        if fetch_file("tokenizer.json", "vocab.json").name == "vocab.json":
            fetch_file("merges.txt")
    return fetch_file("model.safetensors", "pytorch_model.bin").parent


def load_pretrained(model_class: Any, directory: Path, source: str) -> Any:
    """Load a frozen float32 network. Raises ModelLoadError, which names `source`, if any weights are missing."""
    with silence_transformers(), translate_load_errors(source):
        network, info = model_class.from_pretrained(directory, dtype=torch.float32, output_loading_info=True)
    if missing := [key for key in info["missing_keys"] if "num_batches_tracked" not in key]:
        raise ModelLoadError(f"{source} is incomplete: {len(missing)} weights are missing, such as {missing[0]}.")
    return network.eval().requires_grad_(False)


def _split_windows(length: int) -> list[slice]:
    count = max(1, math.ceil((length - WINDOW_OVERLAP) / (WINDOW_SIZE - WINDOW_OVERLAP)))
    size = math.ceil((length + (count - 1) * WINDOW_OVERLAP) / count)
    return [slice(start, start + size) for start in torch.linspace(0, length - size, count).round().int().tolist()]


def _get_blend_weights(window: slice) -> Tensor:
    ramp = torch.arange(1.0, window.stop - window.start + 1)
    return ramp.minimum(ramp.flip(0)).clamp(max=WINDOW_OVERLAP)


class Backbone(ABC):
    name: str
    hub_id: str
    network: nn.Module

    @abstractmethod
    def __init__(self, source: str, manual_download_directory: Path | str) -> None:
        """`source` is a hub id or a directory. If the download fails, the error names `manual_download_directory`."""

    @abstractmethod
    def compute_patch_features(self, images: Tensor) -> Tensor:
        """Return [B, LAYER_COUNT * FEATURE_DIM, rows, columns] for `images` whose size is a multiple of PATCH_SIZE."""

    def extract_features(self, image: Tensor, row_count: int, column_count: int) -> Tensor:
        """Resize `image` to this grid of patches, and return its features [C, row_count, column_count] on the CPU."""
        device = next(self.network.parameters()).device
        pixels = resize_image(image.to(device), (row_count * PATCH_SIZE, column_count * PATCH_SIZE), mode="bicubic")
        weighted_sum = torch.zeros(LAYER_COUNT * FEATURE_DIM, row_count, column_count)
        weight_sum = torch.zeros(row_count, column_count)
        for y, x in product(_split_windows(row_count), _split_windows(column_count)):
            window = pixels[..., y.start * PATCH_SIZE : y.stop * PATCH_SIZE, x.start * PATCH_SIZE : x.stop * PATCH_SIZE]
            weights = _get_blend_weights(y)[:, None] * _get_blend_weights(x)
            with autocast_half(device):
                weighted_sum[:, y, x] += weights * self.compute_patch_features(window)[0].float().cpu()
            weight_sum[y, x] += weights
        return weighted_sum / weight_sum


class DinoBackbone(Backbone):
    """DINOv2 (Oquab et al. 2023), which is self-supervised."""

    name = "dinov2"
    hub_id = "facebook/dinov2-small"

    def __init__(self, source: str, manual_download_directory: Path | str) -> None:
        from transformers import Dinov2Model

        self.network = load_pretrained(Dinov2Model, fetch_model_directory(source, manual_download_directory), source)

    def compute_patch_features(self, images: Tensor) -> Tensor:
        states = self.network(normalize(images, IMAGENET_MEAN, IMAGENET_STD), output_hidden_states=True).hidden_states
        norm = self.network.get_submodule("layernorm")
        tokens = torch.cat([norm(states[layer])[:, 1:] for layer in (8, 12)], dim=-1)
        return tokens.mT.unflatten(-1, (images.shape[-2] // PATCH_SIZE, -1))


class ResNetBackbone(Backbone):
    """ResNet-18, trained on ImageNet's classes (Wightman et al. 2021)."""

    name = "resnet"
    hub_id = "timm/resnet18.a1_in1k"

    def __init__(self, source: str, manual_download_directory: Path | str) -> None:
        path = Path(source) / "model.safetensors"
        if not Path(source).is_dir():
            path = download_file(source, path.name, manual_directory=manual_download_directory)
        with torch.device("meta"):  # random initialization would advance the global generator
            resnet = resnet18()
        with translate_load_errors(source):
            resnet.load_state_dict(read_weights(path, "ResNet-18"), assign=True)
        *stem, layer2, layer3, layer4, _, _ = resnet.eval().requires_grad_(False).children()
        self.network = nn.Sequential(nn.Sequential(*stem, layer2), layer3, layer4)

    def compute_patch_features(self, images: Tensor) -> Tensor:
        row_count, column_count = (size // PATCH_SIZE for size in images.shape[-2:])
        # With one pixel more than a multiple of the stride, each stage's corners align with the image's.
        pixels = F.interpolate(images, (16 * row_count + 1, 16 * column_count + 1), mode="bilinear")
        hidden = normalize(pixels, IMAGENET_MEAN, IMAGENET_STD)
        layer2, layer3, layer4 = (hidden := stage(hidden) for stage in self.network.children())

        def sample_patch_centers(maps: Tensor) -> Tensor:
            maps = F.interpolate(maps, (2 * row_count + 1, 2 * column_count + 1), mode="bilinear", align_corners=True)
            return F.layer_norm(maps[..., 1::2, 1::2].movedim(1, -1), maps.shape[1:2]).movedim(-1, 1)

        stages = (F.avg_pool2d(layer2, kernel_size=3, stride=1, padding=1), layer3, layer4[:, :FEATURE_DIM])
        return torch.cat([sample_patch_centers(maps) for maps in stages], 1)
