"""Rewrites of every mention of a count, in the typed prompt and in another wording of it."""

import json
import re

import pytest
from hypothesis import assume, given, seed, settings
from hypothesis import strategies as st
from num2words import num2words

from count_token.core.prompts.parser import locate_targets, parse_prompt
from count_token.core.prompts.rewrite import create_background_prompt, rewrite_counts

OPENINGS = ["{count} {noun} on a table", "A photo of exactly {count} small {noun}", "A shelf with {count} {noun}"]
BREAKDOWNS = [
    "",
    ", {first} in front and {second} behind",
    ", with {first} {noun} in front and {second} {noun} behind them",
    " ({first} old, {second} new)",
    ". {first} {noun} are near, and {second} are far",
]
SENTENCES = [
    "All {count} are glossy.",
    "There are exactly {count} {noun} in the image.",
    "Light falls on the {count} {noun}.",
    "Each of the {count} casts a shadow.",
    "The {count} objects are evenly spaced.",
    'A card reads "SALE".',
    "Shot on an 85mm lens, with no text.",
    "The wall behind the table is painted in a shade of green, and the light of the morning lies on the floor.",
]
LAYOUTS = {
    "prose": lambda sentences, count, noun: " ".join(sentences),
    "json": lambda sentences, count, noun: json.dumps({"scene": sentences[0], "details": sentences[1:]}),
    "json with count": lambda sentences, count, noun: json.dumps(
        {"caption": "\n".join(sentences), "subjects": [{"name": noun, "count": count}]}, indent=2
    ),
}
counts = st.integers(2, 19)


@st.composite
def draw_prompt(draw):
    """Return a text that mentions one count many times, its layout, the count and the noun."""
    count = draw(counts)
    noun = draw(st.sampled_from(["apples", "knives", "sheep", "wine glasses"]))
    first = draw(st.integers(1, count - 1))
    templates = [draw(st.sampled_from(OPENINGS)) + draw(st.sampled_from(BREAKDOWNS)) + "."]
    templates += draw(st.lists(st.sampled_from(SENTENCES), max_size=5))
    sentences = []
    for template in templates:
        spell = draw(st.sampled_from([str, num2words]))
        sentences.append(
            template.format(count=spell(count), first=spell(first), second=spell(count - first), noun=noun)
        )
    layout = draw(st.sampled_from(list(LAYOUTS)))
    return LAYOUTS[layout](sentences, count, noun), layout, count, noun


def has_number(text, number):
    return bool(re.search(rf"(?i)\b({number}|{num2words(number)})\b", text.replace("\\n", " ")))


@seed(0)
@settings(max_examples=120)
@given(draw_prompt(), st.integers(1, 30))
def test_rewrite_gives_new_count_and_no_old_one(case, new_count):
    text, layout, count, noun = case
    assume(new_count != count)
    prompt = parse_prompt(text)
    assert str(prompt) == f"{count} {noun}"
    rewritten = rewrite_counts(prompt, [new_count])
    assert parse_prompt(rewritten).counts == (new_count,)
    assert not has_number(rewritten, count)
    assert parse_prompt(text, count=new_count).text == rewritten
    assert rewrite_counts(locate_targets(parse_prompt(f"{count} {noun}"), text), [new_count]) == rewritten
    if layout != "prose":
        assert json.loads(rewritten).keys() == json.loads(text).keys()


@seed(0)
@settings(max_examples=30)
@given(draw_prompt())
def test_background_has_no_count_or_noun(case):
    text, layout, count, noun = case
    background = create_background_prompt(parse_prompt(text))
    assert noun not in background
    assert not has_number(background, count)
    assert ("85mm" in background) == ("85mm" in text)
    if layout != "prose":
        assert json.loads(background).keys() == json.loads(text).keys()


@pytest.mark.parametrize(
    ("text", "count", "expected"),
    [
        ("3girls, library\n3girls, scarf\n3girls, coat", 4, "4girls, library\n4girls, scarf\n4girls, coat"),
        ("7 apples, four in front and three behind", 8, "8 apples, four in front and 4 behind"),
        ("A trio of kittens, one ginger, one black and one white, 8k", 2, "2 kittens, 8k"),
        ("A playful trio of kittens. The trio naps.", 4, "A playful group of 4 kittens. The group naps."),
        ("Two cats. Both are asleep.", 3, "3 cats. All are asleep."),
        ("5 ducks, three of them asleep", 2, "2 ducks"),
        ("apple x5, table", 6, "apple x6, table"),
        ("12 eggs in 3 rows of 4", 13, "13 eggs in 3 rows"),
        ("9 apples in a 3x3 grid", 8, "8 apples in a grid"),
        ("2 cats on the left and 2 cats on the right", 5, "3 cats on the left and 2 cats on the right"),
        ("4 cats with four legs, 4k", 5, "5 cats with four legs, 4k"),
        ("name: apple\ncount: 6", 7, "name: apple\ncount: 7"),
    ],
)
def test_rewrite_changes_every_mention(text, count, expected):
    assert rewrite_counts(parse_prompt(text), [count]) == expected


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("Six apples. All six shine.", "7 apples. All 7 shine."),
        ("A bowl holds several shiny apples.", "A bowl holds 7 shiny apples."),
        ("an orchard", "7 apples, an orchard"),
        ('{"style": "photo", "scene": "an orchard"}', '{"style": "photo", "scene": "7 apples, an orchard"}'),
        ('{"seed": 1}', '{"subject": "7 apples", "seed": 1}'),
        ("桌子上有六个苹果", "桌子上有7个苹果"),
        ("", "7 apples"),
    ],
)
def test_rewrite_states_count_when_expansion_lacks_it(text, expected):
    prompt = locate_targets(parse_prompt("7 apples"), text)
    assert (prompt.text, str(prompt)) == (text, "7 apples")
    assert rewrite_counts(prompt, [7]) == expected


def test_rewrite_changes_sum_of_targets_when_expansion_states_it():
    text = "Five apples: three red apples and two green apples."
    prompt = locate_targets(parse_prompt("3 red apples and 2 green apples"), text)
    assert rewrite_counts(prompt, [4, 2]) == "6 apples: 4 red apples and two green apples."


FRAGMENTS = '7|six|one|apples|apple|red|no|a|of|and|each|all|add|remove|the|count|:|,|.|3-5|2x2|x|"|(|{|\\|\n|个'.split(
    "|"
)


@seed(0)
@settings(max_examples=60)
@given(st.lists(st.sampled_from(FRAGMENTS), max_size=12).map(" ".join), st.sampled_from(["7 apples", "add 2 apples"]))
def test_rewrite_keeps_json_valid_when_expansion_is_random(value, typed_text):
    typed_prompt = parse_prompt(typed_text, count_source=lambda subject: 5)
    assert rewrite_counts(locate_targets(typed_prompt, value), [8])
    prompt = locate_targets(typed_prompt, json.dumps({"scene": value, "seed": 1}, ensure_ascii=False))
    assert json.loads(rewrite_counts(prompt, [8]))["seed"] == 1
    assert prompt.is_instruction or "apple" not in json.loads(create_background_prompt(prompt))["scene"]


@pytest.mark.parametrize(
    "reference",
    [
        "The {} felines yawn.",
        "All {} animals yawn.",
        "These {} companions yawn.",
        "Light falls on those same {} sleepers.",
        "The group of {} yawns.",
    ],
)
def test_definite_phrase_refers_to_earlier_target(reference):
    template = "{} cats sit on a sofa. The light falls from the left. " + reference
    text = template.format("Four", "four")
    for prompt in (parse_prompt(text), locate_targets(parse_prompt("4 cats"), text)):
        assert str(prompt) == "4 cats"
        assert rewrite_counts(prompt, [5]) == template.format(5, 5)


@pytest.mark.parametrize(
    ("text", "counts", "expected_text"),
    [
        ("3 cats chase the three mice", (3, 3), "4 cats chase the three mice"),
        ("3 cats and 2 dogs. The five animals sleep.", (3, 2), "4 cats and 2 dogs. The 6 animals sleep."),
        ("2 swans. Both birds swim.", (2,), "3 swans. All birds swim."),
        ("exactly twelve eggs in a carton, two rows of six", (12,), "exactly 13 eggs in a carton, two rows"),
        ("12 eggs, 2 rows of 6 eggs", (12,), "13 eggs, 2 rows"),
        ("12 eggs, 2 rows of 6 pears", (12, 12), "13 eggs, 2 rows of 6 pears"),
    ],
)
def test_rewrite_changes_only_numbers_that_restate_count(text, counts, expected_text):
    prompt = parse_prompt(text)
    assert prompt.counts == counts
    assert rewrite_counts(prompt, [counts[0] + 1, *counts[1:]]) == expected_text


@pytest.mark.parametrize("tag", ["(seven apples:1.3)", "((seven apples))", "[apples]"])
@pytest.mark.parametrize("separator", [",", "."])
def test_background_drops_brackets_and_weight_of_deleted_tag(tag, separator):
    prompt = parse_prompt(f"exactly 7 apples, masterpiece{separator} {tag}, best quality")
    assert create_background_prompt(prompt) == f"an empty scene, masterpiece{separator} best quality"
