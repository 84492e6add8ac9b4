"""Loading a diffusers pipeline by name, and moving it to a device in the fastest safe precision."""

import json
import shutil
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import torch
from safetensors import safe_open
from torch import Tensor, nn

from ... import demo
from ..device import get_free_bytes
from ..downloads import download_file, run_download
from ..errors import ModelLoadError
from ..validation import COUNT_SAMPLER_HINT
from ..weights import translate_load_errors

SUPPORTED_PIPELINES = ("StableDiffusionXLPipeline", "StableDiffusionPipeline")
FP16_UNET_FILE = "unet/diffusion_pytorch_model.fp16.safetensors"
GRADIENT_ACTIVATION_BYTES = 2.5 * 2**30  # of one gradient step at 512 px
UNUSED_COMPONENTS = {"safety_checker": None, "feature_extractor": None}  # the backend never calls the pipeline itself


def _create_clip_config(width: int, layer_count: int, activation: str) -> dict[str, Any]:
    sizes = {"hidden_size": width, "projection_dim": width, "intermediate_size": 4 * width}
    layers = {"num_hidden_layers": layer_count, "num_attention_heads": width // 64, "hidden_act": activation}
    return {"model_type": "clip_text_model", **sizes, **layers}


# SDXL's architecture, so that a checkpoint file loads, and speed is measured, with no download.
CLIP_L_CONFIG = _create_clip_config(width=768, layer_count=12, activation="quick_gelu")
CLIP_G_CONFIG = _create_clip_config(width=1280, layer_count=32, activation="gelu")
SDXL_UNET_CONFIG = {
    "sample_size": 128,
    "block_out_channels": [320, 640, 1280],
    "down_block_types": ["DownBlock2D", "CrossAttnDownBlock2D", "CrossAttnDownBlock2D"],
    "up_block_types": ["CrossAttnUpBlock2D", "CrossAttnUpBlock2D", "UpBlock2D"],
    "layers_per_block": 2,
    "transformer_layers_per_block": [1, 2, 10],
    "attention_head_dim": [5, 10, 20],
    "cross_attention_dim": 2048,
    "use_linear_projection": True,
    "addition_embed_type": "text_time",
    "addition_time_embed_dim": 256,
    "projection_class_embeddings_input_dim": 2816,
}
SDXL_VAE_CONFIG = {
    "sample_size": 1024,
    "block_out_channels": [128, 256, 512, 512],
    "down_block_types": ["DownEncoderBlock2D"] * 4,
    "up_block_types": ["UpDecoderBlock2D"] * 4,
    "layers_per_block": 2,
    "scaling_factor": 0.13025,
}


def write_sdxl_configs(directory: Path, prediction_type: str = "epsilon") -> None:
    """Write a diffusers directory without weights. The demo's tokenizers and noise schedule are SDXL's."""
    for name in ("tokenizer", "tokenizer_2"):
        shutil.copytree(demo.MODEL_DIRECTORY / name, directory / name)
    model_index = json.loads((demo.MODEL_DIRECTORY / "model_index.json").read_bytes())
    scheduler_config = json.loads((demo.MODEL_DIRECTORY / "scheduler/scheduler_config.json").read_bytes())
    configs = {
        "model_index.json": model_index | {"vae": ["diffusers", "AutoencoderKL"]},
        "scheduler/scheduler_config.json": scheduler_config | {"prediction_type": prediction_type},
        "unet/config.json": SDXL_UNET_CONFIG,
        "vae/config.json": SDXL_VAE_CONFIG,
        "text_encoder/config.json": CLIP_L_CONFIG,
        "text_encoder_2/config.json": CLIP_G_CONFIG,
    }
    for name, config in configs.items():
        (directory / name).parent.mkdir(exist_ok=True)
        (directory / name).write_text(json.dumps(config))


def load_pipeline(model: str, dtype: torch.dtype) -> Any:
    """Load `model` on the CPU: a built-in model, a hub id, a diffusers directory or a checkpoint file."""
    import diffusers

    if model in demo.UNET_DIRECTORIES:
        unet = diffusers.UNet2DConditionModel.from_pretrained(demo.UNET_DIRECTORIES[model], dtype=dtype)
        return diffusers.StableDiffusionXLPipeline.from_pretrained(demo.MODEL_DIRECTORY, unet=unet, dtype=dtype)
    path = Path(model)
    if not path.exists() and path.suffix in (".safetensors", ".ckpt"):
        raise ModelLoadError(f"There is no checkpoint at {path}.")
    with translate_load_errors(model):
        path = path if path.exists() else _download_pipeline(model)
        pipeline = _load_checkpoint(path, dtype) if path.is_file() else _load_directory(path, dtype)
    if pipeline.text_encoder is None or pipeline.unet.config.in_channels != 4:
        raise ModelLoadError(f"{model} is a refiner or an inpainting model. Use a text-to-image model.")
    return pipeline


def _read_pipeline_class(model: str, model_index_path: Path) -> str:
    """Return the class name in a model_index.json, which must be one of SUPPORTED_PIPELINES."""
    class_name = json.loads(model_index_path.read_bytes()).get("_class_name")
    if class_name not in SUPPORTED_PIPELINES:
        raise ModelLoadError(
            f"{model} is a {class_name}. The command takes SDXL, SD 1.5 and SD 2. In ComfyUI, {COUNT_SAMPLER_HINT}"
        )
    return class_name


def _download_pipeline(hub_id: str) -> Path:
    import diffusers

    manual_directory = "a directory, and give its path as --model"
    _read_pipeline_class(hub_id, download_file(hub_id, "model_index.json", manual_directory=manual_directory))
    # Half precision is half the download, where the publisher offers it.
    fp32_unet_file = FP16_UNET_FILE.replace(".fp16", "")
    unet_path = download_file(hub_id, FP16_UNET_FILE, fp32_unet_file, manual_directory=manual_directory)
    variant = "fp16" if unet_path.match(FP16_UNET_FILE) else None
    options = {"variant": variant, "use_safetensors": True, **UNUSED_COMPONENTS}
    return Path(
        run_download(hub_id, lambda _: diffusers.DiffusionPipeline.download(hub_id, **options), manual_directory)
    )


def _load_directory(directory: Path, dtype: torch.dtype) -> Any:
    import diffusers

    class_name = _read_pipeline_class(str(directory), directory / "model_index.json")
    options = {"variant": "fp16" if (directory / FP16_UNET_FILE).exists() else None, "use_safetensors": True}
    unused_components = UNUSED_COMPONENTS if class_name == "StableDiffusionPipeline" else {}
    return getattr(diffusers, class_name).from_pretrained(str(directory), dtype=dtype, **options, **unused_components)


def _load_checkpoint(path: Path, dtype: torch.dtype) -> Any:
    import diffusers

    if path.suffix != ".safetensors":
        raise ModelLoadError(f"{path} is not a .safetensors checkpoint, the only format that loads safely.")
    with safe_open(path, "pt") as file:
        keys = set(file.keys())
    if any(key.startswith("cond_stage_model.") for key in keys):
        return diffusers.StableDiffusionPipeline.from_single_file(str(path), dtype=dtype)
    if not any(key.startswith("conditioner.embedders.1.") for key in keys):
        raise ModelLoadError(f"{path} is not a complete SDXL, SD 1.5 or SD 2 checkpoint with text encoders and a VAE.")
    with TemporaryDirectory() as config_directory:
        write_sdxl_configs(Path(config_directory), "v_prediction" if "v_pred" in keys else "epsilon")
        return diffusers.StableDiffusionXLPipeline.from_single_file(str(path), config=config_directory, dtype=dtype)


def move_pipeline_to_device(pipeline: Any, preview_decoder: nn.Module | None, device: torch.device) -> None:
    """Move the networks to `device`. If its memory is short, the text encoders stay in pinned main memory."""
    encoders = [network for name, network in pipeline.components.items() if name.startswith("text_encoder")]
    networks = (pipeline.unet, pipeline.vae, *encoders)
    weight_bytes = sum(parameter.nbytes for network in networks for parameter in network.parameters())
    should_offload = device.type == "cuda" and get_free_bytes(device) < weight_bytes + GRADIENT_ACTIVATION_BYTES
    for encoder in encoders:  # a quarter of SDXL's weights, and a twentieth of its computation
        if should_offload:
            encoder._apply(Tensor.pin_memory)
        else:
            encoder.to(device)
    pipeline.unet.to(device)
    pipeline.vae.to(device)
    if pipeline.vae.dtype == torch.float16:  # SDXL's VAE overflows in it
        has_bfloat16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
        pipeline.vae.to(torch.bfloat16 if has_bfloat16 else torch.float32)
    pipeline.vae.to(memory_format=torch.channels_last)
    if preview_decoder is not None:
        preview_decoder.to(device, pipeline.unet.dtype)
