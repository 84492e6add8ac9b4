"""Runs this extension's nodes and ComfyUI's built-in nodes in the test process. Needs the `comfy_nodes` fixture."""

import asyncio
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from dataclasses import dataclass
from functools import cache

import torch

import count_token


@dataclass
class NodeResult:
    outputs: dict  # by output name, in socket order
    ui: dict

    def __getitem__(self, key):
        """Return an output by its name or its socket index."""
        return self.outputs[key] if isinstance(key, str) else list(self.outputs.values())[key]

    def join_batches(self):
        """Return the outputs by name, with the list items of `images`, `mask` and `latent` joined into batches."""
        outputs = self.outputs | {key: torch.cat(self[key]) for key in ("images", "mask") if key in self.outputs}
        if latents := outputs.get("latent"):
            outputs["latent"] = latents[0] | {"samples": torch.cat([latent["samples"] for latent in latents])}
        return outputs


@cache
def get_node_classes():
    """Load the extension as ComfyUI does, and return its node classes by node id."""

    async def load_extension():
        extension = await count_token.comfy_entrypoint()
        await extension.on_load()
        return await extension.get_node_list()

    with ThreadPoolExecutor() as executor:  # Playwright may have an event loop running in this thread
        node_classes = executor.submit(asyncio.run, load_extension()).result()
    return {node_class.GET_SCHEMA().node_id: node_class for node_class in node_classes}


def run_node(node_id, *, hidden=None, **inputs):
    """Execute a node of this extension once. An omitted required widget gets its default value.

    Args:
        hidden: Hidden inputs by `io.Hidden` member name, such as "prompt" and "extra_pnginfo".
    """
    from comfy_api.latest import io

    node_class = get_node_classes()[node_id]
    for socket in node_class.define_schema().inputs:
        if socket.optional or socket.id in inputs or not isinstance(socket, io.WidgetInput):
            continue
        default = socket.options[0] if socket.default is None else socket.default
        inputs[socket.id] = [default] if node_class.INPUT_IS_LIST else default
    hidden_inputs = {io.Hidden[name]: value for name, value in (hidden or {}).items()}
    output = node_class.PREPARE_CLASS_CLONE({"hidden_inputs": hidden_inputs}).EXECUTE_NORMALIZED(**inputs)
    ui = output.ui.as_dict() if hasattr(output.ui, "as_dict") else output.ui
    return NodeResult(dict(zip(node_class.RETURN_NAMES, output.args, strict=True)), ui or {})


def load_demo_models(model="demo"):
    """Return the (model, clip, vae) outputs of Load Count Demo."""
    return run_node("LoadCountDemo", model=model)[:3]


def run_search(models, text="a photo of 7 apples", *, method="paper", budget=8, seed=0):
    """Run Count Search for one step on `models`, a (model, clip, vae) tuple."""
    model, clip, vae = models
    prompt = run_node("CountTokenInject", clip=clip, text=text)["prompt"]
    inputs = {"model": model, "vae": vae, "prompt": prompt, "seed": seed, "method": method, "budget": budget}
    return run_node("IterativeOptimizeLoop", steps=1, new_seeds=False, **inputs)


def save_token(token):
    """Save `token` with Save Count Token, and return the prompt that refers to its file."""
    return run_node("SaveCountToken", token=[[token]], name=[""])[0][0]


def save_candidate(candidate, widths):
    from count_token.core.tokens.token import Token

    return save_token(Token(candidate.prompt, candidate.slots, candidate.vectors, widths, "exact", 0))


@contextmanager
def open_token_backend(model, clip, vae, **sampler_config):
    """Yield ComfyUI's token backend with its models loaded, and with no preview decoder."""
    from count_token.core.backends.comfy.token_backend import ComfyTokenBackend
    from count_token.core.sampler_config import SamplerConfig

    backend = ComfyTokenBackend(model, clip, vae, SamplerConfig(**sampler_config))
    with backend.load_models():
        yield backend


def create_blended_candidate(backend, text="a photo of 7 apples", seed=1):
    """Return a candidate whose token blends "seven" and "eight", and so equals no word's embedding."""
    from count_token.core.backends.base import Candidate
    from count_token.core.prompts.parser import parse_prompt

    candidate = Candidate.from_prompt(backend, parse_prompt(text), seed)
    return candidate.with_vector(0, 0.6 * backend.embed_text("seven") + 0.4 * backend.embed_text("eight"))


def sample_with_builtin_nodes(model, clip, vae, text, *, steps=1, sigmas=None, sampler="euler_ancestral"):
    """Return the built-in nodes' image [1, 3, 256, 256] for seed 1, by default with SDTurboScheduler's sigmas."""
    import comfy.sample
    import comfy.samplers

    import nodes

    (positive,) = nodes.CLIPTextEncode().encode(clip, text)
    if sigmas is None:
        timesteps = torch.arange(999, 0, -100)[:steps]
        sigmas = torch.cat([model.get_model_object("model_sampling").sigma(timesteps).cpu(), torch.zeros(1)])
    empty_latent = torch.zeros(1, 4, 32, 32)
    noise = comfy.sample.prepare_noise(empty_latent, 1)
    sampler = comfy.samplers.sampler_object(sampler)
    latent = comfy.sample.sample_custom(model, noise, 1.0, sampler, sigmas, positive, positive, empty_latent, seed=1)
    return vae.decode(latent).movedim(-1, 1)


def apply_random_lora(model, clip, load_lora=None):
    """Return the demo's (model, clip) patched by `load_lora` with a seeded rank-2 LoRA."""
    import comfy.sd

    generator = torch.Generator().manual_seed(0)
    lora = {}
    for name, out_features, in_features in [
        ("lora_unet_middle_block_1_transformer_blocks_0_attn2_to_v", 64, 96),
        ("lora_unet_label_emb_0_2", 128, 128),
        ("lora_te2_text_model_encoder_layers_0_mlp_fc1", 128, 64),
    ]:
        lora[f"{name}.lora_up.weight"] = 0.05 * torch.randn(out_features, 2, generator=generator)
        lora[f"{name}.lora_down.weight"] = 0.05 * torch.randn(2, in_features, generator=generator)
    return (load_lora or comfy.sd.load_lora_for_models)(model, clip, lora, 1.0, 1.0)


class SamplerInputs:
    """One set of KSampler inputs, to run through both KSampler and Count Sampler."""

    def __init__(self, models, text="a photo of 5 apples", *, size=96, batch_size=1, **overrides):
        import nodes

        self.comfy_nodes = nodes
        model, self.clip, self.vae = models[:3]
        self.prompt, positive = run_node("CountTokenInject", clip=self.clip, text=text)
        self.inputs = {
            "model": model,
            "seed": 3,
            "steps": 4,
            "cfg": 3.0,
            "sampler_name": "euler_ancestral",
            "scheduler": "simple",
            "positive": positive,
            "negative": nodes.CLIPTextEncode().encode(self.clip, "a blurred sketch")[0],
            "latent_image": nodes.EmptyLatentImage().generate(size, size, batch_size)[0],
            "denoise": 1.0,
        } | overrides

    def apply_controlnet(self, hints):
        """Condition both prompts on `hints` [B, H, W, 3] through a random ControlNet, and return self."""
        from model_families import create_controlnet

        inputs = self.inputs
        controlnet = create_controlnet(inputs["model"])
        inputs["positive"], inputs["negative"] = self.comfy_nodes.ControlNetApplyAdvanced().apply_controlnet(
            inputs["positive"], inputs["negative"], controlnet, hints, strength=1, start_percent=0, end_percent=1
        )
        return self

    def run_ksampler(self, **overrides):
        return self.comfy_nodes.KSampler().sample(**self.inputs | overrides)[0]["samples"]

    def run_count_sampler(self, *stub_counts, **overrides):
        """Return the outputs by name, with "samples" and "summary", after checking that the latent gives the images.

        With `stub_counts`, a stub counter returns these counts in turn.
        """
        from stub_counter import StubCounter

        from count_token.core.model_loader import CounterConfig

        inputs = self.inputs | {"prompt": self.prompt, "vae": self.vae}
        if stub_counts:
            inputs["counter"] = CounterConfig(exemplar_counter=StubCounter(*stub_counts))
        outputs = run_node("CountSampler", **inputs | overrides).join_batches()
        assert_tensors_match(outputs["images"], self.comfy_nodes.VAEDecode().decode(self.vae, outputs["latent"])[0])
        return outputs | {"samples": outputs["latent"]["samples"], "summary": outputs["verdict"][0]}

    def encode_positive(self, text):
        """Return the positive conditioning with its text replaced by `text` and its other options kept."""
        ((embeddings, options),) = self.comfy_nodes.CLIPTextEncode().encode(self.clip, text)[0]
        return [[embeddings, self.inputs["positive"][0][1] | options]]


def assert_tensors_match(actual, expected):
    assert actual.shape == expected.shape
    assert (actual - expected).abs().max() < 1e-4
    assert expected.std() > 0.01, "`expected` is nearly constant, so the comparison shows nothing"
