"""A ComfyUI server on the loopback address with this extension installed, and builders for API-format graphs."""

import json
import os
import shutil
import socket
import subprocess
import sys
import time
import urllib.error
import urllib.request
from dataclasses import dataclass, field
from pathlib import Path

import psutil
import torch
import websocket

REPOSITORY_ROOT = Path(__file__).parents[2]
TEMPLATE_NAMES = sorted(path.stem for path in (REPOSITORY_ROOT / "workflows").glob("*.json"))
RELEASED_WORKFLOW_DIRECTORY = REPOSITORY_ROOT / "tests" / "data" / "workflows"
CORRECT_BASELINE_SEED = 10  # the demo draws "a photo of 7 apples" correctly with it, so a search takes one pass
STARTUP_TIMEOUT_SECONDS = 240
TEST_NODE_FILENAMES = "probe_nodes.py", "template_nodes.py"
WIDGET_TYPES = "INT", "FLOAT", "STRING", "BOOLEAN", "COMBO"
MUTED_NODE_MODE = 2
TEXT_EVENT_TYPE = 3  # BinaryEventTypes.TEXT


@dataclass
class RunResult:
    status: str = ""  # "success", "error" or "interrupted"
    error: str = ""
    outputs: dict = field(default_factory=dict)  # UI outputs by node class
    preview_count: int = 0
    progress_lines: list = field(default_factory=list)
    events: list = field(default_factory=list)  # (perf_counter seconds, event type, data)


class ComfyServer:
    """A context manager that runs ComfyUI with `flags` in `base_directory`, with TEST_NODE_FILENAMES installed."""

    def __init__(self, comfyui_directory, base_directory, *flags, environment=None):
        self.comfyui_directory = comfyui_directory
        self.base_directory = base_directory
        self.flags = flags
        self.environment = environment or {}
        self._declared_inputs = {}
        custom_nodes = base_directory / "custom_nodes"
        custom_nodes.mkdir(parents=True, exist_ok=True)
        if not (custom_nodes / "count-token").exists():
            (custom_nodes / "count-token").symlink_to(REPOSITORY_ROOT)
        for filename in TEST_NODE_FILENAMES:
            shutil.copy(Path(__file__).with_name(filename), custom_nodes)
        with socket.create_server(("127.0.0.1", 0)) as listener:
            self.port = listener.getsockname()[1]
        self.url = f"http://127.0.0.1:{self.port}"

    def __enter__(self):
        command = [sys.executable, self.comfyui_directory / "main.py", "--offline", *self.flags]
        command += ["--listen", "127.0.0.1", "--port", str(self.port)]
        command += ["--base-directory", self.base_directory, "--database-url", "sqlite:///:memory:"]
        if "COUNT_TOKEN_GPU" not in os.environ:
            command.append("--cpu")
        with (self.base_directory / "log").open("w") as log_file:
            self.process = subprocess.Popen(
                command, cwd=self.base_directory, env=os.environ | self.environment, stdout=log_file, stderr=log_file
            )
        deadline = time.monotonic() + STARTUP_TIMEOUT_SECONDS
        while time.monotonic() < deadline:
            try:
                self.socket = websocket.create_connection(f"ws://127.0.0.1:{self.port}/ws?clientId=test", timeout=1800)
                return self
            except ConnectionError:
                assert self.process.poll() is None, self.read_log()
                time.sleep(0.2)
        self.process.kill()
        raise TimeoutError(self.read_log())

    def __exit__(self, *_):
        self.socket.close()
        self.process.kill()
        self.process.wait()

    def read_log(self):
        return (self.base_directory / "log").read_text()

    def get_memory_mib(self):
        return psutil.Process(self.process.pid).memory_info().rss / 2**20

    def request_json(self, path, data=None):
        """GET `path`, or POST `data` to it, and return the decoded response."""
        payload = None if data is None else json.dumps(data).encode()
        request = urllib.request.Request(self.url + path, payload, {"Content-Type": "application/json"})
        try:
            with urllib.request.urlopen(request) as response:
                return json.loads(response.read() or "null")
        except urllib.error.HTTPError as error:
            raise AssertionError(error.read().decode()) from error

    def run_graph(self, graph, *, cancel_after_previews=None, cancel_at_text=None, extra_data=None):
        """Queue an API-format graph and wait for its end.

        The run is interrupted after `cancel_after_previews` live previews, or at the first progress line that
        contains `cancel_at_text`.
        """
        response = self.request_json("/prompt", {"prompt": graph, "client_id": "test", "extra_data": extra_data or {}})
        assert not response["node_errors"], response
        prompt_id = response["prompt_id"]
        run = RunResult()
        while True:
            message = self.socket.recv()
            if isinstance(message, str):
                event = json.loads(message)
                event_type, data = event["type"], event["data"]
                run.events.append((time.perf_counter(), event_type, data))
                if event_type in ("execution_success", "execution_error", "execution_interrupted"):
                    run.status = event_type.removeprefix("execution_")
                    run.error = data.get("exception_message", "")
                if event_type == "executing" and data["node"] is None and data.get("prompt_id") == prompt_id:
                    break
            elif message[3] == TEXT_EVENT_TYPE:
                node_id_length = int.from_bytes(message[4:8], "big")
                run.progress_lines.append(message[8 + node_id_length :].decode())
                if cancel_at_text and cancel_at_text in run.progress_lines[-1]:
                    self.request_json("/interrupt", {})
                    cancel_at_text = None
            else:
                run.preview_count += 1
                if run.preview_count == cancel_after_previews:
                    self.request_json("/interrupt", {})
        history = self.request_json(f"/history/{prompt_id}")[prompt_id]
        for node_id, output in history["outputs"].items():  # a node that a graph expansion added is not in `graph`
            run.outputs[graph[history["meta"][node_id]["display_node"]]["class_type"]] = output
        return run

    def run_successfully(self, graph, **options):
        run = self.run_graph(graph, **options)
        assert run.status == "success", run.error
        return run

    def wait_until_idle(self, timeout=120):
        deadline = time.monotonic() + timeout
        while self.request_json("/prompt")["exec_info"]["queue_remaining"]:
            assert time.monotonic() < deadline, f"the queue is not empty after {timeout} s"
            time.sleep(0.05)

    def load_tensor(self, name):
        """Return the tensor that a probe node saved as `name`."""
        return torch.load(self.base_directory / f"{name}.pt", weights_only=True)

    def compute_gradient(self, workflow_name):
        """Return the gradient of image brightness with respect to the token, for a workflow's models and prompt."""
        graph = self.load_workflow(workflow_name)
        graph = {node_id: node for node_id, node in graph.items() if not node["class_type"].startswith(("Save", "Fix"))}
        search_id = find_node_id(graph, "IterativeOptimizeLoop")
        inputs = self.select_required_inputs("SaveGradientProbe", graph[search_id]["inputs"])
        self.run_successfully(graph | {search_id: create_node("SaveGradientProbe", **inputs)})
        return self.load_tensor("gradient")

    def get_declared_inputs(self, class_type):
        """Return a node class's inputs from /object_info. The result is cached, so its file lists may be stale."""
        if class_type not in self._declared_inputs:
            self._declared_inputs[class_type] = self.request_json(f"/object_info/{class_type}")[class_type]["input"]
        return self._declared_inputs[class_type]

    def select_required_inputs(self, class_type, inputs):
        return {name: inputs[name] for name in self.get_declared_inputs(class_type)["required"]}

    def load_workflow(self, name, *, unmute=False, **overrides):
        """Return a workflow (see `read_workflow`) as an API-format graph, without its muted nodes unless `unmute`.

        `overrides` maps a node class to the inputs to replace.
        """
        workflow = read_workflow(name)
        muted_ids = {node["id"] for node in workflow["nodes"] if node["mode"] == MUTED_NODE_MODE and not unmute}
        links = {
            link_id: [str(source), slot] for link_id, source, slot, *_ in workflow["links"] if source not in muted_ids
        }
        graph = {}
        for node in workflow["nodes"]:
            if "Note" in node["type"] or node["id"] in muted_ids:
                continue
            inputs = self._read_widget_values(node)
            inputs |= {slot["name"]: links[slot["link"]] for slot in node["inputs"] if slot["link"] in links}
            graph[str(node["id"])] = create_node(node["type"], **inputs | overrides.get(node["type"], {}))
        return graph

    def _read_widget_values(self, node):
        """Name a saved node's positional widget values. As in the front end, a missing value gets its default."""
        declared = self.get_declared_inputs(node["type"])
        values = iter(node.get("widgets_values", []))
        inputs = {}
        for name, (input_type, *options) in (declared.get("required", {}) | declared.get("optional", {})).items():
            if input_type == "COMFY_DYNAMICCOMBO_V3":  # the selected option's widgets follow it
                inputs[name] = next(values)
                (option,) = (option for option in options[0]["options"] if option["key"] == inputs[name])
                inputs |= {f"{name}.{child}": next(values) for child in option["inputs"]["required"]}
            is_widget = isinstance(input_type, list) or input_type in WIDGET_TYPES
            if not is_widget or (options and options[0].get("forceInput")):
                continue
            inputs[name] = next(values, None)
            if inputs[name] is None:
                assert name not in declared["required"], f"{node['type']} has no value for the required `{name}`"
                inputs[name] = options[0]["default"] if "default" in options[0] else options[0]["options"][0]
            if options and options[0].get("control_after_generate"):
                next(values)
        return inputs


def read_workflow(name):
    """Return a template by its name, or a released one by "<commit>/<name>", in the front end's format."""
    if "/" not in name:
        return json.loads((REPOSITORY_ROOT / "workflows" / f"{name}.json").read_text(encoding="utf-8"))
    commit, name = name.split("/")
    return json.loads((RELEASED_WORKFLOW_DIRECTORY / f"{commit}.json").read_text(encoding="utf-8"))[name]


def create_node(class_type, **inputs):
    return {"class_type": class_type, "inputs": inputs}


def find_node_id(graph, class_type):
    return next(node_id for node_id, node in graph.items() if node["class_type"] == class_type)


def get_saved_prompt(run):
    """Return the prompt with `embedding:` references that Save Count Token showed."""
    return run.outputs["SaveCountToken"]["text"][0].splitlines()[1]


def get_token_filename(run):
    return get_saved_prompt(run).split("embedding:")[-1].split()[0] + ".safetensors"


def add_tensor_probe(graph, class_type, name):
    """Return `graph` with a probe that saves the first output of its `class_type` node for `load_tensor(name)`."""
    return graph | {"probe": create_node("SaveTensorProbe", images=[find_node_id(graph, class_type), 0], name=name)}


def create_builtin_graph(text, *, seed, name, size=256, loader=None):
    """Return a one-step graph of built-in nodes after `loader`, which saves its image for `load_tensor(name)`."""
    sampler_inputs = {node_id: [node_id, 0] for node_id in ("noise", "guider", "sampler", "sigmas")}
    graph = {
        "1": loader or create_node("LoadCountDemo"),
        "text": create_node("CLIPTextEncode", clip=["1", 1], text=text),
        "latent": create_node("EmptyLatentImage", width=size, height=size, batch_size=1),
        "noise": create_node("RandomNoise", noise_seed=seed),
        "guider": create_node("BasicGuider", model=["1", 0], conditioning=["text", 0]),
        "sampler": create_node("KSamplerSelect", sampler_name="euler_ancestral"),
        "sigmas": create_node("SDTurboScheduler", model=["1", 0], steps=1, denoise=1.0),
        "sample": create_node("SamplerCustomAdvanced", latent_image=["latent", 0], **sampler_inputs),
        "decode": create_node("VAEDecode", samples=["sample", 0], vae=["1", 2]),
    }
    return add_tensor_probe(graph, "VAEDecode", name)
