"""Takes a worker out of service and back: for a drain, a stall or bad logits. No I/O or clock."""

import logging
from collections.abc import Callable

from kvrelay.engine.job import Ended, Job, Note, Outcome, Part, Sampling
from kvrelay.worker.role import Attempt, Reason, Role
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self, role: Role, progress: Callable[[], int], stall_periods: int, drain_periods: int
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.shutting_down = False
        self._role = role
        self._scheduler = role.scheduler
        self._progress = progress
        self._stall_periods = stall_periods
        self._drain_periods = drain_periods
        self._last_progress = 0
        self._frozen_periods = 0
        self._drain_left: int | None = None
        self._unfit = False
        self._probe: Job | None = None
        role.overhear = self._on_note

    def cordon(self) -> None:
        if self._drain_left is None:
            self._drain_left = self._drain_periods
        self._update()
        waiting = self._scheduler.is_waiting
        self._end(pb.Ended.REASON_HANDED_OVER, lambda attempt: waiting(attempt.job))

    def uncordon(self) -> None:
        self._drain_left = None
        self._update()

    def hand_over(self) -> None:
        self._end(pb.Ended.REASON_HANDED_OVER)

    def tick(self) -> None:
        self._role.tick()
        self._watch_progress()
        if self._drain_left is not None:
            self._drain_left -= 1
            if self._drain_left < 0:
                self.hand_over()
        self._probe_if_unfit()

    def _watch_progress(self) -> None:
        """Busy is not stalled: the count rises all through a step, however long that is."""
        progress = self._progress()
        frozen = self._scheduler.stepping and progress == self._last_progress
        self._last_progress = progress
        self._frozen_periods = self._frozen_periods + 1 if frozen else 0
        self._update()
        if self._frozen_periods == self._stall_periods:
            for attempt in self._role.attempts.values():
                awaited = self._scheduler.awaited_by(attempt.job)
                log.error("request %s is stuck, waiting for %s", attempt.request_id, awaited)
            self._end(pb.Ended.REASON_STALLED)

    def _on_note(self, note: Note) -> None:
        if not isinstance(note, Ended):
            return
        if note.job is self._probe:
            self._probe, self._unfit = None, note.outcome is not Outcome.DONE
            self._update()
        elif note.outcome is Outcome.NOT_FINITE:
            self._unfit = True
            self._update()
            self._probe_if_unfit()

    def _probe_if_unfit(self) -> None:
        """A plain token tells a broken worker from a request that overflows any worker."""
        if self._unfit and self._probe is None:
            self._probe = Job(Part.PROMPT, [0], Sampling(max_tokens=1))
            self._scheduler.submit(self._probe)
            self._role.equipment.wake()

    def _update(self) -> None:
        state, words = pb.Condition.STATE_READY, "ready again"
        if self._frozen_periods >= self._stall_periods:
            state, words = pb.Condition.STATE_STALLED, "stalled: a step is making no progress"
        elif self._drain_left is not None:
            state, words = pb.Condition.STATE_DRAINING, "draining"
        elif self._unfit:
            state, words = pb.Condition.STATE_UNFIT, "out of service: logits were not finite"
        if state != self._role.state:
            expected = state in (pb.Condition.STATE_READY, pb.Condition.STATE_DRAINING)
            log.log(logging.INFO if expected else logging.ERROR, words)
            self._role.announce(state)
            self.on_change()

    def _end(self, reason: Reason, chosen: Callable[[Attempt], bool] = bool) -> None:
        for attempt in list(filter(chosen, self._role.attempts.values())):
            self._role.end(attempt, reason)
            self._role.equipment.wake()
        self._role.publish()
