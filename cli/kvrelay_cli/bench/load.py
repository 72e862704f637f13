"""Sends requests on a schedule, or as fast as a fixed number of streams allows.

Cancelling a load hangs up its open streams. Pass a Run as `into` to keep what it had measured.
"""

import asyncio
from collections.abc import Awaitable, Sequence
from time import perf_counter, process_time
from typing import Any

from kvrelay.runtime.tasks import first_of
from kvrelay_cli.bench.client import Client, RequestError
from kvrelay_cli.bench.results import Result, Run, Target
from kvrelay_cli.bench.workload import Spec

TIMEOUT_SECONDS = 600.0
_WATCH_SECONDS = 0.05
_NO_HISTORY = "not sent, since an earlier turn of its conversation failed"


async def run_open_loop(
    client: Client,
    specs: Sequence[Spec],
    *,
    timeout_seconds: float = TIMEOUT_SECONDS,
    give_up_on: Target | None = None,
    skip_idle: bool = False,
    into: Run | None = None,
) -> Run:
    """Sends each when it is due. Stops as soon as `give_up_on` can no longer be attained.

    `skip_idle` cuts out the time when no request is open. Latencies stay true, and rates do not.
    """
    load = _Load(client, timeout_seconds, into or Run())
    requests = await load.prepare(sorted(specs, key=lambda spec: spec.due))

    if len(specs) > 1:
        load.run.offered_seconds = max(spec.due for spec in specs) * len(specs) / (len(specs) - 1)

    async def arrive() -> None:
        async with asyncio.TaskGroup() as streams:
            origin = load.run.started
            sent: list[asyncio.Task[None]] = []
            for spec, prepared in requests:
                if skip_idle:
                    sent = [stream for stream in sent if not stream.done()]
                    if sent:
                        await asyncio.wait(sent, timeout=origin + spec.due - perf_counter())
                    if all(stream.done() for stream in sent):
                        origin = min(origin, perf_counter() - spec.due)
                due = origin + spec.due
                await _sleep_until(due)
                sent.append(streams.create_task(load.send(spec, prepared, due)))

    return await load.measure(arrive(), give_up_on)


async def run_closed_loop(
    client: Client,
    specs: Sequence[Spec],
    concurrency: int,
    *,
    timeout_seconds: float = TIMEOUT_SECONDS,
    into: Run | None = None,
) -> Run:
    """Each stream sends its next request or conversation when its last one ends.

    `Spec.due` is ignored.
    """
    load = _Load(client, timeout_seconds, into or Run())
    requests = iter(await load.prepare(specs))

    async def one_after_another() -> None:
        due = load.run.started
        for spec, prepared in requests:
            await load.send(spec, prepared, due)
            due = perf_counter()

    async def all_streams() -> None:
        async with asyncio.TaskGroup() as streams:
            for _ in range(concurrency):
                streams.create_task(one_after_another())

    return await load.measure(all_streams(), None)


async def _sleep_until(due: float) -> None:
    while (early := due - perf_counter()) > 0:  # noqa: ASYNC110 (timers round down)
        await asyncio.sleep(max(early, 0.001))


class _Load:
    def __init__(self, client: Client, timeout_seconds: float, run: Run) -> None:
        self._client = client
        self._timeout_seconds = timeout_seconds
        self.run = run

    async def prepare(self, specs: Sequence[Spec]) -> list[tuple[Spec, Any]]:
        self.run.planned = sum(1 + len(spec.tool_results) for spec in specs)
        requests = []
        for spec in specs:
            requests.append((spec, self._client.prepare(spec)))
            await asyncio.sleep(0)  # Lets any concurrent load read its streams.
        return requests

    async def measure(self, sending: Awaitable[None], give_up_on: Target | None) -> Run:
        self.run.started, cpu_before = perf_counter(), process_time()
        try:
            await first_of(sending, self._watch(give_up_on))
        finally:
            self.run.ended, self.run.cpu_seconds = perf_counter(), process_time() - cpu_before
        return self.run

    async def send(self, spec: Spec, prepared: Any, due: float) -> None:
        """Sends the request, and then each later turn of its conversation."""
        result = Result(due, spec.output_tokens, turn=0 if spec.tool_results else None)
        answer = await self._send_one(prepared, result)
        for turn, (pause, tool_result) in enumerate(spec.tool_results, 1):
            now = perf_counter()
            if result.error:
                result = Result(now, spec.output_tokens, ended=now, error=_NO_HISTORY, turn=turn)
                self.run.results.append(result)
                continue
            spec = spec.followed_by(answer, tool_result)
            prepared = self._client.prepare(spec)
            result = Result(now + pause, spec.output_tokens, turn=turn)
            await _sleep_until(result.due)
            answer = await self._send_one(prepared, result)

    async def _send_one(self, prepared: Any, result: Result) -> str:
        answer, result.sent = "", perf_counter()
        self.run.results.append(result)
        try:
            async with asyncio.timeout(self._timeout_seconds):
                answer = await self._client.stream(prepared, result)
            if not result.events:
                result.error = "the answer has no tokens"
        except RequestError as error:
            result.error = str(error)
        except TimeoutError:
            result.error = f"not finished within --timeout-seconds {self._timeout_seconds:g}"
        except asyncio.CancelledError:
            result.cancelled = True
            raise
        finally:
            result.ended = perf_counter()
        return answer

    async def _watch(self, target: Target | None) -> None:
        """Samples the event loop's lag, and returns once too many requests have missed."""
        still_open: list[Result] = []
        seen = ended_misses = 0
        while True:
            before = perf_counter()
            await asyncio.sleep(_WATCH_SECONDS)
            now = perf_counter()
            self.run.loop_lags.append(max(0, now - before - _WATCH_SECONDS))
            if target is None:
                continue
            watched, seen = still_open + self.run.results[seen:], len(self.run.results)
            missed = [result for result in watched if target.met_by(result, now) is False]
            if ended_misses + len(missed) > target.misses_allowed(self.run.planned):
                return
            ended_misses += sum(result.ended is not None for result in missed)
            still_open = [result for result in watched if result.ended is None]
