"""ComfyUI's memory management, on a simulated GPU."""

from itertools import pairwise
from unittest.mock import Mock

import pytest
from fixtures import render_candidate
from node_runner import SamplerInputs, apply_random_lora, create_blended_candidate, load_demo_models
from simulated_gpu import SIMULATED_GPU, SimulatedGpu

from count_token.core.sampler_config import SamplerConfig
from count_token.counters.yolo import YoloDetector

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]


def render_with_detector(models, resolution=0):
    """Render with the detector loaded, as in a search. Returns the image and the detector's patcher."""
    from count_token.core.backends.comfy.token_backend import ComfyTokenBackend
    from count_token.nodes.model_loader import MODEL_LOADER

    backend = ComfyTokenBackend(*models, SamplerConfig(width=resolution, height=resolution))
    counter = MODEL_LOADER.load_counter(None, ["apples"], is_demo=True)
    with backend.load_models(counter):
        return render_candidate(backend, create_blended_candidate(backend)), counter.networks[0].count_token_patcher


def load_demo_with_lora():
    model, clip, vae = load_demo_models()
    return *apply_random_lora(model, clip), vae


@pytest.fixture
def gpu_simulator(monkeypatch):
    """A function that switches to a GPU with `memory_gib` of memory."""
    from comfy import model_management

    from count_token.nodes.model_loader import MODEL_LOADER

    def simulate_gpu(memory_gib, vram_state="NORMAL_VRAM", use_smart_memory=True):
        model_management.unload_all_models()
        MODEL_LOADER.cache.pop("detector", None)
        return SimulatedGpu(monkeypatch, memory_gib, vram_state, use_smart_memory)

    yield simulate_gpu
    model_management.unload_all_models()
    MODEL_LOADER.cache.pop("detector", None)


@pytest.mark.parametrize(
    ("memory_gib", "vram_state", "use_smart_memory"),
    [(24, "NORMAL_VRAM", True), (24, "NORMAL_VRAM", False), (1.0, "NORMAL_VRAM", True), (24, "NO_VRAM", True)],
)
def test_load_models_keeps_lora_when_detector_is_on_gpu(gpu_simulator, memory_gib, vram_state, use_smart_memory):
    expected, _ = render_with_detector(load_demo_with_lora())
    image_without_lora, _ = render_with_detector(load_demo_models())
    gpu_simulator(memory_gib, vram_state, use_smart_memory)
    models = load_demo_with_lora()
    for _ in range(2):
        image, detector_patcher = render_with_detector(models)
        assert (image - expected).abs().max() < 1e-3
        assert (image - image_without_lora).abs().max() > 1e-2
        assert detector_patcher.current_loaded_device() == SIMULATED_GPU
        assert detector_patcher.loaded_size() >= 0.99 * detector_patcher.model_size()
    assert models[0].load_device == SIMULATED_GPU


def test_load_models_reserves_detector_activations_in_one_call(demo_models, monkeypatch):
    from comfy import model_management

    load_models_gpu = Mock(wraps=model_management.load_models_gpu)
    monkeypatch.setattr(model_management, "load_models_gpu", load_models_gpu)
    _, detector_patcher = render_with_detector(demo_models, resolution=512)
    load_models_gpu.assert_called_once()
    patchers, reserved_bytes = load_models_gpu.call_args.args
    assert len(patchers) == 3
    assert detector_patcher in model_management.loaded_models()
    assert reserved_bytes >= 3.1 * 2**30 + YoloDetector.activation_bytes


def test_detector_unloads_completely_when_partial_unload_is_requested(gpu_simulator):
    from comfy import model_management

    gpu_simulator(memory_gib=24)
    _, detector_patcher = render_with_detector(load_demo_models())
    (entry,) = (entry for entry in model_management.current_loaded_models if entry.model is detector_patcher)
    model_management.current_loaded_models.remove(entry)
    assert entry.model_unload(detector_patcher.model_size() / 10)
    assert not detector_patcher.loaded_size()


@pytest.mark.parametrize(
    ("memory_gib", "vram_state", "may_unload"),
    [(24, "NORMAL_VRAM", False), (1.0, "NORMAL_VRAM", True), (24, "NO_VRAM", True)],
)
def test_count_sampler_loads_no_model_during_sampling(gpu_simulator, monkeypatch, memory_gib, vram_state, may_unload):
    from comfy import model_management, samplers

    events = []

    def sample_latent():
        settings = {"size": 256, "steps": 6, "cfg": 1.0, "sampler_name": "euler"}
        return SamplerInputs(load_demo_with_lora(), "a photo of 9 apples", **settings).run_count_sampler(budget=3)

    def record_calls(owner, name):
        function = getattr(owner, name)

        def record_call(*args, **kwargs):
            events.append(name)
            try:
                return function(*args, **kwargs)
            finally:
                events.append("end")

        monkeypatch.setattr(owner, name, record_call)

    expected = sample_latent()
    gpu_simulator(memory_gib, vram_state)
    record_calls(samplers.KSAMPLER, "sample")
    record_calls(model_management, "load_models_gpu")
    record_calls(model_management.LoadedModel, "model_unload")
    assert (sample_latent()["samples"] - expected["samples"]).abs().max() < 1e-2
    assert {next_event for event, next_event in pairwise(events) if event == "sample"} == {"end"}
    assert may_unload or "model_unload" not in events
