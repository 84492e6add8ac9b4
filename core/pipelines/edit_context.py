"""Runs the models for fixing or arranging one image. Images are NumPy [H, W, 3] here, as in core/editing."""

import time
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import torch
from torch import Tensor

from ...counters.backbones import DinoBackbone
from ...counters.segmentation import estimate_masks, separate_masks
from ...counters.types import ImageCounts, ObjectCounter
from ..backends.base import Backend, ImageEditor, InpaintOutput
from ..budget import Budget
from ..editing.fill import PATCH_MATCH, Inpainter
from ..editing.instance_masks import to_instance_mask
from ..editing.patch import Patch, resize_array
from ..editing.planner import Edit
from ..editing.quality import EditQuality, extract_patch_features, get_model_name, load_quality_models
from ..editing.quality_features import measure_edit
from ..errors import BudgetExceededError
from ..image_io.tensors import Array, flatten_alpha, to_array, to_tensor
from ..model_loader import ModelLoader
from ..prompts.request import CountRequest
from ..reporting import format_edit_summary
from ..results import Attempt, PipelineResult, ProgressCallback, ProgressEvent
from ..validation import MAX_SEED
from .configs import EditConfig

DEFAULT_RENDER_BUDGET = 6
MAX_OTHER_SAM_BOXES = 6


def to_boxes(patches: Sequence[Patch]) -> Tensor:
    """Return the xyxy boxes [N, 4] of `patches`."""
    return torch.tensor([patch.box for patch in patches]).float().view(-1, 4)


@dataclass
class EditContext:
    """Counts, segments, checks and inpaints within a budget. Every stage reports progress, and can be cancelled."""

    loader: ModelLoader
    counter: ObjectCounter | None  # None while arranging has yet to create an exemplar counter
    backend: Backend | None
    config: EditConfig
    on_progress: ProgressCallback | None = None
    to_srgb: Callable[[Array], Array] | None = None  # applied before counting
    notes: list[str] = field(default_factory=list)  # for the user
    editor: ImageEditor | None = None

    def __post_init__(self) -> None:
        self.render_budget = Budget(DEFAULT_RENDER_BUDGET if self.config.budget is None else self.config.budget)
        self.last_output: InpaintOutput | None = None
        self._denoiser_calls = 0
        self._start_time = time.perf_counter()
        self._stage = ""

    def report_stage(self, stage: str, image: Array | None = None) -> None:
        self._stage = stage
        if self.on_progress:
            self.on_progress(ProgressEvent(stage, None if image is None else to_tensor(image)))

    def check_cancelled(self) -> None:
        """Report the current stage again, so that `on_progress` can raise."""
        self.report_stage(self._stage)

    def count_objects(self, image: Array, request: CountRequest) -> ImageCounts:
        assert self.counter
        self.report_stage("Counting", image)
        srgb_image = to_tensor(self.to_srgb(image) if self.to_srgb else image)
        with self.loader.use_networks(self.counter):
            return ImageCounts(request, self.counter.count_objects(srgb_image, request.nouns))

    def segment_boxes(self, image: Array, boxes: Tensor, other_boxes: Tensor = torch.zeros(0, 4)) -> list[Patch]:
        """Return a mask for each of `boxes` [N, 4]: from SAM, or from colors if the counter allows no download.

        The masks of `other_boxes` follow. They may overlap any other, and only the first few are from SAM.
        """
        self.report_stage("Cutting out")
        if not len(boxes):
            return []
        all_boxes = torch.cat([boxes, other_boxes])
        masks = []
        if not self.counter or self.counter.requires_verifier:
            segmenter = self.loader.load_segmenter()
            sam_boxes = all_boxes[: len(boxes) + MAX_OTHER_SAM_BOXES]
            with self.loader.use_networks(segmenter):
                masks = segmenter.segment_boxes(to_tensor(image), sam_boxes, self.check_cancelled)
            masks[: len(boxes)] = separate_masks(masks[: len(boxes)], boxes)
        masks += estimate_masks(to_tensor(image), all_boxes[len(masks) :])
        return [to_instance_mask(mask) for mask in masks]

    def load_inpainter(self) -> Inpainter:
        """Return LaMa, or PatchMatch if that is not available or the counter allows no download."""
        if self.counter and not self.counter.requires_verifier:
            return PATCH_MATCH
        lama = self.loader.load_inpainter()
        if (note := self.loader.inpainter_note) and note not in self.notes:
            self.notes.append(note)
        if lama is None:
            return PATCH_MATCH

        def fill_hole(image: Array, is_hole: Array, _is_excluded: Array) -> Array:
            with self.loader.use_networks(lama):
                return lama.fill_hole(image, is_hole)

        return Inpainter(fill_hole, lama.working_size)

    def check_quality(
        self, image: Array, edit: Edit, layers: Sequence[Patch], other_masks: Sequence[Patch]
    ) -> EditQuality:
        """Rate `edit`, which draws `layers` on `image`: with DINOv2, or without if the counter allows no download."""
        assert self.counter
        self.check_cancelled()
        uses_backbone = self.counter.requires_verifier
        if uses_backbone:
            matcher = self.loader.load_matcher(DinoBackbone)
            with self.loader.use_networks(matcher):
                extract_features = partial(extract_patch_features, matcher.backbone)
                features = measure_edit(image, edit, layers, other_masks, extract_features, self.to_srgb)
        else:
            features = measure_edit(image, edit, layers, other_masks, None, self.to_srgb)
        model = load_quality_models()[get_model_name(edit.count_change, uses_backbone=uses_backbone)]
        return model.predict_quality(features)

    def has_budget_for(self, strength: float) -> bool:
        """Return whether a required render may run. The default budget limits only optional ones."""
        return self.config.budget is None or self.render_budget.can_spend(1)

    def can_resample(self, strength: float) -> bool:
        """Return whether an optional render may run."""
        return self.backend is not None and self.render_budget.can_spend(1) and self.has_budget_for(strength)

    def spend_budget(self, step_count: int) -> None:
        """Record one render of `step_count` denoising steps."""
        self.render_budget.spend(1)
        self._denoiser_calls += step_count

    def inpaint_image(self, text: str, image: Array, *, strength: float, mask: Array | None = None) -> Array:
        """Inpaint `image` at the backend's resolution, and resize the output back. `mask` is 1 where it may change."""
        assert self.backend
        if not self.has_budget_for(strength):
            raise BudgetExceededError(f"Another render at strength {strength:.2f} would exceed `budget`.")
        self.report_stage("Drawing" if strength == 1 else f"Resampling at {strength:.2f}")
        multiple = self.backend.size_multiple
        scale = self.backend.resolution / np.sqrt(image.shape[0] * image.shape[1])
        height, width = (multiple * max(2, round(length * scale / multiple)) for length in image.shape[:2])
        seed = (self.config.seed + int(self.render_budget.used)) % (MAX_SEED + 1)
        self.spend_budget(self.backend.get_step_cost(strength))
        self.last_output = self.backend.inpaint_image(
            text,
            to_tensor(resize_array(image, width, height)),
            strength=strength,
            seed=seed,
            mask=None if mask is None else torch.from_numpy(resize_array(mask, width, height)),
        )
        output = to_array(flatten_alpha(self.last_output.image).nan_to_num(0).clamp(0, 1))
        return resize_array(output, width=image.shape[1], height=image.shape[0])

    def create_result(self, baseline: Attempt, best: Attempt, description: str) -> PipelineResult:
        """Return the result with this context's notes and cost. `description` is the summary's second line."""
        cost = self.render_budget.used
        seconds = time.perf_counter() - self._start_time
        notes = self.notes
        summary = format_edit_summary(baseline, best, description=description, notes=notes, cost=cost, seconds=seconds)
        return PipelineResult(baseline, best, summary, notes, cost, seconds, denoiser_calls=self._denoiser_calls)
