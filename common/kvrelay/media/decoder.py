"""Opens callers' images and videos in sandbox processes, within limits on time and memory."""

import json
import marshal
import math
from pathlib import Path
from typing import Any

import numpy as np

from kvrelay.media.format import Grid, Tile
from kvrelay.media.limits import BadMediaError
from kvrelay.runtime.sandboxes import Sandboxes

MEMORY = 4 << 30
HEADER_SECONDS, PIXEL_SECONDS = 20, 120  # Of processor time.


class MediaDecoder:
    """Its calls block, and may come from any thread. Each may raise BadMediaError."""

    def __init__(self, model_folder: Path) -> None:
        self._sandboxes = Sandboxes("kvrelay.media.sandbox", str(model_folder))

    def warm_up(self) -> None:
        self._run("start", b"", PIXEL_SECONDS)

    def picture_size(self, data: bytes) -> tuple[int, int]:
        (height, width), _ = self._run("size", data, HEADER_SECONDS)
        return height, width

    def sample_video(self, data: bytes, per_second: float, most: int) -> list[Any]:
        """The fields of `videos.Sampling`."""
        return list(self._run("sample", data, HEADER_SECONDS, per_second=per_second, most=most)[0])

    def cut(self, file: bytes) -> list[Tile]:
        """`file` is a serialized MediaFile."""
        (described, pixels), tiles = self._run("cut", file, PIXEL_SECONDS), []
        for grid, shape in described:
            own, pixels = pixels[: math.prod(shape)], pixels[math.prod(shape) :]
            tiles.append(Tile(Grid(*grid), np.frombuffer(own, np.uint8).reshape(shape)))
        return tiles

    def _run(
        self, work: str, given: bytes, seconds: int, **options: float
    ) -> tuple[Any, memoryview]:
        job = marshal.dumps({"work": work, "seconds": seconds, "memory": MEMORY, **options})
        outcome, data = self._sandboxes.run(job, given)
        if outcome == "crashed":
            raise BadMediaError("is damaged in a way that crashed its decoder")
        if outcome == "refused":
            raise BadMediaError(data.decode())
        if outcome == "exceeded":
            limit = f"{MEMORY >> 30} GiB" if data == b"memory" else f"{seconds} s"
            raise BadMediaError(f"takes more than the limit of {limit} to decode")
        end = data.index(b"\n")
        return json.loads(data[:end]), memoryview(data)[end + 1 :]
