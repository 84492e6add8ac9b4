"""Host Counter against ComfyUI's detection nodes, on random weights; and Count Detector on real YOLO files."""

import os
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
import torch
from comfy_server import ComfyServer, create_node
from fixtures import draw_scene
from node_runner import run_node
from torchvision.ops import box_iou

from count_token.cli.bench.random_weights import create_random_weight
from count_token.core.errors import InvalidInputError
from count_token.counters.segmentation import select_mask
from count_token.counters.yolo import isolate_ultralytics

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
IMAGE = draw_scene(apple=5, cat=2)[..., :200, :]
YOLO_PATHS = sorted(Path(os.environ.get("COUNT_TOKEN_YOLOS", "absent")).glob("*.pt"))


def randomize_weights(network):
    generator = torch.Generator().manual_seed(0)
    for name, weight in network.named_parameters():
        if not name.endswith((".up", ".reg_scale")):  # RT-DETR's constants
            weight.copy_(create_random_weight(name, weight.shape, generator))
    return network


def create_random_model(family, remove_layers=None, **unet_config):
    """Return a MODEL of `family`, and its model config. `remove_layers` may shrink the network in place."""
    from comfy import model_patcher, supported_models

    model_config = getattr(supported_models, family)({"image_model": family, **unet_config})
    model_config.set_inference_dtype(torch.float32, None)
    model = model_config.get_model({})
    if remove_layers:
        remove_layers(model.diffusion_model)
    cpu = torch.device("cpu")
    return model_patcher.ModelPatcher(randomize_weights(model.eval()), cpu, cpu), model_config


def assert_contains_boxes(detector_output, expected_bboxes, noun_index=0):
    assert len(expected_bboxes) > 3
    for box in expected_bboxes:
        corners = torch.tensor([box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]])
        is_match = (detector_output.boxes[0] - corners).abs().amax(1) < 0.01
        assert ((detector_output.scores[0, is_match, noun_index] - box["score"]).abs() < 1e-5).any()


@pytest.fixture(scope="module")
def rt_detr_model(comfy_nodes):
    with torch.inference_mode():
        return create_random_model("RT_DETR_v4", enc_h=256)[0]


@pytest.mark.slow
def test_rt_detr_matches_builtin_node(rt_detr_model):
    from comfy_extras.nodes_rtdetr import RTDETR_detect

    detector = run_node("HostCounter", model=rt_detr_model)["counter"].external_detector
    (bboxes,) = RTDETR_detect.execute(rt_detr_model, IMAGE.movedim(1, -1), 0.0, "all", 300).result[0]
    label = bboxes[0]["label"]
    assert_contains_boxes(detector.detect_boxes(IMAGE, [label]), [box for box in bboxes if box["label"] == label])


@pytest.mark.slow
def test_rt_detr_runs_in_token_search(rt_detr_model, demo_models):
    model, clip, vae = demo_models
    prompt = run_node("CountTokenInject", clip=clip, text="3 apples")["prompt"]
    loss = run_node("CountLoss", counter=run_node("HostCounter", model=rt_detr_model)["counter"])["loss"]
    result = run_node("IterativeOptimizeLoop", model=model, vae=vae, prompt=prompt, steps=1, budget=1, loss=loss)
    assert not result["verdict"].startswith("Verified")
    assert "NaN" not in result["verdict"]


@pytest.fixture(scope="module", params=["SAM3", "SAM31"])
def sam3_models(request, comfy_nodes):
    """A (model, clip) with one block in its trunk, and one layer in each encoder and in the decoder."""
    import comfy.sd

    def remove_layers(network):
        trunk = network.detector.backbone["vision_backbone"].trunk
        trunk.blocks = trunk.blocks[:1]
        for stack in (network.detector.transformer.encoder, network.detector.transformer.decoder):
            stack.layers = stack.layers[:1]

    with torch.inference_mode():
        model, model_config = create_random_model(request.param, remove_layers)
        clip = comfy.sd.CLIP(model_config.clip_target())
        text_encoder = clip.cond_stage_model.sam3_clip.transformer.text_model.encoder
        text_encoder.layers = text_encoder.layers[:1]
        randomize_weights(clip.cond_stage_model)
    return model, clip


@contextmanager
def record_outputs(module):
    outputs = []
    with module.register_forward_hook(lambda _module, _inputs, output: outputs.append(output)):
        yield outputs


@pytest.mark.slow
def test_sam3_matches_builtin_node(sam3_models):
    """The node's network returns the presence logit, which the node ignores. Meta's processor multiplies by it."""
    from comfy_extras.nodes_sam3 import SAM3_Detect

    model, clip = sam3_models
    network = model.model.diffusion_model
    detector = run_node("HostCounter", model=model, clip=clip)["counter"].external_detector
    assert detector.is_authoritative
    conditioning = clip.encode_from_tokens_scheduled(clip.tokenize("apple:100"))
    with record_outputs(network) as network_outputs:
        expected_masks, (expected_bboxes,) = SAM3_Detect.execute(
            model, IMAGE.movedim(1, -1), conditioning, threshold=0.0, refine_iterations=0, individual_masks=True
        ).result
    presence = network_outputs[0]["presence"].sigmoid().item()
    assert 0.05 < presence < 0.95
    assert len(expected_bboxes) == 100

    with record_outputs(network.detector.backbone["vision_backbone"].trunk) as trunk_outputs:
        output = detector.detect_boxes(IMAGE, ["cats", "apples"])
    assert len(trunk_outputs) == 1
    assert_contains_boxes(output, [box | {"score": box["score"] * presence} for box in expected_bboxes], noun_index=1)

    detections = detector.segment_objects(IMAGE, "apples")
    top_detections = detections[detections.scores.topk(100).indices]
    logits = torch.stack([mask.logits for mask in top_detections.masks])
    masks = torch.nn.functional.interpolate(logits[None], IMAGE.shape[-2:], mode="bilinear")[0] > 0
    assert torch.equal(masks, expected_masks.bool())
    assert 0 < expected_masks.mean() < 1
    assert detections.masks[0].box.tolist() == [0, 0, 256, 200]
    assert select_mask(detections, top_detections.boxes[0])


@pytest.mark.slow
def test_sam3_requires_text_encoder(sam3_models):
    with pytest.raises(InvalidInputError, match="needs its text encoder"):
        run_node("HostCounter", model=sam3_models[0])


def test_comfy_counter_rejects_diffusion_model(demo_models):
    with pytest.raises(InvalidInputError, match="Connect SAM 3"):
        run_node("HostCounter", model=demo_models[0])


def test_comfy_counter_rejects_missing_detector(demo_models):
    for inputs, cause in (({}, "Nothing is connected"), ({"clip": demo_models[1]}, "`clip` is a")):
        with pytest.raises(InvalidInputError, match=f"{cause}.+Connect WeVisOne-VL"):
            run_node("HostCounter", **inputs)


@pytest.mark.slow
@pytest.mark.parametrize("yolo_path", YOLO_PATHS, ids=str)
def test_count_detector_matches_ultralytics_boxes(comfyui_directory, tmp_path, yolo_path):
    """COUNT_TOKEN_YOLOS is a directory of YOLO files that were trained on COCO."""
    with isolate_ultralytics():
        from ultralytics import ASSETS, YOLO

        (expected,) = YOLO(yolo_path).predict(ASSETS / "bus.jpg", conf=0.5, classes=[0], verbose=False, device="cpu")
    for directory, path in (("models/ultralytics", yolo_path), ("input", ASSETS / "bus.jpg")):
        (tmp_path / directory).mkdir(parents=True)
        shutil.copy(path, tmp_path / directory)
    graph = {
        "image": create_node("LoadImage", image="bus.jpg"),
        "yolo": create_node("YOLODynamicScale", detector=yolo_path.name, threshold=0.0),
        "count": create_node("CountObjects", images=["image", 0], noun="people", counter=["yolo", 0]),
        "probe": create_node("SaveBoxesProbe", bboxes=["count", 6]),
    }
    with ComfyServer(comfyui_directory, tmp_path) as server:
        run = server.run_successfully(graph)
    assert run.outputs["CountObjects"]["text"][0].startswith("4 people")
    assert len(expected.boxes) >= 3
    assert box_iou(expected.boxes.xyxy, server.load_tensor("boxes")).amax(1).min() > 0.9
