"""The loads and the HTTP client, against the ways in which servers differ."""

import asyncio

import pytest

from kvrelay.runtime.tasks import first_of, until
from kvrelay_cli.bench.connect import connect
from kvrelay_cli.bench.load import run_closed_loop, run_open_loop
from kvrelay_cli.bench.results import Run, Target
from kvrelay_cli.bench.summary import summarize
from kvrelay_cli.bench.workload import Spec

TOKEN = {"choices": [{"text": "a"}]}
EMPTY = {"choices": [{"text": ""}]}
FINISH = {"choices": [{"text": "", "finish_reason": "length"}]}
USAGE = {"choices": [], "usage": {"prompt_tokens": 2, "completion_tokens": 3}}
DONE = b"data: [DONE]\n\n"
SPEC = Spec(0, [1, 2], 3)


def delta(**fields):
    return {"choices": [{"delta": fields}]}


def playing(*events, then_hang=False):
    async def answer(body):
        for event in events:
            yield event
        if then_hang:
            await asyncio.Event().wait()

    return answer


@pytest.mark.parametrize(
    ("events", "counted"),
    [
        ([TOKEN, EMPTY, TOKEN, FINISH, USAGE, DONE], 3),
        ([TOKEN, TOKEN, FINISH, USAGE, DONE], 3),  # The last token has no text.
        ([{"choices": [{"text": "abc"}]}, FINISH | {"usage": USAGE["usage"]}], 1),
        ([FINISH, USAGE, DONE], 1),
        ([delta(role="assistant", content=""), *[delta(content="a")] * 3, FINISH, USAGE], 3),
        ([*[delta(content=None, reasoning_content="a")] * 3, delta(), FINISH, USAGE], 3),
        ([b": hi\r\n\r\ndata:{", b'"choices":[{"text":"abc"}]}\r', b"\n\r\n", USAGE, DONE], 1),
    ],
)
async def test_only_events_with_tokens_are_timed(other, events, counted):
    other.answer = playing(*events)
    async with connect(f"{other.url}/v1/") as client:
        [result] = (await run_open_loop(client, [SPEC])).results
    assert (result.error, len(result.events), result.output_tokens) == (None, counted, 3)
    assert result.due <= result.sent <= result.first_token <= result.ended


@pytest.mark.parametrize(
    ("events", "error"),
    [
        ([TOKEN], "the stream ended before its answer did"),
        ([TOKEN, DONE], "the stream ended before its answer did"),
        ([TOKEN, {"error": {"message": "no\x1b[2J"}}, DONE], "no [2J"),
        ([b'error: {"message": "full"}\n\n'], "full"),
        ([b"data: [1]\n\n"], "an event is not in OpenAI's format"),
        ([FINISH, DONE], "the answer has no tokens"),
    ],
)
async def test_a_broken_stream_is_an_error(other, events, error):
    other.answer = playing(*events)
    async with connect(other.url) as client:
        run = await run_open_loop(client, [SPEC])
    assert run.results[0].error == error
    assert summarize(run).requests_per_second is None


async def test_a_silent_server_times_out(other):
    other.answer = playing(then_hang=True)
    async with connect(other.url) as client:
        [result] = (await run_open_loop(client, [SPEC], timeout_seconds=0.05)).results
    assert "--timeout-seconds 0.05" in result.error


async def test_arrivals_do_not_wait_for_answers_and_a_cancel_keeps_what_was_measured(other):
    other.answer, run = playing(TOKEN, then_hang=True), Run()
    specs = [Spec(number / 10_000, [number], 3) for number in range(120)]
    async with connect(other.url) as client:
        load = asyncio.create_task(run_open_loop(client, specs, into=run))
        await until(lambda: sum(len(result.events) for result in run.results) == 120)
        load.cancel()
        await until(lambda: load.done() and not other.open_streams)
    assert [r.due for r in run.results] == [run.started + spec.due for spec in specs]
    assert all(result.cancelled and result.sent >= result.due for result in run.results)


async def test_only_idle_time_is_skipped(other):
    specs, run = [SPEC, Spec(3600, [3], 3), Spec(7200, [4], 3)], Run()
    async with connect(other.url) as client:
        other.answer = playing(TOKEN, FINISH, USAGE, DONE)
        assert summarize(await run_open_loop(client, specs, skip_idle=True)).completed == 3

        other.answer = playing(TOKEN, then_hang=True)
        load = run_open_loop(client, specs, skip_idle=True, into=run)
        await first_of(load, until(lambda: len(run.loop_lags) > 3))
    assert len(run.results) == 1


async def test_throughput_never_exceeds_the_rate_that_was_offered(other):
    other.answer = playing(TOKEN, FINISH, USAGE, DONE)
    async with connect(other.url) as client:
        run = await run_open_loop(client, [SPEC, Spec(0.2, [3], 3)])
    assert 0 < summarize(run).requests_per_second <= 5


async def test_a_closed_loop_keeps_its_streams_and_no_more(other):
    async with connect(other.url) as client:
        results = (await run_closed_loop(client, [SPEC] * 10, 3)).results
    assert sum(result.completed for result in results) == 10
    assert max(sum(r.due <= at.due < r.ended for r in results) for at in results) == 3


@pytest.mark.parametrize(
    ("events", "target"), [([], Target(max_ttft_ms=10)), ([TOKEN], Target(max_mean_gap_ms=10))]
)
async def test_a_probe_gives_up_on_streams_that_are_still_open(other, events, target):
    other.answer = playing(*events, then_hang=True)
    async with connect(other.url) as client:
        specs = [SPEC] * 2 + [Spec(3600, [1], 3)] * 8
        summary = summarize(await run_open_loop(client, specs, give_up_on=target), target)
        await until(lambda: not other.open_streams)
    assert (summary.passed, summary.stopped_early, summary.errors) == (False, True, 0)
