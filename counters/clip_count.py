"""CLIP-Count (Jiang, Liu and Chen, arXiv 2305.07304), which maps an image and a noun to a density map.

Attribute names are the checkpoint's. Layers that it stores but that cannot affect the density are left out.
"""

from collections.abc import Sequence
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from ..core.errors import ModelLoadError
from ..core.image_io.tensors import resize_image
from ..core.weights import read_weights
from .clip import CLIP_IMAGE_SIZE, build_clip, load_clip, normalize_for_clip
from .types import CountResult, Detections, UnverifiedReason

STATIC_SCALE = 60.0  # the density of one object
DENSITY_MAP_SIZE = 384
WINDOW_STRIDE = 128
EMBED_DIM = 512
HEAD_COUNT = 8
PROMPT_LENGTH = 20  # visual prompt tokens per block
PROMPT_DEPTH = 10  # blocks that have them
CONTEXT_LENGTH = 2  # learned text tokens


def _upsample_grid(grid: Tensor, size: int) -> Tensor:
    return resize_image(grid, (size, size), antialias=False)


def _to_grid(tokens: Tensor) -> Tensor:
    """Convert `tokens` [B, n * n, C] to [B, C, n, n]."""
    return tokens.mT.unflatten(2, (round(tokens.shape[1] ** 0.5), -1))


def _create_halving_block(channels: int, kernel_size: int = 3) -> nn.Sequential:
    convolution = nn.Conv2d(channels, channels // 2, kernel_size, padding=kernel_size // 2)
    return nn.Sequential(convolution, nn.GroupNorm(8, channels // 2), nn.GELU())


def _create_linear_layers(**shapes: tuple[int, int]) -> nn.ModuleDict:
    return nn.ModuleDict({name: nn.Linear(*shape) for name, shape in shapes.items()})


class ImageEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.visual_prompt = nn.Parameter(torch.zeros(PROMPT_DEPTH, PROMPT_LENGTH, 768))
        self.vpt_proj = nn.Linear(768, 768)
        self.vpt_norm = nn.LayerNorm(768, eps=1e-6)

    def forward(self, vit: Any, pixels: Tensor) -> Tensor:
        patches = vit.conv1(pixels).flatten(2).mT
        x = torch.cat([vit.class_embedding.expand(len(pixels), 1, -1), patches], dim=1) + vit.positional_embedding
        prompts = self.vpt_proj(self.visual_prompt)[:, None].expand(-1, len(pixels), -1, -1)
        x = vit.ln_pre(torch.cat([x[:, :1], prompts[0], x[:, 1:]], dim=1))
        for i, block in enumerate(vit.transformer.resblocks):
            if 0 < i <= PROMPT_DEPTH:  # block i gets set i - 1, as the weights were trained; block 10 gets none
                block_prompts = [prompts[i - 1]] if i < PROMPT_DEPTH else []
                x = torch.cat([x[:, :1], *block_prompts, x[:, 1 + PROMPT_LENGTH :]], dim=1)
            x = block(x)
        return self.vpt_norm(x)[:, 1:]


class TextEncoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.learnable_context = nn.Parameter(torch.zeros(CONTEXT_LENGTH, EMBED_DIM))

    def forward(self, clip: Any, token_ids: Tensor) -> Tensor:
        tokens = clip.token_embedding(token_ids)
        context = self.learnable_context.expand(len(token_ids), -1, -1)
        x = torch.cat([tokens[:, :1], context, tokens[:, 1:-CONTEXT_LENGTH]], dim=1) + clip.positional_embedding
        x = clip.ln_final(clip.transformer(x, attn_mask=clip.attn_mask))
        # The end token's index is not shifted with the tokens, so the noun's last token has no effect.
        return x[range(len(token_ids)), token_ids.argmax(-1)] @ clip.text_projection


class InteractionBlock(nn.Module):
    def __init__(self, upsample: bool) -> None:
        super().__init__()
        self.conv0 = nn.Conv2d(EMBED_DIM, EMBED_DIM, 3, padding=1) if upsample else None
        self.norm0 = nn.LayerNorm(EMBED_DIM)
        self.norm2 = nn.LayerNorm(EMBED_DIM)
        self.selfattn = _create_linear_layers(qkv=(EMBED_DIM, 3 * EMBED_DIM), proj=(EMBED_DIM, EMBED_DIM))
        self.attn = _create_linear_layers(wv=(EMBED_DIM, EMBED_DIM), proj=(EMBED_DIM, EMBED_DIM))
        self.mlp = _create_linear_layers(fc1=(EMBED_DIM, 4 * EMBED_DIM), fc2=(4 * EMBED_DIM, EMBED_DIM))

    def forward(self, x: Tensor, tau: Tensor) -> Tensor:
        if self.conv0 is not None:
            x = _upsample_grid(_to_grid(x) + F.gelu(self.conv0(_to_grid(x))), 28).flatten(2).mT
        q, k, v = self.selfattn["qkv"](self.norm0(x)).unflatten(-1, (3, HEAD_COUNT, -1)).permute(2, 0, 3, 1, 4)
        x = x + self.selfattn["proj"](F.scaled_dot_product_attention(q, k, v).transpose(1, 2).flatten(2))
        x = x + self.attn["proj"](self.attn["wv"](tau))[:, None]  # cross-attention to one key: its softmax is 1
        return x + self.mlp["fc2"](F.gelu(self.mlp["fc1"](self.norm2(x))))


class DensityDecoder(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.convs = nn.ModuleList(_create_halving_block(EMBED_DIM >> level) for level in range(4))
        self.pyradim_conv = _create_halving_block(EMBED_DIM, kernel_size=1)
        self.final_conv = nn.Sequential(nn.Conv2d(32, 1, 1))

    def forward(self, coarse: Tensor, fine: Tensor) -> Tensor:
        x = _upsample_grid(self.convs[0](coarse), 28) + self.pyradim_conv(fine)
        x = self.convs[3](_upsample_grid(self.convs[2](_upsample_grid(self.convs[1](x), 56)), 112))
        return _upsample_grid(self.final_conv(x), DENSITY_MAP_SIZE).sigmoid()[:, 0]  # 1 x 1 commutes with the resize


class ClipCount(nn.Module):
    def __init__(self, clip: Any) -> None:
        super().__init__()
        self.clip = clip
        self.img_encoder = ImageEncoder()
        self.text_encoder = TextEncoder()
        self.patch_feat_proj = nn.Linear(768, EMBED_DIM)
        self.patch_emb_pos_embed = nn.Parameter(torch.zeros(1, 196, EMBED_DIM))
        self.fim_blocks = nn.ModuleList([InteractionBlock(upsample=False), InteractionBlock(upsample=True)])
        self.density_decoder = DensityDecoder()

    def encode_noun(self, noun: str) -> Tensor:
        """Return the text embedding `tau` [1, EMBED_DIM]."""
        import open_clip

        return self.text_encoder(self.clip, open_clip.tokenize(noun).to(self.patch_emb_pos_embed.device))

    def forward(self, images: Tensor, tau: Tensor) -> Tensor:
        """Return the density [B, 384, 384] for `images` [B, 3, H, W] of any size."""
        pixels = resize_image(images.to(tau.device), (CLIP_IMAGE_SIZE, CLIP_IMAGE_SIZE), antialias=False)
        x = self.patch_feat_proj(self.img_encoder(self.clip.visual, normalize_for_clip(pixels)))
        coarse = self.fim_blocks[0](x + self.patch_emb_pos_embed, tau)
        return self.density_decoder(_to_grid(coarse), _to_grid(self.fim_blocks[1](coarse, tau)))

    def predict_sliding_window(self, images: Tensor, tau: Tensor) -> Tensor:
        """Run the authors' evaluation mode: blended square windows along the longer edge, with the shorter at 384."""
        height, width = images.shape[-2:]
        if height > width:
            return self.predict_sliding_window(images.mT, tau).mT
        width = round(width * DENSITY_MAP_SIZE / height)
        padded = F.pad(resize_image(images, (DENSITY_MAP_SIZE, width)), (0, WINDOW_STRIDE - width % WINDOW_STRIDE))
        beta = torch.linspace(-3, 3, DENSITY_MAP_SIZE - WINDOW_STRIDE, device=tau.device).sigmoid()
        density = self(padded[..., :DENSITY_MAP_SIZE], tau)
        for start in range(WINDOW_STRIDE, padded.shape[-1] - DENSITY_MAP_SIZE + 1, WINDOW_STRIDE):
            window = self(padded[..., start : start + DENSITY_MAP_SIZE], tau)
            overlap = density[..., start:].lerp(window[..., : len(beta)], beta)
            density = torch.cat([density[..., :start], overlap, window[..., len(beta) :]], dim=-1)
        return density[..., :width]


def load_clip_count(path: Path, model_directory: Path | None = None) -> ClipCount:
    """Load the authors' checkpoint. It lacks CLIP's weights, so ViT-B/16 comes from `model_directory` or the hub."""
    checkpoint = read_weights(path, "CLIP-Count checkpoint")
    weights = {key.removeprefix("model."): value for key, value in checkpoint.get("state_dict", checkpoint).items()}
    with torch.random.fork_rng(devices=[]):
        model = ClipCount(build_clip("ViT-B-16") if "clip.positional_embedding" in weights else None)
    expected_shapes = {key: value.shape for key, value in model.state_dict().items()}
    for key, shape in expected_shapes.items():
        if getattr(weights.get(key), "shape", None) != shape:
            raise ModelLoadError(f"{path} is not a CLIP-Count checkpoint: it has no {key} of shape {list(shape)}.")
    model.load_state_dict({key: weights[key] for key in expected_shapes})
    model.clip = model.clip or load_clip("ViT-B-16", model_directory)
    return model.eval().requires_grad_(False)


class DensityCounter:
    """Counts with CLIP-Count at a static scale (IoCo Eq. 4). It gives no boxes, so its counts are never verified."""

    external_models: Sequence[Any] = ()

    def __init__(self, network: ClipCount, scale: float = STATIC_SCALE, sliding: bool = False) -> None:
        """`scale` is the density of one object. `sliding` selects `ClipCount.predict_sliding_window`."""
        self.network = network
        self.scale = scale
        self.sliding = sliding
        self.networks: Sequence[nn.Module] = [network]
        self._noun_embeddings: dict[str, Tensor] = {}

    def compute_density(self, image: Tensor, noun: str) -> Tensor:
        """Return the density Phi(x, c) [h, w] on the CPU."""
        if noun not in self._noun_embeddings:
            with torch.inference_mode(False), torch.no_grad():
                self._noun_embeddings[noun] = self.network.encode_noun(noun).cpu()
        tau = self._noun_embeddings[noun].to(self.network.patch_emb_pos_embed.device)
        return (self.network.predict_sliding_window(image, tau) if self.sliding else self.network(image, tau))[0].cpu()

    @torch.no_grad()
    def count_objects(self, image: Tensor, nouns: Sequence[str]) -> list[CountResult]:
        results = []
        for noun in nouns:
            density = self.compute_density(image, noun)
            total = float(density.sum()) / self.scale
            result = CountResult(round(total), Detections.create_empty(), density_estimate=total, density_map=density)
            results.append(result.with_reason(UnverifiedReason.DENSITY_ONLY).with_estimated_range())
        return results
