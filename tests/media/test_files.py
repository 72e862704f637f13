"""Pictures and videos as people have them, through the process that decodes them."""

import io
import struct
import zlib

import numpy as np
import pytest
from PIL import Image
from PIL.ImageOps import exif_transpose, mirror
from PIL.PngImagePlugin import PngInfo

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.media import decoder as limits
from kvrelay.media.decoder import MediaDecoder
from kvrelay.media.format import format_of
from kvrelay.media.limits import BadMediaError
from kvrelay.media.pictures import picture_size, read_picture
from kvrelay.media.videos import read_frames, sample_video
from kvrelay_proto.v1.worker_pb2 import MediaFile
from tests.support import vision
from tests.support.pictures import filmed, noise, saved

CORNERS = Image.fromarray(
    np.uint8([[[250, 0, 0], [0, 250, 0]], [[0, 0, 250], [90, 90, 90]]])
).resize((96, 64), Image.NEAREST)
GREY = CORNERS.convert("L")


def distance(a, b):
    assert a.size == b.size
    return np.abs(np.int16(a.convert("RGB")) - np.int16(b.convert("RGB"))).mean()


def long_history():
    (info := PngInfo()).add_itxt("XML:com.adobe.xmp", "x" * (3 << 20), zip=True)
    return info


def exif(orientation):
    (tags := Image.Exif())[0x0112] = orientation
    return tags


@pytest.mark.parametrize(
    ("file", "expected"),
    [
        *((saved(CORNERS, form), CORNERS) for form in ("PNG", "JPEG", "WEBP", "GIF")),
        (saved(CORNERS, "JPEG", progressive=True), CORNERS),
        (saved(CORNERS, "MPO", save_all=True, append_images=[GREY]), CORNERS),
        (saved(CORNERS, "GIF", save_all=True, append_images=[GREY]), CORNERS),
        (saved(CORNERS.convert("CMYK"), "JPEG"), CORNERS),
        (saved(CORNERS.quantize(4)), CORNERS),
        (saved(GREY, "JPEG"), GREY),
        (saved(GREY.convert("1", dither=0)), GREY.convert("1", dither=0)),
        (saved(Image.fromarray(np.uint16(GREY) * 257)), GREY),
        *(
            (saved(CORNERS, form, exif=b"Exif\0\0" + bad), CORNERS)
            for form in ("PNG", "WEBP")
            for bad in (b"II*\0", b"nonsense")
        ),
        (saved(CORNERS, pnginfo=long_history()), CORNERS),
        (saved(CORNERS) + b"trailing bytes", CORNERS),
    ],
    ids=lambda each: "",
)
def test_each_kind_of_file_gives_its_picture(file, expected):
    assert (picture := read_picture(file)).mode == "RGB"
    assert distance(picture, expected) < 4
    assert picture_size(file) == (64, 96)


@pytest.mark.parametrize(
    "file",
    [
        saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0))),
        saved(Image.new("LA", (8, 8), (0, 0))),
        saved(Image.new("P", (8, 8)), transparency=0),
        saved(Image.new("P", (8, 8)), "GIF", transparency=0),
        saved(Image.new("RGB", (8, 8)), transparency=(0, 0, 0)),
        saved(Image.new("I;16", (8, 8)), transparency=0),
        saved(Image.new("RGBA", (8, 8), (0, 0, 0, 0)), "WEBP", lossless=True),
    ],
    ids=lambda each: "",
)
def test_what_is_transparent_is_white_so_that_black_text_on_it_shows(file):
    assert read_picture(file).getcolors() == [(64, (255, 255, 255))]


@pytest.mark.parametrize("form", ["JPEG", "PNG", "WEBP"])
@pytest.mark.parametrize("orientation", range(10))
def test_exif_turns_a_picture_as_pillow_would(form, orientation):
    file = saved(CORNERS, form, exif=exif(orientation))
    expected = exif_transpose(Image.open(io.BytesIO(file)))
    assert distance(read_picture(file), expected) == 0
    assert picture_size(file) == (expected.height, expected.width)


def test_exif_after_a_pngs_pixels_turns_it_too():
    file = saved(CORNERS, exif=exif(6))
    start, end = (file.index(kind) - 4 for kind in (b"eXIf", b"IDAT"))
    late = file[:start] + file[end:-12] + file[start:end] + file[-12:]
    assert distance(read_picture(late), exif_transpose(Image.open(io.BytesIO(late)))) == 0
    assert picture_size(late) == picture_size(file) == (96, 64)


def with_size(width, height):
    header = b"IHDR" + struct.pack(">II", width, height) + (file := saved(CORNERS))[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@pytest.mark.parametrize(
    ("file", "complaint"),
    [
        *(
            (saved(CORNERS, form), "not a PNG, JPEG, WebP or GIF")
            for form in ("BMP", "TIFF", "EPS", "PDF")
        ),
        (b"<svg/>", "not a PNG"),
        *(
            (saved(noise(300, 300), form)[:4000], "damaged")
            for form in ("PNG", "JPEG", "WEBP", "GIF")
        ),
        (with_size(20_000, 20_000), "has 20000 x 20000 pixels, above the limit of 134217728"),
    ],
    ids=lambda each: "",
)
def test_other_formats_and_damaged_files_are_refused(file, complaint):
    with pytest.raises(BadMediaError, match=complaint):
        read_picture(file)


@pytest.mark.parametrize("form", ["PNG", "JPEG", "WEBP"])
def test_a_picture_that_is_cut_short_is_refused_before_it_waits_for_a_worker(form):
    with_thumbnail = b"Exif\0\0" + saved(CORNERS, "JPEG")
    file = saved(noise(300, 300), form, exif=with_thumbnail)
    assert picture_size(file) == picture_size(file + b"\xff\xda a live photo's film") == (300, 300)
    with pytest.raises(BadMediaError, match="damaged"):
        picture_size(file[:-100])


def bars(count):
    """Frame i has i white columns."""
    return [
        Image.fromarray(np.uint8(255) * np.tile(np.arange(64) < index, (48, 1))).convert("RGB")
        for index in range(count)
    ]


VIDEOS = {
    "h264": {},
    "h264 with many keyframes": {"g": "7"},
    "open groups of pictures": {"x264-params": "open-gop=1:keyint=8:bframes=3:b-adapt=0"},
    "h265": {"codec": "libx265", "x265-params": "keyint=8:log-level=none"},
    "fragmented": {"muxer": {"movflags": "frag_keyframe+empty_moov"}, "g": "10"},
    "quicktime": {"container": "mov", "codec": "mpeg4"},
    "vp9": {"container": "webm", "codec": "libvpx-vp9", "g": "12"},
    "a browser's recording": {"container": "webm", "codec": "libvpx", "muxer": {"live": "1"}},
}


@pytest.mark.parametrize("kind", VIDEOS)
def test_a_video_gives_frames_at_even_times(kind):
    file = filmed(bars(60), **VIDEOS[kind])
    height, width, seconds, frames, times = sample_video(file, 2, 5)
    assert (height, width, seconds) == (48, 64, pytest.approx(6))
    assert frames in ([0, 15, 29, 44, 59], [0, 15, 30, 44, 59])
    assert times == pytest.approx([index / 10 for index in frames])
    seen = [sum(np.mean(frame, (0, 2)) > 128) for frame in read_frames(file, [*frames, 59])]
    assert seen == [*frames, 59]
    assert len(sample_video(file, 2, 100).frames) == 12


@pytest.mark.parametrize("kind", ["h264", "vp9"])
def test_a_screen_recording_loses_no_scene_to_a_long_still(kind):
    file = filmed(bars(6), stamps=[0, 100, 200, 201, 300, 600], bf="0", **VIDEOS[kind])
    _, _, seconds, frames, _ = sample_video(file, 2, 32)
    assert (seconds, frames) == (pytest.approx(60.1), [0, 1, 2, 3, 4, 5])
    assert sample_video(file, 2, 5).frames == [0, 1, 3, 4, 5]


def test_an_mp4_that_was_trimmed_without_encoding_gives_what_is_left():
    file = filmed(bars(60), stamps=range(-45, 15), g="7")
    _, _, seconds, frames, _ = sample_video(file, 2, 8)
    seen = [sum(np.mean(frame, (0, 2)) > 128) for frame in read_frames(file, frames)]
    assert (seconds, seen) == (pytest.approx(1.5), [45, 50, 54, 59])


@pytest.mark.parametrize("options", [{}, VIDEOS["vp9"]], ids=["mp4", "webm"])
def test_a_video_that_is_cut_short_is_refused_but_not_one_whose_sound_goes_on(options):
    frames, header_first = [noise(64, 48, seed) for seed in range(60)], {"movflags": "faststart"}
    file = filmed(frames, muxer=header_first, **options)
    with pytest.raises(BadMediaError, match=r"incomplete video: it ends after 4\.\d of its 6\.0 s"):
        sample_video(file[: len(file) * 3 // 4], 2, 8)
    assert sample_video(filmed(frames, sound_seconds=9, **options), 2, 8).seconds == pytest.approx(
        6
    )


@pytest.mark.parametrize("degrees", [90, 180, -90])
def test_a_phones_video_is_turned_upright(degrees):
    file, upright = filmed([CORNERS] * 3, rotation=degrees), CORNERS.rotate(degrees, expand=True)
    assert sample_video(file, 2, 8)[:2] == (upright.height, upright.width)
    assert distance(next(read_frames(file, [1])), upright) < 8


@pytest.mark.parametrize("degrees", [0, 90, 180, -90])
def test_a_mirrored_video_is_shown_as_a_player_shows_it(degrees):
    file = filmed([CORNERS] * 3, rotation=degrees, mirrored=True)
    assert distance(next(read_frames(file, [1])), mirror(CORNERS.rotate(degrees, expand=True))) < 8


def test_pixels_that_are_not_square_are_stretched():
    file = filmed([CORNERS] * 3, **{"x264-params": "sar=2/1"})
    assert sample_video(file, 2, 8)[:2] == (64, 192)


def test_a_video_that_cannot_be_used_is_refused():
    frames = [noise(64, 48, seed) for seed in range(30)]
    for file, complaint in [
        (filmed(frames)[:3000], "not an MP4 or WebM"),
        (filmed(frames, "avi", "mpeg4"), "not an MP4 or WebM"),
        (b"#EXTM3U\n#EXTINF:1,\nsegment.ts\n", "not an MP4 or WebM"),
        (saved(CORNERS), "not an MP4 or WebM"),
        (filmed(frames, "matroska", "ffv1"), "is not in H.264"),
        (
            filmed([frames[0].resize((16, 16))] * 3700, rate=1),
            "lasts 3700 s, above the limit of 3600",
        ),
    ]:
        with pytest.raises(BadMediaError, match=complaint):
            sample_video(file, 2, 8)


@pytest.mark.parametrize("name", ["idefics3", "qwen3-vl", "gemma3", "gemma4", "glm5-next"])
def test_the_tiles_that_are_planned_from_a_size_are_those_that_are_cut(name, checkpoint):
    form, rng = format_of(open_checkpoint(str(checkpoint(name)))), np.random.default_rng(0)
    sizes = [
        (1, 1),
        (3, 3),
        (2, 300),
        (300, 3),
        (24, 24),
        (25, 24),
        *rng.integers(1, 190, (30, 2)).tolist(),
    ]
    for (width, height), most in zip(
        sizes, rng.choice([16, 30, 100, 4096], 99).tolist(), strict=False
    ):
        budget, grids = form.fit(height, width, most)
        tiles = form.cut(noise(width, height), budget)
        assert [tile.grid for tile in tiles] == grids, (width, height, most)
        assert sum(grid.tokens for grid in grids) <= max(most, form.largest_tile(most))
        assert form.picture_text(height, width, budget).count(
            vision.FAMILIES[name].kind.words["image_token"]
        ) == len(grids)


def test_a_photo_of_50_megapixels_is_turned_and_scaled_down_within_the_limits(
    checkpoint, monkeypatch
):
    file = saved(CORNERS.resize((8160, 6144), Image.NEAREST), "JPEG", exif=exif(6))
    decoder, job = (
        MediaDecoder(checkpoint("qwen3-vl")),
        MediaFile(files=[file], budget=100).SerializeToString(),
    )
    assert decoder.picture_size(file) == (8160, 6144)
    [(grid, patches)] = decoder.cut(job)
    assert grid == (11, 8)
    assert patches[0].reshape(3, -1).mean(1) == pytest.approx([0, 0, 250], abs=3)
    monkeypatch.setattr(limits, "MEMORY", 400 << 20)
    with pytest.raises(BadMediaError, match="takes more than the limit of"):
        decoder.cut(job)
    monkeypatch.undo()
    assert decoder.picture_size(saved(CORNERS)) == (64, 96)
