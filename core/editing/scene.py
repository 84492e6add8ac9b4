"""The objects of an image that is edited: the counted ones, what they carry, and the others."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

from .instance_masks import compute_contact_fraction, compute_coverage
from .patch import Patch, merge_masks

_MAX_DUPLICATE_FRACTION = 0.5  # of a mask; with more in earlier masks, it is a part or a group of those objects
_MIN_SUPPORT_CONTACT = 0.55  # of the ring around an object, for a surface that it lies on, such as a plate
_MIN_ATTACHMENT_CONTACT = 0.12  # of the ring around the attachment
_MAX_ATTACHMENT_AREA = 1.0  # relative to the object's
_MIN_ATTACHMENT_HEIGHT = 0.2  # of its base above the object's, in object heights; what is lower stands on the ground


@dataclass(frozen=True, eq=False)
class Instance:
    """A counted object."""

    noun_index: int
    instance_id: int
    mask: Patch
    score: float
    has_wrong_color: bool = False
    attachments: tuple[Patch, ...] = ()  # what it carries or wears, such as a rider


def add_other_objects(instances: Sequence[Instance], masks: Sequence[Patch]) -> tuple[list[Instance], list[Patch]]:
    """Return `instances` with their attachments, and the masks of all objects that are not counted.

    `masks` are of objects of any class, best first. Duplicates, and surfaces that an instance lies on, are left out.
    """
    counted_masks = [instance.mask for instance in instances]
    other_masks: list[Patch] = []
    for mask in masks:
        is_taken = merge_masks([*counted_masks, *other_masks], mask.box)
        if compute_coverage(mask, Patch(is_taken, mask.x, mask.y)) > _MAX_DUPLICATE_FRACTION:
            continue
        other = Patch(mask.values * (1 - is_taken), mask.x, mask.y).trim_margins()
        if all(compute_contact_fraction(mask, [other]) < _MIN_SUPPORT_CONTACT for mask in counted_masks):
            other_masks.append(other)
    carriers = {other: _find_carrier(other, instances) for other in other_masks}
    return [
        replace(instance, attachments=tuple(other for other in other_masks if carriers[other] is instance))
        for instance in instances
    ], other_masks


def _find_carrier(mask: Patch, instances: Sequence[Instance]) -> Instance | None:
    """Return the larger object that `mask` touches most and is centered over, without reaching its base."""
    center = (mask.box[0] + mask.box[2]) / 2
    contacts = {
        instance: compute_contact_fraction(mask, [instance.mask])
        for instance in instances
        if instance.mask.box[0] < center < instance.mask.box[2]
        and mask.box[3] < instance.mask.box[3] - _MIN_ATTACHMENT_HEIGHT * len(instance.mask.values)
        and mask.values.sum() < _MAX_ATTACHMENT_AREA * instance.mask.values.sum()
    }
    carrier = max(contacts, key=contacts.__getitem__, default=None)
    return carrier if carrier and contacts[carrier] > _MIN_ATTACHMENT_CONTACT else None
