"""Carries out what the flags ask for: warm-up, then one run, a sweep or a search."""

import asyncio
import dataclasses
import hashlib
import math
from pathlib import Path
from typing import Any

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.tasks import first_of
from kvrelay_cli.bench import workload
from kvrelay_cli.bench.client import Client
from kvrelay_cli.bench.connect import connect, parse_url
from kvrelay_cli.bench.load import run_closed_loop, run_open_loop
from kvrelay_cli.bench.report import Measurement, Report, describe_load, relative_results
from kvrelay_cli.bench.results import Result, Run, Target
from kvrelay_cli.bench.search import search_rate
from kvrelay_cli.bench.settings import BenchSettings
from kvrelay_cli.bench.summary import Summary, summarize
from kvrelay_cli.bench.tables import print_probe, show_progress
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.bench.workload import Shape, Spec

_CHAT_TEMPLATE_TOKENS = 64
_TEMPLATE_TOKENS_A_TURN = 16
_STREAMS = 4
_NO_USAGE = "--max-mean-gap-ms needs token counts, and the server sends no usage"
_HINTS = {
    "ignore_eos": "--omit-fields ignore_eos",
    "stream_options": "--omit-fields stream_options",
    "temperature": "--omit-fields temperature",
    "vocab": "a lower --max-token-id",
    "string": "--text-prompts",
    "http 401": "--api-key",
    "unauthenticated": "--api-key",
    "http 404": "another --model or --api",
}


def _agent_options(settings: BenchSettings) -> dict[str, Any]:
    """The arguments of `workload.as_agents`, with their defaults. Empty without --turns."""
    if settings.turns is None:
        return {}
    return {
        "turns": settings.turns,
        "system_tokens": settings.system_tokens or 1024,
        "tools": 8 if settings.tools is None else settings.tools,
        "result_tokens": settings.tool_result_tokens or 128,
        "pause_seconds": 1.0 if settings.pause_seconds is None else settings.pause_seconds,
    }


class Experiment:
    """Its report grows run by run, so an interrupted one still has something to show."""

    def __init__(self, settings: BenchSettings) -> None:
        self._settings = settings
        self._address = parse_url(settings.url)
        is_open_loop = settings.rate or settings.trace or settings.search
        usual = min(_STREAMS, settings.requests or _STREAMS)
        self._concurrencies = settings.concurrency or (() if is_open_loop else (usual,))
        self._agents = _agent_options(settings)
        self._shapes = self._read_shapes()
        if settings.max_mean_gap_ms and all(shape.output_tokens < 2 for shape in self._shapes):
            raise StartupError(
                "--max-mean-gap-ms needs answers of 2 tokens or more, and all have 1"
            )
        if (streams := max(self._concurrencies, default=0)) > len(self._shapes):
            raise StartupError(f"--concurrency is {streams}, above --requests {len(self._shapes)}")
        target = Target(settings.max_ttft_ms, settings.max_mean_gap_ms, settings.attainment or 0.9)
        self.report = Report(
            label=settings.label or self._address.netloc,
            settings={k: v for k, v in dataclasses.asdict(settings).items() if k != "api_key"},
            workload={},
            target=target if settings.max_ttft_ms or settings.max_mean_gap_ms else None,
            runs=[],
        )

    async def run(self) -> None:
        settings = self._settings
        async with connect(
            settings.url,
            model=settings.model,
            chat=settings.api == "chat",
            api_key=settings.api_key,
            omit_fields=settings.omit_fields or (),
            tls_ca=settings.tls_ca,
        ) as client:
            self._fit(settings.max_model_len or client.max_model_len)
            self._describe(client)
            await self._warm_up(client)
            if settings.search:
                await self._search(client)
            elif self._concurrencies:
                for concurrency in self._concurrencies:
                    await self._measure(client, concurrency=concurrency)
            else:
                for rate in settings.rate or (None,):
                    await self._measure(client, rate=rate)

    def _read_shapes(self) -> list[Shape]:
        settings = self._settings
        if settings.trace is None:
            each = 1 if settings.turns else 5
            count = settings.requests or each * max(self._concurrencies, default=20)
            lengths = settings.prompt_tokens or 256, settings.output_tokens or 64
            shapes = workload.poisson(count, *lengths, seed=settings.seed or 0)
            if self._agents:
                return workload.as_agents(shapes, **self._agents, seed=settings.seed or 0)
            return shapes
        shapes = read_trace(Path(settings.trace))
        if (settings.requests or 0) > len(shapes):
            raise StartupError(
                f"--requests is {settings.requests}, above the trace's {len(shapes)}"
            )
        return workload.scaled(
            shapes[: settings.requests],
            time=settings.time_scale or 1,
            length=settings.length_scale or 1,
        )

    def _fit(self, context: int | None) -> None:
        if context is None:
            if self._settings.clip:
                raise StartupError("--clip needs --max-model-len, which this server does not give")
            return
        template = _CHAT_TEMPLATE_TOKENS if self._settings.api == "chat" else 0
        room = max(2, context - template - _TEMPLATE_TOKENS_A_TURN * (self._settings.turns or 0))
        sizes = [s.prompt_tokens + s.output_tokens for s in workload.every_turn(self._shapes)]
        if not (too_long := sum(size > room for size in sizes)):
            return
        problem = (
            f"{too_long} of {len(sizes)} requests are above the server's limit of {room} tokens"
        )
        if not self._settings.clip:
            scale = math.floor(
                1e4 * (self._settings.length_scale or 1) * (room - 1) / (max(sizes) + 1)
            )
            fix = f"use --clip, or --length-scale {scale / 1e4:g}"
            fix = fix if self._settings.trace else "lower --prompt-tokens or --output-tokens"
            fix = "lower --turns, --system-tokens or --tool-result-tokens" if self._agents else fix
            raise StartupError(f"{problem} (the longest is {max(sizes)}); {fix}")
        self._shapes = [workload.clipped(shape, room) for shape in self._shapes]
        self.report.warnings.append(f"{problem}, and were clipped.")

    def _describe(self, client: Client) -> None:
        settings, shapes = self._settings, workload.every_turn(self._shapes)
        # Arrival times are normalized, so that runs at different rates have the same pattern hash.
        span = math.inf if self._concurrencies else shapes[-1].due or 1
        pattern = [(round(s.due / span, 4), s.prompt_tokens, s.output_tokens) for s in shapes]
        self.report.settings["model"] = client.model
        self.report.workload = {
            "requests": len(shapes),
            "mean_prompt_tokens": round(sum(s.prompt_tokens for s in shapes) / len(shapes), 1),
            "mean_output_tokens": round(sum(s.output_tokens for s in shapes) / len(shapes), 1),
            "pattern": hashlib.sha256(repr(pattern).encode()).hexdigest()[:12],
            "api": settings.api,
            "prompts": "text" if settings.sends_text else "ids",
            "omit_fields": sorted(settings.omit_fields or ()),
            **self._agents,
        }
        dues = {shape.due / (settings.time_scale or 1) for shape in shapes}
        if 1 < len(dues) < len(shapes) and all(round(due, 5).is_integer() for due in dues):
            self.report.warnings.append(
                "The trace's times are whole seconds, so requests arrive in bursts. "
                "A spreadsheet may have rounded them."
            )

    def _specs(self, shapes: list[Shape]) -> list[Spec]:
        top = self._settings.max_token_id or workload.MAX_TOKEN_ID
        return workload.with_prompts(shapes, text=self._settings.sends_text, max_token_id=top)

    async def _send_short_one(self, client: Client) -> Result:
        first = self._shapes[0]
        specs = self._specs([Shape(0, min(first.prompt_tokens, 128), min(first.output_tokens, 8))])
        run = await run_open_loop(client, specs, timeout_seconds=self._settings.timeout_seconds)
        return run.results[0]

    async def _warm_up(self, client: Client) -> None:
        for _ in range(self._settings.warmup):
            result = await self._send_short_one(client)
            if error := result.error:
                hints = [f"\nTry {hint}." for sign, hint in _HINTS.items() if sign in error.lower()]
                raise StartupError(f"a warm-up request failed: {error}{''.join(hints)}")
            if self._settings.max_mean_gap_ms and result.output_tokens is None:
                raise StartupError(_NO_USAGE)

    async def _search(self, client: Client) -> None:
        async def probe(rate: float) -> Summary:
            if self.report.runs and self.report.runs[-1].summary.stopped_early:
                await self._send_short_one(client)  # This waits for cancelled work to clear.
            summary = await self._measure(client, rate=rate)
            if summary.passed is None and not summary.stopped_early:
                raise StartupError(_NO_USAGE)
            print_probe(rate, summary)
            return summary

        [start] = self._settings.rate or [workload.mean_rate(self._shapes) or 1]
        self.report.search = await search_rate(probe, start)
        [best] = self.report.main_runs()
        if best.summary.passed and (best.summary.requests_per_second or 0) < 0.8 * (best.rate or 0):
            self.report.warnings.append(
                f"At {best.load} requests finished well below that rate, so the server may not "
                "sustain it. More --requests would show."
            )

    async def _measure(
        self, client: Client, *, rate: float | None = None, concurrency: int | None = None
    ) -> Summary:
        specs = self._specs(workload.at_rate(self._shapes, rate) if rate else self._shapes)
        run, target, timeout = Run(), self.report.target, self._settings.timeout_seconds
        if concurrency:
            load = run_closed_loop(client, specs, concurrency, timeout_seconds=timeout, into=run)
        else:
            rate = rate or workload.mean_rate(self._shapes)
            limit = target if self._settings.search else None
            load = run_open_loop(client, specs, timeout_seconds=timeout, give_up_on=limit, into=run)
        try:
            await first_of(load, show_progress(describe_load(rate, concurrency), run))
        except asyncio.CancelledError:
            if run.results:
                self._record(run, rate, concurrency)
            raise
        return self._record(run, rate, concurrency)

    def _record(self, run: Run, rate: float | None, concurrency: int | None) -> Summary:
        summary, requests = summarize(run, self.report.target), relative_results(run)
        counts = [result.prompt_tokens for result in run.results if result.prompt_tokens]
        if len(counts) == run.planned:
            counted, asked = sum(counts) / len(counts), self.report.workload["mean_prompt_tokens"]
            if abs(counted - asked) > 0.1 * asked:
                summary.warnings.append(
                    f"The server counted {counted:.0f} tokens a prompt, not {asked:g}."
                )
        self.report.runs.append(
            Measurement(rate=rate, concurrency=concurrency, summary=summary, requests=requests)
        )
        return summary
