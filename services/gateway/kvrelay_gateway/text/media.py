"""Decides how many tokens each image and video takes, and puts them into a rendered chat.

While a chat is rendered, a medium is the marker that its template would write, and then its number.
No message can forge that, since markers in a message's text are hidden.
"""

import math
import re
from array import array
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from kvrelay.cache.keys import digest
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.media.decoder import MediaDecoder
from kvrelay.media.format import Grid, MediaFormat
from kvrelay.media.limits import (
    MAX_FILE_BYTES,
    MAX_MEDIUM_TOKENS,
    BadMediaError,
    check_duration,
)
from kvrelay.runtime.expiring import ExpiringCache
from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.inputs.content import Attachment
from kvrelay_gateway.text.placed_medium import PlacedMedium
from kvrelay_proto.v1 import worker_pb2 as pb

LEAST_FRAME_TOKENS = 64  # Below this, a long video loses frames instead of resolution.
HEADERS_BYTES, HEADERS_SECONDS = 16 << 20, 3600


class PlannedMedium(NamedTuple):
    field: str
    text: str
    """With one placeholder for each tile."""
    grids: list[Grid]
    digest: bytes
    file: bytes
    """A serialized MediaFile."""

    @property
    def tokens(self) -> int:
        return sum(grid.tokens for grid in self.grids)


Plans = Mapping[Attachment, PlannedMedium]


class MediaPlanner:
    """It reads only headers. Pixels are decoded by the worker that needs them, if any does."""

    def __init__(self, checkpoint: Checkpoint, form: MediaFormat, most_frames: int) -> None:
        self._format, self._most_frames = form, most_frames
        self._decoder = MediaDecoder(checkpoint.folder)
        self._headers = ExpiringCache[Any](
            HEADERS_BYTES, HEADERS_SECONDS, lambda found: len(str(found)) * 4
        )

    def plan(
        self, given: Attachment, field: str, most_tokens: int, context: int, salt: str
    ) -> PlannedMedium:
        """It blocks. `salt` keeps the caches of one tenant apart from another's."""
        form, files = self._format, [each for each in given.sources if isinstance(each, bytes)]
        if given.kind not in form.markers:
            raise invalid(
                field, "is a video, which this model does not take: send frames as images"
            )
        at_most(
            field,
            sum(map(len, files)),
            MAX_FILE_BYTES,
            "of one medium",
            of="has a size in bytes of",
        )
        room = min(context // 2, MAX_MEDIUM_TOKENS)  # The text and the answer need some too.
        most_tokens = max(min(most_tokens, room), 1)
        most_tokens = min(most_tokens, form.low_detail_tokens) if given.low_detail else most_tokens
        of_files = digest(salt.encode(), *files)
        try:
            if given.kind == "video":
                file, text, grids = self._plan_video(given, files, of_files, most_tokens, room)
            else:
                file, text, grids = self._plan_picture(files, of_files, most_tokens)
        except BadMediaError as error:
            raise invalid(field, str(error)) from None
        of_all = digest(of_files, file.SerializeToString())
        file.files.extend(files)
        return PlannedMedium(field, text, grids, of_all, file.SerializeToString())

    def _plan_picture(
        self, files: list[bytes], key: bytes, most_tokens: int
    ) -> tuple[pb.MediaFile, str, list[Grid]]:
        height, width = self._cached((key, "size"), lambda: self._decoder.picture_size(files[0]))
        budget, grids = self._format.fit(height, width, most_tokens)
        return pb.MediaFile(budget=budget), self._format.picture_text(height, width, budget), grids

    def _plan_video(
        self, given: Attachment, files: list[bytes], key: bytes, most_tokens: int, room: int
    ) -> tuple[pb.MediaFile, str, list[Grid]]:
        form = self._format
        rate = given.frames_per_second or form.frames_per_second
        least = max(form.largest_tile(1), LEAST_FRAME_TOKENS)
        most = min(self._most_frames, max(room // least, 1) * form.frames_per_tile)
        if given.is_frames:
            check_duration(seconds := len(files) / rate)
            height, width = self._cached(
                (key, "size"), lambda: self._decoder.picture_size(files[0])
            )
            frames = (
                np.linspace(0, len(files) - 1, min(len(files), most)).round().astype(int).tolist()
            )
            times = [index / rate for index in frames]
        else:
            height, width, seconds, frames, times = self._cached(
                (key, f"{most} frames at {rate}"),
                lambda: self._decoder.sample_video(files[0], rate, most),
            )
        tiles = math.ceil(len(frames) / form.frames_per_tile)
        repeats = tiles * form.frames_per_tile - len(frames)
        budget, grids = form.fit(
            height, width, min(most_tokens, form.frame_tokens, room // tiles or 1)
        )
        file = pb.MediaFile(
            is_video_file=not given.is_frames, frames=frames + frames[-1:] * repeats, budget=budget
        )
        return file, form.video_text(times + times[-1:] * repeats, seconds), grids * tiles

    def _cached(self, key: tuple[bytes, str], read: Callable[[], Any]) -> Any:
        if (found := self._headers.get(key)) is None:
            self._headers.put(key, found := read())
        return found


class MediaMarkers:
    """A family's markers and placeholders, in text and in tokens."""

    def __init__(self, form: MediaFormat | None) -> None:
        self.of_kind = form.markers if form else {}
        self.placeholders = form.placeholders if form else ()
        written = "".join([*self.of_kind.values(), *self.placeholders])
        self.tokens = set(re.findall("<[^<>]+>", written))
        any_marker = "|".join(map(re.escape, self.of_kind.values())) or "(?!)"
        self.numbered = re.compile(rf"({any_marker})(\s*)(\d{{6}})")
        """A template may write white space around a marker."""

    def marker(self, kind: str, number: int) -> str:
        return f"{self.of_kind[kind]}{number:06}"

    def expanded(
        self, rendered: str, plans: Sequence[PlannedMedium]
    ) -> tuple[str, list[PlannedMedium]]:
        """Writes out each medium. Also returns them in the order in which the template put them."""
        numbers = [int(found[3]) for found in self.numbered.finditer(rendered)]
        if sorted(numbers) != list(range(len(plans))):
            raise invalid(
                "messages", "do not suit the model's chat template: it drops or repeats an image"
            )
        text = self.numbered.sub(lambda found: plans[int(found[3])].text + found[2], rendered)
        return text, [plans[number] for number in numbers]


def place(
    ids: Sequence[int], placeholders: Sequence[int], plans: Sequence[PlannedMedium]
) -> tuple["array[int]", list[PlacedMedium]]:
    """Repeats each placeholder for all of its tile's tokens."""
    found = np.flatnonzero(np.isin(ids, placeholders))
    sizes, repeats = (
        [grid.tokens for plan in plans for grid in plan.grids],
        np.ones(len(ids), np.intp),
    )
    if len(found) > len(sizes):
        raise invalid(
            "messages", "do not suit the model's chat template: it writes an image of its own"
        )
    repeats[found] = sizes[: len(found)]  # There are fewer if tokenizing stopped at a limit.
    starts, placed = iter((repeats.cumsum() - repeats)[found].tolist()), []
    for plan in plans:
        tiles = [
            pb.Medium.Tile(start=at, **grid._asdict())
            for grid, at in zip(plan.grids, starts, strict=False)
        ]
        placed.append(
            PlacedMedium(plan.field, plan.file, pb.Medium(digest=plan.digest, tiles=tiles))
        )
    return array("I", np.repeat(np.asarray(ids, np.uint32), repeats).tobytes()), placed
