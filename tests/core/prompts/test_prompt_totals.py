"""Repeated counts, edit instructions, overrides, and what a prompt describes besides its targets."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words

from count_token.core.errors import InvalidInputError
from count_token.core.prompts import rewrite
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import parse_request

RESTATEMENT_FORMATS = [
    ". Make sure there are exactly {} dogs.",
    ". There are exactly {} dogs in the image.",
    ". There are {} dogs.",
    ". {} dogs are running.",
    ", and there must be {} dogs",
    ", {} dogs in total",
    "\nOnly {} dogs should be visible",
]
INSTRUCTION_FORMATS = [
    "Remove {} apples",
    "Add {} apples to the table",
    "Please add {} more apples",
    "Can you delete {} of the 30 apples",
    "take {} apples away",
    "draw {} extra apples",
    "{} fewer apples",
    "30 apples on a table. Remove {} apples.",
    "30 apples on a table. Remove {} of them.",
    "Add 2 pears, {} apples and 1 plum",
]
spellings = st.sampled_from([str, num2words])


@given(st.integers(2, 40), spellings, spellings, st.lists(st.sampled_from(RESTATEMENT_FORMATS), min_size=1, max_size=3))
def test_parser_counts_once_when_count_is_restated(count, spell_first, spell_repeat, restatements):
    suffix = "".join(restatement.format(spell_repeat(count)) for restatement in restatements)
    text = f"{spell_first(count)} dogs play in a park{suffix}"
    assert str(parse_prompt(text)) == f"{count} dogs"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("3 cats on the sofa. 3 cats on the floor", "6 cats"),
        ("There are exactly 2 cats on the left. There are exactly 2 cats on the right", "4 cats"),
        ("Add one more cat so that there are three cats", "3 cats"),
        ("Remove two cats, leaving three cats", "3 cats"),
        ("Add 2 apples. There should be 5 apples.", "5 apples"),
        ("3 cats on a sofa. Add 2 dogs", "3 cats"),
        ("Add a hat to each of the 3 cats", "3 cats"),
        ("remove background, 3 cats", "3 cats"),
        ("take a photo of 3 cats out in a garden", "3 cats"),
        ("a chef adding 3 eggs", "3 eggs"),
    ],
)
def test_parser_finds_total_when_text_has_repeats_or_instructions(text, expected):
    assert str(parse_prompt(text)) == expected


@given(st.sampled_from(INSTRUCTION_FORMATS), st.integers(2, 20), spellings)
def test_parser_raises_when_count_is_a_change(instruction, count, spell_number):
    with pytest.raises(InvalidInputError, match="is a change, not a total"):
        parse_prompt(instruction.format(spell_number(count)))


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("Four dogs play. There are exactly four dogs.", "5 dogs play. There are exactly 5 dogs."),
        ("Remove 2 dogs", "Remove 2 dogs, so that there are 5 dogs"),
        ("Remove the leftmost dog.", "Remove the leftmost dog, so that there are 5 dogs"),
        ("Add a dog so that there are three dogs", "Add 3 dogs so that there are 5 dogs"),
        ('{"scene": "a pond with four dogs"}', '{"scene": "a pond with 5 dogs"}'),
        ("500 dogs", "5 dogs"),
        ("3 dogs, 5 dogs", "3 dogs, 5 dogs"),
        ("2 dogs on each sofa", "2 dogs on each sofa"),
        ("3 black dogs and 2 white dogs", "3 black dogs and 2 white dogs"),
    ],
)
def test_override_rewrites_only_stated_total(text, expected_text):
    prompt = parse_prompt(text, count=5, noun="dogs")
    assert str(prompt) == "5 dogs"
    assert prompt.text == expected_text


TEXT_FRAGMENTS = '7|two|one|dogs|dog|cats|red|no|a|of|and|each|rows|add|remove|more|,|.|3-5|2x2|half|{3|5}|"|('.split(
    "|"
)


@settings(max_examples=400)
@given(st.lists(st.sampled_from(TEXT_FRAGMENTS), max_size=12).map(" ".join), st.integers(1, 100))
def test_override_sets_target_when_text_is_random(text, count):
    prompt = parse_prompt(text, count, "dogs")
    assert prompt.counts == (count,)
    assert prompt.subjects == ("dog" if count == 1 else "dogs",)
    assert prompt.text[slice(*prompt.targets[0].span)].strip()


@pytest.mark.parametrize(
    ("text", "expected_nouns"),
    [
        ("3 rotten apples", ("rotten apples",)),
        ("3 big red apples and 2 cats", ("big red apples", "cats")),
        ("3 red and 2 green apples", ("red apples", "green apples")),
        ("a dozen eggs", ("eggs",)),
    ],
)
def test_request_keeps_adjectives(text, expected_nouns):
    assert parse_request(text).nouns == expected_nouns


@pytest.mark.parametrize(
    ("text", "expected_scene", "expected_other_nouns"),
    [
        ("a woman holding 3 balloons", "a woman", ["woman"]),
        ("a woman holds 3 balloons in a park", "a woman in a park", ["woman"]),
        ("a bowl of 5 apples", "a bowl", ["bowl"]),
        ("a photo of a bowl full of 5 apples on a table", "a photo of a bowl on a table", ["bowl"]),
        ("4 dogs chasing a ball in a park", "an empty scene in a park", ["ball"]),
        ("4 dogs sleeping", "an empty scene", []),
        ("3 cats with two teddy bears, a black and white dog", "an empty scene, a black and white dog", ["dog"]),
    ],
)
def test_rewrite_finds_other_content_when_prompt_has_more_than_scene(text, expected_scene, expected_other_nouns):
    prompt = parse_prompt(text)
    assert not rewrite.has_only_objects_and_scene(prompt)
    assert rewrite.create_background_prompt(prompt) == expected_scene
    assert rewrite.find_other_nouns(prompt) == expected_other_nouns
    assert rewrite.create_object_prompt(prompt, target_index=0).removeprefix("a photo of ").startswith("a single ")


@pytest.mark.parametrize(
    "text",
    [
        "a cartoon of 3 cats and 2 dogs on the grass",
        "7 red apples on a wooden table, 35mm, 8k, masterpiece, highly detailed, soft lighting, photorealistic",
        "a close-up of (3 cats:1.2) and no dogs",
    ],
)
def test_rewrite_finds_no_other_content_when_prompt_has_only_scene(text):
    prompt = parse_prompt(text)
    assert rewrite.has_only_objects_and_scene(prompt)
    assert rewrite.find_other_nouns(prompt) == []
