"""`bench speed` and `bench stages`: the time and peak memory of a gradient step, and of Count Sampler's stages."""

import threading
import time
import warnings
from argparse import Namespace
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from contextlib import contextmanager
from copy import copy
from dataclasses import replace
from functools import partial
from multiprocessing import get_context
from statistics import median
from typing import Any

import psutil
import torch
import torch.nn.functional as F
from torch import Tensor

from ...core.backends.base import Candidate, InpaintOutput
from ...core.backends.diffusers_loader import load_pipeline
from ...core.device import get_best_device
from ...core.errors import InvalidInputError
from ...core.image_io.tensors import read_image, resize_image
from ...core.model_loader import ModelLoader
from ...core.pipelines.configs import CountSamplerConfig
from ...core.pipelines.count_sampler import run_count_sampler
from ...core.prompts.morphology import format_count
from ...core.prompts.parser import parse_prompt
from ...core.results import PipelineResult
from ...core.search.evaluator import Evaluator
from ...core.search.loss import load_loss
from ...core.search.trial import Proposal, Trial
from ...counters.clip import CLIP_IMAGE_SIZE, TextMatcher, build_clip
from ...counters.clip_count import ClipCount
from .arguments import RANDOM_MODEL
from .harness import BenchmarkContext, Record
from .random_weights import create_random_backend, create_random_pipeline

DEFAULT_RESOLUTION = 512
MEMORY_POLL_SECONDS = 0.02
YOLOS_TINY_CONFIG = {
    "hidden_size": 192,
    "num_attention_heads": 3,
    "intermediate_size": 768,
    "image_size": [800, 1333],
    "num_labels": 91,
    "use_mid_position_embeddings": False,
}


def run_speed_benchmark(context: BenchmarkContext) -> Record:
    """Time a gradient step and a forward pass of token search and of IoCo's code, each in a new process."""
    options = context.options
    repeat_count = context.get_case_count(min_count=1)
    size = (options.height or DEFAULT_RESOLUTION, options.width or DEFAULT_RESOLUTION)
    rows: list[Record] = []
    for method, measure_method in (("ours", _measure_token_search), ("reference", _measure_reference)):
        with ProcessPoolExecutor(1, get_context("spawn"), initializer=_silence_worker) as executor:
            record = executor.submit(measure_method, options, size, repeat_count).result()
        peaks = [stage["peak_gib"] for key in record if key.endswith("_stages") for stage in record[key].values()]
        rows.insert(0, {"method": method, **record, "peak_gib": max(peaks)})
    for row in rows:
        for name in ("step", "probe"):
            row[f"{name}_speedup"] = round(rows[0][f"{name}_seconds"] / row[f"{name}_seconds"], 2)
    device = str(get_best_device())
    return {"model": options.model, "device": device, "threads": torch.get_num_threads(), "size": size, "rows": rows}


def _silence_worker() -> None:
    """Hide the libraries' warnings and loading bars, but not their download bars."""
    import diffusers.utils.logging
    import huggingface_hub.utils
    import transformers.utils.logging

    warnings.simplefilter("ignore", append=True)
    diffusers.utils.logging.disable_progress_bar()
    transformers.utils.logging.disable_progress_bar()
    huggingface_hub.utils.enable_progress_bars()


def _measure_token_search(options: Namespace, size: tuple[int, int], repeat_count: int) -> Record:
    context = BenchmarkContext(options, ModelLoader())
    context.sampler_config = config = replace(context.sampler_config, height=size[0], width=size[1])
    prompt = parse_prompt("a photo of 7 apples")
    loss = load_loss(context.loader, context.loss_config, prompt.nouns, is_demo=context.is_demo)
    backend = create_random_backend(config, is_token_search=True) if options.model == RANDOM_MODEL else context.backend
    evaluator = Evaluator(backend, loss.counter)
    candidate = Candidate.from_prompt(backend, prompt, seed=0)
    profiler = StageProfiler()
    profiler.instrument_methods(backend, encode_text="text", denoise_latent="unet", decode_sample="decoder")
    profiler.instrument_methods(loss.counter, detect_objects="counter", verify_counts="verify")
    profiler.instrument_methods(evaluator, backward="backward")

    def run_forward_pass() -> Trial:  # with a new vector, so that the text encoding is not cached
        return evaluator.evaluate_proposal(Proposal(candidate.with_vector(0, candidate.vectors[0].clone()), "probe"))

    def run_gradient_step() -> None:
        objective = partial(loss.compute_ranking_loss, prompt, prompt.counts)
        if not evaluator.evaluate_proposal(Proposal(candidate, "step", objective=objective)).gradient:
            raise InvalidInputError(f"There is no gradient to time. {' '.join(evaluator.notes)}")

    trial = run_forward_pass()
    run_gradient_step()
    return {
        "precision": str(backend.unet.dtype).removeprefix("torch."),
        **profiler.measure_function("probe", run_forward_pass, repeat_count),
        **profiler.measure_function("step", run_gradient_step, repeat_count),
        **profiler.measure_function("check", partial(evaluator.verify_trial, trial), repeat_count),
    }


def _measure_reference(options: Namespace, size: tuple[int, int], repeat_count: int) -> Record:
    is_random = options.model == RANDOM_MODEL
    pipeline = create_random_pipeline(torch.float32) if is_random else load_pipeline(options.model, torch.float32)
    if getattr(pipeline, "text_encoder_2", None) is None:
        raise InvalidInputError(f"IoCo's code is for SDXL, which --model {options.model} is not.")
    profiler = StageProfiler()
    reference = IocoReference(pipeline, size, profiler)
    run_forward_pass = torch.no_grad()(reference.compute_loss)
    warm_up = run_forward_pass if profiler.device.type == "cpu" else reference.run_step  # a GPU compiles its kernels
    warm_up()
    forward_record = profiler.measure_function("probe", run_forward_pass, repeat_count)
    step_record = profiler.measure_function("step", reference.run_step, repeat_count)
    return {"precision": "float32", **step_record, **forward_record}


def run_stages_benchmark(context: BenchmarkContext) -> Record:
    """Time each stage of a Count Sampler run that reaches a verified image with one edit."""
    options = context.options
    image, _ = read_image(options.image)
    counter = context.load_counter([options.noun])
    if options.model == RANDOM_MODEL:
        backend = create_random_backend(context.sampler_config, seed=options.seed, is_count_sampler=True)
    else:
        backend = context.load_sampler_backend(options.seed)
    image = resize_image(image, (backend.sampler_config.height, backend.sampler_config.width))
    (initial,) = counter.count_objects(image, [options.noun])
    if initial.count < 2 or initial.reason:
        description = initial.describe_count(options.noun)
        raise InvalidInputError(f"{options.image} needs a verified count of at least 2, got {description}.")
    if counter.requires_verifier:  # so that no stage is charged for loading the segmenter
        context.loader.load_segmenter().segment_boxes(image, initial.detections.boxes[:1], lambda: None)

    profiler = StageProfiler()
    profiler.instrument_methods(backend.unet, forward="sampling")
    profiler.instrument_methods(backend.vae, decode="VAE", encode="VAE")
    profiler.instrument_methods(counter, verify_counts="careful counts", detect_objects="quick counts")
    if backend.preview_decoder:
        profiler.instrument_methods(backend.preview_decoder, forward="draft decoder")
    loader = copy(context.loader)
    vars(loader)["load_counter"] = lambda *args, **kwargs: counter
    prompt = parse_prompt(f"a photo of {format_count(initial.count - 1, options.noun)}")
    results: list[PipelineResult] = []

    def run_pipeline() -> None:
        substituted = _substitute_decoded_image(backend, image)
        profiler.instrument_methods(substituted, encode_text="text")
        config = CountSamplerConfig(budget=3, arrange="off")
        results.extend(run_count_sampler(substituted, prompt, loader=loader, config=config))

    if profiler.device.type != "cpu":  # a GPU compiles its kernels
        run_pipeline()
    total_seconds = profiler.measure_function("all", run_pipeline, repeat_count=1)["all_seconds"]
    seconds = {**profiler.seconds, "editing and the rest": total_seconds - sum(profiler.seconds.values())}
    seconds["all but sampling"] = total_seconds - seconds["sampling"]
    return {
        "rows": [
            {"stage": stage, "seconds": round(duration, 2), "of_sampling": round(duration / seconds["sampling"], 3)}
            for stage, duration in seconds.items()
        ],
        "precision": str(backend.unet.dtype).removeprefix("torch."),
        "device": str(profiler.device),
        "renders": results[-1].cost,
        "is_hit": results[-1].verified,
        "peak_gib": max(profiler.peak_gib.values()),
    }


def _substitute_decoded_image(backend: Any, image: Tensor) -> Any:
    """Return a copy of `backend` on which every network runs, but the VAE returns `image` or the latest edit.

    Random weights generate no objects, and counting and editing none would take no time.
    """
    vae_output = image

    def encode_image(source: Tensor) -> Tensor:
        nonlocal vae_output
        if source.shape == image.shape:  # an edit's crop reaches `inpaint_image` as part of the full image
            vae_output = source
        return backend.encode_image(source)

    def inpaint_image(text: str, source: Tensor, **options: Any) -> InpaintOutput:
        nonlocal vae_output
        vae_output = source
        return type(backend).inpaint_image(clone, text, source, **options)

    def decode_latent(latent: Tensor) -> Tensor:
        backend.decode_latent(latent)
        return vae_output

    def decode_preview(estimate: Tensor) -> Tensor:
        backend.decode_preview(estimate)
        return image

    clone = copy(backend)
    vars(clone).update(encode_image=encode_image, decode_latent=decode_latent, decode_preview=decode_preview)
    vars(clone).update(inpaint_image=inpaint_image)
    return clone


class StageProfiler:
    """Memory is what torch has allocated on a CUDA GPU, and elsewhere the resident size of the process."""

    def __init__(self) -> None:
        self.device = get_best_device()
        self.seconds: dict[str, float] = defaultdict(float)
        self.peak_gib: dict[str, float] = defaultdict(float)

    @contextmanager
    def measure_stage(self, stage: str) -> Iterator[None]:
        stop_event = threading.Event()

        def poll_memory() -> None:
            while not stop_event.wait(MEMORY_POLL_SECONDS):
                self._record_memory(stage, psutil.Process().memory_info().rss)

        if self.device.type == "cuda":
            torch.cuda.reset_peak_memory_stats()
        else:
            self._record_memory(stage, psutil.Process().memory_info().rss)
            threading.Thread(target=poll_memory, daemon=True).start()
        start_time = self._get_time()
        try:
            yield
        finally:
            self.seconds[stage] += self._get_time() - start_time
            stop_event.set()
            if self.device.type == "cuda":
                self._record_memory(stage, torch.cuda.max_memory_allocated())

    def instrument_methods(self, instance: object, **stages: str) -> None:
        """Time all later calls of the methods of `instance`. `stages` maps method names to stage names."""
        for method_name, stage in stages.items():
            setattr(instance, method_name, self.measure_stage(stage)(getattr(instance, method_name)))

    def measure_function(self, name: str, function: Callable[[], object], repeat_count: int) -> Record:
        """Return the median time of the repeats, and the stages of the last one."""
        durations = []
        for _ in range(repeat_count):
            self.seconds.clear()
            self.peak_gib.clear()
            start_time = self._get_time()
            function()
            durations.append(self._get_time() - start_time)
        stages = {
            stage: {"seconds": round(seconds, 3), "peak_gib": round(self.peak_gib[stage], 2)}
            for stage, seconds in self.seconds.items()
        }
        return {f"{name}_seconds": round(median(durations), 3), f"{name}_stages": stages}

    def _get_time(self) -> float:
        if self.device.type != "cpu":
            torch.accelerator.synchronize()
        return time.perf_counter()

    def _record_memory(self, stage: str, byte_count: int) -> None:
        self.peak_gib[stage] = max(self.peak_gib[stage], byte_count / 2**30)


class IocoReference:
    """One iteration of IoCo's published code, rebuilt on diffusers from its description.

    Float32, gradient checkpointing, anomaly detection, the full VAE, AdamW on all of CLIP-L's embedding table,
    CLIP-Count under autocast, YOLOS-tiny for the scale and CLIP ViT-B/32 for the penalty. The last three have random
    weights.
    """

    def __init__(self, pipeline: Any, size: tuple[int, int], profiler: StageProfiler) -> None:
        from transformers import YolosConfig, YolosForObjectDetection

        self.pipeline = pipeline.to(profiler.device, torch.float32)
        self.size = size
        self.profiler = profiler
        self.clip_count = ClipCount(build_clip("ViT-B-16")).eval().requires_grad_(False).to(profiler.device)
        self.text_matcher = TextMatcher(build_clip("ViT-B-32").to(profiler.device))
        self.detector = YolosForObjectDetection(YolosConfig.from_dict(YOLOS_TINY_CONFIG)).eval().to(profiler.device)
        for network in (pipeline.unet, pipeline.vae, pipeline.text_encoder, pipeline.text_encoder_2):
            network.requires_grad_(False)
        pipeline.unet.enable_gradient_checkpointing()
        pipeline.text_encoder.train().gradient_checkpointing_enable()
        embedding_table = pipeline.text_encoder.get_input_embeddings().weight.requires_grad_()
        self.optimizer = torch.optim.AdamW([embedding_table], lr=0.01)

    def compute_loss(self) -> Tensor:
        pipeline = self.pipeline
        scheduler = pipeline.scheduler
        device = self.profiler.device
        height, width = self.size
        with self.profiler.measure_stage("text"):
            context, _, pooled, _ = pipeline.encode_prompt(
                "A photo of some 7 apples", do_classifier_free_guidance=False
            )
        with self.profiler.measure_stage("unet"):
            scheduler.set_timesteps(1, device)
            t = scheduler.timesteps[0]
            x = torch.randn(1, 4, height // 8, width // 8, device=device) * scheduler.init_noise_sigma
            time_ids = torch.tensor([[height, width, 0, 0, height, width]], device=device)
            added = {"text_embeds": pooled, "time_ids": time_ids}
            output = pipeline.unet(scheduler.scale_model_input(x, t), t, context, added_cond_kwargs=added).sample
            latents = scheduler.step(output, t, x).prev_sample
        with self.profiler.measure_stage("decoder"):
            image = (pipeline.vae.decode(latents / pipeline.vae.config.scaling_factor).sample / 2 + 0.5).clamp(0, 1)
        with self.profiler.measure_stage("counter"):
            with torch.no_grad():
                scores = self.detector(F.interpolate(image, 512, mode="bilinear")).logits.softmax(-1)[..., :-1]
            clip_input = F.interpolate(image, CLIP_IMAGE_SIZE, mode="bilinear")
            with torch.autocast("cuda", enabled=device.type == "cuda"):
                potential = self.clip_count(clip_input, self.clip_count.encode_noun("apples")).float().sum()
            scale = (scores.amax(-1) > 0.3).sum().clamp(min=1) / potential.detach()
            counting_loss = (scale * potential - 7).abs().cpu()
            return counting_loss + 5 * (1 - self.text_matcher.compute_similarity(clip_input, "A photo of apples")[0])

    def run_step(self) -> None:
        with torch.autograd.set_detect_anomaly(True):
            loss = self.compute_loss()
            with self.profiler.measure_stage("backward"):
                loss.backward()
        with self.profiler.measure_stage("update"):
            self.optimizer.step()
            self.optimizer.zero_grad()
