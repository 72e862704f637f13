"""A loaded model with its pool, and the loop that steps it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

import torch

from kvrelay import host
from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.footprint import Footprint
from kvrelay.engine.grammars import Grammars
from kvrelay.engine.lending import Lending
from kvrelay.engine.llama import Llama
from kvrelay.engine.policy import Policy
from kvrelay.engine.runner import Runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import share_cores
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.tiers import open_kernels

STEPS_FOR_A_SPEED = 8
SPEED_LASTS_NS = 60 * 10**9


class Engine:
    """The event loop owns the scheduler, so it needs no lock. Only `runner.run` leaves the loop."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, tier: str) -> None:
        footprint = Footprint(checkpoint, settings)
        shape, weights, layout = footprint.shape, footprint.weights, footprint.layout
        self.weights_dtype, self.weights_bytes = footprint.weights_dtype, footprint.weights_bytes
        capacity = footprint.capacity(*host.memory_bytes())

        torch.set_num_threads(1)  # Its threads would spin against the kernels' own.
        cores = share_cores(settings, host.usable_cores())
        kernels = open_kernels(tier, cores)
        self._lending = Lending(kernels, cores, settings.pace_ms / 1000)
        model = Llama(shape, weights, kernels, self.weights_dtype)
        self.weights_digest = weights.finish()
        policy = Policy(
            settings.mixed_prefill,
            gap_seconds=settings.target_gap_ms / 1000,
            interleave=settings.decode_interleave_every,
            most_per_prompt=settings.long_prefill_token_threshold,
        )
        self.scheduler = Scheduler(capacity, policy)
        self._grammars = Grammars(checkpoint, shape.vocabulary, self.scheduler, self.wake)
        host.return_freed_memory()
        self.runner = Runner(model, kernels, KvCache.allocate(layout, capacity.blocks), capacity)
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step")
        self._thread.submit(self.runner.warm_up).result()
        self._changed = asyncio.Event()
        self.step_ns = (0, 0)
        """When the latest step began and ended."""

    def wake(self) -> None:
        """Call after any change to the scheduler that may have given it work."""
        self._changed.set()

    def speed(self, tokens: int) -> float:
        """Tokens a second in steps of that size. Zero if it is unknown, or too old to hold."""
        cost = self.scheduler.policy.cost
        fresh = time.time_ns() - self.step_ns[1] < SPEED_LASTS_NS
        return tokens / cost.seconds(tokens) if fresh and cost.steps >= STEPS_FOR_A_SPEED else 0

    async def run(self, publish_notes: Callable[[], None]) -> None:
        loop = asyncio.get_running_loop()
        while True:
            await self._grammars.catch_up()
            self._changed.clear()
            plan = self.scheduler.plan()
            self._grammars.start()  # For what the plan admitted.
            publish_notes()
            if plan is None:
                self._lending.rest()
                await self._changed.wait()
                continue
            self._lending.before_step(any(chunk.choice is None for chunk in plan.chunks))
            started, started_ns = time.perf_counter(), time.time_ns()
            picks = await loop.run_in_executor(self._thread, self.runner.run, plan)
            seconds, self.step_ns = time.perf_counter() - started, (started_ns, time.time_ns())
            self.scheduler.policy.cost.observe(sum(len(c.tokens) for c in plan.chunks), seconds)
            self.scheduler.record(plan, picks)
            publish_notes()
            if pause := self._lending.pause_after(seconds):
                self._lending.rest()
                await asyncio.sleep(pause)
