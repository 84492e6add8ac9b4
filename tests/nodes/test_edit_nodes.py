"""Fix Count and Arrange Count."""

import json
import os
from pathlib import Path

import pytest
import torch
from comfy_server import create_node
from dummy_checkpoints import write_flux_model
from fixtures import draw_scene
from model_families import create_models
from node_runner import get_node_classes, load_demo_models, run_node
from PIL import Image
from safetensors.torch import load_file
from torchvision.ops import masks_to_boxes

from count_token.core.backends.taesd import decode_latents, load_decoder
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.model_loader import CounterConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
DEMO_COUNTER = CounterConfig(detector="demo")
LEFT_HALF_MASK = (torch.arange(64) < 32).float().expand(1, 64, 64)


def create_apple_images(*counts):
    return torch.cat([draw_scene(apple=count) for count in counts]).movedim(1, -1)


def run_fix_count(images, noun="5 apples", **inputs):
    return run_node("FixCount", images=images, noun=noun, **{"counter": DEMO_COUNTER} | inputs).join_batches()


def run_arrange_count(noun="6 apples", **inputs):
    defaults = {"layout": "grid", "size": 0.14, "width": 256, "height": 256, "counter": DEMO_COUNTER}
    return run_node("ArrangeCount", noun=noun, **defaults | inputs)


def count_apples(evaluator, images):
    return [evaluator.evaluate_image(image[None].movedim(-1, 1), ["apples"]).counts[0] for image in images]


@pytest.fixture
def model_inputs(inference_mode):
    model, clip, vae = load_demo_models("demo-base")
    prompt, positive = run_node("CountTokenInject", clip=clip, text="a photo of 5 apples")
    return {"model": model, "vae": vae, "prompt": prompt, "positive": positive}


@pytest.mark.parametrize("disconnected_input", ["prompt", "positive", "model"])
def test_fix_count_corrects_every_image_of_batch(model_inputs, demo_evaluator, disconnected_input):
    images = create_apple_images(7, 3, 5)
    original_images = images.clone()
    rng_state = torch.get_rng_state()
    result = run_fix_count(images, **model_inputs | {disconnected_input: None})
    assert count_apples(demo_evaluator, result["images"]) == result["count"] == [5, 5, 5]
    assert all(result["verified"])
    assert result["name"] == ["5_apples"]
    is_unchanged = result["mask"] == 0
    assert torch.equal(result["images"][is_unchanged], original_images[is_unchanged])
    assert result["mask"].flatten(1).any(1).tolist() == [True, True, False]
    assert ("Renders: 0" in result["verdict"][0]) == (disconnected_input == "model")
    assert torch.equal(images, original_images)
    assert torch.equal(rng_state, torch.get_rng_state())


def test_fix_count_erases_selected_objects():
    images = create_apple_images(7)
    object_masks = run_node("CountObjects", images=images, noun="apples", counter=DEMO_COUNTER)["object_masks"]
    for selection in ({"erase_numbers": "2, 6"}, {"erase": object_masks[[1, 5]].amax(0, keepdim=True)}):
        assert "Erased no. 2, 6." in run_fix_count(images, **selection)["verdict"][0]


@pytest.mark.parametrize(("mask_name", "unchanged_columns"), [("keep", slice(128)), ("add_in", slice(150, None))])
def test_fix_count_respects_mask(mask_name, unchanged_columns):
    result = run_fix_count(create_apple_images(7), "9 apples", **{mask_name: LEFT_HALF_MASK})
    assert result["verified"] == [True]
    assert not result["mask"][..., unchanged_columns].any()


def test_fix_count_accepts_any_noun_on_demo_model_when_counter_is_connected(model_inputs):
    images = draw_scene(dog=2).movedim(1, -1)
    inputs = model_inputs | {"prompt": None}
    assert run_fix_count(images, noun="2 puppies", **inputs)["count"] == [2]


def test_fix_count_edits_from_given_boxes():
    images = create_apple_images(6, 6)
    bboxes = run_node("CountObjects", images=images, noun="apples", counter=DEMO_COUNTER)["bboxes"]
    result = run_fix_count(images, bboxes=[bboxes[0], bboxes[1][1:]])
    assert result["verified"] == [True, True]
    assert result["mask"].flatten(1).any(1).tolist() == [True, False]
    assert all("your boxes" in summary for summary in result["verdict"])


def test_fix_count_names_its_inputs_in_advice():
    assert "`bboxes`" in run_fix_count(create_apple_images(0))["verdict"][0]


def test_fix_count_ignores_empty_masks():
    masks = dict.fromkeys(("keep", "add_in", "erase"), torch.zeros(1, 64, 64))
    assert run_fix_count(create_apple_images(7), **masks)["verified"] == [True]


def test_fix_count_reports_error_for_one_image():
    images = create_apple_images(7, 4)
    result = run_fix_count(images, "6 apples", erase_numbers="7")
    assert result["name"] == ["6_apples", "6_apples_unverified"]
    assert "Erased no. 7." in result["verdict"][0]
    assert "no object number 7" in result["verdict"][1]
    assert torch.equal(result["images"][1], images[1])


def test_fix_count_rejects_invalid_input(model_inputs):
    for inputs, message in (
        ({"noun": "apples"}, "how many"),
        (model_inputs | {"count": 6}, "`prompt` sets the target counts, but `count` is 6"),
        (model_inputs | {"vae": None}, "also needs `vae`"),
        ({"erase_numbers": "9"}, "no object number 9"),
        ({"keep": torch.ones(2, 8, 8)}, "2 masks for 1"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            run_fix_count(create_apple_images(7), **inputs)


def test_arrange_count_rejects_invalid_input():
    objects = create_apple_images(1)
    for inputs, message in (
        ({}, "Connect `objects`"),
        ({"objects": torch.ones(1, 64, 64, 3)}, "No separate object was detected"),
        ({"objects": objects, "layout": "inside the mask"}, "needs a mask"),
        ({"objects": create_apple_images(1, 1, 1), "noun": "2 apples and 2 cats"}, "3 objects for 2 nouns"),
        ({"objects": objects, "noun": "100 apples", "layout": "ring", "width": 64, "height": 64}, "no room"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            run_arrange_count(**inputs)


def test_arrange_count_generates_objects_with_model(model_inputs, demo_evaluator):
    result = run_arrange_count(**model_inputs, size=0.0, width=0, height=0, counter=None)
    assert count_apples(demo_evaluator, result["image"]) == [5]
    assert result["verified"]
    assert "resampled" in result["verdict"]
    (bboxes,) = result["bboxes"]
    corners = [[box["x"], box["y"], box["x"] + box["width"] - 1, box["y"] + box["height"] - 1] for box in bboxes]
    assert len(corners) == 5
    assert masks_to_boxes(result["object_masks"]).tolist() == corners


def test_arrange_count_accepts_every_object_mask_format(demo_evaluator):
    image = create_apple_images(1)
    background = create_apple_images(0)
    mask = run_node("CountObjects", images=image, noun="apples", counter=DEMO_COUNTER)["mask"]
    for inputs in (
        {"objects": image},
        {"objects": image, "objects_mask": torch.zeros(1, 64, 64)},
        {"objects": image, "objects_mask": mask},
        {"objects": image * mask[..., None], "objects_mask": 1 - mask},
        {"objects": torch.cat([image, mask[..., None]], -1)},
    ):
        result = run_arrange_count(background=background, **inputs)
        assert count_apples(demo_evaluator, result["image"]) == [6]
        assert result["verified"]


def test_arrange_count_assigns_objects_to_nouns_in_order(demo_evaluator):
    objects = torch.cat([draw_scene(cat=1), draw_scene(apple=1)]).movedim(1, -1)
    background = create_apple_images(0)
    result = run_arrange_count("2 cats and 4 apples", layout="scattered", objects=objects, background=background)
    assert demo_evaluator.evaluate_image(result["image"].movedim(-1, 1), ["cats", "apples"]).counts == (2, 4)
    assert result["verified"]
    assert [box["label"] for box in result["bboxes"][0]] == ["cats"] * 2 + ["apples"] * 4


@pytest.mark.parametrize(
    ("family", "file_name", "expected"),
    [
        ("sdxl", "sd_xl_base_1.0.safetensors", (1024, 20, 5)),
        ("sdxl", "sd_xl_turbo_1.0_fp16.safetensors", (512, 1, 1)),
        ("sd15", "v1-5-pruned.safetensors", (512, 20, 5)),
        ("z_image", "z_image_turbo_bf16.safetensors", (1024, 8, 1)),
    ],
)
def test_edit_nodes_use_model_defaults(family, file_name, expected):
    from count_token.nodes.edit_inputs import EditInputs

    model, clip, vae = create_models(family)
    model.cached_patcher_init = (None, (f"models/{file_name}",))
    prompt = run_node("CountTokenInject", clip=clip, text="5 apples")["prompt"]
    optional_inputs = get_node_classes()["FixCount"].INPUT_TYPES()["optional"]
    widget_defaults = {name: optional_inputs[name][1]["default"] for name in ("steps", "cfg", "resolution")}
    backend = EditInputs(prompt=prompt, model=model, vae=vae, **widget_defaults).create_backend()
    assert (backend.resolution, backend.steps, backend.guider.cfg) == expected


def create_edit_graph(server, node_id):
    (server.base_directory / "input").mkdir(exist_ok=True)
    to_pil(draw_scene(apple=7)).save(server.base_directory / "input" / "seven.png")
    inputs = {"count": 0, "noun": "", "seed": 0, "model": ["demo", 0], "vae": ["demo", 2], "prompt": ["prompt", 0]}
    if node_id == "FixCount":
        inputs |= {"images": ["load", 0]}
    else:
        inputs |= {"layout": "rows", "size": 0, "width": 0, "height": 0}
    name_slot = get_node_classes()[node_id].RETURN_NAMES.index("name")
    return {
        "demo": create_node("LoadCountDemo", model="demo-base"),
        "prompt": create_node("CountTokenInject", clip=["demo", 1], text="a photo of 5 apples"),
        "load": create_node("LoadImage", image="seven.png"),
        "edit": create_node(node_id, **inputs),
        "save": create_node("SaveImage", images=["edit", 0], filename_prefix=["edit", name_slot]),
    }


@pytest.mark.parametrize("node_id", ["FixCount", "ArrangeCount"])
def test_edit_node_saves_result_when_rerun_after_cancellation(server, node_id):
    graph = create_edit_graph(server, node_id)
    assert server.run_graph(graph, cancel_at_text="Counting").status == "interrupted"
    run = server.run_successfully(graph)
    (saved,) = run.outputs["SaveImage"]["images"]
    saved_graph = json.loads(Image.open(server.base_directory / "output" / saved["filename"]).info["prompt"])
    assert saved_graph["edit"]["_meta"]["count_token"][0]["verified"]
    assert run.outputs[node_id]["status"] == ["verified"]


def load_taef1_as_vae(path):
    import comfy.sd

    state_dict = {"vae_scale": torch.tensor(0.3611), "vae_shift": torch.tensor(0.1159)}
    for key, weight in load_file(path).items():
        part, _, index, *suffix = key.split(".")
        layer_index = int(index) + 1 if part == "decoder" else int(index)
        state_dict[".".join([f"taesd_{part}", str(layer_index), *suffix])] = weight.float()
    return comfy.sd.VAE(state_dict)


@pytest.mark.slow
def test_edit_nodes_resample_with_16_channel_flow_model(tmp_path, demo_evaluator):
    """COUNT_TOKEN_TAEF1 is the path of madebyollin/taef1's weights. The model is random, so the strength is low."""
    import comfy.latent_formats
    import comfy.sd

    taef1_path = Path(os.environ.get("COUNT_TOKEN_TAEF1") or pytest.skip("COUNT_TOKEN_TAEF1 is not set"))
    vae = load_taef1_as_vae(taef1_path)
    latent = vae.encode(create_apple_images(7))
    preview = decode_latents(load_decoder("taef1", taef1_path), comfy.latent_formats.Flux().process_in(latent))
    assert (preview - vae.decode(latent).movedim(-1, 1)).abs().max() < 1e-3

    write_flux_model(tmp_path / "flux.safetensors")
    model = comfy.sd.load_diffusion_model(str(tmp_path / "flux.safetensors"), {"dtype": torch.float32})
    positive = [[torch.randn(1, 8, 4096), {"pooled_output": torch.randn(1, 768)}]]
    flux_inputs = {"model": model, "vae": vae, "positive": positive, "steps": 4, "resolution": 256}
    images = create_apple_images(7, 3)
    resampled = run_fix_count(images, **flux_inputs, strength=0.05, cfg=2.0)
    assert count_apples(demo_evaluator, resampled["images"]) == [5, 5]
    assert not any("not resampled" in summary for summary in resampled["verdict"])
    assert 0 < (resampled["images"] - run_fix_count(images)["images"]).abs().mean() < 0.01
    assert torch.equal(resampled["images"][resampled["mask"] == 0], images[resampled["mask"] == 0])

    objects = create_apple_images(1, 1)
    arranged = run_arrange_count(objects=objects, background=create_apple_images(0), **flux_inputs, strength=0.05)
    assert count_apples(demo_evaluator, arranged["image"]) == [6]
    assert "resampled at" in arranged["verdict"]
    with pytest.raises(InvalidInputError, match="another model family"):
        run_fix_count(images, **flux_inputs | {"vae": load_demo_models()[2]})
