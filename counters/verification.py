"""Verifies a detector with networks that take no part in guidance, and corrects its count."""

from collections.abc import Sequence
from dataclasses import replace

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import nms

from ..core.image_io.tensors import get_reduction_factor
from ..core.weights import compute_fingerprint
from . import tta
from .boxes import is_inside_region
from .calibration import MIN_SCORE
from .candidates import Candidates
from .clip_count import DensityCounter
from .confidence import create_count_result, create_empty_result, load_confidence_model
from .detection_counter import DetectionCounter
from .detector import Detector
from .evidence import DetectorView, ImageEvidence
from .labels import is_synonym
from .matcher import ExemplarMatcher
from .naming import ObjectNamer, find_parent_class
from .proposals import ObjectProposer
from .subclasses import exclude_subclass, select_subclass
from .types import CountResult, Detections, UnverifiedReason

VIEW_IOU_THRESHOLD = 0.7
MAX_SECOND_PASS_SPAN = 4.5  # patches across an object: a seventh of a square image


def needs_second_pass(candidates: Candidates | None, result: CountResult) -> bool:
    """A second pass is no more exact on large objects, so it runs only if they are small, or none was found."""
    return not (candidates and result.count) or (bool(result.reason) and candidates.object_span < MAX_SECOND_PASS_SPAN)


class VerifyingCounter(DetectionCounter):
    """Most images take one pass of each network. A second has larger inputs, tiles and more crops."""

    def __init__(
        self,
        detector: Detector,
        matcher: ExemplarMatcher,
        namer: ObjectNamer,
        threshold: float = 0.0,
        density_counter: DensityCounter | None = None,
        other_nouns: Sequence[str] = (),
    ) -> None:
        super().__init__(detector, threshold, density_counter)
        self.matcher = matcher
        self.namer = namer
        self.other_nouns = other_nouns
        self.proposer = ObjectProposer(matcher.backbone)
        self.model = load_confidence_model("noun")
        self.networks = list(dict.fromkeys([*self.networks, *matcher.networks, namer.network]))
        self.verifies_detections = detector.is_authoritative

    def get_fingerprint(self) -> str:
        heads = compute_fingerprint(self.matcher.head, self.proposer.head, self.model)
        return repr((super().get_fingerprint(), self.detector.name == "clip", heads))

    @torch.no_grad()
    def verify_counts(self, image: Tensor, nouns: Sequence[str], detections: Sequence[Detections]) -> list[CountResult]:
        if (factor := get_reduction_factor(*image.shape[-2:])) == 1:
            return self._count_nouns(image, nouns, detections)
        reduced_detections = [replace(entry, boxes=entry.boxes / factor) for entry in detections]
        results = self._count_nouns(F.avg_pool2d(image, factor, ceil_mode=True), nouns, reduced_detections)
        return [result.map_boxes(lambda boxes: factor * boxes) for result in results]

    def _count_nouns(self, image: Tensor, nouns: Sequence[str], detections: Sequence[Detections]) -> list[CountResult]:
        evidence = ImageEvidence(image, self.matcher, self.proposer, self.namer)
        if self.detector.is_authoritative:
            by_noun = {noun: _suppress_boxes(entry) for noun, entry in zip(nouns, detections, strict=True)}
            evidence.add_pass([DetectorView(Detections.from_parts(list(by_noun.values())), by_noun)])
            return [self._rate_detections(*pair, evidence) for pair in zip(nouns, detections, strict=True)]
        self.run_first_pass(evidence, nouns)
        if not all(view.is_finite for view in evidence.detector_views):
            return [create_empty_result(UnverifiedReason.NAN_SCORES, confidence=0.0)] * len(nouns)
        counts = {noun: self._count_noun(evidence, noun, nouns) for noun in nouns}
        if uncertain_nouns := [noun for noun in nouns if needs_second_pass(*counts[noun])]:
            self.run_second_pass(evidence, nouns)
            counts |= {noun: self._count_noun(evidence, noun, nouns) for noun in uncertain_nouns}
        return [self._separate_subclasses(image, noun, nouns, counts[noun][1]) for noun in nouns]

    def run_first_pass(self, evidence: ImageEvidence, nouns: Sequence[str]) -> None:
        evidence.add_pass([self._detect_in_union([tta.create_small_view(evidence.image)], nouns)])

    def run_second_pass(self, evidence: ImageEvidence, nouns: Sequence[str]) -> None:
        """If a noun had no exemplar in the first pass, or only small ones, the detector runs on tiles too."""
        image = evidence.image
        views = [self._detect_in_union([tta.View(image, 1.0)], nouns)]
        grids = (tta.choose_tile_grid(boxes, image.shape[-2:]) for boxes in evidence.exemplars.values())
        if grid := max(filter(None, grids), default=None):
            views.append(self._detect_in_union(list(tta.create_tile_views(image, grid)), nouns))
        evidence.add_pass(views)

    def _detect_in_union(self, views: Sequence[tta.View], nouns: Sequence[str]) -> DetectorView:
        """Return the boxes of all `views` as one view of the image."""
        detector, known_nouns = self.detector.get_box_source(nouns)
        parts = []
        for view, output in zip(views, detector.detect_in_views(views, known_nouns), strict=True):
            rows = torch.cat([output.boxes, output.objectness[:, None], output.scores], 1)
            parts.append(rows if view.region is None else rows[is_inside_region(output.boxes, view.region)])
        rows = torch.cat(parts)
        boxes = rows[:, :4].nan_to_num(0)
        scores = self.calibration.calibrate_scores(rows[:, 4:].nan_to_num(0))
        objects, *by_noun = (_suppress_boxes(Detections(boxes, column)) for column in scores.T)
        return DetectorView(objects, dict(zip(known_nouns, by_noun, strict=True)), bool(rows.isfinite().all()))

    def _count_noun(
        self, evidence: ImageEvidence, noun: str, nouns: Sequence[str]
    ) -> tuple[Candidates | None, CountResult]:
        candidates = evidence.gather_candidates(noun, [*nouns, *self.other_nouns], self.detector.get_label(noun))
        if candidates is None:
            return None, create_empty_result()
        result = create_count_result(candidates, self.model(candidates))
        return candidates, replace(result, scene_boxes=evidence.get_scene_boxes())

    def _separate_subclasses(self, image: Tensor, noun: str, nouns: Sequence[str], result: CountResult) -> CountResult:
        """Tell kittens from cats, if `noun` is narrower than the class that was counted, or another of `nouns` is."""
        label = self.detector.get_label(noun)
        is_named_by_clip = noun not in self.detector.get_box_source([noun])[1]
        parent = find_parent_class(noun) if is_named_by_clip else None if is_synonym(noun, label) else label
        if parent:
            return select_subclass(self.namer, image, result, noun, parent)
        for other in nouns:
            if is_synonym(noun, find_parent_class(other) or "") and self.detector.get_box_source([other])[1] != [other]:
                result = exclude_subclass(self.namer, image, result, other, noun)
        return result

    def _rate_detections(self, noun: str, detections: Detections, evidence: ImageEvidence) -> CountResult:
        """Return the count of an authoritative detector, with the probability that the verifier gives it."""
        if not detections.scores.isfinite().all():
            return create_empty_result(UnverifiedReason.NAN_SCORES, confidence=0.0)
        _, rating = self._count_noun(evidence, noun, list(evidence.detector_views[0].by_noun))
        result = CountResult.from_detections(detections[: detections.positive_count])
        if not self.detector.has_scores and detections.high_confidence_count < result.count:
            return result.with_reason(UnverifiedReason.TRUNCATED_ANSWER).with_estimated_range()
        if rating.count == result.count:
            return replace(rating, detections=result.detections)
        result = replace(
            result, confidence=rating.get_probability(result.count), ambiguous_boxes=rating.ambiguous_boxes
        )
        return result.with_reason(UnverifiedReason.VERIFIER_DISAGREES, count=rating.count).with_range(
            rating.count, rating.count
        )


def _suppress_boxes(detections: Detections) -> Detections:
    detections = detections[detections.scores > MIN_SCORE / 2]
    return detections[nms(detections.boxes, detections.scores, VIEW_IOU_THRESHOLD)]
