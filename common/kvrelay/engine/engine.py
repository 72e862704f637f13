"""A loaded model with its pool, and the loop that steps it."""

import asyncio
import time
from collections import deque
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import Any, Protocol

from kvrelay.cache.manager import CacheManager
from kvrelay.distributed.rendezvous import Rendezvous
from kvrelay.engine.grammars import Grammars
from kvrelay.engine.lending import CoreLending
from kvrelay.engine.loading import load_rank
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.side_work import SideWork, run_for
from kvrelay.engine.step import Step
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.loaders import NativeLoader
from kvrelay.planning.costs import StepSums, step_terms
from kvrelay.scheduler.output import SchedulerOutput
from kvrelay.scheduler.scheduler import Scheduler, SchedulerContext, SchedulerOptions
from kvrelay_kernels.backends import CUDA
from kvrelay_kernels.batch import MOST_ADAPTERS
from kvrelay_kernels.sampled import SamplerOutput

# A measured speed is reported once it rests on so many steps, and until it is this old.
STEPS_FOR_A_SPEED, SPEED_LASTS_NS = 8, 60 * 10**9


class Speculation(Protocol):
    """What the loop needs of speculative decoding. Decode's `Speculator` explains each part."""

    drafted: list[int]
    accepted: list[int]
    streams_checked: int
    checking_seconds: float

    @property
    def is_worthwhile(self) -> bool: ...

    def wanted(self) -> Any: ...

    def draft(self, wanted: Any) -> Any: ...

    def offer(self, drafts: Any, seconds: float) -> None: ...

    def learn(self, output: SchedulerOutput, sampled: SamplerOutput) -> None: ...


class Engine:
    """The event loop owns the schedulers, so they need no lock. Steps run on `thread`."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        settings: EngineSettings,
        backend: str,
        others: Rendezvous | None = None,
        tell_followers: Callable[[Step], None] | None = None,
    ) -> None:
        """The last two are for a worker with several ranks, of which this is the first."""
        profile = self.profile = MemoryProfile(checkpoint, settings, backend)
        self.weights_dtype, self.weights_bytes = profile.weights_dtype, profile.weights_bytes
        loaded = load_rank(profile, settings, backend, others)
        self.runner, self.capacity, cores, self.weights_digest = loaded
        self.runner.tell_followers = tell_followers
        self.cores = cores
        self._lending = CoreLending(self.runner.kernels, cores, settings.pace_ms / 1000)
        self._stages = settings.pipeline_parallel
        # Only where the kernels queue their work is the host free during a step.
        queues = backend == CUDA and isinstance(profile.loader, NativeLoader)
        self._most_under_way = self._stages + (queues or self._stages > 1)
        options = SchedulerOptions(
            settings.mixed_prefill,
            gap_seconds=settings.target_gap_ms / 1000,
            interleave=settings.decode_interleave_every,
            # Steps may be larger than --chunk-tokens, for the sake of a tile that cannot be cut.
            most_per_prompt=settings.long_prefill_token_threshold or settings.chunk_tokens,
            stages=self._stages,
            adapters=MOST_ADAPTERS,
            adapter_parameters=profile.adapter_parameters,
        )
        self.context = SchedulerContext(CacheManager(self.capacity), options)
        self.speculator: Speculation | None = None
        self._grammars = Grammars(checkpoint, self.runner.vocabulary, self._after_masks)
        self._publish: Callable[[], None] = lambda: None
        self.thread = ThreadPoolExecutor(1, thread_name_prefix="step")
        self.thread.submit(self.runner.capture).result()
        self.thread.submit(self.runner.warm_up).result()
        self._changed = asyncio.Event()
        self._working_aside = False
        self._side_work = deque[tuple[SideWork, asyncio.Future[None]]]()
        self.step_ns = (0, 0)
        """When the latest step began and ended."""
        self.steps = StepSums()

    def wake(self) -> None:
        """Call after any change to the scheduler that may have given it work."""
        self._changed.set()

    def is_busy(self) -> bool:
        return self._working_aside or self.context.cache.stepping

    async def between_steps(self, work: SideWork) -> None:
        """Runs other work on the kernels. Each of its turns is about as long as the last step."""
        done = asyncio.get_running_loop().create_future()
        self._side_work.append((work, done))
        self.wake()
        await done

    def speed(self, tokens: int) -> float:
        """Tokens a second in steps of that size. Zero if it is unknown or out of date."""
        cost = self.context.cost
        fresh = time.time_ns() - self.step_ns[1] < SPEED_LASTS_NS
        known = fresh and cost.steps >= STEPS_FOR_A_SPEED
        return tokens / cost.usual_seconds(tokens) if known else 0

    async def run(self, current: Callable[[], Scheduler[Any]], publish: Callable[[], None]) -> None:
        """`current` gives the scheduler of the worker's role, and `publish` takes its events."""
        loop, self._publish = asyncio.get_running_loop(), publish
        under_way = deque[SchedulerOutput]()  # The oldest first.
        while True:
            started = self.step_ns[1]
            if not under_way:
                scheduler, output = await self._next_step(current)
                started = time.time_ns()
                await self._start(output, under_way)
            await self._schedule_ahead(scheduler, under_way)
            output = under_way.popleft()
            following = under_way[0] if under_way and self._stages == 1 else None
            self._lending.before_step(any(chunk.choice is None for chunk in output.chunks))
            sampled = await loop.run_in_executor(self.thread, self.runner.run, output, following)
            self.step_ns = started, time.time_ns()
            seconds = (self.step_ns[1] - started) / 1e9
            self.context.cost.observe(output.token_count, seconds)
            terms = step_terms(*output.spans())
            # A pipeline's step has only some of its streams, so a plan would misplace its knees.
            self.steps.add_step(terms if self._stages == 1 else terms.without_knees(), seconds)
            self.steps.prompts += output.prompts_ended
            if self.speculator:
                self.speculator.learn(output, sampled)
            scheduler.update(output, sampled)
            publish()
            del output, following  # Or an idle worker would keep finished requests in memory.
            if pause := self._lending.pause_after(seconds):
                self._lending.rest()
                await asyncio.sleep(pause)

    def _may_overlap(self) -> bool:
        """Drafting and other work on the kernels need all steps to have ended."""
        return not (self._side_work or (self.speculator and self.speculator.is_worthwhile))

    async def _start(self, output: SchedulerOutput, under_way: deque[SchedulerOutput]) -> None:
        under_way.append(output)
        if self._stages > 1:
            await asyncio.wrap_future(self.thread.submit(self.runner.send_ahead, output))

    async def _schedule_ahead(
        self, scheduler: Scheduler[Any], under_way: deque[SchedulerOutput]
    ) -> None:
        """With one step more than there are stages, the first never waits for the scheduler."""
        while len(under_way) < self._most_under_way:
            await self._grammars.catch_up(scheduler)  # Also for a step that is yet to be sampled.
            if not (self._may_overlap() and (output := self._schedule(scheduler))):
                return
            await self._start(output, under_way)

    def _schedule(self, scheduler: Scheduler[Any]) -> SchedulerOutput | None:
        output = scheduler.schedule(self._stages if self._stages > 1 and self._may_overlap() else 1)
        self._grammars.start(scheduler)  # For the requests that were just admitted.
        self._publish()
        return output

    async def _next_step(
        self, current: Callable[[], Scheduler[Any]]
    ) -> tuple[Scheduler[Any], SchedulerOutput]:
        while True:
            await self._work_aside()
            await self._draft()
            await self._grammars.catch_up(current())
            self._changed.clear()
            if output := self._schedule(scheduler := current()):
                return scheduler, output
            if not self._side_work:
                self._lending.rest()
                await self._changed.wait()

    def _after_masks(self) -> None:
        """A failed grammar has freed its blocks, so any fetch into them must stop at once."""
        self._publish()
        self.wake()

    async def _work_aside(self) -> None:
        while self._side_work and self._side_work[0][1].done():  # It has ended, or was cancelled.
            self._side_work.popleft()
        if not self._side_work:
            return
        (work, done), seconds = self._side_work[0], (self.step_ns[1] - self.step_ns[0]) / 1e9
        self._lending.before_step(has_prompt=True)
        self._working_aside = True
        await asyncio.wait(
            [turn := asyncio.wrap_future(self.thread.submit(run_for, work, seconds))]
        )
        self._working_aside = False
        if (error := turn.exception()) and not done.done():
            done.set_exception(error)
        elif not done.done() and turn.result():
            done.set_result(None)

    async def _draft(self) -> None:
        if (speculator := self.speculator) and (wanted := speculator.wanted()):
            began, self._working_aside = time.perf_counter(), True
            drafts = await asyncio.wrap_future(self.thread.submit(speculator.draft, wanted))
            self._working_aside = False
            speculator.offer(drafts, time.perf_counter() - began)
