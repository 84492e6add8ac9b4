"""The description of one object of each target."""

import pytest

from count_token.core.prompts.descriptions import describe_object
from count_token.core.prompts.parser import parse_prompt


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("a photo of 7 shiny red apples on a table", ["shiny red apple"]),
        ("3 cats and 2 small, fluffy dogs", ["cat", "small, fluffy dog"]),
        ("4 black and white cats", ["black and white cat"]),
        ("3 red and 2 green apples", ["red apple", "green apple"]),
        ("3 big apples and 2 small apples", ["apple"]),
        ("a dozen brown eggs", ["brown egg"]),
        ("5 slices of hot pizza on a plate", ["slice of hot pizza"]),
        ("2 rows of 4 tall bottles", ["tall bottle"]),
        ("3 2-story houses", ["2-story house"]),
        ("SIX (RIPE:1.2) PEACHES", ["ripe peach"]),
        ("4 very old men", ["very old man"]),
    ],
)
def test_description_is_singular_noun_phrase(text, expected):
    prompt = parse_prompt(text)
    assert [describe_object(prompt, index) for index in range(len(prompt.targets))] == expected
