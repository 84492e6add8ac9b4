"""Synthetic scenes of discs on textured ground, with known masks."""

import cv2
import numpy as np

from count_token.core.editing.patch import Patch, merge_masks
from count_token.core.editing.planner import EditConstraints, EditPlanner, Instance

HORIZON_ROW = 90
IMAGE_BOX = (0, 0, 400, 300)
OBJECT_COLOR = (0.9, 0.1, 0.1)


def create_background():
    """Return sky over textured ground, [300, 400, 3]."""
    image = np.full((300, 400, 3), (0.55, 0.7, 0.95), np.float32)
    noise = np.random.default_rng(0).normal(0, 0.01, (300 - HORIZON_ROW, 400, 1))
    image[HORIZON_ROW:] = noise + np.array([0.45, 0.6, 0.3])
    return image


def create_ellipse_mask(center, axes):
    return cv2.ellipse(np.zeros((300, 400), np.float32), center, axes, 0, 0, 360, color=1, thickness=-1)


def create_disc_mask(x, y, radius):
    return Patch(cv2.circle(np.zeros((300, 400), np.float32), (x, y), radius, color=1, thickness=-1)).trim_margins()


def create_planner(discs, scores=None, seed=0, **constraints):
    """Return a planner for red discs with shadows. A later disc occludes an earlier one."""
    image = create_background()
    for x, y, radius in discs:
        image *= 1 - 0.4 * create_ellipse_mask((x + 4, y + radius), (radius, radius // 3))[..., None]
    masks = [create_disc_mask(*disc) for disc in discs]
    image[merge_masks(masks, IMAGE_BOX) > 0] = OBJECT_COLOR
    instances = []
    for index, mask in enumerate(masks):
        visible = Patch(mask.values * (1 - merge_masks(masks[index + 1 :], mask.box)), mask.x, mask.y).trim_margins()
        instances.append(Instance(0, instance_id=index + 1, mask=visible, score=scores[index] if scores else 0.99))
    return EditPlanner(image, instances, EditConstraints(**constraints), seed)
