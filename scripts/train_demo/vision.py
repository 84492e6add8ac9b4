"""The demo's image networks: the VAE, and the YOLO detector, which trains on the VAE's output."""

import math
import os
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

import torch
import torch.nn.functional as F
from diffusers import AutoencoderTiny
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur
from torchvision.transforms.v2.functional import jpeg

from count_token.demo import DEMO_NOUNS, DEMO_STYLES, DETECTOR_PATH, IMAGE_SIZE, MODEL_DIRECTORY, scenes
from count_token.demo.scenes import MAX_RADIUS, MIN_RADIUS, Scene, encode_scene, render_scene

from ..optimization import fit_model

VAE_IMAGE_SIZE = 80  # pixels
VAE_BATCH_SIZE = 8
CROP_SIZE = 128  # of the detector's training images
ANCHOR_STRIDE = 8
ANCHOR_CENTERS = (torch.cartesian_prod(*[torch.arange(CROP_SIZE // ANCHOR_STRIDE)] * 2).flip(1) + 0.5) * ANCHOR_STRIDE
YOLO_CONFIG = {
    "nc": len(DEMO_NOUNS),
    "backbone": [
        [-1, 1, "Conv", [16, 3, 2]],
        [-1, 1, "Conv", [32, 3, 2]],
        [-1, 1, "Conv", [48, 3, 2]],
        [-1, 1, "C2f", [48, True]],
        [-1, 1, "Conv", [64, 3, 2]],
        [-1, 1, "C2f", [64, True]],
    ],
    "head": [
        [-1, 1, "nn.Upsample", [None, 2, "nearest"]],
        [[-1, 3], 1, "Concat", [1]],
        [-1, 1, "C2f", [48]],
        [[8], 1, "Detect", ["nc"]],
    ],
}


def _sample_vae_scene(rng: Random, style: int, *, is_hard: bool) -> Scene:
    """Return a small scene with mixed classes and sizes, in which objects may overlap or be translucent."""
    background = replace(
        scenes.sample_background(rng, style), horizon=rng.uniform(-180, 120), sun_x=rng.uniform(-180, 260)
    )
    spacing = rng.choice([0.42 if is_hard else 0.3, 0.45, 0.7, 0.7, 0.75, 0.75, 0.9])
    circles: list[tuple[float, float, float]] = []
    for _ in range(rng.choice([1, 3, 6, 10, 40 if is_hard else 16])):
        x, y = rng.uniform(0, VAE_IMAGE_SIZE), rng.uniform(0, VAE_IMAGE_SIZE)
        radius = MIN_RADIUS * (MAX_RADIUS / MIN_RADIUS) ** rng.random()
        if all(math.hypot(x - cx, y - cy) >= spacing * (radius + r) for cx, cy, r in circles):
            circles.append((x, y, radius))
    classes = rng.sample(range(len(DEMO_NOUNS)), rng.choice([1, 2, 4]))
    strengths = torch.tensor([rng.random() if rng.random() < 0.12 else 1.0 for _ in circles])
    class_ids = torch.tensor(rng.choices(classes, k=len(circles)))
    objects = torch.tensor(circles)
    return Scene(background, class_ids, objects[:, :2], objects[:, 2], strengths, size=VAE_IMAGE_SIZE)


def _encode_averaged_scene(scene: Scene) -> Tensor:
    """Imitate an uncertain denoiser, whose posterior mean spreads a blob between two positions and two classes."""
    shift = (0.13 * torch.randn(len(scene.class_ids), 2)).clamp(-0.3, 0.3) * scene.radii[:, None]
    z = sum(encode_scene(replace(scene, centers=scene.centers + sign * shift)) for sign in (-1, 1)) / torch.tensor(2)
    angle, decay = F.interpolate(torch.rand(1, 2, z.shape[1] // 3, z.shape[2] // 3), z.shape[1:], mode="bilinear")[0]
    class_code = torch.complex(z[1], z[2]) * torch.polar(1.05 - 0.3 * decay, math.radians(42) * (angle - 0.5))
    return torch.stack([z[0], class_code.real, class_code.imag, z[3]])


def _encode_noisy_scene(scene: Scene, *, is_hard: bool) -> Tensor:
    """Return the latent with a denoiser's errors: in the amplitudes of opaque objects, as noise, and as a bias."""
    gains = 1 + (0.1 * torch.randn(len(scene.class_ids))).clamp(min=-0.25).where(scene.strengths == 1, 0)
    scene = replace(scene, strengths=scene.strengths * gains)
    z = _encode_averaged_scene(scene) if is_hard and torch.rand(()) < 0.7 else encode_scene(scene)
    coarse = F.interpolate(torch.randn(1, 4, z.shape[1] // 2, z.shape[2] // 2), z.shape[1:], mode="bilinear")[0]
    noise = (coarse + 0.6 * torch.randn_like(z)) * (0.04 + 0.07 * z[0]) * torch.tensor([1, 1, 1, 0.3]).view(4, 1, 1)
    return z + 1.5 * torch.rand(()) * noise + 0.015 * torch.randn(4, 1, 1)


def _stack_channels_last(tensors: list[Tensor]) -> Tensor:
    return torch.stack(tensors).contiguous(memory_format=torch.channels_last)


def train_vae(steps: int, work_directory: Path) -> None:
    """Train a narrower TAESD. It has no normalization layers, so training on small scenes transfers to full ones."""
    vae = AutoencoderTiny(
        encoder_block_out_channels=(32,) * 4,
        decoder_block_out_channels=(48,) * 4,
        num_encoder_blocks=(0, 0, 1, 3),
        num_decoder_blocks=(5, 3, 0, 0),
    )

    def compute_loss(step: int, is_hard: bool = False) -> Tensor:
        torch.manual_seed(step)
        rng = Random(step)
        batch = [_sample_vae_scene(rng, index % len(DEMO_STYLES), is_hard=is_hard) for index in range(VAE_BATCH_SIZE)]
        latents = _stack_channels_last([encode_scene(scene) for scene in batch])
        images = 2 * _stack_channels_last([render_scene(scene) for scene in batch]) - 1
        noisy_latents = _stack_channels_last([_encode_noisy_scene(scene, is_hard=is_hard) for scene in batch])
        with torch.autocast("cpu", torch.bfloat16):
            decoded = vae.decoder(noisy_latents).float()
            encoded = vae.encoder(images).float()
        return F.smooth_l1_loss(decoded, images, beta=0.1) + 0.3 * F.smooth_l1_loss(encoded, latents, beta=0.3)

    fit_model(vae, compute_loss, steps * 3 // 5, lr=2e-3, checkpoint=work_directory / "vae.pt")
    compute_hard_loss = partial(compute_loss, is_hard=True)
    fit_model(vae, compute_hard_loss, steps * 2 // 5, lr=1.2e-3, checkpoint=work_directory / "vae_hard.pt")
    vae.half().save_pretrained(MODEL_DIRECTORY / "vae")


@torch.no_grad()
def _create_detector_dataset(size: int) -> list[tuple[Scene, Tensor]]:
    """Return scenes with their uint8 images. A quarter are rendered directly, and the others decoded by the VAE."""
    vae = AutoencoderTiny.from_pretrained(MODEL_DIRECTORY / "vae")
    rng = Random(0)
    dataset = []
    for index in range(size):
        scene = scenes.sample_scene(rng, rng.randint(1, 30) if rng.random() < 0.85 else rng.randint(31, 60))
        is_translucent = torch.rand(len(scene.radii)) < rng.choice([0, 0.15, 0.4])
        scene = replace(scene, strengths=torch.where(is_translucent, 0.25 + 0.5 * torch.rand(len(scene.radii)), 1))
        latent = _encode_noisy_scene(scene, is_hard=True)[None].contiguous(memory_format=torch.channels_last)
        with torch.autocast("cpu", torch.bfloat16):
            image = (vae.decoder(latent)[0].float() / 2 + 0.5).clamp(0, 1) if index % 4 else render_scene(scene)
        dataset.append((scene, (255 * image).round().byte()))
    return dataset


def _compute_target_scores(scene: Scene) -> Tensor:
    """Return scores [K] that rise with opacity, and stay low until an object is opaque and apart from the others."""
    opacity = scene.opacities
    scores = 0.44 * opacity + 0.28 * (((opacity - 0.03) / 0.07).clamp(0, 1) + ((opacity - 0.9) / 0.07).clamp(0, 1))
    spacings = torch.cdist(scene.centers, scene.centers) / (scene.radii + scene.radii[:, None])
    min_spacings = spacings.fill_diagonal_(1).masked_fill(opacity < 0.5, 1).amin(1)
    return scores * (0.55 + 0.45 * ((min_spacings - 0.55) / 0.15).clamp(0, 1))


def _sample_crop(scene: Scene, pixels: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Return an augmented crop, the class scores [anchor, class], and the distances to the box edges [anchor, 4]."""
    zoom, left, top, flip, degradation, severity = torch.rand(6).tolist()
    size = round(CROP_SIZE / (1 if zoom < 0.6 else 0.7 + 1.1 * ((zoom - 0.6) / 0.4) ** 2))
    x, y = (round(min(max(1.4 * u - 0.2, 0), 1) * (IMAGE_SIZE - size)) for u in (left, top))  # often at the border
    image = F.interpolate(pixels[None, :, y : y + size, x : x + size] / 255, CROP_SIZE, mode="bilinear")[0]
    centers = (scene.centers - torch.tensor([x, y])) * CROP_SIZE / size
    radii = scene.radii * CROP_SIZE / size
    if flip < 0.5:
        image = image.flip(-1)
        centers[:, 0] = CROP_SIZE - centers[:, 0]
    if degradation < 0.25:
        image = gaussian_blur(image, kernel_size=[5, 5], sigma=[0.3 + severity] * 2)
    if 0.15 < degradation < 0.45:
        image = jpeg((255 * image).round().byte(), quality=round(60 + 35 * severity)) / 255
    image = image + 0.02 * severity**4 * torch.randn(image.shape)
    visible_centers = centers.where(scene.opacities[:, None] > 0, centers + 1e4)
    distances, nearest = torch.cdist(ANCHOR_CENTERS, visible_centers).min(1)
    scores = _compute_target_scores(scene)[nearest].where(
        distances < (0.55 * radii[nearest]).clamp(min=ANCHOR_STRIDE), 0
    )
    offsets = ANCHOR_CENTERS - centers[nearest]
    edge_distances = (radii[nearest, None] + torch.cat([offsets, -offsets], dim=1)) / ANCHOR_STRIDE
    return image, F.one_hot(scene.class_ids[nearest], len(DEMO_NOUNS)) * scores[:, None], edge_distances


def train_detector(steps: int, work_directory: Path) -> None:
    """Train a small YOLO, and save it as a standard ultralytics checkpoint."""
    os.environ.update(YOLO_OFFLINE="1", YOLO_AUTOINSTALL="false", YOLO_CONFIG_DIR=str(work_directory))
    from ultralytics.nn.tasks import DetectionModel

    model = DetectionModel(YOLO_CONFIG, verbose=False).train()
    model.names = dict(enumerate(DEMO_NOUNS))
    dataset = _create_detector_dataset(size=4000)

    def compute_loss(step: int) -> Tensor:
        torch.manual_seed(step)
        crops = [_sample_crop(*dataset[index]) for index in torch.randint(len(dataset), (16,))]
        images, scores, distances = map(torch.stack, zip(*crops, strict=True))
        with torch.autocast("cpu", torch.bfloat16):
            output = model(images.contiguous(memory_format=torch.channels_last))
        box_errors = (model.model[-1].dfl(output["boxes"].float()).mT - distances).abs().mean(-1)[scores.sum(-1) > 0]
        return 60 * F.binary_cross_entropy_with_logits(output["scores"].float().mT, scores) + 0.5 * box_errors.mean()

    fit_model(model, compute_loss, steps, lr=3e-3, checkpoint=work_directory / "yolo.pt")
    model.zero_grad()
    torch.save({"model": model.eval().half(), "train_args": {"imgsz": IMAGE_SIZE, "task": "detect"}}, DETECTOR_PATH)
