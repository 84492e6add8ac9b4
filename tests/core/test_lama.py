"""LaMa's files, its download and its fill, with random weights in spandrel's architecture."""

import pickle
import sys
import zipfile
from collections import OrderedDict
from functools import partial
from pathlib import Path

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors.torch import save_file
from torch import nn

from count_token.core import lama
from count_token.core.errors import ModelLoadError
from count_token.core.model_loader import ModelLoader
from count_token.core.weights import read_weights

pytestmark = pytest.mark.filterwarnings("ignore:.*torch.jit", "ignore::torch.jit.TracerWarning")


class DirectoryLoader(ModelLoader):
    def __init__(self, directory):
        super().__init__()
        self.directory = directory

    def get_inpainter_directories(self):
        return [self.directory]


class NestedModule(nn.Module):
    """Holds `module` under the attribute `name`, as LaMa's trainer and its export script do."""

    def __init__(self, name, module):
        super().__init__()
        self.name = name
        self.add_module(name, module)

    def forward(self, image, mask):
        return getattr(self, self.name)(image, mask)


@pytest.fixture(
    scope="module", params=[{"ngf": 4, "n_blocks": 1}, pytest.param({}, marks=pytest.mark.slow)], ids=["tiny", "full"]
)
def network(request):
    """A random LaMa. While it is in use, spandrel builds networks of its size."""
    from spandrel.architectures.LaMa import LaMa

    module = sys.modules[LaMa.__module__]
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(module, "FFCResNetGenerator", partial(module.FFCResNetGenerator, **request.param))
        torch.manual_seed(0)
        yield LaMa(in_nc=4).eval().requires_grad_(False)


@pytest.fixture(scope="module")
def model_directory(network, tmp_path_factory):
    directory = tmp_path_factory.mktemp("inpaint")
    torch.save(network.model.state_dict(prefix="generator."), directory / "big-lama.pth")
    return directory


@pytest.fixture(scope="module")
def inpainter(model_directory):
    rng_state = torch.get_rng_state()
    loader = DirectoryLoader(model_directory)
    inpainter = loader.load_inpainter()
    assert (loader.load_inpainter(), loader.inpainter_note) == (inpainter, "")
    assert torch.equal(torch.get_rng_state(), rng_state)
    return inpainter


@pytest.fixture
def lama_hub(hub, monkeypatch):
    monkeypatch.delenv(lama.REPOSITORY_VARIABLE)
    lama.download_lama.cache_clear()
    yield hub
    lama.download_lama.cache_clear()


def save_traced_generator(generator, path, *attribute_names):
    for name in reversed(attribute_names):
        generator = NestedModule(name, generator)
    torch.jit.trace(generator, (torch.ones(1, 3, 16, 16), torch.ones(1, 1, 16, 16)), check_trace=False).save(path)


def save_small_archive(path):
    module = nn.Sequential(OrderedDict(block=nn.Sequential(nn.Conv2d(3, 4, 3), nn.BatchNorm2d(4)))).eval()
    module.register_buffer("view", torch.arange(12.0).half().view(3, 4).T[1:])
    torch.jit.trace(module, torch.ones(1, 3, 8, 8), check_trace=False).save(path)
    return module.state_dict()


def replace_archive_entries(path, suffix, data):
    with zipfile.ZipFile(path) as archive:
        entries = {name: data if name.endswith(suffix) else archive.read(name) for name in archive.namelist()}
    with zipfile.ZipFile(path, "w") as archive:
        for name, entry_data in entries.items():
            archive.writestr(name, entry_data)


def assert_equal_weights(actual, expected):
    torch.testing.assert_close(dict(actual), dict(expected), rtol=0, atol=0)


@settings(max_examples=15)
@given(height=st.integers(1, 40), width=st.integers(1, 40), seed=st.integers(0, 99))
def test_fill_changes_only_hole_and_ignores_its_contents(inpainter, height, width, seed):
    rng = np.random.default_rng(seed)
    image = rng.random((height, width, 3), np.float32)
    hole = rng.uniform(-1, 1, (height, width)).clip(0).astype(np.float32)
    is_hole = hole > 0
    filled = inpainter.fill_hole(image, hole)
    assert np.array_equal((filled != image).any(2), is_hole)
    assert np.array_equal(inpainter.fill_hole(np.where(is_hole[..., None], 1 - image, image), is_hole), filled)


def test_fill_matches_generator_on_masked_image(inpainter, network):
    image = torch.rand(1, 3, 16, 24, generator=torch.Generator().manual_seed(0))
    mask = torch.zeros(1, 1, 16, 24)
    mask[..., 4:10, 6:20] = 1
    expected = torch.lerp(image, network.model(image * (1 - mask), mask), mask)
    filled = inpainter.fill_hole(image[0].permute(1, 2, 0).numpy(), mask[0, 0].numpy())
    torch.testing.assert_close(torch.from_numpy(filled), expected[0].permute(1, 2, 0))


@pytest.mark.parametrize("export", ["lama-cleaner", "to_jit", "state dict", "safetensors", "checkpoint"])
def test_every_export_loads_from_hub_or_directory(network, lama_hub, tmp_path, export):
    path = tmp_path / {"safetensors": "Big_LaMa.safetensors", "checkpoint": "big-lama.ckpt"}.get(export, "big-lama.pt")
    weights = network.model.state_dict(prefix="generator.")
    if export == "lama-cleaner":
        save_traced_generator(network.model, path, "generator")
    elif export == "to_jit":
        save_traced_generator(network.model, path, "model", "generator")
        lama_hub.files = {path.name: path.read_bytes()}
        path.unlink()
    elif export == "state dict":
        torch.save(network.model.state_dict(), path)
    elif export == "safetensors":
        save_file(weights, path)
    else:
        torch.save({"epoch": 3, "state_dict": weights | {"discriminator.model0.0.weight": torch.ones(1)}}, path)
    assert_equal_weights(DirectoryLoader(tmp_path).load_inpainter().network.state_dict(), network.state_dict())
    assert bool(lama_hub.request_count) == (export == "to_jit")


def test_torchscript_weights_are_read_without_its_code(tmp_path):
    expected = save_small_archive(tmp_path / "model.pt")
    replace_archive_entries(tmp_path / "model.pt", ".py", b"not code")
    assert_equal_weights(read_weights(tmp_path / "model.pt", "model"), expected)


@pytest.mark.parametrize(
    ("suffix", "data", "message"),
    [
        ("data.pkl", pickle.dumps(Path("a")), "holds a pathlib.*not safe to load"),
        ("data.pkl", pickle.dumps([1]), "not a model"),
        ("data/1", bytes(4), "truncated"),
    ],
)
def test_torchscript_archive_is_rejected_unless_it_holds_only_whole_tensors(tmp_path, suffix, data, message):
    save_small_archive(tmp_path / "model.pt")
    replace_archive_entries(tmp_path / "model.pt", suffix, data)
    with pytest.raises(ModelLoadError, match=message):
        read_weights(tmp_path / "model.pt", "model")


def test_file_selection_omits_other_inpainting_models():
    names = ["big-lama (1).pt", "MAT_Places512_G_fp16.safetensors", "anime-manga-big-lama.pt", "big-lama.pt"]
    paths = map(Path, [*names, "big-lama.zip", "big_lama.safetensors"])
    assert list(map(str, lama.select_lama_files(paths))) == ["big_lama.safetensors", "big-lama.pt", "big-lama (1).pt"]


def test_failed_download_is_reported_each_time_but_tried_once(lama_hub, tmp_path):
    lama_hub.fault = "forbidden"
    request_counts = []
    for loader in (DirectoryLoader(tmp_path), DirectoryLoader(tmp_path)):
        assert loader.load_inpainter() is None
        assert "filled with patches" in loader.inpainter_note
        assert f"{lama.DEFAULT_REPOSITORY}. Put that file in {tmp_path}" in loader.inpainter_note
        request_counts.append(lama_hub.request_count)
    assert request_counts[0] == request_counts[1] > 0


def test_empty_repository_disables_download(lama_hub, tmp_path, monkeypatch):
    monkeypatch.setenv(lama.REPOSITORY_VARIABLE, "")
    loader = DirectoryLoader(tmp_path)
    assert (loader.load_inpainter(), loader.inpainter_note, lama_hub.request_count) == (None, "", 0)


def test_note_names_each_unusable_file(tmp_path):
    save_small_archive(tmp_path / "big-lama.pt")
    (tmp_path / "big-lama.pth").write_bytes((tmp_path / "big-lama.pt").read_bytes()[:999])
    loader = DirectoryLoader(tmp_path)
    assert loader.load_inpainter() is None
    assert "big-lama.pt is not a LaMa model: its weights do not match" in loader.inpainter_note
    assert "big-lama.pth is truncated" in loader.inpainter_note


@pytest.mark.comfyui
def test_comfyui_loads_lama_from_unregistered_inpaint_directory(inference_mode, inpainter, model_directory, tmp_path):
    import folder_paths

    from count_token.nodes.model_loader import ComfyModelLoader

    (tmp_path / "inpaint").symlink_to(model_directory)
    image, hole = np.ones((16, 16, 3), np.float32), np.eye(16)
    loader = ComfyModelLoader()
    with pytest.MonkeyPatch.context() as monkeypatch:
        monkeypatch.setattr(folder_paths, "models_dir", str(tmp_path))
        comfy_inpainter = loader.load_inpainter()
    with loader.use_networks(comfy_inpainter):
        filled = comfy_inpainter.fill_hole(image, hole)
    np.testing.assert_allclose(filled, inpainter.fill_hole(image, hole), atol=1e-3)
