"""Every workflow that needs real weights, on full-size random checkpoints and real DETR. Needs 20 GB of memory."""

import os
import shutil
from pathlib import Path

import dummy_checkpoints
import pytest
import torch
from comfy_server import (
    ComfyServer,
    add_tensor_probe,
    create_builtin_graph,
    create_node,
    find_node_id,
    get_saved_prompt,
    get_token_filename,
)
from fixtures import draw_scene

from count_token.core.image_io.tensors import read_image, to_pil

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]
SEARCH_NODE = "IterativeOptimizeLoop"
SDXL_CHECKPOINT = "sd_xl_turbo_1.0_fp16.safetensors"
SMALL_SIZE = {"width": 128, "height": 128}  # the networks are full size; a small image keeps a CPU's run short


@pytest.fixture(scope="module")
def base_directory(comfy_nodes, tmp_path_factory):
    """COUNT_TOKEN_CHECKPOINTS names a directory in which to keep the 9 GB of files between runs."""
    directory = Path(os.environ.get("COUNT_TOKEN_CHECKPOINTS") or tmp_path_factory.mktemp("dummy_checkpoints"))
    models = directory / "models"
    if not (directory / "input" / "example.png").exists():
        checkpoints = models / "checkpoints"
        dummy_checkpoints.write_checkpoint(checkpoints / SDXL_CHECKPOINT, dummy_checkpoints.SDXL_UNET_CONFIG)
        dummy_checkpoints.write_checkpoint(checkpoints / "sd15.safetensors", dummy_checkpoints.SMALL_SD15_UNET_CONFIG)
        dummy_checkpoints.write_controlnet(models / "controlnet" / "controlnet-depth-sdxl-1.0.safetensors")
        dummy_checkpoints.write_auxiliary_models(models)
        (directory / "input").mkdir(exist_ok=True)
        to_pil(draw_scene(apple=3)).save(directory / "input" / "example.png")
    yield directory
    if "COUNT_TOKEN_CHECKPOINTS" not in os.environ:
        shutil.rmtree(directory)


@pytest.fixture(scope="class")
def server(comfyui_directory, base_directory):
    with ComfyServer(comfyui_directory, base_directory, "--fp16-unet") as comfy_server:
        yield comfy_server


def assert_has_finite_gradient(summary):
    assert "backward" not in summary
    assert "NaN" not in summary


def assert_images_match(server, tolerance):
    actual = server.load_tensor("actual")
    assert (actual - server.load_tensor("expected")).abs().max() < tolerance
    assert actual.std() > 2e-3


class TestWorkflows:
    """A class, so that the server frees its memory before the tests of the commands."""

    @pytest.mark.parametrize("checkpoint", ["sd15.safetensors", SDXL_CHECKPOINT])
    def test_saved_token_reproduces_image_in_builtin_nodes(self, server, checkpoint):
        overrides = {"CheckpointLoaderSimple": {"ckpt_name": checkpoint}}
        graph = server.load_workflow(
            "sdxl_turbo_save_embedding", IterativeOptimizeLoop=SMALL_SIZE | {"budget": 7}, **overrides
        )
        run = server.run_successfully(add_tensor_probe(graph, SEARCH_NODE, "actual"))
        (summary,) = run.outputs[SEARCH_NODE]["text"]
        assert summary.startswith("MISS: counted 0 apples")
        assert_has_finite_gradient(summary)
        assert "unchanged, because there is none to copy" in run.outputs["FixCount"]["text"][0]
        assert run.outputs["SaveImage"]["images"][0]["filename"].startswith("7_apples_unverified")

        token_file = {"file": get_token_filename(run)}
        graph = server.load_workflow("bbc4f20/reproduce_checkpoint", LoadCountToken=token_file, **overrides)
        server.run_successfully(add_tensor_probe(graph, "VAEDecode", "expected"))
        assert_images_match(server, tolerance=2e-3)

        overrides |= {"EmptyLatentImage": SMALL_SIZE, "CLIPTextEncode": {"text": get_saved_prompt(run)}}
        graph = server.load_workflow("sdxl_turbo_reuse_embedding", **overrides)
        assert server.run_successfully(graph).outputs["SaveImage"]["images"]
        assert "does not exist" not in server.read_log()
        assert "shape mismatch" not in server.read_log()

    def test_ioco_workflow_takes_gradient_step(self, server):
        graph = server.load_workflow("sdxl_turbo_ioco_paper", IterativeOptimizeLoop=SMALL_SIZE | {"budget": 4})
        (summary,) = server.run_successfully(graph).outputs[SEARCH_NODE]["text"]
        assert "Passes: 4" in summary
        assert_has_finite_gradient(summary)

    def test_controlnet_baseline_saves_image(self, server):
        graph = server.load_workflow("bbc4f20/controlnet_baseline", EmptyLatentImage=SMALL_SIZE)
        assert server.run_successfully(graph).outputs["SaveImage"]["images"]

    def test_count_sampler_matches_ksampler_when_controlnet_is_connected(self, server):
        """A budget of 2 allows intermediate checks. Nothing is detected in noise, so the baseline stays the best."""
        graph = server.load_workflow(
            "bbc4f20/sampler_controlnet",
            EmptyLatentImage=SMALL_SIZE,
            CheckpointLoaderSimple={"ckpt_name": SDXL_CHECKPOINT},
            CountSampler={"steps": 3, "budget": 2},
        )
        count_sampler_id = find_node_id(graph, "CountSampler")
        inputs = graph[count_sampler_id]["inputs"]
        graph["ksampler"] = create_node("KSampler", **server.select_required_inputs("KSampler", inputs))
        for name, sampler_id in (("actual", count_sampler_id), ("expected", "ksampler")):
            graph[f"decode {name}"] = create_node("VAEDecode", samples=[sampler_id, 0], vae=inputs["vae"])
            graph[f"save {name}"] = create_node("SaveTensorProbe", images=[f"decode {name}", 0], name=name)
        assert "retype" in server.run_successfully(graph).outputs["CountSampler"]["text"][0]
        assert_images_match(server, tolerance=1e-4)

    def test_count_workflow_reports_count(self, server):
        run = server.run_successfully(server.load_workflow("count_objects"))
        assert run.outputs["CountObjects"]["text"][0].startswith("0 people")


def test_benchmark_runs_on_checkpoint_file_when_evaluator_is_given(base_directory, cli):
    Path("prompts.txt").write_text("a photo of two apples")
    Path("models").symlink_to(base_directory / "models" / "count_token")
    checkpoint = base_directory / "models" / "checkpoints" / SDXL_CHECKPOINT
    options = ["--model", checkpoint, "--width", 64, "--height", 64, "--judge", "demo", "--json"]
    _, output, stderr = cli("bench", "counts", "--prompts", "prompts.txt", "--methods", "plain", *options)
    assert output["rows"][0]["mae"] == 2, stderr
    assert output["rows"][0]["clip_s"] is not None, stderr


def test_generate_matches_comfyui_on_same_checkpoint(comfyui_directory, base_directory, cli):
    text = "a photo of 7 apples"
    loader_node = create_node("CheckpointLoaderSimple", ckpt_name=SDXL_CHECKPOINT)
    with ComfyServer(comfyui_directory, base_directory, "--fp16-unet") as server:
        server.run_successfully(create_builtin_graph(text, seed=0, name="baseline", size=128, loader=loader_node))
    checkpoint = base_directory / "models" / "checkpoints" / SDXL_CHECKPOINT
    options = ["--model", checkpoint, "--width", 128, "--height", 128, "--budget", 1, "--json"]
    exit_status, output, _ = cli("generate", text, *options)
    image = read_image(Path(output["image"]))[0]
    expected = server.load_tensor("baseline").movedim(-1, 1)
    assert exit_status == 3
    assert torch.dist(image, expected) < 0.1 * torch.dist(expected, expected.mean())  # both are in half precision
