"""Counting by exemplar: DINOv2 finds the objects that resemble a marked one, and the confidence model rates them."""

from collections.abc import Sequence
from functools import cached_property

import torch
from torch import Tensor, nn
from torchvision.ops import box_area, clip_boxes_to_image

from ..core.errors import InvalidInputError
from ..core.weights import compute_fingerprint
from .boxes import get_box_sizes
from .calibration import ScoreCalibration
from .candidates import (
    Candidates,
    CandidateSet,
    add_exemplar_means,
    describe_appearance,
)
from .confidence import create_count_result, create_empty_result, load_confidence_model
from .matcher import MAX_PATCH_COUNT, Exemplar, ExemplarMatcher, FeatureMap, suppress_matches
from .proposals import DEFAULT_PATCH_COUNT, ObjectProposer
from .tta import compress_jpeg
from .types import CountResult, Detections, ObjectCounter, UnverifiedReason

MATCH_CALIBRATION = ScoreCalibration(0.1, 0.6, 0.9)
EXEMPLAR_SPAN = 6.0  # patches
MIN_EXEMPLAR_SIZE = 4  # pixels
ELONGATED_ASPECT_RATIO = 2.5
SEARCH_SCALES = (1.0, 0.4, 2.5)  # tried in order in another image, until one gives a high-confidence match


def validate_exemplar_boxes(boxes: Tensor, height: int, width: int) -> Tensor:
    """Return `boxes` [N, 4] clipped to the image. Raises InvalidInputError if one is too small, or mostly outside."""
    if not len(boxes) or not boxes.isfinite().all() or (get_box_sizes(boxes) < MIN_EXEMPLAR_SIZE).any():
        raise InvalidInputError(
            f"The example needs a box or a mask that is at least {MIN_EXEMPLAR_SIZE} pixels wide and high, "
            f"got the sizes {get_box_sizes(boxes).tolist()}."
        )
    clipped = clip_boxes_to_image(boxes, (height, width))
    if (box_area(clipped) < box_area(boxes) / 2).any():
        raise InvalidInputError(f"The example's box lies outside its image, which is {width} x {height} pixels.")
    return clipped


def _compute_feature_map(matcher: ExemplarMatcher, image: Tensor, size: Tensor) -> FeatureMap:
    return matcher.compute_feature_map(image, size, span=EXEMPLAR_SPAN, max_patches=MAX_PATCH_COUNT)


def _find_objects(
    matcher: ExemplarMatcher, image: Tensor, size: Tensor, exemplar: Exemplar, feature_map: FeatureMap
) -> Detections:
    """Find objects of about `size` [2] pixels. Elongated ones are also searched for in the transposed image."""
    matches = matcher.find_matches(feature_map, exemplar.resize_to(feature_map, size))
    if size.max() > ELONGATED_ASPECT_RATIO * size.min():
        feature_map = _compute_feature_map(matcher, image.mT, size)
        transposed = matcher.find_matches(feature_map, exemplar.resize_to(feature_map, size))
        transposed = transposed[(get_box_sizes(transposed.boxes) / size).amin(1) > 0.6]  # not parts of upright objects
        boxes = torch.cat([matches.boxes, transposed.boxes[:, [1, 0, 3, 2]]])
        matches = suppress_matches(boxes, torch.cat([matches.scores, transposed.scores]))
    return Detections(matches.boxes, MATCH_CALIBRATION.calibrate_scores(matches.scores))


class ExemplarCounter(ObjectCounter):
    verifies_detections = False

    def __init__(self, matcher: ExemplarMatcher, verifier: ExemplarMatcher, image: Tensor, boxes: Tensor) -> None:
        """`boxes` [N, 4] enclose the exemplars in `image`, which is on the CPU."""
        self.matcher = matcher
        self.verifier = verifier
        self.proposer = ObjectProposer(matcher.backbone)
        self.model = load_confidence_model("example")
        self.image = image
        self.boxes = boxes
        self.networks = [*matcher.networks, *verifier.networks]
        # Load Image outputs transparency as a separate mask. If `image` is a composite over white, set this to the
        # original, so that the counter substitutes `image` when it is given the original.
        self.opaque_image: Tensor | None = None

    def get_fingerprint(self) -> str:
        exemplar = nn.ParameterList([self.image, self.boxes])
        return compute_fingerprint(
            *self.networks, self.matcher.head, self.verifier.head, self.proposer.head, self.model, exemplar
        )

    def validate_nouns(self, nouns: Sequence[str]) -> None:
        if len(nouns) > 1:
            raise InvalidInputError(f"One example stands for one noun, got {' and '.join(nouns)}.")

    @torch.no_grad()
    def detect_objects(self, image: Tensor, nouns: Sequence[str]) -> list[Detections]:
        return [self._search_image(self._apply_transparency(image))[0]]

    @torch.no_grad()
    def verify_counts(self, image: Tensor, nouns: Sequence[str], detections: Sequence[Detections]) -> list[CountResult]:
        candidates = self.gather_candidates(self._apply_transparency(image))
        if candidates is None:
            return [create_empty_result(UnverifiedReason.NO_EXEMPLAR_MATCH)]
        return [create_count_result(candidates, self.model(candidates))]

    def gather_candidates(self, image: Tensor) -> Candidates | None:
        """Search with the user's exemplars, and again with their matches by both backbones. None if nothing matches."""
        matches, feature_map = self._search_image(image)
        exemplars = matches.boxes[: matches.positive_count]
        if not len(exemplars):
            return None
        size = get_box_sizes(exemplars).median(0).values
        rematches = _find_objects(self.matcher, image, size, feature_map.extract_exemplar(exemplars), feature_map)
        jpeg = compress_jpeg(image)
        verifier_map = _compute_feature_map(self.verifier, jpeg, size)
        verifier_matches = _find_objects(
            self.verifier, jpeg, size, verifier_map.extract_exemplar(exemplars), verifier_map
        )
        candidates = CandidateSet([self.proposer.propose_objects(image, DEFAULT_PATCH_COUNT)])
        candidates.add_source("match", matches, weight=2)
        candidates.add_source("rematch", rematches, weight=2)
        candidates.add_source("verifier", verifier_matches, weight=0.5)
        boxes = candidates.boxes
        features, cosines = describe_appearance(boxes, exemplars, feature_map.extract_descriptors, image.shape[-2:])
        features |= candidates.describe_sources()
        features = add_exemplar_means(features, ("unique_mean", "verifier_mean"), boxes, exemplars)
        return Candidates(boxes, features, cosines, feature_map.get_object_span(exemplars), candidates.select_boxes())

    def _search_image(self, image: Tensor) -> tuple[Detections, FeatureMap]:
        feature_map = self._exemplar_feature_map
        exemplar = feature_map.extract_exemplar(self.boxes)
        exemplar_size = get_box_sizes(self.boxes).mean(0)
        if torch.equal(image.cpu(), self.image):
            return _find_objects(self.matcher, image, exemplar_size, exemplar, feature_map), feature_map
        for scale in SEARCH_SCALES:
            size = scale * exemplar_size * (image.numel() / self.image.numel()) ** 0.5
            feature_map = _compute_feature_map(self.matcher, image, size)
            matches = _find_objects(self.matcher, image, size, exemplar, feature_map)
            if matches.high_confidence_count:
                break
        if not matches.positive_count:
            return matches, feature_map
        # Exemplars from the image itself have its lighting and scale, so search again with the best matches.
        boxes = matches.boxes[: max(matches.high_confidence_count, 1)]
        size = get_box_sizes(boxes).median(0).values
        feature_map = _compute_feature_map(self.matcher, image, size)
        return _find_objects(self.matcher, image, size, feature_map.extract_exemplar(boxes), feature_map), feature_map

    @cached_property
    def _exemplar_feature_map(self) -> FeatureMap:
        return _compute_feature_map(self.matcher, self.image, get_box_sizes(self.boxes).mean(0))

    def _apply_transparency(self, image: Tensor) -> Tensor:
        is_opaque_copy = self.opaque_image is not None and torch.equal(image.cpu(), self.opaque_image)
        return self.image.to(image.device) if is_opaque_copy else image
