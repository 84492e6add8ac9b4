"""Procedural object classes. A class is a few parts, each a polygon with a material."""

import math
from dataclasses import dataclass, replace
from functools import cache
from typing import Any, Literal

import cv2
import numpy as np
from numpy.random import Generator
from numpy.typing import NDArray
from skimage import data
from skimage.color import gray2rgb

Array = NDArray[Any]
Variant = Literal["basic", "varied", "detailed"]
TEXTURE_SIZE = 96  # pixels
# Sample images of scikit-image, which are CC0 or in the public domain.
PHOTO_NAMES = "astronaut brick camera chelsea coffee grass gravel immunohistochemistry moon rocket".split()


@cache
def _load_photo(name: str) -> Array:
    pixels = getattr(data, name)()
    return (gray2rgb(pixels) if pixels.ndim == 2 else pixels).astype(np.float32) / 255


def sample_photo_crop(rng: Generator, size: int) -> Array:
    photo = _load_photo(str(rng.choice(PHOTO_NAMES)))
    crop_size = rng.integers(40, min(photo.shape[:2]))
    y, x = (rng.integers(length - crop_size) for length in photo.shape[:2])
    return cv2.resize(photo[y : y + crop_size, x : x + crop_size], (size, size), interpolation=cv2.INTER_AREA)


def sample_color(rng: Generator) -> Array:
    """Return RGB in [0, 1]. As in photographs, warm and gray colors are the most frequent."""
    hue = rng.uniform(0, 60) if rng.random() < 0.45 else rng.uniform(0, 360)
    saturation = rng.uniform(0, 0.15) if rng.random() < 0.3 else rng.uniform(0.2, 1)
    hsv = np.array([[[hue, saturation, rng.uniform(0.01, 1) ** 0.5]]], np.float32)
    return cv2.cvtColor(hsv, cv2.COLOR_HSV2RGB)[0, 0]


def sample_texture(rng: Generator, size: int = TEXTURE_SIZE) -> Array:
    """Return the weight of a material's second color, as [size, size, 1 or 3] in [0, 1]."""

    def sample_noise(rows: int, columns: int) -> Array:
        return cv2.resize(rng.random((rows, columns), np.float32), (size, size), interpolation=cv2.INTER_CUBIC)

    y, x = np.mgrid[-1 : 1 : size * 1j, -1 : 1 : size * 1j]
    frequency = rng.uniform(4, 40)
    coarse, fine = int(rng.integers(2, 8)), int(rng.integers(size // 6, size // 2))  # noise resolutions
    generators = (
        lambda: sample_noise(coarse, coarse),
        lambda: (sample_noise(coarse, coarse) + sample_noise(4 * coarse, 4 * coarse) + sample_noise(fine, fine)) / 3,
        lambda: 8 * (sample_noise(fine, fine) - 0.85),  # speckles
        lambda: sample_noise(2, fine).T if frequency < 22 else sample_noise(2, fine),  # grain
        lambda: 0.5 + 2 * np.sin(frequency * (x if coarse % 2 else y) + 2 * sample_noise(3, 3)),
        lambda: 0.5 + np.sin(frequency * np.hypot(x, y) + 3 * sample_noise(coarse, coarse)),
        lambda: 0.5 + np.sin(3 * coarse * np.arctan2(y, x)),
        lambda: 0.5 + 6 * (sample_noise(2 * coarse, 2 * coarse) - 0.5),  # patches
        lambda: 0.5 + 4 * np.sin(frequency * x) * np.sin(frequency * y),
        lambda: sample_photo_crop(rng, size),
        lambda: sample_photo_crop(rng, size),
    )
    return np.atleast_3d(generators[rng.integers(len(generators))]()).clip(0, 1).astype(np.float32)


@dataclass(frozen=True)
class Part:
    """A perturbed superellipse in object coordinates, in which the object's diameter is about 1."""

    center: tuple[float, float]
    radii: tuple[float, float]
    angle: float
    exponent: float  # 2 is an ellipse
    harmonics: Array  # Fourier coefficients of the radial perturbation
    relief: float  # 1 is a dome, 0 is flat, and below 0 is concave
    colors: Array  # [2, 3]
    texture: Array

    def compute_polygon(self) -> Array:
        t = np.linspace(0, math.tau, 48, endpoint=False)
        radius = (np.abs(np.cos(t)) ** self.exponent + np.abs(np.sin(t)) ** self.exponent) ** (-1 / self.exponent)
        radius *= 1 + sum(a * np.cos((k // 2 + 1) * t + k % 2 * math.pi / 2) for k, a in enumerate(self.harmonics))
        points = radius * (self.radii[0] * np.cos(t) + 1j * self.radii[1] * np.sin(t)) * np.exp(1j * self.angle)
        return (np.stack([points.real, points.imag], axis=1) + self.center).astype(np.float32)


def sample_part(rng: Generator, size: Any, center: Any = (0, 0), angle: float = 0, is_box: bool = False) -> Part:
    """Return a part with a random edge and material. `size` is (width, height), and `center` is (x, y)."""
    color = sample_color(rng)
    colors = np.stack([color, color + rng.choice([0.05, 0.2, 0.5, 1]) * (sample_color(rng) - color)]).astype(np.float32)
    harmonics = rng.normal(0, 0 if is_box else rng.choice([0, 0, 0.015, 0.05]), 12) / np.arange(2, 14) * 4
    exponent = rng.uniform(3, 14) if is_box else rng.uniform(1.8, 2.3)
    relief = rng.choice([1, 1, 1, 0.5, 0.1])
    radii = (size[0] / 2, size[1] / 2)
    return Part(center, radii, angle, exponent, harmonics.astype(np.float32), relief, colors, sample_texture(rng))


def _sample_round_parts(rng: Generator) -> list[Part]:
    """Imitate fruit, coins, bowls and decorated cakes."""
    aspect = rng.choice([1, rng.uniform(1, 1.5) ** rng.choice([-1, 1])])
    parts = [sample_part(rng, size=(aspect, 1 / aspect))]
    if rng.random() < 0.4:
        scale = rng.uniform(0.35, 0.9)
        inner = sample_part(rng, size=(scale * aspect, scale / aspect), center=(0, rng.choice([0, -0.1])))
        parts.append(replace(inner, relief=rng.choice([-1, -1, 0.1, 1])))
    if rng.random() < 0.35:
        spot = sample_part(rng, size=rng.uniform(0.1, 0.4, 2))
        parts += [replace(spot, center=tuple(rng.normal(0, 0.18, 2))) for _ in range(rng.choice([1, 1, 2, 3, 6]))]
    return parts


def _sample_long_parts(rng: Generator) -> list[Part]:
    """Imitate pens, bottles and spoons, as segments along an axis."""
    length = rng.uniform(1.3, 2.6)
    ends = np.sort([-0.5, 0.5, *rng.uniform(-0.4, 0.4, rng.integers(4))]) * length
    widths = rng.choice([1, 1, 0.8, 0.45], len(ends) - 1)
    return [
        sample_part(rng, size=(width, bottom - top + 0.12), center=(0, (top + bottom) / 2), is_box=rng.random() < 0.75)
        for top, bottom, width in zip(ends, ends[1:], widths / widths.max() / length, strict=False)
    ]


def _sample_box_parts(rng: Generator) -> list[Part]:
    """Imitate books, windows and sweets."""
    aspect = rng.uniform(0.7, 1.4)
    panels = [(*rng.uniform(-0.2, 0.2, 2), *rng.uniform(0.05, 0.6, 2)) for _ in range(rng.integers(5))]
    return [
        sample_part(rng, size=(width * aspect, height / aspect), center=(x * aspect, y / aspect), is_box=True)
        for x, y, width, height in [(0, 0, 1, 1), *panels]
    ]


def _sample_limbed_parts(rng: Generator) -> list[Part]:
    """Imitate birds, fish, people and chairs."""
    aspect = rng.uniform(1.1, 1.8) ** rng.choice([-1, 1])
    torso = sample_part(rng, size=(0.6 * aspect, 0.6 / aspect), is_box=rng.random() < 0.25)
    limbs = []
    for angle in rng.uniform(0, math.tau, rng.integers(2, 6)):
        center = (1.2 * torso.radii[0] * math.cos(angle), 1.2 * torso.radii[1] * math.sin(angle))
        limb = sample_part(rng, size=(rng.uniform(0.3, 0.8), rng.uniform(0.07, 0.32)), center=center, angle=angle)
        limbs.append(replace(limb, colors=torso.colors, texture=torso.texture) if rng.random() < 0.6 else limb)
    return [*limbs[1:], torso, limbs[0]]


def _sample_figure_parts(rng: Generator) -> list[Part]:
    """Imitate people and quadrupeds."""
    length = rng.uniform(0.5, 0.85)
    leg = sample_part(rng, size=(length, rng.uniform(0.1, 0.2)), center=(0, 0.15 + length / 2), angle=1.57)
    head = sample_part(rng, size=rng.uniform(0.22, 0.4, 2), center=(0, -0.62))
    if rng.random() < 0.6:
        torso = sample_part(rng, size=(rng.uniform(0.35, 0.6), 0.75), center=(0, -0.12), is_box=True)
        arm = sample_part(rng, size=(0.6, 0.12))
        arms = [replace(arm, center=(0.3 * sign, -0.15), angle=1.57 - 0.4 * sign) for sign in (-1, 1)]
        return [*(replace(leg, center=(x, leg.center[1])) for x in (-0.11, 0.11)), torso, *arms, head]
    torso = sample_part(rng, size=(rng.uniform(0.7, 1.1), 0.5))
    legs = [replace(leg, center=(x, leg.center[1] - 0.1), colors=torso.colors) for x in (-0.35, -0.22, 0.22, 0.35)]
    return [*legs, torso, replace(head, center=(torso.radii[0], -0.3))]


def _add_details(rng: Generator, parts: list[Part]) -> list[Part]:
    """Add lumps, slats or panes, which make one real object resemble a cluster of small ones."""
    largest = max(parts, key=lambda part: math.prod(part.radii))
    x, y = largest.center
    rx, ry = largest.radii
    detail = sample_part(rng, size=(1, 1), is_box=rng.random() < 0.4)
    detail = replace(detail, colors=largest.colors, texture=largest.texture) if rng.random() < 0.5 else detail
    if rng.random() < 0.35:
        columns, rows = rng.integers(2, 5), rng.integers(1, 4)
        radii = (0.75 * rx / columns, 0.8 * ry / rows)
        grid = [((2 * i + 1) / columns - 1, (2 * j + 1) / rows - 1) for i, j in np.ndindex(columns, rows)]
        return parts + [replace(detail, center=(x + 0.9 * rx * u, y + 0.9 * ry * v), radii=radii) for u, v in grid]
    for u, v in rng.uniform(-0.65, 0.65, (rng.integers(2, 7), 2)):
        radii = tuple(rng.uniform(0.25, 0.75, 2) * math.sqrt(rx * ry))
        parts = [*parts, replace(detail, center=(x + rx * u, y + ry * v), radii=radii, angle=rng.normal())]
    return parts


@dataclass(frozen=True)
class ObjectClass:
    parts: list[Part]
    shape_std: float
    recolor_probability: float  # per instance
    retexture_probability: float  # per part
    gloss: float
    has_instance_details: bool = False

    def sample_instance(self, rng: Generator) -> list[Part]:
        new_color = sample_color(rng) if rng.random() < self.recolor_probability else None
        scale = np.exp(rng.normal(0, self.shape_std, 2))
        parts = []
        for part in self.parts:
            colors = part.colors * rng.uniform(0.88, 1.1) + rng.normal(0, 0.02, 3)
            if new_color is not None and (part.colors is self.parts[0].colors or rng.random() < 0.3):
                colors = colors - colors[0] + new_color
            shift = rng.normal(0, self.shape_std / 4, 2) * (min(part.radii) if len(self.parts) > 1 else 0) * 4
            varied = replace(
                part,
                center=tuple((part.center + shift) * scale),
                radii=(part.radii[0] * scale[0], part.radii[1] * scale[1]),
                angle=part.angle * (1 + rng.normal(0, self.shape_std / 2)),
                harmonics=part.harmonics * (1 + rng.normal(0, 6 * self.shape_std, len(part.harmonics))),
                colors=colors.clip(0, 1).astype(np.float32),
                texture=sample_texture(rng) if rng.random() < self.retexture_probability else part.texture,
            )
            parts.append(varied)
        return _add_details(rng, parts) if self.has_instance_details and rng.random() < 0.85 else parts


def sample_class(rng: Generator, variant: Variant) -> ObjectClass:
    """Return a class. "varied" instances differ as animals do; "detailed" ones may share only their structure."""
    if variant == "detailed":
        base = sample_class(rng, "varied" if rng.random() < 0.4 else "basic")
        if rng.random() < 0.5:
            return replace(base, has_instance_details=True)
        return replace(base, parts=_add_details(rng, base.parts))
    samplers = (_sample_round_parts, _sample_long_parts, _sample_box_parts, _sample_limbed_parts, _sample_figure_parts)
    is_varied = variant == "varied"
    probabilities = [0.17, 0.18, 0.15, 0.2, 0.3] if is_varied else [0.47, 0.17, 0.13, 0.23]
    return ObjectClass(
        parts=samplers[rng.choice(len(probabilities), p=probabilities)](rng),
        shape_std=rng.choice([0.06, 0.12, 0.25] if is_varied else [0.02, 0.06, 0.12, 0.2]),
        recolor_probability=rng.choice([0, 0.5, 1] if is_varied else [0, 0, 0.4, 1]),
        retexture_probability=rng.choice([0, 0.3, 0.8] if is_varied else [0, 0, 0, 0.15, 0.5]),
        gloss=rng.choice([0, 0.15, 0.7]),
    )
