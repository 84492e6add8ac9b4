"""Count Editor, and Count Sampler's use of its `model` as an editor, on small random models."""

import importlib
import inspect
from functools import cache

import pytest
import template_models
import torch
from node_runner import SamplerInputs, assert_tensors_match, run_node
from scripted_editor import ROW_CENTERS, draw_discs
from square_world import UnreliableCounter
from stub_counter import StubCounter

from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import flatten_alpha, resize_image, to_tensor
from count_token.core.model_loader import CounterConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
INSTRUCTION = "Remove the leftmost apple."
IMAGE = resize_image(to_tensor(draw_discs(ROW_CENTERS)), (64, 64))
PIXELS = IMAGE.movedim(1, -1)
ENCODER_MODULES = "qwen", "minimax_h3", "moss_image", "boogu", "fibo2", "joyimage", "mage", "ming"
create_models = cache(template_models.create_models)


def mark_slow(*families):
    return [pytest.param(family, marks=pytest.mark.slow) for family in families]


@pytest.fixture(scope="module", autouse=True)
def encoder_nodes(comfy_nodes):
    """Register ComfyUI's encoder nodes, as its server does, with their fixed reference sizes reduced to 64 pixels."""
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(comfy_nodes, "NODE_CLASS_MAPPINGS", dict(comfy_nodes.NODE_CLASS_MAPPINGS))
        modules = {name: importlib.import_module(f"comfy_extras.nodes_{name}") for name in ENCODER_MODULES}
        for module in modules.values():
            comfy_nodes.NODE_CLASS_MAPPINGS.update(inspect.getmembers(module, inspect.isclass))
        patch.setattr(modules["minimax_h3"], "IMAGE_REF_SHORT_EDGE", 64)
        patch.setattr(modules["qwen"], "int", lambda value: min(int(value), 64**2), raising=False)
        yield comfy_nodes.NODE_CLASS_MAPPINGS
    create_models.cache_clear()


def create_editor(family, **inputs):
    model, clip, vae = create_models(family)
    return run_node("CountEditor", model=model, clip=clip, vae=vae, steps=2, resolution=64, **inputs)["editor"]


def encode_as_template(family, text, nodes):
    """Return the conditioning of the family's editing template for `text` and IMAGE."""
    from comfy_extras.nodes_edit_model import ReferenceLatent
    from comfy_extras.nodes_flux import FluxGuidance

    _, clip, vae = create_models(family)
    images = {"image_1": PIXELS}
    if family == "qwen_image_edit":
        return nodes["TextEncodeQwenImageEditPlus"].execute(clip, text, vae, PIXELS)[0]
    if family == "qwen_image_21":
        return nodes["TextEncodeQwenImage21"].execute(clip, text, "", vae, 64, images)[0]
    if family == "moss_image":
        return nodes["TextEncodeMOSSImageEdit"].execute(clip, text, "Moss-Image-Edit", images, vae)[0]
    if family.startswith("minimax"):
        node_id = "PH3ImageConditioning" if family == "minimax_h3" else "MiniMaxH3ImageConditioning"
        return nodes[node_id].execute(clip, text, 64, 64, vae, images)[0]
    conditioning = nodes["CLIPTextEncode"]().encode(clip, text)[0]
    conditioning = ReferenceLatent.execute(conditioning, {"samples": vae.encode(PIXELS)})[0]
    return FluxGuidance.execute(conditioning, {"flux": 2.5}.get(family, 4.0))[0]


@pytest.mark.parametrize(
    "family",
    [
        "flux",
        *mark_slow("flux2", "qwen_image_21", "qwen_image_edit", "minimax_h3_image", "moss_image", "ideogram_4_6"),
    ],
)
def test_editor_matches_builtin_nodes_on_successive_seeds(comfy_nodes, encoder_nodes, family):
    model, _, vae = create_models(family)
    positive, negative = (encode_as_template(family, text, encoder_nodes) for text in (INSTRUCTION, ""))
    latent = {"samples": torch.zeros_like(vae.encode(PIXELS))}
    outputs = create_editor(family, cfg=2.0).generate_edits(INSTRUCTION, IMAGE, seed=5)
    for seed in 5, 6:
        (samples,) = comfy_nodes.KSampler().sample(model, seed, 2, 2.0, "euler", "simple", positive, negative, latent)
        expected = flatten_alpha(comfy_nodes.VAEDecode().decode(vae, samples)[0].movedim(-1, 1))
        assert_tensors_match(next(outputs), expected)
    other_output = next(create_editor(family, cfg=2.0).generate_edits(INSTRUCTION, 1 - IMAGE, seed=6))
    assert (other_output - expected).abs().max() > 2e-4


@pytest.mark.slow
def test_editor_samples_nested_latent():
    output = next(create_editor("minimax_h3").generate_edits(INSTRUCTION, IMAGE, seed=0))
    assert output.shape == IMAGE.shape


def test_every_family_names_class_and_inputs_that_comfyui_has(encoder_nodes):
    from comfy import supported_models

    from count_token.core.backends.comfy.editor import EDIT_FAMILIES

    for name, family in EDIT_FAMILIES.items():
        assert getattr(supported_models, name) in supported_models.models
        if family.node_id:
            inputs = {"clip": None, "vae": None, "prompt": "", family.image_input: None, **family.node_inputs}
            inspect.signature(encoder_nodes[family.node_id].execute).bind(**inputs)


@pytest.mark.parametrize(
    ("family", "cause"),
    [("sdxl", "is SDXL"), pytest.param("flux_fill", "inpainting or control", marks=pytest.mark.slow)],
)
def test_editor_rejects_model_that_takes_no_reference(family, cause):
    with pytest.raises(InvalidInputError, match=cause):
        create_editor(family)


@pytest.mark.parametrize(
    ("file_name", "has_reference", "expected"),
    [
        ("flux1-dev.safetensors", True, False),  # as with a style LoRA
        ("flux1-dev-special-edition.safetensors", True, False),
        ("flux1-dev-kontext_fp8_scaled.safetensors", False, False),
        ("flux1-dev-kontext_fp8_scaled.safetensors", True, True),
    ],
)
def test_shared_architecture_is_editor_only_by_name_and_reference(file_name, has_reference, expected):
    from comfy.samplers import CFGGuider

    from count_token.core.backends.comfy.editor import is_known_editor

    model = create_models("flux")[0].clone()
    model.cached_patcher_init = None, [file_name]
    guider = CFGGuider(model)
    guider.set_conds([[torch.zeros(1, 1, 32), {"reference_latents": [IMAGE]} if has_reference else {}]], [])
    assert is_known_editor(guider) == expected


@pytest.mark.slow
def test_fix_count_falls_back_when_editor_redraws_image():
    images = to_tensor(draw_discs(ROW_CENTERS)).movedim(1, -1)
    counter = CounterConfig(exemplar_counter=UnreliableCounter())
    editor = create_editor("flux")
    editor.resolution = 160
    result = run_node("FixCount", images=images, noun="3 apples", counter=counter, editor=editor).join_batches()
    assert result["verified"] == [True]
    assert "The edit model was not used" in result["verdict"][0]
    assert "Renders: 3," in result["verdict"][0]


@pytest.mark.slow
@pytest.mark.parametrize(("family", "is_editor"), [("qwen_image_21", True), ("flux2", True), ("flux", False)])
def test_sampler_instructs_only_known_editor(family, is_editor):
    sampler = SamplerInputs(create_models(family), steps=2)
    texts = []
    tokenize = sampler.clip.tokenize
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(sampler.clip, "tokenize", lambda text, **options: texts.append(text) or tokenize(text, **options))
        sampler.run_count_sampler(counter=CounterConfig(exemplar_counter=StubCounter(6, 5)), retype=False)
    assert any(text.startswith("Remove the ") for text in texts) == is_editor
