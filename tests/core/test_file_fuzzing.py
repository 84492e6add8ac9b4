"""A corrupt token file or image gives a result or a one-line error, and never a traceback."""

import base64
import io
import json
import os
import warnings
from contextlib import suppress
from random import Random

import numpy as np
import pytest
import torch
from fake_backends import EMBEDDING_WIDTH, FakeBackend, run_fake_search
from fixtures import create_token, draw_scene
from image_files import XMP, build_camera_exif, build_rgb_profile, open_png, rewrite_image, write_heic, write_png
from PIL import ExifTags, Image
from safetensors import safe_open
from safetensors.torch import load_file, save, save_file

from count_token.core.errors import InvalidInputError
from count_token.core.file_io import write_numbered_files
from count_token.core.image_io.tensors import read_image, to_pil
from count_token.core.reporting import get_file_stem
from count_token.core.search.reporting import format_reuse_instructions
from count_token.core.tokens.file import encode_token_files, load_tokens
from count_token.core.tokens.token import Slot

ROUND_COUNT = int(os.environ.get("COUNT_TOKEN_FUZZ", 600))
FUZZ_TENSORS = [
    *(torch.ones(shape) for shape in [(), (EMBEDDING_WIDTH,), (0, EMBEDDING_WIDTH), (1, 0), (3, EMBEDDING_WIDTH)]),
    *(torch.ones(shape) for shape in [(1, EMBEDDING_WIDTH, 1), (1, 4, 8, 8)]),
    *(
        torch.ones(1, EMBEDDING_WIDTH, dtype=dtype)
        for dtype in (torch.int64, torch.bool, torch.float16, torch.complex64)
    ),
    torch.full((1, 4, 8, 8), torch.nan),
    torch.full((1, EMBEDDING_WIDTH), 3e38),
]
FUZZ_VALUES = [None, True, -1, 0, 1, 7, 2**70, 1e999, 0.5, "", " ", "x", "7", "style"]
FUZZ_VALUES += [[], {}, [[]], [1], {"verified": 1}]


def corrupt_bytes(data, rng):
    data = bytearray(data)
    for _ in range(rng.choice([1, 1, 2, 8])):
        offset = rng.randrange(min(len(data), rng.choice([64, 400, 10**6])) or 1)
        data[offset : offset + rng.choice([0, 1, 1, 1, 4, 10**6])] = rng.randbytes(rng.choice([0, 1, 1, 4]))
    return bytes(data)


def corrupt_json(value, rng):
    """Return the JSON `value` with one subtree replaced."""
    if isinstance(value, list | dict) and value and rng.random() < 0.8:
        key = rng.choice(list(value) if isinstance(value, dict) else range(len(value)))
        value[key] = corrupt_json(value[key], rng)
        return value
    return json.loads(json.dumps(rng.choice(FUZZ_VALUES)))


def corrupt_token_file(path, rng):
    with safe_open(path, "pt") as file:
        metadata = dict(sorted(file.metadata().items()))
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    key = rng.choice(list(metadata))
    mutation = rng.choice(["bytes", "tensor", "noise", "missing key", "value", "json", "json"])
    if mutation == "bytes":
        path.write_bytes(corrupt_bytes(path.read_bytes(), rng))
        return
    if mutation == "tensor":
        tensors[rng.choice(["clip_l", "clip_g"])] = rng.choice(FUZZ_TENSORS)
    elif mutation == "noise":
        metadata["noise"] = base64.b64encode(save({"noise": rng.choice(FUZZ_TENSORS)})).decode()
    elif mutation == "missing key":
        del metadata[key]
    elif mutation == "value":
        metadata[key] = str(rng.choice([*FUZZ_VALUES, "[" * 5000]))
    else:
        key = rng.choice(["result", "targets", "members", "sigmas"])
        metadata[key] = json.dumps(corrupt_json(json.loads(metadata[key]), rng))
    save_file(tensors, path, metadata)


def get_outcome(use_file):
    try:
        use_file()
    except InvalidInputError as error:
        assert "\n" not in str(error)
        return "rejected"
    return "accepted"


def test_token_file_is_used_or_rejected_when_corrupt(tmp_path):
    backend = FakeBackend()
    fields = {
        "slots": (Slot("style"), Slot("number")),
        "result": {"verified": True, "summary": "Fine."},
        "noise": torch.ones(1, 4, 8, 8),
        "sampler_config": backend.sampler_config,
    }
    tokens = [create_token(f"{count} cats", backend.encoder_widths, **fields) for count in (7, 8)]
    _, paths = write_numbered_files(tmp_path, "set", lambda stem: encode_token_files(tokens, stem))
    original_data = {path: path.read_bytes() for path in paths}

    def use_tokens():
        token_set = load_tokens(paths[0])
        assert all(isinstance(name, str) for name in token_set.missing_members)
        for token in token_set.tokens:
            assert token.format_description()
            assert token.format_prompt("a" * len(token.slots))
            assert format_reuse_instructions(token, file_name="")
            assert get_file_stem(token.prompt, verified=not token.is_failure)
        assert run_fake_search(backend, "7 cats", tokens=token_set.tokens, budget=3).summary

    rng = Random(0)
    outcomes = []
    for _ in range(ROUND_COUNT):
        path = rng.choice([paths[0], *paths])
        corrupt_token_file(path, rng)
        outcomes.append(get_outcome(use_tokens))
        path.write_bytes(original_data[path])
    assert min(outcomes.count("accepted"), outcomes.count("rejected")) > ROUND_COUNT / 5


@pytest.mark.parametrize("image_format", ["PNG", "JPEG", "WEBP", "TIFF", "GIF", "BMP"])
def test_image_is_read_or_rejected_when_corrupt(tmp_path, image_format):
    image = to_pil(draw_scene(apple=3)).resize((24, 16))
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    corpus = []
    for mode in ("RGB", "RGBA", "L", "LA", "P", "1", "CMYK", "I", "F", "LAB"):
        with warnings.catch_warnings(), suppress(OSError, ValueError):  # the format may not support the mode
            warnings.simplefilter("ignore")
            image.convert(mode).save(buffer := io.BytesIO(), image_format, exif=exif)
            corpus.append(buffer.getvalue())
    path = tmp_path / "image"

    def check_image():
        pixels = read_image(path)[0]
        assert pixels.shape[:2] == (1, 3)
        assert 0 <= pixels.min() <= pixels.max() <= 1

    rng = Random(image_format)
    outcomes = set()
    for _ in range(ROUND_COUNT // 2):
        path.write_bytes(corrupt_bytes(rng.choice(corpus), rng))
        outcomes.add(get_outcome(check_image))
    assert outcomes == {"accepted", "rejected"}


@pytest.mark.parametrize("name", ["16-bit.png", "a.jpg", "a.webp", "a.heic"])
def test_image_with_metadata_is_rewritten_or_rejected_when_corrupt(tmp_path, name):
    path = tmp_path / name
    image = Image.new("RGB", (64, 64), "red")
    options = {"exif": build_camera_exif(), "xmp": XMP, "icc_profile": build_rgb_profile()}
    if path.suffix == ".png":
        write_png(path, np.asarray(image, np.uint16), {b"eXIf": options["exif"][6:], b"cICP": bytes([9, 16, 0, 1])})
    elif path.suffix == ".heic":
        write_heic(path, np.asarray(image), **options)
    else:
        image.save(path, **options)
    original_data = path.read_bytes()
    rng = Random(name)
    outcomes = set()
    for round_index in range(ROUND_COUNT // 10):
        path.write_bytes(corrupt_bytes(original_data, rng) if round_index else original_data)
        outcomes.add(get_outcome(lambda: open_png(rewrite_image(path))))
    assert outcomes == {"accepted", "rejected"}
