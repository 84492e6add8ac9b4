"""Counting by exemplar, with the real backbones on drawn images."""

from random import Random

import pytest
import torch
from sprite_grids import draw_cutout, draw_grid

from count_token.cli.bench.datasets import draw_collage
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil
from count_token.counters.exemplar_counter import validate_exemplar_boxes


def test_exemplar_counter_counts_images_at_other_scales(cli):
    image, boxes, _ = draw_grid(["cup"] * 6 + ["bird"] * 2)
    to_pil(image).save("a.png")
    for name, nouns in {"b": ["cup"] * 30 + ["bird"] * 4, "c": ["cup", "cup", "bird"], "d": ["bird"] * 5}.items():
        draw_collage(Random(0), [draw_cutout(noun) for noun in nouns], 640).save(f"{name}.png")
    x0, y0, x1, y1 = boxes[1].int().tolist()
    exit_status, output, _ = cli("count", ".", "--like", f"{x0}, {y0}, {x1 - x0}, {y1 - y0}", "--json")
    assert exit_status == 0
    assert [entry["count"] for entry in output["images"]] == [6, 30, 2, 0]
    assert output["images"][0]["counted"] == "object"
    assert not output["images"][3]["verified"]


def test_exemplar_count_is_verified_when_image_is_easy(loader):
    image, boxes, _ = draw_grid(["cup"] * 4)
    (result,) = loader.load_exemplar_counter(image, boxes[:1]).count_objects(image, ["cups"])
    assert (result.count, result.verified) == (4, True)


@pytest.mark.xfail(strict=True, reason="The 2 birds lower the confidence to 0.87, below VERIFIED_CONFIDENCE.")
def test_exemplar_count_is_verified_when_other_class_is_present(loader):
    image, boxes, _ = draw_grid(["cup"] * 6 + ["bird"] * 2)
    (result,) = loader.load_exemplar_counter(image, boxes[1:2]).count_objects(image, ["cups"])
    assert (result.count, result.verified) == (6, True)


def test_exemplar_counter_rejects_two_nouns(loader):
    image, boxes, _ = draw_grid(["cup"])
    with pytest.raises(InvalidInputError, match="one noun"):
        loader.load_exemplar_counter(image, boxes).validate_nouns(["cups", "cats"])


@pytest.mark.parametrize("box", [[5, 5, 7, 50], [90, 90, 140, 140], [50, 50, 20, 80], [0, 0, torch.nan, 9]])
def test_exemplar_validation_rejects_invalid_box(box):
    with pytest.raises(InvalidInputError, match="example"):
        validate_exemplar_boxes(torch.tensor([box]).float(), height=100, width=100)
