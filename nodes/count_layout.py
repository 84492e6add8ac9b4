"""Count Layout: a box for each object of a prompt, in the form that ComfyUI's layout prompt nodes take."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from comfy_api.latest import io
from PIL import Image, ImageDraw, ImageFont
from torch import Tensor

from ..core.editing import LAYOUTS
from ..core.editing.box_layout import MAX_BOX_ASPECT_RATIO, MAX_TOP_MARGIN, compute_box_layout, create_allowed_mask
from ..core.editing.compositing import LayoutConfig
from ..core.editing.patch import PixelBox, scale_array
from ..core.image_io.tensors import Array
from ..core.prompts.descriptions import describe_object
from ..core.validation import MIN_RESOLUTION, validate_range
from ..core.visualization import NOUN_COLORS
from . import io_types
from .bounding_boxes import BoundingBoxes, create_bounding_box, create_layout_element, parse_bounding_boxes
from .ui import create_node_output

MAX_LAYOUT_RESOLUTION = 4096
PREVIEW_SIZE = 640  # the longer dimension, in pixels
PREVIEW_GRAY_LEVELS = 170, 240  # outside and inside the allowed region
PREVIEW_FONT_SIZE = 16


class CountLayout(io.ComfyNode):
    @classmethod
    def define_schema(cls) -> io.Schema:
        size_tooltip = "A box's maximum length, as a fraction of the image's shorter edge. 0 is automatic."
        region_tooltip = "Where the boxes go: a mask, or boxes in the image's pixels. Without it, anywhere."
        margin_tooltip = "The fraction of the height that stays free at the top, as for objects on a table."
        ratio_tooltip = "A box's width over its height: about 0.4 for bottles, and 2 for cars."
        dimensions = [
            io.Int.Input(
                name, default=1024, min=MIN_RESOLUTION, max=MAX_LAYOUT_RESOLUTION, step=16, tooltip="Of the image."
            )
            for name in ("width", "height")
        ]
        return io_types.create_schema(
            node_id="CountLayout",
            display_name="Count Layout",
            description="Gives a box for each object of a prompt, for MOSS-Image, FLUX 3 and Ideogram layout prompts.",
            search_aliases=["layout prompt", "bounding boxes", "N boxes", "MOSS", "FLUX 3", "Ideogram"],
            inputs=[
                io_types.CountPromptType.Input("prompt", tooltip="From Count Prompt."),
                *dimensions,
                io.Combo.Input("layout", options=list(LAYOUTS), tooltip="How the boxes are positioned."),
                io.Float.Input("size", default=0.0, min=0.0, max=1.0, step=0.01, tooltip=size_tooltip),
                io_types.create_seed_input("Varies the positions of an irregular layout."),
            ],
            optional=[
                io.MultiType.Input("region", [io.Mask, io.BoundingBox], tooltip=region_tooltip),
                io.Float.Input(
                    "top_margin", default=0.0, min=0.0, max=MAX_TOP_MARGIN, step=0.01, tooltip=margin_tooltip
                ),
                io.Float.Input(
                    "aspect_ratio",
                    default=1.0,
                    min=1 / MAX_BOX_ASPECT_RATIO,
                    max=MAX_BOX_ASPECT_RATIO,
                    step=0.025,
                    round=0.001,
                    tooltip=ratio_tooltip,
                ),
            ],
            outputs=[
                io.Array.Output("elements", tooltip="For `element` of a layout prompt node, grouped by noun."),
                io_types.BoundingBoxType.Output("bboxes", tooltip="The same in pixels, for Create Bounding Boxes."),
            ],
            is_output_node=True,  # so that it can run alone, to show the layout before any model loads
        )

    @classmethod
    def execute(
        cls,
        prompt: io_types.CountPrompt,
        width: int,
        height: int,
        layout: str,
        size: float,
        seed: int,
        region: Any = None,
        top_margin: float = 0.0,
        aspect_ratio: float = 1.0,
    ) -> io.NodeOutput:
        for name, value in ("`width`", width), ("`height`", height):  # ComfyUI does not check a linked value
            validate_range(name, value, MIN_RESOLUTION, MAX_LAYOUT_RESOLUTION)
        parsed = prompt.prompt
        region_mask = None if region is None else _to_region_mask(region, width, height)
        config = LayoutConfig(layout=layout, size=size, region=region_mask)
        noun_boxes = compute_box_layout(
            parsed.counts, width, height, config, aspect_ratio=aspect_ratio, top_margin=top_margin, seed=seed
        )
        descriptions = [describe_object(parsed, index) for index in range(len(parsed.targets))]

        elements = []
        bboxes = []
        for boxes, subject, description in zip(noun_boxes, parsed.subjects, descriptions, strict=True):
            for x0, y0, x1, y1 in boxes:
                elements.append(create_layout_element((x0, y0, x1, y1), width, height, description))
                bbox = create_bounding_box((x0, y0, x1 - x0, y1 - y0), score=1.0, label=subject)
                bboxes.append(bbox | {"metadata": {"type": "obj", "text": "", "desc": description, "palette": []}})
        preview = _draw_preview(noun_boxes, create_allowed_mask(width, height, region_mask, top_margin))
        return create_node_output(
            elements,
            BoundingBoxes([bboxes]),
            messages=[(_format_summary(noun_boxes, descriptions), None)],
            previews=[io_types.to_comfy_image(preview)],
        )


def _to_region_mask(region: Any, width: int, height: int) -> Array:
    """Return a mask [height, width] from the first image of a MASK or of a BOUNDING_BOX."""
    if isinstance(region, Tensor):
        first_mask = region.reshape(-1, *region.shape[-2:])[:1]
        return io_types.get_image_mask(first_mask, (height, width)).numpy()
    mask = np.zeros((height, width), np.float32)
    for x0, y0, x1, y1 in parse_bounding_boxes(region)[0].boxes.clamp(min=0).round().long().tolist():
        mask[y0:y1, x0:x1] = 1
    return mask


def _format_summary(noun_boxes: Sequence[Sequence[PixelBox]], descriptions: Sequence[str]) -> str:
    lines = []
    last_number = 0
    for boxes, description in zip(noun_boxes, descriptions, strict=True):
        if boxes:
            numbers = f"Boxes {last_number + 1} to " if len(boxes) > 1 else "Box "
            last_number += len(boxes)
            x0, y0, x1, y1 = boxes[0]
            lines.append(f"{numbers}{last_number}: {description}, {x1 - x0} x {y1 - y0} pixels.")
    return "\n".join(lines) or "No boxes, because the count is 0."


def _draw_preview(noun_boxes: Sequence[Sequence[PixelBox]], allowed_mask: Array) -> Image.Image:
    """Draw each noun's boxes in one color, numbered as the layout prompt nodes number them."""
    scale = PREVIEW_SIZE / max(allowed_mask.shape)
    outside_level, inside_level = PREVIEW_GRAY_LEVELS
    levels = np.where(scale_array(allowed_mask, scale) > 0.5, inside_level, outside_level)
    preview = Image.fromarray(levels.astype(np.uint8)).convert("RGB")
    draw = ImageDraw.Draw(preview)
    font = ImageFont.load_default(PREVIEW_FONT_SIZE)
    indexed_boxes = [(noun_index, box) for noun_index, boxes in enumerate(noun_boxes) for box in boxes]
    for number, (noun_index, box) in enumerate(indexed_boxes, start=1):
        x0, y0, x1, y1 = (scale * coordinate for coordinate in box)
        draw.rectangle((x0, y0, x1, y1), fill=NOUN_COLORS[noun_index % len(NOUN_COLORS)])
        draw.text(((x0 + x1) / 2, (y0 + y1) / 2), str(number), "white", font, anchor="mm")
    return preview
