"""The templates in a running ComfyUI server."""

import json
from contextlib import closing

import pytest
import websocket
from comfy_server import (
    CORRECT_BASELINE_SEED,
    REPOSITORY_ROOT,
    TEMPLATE_NAMES,
    ComfyServer,
    add_tensor_probe,
    create_builtin_graph,
    create_node,
    find_node_id,
    get_saved_prompt,
    get_token_filename,
)
from hub_server import HubServer
from PIL import Image

from count_token.core.image_io.tensors import read_image
from count_token.core.tokens.file import load_tokens

pytestmark = pytest.mark.comfyui
SEARCH_NODE = "IterativeOptimizeLoop"
SEARCH_TEMPLATE = "no_download_token_search"
TRAINING_TEMPLATE = "no_download_train_token"


def load_search_graph(server, **search_inputs):
    return server.load_workflow(SEARCH_TEMPLATE, IterativeOptimizeLoop=search_inputs)


def count_apples(server, evaluator, tensor_name):
    return evaluator.evaluate_image(server.load_tensor(tensor_name).movedim(-1, 1), ["apples"]).counts[0]


def compute_max_difference(server, first_name, second_name):
    return (server.load_tensor(first_name) - server.load_tensor(second_name)).abs().max()


@pytest.fixture(scope="module")
def search_run(server):
    """A run of the search template, whose seed is 0. Its image is saved as "search_result"."""
    graph = load_search_graph(server, budget=149)  # no other test uses this value, so the run is not cached
    graph[find_node_id(graph, "SaveCountToken")]["inputs"]["name"] = "my tokens/7 red apples (v2)"
    return server.run_successfully(add_tensor_probe(graph, SEARCH_NODE, "search_result"))


def test_search_template_corrects_count(server, search_run, demo_evaluator):
    assert search_run.outputs[SEARCH_NODE]["text"][0].startswith("Verified: 7 apples.")
    assert search_run.outputs[SEARCH_NODE]["status"] == ["verified"]
    server.run_successfully(create_builtin_graph("a photo of 7 apples", seed=0, name="baseline"))
    assert count_apples(server, demo_evaluator, "baseline") > 7
    assert count_apples(server, demo_evaluator, "search_result") == 7


def test_search_reports_progress(search_run):
    assert search_run.preview_count > 1
    assert " → " in search_run.progress_lines[-1]
    assert search_run.progress_lines[-1].endswith("7, target 7")


def test_builtin_nodes_reproduce_search_result(server, search_run):
    server.run_successfully(create_builtin_graph(get_saved_prompt(search_run), seed=0, name="builtin"))
    assert compute_max_difference(server, "search_result", "builtin") < 1e-4


def test_progress_is_sent_only_to_requesting_client(server):
    other_client = websocket.create_connection(f"ws://127.0.0.1:{server.port}/ws?clientId=other", timeout=0.5)
    assert server.run_graph(load_search_graph(server, seed=99, budget=4)).progress_lines
    with closing(other_client), pytest.raises(websocket.WebSocketTimeoutException):
        while True:
            assert isinstance(other_client.recv(), str)  # previews and progress lines are binary


def test_search_uses_defaults_when_optional_inputs_are_omitted(server):
    graph = load_search_graph(server, seed=CORRECT_BASELINE_SEED, steps=1)
    del graph[find_node_id(graph, SEARCH_NODE)]["inputs"]["sampler"]
    del graph[find_node_id(graph, "LoadCountDemo")]["inputs"]["model"]
    assert server.run_graph(graph).outputs[SEARCH_NODE]["text"][0].startswith("Verified: 7 apples.")


def test_saved_files_agree_with_search_status(server):
    verified_flags = set()
    for seed in range(4):
        graph = load_search_graph(server, seed=seed, budget=4)
        run = server.run_graph(graph)
        filename = run.outputs["SaveImage"]["images"][0]["filename"]
        is_verified = run.outputs[SEARCH_NODE]["status"] == ["verified"]
        with Image.open(server.base_directory / "output" / filename) as image:
            (metadata,) = json.loads(image.info["prompt"])[find_node_id(graph, SEARCH_NODE)]["_meta"]["count_token"]
        assert metadata["verified"] == is_verified
        assert metadata["verdict"] == run.outputs[SEARCH_NODE]["text"][0]
        assert is_verified == ("unverified" not in filename) == ("unverified" not in get_token_filename(run))
        verified_flags.add(is_verified)
    assert verified_flags == {True, False}


@pytest.mark.parametrize(
    ("search_inputs", "is_search_verified"),
    [({"seed": 1, "budget": 1}, False), ({"seed": CORRECT_BASELINE_SEED}, True)],
)
def test_turbo_template_edits_only_wrong_count(server, demo_evaluator, search_inputs, is_search_verified):
    """The demo model samples like SDXL-Turbo at half its resolution."""
    overrides = {"FixCount": {"resolution": 256}, SEARCH_NODE: search_inputs}
    graph = server.load_workflow("sdxl_turbo_save_embedding", **overrides)
    graph[find_node_id(graph, "CheckpointLoaderSimple")] = create_node("LoadCountDemo")
    graph["searched"] = create_node("SaveTensorProbe", images=[find_node_id(graph, SEARCH_NODE), 0], name="searched")
    run = server.run_successfully(add_tensor_probe(graph, "FixCount", "fixed"))
    assert (run.outputs[SEARCH_NODE]["status"] == ["verified"]) == is_search_verified
    assert run.outputs["FixCount"]["status"] == ["verified"]
    assert server.load_tensor("fixed").equal(server.load_tensor("searched")) == is_search_verified
    path = server.base_directory / "output" / run.outputs["SaveImage"]["images"][0]["filename"]
    assert path.name.startswith("7_apples_0")
    assert demo_evaluator.evaluate_image(read_image(path)[0], ["apples"]).counts == (7,)
    assert (server.base_directory / "output" / "embeddings" / get_token_filename(run)).exists()


def test_save_token_rewrites_only_deleted_files(server):
    graph = server.load_workflow("bbc4f20/count_list", CountList={"counts": "2-3"}, SaveCountToken={"name": "again"})
    directory = server.base_directory / "output" / "embeddings"
    for _ in range(3):
        run = server.run_graph(graph)
        assert sorted(path.stem for path in directory.glob("again*")) == ["again_2_00001", "again_3_00001"]
        (directory / get_token_filename(run)).unlink()


@pytest.fixture(scope="module")
def training_run(server):
    """A training for counts 4 and 5 that was resumed after a cancel at its eighth render."""
    graph = server.load_workflow(TRAINING_TEMPLATE, MetaDomainTrainer={"budget": 30, "counts": "4-5"})
    assert server.run_graph(graph, cancel_after_previews=8).status == "interrupted"
    return server.run_successfully(graph)


def create_injection_graph(text, token_filename):
    graph = create_builtin_graph("", seed=1, name="injected")
    graph["token"] = create_node("LoadCountToken", file=token_filename)
    graph["inject"] = create_node("CountTokenInject", clip=["1", 1], text=text, token=["token", 0])
    graph["guider"]["inputs"]["conditioning"] = ["inject", 1]
    return graph


def test_training_resumes_after_cancel(training_run):
    assert training_run.preview_count <= 61 - 8


def test_injected_tokens_match_builtin_embeddings(server, training_run):
    text = get_saved_prompt(training_run).replace("photo", "sketch")
    assert text.count("embedding:") == 2
    text_without_style = " ".join(word for word in text.split() if not word.endswith("_style"))
    server.run_graph(create_builtin_graph(text, seed=1, name="both_tokens"))
    server.run_graph(create_builtin_graph(text_without_style, seed=1, name="without_style"))
    run = server.run_graph(create_injection_graph("a sketch of four apples", get_token_filename(training_run)))
    assert "the baseline's is" in run.outputs["LoadCountToken"]["text"][0]
    difference = compute_max_difference(server, "both_tokens", "injected")
    assert difference < 1e-4
    assert difference < compute_max_difference(server, "both_tokens", "without_style") / 10


def test_inject_rejects_count_outside_token_set(server, training_run):
    run = server.run_graph(create_injection_graph("6 apples", get_token_filename(training_run)))
    assert "the token is for 4, 5" in run.error


def test_training_cache_is_kept_until_tokens_are_saved(server):
    graph = server.load_workflow(TRAINING_TEMPLATE, MetaDomainTrainer={"budget": 30, "seed": 77})
    token_directory = server.base_directory / "output" / "embeddings"
    cache_directory = server.base_directory / "output" / ".count_token_resume"
    token_directory.mkdir(parents=True, exist_ok=True)
    backup_directory = token_directory.rename(token_directory.with_name("backup"))
    token_directory.touch()
    try:
        assert "Cannot write to" in server.run_graph(graph).error
        assert len(list(cache_directory.iterdir())) == 1
    finally:
        token_directory.unlink()
        backup_directory.rename(token_directory)
    server.run_successfully(graph)
    assert not list(cache_directory.iterdir())


@pytest.fixture(scope="module")
def hub():
    with HubServer() as hub:
        hub.files = {"config.json": b"{}", "preprocessor_config.json": b"{}", "model.safetensors": bytes(16 * 2**20)}
        yield hub


@pytest.fixture(scope="module")
def hub_client(comfyui_directory, tmp_path_factory, hub):
    """A server that downloads from `hub`."""
    directory = tmp_path_factory.mktemp("hub_client")
    with ComfyServer(comfyui_directory, directory, environment=hub.get_environment(directory / "cache")) as server:
        yield server


def create_count_graph():
    return {
        "image": create_node("EmptyImage", width=64, height=64, batch_size=1, color=0),
        "count": create_node("CountObjects", images=["image", 0], noun="cats"),
    }


def test_download_error_names_manual_directory(hub, hub_client):
    hub.fault = "forbidden"
    assert "models/count_token/detr-resnet-50" in hub_client.run_graph(create_count_graph()).error.replace("\\", "/")


def test_stalled_download_can_be_cancelled(hub, hub_client):
    hub.fault = "stalled"
    run = hub_client.run_graph(create_count_graph(), cancel_at_text="Downloading facebook/detr-resnet-50: 10 of 17 MB")
    assert run.status == "interrupted"
    assert hub.stalled.is_set()


def test_server_lists_templates(server):
    assert sorted(server.request_json("/workflow_templates")["count-token"]) == TEMPLATE_NAMES
    for name in TEMPLATE_NAMES:
        assert server.request_json(f"/api/workflow_templates/count-token/{name}.json")["nodes"]
    assert sorted(path.stem for path in REPOSITORY_ROOT.glob("workflows/*.jpg")) == TEMPLATE_NAMES


def test_server_lists_front_end_extension(server):
    assert "/extensions/count-token/count_token.js" in server.request_json("/extensions")


@pytest.mark.slow
def test_server_stays_stable_over_thirty_mixed_runs(server):
    cases = [  # template, prompt, inputs of the search or the sampler, expected status
        (SEARCH_TEMPLATE, "5 cups", {"budget": 15}, "success"),
        (SEARCH_TEMPLATE, "60 cups", {"budget": 900}, "interrupted"),
        (SEARCH_TEMPLATE, "5 giraffes", {"budget": 15}, "error"),
        (SEARCH_TEMPLATE, "9 cats", {"budget": 15, "method": "paper"}, "success"),
        ("no_download_count_sampler", "12 birds", {"steps": 8, "retype": True}, "success"),
        ("no_download_count_sampler", "20 cars", {"steps": 8, "retype": False}, "success"),
    ]
    server.run_graph(create_builtin_graph("a cartoon of 3 cats", seed=9, name="before"))
    memory_mib = []
    for round_index in range(5):
        for seed, (template, text, inputs, expected_status) in enumerate(cases, round_index * len(cases)):
            overrides = dict.fromkeys((SEARCH_NODE, "CountSampler"), inputs | {"seed": seed})
            graph = server.load_workflow(template, CountTokenInject={"text": text}, **overrides)
            run = server.run_graph(graph, cancel_after_previews=3 if expected_status == "interrupted" else None)
            assert run.status == expected_status, run.error
            if expected_status == "error":
                assert 'cannot draw "giraffes"' in run.error
        server.run_successfully(create_builtin_graph("a cartoon of 3 cats", seed=9, name=f"after{round_index}"))
        assert server.load_tensor(f"after{round_index}").equal(server.load_tensor("before"))
        memory_mib.append(server.get_memory_mib())
    assert memory_mib[-1] - memory_mib[1] < 100, memory_mib
    paths = list((server.base_directory / "output" / "embeddings").glob("*.*"))
    assert len(paths) >= 10
    assert all(load_tokens(path).tokens for path in paths)


@pytest.mark.slow
def test_gradient_is_independent_of_server_flags(server, comfyui_directory, tmp_path):
    flags = "--use-quad-cross-attention", "--disable-smart-memory", "--cache-none"
    with ComfyServer(comfyui_directory, tmp_path, *flags) as other_server:
        gradient = other_server.compute_gradient(SEARCH_TEMPLATE)
    expected = server.compute_gradient(SEARCH_TEMPLATE)
    assert expected.any()
    assert (gradient - expected).norm() < 1e-4 * expected.norm()
