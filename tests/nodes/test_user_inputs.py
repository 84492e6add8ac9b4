"""The nodes keep what the user connected, and report each image of a batch separately."""

import pytest
import torch
from comfy_server import create_node
from fixtures import draw_scene
from model_families import create_models
from node_runner import SamplerInputs, assert_tensors_match, load_demo_models

from count_token.core.image_io.tensors import to_pil

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]


def connect_other_prompt(sampler):
    sampler.inputs["positive"] = sampler.encode_positive("a painting of 3 cats")


def concatenate_style(sampler):
    concat_node = sampler.comfy_nodes.ConditioningConcat()
    (sampler.inputs["positive"],) = concat_node.concat(sampler.inputs["positive"], sampler.encode_positive("ink"))


def combine_style(sampler):
    sampler.inputs["positive"] = sampler.inputs["positive"] + sampler.encode_positive("ink")


def add_unknown_key(sampler):
    ((embeddings, options),) = sampler.inputs["positive"]
    sampler.inputs["positive"] = [[embeddings, options | {"future_references": [torch.zeros(1, 4, 12, 12)]}]]


def add_block_patch(sampler):
    sampler.inputs["model"].set_model_output_block_patch(lambda hidden, skip, options: (hidden, skip))


def add_replacement_patch(sampler):
    sampler.inputs["model"].set_model_patch_replace(lambda *_: None, "dit", "double_block", 0)


def add_wrapper(sampler):
    def call_model(executor, *args, **kwargs):
        return executor(*args, **kwargs)

    sampler.inputs["model"].add_wrapper_with_key("diffusion_model", "test", call_model)


PROMPT_MODIFIERS = [connect_other_prompt, concatenate_style, combine_style]
UNKNOWN_INPUT_MODIFIERS = [add_unknown_key, add_block_patch, add_replacement_patch, add_wrapper]


@pytest.mark.parametrize("modify_inputs", PROMPT_MODIFIERS + UNKNOWN_INPUT_MODIFIERS)
def test_auto_arrange_is_skipped_when_graph_has_other_inputs(modify_inputs):
    sampler = SamplerInputs(create_models("sdxl"))
    assert "Strategies used: arrange" in sampler.run_count_sampler(3, 5, retype=False, edit=False)["summary"]
    modify_inputs(sampler)
    result = sampler.run_count_sampler(3, 5, retype=False, edit=False)
    assert result["verified"] == [False]
    assert torch.equal(result["samples"], sampler.run_ksampler())


@pytest.mark.parametrize("family", ["sd15", "flux", "z_image", "qwen_image"])
def test_auto_arrange_runs_on_unpatched_model(family):
    sampler = SamplerInputs(create_models(family), steps=1)
    assert "Strategies used: arrange" in sampler.run_count_sampler(3, 5, retype=False, edit=False)["summary"]


def test_sampler_reports_other_positive_when_count_is_correct():
    sampler = SamplerInputs(create_models("sdxl"))
    concatenate_style(sampler)
    result = sampler.run_count_sampler(5)
    assert result["verified"] == [True]
    assert "`positive` is not an encoding of the prompt's text alone" in result["summary"]


def test_unknown_patch_gets_only_full_size_latents(comfy_nodes):
    sampler = SamplerInputs(create_models("sdxl"), latent_image=comfy_nodes.EmptyLatentImage().generate(200, 104)[0])
    latent_shapes = set()

    def record_shape(apply_model, arguments):
        latent_shapes.add(arguments["input"].shape[-2:])
        return apply_model(arguments["input"], arguments["timestep"], **arguments["c"])

    sampler.inputs["model"].set_model_unet_function_wrapper(record_shape)
    summary = sampler.run_count_sampler(6, 5)["summary"]
    assert "Strategies used: edit." in summary
    assert "Renders: 1," not in summary
    assert latent_shapes == {(13, 25)}


def test_split_batch_keeps_noise_index_of_latent():
    from count_token.nodes.ui import split_batch

    sampler = SamplerInputs(load_demo_models("demo-base"), batch_size=2, sampler_name="euler")
    second_latent = split_batch(sampler.inputs["latent_image"])[1]
    assert_tensors_match(sampler.run_ksampler(latent_image=second_latent), sampler.run_ksampler()[1:])


@pytest.mark.parametrize(
    ("second_count", "expected_names"), [(5, ["5_apples", "5_apples"]), (0, ["5_apples", "5_apples_unverified"])]
)
def test_saved_file_has_name_of_its_image(server, second_count, expected_names):
    (server.base_directory / "input").mkdir(exist_ok=True)
    for count in (4, second_count):
        to_pil(draw_scene(apple=count)).save(server.base_directory / "input" / f"apples{count}.png")
    graph = {
        "demo": create_node("LoadCountDemo"),
        "first": create_node("LoadImage", image="apples4.png"),
        "second": create_node("LoadImage", image=f"apples{second_count}.png"),
        "batch": create_node("ImageBatch", image1=["first", 0], image2=["second", 0]),
        "fix": create_node("FixCount", images=["batch", 0], noun="5 apples", count=0, seed=0, counter=["demo", 3]),
        "save": create_node("SaveImage", images=["fix", 0], filename_prefix=["fix", 6]),
    }
    saved_images = server.run_successfully(graph).outputs["SaveImage"]["images"]
    assert [image["filename"].rsplit("_", 2)[0] for image in saved_images] == expected_names
