"""Large requests that arrive together neither fill the gateway nor hold up small ones."""

import asyncio
import contextlib
import json
import random
import select
import socket
import time
from functools import partial
from queue import SimpleQueue

import grpc
import psutil
import pytest

from kvrelay_gateway.errors import ApiError
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.test_slow_readers import metric
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.templates import ADD

SMALL_CHAT = {"messages": [{"role": "user", "content": "hi"}], "tools": [ADD], "max_tokens": 0}


def begin(stack, client, path, data, length=None):
    """Sends a request, or the start of one, and leaves the answer unread."""
    raw = stack.enter_context(socket.create_connection(client.url[7:].split(":")))
    head = f"POST {path} HTTP/1.1\r\nHost: x\r\nContent-Length: {length or len(data)}\r\n\r\n"
    with contextlib.suppress(ConnectionError):
        raw.sendall(head.encode() + data)
    return raw


def answered(sockets):
    return select.select(sockets, [], [], 0)[0]


def large_chat(seed):
    """No part of it comes twice, or the gateway's cache of tokens would make it cheap."""
    lines = random.Random(seed).randbytes(3 * 70_000).hex("\n", 3)
    return json.dumps({"messages": [{"role": "user", "content": lines}]}).encode()


def test_a_small_chat_goes_ahead_of_many_large_ones(scripted):
    large = list(map(large_chat, range(40)))
    with contextlib.ExitStack() as stack:
        sockets = [begin(stack, scripted, "/tokenize", each) for each in large]
        wait_until(lambda: answered(sockets))
        for _ in range(3):
            assert scripted.request("/v1/chat/completions", SMALL_CHAT)[0] == 200
        assert len(answered(sockets)) < 16
    wait_until(lambda: not metric(scripted, "kvrelay_requests_open"))


def test_bodies_share_one_limit_that_leaves_room_for_smaller_ones(scripted):
    most, padded = 16 << 20, {"prompt": "z", "max_tokens": 0, "user": "u" * (15 << 20)}
    with contextlib.ExitStack() as stack:
        unfinished = b" " * (most - 1)
        sockets = [begin(stack, scripted, "/tokenize", unfinished, most) for _ in range(14)]
        wait_until(lambda: len(answered(sockets)) >= 14 - 9, timeout=20)
        assert {each.recv(12) for each in answered(sockets)} == {b"HTTP/1.1 429"}
        stub = InferenceStub(stack.enter_context(grpc.insecure_channel(scripted.grpc_address)))

        def is_full():
            """Bodies that grew together may have been refused together, so this adds another."""
            begin(stack, scripted, "/tokenize", unfinished, most)
            with pytest.raises(grpc.RpcError) as refused:
                next(stub.Generate(pb.GenerateRequest(prompt=padded["user"])))
            return "waiting to be tokenized" in refused.value.details()

        wait_until(is_full, timeout=20)
        assert scripted.request("/v1/completions", padded | {"user": "u" * 10**6})[0] == 200
    wait_until(lambda: scripted.request("/v1/completions", padded)[0] == 200)


async def test_grpc_receives_only_so_many_messages_at_once_and_shares_the_turns():
    from kvrelay_gateway.api.grpc.read_gate import ReadGate

    gate, reading, arrived = ReadGate(4, 8, seconds=600), [], asyncio.Event()

    async def receive(peer):
        reading.append(peer)
        await arrived.wait()
        return peer.encode()

    reads = asyncio.gather(*(gate.read(peer, partial(receive, peer)) for peer in "aaaaabcd"))
    for _ in range(20):
        await asyncio.sleep(0)
    assert reading == list("aabc")
    with pytest.raises(ApiError, match="8 calls are waiting to be read"):
        await gate.read("e", partial(receive, "e"))
    arrived.set()
    assert b"".join(await reads) == b"aaaaabcd"
    assert await gate.read("e", partial(receive, "e")) == b"e"


async def test_a_slow_grpc_message_keeps_its_turn_while_others_arrive(monkeypatch):
    from kvrelay_gateway.api.grpc.read_gate import ReadGate

    loop, gate, arrived = asyncio.get_running_loop(), ReadGate(2, 100, seconds=1), asyncio.Event()
    now = loop.time()
    monkeypatch.setattr(loop, "time", lambda: now)

    async def receive():
        nonlocal now
        now += 0.3

    slow = asyncio.gather(gate.read("slow", arrived.wait))
    await asyncio.gather(*(gate.read(str(peer), receive) for peer in range(20)))
    arrived.set()
    assert await slow == [True]


def test_a_grpc_call_is_not_blamed_for_the_time_that_it_waits_for_its_turn(scripted_model):
    never = SimpleQueue()
    with Fleet(scripted_model) as fleet:
        client = fleet.start(prefill=0, gateway_flags="--receive-seconds 0.5")
        with grpc.insecure_channel(client.grpc_address) as channel:
            generate = channel.stream_stream("/kvrelay.v1.Inference/Generate")
            started = time.monotonic()
            silent = [generate(iter(never.get, None)) for _ in range(16)]
            request = pb.GenerateRequest(prompt="z", options={"max_tokens": 1, "temperature": 0})
            assert [each.text for each in InferenceStub(channel).Generate(request)] == ["a"]
            assert time.monotonic() - started > 1  # It waited for longer than a call may take.
            assert {each.code().name for each in silent} == {"DEADLINE_EXCEEDED"}
    for _ in silent:
        never.put(None)


def test_grpc_callers_that_send_nothing_give_way_to_one_that_does(scripted):
    never, own = SimpleQueue(), [("grpc.use_local_subchannel_pool", 1)]
    with contextlib.ExitStack() as stack:
        *others, ours = (
            stack.enter_context(grpc.insecure_channel(scripted.grpc_address, own)) for _ in range(4)
        )
        silent = [
            channel.stream_stream("/kvrelay.v1.Inference/Generate")(iter(never.get, None))
            for channel in others * 4
        ]
        request = pb.GenerateRequest(prompt="z", options={"max_tokens": 1, "temperature": 0})
        assert [each.text for each in InferenceStub(ours).Generate(request)] == ["a"]
        [refused, *_] = wait_until(lambda: [each for each in silent if each.done()], timeout=20)
        assert refused.code().name == "RESOURCE_EXHAUSTED"
    for _ in silent:
        never.put(None)


def test_neither_a_template_nor_a_large_body_is_worked_on_in_the_event_loop(scripted_model):
    spin = "{% for _ in range(99999) %}{% for _ in range(99999) %}{% endfor %}{% endfor %}"
    template = "{% if messages[0].content == 'spin' %}" + spin + "{% endif %}"
    template += "{% for m in messages %}{{ m.content }}{% endfor %}"
    with Fleet(scripted_model) as fleet, contextlib.ExitStack() as stack:
        client = fleet.start(prefill=0, gateway_flags=f'--chat-template "{template}"')
        # A chat's time in the template grows with its messages. These take the threads for 0.5 MB.
        spinning = {"messages": [{"role": "user", "content": "spin"}] * 1000, "user": "u" * 500_000}
        chats = [*[spinning] * 3, {"messages": spinning["messages"][:1]}]
        sockets = [
            begin(stack, client, "/v1/chat/completions", json.dumps(chat).encode())
            for chat in chats
        ]
        wait_until(lambda: metric(client, "kvrelay_requests_open") == 4, timeout=20)
        # Whoever parsed one of these would refuse it at once.
        broken = json.dumps({"prompt": [122] * 100_000}).encode()[:-1]
        waiting = [begin(stack, client, "/v1/completions", broken) for _ in range(100)]
        wait_until(lambda: metric(client, "kvrelay_requests_open") >= 103, timeout=20)
        assert len(list(client.stream("z", max_tokens=20))) == 20
        assert not answered(sockets[:3] + waiting)
        sandboxes = psutil.Process(fleet["gateway"].process.pid).children()
    for sandbox in sandboxes:  # They would spin on until their limit.
        with contextlib.suppress(psutil.NoSuchProcess):
            sandbox.kill()
