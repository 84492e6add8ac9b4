"""The losses of token search and training. Equation numbers are IoCo's (arXiv 2408.11721)."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from ...counters.boxes import compute_box_heatmap
from ...counters.calibration import LOW_THRESHOLD
from ...counters.clip import TextMatcher
from ...counters.clip_count import DensityCounter
from ...counters.types import Detections, ObjectCounter
from ..model_loader import LossConfig, ModelLoader
from ..prompts.prompt import Prompt
from ..weights import compute_fingerprint

RANKING_MARGIN = 2.0  # in logits: a box this far from the threshold is unambiguous


def compute_ranking_loss(detections_per_noun: Sequence[Detections], counts: Sequence[int]) -> Tensor:
    """Reward each noun's `count` best boxes, and penalize the rest. Unlike a score sum, it rewards no half object."""
    signed_margins = [
        torch.cat([detections.logits[:count], -detections.logits[count:]])
        for detections, count in zip(detections_per_noun, counts, strict=True)
    ]
    return F.softplus(RANKING_MARGIN - torch.cat(signed_margins)).sum()


def apply_dynamic_scale(potential: Tensor, detection_count: int) -> Tensor:
    """Eq. 5: return `detection_count` with the gradient of `potential`.

    At zero detections the paper's scale is zero, and the gradient with it, so the scale is then that of one object.
    """
    scale = max(detection_count, 1) / potential.detach().clamp(min=1e-12)
    return detection_count + scale * (potential - potential.detach())


def _mask_density(density: Tensor, detections: Detections, image: Tensor) -> Tensor:
    """Zero `density` [h, w] outside the boxes' ellipses: CLIP-Count ignores a one-token noun and counts everything."""
    box_count = max(detections.count_above(LOW_THRESHOLD), 1)
    height, width = density.shape
    boxes = detections.boxes[:box_count] * torch.tensor([width / image.shape[-1], height / image.shape[-2]] * 2)
    return density * (compute_box_heatmap(boxes, torch.ones(len(boxes)), height, width) > torch.e**-2)


@dataclass(frozen=True)
class Loss:
    counter: ObjectCounter
    semantic_weight: float = 0.0
    text_matcher: TextMatcher | None = None
    density_counter: DensityCounter | None = None  # CLIP-Count; without it, the counter's scores are the potential
    use_dynamic_scale: bool = True  # scale the potential by the detections (Eq. 5), not by a constant (Eq. 4)

    def get_fingerprint(self) -> str:
        penalty = self.text_matcher and (compute_fingerprint(self.text_matcher.network), self.semantic_weight)
        return repr((self.counter.get_fingerprint(), self.use_dynamic_scale, penalty))

    def compute_semantic_loss(self, image: Tensor, prompt: Prompt) -> Tensor:
        """Eq. 6, as 1 - similarity so that lower is better."""
        if self.text_matcher is None or not self.semantic_weight:
            return torch.zeros(())
        similarity = self.text_matcher.compute_similarity(image, f"A photo of {' and '.join(prompt.nouns)}")[0]
        return self.semantic_weight * (1 - similarity)

    def compute_soft_count(self, image: Tensor, noun: str, detections: Detections, *, mask_density: bool) -> Tensor:
        """Eq. 4 or 5. With `mask_density`, CLIP-Count's density counts only inside `detections`."""
        if self.density_counter is None:
            potential = detections.scores.sum()
        else:
            density = self.density_counter.compute_density(image, noun)
            if mask_density:
                density = _mask_density(density, detections, image)
            potential = density.sum() / self.density_counter.scale
        return apply_dynamic_scale(potential, detections.positive_count) if self.use_dynamic_scale else potential

    def compute_counting_loss(
        self, prompt: Prompt, image: Tensor, detections_per_noun: Sequence[Detections], *, mask_density: bool = True
    ) -> Tensor:
        """Eq. 7: |Count(x, c) - N| + lambda L_semantic, summed over the nouns."""
        errors = [
            self.compute_soft_count(image, target.noun, detections, mask_density=mask_density) - target.count
            for target, detections in zip(prompt.targets, detections_per_noun, strict=True)
        ]
        return torch.stack(errors).abs().sum() + self.compute_semantic_loss(image, prompt)

    def compute_ranking_loss(
        self, prompt: Prompt, counts: Sequence[int], image: Tensor, detections_per_noun: Sequence[Detections]
    ) -> Tensor:
        return compute_ranking_loss(detections_per_noun, counts) + self.compute_semantic_loss(image, prompt)


def load_loss(
    loader: ModelLoader, config: LossConfig | None, nouns: Sequence[str], *, is_demo: bool, in_same_image: bool = True
) -> Loss:
    """Load the networks of `config`. `is_demo` and `in_same_image` are those of `ModelLoader.load_counter`."""
    config = config or LossConfig()
    counter = loader.load_counter(config.counter, nouns, is_demo=is_demo, in_same_image=in_same_image)
    text_matcher = config.text_matcher
    if config.semantic_weight and text_matcher is None:
        text_matcher = loader.load_text_matcher()
    use_dynamic_scale = config.counter is None or config.counter.detector is not None
    return Loss(counter, config.semantic_weight, text_matcher, counter.density_counter, use_dynamic_scale)
