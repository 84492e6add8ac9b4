"""An edited file keeps its authorship, resolution and workflow, and loses its location and any earlier count result."""

import json
import struct
from pathlib import Path

import numpy as np
import pytest
from fixtures import draw_scene
from hypothesis import given
from hypothesis import strategies as st
from image_files import XMP, build_camera_exif, open_png, rewrite_image, write_heic, write_png
from PIL import ExifTags, Image, PngImagePlugin

from count_token.core.image_io.tensors import to_pil

Tag = ExifTags.Base
STALE_RESULT = [{"name": "9_cats", "verified": True}]
CLEAN_PROMPT = {"3": {"class_type": "FixCount", "_meta": {"title": "Fix Count"}}}
STALE_PROMPT = {"3": {"class_type": "FixCount", "_meta": {"title": "Fix Count", "count_token": STALE_RESULT}}}


def build_png_info(entries):
    info = PngImagePlugin.PngInfo()
    for key, value in entries.items():
        info.add_text(key, value)
    return info


def write_camera_file(path):
    image = Image.new("RGB", (80, 64))
    if path.suffix == ".heic":
        write_heic(path, np.asarray(image), exif=build_camera_exif(), xmp=XMP)
    elif path.stem == "16-bit":
        chunks = {b"eXIf": build_camera_exif()[6:], b"iTXt": b"XML:com.adobe.xmp\0\0\0\0\0" + XMP}
        write_png(path, np.asarray(image, np.uint16), chunks)
    elif path.suffix in (".tif", ".avif"):  # these encoders parse the EXIF, and write strings as ASCII
        exif = Image.Exif()
        exif.load(build_camera_exif())
        exif.update({Tag.Copyright: "© Zoë".encode(), Tag.XMLPacket: XMP})
        image.save(path, exif=exif, xmp=XMP)
    else:
        info = build_png_info({"XML:com.adobe.xmp": PngImagePlugin.iTXt(XMP.decode(), "", "")})
        image.save(path, exif=build_camera_exif(), xmp=XMP, pnginfo=info, dpi=(300, 150))


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "16-bit.png", "a.webp", "a.tif", "a.heic", "a.avif"])
def test_camera_metadata_keeps_authorship_without_location(tmp_path, name):
    write_camera_file(tmp_path / name)
    assert b"SECRET" in (tmp_path / name).read_bytes()
    output = rewrite_image(tmp_path / name)
    saved = open_png(output)
    exif = saved.getexif()
    assert b"SECRET" not in output
    assert set(exif) == {Tag.Artist, Tag.Copyright, ExifTags.IFD.Exif}
    assert exif[Tag.Artist] == "Ann"
    assert exif.get_ifd(ExifTags.IFD.Exif) == {Tag.DateTimeOriginal: "2020:01:02 03:04:05"}
    assert "© Zoë".encode() in saved.info["xmp"]
    assert b'photoshop:Credit="Agency"' in saved.info["xmp"]
    assert b"Orientation" not in output
    assert saved.size == (64, 80)
    assert saved.info["dpi"] == pytest.approx((150, 300), abs=0.02)


@pytest.mark.parametrize("name", ["a.jpg", "a.png", "a.webp", "a.tif", "a.heic"])
def test_non_ascii_exif_copyright_is_kept(tmp_path, name):
    write_camera_file(tmp_path / name)
    assert "© Zoë".encode() in open_png(rewrite_image(tmp_path / name)).info["exif"]


def test_location_in_png_text_chunks_is_removed(tmp_path):
    exif = build_camera_exif()
    entries = {"Raw profile type exif": f"\nexif\n{len(exif):8}\n{exif.hex()}\n", "exif:GPSLatitude": "SECRET"}
    Image.new("RGB", (8, 8)).save(tmp_path / "in.png", pnginfo=build_png_info(entries | {"GPS": "SECRET"}))
    saved = open_png(rewrite_image(tmp_path / "in.png"))
    assert set(saved.text) == {"count_token"}
    assert set(saved.getexif()) == {Tag.Artist, Tag.Copyright, ExifTags.IFD.Exif}


def test_iptc_copyright_becomes_png_text(tmp_path):
    records = b"\x1c\x02\x74\x00\x06(c) An" + b"\x1c\x02\x5a\x00\x06SECRET"  # copyright notice, city
    block = b"Photoshop 3.0\0" + b"8BIM\x04\x04\0\0" + struct.pack(">I", len(records)) + records
    Image.new("RGB", (8, 8)).save(tmp_path / "in.jpg", extra=b"\xff\xed" + struct.pack(">H", len(block) + 2) + block)
    output = rewrite_image(tmp_path / "in.jpg")
    assert open_png(output).text["Copyright"] == "(c) An"
    assert b"SECRET" not in output


@pytest.mark.parametrize("name", ["a.png", "a.jpg", "a.tif"])
def test_edit_adds_no_metadata_when_source_has_none(tmp_path, name):
    Image.new("RGB", (8, 8)).save(tmp_path / name)
    assert set(open_png(rewrite_image(tmp_path / name)).info) == {"count_token"}


@given(text=st.text(min_size=1), dpi=st.integers(2, 9600))
def test_png_metadata_survives_round_trip(tmp_path, text, dpi):
    Image.new("RGB", (8, 8)).save(tmp_path / "in.png", pnginfo=build_png_info({"parameters": text}), dpi=(dpi, dpi))
    saved = open_png(rewrite_image(tmp_path / "in.png"))
    original = open_png((tmp_path / "in.png").read_bytes())
    assert saved.text["parameters"] == text
    assert saved.info["dpi"] == original.info["dpi"]


def test_fix_replaces_only_stale_results_when_image_has_workflow(cli):
    workflow = '{"nodes":[],  "version": 0.4}'
    entries = {"workflow": workflow, "prompt": json.dumps(STALE_PROMPT), "count_token": json.dumps(STALE_RESULT)}
    to_pil(draw_scene(apple=3)).save("in.png", pnginfo=build_png_info(entries))
    status, result, _ = cli("fix", "in.png", "--noun", "2 cats", "--detector", "demo", "--json")
    output = Path(result["image"]).read_bytes()
    text = open_png(output).text
    assert text["workflow"] == workflow
    assert json.loads(text["prompt"]) == CLEAN_PROMPT
    assert (status, [entry["verified"] for entry in json.loads(text["count_token"])]) == (3, [False])
    assert b"9_cats" not in output


def test_comfyui_webp_entries_become_png_text(tmp_path):
    exif = Image.Exif()
    exif[Tag.Model] = f"prompt:{json.dumps(STALE_PROMPT)}"
    exif[Tag.Make] = 'workflow:{"nodes": []}'
    exif[Tag.ImageDescription] = f"count_token:{json.dumps(STALE_RESULT)}"
    Image.new("RGB", (8, 8)).save(tmp_path / "in.webp", exif=exif)
    output = rewrite_image(tmp_path / "in.webp")
    text = open_png(output).text
    assert (json.loads(text["prompt"]), text["workflow"]) == (CLEAN_PROMPT, '{"nodes": []}')
    assert b"9_cats" not in output


@pytest.mark.parametrize("exif", [b"Exif\0\0garbage!", build_camera_exif()[:60]])
def test_damaged_metadata_does_not_prevent_edit(tmp_path, exif):
    Image.new("RGB", (8, 8)).save(tmp_path / "in.jpg", exif=exif, xmp=XMP[:-80])
    output = rewrite_image(tmp_path / "in.jpg")
    assert open_png(output).size == (8, 8)
    assert b"SECRET" not in output
