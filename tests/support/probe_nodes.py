"""Test nodes that ComfyServer installs beside the extension, to read exact tensors and to control a run."""

import copy
import ctypes
import gc
import importlib
import json
import sys
import time
from pathlib import Path

import comfy.model_management
import execution
import folder_paths
import psutil
import torch
from aiohttp import web
from comfy.patcher_extension import WrappersMP
from comfy_api.latest import io
from comfy_execution.progress import ProgressHandler, add_progress_handler
from server import PromptServer


@PromptServer.instance.routes.post("/test/validate")
async def validate_graph(request):
    """Validate an API-format graph as POST /prompt does, without queueing it."""
    _, error, _, node_errors = await execution.validate_prompt("test", await request.json(), None)
    return web.json_response({"error": error, "node_errors": node_errors})


@PromptServer.instance.routes.get("/test/memory")
async def measure_memory(_):
    """Return the memory in use, without garbage and without the free pages that glibc keeps."""
    gc.collect()
    if sys.platform == "linux":
        ctypes.CDLL(None).malloc_trim(0)
    objects = gc.get_objects()
    tensors = [item for item in objects if type(item) in (torch.Tensor, torch.nn.Parameter)]
    bytes_by_address = {tensor.untyped_storage().data_ptr(): tensor.untyped_storage().nbytes() for tensor in tensors}
    measurements = {"rss_mib": psutil.Process().memory_info().rss / 2**20, "object_count": len(objects)}
    return web.json_response(measurements | {"tensor_mib": sum(bytes_by_address.values()) / 2**20})


def import_extension_module(name):
    """Import a module from the server's copy of the extension, whose package name is its path."""
    package = next(module_name for module_name in sys.modules if module_name.endswith("count-token"))
    return importlib.import_module(f"{package}.{name}")


def save_tensor(tensor, name):
    gc.collect()  # ComfyUI collects only every 10 s, which would make its memory use hard to compare
    torch.save(tensor.clone(), Path(folder_paths.base_path, f"{name}.pt"))
    return io.NodeOutput()


def wait_for_file(name):
    while not Path(folder_paths.base_path, name).exists():
        comfy.model_management.throw_exception_if_processing_interrupted()
        time.sleep(0.02)


class SaveTensorProbe(io.ComfyNode):
    """Saves float images. Save Image rounds to 8 bits, which would hide a difference of 1e-4."""

    @classmethod
    def define_schema(cls):
        return io.Schema(cls.__name__, inputs=[io.Image.Input("images"), io.String.Input("name")], is_output_node=True)

    @classmethod
    def execute(cls, images, name):
        return save_tensor(images, name)


class SaveBoxesProbe(io.ComfyNode):
    """Saves the first image's boxes as "boxes": [N, 4] in xyxy format."""

    @classmethod
    def define_schema(cls):
        return io.Schema(cls.__name__, inputs=[io.BoundingBox.Input("bboxes", force_input=True)], is_output_node=True)

    @classmethod
    def execute(cls, bboxes):
        boxes = torch.tensor([[box[key] for key in ("x", "y", "width", "height")] for box in bboxes[0]])
        return save_tensor(torch.cat([boxes[:, :2], boxes[:, :2] + boxes[:, 2:]], dim=1), "boxes")


class SaveGradientProbe(io.ComfyNode):
    """Saves as "gradient" the gradient [1, D] of the mean squared pixel value with respect to the token."""

    @classmethod
    def define_schema(cls):
        inputs = [io.Model.Input("model"), io.Vae.Input("vae"), io.Custom("COUNT_PROMPT").Input("prompt")]
        return io.Schema(cls.__name__, inputs=inputs, is_output_node=True)

    @classmethod
    def execute(cls, model, vae, prompt):
        loader = import_extension_module("nodes.model_loader").MODEL_LOADER
        config = import_extension_module("core.sampler_config").SamplerConfig()
        backend_class = import_extension_module("core.backends.comfy.token_backend").ComfyTokenBackend
        backend = backend_class(model, prompt.clip, vae, config, load_preview_decoder=loader.load_preview_decoder)
        counter = loader.load_counter(None, prompt.prompt.nouns, is_demo=backend.is_demo)
        with backend.load_models(counter):
            candidate = import_extension_module("core.backends.base").Candidate.from_prompt(backend, prompt.prompt, 0)
            proposal_class = import_extension_module("core.search.trial").Proposal
            proposal = proposal_class(candidate, strategy="", objective=lambda image, _: image.square().mean())
            evaluator = import_extension_module("core.search.evaluator").Evaluator(backend, counter)
            gradient = evaluator.evaluate_proposal(proposal).gradient
        return save_tensor(gradient.vector[None], "gradient")


class VramProbe(io.ComfyNode):
    """Appends a line to "vram.jsonl" after each render, decoding and count. It needs a CUDA GPU.

    Its counter has `network_mib` of weights, and makes Count Sampler finish every render that its budget allows.
    """

    @classmethod
    def define_schema(cls):
        inputs = [io.Model.Input("model"), io.Vae.Input("vae"), io.Int.Input("network_mib")]
        outputs = [io.Model.Output(), io.Vae.Output(), io.Custom("COUNTER").Output()]
        return io.Schema(cls.__name__, inputs=inputs, outputs=outputs)

    @classmethod
    def execute(cls, model, vae, network_mib):
        network = torch.nn.Linear(2**18, network_mib, bias=False)

        def record_calls(stage, function):
            def call_function(*args, **kwargs):
                torch.cuda.reset_peak_memory_stats()
                start_time = time.perf_counter()
                result = function(*args, **kwargs)
                torch.cuda.synchronize()
                record = {
                    "stage": stage,
                    "seconds": time.perf_counter() - start_time,
                    "peak_mib": torch.cuda.max_memory_allocated() / 2**20,
                    "rss_mib": psutil.Process().memory_info().rss / 2**20,
                    "generator_mib": model.loaded_size() / 2**20,
                    "is_dynamic": model.is_dynamic(),
                    "is_network_on_gpu": network.weight.is_cuda,
                }
                with Path(folder_paths.base_path, "vram.jsonl").open("a") as file:
                    print(json.dumps(record), file=file)
                return result

            return call_function

        sys.path.append(f"{folder_paths.base_path}/custom_nodes/count-token/tests/support")
        counter = importlib.import_module("stub_counter").StubCounter(30, detection_count=5)
        counter.networks = [network]
        counter.verify_counts = record_calls("count", counter.verify_counts)
        model = model.clone()
        run_sampler = record_calls("render", lambda executor, *args, **kwargs: executor(*args, **kwargs))
        model.add_wrapper(WrappersMP.OUTER_SAMPLE, run_sampler)
        vae = copy.copy(vae)
        vae.decode = record_calls("decode", vae.decode)
        config = import_extension_module("core.model_loader").CounterConfig(exemplar_counter=counter)
        return io.NodeOutput(model, vae, config)


class BlockingProgressHandler(ProgressHandler):
    """Blocks every progress update after the first live preview, until `resume_file` exists."""

    def __init__(self, resume_file):
        super().__init__("blocking")
        self.resume_file = resume_file
        self.has_sent_preview = False

    def update_handler(self, node_id, value, max_value, state, prompt_id, image=None):
        if self.has_sent_preview:
            wait_for_file(self.resume_file)
        if image is not None:
            self.has_sent_preview = True


class BlockRun(io.ComfyNode):
    """Blocks a run until the base directory has `{name}.start`, and after its first live preview until `{name}.resume`.

    It needs no link: ComfyUI executes an output node first if its inputs are ready.
    """

    @classmethod
    def define_schema(cls):
        return io.Schema(cls.__name__, inputs=[io.String.Input("name")], is_output_node=True)

    @classmethod
    def execute(cls, name):
        wait_for_file(f"{name}.start")
        add_progress_handler(BlockingProgressHandler(f"{name}.resume"))
        return io.NodeOutput()


class FixedResults(io.ComfyNode):
    """Outputs black images with the comma-separated `statuses` through the extension's reporting, without counting.

    The first output is one batch, and the second a list of single images.
    """

    @classmethod
    def define_schema(cls):
        return io.Schema(
            cls.__name__,
            category="Count Token",
            inputs=[io.String.Input("statuses")],
            outputs=[io.Image.Output("batch"), io.Image.Output("list", is_output_list=True)],
            hidden=[io.Hidden.prompt, io.Hidden.extra_pnginfo],
            has_intermediate_output=True,
        )

    @classmethod
    def execute(cls, statuses):
        status_class = import_extension_module("counters.types").CountStatus
        messages = []
        for index, status in enumerate(statuses.split(",")):
            if status == "note":
                messages.append(("<b>A note</b>", None))
            elif status == "error":  # an image with no metadata entry
                messages.append(("Error.", status_class.FAILED))
            else:
                summary = f"Status {status}.\nIndex {index}."
                messages.append((summary, status_class(status)))
                entry = {"name": status, "verified": status == "verified", "verdict": summary}
                import_extension_module("nodes.metadata").record_entry(entry, cls.hidden)
        images = torch.zeros(len([status for _, status in messages if status is not None]), 8, 8, 3)
        return import_extension_module("nodes.ui").create_node_output(images, list(images.split(1)), messages=messages)


class SplitText(io.ComfyNode):
    """Outputs a list with an item for each part of `text` between semicolons."""

    @classmethod
    def define_schema(cls):
        outputs = [io.String.Output(is_output_list=True)]
        return io.Schema(cls.__name__, inputs=[io.String.Input("text")], outputs=outputs)

    @classmethod
    def execute(cls, text):
        return io.NodeOutput(text.split(";"))


class SmallModels(io.ComfyNode):
    """Replaces a workflow's loaders with a family of model_families.py. Only "sdxl" has a ControlNet."""

    @classmethod
    def define_schema(cls):
        outputs = [io.Model.Output(), io.Clip.Output(), io.Vae.Output(), io.ControlNet.Output()]
        return io.Schema(cls.__name__, inputs=[io.String.Input("family")], outputs=outputs)

    @classmethod
    def execute(cls, family):
        sys.path.append(f"{folder_paths.base_path}/custom_nodes/count-token/tests/support")
        model_families = importlib.import_module("model_families")
        model, clip, vae = model_families.create_models(family)
        return io.NodeOutput(model, clip, vae, model_families.create_controlnet(model) if family == "sdxl" else None)


NODE_CLASSES = [SaveTensorProbe, SaveBoxesProbe, SaveGradientProbe, VramProbe]
NODE_CLASSES += [BlockRun, FixedResults, SplitText, SmallModels]
NODE_CLASS_MAPPINGS = {node_class.__name__: node_class for node_class in NODE_CLASSES}
