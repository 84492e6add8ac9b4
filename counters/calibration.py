"""Maps each detector family's raw scores to one calibrated scale, which all other modules use."""

import math
from dataclasses import astuple, dataclass

from torch import Tensor

MIN_SCORE = 0.1  # of a candidate
LOW_THRESHOLD = 0.3  # a verified count is the same at LOW_THRESHOLD and at HIGH_THRESHOLD
COUNT_THRESHOLD = 0.5
HIGH_THRESHOLD = 0.7
HIGH_CONFIDENCE = 0.9
AMBIGUOUS_LOGIT_MARGIN = 3.0  # covers scores from 0.05 to 0.95

# The acceptance rule's thresholds on the probability of a count. docs/benchmarks.md has their error rates.
VERIFIED_CONFIDENCE = 0.9
UNNAMED_VERIFIED_CONFIDENCE = 0.98  # where CLIP alone names the objects, so that no network checks its names
PLAUSIBLE_PROBABILITY = 0.05  # a target that is this probable, beside an unverified count, is "probably right"
POSSIBLE_PROBABILITY = 0.01  # a target that is less probable is "certainly wrong"


def _to_logit(score: float) -> float:
    return math.log(score / (1 - score))


@dataclass(frozen=True)
class ScoreCalibration:
    """The raw scores of a detector that map to MIN_SCORE, COUNT_THRESHOLD and HIGH_CONFIDENCE."""

    min_score: float
    threshold: float
    high_confidence: float

    def with_threshold(self, threshold: float) -> "ScoreCalibration":
        """Shift all three scores by the same log-odds, so that the raw `threshold` counts. 0 keeps the default."""
        if not threshold:
            return self
        shift = _to_logit(threshold) - _to_logit(self.threshold)
        return ScoreCalibration(*(1 / (1 + math.exp(-_to_logit(score) - shift)) for score in astuple(self)))

    def calibrate_scores(self, scores: Tensor) -> Tensor:
        """Map raw `scores` to the calibrated scale, piecewise linearly in the logits."""
        margins = scores.clamp(max=1 - 1e-7).logit(1e-30) - _to_logit(self.threshold)
        lower_range = abs(_to_logit(self.min_score) - _to_logit(self.threshold))
        upper_range = abs(_to_logit(self.high_confidence) - _to_logit(self.threshold))
        normalized_margins = (margins / lower_range).where(margins < 0, margins / upper_range)
        return (_to_logit(HIGH_CONFIDENCE) * normalized_margins).sigmoid()


IDENTITY_CALIBRATION = ScoreCalibration(MIN_SCORE, COUNT_THRESHOLD, HIGH_CONFIDENCE)
# transformers' example scores RT-DETR's clear objects at 0.92 to 0.97, and both it and ComfyUI count at 0.5.
# Each class has a separate sigmoid, so clutter scores higher than under DETR's softmax.
SIGMOID_CALIBRATION = ScoreCalibration(0.3, 0.5, 0.85)
