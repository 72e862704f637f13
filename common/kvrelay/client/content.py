"""Converts a message's list of parts to protobuf's fields. Images and video travel as bytes."""

import base64
from collections.abc import Mapping, Sequence
from typing import Any

from kvrelay.client.errors import InvalidRequestError

_KINDS = {"image": "image", "image_url": "image", "video": "video", "video_url": "video"}


def content_fields(content: Sequence[Any], name: str) -> dict[str, Any]:
    """Text alone goes in `content`, which a gateway of any release reads. `name` is for errors."""
    parts = [_part(each, f"{name}.{index}") for index, each in enumerate(content)]
    if all("text" in part for part in parts):
        return {"content": "\n".join(part["text"] for part in parts)}
    return {"parts": parts}


def _part(part: object, name: str) -> dict[str, Any]:
    fields = dict(part) if isinstance(part, Mapping) else {}
    if not (kind := _KINDS.get(str(fields.get("type")))):
        if isinstance(fields.get("text"), str):
            return {"text": fields["text"]}
        raise InvalidRequestError(
            f'{name} is not text, an image or a video, such as {{"type": "image", "image": BYTES}}'
        )
    given = fields.get(fields["type"])
    if isinstance(given, Mapping):  # OpenAI's {"url": ..., "detail": ...}.
        fields, given = fields | dict(given), given.get("url")
    options = {"detail": fields.get("detail"), "fps": fields.get("fps")}
    if kind == "video" and isinstance(given, list | tuple):
        images = [_file(frame, f"frame {index} of {name}") for index, frame in enumerate(given)]
        return {"frames": {"images": images}, **options}
    return {kind: _file(given, name), **options}


def _file(given: object, name: str) -> bytes:
    if isinstance(given, bytes | bytearray | memoryview):
        return bytes(given)
    if not (isinstance(given, str) and given.startswith("data:")):
        raise InvalidRequestError(
            f"{name} has neither a file's bytes nor a data: URL. "
            "The client opens no path or URL: give Path(...).read_bytes() or the like"
        )
    try:
        return base64.b64decode("".join(given.partition(",")[2].split()), validate=True)
    except ValueError:
        raise InvalidRequestError(f"{name} has a data: URL that is not valid base64") from None
