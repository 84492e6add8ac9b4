"""Changes that are counted against a source image, and their rewrites."""

import json

import pytest

from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import locate_targets, parse_prompt
from count_token.core.prompts.rewrite import create_background_prompt, has_only_objects_and_scene, rewrite_counts

SOURCE_COUNTS = {"apples": 5, "red apples": 2, "cats": 1, "cups": 3, "pears": 0}


def parse_instruction(text, **overrides):
    return parse_prompt(text, count_source=SOURCE_COUNTS.__getitem__, **overrides)


@pytest.mark.parametrize(
    ("text", "expected", "total", "expected_text"),
    [
        ("Add two apples", "7 apples", 8, "Add 3 apples"),
        ("Add two apples", "7 apples", 2, "Add 1 apple"),
        ("add another cat", "2 cats", 3, "add 2 cats"),
        ("Add a pear to the bowl", "1 pear", 2, "Add 2 pears to the bowl"),
        ("add 2 more red apples next to a jug", "4 red apples", 5, "add 3 more red apples next to a jug"),
        ("remove one apple", "4 apples", 3, "remove 2 apples"),
        ("remove one apple", "4 apples", 9, "remove one apple"),
        ("There are too many apples. Remove one", "4 apples", 2, "There are too many apples. Remove 3"),
        ("take away two of the three cups", "1 cup", 2, "take away 1 of the three cups"),
        ("remove all the apples", "0 apples", 0, "remove all the apples"),
        ("remove all the apples", "0 apples", 1, "remove 4 apples"),
        ("Erase the leftmost cup", "2 cups", 1, "Erase 2 leftmost cups"),
        ("2 fewer apples", "3 apples", 2, "3 fewer apples"),
    ],
)
def test_change_is_counted_against_source(text, expected, total, expected_text):
    prompt = parse_instruction(text)
    (target,) = prompt.targets
    assert str(prompt) == expected
    assert target.source_count in SOURCE_COUNTS.values()
    assert prompt.is_instruction
    assert prompt.get_written_count(0) == target.count
    assert rewrite_counts(prompt, [total]) == expected_text


def test_change_takes_noun_override_when_text_names_no_object():
    assert str(parse_instruction("remove one", noun="cup")) == "2 cups"
    with pytest.raises(InvalidInputError, match="set noun"):
        parse_instruction("remove one")


def test_summary_states_source_count():
    assert parse_instruction("add two apples").format_summary() == "Counting 7 apples: 5 in the source, plus 2."
    assert parse_instruction("Replace two apples with a pear").format_summary() == (
        "Counting 3 apples and 1 pear: 5 apples in the source, minus 2; 0 pears in the source, plus 1."
    )


@pytest.mark.parametrize(
    ("text", "cause"), [("remove 7 apples", "removes 7, but the source image has 5 apples"), ("add 99 cups", "102")]
)
def test_parser_raises_when_total_is_out_of_range(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_instruction(text)


def test_parser_asks_for_source_when_change_has_no_total():
    with pytest.raises(InvalidInputError, match="Count Prompt's `source`, or state the total"):
        parse_prompt("add two apples")


@pytest.mark.parametrize("text", ["3 cats", "Add a hat to each of the 3 cats", "Add a cat so that there are 3 cats"])
def test_parser_skips_source_when_total_is_stated(text):
    prompt = parse_prompt(text, count_source=pytest.fail)
    assert [(target.count, target.source_count) for target in prompt.targets] == [(3, None)]


def test_rewrite_keeps_change_consistent_with_total():
    prompt = parse_prompt("Add one more cat so that there are three cats")
    assert rewrite_counts(prompt, [5]) == "Add 3 more cats so that there are 5 cats"
    assert rewrite_counts(prompt, [1]) == prompt.text


def test_background_is_instruction_when_prompt_is_instruction():
    prompt = parse_instruction("add two apples")
    assert create_background_prompt(prompt) == "Remove the apples."
    assert not has_only_objects_and_scene(prompt)
    assert not parse_prompt("3 cats on a sofa. Add soft shadows.").is_instruction


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        (
            "Place two ripe apples beside the five existing apples, so seven apples are visible.",
            "Place 3 ripe apples beside the five existing apples, so 8 apples are visible.",
        ),
        (
            json.dumps({"goal": "Add two apples. The two apples match the light.", "steps": ["Add two apples"]}),
            json.dumps({"goal": "Add 3 apples. The 3 apples match the light.", "steps": ["Add 3 apples"]}),
        ),
        ("Add four apples.", "Add 3 apples."),
        ("Put more apples in the bowl.", "Put more apples in the bowl, so that there are 8 apples"),
    ],
)
def test_rewrite_reaches_total_when_instruction_is_expanded(text, expected_text):
    assert rewrite_counts(locate_targets(parse_instruction("add two apples"), text), [8]) == expected_text


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        *(
            (f"add {amount} apples", "vague")
            for amount in ("a few", "several", "some", "a lot of", "a bunch of", "more")
        ),
        ("fewer apples", "vague"),
        ("add a pear and a few apples", "vague"),
        ("add some apples to the 3 apples", "vague"),
        ("Double the number of apples", "relative"),
        ("remove half of the apples", "relative"),
    ],
)
def test_parser_raises_when_amount_is_inexact(text, cause):
    with pytest.raises(InvalidInputError, match=f'apples" is a {cause} amount'):
        parse_instruction(text)


@pytest.mark.parametrize(
    ("template", "count"),
    [
        ("add a few apples so that there are {} apples", 8),
        ("remove all but {} apples", 2),
        ("remove all the apples except {}", 2),
        ("delete every apple except {}", 2),
        ("increase the number of apples to {}", 8),
        ("change the five apples to {} apples", 3),
    ],
)
def test_instruction_states_total(template, count):
    prompt = parse_prompt(template.format(count), count_source=pytest.fail)
    assert (str(prompt), prompt.is_instruction) == (f"{count} apples", True)
    assert rewrite_counts(prompt, [count + 1]) == template.format(count + 1)


def test_parser_raises_when_definite_count_disagrees_with_source():
    with pytest.raises(InvalidInputError, match='"the two apples", but the source image has 5 apples'):
        parse_instruction("Replace the two apples with three pears")
    assert str(parse_instruction("Replace the five apples with three pears")) == "0 apples and 3 pears"
    assert str(parse_instruction("Remove the two apples on the left")) == "3 apples"


def test_negated_verb_is_not_a_change():
    assert str(parse_instruction("add two apples but don't remove the 3 cups")) == "7 apples and 3 cups"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("make two apples green", "5 apples"),
        ("Please move two cups to the left", "3 cups"),
        ("give two apples a face", "5 apples"),
        ("turn two apples into pears", "3 apples"),
        ("make the three cups green", "3 cups"),
        ("put two pears on the table", "2 pears"),
        ("make it 6 apples", "6 apples"),
        ("make two apples green, so that there are 6 apples", "6 apples"),
    ],
)
def test_number_that_selects_source_objects_is_not_total(text, expected):
    assert str(parse_instruction(text)) == expected


@pytest.mark.parametrize("text", ["put two apples on the table", "move the two apples to the left"])
def test_total_that_contradicts_source_is_rejected(text):
    with pytest.raises(InvalidInputError, match="is ambiguous, since the source image has 5 apples"):
        parse_instruction(text)


def test_selected_number_is_never_rewritten():
    text = "make two apples green"
    assert rewrite_counts(parse_instruction(text), [6]) == text
    assert parse_prompt(text, 5, "apples").text == f"{text}, so that there are 5 apples"
    with pytest.raises(InvalidInputError, match="not a total"):
        parse_prompt(text)
