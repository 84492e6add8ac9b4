"""Test nodes that ComfyServer installs for the official templates: small loaders, a stub counter and an output probe.

The loaders' models record what they encode, generate and sample. Each node has a `run_id`, so that ComfyUI's cache
shares nothing between runs with different ones.
"""

import hashlib
import importlib
import importlib.util
import sys
from functools import cache
from pathlib import Path

import folder_paths
import torch
from comfy_api.latest import io
from comfy_execution.progress import get_progress_state
from comfy_execution.utils import get_executing_context

import nodes

SUPPORT_DIRECTORY = Path(folder_paths.base_path, "custom_nodes", "count-token", "tests", "support")
REFERENCE_SIZE = 128
recorded_events = []


def import_support_module(name):
    if str(SUPPORT_DIRECTORY) not in sys.path:
        sys.path.append(str(SUPPORT_DIRECTORY))
    return importlib.import_module(name)


def get_node_module(class_type):
    return sys.modules[nodes.NODE_CLASS_MAPPINGS[class_type].__module__]


def import_extension_module(name):
    """Import a module from the server's copy of the extension, whose package name is its path."""
    package = get_node_module("CountSampler").__name__.rpartition(".nodes.")[0]
    return importlib.import_module(f"{package}.{name}")


@cache
def load_stub_counter_class():
    """Return StubCounter with the result types of the server's copy of the extension."""
    spec = importlib.util.spec_from_file_location("server_stub_counter", SUPPORT_DIRECTORY / "stub_counter.py")
    module = importlib.util.module_from_spec(spec)
    with importlib.import_module("pytest").MonkeyPatch.context() as patch:
        patch.setitem(sys.modules, "count_token.counters.types", import_extension_module("counters.types"))
        spec.loader.exec_module(module)
    return module.StubCounter


def hash_tensors(tensors):
    return [hashlib.sha256(tensor.float().cpu().numpy().tobytes()).hexdigest()[:12] for tensor in tensors]


def record_event(event_type, **fields):
    context = get_executing_context()
    class_type = get_progress_state().dynprompt.get_node(context.node_id)["class_type"]
    recorded_events.append({"type": event_type, "class_type": class_type, "prompt_id": context.prompt_id, **fields})


def record_renders(model):
    """Record the references of each conditioning that `model` prepares, without a patch that a node could see."""
    prepare_conditioning = model.model.extra_conds

    def record_render(**conditioning):
        minimax_references = [reference["latent"] for reference in conditioning.get("minimax_refs", [])]
        references = conditioning.get("reference_latents") or minimax_references
        is_masked = conditioning.get("denoise_mask") is not None
        record_event("render", references=hash_tensors(references), is_masked=is_masked)
        return prepare_conditioning(**conditioning)

    model.model.extra_conds = record_render


def create_recording_clip(clip, reply):
    """Return a clone of `clip` that records its calls, and generates `reply`."""
    clone = clip.clone()
    inputs = {}

    def tokenize_text(text, **options):
        inputs.update(text=text, images=hash_tensors(options.get("images") or []))
        return clip.tokenize(text, **options)

    def encode_tokens(tokens, **options):
        record_event("encode", **inputs)
        return clip.encode_from_tokens_scheduled(tokens, **options)

    def generate_reply(tokens, **options):
        record_event("generate", **inputs)
        tokenizer = getattr(clip.tokenizer, clip.tokenizer.clip).tokenizer
        return tokenizer(f"<think>\n</think>\n{reply}")["input_ids"]

    clone.tokenize = tokenize_text
    clone.encode_from_tokens_scheduled = encode_tokens
    clone.generate = generate_reply
    return clone


def reduce_fixed_sizes():
    """Reduce the reference sizes that ComfyUI's nodes have as constants."""
    get_node_module("FluxKontextImageScale").PREFERRED_KONTEXT_RESOLUTIONS = [(REFERENCE_SIZE, REFERENCE_SIZE)]
    get_node_module("MiniMaxH3ImageConditioning").IMAGE_REF_SHORT_EDGE = REFERENCE_SIZE
    # This node's pixel count is the literal `int(1024 * 1024)`, at which one run takes 25 s on a CPU.
    get_node_module("TextEncodeQwenImageEditPlus").int = lambda value: min(int(value), REFERENCE_SIZE**2)


@cache
def load_models(family):
    reduce_fixed_sizes()
    model, clip, vae = import_support_module("template_models").create_models(family)
    record_renders(model)
    return model, clip, vae


@cache
def load_enhancer_clip():
    return import_support_module("template_models").create_enhancer_clip()


def create_loader_schema(node_class, output, *inputs):
    inputs = [io.String.Input("family"), io.String.Input("run_id"), *inputs]
    return io.Schema(node_class.__name__, inputs=inputs, outputs=[output])


class SmallModelLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        return create_loader_schema(cls, io.Model.Output())

    @classmethod
    def execute(cls, family, run_id):
        return io.NodeOutput(load_models(family)[0].clone())


class SmallClipLoader(io.ComfyNode):
    """Loads the text encoder of `family`, or for the family "enhancer" Qwen 3.5. It always generates `reply`."""

    @classmethod
    def define_schema(cls):
        return create_loader_schema(cls, io.Clip.Output(), io.String.Input("reply"))

    @classmethod
    def execute(cls, family, run_id, reply):
        clip = load_enhancer_clip() if family == "enhancer" else load_models(family)[1]
        return io.NodeOutput(create_recording_clip(clip, reply))


class SmallVaeLoader(io.ComfyNode):
    @classmethod
    def define_schema(cls):
        return create_loader_schema(cls, io.Vae.Output())

    @classmethod
    def execute(cls, family, run_id):
        return io.NodeOutput(load_models(family)[2])


class SmallLoraLoader(io.ComfyNode):
    """Patches one weight matrix of `model`, and passes `clip` through."""

    @classmethod
    def define_schema(cls):
        inputs = [io.Model.Input("model"), io.Clip.Input("clip", optional=True)]
        return io.Schema(cls.__name__, inputs=inputs, outputs=[io.Model.Output(), io.Clip.Output()])

    @classmethod
    def execute(cls, model, clip=None):
        key, weight = next((key, weight) for key, weight in model.model.named_parameters() if weight.ndim == 2)
        difference = 0.01 * torch.randn(weight.shape, generator=torch.Generator().manual_seed(0))
        clone = model.clone()
        assert clone.add_patches({key: ("diff", (difference,))})
        return io.NodeOutput(clone, clip)


class StubCounterLoader(io.ComfyNode):
    """Outputs a StubCounter of the comma-separated `counts`."""

    @classmethod
    def define_schema(cls):
        inputs = [io.String.Input("counts"), io.String.Input("run_id")]
        return io.Schema(cls.__name__, inputs=inputs, outputs=[io.Custom("COUNTER").Output()])

    @classmethod
    def execute(cls, counts, run_id):
        counter = load_stub_counter_class()(*map(int, counts.split(",")))
        return io.NodeOutput(import_extension_module("core.model_loader").CounterConfig(exemplar_counter=counter))


class SaveRunProbe(io.ComfyNode):
    """Saves its inputs and the models' events as `run_id`, for `ComfyServer.load_tensor`."""

    @classmethod
    def define_schema(cls):
        verdict = io.String.Input("verdict", optional=True, force_input=True)
        inputs = [io.Image.Input("images"), io.Latent.Input("latent"), io.String.Input("run_id"), verdict]
        return io.Schema(cls.__name__, inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, images, latent, run_id, verdict=""):
        events = [event for event in recorded_events if event["prompt_id"] == get_executing_context().prompt_id]
        recorded_events.clear()
        outputs = {"images": images, "latent": latent["samples"], "verdict": verdict, "events": events}
        torch.save(outputs, Path(folder_paths.base_path, f"{run_id}.pt"))
        return io.NodeOutput()


NODE_CLASSES = SmallModelLoader, SmallClipLoader, SmallVaeLoader, SmallLoraLoader, StubCounterLoader, SaveRunProbe
NODE_CLASS_MAPPINGS = {node_class.__name__: node_class for node_class in NODE_CLASSES}
