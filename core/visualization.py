"""Draws counts and results: numbered boxes, heat maps, before-and-after comparisons and charts."""

import io
import math
import textwrap
from collections.abc import Mapping, Sequence
from itertools import pairwise

import torch
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor
from torchvision.ops import clip_boxes_to_image

from ..counters.boxes import compute_box_heatmap
from ..counters.types import CountResult, CountStatus, ImageCounts
from .image_io.tensors import resize_image, to_array, to_pil, to_rgb, to_tensor
from .reporting import format_counts, format_headline, format_measured_counts
from .results import Attempt, PipelineResult, ProgressEvent

PANEL_SIZE = 448  # this and the next two are in pixels
THUMBNAIL_SIZE = 106
GRID_GAP = 8
HEAT_MAP_STRIDE = 4  # the map is smooth, so it is computed at a lower resolution
TEXT_COLOR = "#222222"
NOUN_COLORS = ("#0b62d6", "#c2187b", "#0a7d4f", "#8a4b00")
AMBIGUOUS_COLOR = "#ffc400"
STATUS_COLORS = {CountStatus.VERIFIED: "#17803d", CountStatus.UNVERIFIED: "#9a6700", CountStatus.FAILED: "#c62828"}


def draw_numbered_boxes(image: Tensor, counts: ImageCounts | None, size: int = 0) -> Image.Image:
    """Draw each noun's boxes in one color, numbered across all nouns, and the doubted regions dashed, with a "?".

    A nonzero `size` sets the longer dimension.
    """
    canvas = to_pil(image)
    scale = size / max(canvas.size) if size else 1
    canvas = canvas.resize((round(canvas.width * scale), round(canvas.height * scale)), Image.Resampling.LANCZOS)
    line_width = max(1, round(max(canvas.size) / 300))
    draw = ImageDraw.Draw(canvas)
    results = counts.results if counts else ()
    instance_id = 0
    for noun_index, result in enumerate(results):
        color = NOUN_COLORS[noun_index % len(NOUN_COLORS)]
        for box in (result.detections.boxes * scale).tolist():
            instance_id += 1
            draw.rectangle(box, outline=color, width=line_width)
            origin = max(box[0], 0) + line_width, max(box[1], 0)
            _draw_tag(draw, origin, str(instance_id), line_width, color="white", background_color=color)
    for result in results:
        # The margin keeps a doubted region visible around a counted box.
        margins = 2 * line_width * torch.tensor([-1, -1, 1, 1])
        boxes = clip_boxes_to_image(result.ambiguous_boxes * scale + margins, (canvas.height - 1, canvas.width - 1))
        for box in boxes.tolist():
            _draw_dashed_box(draw, box, line_width)
            origin = max(box[2] - 4 * line_width, 0), max(box[3] - 5 * line_width - 5, 0)
            _draw_tag(draw, origin, "?", line_width, color="black", background_color=AMBIGUOUS_COLOR)
    return canvas


def _draw_tag(
    draw: ImageDraw.ImageDraw,
    origin: tuple[float, float],
    text: str,
    line_width: int,
    *,
    color: str,
    background_color: str,
) -> None:
    font = ImageFont.load_default(5 + 4 * line_width)
    left, top, right, bottom = draw.textbbox(origin, text, font)
    draw.rectangle((left - line_width, top - 2 * line_width, right + line_width, bottom + line_width), background_color)
    draw.text(origin, text, color, font)


def _draw_dashed_box(draw: ImageDraw.ImageDraw, box: Sequence[float], line_width: int) -> None:
    """Draw alternating AMBIGUOUS_COLOR and black dashes, which show on any background."""
    x0, y0, x1, y1 = box
    for start, end in pairwise([(x0, y0), (x1, y0), (x1, y1), (x0, y1), (x0, y0)]):
        dash_count = max(1, round(math.dist(start, end) / (4 * line_width)))
        points = torch.tensor(start).lerp(torch.tensor(end), torch.linspace(0, 1, dash_count + 1)[:, None]).tolist()
        for index, (first, second) in enumerate(pairwise(points)):
            draw.line([*first, *second], "black" if index % 2 else AMBIGUOUS_COLOR, line_width)


def draw_heat_map(image: Tensor, counts: ImageCounts) -> Tensor:
    """Overlay CLIP-Count's density, or else the boxes' scores, on the dimmed `image` [1, 3, H, W]."""
    size = image.shape[-2], image.shape[-1]
    map_height, map_width = (math.ceil(length / HEAT_MAP_STRIDE) for length in size)

    def compute_heat(result: CountResult) -> Tensor:
        if result.density_map is not None:
            return result.density_map / result.density_map.max()
        detections = result.detections
        return compute_box_heatmap(detections.boxes / HEAT_MAP_STRIDE, detections.scores, map_height, map_width)

    heat = torch.stack([compute_heat(result) for result in counts.results]).amax(0).clamp(0, 1)[None, None]
    colors = (3 * heat - torch.arange(3).view(3, 1, 1)).clamp(0, 1)
    alpha = 0.8 * heat.sqrt()
    dimmed = image.cpu().mean(1, keepdim=True) * resize_image(0.45 * (1 - alpha), size, antialias=False)
    return resize_image(colors * alpha, size, antialias=False) + dimmed


def draw_caption(
    text: str, width: int, font_size: int = 18, color: str = TEXT_COLOR, background_color: str = "white"
) -> Image.Image:
    """Return `text`, wrapped to `width` pixels."""
    lines = textwrap.wrap(text, max(1, int(width / (0.54 * font_size)))) or [""]
    caption = Image.new("RGB", (width, round(font_size * (1.3 * len(lines) + 0.6))), background_color)
    origin = font_size // 2, font_size // 3
    ImageDraw.Draw(caption).multiline_text(origin, "\n".join(lines), color, ImageFont.load_default(font_size))
    return caption


def draw_grid(rows: Sequence[Sequence[Image.Image]], gap: int = GRID_GAP) -> Image.Image:
    """Tile `rows` on white, aligned to the top left."""
    heights = [max(tile.height for tile in row) + gap for row in rows]
    width = max(sum(tile.width + gap for tile in row) for row in rows)
    grid = Image.new("RGB", (width - gap, sum(heights) - gap), "white")
    for row_index, row in enumerate(rows):
        left = 0
        for tile in row:
            grid.paste(tile, (left, sum(heights[:row_index])))
            left += tile.width + gap
    return grid


def add_caption(image: Image.Image, text: str, font_size: int = 18, color: str = TEXT_COLOR) -> Image.Image:
    return draw_grid([[image], [draw_caption(text, image.width, font_size, color)]], gap=0)


def draw_banner(text: str, status: CountStatus) -> Image.Image:
    """Return `text` on the color of `status`, as wide as two panels."""
    width = 2 * PANEL_SIZE + GRID_GAP
    return draw_caption(text, width, font_size=24, color="white", background_color=STATUS_COLORS[status])


def draw_chart(
    series: Mapping[str, tuple[Sequence[float], Sequence[float]]],
    *,
    x_label: str,
    y_label: str,
    size: tuple[int, int],
    target_lines: Sequence[float] = (),
    top_axis: tuple[str, Mapping[int, str]] | None = None,
) -> Image.Image:
    """Plot the x and y values of each labeled series, at `size` (width, height) in pixels.

    Args:
        target_lines: The y values to mark with dashed lines.
        top_axis: A title, and the label of each x value at which a section begins.
    """
    from matplotlib.figure import Figure

    figure = Figure(figsize=(size[0] / 100, size[1] / 100), dpi=100, layout="constrained")
    axes = figure.subplots()
    for label, (xs, ys) in series.items():
        axes.plot(xs, ys, marker="o", markersize=3, clip_on=False, zorder=3, label=label.replace("$", r"\$"))
    for y in target_lines:
        axes.axhline(y, color="grey", linestyle="--", linewidth=1)
    if top_axis:
        title, labels = top_axis
        axes.secondary_xaxis("top", xlabel=title).set_xticks(list(labels), list(labels.values()))
        axes.vlines(list(labels), 0, 1, "lightgrey", linewidth=1, transform=axes.get_xaxis_transform())
    axes.set(xlabel=x_label, ylabel=y_label, ylim=(0, None))
    axes.locator_params(integer=True)
    axes.legend(frameon=False)
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    return Image.open(buffer).convert("RGB")


def draw_comparison(result: PipelineResult) -> Image.Image:
    """Draw the headline over the baseline and the result, in sRGB."""
    banner = draw_banner(format_headline(result.best.counts, result.best.quality), result.status)
    if result.events:
        panels = [_draw_search_panel(result.baseline, "Baseline"), _draw_search_panel(result.best, "Result")]
        return draw_grid([[banner], panels, _draw_search_history(result)])

    def draw_panel(attempt: Attempt, caption: str, counts: ImageCounts | None) -> Image.Image:
        image = to_rgb(attempt.image[0].movedim(0, -1))
        if result.source_image:
            image = to_tensor(result.source_image.to_srgb(to_array(image)))
        text = f"{caption}: {format_measured_counts(counts)}" if counts else caption
        return add_caption(draw_numbered_boxes(image, counts, PANEL_SIZE), text)

    if result.baseline.strategy == "collage":
        baseline_panel = draw_panel(result.baseline, "Collage", counts=None)
    else:
        baseline_panel = draw_panel(result.baseline, "Before", result.baseline.counts)
    return draw_grid([[banner], [baseline_panel, draw_panel(result.best, "Result", result.best.counts)]])


def _draw_search_panel(attempt: Attempt, caption: str) -> Image.Image:
    panel = draw_numbered_boxes(attempt.image, attempt.counts, PANEL_SIZE)
    return add_caption(panel, f"{caption}: {format_counts(attempt.counts.counts)}")


def _draw_search_history(result: PipelineResult) -> list[Image.Image]:
    """Return a chart of a token search's counts, and then the thumbnails of its events."""
    request = result.best.counts.request
    passes = [event.used_budget for event in result.events]
    series = {noun: (passes, [event.counts[i] for event in result.events]) for i, noun in enumerate(request.nouns)}
    size = PANEL_SIZE, 170
    tiles = [draw_chart(series, x_label="passes", y_label="count", size=size, target_lines=request.target_counts)]
    for event in result.events:
        if event.image is not None:
            thumbnail = to_pil(event.image)
            thumbnail.thumbnail((THUMBNAIL_SIZE, THUMBNAIL_SIZE))
            tiles.append(add_caption(thumbnail, f"{event.stage}: {format_counts(event.counts)}", font_size=13))
    return tiles


def draw_training_chart(events: Sequence[ProgressEvent]) -> Image.Image:
    """Plot the counting loss, |count - target count|, of every render: a series per stage, a section per token."""
    series: dict[str, tuple[list[int], list[int]]] = {}
    first_renders: dict[tuple[int, ...], int] = {}
    for render_number, event in enumerate(events, start=1):
        render_numbers, losses = series.setdefault(event.stage, ([], []))
        render_numbers.append(render_number)
        losses.append(sum(abs(count - target) for count, target in zip(event.counts, event.target_counts, strict=True)))
        first_renders.setdefault(event.target_counts, render_number)
    top_axis = "token for", {number: format_counts(targets) for targets, number in first_renders.items()}
    return draw_chart(series, x_label="render", y_label="loss (objects off)", size=(768, 384), top_axis=top_axis)
