import contextlib
import json
import queue
import shutil
import subprocess

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection_pb2, reflection_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)

from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import wait_until

FULL = dict.fromkeys(("role", "content", "name", "tool_call_id", "reasoning"), "a")


@pytest.fixture
def channel(scripted):
    with grpc.insecure_channel(scripted.grpc_address) as opened:
        yield opened


@pytest.fixture
def generate(channel):
    return lambda **fields: InferenceStub(channel).Generate(pb.GenerateRequest(**fields))


def test_grpc_and_http_give_the_same_answer(scripted, generate):
    options = {"max_tokens": 6, "temperature": 20, "seed": -7, "n": 2, "logprobs": 1, "top_k": 50}
    options |= {
        "logit_bias": {65: 9},
        "stop": ["~~"],
        "stop_token_ids": [3],
        "return_token_ids": True,
    }
    responses = list(generate(prompt="xyz", options=options))
    body = scripted.complete("xyz", **options)
    for choice in body["choices"]:
        own = [response for response in responses if response.index == choice["index"]]
        assert [response.token_id for response in own] == choice["token_ids"]
        assert [response.logprob for response in own] == choice["logprobs"]["token_logprobs"]
        assert "".join(response.text for response in own) == choice["text"]
    assert responses[0].prompt_token_ids == list(b"xyz")
    assert [response.HasField("usage") for response in responses].index(True) == len(responses) - 1
    assert responses[-1].usage.completion_tokens == body["usage"]["completion_tokens"]


@pytest.mark.parametrize(
    ("fields", "options", "text", "reason"),
    [
        ({"prompt_token_ids": {"ids": [122]}}, {"max_tokens": 2}, "ab", pb.FINISH_REASON_LENGTH),
        ({"prompt": "z"}, {"max_tokens": 0}, "", pb.FINISH_REASON_LENGTH),
        ({"prompt": ","}, {}, "-.", pb.FINISH_REASON_STOP_TOKEN),
        (
            {"chat": {"messages": [{"role": "user"}]}},
            {"stop": ["d"]},
            "abc",
            pb.FINISH_REASON_STOP_STRING,
        ),
    ],
)
def test_each_input_and_finish_reason(generate, fields, options, text, reason):
    responses = list(generate(**fields, options={"temperature": 0} | options))
    assert ("".join(r.text for r in responses), responses[-1].finish_reason) == (text, reason)


@pytest.mark.parametrize(
    ("fields", "code", "message"),
    [
        ({}, "INVALID_ARGUMENT", "input is required"),
        ({"prompt": "z", "options": {"top_p": float("nan")}}, "INVALID_ARGUMENT", "top_p is nan"),
        ({"prompt": "z", "model": "other"}, "NOT_FOUND", "'other'"),
        ({"chat": {"messages": [FULL] * 19_000}}, "INVALID_ARGUMENT", "than the limit of 100000"),
        (
            {"chat": {"messages": [{}] * 100_001}},
            "INVALID_ARGUMENT",
            "messages has more entries than the limit of 20000",
        ),
        ({"prompt_token_ids": {"ids": [200] * 1_100_001}}, "INVALID_ARGUMENT", "length 1100001"),
        ({"prompt": "z" * 300_000, "options": {"top_p": 1}}, "INVALID_ARGUMENT", "of 300000"),
        (
            {"chat": {"tools": [{"name": "f", "parameters": "{"}]}},
            "INVALID_ARGUMENT",
            "tools has 'f', whose parameters is not JSON",
        ),
    ],
)
def test_refusals(generate, fields, code, message):
    with pytest.raises(grpc.RpcError) as refused:
        next(generate(**fields))
    assert refused.value.code().name == code
    assert message in refused.value.details()


def test_health_and_reflection(channel):
    for service in ("", "kvrelay.v1.Inference"):
        check = health_pb2_grpc.HealthStub(channel).Check(
            health_pb2.HealthCheckRequest(service=service)
        )
        assert check.status == health_pb2.HealthCheckResponse.SERVING
    reflected = ProtoReflectionDescriptorDatabase(channel)
    assert "kvrelay.v1.Inference" in reflected.get_services()
    assert reflected.FindFileContainingSymbol("kvrelay.v1.Inference").service[0].name == "Inference"


def test_health_is_watched_and_knows_no_other_service(channel):
    stub = health_pb2_grpc.HealthStub(channel)
    watch = stub.Watch(health_pb2.HealthCheckRequest())
    assert next(watch).status == health_pb2.HealthCheckResponse.SERVING
    watch.cancel()
    with pytest.raises(grpc.RpcError) as refused:
        stub.Check(health_pb2.HealthCheckRequest(service="other"))
    assert refused.value.code().name == "NOT_FOUND"


@pytest.mark.parametrize(
    "method",
    [
        "/grpc.health.v1.Health/Check",
        "/grpc.health.v1.Health/Watch",
        "/grpc.reflection.v1alpha.ServerReflection/ServerReflectionInfo",
    ],
)
def test_a_call_that_needs_no_key_must_be_small(channel, method):
    request = health_pb2.HealthCheckRequest(service="a" * 5000).SerializeToString()
    with pytest.raises(grpc.RpcError, match="a size of 5003, above the limit of 4096"):
        next(channel.unary_stream(method)(request, timeout=30))


@pytest.fixture
def stack():
    with contextlib.ExitStack() as stack:
        yield stack


@pytest.fixture
def connect(scripted, stack):
    """Each channel has a connection of its own."""
    options = [("grpc.use_local_subchannel_pool", 1)]
    return lambda: stack.enter_context(grpc.insecure_channel(scripted.grpc_address, options))


def test_health_watches_are_bounded_but_each_connection_gets_one(connect):
    def watch(channel):
        call = health_pb2_grpc.HealthStub(channel).Watch(health_pb2.HealthCheckRequest())
        assert next(call).status == health_pb2.HealthCheckResponse.SERVING
        return call

    greedy = connect()
    calls = [watch(greedy) for _ in range(1 + 1024)]
    with pytest.raises(grpc.RpcError, match="calls with no key are open"):
        watch(greedy)
    watch(connect())
    calls.pop().cancel()

    def has_room():
        with contextlib.suppress(grpc.RpcError):
            return watch(greedy)

    wait_until(has_room)


@pytest.mark.parametrize("connections", [1, 9])
def test_silent_reflection_streams_are_bounded_and_shut_no_one_out(connect, stack, connections):
    def ask_and_stay(channel):
        requests = queue.Queue()
        stack.callback(requests.put, None)
        stub = reflection_pb2_grpc.ServerReflectionStub(channel)
        call = stub.ServerReflectionInfo(iter(requests.get, None), timeout=60)
        for _ in range(2):
            requests.put(reflection_pb2.ServerReflectionRequest(list_services=""))
            assert len(next(call).list_services_response.service) == 3
        return call

    channels = [connect() for _ in range(connections)]
    calls = [ask_and_stay(channels[n % connections]) for n in range(9)]
    wait_until(lambda: any(call.done() for call in calls))
    assert {call.code().name for call in calls if call.done()} == {"RESOURCE_EXHAUSTED"}
    assert not calls[-1].done()


def test_text_that_is_not_utf8_is_refused(channel):
    request = pb.GenerateRequest(prompt="zz").SerializeToString().replace(b"zz", b"\xed\xa0")
    with pytest.raises(grpc.RpcError, match="not UTF-8") as refused:
        next(channel.unary_stream("/kvrelay.v1.Inference/Generate")(request))
    assert refused.value.code().name == "INVALID_ARGUMENT"


@pytest.mark.skipif(not shutil.which("grpcurl"), reason="grpcurl is not installed")
def test_grpcurl_by_reflection(scripted):
    def grpcurl(method, **request):
        command = ["grpcurl", "-plaintext", "-d", json.dumps(request), scripted.grpc_address]
        output = subprocess.check_output([*command, f"kvrelay.v1.Inference/{method}"], text=True)
        return json.loads("[" + output.replace("}\n{", "},{") + "]")

    responses = grpcurl("Generate", prompt="z", options={"max_tokens": 2, "temperature": 0})
    assert [response["text"] for response in responses] == ["a", "b"]
    assert grpcurl("Select", prompt="z", candidates=["b", "ab", "ac"])[0]["text"] == "ab"
