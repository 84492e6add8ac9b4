"""Small random-weight models of each family, built from ComfyUI's classes, as (model, clip, vae)."""

from functools import partial

import pytest
import torch
from dummy_checkpoints import KL_VAE_CONFIG, SMALL_SD15_UNET_CONFIG

from count_token.cli.bench.random_weights import create_random_weight

FLUX_CONFIG = {"image_model": "flux", "in_channels": 16, "out_channels": 16, "patch_size": 2, "vec_in_dim": 32}
FLUX_CONFIG |= {"context_in_dim": 32, "hidden_size": 64, "mlp_ratio": 2.0, "num_heads": 2, "axes_dim": [8, 12, 12]}
FLUX_CONFIG |= {"depth": 1, "depth_single_blocks": 1, "theta": 10000, "qkv_bias": True, "guidance_embed": True}
FLUX_CONFIG |= {"txt_ids_dims": []}
Z_IMAGE_CONFIG = {"image_model": "lumina2", "patch_size": 2, "in_channels": 16, "dim": 256, "cap_feat_dim": 32}
Z_IMAGE_CONFIG |= {"n_layers": 1, "n_heads": 2, "n_kv_heads": 2, "axes_dims": [32, 48, 48], "qk_norm": True}
Z_IMAGE_CONFIG |= {"axes_lens": [1536, 512, 512], "z_image_modulation": True, "time_scale": 1000.0}
Z_IMAGE_CONFIG |= {"rope_theta": 256.0, "pad_tokens_multiple": 32}
QWEN_IMAGE_CONFIG = {"image_model": "qwen_image", "num_layers": 1, "num_attention_heads": 1, "joint_attention_dim": 32}
QWEN_IMAGE_21_CONFIG = {"image_model": "qwen_image21", "num_layers": 1, "num_attention_heads": 1, "context_in_dim": 32}
MINIMAX_CONFIG = {"hidden_size": 64, "num_layers": 1, "token_refiner_num_layers": 1, "num_attention_heads": 1}
MINIMAX_CONFIG |= {"ffn_hidden_size": 64, "text_dim": 32, "time_embed_hidden_size": 32, "time_embed_dim": 32}
PIXEL_CONFIG = Z_IMAGE_CONFIG | {"image_model": "zimage_pixel", "patch_size": 16, "in_channels": 3}
PIXEL_CONFIG |= {"decoder_hidden_size": 32, "decoder_num_res_blocks": 1}
CLIP_CONFIG = {"hidden_size": 32, "intermediate_size": 32, "num_hidden_layers": 3, "num_attention_heads": 2}
QWEN_CONFIG = CLIP_CONFIG | {"num_key_value_heads": 2}
QWEN_VISION_CONFIG = {"hidden_size": 128, "intermediate_size": 32, "depth": 2, "deepstack_visual_indexes": [0]}
T5_CONFIG = {"d_model": 32, "d_ff": 32, "d_kv": 16, "num_heads": 2, "num_layers": 1}
UNET_CONFIG = SMALL_SD15_UNET_CONFIG | {"model_channels": 32, "context_dim": 32}


def randomize_weights(network):
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        normalized_name = name.replace("gamma", "weight").replace("scale", "weight")
        weight.data = create_random_weight(normalized_name, weight.shape, generator).to(weight.dtype, copy=True)
    return network


def create_model(config_class, unet_config, weight_dtype=torch.float32):
    from comfy import model_management
    from comfy.model_patcher import ModelPatcher

    model_config = config_class(unet_config)
    model_config.set_inference_dtype(weight_dtype, None if weight_dtype == torch.float32 else torch.float32)
    model = model_config.get_model({})
    randomize_weights(model.diffusion_model)
    return ModelPatcher(model, model_management.get_torch_device(), model_management.unet_offload_device())


def create_clip(tokenizer, encoder, **configs):
    import comfy.sd
    from comfy.supported_models_base import ClipTarget

    options = {"dtype": torch.float32} | {f"{name}_model_config": config for name, config in configs.items()}
    clip = comfy.sd.CLIP(ClipTarget(tokenizer, encoder), model_options=options)
    randomize_weights(clip.cond_stage_model)
    return clip


def create_qwen3vl_clip(tokenizer, encoder, name):
    """Return the Qwen3-VL text encoder `name`, with a vision tower."""
    from comfy.text_encoders import qwen3vl

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(qwen3vl.QWEN3VL_VISION, name, QWEN_VISION_CONFIG)
        return create_clip(tokenizer, encoder, **{name: QWEN_CONFIG})


def _create_kl_vae(channels):
    import comfy.sd
    from comfy.ldm.models.autoencoder import AutoencoderKL

    layers = KL_VAE_CONFIG | {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1, "attn_resolutions": []}
    config = {"embed_dim": channels, "ddconfig": layers | {"z_channels": channels}}
    network = randomize_weights(AutoencoderKL(**config))
    vae = comfy.sd.VAE(network.state_dict(), config={"params": config}, dtype=torch.float32)
    vae.latent_channels = channels
    return vae


def create_wan_vae():
    """Return a video VAE, whose latents have a time axis."""
    import comfy.sd
    from comfy.ldm.wan.vae import WanVAE

    network = randomize_weights(WanVAE(dim=8, z_dim=16, temperal_downsample=[False, True, True]))
    return comfy.sd.VAE(network.state_dict(), dtype=torch.float32)


def _create_rgba_vae():
    """Return Qwen-Image 2.1's VAE."""
    import comfy.sd
    from comfy.ldm.wan.vae2_2 import WanVAE

    config = {"dim": 4, "dec_dim": 4, "z_dim": 64, "dim_mult": [1, 2, 4, 8, 8], "image_channels": 4, "patch_size": 1}
    network = randomize_weights(WanVAE(**config, temperal_downsample=[False, True, True, True], temporal_kernel=1))
    network.decoder.head[2].bias.data[3] = 0.6  # so that alpha is about 0.8
    return comfy.sd.VAE(network.state_dict(), dtype=torch.float32)


def _create_minimax_vae(class_name):
    """Return a VAE of MiniMax H3. ComfyUI fixes their widths, so it builds this one from narrower parts."""
    import comfy.sd
    from comfy.ldm.minimax import vae

    encoder_class = vae.EncoderFCN3D
    encoder_config = {"ch": 32, "ch_mult": [1] * 6, "num_res_blocks": 1, "kept_blocks": {(5, 0)}}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(vae, "EncoderFCN3D", lambda **config: encoder_class(**config | encoder_config))
        patch.setattr(vae, "ViT3DDecoder", partial(vae.ViT3DDecoder, heads=1))
        patch.setattr(vae, "PH3ImageDecoder", partial(vae.PH3ImageDecoder, heads=1))
        network = randomize_weights(getattr(vae, class_name)(num_layers=1))
        return comfy.sd.VAE(network.state_dict(), dtype=torch.float32)


def create_sdxl():
    """Return demo-base, which has the SDXL architecture and trained weights."""
    from count_token.core.backends.comfy.demo_loader import load_demo_models
    from count_token.core.backends.comfy.models import DEMO_NAME_OPTION

    model, clip, vae = load_demo_models("demo-base", [])
    del model.model_options[DEMO_NAME_OPTION]  # so that it is treated as any other SDXL model
    return model, clip, vae


def create_sd15():
    from comfy import sd1_clip, supported_models

    return (
        create_model(supported_models.SD15, UNET_CONFIG),
        create_clip(sd1_clip.SD1Tokenizer, sd1_clip.SD1ClipModel, clip_l=CLIP_CONFIG),
        _create_kl_vae(4),
    )


def create_sd15_inpaint():
    from comfy import supported_models

    return create_model(supported_models.SD15, UNET_CONFIG | {"in_channels": 9}), *create_sd15()[1:]


def create_flux(weight_dtype=torch.float32, in_channels=16):
    from comfy import supported_models
    from comfy.text_encoders import flux

    clip = create_clip(flux.FluxTokenizer, flux.FluxClipModel, clip_l=CLIP_CONFIG, t5xxl=T5_CONFIG)
    config_class = supported_models.FluxInpaint if in_channels == 96 else supported_models.Flux
    model = create_model(config_class, FLUX_CONFIG | {"in_channels": in_channels}, weight_dtype)
    return model, clip, _create_kl_vae(16)


def create_flux_fill():
    """The input is the latent, the masked image's latent, and the mask's 8 x 8 pixels for each cell."""
    return create_flux(in_channels=96)


def create_flux_canny():
    """The input is the latent and the control image's latent, as for Flux Depth."""
    return create_flux(in_channels=32)


def create_flux_fp8():
    return create_flux(torch.float8_e4m3fn)


def create_z_image():
    from comfy import supported_models
    from comfy.text_encoders import z_image

    return (
        create_model(supported_models.ZImage, Z_IMAGE_CONFIG),
        create_clip(z_image.ZImageTokenizer, z_image.te(), qwen3_4b=QWEN_CONFIG),
        _create_kl_vae(16),
    )


def create_z_image_pixel():
    import comfy.sd
    from comfy import supported_models
    from comfy.text_encoders import z_image

    return (
        create_model(supported_models.ZImagePixelSpace, PIXEL_CONFIG),
        create_clip(z_image.ZImageTokenizer, z_image.te(), qwen3_4b=QWEN_CONFIG),
        comfy.sd.VAE({"pixel_space_vae": torch.tensor(1.0)}, dtype=torch.float32),
    )


def create_qwen_image():
    from comfy import supported_models
    from comfy.text_encoders import qwen_image, qwen_vl

    with pytest.MonkeyPatch.context() as patch:  # the vision tower has a fixed size and is unused for text
        patch.setattr(qwen_vl, "Qwen2VLVisionTransformer", lambda **_: torch.nn.Identity())
        clip = create_clip(qwen_image.QwenImageTokenizer, qwen_image.te(), qwen25_7b=QWEN_CONFIG)
    return create_model(supported_models.QwenImage, QWEN_IMAGE_CONFIG), clip, create_wan_vae()


def create_qwen_image_21():
    from comfy import supported_models
    from comfy.text_encoders import qwen_image21

    clip = create_qwen3vl_clip(qwen_image21.QwenImage21Tokenizer, qwen_image21.te(), "qwen3vl_8b")
    return create_model(supported_models.QwenImage21, QWEN_IMAGE_21_CONFIG), clip, _create_rgba_vae()


def _create_minimax_models(config_class, unet_config, vae_class_name):
    from comfy.text_encoders import minimax

    model = create_model(config_class, MINIMAX_CONFIG | config_class.unet_config | unet_config)
    frequencies = model.model.diffusion_model.rope.inv_freq  # a buffer that comes with the weights
    frequencies.copy_(torch.logspace(0, -4, len(frequencies)))
    clip = create_qwen3vl_clip(minimax.MiniMaxH3Tokenizer, minimax.te(), "qwen3vl_32b")
    return model, clip, _create_minimax_vae(vae_class_name)


def create_minimax_h3():
    """Return the video and audio model, whose latent is nested. P-H3 Image is this model with a LoRA."""
    from comfy import supported_models

    return _create_minimax_models(supported_models.MiniMaxH3, {}, "MiniMaxH3VideoVAE")


def create_minimax_h3_image():
    """Its VAE is P-H3 Image's, because ComfyUI recognizes the other single-frame decoder by its full width."""
    from comfy import supported_models

    pdd_config = {"pdd_steps": 6, "pdd_sigmas": [1.0, 0.95, 0.88, 0.78, 0.62, 0.38, 0.0]}
    return _create_minimax_models(supported_models.MiniMaxH3Image, pdd_config, "PH3ImageVAE")


def create_wevisone_clip():
    """Return WeVisOne-VL as a CLIP. It has no mask decoder, which has a fixed size and is unused for boxes."""
    from comfy.text_encoders import qwen3vl, wevisone

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(qwen3vl.QWEN3VL_VISION, "qwen3vl_2b", QWEN_VISION_CONFIG)
        patch.setattr(wevisone, "MaskDecoder", lambda *_, **__: torch.nn.Identity())
        tokenizer = qwen3vl.tokenizer("qwen3vl_2b", base=wevisone.WeVisOneTokenizer)
        encoder = qwen3vl.te(model_type="qwen3vl_2b", base=wevisone.WeVisOneTEModel)
        return create_clip(tokenizer, encoder, qwen3vl_2b=QWEN_CONFIG)


def create_models(family):
    """Call the `create_<family>` function of this module."""
    return globals()[f"create_{family}"]()


def create_controlnet(model):
    """Return a random ControlNet that fits the UNet of `model`."""
    from comfy.cldm.cldm import ControlNet as Network
    from comfy.controlnet import ControlNet

    config = model.model.model_config.unet_config | {"hint_channels": 3}
    del config["out_channels"]
    return ControlNet(randomize_weights(Network(**config)), load_device=model.load_device)
