"""Takes a worker out of service and back, for a drain, a new role or weights, or a fault."""

import logging
from collections.abc import Callable
from dataclasses import dataclass

from kvrelay.runtime.keepalive import periods_in
from kvrelay.scheduler.events import Ended, Outcome
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay.worker.attempt import Attempt, Reason
from kvrelay.worker.names import role_name
from kvrelay.worker.role import Role
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

UPDATE_SECONDS = 600  # Copying new weights to a GPU and capturing its graphs shows no progress.


@dataclass
class WorkerLifecycle:
    role: Role
    """The current role."""
    other_role: Role
    progress: Callable[[], int]
    is_busy: Callable[[], bool]
    stall_periods: int
    drain_periods: int
    on_change: Callable[[], None] = lambda: None
    shutting_down: bool = False
    _last_progress: int = 0
    _frozen_periods: int = 0
    _drain_left: int | None = None
    _switch_left: int | None = None
    _unfit: bool = False
    """Logits were not finite, and no probe request has succeeded since."""
    _probe: EngineRequest | None = None
    _lacks_weights: bool = False
    _updating: bool = False

    def __post_init__(self) -> None:
        for each in (self.role, self.other_role):
            each.on_engine_ended, each.on_switch_asked = self._on_ended, self.switch

    @property
    def switching(self) -> bool:
        return self._switch_left is not None

    @property
    def is_idle(self) -> bool:
        """Lending prefixes counts as work only until the drain time is up."""
        attempts = self.role.attempts.values()
        if (self._drain_left or 0) < 0:
            return not any(map(_is_of_a_request, attempts))
        return not (attempts or self.role.popular.is_handing_on)

    def publish(self) -> None:
        """Calls `Role.publish`, and then completes a pending role change if it can."""
        self.role.publish()
        self._finish_switch()

    def switch(self) -> None:
        if self._switch_left is None:
            self._switch_left = self.drain_periods
        self._update()
        self._end(pb.Ended.REASON_HANDED_OVER, self.role.is_waiting)
        self.role.context.wake()

    def cordon(self) -> None:
        if self._drain_left is None:
            self._drain_left = self.drain_periods
            self._update()
            self.role.popular.hand_on(self.role.links if self.drain_periods else ())
        self._drain(self.role.is_waiting)

    def uncordon(self) -> None:
        self._drain_left = None
        self.role.popular.stop()
        self._update()

    def lack_weights(self) -> None:
        self._lacks_weights = True
        self._update()

    def have_weights(self) -> None:
        self._lacks_weights = False
        self._update()

    def begin_update(self) -> None:
        """No gateway needs the old weights any more, so there is hardly an attempt to hand over."""
        self._updating = True
        self._update()
        self.hand_over()

    def end_update(self) -> None:
        self._updating = self._lacks_weights = False
        self._frozen_periods = 0
        self._update()
        self.role.give_way_to(self.role)
        self.on_change()

    def hand_over(self) -> None:
        self._end(pb.Ended.REASON_HANDED_OVER)

    def tick(self) -> None:
        self.role.tick()
        self._watch_progress()
        if self._drain_left is not None:
            self._drain_left -= 1
            if self._drain_left < 0:
                self.role.popular.stop()
            self._drain(_is_of_a_request if self._drain_left < 0 else self.role.is_waiting)
        if self._switch_left is not None:
            self._switch_left -= 1
            self._finish_switch()
        self._probe_if_unfit()

    def _drain(self, chosen: Callable[[Attempt], bool]) -> None:
        """Hands attempts over. With `stays_on_drain`, asks the gateway to move one if it can."""
        for attempt in filter(chosen, self.role.attempts.values()):
            if attempt.stays_on_drain:
                attempt.tell(leaving=pb.Event.Leaving())
        self._end(pb.Ended.REASON_HANDED_OVER, lambda a: chosen(a) and not a.stays_on_drain)

    def _finish_switch(self) -> None:
        """Changes role once no prompt, transfer or tier write is under way, or time has run out."""
        if self._switch_left is None:
            return
        attempts, context = self.role.attempts.values(), self.role.context
        # With no prefix cache, moving a stream recomputes its prompt, so streams finish here.
        cached = context.info.cache_space
        may_go = all(cached and self.role.can_hand_over(attempt) for attempt in attempts)
        if self._switch_left >= 0 and (not may_go or context.offload.is_writing()):
            return
        self._switch_left = None
        self.hand_over()
        if self._probe:  # The next tick sends another, through the new role's scheduler.
            self.role.scheduler.cancel(self._probe)
        self.role.give_way_to(self.other_role)
        self.role, self.other_role, self._probe = self.other_role, self.role, None
        log.info("it is now a %s worker", role_name(self.role.kind))
        self._update()
        self.on_change()

    @property
    def _most_frozen(self) -> int:
        return self.stall_periods + periods_in(UPDATE_SECONDS) * self._updating

    def _watch_progress(self) -> None:
        """Detects a stall. The kernels count progress within a step, so a long step is not one."""
        progress = self.progress()
        frozen = self.is_busy() and progress == self._last_progress
        self._last_progress = progress
        self._frozen_periods = self._frozen_periods + 1 if frozen else 0
        self._update()
        if self._frozen_periods == self._most_frozen:
            for attempt in self.role.attempts.values():
                waits = self.role.is_waiting(attempt)
                awaited = "admission" if waits else self.role.scheduler.awaited_by(attempt.request)
                log.error("request %s is stuck, waiting for %s", attempt.request_id, awaited)
            self._end(pb.Ended.REASON_STALLED)

    def _on_ended(self, event: Ended) -> None:
        if event.request is self._probe:
            self._probe, self._unfit = None, event.outcome is not Outcome.DONE
            self._update()
        elif event.outcome is Outcome.NOT_FINITE:
            self._unfit = True
            self._update()
            self._probe_if_unfit()

    def _probe_if_unfit(self) -> None:
        """Computes one token, to tell a broken worker from a request that would overflow on any."""
        if self._unfit and self._probe is None:
            self._probe = EngineRequest([0], SamplingParams(max_tokens=1))
            self.role.scheduler.submit(self._probe)
            self.role.context.wake()

    def _update(self) -> None:
        state, message = pb.Condition.STATE_READY, "ready again"
        if self._frozen_periods >= self._most_frozen:
            state, message = pb.Condition.STATE_STALLED, "stalled: a step is making no progress"
        elif self.switching:
            state, message = pb.Condition.STATE_SWITCHING, "changing its role"
        elif self._updating:
            state, message = pb.Condition.STATE_SWITCHING, "changing its weights"
        elif self._drain_left is not None:
            state, message = pb.Condition.STATE_DRAINING, "draining"
        elif self._unfit:
            state, message = pb.Condition.STATE_UNFIT, "out of service: logits were not finite"
        elif self._lacks_weights:
            state, message = pb.Condition.STATE_UNFIT, "loading the weights of the latest update"
        if state != self.role.state:
            unfit = self._unfit and state == pb.Condition.STATE_UNFIT
            faulty = unfit or state == pb.Condition.STATE_STALLED
            log.log(logging.ERROR if faulty else logging.INFO, message)
            self.role.announce(state)
            self.on_change()

    def _end(self, reason: Reason, chosen: Callable[[Attempt], bool] = bool) -> None:
        for attempt in list(filter(chosen, self.role.attempts.values())):
            self.role.end(attempt, reason)
            self.role.context.wake()
        self.role.publish()


def _is_of_a_request(attempt: Attempt) -> bool:
    return attempt.part != pb.PART_PREFIX
