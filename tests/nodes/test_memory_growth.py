"""The memory of a ComfyUI server over 30 mixed runs, beside that of as many built-in runs. `pytest -s` prints both."""

from itertools import product
from statistics import linear_regression

import pytest
from comfy_server import ComfyServer, create_node

pytestmark = [pytest.mark.comfyui, pytest.mark.slow]
ROUND_COUNT = 3  # after one round that loads every model
NOUNS = "apples", "cats", "cups", "birds"  # one for each round
MAX_EXTRA_MIB_PER_RUN = {"tensor_mib": 0.02, "rss_mib": 1.0}  # one 256 px image is 0.75 MiB
CASES = [  # the graph's type, the prompt's count, the image's size, the expected status
    ("inject", 3, 256, "success"),
    ("inject", 16, 256, "success"),
    ("expansion", 2, 256, "success"),
    ("expansion", 16, 256, "success"),
    ("expansion", 20, 256, "interrupted"),
    ("fix", 5, 256, "success"),
    ("count", 4, 320, "success"),
    ("arrange", 9, 256, "success"),
    ("inject", 6, 192, "success"),
    ("error", 5, 256, "error"),
]


def create_graph(graph_type, *, count, noun, size, seed):
    """Return a graph on the demo's models. The type "builtin" samples and decodes with built-in nodes alone."""
    text = f"a photo of {count} {noun}"
    inputs = {"model": ["demo", 0], "positive": ["positive", 0], "negative": ["negative", 0], "seed": seed, "steps": 8}
    inputs |= {"latent_image": ["latent", 0], "cfg": 3.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1}
    graph = {
        "demo": create_node("LoadCountDemo", model="demo-base"),
        "prompt": create_node("CountTokenInject", clip=["demo", 1], text=text),
        "positive": create_node("CLIPTextEncode", clip=["demo", 1], text=text),
        "negative": create_node("CLIPTextEncode", clip=["demo", 1], text=""),
        "latent": create_node("EmptyLatentImage", width=size, height=size, batch_size=1),
        "sampler": create_node("KSampler", **inputs),
        "decode": create_node("VAEDecode", samples=["sampler", 0], vae=["demo", 2]),
    }
    sampler_inputs = inputs | {"prompt": ["prompt", 0], "vae": ["demo", 2], "budget": 4, "arrange": "off"}
    edit_inputs = {"model": ["demo", 0], "vae": ["demo", 2], "prompt": ["prompt", 0], "noun": "", "seed": seed}
    output = ["node", 0]
    if graph_type in ("builtin", "inject", "expansion"):
        output = ["decode", 0]
    if graph_type == "inject":
        graph["sampler"] = create_node("CountSampler", **sampler_inputs | {"positive": ["prompt", 1]})
    elif graph_type == "expansion":
        graph["prompt"] = create_node("CountPrompt", text=text)
        graph["positive"]["inputs"]["text"] = ["prompt", 1]
        graph["sampler"] = create_node("CountSampler", **sampler_inputs)
    elif graph_type == "fix":
        graph["node"] = create_node("FixCount", images=["decode", 0], count=0, steps=8, **edit_inputs)
    elif graph_type == "arrange":
        layout = {"layout": "scattered", "size": 0, "width": size, "height": size}
        graph["node"] = create_node("ArrangeCount", count=0, steps=8, **layout, **edit_inputs)
    elif graph_type in ("count", "error"):
        noun = noun if graph_type == "count" else "giraffes"  # which the demo's counter does not know
        graph["node"] = create_node("CountObjects", images=["decode", 0], noun=noun, counter=["demo", 3])
        output = ["node", 2]
    return graph | {"preview": create_node("PreviewImage", images=output)}


def measure_slopes(server, *, is_builtin):
    """Run every case in each round, and return the growth per run of each measurement of /test/memory."""
    measurements = []
    has_expanded = False
    for seed, (round_index, case) in enumerate(product(range(ROUND_COUNT + 1), CASES)):
        graph_type, count, size, status = ("builtin", *case[1:3], "success") if is_builtin else case
        size += 0 if size == 256 else 16 * round_index
        graph = create_graph(graph_type, count=count, noun=NOUNS[round_index], size=size, seed=seed)
        run = server.run_graph(graph, cancel_at_text='Sampling "' if status == "interrupted" else None)
        assert run.status == status, run.error
        has_expanded |= any(data.get("node") not in (None, *graph) for _, _, data in run.events)
        if case is CASES[-1]:
            measurements.append(server.request_json("/test/memory"))
    assert has_expanded != is_builtin
    run_counts = [len(CASES) * index for index in range(len(measurements))]
    slopes = {}
    for key in measurements[0]:
        values = [round(measurement[key], 2) for measurement in measurements]
        slopes[key] = linear_regression(run_counts, values).slope
        print(f"{'built-in' if is_builtin else 'mixed'} {key}: {values}, {slopes[key]:+.3f} per run")
    return slopes


def test_memory_is_flat_over_thirty_mixed_runs(comfyui_directory, tmp_path):
    """ComfyUI's default cache keeps old outputs until RAM is low. The classic one keeps only the last run's."""
    with ComfyServer(comfyui_directory, tmp_path, "--cache-classic") as server:
        slopes = measure_slopes(server, is_builtin=False)
        builtin_slopes = measure_slopes(server, is_builtin=True)
    for key, max_extra_mib in MAX_EXTRA_MIB_PER_RUN.items():
        assert slopes[key] < max(0, builtin_slopes[key]) + max_extra_mib, key
