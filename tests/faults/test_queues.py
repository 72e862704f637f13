"""Where requests wait, in what order, and that none keeps the others out."""

import json
import re
import signal
from pathlib import Path

import grpc
import pytest
from click.testing import CliRunner

from kvrelay_cli.doctor.cluster import _queue
from kvrelay_cli.main import main
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub
from tests.support import models
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.streams import PROMPT, calm, in_background

ENDLESS = {"max_tokens": 3700, "ignore_eos": True}


def test_prompts_that_wait_for_prefill_hold_no_room_on_decode_and_every_signal_names_prefill(fleet):
    client = fleet.start()
    (frozen := fleet["prefill0"].switch("frozen")).touch()
    asked = {"max_tokens": 2, "ignore_eos": True, "return_timing": True}
    answers = [in_background(client.complete, [0] * 1000, **asked)]
    fleet.busy("prefill")
    answers += [in_background(client.complete, [n] * 1000, **asked) for n in range(1, 12)]
    wait_until(lambda: client.total("running") + client.total("waiting") == 12 + 1)
    prefill, decode = fleet.status("prefill0"), fleet.status("decode0")
    assert (prefill["waiting"], prefill["queued_tokens"]) == (11, 12_000)
    assert (decode["running"], decode["waiting"], decode["kv_blocks_held"]) == (1, 0, 63)

    finding = _queue(prefill | {"prompt_tokens_per_second": 100})
    assert finding[:2] == ("FAIL", "queue")
    assert finding[2:] == (
        "prefill0 has 12,000 prompt tokens to compute, which takes 120 s",
        "add prefill workers",
    )
    status = CliRunner().invoke(main, ["status", "--url", client.url]).output
    assert re.search(r"prefill0 .* 11 +12000 ", status)

    frozen.unlink()
    last = max((answer.result()["timing"] for answer in answers), key=lambda each: each["ttft_ms"])
    assert max(last["stages"], key=lambda stage: stage["ms"])["name"] == "queue"
    client.wait_until_idle()


def test_nor_do_those_that_share_a_system_prompt(fleet):
    client = fleet.start()
    (frozen := fleet["prefill0"].switch("frozen")).touch()
    prompts = [[0] * 300 + [n] * 100 for n in range(12)]
    answers = [in_background(client.complete, prompts.pop(), max_tokens=2)]
    fleet.busy("prefill")
    answers += [in_background(client.complete, prompt, max_tokens=2) for prompt in prompts]
    wait_until(lambda: [worker["waiting"] for worker in client.workers()] == [10, 1])
    frozen.unlink()
    assert all(answer.result() for answer in answers)


def test_a_backlog_goes_back_to_prefill_once_decode_has_room_again(fleet):
    flags = "--max-num-seqs 16 --kv-tokens 30000"
    client = fleet.start(prefill_flags=flags, decode_flags=flags)
    client.hold.touch()
    holders = [client.stream([n], **ENDLESS) for n in range(16)]
    for holder in holders:
        next(holder)
    answers = [in_background(client.complete, [n] * 1000, max_tokens=2) for n in range(12)]
    wait_until(lambda: client.total("waiting", "decode") == 12)
    (frozen := fleet["prefill0"].switch("frozen")).touch()
    for holder in holders:
        holder.close()
    client.hold.unlink()
    wait_until(lambda: client.total("waiting", "prefill") == 7)
    assert (client.total("running", "decode"), client.total("waiting", "decode")) == (5, 0)
    frozen.unlink()
    assert all(answer.result() for answer in answers)


def test_a_stream_with_no_max_tokens_resumes_on_a_smaller_worker(fleet):
    client = fleet.start(decode_flags="--kv-tokens 320")
    client.hold.touch()
    first = next(stream := client.stream([1] * 20, ignore_eos=True))
    fleet["decode0"].signal(signal.SIGKILL)
    fleet["decode0"].exit_code()
    fleet.add_worker("decode0", "--kv-tokens 304", port=fleet.addresses["decode0"].split(":")[1])
    client.hold.unlink()
    pieces = [event["choices"][0] for event in (first, *stream)]
    assert sum(len(piece["token_ids"]) for piece in pieces) == 304 - 20
    assert pieces[-1]["finish_reason"] == "length"


def test_requests_that_wait_for_decode_do_not_queue_on_prefill(fleet):
    client = fleet.start(decode_flags="--max-num-seqs 1")
    client.hold.touch()
    next(holder := client.stream(PROMPT, **ENDLESS))
    answers = [in_background(client.complete, [n] * 1000, max_tokens=2) for n in range(6)]
    wait_until(lambda: client.total("waiting", "decode") == 6)
    wait_until(lambda: client.total("queued_tokens", "prefill") == 0)
    holder.close()
    client.hold.unlink()
    assert all(answer.result() for answer in answers)


def test_a_request_with_as_many_choices_as_seats_neither_waits_for_all_nor_keeps_them(fleet):
    client = fleet.start(decode_flags="--max-num-seqs 8 --kv-tokens 16384")
    alone = calm(client, n=8, max_tokens=20, min_tokens=20)
    next(long := client.stream(PROMPT, **ENDLESS))
    assert calm(client, n=8, max_tokens=20, min_tokens=20) == alone
    assert fleet.status("decode0")["running"] == 1
    long.close()

    next(wide := client.stream(PROMPT, n=8, **ENDLESS | {"max_tokens": 1900}))
    assert len(client.choice([1], max_tokens=2, ignore_eos=True)["token_ids"]) == 2
    assert fleet.status("decode0")["running"] == 1
    wide.close()


@pytest.mark.thorough
def test_with_no_max_tokens_each_choice_may_run_to_the_end_of_the_context(fleet):
    client = fleet.start(decode_flags="--kv-tokens 1184 --max-model-len 1100")
    [choice] = client.complete([5] * 20, ignore_eos=True)["choices"]
    assert (len(choice["token_ids"]), choice["finish_reason"]) == (1080, "length")

    prompt, asked = [7] * 1000, {"ignore_eos": True, "temperature": 1, "seed": 1}
    together = client.complete(prompt, n=4, **asked)["choices"]  # They outgrow the pool.
    assert [len(choice["token_ids"]) for choice in together] == [100] * 4
    assert together[0]["token_ids"] == client.choice(prompt, **asked)["token_ids"]
    client.wait_until_idle()


def test_a_gateway_with_a_slow_clock_does_not_go_first(fleet):
    fleet.start_with("slow_clock", "slow")
    client = fleet.start(prefill=0, decode_flags="--max-num-seqs 1")
    slow = fleet.add_gateway("slow")
    next(holder := client.stream(PROMPT, **ENDLESS))
    earlier = in_background(client.complete, [1], max_tokens=2)
    wait_until(lambda: client.total("waiting") == 1)
    later = slow.stream([2], **ENDLESS)
    begun = in_background(next, later)
    wait_until(lambda: client.total("waiting") == 2)
    holder.close()
    begun.result()
    earlier.result()
    assert client.total("running") == 1, "the earlier one had to wait for the later one's end"
    later.close()


def test_a_burst_of_long_prompts_neither_pauses_a_stream_nor_loses_the_worker(tmp_path):
    """Taking in the whole burst lasts longer than a worker may be silent."""
    model = models.random_model(max_position_embeddings=32_768).bfloat16()
    with Fleet(models.save(model, tmp_path)) as fleet:
        client, worker = fleet.start(prefill=0, decode_flags="--kv-tokens 65536"), fleet["decode0"]
        client.complete(prefix := [1] * 5000, max_tokens=1)
        next(stream := client.stream(PROMPT, max_tokens=30_000, ignore_eos=True))
        worker.switch("slow_intake").touch()
        burst = in_background(client.complete, [[*prefix, n] for n in range(64)], max_tokens=2)
        taken_in = set()  # How far the worker was into the burst, at each of the stream's tokens.
        while not burst.done():
            assert "error" not in next(stream)
            taken_in.add(worker.output().count("took in a prompt"))
        assert len(taken_in & set(range(1, 64))) > 8
        assert "lost decode0" not in fleet["gateway"].output()
        assert len(burst.result()["choices"]) == 64
        stream.close()


def alive(service, *names):
    (counted := service.switch("objects")).unlink(missing_ok=True)
    service.signal(signal.SIGUSR1)
    wait_until(counted.exists)
    counts = json.loads(Path(counted).read_text())
    return {name: counts[name] for name in names if name in counts}


def test_cancels_raise_no_alarm_and_a_requests_memory_goes_when_it_ends(fleet):
    """The collector of cycles is off, so only what is freed at once is freed at all."""
    fleet.start_with("counts_objects", "gateway", "prefill0", "decode0")
    client = fleet.start(prefill_flags="--chunk-tokens 64")
    stub = InferenceStub(grpc.insecure_channel(client.grpc_address))

    def cancel_in_a_transfer(number):
        """Prefill hears of it first, and reuses the blocks before decode's read lands."""
        fleet["decode0"].switch("late").touch()
        request = pb.GenerateRequest(prompt_token_ids={"ids": [number] * 100}, options=ENDLESS)
        next(call := stub.Generate(request))
        wait_until(lambda: not fleet["decode0"].switch("late").exists())
        fleet["decode0"].switch("deaf").touch()
        call.cancel()
        wait_until(lambda: not fleet.status("prefill0")["kv_blocks_held"])
        client.complete([number + 1] * 4090, max_tokens=1)
        fleet["decode0"].switch("arrive").touch()
        wait_until(lambda: not fleet.status("decode0")["running"])
        fleet["decode0"].switch("deaf").unlink()

    cancel_in_a_transfer(1)
    for number in range(6):
        events = client.stream([number] * 300, **ENDLESS)
        for _ in range(number):
            next(events)
        events.close()
        client.complete([number] * 300, max_tokens=3, n=2, stop="a")
        assert (
            client.request("/v1/completions", {"prompt": [1] * 300, "max_tokens": 4000})[0] == 400
        )
    client.complete([1], max_tokens=2)
    client.wait_until_idle()

    for name in ("prefill0", "decode0"):
        assert "WARNING" not in fleet[name].output()
        assert alive(fleet[name], "Attempt", "EngineRequest", "PromptBlocks") == {}, name
    wait_until(
        lambda: not alive(fleet["gateway"], "Answer", "Lifecycle", "TokenizedPrompt"), timeout=10
    )


def test_a_bug_in_handling_a_workers_events_drops_its_link_and_not_the_gateway(fleet):
    fleet.start_with("may_have_bugs", "gateway")
    client, gateway = fleet.start(), fleet["gateway"]
    expected = calm(client)

    gateway.switch("bug_in_a_token").touch()
    status, body = client.request("/v1/completions", {"prompt": PROMPT})
    assert (status, "ZeroDivisionError" in body["error"]["message"]) == (500, True)
    assert calm(client) == expected

    gateway.switch("bug_in_the_index").touch()
    dropped = gateway.output().count("dropping the link")
    stream = in_background(calm, client, cache_salt="cold")
    wait_until(lambda: gateway.output().count("dropping the link") > dropped)
    gateway.switch("bug_in_the_index").unlink()
    assert stream.result() == expected
