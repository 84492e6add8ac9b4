"""Color words in prompts, and lists of nouns in count requests."""

import pytest
from fixtures import create_token
from hypothesis import given
from hypothesis import strategies as st

from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.prompts.request import parse_request
from count_token.core.tokens.file import encode_token_files, load_tokens

TWO_COLOR_PROMPT = "3 red apples and 2 green apples"


@pytest.mark.parametrize(
    ("text", "expected"),
    {
        "3 red apples and 2 green apples": "3 red apples and 2 green apples",
        "3 red and 2 green apples": "3 red apples and 2 green apples",
        "3 Red apples and 2 green ones": "3 red apples and 2 green apples",
        "3 red apples and a green apple": "3 red apples and 1 green apple",
        "3 blue cups and 3 yellow cups": "3 blue cups and 3 yellow cups",
        "2 red cups, a blue cup and 2 more red cups": "4 red cups and 1 blue cup",
        "5 shiny red apples": "5 red apples",
        "4 orange cats": "4 orange cats",
        "3 red apples and 2 large apples": "5 apples",
        "3 black and white cats": "3 cats",
        "2 blue-eyed cats": "2 cats",
        "2 green eyed cats": "2 cats",
        "3 red wine glasses": "3 wine glasses",
        "2 black men": "2 men",
        "2 cups of red tea": "2 cups",
    }.items(),
)
def test_parser_keeps_color_only_when_it_describes_object(text, expected):
    assert str(parse_prompt(text)) == expected


def test_count_override_selects_target_by_color():
    assert parse_prompt(TWO_COLOR_PROMPT, count=4, noun="green apples").text == "3 red apples and 4 green apples"
    assert str(parse_prompt(TWO_COLOR_PROMPT, count=4, noun="apples")) == "4 apples"
    with pytest.raises(InvalidInputError, match='"red apples" or "green apples"'):
        parse_prompt(TWO_COLOR_PROMPT, count=4)


def test_token_file_preserves_colors(tmp_path):
    for name, data in encode_token_files([create_token(TWO_COLOR_PROMPT)], "two").items():
        (tmp_path / name).write_bytes(data)
    assert load_tokens(tmp_path / "two.safetensors").tokens[0].prompt == parse_prompt(TWO_COLOR_PROMPT)


@pytest.mark.parametrize(
    ("text", "nouns", "target_counts"),
    [
        ("Oranges and apples", ("oranges", "apples"), ()),
        ("cats, dogs, and birds\r\n", ("cats", "dogs", "birds"), ()),
        ("orange & apple", ("orange", "apple"), ()),
        ("black and white cats", ("black and white cats",), ()),
        ("salt and pepper shakers", ("salt and pepper shakers",), ()),
        ("formula 1 cars", ("formula 1 cars",), ()),
        ("a photo of seven apples", ("apples",), (7,)),
        ("3 red cups and no cats", ("red cups", "cats"), (3, 0)),
    ],
)
def test_parse_request_splits_targets(text, nouns, target_counts):
    request = parse_request(text)
    assert (request.nouns, request.target_counts) == (nouns, target_counts)


@given(st.text("abs ,&-+1nd", max_size=24))
def test_parse_request_returns_nouns_or_one_line_error(text):
    try:
        assert all(noun.strip() for noun in parse_request(text).nouns)
    except InvalidInputError as error:
        assert "\n" not in str(error)
