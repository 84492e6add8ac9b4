"""ModelLoader's cache and defaults."""

import os
import shutil

import pytest

from count_token import demo
from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import ModelLoader
from count_token.core.sampler_config import SamplerConfig


def test_backends_reuse_networks_when_settings_differ(loader):
    default_backend = loader.load_backend("demo")
    small_backend = loader.load_backend("demo", SamplerConfig(width=64, height=64))
    assert small_backend.unet is default_backend.unet
    assert (default_backend.resolution, small_backend.resolution) == (256, 64)


@pytest.mark.parametrize(("is_count_sampler", "expected_steps"), [(False, 1), (True, 2)])
def test_inpainting_uses_schedule_of_its_pipeline(loader, is_count_sampler, expected_steps):
    backend = loader.load_backend("demo", SamplerConfig(steps=4), is_count_sampler=is_count_sampler)
    assert backend.get_step_cost(0.45) == expected_steps


def test_detector_reloads_when_file_changes(tmp_path):
    loader = ModelLoader()
    path = str(shutil.copy(demo.DETECTOR_PATH, tmp_path))
    detector = loader.load_detector(path)
    assert loader.load_detector(path) is detector
    os.utime(path, (1, 1))
    assert loader.load_detector(path) is not detector


def test_cache_evicts_oldest_detector_when_full(tmp_path):
    loader = ModelLoader()
    loader.max_cached_models = 1
    loader.load_detector("demo")
    path = str(shutil.copy(demo.DETECTOR_PATH, tmp_path))
    loader.load_detector(path)
    assert list(loader.cache["detector"]) == [path]


def test_load_counter_loads_nothing_when_demo_cannot_draw_noun():
    loader = ModelLoader()
    with pytest.raises(InvalidInputError, match='cannot draw "zebras"'):
        loader.load_counter(None, ["red apples", "zebras"], is_demo=True)
    assert not loader.cache
