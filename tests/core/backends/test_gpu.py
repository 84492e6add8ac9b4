"""Precision and memory on a CUDA GPU, with full-size networks at 512 px. `make test-gpu` runs these."""

import gc
import json
from contextlib import contextmanager
from functools import partial
from itertools import pairwise

import pytest
import torch
from comfy_server import ComfyServer, create_node
from fixtures import draw_scene
from node_runner import run_node
from test_full_size import SDXL_CHECKPOINT, SEARCH_NODE, assert_has_finite_gradient, base_directory  # noqa: F401

from count_token.cli.bench.random_weights import create_random_backend
from count_token.core.backends.base import Candidate
from count_token.core.model_loader import CounterConfig, ModelLoader
from count_token.core.pipelines.token_search import run_token_search
from count_token.core.prompts.parser import parse_prompt
from count_token.core.sampler_config import SamplerConfig
from count_token.core.search.evaluator import Evaluator
from count_token.core.search.loss import load_loss
from count_token.core.search.trial import Proposal

pytestmark = pytest.mark.gpu
PROMPT = parse_prompt("a photo of 7 apples")
SEARCH_WORKFLOW = "sdxl_turbo_save_embedding"
USABLE_GIB = 7.3  # of an 8 GiB GPU; CUDA itself takes the rest
NETWORK_MIB = 1024  # of the counter in `vram_records`
RENDER_COUNT = 8


@pytest.fixture(autouse=True)
def cuda_device():
    assert torch.cuda.is_available(), "these tests need a CUDA GPU"
    yield
    torch.cuda.empty_cache()


@pytest.fixture(scope="module")
def server_factory(comfyui_directory, base_directory):  # noqa: F811
    return partial(ComfyServer, comfyui_directory, base_directory)


@pytest.fixture(scope="module")
def float32_gradient(server_factory):
    with server_factory("--force-fp32", "--disable-dynamic-vram") as server:
        return server.compute_gradient(SEARCH_WORKFLOW)


@pytest.fixture(scope="module", params=[8, 5], ids="{}_gib".format)
def vram_records(request, server_factory, base_directory):  # noqa: F811
    """VramProbe's records of one Count Sampler run under dynamic VRAM. SDXL's 4.8 GiB fit in 8 GiB, and not in 5."""
    path = base_directory / "vram.jsonl"
    path.unlink(missing_ok=True)
    with reserve_gpu_memory(free_gib=request.param), server_factory("--enable-dynamic-vram") as server:
        server.run_successfully(create_probe_graph(create_node("CheckpointLoaderSimple", ckpt_name=SDXL_CHECKPOINT)))
    print(path.read_text())
    records = [json.loads(line) for line in path.read_text().splitlines()]
    assert all(record["is_dynamic"] for record in records), "dynamic VRAM is not enabled"
    return records


def create_probe_graph(loader):
    """Return a graph in which Count Sampler samples, decodes and counts RENDER_COUNT images."""
    inputs = {"model": ["probe", 0], "vae": ["probe", 1], "counter": ["probe", 2], "prompt": ["prompt", 0]}
    inputs |= {"positive": ["prompt", 1], "negative": ["prompt", 1], "latent_image": ["latent", 0]}
    inputs |= {"seed": 0, "steps": 6, "cfg": 1.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
    return {
        "loader": loader,
        "probe": create_node("VramProbe", model=["loader", 0], vae=["loader", 2], network_mib=NETWORK_MIB),
        "prompt": create_node("CountTokenInject", clip=["loader", 1], text="a photo of 5 apples"),
        "latent": create_node("EmptyLatentImage", width=512, height=512, batch_size=1),
        "sampler": create_node(
            "CountSampler", budget=RENDER_COUNT, edit=False, arrange="off", new_seeds=True, **inputs
        ),
        "preview": create_node("PreviewImage", images=["sampler", 1]),
    }


@contextmanager
def reserve_gpu_memory(free_gib):
    """Allocate all but `free_gib` of the GPU's memory in this process, to limit a server."""
    torch.cuda.empty_cache()
    reservation = torch.empty(max(0, torch.cuda.mem_get_info()[0] - free_gib * 2**30), dtype=torch.uint8, device="cuda")
    try:
        yield
    finally:
        del reservation
        torch.cuda.empty_cache()


@contextmanager
def limit_gpu_memory(limit_gib):
    gc.collect()
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(min(1.0, limit_gib * 2**30 / torch.cuda.mem_get_info()[1]))
    try:
        yield
    finally:
        torch.cuda.set_per_process_memory_fraction(1.0)


def create_turbo_backend(dtype=None):
    return create_random_backend(SamplerConfig(), dtype, is_token_search=True)


def evaluate_baseline(backend, counter, objective):
    proposal = Proposal(Candidate.from_prompt(backend, PROMPT, seed=0), strategy="", objective=objective)
    return Evaluator(backend, counter).evaluate_proposal(proposal)


def test_diffusers_float16_gradient_matches_float32():
    def compute_gradient(dtype):
        counter = ModelLoader().load_counter(None, ["apples"])
        trial = evaluate_baseline(create_turbo_backend(dtype), counter, lambda image, _: image.square().mean())
        return trial.gradient.vector

    assert torch.cosine_similarity(compute_gradient(torch.float16), compute_gradient(torch.float32), dim=0) >= 0.99


@pytest.mark.parametrize(
    "flag", ["--enable-dynamic-vram", "--disable-dynamic-vram", "--novram", "--disable-smart-memory"]
)
def test_comfyui_float16_gradient_matches_float32(server_factory, float32_gradient, flag):
    with server_factory(flag) as server:
        assert torch.cosine_similarity(server.compute_gradient(SEARCH_WORKFLOW), float32_gradient) >= 0.99


def test_diffusers_search_has_constant_memory_when_limited_to_8_gib():
    allocated_bytes = []
    with limit_gpu_memory(USABLE_GIB):
        result = run_token_search(
            create_turbo_backend(),
            PROMPT,
            loader=ModelLoader(),
            on_progress=lambda _: allocated_bytes.append(torch.cuda.memory_allocated()),
        )
    assert result.cost >= 148
    assert not result.notes
    assert max(allocated_bytes[-10:]) - max(allocated_bytes[2:12]) < 64 * 2**20


def test_diffusers_trial_is_unchanged_when_memory_is_limited():
    def evaluate_with_limit(limit_gib):
        with limit_gpu_memory(limit_gib):
            backend = create_turbo_backend()
            loss = load_loss(ModelLoader(), None, ["apples"], is_demo=False)
            return evaluate_baseline(backend, loss.counter, partial(loss.compute_ranking_loss, PROMPT, [7]))

    expected = evaluate_with_limit(1000)
    trial = evaluate_with_limit(USABLE_GIB)
    assert torch.equal(trial.image, expected.image)
    assert torch.cosine_similarity(trial.gradient.vector.double(), expected.gradient.vector.double(), dim=0) >= 0.999


def test_search_node_finishes_when_limited_to_8_gib(server_factory):
    with reserve_gpu_memory(free_gib=8), server_factory() as server:
        run = server.run_successfully(server.load_workflow(SEARCH_WORKFLOW, IterativeOptimizeLoop={"budget": 30}))
    assert_has_finite_gradient(run.outputs[SEARCH_NODE]["text"][0])


def test_count_sampler_has_constant_memory_under_dynamic_vram(vram_records):
    renders = [record for record in vram_records if record["stage"] == "render"]
    assert len(renders) == RENDER_COUNT
    for key, tolerance_mib in (("peak_mib", 64), ("rss_mib", 256)):  # the first renders load and pin the weights
        values = [record[key] for record in renders]
        assert max(values[4:]) < max(values[:4]) + tolerance_mib, (key, values)


def test_count_evicts_at_most_its_weights_from_dynamic_generator(vram_records):
    pairs = [(before, after) for before, after in pairwise(vram_records) if after["stage"] == "count"]
    assert len(pairs) == RENDER_COUNT
    for before, after in pairs:
        loaded_mib = 0 if before["is_network_on_gpu"] else NETWORK_MIB
        assert after["is_network_on_gpu"]
        assert before["generator_mib"] > 0
        assert after["generator_mib"] >= before["generator_mib"] - loaded_mib - 128  # pages are 32 MiB


@pytest.mark.usefixtures("inference_mode")
def test_fix_peak_memory_is_independent_of_image_size(base_directory):  # noqa: F811
    import comfy.sd

    checkpoint = base_directory / "models" / "checkpoints" / SDXL_CHECKPOINT
    model, clip, vae, _ = comfy.sd.load_checkpoint_guess_config(str(checkpoint))
    prompt = run_node("CountTokenInject", clip=clip, text="4 apples")["prompt"]
    inputs = {"model": model, "vae": vae, "prompt": prompt, "steps": 4, "counter": CounterConfig("demo")}

    def measure_peak_bytes(size):
        images = torch.nn.functional.interpolate(draw_scene(apple=5), size, mode="bilinear").movedim(1, -1)
        torch.cuda.reset_peak_memory_stats()
        result = run_node("FixCount", images=images, noun="", count=0, seed=0, **inputs)
        assert result["verified"] == [True]
        assert "Renders: 0," not in result["verdict"][0]
        return torch.cuda.max_memory_allocated()

    measure_peak_bytes(256)  # loads the models
    assert measure_peak_bytes(4096) < 1.02 * measure_peak_bytes(1024)
