"""A model's default size, steps and cfg, and the limits on sampling."""

from pathlib import Path
from unittest.mock import Mock

import pytest
from fixtures import draw_scene

from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.model_loader import ModelLoader
from count_token.core.sampler_config import SamplerConfig


@pytest.mark.parametrize(
    ("model_name", "steps", "options", "expected"),
    [
        ("sd_xl_base_1.0.safetensors", 0, {}, (1024, 20, 5)),
        ("juggernautXL_v9.safetensors", 0, {}, (1024, 20, 5)),
        ("juggernautXL_v9.safetensors", 4, {}, (1024, 4, 1)),
        ("v1-5-pruned.safetensors", 0, {"native_resolution": 512}, (512, 20, 5)),
        ("sdxl-turbo", 0, {}, (512, 1, 1)),
        ("sd_xl_turbo_1.0_fp16.safetensors", 12, {}, (512, 12, 1)),
        ("sdxl_lightning_2step.safetensors", 0, {}, (1024, 2, 1)),
        ("malcolm_style.safetensors", 0, {}, (1024, 20, 5)),
        ("z_image_turbo_bf16.safetensors", 0, {"family": "ZImage"}, (1024, 8, 1)),
        ("z_image_bf16.safetensors", 0, {"family": "ZImage"}, (1024, 20, 4)),
        ("flux1-dev.safetensors", 0, {"family": "Flux"}, (1024, 20, 1)),
        ("demo-base", 20, {}, (256, 20, 1)),
        ("model.safetensors", 0, {"is_token_search": True}, (512, 1, 1)),
        ("stable-diffusion-xl-base-1.0", 0, {"is_token_search": True}, (1024, 20, 5)),
    ],
)
def test_defaults_follow_name_and_family(model_name, steps, options, expected):
    config = SamplerConfig(steps=steps).resolve_defaults(model_name, **{"native_resolution": 1024} | options)
    assert (config.width, config.steps, config.cfg) == expected
    assert config.height == config.width


def test_size_stays_unresolved_when_native_resolution_is_unknown():
    config = SamplerConfig().resolve_defaults("v1-5-pruned.safetensors")
    assert (config.width, config.steps, config.cfg) == (0, 20, 5)
    assert config.resolve_defaults("v1-5-pruned.safetensors", native_resolution=512).latent_shape == (1, 4, 64, 64)


@pytest.mark.parametrize(
    ("fields", "expected_message"),
    [
        ({"sigmas": tuple(range(9, -1, -1))}, "from 1 to 8, not 9"),
        ({"sigmas": (14.6, 2.0)}, "end at 0"),
        ({"sigmas": (2.0, 14.6, 0.0)}, "fall at every step"),
        ({"sigmas": (float("nan"), 0.0)}, "fall at every step"),
        ({"sampler": "dpmpp_2m"}, "Choose one of euler_ancestral, euler, lcm"),
        ({"steps": 9}, "from 1 to 8, not 9"),
        ({"cfg": 5.0}, "cfg must be 1, not 5"),
    ],
)
def test_token_validation_rejects_unsupported_settings(fields, expected_message):
    with pytest.raises(InvalidInputError, match=expected_message):
        SamplerConfig(**fields).validate_for_tokens()


@pytest.mark.parametrize(
    "command", ["generate 7_apples --method sampler", "generate 7_apples --method arrange", "fix x.png", "bench fix"]
)
@pytest.mark.parametrize(("model", "expected"), [("a/sd_xl_base_1.0.safetensors", (20, 5)), ("a/sdxl-turbo", (1, 1))])
def test_commands_use_same_defaults(cli, monkeypatch, command, model, expected):
    def report_defaults(_loader, model, sampler_config, *, is_token_search=False, **_):
        config = sampler_config.resolve_defaults(Path(model).name, is_token_search=is_token_search)
        raise InvalidInputError(f"steps and cfg: {(config.steps, round(config.cfg))}")

    monkeypatch.setattr(ModelLoader, "load_backend", report_defaults)
    monkeypatch.setattr(ModelLoader, "load_counter", Mock())
    monkeypatch.setattr("count_token.cli.bench.harness.BenchmarkContext.evaluator", Mock())
    to_pil(draw_scene(apple=3)).save("x.png")
    arguments = [argument.replace("_", " ") for argument in command.split()]
    if command.startswith("fix"):
        arguments += ["--noun", "2 apples"]
    _, _, stderr = cli(*arguments, "--model", model, "--detector", "demo")
    assert f"steps and cfg: {expected}" in stderr


@pytest.mark.parametrize(
    ("arguments", "expected_message"),
    [
        ("--steps 999", "steps must be"),
        ("--steps 20", 'use the method "sampler"'),
        ("--model sd_xl_base_1.0.safetensors", 'use the method "sampler"'),
        ("--width 4096", "width must be"),
        ("--threshold 2", "threshold must be"),
        ("--method sampler --budget 101", "budget must be"),
        ("--method arrange --budget 1", "must be from 2"),
    ],
)
def test_dry_run_enforces_limits(cli, arguments, expected_message):
    exit_status, _, stderr = cli("generate", "7 apples", "--dry-run", *arguments.split())
    assert exit_status == 2
    assert expected_message in stderr


@pytest.mark.parametrize("budget", [2, 3])
def test_arrange_stays_within_budget(cli, budget):
    options = ["--method", "arrange", "--model", "demo-base", "--budget", budget, "--json"]
    _, output, _ = cli("generate", "a cartoon of 4 cups", *options)
    assert (output["count"], output["passes"]) == (4, budget)
