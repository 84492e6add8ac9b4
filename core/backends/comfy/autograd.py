"""Differentiable copies of ComfyUI's networks, which share their weights and leave them unchanged.

ComfyUI's weights are inference tensors, which autograd cannot save, and they may be streamed through buffers that are
reused, which would give a wrong gradient and no error. So a copied layer saves no weight: it fetches it from ComfyUI
once in the forward pass and again in the backward pass.
"""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import MethodType
from typing import Any

import comfy.ops
import torch
import torch.nn.functional as F
from comfy.ldm.modules.diffusionmodules.model import pytorch_attention
from torch import Tensor, nn
from torch.nn.grad import conv2d_input
from torch.utils.checkpoint import checkpoint

from ...errors import GradientUnavailableError

CHECKPOINTED_BLOCKS = ("ResBlock", "SpatialTransformer", "ResnetBlock", "AttnBlock")


def create_alias(tensor: Tensor) -> Tensor:
    """Return a normal tensor on the storage of an inference tensor."""
    if type(tensor) not in (Tensor, nn.Parameter):
        raise GradientUnavailableError(f"the model's weights are quantized ({type(tensor).__name__})")
    alias = torch.empty(0, dtype=tensor.dtype, device=tensor.device)
    return alias.set_(tensor.untyped_storage(), tensor.storage_offset(), tensor.shape, tensor.stride())


def replace_inference_tensors(module: nn.Module) -> None:
    """Alias the direct parameters and buffers of `module`, which are inference tensors once ComfyUI has moved it."""
    module._parameters = {
        name: None if parameter is None else nn.Parameter(create_alias(parameter), requires_grad=False)
        for name, parameter in module._parameters.items()
    }
    module._buffers = {name: None if b is None else create_alias(b) for name, b in module._buffers.items()}


@contextmanager
def _fetch_weights(layer: nn.Module, x: Tensor) -> Iterator[tuple[Tensor, Tensor | None]]:
    """Yield the weight and bias of `layer`, cast like `x`, with LoRAs applied. They are valid only in the block."""
    with torch.inference_mode():
        weight, bias, stream = comfy.ops.cast_bias_weight(layer, x, offloadable=True)
        try:
            yield weight, bias
        finally:
            comfy.ops.uncast_bias_weight(layer, weight, bias, stream)


class _RefetchingLayer(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, layer: nn.Linear | nn.Conv2d, x: Tensor) -> Tensor:
        ctx.layer = layer
        ctx.shape = x.shape
        with _fetch_weights(layer, x) as (weight, bias):
            y = F.linear(x, weight, bias) if isinstance(layer, nn.Linear) else layer._conv_forward(x, weight, bias)
        return create_alias(y)

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[None, Tensor]:
        layer = ctx.layer
        with _fetch_weights(layer, dy) as (weight, _):
            if isinstance(layer, nn.Linear):
                dx = dy @ weight
            else:
                dx = conv2d_input(ctx.shape, weight, dy, layer.stride, layer.padding, layer.dilation, layer.groups)
        return None, create_alias(dx)


def _run_embedding(layer: nn.Embedding, *args: Any, **kwargs: Any) -> Tensor:
    with torch.inference_mode():
        embeddings = layer(*args, **kwargs)
    return create_alias(embeddings)


def _run_normalization(layer: Any, x: Tensor) -> Tensor:
    with _fetch_weights(layer, x) as tensors:
        clones = [None if tensor is None else tensor.detach().clone() for tensor in tensors]
    weight, bias = (None if clone is None else create_alias(clone) for clone in clones)
    if isinstance(layer, nn.GroupNorm):
        return F.group_norm(x, layer.num_groups, weight, bias, layer.eps)
    return F.layer_norm(x, layer.normalized_shape, weight, bias, layer.eps)


def _run_clip_layer(layer: Any, x: Tensor, mask: Tensor, _attention: Callable[..., Tensor]) -> Tensor:
    """Replace ComfyUI's CLIPLayer, which adds in place, and may select an attention without a backward pass."""
    x = x + layer.self_attn(layer.layer_norm1(x), mask, comfy.ldm.modules.attention.attention_pytorch)
    return x + layer.mlp(layer.layer_norm2(x))


def create_differentiable_copy(module: Any, use_checkpointing: bool) -> Any:
    """Return a differentiable copy of `module`. Call it after ComfyUI's last model load, outside inference mode."""
    cls = type(module)
    is_overridden = module.forward != MethodType(cls.forward, module)
    if is_overridden or module._forward_hooks or module._forward_pre_hooks or hasattr(module, "_orig_mod"):
        raise GradientUnavailableError(f"another node has replaced the forward pass of a {cls.__name__}")
    clone = copy.copy(module)
    vars(clone).pop("forward", None)  # ComfyUI removes a bypass LoRA by setting this to the original's bound method
    if isinstance(module, nn.Embedding):
        clone.forward = partial(_run_embedding, module)
        return clone
    if hasattr(module, "comfy_cast_weights"):
        if type(module.weight) not in (Tensor, nn.Parameter) or cls.__module__ != comfy.ops.__name__:
            raise GradientUnavailableError(f"the model's weights are quantized ({cls.__qualname__})")
        if isinstance(module, nn.Linear | nn.Conv2d):
            clone.forward = partial(_RefetchingLayer.apply, module)
        elif isinstance(module, nn.GroupNorm | nn.LayerNorm):
            clone.forward = partial(_run_normalization, module)
        else:
            raise GradientUnavailableError(f"the model has a layer without a known backward pass ({cls.__qualname__})")
        return clone

    clone._modules = {
        name: None if child is None else create_differentiable_copy(child, use_checkpointing)
        for name, child in module._modules.items()
    }
    replace_inference_tensors(clone)
    if cls.__name__ == "CLIPLayer":
        clone.forward = partial(_run_clip_layer, clone)
    if cls.__name__ == "AttnBlock":
        clone.optimized_attention = pytorch_attention
    if hasattr(clone, "fused_norm"):
        clone.fused_norm = False  # it works in place
    if use_checkpointing and cls.__name__ in CHECKPOINTED_BLOCKS:
        clone.forward = partial(checkpoint, clone.forward, use_reentrant=False)
    return clone
