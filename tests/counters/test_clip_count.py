"""CLIP-Count against golden vectors for seeded random weights, and CLIP against open_clip."""

import argparse
import json
import zlib

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from fixtures import DATA_DIRECTORY, draw_scene
from safetensors.torch import save_file

from count_token.core.errors import DownloadError, ModelLoadError
from count_token.core.image_io.tensors import from_pil, resize_image, to_pil
from count_token.core.prompts.parser import parse_prompt
from count_token.core.search.loss import Loss
from count_token.counters.boxes import get_box_centers
from count_token.counters.clip import HUB_IDS, TextMatcher, load_clip, normalize_for_clip
from count_token.counters.clip_count import DensityCounter, load_clip_count
from count_token.counters.detection_counter import DetectionCounter

GOLDEN_VECTORS = np.load(DATA_DIRECTORY / "golden.npz")
TENSOR_SPECS = json.loads((DATA_DIRECTORY / "keys.json").read_text())["tensors"]
IMAGE_PARAMETERS = [(384, 384, 2, 1, 3), (384, 384, -3, 5, 6), (224, 224, 1, -4, 2), (384, 600, 4, 2, 5)]
NOUNS = GOLDEN_VECTORS["nouns"].tolist()


def create_image(index):
    height, width, p, q, k = IMAGE_PARAMETERS[index]
    c, y, x = np.meshgrid(np.arange(3), np.arange(height), np.arange(width), indexing="ij")
    u, v = x / height, y / height
    waves = np.sin(2 * np.pi * (p * u + q * v) + 2 * c) + np.sin(2 * np.pi * k * u**2 + c) * np.cos(2 * np.pi * k * v)
    return torch.tensor(0.5 + 0.2 * waves + 0.1 * np.sin(0.9 * x + 1.3 * y + c), dtype=torch.float32)[None]


def assert_close(actual, expected):
    error = np.asarray(actual, np.float64).reshape(expected.shape) - expected
    assert np.linalg.norm(error) <= 1e-4 * np.linalg.norm(expected)


@pytest.fixture(scope="module")
def weights():
    def sample_weight(spec):
        noise = np.random.RandomState(zlib.crc32(spec["key"].encode())).standard_normal(spec["shape"])
        return torch.tensor(spec["test_mean"] + spec["test_std"] * noise, dtype=torch.float32)

    return {spec["key"]: sample_weight(spec) for spec in TENSOR_SPECS}


@pytest.fixture(scope="module")
def model_directory(weights, tmp_path_factory):
    """Holds a Lightning checkpoint without CLIP, as the authors save it, and CLIP in a subdirectory."""
    directory = tmp_path_factory.mktemp("models")
    state = {spec["key"]: weights[spec["key"]] for spec in TENSOR_SPECS if spec["in_checkpoint"]}
    torch.save({"state_dict": state, "hyper_parameters": argparse.Namespace(backbone="b16")}, directory / "count.ckpt")
    clip_path = directory / "vit_base_patch16_clip_224.openai" / "open_clip_model.safetensors"
    clip_path.parent.mkdir()
    clip = {key.removeprefix("model.clip."): value for key, value in weights.items() if key.startswith("model.clip.")}
    save_file(clip, clip_path)
    yield directory
    clip_path.unlink()


@pytest.fixture(scope="module")
def model(model_directory):
    return load_clip_count(model_directory / "count.ckpt", model_directory)


def test_inputs_match_golden_vectors(weights):
    import open_clip

    assert_close([float(weight.double().sum()) for weight in weights.values()], GOLDEN_VECTORS["weight_sum"])
    assert_close([float(create_image(index).double().sum()) for index in range(4)], GOLDEN_VECTORS["image_sum"])
    assert (open_clip.tokenize(NOUNS).numpy() == GOLDEN_VECTORS["tokens"]).all()


def test_stages_match_golden_vectors(model):
    for noun, expected in zip(NOUNS, GOLDEN_VECTORS["text_embedding"], strict=True):
        assert_close(model.encode_noun(noun), expected)
    pixels = normalize_for_clip(resize_image(create_image(0), (224, 224), antialias=False))
    x = model.img_encoder(model.clip.visual, pixels)
    assert_close(x[..., :16], GOLDEN_VECTORS["stage_visual"])
    x = model.patch_feat_proj(x) + model.patch_emb_pos_embed
    for index, block in enumerate(model.fim_blocks):
        x = block(x, model.encode_noun("apples"))
        assert_close(x[..., :16], GOLDEN_VECTORS[f"stage_block{index}"])
    assert model.img_encoder.vpt_norm.eps == 1e-6  # the golden vectors are insensitive to it


@pytest.mark.parametrize(
    ("image_index", "noun_index", "antialias"),
    [*((i, j, False) for i in range(3) for j in range(3)), (0, 0, True), (1, 1, True)],
)
def test_density_with_gradient_matches_golden_vectors(model, image_index, noun_index, antialias):
    image = create_image(image_index).requires_grad_()
    pixels = resize_image(image, (224, 224), antialias=True) if antialias else image
    density = model(pixels, model.encode_noun(NOUNS[noun_index]))
    (gradient,) = torch.autograd.grad(density.sum(), image)
    prefix = "aa_" if antialias else ""
    index = image_index if antialias else (image_index, noun_index)
    assert_close(density.detach().double().sum(), GOLDEN_VECTORS[f"{prefix}density_sum"][index])
    assert_close(F.avg_pool2d(density.detach(), 8), GOLDEN_VECTORS[f"{prefix}density_pooled"][index])
    assert_close(F.adaptive_avg_pool2d(gradient, 32), GOLDEN_VECTORS[f"{prefix}grad_pooled"][index])


@pytest.mark.parametrize(("name", "image_index", "noun"), [("wide", 3, "sea shells"), ("square", 0, "apples")])
def test_sliding_window_matches_golden_vectors(model, name, image_index, noun):
    density = DensityCounter(model, sliding=True).compute_density(create_image(image_index), noun)
    assert_close(density.double().sum(), GOLDEN_VECTORS[f"{name}_sum"])
    assert_close(F.avg_pool2d(density[None], 8), GOLDEN_VECTORS[f"{name}_pooled"])


def test_sliding_window_accepts_portrait_image(model):
    assert model.predict_sliding_window(torch.rand(1, 3, 130, 100), model.encode_noun("apples")).shape == (1, 499, 384)


def test_text_encoder_cannot_separate_one_token_nouns(model):
    assert torch.equal(model.encode_noun("oranges"), model.encode_noun("dogs"))


def test_soft_count_ignores_other_noun_when_density_is_masked(model, loader):
    image = draw_scene(orange=5, dog=1)
    density_counter = DensityCounter(model)
    counter = DetectionCounter(loader.load_detector("demo"), density_counter=density_counter)
    oranges, dogs = counter.detect_objects(image, ["oranges", "dogs"])
    density = density_counter.compute_density(image, "oranges").requires_grad_()
    density_counter.compute_density = lambda *_: density
    loss = Loss(counter, density_counter=density_counter)
    x, y = (get_box_centers(torch.stack([oranges.boxes[0], dogs.boxes[0]])) * 384 / 256).long().T
    for mask_density in (True, False):
        soft_count = loss.compute_soft_count(image, "oranges", oranges, mask_density=mask_density)
        (gradient,) = torch.autograd.grad(soft_count, density)
        assert soft_count.item() == 5
        assert (gradient[y, x] > 0).tolist() == [True, not mask_density]


def test_detections_override_density_estimate(model, loader):
    image = draw_scene(apple=5)
    scale = float(DensityCounter(model).compute_density(image, "apples").sum()) / 25.75
    counter = DetectionCounter(loader.load_detector("demo"), density_counter=DensityCounter(model, scale))
    (result,) = counter.count_objects(image, ["apples"])
    assert result.describe_count("apples") == "5 apples (CLIP-Count alone: 25.75), verified"
    (estimate,) = counter.density_counter.count_objects(image, ["apples"])
    assert (estimate.count, estimate.verified) == (26, False)


class PrintWhenUnpickled:
    def __reduce__(self):
        return print, ("unpickled",)


def test_load_error_names_file_when_checkpoint_is_invalid(model_directory, tmp_path, capsys):
    (tmp_path / "empty.ckpt").touch()
    (tmp_path / "truncated.ckpt").write_bytes((model_directory / "count.ckpt").read_bytes()[:99999])
    torch.save({"state_dict": {"model.weight": torch.zeros(1)}}, tmp_path / "foreign.ckpt")
    torch.save({"state_dict": PrintWhenUnpickled()}, tmp_path / "code.ckpt")
    for path in tmp_path.iterdir():
        with pytest.raises(ModelLoadError, match=path.name + (".*print" if path.stem == "code" else "")):
            load_clip_count(path, model_directory)
    assert "unpickled" not in capsys.readouterr().out


def test_text_matcher_scores_match_open_clip(model_directory, loader):
    import open_clip

    matcher = TextMatcher(load_clip("ViT-B-16", model_directory))
    pil_image = to_pil(draw_scene(apple=3))
    image_features = matcher.network.encode_image(open_clip.image_transform(224, is_train=False)(pil_image)[None])
    text_features = matcher.network.encode_text(open_clip.tokenize("A photo of apples"))
    cosine = float(F.cosine_similarity(image_features, text_features))
    image = from_pil(pil_image).requires_grad_()
    loss = Loss(loader.load_counter(None, ["apples"], is_demo=True), semantic_weight=5.0, text_matcher=matcher)
    penalty = loss.compute_semantic_loss(image, parse_prompt("3 apples"))
    assert penalty.item() == pytest.approx(5 * (1 - cosine), abs=5e-3)
    assert torch.autograd.grad(penalty, image)[0].any()
    assert matcher.compute_clip_score(image, "A photo of apples").item() == pytest.approx(250 * max(cosine, 0), abs=0.3)


@pytest.mark.slow
@pytest.mark.parametrize("architecture", HUB_IDS)
def test_real_clip_matches_open_clip(architecture):
    import open_clip

    try:
        matcher = TextMatcher(load_clip(architecture))
    except DownloadError as error:
        pytest.skip(str(error))
    reference, _, transform = open_clip.create_model_and_transforms(f"{architecture}-quickgelu", pretrained="openai")
    nouns = ["apple", "banana", "cat", "car"]
    images = [draw_scene("cartoon", **{noun: 5}) for noun in nouns]
    texts = [f"A photo of {noun}s" for noun in nouns]
    with torch.no_grad():
        actual = torch.stack([matcher.compute_similarity(torch.cat(images), text) for text in texts], dim=1)
        features = reference.eval().encode_image(torch.stack([transform(to_pil(x)) for x in images]), normalize=True)
        expected = features @ reference.encode_text(open_clip.tokenize(texts), normalize=True).T
    assert (actual - expected).abs().max() < 5e-3  # the library resizes bytes
    assert actual.argmax(1).tolist() == [0, 1, 2, 3]
