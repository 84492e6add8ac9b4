"""Load Count Demo, Count Token Inject, Count Search, and the nodes that save and load tokens."""

import importlib
import re

import pytest
import torch
from fixtures import create_token, draw_scene
from node_runner import get_node_classes, load_demo_models, run_node, run_search, sample_with_builtin_nodes, save_token
from torchvision.ops import box_iou

from count_token.core.errors import InvalidInputError
from count_token.core.sampler_config import SamplerConfig
from count_token.core.search.loss import Loss

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]


@pytest.fixture
def evaluate_sample(comfy_nodes, inference_mode, demo_evaluator):
    """A function that samples demo-base with cfg, from noise or from `image`, and evaluates apples and cats."""
    model, clip, vae = load_demo_models("demo-base")

    def sample_and_evaluate(text, *, image=None, denoise=1.0, **latent_fields):
        samples = torch.zeros(1, 4, 32, 32) if image is None else vae.encode(image.movedim(1, -1))
        (positive,) = comfy_nodes.CLIPTextEncode().encode(clip, text)
        (negative,) = comfy_nodes.CLIPTextEncode().encode(clip, "")
        (latent,) = comfy_nodes.KSampler().sample(
            model, 0, 20, 3.0, "euler", "normal", positive, negative, {"samples": samples, **latent_fields}, denoise
        )
        return demo_evaluator.evaluate_image(vae.decode(latent["samples"]).movedim(-1, 1), ["apples", "cats"])

    return sample_and_evaluate


def test_base_demo_follows_prompt_with_cfg(evaluate_sample):
    apple_count, cat_count = evaluate_sample("a photo of 5 apples").counts
    assert apple_count >= 3
    assert cat_count == 0


def test_base_demo_keeps_source_outside_noise_mask(evaluate_sample):
    image = draw_scene(apple=9)
    resampled = evaluate_sample("a photo of 9 apples", image=image, denoise=0.2)
    assert resampled.counts == (9, 0)
    assert not resampled.artifact
    left_boxes = resampled.boxes[resampled.boxes[:, 2] < 120]
    right_half_mask = (torch.arange(256) >= 128).float().expand(1, 1, 256, 256)
    inpainted = evaluate_sample("a photo of 6 cats", image=image, noise_mask=right_half_mask)
    assert len(left_boxes) >= 2
    assert inpainted.counts[1] > 0
    assert box_iou(left_boxes, inpainted.boxes).amax(1).min() >= 0.5


def test_optimized_noise_replaces_only_batch_index_zero():
    from count_token.nodes.io_types import SeededNoise

    optimized_noise = torch.full((1, 4, 8, 8), 0.5)
    latent = {"samples": torch.zeros(4, 4, 8, 8)}
    noise = SeededNoise(3, optimized_noise).generate_noise(latent)
    assert torch.equal(noise[:1], optimized_noise)
    assert torch.equal(noise[1:], SeededNoise(3).generate_noise(latent)[1:])
    assert len(noise.unique(dim=0)) == 4
    reordered_latent = {"samples": latent["samples"][:2], "batch_index": [2, 0]}
    assert torch.equal(SeededNoise(3, optimized_noise).generate_noise(reordered_latent), noise[[2, 0]])


def get_model_state(model, clip, vae):
    """Return everything that a search could leave modified: weights, module attributes and the global RNG."""
    networks = model.model, clip.cond_stage_model, vae.first_stage_model
    weights = [weight for network in networks for weight in network.parameters()]
    return (
        [(weight.data_ptr(), weight.requires_grad, weight.grad, float(weight.sum())) for weight in weights],
        [sorted(vars(module)) for network in networks for module in network.modules()],
        torch.get_rng_state().tolist(),
    )


def test_search_restores_comfy_state_however_it_ends(comfy_nodes, demo_models, monkeypatch):
    from comfy.model_management import InterruptProcessingException

    def raise_error(*_):
        raise ZeroDivisionError

    def interrupt_processing(*_):
        comfy_nodes.interrupt_processing()
        return torch.zeros(())

    expected_image = sample_with_builtin_nodes(*demo_models, "a photo of 7 apples")
    expected_state = get_model_state(*demo_models)
    assert run_search(demo_models)["token"][0].vectors[0].isfinite().all()
    assert get_model_state(*demo_models) == expected_state
    for fault, error_class in ((raise_error, ZeroDivisionError), (interrupt_processing, InterruptProcessingException)):
        monkeypatch.setattr(Loss, "compute_semantic_loss", fault)
        with pytest.raises(error_class):
            run_search(demo_models)
    assert get_model_state(*demo_models) == expected_state
    assert torch.equal(sample_with_builtin_nodes(*demo_models, "a photo of 7 apples"), expected_image)


@pytest.fixture(
    scope="module", params=[("sd1_clip", "SD1", "clip_l"), ("text_encoders.sd2_clip", "SD2", "clip_h")], ids=str
)
def sd_clip_with_token(request, comfy_nodes):
    """A small random CLIP of SD 1 or SD 2, and a token for it."""
    import comfy.sd
    import folder_paths
    from comfy.supported_models_base import ClipTarget

    module_name, family, encoder_key = request.param
    module = importlib.import_module(f"comfy.{module_name}")
    target = ClipTarget(getattr(module, f"{family}Tokenizer"), getattr(module, f"{family}ClipModel"))
    config = {"hidden_size": 32, "num_attention_heads": 2, "num_hidden_layers": 3, "intermediate_size": 8}
    with torch.inference_mode():
        clip = comfy.sd.CLIP(
            target, folder_paths.get_folder_paths("embeddings"), model_options={f"{encoder_key}_model_config": config}
        )
        for weight in clip.cond_stage_model.parameters():
            weight.normal_(0, 0.2)
    return clip, create_token(widths={encoder_key: 32})


def test_injected_token_matches_saved_embedding(comfy_nodes, sd_clip_with_token):
    clip, token = sd_clip_with_token
    ((embeddings, _),) = run_node("CountTokenInject", clip=clip, text=token.prompt.text, token=[token])["conditioning"]
    (expected,) = comfy_nodes.CLIPTextEncode().encode(clip, save_token(token))
    assert torch.equal(embeddings, expected[0][0])
    assert not torch.equal(embeddings, clip.encode(token.prompt.text))


def test_token_nodes_reject_mixed_model_families(demo_models, sd_clip_with_token):
    model, demo_clip, vae = demo_models
    clip, token = sd_clip_with_token
    with pytest.raises(InvalidInputError, match="another model family"):
        run_node("CountTokenInject", clip=demo_clip, text=token.prompt.text, token=[token])
    with pytest.raises(InvalidInputError, match="different model families"):
        run_search((model, clip, vae))


def test_search_rejects_unsupported_model(demo_models):
    model, clip, vae = demo_models
    guided_model = model.clone()
    guided_model.set_model_sampler_post_cfg_function(lambda args: args["denoised"])
    with pytest.raises(InvalidInputError, match="guidance patches"):
        run_search((guided_model, clip, vae))
    model.model.model_config.unet_config["in_channels"] = 9
    with pytest.raises(InvalidInputError, match=r"are for SDXL.*Count Sampler"):
        run_search(demo_models)


def test_inject_shows_parsed_prompt_without_status(demo_models):
    ui = run_node("CountTokenInject", clip=demo_models[1], text="3 Formula 1 cars", count=1).ui
    assert ui["status"] == [None]
    assert ui["text"][0].splitlines() == [
        "Counting 1 car.",
        "Not taken as counts: Formula 1.",
        'The model gets "1 Formula 1 car".',
    ]


@pytest.mark.parametrize(
    ("result", "save_status", "load_status", "expected_name"),
    [
        ({"verified": True}, "verified", None, "7_apples"),
        ({"verified": False}, "failed", "failed", "7_apples_unverified"),
        ({"mae": 3, "plain_mae": 2}, "failed", "failed", "7_apples_unverified"),
    ],
)
def test_storage_nodes_mark_failed_token(result, save_status, load_status, expected_name):
    sampler_config = SamplerConfig(width=64, height=64, steps=1, sampler="euler_ancestral", sigmas=(1.0, 0.0))
    saved = run_node("SaveCountToken", token=[[create_token(result=result, sampler_config=sampler_config)]])
    stem = saved["prompt"][0].split("embedding:")[1].split()[0]
    loaded = run_node("LoadCountToken", file=f"{stem}.safetensors")
    assert saved.ui["status"] == [save_status]
    assert loaded.ui["status"] == [load_status]
    assert loaded["name"] == expected_name


def test_storage_nodes_list_token_set_in_count_order():
    tokens = [create_token(f"{count} cups", result={"summary": f"Error of {count}."}) for count in (3, 8, 12)]
    saved = run_node("SaveCountToken", token=[tokens], name=["ordered"])
    loaded = run_node("LoadCountToken", file="ordered_00001_n8.safetensors")
    for output in (saved, loaded):
        assert re.findall(r"Error of (\d+)", output.ui["text"][0]) == ["3", "8", "12"]


def test_load_token_is_cached_only_when_file_is_known():
    from comfy_execution.caching import to_hashable

    def get_cache_key(file):
        return to_hashable([get_node_classes()["LoadCountToken"].fingerprint_inputs(file=file)])

    run_node("SaveCountToken", token=[[create_token()]], name=["cached"])
    assert get_cache_key("cached_00001.safetensors") == get_cache_key("cached_00001.safetensors")
    assert get_cache_key(None) != get_cache_key(None), "ComfyUI passes None for a linked `file`"
