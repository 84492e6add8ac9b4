"""Plans the next edit of an image, which erases or copies one object."""

from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from random import Random

import numpy as np

from ..errors import EditError
from ..image_io.tensors import Array
from .cutouts import Cutout, extract_cutout
from .erasure import compute_erasure_costs, erase_object
from .fill import PATCH_MATCH, Inpainter
from .instance_masks import (
    compute_contact_fraction,
    compute_convexity_defects,
    compute_coverage,
    compute_occluded_fraction,
    compute_raggedness,
    is_fragmented,
    is_truncated,
    merge_occluders,
)
from .marks import find_marked_indices
from .patch import Patch, get_image_box, get_union_box, pad_box, pad_columns
from .placement import CONSTRAINT_LEVELS, Placement, PlacementMap
from .scene import Instance

_MAX_PROTECTED_FRACTION = 0.02  # of an object to erase
_MAX_CONTACT_FRACTION = 0.7  # with more contact to other objects, no background is visible to fill from
_MAX_COPY_COST_GAP = 0.7  # an object so much costlier than the best is not copied, even if only it would fit
_MAX_OCCLUDED_FRACTION = 0.04  # of an object to copy
_MAX_CONVEX_DEFECTS = 0.01  # of a convex object, relative to its area, besides those from rasterization
_MAX_SOURCES_TRIED = 12  # objects for which a placement is searched, per copy
_MAX_SOURCES_COMPARED = 3  # of those that have a placement


@dataclass(frozen=True)
class EditConstraints:
    """User constraints on an edit. Masks are float32 [H, W] at the image's resolution."""

    protected_mask: Array | None = None  # no pixel changes in it
    placement_mask: Array | None = None  # copies go into it
    erase_priority_mask: Array | None = None  # the objects that its strokes touch are erased first
    erase_priority_ids: tuple[int, ...] = ()  # 1-based instance ids, also erased first
    can_extend: bool = False  # widen the canvas if there is no room for a copy

    @property
    def has_erase_marks(self) -> bool:
        return bool(self.erase_priority_ids) or self.erase_priority_mask is not None


@dataclass(frozen=True, eq=False)
class Edit:
    instance: Instance
    count_change: int  # -1 erases `instance`, and 1 copies it
    mask: Patch  # of the erased object, or of the copy
    layer: Patch


def get_edit_masks(edits: Sequence[Edit], count_change: int) -> list[Patch]:
    return [edit.mask for edit in edits if edit.count_change == count_change]


class NoRoomError(EditError):
    """There is an object to copy, but no position for the copy."""


class EditPlanner:
    def __init__(
        self,
        image: Array,
        instances: Sequence[Instance],
        constraints: EditConstraints,
        seed: int,
        *,
        other_masks: Sequence[Patch] = (),
        get_inpainter: Callable[[], Inpainter] = lambda: PATCH_MATCH,
    ) -> None:
        """`other_masks` are the objects that are not counted. No edit changes them, unless they are attachments."""
        self.image = image
        self.instances = instances
        self.constraints = constraints
        self.other_masks = other_masks
        self._get_inpainter = get_inpainter  # called only for an erasure, since it may download
        self.failed_edits: list[Edit] = []  # the caller appends to it, and these are not repeated in the same way
        self._rng = Random(seed)
        self._placement_maps: dict[int, PlacementMap] = {}
        self._cutouts: dict[Instance, Cutout] = {}

    def with_image(self, image: Array, margins: tuple[int, int]) -> "EditPlanner":
        """Return a planner for `image`, which is this one's with `margins` more columns at the left and the right."""
        masks = {mask: mask.translate_by(margins[0], 0) for mask in self.get_masks_after(edits=())}
        instances = [
            replace(
                instance, mask=masks[instance.mask], attachments=tuple(map(masks.__getitem__, instance.attachments))
            )
            for instance in self.instances
        ]
        protected_mask = self.constraints.protected_mask
        constraints = EditConstraints(
            protected_mask=None if protected_mask is None else pad_columns(protected_mask, margins, 0),
            erase_priority_ids=tuple(self.marked_ids),
        )
        other_masks = [masks[mask] for mask in self.other_masks]
        seed = self._rng.getrandbits(32)
        return EditPlanner(
            image, instances, constraints, seed, other_masks=other_masks, get_inpainter=self._get_inpainter
        )

    def select_erasures(self, noun_index: int, count: int) -> list[Instance]:
        """Return up to `count` objects of a noun that may be erased, best first."""
        failures = self._count_failed_erasures()
        protected_mask = self.constraints.protected_mask
        candidates = [
            instance
            for instance in self._get_instances(noun_index)
            if protected_mask is None
            or compute_coverage(instance.mask, Patch(protected_mask)) < _MAX_PROTECTED_FRACTION
        ]

        def get_priority(item: Instance) -> tuple[bool, bool, int, float]:
            return not self.is_marked(item), not item.has_wrong_color, failures[item] // 2, self._erase_costs[item]

        return sorted(candidates, key=get_priority)[:count]

    def plan_erasure(
        self, noun_index: int, current_image: Array, edits: Sequence[Edit], rejected: Sequence[Edit] = ()
    ) -> Edit:
        """Erase one more object of a noun from `current_image`, which has `edits` applied.

        It is an alternative to the `rejected` edits: another object, and a marked one if theirs are marked.
        """
        erased = [edit.instance for edit in edits if edit.count_change < 0]
        candidates = [item for item in self.select_erasures(noun_index, len(self.instances)) if item not in erased]
        if not candidates:
            raise EditError("the remaining objects overlap the `keep` mask")
        if any(instance.has_wrong_color for instance in candidates):
            candidates = [instance for instance in candidates if instance.has_wrong_color or self.is_marked(instance)]
        for edit in rejected:
            is_marked = self.is_marked(edit.instance)
            candidates = [item for item in candidates if self.is_marked(item) == is_marked]
            candidates = [item for item in candidates if item is not edit.instance]
        for instance in candidates:
            neighbor_masks = self._get_remaining_masks([*erased, instance])
            if compute_contact_fraction(instance.mask, neighbor_masks) < _MAX_CONTACT_FRACTION or self.is_marked(
                instance
            ):
                margin_factor = 2 ** self._count_failed_erasures()[instance]  # a part of it may have been left
                layer = erase_object(current_image, instance, neighbor_masks, self._get_inpainter(), margin_factor)
                return Edit(instance, count_change=-1, mask=instance.mask, layer=self.clip_layer(layer))
        raise EditError("every object is surrounded by others, so no background is visible to fill its hole from")

    def plan_addition(self, noun_index: int, edits: Sequence[Edit], rejected: Sequence[Edit] = ()) -> Edit:
        """Add one more copy of an object of a noun, after `edits`. It avoids `rejected` as it does `failed_edits`."""
        failed_edits = [*self.failed_edits, *rejected]
        if not self._get_instances(noun_index):
            raise EditError("there is none to copy")
        sources = [item for item in self._copy_costs if item.noun_index == noun_index and not item.has_wrong_color]
        if not sources:
            raise EditError("every object that could be copied is occluded, or truncated by the image border")
        uses = Counter(edit.instance for edit in [*edits, *failed_edits * 2] if edit.count_change > 0)
        max_cost = min(self._copy_costs[source] for source in sources) + _MAX_COPY_COST_GAP
        sources = [source for source in sources if self._copy_costs[source] < max_cost]
        costs = {source: self._copy_costs[source] + 0.3 * uses[source] for source in sources}
        sources = sorted(sources, key=costs.__getitem__)[:_MAX_SOURCES_TRIED]
        placements = self._find_placements(sources, edits, failed_edits)
        source = min(placements, key=lambda source: costs[source] + placements[source].cost)
        if source not in self._cutouts:
            self._cutouts[source] = self._extract_source(source)
        copy = self._cutouts[source].jitter_appearance(placements[source].scale, self._rng)
        height, width = copy.foreground.values.shape[:2]
        copy = copy.translate_by(placements[source].x - width / 2, placements[source].y - height)
        occluders = merge_occluders(self.get_masks_after(edits), get_union_box([copy.foreground, copy.shadow]))
        layer = self.clip_layer(copy.to_layer([occluders]))
        return Edit(source, count_change=1, mask=copy.foreground.mask, layer=layer)

    def get_masks_after(self, edits: Sequence[Edit]) -> list[Patch]:
        """Return the masks of all objects, counted or not, once `edits` are applied."""
        erased = [edit.instance for edit in edits if edit.count_change < 0]
        return self._get_remaining_masks(erased) + get_edit_masks(edits, count_change=1)

    def is_marked(self, instance: Instance) -> bool:
        """Return whether the user chose `instance` for erasing, by its id or by a stroke."""
        return instance.instance_id in self.marked_ids

    @cached_property
    def marked_ids(self) -> set[int]:
        marks = self.constraints.erase_priority_mask
        indices = () if marks is None else find_marked_indices(marks, [instance.mask for instance in self.instances])
        return {*self.constraints.erase_priority_ids, *(self.instances[index].instance_id for index in indices)}

    def clip_layer(self, layer: Patch) -> Patch:
        """Return `layer` without the pixels that are outside the image or protected."""
        box = pad_box(layer.box, 0, get_image_box(self.image))
        values = layer.to_array(box)
        if self.constraints.protected_mask is not None:
            values *= Patch(self.constraints.protected_mask).to_array(box)[..., None] == 0
        return Patch(values, *box[:2]).trim_margins()

    def _get_instances(self, noun_index: int) -> list[Instance]:
        return [instance for instance in self.instances if instance.noun_index == noun_index]

    def _get_remaining_masks(self, removed: Sequence[Instance]) -> list[Patch]:
        """Return the masks of all objects but `removed` and their attachments."""
        removed_masks = {mask for instance in removed for mask in (instance.mask, *instance.attachments)}
        masks = [instance.mask for instance in self.instances]
        return [mask for mask in (*masks, *self.other_masks) if mask not in removed_masks]

    def _count_failed_erasures(self) -> Counter[Instance]:
        return Counter(edit.instance for edit in self.failed_edits if edit.count_change < 0)

    def _extract_source(self, source: Instance) -> Cutout:
        """The darkness between an object and its neighbors is not its shadow, so contact weakens the shadow."""
        neighbor_masks = self._get_remaining_masks([source])
        cutout = extract_cutout(self.image, source.mask, neighbor_masks)
        weight = np.interp(compute_contact_fraction(source.mask, neighbor_masks), (0, 0.15), (1, 0.35))
        return replace(cutout, shadow=replace(cutout.shadow, values=weight * cutout.shadow.values))

    def _find_placements(
        self, sources: Sequence[Instance], edits: Sequence[Edit], failed_edits: Sequence[Edit]
    ) -> dict[Instance, Placement]:
        """Return placements for the first `sources` that have one, under the strictest constraints that allow any."""
        noun_index = sources[0].noun_index
        region = self.constraints.placement_mask
        if noun_index not in self._placement_maps:
            masks = [instance.mask for instance in self._get_instances(noun_index)]
            self._placement_maps[noun_index] = PlacementMap(
                self.image, masks, self.get_masks_after(edits=()), region, self.constraints.protected_mask
            )
        placement_map = self._placement_maps[noun_index]
        copies = get_edit_masks(edits, count_change=1)
        failures = get_edit_masks(failed_edits, count_change=1)
        for constraints in CONSTRAINT_LEVELS:
            placements = {}
            for source in sources:
                if placement := placement_map.find_placement(source.mask, constraints, copies, failures, self._rng):
                    placements[source] = placement
                if len(placements) == _MAX_SOURCES_COMPARED:
                    break
            if placements:
                return placements
        location = "on the ground near the other objects" if region is None else "in the `add_in` mask"
        raise NoRoomError(f"there is no room for a copy {location}")

    @cached_property
    def _erase_costs(self) -> dict[Instance, float]:
        return dict(
            zip(self.instances, compute_erasure_costs(self.image, self.instances, self.other_masks), strict=True)
        )

    @cached_property
    def _copy_costs(self) -> dict[Instance, float]:
        """For the objects that can be copied: a cost for occlusion, contact, low confidence and an atypical shape."""
        defects = {instance: compute_convexity_defects(instance.mask).sum() for instance in self.instances}
        # In a convex object, such as an orange, every defect is an occlusion, even if the occluder was not detected.
        convex_nouns = {
            item.noun_index for item in defects if defects[item] < _MAX_CONVEX_DEFECTS + 1.2 / item.mask.size
        }
        costs = {}
        for instance in self.instances:
            if is_truncated(instance.mask, self.image) or is_fragmented(instance.mask) or instance.attachments:
                continue
            other_masks = self._get_remaining_masks([instance])
            occlusion = compute_occluded_fraction(instance.mask, other_masks)
            if occlusion >= _MAX_OCCLUDED_FRACTION:
                continue
            if instance.noun_index in convex_nouns:
                occlusion = float(defects[instance])
            contact = compute_contact_fraction(instance.mask, other_masks)
            costs[instance] = 20 * occlusion + 2 * contact + 2 * (1 - instance.score)
            costs[instance] += self._get_shape_cost(instance) + 4 * compute_raggedness(instance.mask)
        return costs

    def _get_shape_cost(self, instance: Instance) -> float:
        """Penalize an object that is thinner or smaller than its class: an undetected object often occludes it."""
        log_shapes = [np.log(other.mask.values.shape) for other in self._get_instances(instance.noun_index)]
        height, width = np.log(instance.mask.values.shape) - np.median(log_shapes, axis=0)
        return float(abs(height - width) + max(0, -height - width) / 2)
