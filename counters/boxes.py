"""Box geometry and filtering. Boxes are xyxy in pixels, and `image_size` is (height, width)."""

from collections.abc import Iterator, Sequence

import torch
import torch.nn.functional as F
from torch import Tensor
from torchvision.ops import box_area, nms

from .calibration import COUNT_THRESHOLD, HIGH_CONFIDENCE, MIN_SCORE

PixelBox = tuple[int, int, int, int]

NMS_IOU_THRESHOLD = 0.5
MAX_BOXES_BEFORE_NMS = 600
CONTAINMENT_IOA_THRESHOLD = 0.8
MIN_BORDER_AREA_RATIO = 0.25  # to the area of nearby objects, for a box at the image border
MIN_AREA_RATIO = 0.04  # for any other box, unless it has high confidence
MIN_GROUP_COVERAGE = 0.35  # the fraction of a box that the boxes inside it must cover to be a group
MIN_PART_AREA_RATIO = 0.1  # a smaller positive box inside another is a distant object
MIN_DENSE_COUNT = 12  # objects in dense occlusion
MIN_DENSE_OCCLUSION = 0.22  # the mean fraction of a box that lies in others


def get_box_sizes(boxes: Tensor) -> Tensor:
    """Return the widths and heights [..., 2] of `boxes` [..., 4]."""
    return boxes[..., 2:] - boxes[..., :2]


def get_box_centers(boxes: Tensor) -> Tensor:
    return (boxes[..., :2] + boxes[..., 2:]) / 2


def inset_boxes(boxes: Tensor, fraction: float) -> Tensor:
    """Shift each edge of `boxes` [N, 4] inwards by `fraction` of the box's size."""
    return boxes + get_box_sizes(boxes).repeat(1, 2) * boxes.new_tensor([fraction, fraction, -fraction, -fraction])


def compute_box_ioa(boxes1: Tensor, boxes2: Tensor) -> Tensor:
    """Return the [N, M] intersection areas divided by the areas of `boxes1`."""
    top_left = boxes1[:, None, :2].maximum(boxes2[:, :2])
    bottom_right = boxes1[:, None, 2:].minimum(boxes2[:, 2:])
    return (bottom_right - top_left).clamp(min=0).prod(-1) / box_area(boxes1).clamp(min=1e-6)[:, None]


def compute_row_max(values: Tensor) -> Tensor:
    """Return the maximum of each row of `values` [N, M], clamped to at least 0. Returns zeros if M is 0."""
    return F.pad(values, (0, 1)).amax(1)


def compute_occlusion(boxes: Tensor) -> Tensor:
    """Return the fraction [N] of each box that lies in others. Objects seldom fill their boxes, so those are inset."""
    inset = inset_boxes(boxes, 0.05)
    return compute_box_ioa(inset, inset).fill_diagonal_(0).sum(1).clamp(max=1)


def is_densely_occluded(boxes: Tensor) -> bool:
    return len(boxes) >= MIN_DENSE_COUNT and bool(compute_occlusion(boxes).mean() > MIN_DENSE_OCCLUSION)


def is_inside_region(boxes: Tensor, region: Tensor) -> Tensor:
    return (boxes[:, :2] >= region[:2]).all(1) & (boxes[:, 2:] <= region[2:]).all(1)


def is_at_border(boxes: Tensor, image_size: Sequence[int]) -> Tensor:
    """Return the bool mask [N] of the `boxes` that extend into the outer 1 % of the image."""
    interior = boxes.new_tensor([0.01, 0.01, 0.99, 0.99]) * boxes.new_tensor([image_size[1], image_size[0]] * 2)
    return ~is_inside_region(boxes, interior)


def suppress_duplicates(boxes: Tensor, scores: Tensor) -> Tensor:
    """Return indices by descending score, without duplicates, boxes around a group, and weaker boxes on a part."""
    top_indices = scores.topk(min(len(scores), MAX_BOXES_BEFORE_NMS)).indices
    indices = top_indices[nms(boxes[top_indices], scores[top_indices], NMS_IOU_THRESHOLD)]
    scores = scores[indices]
    areas = box_area(boxes[indices])
    contains = compute_box_ioa(boxes[indices], boxes[indices]).T > CONTAINMENT_IOA_THRESHOLD  # [i, j]: i contains j
    is_member = contains & (areas < areas[:, None] / 2) & (scores > (scores[:, None] / 2).clamp(min=MIN_SCORE))
    # A confident box that its members hardly fill is a near object in front of distant ones.
    is_near = (scores > HIGH_CONFIDENCE) & ((is_member * areas).sum(1) < MIN_GROUP_COVERAGE * areas)
    is_group = (is_member.sum(1) >= 2) & ~is_near
    is_distant = is_near[:, None] & (areas < MIN_PART_AREA_RATIO * areas[:, None]) & (scores > COUNT_THRESHOLD)
    is_part = (contains & ~is_group[:, None] & ~is_distant & (scores < 0.8 * scores[:, None])).any(0)
    return indices[~is_group & ~is_part]


def _compute_area_ratios(boxes: Tensor, scores: Tensor) -> Tensor:
    """Return each box's area over the median area of the nearest positive boxes, which allows for perspective."""
    areas = box_area(boxes)
    is_positive = scores > COUNT_THRESHOLD
    if not is_positive.any():
        return torch.ones_like(areas)
    distances = torch.cdist(get_box_centers(boxes), get_box_centers(boxes[is_positive]))
    neighbors = distances.topk(min(5, int(is_positive.sum())), largest=False).indices
    return areas / areas[is_positive][neighbors].median(1).values.clamp(min=1e-6)


def select_countable_boxes(boxes: Tensor, scores: Tensor, image_size: Sequence[int]) -> Tensor:
    """Return the indices from `suppress_duplicates`, without boxes that are far smaller than their neighbors."""
    indices = suppress_duplicates(boxes, scores)
    min_ratios = torch.where(scores[indices] < HIGH_CONFIDENCE, MIN_AREA_RATIO, 0.0)
    min_ratios = torch.where(is_at_border(boxes[indices], image_size), MIN_BORDER_AREA_RATIO, min_ratios)
    return indices[_compute_area_ratios(boxes[indices], scores[indices]) > min_ratios]


def get_row_major_order(boxes: Tensor) -> list[int]:
    """Return the indices of `boxes` row by row. A row is the topmost box, and those with a center level with it."""
    x, y = get_box_centers(boxes).T
    remaining = y.argsort(stable=True).tolist()
    order = []
    while remaining:
        row_bottom = y[remaining[0]] + get_box_sizes(boxes[remaining[0]])[1].abs() / 2
        row = [index for index in remaining if y[index] <= row_bottom]
        order += sorted(row, key=lambda index: float(x[index]))
        remaining = remaining[len(row) :]
    return order


def plan_crops(
    boxes: Tensor, image_size: Sequence[int], min_crop_size: int, context_ratio: float
) -> Iterator[tuple[PixelBox, list[int]]]:
    """Group `boxes` into few crops for a network with a fixed resolution. Yields each crop and its boxes' indices.

    A crop is a square of `min_crop_size` pixels or of `context_ratio` times its largest box, clipped to the image.
    """
    image_wh = torch.tensor([image_size[1], image_size[0]])
    lengths = get_box_sizes(boxes).amax(1)
    remaining = lengths.argsort(descending=True, stable=True).tolist()
    while remaining:
        crop_wh = image_wh.clamp(max=max(min_crop_size, round(context_ratio * float(lengths[remaining[0]]))))
        low, high = image_wh, torch.zeros(2)
        members: list[int] = []
        for index in remaining:
            new_low = low.minimum(boxes[index, :2] - lengths[index] / 4).clamp(min=0)
            new_high = high.maximum(boxes[index, 2:] + lengths[index] / 4).minimum(image_wh)
            if not members or (new_high - new_low <= crop_wh).all():
                low, high = new_low, new_high
                members.append(index)
        corner = ((low + high - crop_wh) / 2).round().long().clamp(min=0).minimum(image_wh - crop_wh)
        x0, y0, x1, y1 = torch.cat([corner, corner + crop_wh]).tolist()
        yield (x0, y0, x1, y1), members
        remaining = [index for index in remaining if index not in members]


def compute_box_heatmap(boxes: Tensor, scores: Tensor, height: int, width: int) -> Tensor:
    """Return the sum [height, width] of one Gaussian per box, whose peak is the box's score."""
    centers = get_box_centers(boxes)
    sigmas = (get_box_sizes(boxes) / 4).clamp(min=1)
    x = torch.exp(-0.5 * ((torch.arange(width) - centers[:, :1]) / sigmas[:, :1]) ** 2)
    y = torch.exp(-0.5 * ((torch.arange(height) - centers[:, 1:]) / sigmas[:, 1:]) ** 2)
    return (y.T * scores) @ x
