"""Differentiable few-step sampling, which both token backends share. ComfyUI's samplers have no gradient."""

import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from itertools import pairwise

import torch
from torch import Tensor

from ..tokens.token import Template, Vectors, create_template
from .base import Candidate

Conditioning = tuple[Tensor, Tensor]  # the context [1, tokens, width], and the pooled vector [1, width]
Denoiser = Callable[[Tensor, Tensor], Tensor]  # from x and sigma to the estimate of the clean latent


def run_sampler(
    denoiser: Denoiser,
    noise: Tensor,
    schedule: Sequence[float],
    *,
    sampler: str,
    sigma_max: float,
    sample_noise: Callable[[], Tensor],
    source: Tensor | float = 0.0,
) -> Tensor:
    """Add `noise` to the latent `source`, and denoise it with Euler steps (Karras et al. 2022).

    The arithmetic is in ComfyUI's order, because a search ends near the boundary between two counts, where several
    steps magnify a rounding error into a visible change.

    Args:
        sampler: One of TOKEN_SAMPLERS.
        sample_noise: Gives the noise that the sampler adds after each step.
    """
    sigmas = torch.tensor(schedule[:-1], device=noise.device)
    is_pure_noise = schedule[0] > sigma_max or math.isclose(schedule[0], sigma_max, rel_tol=1e-5)
    x = noise * ((1 + sigmas[0] ** 2).sqrt() if is_pure_noise else sigmas[0]) + source
    for sigma, next_sigma in pairwise(sigmas):
        denoised = denoiser(x, sigma)
        d = (x - denoised) / sigma
        if sampler == "euler":
            x = x + d * (next_sigma - sigma)
        elif sampler == "lcm":
            x = denoised + sample_noise() * next_sigma
        else:
            sigma_up = (next_sigma**2 * (sigma**2 - next_sigma**2) / sigma**2).sqrt()
            sigma_down = (next_sigma**2 - sigma_up**2).sqrt()
            x = x + d * (sigma_down - sigma) + sample_noise() * sigma_up
    return denoiser(x, sigmas[-1])  # the step to sigma 0


def to_unit_range(decoded: Tensor) -> Tensor:
    """Convert a VAE's output in -1..1 to float32 in 0..1."""
    return ((decoded.float() + 1) / 2).clamp(0, 1)


class FewStepBackend(ABC):
    """A TokenBackend in three stages, which keep their graph while gradients are enabled."""

    use_checkpointing = False
    _last_encoded: tuple[Template, Vectors, Conditioning] | None = None

    @abstractmethod
    def encode_text(self, template: Template, vectors: Vectors) -> Conditioning:
        """Encode the prompt `template` with `vectors` in its slots."""

    @abstractmethod
    def denoise_latent(self, conditioning: Conditioning, noise: Tensor, seed: int) -> Tensor:
        """Denoise `noise` on the token schedule, and return the latent in the UNet's scale."""

    @abstractmethod
    def decode_sample(self, latent: Tensor, *, use_preview_decoder: bool = False) -> Tensor: ...

    def get_conditioning(self, candidate: Candidate) -> Conditioning:
        """Encode the candidate's prompt. The last result is cached, since noise and seed proposals keep the text."""
        template = create_template(candidate.prompt, candidate.slots)
        vectors = candidate.vectors
        if any(vector.requires_grad for vector in vectors):
            return self.encode_text(template, vectors)
        if not (self._last_encoded and self._last_encoded[0] == template and self._last_encoded[1] is vectors):
            with torch.no_grad():
                self._last_encoded = (template, vectors, self.encode_text(template, vectors))
        return self._last_encoded[2]

    @torch.no_grad()
    def sample_candidate(self, candidate: Candidate) -> Tensor:
        return self.denoise_latent(self.get_conditioning(candidate), candidate.noise, candidate.seed)

    @torch.enable_grad()
    def render_with_gradient(self, candidate: Candidate, *, use_preview_decoder: bool = False) -> tuple[Tensor, Tensor]:
        latent = self.denoise_latent(self.get_conditioning(candidate), candidate.noise, candidate.seed)
        return latent, self.decode_sample(latent, use_preview_decoder=use_preview_decoder)
