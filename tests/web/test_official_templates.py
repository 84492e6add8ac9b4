"""Count Prompt and Count Sampler in ComfyUI's ten most used local image templates, against the original graphs."""

import itertools
import json
import re
from dataclasses import dataclass
from functools import cache

import pytest
import torch
from dummy_checkpoints import write_preview_decoders
from front_end import close_inactive_tabs
from num2words import num2words
from official_templates import (
    add_count_nodes,
    convert_template,
    create_small_graph,
    find_encoder_id,
    list_local_image_templates,
    replace_encoder_text,
    run_template,
    write_input_images,
)

pytestmark = pytest.mark.browser
TOLERANCE = 1e-4
SCENERY = (
    "The light is soft and warm, and falls from a tall window on the left. The wall behind is rough plaster in a pale "
    "cream, slightly out of focus. Fine dust hangs in the air, and the grain of the old oak is sharp in the "
    "foreground. The palette is muted, the shadows are long and gentle, and the mood is calm and timeless."
)


@dataclass(frozen=True)
class PromptCase:
    """A typed prompt and an enhancer's paragraph for it, with `{count}` for the number."""

    text: str
    paragraph: str
    written_count: int
    source_count: int | None = None

    @property
    def target_count(self):
        return self.written_count + (self.source_count or 0)


DESCRIPTION = PromptCase(
    "a photo of {count} apples",
    f"A still life photograph of {{count}} apples on a table. {SCENERY} All {{count}} apples are glossy and ripe.",
    written_count=5,
)
INSTRUCTION = PromptCase(
    "add {count} apples",
    f"Add {{count}} apples to the table. {SCENERY} The {{count}} apples match the lighting of the scene.",
    written_count=2,
    source_count=3,
)


def format_minimax_reply(paragraph):
    return json.dumps({"expanded_caption": paragraph, "aspect_ratio": "1:1"})


def format_ideogram_reply(paragraph):
    caption = {
        "high_level_instruction": paragraph,
        "content_change_instructions": [{"type": "obj", "desc": paragraph.split(". ")[0]}],
        "content_that_stay_the_same": [{"type": "obj", "desc": "The table and the wall"}],
    }
    return json.dumps({"target_canvas": "1:1", "instruction_caption": caption})


@dataclass(frozen=True)
class Template:
    name: str
    family: str  # of template_models.create_models
    reference_count: int = 0
    format_reply: object = None  # converts a paragraph to the enhancer's reply; None if no enhancer is on by default
    is_slow: bool = True


TEMPLATES = (
    Template("image_z_image_turbo", "z_image"),
    Template("image_qwen_image_2_1_image_edit", "qwen_image_21", reference_count=2, is_slow=False),
    Template("image_krea2_turbo_t2i", "krea2", format_reply=str, is_slow=False),
    Template("image_minimax_h3_image_character_swap", "minimax_h3_image", reference_count=2),
    Template("image_moss_image_t2i", "moss_image", format_reply=str),
    Template("image_ideogram_4_6_image_edit", "ideogram_4_6", 1, format_ideogram_reply),
    Template("image_minimax_h3_image_edit", "minimax_h3_image", 1, format_minimax_reply),
    Template("image_qwen_image_2_1_turbo_image_edit", "qwen_image_21", reference_count=1),
    Template("image_qwen_image_edit_2509", "qwen_image_edit", reference_count=1),
    Template("image_qwen_image_edit_2511_int8", "qwen_image_edit", reference_count=1),
)


def create_parameter(template, *values, suffix=""):
    marks = [pytest.mark.slow] if template.is_slow else []
    return pytest.param(template, *values, marks=marks, id=template.name + suffix)


EDIT_TEMPLATES = [template for template in TEMPLATES if template.reference_count]
CASES = [
    *(create_parameter(template, DESCRIPTION, suffix="-description") for template in TEMPLATES),
    *(create_parameter(template, INSTRUCTION, suffix="-instruction") for template in EDIT_TEMPLATES),
]


@pytest.fixture(scope="module")
def run_original_graph(server, session_page):
    """A function from a template and a PromptCase to the small original graph and its run. The results are cached."""
    write_preview_decoders(server.base_directory / "models")  # so that none is downloaded

    @cache
    def load_graph(template):
        graph = convert_template(session_page, template.name)
        close_inactive_tabs(session_page)
        write_input_images(server, graph)
        return graph

    @cache
    def run_case(template, case):
        count = num2words(case.written_count)
        reply = template.format_reply(case.paragraph.format(count=count)) if template.format_reply else ""
        graph = create_small_graph(
            load_graph(template), template.family, text=case.text.format(count=count), reply=reply
        )
        return graph, run_template(server, graph)

    return run_case


def assert_outputs_match(run, expected):
    torch.testing.assert_close(run.latent, expected.latent, atol=TOLERANCE, rtol=0)
    torch.testing.assert_close(run.images, expected.images, atol=TOLERANCE, rtol=0)
    assert expected.latent.std((-2, -1)).mean() > 0.1
    assert expected.images[..., :3].std((1, 2)).min() > 0.02


def assert_enhancer_calls_match(run, original, template):
    """The enhancer ran once, on the original graph's prompt and images, if it is on by default."""
    calls, original_calls = ([(e["text"], e["images"]) for e in r.select_events("generate")] for r in (run, original))
    assert len(calls) == (1 if template.format_reply else 0)
    assert calls == original_calls


def find_positive_encoding(original):
    (encoding,) = [event for event in original.select_events("encode") if "apples" in event["text"]]
    return encoding


def convert_numbers_to_words(text):
    return re.sub(r"\d+(?= apples?\b)", lambda match: num2words(match[0]), text)


def test_templates_are_ten_most_used():
    assert [template.name for template in TEMPLATES] == list(itertools.islice(list_local_image_templates(), 10))


@pytest.mark.parametrize(("template", "case"), CASES)
def test_output_matches_original_graph_when_count_is_correct(server, run_original_graph, template, case):
    graph, original = run_original_graph(template, case)
    run = run_template(server, add_count_nodes(graph, [case.target_count], source_count=case.source_count))
    assert run.verdict.startswith(f"Verified: {case.target_count} apples."), run.verdict
    assert_outputs_match(run, original)
    assert_enhancer_calls_match(run, original, template)
    for event_type in "encode", "render":
        assert len(run.select_events(event_type)) == len(original.select_events(event_type))


@pytest.mark.parametrize(("template", "case"), CASES)
def test_rewrite_reaches_template_encoder_when_count_is_wrong(server, run_original_graph, template, case):
    graph, original = run_original_graph(template, case)
    counts = [case.target_count - 1, case.target_count]
    run = run_template(server, add_count_nodes(graph, counts, source_count=case.source_count, edit=False))
    assert run.verdict.startswith(f"Verified: {case.target_count} apples."), run.verdict
    assert "Strategies used: retype." in run.verdict
    assert_enhancer_calls_match(run, original, template)

    # One object is missing, so every mention of the number rises by 1.
    original_encoding = find_positive_encoding(original)
    old_phrase, new_phrase = (f"{num2words(case.written_count + step)} apples" for step in (0, 1))
    assert original_encoding["text"].count(old_phrase) >= (2 if template.format_reply else 1)
    expected_text = original_encoding["text"].replace(old_phrase, new_phrase)
    encodings = {convert_numbers_to_words(event["text"]): event for event in run.select_events("encode")}
    assert expected_text in encodings
    encoding = encodings[expected_text]
    assert encoding["class_type"] == graph[find_encoder_id(graph)]["class_type"]
    assert encoding["images"] == original_encoding["images"]
    if original_encoding["text"].startswith("{"):  # the background's and the single object's texts too
        assert all(json.loads(text) for text in encodings)

    typed_text = encoding["text"].rpartition("<|vision_end|>")[2]  # Qwen-Image's edit encoder prefixes its images
    expected = run_template(server, replace_encoder_text(graph, typed_text))
    assert find_positive_encoding(expected)["text"] == encoding["text"]
    assert_outputs_match(run, expected)
    assert (run.latent - original.latent).abs().max() > 10 * TOLERANCE
    assert (run.images - original.images).abs().max() > 2 * TOLERANCE


@pytest.mark.parametrize("template", [create_parameter(template) for template in TEMPLATES])
def test_several_rewrites_share_one_text_encoder_stage(server, run_original_graph, template):
    graph, _ = run_original_graph(template, DESCRIPTION)
    run = run_template(server, add_count_nodes(graph, [4, 4, 5], edit=False, arrange="off"))
    assert re.search(r"plain \(4\) → retype \d+ \(4\) → retype \d+ \(5\)", run.verdict), run.verdict
    event_types = [event["type"] for event in run.events if event["type"] != "generate"]
    assert [event_type for event_type, _ in itertools.groupby(event_types)] == ["encode", "render"] * 2


@pytest.mark.parametrize("template", [create_parameter(template) for template in EDIT_TEMPLATES])
def test_edit_strategy_keeps_references(server, run_original_graph, template):
    graph, original = run_original_graph(template, INSTRUCTION)
    references = original.select_events("render")[0]["references"]
    assert len(references) == template.reference_count
    counts = [INSTRUCTION.target_count + 1, INSTRUCTION.target_count]
    run = run_template(server, add_count_nodes(graph, counts, source_count=INSTRUCTION.source_count, retype=False))
    assert "Strategies used: edit." in run.verdict, run.verdict
    inpainting_renders = [event for event in run.select_events("render") if event["is_masked"]]
    assert inpainting_renders
    assert all(event["references"] == references for event in inpainting_renders)
    assert not torch.equal(run.latent, original.latent)
    instructions = [event for event in run.select_events("encode") if ", with its shadow." in event["text"]]
    assert bool(instructions) == (template.family != "qwen_image_edit")  # whose test loader records no file name
