"""What every pipeline reports while it runs, and returns when it ends."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING

from PIL import Image
from torch import Tensor

from ..counters.types import CountStatus, ImageCounts
from .editing.patch import Patch
from .editing.quality import UNEDITED_QUALITY, EditQuality
from .image_io.source_image import SourceImage
from .image_io.tensors import to_array, to_pil, to_tensor
from .tokens.token import Token

if TYPE_CHECKING:
    from .backends.base import Candidate


@dataclass(frozen=True)
class ProgressEvent:
    stage: str  # a status line, or in token search and training the strategy's name
    image: Tensor | None = None  # [1, 3 or 4, H, W], if the stage has a new one
    counts: tuple[int, ...] = ()  # per noun, if `image` was counted
    target_counts: tuple[int, ...] = ()
    used_budget: int = 0
    total_budget: int = 1


ProgressCallback = Callable[[ProgressEvent], None]  # may raise to cancel the pipeline


@dataclass(frozen=True)
class GenerationParams:
    text: str  # the prompt that the model gets
    prompt_numbers: tuple[int, ...]  # the numbers in `text`, per noun
    seed: int


@dataclass(frozen=True, eq=False)
class Attempt:
    """One image that a pipeline produced or was given, with its counts."""

    strategy: str  # "plain" for the baseline
    image: Tensor  # [1, C, H, W]; C is 3, unless the VAE has alpha, or Fix Count's input has other channels
    counts: ImageCounts
    latent: Tensor | None = None  # None if the image was not sampled, or its sampling was aborted
    params: GenerationParams | None = None
    source: "Attempt | None" = None  # the attempt that was edited, or whose objects were arranged
    description: str = ""  # sentences on what was done to `source`
    count_change: int = 0  # objects added to `source`, minus objects erased
    candidate: "Candidate | None" = None  # token search: the vectors and the noise that gave `image`
    quality: EditQuality = UNEDITED_QUALITY  # of the worst edit of `source`
    margins: tuple[int, int] = (0, 0)  # the columns that were added to `source`, at the left and at the right

    @property
    def needs_retouch(self) -> bool:
        return not self.quality.is_acceptable

    @property
    def status(self) -> CountStatus:
        """The status of `counts`, except that an edit that needs retouching is never verified."""
        return CountStatus.UNVERIFIED if self.needs_retouch and self.counts.verified else self.counts.status


@dataclass(frozen=True, eq=False)
class PipelineResult:
    """The result of generating, fixing or arranging one image."""

    baseline: Attempt  # the user's render or image, or the collage (strategy "collage") before it was resampled
    best: Attempt  # `baseline` itself unless another attempt was accepted
    summary: str  # several lines; the first says whether the count is verified
    notes: Sequence[str]
    cost: float  # in renders, or for token search in forward passes
    seconds: float
    denoiser_calls: int = 0
    strategies: Sequence[str] = ()  # Count Sampler: those that produced `best`
    tried_strategies: Sequence[str] = ()  # Count Sampler: every one that ran, in order
    failure_reason: str = ""  # fix: why a wrong count was left unchanged, as a clause
    changed_mask: Tensor | None = None  # fix: [H, W]; no pixel differs from the input where it is 0
    object_masks: Sequence[Patch] = ()  # arrange: one per object, noun after noun
    token: Token | None = None  # token search
    events: Sequence[ProgressEvent] = ()  # token search: one per attempt; the last few best have a thumbnail
    source_image: SourceImage | None = None  # fix: the input file, in whose color space the attempts' images are

    @property
    def image(self) -> Image.Image:
        """The resulting image in 8-bit sRGB, with alpha if the input had it."""
        if self.source_image is None:
            return to_pil(self.best.image)
        return to_pil(to_tensor(self.source_image.to_srgb(to_array(self.best.image))))

    @property
    def count(self) -> int:
        return self.best.counts.count

    @property
    def verified(self) -> bool:
        """Whether the count is the target and is verified, and every edit passed the quality check."""
        return self.status is CountStatus.VERIFIED

    @property
    def quality(self) -> float:
        """The estimated probability that a retoucher would keep the worst edit. It is 1 if nothing was edited."""
        return self.best.quality.probability

    @property
    def needs_retouch(self) -> bool:
        """Whether an edit failed the quality check. `changed_mask` covers it."""
        return self.best.needs_retouch

    @property
    def confidence(self) -> float:
        return self.best.counts.confidence

    @property
    def status(self) -> CountStatus:
        return self.best.status
