"""The TokenBackend for the user's MODEL, CLIP and VAE, and token slots in ComfyUI's CLIP."""

import copy
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from functools import lru_cache
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from comfy import model_management, patcher_extension
from comfy.k_diffusion.sampling import default_noise_sampler
from comfy.ldm.modules.attention import attention_pytorch
from safetensors.torch import save_file
from torch import Tensor, nn

from ....counters.clip import TextMatcher
from ....counters.types import ObjectCounter
from ...errors import GradientUnavailableError, InvalidInputError
from ...prompts.prompt import Prompt
from ...sampler_config import SamplerConfig
from ...tokens.file import ENCODER_KEYS
from ...tokens.token import Slot, Template, Vectors, create_template, fill_template
from ...validation import COUNT_SAMPLER_HINT
from ..few_step import Conditioning, FewStepBackend, run_sampler, to_unit_range
from .autograd import create_alias, create_differentiable_copy
from .memory import load_models_together
from .models import is_demo_model, resolve_sampler_config
from .preview import DecoderLoader, decode_estimate, is_preview_vae, load_family_decoder

SUPPORTED_CLIP_CLASSES = ("SDXLClipModel", "SD1ClipModel", "SD2ClipModel")
GUIDANCE_OPTIONS = ("sampler_cfg_function", "sampler_pre_cfg_function", "sampler_post_cfg_function")
PATCH_OPTIONS = ("patches", "patches_replace", "wrappers")
# What one gradient step keeps. The first two are measured for SDXL at 512 px.
PREVIEW_ACTIVATION_BYTES = 1.5 * 2**30
VAE_ACTIVATION_BYTES = 3.1 * 2**30
CLIP_ACTIVATION_BYTES = 0.2 * 2**30  # for CLIP-Count, or the semantic loss
ClipTokens = dict[str, list[list[tuple[Any, float]]]]  # for each encoder and chunk: (token id or embedding, weight)


class ClipSlotEncoder:
    """Encodes prompts with vectors in their slots, exactly as `clip` encodes saved embeddings."""

    def __init__(self, clip: Any) -> None:
        model = clip.cond_stage_model
        if type(model).__name__ not in SUPPORTED_CLIP_CLASSES:
            raise InvalidInputError(
                f"Tokens are for SDXL, SD 1.5 and SD 2, and this CLIP is a {type(model).__name__}. {COUNT_SAMPLER_HINT}"
            )
        self.clip = clip
        self.encoder_widths = {key: self._get_table(key).embedding_dim for key in ENCODER_KEYS if hasattr(model, key)}
        self._get_marked_tokens = lru_cache(maxsize=256)(self._tokenize_with_markers)

    def embed_text(self, text: str) -> Tensor:
        first_chunk = next(iter(self.clip.tokenize(text, return_word_ids=True).values()))[0]
        token_ids = [token_id for token_id, _, word_id in first_chunk if word_id]
        with torch.inference_mode():
            tokens = torch.tensor(token_ids, device=self.clip.patcher.load_device)
            columns = [self._get_table(key)(tokens, out_dtype=torch.float32).cpu() for key in self.encoder_widths]
        return torch.cat(columns, dim=1)

    def encode_conditioning(self, prompt: Prompt, slots: Sequence[Slot], vectors: Vectors) -> Any:
        """Return CONDITIONING, by the same calls as CLIPTextEncode."""
        return self.clip.encode_from_tokens_scheduled(self.tokenize_template(create_template(prompt, slots), vectors))

    def _get_table(self, encoder_key: str) -> Any:
        return getattr(self.clip.cond_stage_model, encoder_key).transformer.get_input_embeddings()

    def tokenize_template(self, template: Template, vectors: Vectors) -> ClipTokens:
        """Return what `clip.tokenize` gives for a prompt that names `vectors` as embeddings."""
        columns = torch.cat(vectors).split(list(self.encoder_widths.values()), dim=1)
        columns_by_key = dict(zip(self.encoder_widths, columns, strict=True))

        def resolve_marker(key: str, token: Any) -> Any:
            is_marker = isinstance(token, Tensor) and token.dtype == torch.long
            return columns_by_key[f"clip_{key}"][int(token)] if is_marker else token

        return {
            key: [[(resolve_marker(key, token), weight) for token, weight in chunk] for chunk in chunks]
            for key, chunks in self._get_marked_tokens(template, tuple(map(len, vectors))).items()
        }

    def _tokenize_with_markers(self, template: Template, slot_lengths: tuple[int, ...]) -> ClipTokens:
        """Tokenize `template` with a marker in each row of each slot: a one-element embedding of the row's index.

        Real embedding files give the weights and chunk breaks that a saved token will get.
        """
        clip = copy.copy(self.clip)
        clip.tokenizer = copy.copy(clip.tokenizer)
        with TemporaryDirectory() as directory:
            for key in self.encoder_widths:
                tokenizer = copy.copy(getattr(clip.tokenizer, key))
                tokenizer.embedding_directory = [directory, *(tokenizer.embedding_directory or [])]
                setattr(clip.tokenizer, key, tokenizer)
            names = [f"count_token_slot_{index}" for index in range(len(slot_lengths))]
            for name, indices in zip(names, torch.arange(sum(slot_lengths)).split(slot_lengths), strict=True):
                save_file({"rows": indices[:, None].clone()}, Path(directory) / f"{name}.safetensors")
            # A copy, since Windows cannot delete a file that a tensor still maps.
            return copy.deepcopy(clip.tokenize(fill_template(template, [f"embedding:{name}" for name in names])))


class ComfyTokenBackend(FewStepBackend):
    """Forward passes run on ComfyUI's modules, and gradients on copies of them."""

    def __init__(
        self, model: Any, clip: Any, vae: Any, config: SamplerConfig, load_preview_decoder: DecoderLoader | None = None
    ) -> None:
        self.model = model
        self.clip = clip
        self.vae = vae
        self.slot_encoder = ClipSlotEncoder(clip)
        self.encoder_widths = self.slot_encoder.encoder_widths
        self.is_demo = is_demo_model(model)
        self._validate_models()
        config = resolve_sampler_config(model, config, is_token_search=True)
        config.validate_for_tokens()
        model_sampling = model.get_model_object("model_sampling")
        self.sampler_config = config.with_token_schedule(lambda ts: model_sampling.sigma(torch.tensor(ts)).tolist())
        self._preview_decoder: nn.Module | None = None
        if load_preview_decoder and not is_preview_vae(vae):
            self._preview_decoder = load_family_decoder(model, vae, load_preview_decoder)
        self.has_preview_decoder = self._preview_decoder is not None
        self._differentiable_copies: dict[tuple[int, bool], nn.Module] = {}

    def _validate_models(self) -> None:
        base_model = self.model.model
        unet_config = base_model.model_config.unet_config
        if type(base_model).__name__ not in ("BaseModel", "SDXL") or unet_config.get("in_channels") != 4:
            raise InvalidInputError(
                "Tokens are for SDXL, SD 1.5 and SD 2 text-to-image models, and not for "
                f"{type(base_model.model_config).__name__}. {COUNT_SAMPLER_HINT}"
            )
        if unet_config["context_dim"] != sum(self.encoder_widths.values()):
            raise InvalidInputError("MODEL and CLIP are from different model families. Take both from one checkpoint.")
        if self.vae.latent_channels != 4 or self.vae.downscale_ratio != 8:
            raise InvalidInputError("`vae` is from another model family than `model`. Take both from one checkpoint.")
        has_guidance_patch = any(self.model.model_options.get(key) for key in GUIDANCE_OPTIONS)
        if has_guidance_patch or self.clip.patcher.forced_hooks or self.clip.apply_hooks_to_conds:
            raise InvalidInputError(
                "The search samples at cfg 1, without guidance patches or hooks. "
                f"Connect MODEL and CLIP before them. {COUNT_SAMPLER_HINT}"
            )

    @contextmanager
    def load_models(
        self, counter: ObjectCounter | None = None, text_matcher: TextMatcher | None = None
    ) -> Iterator[None]:
        config = self.sampler_config
        bytes_at_512 = PREVIEW_ACTIVATION_BYTES if self.has_preview_decoder else VAE_ACTIVATION_BYTES
        decode_bytes = self.vae.memory_used_decode(config.latent_shape, self.vae.vae_dtype)
        activation_bytes = max(bytes_at_512 * config.width * config.height / 512**2, decode_bytes)
        patchers = [self.model, self.clip.patcher, self.vae.patcher]
        networks: list[nn.Module] = []
        if counter:
            patchers += counter.external_models
            networks += counter.networks
            activation_bytes += counter.activation_bytes + (CLIP_ACTIVATION_BYTES if counter.density_counter else 0)
        if text_matcher:
            networks.append(text_matcher.network)
            activation_bytes += CLIP_ACTIVATION_BYTES
        if self._preview_decoder is not None:
            networks.append(self._preview_decoder)
        load_models_together(patchers, networks, activation_bytes)
        try:
            # The backward pass fetches weights from ComfyUI, whose streaming belongs to this thread.
            with torch.inference_mode(False), torch.no_grad(), torch.autograd.set_multithreading_enabled(False):
                yield
        finally:
            self._differentiable_copies.clear()

    def embed_text(self, text: str) -> Tensor:
        return self.slot_encoder.embed_text(text)

    def encode_text(self, template: Template, vectors: Vectors) -> Conditioning:
        """Do what `clip.encode_from_tokens` does, without the model load that could evict the other networks."""

        def run_encoder(model: Any) -> Sequence[Tensor]:
            model.reset_clip_options()
            if self.clip.layer_idx is not None:
                model.set_clip_options({"layer": self.clip.layer_idx})
            model.set_clip_options({"execution_device": self.clip.patcher.load_device})
            return model.encode_token_weights(self.slot_encoder.tokenize_template(template, vectors))[:2]

        context, pooled = self._run_network(self.clip.cond_stage_model, run_encoder)
        return context, pooled

    def denoise_latent(self, conditioning: Conditioning, noise: Tensor, seed: int) -> Tensor:
        context, pooled = conditioning
        config = self.sampler_config
        device = self.model.load_device
        wrapper = self.model.model_options.get("model_function_wrapper")

        def sample_model(model: Any) -> list[Tensor]:
            inputs = {"c_crossattn": context.to(device)}
            if (y := model.encode_adm(pooled_output=pooled, width=config.width, height=config.height)) is not None:
                inputs["y"] = y.to(device)

            def predict_latent(x: Tensor, sigma: Tensor) -> Tensor:
                t = sigma[None]
                c = inputs | {"transformer_options": self._get_transformer_options(t)}
                if wrapper:
                    return wrapper(model.apply_model, {"input": x, "timestep": t, "c": c, "cond_or_uncond": [0]})
                return model.apply_model(x, t, **c)

            initial_noise = noise.to(device)
            noise_sampler = default_noise_sampler(initial_noise, seed=seed)
            latent = run_sampler(
                predict_latent,
                initial_noise,
                config.sigmas,
                sampler=config.sampler,
                sigma_max=float(model.model_sampling.sigma_max),
                sample_noise=lambda: noise_sampler(None, None),
            )
            return [latent]

        return self._run_network(self.model.model, sample_model)[0]

    def decode_sample(self, latent: Tensor, *, use_preview_decoder: bool = False) -> Tensor:
        if use_preview_decoder and self._preview_decoder is not None:
            dtype = self.model.model.manual_cast_dtype or self.model.model.get_dtype()  # what the UNet computes in
            with torch.autocast(latent.device.type, dtype) if dtype != torch.float32 else nullcontext():
                return decode_estimate(self._preview_decoder, latent)
        z = self.to_comfy_latent(latent).to(self.vae.device, self.vae.vae_dtype)
        return to_unit_range(self._run_network(self.vae.first_stage_model, lambda vae: [vae.decode(z)])[0])

    def to_comfy_latent(self, latent: Tensor) -> Tensor:
        """Convert `latent` from the UNet's scale to that of LATENT."""
        return self.model.model.process_latent_out(latent)

    def _run_network(self, network: nn.Module, forward: Callable[[Any], Sequence[Tensor]]) -> list[Tensor]:
        """Call `forward` on `network`, or on its differentiable copy while gradients are enabled."""
        model_management.throw_exception_if_processing_interrupted()
        if torch.is_grad_enabled():
            key = (id(network), self.use_checkpointing)
            if key not in self._differentiable_copies:
                self._differentiable_copies[key] = create_differentiable_copy(network, self.use_checkpointing)
            return list(forward(self._differentiable_copies[key]))
        with torch.inference_mode():
            outputs = forward(network)
        return [create_alias(output) for output in outputs]

    def _get_transformer_options(self, sigmas: Tensor) -> dict[str, Any]:
        options = patcher_extension.copy_nested_dicts(self.model.model_options["transformer_options"])
        options["wrappers"] = patcher_extension.merge_nested_dicts(options.get("wrappers", {}), self.model.wrappers)
        if torch.is_grad_enabled():
            if "model_function_wrapper" in self.model.model_options or any(options.get(key) for key in PATCH_OPTIONS):
                raise GradientUnavailableError("another node has patched the model's forward pass")
            # Sage, flash and int8 attention have no backward pass.
            options["optimized_attention_override"] = lambda _, *args, **kwargs: attention_pytorch(*args, **kwargs)
        return options | {"cond_or_uncond": [0], "sigmas": sigmas}
