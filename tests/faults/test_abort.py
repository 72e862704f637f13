import signal
import uuid

import grpc
import pytest

from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support.cluster import wait_until
from tests.support.streams import PROMPT

ENDLESS = {"max_tokens": 1500, "ignore_eos": True, "n": 2}


def stub_of(client):
    return InferenceStub(grpc.insecure_channel(client.grpc_address))


def generate(client, prompt=PROMPT, timeout=None, **fields):
    request = pb.GenerateRequest(prompt_token_ids={"ids": prompt}, options=ENDLESS, **fields)
    return stub_of(client).Generate(request, timeout=timeout)


def abort(client, request_id):
    stub_of(client).Abort(pb.AbortRequest(request_id=request_id))


def status_of(call):
    with pytest.raises(grpc.RpcError) as ended:
        list(call)
    return ended.value.code().name


@pytest.mark.parametrize("how", ["cancel", "abort elsewhere"])
def test_a_request_ends_everywhere_in_each_phase(fleet, how):
    client = fleet.start(prefill_flags="--chunk-tokens 1", decode_flags="--max-num-seqs 2")
    other_gateway = fleet.add_gateway("other")

    def end(call):
        if how == "cancel":
            call.cancel()
        else:
            abort(other_gateway, dict(call.initial_metadata())["x-request-id"])
        assert status_of(call) == "CANCELLED"

    fleet["prefill0"].switch("stuck_prompt").touch()  # So only its end can leave the pools idle.
    in_prefill = generate(client, PROMPT * 14)
    wait_until(lambda: client.total("kv_bytes_received"))
    wait_until(lambda: not fleet["prefill0"].switch("stuck_prompt").exists())
    fleet["prefill0"].switch("stuck_prompt").touch()
    in_the_last_seat = generate(client, PROMPT[::-1] * 2)
    wait_until(lambda: not fleet["prefill0"].switch("stuck_prompt").exists())
    for role, prompt in (("prefill", PROMPT[1:] * 14), ("decode", [1])):
        queued = generate(client, prompt)
        wait_until(lambda role=role: client.total("waiting", role))
        end(queued)
        wait_until(lambda: not client.total("waiting"))
    end(in_the_last_seat)
    end(in_prefill)
    client.wait_until_idle()

    fleet["decode0"].switch("late").touch()
    in_transfer = generate(client)
    next(in_transfer)
    end(in_transfer)
    client.wait_until_idle()

    client.hold.touch()
    decoding = generate(client)
    wait_until(lambda: client.total("tokens_generated", "decode"))
    end(decoding)
    wait_until(lambda: not client.total("running"))
    client.hold.unlink()
    client.wait_until_idle()
    assert client.total("tokens_generated") < 1500


def test_abort_is_idempotent_may_overtake_its_request_and_needs_an_unguessable_id(fleet):
    client = fleet.start()
    other_gateway, request_id = fleet.add_gateway("other"), str(uuid.uuid4())
    bystander = generate(client)
    for _ in range(2):
        abort(other_gateway, request_id.upper())
    for gateway in (client, other_gateway):
        assert status_of(generate(gateway, request_id=request_id)) == "CANCELLED"
    assert status_of(generate(client, request_id="request-1")) == "INVALID_ARGUMENT"
    taken = dict(bystander.initial_metadata())["x-request-id"]
    assert status_of(generate(client, request_id=taken)) == "INVALID_ARGUMENT"
    assert next(bystander).request_id == taken
    assert bystander.is_active()


def test_an_http_stream_is_aborted_by_its_id(fleet):
    client = fleet.start()
    events = client.stream(PROMPT, **ENDLESS)
    abort(client, next(events)["id"])
    assert list(events)[-1]["error"]["code"] == "aborted"
    client.wait_until_idle()


def test_a_request_that_waits_for_a_worker_is_aborted_through_another_gateway(fleet):
    client = fleet.start(gateway_flags="--resume-wait-seconds 600")
    other_gateway = fleet.add_gateway("other")
    call = generate(client)
    request_id = next(call).request_id
    fleet["decode0"].signal(signal.SIGKILL)
    wait_until(lambda: not client.is_ready())
    abort(other_gateway, request_id)
    assert status_of(call) == "CANCELLED"


def test_a_deadline_ends_the_request(fleet):
    client = fleet.start()
    assert status_of(generate(client, timeout=0.5)) == "DEADLINE_EXCEEDED"
    client.wait_until_idle()
    assert client.total("tokens_generated") < 3000


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("number", [signal.SIGKILL, signal.SIGSTOP])
def test_a_dead_gateway_takes_its_requests_with_it_and_leaves_the_others(fleet, number):
    client = fleet.start()
    doomed = fleet.add_gateway("doomed")
    events = doomed.stream(PROMPT, max_tokens=4000, ignore_eos=True)
    next(events)
    fleet["doomed"].signal(number)
    assert len(client.choice(PROMPT, max_tokens=9, ignore_eos=True)["token_ids"]) == 9
    client.wait_until_idle()
    assert client.total("tokens_generated") < 4000
