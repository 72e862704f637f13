"""The Python client and `kvrelay chat`, against running services."""

import asyncio
import subprocess
import sys

import pytest

from kvrelay import client as kvrelay
from kvrelay.client import AsyncClient, Client, Options, Usage
from kvrelay_gateway.inputs.request import Options as ServedOptions
from kvrelay_proto.v1.inference_pb2 import GenerateOptions
from tests.support.cluster import KVRELAY, free_ports, wait_until

HELLO = [{"role": "user", "content": "hi"}]
ENDLESS = {"max_tokens": 4000, "ignore_eos": True}


@pytest.fixture
def client(scripted):
    with Client(scripted.grpc_address) as opened:
        yield opened


def test_every_api_has_the_same_options():
    assert (
        {*Options.__annotations__}
        == {*ServedOptions.model_fields}
        == {*GenerateOptions.DESCRIPTOR.fields_by_name}
    )


def test_it_imports_without_torch():
    script = (
        "import sys; sys.modules.update(torch=None, numpy=None, PIL=None); import kvrelay.client"
    )
    subprocess.run([sys.executable, "-c", script], check=True)


def test_pieces_and_results(client):
    stream = client.generate("z", temperature=0, stop="d", logprobs=1)
    assert [piece.text for piece in stream] == ["a", "b", "c", ""]
    result = stream.result()
    assert (result.text, result.usage, result.request_id) == ("abc", Usage(1, 4), stream.request_id)
    assert result.choices[0].stop_reason == "d"
    assert [list(entry.top_logprobs) for entry in result.choices[0].logprobs] == [
        [t] for t in b"abcd"
    ]
    for prompts in (["a", "k"], [[97], [107]]):
        choices = client.generate(prompts, temperature=0, max_tokens=2, n=2).result().choices
        assert [choice.text for choice in choices] == ["bc", "bc", "lm", "lm"]
    assert client.chat(HELLO, temperature=0, max_tokens=2).result().text == "ab"
    spelt_out = {"role": "user", "content": [{"type": "text", "text": "hi"}], "refusal": None}
    plain, other = (
        client.chat(m, max_tokens=0, return_token_ids=True) for m in (HELLO, [spelt_out])
    )
    assert plain.result().choices == other.result().choices
    assert client.select(HELLO, ["b", "a"]).text == "a"


def test_errors_have_types(client, scripted):
    for call, message in [
        (lambda: client.generate("z", top_p=2).result(), "top_p is 2"),
        (lambda: client.generate("z", max_tokens=-1), "max_tokens cannot be sent"),
        (lambda: client.generate("z", max_token=1), "max_token cannot be sent"),
        (lambda: client.generate("z" * (17 << 20)).result(), "larger than max"),
        (lambda: client.select("z", ["a"] * 9), "candidates has a length of 9, above the limit"),
        (lambda: client.select("z", ["a", ""]), "none that is empty"),
        (lambda: client.select("z", ["a" * 3201]), "candidates has a length in tokens of 3201"),
        (lambda: client.generate("z", structured_outputs={"choice": "yes"}), "one string"),
        (lambda: client.chat("hi"), "messages is not a list"),
        (lambda: client.abort("1"), "UUID"),
    ]:
        with pytest.raises(kvrelay.InvalidRequestError, match=message):
            call()
    with pytest.raises(kvrelay.NotFoundError), Client(scripted.grpc_address, model="x") as other:
        other.select("z", ["a"])
    with pytest.raises(kvrelay.UnavailableError), Client(f"127.0.0.1:{free_ports(1)[0]}") as nobody:
        nobody.generate("z").result()


def test_abort_cancel_and_deadline_each_stop_the_workers(tiny):
    before = tiny.total("tokens_generated")
    tiny.hold.touch()
    with Client(tiny.grpc_address) as client:
        many = client.generate(["a"] * 100, **ENDLESS)
        next(iter(many))
        client.abort(many.request_id)
        with pytest.raises(kvrelay.AbortedError):
            many.result()
        with client.generate("a", **ENDLESS) as stream:
            next(iter(stream))
        with pytest.raises(kvrelay.AbortedError):
            stream.result()
        with pytest.raises(kvrelay.DeadlineExceededError):
            client.generate("a", timeout=0.05, **ENDLESS).result()
        wait_until(lambda: not tiny.total("running"))
        tiny.hold.unlink()
        tiny.wait_until_idle()
    assert tiny.total("tokens_generated") - before < 4000


async def test_the_async_client(scripted, tiny):
    async with AsyncClient(scripted.grpc_address) as client:
        stream = client.chat(HELLO, temperature=0, max_tokens=2)
        assert [piece.text async for piece in stream] == ["a", "b"]
        assert (await stream.result()).choices[0].finish_reason == "length"
        assert (await client.select("z", ["b", "a"])).index == 1
    async with AsyncClient(tiny.grpc_address) as client:
        aborted, cancelled = (client.generate("a", **ENDLESS) for _ in range(2))
        await client.abort(aborted.request_id)
        cancelled.cancel()
        for stream in (aborted, cancelled):
            with pytest.raises(kvrelay.AbortedError):
                await stream.result()
        async with client.generate("a", **ENDLESS) as left:
            reading = asyncio.create_task(left.result())
            await asyncio.sleep(0)
        with pytest.raises(kvrelay.AbortedError):
            await reading
        with pytest.raises(TimeoutError):
            await client.generate("a", timeout=0.05, **ENDLESS).result()


def test_kvrelay_chat_keeps_the_conversation(scripted):
    command = [*KVRELAY, "chat", "--address", scripted.grpc_address, "--temperature", "0"]
    before = scripted.prompt_tokens()
    lines = b"hi\r\n\nmore\n/reset\nhi\n"
    assert subprocess.check_output([*command, "--max-tokens", "2"], input=lines) == b"ab\nab\nab\n"
    second = [*HELLO, {"role": "assistant", "content": "ab"}, {"role": "user", "content": "more"}]
    counts = [
        scripted.request("/tokenize", {"messages": m})[1]["count"] for m in (HELLO, second, HELLO)
    ]
    assert scripted.prompt_tokens() - before == sum(counts)
