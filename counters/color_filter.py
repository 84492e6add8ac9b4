"""Counting nouns with a color: any counter counts the base noun, and the objects' pixels then decide their color."""

from collections.abc import Sequence
from dataclasses import replace

import torch
from torch import Tensor

from ..core.errors import InvalidInputError
from ..core.prompts.morphology import get_lemma, split_color
from ..core.prompts.vocabulary import COLOR_NAMES
from .types import CountResult, Detections, ObjectCounter, UnverifiedReason

# Hue in degrees, saturation and value. They overlap where people use both words, as for a green apple.
HSV_RANGES = {
    "red": ((-28, 17), (0.38, 1), (0.18, 1)),
    "orange": ((14, 44), (0.45, 1), (0.42, 1)),
    "yellow": ((42, 68), (0.3, 1), (0.45, 1)),
    "green": ((50, 178), (0.2, 1), (0.12, 1)),
    "blue": ((175, 258), (0.2, 1), (0.15, 1)),
    "purple": ((255, 325), (0.2, 1), (0.15, 1)),
    "pink": ((-55, 12), (0.12, 0.65), (0.55, 1)),
    "brown": ((10, 44), (0.25, 1), (0.14, 0.62)),
    "black": ((0, 360), (0, 1), (0, 0.2)),
    "white": ((0, 360), (0, 0.2), (0.62, 1)),
    "grey": ((0, 360), (0, 0.2), (0.2, 0.78)),
}
SAMPLE_GRID_SIZE = 24  # across a box
MAX_MISMATCH_SCORE = 0.4  # these three are thresholds on `compute_color_scores`
MIN_MATCH_SCORE = 0.55
MIN_VERIFIED_SCORE = 0.7


def _to_hsv(pixels: Tensor) -> Tensor:
    """Convert RGB [3, N] to hue in degrees, saturation and value. OpenCV rounds differently at the HSV_RANGES."""
    value, max_channel = pixels.max(0)
    chroma = value - pixels.amin(0)
    sectors = (pixels.roll(-1, 0) - pixels.roll(1, 0)) / chroma.clamp(min=1e-6) + torch.tensor([[0], [2], [4]])
    return torch.stack([60 * sectors.gather(0, max_channel[None])[0], chroma / value.clamp(min=1e-6), value])


def compute_color_scores(image: Tensor, boxes: Tensor, colors: Sequence[str]) -> Tensor:
    """Return [N, len(colors)]: each color's pixel count in the middle of a box, over that of its commonest color."""
    steps = (torch.arange(SAMPLE_GRID_SIZE) + 0.5) / SAMPLE_GRID_SIZE
    points = torch.cartesian_prod(steps, steps)
    points = points[(points - 0.5).norm(dim=1) < 0.38]  # the corners of a box show the background
    x, y = boxes[:, None, :2].lerp(boxes[:, None, 2:], points).long().flatten(0, 1).T
    pixels = image[0].detach().cpu()
    hue, saturation, value = _to_hsv(pixels[:, y.clamp(0, pixels.shape[1] - 1), x.clamp(0, pixels.shape[2] - 1)])
    in_range = {
        name: ((hue - h[0]) % 360 <= h[1] - h[0]) & (saturation.clamp(*s) == saturation) & (value.clamp(*v) == value)
        for name, (h, s, v) in HSV_RANGES.items()
    }
    has_color = torch.stack([in_range[name.replace("gray", "grey")] for name in COLOR_NAMES], 1)
    counts = has_color.view(len(boxes), len(points), len(COLOR_NAMES)).sum(1)
    return (counts / counts.amax(1, keepdim=True).clamp(min=1))[:, [COLOR_NAMES.index(color) for color in colors]]


def filter_by_color(
    image: Tensor, result: CountResult, color: str, requested_colors: Sequence[str], *, keep_mismatches: bool
) -> CountResult:
    """Keep the objects for which `color` is the best of `requested_colors`.

    With `keep_mismatches`, an object that has none of them is still counted, and leaves the count unverified.
    A search needs that: 7 red and 2 green apples do not satisfy "7 red apples".
    """
    all_scores = compute_color_scores(image, result.detections.boxes, requested_colors)
    scores = all_scores[:, requested_colors.index(color)]
    is_best = all_scores.argmax(1) == requested_colors.index(color)
    is_multicolored = (all_scores > MIN_MATCH_SCORE).sum(1) > 1
    is_weak = (scores < MIN_VERIFIED_SCORE) | is_multicolored
    is_ambiguous = is_weak & (scores > MAX_MISMATCH_SCORE)
    keep = is_best if keep_mismatches else is_best & (scores > MIN_MATCH_SCORE)
    result = replace(
        result.filter_objects(keep),
        label=result.label and f"{color} {result.label}",
        color_mismatches=tuple((scores[keep] <= MAX_MISMATCH_SCORE).nonzero().flatten().tolist()),
    )
    unclear_count = int((is_best & (is_weak if keep_mismatches else is_ambiguous)).sum())
    if unclear_count and not result.reason:
        verb = "is" if unclear_count == 1 else "are"
        result = result.with_reason(UnverifiedReason.AMBIGUOUS_COLOR, count=unclear_count, verb=verb, color=color)
    if keep_mismatches and len(requested_colors) == 1:  # every object is counted, whatever its color
        return result
    min_count = result.min_count - int((is_ambiguous & keep).sum())
    return result.with_range(min_count, result.max_count + int((is_ambiguous & ~keep).sum()))


def _group_nouns(nouns: Sequence[str]) -> dict[str, dict[int, str]]:
    """Map each base noun to the indices in `nouns` that name it, with their colors ("" for none)."""
    groups: dict[str, dict[int, str]] = {}
    for index, (color, base_noun) in enumerate(map(split_color, nouns)):
        key = next((key for key in groups if get_lemma(key) == get_lemma(base_noun)), base_noun)
        groups.setdefault(key, {})[index] = color
    return groups


def get_base_nouns(nouns: Sequence[str]) -> list[str]:
    """Return the distinct `nouns` without their colors."""
    return list(_group_nouns(nouns))


def _split_results(
    image: Tensor, nouns: Sequence[str], base_results: Sequence[CountResult], *, keep_mismatches: bool
) -> list[CountResult]:
    results = {}
    for colors, base_result in zip(_group_nouns(nouns).values(), base_results, strict=True):
        for index, color in colors.items():
            results[index] = base_result
            if color:
                requested = list(colors.values())
                results[index] = filter_by_color(image, base_result, color, requested, keep_mismatches=keep_mismatches)
    return [results[index] for index in range(len(nouns))]


class ColorFilterCounter(ObjectCounter):
    def __init__(self, counter: ObjectCounter) -> None:
        self.counter = counter
        self.networks = counter.networks
        self.external_models = counter.external_models
        self.activation_bytes = counter.activation_bytes
        self.density_counter = counter.density_counter
        self.requires_verifier = counter.requires_verifier
        self.verifies_detections = counter.verifies_detections
        self.can_run_during_sampling = counter.can_run_during_sampling

    def get_fingerprint(self) -> str:
        return self.counter.get_fingerprint()

    def validate_nouns(self, nouns: Sequence[str]) -> None:
        for colors in _group_nouns(nouns).values():
            if len(colors) > 1 and len(set(colors.values()) - {""}) < len(colors):
                names = " and ".join(f'"{nouns[index]}"' for index in colors)
                raise InvalidInputError(f"{names} would count the same objects twice. Give each a color, or list one.")
        self.counter.validate_nouns(get_base_nouns(nouns))

    def detect_objects(self, image: Tensor, nouns: Sequence[str]) -> list[Detections]:
        groups = _group_nouns(nouns)
        results: dict[int, Detections] = {}
        for colors, detections in zip(groups.values(), self.counter.detect_objects(image, list(groups)), strict=True):
            if len(colors) == 1:
                results |= dict.fromkeys(colors, detections)
                continue
            best_colors = compute_color_scores(image, detections.boxes, list(colors.values())).argmax(1)
            results |= {index: detections[best_colors == color_index] for color_index, index in enumerate(colors)}
        return [results[index] for index in range(len(nouns))]

    def verify_counts(self, image: Tensor, nouns: Sequence[str], detections: Sequence[Detections]) -> list[CountResult]:
        base_detections = []
        for colors in _group_nouns(nouns).values():
            merged = replace(Detections.from_parts([detections[index] for index in colors]), class_ids=None)
            base_detections.append(merged[merged.scores.argsort(descending=True, stable=True)])
        base_results = self.counter.verify_counts(image, get_base_nouns(nouns), base_detections)
        return _split_results(image, nouns, base_results, keep_mismatches=True)

    def count_objects(self, image: Tensor, nouns: Sequence[str]) -> list[CountResult]:
        base_results = self.counter.count_objects(image, get_base_nouns(nouns))
        return _split_results(image, nouns, base_results, keep_mismatches=False)
