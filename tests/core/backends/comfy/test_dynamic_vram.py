"""Dynamic VRAM and the clean-up between stages: ComfyUI's real patchers and load decisions on a simulated 8 GiB GPU."""

import ast
import inspect
import textwrap
from contextlib import contextmanager
from dataclasses import dataclass, field
from unittest.mock import Mock

import pytest
import torch
from node_runner import SamplerInputs, load_demo_models
from simulated_gpu import GIB, SIMULATED_GPU, SimulatedGpu, to_dynamic_patcher
from stub_counter import StubCounter
from torch import nn

from count_token.core.model_loader import CounterConfig

pytestmark = pytest.mark.comfyui
SAMPLER_SETTINGS = {"size": 128, "steps": 6, "cfg": 1.0, "sampler_name": "euler"}
NETWORK_GIB = 1


@dataclass
class Snapshot:
    """ComfyUI's state when a stage starts its work, or when the counter runs in mid-sampling."""

    stage: str
    is_network_loaded: bool
    ephemeral_count: int
    prefetch_queue_count: int
    active_models: set


@dataclass
class SamplerTrace:
    snapshots: list = field(default_factory=list)
    unloaded_dynamic_models: list = field(default_factory=list)
    is_dynamic_by_load: list = field(default_factory=list)
    aborted_render_count: int = 0

    def select_snapshots(self, *stages):
        snapshots = [snapshot for snapshot in self.snapshots if snapshot.stage in stages]
        assert {snapshot.stage for snapshot in snapshots} == set(stages)
        return snapshots


@contextmanager
def simulate_gpu(**options):
    """Yield an 8 GiB GPU, on which each of this package's networks reports NETWORK_GIB."""
    from comfy import model_management

    from count_token.core.backends.comfy.memory import _AtomicPatcher

    model_management.unload_all_models()
    with pytest.MonkeyPatch.context() as monkeypatch, torch.inference_mode():
        monkeypatch.setattr(_AtomicPatcher, "model_size", lambda _: NETWORK_GIB * GIB)
        try:
            yield SimulatedGpu(monkeypatch, 8, **options)
        finally:
            model_management.unload_all_models()


@pytest.fixture
def gpu(comfy_nodes):
    with simulate_gpu() as simulated_gpu:
        yield simulated_gpu


def create_counter(*counts, **options):
    counter = StubCounter(*counts, **options)
    counter.networks = [nn.Linear(1, 1)]
    return counter


def is_loaded(counter):
    patcher = getattr(counter.networks[0], "count_token_patcher", None)
    return bool(patcher) and patcher.loaded_size() == NETWORK_GIB * GIB and patcher.model.device == SIMULATED_GPU


def use_networks(counter):
    from count_token.nodes.model_loader import MODEL_LOADER

    return MODEL_LOADER.use_networks(counter)


def load_generator(size_gib, *, is_dynamic):
    """Load a one-layer model that reports `size_gib`, and return its patcher."""
    from comfy import model_management, ops
    from comfy.model_patcher import ModelPatcher

    layers = nn.ModuleList([ops.disable_weight_init.Conv1d(1, 1, 1, bias=False)])
    patcher = ModelPatcher(layers, SIMULATED_GPU, torch.device("cpu"), size=size_gib * GIB)
    if is_dynamic:
        patcher = to_dynamic_patcher(patcher, size_gib)
    model_management.load_models_gpu([patcher], force_full_load=not is_dynamic)
    return patcher


def create_key_value_cache(*_):
    """Return a cache as Qwen-Image 2.1 does. ComfyUI loads it after the generator, and keeps it until the node ends."""
    from comfy.ldm.qwen_image21.model import KVCacheModel, PrefixCacheSlot

    return KVCacheModel([PrefixCacheSlot((1, 2, 4, 1, 8), 1, torch.float32, "default")])


def observe_calls(monkeypatch, owner, name, on_call):
    """Call `on_call` with the arguments before each call of the attribute `name` of `owner`."""
    function = getattr(owner, name)

    def call_function(*args, **kwargs):
        on_call(*args, **kwargs)
        return function(*args, **kwargs)

    monkeypatch.setattr(owner, name, call_function)


@pytest.fixture(scope="module")
def trace(comfy_nodes):
    """One Count Sampler run with a 12 GiB generator and a 4 GiB text encoder. It aborts renders, and edits one."""
    from comfy import model_management, model_prefetch, samplers
    from comfy.model_patcher import ModelPatcherDynamic

    trace = SamplerTrace()
    counter = create_counter(20, 5, detection_count=20)
    is_sampling = False

    def record_snapshot(stage):
        active_models = {
            name for name, patcher in patchers.items() if patcher.model.dynamic_pins[SIMULATED_GPU]["active"]
        }
        ephemeral_count = len(model_management.EPHEMERAL_MODELS)
        queue_count = len(model_prefetch.PREFETCH_QUEUES)
        trace.snapshots.append(Snapshot(stage, is_loaded(counter), ephemeral_count, queue_count, active_models))

    def run_sampler(*args, sample=samplers.KSAMPLER.sample, **kwargs):
        nonlocal is_sampling
        record_snapshot("render")
        model_prefetch.PREFETCH_QUEUES.append([])  # as each forward pass does on a real GPU
        is_sampling = True
        try:
            return sample(*args, **kwargs)
        except Exception:
            trace.aborted_render_count += 1
            raise
        finally:
            is_sampling = False

    def record_load(models, *_, **__):
        trace.is_dynamic_by_load.append(all(patcher.is_dynamic() for patcher in models))

    def record_unload(patcher, *_):
        trace.unloaded_dynamic_models.extend(name for name in patchers if patchers[name] is patcher)

    with simulate_gpu() as gpu, pytest.MonkeyPatch.context() as monkeypatch:
        model, clip, vae = load_demo_models()
        gpu.enable_dynamic_vram()
        model = to_dynamic_patcher(model, size_gib=12)
        clip.patcher = to_dynamic_patcher(clip.patcher, size_gib=4)
        vae.patcher = to_dynamic_patcher(vae.patcher)
        patchers = {"generator": model, "encoder": clip.patcher}
        monkeypatch.setattr(model.model, "get_writable_model", create_key_value_cache)
        monkeypatch.setattr(samplers.KSAMPLER, "sample", run_sampler)
        observe_calls(monkeypatch, model_management, "load_models_gpu", record_load)
        observe_calls(monkeypatch, ModelPatcherDynamic, "partially_unload", record_unload)
        observe_calls(monkeypatch, vae, "decode", lambda *_: record_snapshot("decode"))
        observe_calls(monkeypatch, vae, "encode", lambda *_: record_snapshot("encode"))
        observe_calls(
            monkeypatch, counter, "detect_objects", lambda *_: record_snapshot("check" if is_sampling else "count")
        )
        inputs = SamplerInputs((model, clip, vae), **SAMPLER_SETTINGS)
        inputs.run_count_sampler(counter=CounterConfig(exemplar_counter=counter), budget=4, arrange="off")
    return trace


def test_count_sampler_makes_only_dynamic_loads(trace):
    assert set(trace.is_dynamic_by_load) == {True}


def test_count_sampler_unloads_no_dynamic_model(trace):
    assert not trace.unloaded_dynamic_models


def test_counter_is_loaded_whenever_it_runs(trace):
    assert all(snapshot.is_network_loaded for snapshot in trace.select_snapshots("check", "count"))


def test_render_starts_without_state_of_earlier_stages(trace):
    assert trace.aborted_render_count
    for snapshot in trace.select_snapshots("render"):
        assert snapshot.ephemeral_count == 1
        assert snapshot.prefetch_queue_count == 0
        assert snapshot.active_models == {"generator"}


def test_count_and_vae_start_without_state_of_earlier_stages(trace):
    for snapshot in trace.select_snapshots("count", "decode", "encode"):
        assert (snapshot.ephemeral_count, snapshot.prefetch_queue_count, snapshot.active_models) == (0, 0, set())


def test_intermediate_check_keeps_state_of_its_render(trace):
    for snapshot in trace.select_snapshots("check"):
        assert (snapshot.ephemeral_count, snapshot.prefetch_queue_count, snapshot.active_models) == (
            1,
            1,
            {"generator"},
        )


def test_nested_stage_keeps_state_of_outer_stage(gpu):
    from comfy import model_management

    counter = create_counter()
    cache = Mock()
    with use_networks(counter):
        model_management.register_ephemeral_model(cache)
        with use_networks(counter):
            pass
        cache.release.assert_not_called()
    cache.release.assert_called_once()
    assert model_management.loaded_models() == [counter.networks[0].count_token_patcher]


def test_clean_up_makes_same_calls_as_comfyui_executor(comfy_nodes):
    import execution

    from count_token.core.backends.comfy.memory import _release_node_state

    def list_method_calls(statements):
        calls = [node for statement in statements for node in ast.walk(statement) if isinstance(node, ast.Call)]
        return [call.func.attr for call in calls if isinstance(call.func, ast.Attribute)]

    def parse_function(function):
        return ast.parse(textwrap.dedent(inspect.getsource(function)))

    (block,) = (node.finalbody for node in ast.walk(parse_function(execution.execute)) if getattr(node, "finalbody", 0))
    expected = [name for name in list_method_calls(block) if name != "analyze"]  # which only logs
    assert list_method_calls(parse_function(_release_node_state).body[0].body) == expected


def test_count_takes_only_its_weights_from_dynamic_generator(gpu):
    gpu.enable_dynamic_vram()
    generator = load_generator(12, is_dynamic=True)
    counter = create_counter()
    with use_networks(counter):
        assert is_loaded(counter)
        assert generator.loaded_size() == pytest.approx((8 - NETWORK_GIB) * GIB)


@pytest.mark.parametrize("use_dynamic_vram", [False, True])
def test_count_unloads_static_generator_when_gpu_is_full(gpu, use_dynamic_vram):
    if use_dynamic_vram:
        gpu.enable_dynamic_vram()
    generator = load_generator(6.5, is_dynamic=False)
    counter = create_counter()
    with use_networks(counter):
        assert is_loaded(counter)
        assert gpu.get_free_memory() >= GIB
    assert not generator.loaded_size()


@pytest.mark.parametrize("is_dynamic", [False, True])
def test_networks_unload_for_next_model_when_count_has_failed(gpu, is_dynamic):
    gpu.enable_dynamic_vram()
    counter = create_counter()
    with pytest.raises(ZeroDivisionError), use_networks(counter):
        raise ZeroDivisionError
    assert is_loaded(counter)
    load_generator(7, is_dynamic=is_dynamic)
    assert not is_loaded(counter)


def test_count_unloads_nothing_when_networks_are_loaded_and_memory_is_free(comfy_nodes):
    """Without smart memory, any load unloads every other model."""
    from comfy import model_management

    counter = create_counter()
    with simulate_gpu(use_smart_memory=False) as gpu:
        with use_networks(counter):
            generator = load_generator(2, is_dynamic=False)
        observe_calls(gpu.monkeypatch, model_management.LoadedModel, "model_load", on_load := Mock())
        with use_networks(counter):
            assert generator.loaded_size()
        on_load.assert_not_called()
