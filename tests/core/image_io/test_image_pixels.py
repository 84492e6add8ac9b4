"""An edited file keeps its values, bit depth and color space, and the counter sees sRGB."""

import struct
import zlib
from pathlib import Path

import imagecodecs
import numpy as np
import pytest
import tifffile
from fixtures import draw_scene
from hypothesis import given
from hypothesis import strategies as st
from image_files import (
    D65_WHITE_POINT,
    P3_PRIMARIES,
    build_cmyk_profile,
    build_gray_profile,
    build_rgb_profile,
    decode_png,
    open_png,
    read_chunks,
    rewrite_image,
    write_heic,
    write_png,
)
from PIL import Image, ImageCms, ImageOps

from count_token.core.errors import UnreadableImageError
from count_token.core.image_io.color_profiles import read_color_profile
from count_token.core.image_io.source_image import read_source_image
from count_token.core.image_io.tensors import read_image, to_pil, to_tensor
from count_token.counters.color_filter import ColorFilterCounter

ORIENTATION_TAG = 0x0112
LINEAR_GAMMA = {b"gAMA": struct.pack(">I", 100_000)}
P3_CICP = {b"cICP": bytes([12, 13, 0, 1])}
P3_CHROMATICITIES = {b"cHRM": struct.pack(">8I", *(round(100_000 * value) for value in D65_WHITE_POINT + P3_PRIMARIES))}
RED_RGB = (200, 60, 40)
LINEAR_RED_IN_SRGB = (229, 133, 110)
P3_RED_IN_SRGB = (217, 42, 23)


def to_icc_chunk(profile):
    return {b"iCCP": b"name\0\0" + zlib.compress(profile)}


def generate_pixels(channel_count, dtype=np.uint16, max_value=None, shape=(6, 9), seed=0):
    max_value = max_value or np.iinfo(dtype).max
    return np.random.default_rng(seed).integers(0, max_value, (*shape, channel_count), dtype, endpoint=True)


def build_exif(orientation):
    exif = Image.Exif()
    exif[ORIENTATION_TAG] = orientation
    return exif


def rotate_upright(pixels, orientation):
    """Apply `orientation` through Pillow, to an image of pixel indices."""
    indices = Image.fromarray(np.arange(pixels[..., 0].size, dtype=np.int32).reshape(pixels.shape[:2]))
    indices.info["exif"] = build_exif(orientation).tobytes()
    return pixels.reshape(-1, pixels.shape[2])[np.asarray(ImageOps.exif_transpose(indices))]


def read_counter_pixels(path):
    return np.asarray(to_pil(read_image(path)[0])).astype(int)


@given(
    channel_count=st.integers(1, 4),
    max_value=st.sampled_from([255, 1000, 15_000, 65_535]),
    orientation=st.integers(1, 8),
    color_chunks=st.sampled_from([{}, LINEAR_GAMMA, P3_CICP, P3_CHROMATICITIES | LINEAR_GAMMA, {b"sRGB": b"\1"}]),
    seed=st.integers(0, 1000),
)
def test_png_round_trip_is_bit_exact(tmp_path, channel_count, max_value, orientation, color_chunks, seed):
    pixels = generate_pixels(channel_count, np.uint8 if max_value == 255 else np.uint16, max_value, seed=seed)
    write_png(tmp_path / "in.png", pixels, color_chunks | {b"eXIf": build_exif(orientation).tobytes()[6:]})
    output = rewrite_image(tmp_path / "in.png")
    np.testing.assert_array_equal(decode_png(output), rotate_upright(pixels, orientation), strict=True)
    assert color_chunks.items() <= read_chunks(output).items()
    assert ORIENTATION_TAG not in open_png(output).getexif()


@given(
    channel_count=st.sampled_from([1, 3, 4]),
    dtype=st.sampled_from([np.uint8, np.uint16]),
    orientation=st.integers(1, 8),
    byte_order=st.sampled_from("<>"),
    compression=st.sampled_from([None, "lzw"]),
    is_planar=st.booleans(),
)
def test_tiff_round_trip_is_bit_exact(tmp_path, channel_count, dtype, orientation, byte_order, compression, is_planar):
    pixels = generate_pixels(channel_count, dtype)
    is_planar = is_planar and channel_count > 1
    tifffile.imwrite(
        tmp_path / "in.tif",
        np.moveaxis(pixels, -1, 0) if is_planar else pixels.squeeze(),
        photometric="rgb" if channel_count > 1 else "minisblack",
        planarconfig="separate" if is_planar else None,
        extrasamples=["unassalpha"] if channel_count == 4 else None,
        byteorder=byte_order,
        compression=compression,
        extratags=[(ORIENTATION_TAG, "H", 1, orientation)],
    )
    expected = rotate_upright(pixels, orientation)
    np.testing.assert_array_equal(decode_png(rewrite_image(tmp_path / "in.tif")), expected, strict=True)
    if channel_count == 3:
        assert np.abs(read_counter_pixels(tmp_path / "in.tif") - expected / np.iinfo(dtype).max * 255).max() <= 1


def test_premultiplied_16_bit_tiff_gets_straight_alpha(tmp_path):
    pixels = np.full((4, 4, 4), [10_000, 5_000, 0, 13_107], np.uint16)
    tifffile.imwrite(tmp_path / "in.tif", pixels, photometric="rgb", extrasamples=["assocalpha"])
    assert decode_png(rewrite_image(tmp_path / "in.tif"))[0, 0].tolist() == [50_000, 25_000, 0, 13_107]


def test_white_is_zero_16_bit_tiff_is_inverted(tmp_path):
    tifffile.imwrite(tmp_path / "in.tif", np.full((4, 4), 1000, np.uint16), photometric="miniswhite")
    assert decode_png(rewrite_image(tmp_path / "in.tif"))[0, 0, 0] == 64_535


def test_float_tiff_is_scaled_to_16_bits_with_note(tmp_path):
    Image.fromarray(np.full((4, 4), 0.2, np.float32)).save(tmp_path / "in.tif")
    assert decode_png(rewrite_image(tmp_path / "in.tif"))[0, 0, 0] == 13_107
    assert "32-bit values were scaled to 16 bits" in read_source_image(tmp_path / "in.tif").conversion_note


def test_16_bit_gray_color_key_becomes_alpha(tmp_path):
    write_png(tmp_path / "in.png", np.array([[[100], [500]]], np.uint16), {b"tRNS": struct.pack(">H", 100)})
    assert decode_png(rewrite_image(tmp_path / "in.png")).tolist() == [[[100, 0], [500, 65_535]]]
    assert read_counter_pixels(tmp_path / "in.png")[0, :, 0].tolist() == [255, 125]


@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_heic_is_rotated_once_at_its_bit_depth(tmp_path, dtype):
    pixels = generate_pixels(3, dtype, shape=(64, 80))
    if dtype == np.uint16:
        pixels &= 0xFFC0
    write_heic(tmp_path / "in.heic", pixels, exif=build_exif(6).tobytes())
    output = rewrite_image(tmp_path / "in.heic")
    np.testing.assert_array_equal(decode_png(output), rotate_upright(pixels, 6), strict=True)
    assert ORIENTATION_TAG not in open_png(output).getexif()
    assert read_counter_pixels(tmp_path / "in.heic").shape == (80, 64, 3)


def test_heic_nclx_profile_becomes_cicp(tmp_path):
    write_heic(
        tmp_path / "in.heic", np.full((64, 64, 3), RED_RGB, np.uint8), color_primaries=12, transfer_characteristics=13
    )
    assert P3_CICP.items() <= read_chunks(rewrite_image(tmp_path / "in.heic")).items()
    assert np.abs(read_counter_pixels(tmp_path / "in.heic") - P3_RED_IN_SRGB).max() <= 1


def test_decoding_heic_registers_no_pillow_plugin(tmp_path):
    write_heic(tmp_path / "misnamed.jpg", np.full((64, 64, 3), RED_RGB, np.uint8))
    assert (read_counter_pixels(tmp_path / "misnamed.jpg") == RED_RGB).all()
    assert "HEIF" not in Image.OPEN


@pytest.mark.parametrize(
    ("value", "chunks", "expected"),
    [
        pytest.param(RED_RGB, LINEAR_GAMMA, LINEAR_RED_IN_SRGB, id="gAMA"),
        pytest.param(RED_RGB, P3_CHROMATICITIES, P3_RED_IN_SRGB, id="cHRM"),
        pytest.param(RED_RGB, P3_CICP, P3_RED_IN_SRGB, id="cICP"),
        pytest.param((148,) * 3, {b"cICP": bytes([9, 16, 0, 1])}, (255,) * 3, id="PQ reference white"),
        pytest.param((97,) * 3, {b"cICP": bytes([9, 16, 0, 1])}, (101,) * 3, id="PQ 26 nits"),
        pytest.param(RED_RGB, to_icc_chunk(build_rgb_profile()), LINEAR_RED_IN_SRGB, id="ICC"),
        pytest.param((128,), to_icc_chunk(build_gray_profile()), (188,) * 3, id="gray ICC"),
        pytest.param((128, 255), to_icc_chunk(build_gray_profile()), (188,) * 3, id="gray ICC with alpha"),
        pytest.param((128,), LINEAR_GAMMA, (188,) * 3, id="gray gAMA"),
        pytest.param(RED_RGB, P3_CICP | to_icc_chunk(build_rgb_profile()), P3_RED_IN_SRGB, id="cICP over ICC"),
        pytest.param(RED_RGB, LINEAR_GAMMA | {b"sRGB": b"\0"}, RED_RGB, id="sRGB over gAMA"),
        pytest.param((20, 20, 20), {b"gAMA": struct.pack(">I", 45_455)}, (20,) * 3, id="gAMA of sRGB"),
        pytest.param(RED_RGB, to_icc_chunk(b"damaged"), RED_RGB, id="damaged ICC"),
        pytest.param(RED_RGB, to_icc_chunk(build_cmyk_profile()), RED_RGB, id="ICC of another mode"),
        pytest.param(RED_RGB, {b"cHRM": bytes(32), b"gAMA": bytes(4)}, RED_RGB, id="zero gAMA and cHRM"),
    ],
)
@pytest.mark.parametrize("scale", [np.uint8(1), np.uint16(257)], ids=["8-bit", "16-bit"])
def test_counter_input_is_srgb(tmp_path, value, chunks, expected, scale):
    write_png(tmp_path / "in.png", np.full((4, 4, len(value)), value, np.uint8) * scale, chunks)
    assert np.abs(read_counter_pixels(tmp_path / "in.png") - expected).max() <= 1
    source = read_source_image(tmp_path / "in.png")
    srgb_channels = source.to_srgb(source.to_channels())[..., :3]
    assert np.abs(255 * srgb_channels - expected).max() <= 1.01


def test_palette_image_uses_its_rgb_profile(tmp_path):
    Image.new("RGB", (4, 4), RED_RGB).quantize().save(tmp_path / "in.png", icc_profile=build_rgb_profile())
    assert np.abs(read_counter_pixels(tmp_path / "in.png") - LINEAR_RED_IN_SRGB).max() <= 1


def test_srgb_profile_needs_no_transform(tmp_path):
    profile = ImageCms.ImageCmsProfile(ImageCms.createProfile("sRGB")).tobytes()
    Image.new("RGB", (4, 4)).save(tmp_path / "in.jpg", icc_profile=profile)
    with Image.open(tmp_path / "in.jpg") as file:
        assert read_color_profile(file).transform is None


@pytest.mark.parametrize("channel_count", [1, 2, 3, 4])
@pytest.mark.parametrize("dtype", [np.uint8, np.uint16])
def test_icc_profile_is_kept(tmp_path, channel_count, dtype):
    profile = build_gray_profile() if channel_count < 3 else build_rgb_profile()
    write_png(tmp_path / "in.png", generate_pixels(channel_count, dtype), to_icc_chunk(profile))
    assert open_png(rewrite_image(tmp_path / "in.png")).info["icc_profile"] == profile


def test_fix_converts_cmyk_through_its_profile(cli):
    Image.new("CMYK", (64, 64), (255, 0, 0, 0)).save("in.jpg", icc_profile=build_cmyk_profile())
    _, result, _ = cli("fix", "in.jpg", "--noun", "apples", "--count", 0, "--detector", "demo", "--json")
    saved = open_png(Path(result["image"]).read_bytes())
    assert np.abs(np.asarray(saved, int) - 119).max() <= 2  # L* = 50; without the profile it would be cyan
    assert np.array_equal(read_counter_pixels(Path("in.jpg")), saved)
    assert "icc_profile" not in saved.info
    assert "converted from CMYK" in result["verdict"]


def test_fix_keeps_brightness_of_dark_16_bit_gray(cli):
    pixels = generate_pixels(1, max_value=15_000, shape=(64, 64))
    write_png("in.png", pixels)
    _, result, _ = cli("fix", "in.png", "--noun", "apples", "--count", 0, "--detector", "demo", "--json")
    np.testing.assert_array_equal(decode_png(Path(result["image"]).read_bytes()), pixels, strict=True)


def test_fix_edits_linear_16_bit_image_in_its_color_space(cli, demo_evaluator):
    srgb_values = draw_scene(apple=5)[0].permute(1, 2, 0).numpy()
    linear_values = np.where(srgb_values <= 0.04045, srgb_values / 12.92, ((srgb_values + 0.055) / 1.055) ** 2.4)
    pixels = (65_535 * linear_values).round().astype(np.uint16)
    write_png("in.png", pixels, LINEAR_GAMMA)
    status, result, _ = cli("fix", "in.png", "--noun", "4 apples", "--detector", "demo", "--json")
    assert (status, result["before"]) == (0, 5)
    is_unchanged = imagecodecs.imread(result["mask"]) == 0
    assert 0.8 < is_unchanged.mean() < 1
    np.testing.assert_array_equal(imagecodecs.imread(result["image"])[is_unchanged], pixels[is_unchanged], strict=True)
    assert demo_evaluator.evaluate_image(read_image(Path(result["image"]))[0], ["apples"]).counts == (4,)


def test_fix_converts_to_srgb_when_counting_or_drawing_comparison(cli, monkeypatch):
    counted_images = []
    count_objects = ColorFilterCounter.count_objects

    def record_image(counter, image, *args, **kwargs):
        counted_images.append(image)
        return count_objects(counter, image, *args, **kwargs)

    monkeypatch.setattr(ColorFilterCounter, "count_objects", record_image)
    write_png("in.png", np.full((64, 64, 3), RED_RGB, np.uint8), LINEAR_GAMMA)
    _, result, _ = cli("fix", "in.png", "--noun", "apples", "--count", 0, "--detector", "demo", "--json")
    assert to_pil(counted_images[0]).getpixel((0, 0)) == LINEAR_RED_IN_SRGB
    comparison_colors = {color for _, color in Image.open(result["sheet"]).getcolors(2**24)}
    assert LINEAR_RED_IN_SRGB in comparison_colors
    assert RED_RGB not in comparison_colors


@pytest.mark.parametrize("name", ["in.png", "in.jpg", "in.tif"])
def test_pillow_image_reads_like_its_file(tmp_path, name):
    path = tmp_path / name
    Image.fromarray(generate_pixels(3, np.uint8)).save(path, exif=build_exif(6), icc_profile=build_rgb_profile())
    with Image.open(path) as image:
        assert read_image(image)[0].equal(read_image(path)[0])
        np.testing.assert_array_equal(read_source_image(image).pixels, read_source_image(path).pixels, strict=True)


def test_read_image_leaves_pillow_image_unchanged():
    image = Image.new("RGB", (9, 6), RED_RGB)
    image.info["exif"] = build_exif(6).tobytes()
    assert read_image(image)[0].shape == (1, 3, 9, 6)
    assert (image.size, image.getpixel((0, 0)), image.getexif()[ORIENTATION_TAG]) == ((9, 6), RED_RGB, 6)


def test_read_image_raises_when_pillow_image_is_too_thin():
    with pytest.raises(UnreadableImageError, match=r"^The image is 5000 x 1 pixels, too thin"):
        read_image(Image.new("RGB", (5000, 1)))


def test_source_image_scales_values_when_pillow_image_exceeds_16_bits():
    image = Image.fromarray(np.array([[0, 50_000, 250_000]], np.int32))
    assert read_source_image(image).pixels.ravel().tolist() == [0, 13_107, 65_535]


@pytest.mark.parametrize("mode", ["L", "LA", "RGB", "RGBA"])
def test_to_pil_selects_mode_by_channel_count(mode):
    pixels = generate_pixels(len(mode), np.uint8)
    image = to_pil(to_tensor(pixels.astype(np.float32) / 255))
    assert image.mode == mode
    np.testing.assert_array_equal(np.atleast_3d(np.asarray(image)), pixels)
