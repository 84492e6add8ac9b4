"""Renders scenes of procedural objects, with lighting, shadows and instance masks. Positions are complex numbers."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import cv2
import numpy as np
from numpy.random import Generator

from . import objects
from .objects import Array, ObjectClass, Part, Variant, sample_color, sample_texture

Pose = tuple[complex, float]  # the center in units of the object size, and the angle
SHADOW_MARGIN = 12  # pixels around an object


@dataclass(frozen=True)
class Scene:
    image: Array  # uint8 [size, size, 3]
    instance_map: Array  # int16 [size, size]: the index of the object visible at a pixel, or -1
    class_ids: list[int]  # by object
    areas: list[int]  # by object, including occluded pixels


def _sample_grid_poses(rng: Generator, extent: float, width: float, height: float) -> list[Pose]:
    step_x, step_y = width * rng.uniform(0.85, 1.45), height * rng.uniform(0.6, 1.4)
    columns, rows = (max(1, round(extent / step * rng.uniform(0.6, 1.25))) for step in (step_x, step_y))
    stagger = rng.choice([0, 0, 0.5])
    shear = rng.normal(0, 0.1)
    jitter = rng.choice([0.005, 0.03, 0.08])
    angle = rng.choice([0, 0, 0.1, 0.6]) * rng.normal()
    angle_per_column = rng.choice([0, 0, 0.04])
    gap_probability = rng.choice([0, 0, 0.15])
    poses = []
    for row, column in np.ndindex(rows, columns):
        x, y = column - (columns - 1) / 2 + stagger * (row % 2), row - (rows - 1) / 2
        center = complex((x + shear * y + rng.normal(0, jitter)) * step_x, (y + rng.normal(0, jitter)) * step_y)
        if rng.random() >= gap_probability:
            poses.append((center * np.exp(1j * angle), angle - angle_per_column * x + rng.normal(0, jitter)))
    return poses


def _sample_ring_poses(rng: Generator, extent: float, width: float, height: float) -> list[Pose]:
    radius = extent * rng.uniform(0.25, 0.42)
    count = max(3, int(math.tau * radius / width / rng.uniform(0.85, 1.6)))
    is_radial = rng.random() < 0.6
    aspect = rng.uniform(0.75, 1)
    angles = np.arange(count) / count * 2 * math.pi + rng.random()
    return [(radius * complex(math.cos(a), aspect * math.sin(a)), a + math.pi / 2 if is_radial else 0) for a in angles]


def _sample_scattered_poses(rng: Generator, extent: float, width: float, height: float) -> list[Pose]:
    """Return independent poses, or a cluster in which every object touches an earlier one."""
    is_cluster = rng.random() < 0.55
    angle_std = rng.choice([0.05, 0.3, 3])
    spacing = rng.uniform(0.6, 1.05) if is_cluster else rng.uniform(0.8, 1.3)
    size = np.array([width, height]) if angle_std < 1 else np.full(2, (width + height) / 2)
    count = math.ceil(extent**2 * rng.uniform(0.1, 1.2 if is_cluster else 0.6))
    centers = np.zeros((0, 2))
    for _ in range(20 * count):
        center = rng.uniform(-extent / 2, extent / 2, 2)
        if is_cluster and len(centers) and rng.random() < 0.95:
            angle = rng.uniform(0, math.tau)
            center = rng.choice(centers) + size * spacing * rng.uniform(1, 1.15) * [np.cos(angle), np.sin(angle)]
        is_free = (np.linalg.norm((centers - center) / size, axis=1) >= spacing).all()
        if is_free and len(centers) < count and np.abs(center).max() < extent / 2 + 0.2:
            centers = np.vstack([centers, center])
    return [(complex(*center), rng.normal(0, angle_std)) for center in centers]


class Canvas:
    def __init__(self, rng: Generator, size: int) -> None:
        self.rng = rng
        color = sample_color(rng) if rng.random() < 0.8 else np.full(3, rng.uniform(0.85, 1), np.float32)
        background = color + rng.choice([0.02, 0.1, 0.3, 0.8]) * sample_texture(rng, size) * (sample_color(rng) - color)
        self.image = objects.sample_photo_crop(rng, size) if rng.random() < 0.2 else background.astype(np.float32)
        self.instance_map = np.full((size, size), -1, np.int16)
        light = np.array([rng.normal(0, 0.5), rng.normal(-0.4, 0.4), 1])
        self.light = (light / np.linalg.norm(light)).astype(np.float32)
        self.shadow_opacity = rng.choice([0, 0.3, 0.6])
        self.ambient = rng.uniform(0.25, 0.85)

    def _compute_shading(self, part: Part, mask: Array, gloss: float) -> tuple[Array, Array]:
        """Return the diffuse and specular terms of a dome over the uint8 `mask`."""
        distance = cv2.distanceTransform((mask > 127).astype(np.uint8), cv2.DIST_L2, 3)
        height = part.relief * np.sqrt(distance * (2 * distance.max() - distance))
        dy, dx = np.gradient(cv2.GaussianBlur(height, (0, 0), 1 + distance.max() / 12))
        cosine = ((self.light[2] - dx * self.light[0] - dy * self.light[1]) / np.sqrt(1 + dx**2 + dy**2)).clip(0, 1)
        return self.ambient + 1.1 * (1 - self.ambient) * cosine, gloss * abs(part.relief) * np.exp(60 * (cosine - 1))

    def draw_object(self, parts: Sequence[Part], center: complex, scale: complex, gloss: float, index: int = -1) -> int:
        """Draw `parts`, and return their unoccluded area. The modulus of `scale` is the size; its phase, the angle."""
        linear = np.array([[scale.real, -scale.imag], [scale.imag, scale.real]]) * [self.rng.choice([1, 1, 1, -1]), 1]
        polygons = [part.compute_polygon() @ linear.T + [center.real, center.imag] for part in parts]
        origin = np.floor(np.vstack(polygons).min(0)).astype(int) - SHADOW_MARGIN
        end = np.ceil(np.vstack(polygons).max(0)).astype(int) + SHADOW_MARGIN
        width, height = end - origin
        sprite = np.zeros((height, width, 3), np.float32)
        coverage = np.zeros((height, width), np.float32)
        for part, polygon in zip(parts, polygons, strict=True):
            mask = np.zeros((height, width), np.uint8)
            cv2.fillPoly(mask, [(16 * (polygon - origin)).astype(np.int32)], (255,), cv2.LINE_AA, shift=4)
            warp = linear * 2.4 * max(part.radii) / len(part.texture)
            offset = polygon.mean(0) - origin - warp @ (len(part.texture) * self.rng.normal(0.5, 0.03, 2))
            texture = cv2.warpAffine(part.texture, np.c_[warp, offset], (width, height), borderMode=cv2.BORDER_REFLECT)
            diffuse, specular = self._compute_shading(part, mask, gloss)
            albedo = part.colors[0] + np.atleast_3d(texture) * (part.colors[1] - part.colors[0])
            alpha = mask.astype(np.float32) / 255
            sprite += alpha[..., None] * (albedo * diffuse[..., None] + specular[..., None] - sprite)
            coverage += alpha * (1 - coverage)
        shadow_shift = tuple(np.round(-6 * self.light[1::-1]).astype(int))
        shadow = self.shadow_opacity * cv2.GaussianBlur(np.roll(coverage, shadow_shift, axis=(0, 1)), (0, 0), 3)
        (x0, y0), (x1, y1) = np.clip([origin, end], 0, len(self.image))
        if x1 > x0 and y1 > y0:
            crop = np.s_[y0 - origin[1] : y1 - origin[1], x0 - origin[0] : x1 - origin[0]]
            transmittance = (1 - shadow[crop]) * (1 - coverage[crop])
            self.image[y0:y1, x0:x1] = self.image[y0:y1, x0:x1] * transmittance[..., None] + sprite[crop]
            self.instance_map[y0:y1, x0:x1][coverage[crop] > 0.5] = index
        return int((coverage > 0.5).sum())


def _degrade_image(rng: Generator, image: Array) -> Array:
    """Return `image` as uint8 with blur, noise, JPEG artifacts, and sometimes a watermark."""
    size = len(image)
    if rng.random() < 0.2:
        text_mask = np.zeros((size, size, 1), np.uint8)
        text = "".join(rng.choice(list("abcdeghkmoprst"), 9))
        position = (int(rng.integers(size // 2)), int(rng.integers(size)))
        cv2.putText(text_mask, text, position, 0, rng.uniform(0.5, 2), color=(255,), thickness=int(rng.integers(1, 4)))
        image = image + rng.uniform(0.2, 0.8) * text_mask / 255 * (rng.choice([0.0, 1.0]) - image)
    ramp = np.linspace(1, 0, size, dtype=np.float32)[:, None, None]
    if rng.random() < 0.25:  # shallow depth of field
        image = image + ramp * (cv2.GaussianBlur(image, (0, 0), rng.uniform(1, 4)) - image)
    image = cv2.GaussianBlur(image * (1 + rng.normal(0, 0.2) * (ramp - 0.5)), (0, 0), rng.choice([0.3, 0.6, 1, 2]))
    image = (image + rng.uniform(0, 0.02) * rng.standard_normal(image.shape, np.float32)).clip(0, 1)
    _, jpeg = cv2.imencode(
        ".jpg", (255 * image).astype(np.uint8), [cv2.IMWRITE_JPEG_QUALITY, int(rng.integers(50, 96))]
    )
    return np.asarray(cv2.imdecode(jpeg, cv2.IMREAD_COLOR))


def sample_scene(rng: Generator, classes: list[ObjectClass], size: int, object_size: float, variant: Variant) -> Scene:
    """Return a scene mainly of `classes[0]`. Sizes are in pixels. A "varied" scene is sparser, with more scales."""
    canvas = Canvas(rng, size)
    image_center = complex(size, size) / 2
    for _ in range(rng.choice([0, 0, 1, 1, 3])):  # a tray, a table or a wall
        surface = objects.sample_part(rng, size=rng.uniform(0.5, 1.1, 2).tolist(), is_box=rng.random() < 0.7)
        surface = replace(surface, relief=0.03, colors=(classes[0].parts[0] if rng.random() < 0.15 else surface).colors)
        center = image_center + complex(*rng.normal(0, size / 6, 2))
        canvas.draw_object([surface], center, scale=size * np.exp(1j * rng.normal(0, 0.2)), gloss=0)
    for _ in range(rng.choice([0, 0, 2, 6])):  # clutter
        scale = object_size * rng.uniform(0.2, 1.3) * np.exp(1j * rng.uniform(0, math.tau))
        canvas.draw_object(
            objects.sample_class(rng, "basic").parts, complex(*rng.uniform(0, size, 2)), scale, gloss=0.2
        )

    width, height = np.ptp(np.vstack([part.compute_polygon() for part in classes[0].parts]), axis=0)
    rotation = 1j if rng.random() < 0.2 else 1
    # A sampler returns poses around 0 in a square of `extent`, for objects of `width` and `height`.
    samplers = (_sample_grid_poses, _sample_ring_poses, _sample_scattered_poses)
    poses = samplers[rng.choice(3, p=[0.36, 0.07, 0.57])](rng, extent=size / object_size, width=width, height=height)
    poses = [(center * rotation, angle + np.angle(rotation)) for center, angle in poses]
    perspective = rng.choice([0, 0, rng.uniform(0.2, 0.9)])
    scale_std = rng.choice([0.01, 0.05, 0.12, 0.3], p=[0.3, 0.35, 0.2, 0.15])
    distractor_probability = rng.uniform(0.1, 0.5)
    origin = image_center + complex(*rng.normal(0, size / 16, 2))
    if variant == "varied":
        scale_std = rng.choice([0.05, 0.15, 0.3, 0.45])
        keep_probability = rng.choice([1, 1, 0.4, 6 / max(len(poses), 6)])
        poses = [pose for pose in poses if rng.random() < keep_probability]
    if variant == "detailed":  # without more spacing, the boundaries between instances are ambiguous
        scale_std = min(scale_std, 0.12)
        poses = [(1.2 * center, angle) for center, angle in poses]
    class_ids = []
    areas = []
    for index, (center, angle) in enumerate(sorted(poses, key=lambda pose: pose[0].imag)):
        zoom = math.exp(perspective * center.imag * object_size / size)
        class_id = int(rng.integers(1, len(classes))) if rng.random() < distractor_probability and classes[1:] else 0
        scale = object_size * zoom * math.exp(rng.normal(-scale_std / 2, scale_std)) * np.exp(1j * angle)
        position = origin + object_size * complex(center.real * zoom, center.imag * math.sqrt(zoom))
        parts = classes[class_id].sample_instance(rng)
        areas.append(canvas.draw_object(parts, position, scale, classes[class_id].gloss, index))
        class_ids.append(class_id)
    return Scene(_degrade_image(rng, canvas.image), canvas.instance_map, class_ids, areas)
