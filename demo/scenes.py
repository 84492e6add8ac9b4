"""Random scenes with ground truth, as images and as latents. In training, a scene is independent of its noise."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from random import Random

import torch
import torch.nn.functional as F
from torch import Tensor

from . import DEMO_NOUNS, DEMO_STYLES, IMAGE_SIZE
from .sprites import render_background, render_sprites

LATENT_STRIDE = 8  # pixels per latent cell
MIN_RADIUS = 11.0  # of an object, in pixels
MAX_RADIUS = 22.0
WINDOW_SIZE = 64  # of a square that contains the largest object and its shadow
BLOB_AMPLITUDE = 3.0  # of an opaque object in the latent
CROWDED_COUNT = 30  # above this count, objects overlap more
MIN_SPACING = 0.75  # distance between two centers, as a fraction of the sum of their radii
MIN_CROWDED_SPACING = 0.42
MIN_BORDER_DISTANCE = 0.45  # of an object's center, as a fraction of its radius


@dataclass(frozen=True)
class Background:
    style: int  # index into DEMO_STYLES
    horizon: float  # pixels from the top
    hill_height: float  # pixels
    hill_phase: float  # radians
    sun_x: float  # position of the maximum brightness, in pixels from the left

    def compute_skyline(self, x: Tensor) -> Tensor:
        return self.horizon + self.hill_height * torch.sin(x / 45 + self.hill_phase)

    def compute_fields(self, size: int) -> tuple[Tensor, Tensor]:
        """Return the sky mask and the brightness, both [size, size] in [0, 1]."""
        y, x = torch.meshgrid([torch.arange(size) + 0.5] * 2, indexing="ij")
        sky_mask = ((self.compute_skyline(x) - y) / 3 + 0.5).clamp(0, 1)
        return sky_mask, torch.exp(-((x - self.sun_x) ** 2 + (y - self.horizon) ** 2) / 220**2)


@dataclass(frozen=True)
class Scene:
    background: Background
    class_ids: Tensor  # [K], indices into DEMO_NOUNS
    centers: Tensor  # [K, 2], xy in pixels
    radii: Tensor  # [K]
    strengths: Tensor  # [K], relative blob amplitudes: about 1 for an opaque object, about 0.5 for a translucent one
    size: int = IMAGE_SIZE

    @property
    def opacities(self) -> Tensor:
        """Opacities [K], which saturate so that a small error in a strength still gives 0 or 1."""
        return ((self.strengths - 0.3) / 0.4).clamp(0, 1)


@dataclass(frozen=True)
class Composition:
    """The layout preferences that a caption can state. 0 is no preference."""

    x: float = 0.0  # -1 left, 1 right
    y: float = 0.0  # -1 far, 1 near
    size: float = 0.0  # logarithm of a factor on the radii
    grouping: float = 0.0  # -1 far apart, 1 close together
    has_rows: bool = False


def sample_background(rng: Random, style: int) -> Background:
    horizon = rng.uniform(28, 84)
    hill_height = rng.uniform(0, 9)
    hill_phase = rng.uniform(0, math.tau)
    return Background(style, horizon, hill_height, hill_phase, sun_x=rng.uniform(0, IMAGE_SIZE))


def sample_layout(rng: Random, background: Background, class_ids: Sequence[int], composition: Composition) -> Scene:
    """Return a scene with one object per entry of `class_ids`, positioned on the ground by rejection sampling."""
    count = max(len(class_ids), 1)
    crowding = min(max((count - CROWDED_COUNT) / 10, 0), 1)
    base_radius = 16.5 * (min(count, CROWDED_COUNT) / 7) ** -0.12 * math.exp(composition.size + rng.gauss(0, 0.06))
    spacing = MIN_SPACING + 0.35 * max(-composition.grouping, 0)
    spacing += crowding * (MIN_CROWDED_SPACING - spacing)
    cluster_center = (rng.uniform(0.35, 0.65) + 0.2 * composition.x, 0.6 + 0.2 * composition.y)
    cluster_std = 0.045 * math.sqrt(count) * spacing / MIN_SPACING
    row_count = math.ceil(count * base_radius / 110)
    row_offset = rng.uniform(0.3, 0.7)
    circles: list[tuple[float, float, float]] = []
    for _ in class_ids:
        for attempt in range(1000):  # the preferences and the spacing relax with every attempt
            biases = (composition.x / (1 + attempt / 10), composition.y / (1 + attempt / 10))
            u, v = (rng.betavariate(1 + 3 * max(bias, 0), 1 + 3 * max(-bias, 0)) for bias in biases)  # in [0, 1]
            if rng.random() < max(composition.grouping, crowding):
                u, v = (rng.gauss(mean, cluster_std * (1 + attempt / 30)) for mean in cluster_center)
            if composition.has_rows and not crowding and attempt < 60:
                v = (rng.randrange(row_count) + row_offset) / row_count
            radius = min(max(base_radius * (0.82 + 0.36 * v) * math.exp(rng.gauss(0, 0.07)), MIN_RADIUS), MAX_RADIUS)
            x, y = u * IMAGE_SIZE, background.horizon + v * (IMAGE_SIZE - background.horizon)
            is_inside = v >= 0 and min(x, IMAGE_SIZE - x, IMAGE_SIZE - y) >= MIN_BORDER_DISTANCE * radius
            min_spacing = spacing * min(1, 100 / (attempt + 1))
            if is_inside and all(math.hypot(x - cx, y - cy) >= min_spacing * (radius + r) for cx, cy, r in circles):
                circles.append((x, y, radius))
                break
    objects = torch.tensor(circles).view(-1, 3)
    return Scene(background, torch.tensor(class_ids).long(), objects[:, :2], objects[:, 2], torch.ones(len(class_ids)))


def sample_scene(rng: Random, count: int) -> Scene:
    """Return `count` objects of one or two nouns, in a random style and size."""
    classes = rng.sample(range(len(DEMO_NOUNS)), rng.choice([1, 2]))
    background = sample_background(rng, rng.randrange(len(DEMO_STYLES)))
    return sample_layout(rng, background, rng.choices(classes, k=count), Composition(size=rng.uniform(-0.25, 0.2)))


def draw_objects(
    image: Tensor, style: int, class_ids: Tensor, centers: Tensor, radii: Tensor, opacities: Tensor
) -> Tensor:
    """Return `image` [3, H, W] with the objects composited over it in order of increasing y, from far to near."""
    pixel_centers = centers.round().long()
    layers = render_sprites(style, class_ids, centers - pixel_centers, radii, WINDOW_SIZE) * opacities.view(-1, 1, 1, 1)
    canvas = F.pad(image, (WINDOW_SIZE,) * 4)
    for index in centers[:, 1].argsort().tolist():
        x, y = (pixel_centers[index] + WINDOW_SIZE // 2).tolist()
        canvas[:, y : y + WINDOW_SIZE, x : x + WINDOW_SIZE].mul_(1 - layers[index, 3]).add_(layers[index, :3])
    return canvas[:, WINDOW_SIZE:-WINDOW_SIZE, WINDOW_SIZE:-WINDOW_SIZE]


def render_scene(scene: Scene) -> Tensor:
    """Return the RGB image [3, size, size] in [0, 1]."""
    image = render_background(scene.background.style, *scene.background.compute_fields(scene.size))
    return draw_objects(image, scene.background.style, scene.class_ids, scene.centers, scene.radii, scene.opacities)


def encode_scene(scene: Scene) -> Tensor:
    """Return the latent [4, size / 8, size / 8]. An object is a Gaussian blob, which a small network learns fast.

    Channel 0 is the blobs, 1 and 2 are the blobs times the cosine and sine of the class angle, and 3 is the background.
    """
    sky_mask, brightness = F.avg_pool2d(torch.stack(scene.background.compute_fields(scene.size)), LATENT_STRIDE)
    latent = torch.zeros(4, *sky_mask.shape)
    latent[3] = scene.background.style - 1.5 + 0.4 * (sky_mask - 0.5) + 0.2 * (brightness - 0.5)
    if len(scene.class_ids):
        cell_centers = (torch.arange(len(sky_mask)) + 0.5) * LATENT_STRIDE
        x, y = torch.exp(-2 * ((cell_centers - scene.centers.T[..., None]) / scene.radii[:, None]) ** 2)
        blobs, indices = (BLOB_AMPLITUDE * scene.strengths[:, None, None] * y[:, :, None] * x[:, None, :]).max(0)
        angles = scene.class_ids[indices] * 2 * math.pi / len(DEMO_NOUNS)
        latent[:3] = blobs * torch.stack([torch.ones_like(angles), angles.cos(), angles.sin()])
    return latent
