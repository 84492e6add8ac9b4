"""Times the nodes in a real ComfyUI: `python scripts/time_nodes.py [BASE_DIRECTORY [COMFYUI_FLAG...]]`.

Without arguments, it times the nodes, the commands and the API on the demo, at several sizes. With the directory in
which the slow tests keep their dummy checkpoints, it times a forward pass and a gradient step at full size, for
comparison with `count-token bench speed`.
"""

import math
import re
import shlex
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import median

sys.path.append(str(Path(__file__).parents[1] / "tests" / "support"))

import torch
from comfy_server import ComfyServer, create_node, find_node_id
from fixtures import draw_scene
from locate_comfyui import find_comfyui_directory

from count_token import SamplerConfig, arrange_objects, count_objects, fix_count, generate_image
from count_token.core.image_io.tensors import to_pil
from count_token.demo.scenes import draw_objects

SEARCH_NODE = "IterativeOptimizeLoop"
IMAGE_CASES = [(2, 512, 1), (100, 512, 1), (2, 2048, 1), (100, 2048, 1), (2, 512, 16)]  # count, size, batch size
BUDGET_COSTS = {"forward pass": 1, "gradient step": 3}


def time_graph(server: ComfyServer, title: str, graph: dict) -> None:
    """Run `graph`, and print the seconds of each node and the median seconds of each type of search step."""
    run = server.run_successfully(graph)
    starts = [(seconds, data["node"]) for seconds, event_type, data in run.events if event_type == "executing"]
    timings = [f"{graph[node_id]['class_type']} {end - start:.2f}" for (start, node_id), (end, _) in pairwise(starts)]
    progress = [(seconds, data["value"]) for seconds, event_type, data in run.events if event_type == "progress"]
    for name, cost in BUDGET_COSTS.items():
        if durations := [end - start for (start, before), (end, after) in pairwise(progress) if after - before == cost]:
            timings.append(f"{name} {median(durations):.3f} x {len(durations)}")
    print(f"{title}: {', '.join(timings)}", flush=True)
    for output in run.outputs.values():
        if renders := re.findall(r"Renders: ([\d.]+)", " ".join(map(str, output.get("text", [])))):
            verified_count = output["status"].count("verified")
            print(f"    {sum(map(float, renders)):g} renders, {verified_count} of {len(renders)} verified")


def create_image_nodes(server: ComfyServer, count: int, size: int, batch_size: int) -> dict:
    """Write an image with a grid of `count` apples, and return nodes whose "batch" repeats it."""
    column_count = math.ceil(math.sqrt(count))
    coordinates = 256 * (torch.arange(column_count) + 0.5) / column_count
    image = draw_objects(
        draw_scene(apple=0)[0],
        style=0,
        class_ids=torch.zeros(count, dtype=torch.long),
        centers=torch.cartesian_prod(coordinates, coordinates)[:count],
        radii=torch.full((count,), min(16.0, 90 / column_count)),
        opacities=torch.ones(count),
    )
    filename = f"{count}_{size}.png"
    to_pil(image[None]).resize((size, size)).save(server.base_directory / "input" / filename)
    batch_node = create_node("RepeatImageBatch", image=["load", 0], amount=batch_size)
    return {"load": create_node("LoadImage", image=filename), "batch": batch_node}


def time_token_nodes(server: ComfyServer) -> None:
    time_graph(server, "first run", server.load_workflow("no_download_token_search"))
    for count, size in [(2, 256), (100, 256), (2, 512), (2, 2048)]:
        overrides: dict[str, dict] = {"CountTokenInject": {"text": f"a photo of {count} cats"}}
        overrides[SEARCH_NODE] = {"width": size, "height": size, "budget": 150 if size == 256 else 3}
        time_graph(server, f"search {count}, {size} px", server.load_workflow("no_download_token_search", **overrides))
    for count in (2, 100):
        graph = server.load_workflow("no_download_train_token", CountTokenInject={"text": f"a photo of {count} cats"})
        time_graph(server, f"train {count}", graph)


def time_counting_nodes(server: ComfyServer) -> None:
    for count, size, batch_size in [*IMAGE_CASES, (100, 2048, 16)]:
        graph = create_image_nodes(server, count, size, batch_size)
        graph["demo"] = create_node("LoadCountDemo")
        graph["token"] = create_node("LoadCountToken", file="2_cats_00001.safetensors")
        graph["count"] = create_node("CountObjects", images=["batch", 0], noun="apples", counter=["demo", 3])
        graph["dots"] = create_node("CountPattern", count=count, width=size, height=size, seed=0)
        graph["preview"] = create_node("PreviewImage", images=["dots", 0])
        time_graph(server, f"count {count}, {batch_size} at {size} px", graph)


def time_editing_nodes(server: ComfyServer) -> None:
    links = {"model": ["demo", 0], "vae": ["demo", 2], "prompt": ["prompt", 0]}
    for seed, (count, size, batch_size) in enumerate(IMAGE_CASES):
        inputs = links | {"noun": "", "count": 0, "seed": seed}
        graph = create_image_nodes(server, count + 1, size, batch_size)
        graph["demo"] = create_node("LoadCountDemo", model="demo-base")
        graph["prompt"] = create_node("CountTokenInject", clip=["demo", 1], text=f"a photo of {count} apples")
        graph["fix"] = create_node("FixCount", images=["batch", 0], **inputs)
        graph["arrange"] = create_node("ArrangeCount", layout="scattered", size=0, width=size, height=size, **inputs)
        graph |= {f"{name} preview": create_node("PreviewAny", source=[name, 3]) for name in ("fix", "arrange")}
        time_graph(server, f"edit {count}, {batch_size} at {size} px", graph)


def time_sampler_nodes(server: ComfyServer) -> None:
    """Time Count Sampler beside KSampler and VAE Decode. The demo works only at 256 px; other sizes get 2 renders."""
    for count, size, batch_size in [(2, 256, 1), (20, 256, 1), (100, 256, 1), (7, 256, 16), (2, 512, 1), (2, 2048, 1)]:
        graph = server.load_workflow(
            "no_download_count_sampler",
            CountTokenInject={"text": f"a photo of {count} apples"},
            EmptyLatentImage={"width": size, "height": size, "batch_size": batch_size},
            CountSampler={"steps": {256: 20, 512: 8, 2048: 2}[size], "budget": 8 if size == 256 else 2},
        )
        inputs = graph[find_node_id(graph, "CountSampler")]["inputs"]
        graph["baseline"] = create_node("KSampler", **server.select_required_inputs("KSampler", inputs))
        graph["decode"] = create_node("VAEDecode", samples=["baseline", 0], vae=inputs["vae"])
        graph["preview"] = create_node("PreviewImage", images=["decode", 0])
        time_graph(server, f"sample {count}, {batch_size} at {size} px", graph)


def time_commands(server: ComfyServer) -> None:
    """Time the command line on the images that `create_image_nodes` wrote."""
    commands = ["generate '7 cats' --dry-run"]
    for size in (512, 2048):
        for options in "--budget 3", "--method sampler --model demo-base --steps 2 --budget 2":
            commands.append(f"generate '2 cats' --width {size} --height {size} {options}")
    for count in (2, 100):
        commands.append(f"train 'a photo of {count} cats'")
        commands.append(f"generate 'a photo of {count} cats'")
        for options in "--method arrange", "--method sampler --steps 20 --cfg 3":
            commands.append(f"generate 'a photo of {count} cats' --model demo-base {options}")
    for count, size, batch_size in IMAGE_CASES:
        commands.append(f"count {' '.join([f'{count}_{size}.png'] * batch_size)} --noun apples --detector demo")
        if batch_size == 1:
            commands.append(f"fix {count + 1}_{size}.png --noun apples --count {count} --model demo-base")
    for command in commands:
        arguments = [sys.executable, "-m", "count_token.cli", *shlex.split(command)]
        start_time = time.perf_counter()
        process = subprocess.run(arguments, cwd=server.base_directory / "input", capture_output=True)
        assert process.returncode in (0, 3), process.stderr
        print(f"{command[:100]}: {time.perf_counter() - start_time:.1f}", flush=True)


def time_api_calls(server: ComfyServer) -> None:
    """Time the Python API on the same jobs, with its models loaded."""
    directory = server.base_directory / "input"
    sample_image = partial(
        generate_image, model="demo-base", method="sampler", sampler_config=SamplerConfig(steps=20, cfg=3)
    )
    calls: dict[str, Callable[[], object]] = {}
    calls["first call"] = partial(fix_count, directory / "3_512.png", "2 apples", model="demo-base")
    calls["second model"] = partial(generate_image, "2 cats", budget=1)
    for count in (2, 100):
        calls[f"search {count}"] = partial(generate_image, f"a photo of {count} cats")
        calls[f"sample {count}"] = partial(sample_image, f"a photo of {count} cats")
        calls[f"arrange {count}"] = partial(arrange_objects, f"a photo of {count} cats", model="demo-base")
        for size in (512, 2048):
            image = directory / f"{count}_{size}.png"
            calls[f"count {count}, {size} px"] = partial(count_objects, image, "apples", detector="demo")
            image = directory / f"{count + 1}_{size}.png"
            calls[f"fix {count}, {size} px"] = partial(fix_count, image, "apples", count, model="demo-base")
    for title, call in calls.items():
        start_time = time.perf_counter()
        call()
        print(f"API {title}: {time.perf_counter() - start_time:.2f}", flush=True)


def time_full_size_search(server: ComfyServer) -> None:
    for inputs in ({"budget": 20}, {"budget": 2, "steps": 4}, {"budget": 2, "width": 1024, "height": 1024}):
        graph = server.load_workflow("sdxl_turbo_save_embedding", IterativeOptimizeLoop=inputs)
        if "--bf16-unet" in server.flags:  # on a CPU, ComfyUI would store bfloat16 but compute in float32
            model_link = [find_node_id(graph, "CheckpointLoaderSimple"), 0]
            graph["bf16"] = create_node("ModelComputeDtype", model=model_link, dtype="bf16")
            graph[find_node_id(graph, SEARCH_NODE)]["inputs"]["model"] = ["bf16", 0]
        time_graph(server, str(inputs), graph)
    inputs = {"budget": 1, "width": 128, "height": 128}
    time_graph(server, "IoCo", server.load_workflow("sdxl_turbo_ioco_paper", IterativeOptimizeLoop=inputs))


def main() -> None:
    if len(sys.argv) > 1:
        with ComfyServer(find_comfyui_directory(), Path(sys.argv[1]), *sys.argv[2:]) as server:
            time_full_size_search(server)
        return
    with tempfile.TemporaryDirectory() as directory, ComfyServer(find_comfyui_directory(), Path(directory)) as server:
        time_token_nodes(server)
        time_counting_nodes(server)
        time_editing_nodes(server)
        time_sampler_nodes(server)
        time_commands(server)
        time_api_calls(server)


if __name__ == "__main__":
    main()
