"""Holds the requests that have no attempt, until there are workers for them. No I/O or clock."""

from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.lifecycle import Audience, Lifecycle, Phase
from kvrelay_gateway.routing import Router
from kvrelay_proto.v1 import worker_pb2 as pb


class Dispatcher:
    def __init__(self, router: Router, patience_periods: int) -> None:
        self._router = router
        self._patience = patience_periods
        self._waited: dict[Lifecycle, int] = {}

    def submit(self, start: pb.Start, audience: Audience) -> Lifecycle:
        request = Lifecycle(start, audience, self._router, self._route_or_hold)
        self._route_or_hold(request)
        return request

    def retry(self) -> None:
        """Call when a worker has become ready."""
        for request in sorted(self._waited, key=lambda request: request.start.arrival_unix_ns):
            if request.phase is not Phase.QUEUED or request.try_route():
                del self._waited[request]

    def tick(self) -> None:
        self.retry()
        for request in list(self._waited):
            self._waited[request] += 1
            if self._waited[request] > self._patience:
                del self._waited[request]
                request.end(unavailable(self._router))

    def _route_or_hold(self, request: Lifecycle) -> None:
        if not request.try_route():
            self._waited[request] = 0


def unavailable(router: Router) -> ApiError:
    if mismatch := router.mismatch():
        return ApiError(Problem.MISMATCHED, mismatch)
    return ApiError(Problem.UNAVAILABLE, "no decode worker is ready")
