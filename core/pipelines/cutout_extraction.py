"""Cuts the objects to arrange out of the user's images and out of renders."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace

import numpy as np
import torch
from torch import Tensor

from ...counters.boxes import compute_box_ioa
from ...counters.calibration import HIGH_CONFIDENCE
from ...counters.naming import compute_class_margins
from ...counters.segmentation import SAM_INPUT_SIZE
from ...counters.types import Detections
from ..editing.cutouts import Cutout
from ..editing.instance_masks import compute_contact_fraction, compute_occluded_fraction, is_truncated, to_instance_mask
from ..editing.matting import extract_matted_cutout
from ..editing.object_masks import (
    compute_mask_iou,
    find_group_members,
    is_edge_aligned,
    is_similar_neighbor,
    is_transparency_mask,
    merge_touching_masks,
    select_foreground_masks,
    select_painted_mask,
    split_components,
)
from ..editing.patch import Patch, crop_array, get_image_box, pad_box, scale_array
from ..image_io.tensors import Array, to_tensor
from ..prompts.morphology import get_lemma
from ..prompts.request import CountRequest
from .edit_context import EditContext, to_boxes

GENERIC_NOUNS = frozenset({"object", "thing", "item", "copy"})
PAINT_CONTEXT_RATIO = 0.5  # the margin in which a painted object is segmented, over the paint's length
MIN_EXACT_MASK_IOU = 0.92  # with the segmenter's mask; above it, the user's mask is kept for its finer detail
MAX_PROPOSAL_COUNT = 24
MIN_DETECTION_IOA = 0.8  # of a detection in the box of a cutout that holds it
MIN_DETECTION_COVERAGE = 0.3  # of that detection's box, by the cutout's mask
SAME_NAME_LOGIT_MARGIN = 2.0  # CLIP rates a whole object and its main part within it, so the larger one is taken
MIN_UNDETECTED_CLASS_MARGIN = -4.0  # CLIP's log-odds, below which an object that the detector missed is another class


@dataclass
class CutoutExtractor:
    """Finds an object by the user's mask, else with `context.counter`, else with SAM and CLIP."""

    context: EditContext
    allow_undetected: bool  # look for an object that `context.counter` does not detect
    ambiguous_cutouts: set[Cutout] = field(default_factory=set)  # those that may hold several objects
    _last_detection: tuple[Array, str, Detections] | None = None  # one image can have many masks

    def extract_user_object(self, image: Array, alpha: Array | None, mask: Array | None, noun: str) -> list[Cutout]:
        """Cut out of `image` [H, W, 3] by `mask` [H, W], else by `alpha`, else by `noun`. A uniform mask is ignored."""
        if mask is not None and np.ptp(mask) > 0.5:
            if is_transparency_mask(image, mask):
                alpha = 1 - mask
            elif alpha is not None and np.ptp(alpha) > 0.5 and (alpha * mask).max() > 0.5:
                alpha = alpha * mask
            else:
                return self._separate_objects(
                    self._extract_marked_object(image, Patch(mask).trim_margins()), image, noun
                )
        if alpha is not None:
            flattened = 1 - alpha[..., None] * (1 - image)
            if np.ptp(alpha) > 0.5:
                return self._separate_objects(Cutout.from_mask(image, Patch(alpha)), flattened, noun)
            image = flattened
        detections = self._detect_objects(image, noun)
        if len(detections):
            masks = self.context.segment_boxes(image, detections.boxes)
            return select_separate_cutouts(image, masks, detections.scores) or [self._extract_best_object(image, masks)]
        return self.extract_undetected_object(image, noun)

    def extract_undetected_object(self, image: Array, noun: str) -> list[Cutout]:
        """Return the cutout that CLIP matches best with `noun` among SAM's masks and their unions, if there is one."""
        if not self.allow_undetected:
            return []
        masks = self._propose_masks(image)
        groups = merge_touching_masks(masks, image)
        if not groups:
            return []
        mask = groups[0] if get_lemma(noun) in GENERIC_NOUNS else self._select_named_mask(image, groups, masks, noun)
        if mask is None:
            return []
        others = [other for other in masks if is_similar_neighbor(other, mask)]
        return [extract_matted_cutout(image, mask, others)]

    def _detect_objects(self, image: Array, noun: str) -> Detections:
        if self.context.counter is None:
            return Detections.create_empty()
        if not (self._last_detection and self._last_detection[0] is image and self._last_detection[1] == noun):
            self._last_detection = image, noun, self.context.count_objects(image, CountRequest((noun,))).detections
        return self._last_detection[2]

    def _extract_best_object(self, image: Array, masks: Sequence[Patch]) -> Cutout:
        """Return the object of `masks` that is likeliest to be whole, when none is both separate and inside `image`."""

        def get_others(mask: Patch) -> list[Patch]:
            return [other for other in masks if other is not mask]

        def get_defect_rank(mask: Patch) -> tuple[bool, float]:
            occlusion = compute_occluded_fraction(mask, get_others(mask))
            return is_truncated(mask, image), occlusion + 0.1 * compute_contact_fraction(mask, get_others(mask))

        mask = min(masks, key=get_defect_rank)
        if any(get_defect_rank(mask)):
            self.context.notes.append("The object touches another or the image's border, so check that it is whole.")
        return extract_matted_cutout(image, mask, get_others(mask))

    def _propose_masks(self, image: Array) -> list[Patch]:
        """Return SAM's masks of the objects in `image` and of their parts, largest first."""
        context = self.context
        context.report_stage("Cutting out")
        small_image = scale_array(image, min(1, SAM_INPUT_SIZE / max(image.shape[:2])))
        segmenter = context.loader.load_segmenter()
        with context.loader.use_networks(segmenter):
            proposals = segmenter.segment_point_grid(to_tensor(small_image), context.check_cancelled)
        small_masks = {to_instance_mask(proposal): proposal for proposal in proposals}
        box = torch.tensor(get_image_box(image)).float()
        selected = select_foreground_masks(list(small_masks), small_image)[:MAX_PROPOSAL_COUNT]
        return [to_instance_mask(replace(small_masks[mask], box=box)) for mask in selected]

    def _select_named_mask(
        self, image: Array, groups: Sequence[Patch], masks: Sequence[Patch], noun: str
    ) -> Patch | None:
        """Return the largest of `groups` and `masks` that matches `noun` as well as any, or its best member."""
        candidates = [*groups, *masks]
        namer = self.context.loader.load_namer()
        with self.context.loader.use_networks(namer), torch.no_grad():
            embeddings = torch.cat([namer.embed_crops(*_isolate_object(image, mask)) for mask in candidates])
            classes = namer.embed_classes(noun, ())
        margins = dict(zip(candidates, compute_class_margins(embeddings, classes).tolist(), strict=True))
        best_margin = max(margins.values())
        if self.context.counter and best_margin < MIN_UNDETECTED_CLASS_MARGIN:
            return None
        matches = [mask for mask in candidates if margins[mask] > best_margin - SAME_NAME_LOGIT_MARGIN]
        largest = max(matches, key=lambda mask: mask.values.sum())
        members = find_group_members(largest, matches)
        return max(members, key=margins.__getitem__, default=largest)

    def _extract_marked_object(self, image: Array, mask: Patch) -> Cutout:
        """Return the cutout of an exact `mask` as it is, and of a painted one the object that it marks."""
        refined = mask if is_edge_aligned(image, mask) else self._refine_painted_mask(image, mask)
        if refined is None:
            self.context.notes.append("No outline was found near the mask, so the object is cut out along the mask.")
        if refined is None or compute_mask_iou(refined, mask) > MIN_EXACT_MASK_IOU:
            return Cutout.from_mask(image, mask)
        self.context.notes.append("The painted mask was refined to the object's outline.")
        return extract_matted_cutout(image, refined)

    def _refine_painted_mask(self, image: Array, paint: Patch) -> Patch | None:
        """Segment around `paint`, and then the full image, in which an object under a short stroke is complete."""
        counter = self.context.counter
        if counter and not counter.requires_verifier:
            return self.context.segment_boxes(image, to_boxes([paint]))[0]
        image_box = get_image_box(image)
        for box in dict.fromkeys(
            [pad_box(paint.box, PAINT_CONTEXT_RATIO * max(paint.values.shape), image_box), image_box]
        ):
            crop = crop_array(image, box)
            if mask := select_painted_mask(self._propose_masks(crop), paint.translate_by(-box[0], -box[1]), crop):
                return mask.translate_by(*box[:2])
        return None

    def _separate_objects(self, cutout: Cutout, image: Array, noun: str) -> list[Cutout]:
        """Split a masked `cutout` if its components are the objects detected in `image`, or else record any doubt."""
        mask = cutout.foreground.mask
        boxes = self._detect_objects(image, noun).boxes
        is_inside = compute_box_ioa(boxes, to_boxes([mask]))[:, 0] > MIN_DETECTION_IOA
        coverages = [mask.to_array(tuple(box)).mean() for box in boxes[is_inside].round().long().tolist()]
        object_count = sum(coverage > MIN_DETECTION_COVERAGE for coverage in coverages)
        components = split_components(mask)
        if object_count == len(components) > 1:
            return [cutout.crop_to(component) for component in components]
        if (object_count or len(components)) > 1:
            self.ambiguous_cutouts.add(cutout)
        return [cutout]


def select_separate_cutouts(
    image: Array, masks: Sequence[Patch], scores: Tensor, *, is_render: bool = False
) -> list[Cutout]:
    """Cut out the `masks` that have a high score, lie inside `image` and touch no other."""
    cutouts = []
    for mask, score in zip(masks, scores, strict=True):
        others = [other for other in masks if other is not mask]
        if score > HIGH_CONFIDENCE and not is_truncated(mask, image) and not compute_contact_fraction(mask, others):
            cutouts.append(extract_matted_cutout(image, mask, others, always_keep_shadow=is_render))
    return cutouts


def _isolate_object(image: Array, mask: Patch) -> tuple[Tensor, Tensor]:
    """Return an image [1, 3, H, W] of the object alone on white, and its box [1, 4]."""
    box = pad_box(mask.box, 0.1 * mask.size)
    isolated = np.ones((box[3] - box[1], box[2] - box[0], 3), np.float32)
    Cutout.from_mask(image, mask).foreground.draw_on(isolated, origin=box[:2])
    return to_tensor(isolated), torch.tensor([get_image_box(isolated)]).float()
