"""A worker whose steps and transfers only take time. Its role, scheduler and cache are real."""

from collections.abc import Callable, Mapping

from kvrelay.cache.landmarks import Landmarks
from kvrelay.cache.leases import Lease, Leases
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.proto import describe_capacity
from kvrelay.cache.specs import Capacity
from kvrelay.cache.transfer.pull import LeaseEndedError, OnPulled, Pull
from kvrelay.planning.costs import StepSums, step_terms
from kvrelay.planning.proto import describe_sums
from kvrelay.runtime import protocol
from kvrelay.runtime.keepalive import periods_in
from kvrelay.scheduler.output import SchedulerOutput
from kvrelay.scheduler.scheduler import SchedulerContext, SchedulerOptions
from kvrelay.worker.context import NoOffload, WorkerContext
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay.worker.role import Role
from kvrelay_cli.plan.clock import Clock
from kvrelay_cli.plan.kinds import Kind
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

MODEL = Fingerprint(weights="simulated")
VOCABULARY, TOKEN = 1 << 31, 300
MESSAGE_SECONDS = 0.001  # From one service to another, with the work at both ends.
DRAIN_SECONDS, MAX_WAITING = 30, 2048  # As by default.


class SimulatedWorker:
    def __init__(
        self,
        name: str,
        role: Callable[[WorkerContext], Role],
        kind: Kind,
        clock: Clock,
        peers: Mapping[str, "SimulatedWorker"],
        gap_seconds: float = 0.1,
        coarser: int = 1,
    ) -> None:
        """`peers` has the others by address. For `coarser`, see `Kind.capacity`."""
        self.kind, self.clock, self.peers = kind, clock, peers
        self.steps, self.pulls = StepSums(), set[_Pull]()
        self.link_free_at = 0.0
        self._costs, self._is_stepping = kind.costs, False
        capacity = kind.capacity(coarser)
        self.info = _describe(name, capacity, gap_seconds)
        self.info.block_bytes = kind.block_bytes * coarser
        options = SchedulerOptions("fair", gap_seconds, most_per_prompt=capacity.chunk_tokens)
        scheduling = SchedulerContext(CacheManager(capacity), options)
        scheduling.cache.pool.watchers.append(landmarks := Landmarks())
        cache = Leases(capacity.block_size), landmarks, self._start_pull, NoOffload()
        self.context = WorkerContext(self.info, scheduling, *cache, self.wake, MAX_WAITING)
        self.role = role(self.context)
        self.info.role = self.role.kind
        periods = 1, periods_in(DRAIN_SECONDS)
        self.lifecycle = WorkerLifecycle(self.role, self.role, lambda: 0, lambda: False, *periods)

    def wake(self) -> None:
        if not self._is_stepping:
            self._is_stepping = True
            self.clock.call_later(0, self._begin_step)

    def tick(self) -> None:
        for pull in self.pulls:
            pull.renew()
        self.lifecycle.tick()

    def status(self) -> pb.WorkerStatus:
        role, counts = self.role, self.context.scheduling
        chunk = role.scheduler.capacity.chunk_tokens
        status = role.status(
            prompt_tokens_per_second=chunk / self._costs.dot(step_terms((), [(0, chunk)]))
            if self.kind.computes_prompts
            else 0,
            pull_time_ratio=self.context.pull_times.ratio(counts.cost.per_token),
            steps=describe_sums(self.steps),
        )
        role.add_streams(status.pressure)
        return status

    def _begin_step(self) -> None:
        output = self.role.scheduler.schedule()
        self._is_stepping = output is not None
        self.role.publish()
        if output:
            seconds = self._costs.dot(terms := step_terms(*output.spans()))
            self.steps.add_step(terms, seconds)
            self.clock.call_later(seconds, self._end_step, output, seconds)

    def _end_step(self, output: SchedulerOutput, seconds: float) -> None:
        self.context.scheduling.cost.observe(output.token_count, seconds)
        self.steps.prompts += output.prompts_ended
        samples = len(output.decodes.choices) + sum(len(each.samples) for each in output.chunks)
        self.role.scheduler.update(output, SamplerOutput([TOKEN] * samples, {}))
        self.role.publish()
        self._begin_step()

    def _start_pull(self, pull: Pull, done: OnPulled) -> Callable[[], object]:
        """A source that has gone stands in as one that lacks the lease."""
        self.pulls.add(begun := _Pull(self, self.peers.get(pull.peer.address, self), pull, done))
        return begun.close


class _Pull:
    """Reads each range as it is announced, one read at a time on the reader's link."""

    def __init__(
        self, reader: SimulatedWorker, source: SimulatedWorker, pull: Pull, done: OnPulled
    ) -> None:
        self._reader, self._leases, self._pull, self._done = (
            reader,
            source.context.leases,
            pull,
            done,
        )
        self._lease: Lease | None = self._leases.get(pull.lease_id)
        self._read, self._began = pull.positions.start, reader.clock.time()
        if self._lease:
            self._lease.on_change = self._on_change
        reader.clock.call_later(2 * MESSAGE_SECONDS, self._on_change)

    def renew(self) -> None:
        if self._lease:
            self._leases.renew(self._lease)

    def close(self, *, delivered: bool = False) -> bool:
        self._reader.pulls.discard(self)
        return bool(self._lease and self._leases.end(self._lease, delivered=delivered))

    def _on_change(self) -> None:
        reader, lease, stop = self._reader, self._lease, self._pull.positions.stop
        if not (lease and self._leases.get(lease.id)):
            reader.clock.call_later(MESSAGE_SECONDS, self._finish)
        elif lease.ready > self._read:
            seconds = self._bytes(self._read, lease.ready) / reader.kind.link_bytes_per_second
            now, self._read = reader.clock.time(), lease.ready
            reader.link_free_at = max(reader.link_free_at, now) + seconds
            if self._read == stop:
                reader.clock.call_later(
                    reader.link_free_at - now + 3 * MESSAGE_SECONDS, self._finish
                )

    def _bytes(self, start: int, end: int) -> float:
        capacity, stop = self._reader.role.scheduler.capacity, self._pull.positions.stop
        tokens = sum(max(end - max(start, each.first_needed(stop)), 0) for each in capacity.groups)
        blocks = tokens / capacity.block_size + capacity.state_blocks * (end == stop)
        return blocks * self._reader.info.block_bytes

    def _finish(self) -> None:
        if self in self._reader.pulls:
            if delivered := self.close(delivered=True):
                self._pull.timed(self._reader.clock.time() - self._began)
            self._done(None if delivered else LeaseEndedError("the lease has ended"))


def _describe(name: str, capacity: Capacity, gap_seconds: float) -> pb.WorkerInfo:
    info = pb.WorkerInfo(
        id=name,
        boot_id=name,
        protocol=protocol.OURS,
        fingerprint=MODEL,
        numerics_id="simulated",
        cache_space=f"blocks of {capacity.block_size}".encode(),
        vocabulary=VOCABULARY,
        target_gap_seconds=gap_seconds,
    )
    info.MergeFrom(describe_capacity(capacity, min(capacity.state_blocks, 1)))
    return info
