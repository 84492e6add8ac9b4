"""The demo's scenes, models and evaluator."""

from random import Random
from statistics import fmean

import pytest
import torch
from fixtures import draw_scene
from hypothesis import given
from hypothesis import strategies as st

from count_token.cli.bench.evaluators import estimate_scene
from count_token.core.backends.base import Candidate
from count_token.core.prompts.parser import parse_prompt
from count_token.core.sampler_config import SamplerConfig
from count_token.demo import DEMO_NOUNS, DEMO_STYLES, IMAGE_SIZE, MODEL_DIRECTORY, UNET_DIRECTORIES, scenes

biases = st.sampled_from([-1, 0, 1])
compositions = st.builds(scenes.Composition, biases, biases, st.floats(-0.5, 0.55), biases, st.booleans())


@pytest.fixture(scope="module")
def backend(loader):
    return loader.load_backend("demo", is_token_search=True)


@pytest.fixture(params=["rendered", "decoded"])
def create_image(request, backend):
    """A function from a scene to its image [1, 3, H, W], either directly or through the VAE."""
    if request.param == "rendered":
        return lambda scene: scenes.render_scene(scene)[None]
    return lambda scene: backend.decode_sample(scenes.encode_scene(scene)[None])


def generate_images(backend, text, seed_count):
    candidates = [Candidate.from_prompt(backend, parse_prompt(text), seed) for seed in range(seed_count)]
    return [backend.decode_sample(backend.sample_candidate(candidate)) for candidate in candidates]


@given(st.integers(0, 2**32), st.integers(0, 120), compositions)
def test_layout_contains_every_requested_object(seed, count, composition):
    rng = Random(seed)
    scene = scenes.sample_layout(rng, scenes.sample_background(rng, style=0), [0] * count, composition)
    assert len(scene.centers) == count
    assert ((scene.radii >= scenes.MIN_RADIUS) & (scene.radii <= scenes.MAX_RADIUS)).all()
    assert ((scene.centers > 0) & (scene.centers < IMAGE_SIZE)).all()


def test_demo_files_fit_in_30_mb():
    assert sum(path.stat().st_size for path in MODEL_DIRECTORY.parent.rglob("*") if path.is_file()) < 30e6


@pytest.mark.slow
@pytest.mark.parametrize("scene_count", [50, 500])
def test_evaluator_matches_ground_truth(demo_evaluator, create_image, scene_count):
    rng = Random(12345)
    is_correct = []
    for _ in range(scene_count):
        scene = scenes.sample_scene(rng, rng.randint(0, scenes.CROWDED_COUNT))
        evaluation = demo_evaluator.evaluate_image(create_image(scene), DEMO_NOUNS)
        expected_counts = scene.class_ids.bincount(minlength=len(DEMO_NOUNS)).tolist()
        is_correct.append(not evaluation.artifact and list(evaluation.counts) == expected_counts)
    assert fmean(is_correct) >= 0.98


@pytest.mark.parametrize("style", DEMO_STYLES)
def test_evaluator_reports_artifact_when_object_is_translucent(demo_evaluator, style):
    for noun, strength in zip(DEMO_NOUNS, [0.42, 0.47, 0.52, 0.5] * 2, strict=True):
        image = draw_scene(style, partial_strength=strength, **{noun: 6})
        assert demo_evaluator.evaluate_image(image, [noun]).artifact


@pytest.mark.parametrize("style", DEMO_STYLES)
def test_evaluator_reports_artifact_when_image_has_black_patch(demo_evaluator, style):
    image = draw_scene(style, apple=1)
    image[..., 120:136, 120:136] = 0
    assert demo_evaluator.evaluate_image(image, ["apples"]).artifact


@pytest.mark.slow
def test_evaluator_reports_artifact_when_scene_is_crowded(demo_evaluator, create_image):
    rng = Random(0)
    for count in range(40, 64, 4):
        assert demo_evaluator.evaluate_image(create_image(scenes.sample_scene(rng, count)), DEMO_NOUNS).artifact


def test_vae_round_trip_preserves_count(demo_evaluator, backend):
    for style, noun in zip(DEMO_STYLES * 2, DEMO_NOUNS, strict=True):
        latent = backend.vae.encode(2 * draw_scene(style, **{noun: 11}) - 1).latents
        evaluation = demo_evaluator.evaluate_image(backend.decode_sample(latent), [noun])
        assert evaluation.counts == (11,)
        assert not evaluation.artifact


@pytest.mark.slow
@pytest.mark.parametrize(("model", "steps"), [("demo", 1), ("demo", 4), ("demo-base", 8)])
def test_model_overshoots_requested_count(demo_evaluator, loader, model, steps):
    backend = loader.load_backend(model, SamplerConfig(steps=steps), is_token_search=True)

    def evaluate_prompt(text):
        return [demo_evaluator.evaluate_image(image, ["apples"]) for image in generate_images(backend, text, 6)]

    evaluations = evaluate_prompt("a photo of 7 apples")
    assert 8 < fmean(evaluation.counts[0] for evaluation in evaluations) < 16
    assert len([evaluation for evaluation in evaluations if not evaluation.artifact]) >= 2
    assert all(evaluation.artifact for evaluation in evaluate_prompt("a photo of 24 apples"))


@pytest.mark.slow
@pytest.mark.parametrize("model", UNET_DIRECTORIES)
def test_model_follows_composition_words(loader, model):
    backend = loader.load_backend(model, is_token_search=True)

    def estimate_scenes(subject):
        return [estimate_scene(image[0]) for image in generate_images(backend, f"a cartoon of {subject}", 4)]

    def compute_mean_x(subject):
        return torch.cat([scene.centers[:, 0] for scene in estimate_scenes(subject)]).mean()

    def compute_mean_radius(subject):
        return torch.cat([scene.radii for scene in estimate_scenes(subject)]).mean()

    def compute_y_std(subject):
        return fmean(scene.centers[:, 1].std() for scene in estimate_scenes(subject))

    assert compute_mean_x("6 cats on the left") + 60 < compute_mean_x("6 cats on the right")
    assert 1.2 * compute_mean_radius("6 small cats") < compute_mean_radius("6 large cats")
    assert compute_y_std("4 cats in a row") < 0.7 * compute_y_std("4 cats far apart")
