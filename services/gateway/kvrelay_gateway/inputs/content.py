"""A message's content: its text, and the images and videos among it."""

import binascii
import reprlib
from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import Annotated, Any, Literal

from pydantic import BeforeValidator, PlainValidator

from kvrelay_gateway.inputs.unknown_fields import FieldError, known_fields
from kvrelay_gateway.inputs.validation import RequestModel

MAX_FRAMES_GIVEN = 4096
SEND_BYTES = "send its bytes instead, as data:image/png;base64,... or the like"

_TEXT_PARTS = ("text", "input_text", "output_text", "reasoning_text")
_TEXT_FIELDS = frozenset(("type", "text", "logprobs"))
_MEDIA_PARTS = {"image_url": "image", "input_image": "image", "image": "image"}
_MEDIA_PARTS |= {"video_url": "video", "input_video": "video", "video": "video"}
_SOURCES = ("image_url", "video_url", "image", "video", "url")
_MEDIA_FIELDS = frozenset(("type", *_SOURCES, "detail", "fps", "file_id"))
_DETAILS = ("auto", "low", "high", "original")
_URL_SAFE = str.maketrans("-_", "+/", " \t\r\n=")
_ESCAPES = {f"%{ord(each):02{case}}": each for each in "+/= \t\r\n" for case in "xX"}
"""The characters in base64 that a URL may have percent-encoded."""


@dataclass(frozen=True, eq=False, repr=False)
class Attachment:
    """An image or a video, as it was sent."""

    kind: str
    sources: list[bytes | str]
    """One file, or a picture for each frame. A URL is replaced by its file once that is fetched."""
    low_detail: bool = False
    is_frames: bool = False
    frames_per_second: float | None = None
    """The rate of its frames, or at which to take them from its file."""
    part: int = 0
    field: str = ""
    """The one that it is a part of, unless that is the content of its message in the chat."""
    role: str = ""
    characters_after: int = 0
    """These two are of its message. Its place is counted from the end, which truncation keeps."""


Pieces = list[str | Attachment]


def attachment(kind: str, given: object, detail: object = None, fps: object = None) -> Attachment:
    """`given` is a file, a URL, or for a video a list of either. Raises ValueError."""
    if detail not in (None, *_DETAILS):
        raise FieldError("detail", f"is {reprlib.repr(detail)}, not {', '.join(_DETAILS)}")
    if kind == "video" and isinstance(given, str) and given.startswith("data:video/jpeg"):
        given = given.partition(",")[2].split(",", MAX_FRAMES_GIVEN)  # vLLM's list of frames.
    if not (fps is None or (isinstance(fps, int | float) and 0.001 <= fps <= 1000)):
        raise FieldError("fps", f"is {reprlib.repr(fps)}, not a number from 0.001 to 1000")
    if not (kind == "video" and isinstance(given, list)):
        return Attachment(kind, [_source(given)], detail == "low", False, fps)
    if not 0 < len(given) <= MAX_FRAMES_GIVEN:
        raise ValueError(f"has {len(given)} frames, not 1 to {MAX_FRAMES_GIVEN}")
    return Attachment(kind, list(map(_source, given)), detail == "low", True, fps or 2)


def pieces_of(content: object, *, media: bool = True) -> object:
    """Reads a list of parts. Texts in a row are joined by newlines, and text alone is a string."""
    if not isinstance(content, list):
        return content
    pieces: Pieces = []
    for number, part in enumerate(content):
        try:
            pieces.append(part if isinstance(content, _Read) else _piece(part, number, media))
        except FieldError as error:
            raise FieldError(f"{number}.{error.name}".rstrip("."), str(error)) from None
    return joined_pieces(pieces)


def joined_pieces(pieces: Iterable[str | Attachment], between: str = "\n") -> "str | Pieces":
    joined, run = _Read(), list[str]()
    for piece in pieces:
        if isinstance(piece, str):
            run.append(piece)
        else:
            joined += [between.join(run), piece]
            run = []
    return _Read([*joined, between.join(run)]) if joined else between.join(run)


def in_field(field: str, content: "str | Pieces") -> "str | Pieces":
    """Notes where its media were in a request that is not spelt as a chat."""
    if isinstance(content, str):
        return content
    return _Read(each if isinstance(each, str) else replace(each, field=field) for each in content)


def text_and_media(pieces: Pieces, role: str) -> tuple[str, list[Attachment]]:
    text, media = "".join(each for each in pieces if isinstance(each, str)), []
    after = len(text)
    for piece in pieces:
        if isinstance(piece, str):
            after -= len(piece)
        else:
            media.append(replace(piece, role=role, characters_after=after))
    return text, media


class _Read(list[str | Attachment]):
    """Pieces that have been read already, and that a caller's JSON cannot pose as."""


def _piece(part: Any, number: int, media: bool) -> str | Attachment:
    kind = part.get("type") if isinstance(part, dict) else type(part).__name__
    if kind in _TEXT_PARTS:
        if not isinstance(text := known_fields(part, _TEXT_FIELDS, {}).get("text"), str):
            raise ValueError(f"has no text in its part at {number}")
        return text
    if not (media and isinstance(kind, str) and kind in _MEDIA_PARTS):
        served = "text, images and video are" if media else "text is"
        raise ValueError(f"has a {reprlib.repr(kind)} part at {number}; only {served} served")
    fields = known_fields(part, _MEDIA_FIELDS, {})
    given = next((fields[name] for name in _SOURCES if name in fields), None)
    if isinstance(given, dict):
        fields |= known_fields(given, _MEDIA_FIELDS, {})
        given = fields.get("url")
    if given is None and "file_id" in fields:
        raise FieldError("file_id", f"names a stored file, and there are none: {SEND_BYTES}")
    try:
        return replace(
            attachment(_MEDIA_PARTS[kind], given, fields.get("detail"), fields.get("fps")),
            part=number,
        )
    except ValueError as error:
        raise FieldError(getattr(error, "name", ""), str(error)) from None


def _source(given: object) -> bytes | str:
    """The media type is ignored, since it is often wrong. A file's own bytes say what it is."""
    if not (given and isinstance(given, str | bytes)):
        raise ValueError(f"has no file: {SEND_BYTES}")
    if isinstance(given, bytes):
        return given
    scheme, colon, _ = (given := given.strip())[:16].lower().partition(":")
    if colon and scheme in ("http", "https"):
        return given
    if colon and scheme != "data":
        raise ValueError(f"is a {reprlib.repr(scheme)} URL, which is never opened: {SEND_BYTES}")
    encoded = given.partition(",")[2] if colon else given
    # urllib's `unquote` would take over 50 times the text's size in memory.
    for escape, character in _ESCAPES.items() if "%" in encoded else ():
        encoded = encoded.replace(escape, character)
    encoded = encoded.translate(_URL_SAFE)
    try:
        return binascii.a2b_base64(encoded + "=" * (-len(encoded) % 4), strict_mode=True)
    except ValueError:
        raise ValueError(f"is neither a URL nor valid base64: {SEND_BYTES}") from None


# These three only describe the parts, in the OpenAPI document.
class _TextPart(RequestModel):
    type: Literal["text"]
    text: str


class _Url(RequestModel):
    url: str
    detail: Literal["auto", "low", "high"] = "auto"


class _MediaPart(RequestModel):
    type: Literal["image_url", "video_url"]
    image_url: _Url | None = None
    video_url: _Url | None = None


def _mixed(content: object) -> object:
    if not isinstance(read := pieces_of(content), str | list):
        raise ValueError(f"is {reprlib.repr(content)}, not a string or a list of parts")
    return read


_AS_SENT = str | list[_TextPart | _MediaPart]
Content = Annotated[
    str,
    BeforeValidator(
        lambda given: pieces_of(given, media=False), json_schema_input_type=str | list[_TextPart]
    ),
]
"""Only text."""
MixedContent = Annotated[str | Pieces, PlainValidator(_mixed, json_schema_input_type=_AS_SENT)]
MessageText = Annotated[str, BeforeValidator(pieces_of, json_schema_input_type=_AS_SENT)]
"""The text of a content from which its model has taken the media out."""
