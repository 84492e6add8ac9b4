"""Counting and fixing from the user's boxes, and fixing when the counter merges two objects."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st
from square_world import FixedCounterLoader, UnreliableCounter, create_detections, draw_squares, find_squares
from torchvision.ops import box_iou

from count_token.core.editing.planner import EditConstraints
from count_token.core.errors import InvalidInputError
from count_token.core.pipelines.count import run_count
from count_token.core.pipelines.fix import run_fix
from count_token.core.prompts.request import parse_request
from count_token.counters.types import CountResult, CountStatus

IMAGE = draw_squares(4)
BOXES = find_squares(IMAGE, "apple")
FALSE_BOX = torch.tensor([[70.0, 4, 80, 14]])


class BoxTransformingCounter(UnreliableCounter):
    """Verifies `transform_boxes(boxes)` in place of the true boxes."""

    def __init__(self, transform_boxes):
        super().__init__()
        self.transform_boxes = transform_boxes
        self.call_count = 0

    def verify_counts(self, image, nouns, detections):
        self.call_count += 1
        return [CountResult.from_detections(create_detections(self.transform_boxes(detections[0].boxes)))]


def remove_boxes(boxes, removed_boxes):
    return boxes[~(box_iou(boxes, removed_boxes) > 0.5).any(1)]


def count_boxes(text, boxes=BOXES, labels=()):
    return run_count(IMAGE, parse_request(text), loader=None, boxes=boxes, box_labels=labels)


def fix_image(target_count, counter, image=IMAGE, **options):
    return run_fix(image, parse_request("apples", target_count), loader=FixedCounterLoader(counter), **options)


def count_squares(result):
    return len(find_squares(result.best.image, "apple"))


@pytest.mark.parametrize(
    ("text", "labels", "expected_counts"),
    [
        ("narwhals", (), (4,)),
        ("people", ("face",) * 4, (4,)),
        ("apples", ("apple", "", "Red Apples", ""), (4,)),
        ("kittens, sofas", ("cat", "couch", "couch", "sofa"), (1, 3)),
        ("red apples, green apples", ("green apple", "red apple", "red apple", "red apple"), (3, 1)),
    ],
)
def test_count_assigns_boxes_to_nouns(text, labels, expected_counts):
    counts = count_boxes(text, labels=labels)
    assert counts.counts == expected_counts
    assert counts.verified


def test_count_fails_when_boxes_differ_from_target():
    assert count_boxes("5 apples").status is CountStatus.FAILED


def test_count_is_unverified_when_there_is_no_box():
    assert count_boxes("apples", BOXES[:0]).status is CountStatus.UNVERIFIED


@pytest.mark.parametrize(
    ("text", "boxes", "labels", "message"),
    [
        ("cats, dogs", BOXES, (), 'Box 1 has no label that says "cats" or "dogs"'),
        ("cats", BOXES[:2], ("cat", "dog"), 'Box 2 is labeled "dog"'),
        ("red apples, green apples", BOXES[:1], ("apple",), 'Box 1 is labeled "apple"'),
        ("cats", BOXES, ("cat",), "1 labels for 4 boxes"),
        ("cats", BOXES + 100, (), "outside the image.* 96 x 96"),
        ("cats", BOXES[:, [2, 1, 0, 3]], (), "at least 1 pixel"),
        ("cats", BOXES * torch.nan, (), "must be finite"),
        ("cats", BOXES[0], (), "must have the shape"),
        ("cats", BOXES.repeat(251, 1), (), "from 0 to 1000, not 1004"),
    ],
)
def test_count_rejects_invalid_boxes(text, boxes, labels, message):
    with pytest.raises(InvalidInputError, match=message):
        count_boxes(text, boxes, labels)


@settings(max_examples=20)
@given(st.integers(2, 6), st.sets(st.integers(0, 3), max_size=2), st.booleans())
def test_fix_follows_boxes_when_counter_misses_or_invents_objects(target_count, missed_indices, has_false_box):
    false_boxes = FALSE_BOX if has_false_box else FALSE_BOX[:0]
    missed_boxes = BOXES[list(missed_indices)]
    counter = BoxTransformingCounter(lambda boxes: torch.cat([remove_boxes(boxes, missed_boxes), false_boxes]))
    result = fix_image(target_count, counter, boxes=BOXES)
    assert count_squares(result) == result.count == target_count
    assert result.verified
    assert counter.call_count == (0 if target_count == 4 else 2)
    assert "your boxes" in result.summary


@pytest.mark.parametrize("target_count", [3, 5])
def test_fix_is_unverified_without_retry_when_counter_detects_nothing(target_count):
    counter = BoxTransformingCounter(lambda boxes: boxes[:0])
    result = fix_image(target_count, counter, boxes=BOXES)
    assert count_squares(result) == result.count == target_count
    assert result.status is CountStatus.UNVERIFIED
    assert counter.call_count == 2


@pytest.mark.parametrize(
    ("target_count", "transform_boxes"),
    [
        pytest.param(3, lambda boxes: BOXES, id="erased object remains"),
        pytest.param(5, lambda boxes: BOXES, id="copy is not detected"),
        pytest.param(5, lambda boxes: boxes if len(boxes) == 4 else remove_boxes(boxes, BOXES[:1]), id="lost object"),
    ],
)
def test_fix_is_unverified_when_counter_contradicts_edit(target_count, transform_boxes):
    result = fix_image(target_count, BoxTransformingCounter(transform_boxes), boxes=BOXES)
    assert result.summary.startswith("NOT VERIFIED")
    assert count_squares(result) == target_count
    assert len(result.best.counts.results[0].ambiguous_boxes) == 1


def test_fix_numbers_given_boxes_by_position():
    constraints = EditConstraints(erase_priority_ids=(1,))
    result = fix_image(3, UnreliableCounter(), boxes=BOXES.flip(0), constraints=constraints)
    assert torch.equal(find_squares(result.best.image, "apple"), BOXES[1:])


def create_merging_counter(is_split):
    """Return a counter with one box around the first two squares, unless `is_split(call_count)`."""
    merged_box = torch.cat([BOXES[:1, :2], BOXES[1:2, 2:]], 1)

    def merge_boxes(boxes):
        return boxes if is_split(counter.call_count) else torch.cat([merged_box, remove_boxes(boxes, BOXES[:2])])

    counter = BoxTransformingCounter(merge_boxes)
    return counter


def test_fix_adds_fewer_copies_when_recount_splits_box():
    result = fix_image(5, create_merging_counter(lambda call_count: call_count > 1))
    assert count_squares(result) == result.count == 5
    assert "recount found 1 more" in result.summary


@pytest.mark.parametrize("target_count", [4, 5])
def test_fix_keeps_image_when_box_is_split_in_one_recount_only(target_count):
    result = fix_image(target_count, create_merging_counter(lambda call_count: call_count == 2))
    assert torch.equal(result.best.image, IMAGE)
    assert not result.verified
    assert "recount found 1 more" in result.summary


def test_fix_keeps_image_when_recount_splits_copy():
    def split_copy(boxes):
        if len(boxes) == 4:
            return boxes
        ((x0, y0, x1, y1),) = remove_boxes(boxes, BOXES).tolist()
        return torch.cat([BOXES, torch.tensor([[x0, y0, (x0 + x1) / 2, y1], [(x0 + x1) / 2, y0, x1, y1]])])

    assert "several objects in the copy" in fix_image(5, BoxTransformingCounter(split_copy)).failure_reason


def test_fix_is_unverified_when_other_object_offsets_undetected_copy():
    counter = BoxTransformingCounter(lambda boxes: BOXES if len(boxes) == 4 else torch.cat([BOXES, FALSE_BOX]))
    assert not fix_image(5, counter).verified
