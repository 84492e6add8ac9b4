"""Merges the boxes of several networks into candidates, and describes each candidate for the confidence model."""

from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from scipy.optimize import linear_sum_assignment
from torch import Tensor
from torchvision.ops import box_area, box_iou

from .boxes import compute_row_max, get_box_sizes, is_at_border
from .proposals import Proposals
from .types import Detections

MIN_CANDIDATE_SCORE = 0.2  # from any one network
MIN_AFFINITY = 0.3  # between a network's box and the candidate that it joins
DUPLICATE_IOU_THRESHOLD = 0.65  # a box that joins no candidate, and overlaps one by this much, starts no new one
ANCHOR_DISTANCE_RATIO = 0.2  # of an object's size, at which two anchors' affinity has fallen by a factor of e
MAX_CANDIDATE_COUNT = 400
MAX_LOGIT = 5.0


@dataclass(frozen=True)
class Candidates:
    """Everything in one image that any network takes for an object."""

    boxes: Tensor  # [N, 4]
    features: Mapping[str, Tensor]  # each [N], of the order of 1
    cosines: Tensor  # [N, N], between the candidates' DINOv2 descriptors
    object_span: float  # patches across an object in the matcher's feature map
    object_boxes: Tensor | None = None  # [N, 4]: to report in place of `boxes`


class CandidateSet:
    """Associates the boxes of several sources, so that a candidate has at most one from each.

    Anchors come first. Two of them are two candidates even if their boxes coincide.
    """

    def __init__(self, proposal_views: Sequence[Proposals]) -> None:
        self.boxes = torch.zeros(0, 4)  # each the weighted mean of its sources' boxes
        self._weights = torch.zeros(0)
        self._points = torch.zeros(0, 2)  # anchors, or NaN
        self._views: dict[str, list[tuple[Detections, Tensor]]] = defaultdict(list)  # with each candidate's index in it
        for view in proposal_views:
            self.add_source("anchor", view.anchored, weight=0.5, points=view.anchor_points)
        for view in proposal_views:
            self._views["unique"].append((view.unique, self.add_source("proposal", view.dense)))

    def add_source(self, name: str, source: Detections, weight: float = 1, points: Tensor | None = None) -> Tensor:
        """Add a view of the network `name`. Returns each candidate's index in `source`, or -1."""
        iou = box_iou(self.boxes, source.boxes).nan_to_num(0)
        if points is None:
            is_outside = (self._points[:, None] < source.boxes[:, :2]) | (self._points[:, None] > source.boxes[:, 2:])
            affinities = iou.where(~is_outside.any(-1), 0.6 * iou)
        else:
            radii = ANCHOR_DISTANCE_RATIO * box_area(source.boxes).clamp(min=1).sqrt()
            affinities = iou.lerp((-(((self._points[:, None] - points).norm(dim=-1) / radii) ** 2)).exp(), 0.6)
        gains = (
            affinities
            * (affinities > MIN_AFFINITY)
            * source.scores
            * (self._weights[:, None].clamp(max=2) + 0.2).sqrt()
        )
        rows, columns = map(torch.from_numpy, linear_sum_assignment(gains, maximize=True))
        is_paired = gains[rows, columns] > 0
        rows, columns = rows[is_paired], columns[is_paired]
        weights = weight * source.scores**2
        self._weights[rows] += weights[columns]
        self.boxes[rows] = self.boxes[rows].lerp(
            source.boxes[columns], (weights[columns] / self._weights[rows])[:, None]
        )

        is_new = (source.scores > MIN_CANDIDATE_SCORE) & (get_box_sizes(source.boxes) > 1).all(1)
        if points is None:
            is_new &= compute_row_max(iou.T) < DUPLICATE_IOU_THRESHOLD
            points = torch.full((len(source), 2), torch.nan)
        new_columns = is_new.index_fill(0, columns, False).nonzero()[: MAX_CANDIDATE_COUNT - len(self.boxes), 0]
        indices = torch.cat([torch.full((len(self.boxes),), -1).index_put((rows,), columns), new_columns])
        self.boxes = torch.cat([self.boxes, source.boxes[new_columns]])
        self._weights = torch.cat([self._weights, weights[new_columns]])
        self._points = torch.cat([self._points, points[new_columns]])
        self._views[name].append((source, indices))
        return indices

    def get_scores(self, name: str) -> Tensor:
        """Return the scores [views, N] of the network `name`. They are 0 where it found nothing."""
        return torch.stack(
            [F.pad(source.scores, (0, 1))[self._pad_indices(indices)] for source, indices in self._views[name]]
        )

    def select_boxes(self) -> Tensor:
        """Return each candidate's medoid box [N, 4]. In the mean, one merged box would add half of a neighbor."""
        names = [name for name in self._views if name not in ("unique", "objectness")]  # those repeat another's boxes
        views = [view for name in names for view in self._views[name]]
        boxes = torch.stack(
            [F.pad(source.boxes, (0, 0, 0, 1))[self._pad_indices(indices)] for source, indices in views], 1
        )
        scores = torch.cat([self.get_scores(name) for name in names]).T
        agreements = scores * (torch.vmap(box_iou)(boxes, boxes).nan_to_num(0) * scores[:, None]).sum(2)
        medoids = boxes[torch.arange(len(boxes)), agreements.argmax(1)]
        return medoids.where(scores.any(1, keepdim=True), self.boxes)

    def _pad_indices(self, indices: Tensor) -> Tensor:
        """Append -1 for the candidates that later sources added."""
        return F.pad(indices, (0, len(self.boxes) - len(indices)), value=-1)

    def describe_sources(self) -> dict[str, Tensor]:
        """Return each network's mean and highest score over its views, and how well its boxes fit."""
        features = {}
        for name, views in self._views.items():
            scores = self.get_scores(name)
            overlaps = torch.stack(
                [compute_row_max(box_iou(self.boxes, view.boxes) * view.scores) for view, _ in views]
            )
            features[f"{name}_mean"] = 2 * scores.mean(0)
            features[f"{name}_max"] = scores.amax(0).logit().clamp(-MAX_LOGIT, MAX_LOGIT) / 2
            features[f"{name}_overlap"] = 2 * overlaps.mean(0)
        return features


def add_exemplar_means(
    features: Mapping[str, Tensor], names: Sequence[str], boxes: Tensor, exemplars: Tensor
) -> dict[str, Tensor]:
    """Add the exemplars' mean of each of `names`, which shows how far that network can be trusted in this image."""
    indices = box_iou(exemplars, boxes).argmax(1)
    return {**features, **{f"exemplar_{name}": features[name][indices].mean().expand(len(boxes)) for name in names}}


def describe_appearance(
    boxes: Tensor, exemplars: Tensor, extract_descriptors: Callable[[Tensor], Tensor], image_size: Sequence[int]
) -> tuple[dict[str, Tensor], Tensor]:
    """Return the features that compare `boxes` with `exemplars` and with the image, and the boxes' cosines [N, N]."""
    descriptors = extract_descriptors(boxes)
    prototype = F.normalize(extract_descriptors(exemplars).mean(0), dim=0)
    log_sizes = get_box_sizes(boxes).clamp(min=1).log()
    size_ratios = log_sizes - get_box_sizes(exemplars).clamp(min=1).log().quantile(0.5, 0)
    features = {
        "exemplar_cosine": 4 * (descriptors @ prototype - 0.75),
        "size_ratio": size_ratios.sum(1).clamp(-4, 4) / 1.5,
        "aspect_difference": size_ratios.diff().abs()[:, 0].clamp(max=2),
        "image_fraction": (box_area(boxes).clamp(min=1) / (image_size[0] * image_size[1])).log() / 2 + 1.5,
        "is_at_border": is_at_border(boxes, image_size).float(),
    }
    return features, descriptors @ descriptors.T
