"""Takes a worker out of service and back: to drain, to change its role, or for a fault.

No I/O or clock.
"""

import logging
from collections.abc import Callable

from kvrelay.engine.job import Ended, Job, Note, Outcome, Part, Sampling
from kvrelay.worker.attempt import Attempt, Reason
from kvrelay.worker.names import role_name
from kvrelay.worker.role import Role
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class Upkeep:
    def __init__(
        self,
        role: Role,
        other_role: type[Role],
        progress: Callable[[], int],
        stall_periods: int,
        drain_periods: int,
    ) -> None:
        self.on_change: Callable[[], None] = lambda: None
        self.shutting_down = False
        self.role = role
        """The present one."""
        self._other_role = other_role
        self._scheduler = role.scheduler
        self._progress = progress
        self._stall_periods = stall_periods
        self._drain_periods = drain_periods
        self._last_progress = 0
        self._frozen_periods = 0
        self._drain_left: int | None = None
        self._switch_left: int | None = None
        self._unfit = False
        self._probe: Job | None = None
        role.overhear, role.on_switch_asked = self._on_note, self.switch

    @property
    def switching(self) -> bool:
        return self._switch_left is not None

    def publish(self) -> None:
        """`Role.publish`, for the engine to call. A change of role ends here or at a tick."""
        self.role.publish()
        self._finish_switch()

    def switch(self) -> None:
        if self._switch_left is None:
            self._switch_left = self._drain_periods
        self._update()
        self._end(pb.Ended.REASON_HANDED_OVER, self.role.is_waiting)
        self.role.equipment.wake()

    def cordon(self) -> None:
        if self._drain_left is None:
            self._drain_left = self._drain_periods
        self._update()
        self._drain(self.role.is_waiting)

    def uncordon(self) -> None:
        self._drain_left = None
        self._update()

    def hand_over(self) -> None:
        self._end(pb.Ended.REASON_HANDED_OVER)

    def tick(self) -> None:
        self.role.tick()
        self._watch_progress()
        if self._drain_left is not None:
            self._drain_left -= 1
            self._drain(bool if self._drain_left < 0 else self.role.is_waiting)
        if self._switch_left is not None:
            self._switch_left -= 1
            self._finish_switch()
        self._probe_if_unfit()

    def _drain(self, chosen: Callable[[Attempt], bool]) -> None:
        """Only its gateway knows whether another worker can take an attempt, so it is asked."""
        for attempt in filter(chosen, self.role.attempts.values()):
            if attempt.stays_on_drain:
                attempt.tell(leaving=pb.Event.Leaving())
        self._end(
            pb.Ended.REASON_HANDED_OVER, lambda each: chosen(each) and not each.stays_on_drain
        )

    def _finish_switch(self) -> None:
        """Streams go on until the last prompt, transfer and write has ended."""
        if self._switch_left is None:
            return
        jobs, equipment = self.role.attempts, self.role.equipment
        # With no cache, a stream that is handed over has its whole prompt computed again.
        may_go = (
            all(map(self._scheduler.is_answering, jobs)) if equipment.info.cache_space else not jobs
        )
        if self._switch_left >= 0 and (not may_go or equipment.is_writing()):
            return
        self._switch_left = None
        self.hand_over()
        self.role, self._other_role = self.role.give_way_to(self._other_role), type(self.role)
        self.role.overhear, self.role.on_switch_asked = self._on_note, self.switch
        log.info("it is now a %s worker", role_name(self.role.kind))
        self._update()
        self.on_change()

    def _watch_progress(self) -> None:
        """Busy is not stalled: the count rises all through a step, however long that is."""
        progress = self._progress()
        busy = self._scheduler.stepping or self._scheduler.drafting
        frozen = busy and progress == self._last_progress
        self._last_progress = progress
        self._frozen_periods = self._frozen_periods + 1 if frozen else 0
        self._update()
        if self._frozen_periods == self._stall_periods:
            for attempt in self.role.attempts.values():
                waits = self.role.is_waiting(attempt)
                awaited = "admission" if waits else self._scheduler.awaited_by(attempt.job)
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
            self.role.equipment.wake()

    def _update(self) -> None:
        state, words = pb.Condition.STATE_READY, "ready again"
        if self._frozen_periods >= self._stall_periods:
            state, words = pb.Condition.STATE_STALLED, "stalled: a step is making no progress"
        elif self.switching:
            state, words = pb.Condition.STATE_SWITCHING, "changing its role"
        elif self._drain_left is not None:
            state, words = pb.Condition.STATE_DRAINING, "draining"
        elif self._unfit:
            state, words = pb.Condition.STATE_UNFIT, "out of service: logits were not finite"
        if state != self.role.state:
            faulty = state in (pb.Condition.STATE_STALLED, pb.Condition.STATE_UNFIT)
            log.log(logging.ERROR if faulty else logging.INFO, words)
            self.role.announce(state)
            self.on_change()

    def _end(self, reason: Reason, chosen: Callable[[Attempt], bool] = bool) -> None:
        for attempt in list(filter(chosen, self.role.attempts.values())):
            self.role.end(attempt, reason)
            self.role.equipment.wake()
        self.role.publish()
