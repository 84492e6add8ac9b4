"""The Backend and TokenBackend for a diffusers pipeline of SDXL, SD 1.5 or SD 2."""

import inspect
import math
import re
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import cached_property, partial
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.nn.functional as F
from torch import Tensor, nn
from torch.utils.checkpoint import checkpoint

from ... import demo
from ..errors import InvalidInputError
from ..prompts.tokenizer import parse_weights
from ..sampler_config import DIFFUSERS_SCHEDULERS, VAE_SCALE_FACTOR, SamplerConfig
from ..tokens.token import Template, Vectors
from ..validation import validate_choice
from ..weights import compute_fingerprint
from .base import SIZE_MULTIPLE, InpaintOutput, StepCallback, create_noise, get_noise_ratio, truncate_schedule
from .few_step import Conditioning, Denoiser, FewStepBackend, run_sampler, to_unit_range
from .taesd import decode_latents, is_tiny_vae

SLOT_MARKER = "\x00"
CHUNK_LENGTH = 75  # CLIP's positions, less the start and end tokens


class DiffusersBackend(FewStepBackend):
    """Settings and state for one image. It is cheap to create, and reuses the networks of `pipeline`.

    It has three schedules. Tokens use `sampler_config.sigmas`. `sample_latents` uses a diffusers scheduler. Inpainting
    uses ancestral Euler steps, which can start at any noise level, on evenly spaced timesteps or the token schedule.
    """

    size_multiple = SIZE_MULTIPLE
    can_crop = True
    starts_from_noise = True
    can_rewrite_prompt = True
    is_guided = False
    is_inpainting_model = False

    def __init__(
        self,
        pipeline: Any,
        sampler_config: SamplerConfig = SamplerConfig(),
        *,
        preview_decoder: nn.Module | None = None,
        model_name: str = "",
        seed: int = 0,
        is_token_search: bool = False,
        is_count_sampler: bool = False,
    ) -> None:
        """Resolve `sampler_config` with the defaults of `model_name`.

        Args:
            seed: Count Sampler's.
            is_token_search: Take a model with an uninformative name for SDXL-Turbo.
            is_count_sampler: Inpaint on evenly spaced timesteps, as `sample_latents` samples, even at few steps.
        """
        self.unet = pipeline.unet
        self.vae = pipeline.vae
        self.preview_decoder = preview_decoder
        self._default_scheduler = pipeline.scheduler
        self._is_xl = getattr(pipeline, "text_encoder_2", None) is not None
        self._tokenizers = [pipeline.tokenizer, *([pipeline.tokenizer_2] if self._is_xl else [])]
        self._encoders = [pipeline.text_encoder, *([pipeline.text_encoder_2] if self._is_xl else [])]
        self._networks = [self.unet, self.vae, *self._encoders, *([preview_decoder] if preview_decoder else [])]
        for network in self._networks:
            network.eval().requires_grad_(False)

        widths = [encoder.config.hidden_size for encoder in self._encoders]
        keys = ("clip_l", "clip_g") if self._is_xl else ("clip_h" if widths == [1024] else "clip_l",)
        self.encoder_widths = dict(zip(keys, widths, strict=True))
        self.has_preview_decoder = preview_decoder is not None
        self.can_preview = self.has_preview_decoder or is_tiny_vae(self.vae)
        self.is_demo = model_name in demo.UNET_DIRECTORIES
        self.seed = seed
        self.denoiser_calls = 0

        alphas = pipeline.scheduler.alphas_cumprod.float()
        self._sigmas = ((1 - alphas) / alphas).sqrt()  # of every timestep
        native_resolution = self.unet.config.sample_size * VAE_SCALE_FACTOR
        config = sampler_config.resolve_defaults(
            Path(model_name).name, native_resolution=native_resolution, is_token_search=is_token_search
        )
        if config.sampler:
            validate_choice("sampler", config.sampler, DIFFUSERS_SCHEDULERS)
        self._config = config
        self.sampler_config = config
        if config.is_few_step:
            self.sampler_config = config.with_token_schedule(lambda timesteps: self._sigmas[list(timesteps)].tolist())
        self.resolution = round((config.width * config.height) ** 0.5)
        self.uses_token_schedule = config.is_few_step and not config.sampler and not is_count_sampler  # in inpainting

    def get_fingerprint(self) -> str:
        """Return a string that is equal for equal weights and settings."""
        return repr((compute_fingerprint(*self._networks), self._config))

    # TokenBackend

    @contextmanager
    def load_models(self, counter: object = None, text_matcher: object = None) -> Iterator[None]:
        self._config.validate_for_tokens()
        yield  # every network is on its device from the time that it is loaded

    def embed_text(self, text: str) -> Tensor:
        token_ids = self._tokenizers[0](text, add_special_tokens=False).input_ids
        tables = [encoder.get_input_embeddings().weight for encoder in self._encoders]
        return torch.cat([table[token_ids].float().cpu() for table in tables], dim=1)

    def encode_text(self, template: Template, vectors: Vectors) -> Conditioning:
        if embedding_match := re.search(r"embedding:\S+", " ".join(template)):
            raise InvalidInputError(f'"{embedding_match[0]}" works only in ComfyUI. Give a saved token with --token.')
        split_vectors = [vector.split(list(self.encoder_widths.values()), dim=1) for vector in vectors]
        encode = partial(checkpoint, _encode_clip, use_reentrant=False) if self.use_checkpointing else _encode_clip
        layer = -2 if self._is_xl else -1
        outputs = [
            encode(tokenizer, encoder, template, tuple(parts[i] for parts in split_vectors), layer, self.unet.device)
            for i, (tokenizer, encoder) in enumerate(zip(self._tokenizers, self._encoders, strict=True))
        ]
        return torch.cat([states for states, _ in outputs], dim=-1), outputs[-1][1]

    def denoise_latent(self, conditioning: Conditioning, noise: Tensor, seed: int) -> Tensor:
        config = self.sampler_config
        denoiser = self._create_denoiser(conditioning, config.height, config.width)
        return self._run_sampler(denoiser, noise.to(self.unet.device), config.sigmas, sampler=config.sampler, seed=seed)

    def decode_sample(self, latent: Tensor, *, use_preview_decoder: bool = False) -> Tensor:
        if use_preview_decoder and self.preview_decoder is not None:
            return decode_latents(self.preview_decoder, latent)
        self._apply_checkpointing(self.vae)
        z = (latent / self.vae.config.scaling_factor).to(self.vae.dtype).contiguous(memory_format=torch.channels_last)
        return to_unit_range(self.vae.decode(z).sample)

    # Backend

    @cached_property
    def steps(self) -> int:
        """More than `sampler_config.steps` for a second-order scheduler."""
        return len(self._create_scheduler().timesteps)

    @torch.no_grad()
    def sample_latents(self, text: str, seed: int, *, on_step: StepCallback, counter: object) -> Tensor | None:
        return self.run_scheduler(self.encode_text((text,), ()), seed, on_step)

    def run_scheduler(
        self, conditioning: Conditioning, seed: int, on_step: StepCallback | None = None
    ) -> Tensor | None:
        """Run the loop of diffusers' pipelines, which do not give their callbacks the estimate."""
        config = self._config
        scheduler = self._create_scheduler()
        denoiser = self._create_guided_denoiser(conditioning, config.height, config.width)
        generator = torch.Generator().manual_seed(seed)
        step_options = {"generator": generator} if "generator" in inspect.signature(scheduler.step).parameters else {}
        latent = torch.randn(config.latent_shape, generator=generator).to(self.unet.device) * scheduler.init_noise_sigma
        for step, timestep in enumerate(scheduler.timesteps, 1):
            sigma = latent.new_tensor(np.interp(float(timestep), range(len(self._sigmas)), self._sigmas))
            x = scheduler.scale_model_input(latent, timestep) * (1 + sigma**2).sqrt()
            denoised = denoiser(x, sigma)
            self.denoiser_calls += 1
            if on_step and not on_step(step, denoised):
                return None
            latent = scheduler.step((x - denoised) / sigma, timestep, latent, **step_options).prev_sample
        return latent

    @torch.no_grad()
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
        height, width = image.shape[-2:]
        self.denoiser_calls += self.get_step_cost(strength)
        latent_size = (height // VAE_SCALE_FACTOR, width // VAE_SCALE_FACTOR)
        noise = create_noise(seed, (1, 4, *latent_size)).to(self.unet.device)
        source = torch.zeros_like(noise)
        if strength < 1 or mask is not None:
            source = self.encode_image(image) if latent is None else latent.to(noise)
        latent_mask = torch.ones_like(noise)
        if mask is not None:
            latent_mask = F.adaptive_max_pool2d(mask[None], latent_size).to(noise)
        denoiser = self._create_guided_denoiser(self.encode_text((text,), ()), height, width)

        def denoise_in_mask(x: Tensor, sigma: Tensor) -> Tensor:
            """Outside the mask, the input is the source at this noise level, and the output is the source."""
            return source.lerp(denoiser((source + sigma * noise).lerp(x, latent_mask), sigma), latent_mask)

        sigmas = self._get_inpaint_sigmas(strength)
        latent = self._run_sampler(denoise_in_mask, noise, sigmas, sampler="euler_ancestral", seed=seed, source=source)
        return InpaintOutput(self.decode_latent(latent), latent)

    def get_step_cost(self, strength: float) -> int:
        return len(self._get_inpaint_sigmas(strength)) - 1

    @torch.no_grad()
    def encode_image(self, image: Tensor) -> Tensor:
        encoded = self.vae.encode((2 * image - 1).to(self.vae.device, self.vae.dtype))
        latent = encoded.latents if "latents" in encoded else encoded.latent_dist.mode()  # TAESD is deterministic
        return latent.float() * self.vae.config.scaling_factor

    @torch.no_grad()
    def decode_latent(self, latent: Tensor) -> Tensor:
        return self.decode_sample(latent).cpu()

    def decode_preview(self, estimate: Tensor) -> Tensor:
        return self.decode_sample(estimate, use_preview_decoder=True)

    def split_batch(self) -> list["DiffusersBackend"]:
        return [self]

    def get_noise_mask(self) -> None:
        return None

    def _get_inpaint_sigmas(self, strength: float) -> list[float]:
        schedule = self.sampler_config.sigmas
        if not self.uses_token_schedule:
            timesteps = torch.linspace(len(self._sigmas), 0, self._config.steps + 1)[:-1].round().long() - 1
            schedule = (*self._sigmas[timesteps].tolist(), 0.0)
        timestep = (self._sigmas / get_noise_ratio(strength)).log().abs().argmin() if strength < 1 else -1
        return truncate_schedule(schedule, float(self._sigmas[timestep]))

    def _create_scheduler(self) -> Any:
        """Return a scheduler that takes the predicted noise, since not all of them take the other prediction types."""
        import diffusers

        name = self._config.sampler
        scheduler_class = getattr(diffusers, DIFFUSERS_SCHEDULERS[name]) if name else type(self._default_scheduler)
        parameters = inspect.signature(scheduler_class).parameters
        overrides = {"prediction_type": "epsilon", "clip_sample": False}
        supported_overrides = {key: value for key, value in overrides.items() if key in parameters}
        scheduler = scheduler_class.from_config(self._default_scheduler.config, **supported_overrides)
        scheduler.set_timesteps(self._config.steps, self.unet.device)
        return scheduler

    def _run_sampler(
        self, denoiser: Denoiser, noise: Tensor, sigmas: Sequence[float], *, seed: int, **options: Any
    ) -> Tensor:
        """Call `run_sampler` with the noise that ComfyUI adds after each step on a CPU."""
        generator = torch.Generator().manual_seed(seed + 1)

        def sample_noise() -> Tensor:
            return torch.randn(noise.shape, generator=generator).to(noise.device)

        sigma_max = float(self._sigmas[-1])
        return run_sampler(denoiser, noise, sigmas, sigma_max=sigma_max, sample_noise=sample_noise, **options)

    def _create_denoiser(self, conditioning: Conditioning, height: int, width: int) -> Denoiser:
        """Return a denoiser for one latent, which gives an estimate for each row of `conditioning`."""
        self._apply_checkpointing(self.unet)
        device = self.unet.device
        dtype = self.unet.dtype
        context, pooled = (tensor.to(device, dtype) for tensor in conditioning)
        time_ids = torch.tensor([[height, width, 0, 0, height, width]] * len(context), device=device)
        added_conditioning = {"text_embeds": pooled, "time_ids": time_ids} if self._is_xl else None
        sigmas = self._sigmas.to(device)
        prediction_type = self._default_scheduler.config.prediction_type

        def predict_latent(x: Tensor, sigma: Tensor) -> Tensor:
            c_in = (1 + sigma**2) ** -0.5
            timestep = (sigmas / sigma).log().abs().argmin()
            model_input = (c_in * x).to(dtype).expand(len(context), -1, -1, -1)
            output = self.unet(model_input, timestep, context, added_cond_kwargs=added_conditioning).sample.float()
            if prediction_type == "v_prediction":
                return c_in**2 * x - c_in * sigma * output
            return output if prediction_type == "sample" else x - sigma * output

        return predict_latent

    @cached_property
    def _negative_conditioning(self) -> Conditioning:
        return self.encode_text((self._config.negative,), ())

    def _create_guided_denoiser(self, conditioning: Conditioning, height: int, width: int) -> Denoiser:
        """Return a denoiser with classifier-free guidance (Ho and Salimans 2022)."""
        cfg = self._config.cfg
        if cfg is None or cfg == 1:
            return self._create_denoiser(conditioning, height, width)
        contexts, pooled = zip(self._negative_conditioning, conditioning, strict=True)
        # Attention gives the same result when every token is repeated, so prompts of any lengths can share a batch.
        token_count = math.lcm(*(context.shape[1] for context in contexts))
        batch_context = torch.cat([context.repeat(1, token_count // context.shape[1], 1) for context in contexts])
        denoiser = self._create_denoiser((batch_context, torch.cat(pooled)), height, width)

        def apply_guidance(x: Tensor, sigma: Tensor) -> Tensor:
            negative, positive = denoiser(x, sigma).chunk(2)
            return negative + cfg * (positive - negative)

        return apply_guidance

    def _apply_checkpointing(self, network: Any) -> None:
        if self.use_checkpointing and not network.is_gradient_checkpointing:
            network.enable_gradient_checkpointing()


def _tokenize_template(tokenizer: Any, template: Template, vectors: Vectors) -> tuple[list[int], list[float]]:
    """Return the token ids, with -1 for each row of `vectors`, and the emphasis weight of each."""
    token_ids: list[int] = []
    weights: list[float] = []
    slot_lengths = (len(vector) for vector in vectors)
    for text, weight in parse_weights(SLOT_MARKER.join(template)):
        for part in re.split(f"({SLOT_MARKER})", text):
            if part == SLOT_MARKER:
                part_ids = [-1] * next(slot_lengths)
            else:
                part_ids = tokenizer(part, add_special_tokens=False, verbose=False).input_ids
            token_ids += part_ids
            weights += [weight] * len(part_ids)
    return token_ids, weights


def _encode_clip(
    tokenizer: Any, encoder: Any, template: Template, vectors: Vectors, layer: int, device: torch.device
) -> tuple[Tensor, Tensor]:
    """Return one encoder's states [1, 77 x chunks, width] and pooled output. Emphasis and chunks are as in ComfyUI."""
    token_ids, weights = _tokenize_template(tokenizer, template, vectors)
    offsets = range(0, len(token_ids) or 1, CHUNK_LENGTH)
    chunks = [token_ids[offset : offset + CHUNK_LENGTH] for offset in offsets]
    has_emphasis = any(weight != 1 for weight in weights)
    if has_emphasis:
        chunks.append([])  # weights scale the difference from the empty prompt
    padded_chunks = [
        [tokenizer.bos_token_id, *chunk, tokenizer.eos_token_id]
        + [tokenizer.pad_token_id] * (CHUNK_LENGTH - len(chunk))
        for chunk in chunks
    ]
    tokens = torch.tensor(padded_chunks, device=device)

    def insert_vectors(_module: nn.Module, _inputs: tuple[Tensor], embeddings: Tensor) -> Tensor:
        return embeddings.index_put((tokens < 0,), torch.cat(vectors).to(embeddings)) if vectors else embeddings

    # On a small GPU the encoder is kept in main memory. It still computes on the GPU, so the results are the same.
    named_tensors = chain(encoder.named_parameters(), encoder.named_buffers())
    state = {name: tensor.to(device, non_blocking=True) for name, tensor in named_tensors}
    with encoder.get_input_embeddings().register_forward_hook(insert_vectors):
        output = torch.func.functional_call(encoder, state, tokens.clamp(min=0), {"output_hidden_states": True})
    states = output.last_hidden_state if layer == -1 else output.hidden_states[layer]
    if has_emphasis:
        padding = [1.0] * CHUNK_LENGTH
        scales = [[1.0, *weights[offset : offset + CHUNK_LENGTH], *padding][: CHUNK_LENGTH + 2] for offset in offsets]
        states = states[-1] + (states[:-1] - states[-1]) * states.new_tensor(scales)[..., None]
    return states.flatten(0, 1)[None], output.get("text_embeds", output.get("pooler_output"))[:1]
