"""Clients that read slowly, that stop reading, and that only ping."""

import contextlib
import http.client
import json
import re
import signal
import socket
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import urlsplit

import grpc
import pytest

from kvrelay_cli.http_client import call, trusting
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1 import kserve_pb2
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.gateway.test_access import issue
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet

PATIENCE = 2
# No token is computed, and each choice repeats its prompt in about 15 kB of JSON.
ECHO = {"n": 8, "max_tokens": 0, "echo": True, "return_token_ids": True}
PROMPT = "z" * 3000


@pytest.fixture(scope="module")
def workers(scripted_model):
    with Fleet(scripted_model) as fleet:
        fleet.start(prefill=0, gateway_flags=f"--slow-client-seconds {PATIENCE} --max-requests 3")
        yield fleet


def metric(client, name):
    with call(f"{client.url}/metrics") as response:
        return float(re.search(rf"(?m)^{re.escape(name)} (.+)", response.read().decode())[1])


def dropped(client):
    return metric(client, 'kvrelay_aborts_total{reason="slow_client"}')


def ask_http(client, prompts, **fields):
    address, tls = urlsplit(client.url), client.access.get("tls")
    reader = socket.socket()
    reader.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
    reader.connect((address.hostname, address.port))
    connection = http.client.HTTPConnection(address.netloc)
    connection.sock = tls.wrap_socket(reader, server_hostname=address.hostname) if tls else reader
    body = json.dumps(ECHO | {"prompt": [PROMPT] * prompts} | fields)
    connection.request("POST", "/v1/completions", body, {"Connection": "close"})
    return connection.getresponse()


def ask_grpc(channel, prompts):
    request = pb.GenerateRequest(prompts={"texts": [PROMPT] * prompts}, options=ECHO)
    responses = InferenceStub(channel).Generate(request)
    responses.initial_metadata()
    return responses


@pytest.mark.thorough
def test_steady_readers_get_it_all_and_a_drain_waits_for_them(workers, tmp_path):
    files = issue(tmp_path / "tls", "127.0.0.1")
    flags = f"--slow-client-seconds {PATIENCE} --drain-seconds 200"
    secured = f"{flags} --tls-cert {files.cert} --tls-key {files.key}"
    plain, tail = (workers.add_gateway(name, flags) for name in ("plain", "tail"))
    secure = workers.add_gateway("secure", secured, tls=trusting(files.ca, ""))
    hurry = threading.Event()

    def read_steadily(pieces):
        """At about 100 kB/s, which frees too little of the kernel's buffer for another write."""
        return [piece for piece in pieces if hurry.wait(0.05) or True]

    def read_http(response):
        return b"".join(read_steadily(iter(lambda: response.read(5000), b"")))

    def relay(listener):
        """A slow network, behind which a gRPC client reads at once whatever arrives."""
        with listener.accept()[0] as near, socket.socket() as far, contextlib.suppress(OSError):
            far.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 16 << 10)
            far.connect(("127.0.0.1", int(plain.grpc_address.split(":")[1])))
            threads.submit(
                lambda: [far.sendall(data) for data in iter(lambda: near.recv(5000), b"")]
            )
            read_steadily(map(near.sendall, iter(lambda: far.recv(5000), b"")))

    # With this window, it is the kernel's buffer that holds the gateway back.
    wide = [("grpc.http2.lookahead_bytes", 1 << 24)]
    with (
        ThreadPoolExecutor(10) as threads,
        socket.create_server(("127.0.0.1", 0)) as listener,
        grpc.insecure_channel(f"127.0.0.1:{listener.getsockname()[1]}", wide) as relayed,
        grpc.insecure_channel(plain.grpc_address) as channel,
    ):
        threads.submit(relay, listener)
        try:
            wholes = [threads.submit(read_http, ask_http(each, 64)) for each in (plain, secure)]
            stream = threads.submit(read_http, ask_http(plain, 64, stream=True))
            messages = threads.submit(read_steadily, ask_grpc(channel, 160))
            distant = threads.submit(list, ask_grpc(relayed, 160))
            # All of this one fits the kernel's buffer, so its request ends at once.
            short = threads.submit(read_http, ask_http(tail, 32))
            gateways = [workers[name] for name in ("plain", "secure", "tail")]
            for gateway in gateways:
                gateway.signal(signal.SIGTERM)
            time.sleep(2.5 * PATIENCE)  # How long the readers stay slow.
            assert [gateway.process.exitcode for gateway in gateways] == [None] * 3
        finally:
            hurry.set()
        choices = [len(json.loads(each.result())["choices"]) for each in (*wholes, short)]
        assert choices == [64 * 8, 64 * 8, 32 * 8]
        assert stream.result().count(b"data: {") == 64 * 8
        assert stream.result().endswith(b"data: [DONE]\n\n")
        for each in (messages, distant):
            assert [message.text for message in each.result()] == [PROMPT] * 160 * 8
    assert [gateway.exit_code() for gateway in gateways] == [0] * 3


def test_callers_that_stopped_reading_are_dropped_and_hold_no_place(workers):
    client, before = workers.client, dropped(workers.client)
    request = kserve_pb2.KserveInferRequest()
    for name, text in {"text_input": PROMPT, "sampling_parameters": '{"n": 8}'}.items():
        tensor = request.inputs.add(name=name, datatype="BYTES", shape=[1])
        tensor.contents.bytes_contents.append(text.encode())
    request.id = "a" * 10_000  # Each token's response repeats it.
    request.inputs.add(name="stream", datatype="BOOL", shape=[1]).contents.bool_contents.append(1)
    # Without this option, the client's window grows to hold it all.
    with grpc.insecure_channel(client.grpc_address, [("grpc.http2.bdp_probe", 0)]) as channel:
        infer = channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")
        calls = [infer(iter([request.SerializeToString()])), ask_grpc(channel, 8)]
        response = ask_http(client, 64)
        wait_until(lambda: dropped(client) == before + 3, timeout=30)
        assert metric(client, "kvrelay_requests_open") == 0
        assert len(list(ask_grpc(channel, 1))) == 8
        for unread in calls:
            with pytest.raises(grpc.RpcError, match="the client read nothing for 2 s"):
                list(unread)
        with pytest.raises(ConnectionResetError):
            response.read()


def test_callers_that_may_still_be_reading_their_buffers_hold_no_place_up_to_a_bound(workers):
    client = workers.add_gateway("single", "--slow-client-seconds 1 --max-requests 1")
    options = [("grpc.use_local_subchannel_pool", 1)]
    with grpc.insecure_channel(client.grpc_address, options) as channel:
        unread = [ask_grpc(channel, 160)]

        def another_is_admitted():
            unread[1:] = [ask_grpc(channel, 160)]
            return "x-request-id" in dict(unread[1].initial_metadata())

        wait_until(another_is_admitted, timeout=30)
        assert (metric(client, "kvrelay_requests_open"), dropped(client)) == (2, 0)
        with pytest.raises(grpc.RpcError, match="at capacity"):
            list(ask_grpc(channel, 1))


@pytest.mark.thorough
def test_a_connection_with_too_many_unread_calls_gets_no_more(workers):
    client = workers.add_gateway("crowded", "--slow-client-seconds 0.5")
    request = pb.GenerateRequest(prompts={"texts": [PROMPT] * 2}, options=ECHO)
    options = [("grpc.http2.bdp_probe", 0), ("grpc.use_local_subchannel_pool", 1)]
    with contextlib.ExitStack() as stack:
        crowded, other = (
            stack.enter_context(grpc.insecure_channel(client.grpc_address, options)) for _ in "ab"
        )
        unread = []
        while not unread or unread[-1].running():
            assert len(unread) < 2000
            unread += [InferenceStub(crowded).Generate(request) for _ in range(200)]
            unread[-1].initial_metadata()
            wait_until(lambda: not metric(client, "kvrelay_requests_open"))
        assert "has left calls unread" in unread[-1].details()
        assert len(list(ask_grpc(other, 1))) == 8
        for each in unread:
            each.cancel()
        wait_until(lambda: ask_grpc(crowded, 1).initial_metadata())


def test_a_grpc_client_that_pings_stays_connected(workers):
    address = workers.client.grpc_address.split(":")

    def frame(kind, flags=0, payload=b""):
        return len(payload).to_bytes(3) + bytes([kind, flags]) + bytes(4) + payload

    settings, ping, goaway, ack = 4, 6, 7, 1
    with socket.create_connection(address) as raw, raw.makefile("rb") as frames:
        raw.sendall(b"PRI * HTTP/2.0\r\n\r\nSM\r\n\r\n" + frame(settings) + frame(settings, ack))
        for _ in range(8):
            time.sleep(0.15)  # The client's keepalive period.
            raw.sendall(frame(ping, 0, bytes(8)))
            while (head := frames.read(9))[3:5] != bytes([ping, ack]):
                assert head[3] != goaway
                frames.read(int.from_bytes(head[:3]))
            frames.read(8)
