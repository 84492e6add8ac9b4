"""This package's networks under ComfyUI's memory management, and the clean-up between the stages of one node.

The networks never go through `load_models_gpu`. One static patcher in that call makes ComfyUI unload dynamic models,
with their pinned RAM, although dynamic VRAM evicts their weights page by page when an allocation needs the memory.
"""

import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from comfy import memory_management, model_management, model_prefetch
from comfy.model_patcher import ModelPatcher
from comfy_aimdo import model_vbar
from torch import nn

from .autograd import replace_inference_tensors

WEIGHT_MARGIN = 1.1  # `load_models_gpu` frees this multiple of the weights that it loads
_locked_entries: list[Any] = []  # LoadedModels that are on the GPU, but out of `current_loaded_models`
_stage_depth = 0


class _AtomicPatcher(ModelPatcher):
    """ComfyUI can stream only its built-in layer classes, so another network is wholly on the GPU or wholly off it."""

    def partially_load(self, device_to: torch.device, extra_memory: float = 0, **options: Any) -> Any:
        return super().partially_load(device_to, math.inf, **options)

    def partially_unload(self, *args: Any, **options: Any) -> int:
        return 0  # the bytes freed. When that is too few, ComfyUI unloads the entire network.


@contextmanager
def open_stage(
    patchers: Sequence[Any] = (), networks: Sequence[nn.Module] = (), activation_bytes: float = 0
) -> Iterator[None]:
    """Run a render, a VAE pass or a count as ComfyUI runs a node, with `patchers` and `networks` loaded.

    No model load inside the block unloads `networks`. A nested stage cleans up nothing, since a sampler may be running.
    """
    global _stage_depth
    _stage_depth += 1
    try:
        if _stage_depth == 1:
            _release_node_state()  # a text encoder may have run since the last stage
        load_models_together(patchers, networks, activation_bytes)
        with _lock_networks(networks):
            yield
    finally:
        _stage_depth -= 1
        if _stage_depth == 0:
            _release_node_state()


def load_models_together(patchers: Sequence[Any], networks: Sequence[nn.Module], activation_bytes: float) -> None:
    """Load ComfyUI's `patchers` and this package's `networks` onto the GPU, with `activation_bytes` to spare.

    Separate calls will not do, because each may unload any model that it does not name, and with it that model's LoRAs.
    """
    with _lock_networks(networks), torch.inference_mode():
        loaded_patchers = [entry.model for entry in _locked_entries]
        missing_patchers = [patcher for patcher in _get_patchers(networks) if patcher not in loaded_patchers]
        required_bytes = activation_bytes + WEIGHT_MARGIN * sum(patcher.model_size() for patcher in missing_patchers)
        if patchers:  # they fill all memory that is not requested
            model_management.load_models_gpu(list(patchers), required_bytes)
        if networks:
            _free_gpu_memory(required_bytes, kept_patchers=patchers)
        for patcher in missing_patchers:
            entry = model_management.LoadedModel(patcher)
            entry.model_load()
            model_management.current_loaded_models.insert(0, entry)
    with torch.inference_mode(False):
        for network in networks:
            for module in network.modules():
                replace_inference_tensors(module)


def _get_patchers(networks: Sequence[nn.Module]) -> list[Any]:
    """Return each network's one patcher. ComfyUI keeps only weak references, and sets attributes on what it wraps."""
    for network in networks:
        if "count_token_patcher" not in vars(network):
            vars(network)["count_token_patcher"] = _AtomicPatcher(
                nn.ModuleList([network]), model_management.get_torch_device(), model_management.unet_offload_device()
            )
    return [vars(network)["count_token_patcher"] for network in dict.fromkeys(networks)]


@contextmanager
def _lock_networks(networks: Sequence[nn.Module]) -> Iterator[None]:
    """Remove the loaded `networks` from the list that ComfyUI unloads from. It still sees their memory as used."""
    patchers = _get_patchers(networks)
    entries = [entry for entry in model_management.current_loaded_models.copy() if entry.model in patchers]
    for entry in entries:
        model_management.current_loaded_models.remove(entry)
    _locked_entries.extend(entries)
    try:
        yield
    finally:
        for entry in entries:
            _locked_entries.remove(entry)
        model_management.current_loaded_models[:0] = entries


def _free_gpu_memory(required_bytes: float, kept_patchers: Sequence[Any]) -> None:
    """Unload static models until `required_bytes` and ComfyUI's reserve are free, or held only by dynamic models."""
    device = model_management.get_torch_device()
    total_bytes = max(
        required_bytes + model_management.extra_reserved_memory(), model_management.minimum_inference_memory()
    )
    if model_management.is_device_cpu(device) or model_management.get_free_memory(device) >= total_bytes:
        return
    kept_models = [model for patcher in kept_patchers for model in (patcher, *patcher.model_patches_models())]
    kept_entries = [entry for entry in model_management.current_loaded_models if entry.model in kept_models]
    model_management.free_memory(total_bytes, device, keep_loaded=kept_entries, for_dynamic=True)


def _release_node_state() -> None:
    """Do what `execute` in ComfyUI's execution.py does after each node. It is not a separate function there."""
    if memory_management.aimdo_enabled:
        model_prefetch.cleanup_prefetch_queues()
        model_management.reset_cast_buffers()
        for patcher in model_management.loaded_models():
            if patcher is not None and patcher.is_dynamic():
                patcher.model.dynamic_pins[patcher.load_device]["active"] = False
        model_vbar.vbars_reset_watermark_limits()
    model_management.cleanup_ephemeral_models()  # such as the key-value cache of each Qwen-Image 2.1 render
