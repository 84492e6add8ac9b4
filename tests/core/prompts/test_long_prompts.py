"""Paragraphs, JSON, `key: value` lines and other languages."""

import json
import sys

import pytest

from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.rewrite import create_background_prompt, rewrite_counts

SCENERY = (
    " The light of the evening lies on the water, and the reeds at the edge of the pond bend in the wind from the "
    "hills to the west. "
)


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ('```json\n{"scene": "a pond with\\nfive ducks",}\n```', "5 ducks"),
        ("{'scene': 'five ducks', 'style': 'photo'}", "5 ducks"),
        ("{“scene”: “five ducks”}", "5 ducks"),
        ('{scene: "five ducks"\n mood: "calm"', "5 ducks"),
        ('{"scene": "five ducks near a sign reading \\"TWO GEESE\\""}', "5 ducks"),
        ('{"scene": "five ducks", "text": "two geese", "negative_prompt": ["six ducks"]}', "5 ducks"),
        ('{"duckCount": "five", "steps": 30, "bbox": [1, 2, 30, 40]}', "5 ducks"),
        ('{"number_of_ducks": 5}', "5 ducks"),
        ('{"ducks": {"name": null, "count": 5}}', "5 ducks"),
        ('[{"name": "red apple", "qty": 3}, {"name": "pear", "qty": 1}]', "3 red apples and 1 pear"),
        ('[{"name": "apple", "count": 3}, {"name": "apple", "count": 3}]', "6 apples"),
        ('subject: "five ducks"\nlighting: two lamps', "5 ducks"),
        ("objects:\n  - name: apple\n    count: 3\n  - name: pear\n    quantity: 2", "3 apples and 2 pears"),
        ("5 ducks\nNegative prompt: 2 geese", "5 ducks"),
        ('5 ducks\nsign: "two geese"', "5 ducks"),
        ("a four-panel comic", "4 panels"),
        ("a 2x2 photo collage", "4 panels"),
        ("macarons arranged in a 3x4 grid", "12 macarons"),
        ("9 apples in a 3x3 grid", "9 apples"),
    ],
)
def test_parser_reads_fields_and_sheets(text, expected):
    assert str(parse_prompt(text)) == expected


@pytest.mark.parametrize(
    "sentence",
    [
        "No people, no specular shine.",
        "A lone heron stands on one leg by a single post.",
        "A boathouse with two chimneys is far off.",
        "Two words are printed below.",
        "It has the look of 19th-century prints.",
        "Panel 2 shows reeds. (3) Green banks follow.",
        "There must never be six swans.",
        "Two ducks on the left are white. All five ducks look up.",
        "Scatter 3-5 lilies around.",
    ],
)
def test_parser_ignores_incidental_number_in_paragraph(sentence):
    assert str(parse_prompt(f"Five ducks swim on a pond.{SCENERY}{sentence}")) == "5 ducks"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        (f"A pond.{SCENERY}A boy watches five ducks.", "5 ducks"),
        (f"Five ducks swim.{SCENERY}On the bank sit two geese.", "5 ducks and 2 geese"),
        (f"Five ducks, one swan and no geese.{SCENERY}", "5 ducks and 1 swan and 0 geese"),
        (f"Two ducks swim on the left.{SCENERY}Three ducks swim on the right.", "5 ducks"),
        (f"Two ducks swim ahead.{SCENERY}There are five ducks in all.", "5 ducks"),
        (f"A 3x3 grid of nine photos.{SCENERY}Two women pose in every one.", "9 photos"),
    ],
)
def test_parser_counts_subjects_of_paragraph(text, expected):
    assert str(parse_prompt(text)) == expected


def test_summary_lists_few_ignored_numbers_when_paragraph_has_many():
    settings = ", ".join(f"{size}mm" for size in range(20, 40))
    summary = parse_prompt(f"Five ducks.{SCENERY}{settings}. A hut with two chimneys.").format_summary()
    assert summary.endswith("Not taken as counts: two chimneys, 20mm, 21mm, 22mm, 23mm, 24mm and 15 more.")


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("桌子上有 5 个苹果, 2 lamps", "桌子上有 7 个苹果, 2 lamps"),
        ("桌子上有五个苹果", "桌子上有7个苹果"),
        ("5 яблок на столе", "7 яблок на столе"),
        ("fünf rote Äpfel auf einem Tisch", "7 rote Äpfel auf einem Tisch"),
        ("cinq pommes", "7 pommes"),
    ],
)
def test_parser_needs_overrides_when_text_is_not_english(text, expected_text):
    with pytest.raises(InvalidInputError, match="another language"):
        parse_prompt(text)
    prompt = parse_prompt(text, count=5, noun="apples")
    assert (prompt.text, str(prompt)) == (text, "5 apples")
    assert rewrite_counts(prompt, [7]) == expected_text


@pytest.mark.parametrize("text", ["Äpfel auf einem Tisch", "桌子上的苹果"])
def test_override_inserts_count_when_non_english_text_has_no_number(text):
    prompt = parse_prompt(text, count=5, noun="apples")
    assert (prompt.text, prompt.targets[0].span) == (f"5 apples, {text}", (0, 1))  # a token's slot needs the span
    assert rewrite_counts(prompt, [7]) == f"7 apples, {text}"
    assert create_background_prompt(prompt) == "an empty scene"


def test_parser_ignores_ansi_color_codes():
    prompt = parse_prompt("\x1b[1;32m7 apples\x1b[0m on a table")
    assert prompt.format_summary() == "Counting 7 apples."
    assert rewrite_counts(prompt, [8]) == "\x1b[1;32m8 apples\x1b[0m on a table"
    assert str(parse_prompt(json.dumps({"name": "\x1b[32mducks\x1b[0m", "count": 5}))) == "5 ducks"


@pytest.mark.parametrize("text", ['3 lanterns, a sign reading "三个灯笼"', "3 tacos al pastor", "3 crème brûlées"])
def test_parser_accepts_loanwords_and_lettering(text):
    assert parse_prompt(text).counts == (3,)


def count_function_calls(text):
    """Return a measure of the work of a parse and a rewrite that does not depend on the machine's load."""
    events = []
    sys.setprofile(lambda *_: events.append(None))
    try:
        rewrite_counts(parse_prompt(text), [8])
    finally:
        sys.setprofile(None)
    return len(events)


@pytest.mark.parametrize(
    "create_text",
    [
        lambda size: "7 apples, " * size,
        lambda size: "7 apples. " + "Each has two leaves, 35mm. Add a shadow. " * size,
        lambda size: json.dumps([{"scene": "seven apples, four in front and three behind"}] * size),
    ],
)
def test_parser_work_is_linear_in_length(create_text):
    _, small, large = (count_function_calls(create_text(size)) for size in (10, 30, 120))
    assert large < 5 * small
