import json
import socket
from urllib.error import HTTPError
from urllib.parse import urlsplit

import grpc
import pytest

from kvrelay_cli.http_client import call
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import wait_until
from tests.support.streams import PROMPT, calm, in_background


@pytest.mark.parametrize(
    ("flags", "named"),
    [
        ({"decode_flags": "--max-num-seqs 1 --max-waiting 1"}, "--max-waiting"),
        (
            {"gateway_flags": "--max-requests 2"},
            "--max-requests",
        ),
    ],
)
def test_a_full_queue_refuses_with_a_hint_and_stays_ready(fleet, flags, named):
    client = fleet.start(**flags)
    fleet["decode0"].switch("frozen").touch()
    accepted = [in_background(calm, client, n=1, max_tokens=9, min_tokens=9) for _ in range(2)]
    wait_until(lambda: client.total("running", "decode") + client.total("waiting", "decode") == 2)

    with pytest.raises(HTTPError) as over_http:
        call(f"{client.url}/v1/completions", {"prompt": "a", "stream": True})
    with (
        grpc.insecure_channel(client.grpc_address) as channel,
        pytest.raises(grpc.RpcError) as over_grpc,
    ):
        next(InferenceStub(channel).Generate(pb.GenerateRequest(prompt="a")))
    assert client.is_ready()
    fleet["decode0"].switch("frozen").unlink()

    assert (over_http.value.code, over_http.value.headers["Retry-After"]) == (429, "1")
    assert over_grpc.value.code() == grpc.StatusCode.RESOURCE_EXHAUSTED
    assert named in over_grpc.value.details()
    assert ("grpc-retry-pushback-ms", "1000") in over_grpc.value.trailing_metadata()
    assert accepted[0].result() == accepted[1].result()


@pytest.mark.thorough
def test_prompts_that_fill_the_pool_exactly_all_finish_unchanged(fleet):
    client = fleet.start(decode_flags="--kv-tokens 256")
    options = {"n": 1, "max_tokens": 100, "min_tokens": 100}
    prompts = [[first] * 32 for first in range(8)]
    expected = [calm(client, prompt, **options) for prompt in prompts]
    streams = [in_background(calm, client, prompt, **options) for prompt in prompts]
    assert [stream.result() for stream in streams] == expected
    assert client.prompt_tokens() > 2 * 256, "nothing was preempted"
    assert "resuming" not in fleet["gateway"].output(), "an attempt failed or timed out"
    client.wait_until_idle()


def test_silent_streams_get_keep_alives(fleet):
    client = fleet.start(gateway_flags="--stream-keepalive-seconds 0.5")
    fleet["prefill0"].switch("frozen").touch()
    with call(f"{client.url}/v1/completions", {"prompt": "a", "stream": True}) as response:
        assert response.readline() == b": keep-alive\n"
    with grpc.insecure_channel(client.grpc_address) as channel:
        first = next(InferenceStub(channel).Generate(pb.GenerateRequest(prompt="a")))
    assert [field.name for field, _ in first.ListFields()] == ["request_id"]
    wait_until(lambda: client.total("running") == 0)  # Both clients have left.


BULKY = {"n": 64, "max_tokens": 1000, "ignore_eos": True, "logprobs": 20}


def unread_http(client):
    reader = socket.socket()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 4096)
    reader.connect(("127.0.0.1", urlsplit(client.url).port))
    body = json.dumps({"prompt": "a", "stream": True} | BULKY)
    head = f"POST /v1/completions HTTP/1.1\r\nHost: test\r\nContent-Length: {len(body)}\r\n\r\n"
    reader.sendall((head + body).encode())
    return reader


def unread_grpc(client):
    options = [("grpc.http2.bdp_probe", 0)]  # Or the client's window grows to hold it all.
    channel = grpc.insecure_channel(client.grpc_address, options)
    return InferenceStub(channel).Generate(pb.GenerateRequest(prompt="a", options=BULKY))


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("unread", [unread_http, unread_grpc])
def test_a_client_that_stops_reading_is_dropped_and_delays_no_one(fleet, unread):
    client = fleet.start(decode_flags="--kv-tokens 70000", gateway_flags="--slow-client-seconds 1")
    _still_open = unread(client)
    wait_until(lambda: client.total("running", "decode"))
    assert len(client.choice(PROMPT, max_tokens=9, ignore_eos=True)["token_ids"]) == 9
    client.wait_until_idle()
    assert client.total("tokens_generated") < 64 * 1000
