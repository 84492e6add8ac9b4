"""A backend and a counter for images of colored squares, which make seeded random errors, and other pipeline stubs."""

import hashlib
from random import Random

import numpy as np
import torch
from scipy import ndimage
from stub_counter import create_grid_boxes

from count_token.cli.bench.replay import ReplayBackend
from count_token.core.backends.base import InpaintOutput
from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import ModelLoader
from count_token.counters.types import CountResult, Detections, ObjectCounter, UnverifiedReason

IMAGE_SIZE = 96
CHANNEL_BY_NOUN = {"apple": 0, "dog": 2}
DOG_BOX = 8, 4, 18, 14
STUB_REASON = UnverifiedReason.CROWDED


def draw_squares(apple_count, has_dog=False, gray_level=0.5):
    """Return [1, 3, 96, 96] with red squares for apples, and a blue one for a dog. Values are exact in 8 bits."""
    image = torch.full((1, 3, IMAGE_SIZE, IMAGE_SIZE), gray_level)
    squares = [(box, "apple") for box in create_grid_boxes(apple_count, image.shape[-2:]).round().int().tolist()]
    if has_dog:
        squares.append((DOG_BOX, "dog"))
    for (left, top, right, bottom), noun in squares:
        image[0, :, top:bottom, left:right] = torch.eye(3)[CHANNEL_BY_NOUN[noun], :, None, None]
    return (255 * image).round() / 255


def find_squares(image, noun):
    """Return the xyxy boxes [N, 4] of the squares of `noun`."""
    pixels = image[0].numpy()
    channel = CHANNEL_BY_NOUN[noun.removesuffix("s")]
    is_square = pixels[channel] - np.delete(pixels, channel, 0).max(0) > 0.5
    slices = ndimage.find_objects(ndimage.label(is_square)[0])
    return torch.tensor([[x.start, y.start, x.stop, y.stop] for y, x in slices]).float().view(-1, 4)


def create_detections(boxes):
    return Detections(boxes, torch.full((len(boxes),), 0.99))


class FixedCounterLoader(ModelLoader):
    """Returns `counter` for any configuration and nouns."""

    def __init__(self, counter):
        super().__init__()
        self.counter = counter

    def load_counter(self, config, nouns, **options):
        return self.counter


class UnreliableCounter(ObjectCounter):
    """Gives the same result for the same 8-bit image. It miscounts, and fails verification, each at `error_rate`."""

    requires_verifier = False

    def __init__(self, error_rate=0.0, seed=0):
        self.error_rate = error_rate
        self.seed = seed

    def validate_nouns(self, nouns):
        if any(noun.removesuffix("s") not in CHANNEL_BY_NOUN for noun in nouns):
            raise InvalidInputError(f"Cannot count {nouns}.")

    def detect_objects(self, image, nouns):
        return [create_detections(find_squares(image, noun)) for noun in nouns]

    def verify_counts(self, image, nouns, detections):
        pixels = (255 * image).round().byte().numpy().tobytes()
        rng = Random(f"{self.seed} {hashlib.sha256(pixels).hexdigest()}")
        boxes = detections[0].boxes
        if rng.random() < self.error_rate:
            false_box = torch.tensor([[70.0, 4, 80, 14]])
            boxes = rng.choice([boxes[:-1], boxes[:-1], torch.cat([boxes, false_box]), boxes[:0]])
        result = CountResult.from_detections(create_detections(boxes))
        if not result.count:
            return [result.with_reason(UnverifiedReason.NOT_DETECTED)]
        if rng.random() < self.error_rate:
            result = result.with_range(result.count - rng.randint(0, 1), result.count + rng.randint(0, 1))
            return [result.with_reason(STUB_REASON)]
        return [result]


class UnreliableBackend(ReplayBackend):
    """After the baseline, a render has a random count near `target_count`, and inpainting may return any image."""

    def __init__(self, baseline, target_count, seed):
        super().__init__(baseline, seed)
        self.target_count = target_count
        self.rng = Random(seed)

    def draw_random_image(self):
        count = max(0, self.target_count + self.rng.choice([-2, -1, 0, 0, 1]))
        return draw_squares(count, has_dog=self.rng.random() < 0.5, gray_level=self.rng.uniform(0.3, 0.45))

    def sample_latents(self, text, seed, **options):
        is_baseline = self.denoiser_calls == 0
        baseline = super().sample_latents(text, seed, **options)
        return baseline if is_baseline else self.draw_random_image()

    def inpaint_image(self, text, image, **options):
        super().inpaint_image(text, image, **options)
        output = self.draw_random_image() if self.rng.random() < 0.4 else image
        return InpaintOutput(output, output)


class RecordingBackend(ReplayBackend):
    """Records each inpainting call, and returns `create_output(image, strength)`, or else `image` with weak noise."""

    size_multiple = 32

    def __init__(self, create_output=None):
        super().__init__(torch.zeros(1, 3, 256, 256), seed=0)
        self.create_output = create_output
        self.texts = []
        self.sizes = []
        self.strengths = []

    def inpaint_image(self, text, image, *, strength, seed, mask=None, latent=None):
        self.texts.append(text)
        self.sizes.append(tuple(image.shape[-2:]))
        self.strengths.append(strength)
        noise = torch.randn(image.shape, generator=torch.Generator().manual_seed(seed))
        output = self.create_output(image, strength) if self.create_output else image + 0.005 * noise
        return InpaintOutput(output, output)


def create_cancelling_callback(stage):
    """Return a progress callback that raises KeyboardInterrupt at `stage`."""

    def cancel_at_stage(event):
        if event.stage.startswith(stage):
            raise KeyboardInterrupt

    return cancel_at_stage
