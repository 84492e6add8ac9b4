"""`bench replay`: Count Sampler's search, with the real counter and editor, on images that a real generator made."""

import hashlib
import math
from collections.abc import Sequence
from functools import partial
from pathlib import Path

import torch
from torch import Tensor

from ...core.backends.base import InpaintOutput, StepCallback
from ...core.errors import InvalidInputError
from ...core.file_io import sanitize_name, write_atomic
from ...core.image_io.tensors import encode_png, read_image
from ...core.pipelines.count_sampler import run_count_sampler
from ...core.prompts.morphology import format_count
from ...core.prompts.parser import parse_prompt
from ...core.prompts.prompt import Prompt
from ...core.visualization import draw_comparison
from ...counters.registry import can_count_with_detr
from .datasets import Label, read_labels
from .harness import BenchmarkContext, Record, compute_mean, load_records


class ReplayBackend:
    """A model that ignores the prompt: every render is `image`, and inpainting changes nothing.

    Its latent is the image itself, [1, 3, H, W].
    """

    is_demo = False
    steps = 20
    size_multiple = 1
    starts_from_noise = True
    can_rewrite_prompt = True
    can_crop = True
    can_preview = False
    is_guided = False
    is_inpainting_model = False

    def __init__(self, image: Tensor, seed: int) -> None:
        self.image = image
        self.seed = seed
        self.resolution = round(math.sqrt(image.shape[-2] * image.shape[-1]))
        self.denoiser_calls = 0

    def sample_latents(self, text: str, seed: int, *, on_step: StepCallback, counter: object) -> Tensor:
        self.denoiser_calls += self.steps
        return self.image.clone()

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
        self.denoiser_calls += self.get_step_cost(strength)
        return InpaintOutput(image, image)

    def get_step_cost(self, strength: float) -> int:
        return math.ceil(strength * self.steps)

    def encode_image(self, image: Tensor) -> Tensor:
        return image

    def decode_latent(self, latent: Tensor) -> Tensor:
        return latent

    def decode_preview(self, estimate: Tensor) -> Tensor:
        return estimate

    def split_batch(self) -> list["ReplayBackend"]:
        return [self]

    def get_noise_mask(self) -> None:
        return None


def run_replay_benchmark(context: BenchmarkContext) -> Record:
    """Replay the clear rows whose noun the detector can count."""
    options = context.options
    labels = read_labels(options.directory, options.labels, extra_columns=["requested"])
    max_cases = context.get_case_count() or None
    usable = [label for label in labels if label.is_unambiguous and _can_count(context, label.noun)]
    if not usable:
        message = f'None of the {len(labels)} rows is clear and has a noun for the detector "{options.detector}".'
        raise InvalidInputError(message)
    cases = [(label, _create_prompt(label)) for label in usable[:max_cases]]
    directory = context.create_record_directory(context.load_counter([usable[0].noun]).get_fingerprint(), options.seed)
    jobs = []
    for label, prompt in cases:
        digest = hashlib.sha256(label.file.read_bytes() + repr((prompt, label.count)).encode()).hexdigest()[:10]
        stem = directory / f"{sanitize_name(f'{label.file.stem} {prompt}')}_{digest}"
        jobs.append((stem.with_suffix(".json"), partial(_replay_case, context, label, prompt, stem)))
    records = load_records(jobs, unit="case")
    return {
        "rows": [_summarize_subset(subset, records) for subset in ("correct", "incorrect")],
        "skipped": len(labels) - len(usable),
        "directory": str(directory),
        "images": records,
    }


def _can_count(context: BenchmarkContext, noun: str) -> bool:
    """With "auto", only COCO's nouns qualify, so that one figure does not mix two detectors."""
    if context.options.detector == "auto":
        return can_count_with_detr([noun])
    detector = context.load_detector([noun])
    try:
        detector.get_class_indices([noun])
    except InvalidInputError:
        return False
    return True


def _create_prompt(label: Label) -> Prompt:
    """Return the row's prompt, with `noun` and `requested` as its only target."""
    count = label.requested_count
    if not count:
        raise InvalidInputError(f"`requested` must be at least 1, but is {count} for {label.file.name}.")
    return parse_prompt(label.prompt or f"a photo of {format_count(count, label.noun)}", count=count, noun=label.noun)


def _replay_case(context: BenchmarkContext, label: Label, prompt: Prompt, output_stem: Path) -> Record:
    """Run one search. A changed image and its comparison are saved beside `output_stem`."""
    image, _ = read_image(label.file)
    backend = ReplayBackend(image, context.options.seed)
    (result,) = run_count_sampler(backend, prompt, loader=context.loader, counter_config=context.loss_config.counter)
    is_unchanged = torch.equal(result.best.image, image)
    if not is_unchanged:
        write_atomic(output_stem.with_suffix(".png"), encode_png(result.image))
        write_atomic(output_stem.with_suffix(".sheet.png"), encode_png(draw_comparison(result)))
    is_correct = label.count + result.best.count_change == label.requested_count
    return {
        "file": label.file.name,
        "noun": label.noun,
        "requested": label.requested_count,
        "label": label.count,
        "subset": "correct" if label.count == label.requested_count else "incorrect",
        "first_count": result.baseline.counts.count,
        "unchanged": is_unchanged,
        "verified": result.verified,
        "false_verified": result.verified and not is_correct,
        "right": is_correct,
        "attempted": bool(result.tried_strategies),
        "renders": result.cost,
        "seconds": result.seconds,
        "verdict": result.summary,
    }


def _summarize_subset(subset: str, records: Sequence[Record]) -> Record:
    members = [record for record in records if record["subset"] == subset]
    keys = ("unchanged", "verified", "false_verified", "right", "attempted", "renders", "seconds")
    means = {key: compute_mean(record[key] for record in members) for key in keys}
    return {"subset": subset, "cases": len(members), **means}
