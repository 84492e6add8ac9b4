"""Small random-weight models of the official templates, as (model, clip, vae). The rest are in model_families.py."""

from functools import partial

import model_families
import pytest
import torch
from dummy_checkpoints import KL_VAE_CONFIG
from model_families import (
    QWEN_CONFIG,
    QWEN_IMAGE_CONFIG,
    QWEN_VISION_CONFIG,
    create_clip,
    create_model,
    create_wan_vae,
    randomize_weights,
)

DENOISER_GAIN = 2  # on each matrix, so that one number in a paragraph changes the latent by far more than 1e-4
# Krea 2 and Ideogram read hidden states up to the last of 36 layers.
DEEP_QWEN_CONFIG = QWEN_CONFIG | {"num_hidden_layers": 36, "num_attention_heads": 1, "num_key_value_heads": 1}
QWEN35_CONFIG = QWEN_CONFIG | {"num_hidden_layers": 4, "linear_num_key_heads": 1, "linear_num_value_heads": 1}
QWEN35_CONFIG |= {"vision": {"hidden_size": 128, "intermediate_size": 32, "depth": 1}}
FLUX2_CONFIG = model_families.FLUX_CONFIG | {"image_model": "flux2", "in_channels": 128, "out_channels": 128}
FLUX2_CONFIG |= {"patch_size": 1, "axes_dim": [8] * 4, "vec_in_dim": None, "txt_ids_dims": [3], "qkv_bias": False}
FLUX2_CONFIG |= {"global_modulation": True, "mlp_silu_act": True, "default_ref_method": "index", "ref_index_scale": 10}
KREA2_CONFIG = {"image_model": "krea2", "features": 128, "heads": 1, "kvheads": 1, "layers": 1, "multiplier": 1}
KREA2_CONFIG |= {"txtdim": 32, "txtheads": 1, "txtkvheads": 1}
MOSS_CONFIG = {"image_model": "moss_image", "dim": 128, "ffn_dim": 64, "num_heads": 1, "num_layers": 1, "text_dim": 32}
IDEOGRAM_CONFIG = {"image_model": "ideogram4", "num_layers": 1, "ref_in_channels": 512, "num_attention_heads": 1}
IDEOGRAM_CONFIG |= {"intermediate_size": 64, "adaln_dim": 32, "llm_features_dim": 13 * 32}


def _create_flux2_vae():
    """Return a VAE that packs 2 x 2 cells of 32 channels, with the attributes that ComfyUI detects from its file."""
    import comfy.sd
    from comfy.ldm.models.autoencoder import AutoencoderKL

    layers = KL_VAE_CONFIG | {"ch": 32, "ch_mult": [1] * 4, "num_res_blocks": 1, "attn_resolutions": []}
    config = {"embed_dim": 32, "ddconfig": layers | {"z_channels": 32, "batch_norm_latent": True}}
    network = randomize_weights(AutoencoderKL(**config))
    vae = comfy.sd.VAE(network.state_dict(), config={"params": config}, dtype=torch.float32)
    vae.latent_channels = 128
    vae.downscale_ratio = vae.upscale_ratio = 16
    return vae


def _create_deep_qwen3vl_clip(tokenizer, encoder, model_type):
    from comfy.text_encoders import qwen3vl

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(qwen3vl.QWEN3VL_VISION, model_type, QWEN_VISION_CONFIG)
        return create_clip(tokenizer, encoder, **{model_type: DEEP_QWEN_CONFIG})


def _create_qwen35_clip(tokenizer, encoder):
    from comfy.text_encoders import qwen35

    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(qwen35.QWEN35_MODELS, "qwen35_9b", QWEN35_CONFIG)
        return create_clip(tokenizer, encoder)


def create_enhancer_clip():
    """Return Qwen 3.5, which some templates load only to enhance the prompt."""
    from comfy.text_encoders import qwen35

    return _create_qwen35_clip(qwen35.tokenizer("qwen35_9b"), qwen35.te(model_type="qwen35_9b"))


def create_krea2():
    from comfy import supported_models
    from comfy.text_encoders import krea2

    clip = _create_deep_qwen3vl_clip(krea2.Krea2Tokenizer, krea2.te(), "qwen3vl_4b")
    return create_model(supported_models.Krea2, KREA2_CONFIG), clip, create_wan_vae()


def create_flux2():
    """Its text encoder is Z-Image's, which is klein's Qwen 3 with one hidden state in place of three."""
    from comfy import supported_models

    return create_model(supported_models.Flux2, FLUX2_CONFIG), model_families.create_z_image()[1], _create_flux2_vae()


def create_moss_image():
    from comfy import supported_models
    from comfy.text_encoders import moss_image

    clip = _create_qwen35_clip(moss_image.MOSSImageTokenizer, moss_image.te())
    return create_model(supported_models.MOSSImage, MOSS_CONFIG), clip, _create_flux2_vae()


def create_ideogram_4_6():
    from comfy import supported_models
    from comfy.text_encoders import ideogram4

    with pytest.MonkeyPatch.context() as patch:  # these are the full sizes, which would override IDEOGRAM_CONFIG
        patch.setattr(supported_models.Ideogram4, "unet_extra_config", {})
        model = create_model(supported_models.Ideogram46, IDEOGRAM_CONFIG)
    clip = _create_deep_qwen3vl_clip(ideogram4.Ideogram4Qwen3VLTokenizer, ideogram4.te_qwen3vl(), "qwen3vl_8b")
    return model, clip, _create_flux2_vae()


def create_qwen_image_edit():
    """Return Qwen-Image with a vision tower."""
    from comfy import supported_models
    from comfy.text_encoders import qwen_image, qwen_vl

    create_tower = partial(qwen_vl.Qwen2VLVisionTransformer, intermediate_size=32, num_heads=2, num_layers=1)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(qwen_vl, "Qwen2VLVisionTransformer", lambda hidden_size, **options: create_tower(32, **options))
        clip = create_clip(qwen_image.QwenImageTokenizer, qwen_image.te(), qwen25_7b=QWEN_CONFIG)
    return create_model(supported_models.QwenImage, QWEN_IMAGE_CONFIG), clip, create_wan_vae()


def create_models(family):
    """Return the result of `create_<family>`, of this module or else of model_families.py, with DENOISER_GAIN."""
    name = f"create_{family}"
    model, clip, vae = (globals().get(name) or getattr(model_families, name))()
    for weight in model.model.diffusion_model.parameters():
        if weight.ndim == 2:
            weight.data = weight.data * DENOISER_GAIN
    return model, clip, vae
