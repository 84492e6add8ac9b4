"""The Backend for any MODEL and VAE. It samples as the built-in nodes do, so it depends on no model family."""

import copy
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import comfy.sample
import comfy.sampler_helpers
import comfy.samplers
import latent_preview
import torch
import torch.nn.functional as F
from comfy import model_management
from comfy.nested_tensor import NestedTensor
from comfy.pixel_space_convert import PixelspaceConversionVAE
from torch import Tensor, nn

from ....counters.types import ObjectCounter
from ...device import autocast_half
from ...errors import InvalidInputError
from ...image_io.tensors import flatten_alpha
from ...sampler_config import SamplerConfig
from ...validation import MAX_BATCH_SIZE, MAX_RESOLUTION, MAX_SAMPLER_STEPS, MIN_RESOLUTION, validate_range
from ..base import SIZE_MULTIPLE, InpaintOutput, StepCallback, create_noise, truncate_schedule
from . import concat_inputs, conditioning, families
from .conditioning import PromptConditioning, copy_guider
from .families import get_streams
from .memory import open_stage
from .models import is_demo_model, resolve_sampler_config
from .preview import DecoderLoader, PreviewDecoder, decode_estimate, load_family_decoder

MIN_LAYOUT_STRENGTH = 0.75  # from here up, the noise and the prompt decide the layout, and not the source image
MIN_FULL_SCHEDULE_STRENGTH = 0.9  # sigmas that start lower are img2img's, which are only the end of a schedule


class _SamplingAbortedError(Exception):
    """ComfyUI's samplers can be left early only by an exception."""


class ComfySamplerInputs(NamedTuple):
    """GUIDER, SAMPLER and SIGMAS."""

    guider: Any
    sampler: Any
    sigmas: Tensor

    @classmethod
    def from_ksampler(
        cls, model: Any, positive: Any, negative: Any, config: SamplerConfig, *, denoise: float = 1.0
    ) -> "ComfySamplerInputs":
        """Return what the built-in KSampler makes of the steps, cfg, sampler and scheduler of `config`."""
        validate_range("steps", config.steps, 1, MAX_SAMPLER_STEPS)
        guider = comfy.samplers.CFGGuider(model)
        guider.set_conds(positive, negative)
        guider.set_cfg(config.cfg)
        sigmas = comfy.samplers.KSampler(model, config.steps, "cpu", config.sampler, config.scheduler, denoise).sigmas
        return cls(guider, comfy.samplers.sampler_object(config.sampler), sigmas)


class ComfyBackend:
    """Create it with `from_model` to inpaint only, or with `from_latent` to sample too.

    Of a nested latent, the pipelines get only the image stream. `create_latent_output` adds the others again.
    """

    latent: dict[str, Any]  # LATENT
    _noise_source: Any  # NOISE

    def __init__(self, inputs: ComfySamplerInputs, vae: Any, prompt: PromptConditioning, resolution: int) -> None:
        self.guider, self.sampler, self.sigmas = inputs
        self.model = self.guider.model_patcher
        families.validate_family(type(self.model.model.model_config))
        families.validate_vae(self.model, vae)
        self.vae = vae
        self.prompt = prompt
        self.resolution = resolution
        self.size_multiple = SIZE_MULTIPLE
        self.is_demo = is_demo_model(self.model)
        self.can_crop = not conditioning.has_unknown_inputs(concat_inputs.remove_masked_image(self.guider), prompt)
        self.is_inpainting_model = concat_inputs.get_concat_input(self.model) is concat_inputs.ConcatInput.MASKED_IMAGE
        self.denoiser_calls = 0
        self.steps = len(self.sigmas) - 1
        self.seed = 0
        self.starts_from_noise = self.can_rewrite_prompt = self.is_guided = self.can_preview = False
        self._model_sampling = self.model.get_model_object("model_sampling")
        self._preview_decoder: PreviewDecoder | None = None
        self._other_streams: list[Tensor] = []  # of the latest complete render
        self._batch_index: int | None = None  # of the image that `split_batch` made this backend for
        self._noise: Any = None  # generated at the first render, since some samplers continue from the RNG's state

    @classmethod
    def from_model(
        cls,
        model: Any,
        vae: Any,
        prompt: PromptConditioning,
        *,
        positive: Any,
        negative: Any,
        config: SamplerConfig,
        resolution: int = 0,
    ) -> "ComfyBackend":
        """Return the backend of Fix Count and Arrange Count. `positive` and `negative` may be None."""
        positive = positive or prompt.conditioning
        if vae is None or not positive:
            raise InvalidInputError(
                "To resample, `model` also needs `vae`, and `prompt` or `positive`. "
                "A `prompt` from Count Prompt has no conditioning, so it needs `positive` too."
            )
        if resolution:
            validate_range("resolution", resolution, MIN_RESOLUTION, MAX_RESOLUTION)
        config = resolve_sampler_config(model, config)
        inputs = ComfySamplerInputs.from_ksampler(model, positive, negative or positive, config)
        if not negative and config.cfg != 1:
            entries_by_name = inputs.guider.original_conds
            entries_by_name["negative"] = prompt.replace_text(entries_by_name["positive"], "")
        concat_inputs.validate_control_image(inputs.guider)
        return cls(inputs, vae, prompt, resolution or config.width)

    @classmethod
    def from_latent(
        cls,
        inputs: ComfySamplerInputs,
        vae: Any,
        prompt: PromptConditioning,
        *,
        noise: Any,
        latent: dict[str, Any],
        load_preview_decoder: DecoderLoader,
    ) -> "ComfyBackend":
        """Return the backend of Count Sampler, whose first render is that of SamplerCustomAdvanced."""
        model = inputs.guider.model_patcher
        backend = cls(inputs, vae, prompt, resolve_sampler_config(model, SamplerConfig()).width)
        backend._attach_latent(noise, latent)
        backend._preview_decoder = load_family_decoder(model, vae, load_preview_decoder)
        backend.can_preview = backend._preview_decoder is not None
        return backend

    def _attach_latent(self, noise: Any, latent: dict[str, Any]) -> None:
        """Validate the inputs of sampling, and derive which strategies they allow."""
        self.latent = _fit_latent(self.model, latent)
        self.seed = noise.seed
        self._noise_source = noise
        if self.steps < 1:
            raise InvalidInputError("There is no step to sample. Raise `denoise`, or give the image to Fix Count.")
        validate_range("The number of steps", self.steps, 1, MAX_SAMPLER_STEPS)
        if self.sigmas[-1] > 1.01 * self._model_sampling.sigma_min:
            raise InvalidInputError(
                f"`sigmas` must end at 0, got sigmas[-1]={self.sigmas[-1]:.4g}, which would leave noise in the image. "
                "Use Count Sampler as the final sampling stage."
            )
        if "positive" not in self.guider.original_conds:
            raise InvalidInputError(
                "`guider` has no positive conditioning. Use a built-in guider, or Fix Count after it."
            )
        samples = get_streams(self.latent["samples"])[0]
        cell_size = families.get_cell_size(self.model, self.vae)
        image_resolution = round(cell_size * math.sqrt(math.prod(samples.shape[-2:])))
        self.starts_from_noise = self._has_start_strength(MIN_LAYOUT_STRENGTH)
        if not self.can_crop:  # the full image is resampled, at exactly the size that the user's inputs are for
            self.size_multiple = cell_size
        is_hires_pass = self.can_crop and not self.starts_from_noise  # it may exceed the model's native resolution
        self.resolution = min(image_resolution, self.resolution) if is_hires_pass else image_resolution
        positive = self.guider.original_conds["positive"]
        self.can_rewrite_prompt = self.prompt.is_in_any_entry(positive)
        has_source = bool(samples.any()) or "noise_mask" in latent
        has_only_prompt = self.can_crop and self.prompt.is_in_all_entries(positive)
        has_only_prompt &= not any(concat_inputs.IMAGE_KEY in entry for entry in positive)
        self.is_guided = has_source or conditioning.has_positional_inputs(self.guider) or not has_only_prompt

    def sample_latents(
        self, text: str, seed: int, *, on_step: StepCallback, counter: ObjectCounter | None
    ) -> Tensor | None:
        guider = self._select_batch_item(self.prompt.create_guider(self.guider, text))
        first_entry, *other_entries = guider.original_conds["positive"]
        patchers, networks = self._get_preview_models(counter)
        # ComfyUI keeps these models loaded beside the generator, so that `on_step` loads nothing in mid-sampling.
        additional_models = [*first_entry.get("additional_models", []), *patchers]
        first_entry = first_entry | {"additional_models": additional_models}
        guider = copy_guider(guider, {"positive": [first_entry, *other_entries]})
        noise = self._get_noise(seed)
        show_preview = latent_preview.prepare_callback(self.model, self.steps)

        def handle_step(step: int, estimate: Tensor, x: Tensor, total_steps: int) -> None:
            model_management.throw_exception_if_processing_interrupted()
            show_preview(step, estimate, x, total_steps)
            if not on_step(step + 1, get_streams(estimate)[0]):
                self.denoiser_calls -= self.steps - (step + 1)
                comfy.sampler_helpers.cleanup_models(guider.conds, guider.loaded_models)  # as after a complete run
                raise _SamplingAbortedError

        self.denoiser_calls += self.steps
        try:
            with open_stage(networks=networks):
                samples = guider.sample(
                    noise,
                    self.latent["samples"],
                    self.sampler,
                    self.sigmas,
                    denoise_mask=self.latent.get("noise_mask"),
                    callback=handle_step,
                    disable_pbar=True,
                    seed=seed,
                )
        except _SamplingAbortedError:
            return None
        latents, *self._other_streams = get_streams(samples.cpu())
        return latents

    def create_latent_output(self, latents: Sequence[Tensor]) -> dict[str, Any]:
        """Return LATENT with one of `latents` for each image. Any other stream, such as audio, is the baseline's."""
        return self.latent | {"samples": _join_streams([torch.cat(list(latents)), *self._other_streams])}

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
        guider = self.prompt.create_crop_guider(self.guider, text)
        guider = concat_inputs.set_concat_inputs(
            guider, self.guider, image=image, mask=mask, encode_image=self.encode_image
        )
        source = self.encode_image(image) if latent is None else latent.cpu()
        streams = get_streams(comfy.sample.fix_empty_latent_channels(self.model, torch.zeros_like(source)))
        if strength < 1 or mask is not None:
            streams[0] = source
        latent = self._sample_streams(self._select_batch_item(guider), streams, strength, seed, mask)
        if mask is not None:  # ComfyUI scales the latent in and out, which leaves a rounding error in the other cells
            latent = latent.where(F.adaptive_max_pool2d(mask[None], latent.shape[-2:])[0] > 0, source.to(latent))
        return InpaintOutput(self.decode_latent(latent), latent)

    def generate_image(self, guider: Any, empty_latent: Any, seed: int) -> Tensor:
        """Return an image of the size of `empty_latent`, sampled from pure noise with `guider`."""
        streams = get_streams(comfy.sample.fix_empty_latent_channels(self.model, empty_latent))
        return self.decode_latent(self._sample_streams(guider, streams, strength=1, seed=seed, mask=None))

    def get_step_cost(self, strength: float) -> int:
        return len(self._get_inpaint_sigmas(strength)) - 1

    def encode_image(self, image: Tensor) -> Tensor:
        with open_stage():
            latent = self.vae.encode(image.movedim(1, -1)).cpu()
        return get_streams(comfy.sample.fix_empty_latent_channels(self.model, latent))[0]  # it may add a time axis

    def decode_latent(self, latent: Tensor) -> Tensor:
        with open_stage():
            decoded = self.vae.decode(latent)
        return decoded.reshape(-1, *decoded.shape[-3:])[:1].movedim(-1, 1).float().cpu().nan_to_num(0)

    def decode_preview(self, estimate: Tensor) -> Tensor:
        with autocast_half(estimate.device):
            image = decode_estimate(self._preview_decoder, estimate).nan_to_num(0)
        return flatten_alpha(image)

    def split_batch(self) -> list["ComfyBackend"]:
        samples = self.latent["samples"]
        batch_size = samples.shape[0]
        batch_indices = (self.latent.get("batch_index") or range(batch_size))[:batch_size]
        backends = []
        for index, batch_index in enumerate(batch_indices):
            backend = copy.copy(self)
            backend.latent = {"samples": samples[index, None], "batch_index": [batch_index]}
            backend._noise = self._noise[index, None]
            if (masks := self.latent.get("noise_mask")) is not None:
                masks = get_streams(masks)[0].reshape(-1, 1, *masks.shape[-2:])
                backend.latent["noise_mask"] = masks[index % len(masks), None]
            if batch_size > 1:
                backend._batch_index = index
            backends.append(backend)
        return backends

    def get_noise_mask(self) -> Tensor | None:
        return self.latent["noise_mask"][0, 0].float().cpu() if "noise_mask" in self.latent else None

    def _sample_streams(
        self, guider: Any, streams: list[Tensor], strength: float, seed: int, mask: Tensor | None
    ) -> Tensor:
        """Resample the `streams` of one latent, and return its image stream."""
        self.denoiser_calls += self.get_step_cost(strength)
        with open_stage():
            samples = guider.sample(
                _join_streams([create_noise(seed, stream.shape) for stream in streams]),
                _join_streams(streams),
                self.sampler,
                self._get_inpaint_sigmas(strength),
                denoise_mask=None if mask is None else mask[None, None],
                callback=lambda *_: model_management.throw_exception_if_processing_interrupted(),
                disable_pbar=True,
                seed=seed,
            )
        return get_streams(samples)[0].cpu()

    def _select_batch_item(self, guider: Any) -> Any:
        return guider if self._batch_index is None else conditioning.select_batch_item(guider, self._batch_index)

    def _has_start_strength(self, min_strength: float) -> bool:
        """Return whether the user's sigmas start at the noise level of `min_strength` or above."""
        return bool(self.sigmas[0] >= self._model_sampling.percent_to_sigma(1 - min_strength))

    def _get_inpaint_sigmas(self, strength: float) -> Tensor:
        schedule = self.sigmas.cpu()
        if not self._has_start_strength(MIN_FULL_SCHEDULE_STRENGTH):
            schedule = comfy.samplers.calculate_sigmas(self._model_sampling, "simple", self.steps).cpu()
        first_sigma = min(float(schedule[0]), families.get_start_sigma(self._model_sampling, strength))
        return torch.tensor(truncate_schedule(schedule.tolist(), first_sigma)) if strength < 1 else schedule

    def _get_noise(self, seed: int) -> Tensor:
        if self._noise is None:
            self._noise = self._noise_source.generate_noise(self.latent)
        if seed == self.seed or not get_streams(self._noise)[0].any():  # DisableNoise gives zeros on every seed
            return self._noise
        return comfy.sample.prepare_noise(self.latent["samples"], seed, self.latent["batch_index"])

    def _get_preview_models(self, counter: ObjectCounter | None) -> tuple[list[Any], list[nn.Module]]:
        """Return ComfyUI's patchers and this package's networks that an intermediate check needs."""
        decoder = self._preview_decoder
        if decoder is None or counter is None or not counter.can_run_during_sampling:
            return [], []
        if isinstance(decoder, nn.Module):
            return list(counter.external_models), [*counter.networks, decoder]
        if isinstance(decoder.first_stage_model, PixelspaceConversionVAE):  # no weights to load, and a static patcher
            return list(counter.external_models), list(counter.networks)
        return [*counter.external_models, decoder.patcher], list(counter.networks)


def _join_streams(streams: list[Tensor]) -> Any:
    return NestedTensor(streams) if len(streams) > 1 else streams[0]


def _fit_latent(model: Any, latent: dict[str, Any]) -> dict[str, Any]:
    """Return LATENT, with empty samples reshaped for `model`."""
    ratios = {key: value for key, value in latent.items() if key.startswith("downscale_ratio_")}
    samples = comfy.sample.fix_empty_latent_channels(model, latent["samples"], **ratios)
    families.validate_still_latent(model, get_streams(samples)[0])
    validate_range("The number of images", samples.shape[0], 1, MAX_BATCH_SIZE)
    return {key: value for key, value in latent.items() if key not in ratios} | {"samples": samples}
