"""Counting nouns with a color, and reporting which class was counted."""

import pytest
import torch
from fixtures import draw_scene
from PIL import ImageColor

from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.core.prompts.request import parse_request
from count_token.core.prompts.vocabulary import COLOR_NAMES
from count_token.counters.color_filter import ColorFilterCounter, compute_color_scores, filter_by_color
from count_token.counters.detection_counter import DetectionCounter
from count_token.counters.types import CountResult, Detections, ImageCounts, count_generated_objects


class FixedImageCounter(DetectionCounter):
    """Counts `image` whatever it is given, since the demo's detector knows only red apples."""

    def __init__(self, detector, image):
        super().__init__(detector)
        self.image = image

    def detect_objects(self, image, nouns):
        return super().detect_objects(self.image, nouns)

    def verify_counts(self, image, nouns, detections):
        return super().verify_counts(self.image, nouns, detections)


@pytest.fixture(scope="module")
def counter(loader):
    return ColorFilterCounter(FixedImageCounter(loader.load_detector("demo"), draw_scene(apple=5)))


@pytest.fixture(scope="module")
def image(counter):
    """Three red and two green apples."""
    red_image = counter.counter.image
    image = red_image.clone()
    for x, y, width, height in counter.count_objects(red_image, ["apples"])[0].detections[:2].to_xywh():
        image[..., y : y + height, x : x + width] = red_image[:, [1, 0, 2], y : y + height, x : x + width]
    return image


@pytest.mark.parametrize("name", COLOR_NAMES)
def test_color_scores_identify_css_color(name):
    rgb = torch.tensor(ImageColor.getrgb("saddlebrown" if name == "brown" else name)) / 255
    image = rgb.view(1, 3, 1, 1).expand(1, 3, 20, 20)
    (scores,) = compute_color_scores(image, torch.tensor([[0.0, 0, 20, 20]]), COLOR_NAMES)
    assert scores[COLOR_NAMES.index(name)] == 1
    assert scores.sum() <= 2


def test_count_is_unverified_when_object_has_two_requested_colors():
    image = torch.zeros(1, 3, 100, 100)
    image[0, 0, :, :43] = 0.8
    image[0, 1, :, 43:] = 0.8
    result = CountResult.from_detections(Detections(torch.tensor([[0.0, 0, 100, 100]]), torch.ones(1)))
    for color in ("red", "green"):
        assert filter_by_color(image, result, color, [color], keep_mismatches=False).count == 1
    result = filter_by_color(image, result, "green", ["red", "green"], keep_mismatches=False)
    assert result.reason_text == "1 of them is not clearly green"


def test_color_filter_assigns_objects_to_matching_color(counter, image):
    nouns = ["red apples", "green apples", "blue apples"]
    for results in (counter.count_objects(image, nouns), count_generated_objects(counter, image, nouns)):
        assert [(result.count, result.verified) for result in results] == [(3, True), (2, True), (0, True)]
    assert [detections.positive_count for detections in counter.detect_objects(image, nouns)] == [3, 2, 0]


def test_color_filter_rejects_overlapping_nouns(counter):
    with pytest.raises(InvalidInputError, match="same objects twice"):
        counter.validate_nouns(["apples", "red apples"])


def test_count_excludes_objects_of_other_color(counter, image):
    (result,) = counter.count_objects(image, ["red apples"])
    assert (result.count, result.verified) == (3, True)


def test_generated_count_is_unverified_when_objects_have_other_color(counter, image):
    (result,) = count_generated_objects(counter, image, ["red apples"])
    assert (result.count, result.reason_text) == (5, "2 of them are not clearly red")


def test_image_counts_name_counted_class(loader):
    request = parse_request("taxis, baby birds, orange cats and dogs")
    counter = loader.load_counter(None, ["cats"], is_demo=True)
    counts = ImageCounts(request, counter.count_objects(draw_scene(car=2, bird=1, dog=3), request.nouns))
    assert str(counts) == (
        "2 cars, NOT VERIFIED: the detector cannot tell taxis from other cars; "
        "1 bird, NOT VERIFIED: the detector cannot tell baby birds from other birds; "
        "0 orange cats, verified; 3 dogs, verified"
    )
    assert counts.to_json()["counted"] == "car, bird, orange cat, dog"
    assert counts.detections.class_ids.tolist() == [0, 0, 1, 3, 3, 3]


def test_count_command_reports_boxes_in_file_pixels(cli):
    image = to_pil(draw_scene(orange=3, apple=2))
    image.save("small.png")
    image.resize((3584, 3584)).save("large.jpg")
    options = "--noun", "oranges and apples", "--detector", "demo", "--json"
    exit_status, output, _ = cli("count", "small.png", "large.jpg", *options)
    assert exit_status == 0
    assert [[noun["count"] for noun in entry["nouns"]] for entry in output["images"]] == [[3, 2]] * 2
    small_boxes, large_boxes = (torch.tensor(entry["boxes"]) for entry in output["images"])
    assert (large_boxes / 14 - small_boxes).abs().max() < 4


def test_count_command_fails_only_when_count_differs_from_expected(cli):
    to_pil(draw_scene(orange=3, apple=2)).save("small.png")
    command = "count", "small.png", "--detector", "demo", "--noun"
    assert cli(*command, "oranges", "--expect", 3)[0] == 0
    assert cli(*command, "3 oranges and 2 apples")[0] == 0
    exit_status, stdout, _ = cli(*command, "oranges", "--expect", 7)
    assert (exit_status, stdout) == (3, "small.png: MISS: wanted 7 oranges, but counted 3 oranges\n")
