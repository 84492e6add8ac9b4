"""Count Sampler against the built-in samplers, on a small model of each family."""

import re
from pathlib import Path

import pytest
import torch
from comfy_server import create_node
from dummy_checkpoints import write_preview_decoders
from fixtures import draw_scene
from model_families import create_models
from node_runner import SamplerInputs, assert_tensors_match, load_demo_models, run_node
from stub_counter import StubCounter

from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.model_loader import CounterConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
NO_STRATEGIES = {"retype": False, "edit": False, "arrange": "off", "budget": 2}
FAMILIES = ["sdxl", "sd15", "flux", "flux_fp8", "z_image"]
FAMILIES += [pytest.param(family, marks=pytest.mark.slow) for family in ("flux_fill", "z_image_pixel")]
FAMILIES_WITHOUT_DECODER_FILE = ["qwen_image", "qwen_image_21", "minimax_h3_image"]
LOADER_OUTPUT_SLOTS = {  # of the probe node SmallModels
    "CheckpointLoaderSimple": 0,
    "UNETLoader": 0,
    "CLIPLoader": 1,
    "VAELoader": 2,
    "ControlNetLoader": 3,
}


def create_control_hints(count):
    return torch.rand(count, 96, 96, 3, generator=torch.Generator().manual_seed(0))


@pytest.fixture(scope="module", autouse=True)
def preview_decoders(comfy_nodes):
    write_preview_decoders(Path(comfy_nodes.folder_paths.models_dir))


@pytest.fixture
def base_models(inference_mode):
    return load_demo_models("demo-base")


class FamilyCase:
    """One family's sampler inputs, and KSampler's latent for them."""

    def __init__(self, family):
        self.family = family
        self.sampler = SamplerInputs(create_models(family))
        if family == "sdxl":
            uncontrolled_latent = self.sampler.run_ksampler()
            self.sampler.apply_controlnet(create_control_hints(1))
        if family == "flux":
            self.sampler.inputs["positive"][0][1]["guidance"] = 2.0
        self.baseline = self.sampler.run_ksampler()
        if family == "sdxl":
            assert not torch.allclose(uncontrolled_latent, self.baseline, atol=1e-3)

    def run_count_sampler(self, counter, **inputs):
        """Run Count Sampler, and check that it preserves the global RNG state."""
        rng_state = torch.get_rng_state()
        result = self.sampler.run_count_sampler(counter=CounterConfig(exemplar_counter=counter), **inputs)
        assert torch.equal(rng_state, torch.get_rng_state())
        return result

    def run_strategy(self, strategy, baseline_count, **inputs):
        """Run Count Sampler with only the strategy that `inputs` enable, and check that it gave the result."""
        result = self.run_count_sampler(StubCounter(baseline_count, 5), **NO_STRATEGIES | inputs)
        assert result["verified"] == [True], result["summary"]
        assert f"Strategies used: {strategy}." in result["summary"]
        assert "Renders: 1," not in result["summary"]
        assert not torch.equal(result["samples"], self.baseline)
        return result


@pytest.fixture(scope="module", params=FAMILIES + FAMILIES_WITHOUT_DECODER_FILE)
def family_case(request, comfy_nodes):
    with torch.inference_mode():
        case = FamilyCase(request.param)
    yield case
    with torch.inference_mode():
        assert torch.equal(case.sampler.run_ksampler(), case.baseline), "Count Sampler modified its inputs"


def test_sampler_matches_ksampler_when_count_is_correct(family_case):
    counter = StubCounter(5, detection_count=5)
    result = family_case.run_count_sampler(counter)
    assert counter.detect_call_count == 1
    assert_tensors_match(result["samples"], family_case.baseline)
    assert result["verified"] == [True]
    assert "No strategy" in result["summary"]
    assert "Renders: 1," in result["summary"]


def test_rewrite_strategy_matches_ksampler_on_rewritten_prompt(family_case):
    result = family_case.run_strategy("retype", baseline_count=11, retype=True)
    positive = family_case.sampler.encode_positive("a photo of 2 apples")
    assert_tensors_match(result["samples"], family_case.sampler.run_ksampler(positive=positive))


def test_seed_strategy_matches_ksampler_on_next_seed(family_case):
    result = family_case.run_strategy("seed", baseline_count=11, new_seeds=True)
    assert_tensors_match(result["samples"], family_case.sampler.run_ksampler(seed=4))


@pytest.mark.parametrize("baseline_count", [6, 4])
def test_edit_strategy_keeps_latent_outside_edit(family_case, baseline_count, monkeypatch):
    # StubCounter's boxes are in a grid, and not where a copy is pasted.
    monkeypatch.setattr("count_token.core.pipelines.edit_checks.check_copies", lambda changes, before, after: after)
    result = family_case.run_strategy("edit", baseline_count, edit=True)
    assert (result["samples"] == family_case.baseline).float().mean() > 0.4


def test_arrange_strategy_resamples_on_new_background(family_case):
    result = family_case.run_strategy("arrange", baseline_count=3, arrange="on", budget=8)
    assert float(re.search(r"Renders: ([\d.]+),", result["summary"])[1]) > 2


def test_rewrite_is_checked_early_when_family_has_preview_decoder(family_case):
    counter = StubCounter(11, 5, detection_count=5)
    family_case.run_count_sampler(counter, edit=False)
    assert (counter.detect_call_count > 2) == (family_case.family not in FAMILIES_WITHOUT_DECODER_FILE)


@pytest.mark.parametrize("sampler_name", ["dpmpp_2m", "dpmpp_sde", "euler_cfg_pp", "heun", "uni_pc", "ddim", "lcm"])
def test_intermediate_checks_do_not_change_latent(base_models, sampler_name):
    sampler = SamplerInputs(base_models, sampler_name=sampler_name, steps=8)
    counter = StubCounter(11, 5, detection_count=5)
    result = sampler.run_count_sampler(counter=CounterConfig(exemplar_counter=counter))
    expected = sampler.run_ksampler(positive=sampler.encode_positive("a photo of 2 apples"))
    assert_tensors_match(result["samples"], expected)
    assert counter.detect_call_count > 3


def test_aborted_rewrite_cleans_up_controlnet():
    sampler = SamplerInputs(create_models("sdxl"), steps=10).apply_controlnet(create_control_hints(1))
    baseline = sampler.run_ksampler()
    counter_config = CounterConfig(exemplar_counter=StubCounter(12, detection_count=12))
    result = sampler.run_count_sampler(counter=counter_config, budget=3, edit=False)
    assert "plain (12) → retype 2 (about 12, aborted early)" in result["summary"]
    assert result["verified"] == [False]
    assert result["name"] == ["5_apples_unverified"]
    assert_tensors_match(result["samples"], baseline)
    assert sampler.inputs["positive"][0][1]["control"].cond_hint is None
    assert torch.equal(sampler.run_ksampler(), baseline)


def test_sampler_corrects_batch_images_independently():
    sampler = SamplerInputs(create_models("sdxl"), batch_size=3, sampler_name="euler")
    sampler.apply_controlnet(create_control_hints(3))
    result = sampler.run_count_sampler(5, 11, 11, 5, 12, budget=2, edit=False)
    assert result["count"] == [5, 5, 11]
    assert result["verified"] == [True, True, False]
    assert_tensors_match(result["samples"][[0, 2]], sampler.run_ksampler()[[0, 2]])
    rewritten_latents = sampler.run_ksampler(positive=sampler.encode_positive("a photo of 2 apples"))
    assert_tensors_match(result["samples"][1], rewritten_latents[1])


def test_img2img_keeps_source_outside_noise_mask(comfy_nodes, base_models):
    sampler = SamplerInputs(base_models, denoise=0.5)
    left_half_mask = (torch.arange(96) < 48).float().expand(1, 96, 96)
    (source,) = comfy_nodes.SetLatentNoiseMask().set_mask(
        {"samples": sampler.run_ksampler(denoise=1.0)}, left_half_mask
    )
    sampler.inputs["latent_image"] = source
    assert_tensors_match(sampler.run_count_sampler(5)["samples"], sampler.run_ksampler())
    edited = sampler.run_count_sampler(6, 5)
    assert "Strategies used: edit." in edited["summary"]
    assert "noise_mask" in edited["latent"]
    assert_tensors_match(edited["samples"][..., 7:], source["samples"][..., 7:])
    summary = sampler.run_count_sampler(12, edit=False, new_seeds=True)["summary"]
    assert "Renders: 1," in summary
    assert "setting arrange to on" in summary


def test_sampler_skips_rewrite_when_positive_has_other_text(base_models):
    sampler = SamplerInputs(base_models)
    sampler.inputs["positive"] = sampler.encode_positive("a cartoon of 5 large apples")
    summary = sampler.run_count_sampler(12, edit=False, arrange="off")["summary"]
    assert "Renders: 1," in summary
    assert "cannot be rewritten" in summary


def test_qwen_controlnet_patch_applies_only_to_full_renders():
    from comfy_extras import nodes_model_patch

    class DiffSynthCnetPatch:
        call_count = 0

        def __call__(self, inputs):
            DiffSynthCnetPatch.call_count += 1
            return inputs

    assert hasattr(nodes_model_patch, DiffSynthCnetPatch.__name__)
    sampler = SamplerInputs(create_models("qwen_image"))
    sampler.inputs["model"].set_model_double_block_patch(DiffSynthCnetPatch())
    sampler.run_ksampler()
    calls_per_render = DiffSynthCnetPatch.call_count
    assert "Strategies used: edit." in sampler.run_count_sampler(6, 5)["summary"]
    assert DiffSynthCnetPatch.call_count == 2 * calls_per_render > 0
    assert "setting arrange to on" in sampler.run_count_sampler(12, retype=False, edit=False)["summary"]


@pytest.fixture(params=[4, 8])
def advanced_inputs(request, comfy_nodes, base_models):
    """The inputs of SamplerCustomAdvanced at 4 or 8 steps, and those that Count Sampler (Advanced) adds."""
    import comfy.samplers
    from comfy_extras.nodes_custom_sampler import Guider_Basic

    from count_token.nodes.io_types import SeededNoise

    model, clip, vae = base_models
    prompt, positive = run_node("CountTokenInject", clip=clip, text="a photo of 7 apples")
    guider = Guider_Basic(model)
    guider.set_conds(positive)
    sampler_inputs = {
        "noise": SeededNoise(0),
        "guider": guider,
        "sampler": comfy.samplers.sampler_object("euler"),
        "sigmas": comfy.samplers.calculate_sigmas(
            model.get_model_object("model_sampling"), "sgm_uniform", request.param
        ),
        "latent_image": comfy_nodes.EmptyLatentImage().generate(256, 256)[0],
    }
    return sampler_inputs, {"prompt": prompt, "vae": vae}


def test_advanced_sampler_reaches_target_count_with_custom_sigmas(advanced_inputs, demo_evaluator):
    from comfy_extras.nodes_custom_sampler import SamplerCustomAdvanced

    sampler_inputs, count_inputs = advanced_inputs
    result = run_node("CountSamplerAdvanced", **sampler_inputs, **count_inputs)
    assert result["verified"] == [True]
    image = count_inputs["vae"].decode(result["latent"][0]["samples"]).movedim(-1, 1)
    assert demo_evaluator.evaluate_image(image, ["apples"]).counts == (7,)

    counter_config = CounterConfig(exemplar_counter=StubCounter(7))
    (baseline,) = run_node("CountSamplerAdvanced", **sampler_inputs, **count_inputs, counter=counter_config)["latent"]
    assert_tensors_match(baseline["samples"], SamplerCustomAdvanced.execute(**sampler_inputs)[0]["samples"])
    with pytest.raises(InvalidInputError, match="must end at 0"):
        run_node("CountSamplerAdvanced", **sampler_inputs | {"sigmas": sampler_inputs["sigmas"][:-2]}, **count_inputs)


@pytest.mark.parametrize(("model", "steps", "cfg"), [("demo-base", 8, 3.0), ("demo", 1, 1.0)])
def test_sampler_removes_noun_when_target_count_is_zero(demo_evaluator, model, steps, cfg):
    sampler = SamplerInputs(load_demo_models(model), "a photo of 3 cats and no dogs", size=256, steps=steps, cfg=cfg)
    sampler.inputs["negative"] = sampler.encode_positive("")
    baseline_image = sampler.vae.decode(sampler.run_ksampler()).movedim(-1, 1)
    assert demo_evaluator.evaluate_image(baseline_image, ["dogs"]).counts[0] > 0
    result = sampler.run_count_sampler()
    assert result["verified"] == [True]
    assert demo_evaluator.evaluate_image(result["images"].movedim(-1, 1), ["cats", "dogs"]).counts == (3, 0)


def test_search_suggests_count_sampler_when_model_is_unsuitable(base_models):
    def run_exact_search(models, **inputs):
        model, clip, vae = models
        prompt = run_node("CountTokenInject", clip=clip, text="7 apples")["prompt"]
        return run_node("IterativeOptimizeLoop", model=model, vae=vae, prompt=prompt, budget=5, **inputs)

    with pytest.raises(InvalidInputError, match="Count Sampler"):
        run_exact_search(create_models("flux"))
    with pytest.raises(InvalidInputError, match="Count Sampler"):
        run_exact_search(base_models, sigmas=torch.arange(20.0, -1, -1))
    summary = run_exact_search(base_models, steps=1).ui["text"][0]
    assert "blurred, so the model needs more steps. Count Sampler" in summary


def test_sampler_rejects_invalid_input(base_models):
    for inputs, message in (
        ({"denoise": 0.0}, "no step"),
        ({"budget": 0.5}, "budget must be"),
        ({"steps": 201}, "steps must be"),
        ({"arrange": "yes"}, "auto, on, off"),
        ({"latent_image": {"samples": torch.zeros(1, 4, 3, 8, 8)}}, "video"),
    ):
        with pytest.raises(InvalidInputError, match=message):
            SamplerInputs(base_models).run_count_sampler(**inputs)
    with pytest.raises(InvalidInputError, match="cannot draw"):
        SamplerInputs(base_models, "3 zebras").run_count_sampler()
    with pytest.raises(InvalidInputError, match="another model family"):
        SamplerInputs((*base_models[:2], create_models("flux")[2])).run_count_sampler()


def replace_model_loaders(graph, family):
    """Return `graph` with the small models of `family` instead of its loader nodes."""
    first_slots = {
        node_id: LOADER_OUTPUT_SLOTS[node["class_type"]]
        for node_id, node in graph.items()
        if node["class_type"] in LOADER_OUTPUT_SLOTS
    }
    graph = {node_id: node for node_id, node in graph.items() if node_id not in first_slots}
    for node in graph.values():
        for name, link in node["inputs"].items():
            if isinstance(link, list) and link[0] in first_slots:
                node["inputs"][name] = ["small", first_slots[link[0]] + link[1]]
    return graph | {"small": create_node("SmallModels", family=family)}


@pytest.mark.parametrize(
    ("workflow", "family"),
    [
        ("bbc4f20/sampler_controlnet", "sdxl"),
        ("bbc4f20/sampler_hires", "sdxl"),
        ("bbc4f20/sampler_flux", "flux"),
    ],
)
def test_sampler_workflow_runs_on_small_model(server, workflow, family):
    write_preview_decoders(server.base_directory / "models")
    (server.base_directory / "input").mkdir(exist_ok=True)
    to_pil(draw_scene(apple=7)).save(server.base_directory / "input" / "example.png")
    latent_size = {"width": 128, "height": 128}
    count_inputs = {"budget": 2, "counter": ["demo", 3]}
    graph = server.load_workflow(
        workflow,
        EmptyLatentImage=latent_size,
        EmptySD3LatentImage=latent_size,
        BasicScheduler={"steps": 4},
        CountSampler=count_inputs | {"steps": 4},
        CountSamplerAdvanced=count_inputs,
    )
    run = server.run_successfully(replace_model_loaders(graph, family) | {"demo": create_node("LoadCountDemo")})
    assert run.outputs["SaveImage"]["images"][0]["filename"].startswith("7_apples")


def test_sampler_succeeds_when_rerun_after_cancellation(server):
    graph = server.load_workflow("no_download_count_sampler", CountSampler={"steps": 10})
    assert server.run_graph(graph, cancel_at_text='Sampling "').status == "interrupted"
    assert server.run_graph(graph).outputs["CountSampler"]["status"] == ["verified"]
