"""The training scripts, which are imported from the checkout because they are not installed."""

from importlib import import_module

import pytest
import torch

from count_token.counters.backbones import ResNetBackbone


@pytest.mark.slow
def test_matcher_head_training_reduces_loss(tmp_path, monkeypatch):
    script = import_module("count_token.scripts.train_matcher_head.__main__")
    monkeypatch.setattr(script, "PAIRS_PER_SHARD", 1)
    monkeypatch.setattr(script, "BATCH_SIZE", 2)
    backbone = ResNetBackbone(ResNetBackbone.hub_id, manual_download_directory="the cache")
    shard_seeds = [0, 50, 90]  # one per scene variant

    def compute_final_loss(stages):
        head = script.train_head(backbone, tmp_path, stages)
        samples = script.load_samples(backbone, tmp_path, shard_seeds)
        return sum(script.compute_loss(head, samples, step).item() for step in range(4))

    with torch.random.fork_rng():
        assert compute_final_loss(stages=[(shard_seeds, 30, 4e-3)]) < 0.8 * compute_final_loss(stages=[])
