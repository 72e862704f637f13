"""Pictures and videos, made on the spot, and the parts of a chat that hold them."""

import base64
import io
import tempfile

import numpy as np
from PIL import Image, ImageDraw, ImageFont


def noise(width, height, seed=0):
    """Blotches, so that every patch differs and a picture still survives being scaled."""
    coarse = np.random.default_rng(seed).integers(0, 256, (height // 3 + 1, width // 3 + 1, 3))
    return Image.fromarray(coarse.astype(np.uint8)).resize((width, height))


def number(text, size=(400, 300)):
    picture = Image.new("RGB", size, "white")
    middle, font = (size[0] / 2, size[1] / 2), ImageFont.load_default(110)
    ImageDraw.Draw(picture).text(middle, text, "black", font, anchor="mm")
    return picture


def saved(picture, form="PNG", **options):
    picture.save(file := io.BytesIO(), form, **options)
    return file.getvalue()


def filmed(
    frames, container="mp4", codec="libx264", rate=10, rotation=0, mirrored=False, **options
):
    """Options go to the codec, except `muxer`, `sound_seconds` and `stamps`, which is in frames."""
    import av  # Here, since the kit for a GPU host lacks it.

    stamps, seconds = options.pop("stamps", range(len(frames))), options.pop("sound_seconds", 0)
    with tempfile.NamedTemporaryFile() as file:  # The muxer may open it again, by its name.
        with av.open(file.name, "w", container, options.pop("muxer", {})) as video:
            stream = video.add_stream(codec, rate, options)
            stream.width, stream.height = frames[0].size
            if rotation or mirrored:
                stream.set_display_rotation(rotation, hflip=mirrored)
            if seconds:
                sound = video.add_stream("libopus", 8000, layout="mono")
                samples = np.zeros((1, 8000 * seconds), np.int16)
                silence = av.AudioFrame.from_ndarray(samples, layout="mono")
                silence.pts, silence.sample_rate = 0, 8000
                video.mux([*sound.encode(silence), *sound.encode()])
            for stamp, frame in zip(stamps, map(av.VideoFrame.from_image, frames), strict=True):
                frame.pts = stamp
                video.mux(stream.encode(frame))
            video.mux(stream.encode())
        return file.read()


def encoded(file):
    return base64.b64encode(file if isinstance(file, bytes) else saved(file)).decode()


def data_url(file, kind="image/png"):
    return f"data:{kind};base64,{encoded(file)}"


def part(given, **options):
    """A text, a picture or its file, or a list of frames."""
    if isinstance(given, dict):
        return given
    if isinstance(given, str):
        return {"type": "text", "text": given}
    if isinstance(given, list):
        return {"type": "video", "video": list(map(data_url, given)), **options}
    return {"type": "image_url", "image_url": {"url": data_url(given), **options}}


def video_part(file):
    return {"type": "video_url", "video_url": {"url": data_url(file, "video/mp4")}}


def chat(*parts, **options):
    asked = {"temperature": 0, "max_tokens": 6, "ignore_eos": True, "return_token_ids": True}
    asked |= {"logprobs": True, "top_logprobs": 5}
    return {"messages": [{"role": "user", "content": list(map(part, parts))}]} | asked | options


def ask(client, *parts, **options):
    status, body = client.request("/v1/chat/completions", chat(*parts, **options))
    assert status == 200, body
    return body


def bits(body):
    return [(choice["token_ids"], choice["logprobs"]) for choice in body["choices"]]


def cached(body):
    return body["usage"]["prompt_tokens_details"]["cached_tokens"]
