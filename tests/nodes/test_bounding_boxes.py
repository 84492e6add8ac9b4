"""Parsing ComfyUI's BOUNDING_BOX values."""

import numpy as np
import pytest

from count_token.core.errors import InvalidInputError

pytestmark = [pytest.mark.comfyui, pytest.mark.usefixtures("comfy_nodes")]
BOX = {"x": 1, "y": 2.5, "width": np.float32(3), "height": 4}
XYXY = [1, 2.5, 4, 6.5]


def parse_batch(bboxes, image_count):
    from count_token.nodes.bounding_boxes import parse_batch_boxes

    return parse_batch_boxes(bboxes, image_count)


@pytest.mark.parametrize(
    ("bboxes", "expected"),
    [
        (BOX, [[XYXY], [XYXY]]),
        ([BOX, BOX], [[XYXY, XYXY], [XYXY, XYXY]]),
        ([[BOX]], [[XYXY], [XYXY]]),
        ([[], [BOX]], [[], [XYXY]]),
        ([], [[], []]),
    ],
)
def test_parser_accepts_every_shape(bboxes, expected):
    assert [entry.boxes.tolist() for entry in parse_batch(bboxes, 2)] == expected


def test_parser_reads_labels():
    assert parse_batch([BOX | {"label": " cat "}, BOX | {"label": None}, BOX], 1)[0].labels == ("cat", "", "")


@pytest.mark.parametrize(
    ("bboxes", "message"),
    [
        ("1,2,3,4", "not str"),
        ([[1, 2, 3, 4]], "Box 1 .* of type int"),
        ([BOX, [BOX]], "Box 2 .* of type list"),
        ([BOX, {"x": 1, "y": 1, "width": 1}], "`height` of box 2 .* not None"),
        (BOX | {"x": float("nan")}, "`x` of box 1 .* not nan"),
        (BOX | {"y": 10**400}, "`y` of box 1"),
        ([[BOX]] * 3, "3 lists of boxes for 2 images"),
    ],
)
def test_parser_rejects_invalid_value(bboxes, message):
    with pytest.raises(InvalidInputError, match=message):
        parse_batch(bboxes, 2)
