"""How many workers each pool needs now, from what they report of their steps. No I/O or clock.

Workers count all gateways' requests, so each gateway arrives at the whole fleet's figure.
"""

import math
from collections import defaultdict, deque
from collections.abc import Collection, Sequence
from dataclasses import dataclass, field
from functools import reduce

from kvrelay.cache.proto import capacity_of
from kvrelay.planning import estimate
from kvrelay.planning.costs import StepSums
from kvrelay.planning.proto import sums_from
from kvrelay.runtime.keepalive import PERIOD_SECONDS, periods_in
from kvrelay.worker.names import ROLES
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

SAMPLE_SECONDS, WINDOW_SAMPLES = 10, 12
BACKLOG_SECONDS = 60  # A queue should be worked off within so long.
IDLE_SECONDS = 300  # A pool that has had no work for so long needs no worker.
# Every stream of a worker misses its target together, and autoscalers ignore a change of a tenth.
STREAMS_HEADROOM, STREAMS_MARGIN = estimate.USUAL_HEADROOM._replace(deviations=2), 1.1

PoolName = tuple[pb.Role.ValueType, str]


@dataclass
class _Pool:
    window: deque[StepSums] = field(default_factory=lambda: deque(maxlen=WINDOW_SAMPLES))
    """What its workers did between each sample and the next."""
    idle_seconds: float = 0
    needed: int = 0


class Demand:
    def __init__(self, workers: Collection[Worker], ttft_seconds: float) -> None:
        self._workers, self._ttft_seconds = workers, ttft_seconds
        self._periods = 0
        self._wanted_until = dict.fromkeys(ROLES, 0)
        self._pools: dict[PoolName, _Pool] = {}
        self._last: dict[str, StepSums] = {}  # By boot id.

    def want(self, *roles: pb.Role.ValueType) -> None:
        """A request could use these roles, whether or not they have a worker."""
        for role in roles:
            self._wanted_until[role] = self._periods + periods_in(IDLE_SECONDS)

    def needed(self) -> dict[PoolName, int]:
        """For each pool that has a ready worker. A role that has none has the empty name.

        A role is left out while it has a worker of 0.1.0, whose share of the load is unknown.
        """
        found: dict[PoolName, int] = {}
        older = {w.info.role for w in self._workers if w.ready and not w.status.HasField("steps")}
        for name, members in self._members().items():
            if (ready := sum(each.ready for each in members)) and name[0] not in older:
                pool = self._pools.get(name)
                found[name] = pool.needed if pool and pool.window else ready
        # A role may be wanted and get no work, as decode does from answers of one token.
        for role in ROLES.keys() - older:
            pools = [name for name in found if name[0] == role]
            if not any(map(found.get, pools)):
                is_wanted = self._wanted_until[role] > self._periods
                found[min(pools, default=(role, ""))] = int(is_wanted)
        return found

    def tick(self) -> None:
        self._periods += 1
        if self._periods * PERIOD_SECONDS % SAMPLE_SECONDS:
            return
        last, self._last, pools = self._last, {}, {}
        for name, members in self._members().items():
            now = {each.info.boot_id: sums_from(each.status.steps) for each in members}
            self._last |= now
            pool = pools[name] = self._pools.get(name) or _Pool()
            if rises := [now[boot].plus(last[boot], -1) for boot in now.keys() & last.keys()]:
                pool.window.append(reduce(StepSums.plus, rises))
                self._update(pool, members, reduce(StepSums.plus, now.values()))
        self._pools = pools

    def _members(self) -> dict[PoolName, list[Worker]]:
        members = defaultdict[PoolName, list[Worker]](list)
        for worker in self._workers:
            if worker.attached and (role := worker.info.role) in ROLES:
                members[role, worker.info.pool or ROLES[role]].append(worker)
        return members

    def _update(self, pool: _Pool, members: Sequence[Worker], lifetime: StepSums) -> None:
        statuses = [each.status for each in members]
        has_work = pool.window[-1].seconds or any(s.running or s.waiting for s in statuses)
        pool.idle_seconds = 0 if has_work else pool.idle_seconds + SAMPLE_SECONDS
        recent = reduce(StepSums.plus, pool.window)
        seconds = SAMPLE_SECONDS * len(pool.window)
        needed = self._estimate(members, recent, seconds, lifetime) if recent.seconds > 0 else 0
        pool.needed = max(needed, int(pool.idle_seconds < IDLE_SECONDS))

    def _estimate(
        self, members: Sequence[Worker], recent: StepSums, seconds: float, lifetime: StepSums
    ) -> int:
        """Work that has been done shows only what the pool could do, so queues count as well."""
        info, statuses, done = members[0].info, [each.status for each in members], recent.terms
        if info.role == pb.ROLE_DECODE:
            costs = recent.calibrated(lifetime.fit())
            # A prompt that joins a step of streams does not add the fixed part.
            shared = (
                done.prompt_step * min(costs.prompt_step, costs.stream_step) * bool(done.stream)
            )
            for_prompts = costs.dot(done.of_prompts()) - shared
        else:
            for_prompts = recent.seconds
        if done.prompt_token:
            queued = sum(each.queued_tokens for each in statuses) / done.prompt_token
        else:
            queued = sum(each.waiting for each in statuses) / max(recent.prompts, 1)
        busy = for_prompts * (1 / seconds + queued / BACKLOG_SECONDS)
        rate = recent.prompts * (1 / seconds + queued / BACKLOG_SECONDS)
        needed = estimate.for_prompts(rate, busy, self._ttft_seconds)
        if not (info.role == pb.ROLE_DECODE and done.stream):
            return needed
        context = done.stream_context / done.stream
        costs = costs.through_stages(info.pipeline_parallel or 1)
        kind = estimate.Streams(costs, capacity_of(info), context, info.target_gap_seconds)
        streams = sum(each.pressure.streams + each.waiting for each in statuses)
        for_those_here = math.ceil(streams / max(kind.most(headroom=estimate.LEAST_HEADROOM), 1))
        for_the_rate = kind.workers_for(
            STREAMS_MARGIN * done.stream / seconds, busy, STREAMS_HEADROOM
        )
        return max(needed, for_those_here, for_the_rate)
