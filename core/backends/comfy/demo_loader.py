"""MODEL, CLIP and VAE for the demo, a small SDXL in diffusers' format that ComfyUI's loader cannot detect."""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import comfy.model_sampling
import comfy.sd
import comfy.utils
import torch
from comfy import model_management, supported_models
from comfy.model_patcher import ModelPatcher
from comfy.taesd.taesd import TAESD, Block, Clamp, conv
from safetensors.torch import load_file
from torch import Tensor, nn

from .... import demo
from ...validation import validate_choice
from ..taesd import convert_diffusers_weights
from .models import DEMO_NAME_OPTION


class _SamplePrediction(comfy.model_sampling.ModelSamplingDiscrete, comfy.model_sampling.X0):
    pass


def load_demo_models(name: str, embedding_directories: list[str]) -> tuple[Any, Any, Any]:
    """Return MODEL, CLIP and VAE of the demo model `name`."""
    validate_choice("model", name, demo.UNET_DIRECTORIES)
    model = _load_model(demo.UNET_DIRECTORIES[name])
    model.model_options[DEMO_NAME_OPTION] = name
    return model, _load_clip(demo.MODEL_DIRECTORY, embedding_directories), _load_vae(demo.MODEL_DIRECTORY / "vae")


def _read_component(directory: Path) -> tuple[dict[str, Any], dict[str, Tensor]]:
    """Return the config and the float32 weights in `directory`."""
    config = json.loads((directory / "config.json").read_bytes())
    return config, {key: tensor.float() for key, tensor in load_file(next(directory.glob("*.safetensors"))).items()}


def _load_model(directory: Path) -> Any:
    config, weights = _read_component(directory)
    channels = config["block_out_channels"]
    block_count = config["layers_per_block"]
    down_depths = [int("CrossAttn" in block_type) for block_type in config["down_block_types"]]
    up_depths = [int("CrossAttn" in block_type) for block_type in config["up_block_types"]]
    unet_config = {
        "image_size": 32,
        "in_channels": 4,
        "out_channels": 4,
        "model_channels": channels[0],
        "channel_mult": [width // channels[0] for width in channels],
        "num_res_blocks": [block_count] * len(channels),
        "transformer_depth": [depth for depth in down_depths for _ in range(block_count)],
        "transformer_depth_middle": 1,
        "transformer_depth_output": [depth for depth in up_depths[::-1] for _ in range(block_count + 1)],
        "use_spatial_transformer": True,
        "use_linear_in_transformer": True,
        "use_scale_shift_norm": config["resnet_time_scale_shift"] == "scale_shift",
        "legacy": False,
        "context_dim": config["cross_attention_dim"],
        "num_classes": "sequential",
        "adm_in_channels": config["projection_class_embeddings_input_dim"],
    }
    family = supported_models.SDXL(unet_config)
    family.unet_config.update(num_head_channels=-1, num_heads=config["attention_head_dim"])
    family.set_inference_dtype(torch.float32, None)
    model = family.get_model({})
    comfy_keys = comfy.utils.unet_to_diffusers(family.unet_config)
    model.diffusion_model.load_state_dict({comfy_keys[key]: tensor for key, tensor in weights.items()})
    for module in model.modules():
        if isinstance(module, nn.GroupNorm):
            module.num_groups = config["norm_num_groups"]  # ComfyUI always builds 32
    model.model_sampling = _SamplePrediction(family)
    return ModelPatcher(model, model_management.get_torch_device(), model_management.unet_offload_device())


def _load_clip(directory: Path, embedding_directories: list[str]) -> Any:
    options: dict[str, Any] = {"dtype": torch.float32}
    weights = {"clip_l.logit_scale": torch.zeros(()), "clip_g.logit_scale": torch.zeros(())}
    for encoder_key, component in (("clip_l", "text_encoder"), ("clip_g", "text_encoder_2")):
        config, encoder_weights = _read_component(directory / component)
        options[f"{encoder_key}_model_config"] = config
        encoder_weights.setdefault("text_projection.weight", torch.eye(config["hidden_size"]))
        weights |= {f"{encoder_key}.transformer.{key}": tensor for key, tensor in encoder_weights.items()}
    clip = comfy.sd.CLIP(supported_models.SDXL({}).clip_target(), embedding_directories, model_options=options)
    clip.load_sd(weights, full_model=True)
    return clip


def _create_encoder(width: int, block_counts: Sequence[int]) -> nn.Sequential:
    layers: list[nn.Module] = []
    for level, block_count in enumerate(block_counts):
        layers.append(conv(width, width, stride=2, bias=False) if level else conv(3, width))
        layers += [Block(width, width) for _ in range(block_count)]
    return nn.Sequential(*layers, conv(width, 4))


def _create_decoder(width: int, block_counts: Sequence[int]) -> nn.Sequential:
    layers = [Clamp(), conv(4, width), nn.ReLU()]
    for level, block_count in enumerate(block_counts):
        if level:
            layers += [nn.Upsample(scale_factor=2), conv(width, width, bias=False)]
        layers += [Block(width, width) for _ in range(block_count)]
    return nn.Sequential(*layers, conv(width, 3))


def _load_vae(directory: Path) -> Any:
    """ComfyUI's TAESD has fixed widths, so its encoder and decoder are replaced with narrower ones."""
    config, weights = _read_component(directory)
    default_taesd = TAESD()
    default_taesd.vae_scale.data.fill_(supported_models.SDXL.latent_format().scale_factor)
    vae = comfy.sd.VAE(default_taesd.state_dict(), dtype=torch.float32)
    for part, create_network in (("encoder", _create_encoder), ("decoder", _create_decoder)):
        network = create_network(config[f"{part}_block_out_channels"][0], config[f"num_{part}_blocks"])
        network.load_state_dict(convert_diffusers_weights(weights, part), assign=True)
        network.requires_grad_(False).to(memory_format=torch.channels_last)
        setattr(vae.first_stage_model, f"taesd_{part}", network)
    vae.patcher = ModelPatcher(vae.first_stage_model, vae.device, model_management.vae_offload_device())
    vae.disable_offload = True
    return vae
