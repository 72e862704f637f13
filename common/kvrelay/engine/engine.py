"""A loaded model with its pool, and the loop that steps it."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import AbstractContextManager, nullcontext

import torch

from kvrelay import host
from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.followers import Followers, blaming_the_first_to_fail
from kvrelay.engine.footprint import Footprint
from kvrelay.engine.grammars import Grammars
from kvrelay.engine.lending import Lending
from kvrelay.engine.model.decoder import Decoder
from kvrelay.engine.plan import Plan
from kvrelay.engine.policy import Policy
from kvrelay.engine.runner import Runner
from kvrelay.engine.scheduler import Scheduler
from kvrelay.engine.settings import DRAFT_TOKENS, EngineSettings
from kvrelay.engine.sizing import share_cores
from kvrelay.engine.speculation.draft_model import ModelDrafter
from kvrelay.engine.speculation.ngram import NgramDrafter
from kvrelay.engine.speculation.speculator import Speculator
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.sliced_cache import SlicedCache
from kvrelay_kernels.tiers import CUDA, open_kernels

STEPS_FOR_A_SPEED = 8
SPEED_LASTS_NS = 60 * 10**9


class Engine:
    """The event loop owns the scheduler, so it needs no lock. Only `runner.run` leaves the loop."""

    def __init__(self, checkpoint: Checkpoint, settings: EngineSettings, tier: str) -> None:
        footprint = Footprint(checkpoint, settings, tier)
        shape, loader, rank = footprint.shape, footprint.loader, footprint.ranks[0]
        self.weights_dtype, self.weights_bytes = (
            loader.size(rank).dtype_name,
            footprint.weights_bytes,
        )
        capacity = footprint.capacity(*footprint.memory_bytes())

        torch.set_num_threads(1)  # Its threads would spin against the kernels' own.
        followers = (
            Followers(checkpoint, settings, tier, footprint, capacity) if rank.of > 1 else None
        )
        # A worker on a GPU has no use for cores, and no claim to lend or borrow them.
        cores = Cores.exactly(1) if tier == CUDA else share_cores(settings, host.usable_cores())
        kernels = open_kernels(tier, cores, footprint.devices[0])
        self._lending = Lending(kernels, cores, settings.pace_ms / 1000)
        model = loader.load(kernels, rank)
        # Otherwise the host has no time to spare during a step.
        self._plans_ahead = tier == CUDA and isinstance(model, Decoder)
        self.weights_digest = loader.digest()
        policy = Policy(
            settings.mixed_prefill,
            gap_seconds=settings.target_gap_ms / 1000,
            interleave=settings.decode_interleave_every,
            most_per_prompt=settings.long_prefill_token_threshold,
        )
        self.scheduler = Scheduler(capacity, policy)
        self._grammars = Grammars(checkpoint, shape.vocabulary, self.scheduler, self.wake)
        drafter = (
            ModelDrafter(footprint.draft, kernels, self.scheduler, footprint.shape.vocabulary)
            if footprint.draft
            else None
        )
        most = settings.speculate_tokens or DRAFT_TOKENS
        self.speculator = (
            Speculator(self.scheduler, NgramDrafter(drafter), most) if settings.speculate else None
        )
        host.return_freed_memory()
        self.runner = Runner(model, kernels, footprint.new_cache(rank, capacity), capacity)
        self.cache = SlicedCache([self.runner.cache, *(followers.caches if followers else ())])
        self._guard: Callable[[], AbstractContextManager[None]] = (
            blaming_the_first_to_fail if followers else nullcontext
        )
        if followers:
            followers.join()
            self.runner.tell_followers = followers.send
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="step")
        with self._guard():
            self._thread.submit(self.runner.warm_up).result()
        if drafter:
            self._thread.submit(drafter.runner.warm_up).result()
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
        loop, plan = asyncio.get_running_loop(), None
        while True:
            started = self.step_ns[1]
            if plan is None:
                plan, started = await self._next_plan(publish_notes), time.time_ns()
            ahead = self._plans_ahead and not (self.speculator and self.speculator.has_room)
            following = self.scheduler.plan_following(plan) if ahead else None
            self._lending.before_step(any(chunk.choice is None for chunk in plan.chunks))
            with self._guard():
                picks = await loop.run_in_executor(self._thread, self.runner.run, plan, following)
            self.step_ns = started, time.time_ns()
            seconds = (self.step_ns[1] - started) / 1e9
            self.scheduler.policy.cost.observe(sum(len(c.tokens) for c in plan.chunks), seconds)
            if self.speculator:
                self.speculator.learn(plan, picks)
            self.scheduler.record(plan, picks)
            publish_notes()
            plan = following
            if pause := self._lending.pause_after(seconds):
                self._lending.rest()
                await asyncio.sleep(pause)

    async def _next_plan(self, publish_notes: Callable[[], None]) -> Plan:
        while True:
            await self._draft()
            await self._grammars.catch_up()
            self._changed.clear()
            plan = self.scheduler.plan()
            self._grammars.start()  # For what the plan admitted.
            publish_notes()
            if plan:
                return plan
            self._lending.rest()
            await self._changed.wait()

    async def _draft(self) -> None:
        if (speculator := self.speculator) and (wanted := speculator.wanted()):
            began, self.scheduler.drafting = time.perf_counter(), True
            drafts = await asyncio.wrap_future(
                self._thread.submit(speculator.drafter.draft, wanted)
            )
            self.scheduler.drafting = False
            speculator.offer(wanted, drafts, time.perf_counter() - began)
