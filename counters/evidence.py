"""Runs the networks on one image, in passes of increasing cost, and gathers their candidates for each noun."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import clip_boxes_to_image, nms

from .boxes import get_box_sizes, is_at_border
from .candidates import (
    Candidates,
    CandidateSet,
    add_exemplar_means,
    describe_appearance,
)
from .matcher import MAX_PATCH_COUNT, MIN_OBJECT_SPAN, SMALL_OBJECT_SPAN, ExemplarMatcher, FeatureMap
from .naming import ObjectNamer, compute_class_margins
from .proposals import DEFAULT_PATCH_COUNT, ObjectProposer, Proposals
from .types import Detections

PASS_PATCH_COUNTS = (DEFAULT_PATCH_COUNT, 1600)  # of the proposer's feature map
PASS_CROP_COUNTS = (6, 16)  # that CLIP may have named by the end of a pass, for each noun
PASS_CROP_COSINES = (0.8, 0.9)  # a box that is this similar to a named one takes its name
POOLING_TEMPERATURE = 0.05  # the drop in cosine over which a crop's weight for another box falls by a factor of e
MIN_NAMED_SCORE = 0.4  # of a box that gets a crop, as a fraction of the highest score
MIN_EXEMPLAR_SCORE = 0.002
MIN_ENLARGED_SCORE = 0.15  # of an exemplar for which the backbone runs again
EXEMPLAR_SCORE_RATIO = 0.75  # to the best exemplar's score
MAX_EXEMPLAR_COUNT = 12
MIN_SCENE_SCORE = 0.35
SCENE_IOU_THRESHOLD = 0.5


@dataclass(frozen=True)
class DetectorView:
    """A detector's boxes in one view of the image, with calibrated scores."""

    objects: Detections  # of any class
    by_noun: dict[str, Detections]  # only for the nouns that the detector has a class for
    is_finite: bool = True  # the detector gave no NaN


class ImageEvidence:
    """What the networks have found in `image` so far. Call `add_pass` once or twice."""

    def __init__(self, image: Tensor, matcher: ExemplarMatcher, proposer: ObjectProposer, namer: ObjectNamer) -> None:
        self.image = image
        self.matcher = matcher
        self.proposer = proposer
        self.namer = namer
        self.detector_views: list[DetectorView] = []
        self.proposal_views: list[Proposals] = []  # one per pass
        self.exemplars: dict[str, Tensor] = {}  # boxes by noun, of the last pass
        self.crop_boxes = torch.zeros(0, 4)
        self.crop_embeddings = namer.embed_crops(image, self.crop_boxes)

    @property
    def pass_index(self) -> int:
        return len(self.proposal_views) - 1

    def add_pass(self, detector_views: Sequence[DetectorView]) -> None:
        """Add `detector_views`, and run the proposer. The second pass is mirrored, and has a higher resolution."""
        self.detector_views += detector_views
        patch_count = PASS_PATCH_COUNTS[len(self.proposal_views)]
        self.proposal_views.append(
            self.proposer.propose_objects(self.image, patch_count, is_mirrored=bool(self.proposal_views))
        )

    def get_scene_boxes(self) -> Tensor:
        """Return the boxes [N, 4] that the detector or the proposer takes for an object of any class, best first."""
        sources = [view.objects for view in self.detector_views] + [view.dense for view in self.proposal_views]
        objects = Detections.from_parts(sources)
        objects = objects[objects.scores > MIN_SCENE_SCORE]
        return objects.boxes[nms(objects.boxes, objects.scores, SCENE_IOU_THRESHOLD)]

    def gather_candidates(self, noun: str, other_nouns: Sequence[str], class_name: str) -> Candidates | None:
        """Return None if nothing resembles `noun`. CLIP compares its `class_name` with `other_nouns`."""
        classes = self.namer.embed_classes(class_name, other_nouns)
        has_class = noun in self.detector_views[0].by_noun
        noun_views = [view.by_noun.get(noun, Detections.create_empty()) for view in self.detector_views]
        max_crop_count = len(self.crop_boxes) + PASS_CROP_COUNTS[self.pass_index]
        candidates = CandidateSet(self.proposal_views)
        for view, noun_view in zip(self.detector_views, noun_views, strict=True):
            candidates.add_source("detector", noun_view, weight=2)
            candidates.add_source("objectness", view.objects, weight=0.5)
        scored_exemplars = self._select_exemplars(candidates, classes)
        exemplars = scored_exemplars.boxes
        self.exemplars[noun] = exemplars
        if not len(exemplars):
            return None
        feature_map, matches = self._match_exemplars(scored_exemplars, Detections.from_parts(noun_views).boxes)
        candidates.add_source("match", matches, weight=0.5)
        boxes = candidates.boxes
        is_enlarged = feature_map.get_object_span(exemplars) > self.proposal_views[-1].feature_map.get_object_span(
            exemplars
        )
        extract_descriptors = (feature_map if is_enlarged else self.proposal_views[-1]).extract_descriptors
        features, cosines = describe_appearance(boxes, exemplars, extract_descriptors, self.image.shape[-2:])
        features |= candidates.describe_sources()
        features = add_exemplar_means(features, ("detector_mean", "unique_mean"), boxes, exemplars)
        self._add_crops(boxes[candidates.get_scores("match")[0] > MIN_NAMED_SCORE], max_crop_count)
        embeddings, crop_cosines = self._pool_embeddings(boxes)
        object_span = feature_map.get_object_span(exemplars)
        margins = compute_class_margins(embeddings, classes)
        exemplar_margin = compute_class_margins(self._pool_embeddings(exemplars)[0], classes).mean()
        features |= {
            "class_margin": margins.clamp(-9, 6) / 3,
            "class_cosine": 30 * (embeddings @ classes[0] - 0.27),
            "exemplar_margin": (exemplar_margin.clamp(-9, 6) / 3).expand(len(boxes)),
            "margin_difference": (margins - exemplar_margin).clamp(-9, 3) / 3,
            "crop_cosine": 4 * (crop_cosines - 0.8),
            "has_class": torch.full((len(boxes),), float(has_class)),
            "span_shortfall": torch.full((len(boxes),), max(0, SMALL_OBJECT_SPAN - object_span)),
            "pass_index": torch.full((len(boxes),), float(self.pass_index)),
        }
        return Candidates(boxes, features, cosines, object_span, candidates.select_boxes())

    def _select_exemplars(self, seeds: CandidateSet, classes: Tensor) -> Detections:
        """Return those of `seeds` that are most probably one object each, and of the noun's class."""
        if not len(seeds.boxes):
            return Detections.create_empty()
        noun_scores = seeds.get_scores("detector").mean(0)
        objectness = (seeds.get_scores("objectness").mean(0) + seeds.get_scores("proposal").mean(0)) / 2
        priorities, order = (objectness + noun_scores).sort(descending=True, stable=True)
        needs_name = (objectness[order] >= MIN_NAMED_SCORE * objectness.max()) | (priorities == priorities[0])
        self._add_crops(seeds.boxes[order][needs_name], len(self.crop_boxes) + PASS_CROP_COUNTS[self.pass_index])
        class_scores = (compute_class_margins(self._pool_embeddings(seeds.boxes)[0], classes) + 1).sigmoid()
        scores = (0.2 + 0.8 * objectness) * (class_scores * objectness.sqrt() + noun_scores)
        scores, order = scores.sort(descending=True, stable=True)
        is_exemplar = scores > max(MIN_EXEMPLAR_SCORE, EXEMPLAR_SCORE_RATIO * float(scores[0]))
        return Detections(seeds.boxes[order], scores)[is_exemplar][:MAX_EXEMPLAR_COUNT]

    def _match_exemplars(self, exemplars: Detections, detector_boxes: Tensor) -> tuple[FeatureMap, Detections]:
        """The backbone runs again only for small objects, in the second pass, and if the exemplars are credible."""
        boxes = exemplars.boxes
        image_size = self.image.shape[-2:]
        interior = boxes[~is_at_border(boxes, image_size)]
        size = get_box_sizes(interior if len(interior) > 1 else boxes).clamp(min=1).log().quantile(0.5, 0).exp()
        feature_map = self.proposal_views[-1].feature_map.shrink_to_span(size)
        may_enlarge = self.pass_index > 0 and exemplars.scores[0] > MIN_ENLARGED_SCORE
        if may_enlarge and feature_map.get_object_span(boxes) < SMALL_OBJECT_SPAN:
            feature_map = self.matcher.compute_feature_map(self.image, size)
        matches = self.matcher.find_matches(feature_map, feature_map.extract_exemplar(boxes))
        if may_enlarge and feature_map.get_object_span(boxes) < MIN_OBJECT_SPAN:  # zoom in on where there are any
            known = torch.cat([boxes, detector_boxes, matches.boxes[: matches.candidate_count]])
            region = torch.cat([known[:, :2].amin(0) - 3 * size.max(), known[:, 2:].amax(0) + 3 * size.max()])
            region = clip_boxes_to_image(region, image_size)
            feature_map = self.matcher.compute_feature_map(
                self.image, size, region=region, span=4, max_patches=MAX_PATCH_COUNT
            )
            matches = self.matcher.find_matches(feature_map, feature_map.extract_exemplar(boxes))
        return feature_map, matches

    def _add_crops(self, boxes: Tensor, max_crop_count: int) -> None:
        """Name the first of `boxes`, and then those least like any named box, until every one resembles a named box."""
        descriptors = self.proposal_views[-1].extract_descriptors(boxes)
        cosines = F.pad(
            descriptors @ self.proposal_views[-1].extract_descriptors(self.crop_boxes).T, (0, 1), value=-1
        ).amax(1)
        indices: list[int] = []
        while len(boxes) and len(self.crop_boxes) + len(indices) < max_crop_count:
            index = int(cosines.argmin())
            if cosines[index] > PASS_CROP_COSINES[self.pass_index]:
                break
            indices.append(index)
            cosines = cosines.maximum(descriptors @ descriptors[index])
        self.crop_boxes = torch.cat([self.crop_boxes, boxes[indices]])
        self.crop_embeddings = torch.cat([self.crop_embeddings, self.namer.embed_crops(self.image, boxes[indices])])

    def _pool_embeddings(self, boxes: Tensor) -> tuple[Tensor, Tensor]:
        """Return CLIP embeddings [N, D] from the crops that resemble `boxes`, and the cosines [N] with the nearest."""
        cosines = (
            self.proposal_views[-1].extract_descriptors(boxes)
            @ self.proposal_views[-1].extract_descriptors(self.crop_boxes).T
        )
        return (cosines / POOLING_TEMPERATURE).softmax(1) @ self.crop_embeddings, cosines.amax(1)
