"""The noise, the strength and the VAE passes of Count Sampler's edits."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from scripted_editor import ROW_CENTERS, draw_discs
from square_world import FixedCounterLoader, UnreliableCounter

from count_token.cli.bench.replay import ReplayBackend
from count_token.core.backends.base import InpaintOutput
from count_token.core.image_io.tensors import to_tensor
from count_token.core.pipelines.configs import CountSamplerConfig, EditConfig
from count_token.core.pipelines.count_sampler import run_count_sampler
from count_token.core.prompts.parser import parse_prompt
from count_token.core.validation import MAX_SEED

SOURCE = to_tensor(draw_discs(ROW_CENTERS))


class CellBackend(ReplayBackend):
    """A latent cell holds 8 x 8 pixels."""

    def __init__(self, seed=0):
        super().__init__(SOURCE, seed)
        self.encoded_areas = []
        self.decode_count = 0
        self.inpaint_calls = []

    def sample_latents(self, text, seed, **options):
        return torch.pixel_unshuffle(super().sample_latents(text, seed, **options), 8)

    def inpaint_image(self, text, image, **options):
        self.inpaint_calls.append(options)
        return InpaintOutput(self.decode_latent(options["latent"]), options["latent"])

    def encode_image(self, image):
        self.encoded_areas.append(image[0, 0].numel())
        return torch.pixel_unshuffle(image, 8)

    def decode_latent(self, latent):
        self.decode_count += 1
        return torch.pixel_shuffle(latent, 8)


def sample_image(backend, target_count):
    loader = FixedCounterLoader(UnreliableCounter())
    config = CountSamplerConfig(allow_rewrite=False, arrange="off")
    (result,) = run_count_sampler(backend, parse_prompt(f"{target_count} apples"), loader=loader, config=config)
    assert result.verified, result.summary
    return result


@pytest.mark.parametrize("target_count", [3, 5])
def test_edit_round_encodes_crop_and_decodes_once(target_count):
    backend = CellBackend()
    result = sample_image(backend, target_count)
    assert (backend.decode_count, len(backend.inpaint_calls)) == (2, 1)  # the baseline, and the edit
    (encoded_area,) = backend.encoded_areas
    assert encoded_area < SOURCE[0, 0].numel()
    assert torch.equal(backend.decode_latent(result.best.latent), result.best.image)
    assert ((result.best.image - SOURCE).abs() > 1e-4).float().mean() < 0.06


@settings(max_examples=2)
@given(st.integers(0, MAX_SEED))
def test_edit_noise_is_not_that_of_any_render(seed):
    backend = CellBackend(seed)
    sample_image(backend, 3)
    render_seeds = {(seed + offset) % (MAX_SEED + 1) for offset in range(-1, CountSamplerConfig.budget + 1)}
    assert backend.inpaint_calls
    assert not render_seeds & {call["seed"] for call in backend.inpaint_calls}


@pytest.mark.parametrize(
    ("target_count", "expected_strength"), [(3, 1), pytest.param(5, EditConfig.strength, marks=pytest.mark.slow)]
)
def test_inpainting_model_draws_only_holes_from_pure_noise(target_count, expected_strength):
    backend = CellBackend()
    backend.is_inpainting_model = True
    sample_image(backend, target_count)
    assert [call["strength"] for call in backend.inpaint_calls] == [expected_strength]
