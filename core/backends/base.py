"""The interfaces between the pipelines and an image generator.

Images are float32 RGB [1, 3, H, W] in 0..1, or RGBA to and from a VAE that has alpha. A latent has a meaning only to
the backend that made it.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass, replace
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from ...counters.clip import TextMatcher
from ...counters.types import ObjectCounter
from ..prompts.prompt import Prompt
from ..sampler_config import SamplerConfig
from ..tokens.token import Slot, Token, Vectors, create_number_slots

# As a `text`, it selects the conditioning that came with the model, whose text is unknown.
CONNECTED_PROMPT = "<connected>"
SIZE_MULTIPLE = 32  # pixels: an integer number of latent cells and of patches in every model family
SD_BETA_RANGE = 0.00085, 0.012  # of the scaled linear schedule of SD and SDXL
SD_TIMESTEP_COUNT = 1000
# Receives the 1-based step and its estimate of the clean latents [B, C, h, w]. Returns False to abort sampling.
StepCallback = Callable[[int, Tensor], bool]


class InpaintOutput(NamedTuple):
    image: Tensor
    latent: Tensor


class Backend(Protocol):
    """Sampling and inpainting with the user's settings. Fixing and arranging use only inpainting."""

    is_demo: bool
    resolution: int  # the size of the square image that the model generates best, in pixels
    size_multiple: int  # of the width and height of an image to inpaint
    can_crop: bool  # False if a connected input may depend on the full image
    denoiser_calls: int  # so far
    seed: int
    starts_from_noise: bool  # the first sigma is so high that the prompt and the seed decide the layout
    can_rewrite_prompt: bool  # the conditioning holds the prompt, so another text can replace it
    is_guided: bool  # an input besides the prompt shapes the image, and a collage would lose it
    can_preview: bool  # whether `decode_preview` is available
    is_inpainting_model: bool  # it takes the surroundings of a mask as an extra input, as Flux Fill does

    @property
    def steps(self) -> int:
        """What one complete `sample_latents` adds to `denoiser_calls`."""

    def sample_latents(
        self, text: str, seed: int, *, on_step: StepCallback, counter: ObjectCounter | None
    ) -> Tensor | None:
        """Return the batch's latents, or None if `on_step` aborted.

        The prompt's text and `self.seed` give exactly the built-in sampler's latents. The networks of `counter` stay on
        the GPU meanwhile, so that `on_step` can run them.
        """

    def inpaint_image(
        self,
        text: str,
        image: Tensor,
        *,
        strength: float,
        seed: int,
        mask: Tensor | None = None,
        latent: Tensor | None = None,
    ) -> InpaintOutput:
        """Add noise to `image` and remove it again (SDEdit, Meng et al. 2022).

        Args:
            strength: Sets the noise by `get_noise_ratio`. 1 generates a new image.
            mask: [H, W], 1 where the image may change.
            latent: That of `image`, which is then not encoded.
        """

    def get_step_cost(self, strength: float) -> int:
        """Return what `inpaint_image` at `strength` adds to `denoiser_calls`."""

    def encode_image(self, image: Tensor) -> Tensor:
        """Return the latent of `image`."""

    def decode_latent(self, latent: Tensor) -> Tensor:
        """Return the image of one latent through the VAE, on the CPU."""

    def decode_preview(self, estimate: Tensor) -> Tensor:
        """Return the image of one row of a StepCallback's estimate through the preview decoder, on the GPU."""

    def split_batch(self) -> Sequence["Backend"]:
        """Return a backend for each image of the batch, with that image's noise, source and conditioning.

        Call it after the first `sample_latents`, whose `denoiser_calls` each backend starts with.
        """

    def get_noise_mask(self) -> Tensor | None:
        """Return the user's mask [H, W] of where the first image may change."""


class ImageEditor(Protocol):
    """A model that changes an image as an instruction says."""

    resolution: int  # the size of the square image that the model edits best, in pixels

    def generate_edits(self, instruction: str, image: Tensor, *, seed: int) -> Iterator[Tensor]:
        """Encode the inputs once, and yield an edited RGB image for each seed from `seed` up.

        Its size may differ from that of `image`, and any pixel may change.
        """


def create_noise(seed: int, shape: Sequence[int]) -> Tensor:
    """Return the initial noise of ComfyUI's samplers, without using the global generator."""
    return torch.randn(shape, generator=torch.Generator().manual_seed(seed))


def get_noise_ratio(strength: float) -> float:
    """Return the amplitude of the noise over that of the signal which `strength` stands for on every model.

    It is Stable Diffusion's sigma at that fraction of its timesteps: 1.4 at 0.45.
    """
    start, end = map(math.sqrt, SD_BETA_RANGE)
    betas = torch.linspace(start, end, SD_TIMESTEP_COUNT, dtype=torch.float64) ** 2
    alpha = float((1 - betas)[: round(strength * (SD_TIMESTEP_COUNT - 1)) + 1].prod())
    return math.sqrt((1 - alpha) / alpha)


def truncate_schedule(schedule: Sequence[float], first_sigma: float) -> list[float]:
    """Return the sigmas of `schedule` from `first_sigma` down. A very short first step is left out."""
    return [first_sigma, *(sigma for sigma in schedule[:-1] if sigma < 0.9 * first_sigma), 0.0]


@dataclass(frozen=True)
class Candidate:
    """The inputs that determine an image on a TokenBackend."""

    prompt: Prompt
    slots: tuple[Slot, ...]
    vectors: Vectors
    seed: int  # gives the noise of every step after the first
    noise: Tensor  # of the first step, [1, 4, h, w]: the seed's, unless the search has changed it

    @classmethod
    def from_prompt(cls, backend: "TokenBackend", prompt: Prompt, seed: int) -> "Candidate":
        """Return the unmodified prompt: each number's slot holds the vocabulary's embedding of that number."""
        vectors = tuple(backend.embed_text(prompt.text[slice(*target.span)]) for target in prompt.targets)
        noise = create_noise(seed, backend.sampler_config.latent_shape)
        return cls(prompt, create_number_slots(prompt), vectors, seed, noise)

    @property
    def has_modified_noise(self) -> bool:
        return not torch.equal(self.noise, create_noise(self.seed, self.noise.shape))

    def with_vector(self, index: int, vector: Tensor) -> "Candidate":
        return replace(self, vectors=(*self.vectors[:index], vector, *self.vectors[index + 1 :]))

    def with_seed(self, seed: int) -> "Candidate":
        return replace(self, seed=seed, noise=create_noise(seed, self.noise.shape))

    def with_token(self, token: Token) -> "Candidate":
        """Put the vectors of `token` in its slots, and keep other slots. On the token's seed, also take its noise."""
        vectors_by_slot = dict(zip((*self.slots, *token.slots), (*self.vectors, *token.vectors), strict=True))
        order = ("style", "before", "number", "after")
        slots = tuple(sorted(vectors_by_slot, key=lambda slot: (slot.target_index, order.index(slot.position))))
        noise = self.noise
        if token.noise is not None and token.seed == self.seed and token.noise.shape == noise.shape:
            noise = token.noise
        return replace(self, slots=slots, vectors=tuple(vectors_by_slot[slot] for slot in slots), noise=noise)


class TokenBackend(Protocol):
    """Few-step sampling with learned vectors in the prompt, and its gradient. Use it inside `load_models`."""

    is_demo: bool
    sampler_config: SamplerConfig  # resolved, as a token stores it
    encoder_widths: dict[str, int]  # the embedding width of each text encoder, by its key
    has_preview_decoder: bool  # whether `decode_sample` has a cheaper decoder than the VAE
    use_checkpointing: bool  # set it to trade time for memory in the backward pass

    def load_models(
        self, counter: ObjectCounter | None = None, text_matcher: TextMatcher | None = None
    ) -> AbstractContextManager[None]:
        """Keep the generator and the loss's networks on their devices, outside inference mode, for a search."""

    def embed_text(self, text: str) -> Tensor:
        """Return the vocabulary's embeddings of `text`: float32 [tokens, total width], on the CPU."""

    def sample_candidate(self, candidate: Candidate) -> Tensor:
        """Denoise `candidate.noise` and return the latent [1, 4, H / 8, W / 8] in the UNet's scale."""

    def decode_sample(self, latent: Tensor, *, use_preview_decoder: bool = False) -> Tensor:
        """Return the image of `latent` on the GPU, through TAESD if `use_preview_decoder` is set and there is one."""

    def render_with_gradient(self, candidate: Candidate, *, use_preview_decoder: bool = False) -> tuple[Tensor, Tensor]:
        """Return the latent and the image, differentiable in the candidate's vectors and noise.

        Raises:
            GradientUnavailableError: The model cannot give a correct gradient.
        """
