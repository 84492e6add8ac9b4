"""Selects the device and the precision, and shards work over the ranks of `torchrun`."""

import os
import time
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from datetime import timedelta
from itertools import chain
from typing import Any, TypeVar

import torch
from torch import distributed

Item = TypeVar("Item")
_MIN_AUTOCAST_CAPABILITY = 8  # NVIDIA Ampere. Some older GPUs are slower in float16, or give NaN.


def get_best_device() -> torch.device:
    if torch.cuda.is_available():
        return torch.device("cuda", int(os.environ.get("LOCAL_RANK", 0)) % torch.cuda.device_count())
    return torch.device("mps" if torch.backends.mps.is_available() else "cpu")


def get_half_dtype(device: torch.device) -> torch.dtype:
    """Return the 16-bit dtype of `device`, or float32 on a CPU that would have to emulate bfloat16."""
    if device.type != "cpu":
        return torch.float16
    return torch.bfloat16 if torch.cpu._is_avx512_bf16_supported() else torch.float32


def autocast_half(device: torch.device) -> AbstractContextManager[Any]:
    """Autocast to float16 on a recent CUDA GPU, unless gradients are enabled: small ones would underflow."""
    is_supported = device.type == "cuda" and torch.cuda.get_device_capability(device)[0] >= _MIN_AUTOCAST_CAPABILITY
    return torch.autocast("cuda", torch.float16) if is_supported and not torch.is_grad_enabled() else nullcontext()


def get_free_bytes(device: torch.device) -> float:
    """Return the memory that this process can still allocate on a CUDA `device`, including its allocator's cache."""
    free, total = torch.cuda.mem_get_info(device)
    allowed = min(free + torch.cuda.memory_reserved(device), total * torch.cuda.get_per_process_memory_fraction(device))
    return allowed - torch.cuda.memory_allocated(device)


def get_rank() -> int:
    return int(os.environ.get("RANK", 0))


def get_shard(items: Sequence[Item]) -> Sequence[Item]:
    """Return this rank's contiguous slice of `items`."""
    world_size = int(os.environ.get("WORLD_SIZE", 1))
    return items[len(items) * get_rank() // world_size : len(items) * (get_rank() + 1) // world_size]


def gather_shards(shard: list[Item]) -> list[Item]:
    """Concatenate every rank's `shard` in rank order. The machines need no shared directory."""
    if int(os.environ.get("WORLD_SIZE", 1)) == 1:
        return shard
    distributed.init_process_group("gloo", timeout=timedelta(days=7))  # ranks can finish far apart
    try:
        shards: list[list[Item]] = [[] for _ in range(distributed.get_world_size())]
        distributed.all_gather_object(shards, shard)
        time.sleep(1)  # torch 2.6 deadlocks if the group is destroyed before its thread frees the gathered tensors
    finally:
        distributed.destroy_process_group()
    return list(chain.from_iterable(shards))
