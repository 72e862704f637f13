"""The process that opens callers' images and videos. Its argument is the model's folder."""

import itertools
import json
import os
import sys
from collections.abc import Iterator
from functools import cache
from pathlib import Path
from typing import TYPE_CHECKING, Any

from kvrelay.media.limits import BadMediaError
from kvrelay.runtime.sandboxed import Answers, serve
from kvrelay.runtime.without_torch import keep_torch_out
from kvrelay_proto.v1.worker_pb2 import MediaFile

if TYPE_CHECKING:
    from PIL.Image import Image

    from kvrelay.media.format import MediaFormat, Tile

# Each job imports what it needs, so a gateway's process never loads transformers.


@cache
def _format() -> "MediaFormat":
    from kvrelay.loader.checkpoint import Checkpoint, read_json
    from kvrelay.media.format import format_of

    folder = Path(sys.argv[1])
    found = format_of(Checkpoint(folder, read_json(folder / "config.json")))
    assert found
    return found


def _tiles(file: MediaFile) -> Iterator["Tile"]:
    from kvrelay.media.pictures import read_picture

    form, budget = _format(), file.budget
    if not file.frames:
        yield from form.cut(read_picture(file.files[0]), budget)
        return
    if file.is_video_file:
        from kvrelay.media.videos import read_frames

        frames = read_frames(file.files[0], file.frames)
    else:
        frames = (_frame(file, index) for index in file.frames)
    size = (first := next(frames)).size
    alike = (each.resize(size) for each in itertools.chain([first], frames))
    tiles = (form.cut(each, budget)[0] for each in alike)
    yield from map(form.join_frames, zip(*[tiles] * form.frames_per_tile, strict=True))


def _frame(file: MediaFile, index: int) -> "Image":
    from kvrelay.media.pictures import read_picture

    try:
        return read_picture(file.files[index])
    except BadMediaError as error:
        raise BadMediaError(f"{error} (frame {index})") from None


def _answer(job: dict[str, Any], given: bytes) -> bytes:
    """A line of JSON, and then any pixels."""
    result: object = None
    tiles: list[Tile] = []
    match job["work"]:
        case "start":
            _format()
        case "size":
            from kvrelay.media.pictures import picture_size

            result = picture_size(given)
        case "sample":
            from kvrelay.media.videos import sample_video

            result = sample_video(given, job["per_second"], job["most"])
        case "cut":
            tiles = list(_tiles(MediaFile.FromString(given)))
            result = [(grid, patches.shape) for grid, patches in tiles]
    return b"".join([json.dumps(result).encode(), b"\n", *(t.patches.tobytes() for t in tiles)])


def _run(job: dict[str, Any], given: bytes) -> Answers:
    try:
        yield "done", _answer(job, given)
    except BadMediaError as error:
        yield "refused", str(error).encode()


if __name__ == "__main__":
    os.environ["OPENBLAS_NUM_THREADS"] = "1"  # Each would count against the limit on memory.
    keep_torch_out()
    serve(_run)
