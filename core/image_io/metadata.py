"""Selects the metadata that an edited image inherits: authorship, resolution and workflow, but no location.

EXIF and XMP pass through allow-lists, because maker notes, thumbnails and vendor namespaces can hold a location or
the unedited pixels.
"""

import json
import re
from dataclasses import dataclass, field
from typing import Any
from xml.dom import minidom
from xml.parsers.expat import ExpatError

from PIL import ExifTags, Image, IptcImagePlugin, PngImagePlugin

from .decoding import TRANSPOSED_ORIENTATIONS

RESULT_KEY = "count_token"
_XMP_KEY = "XML:com.adobe.xmp"
_LOCATION_NAME = re.compile(r"gps|latitude|longitude|location", re.IGNORECASE)
# ImageMagick and ExifTool copy entire EXIF, XMP and IPTC blocks, or single tags, into text chunks.
_EMBEDDED_BLOCK_KEY = re.compile(r"raw profile type|(exif|xmp|tiff|iptc)(:|$)", re.IGNORECASE)

_IMAGE_TAG_NAMES = "ImageDescription Make Model DateTime Artist Copyright XPTitle XPComment XPAuthor XPKeywords"
_CAPTURE_TAG_NAMES = (
    "ExifVersion DateTimeOriginal DateTimeDigitized OffsetTime OffsetTimeOriginal ExposureTime FNumber "
    "ISOSpeedRatings ExposureBiasValue FocalLength FocalLengthIn35mmFilm LensMake LensModel UserComment"
)
_IMAGE_TAGS = {ExifTags.Base[name] for name in _IMAGE_TAG_NAMES.split()}
_CAPTURE_TAGS = {ExifTags.Base[name] for name in _CAPTURE_TAG_NAMES.split()}
_RESOLUTION_TAGS = (ExifTags.Base.XResolution, ExifTags.Base.YResolution)
_EXIF_CENTIMETERS = 3  # ResolutionUnit
_COMFYUI_EXIF_ENTRY = re.compile(r"(\w{1,79}):([\[{].*[\]}])", re.ASCII | re.DOTALL)  # in WebP and AVIF files
_IPTC_TEXT_KEYS = {(2, 80): "Author", (2, 116): "Copyright"}

_RDF_NAMESPACE = "http://www.w3.org/1999/02/22-rdf-syntax-ns#"
_XMP_NAMESPACES = (
    _RDF_NAMESPACE,
    "http://www.w3.org/2000/xmlns/",
    "http://www.w3.org/XML/1998/namespace",
    "http://purl.org/dc/elements/1.1/",
    "http://ns.adobe.com/xap/1.0/rights/",
    "http://creativecommons.org/ns#",
    "http://ns.useplus.org/ldf/xmp/1.0/",
)
_XMP_PROPERTIES = ("Credit", "Source", "Headline", "CreatorContactInfo", "DigitalSourceType", "CreateDate", "Rating")


@dataclass(frozen=True)
class ImageMetadata:
    dpi: tuple[float, float] | None = None  # of the upright image
    exif: bytes = b""
    text: dict[str, str] = field(default_factory=dict)  # PNG text chunks, XMP included


def _is_xmp_property_kept(node: Any) -> bool:
    return node.namespaceURI in _XMP_NAMESPACES or node.localName in _XMP_PROPERTIES


def _filter_xmp(packet: bytes) -> str:
    """Return the allowed properties of an XMP `packet`, or "" if it is not XML."""
    try:
        document = minidom.parseString(packet.rstrip(b"\0"))
    except (ExpatError, LookupError, ValueError):
        return ""
    roots = document.getElementsByTagNameNS(_RDF_NAMESPACE, "RDF")
    if not roots:
        return ""
    for element in roots[0].getElementsByTagName("*"):
        parent: Any = element.parentNode
        is_property = parent.parentNode is roots[0]
        if _LOCATION_NAME.search(element.localName) or (is_property and not _is_xmp_property_kept(element)):
            parent.removeChild(element)
        for attribute in list(element.attributes.values()):
            is_location = attribute.prefix != "xmlns" and _LOCATION_NAME.search(attribute.localName)
            if is_location or (parent is roots[0] and not _is_xmp_property_kept(attribute)):
                element.removeAttribute(attribute.name)
    root: Any = document.documentElement
    return root.toxml()


def _remove_result_entries(text: str) -> str:
    """Return a JSON `text` without RESULT_KEY at any depth. A text that has none is returned unchanged."""
    if f'"{RESULT_KEY}"' not in text:
        return text
    try:
        value = json.loads(text, object_hook=lambda entries: {k: v for k, v in entries.items() if k != RESULT_KEY})
    except (ValueError, RecursionError):
        return ""
    return json.dumps(value)


def _copy_tags(tags: Any, allowed_tags: set[ExifTags.Base]) -> dict[int, Any]:
    """Return the `allowed_tags` that Pillow can write again. It skips a tag whose value has the wrong type."""
    copied = {}
    for tag in allowed_tags & set(tags):
        value = tags[tag]
        if isinstance(value, str) and not value.isascii():  # Pillow decodes Latin-1, but would encode ASCII
            value = value.encode("latin-1", "replace")
        probe = Image.Exif()
        probe[tag] = value
        try:
            probe.tobytes()
        except Exception:  # the type depends on the tag and the value
            continue
        copied[int(tag)] = value
    return copied


def _split_exif(source_exif: Image.Exif) -> tuple[bytes, dict[str, str]]:
    """Return the allowed EXIF tags, and the entries that ComfyUI stored in tags, as PNG text chunks."""
    image_tags = dict(source_exif)
    text = {}
    for tag, value in dict(image_tags).items():
        if isinstance(value, str) and (entry := _COMFYUI_EXIF_ENTRY.fullmatch(value)):
            text[entry[1].lower()] = entry[2]
            del image_tags[tag]
    exif = Image.Exif()
    exif.update(_copy_tags(image_tags, _IMAGE_TAGS))
    if capture_tags := _copy_tags(source_exif.get_ifd(ExifTags.IFD.Exif), _CAPTURE_TAGS):
        exif[ExifTags.IFD.Exif] = capture_tags
    return exif.tobytes() if exif else b"", text


def _read_iptc_text(file: Any) -> dict[str, str]:
    try:
        records = IptcImagePlugin.getiptcinfo(file) or {}
    except (SyntaxError, OSError, IndexError):  # a damaged block
        return {}
    text = {}
    for record, key in _IPTC_TEXT_KEYS.items():
        if value := records.get(record):
            encoding = "utf-8" if records.get((1, 90)) == b"\x1b%G" else "latin-1"  # 1:90 is the character set
            text[key] = (b"; ".join(value) if isinstance(value, list) else value).decode(encoding, "replace")
    return text


def _read_dpi(file: Any, exif: Image.Exif) -> tuple[float, float] | None:
    scale = 2.54 if exif.get(ExifTags.Base.ResolutionUnit) == _EXIF_CENTIMETERS else 1
    try:
        x, y = map(float, file.info.get("dpi") or (scale * exif[tag] for tag in _RESOLUTION_TAGS))
    except (KeyError, TypeError, ValueError, ZeroDivisionError):
        return None
    if not (1 < x < 10**6 and 1 < y < 10**6):  # Pillow reports 1 for a TIFF with no resolution
        return None
    orientation = file.info.get("original_orientation") or exif.get(ExifTags.Base.Orientation)
    return (y, x) if orientation in TRANSPOSED_ORIENTATIONS else (x, y)


def read_metadata(file: Any) -> ImageMetadata:
    """Return what an edit of a Pillow image `file` inherits. Call it before `file` is rotated upright."""
    source_exif = file.getexif()
    exif, text = _split_exif(source_exif)
    text |= _read_iptc_text(file) | getattr(file, "text", {})
    packet = text.pop(_XMP_KEY, "") or file.info.get("xmp") or b""
    kept_text = {
        key: cleaned
        for key, value in text.items()
        if not (key == RESULT_KEY or _EMBEDDED_BLOCK_KEY.match(key) or _LOCATION_NAME.search(key))
        and (cleaned := _remove_result_entries(value))
    }
    if xmp := _filter_xmp(packet.encode() if isinstance(packet, str) else packet):
        kept_text[_XMP_KEY] = PngImagePlugin.iTXt(xmp, "", "")
    return ImageMetadata(_read_dpi(file, source_exif), exif, kept_text)
