"""Turns a proposal into a trial: renders the candidate, counts the image, and differentiates the objective."""

from collections.abc import Sequence
from contextlib import nullcontext
from dataclasses import replace

import torch
from torch import Tensor
from torch.autograd.graph import save_on_cpu

from ...counters.types import ObjectCounter, UnverifiedReason
from ..backends.base import TokenBackend
from ..errors import GradientUnavailableError, get_first_line, is_out_of_memory
from .trial import Gradient, Objective, Proposal, Trial

MAX_COUNT_BIAS = 2  # a larger difference between the verified and single-pass counts does not predict the next one
MAX_PREVIEW_MISMATCHES = 2  # TAESD/VAE count disagreements before TAESD is disabled
MAX_BACKWARD_ATTEMPTS = 4


class ScaledBackward:
    """Loss scaling. Float16 underflows silently, so the image's gradient gets the largest scale that stays finite."""

    def __init__(self) -> None:
        self.target_rms = 1.0  # of the scaled image gradient

    def __call__(self, loss: Tensor, image: Tensor, inputs: Sequence[Tensor]) -> list[Tensor] | None:
        """Return the gradients of `loss`, which depends on `inputs` only through `image`, or None if not finite."""
        (image_grad,) = torch.autograd.grad(loss, image)
        max_abs = float(image_grad.abs().max())
        if not 0 < max_abs < torch.inf:
            return [torch.zeros_like(tensor) for tensor in inputs] if max_abs == 0 else None
        image_grad = image_grad / max_abs
        rms = float(image_grad.square().mean().sqrt())
        for attempt in range(MAX_BACKWARD_ATTEMPTS):
            target_rms = self.target_rms / 32**attempt
            grads = torch.autograd.grad(image, inputs, image_grad * (target_rms / rms), retain_graph=True)
            if all(grad.isfinite().all() for grad in grads):
                self.target_rms = target_rms
                return [grad * (max_abs * rms / target_rms) for grad in grads]
        return None


class Evaluator:
    def __init__(self, backend: TokenBackend, counter: ObjectCounter, *, use_preview_decoder: bool = True) -> None:
        """With `use_preview_decoder`, single-pass detection runs on the backend's preview decoder, if it has one."""
        self.backend = backend
        self.counter = counter
        self.use_preview_decoder = use_preview_decoder and backend.has_preview_decoder
        self.preview_mismatch_count = 0
        self.biases: dict[int, int] = {}  # by target index: verified minus single-pass count, when last on target
        self.backward = ScaledBackward()
        self.has_gradient = True
        self.offload_activations = False  # keep the tensors of the backward pass in CPU memory
        self.notes: list[str] = []  # for the user: what failed, and the fallback

    @torch.no_grad()
    def evaluate_proposal(self, proposal: Proposal) -> Trial:
        """Return the trial of `proposal`. Its `gradient` is None if none is available."""
        if proposal.objective and (trial := self._try_gradient(proposal, proposal.objective)):
            return trial
        is_preview = self.use_preview_decoder and not proposal.always_verify
        latent = self.backend.sample_candidate(proposal.candidate)
        image = self.backend.decode_sample(latent, use_preview_decoder=is_preview)
        trial = self._create_trial(proposal, latent, image, is_preview=is_preview)
        return self.verify_trial(trial) if proposal.always_verify else trial

    @torch.no_grad()
    def verify_trial(self, trial: Trial) -> Trial:
        """Return `trial` with the VAE's image and its `results`."""
        checked = trial
        if trial.is_preview:
            image = self.backend.decode_sample(trial.latent, use_preview_decoder=False)
            proposal = Proposal(trial.candidate, trial.strategy)
            checked = self._create_trial(proposal, trial.latent, image, is_preview=False)
        results = self.counter.verify_counts(checked.image, checked.candidate.prompt.subjects, checked.detections)
        if checked.has_nan:
            results = [entry.with_reason(UnverifiedReason.NAN_SCORES) if entry.verified else entry for entry in results]
        checked = replace(checked, results=results, gradient=trial.gradient)
        self._update_biases(trial, checked)
        if trial.is_preview and not self.use_preview_decoder:
            self._add_note("The preview decoder and the VAE gave different counts, so the search went on with the VAE.")
        return checked

    def _update_biases(self, trial: Trial, checked: Trial) -> None:
        """Compare `trial` before and after verification, and disable a preview decoder that changes counts."""
        for index, (detected, count) in enumerate(zip(trial.detection_counts, checked.counts, strict=True)):
            if detected in (trial.detection_targets[index], trial.target_counts[index]):
                self.biases[index] = count - detected if abs(count - detected) <= MAX_COUNT_BIAS else 0
        is_mismatch = trial.detection_targets == trial.detection_counts != checked.detection_counts
        if self.use_preview_decoder and is_mismatch and not checked.has_nan:
            self.preview_mismatch_count += 1
            if self.preview_mismatch_count >= MAX_PREVIEW_MISMATCHES:
                self.use_preview_decoder = False
                self.biases = {}

    def _add_note(self, text: str) -> None:
        if text not in self.notes:
            self.notes.append(text)

    def _create_trial(self, proposal: Proposal, latent: Tensor, image: Tensor, *, is_preview: bool) -> Trial:
        candidate = proposal.candidate
        detections = self.counter.detect_objects(image, candidate.prompt.subjects)
        has_nan = not (image.isfinite().all() and all(entry.scores.isfinite().all() for entry in detections))
        if has_nan:
            self._add_note("An image or its count was NaN and was left out.")
            image = image.nan_to_num(nan=0, posinf=1, neginf=0)
        biases = tuple(self.biases.get(index, 0) for index in range(len(detections)))
        return Trial(candidate, proposal.strategy, latent, image, is_preview, detections, biases, has_nan=has_nan)

    def _try_gradient(self, proposal: Proposal, objective: Objective) -> Trial | None:
        """Retry with checkpointing and then offloading when out of memory, so free memory never changes a result."""
        while self.has_gradient:
            try:
                with save_on_cpu() if self.offload_activations else nullcontext():
                    return self._compute_gradient(proposal, objective)
            except NotImplementedError as error:  # GradientUnavailableError, or an operation with no backward here
                self.has_gradient = False
                self._add_note(f"No backward pass ({get_first_line(error)}), so only forward passes were used.")
            except RuntimeError as error:
                if self.offload_activations or not is_out_of_memory(error):
                    raise
                self.offload_activations = self.backend.use_checkpointing
                self.backend.use_checkpointing = True
        return None

    @torch.enable_grad()
    def _compute_gradient(self, proposal: Proposal, objective: Objective) -> Trial:
        if proposal.differentiate_noise:
            inputs = [proposal.candidate.noise.clone().requires_grad_()]
            candidate = replace(proposal.candidate, noise=inputs[0])
        else:
            inputs = [vector.clone().requires_grad_() for vector in proposal.candidate.vectors]
            candidate = replace(proposal.candidate, vectors=tuple(inputs))
        is_preview = self.use_preview_decoder
        latent, image = self.backend.render_with_gradient(candidate, use_preview_decoder=is_preview)
        trial = self._create_trial(proposal, latent.detach(), image, is_preview=is_preview)
        loss = objective(image, trial.detections)
        if not loss.requires_grad:
            raise GradientUnavailableError("the counter has none")
        grads = self.backward(loss, image, inputs)
        if grads is None:
            self._add_note("A gradient was NaN or infinite and was left out.")
            grads = [torch.zeros_like(tensor) for tensor in inputs]
        gradient = Gradient(float(loss.detach()), torch.cat([grad.flatten() for grad in grads]))
        detections = [entry.detach() for entry in trial.detections]
        return replace(trial, image=trial.image.detach(), detections=detections, gradient=gradient)
