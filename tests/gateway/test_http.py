import asyncio
import codecs
import json
import socket
import urllib.request

import openai
import pytest
import uvloop
from aiohttp.test_utils import RawTestServer

from kvrelay_gateway.http_api import _Reply
from tests.support.models import BOS, EOS, TURN


@pytest.fixture
def sdk(scripted):
    with openai.OpenAI(base_url=f"{scripted.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


@pytest.fixture
def model(sdk, scripted_model):
    [served] = sdk.models.list().data
    assert served.id == str(scripted_model)
    return served.id


def test_chat_through_the_official_sdk(sdk, model):
    ask = {"model": model, "messages": [{"role": "user", "content": "hi"}], "temperature": 0}
    ask |= {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    [choice] = sdk.chat.completions.create(**ask, extra_body={"return_token_ids": True}).choices
    assert (choice.message.role, choice.message.content) == ("assistant", "abc")
    assert choice.prompt_token_ids == [BOS, TURN, *b"user\nhi", EOS, TURN, *b"assistant\n"]
    assert [(e.token, e.bytes, len(e.top_logprobs)) for e in choice.logprobs.content] == [
        (letter, [ord(letter)], 2) for letter in "abc"
    ]

    pieces = [chunk.choices[0] for chunk in sdk.chat.completions.create(**ask, stream=True)]
    assert [piece.delta.role for piece in pieces] == ["assistant", None, None]
    assert [piece.delta.content for piece in pieces] == list("abc")
    assert [piece.logprobs.content[0] for piece in pieces] == choice.logprobs.content


def test_completion_logprobs_through_the_official_sdk(sdk, model):
    answer = sdk.completions.create(
        model=model, prompt="$", max_tokens=5, temperature=0, logprobs=2
    )
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == [r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "a", "b"]
    assert logprobs.text_offset == [0, 1, 1, 1, 2]
    assert logprobs.top_logprobs[3] == pytest.approx({"a": 0, "\0": -17}, abs=0.2)
    assert logprobs.token_logprobs[3] == logprobs.top_logprobs[3]["a"]


def test_other_ways_to_write_the_same_chat(scripted):
    def prompt_of(*messages, path="/v1/chat/completions", **extra):
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True} | extra
        return scripted.request(path, body)[1]["choices"][0]["prompt_token_ids"]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    plain = prompt_of({"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""})
    assert plain == prompt_of(
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": None},
        path="/v1/chat/completions/",
        stream_options={"include_usage": None},
        user="u",
        stop=None,
        tools=[],
        logprobs=False,
    )


def test_a_body_that_does_not_decompress(scripted):
    request = urllib.request.Request(
        f"{scripted.url}/v1/completions", b"{}", {"Content-Encoding": "gzip"}
    )
    with pytest.raises(urllib.error.HTTPError, match="400"):
        urllib.request.urlopen(request)


def test_a_body_with_a_byte_order_mark(scripted):
    body = codecs.BOM_UTF8 + b'{"prompt": [[122]],\r\n"max_tokens": 2, "temperature": 0}\r\n'
    with urllib.request.urlopen(f"{scripted.url}/v1/completions", body) as response:
        assert json.load(response)["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "model is 'other'"),
        ({"prompt": None}, 400, "prompt is required"),
        ({"prompt": ""}, 400, "prompt is empty"),
        ({"prompt": []}, 400, "prompt is empty"),
        ({"prompt": [1.5]}, 400, "not a string or a list of token ids"),
        ({"prompt": ["a", "b"]}, 400, "2 prompts, above the limit of 1"),
        ({"prompt": [261]}, 400, "token id 261, above the limit of 260"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": "\ud800"}, 400, "not JSON in UTF-8"),
        ({"prompt": "z" * 100_000}, 400, "characters of 100000"),
        ({"temperature": -1}, 400, "temperature is -1: input should be greater than or equal to 0"),
        ({"temperature": "nan"}, 400, "temperature is 'nan'"),
        ({"max_tokens": 10**15}, 400, "max_tokens is 1000000000000000, above"),
        ({"max_tokens": 2, "min_tokens": 3}, 400, "min_tokens is 3, above the limit of 2"),
        ({"n": 9}, 400, "n is 9, above the limit of 8"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias has the token id 999"),
        ({"logprobs": 21}, 400, "logprobs is 21"),
        ({"stop": [""]}, 400, "stop.0 is ''"),
        ({"min_tokens": 1, "stop_token_ids": list(range(261))}, 400, "leaves no token"),
        ({"logprobs": False}, 400, "logprobs is False: input should be a valid integer"),
        ({"min_tokens": 5000}, 400, "min_tokens is 5000, above the limit of 3199"),
        ({"prompt": "z" * 3200}, 400, "prompt leaves no room for an answer"),
        ({"logit_bias": dict.fromkeys(range(5000))}, 400, "logit_bias has a length of 5000"),
        (dict.fromkeys(range(300)), 400, "an object has a length of 302"),
        ({"echo": True}, 400, "echo is not supported"),
        ({"max_token": 5}, 400, "max_token is not supported"),
    ],
)
def test_bad_completions_are_refused_before_any_event(scripted, change, status, message):
    code, body = scripted.request("/v1/completions", {"prompt": "z", "stream": True} | change)
    assert code == status
    assert message in body["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "messages is required"),
        ({"messages": [{}] * 10_001}, "messages has a length of 10001, above the limit of 10000"),
        ({"messages": []}, "messages is []"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role is 'king'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "'image_url' part"),
        ({"messages": [{"role": "user"}], "top_logprobs": 2}, "needs logprobs"),
        ({"messages": [{"role": "user"}], "tools": [{}]}, "tools is not supported"),
    ],
)
def test_bad_chats_are_refused(scripted, body, message):
    code, refusal = scripted.request("/v1/chat/completions", body)
    assert code == 400
    assert message in refusal["error"]["message"]


def test_errors_have_openais_shape_everywhere(scripted, sdk, model):
    with pytest.raises(openai.BadRequestError) as refused:
        sdk.completions.create(model=model, prompt="z", top_p=2)
    assert (refused.value.param, refused.value.type) == ("top_p", "invalid_request_error")
    assert scripted.request("/nowhere")[1]["error"]["code"] == "not_found"
    assert scripted.request("/v1/completions")[0] == 405
    assert scripted.request("/v1/completions", {"prompt": "z" * (17 << 20)})[0] == 413
    assert scripted.request("/health")[0] == 200


def test_a_client_that_catches_up_only_in_part_still_times_out():
    """uvloop keeps a transport paused until its backlog is all but empty."""

    async def stream(request):
        transport, reply = request.transport, _Reply(request, patience=0.2)
        transport.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_SNDBUF, 4096)
        await reply.write(b"x")
        transport.write(bytes(100_000))
        while transport.get_write_buffer_size() > 12_000:
            await asyncio.to_thread(reader.recv, 1000)
        request.writer.buffer_size = 1 << 20  # aiohttp waits for the backlog once in so many bytes.
        writing = asyncio.ensure_future(reply.write(b"x"))
        await asyncio.wait([writing], timeout=10)
        outcome.put_nowait(writing.done() and writing.exception())
        transport.abort()
        return reply.response

    async def serve():
        async with RawTestServer(stream) as server:
            reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
            reader.connect((server.host, server.port))
            reader.send(b"GET / HTTP/1.1\r\nHost: x\r\n\r\n")
            return await outcome.get()

    with socket.socket() as reader:
        outcome = asyncio.Queue()
        assert isinstance(uvloop.run(serve()), TimeoutError)
