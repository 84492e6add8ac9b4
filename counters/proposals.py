"""Finds objects whatever their class, with a small head on DINOv2's patch features.

It starts from no detector's box and from no exemplar, so it separates objects that a detector has merged. It also finds
each object's anchor: the part that it has one of, such as a head, which stays apart where two bodies overlap.
`scripts/train_proposal_head` trains it on a generator's images, in which objects are large and overlap.
"""

import math
from dataclasses import dataclass
from typing import NamedTuple

import torch
import torch.nn.functional as F
from safetensors.torch import load_file
from torch import Tensor, nn
from torchvision.ops import Conv2dNormActivation, box_area, box_iou, clip_boxes_to_image, nms

from .backbones import FEATURE_DIM, LAYER_COUNT, Backbone
from .calibration import MIN_SCORE
from .matcher import CELLS_PER_PATCH, HEAD_DIRECTORY, NEIGHBOR_OFFSETS, FeatureMap, compute_affinities, get_cell_centers
from .tta import View
from .types import Detections

HEAD_PATH = HEAD_DIRECTORY / "proposals.safetensors"
DEFAULT_PATCH_COUNT = 1024  # per image, as in training
PROJECTION_DIM = 112
HIDDEN_DIM = 64
DILATIONS = (1, 2, 4, 1, 3, 5, 2, 1)
PROPOSAL_IOU_THRESHOLD = 0.5
ANCHOR_REGION_RATIO = 0.4  # of the box, around an anchor, for its descriptor
ANCHOR_SUPPRESSION_RATIO = 0.15  # of an object's size, within which two anchors are one
AFFINITY_CHANNEL_STRIDE = 3  # a third of the channels give nearly the same cosines


class HeadOutput(NamedTuple):
    """One row for each of the P patches."""

    dense_logits: Tensor  # [B, P]: several patches of an object are positive
    unique_logits: Tensor  # [B, P]: one patch of an object is positive, so the probabilities add up to a count
    boxes: Tensor  # [B, P, 4], in patches
    anchor_logits: Tensor  # [B, rows * CELLS_PER_PATCH, columns * CELLS_PER_PATCH]
    anchor_boxes: Tensor  # [B, P, 4]: of the object whose anchor is near the patch


@dataclass(frozen=True)
class Proposals:
    """The objects in one view of an image, in the image's pixels."""

    dense: Detections
    unique: Detections  # the same boxes, scored by the other logit
    anchored: Detections  # one box per anchor; they may coincide
    anchor_points: Tensor  # [N, 2]
    feature_map: FeatureMap

    def extract_descriptors(self, boxes: Tensor) -> Tensor:
        """Return unit vectors [N, FEATURE_DIM]. The middle of a box may show an occluder, so its anchor counts too."""
        descriptors = self.feature_map.extract_descriptors(boxes)
        if not len(self.anchored):
            return descriptors
        weights, indices = (box_iou(boxes, self.anchored.boxes) ** 2 * self.anchored.scores).max(1)
        points = self.anchor_points[indices].repeat(1, 2)
        anchor_descriptors = self.feature_map.extract_descriptors(points.lerp(boxes, ANCHOR_REGION_RATIO))
        return F.normalize(descriptors.lerp(anchor_descriptors, (2.5 * weights[:, None]).clamp(max=0.7)))


def get_patch_centers(row_count: int, column_count: int) -> Tensor:
    """Return x and y [row_count * column_count, 2]."""
    return torch.cartesian_prod(torch.arange(row_count), torch.arange(column_count)).flip(1) + 0.5


def _decode_boxes(log_distances: Tensor) -> Tensor:
    """Convert the log distances [B, 4, rows, columns] from each patch to the four edges to boxes [B, P, 4]."""
    centers = get_patch_centers(*log_distances.shape[-2:])
    before, after = (log_distances + 1).clamp(max=4).exp().flatten(2).mT.split(2, -1)
    return torch.cat([centers - before, centers + after], -1)


def _find_anchors(logits: Tensor, boxes: Tensor) -> tuple[Detections, Tensor]:
    """Return the objects at the peaks of one image's anchor `logits`, and those points [N, 2], in patches."""
    heatmap = logits.sigmoid()
    is_peak = (F.max_pool2d(heatmap[None], 3, stride=1, padding=1)[0] == heatmap) & (heatmap > MIN_SCORE)
    points = get_cell_centers(*heatmap.shape).permute(1, 2, 0)[is_peak]
    x, y = points.long().T
    peaks = Detections(boxes.view(len(heatmap) // CELLS_PER_PATCH, -1, 4)[y, x], heatmap[is_peak])
    radii = ANCHOR_SUPPRESSION_RATIO * box_area(peaks.boxes).sqrt()[:, None] / 2
    indices = nms(torch.cat([points - radii, points + radii], 1), peaks.scores, iou_threshold=0)
    return peaks[indices], points[indices]


class ProposalHead(nn.Module):
    def __init__(self) -> None:
        super().__init__()
        projection = Conv2dNormActivation(LAYER_COUNT * FEATURE_DIM, PROJECTION_DIM, 1)
        self.project = nn.Sequential(nn.Dropout2d(0.15), projection)
        input_dim = PROJECTION_DIM + LAYER_COUNT * len(NEIGHBOR_OFFSETS)
        self.mix = nn.Sequential(nn.BatchNorm2d(input_dim), Conv2dNormActivation(input_dim, HIDDEN_DIM, 1))
        self.blocks = nn.ModuleList(Conv2dNormActivation(HIDDEN_DIM, HIDDEN_DIM, dilation=d) for d in DILATIONS)
        self.dense = nn.Conv2d(HIDDEN_DIM, 5, 1)
        self.unique = nn.Sequential(Conv2dNormActivation(HIDDEN_DIM + 1, 32), nn.Conv2d(32, 1, 3, padding=1))
        self.anchor_blocks = nn.Sequential(
            Conv2dNormActivation(HIDDEN_DIM + PROJECTION_DIM, HIDDEN_DIM, 1),
            Conv2dNormActivation(HIDDEN_DIM, HIDDEN_DIM),
        )
        self.anchor = nn.Conv2d(HIDDEN_DIM, CELLS_PER_PATCH**2 + 4, 3, padding=1)

    def forward(self, features: Tensor) -> HeadOutput:
        affinities = compute_affinities(features[:, ::AFFINITY_CHANNEL_STRIDE])
        projection = self.project(features)
        hidden = self.mix(torch.cat([projection, affinities], 1))
        for block in self.blocks:
            hidden = hidden + block(hidden)
        logits, log_distances = (self.dense(hidden) / 3).split([1, 4], 1)
        peak_gaps = (logits - F.max_pool2d(logits, 3, stride=1, padding=1)).detach()
        unique_logits = self.unique(torch.cat([hidden, peak_gaps], 1)) + logits.detach()
        anchor_output = self.anchor(self.anchor_blocks(torch.cat([hidden, projection], 1))) / 3
        anchor_logits, anchor_log_distances = anchor_output.split([CELLS_PER_PATCH**2, 4], 1)
        return HeadOutput(
            dense_logits=logits.flatten(1) - 3,
            unique_logits=unique_logits.flatten(1) - 5,
            boxes=_decode_boxes(log_distances),
            anchor_logits=F.pixel_shuffle(anchor_logits, CELLS_PER_PATCH)[:, 0] - 3,
            anchor_boxes=_decode_boxes(log_distances + anchor_log_distances),
        )


class ObjectProposer:
    def __init__(self, backbone: Backbone) -> None:
        with torch.device("meta"):  # random initialization would advance the global generator
            head = ProposalHead()
        head.load_state_dict(load_file(HEAD_PATH), assign=True)
        self.backbone = backbone
        self.head = head.float().eval().requires_grad_(False)

    def propose_objects(self, image: Tensor, patch_count: int, *, is_mirrored: bool = False) -> Proposals:
        """Resize `image` to about `patch_count` patches, and run the backbone and the head."""
        height, width = image.shape[-2:]
        scale = math.sqrt(patch_count / (height * width))
        row_count, column_count = (min(patch_count // 2, max(2, round(size * scale))) for size in (height, width))
        features = self.backbone.extract_features(image.flip(-1) if is_mirrored else image, row_count, column_count)
        output = HeadOutput(*(rows[0] for rows in self.head(features[None])))
        feature_map = FeatureMap(
            features.flip(-1) if is_mirrored else features, image, torch.tensor([0.0, 0, width, height])
        )

        def restore_boxes(boxes: Tensor) -> Tensor:
            return clip_boxes_to_image(
                View(image, 1, is_mirrored).restore_boxes(feature_map.to_pixels(boxes)), (height, width)
            )

        patches = Detections(restore_boxes(output.boxes), output.dense_logits.sigmoid())
        is_kept = patches.scores > MIN_SCORE
        kept = patches[is_kept]
        dense = kept[nms(kept.boxes, kept.scores, PROPOSAL_IOU_THRESHOLD)]
        # A patch adds its probability to the best proposal that its box overlaps.
        is_member = box_iou(dense.boxes, kept.boxes) > PROPOSAL_IOU_THRESHOLD
        is_member &= is_member.cumsum(0) == 1
        unique = Detections(dense.boxes, (is_member.float() @ output.unique_logits[is_kept].sigmoid()).clamp(max=1))
        anchored, points = _find_anchors(output.anchor_logits, output.anchor_boxes)
        anchored = Detections(restore_boxes(anchored.boxes), anchored.scores)
        return Proposals(dense, unique, anchored, restore_boxes(points.repeat(1, 2))[:, :2], feature_map)
