"""Widens an image that has no room for a copy."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch

from ...counters.types import ImageCounts
from ..editing.fill import fill_region
from ..editing.patch import Patch, get_image_box, merge_masks, pad_columns
from ..editing.planner import Edit, EditPlanner, NoRoomError
from ..editing.scene import Instance
from .edit_context import EditContext
from .edit_selection import check_resampled_edits
from .inpainting import InpaintedEdit, InpaintPrompts, apply_edits, resample_edits

WIDTH_PER_COPY = 1.15  # in object widths
WIDTH_MULTIPLE = 16  # pixels, so that a VAE need not crop the result
SEAM_FRACTION = 0.005  # of the width is filled again, since an image's outermost columns often have another color
MIN_BORDER_DISTANCE = 3  # pixels; an object that is nearer is truncated, and a margin would show its cut


@dataclass(frozen=True)
class ExtendedScene:
    planner: EditPlanner  # for the image with its margins
    margins: tuple[int, int] = (0, 0)  # left and right, in pixels
    changes: Sequence[InpaintedEdit] = ()  # that filled the margins

    def translate_counts(self, counts: ImageCounts) -> ImageCounts:
        """Return the `counts` of the original in the coordinates of the extended image."""
        offset = torch.tensor([self.margins[0], 0] * 2)
        return replace(counts, results=[result.map_boxes(lambda boxes: boxes + offset) for result in counts.results])


def extend_scene(
    planner: EditPlanner, counts: ImageCounts, prompts: InpaintPrompts, context: EditContext
) -> ExtendedScene:
    """Add a margin for the missing objects, which is filled, resampled and checked as the hole of an erasure is."""
    context.report_stage("Extending")
    left, right = margins = _choose_margins(planner, counts)
    height, width = planner.image.shape[:2]
    padded = planner.with_image(pad_columns(planner.image, margins), margins)
    margin = Patch(np.ones((height, left + right)), x=0 if left else width)
    object_masks = padded.get_masks_after(edits=())
    box = get_image_box(padded.image)
    alpha = margin.dilate_mask(SEAM_FRACTION * width, feather=1 + SEAM_FRACTION * width).to_array(box)
    hole = Patch(alpha * (1 - merge_masks(object_masks, box))).trim_margins()
    layer = padded.clip_layer(fill_region(padded.image, hole, object_masks, context.load_inpainter()))
    edit = Edit(Instance(0, instance_id=0, mask=margin, score=1), count_change=-1, mask=margin, layer=layer)
    quality = context.check_quality(padded.image, edit, [layer], object_masks)
    changes = [InpaintedEdit(edit, context.config.strength, pasted_quality=quality)]
    changes = check_resampled_edits(padded, resample_edits(padded, changes, prompts, context), context)
    return ExtendedScene(planner.with_image(apply_edits(padded.image, changes), margins), margins, changes)


def _choose_margins(planner: EditPlanner, counts: ImageCounts) -> tuple[int, int]:
    """Return one margin, at most as wide as the image, at the side that has more free space."""
    width = planner.image.shape[1]
    masks = planner.get_masks_after(edits=())
    left_space = min(mask.box[0] for mask in masks)
    right_space = width - max(mask.box[2] for mask in masks)
    if max(left_space, right_space) < MIN_BORDER_DISTANCE:
        raise NoRoomError("there is no room for a copy, and objects cross both sides, so the image cannot be extended")
    missing_width = sum(
        -count_error * np.median([item.mask.values.shape[1] for item in planner.instances if item.noun_index == index])
        for index, count_error in enumerate(counts.count_errors)
        if count_error < 0
    )
    margin = WIDTH_MULTIPLE * math.ceil(min(width, WIDTH_PER_COPY * missing_width) / WIDTH_MULTIPLE)
    return (margin, 0) if left_space > right_space else (0, margin)
