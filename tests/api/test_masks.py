"""Masks as people save them."""

import numpy as np
import pytest
import torch
from fixtures import draw_scene
from hypothesis import given
from hypothesis import strategies as st
from PIL import ExifTags, Image, ImageOps

from count_token.api.images import load_editing_image
from count_token.api.masks import MAX_ERASE_FRACTION, load_mask
from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import to_pil

SIZE = 240, 160
MARKS = np.zeros(SIZE[::-1], bool)
MARKS[20:60, 32:100] = MARKS[100:104, 148:212] = True


@pytest.fixture(scope="module")
def photo():
    return to_pil(draw_scene(apple=6)).resize(SIZE)


def read_mask(mask, image, **options):
    values, note = load_mask(mask, "`keep`").fit_to_image(image, load_editing_image(image)[0], **options)
    return None if values is None else values > 0, note


def paint_marks(marks, color, background):
    return Image.fromarray(np.where(marks[..., None], color, background).astype(np.uint8))


def add_alpha(image, alpha):
    return Image.fromarray(np.dstack([image, alpha]).astype(np.uint8))


MASK_ENCODERS = {
    "white.png": lambda marks, _: paint_marks(marks, [255] * 3, [0] * 3),
    "white.jpg": lambda marks, _: paint_marks(marks, [255] * 3, [0] * 3),
    "red_on_gray.png": lambda marks, _: paint_marks(marks, [255, 0, 0, 255], [30, 30, 30, 255]),
    "palette.gif": lambda marks, _: paint_marks(marks, [255] * 3, [0] * 3),
    "cmyk.tif": lambda marks, _: paint_marks(marks, [0] * 3, [255] * 3).point(lambda v: 255 - v).convert("CMYK"),
    "1_bit.png": lambda marks, _: Image.fromarray(marks),
    "16_bit.png": lambda marks, _: Image.fromarray(marks * np.uint16(65535)),
    "labels.png": lambda marks, _: Image.fromarray(marks.astype(np.uint8)),
    "white_layer.png": lambda marks, _: paint_marks(marks, [255] * 4, [0] * 4),
    "mask_editor.png": lambda marks, photo: add_alpha(photo, 255 * ~marks),
    "mask_editor_at_70_percent.png": lambda marks, photo: add_alpha(photo, 255 - 178 * marks),
    "mask_editor.webp": lambda marks, photo: add_alpha(photo, 255 * ~marks),
    "half_size.png": lambda marks, _: Image.fromarray(marks[::2, ::2]),
    "triple_size.png": lambda marks, _: Image.fromarray(marks.repeat(3, 0).repeat(3, 1)),
}


@pytest.mark.parametrize("marks", [MARKS, ~MARKS], ids=["small", "large"])
@pytest.mark.parametrize("name", MASK_ENCODERS)
def test_saved_mask_gives_its_marks(photo, tmp_path, name, marks):
    MASK_ENCODERS[name](marks, photo).save(tmp_path / name)
    assert np.array_equal(read_mask(tmp_path / name, photo)[0], marks)


@pytest.mark.parametrize(
    ("color", "background", "expected_part"),
    [
        ([0, 0, 0, 255], [0] * 4, "opaque"),
        ([255, 0, 0, 128], [0] * 4, "opaque"),
        ([0] * 4, [0, 0, 0, 255], "transparent"),
    ],
)
def test_smaller_part_is_marked_when_alpha_is_ambiguous(photo, color, background, expected_part):
    is_marked, note = read_mask(paint_marks(MARKS, color, background), photo)
    assert np.array_equal(is_marked, MARKS)
    assert note == f"`keep` marks its {expected_part} part, 7.75 % of the image."


def test_transparency_of_image_itself_is_no_mark(photo):
    alpha = np.full(MARKS.shape, 255)
    alpha[120:] = 0
    assert np.array_equal(read_mask(add_alpha(photo, alpha * ~MARKS), add_alpha(photo, alpha))[0], MARKS)


@pytest.mark.parametrize("mask", [MARKS, MARKS.astype(int), MARKS * 0.9, torch.from_numpy(MARKS)[None].float()])
def test_array_mask_gives_its_marks(photo, mask):
    assert np.array_equal(read_mask(mask, photo)[0], MARKS)


@pytest.mark.parametrize("orientation", [5, 6, 7, 8])
@pytest.mark.parametrize("mask_form", ["upright", "stored", "tagged"])
def test_mask_follows_rotated_image(photo, tmp_path, orientation, mask_form):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = orientation
    photo.save(tmp_path / "photo.jpg", exif=exif)
    Image.fromarray(MARKS).save(tmp_path / "stored.png")
    Image.fromarray(MARKS).save(tmp_path / "tagged.png", exif=exif)
    with Image.open(tmp_path / "tagged.png") as file:
        upright = ImageOps.exif_transpose(file)
    upright.save(tmp_path / "upright.png")
    assert np.array_equal(read_mask(tmp_path / f"{mask_form}.png", tmp_path / "photo.jpg")[0], upright)


@given(scale=st.floats(0.2, 5), x=st.floats(0, 0.99), y=st.floats(0, 0.99))
def test_one_pixel_click_survives_resizing(photo, scale, x, y):
    mask = np.zeros([round(scale * length) for length in MARKS.shape], bool)
    mask[int(y * mask.shape[0]), int(x * mask.shape[1])] = True
    positions = np.argwhere(read_mask(mask, photo)[0])
    assert len(positions)
    assert np.abs(positions - [y * SIZE[1], x * SIZE[0]]).max() <= 2 + 1 / scale


@pytest.mark.parametrize("mask", [torch.zeros(1, 64, 64), Image.new("RGBA", SIZE), Image.new("RGBA", (9, 9), "black")])
def test_empty_mask_is_not_used(photo, mask):
    assert read_mask(mask, photo) == (None, "`keep` marks nothing, so it is not used.")


@pytest.mark.parametrize(
    ("mask", "cause"),
    [
        (MARKS.T, "160 x 240 pixels, but the image is 240 x 160"),
        (~MARKS, "92.2 % of the image. Invert it"),
        (Image.linear_gradient("L").resize(SIZE), "is not a mask"),
        (np.zeros((2, 8, 8, 1)), "`keep` must be one image"),
        (np.full((8, 12), np.nan), "`keep` must be uint8"),
        ("absent.png", "`keep`: Cannot read the image absent.png"),
    ],
)
def test_unusable_mask_is_rejected(photo, mask, cause):
    with pytest.raises(InvalidInputError, match=cause):
        read_mask(mask, photo, max_fraction=MAX_ERASE_FRACTION)
