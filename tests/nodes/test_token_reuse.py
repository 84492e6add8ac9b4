"""Following a node's instructions reproduces a saved token's image."""

import re
import shutil

import pytest
from comfy_server import (
    ComfyServer,
    add_tensor_probe,
    create_builtin_graph,
    create_node,
    find_node_id,
    get_saved_prompt,
    get_token_filename,
)
from fixtures import DATA_DIRECTORY, create_token

from count_token.core.image_io.tensors import read_image
from count_token.core.tokens.file import encode_token_files, load_tokens

pytestmark = pytest.mark.comfyui
SEARCH_NODE = "IterativeOptimizeLoop"
SEARCH_TEMPLATE = "no_download_token_search"
REPRODUCE_TEMPLATE = "reproduce_saved_image"
SEARCH_CASES = [  # the workflow, the prompt, and the search node's inputs
    (SEARCH_TEMPLATE, "a photo of 12 birds", {}),
    (SEARCH_TEMPLATE, "a sketch of 22 cups", {}),
    (SEARCH_TEMPLATE, "a cartoon of one dog", {}),
    (SEARCH_TEMPLATE, "a painting of 3 cats and 2 oranges", {}),
    (SEARCH_TEMPLATE, "a photo of 6 cars", {"width": 320, "height": 192}),
    (SEARCH_TEMPLATE, "a photo of 9 bananas", {"steps": 4}),
    (SEARCH_TEMPLATE, "a photo of 5 apples", {"steps": 2, "sampler": "lcm"}),
    (SEARCH_TEMPLATE, "a photo of 7 apples", {"method": "paper", "budget": 13}),
    ("bbc4f20/sigmas", "a cartoon of 8 cats", {}),
    ("bbc4f20/sigmas", "a photo of 4 cups", {"sampler": "euler_ancestral"}),
]


def load_search_graph(server, text, workflow=SEARCH_TEMPLATE, **search_inputs):
    return server.load_workflow(workflow, CountTokenInject={"text": text}, IterativeOptimizeLoop=search_inputs)


def create_template_graph(server, instructions, probe_name):
    """Return the template that Save Count Token's `instructions` name, with their file and model."""
    pattern = r"open the (\S+) workflow, and choose (\S+) and the model (\S+),"
    template, file, model = re.search(pattern, instructions).groups()
    graph = server.load_workflow(template, LoadCountToken={"file": file}, LoadCountDemo={"model": model})
    return add_tensor_probe(graph, "VAEDecode", probe_name)


def create_graph_from_settings(instructions, probe_name):
    """Return a graph of built-in nodes with the prompt and the settings in Save Count Token's `instructions`."""
    pattern = r"with seed (\d+), (\d+) x (\d+), (\w+), cfg 1, and (?:SDTurboScheduler with (\d)|the .*?\((.+?)\))"
    seed, width, height, sampler, steps, sigmas = re.search(pattern, instructions).groups()
    loader = create_node("LoadCountDemo", model=re.search(r"the model (\S+),", instructions)[1])
    graph = create_builtin_graph(instructions.splitlines()[1], seed=int(seed), name=probe_name, loader=loader)
    graph["latent"]["inputs"] |= {"width": int(width), "height": int(height)}
    graph["sampler"]["inputs"]["sampler_name"] = sampler
    if steps:
        graph["sigmas"]["inputs"]["steps"] = int(steps)
    else:
        graph["sigmas"] = create_node("ManualSigmas", sigmas=sigmas)
    return graph


def find_graph_with_optimized_noise(server):
    for seed in range(40):
        graph = load_search_graph(server, "a photo of 8 cats and 8 dogs", seed=seed, budget=40)
        if "The noise differs" in server.run_graph(graph).outputs[SEARCH_NODE]["text"][0]:
            return graph
    pytest.fail("no search on seeds 0 to 39 ended with optimized noise")


def assert_probes_match(server, actual_name, expected_name):
    assert (server.load_tensor(actual_name) - server.load_tensor(expected_name)).abs().max() < 1e-4, actual_name


@pytest.mark.slow
def test_instructions_reproduce_image_after_restart(comfyui_directory, tmp_path):
    with ComfyServer(comfyui_directory, tmp_path) as server:
        graphs = [
            load_search_graph(server, text, workflow, seed=11 + index, **inputs)
            for index, (workflow, text, inputs) in enumerate(SEARCH_CASES)
        ]
        graphs.append(find_graph_with_optimized_noise(server))
        runs = [
            server.run_graph(add_tensor_probe(graph, SEARCH_NODE, f"searched{index}"))
            for index, graph in enumerate(graphs)
        ]
    texts = [run.outputs["SaveCountToken"]["text"][0] for run in runs]
    assert "needs the saved noise" in texts[-1]
    assert sum("Built-in nodes give" in text for text in texts) >= 5
    with ComfyServer(comfyui_directory, tmp_path) as server:
        for index, instructions in enumerate(texts):
            server.run_successfully(create_template_graph(server, instructions, f"template{index}"))
            assert_probes_match(server, f"template{index}", f"searched{index}")
            if "Built-in nodes give" in instructions:
                server.run_successfully(create_graph_from_settings(instructions, f"builtin{index}"))
                assert_probes_match(server, f"builtin{index}", f"searched{index}")


def test_search_outputs_reproduce_its_image(server):
    search_graph = find_graph_with_optimized_noise(server)
    search_id = find_node_id(search_graph, SEARCH_NODE)
    graph = create_builtin_graph("", seed=0, name="resampled")
    graph["sample"]["inputs"]["noise"] = [search_id, 3]
    graph["guider"]["inputs"]["conditioning"] = [search_id, 2]
    graph["decode_latent"] = create_node("VAEDecode", samples=[search_id, 1], vae=["1", 2])
    graph["latent_probe"] = create_node("SaveTensorProbe", images=["decode_latent", 0], name="decoded")
    graph["image_probe"] = create_node("SaveTensorProbe", images=[search_id, 0], name="searched")
    server.run_successfully(search_graph | graph)
    assert_probes_match(server, "resampled", "searched")
    assert_probes_match(server, "decoded", "searched")


def test_load_token_uses_selected_file_when_names_collide(server):
    run = server.run_graph(add_tensor_probe(load_search_graph(server, "a photo of 4 cups"), SEARCH_NODE, "original"))
    file_name = get_token_filename(run)
    token_directory = server.base_directory / "output" / "embeddings"

    def reproduce_image(file, probe_name):
        """Check that `file` gives the original image, and return its prompt."""
        graph = server.load_workflow(REPRODUCE_TEMPLATE, LoadCountToken={"file": file})
        outputs = server.run_graph(add_tensor_probe(graph, "VAEDecode", probe_name)).outputs
        assert_probes_match(server, probe_name, "original")
        return outputs["LoadCountToken"]["text"][0].splitlines()[0]

    assert reproduce_image(file_name, "unique_name") == get_saved_prompt(run)
    (other_token_data,) = encode_token_files([create_token("a photo of 4 cups")], "other").values()
    subdirectories = [token_directory / f"sub{index}" for index in range(12)]
    for directory in [*subdirectories, server.base_directory / "models" / "embeddings"]:
        directory.mkdir(parents=True, exist_ok=True)
        (directory / file_name).write_bytes(other_token_data)
    assert reproduce_image(f"{file_name} (in output)", "duplicate_name") != get_saved_prompt(run)
    shutil.copy(token_directory / file_name, token_directory / "sub0" / "my cups (best).safetensors")
    reproduce_image("sub0/my cups (best).safetensors", "special_characters")


def test_load_token_warns_about_unusable_format_1_files(server):
    embedding_directory = server.base_directory / "models" / "embeddings" / "released"
    shutil.copytree(DATA_DIRECTORY / "released", embedding_directory)
    (embedding_directory / "apples_00001_n4.safetensors").write_bytes(b"")
    for stem, expected_text in [("12_birds_00001", "Make it again"), ("apples_00001_n3", "files for 4 are missing")]:
        graph = server.load_workflow(REPRODUCE_TEMPLATE, LoadCountToken={"file": f"released/{stem}.safetensors"})
        ui = server.run_successfully(graph).outputs["LoadCountToken"]
        assert expected_text in ui["text"][0]
        assert ui["status"] == ["failed"]


def test_loaded_sampler_rejects_other_model(server):
    run = server.run_graph(load_search_graph(server, "a photo of 3 birds"))
    overrides = {"LoadCountToken": {"file": get_token_filename(run)}, "LoadCountDemo": {"model": "demo-base"}}
    run = server.run_graph(server.load_workflow(REPRODUCE_TEMPLATE, **overrides))
    assert 'made on the model "demo"' in run.error
    assert "SaveImage" not in run.outputs


@pytest.mark.parametrize(("name", "stem_format"), [("", "{}_dogs_00001"), ("my book", "my_book_{}_00001")])
def test_count_list_saves_outputs_per_count(server, demo_evaluator, name, stem_format):
    overrides = {"CountList": {"counts": "2, 4-5"}, "CountTokenInject": {"text": "a cartoon of 9 dogs"}}
    run = server.run_graph(server.load_workflow("bbc4f20/count_list", SaveCountToken={"name": name}, **overrides))
    output_directory = server.base_directory / "output"
    for count, saved in zip((2, 4, 5), run.outputs["SaveImage"]["images"], strict=True):
        assert saved["filename"].startswith(f"{count}_dogs_0")
        image = read_image(output_directory / saved["filename"])[0]
        assert demo_evaluator.evaluate_image(image, ["dogs"]).counts == (count,)
        (token,) = load_tokens(output_directory / "embeddings" / f"{stem_format.format(count)}.safetensors").tokens
        assert token.prompt.counts == (count,)
