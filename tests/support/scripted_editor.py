"""An ImageEditor that replays given images with a real model's drift, and scenes of red discs for it."""

import cv2
import numpy as np

from count_token.core.editing.patch import blur_array, scale_array
from count_token.core.image_io.tensors import to_tensor

SCENE_SIZE = 192, 256
DISC_RADIUS = 14
ROW_CENTERS = [(40, 130), (90, 132), (140, 129), (190, 131)]


def draw_discs(centers, has_sign=False):
    """Return [192, 256, 3] with shaded discs on mottled ground. The sign is a blue rectangle in the sky."""
    mottling = blur_array(np.random.default_rng(0).normal(0, 0.12, SCENE_SIZE).astype(np.float32), 2)
    image = np.float32([0.45, 0.6, 0.3]) + mottling[..., None]
    image[:70] += np.float32([0.1, 0.1, 0.6])
    for x, y in centers:
        shadow = np.zeros(SCENE_SIZE, np.float32)
        cv2.ellipse(shadow, (x + 5, y + DISC_RADIUS), (DISC_RADIUS, 4), 0, 0, 360, color=1, thickness=-1)
        image *= 1 - 0.2 * blur_array(shadow, 1.5)[..., None]
        cv2.circle(image, (x, y), DISC_RADIUS, color=(0.9, 0.1, 0.1), thickness=-1)
    if has_sign:
        image[10:50, 150:210] = 0.1, 0.2, 0.5
    return image.clip(0, 1)


def add_drift(image, seed, max_shift=3.0):
    """Shift, zoom, recolor and resize `image` [H, W, 3] a little, and add noise."""
    rng = np.random.default_rng(seed)
    height, width = image.shape[:2]
    transform = cv2.getRotationMatrix2D((width / 2, height / 2), angle=0, scale=rng.uniform(0.99, 1.01))
    transform[:, 2] += rng.uniform(-max_shift, max_shift, 2)
    output = cv2.warpAffine(image, transform, (width, height), flags=cv2.INTER_CUBIC, borderMode=cv2.BORDER_REFLECT)
    output = scale_array(output, rng.uniform(0.9, 1.3))
    output = output * rng.uniform(0.93, 1.05, 3) + rng.uniform(-0.03, 0.03, 3) + rng.normal(0, 0.004, output.shape)
    return output.clip(0, 1).astype(np.float32)


class ScriptedEditor:
    """Gives the next of `outputs` with drift, and repeats the last. An output may be a function of the input."""

    def __init__(self, *outputs, resolution=256):
        self.outputs = outputs
        self.resolution = resolution
        self.instructions = []  # one per render
        self.seeds = []

    def generate_edits(self, instruction, image, *, seed):
        while True:
            output = self.outputs[min(len(self.seeds), len(self.outputs) - 1)]
            if callable(output):
                output = output(image[0].permute(1, 2, 0).contiguous().numpy())
            self.instructions.append(instruction)
            self.seeds.append(seed)
            yield to_tensor(add_drift(output, seed))
            seed += 1
