"""Chooses and decodes a video's frames with PyAV. Call this only in a sandbox process."""

import bisect
import contextlib
import io
import itertools
import math
import struct
from collections import deque
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import av
from av.container import InputContainer
from av.stream import Stream
from av.video.reformatter import Interpolation
from PIL import Image

from kvrelay.media.limits import (
    MAX_FRAME_PIXELS,
    MAX_VIDEO_PACKETS,
    BadMediaError,
    check_duration,
)

FEWEST_FRAMES = 4  # Of a short clip that has so many.
_SLACK_SECONDS = 0.5  # By which a whole file may end before the time that its header states.
_DAMAGED = "is a damaged or incomplete video"
# FFmpeg may use no other container or codec, and may open no file or URL that a video names.
_ALLOWED = {"format_whitelist": "mov,matroska", "protocol_whitelist": "none"}
_CODECS = ("h264", "hevc", "mpeg4", "vp8", "vp9", "av1", "libdav1d")
# Without these two, the conversion to RGB rounds differently on each instruction set.
_EXACTLY = Interpolation.BICUBIC | Interpolation.ACCURATE_RND | Interpolation.BITEXACT


class Sampling(NamedTuple):
    height: int
    width: int
    seconds: float
    frames: list[int]
    """The index of each chosen frame."""
    times: list[float]
    """In seconds from the first."""


class _Index(NamedTuple):
    stamps: Sequence[int]
    """The timestamps of all frames, in order."""
    keyframes: Sequence[int]
    seconds: float


def sample_video(data: bytes, per_second: float, most: int) -> Sampling:
    """Chooses frames at even times. It decodes only the first, which has the size and rotation."""
    with _opened(data) as (container, stream):
        stamps, _, seconds = _index(container, stream)
        times = [_seconds(stream, each - stamps[0]) for each in stamps]
    check_duration(seconds)
    wanted = int(round(seconds, 2) * per_second + 1e-6)  # A WebM's times are whole milliseconds.
    frames = _evenly_chosen(times, min(max(wanted, FEWEST_FRAMES), most, len(times)))
    [first] = read_frames(data, [0])
    return Sampling(first.height, first.width, seconds, frames, [times[at] for at in frames])


def read_frames(data: bytes, indices: Sequence[int]) -> Iterator[Image.Image]:
    """The indices must not fall. Only what follows each frame's keyframe is decoded."""
    with _opened(data) as (container, stream):
        stamps, keyframes, _ = _index(container, stream)
    wanted = deque(stamps[index] for index in indices)
    latest_key, skipping = -math.inf, False
    with _opened(data) as (container, stream):
        # Packets are skipped, since a seek shifts the timestamps of a fragmented MP4.
        for packet in container.demux(stream):
            if packet.is_keyframe and packet.pts is not None:
                latest_key = packet.pts
            if bisect.bisect(keyframes, wanted[0]) > bisect.bisect(keyframes, latest_key):
                skipping = True
                continue
            if skipping:
                stream.codec_context.flush_buffers()
                skipping = False
            for frame in stream.decode(packet):
                while frame.pts is not None and frame.pts >= wanted[0]:
                    yield _upright(frame, float(stream.sample_aspect_ratio or 1))
                    wanted.popleft()
                    if not wanted:
                        return
    raise BadMediaError(_DAMAGED)


def _upright(frame: av.VideoFrame, pixel_aspect: float) -> Image.Image:
    width = max(round(frame.width * pixel_aspect), 1)
    _check_size(max(width, frame.width), frame.height)
    rgb = frame.reformat(format="rgb24", interpolation=_EXACTLY).to_ndarray()
    shown = Image.fromarray(rgb).resize((width, frame.height))
    if _is_mirrored(frame):
        shown = shown.transpose(Image.Transpose.FLIP_TOP_BOTTOM)
    return shown.rotate(frame.rotation // 90 * 90, expand=True)


def _is_mirrored(frame: av.VideoFrame) -> bool:
    """PyAV's `rotation` says only where the x axis goes, so a mirror image looks like a turn."""
    if not (matrix := frame.side_data.get("DISPLAYMATRIX")):
        return False
    a, b, _, c, d = struct.unpack_from("5i", bytes(matrix))  # The start of a 3 x 3 matrix.
    return bool(a * d < b * c)


@contextlib.contextmanager
def _opened(data: bytes) -> Iterator[tuple[InputContainer, av.VideoStream]]:
    options = _ALLOWED | {"codec_whitelist": ",".join(_CODECS)}
    problem = "is not an MP4 or WebM file, or is damaged (a GIF goes in an image part)"
    try:
        with av.open(
            io.BytesIO(data), "r", container_options=options, metadata_errors="ignore"
        ) as container:
            if not container.streams.video:
                raise BadMediaError("has no video stream")
            stream, problem = container.streams.video[0], _DAMAGED
            if not stream.codec_context or stream.codec_context.name not in _CODECS:
                raise BadMediaError("is not in H.264, H.265, MPEG-4, VP8, VP9 or AV1")
            _check_size(stream.width, stream.height)
            stream.thread_count = 2  # Each takes memory, and by default there is one for each core.
            yield container, stream
    except av.FFmpegError as error:
        raise BadMediaError(problem) from error


def _index(container: InputContainer, stream: av.VideoStream) -> _Index:
    """From the packets, since the header of a browser's recording has no length."""
    # Only an MP4 states the video's own length. A WebM states that of its longest stream.
    measured = [stream] if stream.duration else list(container.streams)
    stated = _seconds(stream, stream.duration or 0) or (container.duration or 0) / av.time_base
    found, reached = list[tuple[int, int, bool]](), 0.0
    for count, packet in enumerate(container.demux(measured)):
        if count > MAX_VIDEO_PACKETS:
            raise BadMediaError(f"has more frames than the limit of {MAX_VIDEO_PACKETS}")
        if packet.pts is not None and not packet.is_discard:  # A trimmed MP4 discards some.
            end = packet.pts + (packet.duration or 0)
            reached = max(reached, _seconds(packet.stream, end))
            found += [(packet.pts, end, packet.is_keyframe)] * (packet.stream is stream)
    if not found:
        raise BadMediaError(_DAMAGED)
    stamps, ends, are_keys = zip(*sorted(found), strict=True)
    # The last frame of a screen recording may stand for as long as any other did.
    longest = max((b - a for a, b in itertools.pairwise(stamps)), default=0)
    if reached + _seconds(stream, longest) + _SLACK_SECONDS < stated:
        raise BadMediaError(f"{_DAMAGED}: it ends after {reached:.1f} of its {stated:.1f} s")
    keyframes = list(itertools.compress(stamps, are_keys))
    return _Index(stamps, keyframes, _seconds(stream, ends[-1] - stamps[0]))


def _seconds(stream: Stream, ticks: int) -> float:
    return float(ticks * (stream.time_base or 0))


def _evenly_chosen(times: Sequence[float], count: int) -> list[int]:
    """No frame is chosen twice, although a screen recording has none while nothing moves."""
    chosen = [0]
    for index in range(1, count):
        nearest = _nearest(times, times[-1] * index / (count - 1))
        chosen.append(min(max(nearest, chosen[-1] + 1), len(times) - count + index))
    return chosen


def _nearest(times: Sequence[float], time: float) -> int:
    after = min(bisect.bisect(times, time), len(times) - 1)
    return min(max(after - 1, 0), after, key=lambda index: abs(times[index] - time))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise BadMediaError(f"has {width} x {height} pixels, above the limit of {MAX_FRAME_PIXELS}")
