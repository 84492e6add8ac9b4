"""The file formats and channel layouts in which images reach a counter."""

import numpy as np
import pytest
import torch
from fixtures import draw_scene
from PIL import ExifTags, Image, PngImagePlugin

from count_token.core.errors import InvalidInputError
from count_token.core.image_io.tensors import read_image, to_pil, to_rgb


@pytest.fixture(scope="module")
def cat_image():
    return to_pil(draw_scene("cartoon", cat=6)).resize((333, 301))


def test_count_is_independent_of_file_format(loader, cat_image, tmp_path):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    cat_image.transpose(Image.Transpose.ROTATE_90).save(tmp_path / "rotated.jpg", exif=exif, quality=95)
    cat_image.convert("CMYK").save(tmp_path / "cmyk.jpg", quality=95)
    cat_image.convert("RGBA").save(tmp_path / "Zoë's alpha.png")
    cat_image.quantize(255, dither=Image.Dither.NONE).save(tmp_path / "palette.png")
    cat_image.save(tmp_path / "lossy.webp", quality=95)
    cat_image.resize((3330, 3010)).save(tmp_path / "large.jpg")
    counter = loader.load_counter(None, ["cats"], is_demo=True)
    for path in tmp_path.iterdir():
        image, _ = read_image(path)
        assert image.shape[-1] > image.shape[-2], path.name
        assert counter.count_objects(image, ["cats"])[0].count == 6, path.name


def test_read_image_converts_16_bit_png(cat_image, tmp_path):
    gray = cat_image.convert("L")
    Image.fromarray(np.asarray(gray).astype(np.uint16) * 257).save(tmp_path / "gray.png")
    assert np.array_equal(to_pil(read_image(tmp_path / "gray.png")[0]), gray.convert("RGB"))


@pytest.mark.parametrize(("dtype", "white"), [(np.uint16, 4095), (np.int32, 255), (np.int32, 65535), (np.float32, 1)])
def test_read_image_normalizes_tiff_range(tmp_path, dtype, white):
    expected = np.arange(256).repeat(16).reshape(64, 64)
    Image.fromarray((expected * white / 255).astype(dtype)).save(tmp_path / "gray.tif")
    assert np.abs(np.asarray(to_pil(read_image(tmp_path / "gray.tif")[0]))[..., 0] - expected).max() <= 1


@pytest.mark.parametrize("name", ["a.gif", "a.webp", "a.png", "a.tif"])
def test_read_image_rejects_animation(tmp_path, name):
    Image.new("RGB", (256, 256)).save(tmp_path / name, save_all=True, append_images=[to_pil(draw_scene(apple=3))])
    with pytest.raises(InvalidInputError, match="several frames"):
        read_image(tmp_path / name)


def test_read_image_accepts_png_when_workflow_is_large(tmp_path):
    chunk_limit = PngImagePlugin.MAX_TEXT_CHUNK
    info = PngImagePlugin.PngInfo()
    info.add_text("workflow", "node " * 10**6, zip=True)
    to_pil(draw_scene(apple=3)).save(tmp_path / "large.png", pnginfo=info)
    assert read_image(tmp_path / "large.png")[0].shape == (1, 3, 256, 256)
    assert chunk_limit == PngImagePlugin.MAX_TEXT_CHUNK


def test_read_image_rejects_extreme_aspect_ratio(tmp_path):
    Image.new("RGB", (5000, 1)).save(tmp_path / "line.png")
    with pytest.raises(InvalidInputError, match=r"line\.png is 5000 x 1 pixels, too thin"):
        read_image(tmp_path / "line.png")


def test_to_rgb_composites_alpha_over_white():
    rgb = torch.rand(33, 51, 3)
    opaque, transparent = (torch.cat([rgb, torch.full((33, 51, 1), alpha)], -1) for alpha in (1.0, 0.0))
    assert torch.equal(to_rgb(opaque), to_rgb(rgb))
    assert to_rgb(transparent).eq(1).all()
    assert torch.equal(transparent[..., :3], rgb), "the input was modified"


def test_to_rgb_expands_single_channel():
    gray = torch.rand(33, 51)
    assert torch.equal(to_rgb(gray), to_rgb(torch.stack([gray] * 3, -1)))


def test_to_rgb_rejects_nan():
    with pytest.raises(InvalidInputError, match="NaN"):
        to_rgb(torch.full((33, 51, 3), torch.nan))
