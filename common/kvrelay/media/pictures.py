"""Decodes pictures with Pillow. Call this only in a sandbox process."""

import contextlib
import io
import struct
from collections.abc import Iterator

import numpy as np
from PIL import ExifTags, Image, PngImagePlugin, UnidentifiedImageError
from PIL.JpegImagePlugin import JpegImageFile

from kvrelay.media.limits import MAX_PIXELS, BadMediaError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")

Image.MAX_IMAGE_PIXELS = None  # Our own limit takes the place of Pillow's.
PngImagePlugin.MAX_TEXT_CHUNK = PngImagePlugin.MAX_TEXT_MEMORY  # Editors write long histories.
_END_OF_JPEG = b"\xff\xd9"
_CHUNK_HEAD, _CHECKSUM_BYTES = struct.Struct(">I4s"), 4  # A PNG's chunk has its length and kind.
_TURN = Image.Transpose
# What makes a picture upright, by its EXIF orientation. From 5 on, that swaps its sides.
_UPRIGHT = {2: _TURN.FLIP_LEFT_RIGHT, 3: _TURN.ROTATE_180, 4: _TURN.FLIP_TOP_BOTTOM}
_UPRIGHT |= {5: _TURN.TRANSPOSE, 6: _TURN.ROTATE_270, 7: _TURN.TRANSVERSE, 8: _TURN.ROTATE_90}


def picture_size(data: bytes) -> tuple[int, int]:
    """Its height and width when upright. No pixel is decoded, but a file cut short is refused."""
    with _opened(data) as picture:
        swaps = _orientation(picture) >= 5
        if isinstance(picture, JpegImageFile) and picture.fp:  # It has been read up to its pixels.
            data.index(_END_OF_JPEG, picture.fp.tell())
        picture.verify()  # A PNG's checksums. Opening a WebP has checked its length.
        return (picture.width, picture.height) if swaps else (picture.height, picture.width)


def read_picture(data: bytes) -> Image.Image:
    """Upright, in RGB, and white where it is transparent. An animation gives its first frame."""
    with _opened(data) as picture:
        orientation = _orientation(picture)
        rgb = _in_rgb(picture)
    return rgb.transpose(_UPRIGHT[orientation]) if orientation in _UPRIGHT else rgb


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[Image.Image]:
    try:
        picture = Image.open(io.BytesIO(data), formats=FORMATS)
        if picture.width * picture.height > MAX_PIXELS:
            size = f"{picture.width} x {picture.height}"
            raise BadMediaError(f"has {size} pixels, above the limit of {MAX_PIXELS}")
        if picture.format == "PNG" and (exif := _exif_chunk(data)):
            picture.info["exif"] = exif
        yield picture
    except UnidentifiedImageError:
        raise BadMediaError("is not a PNG, JPEG, WebP or GIF file, or is damaged") from None
    except (OSError, SyntaxError, ValueError, EOFError, struct.error) as error:  # All from Pillow.
        raise BadMediaError("is a damaged or incomplete image") from error


def _exif_chunk(png: bytes) -> bytes:
    """Some programs write it after the pixels, where Pillow finds it only by decoding those."""
    at = len(b"\x89PNG\r\n\x1a\n")
    while at + _CHUNK_HEAD.size <= len(png):
        length, kind = _CHUNK_HEAD.unpack_from(png, at)
        at += _CHUNK_HEAD.size
        if kind in (b"eXIf", b"IEND"):
            return png[at : at + length]
        at += length + _CHECKSUM_BYTES
    return b""


def _orientation(picture: Image.Image) -> int:
    try:  # Not by the PNG class's own method, which would decode the picture.
        given = Image.Image.getexif(picture).get(ExifTags.Base.Orientation)
    except Exception:  # Bad metadata raises many kinds of error, and does the pixels no harm.
        return 1
    return int(given) if given in _UPRIGHT else 1


def _in_rgb(picture: Image.Image) -> Image.Image:
    if picture.mode.startswith("I"):  # Grey of 16 bits, which `convert` would clip and not scale.
        levels = np.array(picture)
        levels[levels == picture.info.get("transparency", -1)] = 0xFFFF
        picture = Image.fromarray((levels >> 8).astype(np.uint8))
    if not picture.has_transparency_data:
        return picture.convert("RGB")
    white, rgba = Image.new("RGB", picture.size, "white"), picture.convert("RGBA")
    white.paste(rgba, mask=rgba)
    return white
