"""Counts the objects in an image."""

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from ..core.prompts.request import parse_request
from . import options
from .models import create_counter_config, get_loader

if TYPE_CHECKING:
    from ..counters.exemplar_counter import ExemplarCounter
    from ..counters.types import ImageCounts
    from .boxes import BoxInput
    from .images import CountingImage, ImageInput

Exemplar: TypeAlias = "BoxInput | ExemplarCounter"


def count_objects(
    image: "ImageInput | CountingImage",
    noun: str = "",
    count: int | None = None,
    *,
    exemplar: "Exemplar | None" = None,
    detector: str = "auto",
    threshold: float = 0.0,
    boxes: "BoxInput | None" = None,
    box_labels: Sequence[str] = (),
    with_masks: bool = False,
) -> "ImageCounts":
    """Count the objects in `image`. The result's boxes are in the pixels of the upright image.

    Args:
        image: A path, a PIL image, or an array or tensor with 1 to 4 channels: uint8, uint16, or float in 0..1.
        noun: "apples", "red apples, oranges", or with target counts, "3 cats and 2 dogs".
        count: The target count of a single noun. With a target, `verified` also requires the count to equal it.
        exemplar: Counts whatever resembles one object, with no detector: its box in `image` as x0, y0, x1, y1,
            a list of such boxes, or the result of `load_exemplar`.
        detector: auto, detr, clip, owlv2, rt-detr, yolos, demo, a hub id, a directory or a YOLO .pt file.
        threshold: The score at which a box is counted. 0 is the detector's default.
        boxes: The box of every object, as x0, y0, x1, y1. They are the count, in place of the counter's.
        box_labels: The noun of each of `boxes`, which several nouns require.
        with_masks: Whether to compute `detections.masks`, which may download SAM.
    """
    options.validate_box_labels(box_labels, has_boxes=boxes is not None)
    request = parse_request(options.get_noun(noun, has_exemplar=exemplar is not None), count)

    from ..core.pipelines.count import run_count
    from ..core.pipelines.given_boxes import count_given_boxes
    from ..counters.exemplar_counter import ExemplarCounter
    from .boxes import scale_counts, to_boxes
    from .images import load_counting_image

    counting_image = load_counting_image(image)
    size = counting_image.height, counting_image.width
    reduced_boxes = None
    if boxes is not None:
        given_boxes = to_boxes(boxes, "boxes")
        given_counts = count_given_boxes(given_boxes, box_labels, request, size)  # its errors quote the user's pixels
        if not with_masks:
            return given_counts
        reduced_boxes = given_boxes / counting_image.reduction_factor
    if exemplar is not None and not isinstance(exemplar, ExemplarCounter):
        exemplar = load_exemplar(counting_image, exemplar)
    counts = run_count(
        counting_image.pixels,
        request,
        loader=get_loader(),
        counter_config=create_counter_config(detector, threshold, exemplar_counter=exemplar),
        boxes=reduced_boxes,
        box_labels=box_labels,
        with_masks=with_masks,
    )
    return scale_counts(counts, counting_image.reduction_factor, size)


def load_exemplar(image: "ImageInput | CountingImage", box: "BoxInput") -> "ExemplarCounter":
    """Return an `exemplar` for other images, from the object in `box` (x0, y0, x1, y1) of `image`, or from several."""
    from .boxes import to_boxes
    from .images import load_counting_image

    counting_image = load_counting_image(image)
    boxes = to_boxes(box, "exemplar") / counting_image.reduction_factor
    return get_loader().load_exemplar_counter(counting_image.pixels, boxes)
