"""Every model class of ComfyUI is handled or refused, and has its native resolution."""

import pytest

from count_token.core.errors import InvalidInputError

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("comfy_nodes")]
# Each decodes one latent frame to one image. Check a new one against docs/families.md before it is added.
HANDLED_FORMATS = """
    SD15 SDXL SD3 Flux Flux2 Ideogram46 QwenImage21 HunyuanImage21 MingImage MiniMaxH3Video MiniMaxH3AV
    ChromaRadiance ZImagePixelSpace HiDreamO1Pixel PixelDiTPixel
    Wan21 Wan22 HunyuanVideo HunyuanVideo15 Mochi LTXV LTXAV Cosmos1CV8x8x8 CogVideoX
"""
HANDLED_DECODERS = """
    taesd_decoder taesdxl_decoder taesd3_decoder taef1_decoder taef2_decoder taeqi2_1_decoder
    lighttaew2_1 lighttaew2_2 taeh3 taehv lighttaehy1_5
"""


def is_refused(config_class):
    from count_token.core.backends.comfy.families import validate_family

    try:
        validate_family(config_class)
    except InvalidInputError:
        return True
    return False


def test_every_latent_format_is_handled_or_refused():
    from comfy.supported_models import models

    formats = {config_class.latent_format for config_class in models if not is_refused(config_class)}
    assert {latent_format.__name__ for latent_format in formats} == set(HANDLED_FORMATS.split())
    assert {latent_format().taesd_decoder_name for latent_format in formats} == {None, *HANDLED_DECODERS.split()}


def test_tables_name_existing_classes():
    from comfy import supported_models

    from count_token.core.backends.comfy import families

    names = {*families.NATIVE_RESOLUTIONS, *families.LAYERED_FAMILIES, *families.REFUSAL_CAUSES}
    assert not names - set(vars(supported_models))


@pytest.mark.parametrize(
    ("class_name", "cause"),
    [
        ("Stable_Cascade_B", "one stage of Stable Cascade"),
        ("ACEStep", "an audio model"),
        ("Trellis2", "a 3D model"),
        ("SV3D_p", "no text prompt"),
        ("PiD", "an upscaler"),
        ("LotusD", "analyzes images"),
    ],
)
def test_unsupported_family_error_names_cause(class_name, cause):
    from comfy import supported_models

    from count_token.core.backends.comfy.families import validate_family

    with pytest.raises(InvalidInputError, match=f"{class_name}, .*{cause}"):
        validate_family(getattr(supported_models, class_name))


@pytest.mark.parametrize(
    ("class_name", "file_name", "expected"),
    [
        ("SD15_instructpix2pix", "", 512),
        ("PixArtAlpha", "", 1024),
        ("SDXL", "sd_xl_turbo_1.0_fp16.safetensors", 512),
        ("SDXL", "sd_xl_base_1.0.safetensors", 1024),
        ("QwenImage", "qwen_image_2512_fp8_e4m3fn.safetensors", 1328),
        ("QwenImage21", "qwen_image_2.1_turbo_int8_convrot.safetensors", 1024),
        ("MiniMaxH3", "", 1024),
        ("MiniMaxH3Image", "", 2048),
        ("HiDreamO1", "", 2048),
    ],
)
def test_default_size_is_native_resolution(class_name, file_name, expected):
    from types import SimpleNamespace

    from comfy import supported_models

    from count_token.core.backends.comfy.models import resolve_sampler_config
    from count_token.core.sampler_config import SamplerConfig

    config = getattr(supported_models, class_name)({})
    base_model = SimpleNamespace(model_config=config, latent_format=config.latent_format)
    model = SimpleNamespace(model=base_model, model_options={}, cached_patcher_init=(None, [file_name]))
    assert resolve_sampler_config(model, SamplerConfig()).width == expected
