"""Random-weight model files, with the tensor names and shapes from which ComfyUI's loaders detect the real models."""

import torch
from safetensors.torch import save_file

from count_token.cli.bench.random_weights import create_random_weight, randomize_weights
from count_token.core.backends import taesd
from count_token.counters.clip import HUB_IDS, build_clip
from count_token.counters.clip_count import ClipCount

BASE_UNET_CONFIG = {
    "image_size": 32,
    "in_channels": 4,
    "out_channels": 4,
    "model_channels": 320,
    "use_spatial_transformer": True,
    "legacy": False,
}
SDXL_UNET_CONFIG = BASE_UNET_CONFIG | {
    "channel_mult": [1, 2, 4],
    "num_res_blocks": [2, 2, 2],
    "transformer_depth": [0, 0, 2, 2, 10, 10],
    "transformer_depth_middle": 10,
    "transformer_depth_output": [0, 0, 0, 2, 2, 2, 10, 10, 10],
    "use_linear_in_transformer": True,
    "context_dim": 2048,
    "num_classes": "sequential",
    "adm_in_channels": 2816,
    "num_head_channels": 64,
}
SMALL_SD15_UNET_CONFIG = BASE_UNET_CONFIG | {
    "channel_mult": [1, 1],
    "num_res_blocks": [1, 1],
    "transformer_depth": [1, 1],
    "transformer_depth_middle": 1,
    "transformer_depth_output": [1, 1, 1, 1],
    "context_dim": 768,
    "num_heads": 8,
}
KL_VAE_CONFIG = {
    "double_z": True,
    "z_channels": 4,
    "resolution": 256,
    "in_channels": 3,
    "out_ch": 3,
    "ch": 128,
    "ch_mult": [1, 2, 4, 4],
}


def _create_weights(prefix, network):
    generator = torch.Generator().manual_seed(0)
    shapes = {name: tensor.shape for name, tensor in network.state_dict().items()}
    return {prefix + name: create_random_weight(name, shape, generator).half() for name, shape in shapes.items()}


def _save_weights(weights, path):
    path.parent.mkdir(parents=True, exist_ok=True)
    save_file({key: value.contiguous() for key, value in weights.items()}, path)


def write_checkpoint(path, unet_config):
    """Write a UNet, VAE and text encoder: SDXL for SDXL_UNET_CONFIG, and SD 1.5 for any other `unet_config`."""
    from comfy import supported_models
    from comfy.ldm.models.autoencoder import AutoencoderKL
    from comfy.ldm.modules.diffusionmodules.openaimodel import UNetModel

    family = (supported_models.SDXL if unet_config is SDXL_UNET_CONFIG else supported_models.SD15)(unet_config)
    vae = AutoencoderKL(embed_dim=4, ddconfig=KL_VAE_CONFIG | {"num_res_blocks": 2, "attn_resolutions": []})
    weights = _create_weights("model.diffusion_model.", UNetModel(**unet_config, device="meta"))
    weights |= _create_weights("first_stage_model.", vae)
    weights |= family.process_clip_state_dict_for_saving(_create_weights("", family.clip_target().clip(device="meta")))
    _save_weights(weights, path)


def write_flux_model(path):
    """Write a Flux model with one double and one single block. ComfyUI fixes the width, but detects the depth."""
    from comfy.ldm.flux.model import Flux
    from comfy.ops import disable_weight_init

    config = {"in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 768, "context_in_dim": 4096}
    config |= {"hidden_size": 3072, "mlp_ratio": 4.0, "num_heads": 24, "depth": 1, "depth_single_blocks": 1}
    config |= {"axes_dim": [16, 56, 56], "theta": 10000, "qkv_bias": True, "guidance_embed": False, "txt_ids_dims": []}
    _save_weights(_create_weights("", Flux(**config, device="meta", operations=disable_weight_init)), path)


def write_controlnet(path):
    """Write an SDXL ControlNet with a transformer depth of at most 1. ComfyUI detects the depth from the file."""
    from comfy.cldm.cldm import ControlNet

    config = SDXL_UNET_CONFIG | {"hint_channels": 3}
    config |= {"transformer_depth": [0, 0, 0, 0, 1, 1], "transformer_depth_middle": 1}
    del config["out_channels"]
    _save_weights(_create_weights("control_model.", ControlNet(**config, device="meta")), path)


def write_preview_decoders(model_directory):
    for name, channels in taesd.LATENT_CHANNELS.items():
        weights = randomize_weights(taesd.create_decoder(channels=channels), torch.float32).state_dict()
        _save_weights(weights, model_directory / "vae_approx" / f"{name}_decoder.safetensors")


def write_auxiliary_models(model_directory):
    """Write the preview decoders, the CLIP models and the CLIP-Count checkpoint."""
    write_preview_decoders(model_directory)
    directory = model_directory / "count_token"
    for architecture, hub_id in HUB_IDS.items():
        path = directory / hub_id.split("/")[1] / "open_clip_model.safetensors"
        _save_weights(build_clip(architecture).state_dict(), path)
    torch.save({"state_dict": _create_weights("model.", ClipCount(None))}, directory / "clipcount_pretrained.ckpt")
