"""The counter protocol and its results. Images are float32 RGB [1, 3, H, W] in 0..1, and boxes are xyxy in pixels."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from enum import Enum, IntEnum
from typing import TYPE_CHECKING, Any, Protocol

import torch
from torch import Tensor, nn
from torchvision.ops import box_convert

from ..core.image_io.tensors import resize_image
from ..core.prompts.morphology import format_count, get_lemma, pluralize_noun
from ..core.prompts.request import CountRequest
from . import calibration
from .boxes import get_row_major_order
from .calibration import PLAUSIBLE_PROBABILITY, POSSIBLE_PROBABILITY

if TYPE_CHECKING:
    from .clip_count import DensityCounter

MIN_CROWD_SIZE = 15  # candidates
CROWD_ERROR_FRACTION = 1 / 8  # of an estimated count, in each direction


@dataclass(frozen=True)
class MaskLogits:
    """One object's mask, at a resolution that does not depend on the image's size."""

    box: Tensor  # [4]: the region of the image that `logits` covers
    logits: Tensor  # [h, w], positive on the object

    def draw_into(self, mask: Tensor) -> None:
        """Set the object's pixels to 1 in `mask` [H, W], which has the image's size."""
        x0, y0, x1, y1 = self.box.round().long().tolist()
        left, top, right, bottom = max(x0, 0), max(y0, 0), min(x1, mask.shape[1]), min(y1, mask.shape[0])
        if left < right and top < bottom:
            is_object = resize_image(self.logits[None, None], (y1 - y0, x1 - x0), antialias=False)[0, 0] > 0
            mask[top:bottom, left:right].masked_fill_(is_object[top - y0 : bottom - y0, left - x0 : right - x0], 1)


@dataclass(frozen=True)
class Detections:
    """N objects in one image. Index it like a tensor: `detections[detections.scores > 0.9]`, `detections[:3]`.

    In a count, it holds exactly the counted objects. From `ObjectCounter.detect_objects`, it is sorted by descending
    score and includes candidates far below the threshold, so the count is `positive_count` and not `len`.
    """

    boxes: Tensor  # [N, 4]: x0, y0, x1, y1 in pixels
    scores: Tensor  # [N] in 0..1, calibrated so that every detector's threshold is 0.5
    class_ids: Tensor | None = None  # [N]: indices into the request's nouns
    masks: Sequence[MaskLogits] | None = None  # one per object, if masks were requested

    @staticmethod
    def create_empty() -> "Detections":
        return Detections(torch.zeros(0, 4), torch.zeros(0))

    @staticmethod
    def from_parts(parts: Sequence["Detections"]) -> "Detections":
        """Join `parts`, with the index of each part as its class id. Masks are kept if every part has them."""
        has_masks = all(part.masks is not None for part in parts)
        return Detections(
            boxes=torch.cat([part.boxes for part in parts]),
            scores=torch.cat([part.scores for part in parts]),
            class_ids=torch.repeat_interleave(torch.tensor([len(part) for part in parts])),
            masks=[mask for part in parts for mask in part.masks or ()] if has_masks else None,
        )

    def __len__(self) -> int:
        return len(self.boxes)

    def __getitem__(self, index: int | slice | list[int] | Tensor) -> "Detections":
        indices = torch.arange(len(self), device=self.boxes.device)[index].reshape(-1)
        class_ids = None if self.class_ids is None else self.class_ids[indices]
        masks = None if self.masks is None else [self.masks[i] for i in indices.tolist()]
        return Detections(self.boxes[indices], self.scores[indices], class_ids, masks)

    def detach(self) -> "Detections":
        return replace(self, scores=self.scores.detach())

    def to_xywh(self, scale: float = 1) -> list[list[int]]:
        """Return the boxes, multiplied by `scale`, as integer x, y, width and height."""
        boxes = box_convert((self.boxes * scale).round().int(), "xyxy", "xywh")
        boxes[:, 2:].clamp_(min=1)
        return boxes.tolist()

    def count_above(self, threshold: float) -> int:
        return int((self.scores > threshold).sum())

    @property
    def positive_count(self) -> int:
        return self.count_above(calibration.COUNT_THRESHOLD)

    @property
    def high_confidence_count(self) -> int:
        return self.count_above(calibration.HIGH_CONFIDENCE)

    @property
    def candidate_count(self) -> int:
        return self.count_above(calibration.MIN_SCORE)

    @property
    def is_stable(self) -> bool:
        """Whether the count is the same at nearby thresholds, so that it can pass verification."""
        is_constant = self.count_above(calibration.LOW_THRESHOLD) == self.count_above(calibration.HIGH_THRESHOLD)
        return is_constant and bool(self.scores.isfinite().all())

    @property
    def is_crowded(self) -> bool:
        """Whether there are so many weak candidates that a single pass probably undercounts."""
        count = self.candidate_count
        return count >= MIN_CROWD_SIZE and self.count_above(calibration.HIGH_THRESHOLD) < 0.8 * count

    @property
    def logits(self) -> Tensor:
        """The margin [N] of each score over the threshold."""
        return self.scores.logit(1e-7)

    @property
    def ambiguous_boxes(self) -> Tensor:
        """The boxes whose scores are near the threshold, or NaN."""
        return self.boxes[~(self.logits.abs() > calibration.AMBIGUOUS_LOGIT_MARGIN)]


class UnverifiedReason(Enum):
    """Why a count is not verified. Each value is the template of the clause that the user reads."""

    NOT_DETECTED = "none were detected, which does not show that there are none"  # a detector can overlook 30 books
    NAN_SCORES = "the detector gave NaN"
    ABORTED = "the image was not finished"
    DENSITY_ONLY = "a density estimate alone cannot be verified"
    CROWDED = "the scene is too crowded for an exact count"
    DENSE_OCCLUSION = "the objects hide each other, so this is only an estimate"
    TOO_MANY = "there are more than {max_count}, so this is only an estimate"
    TOO_SMALL = "they are too small in this image for the verifier"
    VIEWS_DISAGREE = "the image and three other views of it give {counts}"
    THRESHOLD_SENSITIVE = "it is anything from {min_count} to {max_count}, depending on the threshold"
    NO_EXEMPLAR_MATCH = "nothing like the example was detected, which does not show that there is none"
    UNCONFIRMED_OBJECTS = "{count} of them may be false, or more than one object"
    EXTRA_MATCHES = "there may be {count} more"
    UNCONFIRMED_EDITS = "the counter does not confirm {count} of the edits"
    VERIFIER_DISAGREES = "the verifier counts {count}"
    TRUNCATED_ANSWER = "the detector's answer was cut off"
    AMBIGUOUS_SUBCLASS = "CLIP is not confident which of them are {noun}"
    AMBIGUOUS_COLOR = "{count} of them {verb} not clearly {color}"


@dataclass(frozen=True)
class CountResult:
    """The count of one noun in one image, after verification."""

    count: int  # `len(detections)`, except for a density estimate, which has no boxes
    detections: Detections
    reason: UnverifiedReason | None = None
    reason_values: Mapping[str, object] = field(default_factory=dict)  # for the template of `reason`
    confidence: float = 1.0  # the probability that `count` is the true count
    error_probabilities: Mapping[int, float] = field(default_factory=dict)  # by the true count minus `count`, but not 0
    label: str = ""  # the wider class that was counted, such as "boat" for yachts; otherwise empty
    is_occluded: bool = False  # the objects hide each other, so that nobody could count them
    density_estimate: float | None = None  # CLIP-Count's, at the static scale
    density_map: Tensor | None = None  # [h, w]
    ambiguous_boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # the doubted regions
    color_mismatches: tuple[int, ...] = ()  # indices of the detections that clearly lack the noun's color
    scene_boxes: Tensor = field(default_factory=lambda: torch.zeros(0, 4))  # objects of any class, counted or not

    @staticmethod
    def from_detections(detections: Detections, reason: UnverifiedReason | None = None) -> "CountResult":
        """Count all `detections`, and sort them row by row, which is how they are numbered for the user."""
        return CountResult(len(detections), detections[get_row_major_order(detections.boxes)], reason)

    @property
    def verified(self) -> bool:
        """A count of a wider class verifies nothing about the requested noun."""
        return not (self.reason or self.label)

    @property
    def is_reliable(self) -> bool:
        """Whether verification passed, or failed only as it does for every count of 0."""
        return self.reason in (None, UnverifiedReason.NOT_DETECTED)

    @property
    def reason_text(self) -> str:
        return self.reason.value.format_map(self.reason_values) if self.reason else ""

    @property
    def plausible_counts(self) -> list[int]:
        """The counts that may well be the true count. A verified count is the only one."""
        errors = [error for error, value in self.error_probabilities.items() if value >= PLAUSIBLE_PROBABILITY]
        return [max(0, self.count + error) for error in [0, *(errors if self.reason else [])]]

    @property
    def min_count(self) -> int:
        return min(self.plausible_counts)

    @property
    def max_count(self) -> int:
        return max(self.plausible_counts)

    def get_probability(self, count: int) -> float:
        """Return the probability that `count` is the true count."""
        return self.confidence if count == self.count else self.error_probabilities.get(count - self.count, 0.0)

    def with_reason(self, reason: UnverifiedReason, **values: object) -> "CountResult":
        return replace(self, reason=reason, reason_values=values)

    def with_range(self, min_count: int, max_count: int) -> "CountResult":
        """Return a copy in which `min_count` to `max_count` are plausible, and errors of twice that size possible.

        It is for doubts that the confidence model does not cover, so the probabilities are bounds and not calibrated.
        """
        low, high = min(0, min_count - self.count), max(0, max_count - self.count)
        probabilities = dict(self.error_probabilities)
        for error in filter(None, range(2 * low, 2 * high + 1)):
            minimum = PLAUSIBLE_PROBABILITY if low <= error <= high else POSSIBLE_PROBABILITY
            probabilities[error] = max(minimum, probabilities.get(error, 0.0))
        return replace(self, confidence=min(self.confidence, 1 / (1 + high - low)), error_probabilities=probabilities)

    def with_estimated_range(self) -> "CountResult":
        """Return a copy with the range of a crowd, in which single objects cannot be disputed."""
        margin = math.ceil(CROWD_ERROR_FRACTION * self.count)
        return self.with_range(self.count - margin, self.count + margin)

    def map_boxes(self, transform: Callable[[Tensor], Tensor]) -> "CountResult":
        """Return a copy in other coordinates."""
        return replace(
            self,
            detections=replace(self.detections, boxes=transform(self.detections.boxes)),
            ambiguous_boxes=transform(self.ambiguous_boxes),
            scene_boxes=transform(self.scene_boxes),
        )

    def filter_objects(self, keep: Tensor) -> "CountResult":
        """Return a copy with only the objects where the bool mask `keep` [N] is true."""
        return replace(self, count=int(keep.sum()), detections=self.detections[keep])

    def get_unverified_reason(self, noun: str) -> str:
        """Return a clause, or "" if the count is verified for `noun`."""
        if not self.label:
            return self.reason_text
        class_reason = f"the detector cannot tell {pluralize_noun(noun)} from other {pluralize_noun(self.label)}"
        return f"{class_reason}; {self.reason_text}" if self.reason else class_reason

    def describe_count(self, noun: str, matches_target: bool = True) -> str:
        text = format_count(self.count, self.label or noun)
        if self.density_estimate is not None:
            text += f" (CLIP-Count alone: {self.density_estimate:.2f})"
        if not self.verified:
            return f"{text}, NOT VERIFIED: {self.get_unverified_reason(noun)}"
        return f"{text}, verified" if matches_target else text


class CountStatus(Enum):
    """The status that a node's color, a file name, PNG metadata and the exit status are all derived from."""

    VERIFIED = "verified"  # green: the count equals the target and passed verification
    UNVERIFIED = "unverified"  # amber: the count may equal the target, or the counter cannot detect the noun
    FAILED = "failed"  # red: the count differs from the target, or an error occurred


class Assessment(IntEnum):
    """How a count compares with its target. An image with several targets gets the highest of their values."""

    PROBABLY_RIGHT = 0  # the target lies in the plausible range
    PROBABLY_WRONG = 1
    CERTAINLY_WRONG = 2
    UNCOUNTABLE = 3  # the counter detects none of the noun, or only a wider class


WRONG_ASSESSMENTS = frozenset({Assessment.PROBABLY_WRONG, Assessment.CERTAINLY_WRONG})
UNVERIFIED_TOTAL_REASON = "the count of the source image is not verified"


def assess_count(result: CountResult, target_count: int) -> Assessment:
    if result.label or (target_count > 0 and result.count == 0 and result.reason):
        return Assessment.UNCOUNTABLE
    if result.min_count <= target_count <= result.max_count:
        return Assessment.PROBABLY_RIGHT
    may_be_hidden = result.is_occluded and target_count > result.count  # occlusion can hide any number
    is_possible = may_be_hidden or (
        bool(result.reason) and result.get_probability(target_count) >= POSSIBLE_PROBABILITY
    )
    return Assessment.PROBABLY_WRONG if is_possible else Assessment.CERTAINLY_WRONG


@dataclass(frozen=True)
class ImageCounts:
    """The counts of all requested nouns in one image, compared with the target counts if there are any."""

    request: CountRequest
    results: Sequence[CountResult]  # one per noun

    @property
    def counts(self) -> tuple[int, ...]:
        return tuple(result.count for result in self.results)

    @property
    def count(self) -> int:
        return sum(self.counts)

    @property
    def detections(self) -> Detections:
        """The counted objects of all nouns. `class_ids` index `request.nouns`."""
        return Detections.from_parts([result.detections for result in self.results])

    @property
    def confidence(self) -> float:
        """The probability that every count is the true count."""
        return math.prod(result.confidence for result in self.results)

    @property
    def labels(self) -> list[str]:
        """The class that was counted for each noun."""
        return [get_lemma(result.label or noun) for result, noun in zip(self.results, self.request.nouns, strict=True)]

    @property
    def unverified_reason(self) -> str:
        reasons = map(CountResult.get_unverified_reason, self.results, self.request.nouns)
        total_reason = UNVERIFIED_TOTAL_REASON if self.request.has_unverified_total else ""
        return "; ".join(dict.fromkeys(filter(None, [*reasons, total_reason])))

    @property
    def count_errors(self) -> list[int]:
        """The count minus the target count, for each noun."""
        return [count - target for count, target in zip(self.counts, self.request.target_counts, strict=True)]

    @property
    def matches_target(self) -> bool:
        return self.request.target_counts in ((), self.counts)

    @property
    def verified(self) -> bool:
        """Whether every count passed verification, and equals its target if it has one."""
        is_exact = self.matches_target and not self.request.has_unverified_total
        return is_exact and all(result.verified for result in self.results)

    @property
    def is_accepted(self) -> bool:
        """Whether no other image could do better: "no dogs", or a wider class, stays unverified in all of them."""
        return self.matches_target and all(result.is_reliable for result in self.results)

    @property
    def assessment(self) -> Assessment:
        return max(self._assess_counts(), default=Assessment.PROBABLY_RIGHT)

    def _assess_counts(self) -> set[Assessment]:
        """No count is known to be wrong if its target may be."""
        assessments = set(map(assess_count, self.results, self.request.target_counts))
        return assessments - WRONG_ASSESSMENTS if self.request.has_unverified_total else assessments

    @property
    def status(self) -> CountStatus:
        """One wrong count makes it FAILED, even beside a noun that cannot be counted."""
        if self.verified:
            return CountStatus.VERIFIED
        return CountStatus.FAILED if self._assess_counts() & WRONG_ASSESSMENTS else CountStatus.UNVERIFIED

    def to_json(self) -> dict[str, Any]:
        """Return the fields of `count-token count --json` that do not describe the file. Boxes are integer xywh."""
        target_counts = self.request.target_counts or self.counts
        entries = [
            {
                "noun": noun,
                "counted": label,
                "count": result.count,
                "verified": result.verified and result.count == target,
                "doubt": result.get_unverified_reason(noun),
                "confidence": result.confidence,
                "boxes": result.detections.to_xywh(),
                "scores": [round(score, 4) for score in result.detections.scores.nan_to_num(0).tolist()],
                "doubted_boxes": Detections(result.ambiguous_boxes, torch.zeros(len(result.ambiguous_boxes))).to_xywh(),
            }
            for noun, label, result, target in zip(
                self.request.nouns, self.labels, self.results, target_counts, strict=True
            )
        ]
        totals = {"count": self.count, "verified": self.verified, "doubt": self.unverified_reason}
        totals |= {"confidence": self.confidence, "counted": ", ".join(self.labels)}
        return totals | {"boxes": self.detections.to_xywh(), "nouns": entries}

    def __str__(self) -> str:
        pairs = zip(self.results, self.request.nouns, strict=True)
        text = "; ".join(result.describe_count(noun, self.matches_target) for result, noun in pairs)
        if self.matches_target:
            return text
        prefix = "MISS: wanted" if self.status is CountStatus.FAILED else "Wanted"
        return f"{prefix} {self.request}, but counted {text}"


class ObjectCounter(Protocol):
    """Counts nouns in an image. Each method returns one entry per noun. Subclasses inherit the defaults."""

    networks: Sequence[nn.Module] = ()  # that the caller places on the GPU
    external_models: Sequence[Any] = ()  # ComfyUI ModelPatchers that must be loaded while it runs
    activation_bytes: float = 0  # approximate memory of one pass with gradients
    density_counter: "DensityCounter | None" = None
    requires_verifier: bool = True  # if false, it needs no other network, and nothing may be downloaded for it
    verifies_detections: bool = True  # if false, `verify_counts` starts afresh and ignores its `detections`
    can_run_during_sampling: bool = True

    def get_fingerprint(self) -> str:
        """Return a string that identifies the weights and settings, independently of file names."""

    def validate_nouns(self, nouns: Sequence[str]) -> None:
        """Raise InvalidInputError if `nouns` cannot be counted, or cannot be told apart."""
        return

    def detect_objects(self, image: Tensor, nouns: Sequence[str]) -> list[Detections]:
        """Run single-pass detection. The scores have a gradient if the network gives one."""

    def verify_counts(self, image: Tensor, nouns: Sequence[str], detections: Sequence[Detections]) -> list[CountResult]:
        """Correct and verify the output of `detect_objects`."""

    def count_objects(self, image: Tensor, nouns: Sequence[str]) -> list[CountResult]:
        """Detect and verify. Objects that lack a noun's color are not counted."""
        return count_generated_objects(self, image, nouns)


@torch.no_grad()
def count_generated_objects(counter: ObjectCounter, image: Tensor, nouns: Sequence[str]) -> list[CountResult]:
    """Count an image that was generated for `nouns`. There, 7 red and 2 green apples are not "7 red apples"."""
    if counter.verifies_detections:
        return counter.verify_counts(image, nouns, counter.detect_objects(image, nouns))
    return counter.verify_counts(image, nouns, [Detections.create_empty()] * len(nouns))
