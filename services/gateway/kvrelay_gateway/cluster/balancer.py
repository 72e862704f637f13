"""Moves a worker to the role that is under more pressure. No I/O or clock.

Gateways do not coordinate. They all decide by the workers' own reports, choose the same
worker, and measure again when any worker changes. A role's first address is never chosen.
"""

import logging
import math
from collections import deque
from collections.abc import Callable, Collection, Sequence
from typing import NamedTuple

from kvrelay.cache.proto import capacity_of
from kvrelay.worker.names import SWITCHING_ROLES, role_name
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

WINDOW_PERIODS = 8
WINDOWS_IN_A_ROW = 5  # Moves begin after this many windows agree. Then each window makes one.
HIGH_PRESSURE = 0.8  # Above this, queues grow quickly.
MARGIN = 0.1  # Less than this between two pressures is noise.
HORIZON_SECONDS = 30.0  # How long a load is assumed to last when a switch's gain is estimated.
LEAST_SWITCH_SECONDS = 0.5
HALF_LIFE_SECONDS = (
    60.0  # A measured switch time decays, or one slow switch would block all others.
)

TakeRole = Callable[[Worker, pb.Role.ValueType], None]


class Reports(NamedTuple):
    """One worker's status at the start and at the end of a window."""

    info: pb.WorkerInfo
    then: pb.WorkerStatus
    now: pb.WorkerStatus

    def rise(self, counter: str) -> float:
        return float(getattr(self.now.pressure, counter) - getattr(self.then.pressure, counter))


class Move(NamedTuple):
    worker: Worker
    role: pb.Role.ValueType
    reason: str


class Balancer:
    def __init__(
        self, workers: Collection[Worker], take_role: TakeRole, *, needs_prefill: bool = False
    ) -> None:
        self._workers = workers
        self._take_role = take_role
        self._needs_prefill = needs_prefill
        self._boots: set[str] = set()
        self._members: list[tuple[Worker, pb.WorkerInfo]] = []
        self._window = list[list[pb.WorkerStatus]]()
        self._called_for = deque[int | None](maxlen=WINDOWS_IN_A_ROW)

    def tick(self) -> None:
        ready = sorted((w for w in self._workers if w.ready), key=lambda worker: worker.address)
        members = [(worker, worker.info) for worker in ready]
        boots = {worker.info.boot_id for worker in self._workers if worker.attached}
        # Balancing needs identical workers, for equal outputs and comparable pressures.
        kinds = {(w.info.numerics_id, w.info.fingerprint.SerializeToString()) for w in ready}
        if boots != self._boots or len(kinds) != 1:
            self._called_for.clear()
        self._boots = boots
        switching = any(
            w.attached and w.state == pb.Condition.STATE_SWITCHING for w in self._workers
        )
        if members != self._members or len(kinds) != 1 or switching:
            self._members = members
            self._window.clear()
            return
        self._window.append([worker.status for worker in ready])
        # In a large fleet, an idle worker reports less often.
        if len(self._window) <= max(WINDOW_PERIODS, *(2 * w.pace.idle_periods for w in ready)):
            return
        move = self._best_move(ready)
        self._called_for.append(move.role if move else None)
        self._window.clear()
        if move and self._called_for.count(move.role) == WINDOWS_IN_A_ROW:
            info = move.worker.info
            log.info("%s is to take the %s role: %s", info.id, role_name(move.role), move.reason)
            self._take_role(move.worker, move.role)

    def _best_move(self, ready: Sequence[Worker]) -> Move | None:
        ends = zip(ready, self._window[0], self._window[-1], strict=True)
        reports = {worker: Reports(worker.info, then, now) for worker, then, now in ends}
        if not all(each.rise("elapsed_seconds") > 0 for each in reports.values()):
            return None
        teams = {role: [w for w in ready if w.info.role == role] for role in SWITCHING_ROLES}
        if empty := next((role for role, team in teams.items() if not team), None):
            # Its last worker has died, or has restarted in its first role.
            busy = any(each.rise("steps") for each in reports.values())
            needed = empty == pb.ROLE_DECODE or self._needs_prefill or busy
            return Move(ready[-1], empty, "it has no worker") if needed and ready[1:] else None
        pressure = {
            role: sum(_pressure(reports[worker]) for worker in team) / len(team)
            for role, team in teams.items()
        }
        spare, needy = sorted(SWITCHING_ROLES, key=pressure.__getitem__)
        givers, takers = len(teams[spare]), len(teams[needy])
        if givers < 2 or pressure[needy] < HIGH_PRESSURE:
            return None
        streams = sum(worker.status.pressure.streams for worker in teams[needy])
        if needy == pb.ROLE_DECODE and streams <= takers:  # One stream cannot be shared.
            return None
        if (giving := pressure[spare] * givers / (givers - 1)) + MARGIN > pressure[needy]:
            return None
        after = max(giving, pressure[needy] * takers / (takers + 1))
        worker, gain = teams[spare][-1], (pressure[needy] - after) * (takers + 1) * HORIZON_SECONDS
        if gain <= (cost := _cost(worker, ready)):
            return None
        reason = f"pressure is {pressure[needy]:.2f} there, against {pressure[spare]:.2f}"
        return Move(worker, needy, f"{reason}, so it gains {gain:.1f} s of a worker for {cost:.1f}")


def _pressure(reports: Reports) -> float:
    """Load as a share of the worker's capacity: 1 means full, and it is linear in load."""
    info, now, steps = reports.info, reports.now, reports.rise("steps")
    seconds, elapsed = reports.rise("step_seconds"), reports.rise("elapsed_seconds")
    if info.role == pb.ROLE_PREFILL:
        speed = now.prompt_tokens_per_second
        return seconds / elapsed + (now.queued_tokens / speed / HORIZON_SECONDS if speed else 0)
    # A decode worker is always busy with even one stream, so each step's fixed cost is left out.
    target = info.target_gap_seconds
    fixed = min(now.pressure.fixed_step_seconds, target / 2)
    working = (seconds - steps * fixed) / elapsed / (1 - fixed / target)
    # Its queue and reservations are ignored, since they also grow when prefill is slow.
    tokens = now.pressure.prompt_tokens + now.pressure.answer_tokens
    streams = now.pressure.streams
    blocks = streams * capacity_of(info).blocks_needed(tokens // max(streams, 1))
    full = max(streams / info.max_sequences, blocks / info.kv_blocks_total)
    return max(working, seconds / max(steps, 1) / target, full)


def _cost(worker: Worker, ready: Sequence[Worker]) -> float:
    """The cost of a switch in worker-seconds: the downtime, plus recomputing its streams' KV."""
    own, speed = worker.status.pressure, max(w.status.prompt_tokens_per_second for w in ready)
    out = max(LEAST_SWITCH_SECONDS, *(_remembered_switch(w.status.pressure) for w in ready))
    return out + ((own.prompt_tokens + own.answer_tokens) / speed if speed else 0)


def _remembered_switch(pressure: pb.Pressure) -> float:
    age = pressure.elapsed_seconds - pressure.switched_at_seconds
    return pressure.switch_seconds / math.exp2(min(age / HALF_LIFE_SECONDS, 64))
