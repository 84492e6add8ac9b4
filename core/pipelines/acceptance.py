"""The acceptance rule. Strategies only propose candidates, and the baseline is returned unless one is accepted here."""

from contextlib import suppress
from dataclasses import dataclass

import torch
from torch import Tensor

from ...counters.calibration import LOW_THRESHOLD
from ...counters.types import WRONG_ASSESSMENTS, Assessment, ImageCounts, ObjectCounter, count_generated_objects
from ..editing.quality import UNEDITED_QUALITY, EditQuality
from ..errors import InvalidInputError
from ..image_io.tensors import flatten_alpha
from ..model_loader import CounterConfig, ModelLoader
from ..prompts.prompt import Prompt
from ..prompts.request import CountRequest
from ..prompts.rewrite import find_other_nouns
from ..reporting import format_quality_failure


def validate_counter_config(config: CounterConfig | None) -> None:
    """Reject a counter that gives no boxes, since editing and verification need them."""
    if config and config.detector is None:
        raise InvalidInputError("CLIP-Count alone has no boxes, which editing requires. Add Count Detector.")


def count_generated_image(
    image: Tensor, request: CountRequest, *, counter: ObjectCounter, loader: ModelLoader
) -> ImageCounts:
    """Count `image` [1, 3 or 4, H, W], which was generated for `request`. Objects of another color count as errors."""
    with loader.use_networks(counter):
        return ImageCounts(request, count_generated_objects(counter, flatten_alpha(image), request.nouns))


def needs_correction(assessment: Assessment) -> bool:
    """Return whether any strategy may run on a baseline with this `assessment`."""
    return assessment in WRONG_ASSESSMENTS


@dataclass(frozen=True)
class AcceptanceRule:
    """Decides whether a candidate may replace one baseline. Images are RGB or RGBA [1, C, H, W]."""

    baseline_image: Tensor
    baseline_assessment: Assessment
    prompt: Prompt | None  # names the other objects that a candidate must keep
    counter: ObjectCounter
    loader: ModelLoader
    allows_retouch: bool = False  # accept an edit that fails the quality check; the result is then marked

    def get_rejection_reason(
        self, image: Tensor, counts: ImageCounts, quality: EditQuality = UNEDITED_QUALITY, *, is_same_scene: bool
    ) -> str | None:
        """Return why the candidate must not replace the baseline, as a clause, or None if it is accepted.

        An edit of the same scene must keep every instance of the prompt's other objects. Another render must keep one.
        """
        if not needs_correction(self.baseline_assessment):
            return "the original may be right"
        if not counts.matches_target:
            return "it did not reach the count"
        if not counts.verified and self.baseline_assessment is not Assessment.CERTAINLY_WRONG:
            return "its count could not be verified, and the original is not certainly wrong"
        if not (quality.is_acceptable or self.allows_retouch):
            return format_quality_failure(quality)
        if lost_noun := self._find_lost_noun(image, is_same_scene):  # last, because it runs the detector
            return f"it lost the {lost_noun}"
        return None

    def _find_lost_noun(self, image: Tensor, is_same_scene: bool) -> str | None:
        """Return another noun with high-confidence baseline detections, but too few above LOW_THRESHOLD in `image`."""
        nouns = self._select_other_nouns()
        if not nouns:
            return None
        with self.loader.use_networks(self.counter), torch.no_grad():
            baseline_detections = self.counter.detect_objects(flatten_alpha(self.baseline_image), nouns)
            candidate_detections = self.counter.detect_objects(flatten_alpha(image), nouns)
        for noun, before, after in zip(nouns, baseline_detections, candidate_detections, strict=True):
            required_count = before.high_confidence_count if is_same_scene else min(before.high_confidence_count, 1)
            if after.count_above(LOW_THRESHOLD) < required_count:
                return noun
        return None

    def _select_other_nouns(self) -> list[str]:
        """Return the prompt's other nouns that the counter can tell from its targets and from each other."""
        if self.prompt is None:
            return []
        nouns: list[str] = []
        for noun in find_other_nouns(self.prompt):
            with suppress(InvalidInputError):
                self.counter.validate_nouns([*self.prompt.subjects, *nouns, noun])
                nouns.append(noun)
        return nouns
