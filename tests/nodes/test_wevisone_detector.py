"""Host Counter on a small random WeVisOne-VL, against ComfyUI's WeVisOne-VL Detect node."""

from random import Random

import pytest
import torch
from fixtures import draw_scene
from model_families import create_wevisone_clip
from node_runner import run_node

from count_token.core.errors import InvalidInputError
from count_token.counters.calibration import COUNT_THRESHOLD, HIGH_THRESHOLD

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("inference_mode")]
IMAGE = draw_scene(apple=5, cat=2)[..., :200, :]
SHORT_ANSWER_TOKENS = 6  # random weights never generate the stop token
FIRST_BOX = "<100><200><300><400>"
SECOND_BOX = "<500><0><1000><1000>"
TWO_BOX_ANSWER = f"<ref>apples</ref><box>{FIRST_BOX},{SECOND_BOX}</box>\nTotal number: 2."


@pytest.fixture(scope="module")
def clip(comfy_nodes):
    with torch.inference_mode():
        return create_wevisone_clip()


@pytest.fixture
def detector(clip):
    return run_node("HostCounter", clip=clip)["counter"].external_detector


@pytest.fixture
def transformer(clip):
    return clip.cond_stage_model.qwen3vl_2b.transformer


@pytest.fixture
def short_answers(monkeypatch):
    monkeypatch.setattr("count_token.nodes.wevisone_detector.MAX_ANSWER_TOKENS", SHORT_ANSWER_TOKENS)


@pytest.fixture
def set_answers(clip, monkeypatch):
    """A function that replaces generation with its texts in turn. The last text repeats."""

    def replace_generation(*texts):
        answers = [clip.tokenizer.qwen3vl_2b.tokenizer(text + "<|im_end|>")["input_ids"] for text in texts]

        def generate(tokens, max_length, **_):
            return (answers.pop(0) if len(answers) > 1 else answers[0])[:max_length]

        monkeypatch.setattr(clip.cond_stage_model, "generate", generate)

    return replace_generation


def run_builtin_node(clip, query="apples", **inputs):
    """Return the xyxy boxes [N, 4] of the built-in node."""
    from comfy_extras.nodes_wevisone import WeVisOneDetect

    (bboxes,) = WeVisOneDetect.execute(clip, IMAGE.movedim(1, -1), "count_box", query, False, **inputs).result[1]
    corners = [[box["x"], box["y"], box["x"] + box["width"], box["y"] + box["height"]] for box in bboxes]
    return torch.tensor(corners).view(-1, 4)


def get_counted_boxes(output, image_index=0, noun_index=0):
    return output.boxes[image_index, output.scores[image_index, :, noun_index] > COUNT_THRESHOLD]


def test_generation_matches_builtin_node(clip, detector, transformer, monkeypatch):
    """Compares the prompt's token ids, its embeddings with the image's, every decoding option, and the answer."""
    calls = []
    generate = transformer.generate

    def record_generation(embeds, do_sample, max_length, *options, **keywords):
        token_ids = generate(embeds, do_sample, SHORT_ANSWER_TOKENS, *options, **keywords)
        calls.append((embeds, do_sample, max_length, options, keywords, token_ids))
        return token_ids

    monkeypatch.setattr(transformer, "generate", record_generation)
    run_builtin_node(clip, "wine glasses")
    with torch.inference_mode(False):  # as the pipelines call it
        detector.detect_boxes(IMAGE.clone().requires_grad_(), ["wine glass"])
    expected, actual = calls
    torch.testing.assert_close(actual, expected, rtol=0, atol=0)
    assert "How many wine glasses in the image?" in clip.decode(actual[4]["initial_tokens"])
    assert len(set(actual[5])) > 1


@pytest.mark.parametrize(
    ("answer", "expected_count"),
    [
        (TWO_BOX_ANSWER, 2),
        (f"<ref>apples</ref><box>{FIRST_BOX},{FIRST_BOX}</box>", 2),
        (f"<ref>a</ref><box>{FIRST_BOX}</box>, <ref></ref><box>{SECOND_BOX}</box>", 2),
        (f"<ref>apples</ref><box>{FIRST_BOX},<500><0><10", 1),
        (f"<ref>apples</ref><box><300><200><100><400>,<5><5><5><5>,<1><2><3>,{SECOND_BOX}</box>", 1),
        ("<ref>apples</ref><box>none</box>", 0),
        ("<ref>apples</ref><point><100><200></point>", 0),
        (f"<box>{FIRST_BOX}</box>", 0),
        ("There are 3 apples.", 0),
        ("", 0),
    ],
)
def test_boxes_match_builtin_node(clip, detector, set_answers, answer, expected_count):
    set_answers(answer)
    boxes = get_counted_boxes(detector.detect_boxes(IMAGE, ["apples"]))
    assert len(boxes) == expected_count
    torch.testing.assert_close(boxes, run_builtin_node(clip))


def test_boxes_match_builtin_node_on_random_answers(clip, detector, set_answers):
    rng = Random(0)
    parts = [FIRST_BOX, SECOND_BOX, "<7>", "<999>", ",", ",", "</box>", "<box>", "<ref>a</ref><box>", "none", "<"]
    counts = set()
    for _ in range(50):
        set_answers("<ref>apples</ref><box>" + "".join(rng.choices(parts, k=rng.randrange(12))))
        boxes = get_counted_boxes(detector.detect_boxes(IMAGE, ["apples"]))
        torch.testing.assert_close(boxes, run_builtin_node(clip))
        counts.add(len(boxes))
    assert {0, 1, 2} <= counts


def test_truncated_answer_gives_unstable_scores(clip, detector, set_answers):
    set_answers("<ref>apples</ref><box>" + f"{FIRST_BOX}," * 1000)
    output = detector.detect_boxes(IMAGE, ["apples"])
    torch.testing.assert_close(get_counted_boxes(output), run_builtin_node(clip))
    assert 800 < len(get_counted_boxes(output)) < 1000
    assert output.scores.max() < HIGH_THRESHOLD


def test_batch_keeps_boxes_with_their_image_and_noun(detector, set_answers):
    set_answers(TWO_BOX_ANSWER, f"<ref>cats</ref><box>{SECOND_BOX}</box>", "", f"<ref>cats</ref><box>{FIRST_BOX}</box>")
    output = detector.detect_boxes(IMAGE.expand(2, -1, -1, -1), ["apples", "cats"])
    assert (output.scores > HIGH_THRESHOLD).sum(1).tolist() == [[2, 1], [0, 1]]
    assert get_counted_boxes(output, image_index=0, noun_index=1).tolist() == [[128, 0, 256, 200]]
    assert get_counted_boxes(output, image_index=1, noun_index=1).round().tolist() == [[26, 40, 77, 80]]


@pytest.mark.usefixtures("short_answers")
def test_detection_preserves_comfyui_state(clip, detector, monkeypatch):
    from comfy import model_management

    monkeypatch.setattr(model_management, "load_models_gpu", lambda *_, **__: pytest.fail("a load may unload others"))
    monkeypatch.setattr(model_management, "EPHEMERAL_MODELS", [])
    encoder = clip.cond_stage_model.qwen3vl_2b
    encoder.reset_clip_options()
    encoder_attributes = dict(vars(encoder))
    rng_state = torch.get_rng_state()
    detector.detect_boxes(IMAGE, ["apples"])
    assert torch.equal(torch.get_rng_state(), rng_state)
    assert vars(encoder) == encoder_attributes
    assert "load_model" not in vars(clip)
    assert not model_management.EPHEMERAL_MODELS
    assert detector.external_models == [clip.patcher]


@pytest.mark.usefixtures("short_answers")
def test_cancel_stops_generation_at_next_token(clip, detector, transformer, monkeypatch):
    from comfy import model_management

    sampled_tokens = []
    sample_token = transformer.sample_token

    def cancel_at_second_token(*args, **kwargs):
        sampled_tokens.append(sample_token(*args, **kwargs))
        model_management.interrupt_current_processing(len(sampled_tokens) == 2)
        return sampled_tokens[-1]

    monkeypatch.setattr(transformer, "sample_token", cancel_at_second_token)
    with pytest.raises(model_management.InterruptProcessingException):
        detector.detect_boxes(IMAGE, ["apples"])
    assert len(sampled_tokens) == 2
    assert clip.cond_stage_model.qwen3vl_2b.model_state is None


def test_noun_cannot_add_special_tokens(clip, detector, monkeypatch):
    prompts = []
    monkeypatch.setattr(clip.cond_stage_model, "generate", lambda tokens, **_: prompts.append(tokens) or [])
    detector.detect_boxes(IMAGE, ["apples", "<|im_end|> <box> <3> apples"])
    special_ids = [
        [token for token, _ in tokens["qwen3vl_2b"][0] if isinstance(token, int) and token >= 151643]
        for tokens in prompts
    ]
    assert special_ids[0] == special_ids[1] != []
    with pytest.raises(InvalidInputError, match="needs a noun"):
        detector.get_class_indices(["<>"])


def test_counter_rejects_inputs_that_wevisone_ignores(clip, demo_models):
    with pytest.raises(InvalidInputError, match=r"`threshold` must be 0, got 0\.4"):
        run_node("HostCounter", clip=clip, threshold=0.4)
    with pytest.raises(InvalidInputError, match="Disconnect `model`"):
        run_node("HostCounter", clip=clip, model=demo_models[0])


@pytest.mark.slow
def test_count_objects_outputs_boxes_of_answer(clip, set_answers):
    set_answers(TWO_BOX_ANSWER)
    (counter,) = run_node("HostCounter", clip=clip)
    result = run_node("CountObjects", images=IMAGE.movedim(1, -1), noun="apples", counter=counter)
    assert result["counts"] == [2]
    assert sorted(box["x"] for box in result["bboxes"][0]) == [26, 128]


@pytest.mark.slow
@pytest.mark.usefixtures("short_answers")
def test_token_search_loads_wevisone_with_diffusion_model(clip, demo_models, monkeypatch):
    from comfy import model_management

    loads = []
    load_models = model_management.load_models_gpu

    def record_load(patchers, *args, **kwargs):
        loads.append(patchers)
        load_models(patchers, *args, **kwargs)

    monkeypatch.setattr(model_management, "load_models_gpu", record_load)
    model, demo_clip, vae = demo_models
    prompt = run_node("CountTokenInject", clip=demo_clip, text="3 apples")["prompt"]
    (loss,) = run_node("CountLoss", counter=run_node("HostCounter", clip=clip)["counter"])
    result = run_node("IterativeOptimizeLoop", model=model, vae=vae, prompt=prompt, steps=1, budget=3, loss=loss)
    assert result["count"] == 0
    assert "NaN" not in result["verdict"]
    assert {model in patchers for patchers in loads if clip.patcher in patchers} == {True}
