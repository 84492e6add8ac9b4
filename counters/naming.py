"""Names objects with CLIP, apart from finding them: a crop is compared with the noun and with competing classes."""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import clip_boxes_to_image

from ..core.device import autocast_half
from ..core.image_io.tensors import resize_image
from ..core.prompts.morphology import get_lemma
from .boxes import get_box_sizes, inset_boxes
from .clip import CLIP_IMAGE_SIZE, normalize_for_clip
from .labels import find_label, is_related, is_synonym
from .matcher import HEAD_DIRECTORY

VOCABULARY = tuple(Path(__file__).with_name("vocabulary.txt").read_text().strip().replace("\n", ",").split(","))
VOCABULARY_EMBEDDINGS_PATH = HEAD_DIRECTORY / "vocabulary.safetensors"  # saves a CPU 20 s in every process
TEXT_TEMPLATES = ("a photo of a {}.", "a close-up photo of the {}.", "a toy {}.", "a {} statue.", "a painting of a {}.")
LOGIT_SCALE = 100.0  # CLIP's, from cosines to logits
CROP_MARGIN_RATIO = 0.05  # of the box, at each edge
MIN_CROP_SIZE = 48  # pixels; a smaller object is unrecognizable without its context
CROPS_PER_BATCH = 16
MAX_CACHED_TEXTS = 256


def find_parent_class(noun: str) -> str | None:
    """Return the wider class of the vocabulary that `noun` belongs to: "cat" for "kittens" or "wooden cats"."""
    label = find_label(noun, VOCABULARY)
    return label if label and not is_synonym(noun, label) else None


def _crop_object(image: Tensor, box: Tensor) -> Tensor:
    """Return CLIP's input. An elongated box is padded and not widened to a square, which would add its neighbors."""
    box = inset_boxes(box[None], -CROP_MARGIN_RATIO)[0]
    margin = (MIN_CROP_SIZE - get_box_sizes(box)).clamp(min=0) / 2
    x0, y0, x1, y1 = clip_boxes_to_image(box + torch.cat([-margin, margin]), image.shape[-2:]).round().int().tolist()
    crop = image[..., min(y0, y1 - 1) : max(y1, 1), min(x0, x1 - 1) : max(x1, 1)]
    height, width = (max(1, round(CLIP_IMAGE_SIZE * (size / max(crop.shape[-2:])) ** 0.7)) for size in crop.shape[-2:])
    top, left = (CLIP_IMAGE_SIZE - height) // 2, (CLIP_IMAGE_SIZE - width) // 2
    padding = (left, CLIP_IMAGE_SIZE - width - left, top, CLIP_IMAGE_SIZE - height - top)
    return F.pad(normalize_for_clip(resize_image(crop, (height, width))), padding)


class ObjectNamer:
    external_models: Sequence[Any] = ()

    def __init__(self, clip: Any) -> None:
        self.clip = clip
        self.network: nn.Module = clip.visual  # the text encoder stays on the CPU
        self.networks: Sequence[nn.Module] = [self.network]
        self._text_embeddings: dict[str, Tensor] = {}
        self._vocabulary_embeddings = load_file(VOCABULARY_EMBEDDINGS_PATH)["embeddings"].float()

    def embed_crops(self, image: Tensor, boxes: Tensor) -> Tensor:
        """Return unit vectors [N, D] for `boxes` [N, 4]. They are differentiable in `image`."""
        device = next(self.network.parameters()).device
        embeddings = [self._vocabulary_embeddings[:0]]
        for start in range(0, len(boxes), CROPS_PER_BATCH):
            crops = torch.cat([_crop_object(image, box) for box in boxes[start : start + CROPS_PER_BATCH]])
            with autocast_half(device):
                embeddings.append(self.network(crops.to(device)).float().cpu())
        return F.normalize(torch.cat(embeddings))

    def embed_noun(self, noun: str) -> Tensor:
        """Return a unit vector [D]."""
        lemma = get_lemma(noun)
        if lemma not in self._text_embeddings:
            if len(self._text_embeddings) >= MAX_CACHED_TEXTS:
                self._text_embeddings.clear()
            self._text_embeddings[lemma] = encode_noun(self.clip, lemma)
        return self._text_embeddings[lemma]

    def embed_classes(self, noun: str, other_nouns: Sequence[str]) -> Tensor:
        """Return [1 + K, D]: `noun`, then the classes of `other_nouns` and the vocabulary that are unrelated to it."""
        others = [self.embed_noun(other) for other in other_nouns if not is_related(noun, other)]
        is_competitor = torch.tensor([not is_related(noun, word) for word in VOCABULARY])
        return torch.cat([torch.stack([self.embed_noun(noun), *others]), self._vocabulary_embeddings[is_competitor]])


@torch.no_grad()
@torch.inference_mode(False)  # the result is cached, and may later be needed for a gradient
def encode_noun(clip: Any, lemma: str) -> Tensor:
    """Return the mean unit vector [D] over TEXT_TEMPLATES. Attention is causal, so the padding is cut off."""
    import open_clip

    tokens = open_clip.tokenize([template.format(lemma) for template in TEXT_TEMPLATES])
    end_indices = tokens.argmax(1)
    length = int(end_indices.max()) + 1
    hidden = clip.token_embedding(tokens[:, :length]) + clip.positional_embedding[:length]
    hidden = clip.ln_final(clip.transformer(hidden, attn_mask=clip.attn_mask[:length, :length]))
    return F.normalize(
        F.normalize(hidden[torch.arange(len(tokens)), end_indices] @ clip.text_projection).mean(0), dim=0
    )


def compute_class_margins(embeddings: Tensor, classes: Tensor) -> Tensor:
    """Return the log-odds [N] of `classes[0]` against the other `classes` [1 + K, D], for crop `embeddings` [N, D]."""
    logits = LOGIT_SCALE * embeddings @ classes.T
    return logits[:, 0] - logits[:, 1:].logsumexp(1)
