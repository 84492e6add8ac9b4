"""From the user's nouns to a detector and its labels."""

import pytest

from count_token.counters.labels import COCO_LABELS, find_label
from count_token.counters.registry import DETECTORS, resolve_detector


@pytest.mark.parametrize(
    ("noun", "expected"),
    {
        "people": "person",
        "children": "person",
        "knives": "knife",
        "knifes": "knife",
        "broccolis": "broccoli",
        "Apples.": "apple",
        "sofas": "couch",
        "red apples": "apple",
        "coffee mugs": "cup",
        "wine glasses": "wine glass",
        "hot dogs": "hot dog",
        "teddy bears": "teddy bear",
        "skis": "skis",
        "buses": "bus",
        "tv remotes": "remote",
        "computer mice": "mouse",
        "mice": None,
        "sea horses": None,
        "glasses": None,
        "eggs": None,
    }.items(),
)
def test_find_label_maps_noun_to_coco_label(noun, expected):
    assert find_label(noun, COCO_LABELS) == expected


def test_find_label_uses_detector_spelling():
    voc = {"couch": "sofa", "motorcycle": "motorbike", "airplane": "aeroplane", "tv": "tvmonitor"}
    voc |= {"potted plant": "pottedplant", "dining table": "diningtable"}
    labels = tuple(voc.get(label, label) for label in COCO_LABELS)
    for noun in ["couches", "settees", "motorcycles", "jets", "televisions", "potted plants", "tables"]:
        assert find_label(noun, labels) == voc[find_label(noun, COCO_LABELS)]


def test_find_label_returns_none_when_labels_are_subclasses():
    assert find_label("birds", ("duck", "goose")) is None


@pytest.mark.parametrize(
    ("noun_groups", "expected"),
    [
        ([["people", "sofas"]], "detr"),
        ([["boys"], ["girls"]], "detr"),
        ([["red apples", "green apples"]], "detr"),
        ([["cats", "eggs"]], "owlv2"),
        ([["boys", "girls"]], "owlv2"),
    ],
)
def test_auto_selects_detr_only_when_nouns_have_distinct_coco_labels(noun_groups, expected):
    assert resolve_detector("auto", noun_groups) == DETECTORS[expected]
