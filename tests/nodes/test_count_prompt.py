"""Count Prompt with the user's encoder, under ComfyUI's executor. A stub counter forces each strategy."""

import json
from uuid import uuid4

import pytest
import torch
from comfy_server import ComfyServer, create_node
from node_runner import SamplerInputs, assert_tensors_match, run_node
from PIL import Image
from stub_counter import StubCounter

from count_token.core.errors import InvalidInputError
from count_token.core.model_loader import CounterConfig

pytestmark = pytest.mark.comfyui
KSAMPLER_INPUTS = {"seed": 3, "steps": 2, "cfg": 2.0, "sampler_name": "euler", "scheduler": "simple", "denoise": 1.0}
CLIP = ["demo", 1]


def create_shared_nodes(text, batch_size=1):
    """Return the nodes before a sampler. The negative is derived from the positive, as in distilled models' graphs."""
    return {
        "demo": create_node("LoadCountDemo", model="demo-base"),
        "encode": create_node("CLIPTextEncode", clip=CLIP, text=text),
        "style": create_node("CLIPTextEncode", clip=CLIP, text="a sketch"),
        "positive": create_node("ConditioningConcat", conditioning_to=["encode", 0], conditioning_from=["style", 0]),
        "negative": create_node("ConditioningZeroOut", conditioning=["positive", 0]),
        "latent": create_node("EmptyLatentImage", width=64, height=64, batch_size=batch_size),
    }


def create_sampler_node(class_type, **inputs):
    links = {"model": ["demo", 0], "positive": ["positive", 0], "negative": ["negative", 0]}
    return create_node(class_type, **KSAMPLER_INPUTS | links | {"latent_image": ["latent", 0]} | inputs)


def create_graph(text, counts, *, batch_size=1, **sampler_inputs):
    """Return a graph with Count Prompt and Count Sampler, whose counter gives the comma-separated `counts` in turn."""
    inputs = {"prompt": ["prompt", 0], "vae": ["demo", 2], "counter": ["counter", 0], "edit": False, "arrange": "off"}
    return create_shared_nodes(["prompt", 1], batch_size) | {
        "prompt": create_node("CountPrompt", text=text),
        "counter": create_node("StubCounterLoader", counts=counts, run_id=uuid4().hex),
        "sample": create_sampler_node("CountSampler", **inputs | sampler_inputs),
        "probe": create_node("SaveTensorProbe", images=["sample", 1], name="actual"),
        "verdict": create_node("PreviewAny", source=["sample", 4]),
    }


def render_with_builtin_nodes(server, text, batch_size=1):
    graph = create_shared_nodes(text, batch_size) | {
        "sample": create_sampler_node("KSampler"),
        "decode": create_node("VAEDecode", samples=["sample", 0], vae=["demo", 2]),
        uuid4().hex: create_node("SaveTensorProbe", images=["decode", 0], name=(name := uuid4().hex)),
    }
    server.run_successfully(graph)
    return server.load_tensor(name)


def list_executed_nodes(run):
    return [data["node"] for _, event_type, data in run.events if event_type == "executing" and data["node"]]


def count_resumptions(run):
    return len({node_id for node_id in list_executed_nodes(run) if node_id.endswith("resume")})


def get_summary(run):
    return run.outputs["PreviewAny"]["text"][0]


def test_correct_count_gives_builtin_image_without_expansion(server):
    run = server.run_successfully(create_graph("a photo of 5 apples", "5"))
    assert count_resumptions(run) == 0
    assert_tensors_match(server.load_tensor("actual"), render_with_builtin_nodes(server, "a photo of 5 apples"))


def test_three_rewrites_share_one_visit_to_encoder(server):
    run = server.run_successfully(create_graph("a photo of 5 apples", "6,4,7,5", new_seeds=False))
    assert "retype 4 (4) → retype 3 (7) → retype 6 (5)" in get_summary(run)
    assert count_resumptions(run) == 1
    assert_tensors_match(server.load_tensor("actual"), render_with_builtin_nodes(server, "a photo of 6 apples"))


def test_unexpected_rewrite_visits_encoder_again(server):
    run = server.run_successfully(create_graph("a photo of 9 apples", "1,13,9", new_seeds=False))
    rewritten_text = get_summary(run).split('"')[1]
    assert count_resumptions(run) == 2
    assert_tensors_match(server.load_tensor("actual"), render_with_builtin_nodes(server, rewritten_text))


def test_rewrite_changes_every_mention_in_enhanced_text(server):
    graph = create_graph("5 apples", "6,5")
    suffix = ". All five apples are red."
    graph["enhancer"] = create_node("StringConcatenate", string_a=["prompt", 1], string_b=suffix, delimiter="")
    graph["encode"]["inputs"]["text"] = ["enhancer", 0]
    run = server.run_successfully(graph)
    assert list_executed_nodes(run).count("enhancer") == 1
    expected = render_with_builtin_nodes(server, "4 apples. All 4 apples are red.")
    assert_tensors_match(server.load_tensor("actual"), expected)


def test_rewrite_skips_inactive_branch_of_switch(server):
    graph = create_graph("a photo of 5 apples", "6,5")
    graph["enhancer"] = create_node("StringConcatenate", string_a=["prompt", 1], string_b=uuid4().hex, delimiter=" ")
    graph["other"] = create_node("CLIPTextEncode", clip=CLIP, text=["enhancer", 0])
    graph["switch"] = create_node("ComfySwitchNode", switch=False, on_false=["encode", 0], on_true=["other", 0])
    graph["positive"]["inputs"]["conditioning_to"] = ["switch", 0]
    run = server.run_successfully(graph)
    assert "enhancer" not in list_executed_nodes(run)
    assert_tensors_match(server.load_tensor("actual"), render_with_builtin_nodes(server, "a photo of 4 apples"))


def test_advanced_sampler_rewrites_through_guider(server):
    graph = create_graph("a photo of 5 apples", "6,5")
    inputs = graph["sample"]["inputs"]
    model = inputs.pop("model")
    graph |= {
        "noise": create_node("RandomNoise", noise_seed=3),
        "guider": create_node("CFGGuider", model=model, positive=["positive", 0], negative=["negative", 0], cfg=2.0),
        "sampler": create_node("KSamplerSelect", sampler_name="euler"),
        "sigmas": create_node("BasicScheduler", model=model, scheduler="simple", steps=2, denoise=1.0),
    }
    inputs = {name: value for name, value in inputs.items() if name not in (*KSAMPLER_INPUTS, "positive", "negative")}
    links = {name: [name, 0] for name in ("noise", "guider", "sampler", "sigmas")}
    server.run_successfully(graph | {"sample": create_node("CountSamplerAdvanced", **inputs | links)})
    assert_tensors_match(server.load_tensor("actual"), render_with_builtin_nodes(server, "a photo of 4 apples"))


def test_batch_rewrites_only_wrong_image(server):
    run = server.run_successfully(create_graph("a photo of 5 apples", "5,6,5", batch_size=2))
    assert count_resumptions(run) == 1
    actual = server.load_tensor("actual")
    assert_tensors_match(actual[0], render_with_builtin_nodes(server, "a photo of 5 apples", batch_size=2)[0])
    assert_tensors_match(actual[1], render_with_builtin_nodes(server, "a photo of 4 apples", batch_size=2)[1])


def test_list_of_counts_keeps_order_in_saved_files(server):
    """The first call pauses, and so ends after the second and third."""
    graph = create_graph("a photo of 5 apples", "4,4,5,3")
    graph["counts"] = create_node("CountList", counts="3-5")
    graph["prompt"]["inputs"]["count"] = ["counts", 0]
    graph["save"] = create_node("SaveImage", images=["sample", 1], filename_prefix=["sample", 6])
    run = server.run_successfully(graph, extra_data={"extra_pnginfo": {}})
    images = [Image.open(server.base_directory / "output" / f["filename"]) for f in run.outputs["SaveImage"]["images"]]
    entries = [json.loads(image.info["count_token"])[0] for image in images]
    assert [entry["name"] for entry in entries] == ["3_apples", "4_apples", "5_apples"]
    assert ['"a photo of 2 apples"' in entry["verdict"] for entry in entries] == [True, False, False]


def test_cached_sampler_resends_result_of_expansion(server):
    graph = create_graph("a photo of 5 apples", "6,5")
    summary = get_summary(server.run_successfully(graph))
    run = server.run_successfully(graph)
    assert list_executed_nodes(run) == []
    ((payload,),) = run.outputs["CountSampler"]["deferred"]
    assert (payload["text"], payload["status"]) == ([summary], ["verified"])


@pytest.mark.parametrize(
    ("encoder", "slot"),
    [
        (create_node("CLIPTextEncode", clip=CLIP, text="a photo of 5 apples"), 0),
        (create_node("CountTokenInject", clip=CLIP, text=["prompt", 1]), 1),
    ],
)
def test_encoder_that_cannot_be_rerun_disables_rewriting(server, encoder, slot):
    graph = create_graph("a photo of 5 apples", "6", new_seeds=False) | {"encode": encoder}
    graph["positive"]["inputs"]["conditioning_to"] = ["encode", slot]
    summary = get_summary(server.run_successfully(graph))
    assert summary.startswith("MISS")
    assert "connect Count Prompt's `text`" in summary


@pytest.mark.parametrize(
    ("positive_id", "has_enhancer", "is_arranged"),
    [("encode", False, True), ("encode", True, False), ("positive", False, False)],
)
def test_automatic_arranging_needs_prompt_alone(server, positive_id, has_enhancer, is_arranged):
    options = {"arrange": "auto", "retype": False, "new_seeds": False, "positive": [positive_id, 0]}
    graph = create_graph("a photo of 5 apples", "15", **options)
    if has_enhancer:
        graph["enhancer"] = create_node("StringConcatenate", string_a=["prompt", 1], string_b="in a hat", delimiter=" ")
        graph["encode"]["inputs"]["text"] = ["enhancer", 0]
    run = server.run_successfully(graph)
    assert ("Laying out" in run.progress_lines) == is_arranged


def test_resumed_sampler_can_be_cancelled(server):
    graph = create_graph("a photo of 5 apples", "6", steps=8)
    assert server.run_graph(graph, cancel_at_text='Sampling "').status == "interrupted"


@pytest.mark.slow
@pytest.mark.parametrize("flags", [["--cache-none"], ["--cache-classic"], ["--cache-lru", "3"]])
def test_rewrite_works_with_every_cache_mode(comfyui_directory, tmp_path, flags):
    with ComfyServer(comfyui_directory, tmp_path, *flags) as server:
        test_unexpected_rewrite_visits_encoder_again(server)


def run_instruction(text, counter, image_count=1):
    source = torch.zeros(image_count, 64, 64, 3)
    return run_node("CountPrompt", text=text, source=source, counter=CounterConfig(exemplar_counter=counter))


@pytest.mark.usefixtures("inference_mode")
@pytest.mark.parametrize(("text", "expected_count"), [("Add two apples", 7), ("remove one apple", 4), ("3 apples", 3)])
def test_instruction_is_counted_against_source(text, expected_count):
    counter = StubCounter(5)
    result = run_instruction(text, counter)
    assert (result["prompt"].prompt.counts, result["text"]) == ((expected_count,), text)
    assert counter.verify_call_count == (text != "3 apples")


@pytest.mark.usefixtures("inference_mode")
def test_instruction_rejects_sources_with_different_counts():
    with pytest.raises(InvalidInputError, match="hold 4 to 5 apples"):
        run_instruction("add two apples", StubCounter(5, 4), image_count=2)


def test_inject_encodes_likely_texts_between_first_two_renders(demo_models, monkeypatch):
    inputs = SamplerInputs(demo_models, size=64, steps=1, cfg=1.0)
    counter = StubCounter(6, 4, 7, 5)
    encode_tokens = inputs.clip.encode_from_tokens_scheduled
    counts_at_encoding = []

    def record_encoding(tokens):
        counts_at_encoding.append(counter.verify_call_count)
        return encode_tokens(tokens)

    monkeypatch.setattr(inputs.clip, "encode_from_tokens_scheduled", record_encoding)
    options = {"counter": CounterConfig(exemplar_counter=counter), "edit": False, "arrange": "off", "new_seeds": False}
    assert inputs.run_count_sampler(**options)["summary"].count("→ retype") == 3
    assert set(counts_at_encoding) == {1}


def test_token_search_names_missing_clip(demo_models):
    model, _, vae = demo_models
    prompt = run_node("CountPrompt", text="7 apples")["prompt"]
    with pytest.raises(InvalidInputError, match="Count Prompt, which has no CLIP"):
        run_node("IterativeOptimizeLoop", model=model, vae=vae, prompt=prompt)
