"""The lists of styles, nouns and counts for token training."""

import pytest

from count_token.core.errors import InvalidInputError
from count_token.core.pipelines.configs import TrainingConfig
from count_token.core.prompts.lists import parse_counts, parse_list
from count_token.core.prompts.parser import parse_prompt
from count_token.core.tokens.token import Slot, create_template, fill_template


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("an oil painting of 12 red apples,8k", "a sketch S of C red cups,8k"),
        ("a bowl of 12 apples", "a sketch S of a bowl of C cups"),
        ("12 apples", "a sketch S of C cups"),
        ("masterpiece, photo of (12 apples:1.2)", "masterpiece, a sketch S of ( C cups:1.2)"),
    ],
)
def test_prompt_keeps_slots_when_words_are_replaced(text, expected):
    prompt = parse_prompt(text).with_count(5).with_noun("cups").with_style("sketch")
    assert prompt.text[slice(*prompt.targets[0].span)] == "5"
    assert fill_template(create_template(prompt, [Slot("style"), Slot("number")]), "SC") == expected


def test_parse_list_accepts_mixed_separators():
    assert parse_list(' photo,\r\n"oil painting";sketch\t,', "styles") == ("photo", "oil painting", "sketch")


def test_parse_counts_accepts_common_notations():
    assert parse_counts("6-8, 2; 3 to 4") == (2, 3, 4, 6, 7, 8)
    assert {parse_counts(text) for text in ("2 5", "#2, #5", "No. 2 and 5", "2, and 5")} == {(2, 5)}
    assert parse_counts("#2-#4") == parse_counts("no. 2 to no. 4") == (2, 3, 4)


@pytest.mark.parametrize(
    ("styles", "cause"), [("", "entries, not 0"), ("photo", "entries, not 1"), ("photo, sketch, Photo", "twice")]
)
def test_training_config_raises_when_styles_are_invalid(styles, cause):
    with pytest.raises(InvalidInputError, match=cause):
        TrainingConfig(parse_prompt("7 apples"), parse_list(styles, "styles"))
