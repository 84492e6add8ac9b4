"""A counter with preset results, so that a test can force any strategy on any model."""

import torch

from count_token.counters.types import CountResult, Detections, ObjectCounter


def create_grid_boxes(count, image_size):
    """Return `count` disjoint boxes in rows of five, for an image of `image_size` (height, width)."""
    corners = torch.tensor([[0.08 + 0.18 * (i % 5), 0.3 + 0.17 * (i // 5)] for i in range(count)]).view(-1, 2)
    return torch.cat([corners, corners + 0.09], 1) * torch.tensor([image_size[1], image_size[0]] * 2)


def _create_detections(count, image):
    return Detections(create_grid_boxes(count, image.shape[-2:]), torch.full((count,), 0.99))


class StubCounter(ObjectCounter):
    """Verification returns the next of `counts`, and repeats the last. Detection returns `detection_count` boxes."""

    requires_verifier = False

    def __init__(self, *counts, detection_count=0):
        self.counts = list(counts)
        self.detection_count = detection_count
        self.detect_call_count = 0
        self.verify_call_count = 0

    def get_fingerprint(self):
        return ""

    def detect_objects(self, image, nouns):
        self.detect_call_count += 1
        return [_create_detections(self.detection_count, image)]

    def verify_counts(self, image, nouns, detections):
        count = self.counts[min(self.verify_call_count, len(self.counts) - 1)]
        self.verify_call_count += 1
        return [CountResult.from_detections(_create_detections(count, image))]
