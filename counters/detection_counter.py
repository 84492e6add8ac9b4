"""Counting with a detector alone: one differentiable pass for guidance, and then a vote of augmented views."""

from collections.abc import Sequence
from dataclasses import replace
from functools import cache

import torch
from torch import Tensor

from ..core.weights import compute_fingerprint
from . import tta
from .boxes import is_inside_region, select_countable_boxes, suppress_duplicates
from .calibration import MIN_SCORE
from .clip_count import DensityCounter
from .detector import Detector
from .labels import is_synonym
from .types import CountResult, Detections, ObjectCounter, UnverifiedReason

MIN_VIEW_SCORE = MIN_SCORE / 3


class DetectionCounter(ObjectCounter):
    def __init__(
        self, detector: Detector, threshold: float = 0.0, density_counter: DensityCounter | None = None
    ) -> None:
        """`threshold` is a raw score, or 0 for the detector's default."""
        self.detector = detector
        self.density_counter = density_counter
        self.calibration = detector.calibration.with_threshold(threshold)
        self.networks = [*detector.networks, *(density_counter.networks if density_counter else [])]
        self.external_models = detector.external_models
        self.activation_bytes = detector.activation_bytes
        self.requires_verifier = detector.requires_verifier
        self.can_run_during_sampling = detector.can_run_during_sampling

    def get_fingerprint(self) -> str:
        density = self.density_counter
        weights = compute_fingerprint(self.detector.network, *(density.networks if density else []))
        return repr((weights, self.calibration, density and (density.scale, density.sliding)))

    def validate_nouns(self, nouns: Sequence[str]) -> None:
        self.detector.get_class_indices(nouns)

    def detect_objects(self, image: Tensor, nouns: Sequence[str]) -> list[Detections]:
        output = self.detector.detect_boxes(image, nouns)
        noun_scores = self.calibration.calibrate_scores(output.scores[0]).T
        if self.detector.is_authoritative:  # its maker counts every box
            return [
                Detections(output.boxes[0], scores)[scores.argsort(descending=True, stable=True)]
                for scores in noun_scores
            ]
        return [_filter_proposals(output.boxes[0], scores, image.shape[-2:]) for scores in noun_scores]

    @torch.no_grad()
    def verify_counts(self, image: Tensor, nouns: Sequence[str], detections: Sequence[Detections]) -> list[CountResult]:
        view_detections = self._detect_in_views(tta.create_augmented_views(image), nouns)

        @cache
        def detect_in_tiles(grid: tta.TileGrid | None) -> list[tuple[list[Detections], Tensor]]:
            tiles = list(tta.create_tile_views(image, grid)) if grid else []
            regions = [tile.region for tile in tiles if tile.region is not None]
            return list(zip(self._detect_in_views(tiles, nouns), regions, strict=True))

        results = []
        for index, (noun, single_pass) in enumerate(zip(nouns, detections, strict=True)):
            is_crowded = single_pass.is_crowded
            grid = tta.choose_tile_grid(single_pass.boxes, image.shape[-2:], is_crowded=True) if is_crowded else None
            views = [single_pass[single_pass.scores > MIN_VIEW_SCORE], *(by_noun[index] for by_noun in view_detections)]
            tiles = [(by_noun[index], region) for by_noun, region in detect_in_tiles(grid)]
            result = tta.verify_by_views(tta.fuse_views(views, tiles, image.shape[-2:]), is_crowded=is_crowded)
            if not single_pass.scores.isfinite().all():
                result = replace(result, confidence=0.0).with_reason(UnverifiedReason.NAN_SCORES)
            label = self.detector.get_label(noun)
            label = "" if is_synonym(noun, label) else label
            results.append(replace(result, label=label, ambiguous_boxes=single_pass.ambiguous_boxes))
        # Views alone verify a count of 0 only if another noun shows that the detector works on this image.
        if any(result.count for result in results):
            return results
        return [result if result.reason else result.with_reason(UnverifiedReason.NOT_DETECTED) for result in results]

    @torch.no_grad()
    def count_objects(self, image: Tensor, nouns: Sequence[str]) -> list[CountResult]:
        results = super().count_objects(image, nouns)
        if self.density_counter is None:
            return results
        return [
            replace(result, density_estimate=density.density_estimate, density_map=density.density_map)
            for result, density in zip(results, self.density_counter.count_objects(image, nouns), strict=True)
        ]

    def _detect_in_views(self, views: Sequence[tta.View], nouns: Sequence[str]) -> list[list[Detections]]:
        """Return the detections, indexed by view and then by noun."""
        results = []
        for view, output in zip(views, self.detector.detect_in_views(views, nouns), strict=True):
            noun_scores = self.calibration.calibrate_scores(output.scores.nan_to_num(0)).T
            results.append([_filter_view(output.boxes.nan_to_num(0), scores, view.region) for scores in noun_scores])
        return results


def _filter_proposals(boxes: Tensor, scores: Tensor, image_size: Sequence[int]) -> Detections:
    if not (scores.isfinite().all() and boxes.isfinite().all()):
        return Detections(torch.zeros(1, 4), scores.sum()[None] * torch.nan)
    return Detections(boxes, scores)[select_countable_boxes(boxes, scores.detach(), image_size)]


def _filter_view(boxes: Tensor, scores: Tensor, region: Tensor | None) -> Detections:
    indices = suppress_duplicates(boxes, scores)
    detections = Detections(boxes, scores)[indices[scores[indices] > MIN_VIEW_SCORE]]
    return detections if region is None else detections[is_inside_region(detections.boxes, region)]
