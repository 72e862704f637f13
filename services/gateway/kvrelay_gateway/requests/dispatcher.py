"""A gateway's requests: when each gets an attempt, and which are aborted. No I/O or clock."""

import copy
from collections import Counter
from collections.abc import Callable, Sequence

from kvrelay.runtime.aborts import Aborts, concerns
from kvrelay.runtime.keepalive import periods_in
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.requests.events import OutputHandler
from kvrelay_gateway.requests.lifecycle import ABORTED, Lifecycle
from kvrelay_gateway.requests.pair_probes import PairProbes
from kvrelay_gateway.requests.phases import Phase
from kvrelay_gateway.requests.prefixes import hand_on
from kvrelay_gateway.routing.pacer import Pacer
from kvrelay_gateway.routing.router import Router
from kvrelay_gateway.routing.worker import Worker
from kvrelay_gateway.text.placed_medium import PlacedMedium
from kvrelay_proto.v1 import worker_pb2 as pb

RESUMES_AT_ONCE = 16
SWITCH_WAIT_SECONDS = 300  # For new weights, once the requests on the old ones have ended.


class Dispatcher:
    """Limits how many requests may be resuming at once after a worker is lost.

    Requests that one more loss would fail resume one at a time, so that one which crashes workers
    cannot fail the others.
    """

    def __init__(self, router: Router, *, new_wait_periods: int, resume_wait_periods: int) -> None:
        """The waits are how many keepalive periods a request may go without a worker."""
        self.requests: dict[str, list[Lifecycle]] = {}
        """By request id, with one life cycle for each prompt."""
        self._router = router
        self._new_wait_periods = new_wait_periods
        self._resume_wait_periods = resume_wait_periods
        self._waited: dict[Lifecycle, int] = {}  # Queued requests, and periods waited.
        self._waited_for_update = Counter[Lifecycle]()
        self._resuming: dict[Lifecycle, bool] = {}  # True if one more loss fails it.
        self._aborts = Aborts()
        self._probes = PairProbes(router)
        self.pacer = Pacer(router)

    def submit(
        self, start: pb.Start, output: OutputHandler, media: Sequence[PlacedMedium] = ()
    ) -> Lifecycle:
        if self._aborts.cover(start.request_id, start.tenant):
            raise ApiError(*ABORTED)
        request = Lifecycle(start, output, self._router, self, media)
        self.requests.setdefault(start.request_id, []).append(request)
        self.on_interrupted(request)
        return request

    def abort(self, request_id: str, tenant: str = "") -> None:
        """With a tenant, only if the request is its own."""
        self._aborts.add(abort := pb.Abort(request_id=request_id, tenant=tenant))
        for worker in self._router.workers.values():
            worker.send(pb.Command(abort=abort))
        self._end_aborted(abort)

    def attach(
        self, worker: Worker, info: pb.WorkerInfo, send: Callable[[pb.Command], None]
    ) -> None:
        worker.attach(info, send)
        for abort in self._aborts:
            worker.send(pb.Command(abort=abort))
        self.pacer.greet(worker)

    def detach(self, worker: Worker) -> None:
        if worker.open_attempts:
            self.pacer.check_on_all()
        try:
            self._router.forget(worker)
        finally:
            worker.detach()
        self._route_queued()

    def receive(self, worker: Worker, event: pb.Event) -> None:
        if event.attempt:
            worker.receive(event)
        elif event.HasField("condition"):
            worker.state = event.condition.state
            self._router.refresh()
            self._route_queued()
        elif event.HasField("cache"):
            self._router.placement.update_cache(worker, event.cache)
        elif event.HasField("info"):  # Any attempt that is open on it is about to be handed over.
            self._router.forget(worker)
            worker.info = event.info
        elif event.HasField("hand_on"):
            hand_on(self._router, worker, copy.copy(event.hand_on))
        elif event.HasField("aborted"):
            self._end_aborted(event.aborted)

    def tick(self) -> None:
        self._aborts.tick()
        self._probes.tick()
        self.pacer.tick()
        self._router.update_seat()
        self._route_queued()
        unserved = not self._router.decoders()
        for request in list(self._waited):
            if request not in self._waited:
                continue
            if self._router.is_updating_to(request.start.weights):
                self._await_update(request)
            elif unserved or self._has_turn(request):
                self._waited[request] += 1
                timeout = (
                    self._resume_wait_periods if request.start.resumed else self._new_wait_periods
                )
                if self._waited[request] > timeout:
                    request.end(self._router.unavailable())

    def on_interrupted(self, request: Lifecycle) -> None:
        self._waited[request] = 0
        self._pass_on_turn(request)
        if request in self._waited:
            self._route(request)

    def on_settled(self, request: Lifecycle) -> None:
        siblings = self.requests.get(request.start.request_id, [])
        if request.phase is Phase.ENDED and request in siblings:
            siblings.remove(request)
            if not siblings:
                del self.requests[request.start.request_id]
            self._waited.pop(request, None)
            self._waited_for_update.pop(request, None)
        self._pass_on_turn(request)

    def _await_update(self, request: Lifecycle) -> None:
        self._waited_for_update[request] += 1
        seconds = request.start.weights.drain_seconds + SWITCH_WAIT_SECONDS
        if self._waited_for_update[request] > periods_in(seconds):
            message = f"no worker has taken the new weights in {seconds:g} s"
            request.end(ApiError(Problem.UNAVAILABLE, message))

    def _pass_on_turn(self, request: Lifecycle) -> None:
        had_turn = self._resuming.pop(request, None) is not None
        if had_turn and (following := next(filter(self._has_turn, self._waited), None)):
            self._route(following)

    def _end_aborted(self, abort: pb.Abort) -> None:
        for request in list(self.requests.get(abort.request_id, ())):
            if concerns(abort, request.start.request_id, request.start.tenant):
                request.end(ApiError(*ABORTED))

    def _route_queued(self) -> None:
        for request in sorted(self._waited, key=lambda queued: queued.start.arrival_unix_ns):
            self._route(request)

    def _route(self, request: Lifecycle) -> None:
        if self._has_turn(request) and request.try_route():
            del self._waited[request]
            if request.failures.losses_in_a_row:
                self._resuming[request] = request.failures.is_last_chance

    def _has_turn(self, request: Lifecycle) -> bool:
        if not request.failures.losses_in_a_row:
            return True
        if len(self._resuming) >= RESUMES_AT_ONCE:
            return False
        return not (request.failures.is_last_chance and any(self._resuming.values()))
