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
from av.video.reformatter import Interpolation
from PIL import Image

from kvrelay.media.limits import (
    MAX_FRAME_PIXELS,
    MAX_VIDEO_PACKETS,
    MAX_VIDEO_SECONDS,
    BadMediaError,
)

FEWEST_FRAMES = 4  # Of a short clip that has so many.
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


def sample_video(data: bytes, per_second: float, most: int) -> Sampling:
    """Chooses frames at even times. It decodes only the first, which has the size and rotation."""
    with _opened(data) as (container, stream):
        stamps, _ = _timestamps(container, stream)
        times = [float((each - stamps[0]) * (stream.time_base or 0)) for each in stamps]
    seconds = times[-1] * len(times) / max(len(times) - 1, 1)  # The last frame lasts a while too.
    if round(seconds) > MAX_VIDEO_SECONDS:
        raise BadMediaError(f"lasts {seconds:.0f} s, above the limit of {MAX_VIDEO_SECONDS}")
    count = min(max(int(seconds * per_second + 1e-6), FEWEST_FRAMES), most, len(times))
    wanted = (times[-1] * index / max(count - 1, 1) for index in range(count))
    frames = [_nearest(times, time) for time in wanted]
    [first] = read_frames(data, [0])
    return Sampling(first.height, first.width, seconds, frames, [times[at] for at in frames])


def read_frames(data: bytes, indices: Sequence[int]) -> Iterator[Image.Image]:
    """The indices must not fall. Only what follows each frame's keyframe is decoded."""
    with _opened(data) as (container, stream):
        stamps, keyframes = _timestamps(container, stream)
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
    raise BadMediaError("is a damaged or incomplete video")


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
    options, problem = (
        _ALLOWED | {"codec_whitelist": ",".join(_CODECS)},
        "is not an MP4 or WebM file, or is damaged",
    )
    try:
        with av.open(
            io.BytesIO(data), "r", container_options=options, metadata_errors="ignore"
        ) as container:
            if not container.streams.video:
                raise BadMediaError("has no video stream")
            stream, problem = container.streams.video[0], "is a damaged or incomplete video"
            if not stream.codec_context or stream.codec_context.name not in _CODECS:
                raise BadMediaError("is not in H.264, H.265, MPEG-4, VP8, VP9 or AV1")
            _check_size(stream.width, stream.height)
            stream.thread_count = 2  # Each takes memory, and by default there is one for each core.
            yield container, stream
    except av.FFmpegError as error:
        raise BadMediaError(problem) from error


def _timestamps(container: InputContainer, stream: av.VideoStream) -> tuple[list[int], list[int]]:
    """Of all frames, and of keyframes. The header of a browser's recording has no length."""
    packets = itertools.islice(container.demux(stream), MAX_VIDEO_PACKETS + 1)
    found, count = [], 0
    for packet in packets:
        count += bool(packet.size)
        if packet.pts is not None and not packet.is_discard:
            found.append((packet.pts, packet.is_keyframe))
    if count > MAX_VIDEO_PACKETS:
        raise BadMediaError(f"has more frames than the limit of {MAX_VIDEO_PACKETS}")
    if not found or 2 * count < stream.frames:  # An edit list may leave some frames out.
        raise BadMediaError("is a damaged or incomplete video")
    found.sort()
    return [stamp for stamp, _ in found], [stamp for stamp, is_key in found if is_key]


def _nearest(times: Sequence[float], time: float) -> int:
    after = min(bisect.bisect(times, time), len(times) - 1)
    return min(max(after - 1, 0), after, key=lambda index: abs(times[index] - time))


def _check_size(width: int, height: int) -> None:
    if width * height > MAX_FRAME_PIXELS:
        raise BadMediaError(f"has {width} x {height} pixels, above the limit of {MAX_FRAME_PIXELS}")
