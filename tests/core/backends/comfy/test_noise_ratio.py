"""`strength` gives every family the same ratio of noise to signal."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from count_token.core.backends.base import get_noise_ratio
from count_token.core.backends.diffusers_backend import DiffusersBackend
from count_token.core.backends.diffusers_loader import load_pipeline
from count_token.core.pipelines.configs import MAX_STRENGTH
from count_token.core.sampler_config import SamplerConfig

STRENGTHS = st.floats(0.05, MAX_STRENGTH)
MODEL_TYPES = "EPS", "V_PREDICTION", "V_PREDICTION_EDM", "EDM", "FLOW", "FLUX", "FLOW_COSMOS", "FLOW_AV"


@pytest.fixture(scope="module")
def model_samplings(comfy_nodes):
    """Each family's `sampling_settings`, such as its shift, with each way of adding noise to an image."""
    from comfy import model_base, supported_models

    from count_token.core.backends.comfy.families import REFUSAL_CAUSES

    configs = [config for config in supported_models.models if config.__name__ not in REFUSAL_CAUSES]
    configs_by_settings = {str(config.sampling_settings): config for config in configs}
    return [(model_base.ModelType[name], config) for name in MODEL_TYPES for config in configs_by_settings.values()]


@pytest.mark.comfyui
@settings(max_examples=100)
@given(STRENGTHS, st.data())
def test_start_sigma_gives_same_noise_ratio_on_every_family(model_samplings, strength, data):
    from comfy import model_base, model_sampling

    from count_token.core.backends.comfy.families import get_start_sigma

    model_type, config = data.draw(st.sampled_from(model_samplings))
    sampling = model_base.model_sampling(config, model_type)
    sigma = torch.tensor(get_start_sigma(sampling, strength))
    noise = sampling.noise_scaling(sigma, torch.ones(1) / getattr(sampling, "noise_scale", 1), torch.zeros(1))
    signal = sampling.noise_scaling(sigma, torch.zeros(1), torch.ones(1) * getattr(sampling, "sigma_data", 1))
    stable_diffusion_sigma = model_sampling.ModelSamplingDiscrete().percent_to_sigma(1 - strength)
    assert float(noise / signal) == pytest.approx(stable_diffusion_sigma, rel=0.01)


@pytest.fixture(scope="module")
def pipeline():
    return load_pipeline("demo-base", torch.float32)


@settings(max_examples=10)
@given(STRENGTHS, st.sampled_from(["scaled_linear", "linear", "squaredcos_cap_v2"]))
def test_diffusers_backend_starts_at_noise_ratio_on_any_schedule(pipeline, strength, beta_schedule):
    pipeline.scheduler = pipeline.scheduler.from_config(pipeline.scheduler.config, beta_schedule=beta_schedule)
    first_sigma = DiffusersBackend(pipeline, SamplerConfig(steps=8))._get_inpaint_sigmas(strength)[0]
    assert first_sigma == pytest.approx(get_noise_ratio(strength), rel=0.01)
    if beta_schedule == "scaled_linear":
        alpha = pipeline.scheduler.alphas_cumprod[round(999 * strength)]
        assert first_sigma == float(((1 - alpha) / alpha).sqrt())
