"""The UNets: `demo-base`, a denoiser with SDXL's architecture, and `demo`, its one-step distillation."""

import json
import math
from copy import deepcopy
from pathlib import Path
from random import Random

import diffusers
import torch
from diffusers import EulerDiscreteScheduler, UNet2DConditionModel
from safetensors.torch import load_file, save
from torch import Tensor

from count_token.core.file_io import write_atomic
from count_token.demo import IMAGE_SIZE, MODEL_DIRECTORY, TEXT_ENCODER_WIDTHS, UNET_DIRECTORIES
from count_token.demo.scenes import LATENT_STRIDE, encode_scene, sample_background, sample_layout

from ..optimization import fit_model
from .text_encoders import Caption, encode_texts, sample_caption

BATCH_SIZE = 16
CAPTION_DROPOUT = 0.1  # the fraction of empty captions, for classifier-free guidance
POOLED_DIM = TEXT_ENCODER_WIDTHS["clip_g"]
TIME_IDS_DIM = 6 * 256  # SDXL is also conditioned on the image's size and crop
# SDXL's noise schedule. A small network cannot predict the noise at sigma 14.6, so it predicts the sample.
NOISE_SCHEDULER = EulerDiscreteScheduler(
    beta_start=0.00085,
    beta_end=0.012,
    beta_schedule="scaled_linear",
    prediction_type="sample",
    timestep_spacing="trailing",
)
TIMESTEP_SIGMAS: Tensor = (1 / NOISE_SCHEDULER.alphas_cumprod - 1).sqrt()
LAST_TIMESTEP = len(TIMESTEP_SIGMAS) - 1
# Factors on the count, by style and by class id. SDXL-Turbo overshoots most in photos and least in sketches.
STYLE_GAINS = (1.45, 1.2, 1.3, 1.1)
CLASS_GAINS = (1.0, 1.05, 0.95, 0.9, 0.9, 1.15, 1.0, 1.1)
LOG_COUNT_STD = 0.18
MAX_MEAN_COUNT = 75
TRAJECTORY_COUNT = 6000
TEACHER_TIMESTEPS = list(range(999, 0, -100))  # the first four are those of SDXL-Turbo
START_PROBABILITIES = torch.tensor([0.7, 0.1, 0.1, 0.1])  # of training the student at those four
SCORE_TIMESTEP_RANGE = (150, 350)  # here the teacher keeps the layout, and completes or removes a translucent object
# By latent channel. At that noise level the teacher cannot recover the background, so its channel only regresses.
REGRESSION_WEIGHTS = torch.tensor([1.0, 1.0, 1.0, 4.0]).view(4, 1, 1)
SCORE_WEIGHTS = torch.tensor([2.0, 2.0, 2.0, 0.0]).view(4, 1, 1)


class CaptionDataset:
    """Random captions with their cached conditioning. Index 0 has the conditioning of the empty caption."""

    def __init__(self, size: int, seed: int) -> None:
        rng = Random(seed)
        self.captions = [sample_caption(rng) for _ in range(size)]
        self.hidden_states, self.pooled = encode_texts(["", *(caption.text for caption in self.captions[1:])])


def _sample_latent(rng: Random, caption: Caption) -> Tensor:
    """Return the latent of a scene for `caption`. It has too many objects, by a factor that grows with the count."""
    gain = STYLE_GAINS[caption.style] * (0.95 + 0.035 * sum(caption.counts.values()))
    class_ids: list[int] = []
    for class_id, count in caption.counts.items():
        mean_count = MAX_MEAN_COUNT * math.tanh(count * gain * CLASS_GAINS[class_id] / MAX_MEAN_COUNT)
        class_ids += [class_id] * max(1, round(mean_count * math.exp(rng.gauss(0, LOG_COUNT_STD))))
    rng.shuffle(class_ids)
    return encode_scene(sample_layout(rng, sample_background(rng, caption.style), class_ids, caption.composition))


def _predict_x0(unet: UNet2DConditionModel, x: Tensor, t: Tensor, dataset: CaptionDataset, indices: Tensor) -> Tensor:
    """Estimate the clean latent x0 from x = x0 + sigma(t) * noise, conditioned on the captions at `indices`."""
    scaled = (x / (1 + TIMESTEP_SIGMAS[t].view(-1, 1, 1, 1) ** 2).sqrt()).contiguous(memory_format=torch.channels_last)
    conditioning = {"text_embeds": dataset.pooled[indices], "time_ids": torch.zeros(len(x), 6)}
    with torch.autocast("cpu", torch.bfloat16):
        return unet(scaled, t, dataset.hidden_states[indices].float(), added_cond_kwargs=conditioning).sample.float()


def _add_noise(x0: Tensor, t: Tensor) -> Tensor:
    """Sampling starts from pure noise, so the last timestep is trained without the signal (Lin et al. 2023)."""
    return x0 * (t < LAST_TIMESTEP).view(-1, 1, 1, 1) + TIMESTEP_SIGMAS[t].view(-1, 1, 1, 1) * torch.randn_like(x0)


def _mask_time_ids(unet: UNet2DConditionModel) -> None:
    """Keep the weights of the size conditioning at 0. Training uses one size, so other values would be harmful."""
    text_mask = torch.arange(POOLED_DIM + TIME_IDS_DIM) < POOLED_DIM
    unet.add_embedding.linear_1.weight.data.mul_(text_mask)
    unet.add_embedding.linear_1.weight.register_hook(lambda gradient: gradient * text_mask)


def train_base_unet(steps: int, work_directory: Path) -> None:
    unet = UNet2DConditionModel(
        sample_size=IMAGE_SIZE // LATENT_STRIDE,
        block_out_channels=(32, 64, 64),
        layers_per_block=1,
        down_block_types=("DownBlock2D", "DownBlock2D", "CrossAttnDownBlock2D"),
        up_block_types=("UpBlock2D", "UpBlock2D", "UpBlock2D"),
        attention_head_dim=2,
        cross_attention_dim=sum(TEXT_ENCODER_WIDTHS.values()),
        use_linear_projection=True,
        norm_num_groups=4,
        resnet_time_scale_shift="scale_shift",
        addition_embed_type="text_time",
        addition_time_embed_dim=256,
        projection_class_embeddings_input_dim=POOLED_DIM + TIME_IDS_DIM,
    )
    unet.add_embedding.linear_1.weight.data.normal_(mean=0, std=0.2)
    _mask_time_ids(unet)
    dataset = CaptionDataset(40_000, seed=1)

    def compute_loss(step: int) -> Tensor:
        torch.manual_seed(step)
        rng = Random(step)
        indices = torch.randint(1, len(dataset.captions), (BATCH_SIZE,))
        x0 = torch.stack([_sample_latent(rng, dataset.captions[index]) for index in indices.tolist()])
        # Stratified timesteps, of which 2 % are the last one.
        t = ((torch.arange(BATCH_SIZE) + torch.rand(BATCH_SIZE)) * 1020 / BATCH_SIZE).long().clamp(max=LAST_TIMESTEP)
        x = _add_noise(x0, t)
        estimate = _predict_x0(unet, x, t, dataset, indices.where(torch.rand(BATCH_SIZE) > CAPTION_DROPOUT, 0))
        weight = (0.25 + 4 / TIMESTEP_SIGMAS[t] ** 2).clamp(max=8)  # errors at low noise are smaller, but as important
        return (weight * (estimate - x0).square().mean((1, 2, 3))).mean()

    fit_model(unet, compute_loss, steps, lr=3e-3, checkpoint=work_directory / "base.pt")
    unet.half().save_pretrained(UNET_DIRECTORIES["demo-base"])
    NOISE_SCHEDULER.save_pretrained(MODEL_DIRECTORY / "scheduler")
    model_index = {
        "_class_name": "StableDiffusionXLPipeline",
        "_diffusers_version": diffusers.__version__,
        "scheduler": ["diffusers", "EulerDiscreteScheduler"],
        "text_encoder": ["transformers", "CLIPTextModel"],
        "text_encoder_2": ["transformers", "CLIPTextModelWithProjection"],
        "tokenizer": ["transformers", "CLIPTokenizer"],
        "tokenizer_2": ["transformers", "CLIPTokenizer"],
        "unet": ["diffusers", "UNet2DConditionModel"],
        "vae": ["diffusers", "AutoencoderTiny"],
    }
    (MODEL_DIRECTORY / "model_index.json").write_text(json.dumps(model_index, indent=2))


@torch.no_grad()
def _sample_trajectories(teacher: UNet2DConditionModel, dataset: CaptionDataset, indices: Tensor) -> Tensor:
    """Run DPM-Solver++ (2M), and return [B, 5, 4, H, W]: x at the student's four timesteps, then x0."""
    sigmas = TIMESTEP_SIGMAS[TEACHER_TIMESTEPS]
    h = -sigmas.log().diff()
    states = [sigmas[0] * torch.randn(len(indices), 4, teacher.config.sample_size, teacher.config.sample_size)]
    estimates = []
    for i, timestep in enumerate(TEACHER_TIMESTEPS):
        estimates.append(_predict_x0(teacher, states[i], torch.full((len(indices),), timestep), dataset, indices))
        if i < len(h):
            extrapolated = estimates[i] + (estimates[i] - estimates[i - 1]) * h[i] / (2 * h[i - 1])
            states.append(extrapolated.lerp(states[i], sigmas[i + 1] / sigmas[i]))
    return torch.stack([*states[: len(START_PROBABILITIES)], estimates[-1]], dim=1).half()


def _load_trajectories(teacher: UNet2DConditionModel, dataset: CaptionDataset, cache_directory: Path) -> Tensor:
    """Return one trajectory per caption. They are cached in shards of 1,000."""
    shards = []
    for seed, indices in enumerate(torch.arange(len(dataset.captions)).split(1000)):
        if not (path := cache_directory / f"paths_{seed}.safetensors").exists():
            torch.manual_seed(seed)
            trajectories = torch.cat([_sample_trajectories(teacher, dataset, batch) for batch in indices.split(50)])
            write_atomic(path, save({"paths": trajectories}))
        shards.append(load_file(path)["paths"])
    return torch.cat(shards)


def distill_unet(steps: int, work_directory: Path) -> None:
    """Train a copy of `demo-base` by regression on the teacher's trajectories (Luhman and Luhman 2021).

    Regression alone gives translucent objects where the teacher is uncertain, so SDXL-Turbo's score distillation loss
    is added (Sauer et al., arXiv 2311.17042).
    """
    teacher = UNet2DConditionModel.from_pretrained(UNET_DIRECTORIES["demo-base"], dtype=torch.float32)
    student = deepcopy(teacher).train()
    _mask_time_ids(student)
    dataset = CaptionDataset(TRAJECTORY_COUNT, seed=2)
    trajectories = _load_trajectories(teacher, dataset, work_directory)

    def compute_loss(step: int) -> Tensor:
        torch.manual_seed(step)
        indices = torch.randint(TRAJECTORY_COUNT, (BATCH_SIZE,))
        starts = START_PROBABILITIES.multinomial(BATCH_SIZE, replacement=True)
        t = torch.tensor(TEACHER_TIMESTEPS)[starts]
        student_x0 = _predict_x0(student, trajectories[indices, starts].float(), t, dataset, indices)
        with torch.no_grad():
            score_t = torch.randint(*SCORE_TIMESTEP_RANGE, (BATCH_SIZE,))
            teacher_x0 = _predict_x0(teacher, _add_noise(student_x0, score_t), score_t, dataset, indices)
        regression_loss = REGRESSION_WEIGHTS * (student_x0 - trajectories[indices, -1]).square()
        return (regression_loss + SCORE_WEIGHTS * (student_x0 - teacher_x0).square()).mean()

    fit_model(student, compute_loss, steps, lr=2e-3, checkpoint=work_directory / "distil.pt")
    student.register_to_config(_name_or_path="demo-base")  # replaces the local path of the teacher
    student.half().save_pretrained(UNET_DIRECTORIES["demo"])
