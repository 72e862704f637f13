"""The bounds on images and video, and the error for a file that cannot be used."""

MAX_FILE_BYTES = 48 << 20  # Of one image or video.
MAX_PIXELS = 1 << 27  # Of one image: 134 megapixels.
MAX_FRAME_PIXELS = 7680 * 4320
MAX_VIDEO_SECONDS = 3600
MAX_VIDEO_PACKETS = 1 << 20  # An hour at 240 frames a second has fewer.
MAX_MEDIUM_TOKENS = 16384  # Of one image or video.


class BadMediaError(Exception):
    """Its message follows the name of the request's part, and never quotes the file."""


def check_duration(seconds: float) -> None:
    if round(seconds) > MAX_VIDEO_SECONDS:
        raise BadMediaError(f"lasts {seconds:.0f} s, above the limit of {MAX_VIDEO_SECONDS}")
