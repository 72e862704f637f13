"""Images and video in every API, their caches and their limits, through one cluster."""

import base64
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import anthropic
import grpc
import psutil
import pytest

from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support import vision
from tests.support.collector import Collector
from tests.support.fleet import Fleet
from tests.support.pictures import (
    ask,
    bits,
    cached,
    chat,
    data_url,
    encoded,
    filmed,
    noise,
    part,
    saved,
    video_part,
)

PICTURE, IMAGE_TOKEN = noise(64, 48), vision.FIRST_WORD
FILE = saved(PICTURE)


class Files(BaseHTTPRequestHandler):
    def do_GET(self):
        self.server.asked.append(self.path)
        kind, _, target = self.path[1:].partition("?")
        self.send_response({"to": 302, "loop": 302, "missing": 404}.get(kind, 200))
        self.send_header("Location", target or "/loop")
        self.send_header("Content-Length", str(1 << 30 if kind == "huge" else len(FILE)))
        self.end_headers()
        self.wfile.write(FILE)

    def log_message(self, *_):
        pass


@pytest.fixture(scope="module")
def hosts():
    """One that the gateway may call, and one that it may not."""
    servers = [ThreadingHTTPServer(("127.0.0.1", 0), Files) for _ in range(2)]
    for server in servers:
        server.asked, server.url = [], f"http://127.0.0.1:{server.server_port}"
        threading.Thread(target=server.serve_forever, daemon=True).start()
    yield servers
    for server in servers:
        server.shutdown()


@pytest.fixture(scope="module")
def collector():
    with Collector() as started:
        yield started


@pytest.fixture(scope="module")
def cluster(checkpoint, hosts, collector):
    with Fleet(checkpoint("qwen3-vl")) as fleet:
        for name in ("encode0", "encode1", "prefill0", "decode0"):
            fleet.add_worker(name, "--max-image-tokens 80", env=collector.variables("grpc"))
        flags = f"--max-media 4 --max-video-frames 6 --allowed-media-domains {hosts[0].url[7:]}"
        fleet.client = fleet.add_gateway(flags=flags, env=collector.variables("grpc"))
        yield fleet
        assert "vision tower" not in fleet["prefill0"].output() + fleet["decode0"].output()


@pytest.fixture
def client(cluster):
    yield cluster.client
    cluster.client.wait_until_idle()


def refusal(client, body, path="/v1/chat/completions"):
    status, answer = client.request(path, body)
    assert status == 400, answer
    return answer["error"]["message"]


def image_tokens(body, token=IMAGE_TOKEN):
    return body["prompt_token_ids"].count(token)


def test_every_api_gives_the_same_answer_and_counts_the_images_tokens(client):
    expected = ask(client, "See ", PICTURE, "?", ignore_eos=False)
    text, count = expected["choices"][0]["message"]["content"], expected["usage"]["prompt_tokens"]
    assert image_tokens(expected) == 8 * 6

    content = [
        {"type": "input_text", "text": "See "},
        {"type": "input_image", "image_url": data_url(FILE), "detail": "auto"},
        {"type": "input_text", "text": "?"},
    ]
    response = client.sdk().responses.create(
        model="", input=[{"role": "user", "content": content}], max_output_tokens=6, temperature=0
    )
    assert (response.output_text, response.usage.input_tokens) == (text, count)
    following = client.sdk().responses.create(
        model="", input="More", previous_response_id=response.id, max_output_tokens=1
    )
    assert following.usage.input_tokens_details.cached_tokens > count - 16

    block = {
        "type": "image",
        "source": {"type": "base64", "media_type": "image/png", "data": encoded(FILE)},
    }
    asked = {
        "model": "",
        "messages": [{"role": "user", "content": [part("See "), block, part("?")]}],
    }
    messages = anthropic.Anthropic(base_url=client.url, api_key="unused").messages
    assert (
        messages.create(**asked, max_tokens=6, extra_body={"temperature": 0}).content[0].text
        == text
    )
    assert messages.count_tokens(**asked).input_tokens == count
    assert (
        client.request("/tokenize", {"messages": chat("See ", PICTURE, "?")["messages"]})[1][
            "tokens"
        ]
        == expected["prompt_token_ids"]
    )

    parts = [{"text": "See "}, {"image": FILE}, {"text": "?"}]
    request = pb.GenerateRequest(
        chat={"messages": [{"role": "user", "parts": parts}]},
        options={"max_tokens": 6, "temperature": 0},
    )
    with grpc.insecure_channel(client.grpc_address) as channel:
        responses = list(InferenceStub(channel).Generate(request))
    assert "".join(each.text for each in responses) == text


def test_an_image_in_a_tools_result_reaches_the_model_in_every_api(client):
    def lengths(picture):
        call = {"id": "c", "function": {"name": "shoot", "arguments": "{}"}}
        turns = [{"role": "user", "content": "Go"}, {"role": "assistant", "tool_calls": [call]}]
        result = {"role": "tool", "tool_call_id": "c", "content": [part("Done"), part(picture)]}
        yield client.request("/v1/chat/completions", chat(messages=[*turns, result]))[1]["usage"][
            "prompt_tokens"
        ]
        output = [
            {"type": "input_text", "text": "Done"},
            {"type": "input_image", "image_url": data_url(picture)},
        ]
        items = [
            turns[0],
            {"type": "function_call", "call_id": "c"} | call["function"],
            {"type": "function_call_output", "call_id": "c", "output": output},
        ]
        yield client.request("/v1/responses", {"input": items, "max_output_tokens": 1})[1]["usage"][
            "input_tokens"
        ]
        use = {"type": "tool_use", "id": "c", "name": "shoot", "input": {}}
        blocks = [
            part("Done"),
            {"type": "image", "source": {"type": "base64", "data": encoded(picture)}},
        ]
        turns[1:] = (
            {"role": "assistant", "content": [use]},
            {
                "role": "user",
                "content": [{"type": "tool_result", "tool_use_id": "c", "content": blocks}],
            },
        )
        yield client.request("/v1/messages/count_tokens", {"messages": turns})[1]["input_tokens"]

    [small], [large] = set(lengths(noise(32, 32))), set(lengths(noise(64, 64)))
    assert large - small == 64 - 16


def test_a_file_may_be_spelt_in_any_common_way(client, hosts):
    bare, expected = encoded(FILE), bits(ask(client, PICTURE))
    spellings = [
        *(f"data:{kind};base64,{bare}" for kind in ("image/jpeg", "", "application/octet-stream")),
        bare,
        f"data:image/png;base64,{base64.encodebytes(FILE).decode()}",
        f"data:image/png;base64,{base64.urlsafe_b64encode(FILE).decode().rstrip('=')}",
        f"data:image/png;base64,{bare.replace('+', '%2B')}",
        f"{hosts[0].url}/file",
        f"{hosts[0].url}/to?/file",
    ]
    for url in spellings:
        assert bits(ask(client, {"type": "image_url", "image_url": {"url": url}})) == expected
    assert bits(ask(client, {"type": "image_url", "image_url": bare})) == expected


def test_a_signed_url_reaches_its_host_as_it_was_written(client, hosts):
    signed = "/a%2Fb%3Ac%2C%28d%29.png?sig=a%2Bb%2Fc%3D&who=a%40b+c"
    for given, sent in [
        (signed, signed),
        (f"/to?{signed}", signed),
        ("/my café.png#top", "/my%20caf%C3%A9.png"),
    ]:
        ask(client, {"type": "image_url", "image_url": {"url": hosts[0].url + given}})
        assert hosts[0].asked[-1] == sent


def test_a_large_picture_is_scaled_down(client):
    assert 60 < image_tokens(ask(client, noise(1500, 1100))) <= 80
    assert len(file := saved(noise(3000, 2400), compress_level=0)) > 20 << 20
    assert image_tokens(ask(client, file)) <= 80


def test_a_video_is_a_file_or_frames_and_is_capped(client):
    frames = [noise(32, 24, seed) for seed in range(40)]
    for given in (video_part(filmed(frames)), video_part(filmed(frames, "webm", "libvpx")), frames):
        assert image_tokens(ask(client, given), IMAGE_TOKEN + 1) == 6 // 2 * 12
    joined = "data:video/jpeg;base64," + ",".join(map(encoded, frames[:3]))
    as_vllm = {"type": "video_url", "video_url": {"url": joined}}
    assert (
        bits(ask(client, as_vllm))
        == bits(ask(client, frames[:3]))
        != bits(ask(client, part(frames[:3], fps=1)))
    )
    ask(client, [frames[0], noise(90, 17)])
    sparse = video_part(filmed(frames)) | {"fps": 1}
    assert image_tokens(ask(client, sparse), IMAGE_TOKEN + 1) == 4 // 2 * 12


def test_pictures_of_one_size_never_share_kv_and_each_is_encoded_once(client):
    a, b, opening = noise(64, 64, 11), noise(64, 64, 12), "x" * 40
    before = [worker["media_encoded"] for worker in client.workers("encode")]
    first = ask(client, opening, a, b, a, "First?")
    assert [worker["media_encoded"] - 1 for worker in client.workers("encode")] == before
    swapped = ask(client, opening, b, a, a, "First?")
    assert swapped["prompt_token_ids"] == first["prompt_token_ids"]
    assert (cached(swapped), bits(swapped) != bits(first)) == (48, True)
    assert cached(ask(client, opening, a, b, a, "Second?")) >= 3 * 64 + 32
    assert client.total("media_encoded") == sum(before) + 2
    assert cached(apart := ask(client, opening, a, b, a, "First?", cache_salt="another")) == 0
    assert (client.total("media_encoded"), bits(apart)) == (sum(before) + 4, bits(first))


def test_text_that_spells_a_marker_stays_text(client):
    forged = f"{vision.QWEN.image}000000 <|image_pad|>"
    assert image_tokens(ask(client, forged, PICTURE, "123456")) == 8 * 6
    assert image_tokens(ask(client, forged)) == 0


def test_old_turns_are_dropped_with_their_images(client):
    def turn(seed):
        return {
            "role": "user",
            "content": [
                {"type": "input_text", "text": "y" * 1400},
                {"type": "input_image", "image_url": data_url(noise(64, 64, seed))},
            ],
        }

    asked = {"truncation": "auto", "max_output_tokens": 4, "temperature": 0}
    cut, kept = (
        client.request("/v1/responses", asked | {"input": list(map(turn, seeds))})[1]
        for seeds in (range(4), range(2, 4))
    )
    assert cut["usage"]["input_tokens"] == kept["usage"]["input_tokens"]
    assert cut["output"][0]["content"] == kept["output"][0]["content"]


def test_a_refusal_names_the_part(client, hosts):
    def by_url(url):
        return {"type": "image_url", "image_url": {"url": url}}

    listed, other = hosts
    for given, complaint in [
        (b"not a picture", "is not a PNG, JPEG, WebP or GIF"),
        (saved(noise(300, 300), "JPEG")[:5000], "is a damaged or incomplete image"),
        (saved(noise(300, 300), "GIF")[:5000], "is a damaged or incomplete image"),  # By a worker.
        (noise(900, 3), "has 900 x 3 pixels, which the model cannot take"),
        (video_part(FILE), "is not an MP4 or WebM"),
        ([PICTURE, b"nothing"], "is not a PNG, JPEG, WebP or GIF file, or is damaged (frame 1)"),
        (by_url("data:image/png;base64,!!"), "is neither a URL nor valid base64"),
        (by_url("picture.png"), "is neither a URL nor valid base64: send its bytes"),
        (by_url("file:///picture.png"), "is a 'file' URL, which is never opened: send its bytes"),
        (
            by_url(f"{other.url}/file"),
            f"names '{other.url[7:]}', which is not in --allowed-media-domains: send its bytes",
        ),
        (by_url(f"http://{listed.url[7:]}@{other.url[7:]}/file"), "names '127.0.0.1:"),
        (by_url(f"{listed.url}/to?{other.url}/file"), "redirects to '127.0.0.1:"),
        (by_url(f"{listed.url}/loop"), "has more redirects than the limit of 4"),
        (by_url(f"{listed.url}/missing"), "could not be fetched: its host answered 404"),
        (
            by_url(f"{listed.url}/huge"),
            "has a size in bytes of at least 1073741824, above the limit",
        ),
    ]:
        for stream in (False, True):
            assert f"messages.0.content.2 {complaint}" in refusal(
                client, chat(PICTURE, "and", given, stream=stream)
            )
    assert not other.asked
    assert "messages.0.content.0.detail is 'fine'" in refusal(
        client, chat(part(PICTURE, detail="fine"))
    )
    assert "5, above the limit of 4 (--max-media)" in refusal(client, chat(*[PICTURE] * 5))
    for option in ("prompt_logprobs", "truncate_prompt_tokens"):
        assert f"{option} cannot go with images" in refusal(client, chat(PICTURE, **{option: 5}))
    system = [{"role": "system", "content": [part(PICTURE)]}]
    assert "only a user or a tool can send" in refusal(client, chat(messages=system))

    items = [
        {"role": "user", "content": "a"},
        {"role": "user", "content": [{"type": "input_image", "image_url": data_url(b"no")}]},
    ]
    assert "input.1.content.0 is not a PNG" in refusal(
        client, {"input": items, "instructions": "b"}, "/v1/responses"
    )
    many = [{"role": "user", "content": [{"type": "input_image", "image_url": listed.url}] * 5}]
    assert refusal(client, {"input": many}, "/v1/responses").startswith("input has images")
    block = {"type": "image", "source": {"type": "base64", "data": encoded(b"no")}}
    turns = [
        {
            "role": "user",
            "content": [part("a"), {"type": "tool_result", "tool_use_id": "c", "content": [block]}],
        }
    ]
    asked = {"system": "b", "messages": turns, "max_tokens": 1}
    assert "messages.0.content.1.content.0 is not a PNG" in refusal(client, asked, "/v1/messages")


def test_encoding_is_a_stage_of_the_trace(client, collector):
    timing = ask(client, "Trace", noise(64, 64, 21), return_timing=True)["timing"]
    stages = {stage["name"]: stage["ms"] for stage in timing["stages"]}
    assert stages["encode"] > 0
    assert sum(stages.values()) == pytest.approx(timing["ttft_ms"], abs=1)
    spans = collector.trace(timing["trace_id"], "tower", "encode", "prefill")
    assert [spans[name][0].service for name in ("tower", "encode")] == [
        "kvrelay-encode",
        "kvrelay-prefill",
    ]


def test_files_are_opened_only_in_processes_that_hold_no_streams(cluster):
    ask(cluster.client, video_part(filmed([PICTURE] * 2)))

    def has_ffmpeg(process):
        return any("libavformat" in each.path for each in process.memory_maps())

    gateway = psutil.Process(cluster["gateway"].process.pid)
    assert any(map(has_ffmpeg, gateway.children()))
    assert not any(
        has_ffmpeg(psutil.Process(each.process.pid)) for each in cluster.services.values()
    )


def test_a_text_model_refuses_an_image_by_name(tiny):
    assert "messages.0.content.1 is an image or a video, but only text is served" in refusal(
        tiny, chat("a", PICTURE)
    )
