"""What sets some families apart: nested latents, alpha, extra input channels, and their VAEs."""

from functools import cache

import model_families
import pytest
import torch
from fixtures import draw_scene
from node_runner import SamplerInputs, assert_tensors_match, run_node
from stub_counter import StubCounter, create_grid_boxes

from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import CounterConfig
from count_token.core.sampler_config import SamplerConfig

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
NO_STRATEGIES = {"retype": False, "edit": False, "arrange": "off"}
SLOW_FAMILIES = [pytest.param(family, marks=pytest.mark.slow) for family in ("z_image_pixel", "flux_fill")]
create_models = cache(model_families.create_models)


class RecordingCounter(StubCounter):
    def __init__(self, *counts, **options):
        super().__init__(*counts, **options)
        self.images = []

    def detect_objects(self, image, nouns):
        self.images.append(image)
        return super().detect_objects(image, nouns)


@pytest.fixture(scope="module", autouse=True)
def release_models():
    yield
    create_models.cache_clear()


def create_image(size=96):
    return torch.nn.functional.interpolate(draw_scene(apple=5), (size, size), mode="area")


def create_backend(sampler):
    """Return the backend that Fix Count makes of the inputs of `sampler`."""
    from count_token.core.backends.comfy.backend import ComfyBackend

    inputs = sampler.inputs
    return ComfyBackend.from_model(
        inputs["model"],
        sampler.vae,
        sampler.prompt.to_prompt_conditioning(),
        positive=inputs["positive"],
        negative=inputs["negative"],
        config=SamplerConfig(steps=4, cfg=3.0, sampler="euler", scheduler="simple"),
    )


def run_nested_sampler(sampler, *counts, **inputs):
    """Return the streams of Count Sampler's latent, and its summary."""
    counter = CounterConfig(exemplar_counter=StubCounter(*counts))
    result = run_node(
        "CountSampler", **sampler.inputs | inputs, prompt=sampler.prompt, vae=sampler.vae, counter=counter
    )
    (latent,) = result["latent"]
    assert_tensors_match(result["images"][0], sampler.comfy_nodes.VAEDecode().decode(sampler.vae, latent)[0])
    assert result["verified"] == [True], result["verdict"]
    return latent["samples"].unbind(), result["verdict"][0]


@pytest.mark.parametrize("is_p_h3", [False, True])
def test_nested_latent_matches_ksampler_when_count_is_correct(is_p_h3):
    from comfy_extras.nodes_minimax_h3 import PH3ImageConditioning

    sampler = SamplerInputs(create_models("minimax_h3"))
    if is_p_h3:
        sampler.inputs["latent_image"] = PH3ImageConditioning.execute(sampler.clip, "", 96, 64)[1]
    streams, _ = run_nested_sampler(sampler, 5)
    assert len(streams) == 2
    for stream, expected in zip(streams, sampler.run_ksampler().unbind(), strict=True):
        assert_tensors_match(stream, expected)


def test_nested_latent_is_corrected_by_every_strategy():
    sampler = SamplerInputs(create_models("minimax_h3"))
    baseline, baseline_audio = sampler.run_ksampler().unbind()

    def run_strategy(strategy, baseline_count, **inputs):
        (image_stream, audio), summary = run_nested_sampler(sampler, baseline_count, 5, **NO_STRATEGIES | inputs)
        assert f"Strategies used: {strategy}." in summary
        assert "Renders: 1," not in summary
        assert_tensors_match(audio, baseline_audio)
        return image_stream

    rewritten = sampler.run_ksampler(positive=sampler.encode_positive("a photo of 2 apples")).unbind()[0]
    assert_tensors_match(run_strategy("retype", 11, retype=True), rewritten)
    assert_tensors_match(run_strategy("seed", 11, new_seeds=True), sampler.run_ksampler(seed=4).unbind()[0])
    assert 0.4 < (run_strategy("edit", 6, edit=True) == baseline).float().mean() < 1
    assert not torch.equal(run_strategy("arrange", 3, arrange="on", budget=8), baseline)


@pytest.mark.parametrize("family", ["minimax_h3", "qwen_image_21", *SLOW_FAMILIES])
def test_edit_nodes_resample_on_family(family):
    sampler = SamplerInputs(create_models(family))
    inputs = {"model": sampler.inputs["model"], "vae": sampler.vae, "prompt": sampler.prompt}
    inputs |= {"steps": 2, "resolution": 64}
    images = create_image().movedim(1, -1)
    counter = CounterConfig(exemplar_counter=StubCounter(6, 5))
    fixed = run_node("FixCount", images=images, erase_numbers="6", counter=counter, **inputs).join_batches()
    assert fixed["verified"] == [True]
    assert "Renders: 1," in fixed["verdict"][0]
    assert torch.equal(fixed["images"][fixed["mask"] == 0], images[fixed["mask"] == 0])
    counter = CounterConfig(exemplar_counter=StubCounter(1, 5))
    arranged = run_node("ArrangeCount", width=96, height=64, counter=counter, **inputs)
    assert arranged["image"].shape == (1, 64, 96, 3)
    assert arranged["verified"]


def test_arrange_count_rejects_prompt_without_clip():
    model, _, vae = create_models("minimax_h3")
    prompt = run_node("CountPrompt", text="5 apples")["prompt"]
    with pytest.raises(InvalidInputError, match="Take `prompt` from Count Token Inject"):
        run_node("ArrangeCount", model=model, vae=vae, prompt=prompt)


def test_fix_count_resamples_with_count_prompt_only_if_positive_is_connected():
    sampler = SamplerInputs(create_models("minimax_h3"))
    inputs = {"images": create_image().movedim(1, -1), "model": sampler.inputs["model"], "vae": sampler.vae}
    inputs |= {"prompt": run_node("CountPrompt", text="5 apples")["prompt"], "steps": 2, "resolution": 64}
    with pytest.raises(InvalidInputError, match="needs `positive` too"):
        run_node("FixCount", **inputs)
    inputs |= {"positive": sampler.inputs["positive"], "counter": CounterConfig(exemplar_counter=StubCounter(6, 5))}
    assert "Renders: 1," in run_node("FixCount", **inputs, erase_numbers="6")["verdict"][0]


def test_sampler_rejects_video_and_layers():
    from comfy_extras.nodes_minimax_h3 import EmptyMiniMaxH3LatentAV
    from comfy_extras.nodes_qwen import EmptyQwenImageLayeredLatentImage

    video = EmptyMiniMaxH3LatentAV.execute(64, 64, 22)[0]
    with pytest.raises(InvalidInputError, match="a video of 7 latent frames"):
        SamplerInputs(create_models("minimax_h3"), latent_image=video).run_count_sampler(5)
    layers = EmptyQwenImageLayeredLatentImage.execute(64, 64, 3)[0]
    with pytest.raises(InvalidInputError, match="holds 4 layers"):
        SamplerInputs(create_models("qwen_image"), latent_image=layers).run_count_sampler(5)


@pytest.mark.parametrize(
    ("family", "vae_family", "cause"),
    [
        ("minimax_h3", "qwen_image_21", "64 latent channels, not 24"),
        ("flux_fill", "qwen_image", "3 latent dimensions, not 2"),
        ("qwen_image", "flux_fill", "2 latent dimensions, not 3"),
    ],
)
def test_sampler_names_wrong_vae(family, vae_family, cause):
    with pytest.raises(InvalidInputError, match=f"another model family.+{cause}"):
        SamplerInputs((*create_models(family)[:2], create_models(vae_family)[2])).run_count_sampler(5)


def test_counter_sees_rgba_render_over_white():
    counter = RecordingCounter(5)
    sampler = SamplerInputs(create_models("qwen_image_21"))
    images = sampler.run_count_sampler(counter=CounterConfig(exemplar_counter=counter))["images"]
    colors, alpha = images.split([3, 1], dim=-1)
    assert alpha.mean() < 0.9
    assert_tensors_match(counter.images[0].movedim(1, -1), alpha * colors + 1 - alpha)


def test_tiny_rgba_autoencoder_as_vae_gives_intermediate_checks():
    import comfy.sd
    from comfy.taesd.taesd import TAESD

    network = model_families.randomize_weights(TAESD(latent_channels=64))
    network.vae_scale.data.fill_(1)
    network.vae_shift.data.zero_()
    network.taesd_decoder[-2].bias.data = torch.linspace(0.2, 0.8, 16)
    vae = comfy.sd.VAE(network.state_dict(), dtype=torch.float32)
    counter = RecordingCounter(11, 5, detection_count=5)
    sampler = SamplerInputs((*create_models("qwen_image_21")[:2], vae), size=64)
    sampler.run_count_sampler(counter=CounterConfig(exemplar_counter=counter), edit=False)
    assert [image.shape for image in counter.images] == [(1, 3, 64, 64)] * 4  # two renders and two estimates


@pytest.fixture
def transparent_sampler():
    """Inputs that render six squares on transparent blue. The VAE is lossless: a cell holds 4 x 4 RGBA pixels."""
    model, clip, vae = create_models("qwen_image_21")
    model = model.clone()
    latent_format = type(model.model.latent_format)()
    latent_format.spacial_downscale_ratio = 4
    model.add_object_patch("latent_format", latent_format)
    vae = vae.clone()
    vae.upscale_ratio = 4
    vae.decode = lambda latent: torch.pixel_shuffle(latent, 4).movedim(1, -1).clamp(0, 1)
    vae.encode = lambda image: torch.pixel_unshuffle(vae.vae_encode_crop_pixels(image).movedim(-1, 1), 4)
    image = torch.tensor([0.0, 0, 1, 0]).repeat(1, 96, 96, 1)
    for x0, y0, x1, y1 in create_grid_boxes(6, (96, 96)).round().long():
        image[0, y0:y1, x0:x1] = torch.tensor([0.8, 0.1, 0.1, 1])
    estimate = latent_format.process_in(vae.encode(image))
    model.set_model_sampler_post_cfg_function(lambda _: estimate)
    yield SamplerInputs((model, clip, vae), latent_image={"samples": torch.zeros_like(estimate)}), image
    model.unpatch_model()


def test_sampler_erases_object_from_alpha(transparent_sampler):
    sampler, image = transparent_sampler
    counter = RecordingCounter(6, 5)
    result = sampler.run_count_sampler(counter=CounterConfig(exemplar_counter=counter))
    assert "Strategies used: edit." in result["summary"]
    colors, alpha = result["images"].split([3, 1], dim=-1)
    boxes = create_grid_boxes(6, (96, 96)).round().long()
    assert sorted(round(float(alpha[0, y0:y1, x0:x1].mean())) for x0, y0, x1, y1 in boxes) == [0, 1, 1, 1, 1, 1]
    assert alpha[image[..., 3] == 0].max() < 0.01
    assert_tensors_match(counter.images[-1].movedim(1, -1), alpha * colors + 1 - alpha)


def test_sampler_does_not_arrange_transparent_image_automatically(transparent_sampler):
    summary = transparent_sampler[0].run_count_sampler(12, retype=False, edit=False)["summary"]
    assert "Renders: 1," in summary
    assert "setting arrange to on" in summary


@pytest.mark.parametrize("family", ["flux_fill", pytest.param("sd15_inpaint", marks=pytest.mark.slow)])
def test_fill_model_gets_context_of_inpaint_model_conditioning(comfy_nodes, family):
    sampler = SamplerInputs(create_models(family), sampler_name="euler")
    inputs = sampler.inputs
    image = create_image()
    mask = torch.zeros(96, 96)
    mask[20:52, 30:70] = 1

    def apply_context(image):
        node = comfy_nodes.InpaintModelConditioning()
        outputs = node.encode(inputs["positive"], inputs["negative"], image.movedim(1, -1), sampler.vae, mask)
        inputs["positive"], inputs["negative"], inputs["latent_image"] = outputs

    apply_context(1 - image)  # the user's, for another image
    backend = create_backend(sampler)
    assert backend.can_crop
    latent = backend.inpaint_image(sampler.prompt.prompt.text, image, strength=1, seed=3, mask=mask).latent
    apply_context(image)
    assert_tensors_match(latent, sampler.run_ksampler())


def test_control_model_keeps_control_image_only_for_edits():
    from comfy_extras.nodes_ip2p import InstructPixToPixConditioning

    sampler = SamplerInputs(create_models("flux_canny"), sampler_name="euler")
    inputs = sampler.inputs
    image = create_image()
    with pytest.raises(InvalidInputError, match="requires a control image"):
        create_backend(sampler)

    def apply_control(control):
        outputs = InstructPixToPixConditioning.execute(inputs["positive"], inputs["negative"], control, sampler.vae)
        inputs["positive"], inputs["negative"], inputs["latent_image"] = outputs.args

    apply_control(image.movedim(1, -1))
    assert_tensors_match(sampler.run_count_sampler(5)["samples"], baseline := sampler.run_ksampler())
    assert "Strategies used: edit." in sampler.run_count_sampler(6, 5)["summary"]
    backend = create_backend(sampler)
    assert not backend.can_crop
    options = {"text": sampler.prompt.prompt.text, "image": image, "strength": 1, "seed": 3}
    assert_tensors_match(backend.inpaint_image(**options, mask=torch.ones(96, 96)).latent, baseline)
    apply_control(torch.zeros_like(image).movedim(1, -1))
    assert_tensors_match(backend.inpaint_image(**options).latent, sampler.run_ksampler())


def test_lora_that_widens_flux_input_requires_control_image():
    from count_token.core.backends.comfy.concat_inputs import ConcatInput, get_concat_input

    model = model_families.create_model(
        type(create_models("flux_canny")[0].model.model_config), model_families.FLUX_CONFIG
    )
    assert get_concat_input(model) is None
    model.add_patches({"diffusion_model.img_in.weight": ("diff", (torch.zeros(64, 128), {"pad_weight": True}))})
    assert get_concat_input(model) is ConcatInput.CONTROL_IMAGE
