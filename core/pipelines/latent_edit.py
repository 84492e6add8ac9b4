"""Edits a render in its latent, so that a round costs one VAE decoding. That decoding is what gets counted."""

import math
from dataclasses import dataclass, field, replace

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor

from ...counters.boxes import PixelBox
from ...counters.types import ImageCounts, ObjectCounter
from ..backends.base import SIZE_MULTIPLE, Backend, InpaintOutput
from ..budget import Budget
from ..editing.patch import Patch, crop_array, get_image_box, pad_box
from ..errors import BudgetExceededError
from ..image_io.tensors import Array, flatten_alpha, has_transparency, to_array, to_tensor
from ..prompts.request import CountRequest
from ..results import Attempt
from ..validation import MAX_SEED
from .acceptance import count_generated_image
from .edit_context import EditContext

ENCODER_MARGIN = 64  # pixels of context around the changed ones, since a VAE's padding distorts a crop's border
MIN_RESAMPLED_FRACTION = 0.9  # of the changed pixels; the faint edge of a layer is not resampled
SAME_IMAGE_TOLERANCE = 1e-4  # for the rounding error of compositing over white, and undoing it


@dataclass(kw_only=True)
class LatentEditContext(EditContext):
    """Edits `source` within the search's budget. The planner changes pixels, but the user gets a latent."""

    backend: Backend
    counter: ObjectCounter
    source: Attempt
    step_budget: Budget
    _outputs: list[tuple[Array, InpaintOutput]] = field(default_factory=list)  # by the planner's image

    def __post_init__(self) -> None:
        super().__post_init__()
        assert self.source.latent is not None
        self.source_image = to_array(flatten_alpha(self.source.image))
        self.source_latent = self.source.latent
        self._is_transparent = has_transparency(self.source.image)
        self._outputs.append((self.source_image, InpaintOutput(self.source.image, self.source_latent)))

    @property
    def can_resample_latent(self) -> bool:
        """False for a hires pass above the model's resolution, and for an alpha channel, which the planner lacks."""
        return round(Patch(self.source_image).size) <= self.backend.resolution and not self._is_transparent

    def has_budget_for(self, strength: float) -> bool:
        return self.step_budget.can_spend(self.backend.get_step_cost(strength))

    def spend_budget(self, step_count: int) -> None:
        super().spend_budget(step_count)
        self.step_budget.spend(step_count)

    def resample_latent(self, text: str, image: Array, *, strength: float, mask: Array) -> Array:
        """Inpaint the latent of `image` where `mask` [H, W] is positive, and return its decoding."""
        if not self.has_budget_for(strength):
            raise BudgetExceededError(f"Another render at strength {strength:.2f} would exceed `budget`.")
        self.report_stage(f"Resampling at {strength:.2f}")
        known_output = self._find_output(image)
        latent = known_output.latent if known_output else self._encode_changes(image, mask)
        seed = (self.config.seed + int(self.render_budget.used)) % (MAX_SEED + 1)
        self.spend_budget(self.backend.get_step_cost(strength))
        output = self.backend.inpaint_image(
            text, to_tensor(image), strength=strength, seed=seed, mask=torch.from_numpy(mask), latent=latent
        )
        self.last_output = output._replace(image=to_tensor(to_array(output.image)))
        return to_array(flatten_alpha(output.image).nan_to_num(0).clamp(0, 1))

    def keep_last_output(self, image: Array) -> None:
        """Use the latest resampling as the latent of `image`, which holds all of its resampled regions."""
        assert self.last_output
        self._outputs.append((image, self.last_output))

    def count_objects(self, image: Array, request: CountRequest) -> ImageCounts:
        self.report_stage("Counting", image)
        return count_generated_image(self._get_output(image).image, request, counter=self.counter, loader=self.loader)

    def create_candidate(self, strategy: str, edited: Attempt, count_change: int) -> Attempt:
        """Return `edited` as a candidate of the search: with its latent, the decoded image and this context's notes."""
        image = to_array(edited.image if self._is_transparent else flatten_alpha(edited.image))
        counts = edited.counts
        if self._find_output(image) is None:  # edits are counted before they get their alpha, so this latent is new
            recount = self.count_objects(image, counts.request)
            counts = counts if recount.verified and recount.counts == counts.counts else recount
        output = self._get_output(image)
        description = " ".join([edited.description, *self.notes])
        candidate = Attempt(strategy, output.image, counts, output.latent, self.source.params, self.source)
        return replace(candidate, description=description, count_change=count_change, quality=edited.quality)

    def _find_output(self, image: Array) -> InpaintOutput | None:
        """Return the first output for `image`, so that the one that was counted is the one that is returned."""
        for known_image, output in self._outputs:
            if known_image.shape == image.shape and np.abs(known_image - image).max() < SAME_IMAGE_TOLERANCE:
                return output
        return None

    def _get_output(self, image: Array) -> InpaintOutput:
        """Return the latent of `image` with its decoding, which is computed at most once."""
        if output := self._find_output(image):
            return output
        if self.last_output and torch.equal(flatten_alpha(self.last_output.image), to_tensor(image)):
            output = self.last_output
        else:
            latent = self._encode_changes(image)
            output = InpaintOutput(to_tensor(to_array(self.backend.decode_latent(latent))), latent)
        self._outputs.append((image, output))
        return output

    def _encode_changes(self, image: Array, resampled_mask: Array | None = None) -> Tensor:
        """Return the source's latent with the cells in which `image` differs.

        If they lie in `resampled_mask`, only a crop around them is encoded. With SDXL's VAE that has an error of 0.1
        to 0.15, which is a tenth of the noise that the resampling adds.
        """
        source_image = to_array(self.source.image) if image.shape[2] == 4 else self.source_image
        if image.shape != source_image.shape:
            return self.backend.encode_image(to_tensor(image))
        is_changed = (image != source_image).any(2)
        latent = self.source_latent.clone()
        cell_size = image.shape[0] // latent.shape[-2]
        box = get_image_box(image)
        if resampled_mask is not None and (resampled_mask[is_changed] > 0).mean() > MIN_RESAMPLED_FRACTION:
            box = _find_encoder_crop(is_changed, cell_size)
        x0, y0, x1, y1 = (edge // cell_size for edge in box)
        cells = latent[..., y0:y1, x0:x1]
        encoded = self.backend.encode_image(to_tensor(crop_array(image, box))).to(latent)
        is_new = F.adaptive_max_pool2d(torch.from_numpy(crop_array(is_changed, box)).float()[None], cells.shape[-2:])
        is_new = F.max_pool2d(is_new, kernel_size=3, stride=1, padding=1)[0].to(latent.device) > 0
        cells.copy_(encoded.where(is_new, cells))
        return latent


def _find_encoder_crop(is_changed: Array, cell_size: int) -> PixelBox:
    """Return the box of the changed pixels with ENCODER_MARGIN, on the grid of the latent's patches."""
    multiple = math.lcm(cell_size, SIZE_MULTIPLE)
    x0, y0, x1, y1 = pad_box(Patch(is_changed).trim_margins().box, ENCODER_MARGIN)
    aligned_box = x0 - x0 % multiple, y0 - y0 % multiple, x1 + -x1 % multiple, y1 + -y1 % multiple
    return pad_box(aligned_box, 0, get_image_box(is_changed))
