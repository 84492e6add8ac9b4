"""Images of the demo's sprites in a grid, with their boxes and masks."""

import math

import numpy as np
import torch
from PIL import Image

from count_token.core.image_io.tensors import from_pil
from count_token.demo import DEMO_NOUNS
from count_token.demo.sprites import render_sprites

GRID_STEP = 90  # pixels


def draw_cutout(noun):
    rgba = render_sprites(0, torch.tensor([DEMO_NOUNS.index(noun)]), torch.zeros(1, 2), torch.tensor([36.0]), 96)[0]
    rgba[:3] /= rgba[3].clamp(min=1e-3)
    return Image.fromarray((255 * rgba.clamp(0, 1)).byte().permute(1, 2, 0).numpy())


def draw_grid(nouns, column_count=4):
    """Return the image, and the box and the mask of each object."""
    size = column_count * GRID_STEP + 20, math.ceil(len(nouns) / column_count) * GRID_STEP + 110
    image = Image.new("RGB", size, "#b9c4cf")
    masks = [Image.new("L", size) for _ in nouns]
    for index, (cutout, mask) in enumerate(zip(map(draw_cutout, nouns), masks, strict=True)):
        row, column = divmod(index, column_count)
        position = 10 + column * GRID_STEP, 10 + row * GRID_STEP
        image.paste(cutout, position, cutout)
        mask.paste(cutout.getchannel("A").point(lambda alpha: 255 if alpha > 127 else 0), position)
    boxes = torch.tensor([mask.getbbox() for mask in masks]).float()
    return from_pil(image), boxes, torch.from_numpy(np.stack(masks) > 0)
