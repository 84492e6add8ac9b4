"""Builders of small image files with color spaces and metadata."""

import io
import struct
from pathlib import Path

import imagecodecs
import numpy as np
import pillow_heif
from PIL import ExifTags, Image, PngImagePlugin

from count_token.core.image_io.source_image import read_source_image

D65_WHITE_POINT = (0.3127, 0.3290)
P3_PRIMARIES = (0.680, 0.320, 0.265, 0.690, 0.150, 0.060)
SRGB_PRIMARIES = (0.640, 0.330, 0.300, 0.600, 0.150, 0.060)
XMP = b"""<?xpacket begin="" id="W5M0MpCehiHzreSzNTczkc9d"?>
<x:xmpmeta xmlns:x="adobe:ns:meta/"><rdf:RDF xmlns:rdf="http://www.w3.org/1999/02/22-rdf-syntax-ns#">
<rdf:Description rdf:about="" xmlns:dc="http://purl.org/dc/elements/1.1/" xmlns:e="http://ns.adobe.com/exif/1.0/"
 xmlns:tiff="http://ns.adobe.com/tiff/1.0/" xmlns:drone="http://example.org/drone/"
 xmlns:photoshop="http://ns.adobe.com/photoshop/1.0/"
 e:GPSLatitude="SECRET" drone:Position="SECRET" photoshop:City="SECRET" photoshop:Credit="Agency" tiff:Orientation="6">
<e:GPSLongitude>SECRET</e:GPSLongitude>
<dc:rights><rdf:Alt><rdf:li xml:lang="x-default">\xc2\xa9 Zo\xc3\xab</rdf:li></rdf:Alt></dc:rights>
<dc:coverage><rdf:Description e:GPSAltitude="SECRET"><e:GPSLatitude>SECRET</e:GPSLatitude>
</rdf:Description></dc:coverage>
</rdf:Description></rdf:RDF></x:xmpmeta><?xpacket end="w"?>"""


def build_camera_exif():
    exif = Image.Exif()
    exif.update({ExifTags.Base.Orientation: 6, ExifTags.Base.Artist: "Ann", ExifTags.Base.Copyright: "© Zoë".encode()})
    exif.update({ExifTags.Base.XResolution: 300, ExifTags.Base.YResolution: 150, ExifTags.Base.ResolutionUnit: 2})
    exif[ExifTags.IFD.GPSInfo] = {ExifTags.GPS.GPSMapDatum: "SECRET"}
    exif[ExifTags.IFD.Exif] = {
        ExifTags.Base.DateTimeOriginal: "2020:01:02 03:04:05",
        ExifTags.Base.MakerNote: b"SECRET",
    }
    return exif.tobytes()


def build_rgb_profile(primaries=SRGB_PRIMARIES, gamma=1.0):
    return imagecodecs.cms_profile("rgb", whitepoint=D65_WHITE_POINT, primaries=primaries, gamma=gamma)


def build_gray_profile(gamma=1.0):
    return imagecodecs.cms_profile("gray", whitepoint=D65_WHITE_POINT, gamma=gamma)


def build_cmyk_profile():
    """Return an ICC profile in which paper is white, one full ink is a gray of L* = 50, and all four are black."""
    identity_matrix = struct.pack(">9i", *(65536 * np.eye(3, dtype=int).ravel()))
    ramp = bytes(range(256))
    lab_table = bytes([255, 128, 128] + [128, 128, 128] * 14 + [0, 128, 128])
    lookup = b"mft1" + bytes([0, 0, 0, 0, 4, 3, 2, 0]) + identity_matrix + ramp * 4 + lab_table + ramp * 3
    header = struct.pack(">I4xI12s12x4s", 144 + len(lookup), 0x02100000, b"prtrCMYKLab ", b"acsp").ljust(128, b"\0")
    return header + struct.pack(">I4sII", 1, b"A2B0", 144, len(lookup)) + lookup


def write_png(path, pixels, chunks=None):
    """Write uint8 or uint16 `pixels` [H, W, 1 to 4] with the ancillary `chunks`, which map a type to its data."""
    encoded = imagecodecs.png_encode(np.ascontiguousarray(pixels))
    with Path(path).open("wb") as file:
        file.write(encoded[:33])
        for chunk_type, data in (chunks or {}).items():
            PngImagePlugin.putchunk(file, chunk_type, data)
        file.write(encoded[33:])


def write_heic(path, pixels, **options):
    """Write uint8 or uint16 RGB `pixels` losslessly. uint16 values are stored in 10 bits."""
    mode = "RGB" if pixels.dtype == np.uint8 else "RGB;16"
    file = pillow_heif.from_bytes(mode, pixels.shape[1::-1], pixels.tobytes())
    file.save(path, quality=-1, chroma=444, matrix_coefficients=0, **options)


def read_chunks(data):
    """Return the chunks of a PNG by type. Of several with one type, the last is returned."""
    chunks = {}
    offset = 8
    while offset < len(data):
        length, chunk_type = struct.unpack_from(">I4s", data, offset)
        chunks[chunk_type] = data[offset + 8 : offset + 8 + length]
        offset += length + 12
    return chunks


def rewrite_image(path):
    """Return the PNG that `fix` writes for `path` if an edit covers every pixel and changes no value."""
    source = read_source_image(path)
    channels = source.to_channels()
    return source.encode_edit(channels, np.ones(channels.shape[:2], np.float32), {"verified": False})


def open_png(data):
    image = Image.open(io.BytesIO(data))
    image.load()
    return image


def decode_png(data):
    return np.atleast_3d(imagecodecs.png_decode(data))
