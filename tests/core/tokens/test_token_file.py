"""Token files round-trip, stay readable across formats, and report what is missing or damaged."""

import shutil
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path

import pytest
import torch
from fixtures import DATA_DIRECTORY, create_token
from hypothesis import given, settings
from hypothesis import strategies as st
from safetensors import safe_open
from safetensors.torch import load_file, save_file

from count_token.core.errors import InvalidInputError
from count_token.core.file_io import write_numbered_files
from count_token.core.prompts.parser import parse_prompt
from count_token.core.sampler_config import TOKEN_SAMPLERS, SamplerConfig
from count_token.core.search.reporting import format_reuse_instructions
from count_token.core.tokens.file import encode_token_files, load_tokens
from count_token.core.tokens.token import Slot, find_compatible_token

RELEASED_DIRECTORY = DATA_DIRECTORY / "released"  # files that earlier releases saved
SLOT_PAIR = (Slot("style"), Slot("number"))
ONE_STEP_CONFIG = SamplerConfig(width=64, height=64, steps=1, sigmas=(14.6, 0.0))


def save_tokens(directory, *tokens):
    return write_numbered_files(directory, "token", lambda stem: encode_token_files(tokens, stem))[1]


def create_token_set(*counts):
    return [create_token(f"a photo of {count} apples", seed=count, slots=SLOT_PAIR) for count in counts]


def read_metadata(path):
    with safe_open(path, "pt") as file:
        return file.metadata()


def truncate_file(path):
    path.write_bytes(path.read_bytes()[:-9])


def write_nan_vectors(path):
    save_file({key: value * torch.nan for key, value in load_file(path).items()}, path, read_metadata(path))


@pytest.mark.parametrize("widths", [{"clip_l": 768, "clip_g": 1280}, {"clip_l": 768}, {"clip_h": 1024}])
@given(
    sigmas=st.lists(st.floats(2**-10, 2**10, width=32), min_size=1, max_size=8, unique=True),
    sampler=st.sampled_from(TOKEN_SAMPLERS),
)
@settings(max_examples=8)
def test_token_round_trips_as_standard_embedding(tmp_path, widths, sigmas, sampler):
    schedule = (*sorted(sigmas, reverse=True), 0.0)
    config = SamplerConfig(width=64, height=128, steps=len(sigmas), sampler=sampler, sigmas=schedule, model="Zoë.pt")
    fields = {"result": {"verified": True}, "noise": torch.randn(1, 4, 16, 8), "sampler_config": config}
    token = create_token('7 "äpples", {x}, embedding:mine', widths, **fields)
    (path,) = save_tokens(tmp_path, token)
    shapes = {key: tuple(tensor.shape) for key, tensor in load_file(path).items()}
    assert shapes == {key: (1, width) for key, width in widths.items()}
    token_set = load_tokens(path)
    (loaded,) = token_set.tokens
    assert replace(loaded, vectors=(), noise=None) == replace(token, vectors=(), noise=None)
    assert torch.equal(loaded.vectors[0], token.vectors[0])
    assert torch.equal(loaded.noise, token.noise)
    assert (token_set.paths, token_set.missing_members) == ([path], [])


def test_metadata_has_keys_of_format_2(tmp_path):
    config = replace(ONE_STEP_CONFIG, cfg=2.0, negative="blurry")
    metadata = read_metadata(save_tokens(tmp_path, create_token(sampler_config=config))[0])
    assert set(metadata) == set(
        "count_token_format count noun place prompt ready_prompt method seed result targets colours target part parts "
        "group members width height steps sampler sigmas scheduler model".split()
    )
    assert (metadata["count_token_format"], metadata["sampler"]) == ("2", "euler_ancestral")


def test_format_1_file_loads_without_sampler_config():
    (token,) = load_tokens(RELEASED_DIRECTORY / "format_1.safetensors").tokens
    assert (token.prompt.text, token.prompt.counts, token.seed) == ("a photo of 7 apples", (7,), 3)
    assert token.vectors[0].tolist() == [[0, 1, 2, 3, 4]]
    assert token.noise.shape == (1, 4, 2, 2)
    assert token.sampler_config is None
    assert "stores no size or steps" in format_reuse_instructions(token, file_name="")


def test_first_demo_token_loads_with_advice_to_recreate_it():
    path = RELEASED_DIRECTORY / "12_birds_00001.safetensors"
    (token,) = load_tokens(path).tokens
    tensors = load_file(path)
    assert torch.equal(token.vectors[0], torch.cat([tensors["clip_l"], tensors["clip_g"]], dim=1))
    assert (token.seed, token.noise.shape, token.result["counts"]) == (11, (1, 4, 32, 32), [12])
    assert "Make it again" in format_reuse_instructions(token, path.name)


def test_first_demo_set_loads_every_member():
    token_set = load_tokens(RELEASED_DIRECTORY / "apples_00001_n4_style.safetensors")
    assert [(token.prompt.counts, token.slots) for token in token_set.tokens] == [((4,), SLOT_PAIR), ((3,), SLOT_PAIR)]
    assert token_set.missing_members == []


def test_set_loads_from_any_file_when_it_is_renamed(tmp_path):
    tokens = create_token_set(2, 3, 4)
    paths = save_tokens(tmp_path, *tokens)
    save_tokens(tmp_path, create_token("5 apples"))
    loaded = load_tokens(paths[2].rename(tmp_path / "renamed.safetensors")).tokens
    token = find_compatible_token(loaded, parse_prompt("a sketch of four cats"), tokens[0].widths)
    assert torch.equal(torch.cat(token.vectors), torch.cat(tokens[2].vectors))
    with pytest.raises(InvalidInputError, match="the token is for 2, 3, 4"):
        find_compatible_token(loaded, parse_prompt("5 apples"), tokens[0].widths)


def test_find_compatible_token_raises_when_widths_differ():
    with pytest.raises(InvalidInputError, match="another model family"):
        find_compatible_token(create_token_set(3), parse_prompt("3 apples"), {"clip_l": 768})


@given(st.dictionaries(st.integers(2, 7), st.sampled_from([truncate_file, write_nan_vectors, Path.unlink])))
def test_set_reports_missing_members_when_files_are_damaged(tmp_path, damage_by_index):
    paths = save_tokens(tmp_path, *create_token_set(1, 2, 3, 4))
    for index, damage_file in damage_by_index.items():
        damage_file(paths[index])
    token_set = load_tokens(paths[0])
    missing_counts = sorted({index // 2 + 1 for index in damage_by_index})
    assert token_set.missing_members == list(map(str, missing_counts))
    assert [token.prompt.counts[0] for token in token_set.tokens] == sorted({1, 2, 3, 4} - set(missing_counts))


def test_format_1_set_reports_missing_members(tmp_path):
    shutil.copytree(RELEASED_DIRECTORY, tmp_path, dirs_exist_ok=True)
    truncate_file(tmp_path / "apples_00001_n4.safetensors")
    assert load_tokens(tmp_path / "apples_00001_n3.safetensors").missing_members == ["4"]


@pytest.mark.parametrize("damage_file", [truncate_file, Path.unlink])
@pytest.mark.parametrize("index", [0, 1])
def test_load_error_names_missing_part(tmp_path, damage_file, index):
    paths = save_tokens(tmp_path, create_token("embedding:mine, a photo of 7 apples", slots=SLOT_PAIR))
    damage_file(paths[index])
    expected = f"one of 2 files that work together. Put an intact copy of {paths[index].name} "
    with pytest.raises(InvalidInputError, match=expected):
        load_tokens(paths[1 - index])


@pytest.mark.parametrize(
    ("name", "cause"),
    [
        ("empty", "is truncated"),
        ("partial", "is truncated"),
        ("ordinary", "is an ordinary embedding.*write embedding:ordinary in the prompt"),
        ("newer", "has format 3. Update"),
        ("nan", "is damaged"),
        ("sigmas", "is damaged"),
        ("sampler", "is damaged"),
        ("absent", ""),
    ],
)
def test_load_error_names_cause_when_file_is_invalid(tmp_path, name, cause):
    (path,) = save_tokens(tmp_path, create_token(sampler_config=ONE_STEP_CONFIG))
    metadata = read_metadata(path)
    (tmp_path / "empty").touch()
    (tmp_path / "partial").write_bytes(path.read_bytes()[:-9])
    save_file({"clip_l": torch.zeros(1, 768)}, tmp_path / "ordinary")
    save_file(load_file(path), tmp_path / "newer", metadata | {"count_token_format": "3"})
    save_file(load_file(path), tmp_path / "sigmas", metadata | {"sigmas": "[0, 5]"})
    save_file(load_file(path), tmp_path / "sampler", metadata | {"sampler": ""})
    save_file({"clip_l": torch.full((1, 4), torch.nan)}, tmp_path / "nan", metadata)
    with pytest.raises(InvalidInputError, match=f"{name}.*{cause}"):
        load_tokens(tmp_path / name)


def test_save_keeps_every_token_when_threads_race(tmp_path):
    with ThreadPoolExecutor(8) as pool:
        paths = list(pool.map(lambda seed: save_tokens(tmp_path, create_token(seed=seed))[0], range(16)))
    assert [load_tokens(path).tokens[0].seed for path in paths] == list(range(16))
    assert len(list(tmp_path.iterdir())) == 16


def test_save_writes_nothing_when_token_has_nan(tmp_path):
    with pytest.raises(InvalidInputError, match="NaN"):
        save_tokens(tmp_path, replace(create_token(), vectors=(torch.full((1, 96), torch.nan),)))
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("dtype", [torch.complex64, torch.int32])
def test_load_tokens_rejects_noise_that_is_not_floating_point(tmp_path, dtype):
    (path,) = save_tokens(tmp_path, create_token(noise=torch.ones(1, 4, 8, 8, dtype=dtype)))
    with pytest.raises(InvalidInputError, match="noise"):
        load_tokens(path)
