"""Counts and nouns in the prompts that users type, and the `count` and `noun` overrides."""

import csv
from itertools import chain

import pytest
from fixtures import DATA_DIRECTORY
from hypothesis import given, settings
from hypothesis import strategies as st
from num2words import num2words

from count_token.cli.bench.datasets import COCO_CLASSES
from count_token.core.errors import InvalidInputError
from count_token.core.prompts.parser import parse_prompt
from count_token.core.tokens.token import create_number_slots, create_template
from count_token.core.validation import MAX_PROMPT_LENGTH

with (DATA_DIRECTORY / "typed-prompts.csv").open(encoding="utf-8") as file:
    # "a|b" allows either reading, and the parser gives the first.
    CSV_CASES = [(row["prompt"], row["targets"].partition("|")[0]) for row in csv.DictReader(file)]
EXTRA_CASES = {
    "half a dozen donuts": "6 donuts",
    "two dozen roses in a vase": "24 roses",
    "a pair of boots": "2 boots",
    "a couple of cats": "2 cats",
    "a hundred birds": "100 birds",
    "3x apples": "3 apples",
    "7apples": "7 apples",
    "7 apple": "7 apple",
    "1 apples": "1 apples",
    "THREE DOGS!": "3 dogs",
    "\ufeff７\u00a0apples\u200b\r\n": "7 apples",
    "“7 apples”": "7 apples",
    "apples,3 cats,sunset": "3 cats",
    "subject: 4 cats": "4 cats",
    "5 big, red apples": "5 apples",
    "3 black and white cats": "3 cats",
    "4 (red:1.2) horses": "4 horses",
    "((four)) horses": "4 horses",
    "3 hand-painted mugs": "3 mugs",
    "3 t-shirts": "3 t-shirts",
    "3 sports cars": "3 sports cars",
    "2 teddy bears": "2 teddy bears",
    "4 hot dogs": "4 hot dogs",
    "5 traffic lights": "5 traffic lights",
    "one traffic light": "1 traffic light",
    "3 fish tanks": "3 fish tanks",
    "9 fish swimming": "9 fish",
    "5 geese, 3 mice and 2 children": "5 geese;3 mice;2 children",
    "3 cats & two dogs": "3 cats;2 dogs",
    "3 sleeping corgis": "3 corgis",
    "one orange cat sleeping": "1 cat",
    "one dog runs": "1 dog",
    "one orange, soft light": "1 orange",
    "one red apple, soft light": "1 apple",
    "a 5-year-old with 3 kites": "3 kites",
    "a three-legged dog and 2 cats": "2 cats",
    "a 10 years old boy holding two kites": "2 kites",
    "2 five year old boys": "2 boys",
    "3 1980s cars": "3 cars",
    "4 cars, 85 mm lens, ISO 100, f/2, 4K, 16:9, 1024x1024, unreal engine 5, kodak portra 400 film": "4 cars",
    "4 cars, 8-bit, 50% grey, 2nd floor, 45 degree angle, at 5 pm": "4 cars",
    "paris in 1920, 6 boats": "6 boats",
    "1965 posters of 3 cars": "3 cars",
    "<lora:style_2:0.8> 3 cats, embedding:neg_5": "3 cats",
    "one of a kind photo of 3 cats": "3 cats",
    "a man with a pair of sunglasses and 3 dogs": "3 dogs",
    "four knifes": "4 knifes",
    "7 tree logs": "7 tree logs",
    "3 cats, one sits": "3 cats",
    "one log": "1 log",
    "3 christmas trees": "3 christmas trees",
    "a half-dozen eggs": "6 eggs",
    "a single, ripe banana": "1 banana",
    "3 cats/2 dogs": "3 cats;2 dogs",
    "3 cats and 2 dog": "3 cats;2 dog",
    "3 cats, one black and one white": "3 cats",
    "3 apples and one orange": "3 apples;1 orange",
    "3 cats, single light source": "3 cats",
    "a baker’s dozen eggs": "13 eggs",
    "7 apples, exactly 7 apples": "7 apples",
    "2 black cats and 3 white cats": "5 cats",
    "3 birds on the left, 2 birds on the right": "5 birds",
    "a green apple among 3 red apples": "4 apples",
    "3 red and 2 green apples": "5 apples",
    "3 red apples and 2 green ones": "5 apples",
    "3 apples and one more": "4 apples",
    "4 pencils, two of them broken": "4 pencils",
    "6 sheep, one sheep is black": "6 sheep",
    "5 ducks, one duck in a hat and one duck in a scarf": "5 ducks",
    "2 girls, each holding 3 balloons": "2 girls;6 balloons",
    "3 eggs in each of 4 nests": "12 eggs;4 nests",
    "each of the 3 boys has 2 kites": "3 boys;6 kites",
    "3 plates, 2 donuts per plate": "3 plates;6 donuts",
    "3 cats each wearing a hat next to 2 dogs": "3 cats;2 dogs",
    "3 baskets of 4 apples in all": "3 baskets;4 apples",
    "3 rows of 4 apples": "12 apples",
    "12 apples in 3 rows of 4 apples": "12 apples",
    "4 dogs without a cat": "4 dogs;0 cat",
    "3 cats, no watermarks, no humans": "3 cats;0 humans",
    "2 R2-D2 toys": "2 toys",
    "3 F-16 jets": "3 jets",
    "4 Windows 95 computers": "4 computers",
    "4 nintendo 64 controllers": "4 controllers",
    "a Formula 1 car and 3 cones": "3 cones",
    "a photo of 7\nred\napples": "7 apples",
    "(16:9)\nboats, 3 cats": "3 cats",
    "f/1.8,5 apples,ISO 100,3 cats": "5 apples;3 cats",
    '"3 cats", "2 dogs"': "3 cats;2 dogs",
    '"TEN CENTS" on a sign, 3 cats': "3 cats",
    "3 wooden chairs, 2 metal chairs": "5 chairs",
    "3 dogs and 2 hot dogs": "3 dogs;2 hot dogs",
    "four tables, two chairs at each table": "4 tables;8 chairs",
    "3 Air Max 90 shoes": "3 shoes",
    "2 Gibson Les Paul guitars": "2 guitars",
    "3 German Shepherds chase balls": "3 german shepherds",
    "3 Chanel No. 5 bottles": "3 bottles",
    "3 9V batteries": "3 batteries",
    "4 lemons, 2 lights": "4 lemons",
    "final fantasy 7 remake": "error",
    "a sign reading 3 WISHES": "error",
    "a boy reading 3 books": "3 books",
    "3 cats, two tone BREAK Nintendo 64 graphics": "3 cats",
    "3 cats 2 dogs": "3 cats;2 dogs",
    "two mantis wearing karate uniforms": "2 mantis",
    "one pizza cut into 8 slices": "1 pizza",
    "3 slices of cake": "3 slices",
    "a family of five ducks": "5 ducks",
    "a 2 by 3 grid of stamps": "6 stamps",
    "a 4x4 truck and 2 dogs": "2 dogs",
    "3 {red|green} apples": "3 apples",
}
ALL_CASES = [*CSV_CASES, *EXTRA_CASES.items()]
VALID_CASES = [(text, expected) for text, expected in ALL_CASES if expected != "error"]


def sum_targets(targets):
    """Return (count, noun) pairs for "3 cats;2 dogs", with one total for a noun that is listed twice."""
    totals = {}
    for count, noun in (target.split(" ", 1) for target in targets.split(";")):
        previous_count, previous_noun = totals.get(noun.removesuffix("s"), (0, noun))
        totals[noun.removesuffix("s")] = previous_count + int(count), max(previous_noun, noun, key=len)
    return list(totals.values())


def get_noun_totals(prompt):
    """Return (count, noun) pairs, summed over colors."""
    return sum_targets(";".join(f"{target.count} {target.noun}" for target in prompt.targets))


@pytest.mark.parametrize(("text", "expected"), VALID_CASES)
def test_parser_finds_targets_when_prompt_is_valid(text, expected):
    prompt = parse_prompt(text)
    assert get_noun_totals(prompt) == sum_targets(expected)
    assert prompt.text == text


@pytest.mark.parametrize("text", [text for text, expected in ALL_CASES if expected == "error"])
def test_parser_raises_when_prompt_is_invalid(text):
    with pytest.raises(InvalidInputError):
        parse_prompt(text)


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("", "no count"),
        ("dozens of apples", "no count"),
        ("a photo of 7", "Nothing to count"),
        *(
            (text, "range")
            for text in ("three or four apples", "3 to 5 cats", "3–5 cats", "5+ cats", "at least 5 cats")
        ),
        ("between 3 and 5 apples", "range"),
        ("1/2 apples", "whole number"),
        ("2,5 apples", "whole number"),
        *((text, "from 1 to 100") for text in ("-3 apples", "zero apples", "1,000 apples", "two thousand apples")),
        ("3 rows of apples", "total"),
        ("3 baskets of 4 apples", "for each, or in all"),
        ("3 children each holding 2 balloons and 2 dogs", '"2 dogs" for each, or in all'),
        ("2 apples on each plate", "each of how many"),
        ("5 ducks in a pond, one duck in a hat", "make 5 or 6"),
        ("3 cats, 5 cats", "make 5 or 8"),
        ("1girl, red hat BREAK 1girl, blue hat", "make 1 or 2"),
        ("three apples and half of another apple", "part of an object"),
        ("two and a half apples", "part of an object"),
        ("{two|three} cats", "wildcard"),
        ("a few dozen eggs", "range"),
        ("a street with no cars", "only for 0 cars"),
        ("a girl, one eye closed", 'set noun to "eye"'),
        ("a knight, unreal engine 5", "not taken as counts: engine 5"),
        ("20 plates with 6 donuts each", "120 donuts; the limit"),
        ("2 pairs of shoes", "total"),
        (", ".join(f"2 {noun}" for noun in COCO_CLASSES[:9]), "limit is 8"),
        pytest.param("3 cats " + "a" * MAX_PROMPT_LENGTH, f"limit is {MAX_PROMPT_LENGTH}", id="too long"),
    ],
)
def test_parser_names_cause_when_prompt_is_invalid(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_prompt(text)


@pytest.mark.parametrize(
    ("text", "count", "noun", "expected_text", "expected_targets"),
    [
        ("a photo of seven apples", 12, "", "a photo of 12 apples", "12 apples"),
        ("a photo of red apples", 5, "apples", "a photo of 5 red apples", "5 apples"),
        ("a cat on a sofa", 1, "Cat", "1 cat on a sofa", "1 cat"),
        ("an orchard", 5, "apples", "5 apples, an orchard", "5 apples"),
        ("3-5 apples", 4, "", "4 apples", "4 apples"),
        ("3 cats and 2 dogs", 0, "dogs", "3 cats and 2 dogs", "2 dogs"),
        ("3 cats and 2 dogs", 4, "dog", "3 cats and 4 dogs", "4 dogs"),
        ("A Photo of 7 Apples", 1, "", "A Photo of 1 Apple", "1 apple"),
        ("one child", 3, "", "3 children", "3 children"),
        ("a mouse on a sofa", 2, "mice", "2 mice on a sofa", "2 mice"),
        ("2 spiders with 8 legs", 0, "legs", "2 spiders with 8 legs", "8 legs"),
        ("3 cats beside dogs", 4, "dogs", "3 cats beside 4 dogs", "4 dogs"),
        ("7 cats, exactly 7 cats", 6, "", "6 cats, exactly 6 cats", "6 cats"),
        ("3 granny smiths", 0, "apples", "3 granny smiths", "3 apples"),
        ("3 granny smiths", 5, "apples", "5 granny smiths", "5 apples"),
    ],
)
def test_override_replaces_target(text, count, noun, expected_text, expected_targets):
    prompt = parse_prompt(text, count, noun)
    assert prompt.text == expected_text
    assert str(prompt) == expected_targets
    assert prompt.text[slice(*prompt.targets[0].span)] == expected_targets.split()[0]


@pytest.mark.parametrize(
    ("text", "expected_text"),
    [
        ("3 big apples and 2 small apples", "3 big apples and 3 small apples"),
        ("3 rows of 4 apples", "3 rows of 2 apples"),
        ("add two apples", "add two apples, so that there are 6 apples"),
    ],
)
def test_override_states_total_when_text_has_sum_or_product(text, expected_text):
    prompt = parse_prompt(text, count=6)
    assert (prompt.text, str(prompt)) == (expected_text, "6 apples")


def test_override_keeps_text_when_count_equals_sum():
    text = "3 big apples and 2 small apples"
    assert parse_prompt(text, count=5, noun="apples").text == text
    assert parse_prompt(text, count=5).counts == (5,)
    assert parse_prompt("3 red apples and 2 green apples", count=5).counts == (3, 2)
    assert parse_prompt("3 red apples and a green apple", count=4).text == "3 red apples and a green apple"


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("a 3x3 grid of icons", "more than one number"),
        ("4 rows of 4 apples", "more than one number"),
        ("3 red apples and 2 green apples", "several counts"),
        ("3 cats and 2 dogs", '"cats" or "dogs"'),
    ],
)
def test_override_raises_when_no_single_number_can_be_replaced(text, cause):
    with pytest.raises(InvalidInputError, match=cause):
        parse_prompt(text, count=6)


@pytest.mark.parametrize("tag", ["👨\u200d👩\u200d👧", "می\u200cخواهم", "Brand™", "5 m²", "ﬁne  art\n", "ｗｉｄｅ"])
def test_prompt_preserves_unicode_outside_number(tag):
    prompt = parse_prompt(f"{tag}, ７ apples, {tag}")
    assert prompt.text == f"{tag}, ７ apples, {tag}"
    assert prompt.with_count(3).text == f"{tag}, 3 apples, {tag}"


@pytest.mark.parametrize(
    ("text", "expected"),
    [
        ("photo of 6 cups, 35mm, f/1.8, 8k, 1980s style", ("35mm", "f/1.8", "8k", "1980s")),
        ("3 Formula 1 cars with four wheels", ("Formula 1", "four wheels")),
        ("a 5 year old child, 5 ducks, one duck wearing a hat", ("5 year", "one duck")),
        ("(4 horses:1.3), <lora:x_2:0.8>, exactly 4 horses", ()),
    ],
)
def test_parser_lists_ignored_numbers(text, expected):
    assert parse_prompt(text).ignored_numbers == expected


NON_COUNT_TAGS = (
    "masterpiece|best quality|8k|35mm|f/1.8|ISO 100|16:9|unreal engine 5|score_9|3d render|1980s style|"
    "Formula 1 poster|world war 2 era|Nintendo 64 graphics|5 fingers|one eye closed|two tone|3 point lighting|no text|"
    '<lora:v2_5:0.8>|embedding:neg_7|a sign reading "TEN CENTS"|neon:2|white_background|Studio Ghibli|'
    "by 4 o'clock|🎨|--ar 3:2"
).split("|")
tags = st.builds(str.format, st.sampled_from(["{}", "({})", "({}:1.2)", "[{}]"]), st.sampled_from(NON_COUNT_TAGS))
separators = st.sampled_from([", ", ",", "\n", "\r\n", ",\n\n", ". ", " BREAK ", " | "])


@settings(max_examples=400)
@given(
    st.sampled_from([text for text, _ in VALID_CASES if text[0] not in '“"']),
    st.lists(st.tuples(tags, separators), max_size=4),
    st.lists(st.tuples(separators, tags), max_size=4),
    st.sampled_from(["{}", "({})", "({}:1.3)"]),
)
def test_parser_keeps_targets_when_tags_are_added(text, prefix, suffix, weight_format):
    tagged_text = "".join([*chain(*prefix), weight_format.format(text), *chain(*suffix)])
    assert get_noun_totals(parse_prompt(tagged_text)) == get_noun_totals(parse_prompt(text))


@given(
    st.integers(1, 100),
    st.sampled_from([str, num2words, lambda n: num2words(n).replace("-", " ").title()]),
    st.sampled_from(COCO_CLASSES),
    st.sampled_from(["", "a photo of ", "35mm shot of ", "masterpiece,"]),
    st.sampled_from(["", "tiny ", "very old "]),
    st.sampled_from(["", ".", " on a table", ", 8k"]),
)
def test_parser_finds_count_in_any_spelling(count, spell_number, noun, prefix, adjective, suffix):
    prompt = parse_prompt(f"{prefix}{spell_number(count)} {adjective}{noun}{suffix}")
    assert prompt.counts == (count,)
    assert prompt.nouns == (noun,)
    assert create_template(prompt, create_number_slots(prompt)) == (prefix, f" {adjective}{noun}{suffix}")


TEXT_FRAGMENTS = "7|two |one | cats| dog | |-|dozen|(|x|'s| each | and | of | no | a ".split("|")


@settings(max_examples=400)
@given(st.lists(st.text(max_size=3) | st.sampled_from(TEXT_FRAGMENTS)).map("".join))
def test_parser_gives_valid_targets_or_one_line_error_when_text_is_random(text):
    try:
        prompt = parse_prompt(text)
    except InvalidInputError as error:
        assert "\n" not in str(error)
        return
    assert any(prompt.counts)
    for target in prompt.targets:
        assert 0 <= target.count <= 100
        assert target.noun
        assert prompt.text[slice(*target.span)]
