"""The demo's sprites: one vector drawing per noun, rendered in every style."""

import math
from dataclasses import dataclass
from functools import cache

import numpy as np
import torch
import torch.nn.functional as F
from PIL import Image, ImageColor, ImageDraw
from torch import Tensor
from torchvision.transforms.functional import gaussian_blur

from . import DEMO_NOUNS, DEMO_STYLES

SPRITE_SIZE = 48  # width and height in pixels, including the shadow, for an object of medium size
SPRITE_RADIUS = 17  # pixels from that sprite's center to the edge of its drawing
SUPERSAMPLING_FACTOR = 4
CANVAS_SIZE = SPRITE_SIZE * SUPERSAMPLING_FACTOR
INK_COLOR = "#26201c"
BACKGROUND_COLORS = {  # dark ground, bright ground, dark sky, bright sky
    "photo": ("#b08e68", "#e2c9a2", "#b9c7d6", "#e8edf2"),
    "painting": ("#6f9a86", "#a9c9a0", "#6f9fc9", "#b7d3e6"),
    "cartoon": ("#a5e08a", "#d3f5a8", "#7ccdf7", "#b5e8ff"),
    "sketch": ("#d9d1bf", "#e9e2d2", "#f1eee6", "#fdfcf8"),
}

Points = list[tuple[float, float]]


@dataclass(frozen=True)
class Shape:
    color: str
    points: Points  # a polygon in [-1, 1], with y down
    is_flat: bool = False  # drawn without shading or stroke


def _to_points(*coordinates: float) -> Points:
    return list(zip(coordinates[::2], coordinates[1::2], strict=True))


def _trace_arc(x: float, y: float, rx: float, ry: float, start: float = 0, end: float = 360, tilt: float = 0) -> Points:
    """Return 40 points on the ellipse with center (x, y) and radii (rx, ry). Angles are in degrees."""
    angles = np.radians(np.linspace(start, end, 40))
    points = (rx * np.cos(angles) + 1j * ry * np.sin(angles)) * np.exp(1j * math.radians(tilt))
    return [(x + point.real, y + point.imag) for point in points]


def _create_dot(color: str, x: float, y: float, radius: float) -> Shape:
    return Shape(color, _trace_arc(x, y, radius, radius), is_flat=True)


NOUN_SHAPES = {
    "apple": [
        Shape("#6b4423", _to_points(-0.07, -0.4, -0.2, -0.95, -0.04, -0.98, 0.09, -0.4)),
        Shape(
            "#d92b2b",
            _trace_arc(-0.3, 0.14, 0.58, 0.76, 75, 300, -12) + _trace_arc(0.3, 0.14, 0.58, 0.76, 240, 465, 12),
        ),
        Shape("#4caf3f", _trace_arc(0.36, -0.76, 0.34, 0.15, tilt=-25)),
    ],
    "orange": [
        Shape("#ff9417", _trace_arc(0, 0.06, 0.88, 0.86)),
        Shape("#3d8f35", _trace_arc(-0.28, -0.72, 0.3, 0.13, tilt=20), is_flat=True),
        *(_create_dot("#d96e08", x, y, 0.055) for x, y in [(0.45, 0.2), (0.25, 0.5), (0.55, 0.45), (0.02, 0.62)]),
    ],
    "banana": [
        Shape("#6b4423", _to_points(0.52, -0.6, 0.5, -0.95, 0.74, -0.95, 0.8, -0.55)),
        Shape("#ffdc38", _trace_arc(-0.25, -0.2, 1.12, 1.05, -28, 128) + _trace_arc(-0.62, -0.55, 1.15, 0.95, 105, -6)),
        _create_dot("#6b4423", -0.88, 0.5, 0.11),
    ],
    "cat": [
        *(Shape("#8a909c", _to_points(s * 0.85, 0, s * 0.8, -0.92, s * 0.12, -0.45)) for s in (-1, 1)),
        *(Shape("#f5a3b0", _to_points(s * 0.7, -0.3, s * 0.7, -0.7, s * 0.36, -0.45), is_flat=True) for s in (-1, 1)),
        Shape("#a3a9b5", _trace_arc(0, 0.17, 0.92, 0.72)),
        Shape("#ffffff", _trace_arc(0, 0.5, 0.4, 0.27), is_flat=True),
        *(
            _create_dot(color, s * 0.38, 0.03, r)
            for s in (-1, 1)
            for color, r in [("#d6f25c", 0.19), (INK_COLOR, 0.11)]
        ),
        Shape("#e0607a", _to_points(-0.16, 0.28, 0.16, 0.28, 0, 0.5), is_flat=True),
    ],
    "dog": [
        Shape("#d9a05b", _trace_arc(0, 0, 0.7, 0.82)),
        *(Shape("#6e3f1f", _trace_arc(s * 0.7, -0.12, 0.24, 0.56, tilt=-s * 16)) for s in (-1, 1)),
        Shape("#fff3dc", _trace_arc(0, 0.38, 0.4, 0.34), is_flat=True),
        Shape("#ee5f73", _trace_arc(0, 0.73, 0.15, 0.2), is_flat=True),
        *(_create_dot(INK_COLOR, s * 0.27, -0.16, 0.11) for s in (-1, 1)),
        Shape(INK_COLOR, _trace_arc(0, 0.24, 0.19, 0.14), is_flat=True),
    ],
    "bird": [
        *(
            Shape("#c96f1a", _to_points(x, 0.5, x + 0.11, 0.5, x + 0.11, 0.95, x, 0.95), is_flat=True)
            for x in (-0.2, 0.1)
        ),
        Shape("#1f55b5", _to_points(-0.3, 0.4, -1, 0.05, -0.95, -0.3, -0.3, -0.05)),
        Shape("#ffb020", _to_points(0.6, -0.58, 1.02, -0.4, 0.6, -0.22)),
        Shape("#3585ee", _trace_arc(0, 0.14, 0.66, 0.52, -25, 250) + _trace_arc(0.3, -0.42, 0.42, 0.42, 180, 400)),
        Shape("#ffe9c9", _trace_arc(0.24, 0.32, 0.35, 0.22, tilt=-40), is_flat=True),
        Shape("#1f55b5", _trace_arc(-0.2, 0.1, 0.36, 0.2, tilt=-12)),
        _create_dot(INK_COLOR, 0.4, -0.48, 0.1),
    ],
    "cup": [
        Shape("#e6e9f0", _trace_arc(-0.06, 0.66, 0.88, 0.24)),
        Shape("#b14fc4", _trace_arc(0.55, 0, 0.43, 0.4, -110, 110) + _trace_arc(0.55, 0, 0.22, 0.2, 110, -110)),
        Shape("#b14fc4", _trace_arc(-0.1, -0.5, 0.7, 0.25, 180, 360) + _trace_arc(-0.1, 0.1, 0.66, 0.6, 0, 180)),
        Shape("#fbf3ff", _trace_arc(-0.1, -0.5, 0.7, 0.27)),
        Shape("#5a3218", _trace_arc(-0.1, -0.48, 0.54, 0.17), is_flat=True),
    ],
    "car": [
        Shape("#19ad7b", _to_points(-0.72, 0, -0.5, -0.62, 0.28, -0.62, 0.62, 0)),
        Shape("#d9f3ff", _to_points(-0.52, -0.12, -0.4, -0.48, -0.14, -0.48, -0.14, -0.12), is_flat=True),
        Shape("#d9f3ff", _to_points(-0.02, -0.12, -0.02, -0.48, 0.2, -0.48, 0.4, -0.12), is_flat=True),
        Shape("#19ad7b", _trace_arc(-0.76, 0.18, 0.22, 0.28, 90, 270) + _trace_arc(0.72, 0.18, 0.27, 0.28, 270, 450)),
        _create_dot("#ffe45c", 0.83, 0.12, 0.11),
        *(_create_dot(color, x, 0.48, r) for x in (-0.5, 0.5) for color, r in [(INK_COLOR, 0.27), ("#d5d8de", 0.12)]),
    ],
}


def _parse_color(color: str) -> Tensor:
    return torch.tensor(ImageColor.getrgb(color)).view(3, 1, 1) / 255


def _rasterize_polygon(points: Points, stroke_width: float = 0) -> Tensor:
    """Return the coverage [1, CANVAS_SIZE, CANVAS_SIZE] of the polygon, or of its edge if `stroke_width` is set."""
    canvas = Image.new("L", (CANVAS_SIZE, CANVAS_SIZE))
    xy = [
        tuple((SPRITE_SIZE / 2 + value * SPRITE_RADIUS) * SUPERSAMPLING_FACTOR for value in point) for point in points
    ]
    if stroke_width:
        width = round(stroke_width * SUPERSAMPLING_FACTOR)
        ImageDraw.Draw(canvas).line(xy + xy[:2], fill=255, width=width, joint="curve")
    else:
        ImageDraw.Draw(canvas).polygon(xy, fill=255)
    return torch.from_numpy(np.array(canvas))[None] / 255


def _blur_canvas(canvas: Tensor, sigma: float) -> Tensor:
    """Blur a supersampled `canvas`. `sigma` is in sprite pixels."""
    kernel_size = 2 * round(2.5 * sigma * SUPERSAMPLING_FACTOR) + 1
    return gaussian_blur(canvas, [kernel_size] * 2, [sigma * SUPERSAMPLING_FACTOR] * 2)


def _render_layers(shape: Shape, style: str) -> list[tuple[Tensor, Tensor]]:
    """Return the (color, coverage) layers of `shape` in `style`, from back to front."""
    color = _parse_color(shape.color)
    mask = _rasterize_polygon(shape.points)
    if shape.is_flat:
        return [(color.lerp(color.mean(), 0.4) if style == "sketch" else color, mask)]
    height = _blur_canvas(mask, sigma=4)
    gradient_y, gradient_x = torch.gradient(height, dim=(1, 2))
    shading = (gradient_y + 0.7 * gradient_x) * 9 * SUPERSAMPLING_FACTOR  # the light source is at the upper left
    y, x = torch.meshgrid([torch.arange(CANVAS_SIZE) / SUPERSAMPLING_FACTOR] * 2, indexing="ij")
    if style == "photo":
        specular = 0.55 * torch.exp(-(((shading - 0.42) / 0.25) ** 2) - ((height - 0.93) / 0.05) ** 2)
        return [((color * (0.62 + 0.36 * height + 0.24 * shading)).lerp(torch.ones(()), specular), mask)]
    stroke = _rasterize_polygon(shape.points, stroke_width=1.7 if style == "cartoon" else 1.2)
    if style == "painting":
        texture = torch.sin(0.9 * (x - 0.5 * y) + 2 * torch.sin(0.35 * y))
        fill = color * (0.95 + 0.07 * texture) + 0.2 * shading * _parse_color("#ffe070")
        return [(fill, _blur_canvas(mask, sigma=0.5)), (0.55 * color, 0.7 * _blur_canvas(stroke, sigma=0.4))]
    if style == "cartoon":
        return [(color * torch.where(shading < -0.55, 0.84, 1.04), mask), (_parse_color(INK_COLOR), stroke)]
    hatching = (0.5 + 0.5 * torch.sin(1.3 * (x + y))) * (0.35 - 0.5 * shading).clamp(0, 1)
    return [(_parse_color("#f8f4ea").lerp(color, 0.3 + 0.4 * hatching), mask), (_parse_color("#45413f"), stroke)]


def _render_noun(noun: str, style: str) -> Tensor:
    layers = [layer for shape in NOUN_SHAPES[noun] for layer in _render_layers(shape, style)]
    if style in ("photo", "painting"):
        silhouette = _blur_canvas(torch.stack([coverage for _, coverage in layers]).amax(0), sigma=1.6)
        shadow = silhouette.roll(shifts=(2 * SUPERSAMPLING_FACTOR, SUPERSAMPLING_FACTOR), dims=(1, 2))
        layers.insert(0, (_parse_color("#20140c"), 0.42 * shadow))
    rgba = torch.zeros(4, CANVAS_SIZE, CANVAS_SIZE)
    for color, coverage in layers:
        rgba = rgba.lerp(F.pad(color.clamp(0, 1).expand(3, *rgba.shape[1:]), (0, 0, 0, 0, 0, 1), value=1), coverage)
    return F.avg_pool2d(_blur_canvas(rgba, sigma=0.3), 2)  # low-pass filtered at 2x resolution, for resampling


@cache
def render_sprite_atlas(style: int) -> Tensor:
    """Return every noun as premultiplied RGBA in [0, 1], with shape [class, 4, 2 * SPRITE_SIZE, 2 * SPRITE_SIZE]."""
    return torch.stack([_render_noun(noun, DEMO_STYLES[style]) for noun in DEMO_NOUNS])


def render_sprites(style: int, class_ids: Tensor, offsets: Tensor, radii: Tensor, size: int) -> Tensor:
    """Return sprites [K, 4, size, size], scaled to `radii` [K] and shifted from the center by xy `offsets` [K, 2]."""
    pixels = torch.arange(size) + 0.5 - size / 2
    grid = torch.stack(torch.meshgrid(pixels, pixels, indexing="xy"), dim=-1) - offsets[:, None, None]
    half_sizes = (radii * SPRITE_SIZE / SPRITE_RADIUS / 2)[:, None, None, None]
    return F.grid_sample(render_sprite_atlas(style)[class_ids], grid / half_sizes, align_corners=False)


def render_background(style: int, sky_mask: Tensor, brightness: Tensor) -> Tensor:
    """Return the empty scene [3, H, W]. `sky_mask` and `brightness` are [H, W] in [0, 1]."""
    dark_ground, bright_ground, dark_sky, bright_sky = map(_parse_color, BACKGROUND_COLORS[DEMO_STYLES[style]])
    return dark_ground.lerp(bright_ground, brightness).lerp(dark_sky.lerp(bright_sky, brightness), sky_mask)
