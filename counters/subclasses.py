"""Tells a subclass from the rest of its class with CLIP's zero-shot probabilities: kittens from a cat."""

from dataclasses import replace

import torch
from torch import Tensor

from ..core.prompts.morphology import pluralize_noun
from .calibration import VERIFIED_CONFIDENCE
from .naming import LOGIT_SCALE, ObjectNamer
from .types import CountResult, UnverifiedReason

MAX_OBJECT_COUNT = 24  # each takes a crop
DECISIVE_PROBABILITY = 0.7


def _compute_subclass_probabilities(namer: ObjectNamer, image: Tensor, boxes: Tensor, noun: str, parent: str) -> Tensor:
    """Return the probabilities [N] that `boxes` hold a `noun` and no other `parent`. They are 0.5 for too many."""
    if len(boxes) > MAX_OBJECT_COUNT:
        return torch.full((len(boxes),), 0.5)
    contrasts = torch.stack([namer.embed_noun(text) for text in (noun, parent, f"adult {parent}")])
    logits = LOGIT_SCALE * namer.embed_crops(image, boxes) @ contrasts.T
    return (logits[:, 0] - logits[:, 1:].amax(1)).sigmoid()  # the two texts describe one class, so they are not summed


def _filter_objects(result: CountResult, probabilities: Tensor, subclass: str) -> CountResult:
    """Keep the objects whose `probabilities` [N] exceed 0.5, and lower the confidence accordingly."""
    keep = probabilities > 0.5
    certainties = probabilities.where(keep, 1 - probabilities)
    filtered = replace(result.filter_objects(keep), confidence=result.confidence * float(certainties.prod()))
    if filtered.confidence >= VERIFIED_CONFIDENCE and filtered.count:
        return filtered
    is_ambiguous = certainties < VERIFIED_CONFIDENCE
    ambiguous_boxes = torch.cat([result.ambiguous_boxes, result.detections.boxes[is_ambiguous]])
    if not filtered.reason:
        filtered = filtered.with_reason(UnverifiedReason.AMBIGUOUS_SUBCLASS, noun=pluralize_noun(subclass))
    min_count = filtered.count - int((is_ambiguous & keep).sum())
    max_count = filtered.count + int((is_ambiguous & ~keep).sum())
    return replace(filtered, ambiguous_boxes=ambiguous_boxes).with_range(min_count, max_count)


def select_subclass(namer: ObjectNamer, image: Tensor, result: CountResult, noun: str, parent: str) -> CountResult:
    """Keep the objects that are a `noun`. Unless CLIP is decisive that one is, the count remains `parent`'s."""
    probabilities = _compute_subclass_probabilities(namer, image, result.detections.boxes, noun, parent)
    if (probabilities >= DECISIVE_PROBABILITY).any():
        return _filter_objects(result, probabilities, noun)
    return replace(result, label=parent)


def exclude_subclass(namer: ObjectNamer, image: Tensor, result: CountResult, noun: str, parent: str) -> CountResult:
    """Remove the objects that are a `noun` from the count of `parent`."""
    probabilities = _compute_subclass_probabilities(namer, image, result.detections.boxes, noun, parent)
    return _filter_objects(result, 1 - probabilities, noun)
