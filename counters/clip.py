"""OpenAI's CLIP through open_clip: the semantic penalty (IoCo Eq. 6), CLIP-S, and CLIP-Count's backbone."""

from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.transforms.functional import normalize

from ..core.downloads import download_file
from ..core.errors import ModelLoadError
from ..core.image_io.tensors import resize_image
from ..core.weights import read_weights

HUB_IDS = {"ViT-B-32": "timm/vit_base_patch32_clip_224.openai", "ViT-B-16": "timm/vit_base_patch16_clip_224.openai"}
CLIP_IMAGE_SIZE = 224


def normalize_for_clip(images: Tensor) -> Tensor:
    return normalize(images, mean=[0.48145466, 0.4578275, 0.40821073], std=[0.26862954, 0.26130258, 0.27577711])


def build_clip(architecture: str) -> Any:
    """Build a frozen CLIP with random weights, without advancing the global generator."""
    import open_clip

    with torch.random.fork_rng(devices=[]):
        config = open_clip.get_model_config(f"{architecture}-quickgelu")
        return open_clip.CLIP(**config).eval().requires_grad_(False)


def load_clip(architecture: str, model_directory: Path | None = None) -> Any:
    """Load CLIP from a copy of its hub repository in `model_directory` (default ./models), or else from the hub."""
    hub_id = HUB_IDS[architecture]
    path = (model_directory or Path("models")) / hub_id.partition("/")[2] / "open_clip_model.safetensors"
    if not path.parent.is_dir():
        path = download_file(hub_id, path.name, manual_directory=path.parent)
    weights = read_weights(path, "CLIP model")
    with torch.device("meta"):  # random initialization takes seconds
        clip = build_clip(architecture)
    clip.attn_mask = torch.full(clip.attn_mask.shape, -torch.inf).triu(1)  # the only tensor that is not in the file
    try:
        clip.load_state_dict({key: value.float() for key, value in weights.items()}, assign=True)
    except RuntimeError as error:
        raise ModelLoadError(f"{path} is not CLIP {architecture} in open_clip's format.") from error
    return clip


class TextMatcher:
    """Scores how well images match a text."""

    def __init__(self, clip: Any) -> None:
        self.network = clip
        self._text_features: dict[str, Tensor] = {}  # of the last text only

    def compute_similarity(self, images: Tensor, text: str) -> Tensor:
        """Return the cosines [B]. The images are resized to CLIP's square and not cropped, to keep every object."""
        import open_clip

        device = next(self.network.parameters()).device
        if text not in self._text_features:
            with torch.no_grad():
                self._text_features = {text: self.network.encode_text(open_clip.tokenize(text).to(device)).cpu()}
        pixels = resize_image(images.to(device), (CLIP_IMAGE_SIZE, CLIP_IMAGE_SIZE), mode="bicubic")
        image_features = self.network.encode_image(normalize_for_clip(pixels)).cpu()
        return F.cosine_similarity(image_features, self._text_features[text])

    def compute_clip_score(self, images: Tensor, text: str) -> Tensor:
        """Return CLIPScore (Hessel et al. 2021), times 100 as both papers print it."""
        return 250 * self.compute_similarity(images, text).clamp(min=0)
