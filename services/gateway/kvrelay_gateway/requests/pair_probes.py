"""Tries a tiny request on each pair whose transfers kept failing, until one gets through."""

import logging

from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.requests.events import Interruption, RequestEvent
from kvrelay_gateway.requests.lifecycle import Lifecycle
from kvrelay_gateway.requests.phases import Phase
from kvrelay_gateway.routing.router import Router, RoutingConfig
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)


class PairProbes:
    def __init__(self, router: Router) -> None:
        self._router = router
        self._probes: dict[tuple[Worker, Worker], Probe] = {}

    def tick(self) -> None:
        broken = self._router.broken_pairs()
        for pair in [pair for pair in self._probes if pair not in broken]:
            self._probes.pop(pair).request.end(ApiError(Problem.ABORTED, "no longer needed"))
        for pair in broken:
            if pair not in self._probes:
                log.error("KV transfer from %s to %s is down", *(worker.info.id for worker in pair))
            if pair not in self._probes or self._probes[pair].request.phase is Phase.ENDED:
                self._probes[pair] = Probe(self._router, *pair)
            if self._probes[pair].request.phase is Phase.QUEUED:
                self._probes[pair].try_route()


class Probe:
    """Runs one tiny request through one pair of workers, as its output handler and owner."""

    def __init__(self, router: Router, prefill: Worker, decode: Worker, tokens: int = 1) -> None:
        self.failure = ""
        self._router = router
        self._pair = prefill, decode
        self._only_them = Router(decode.info.fingerprint, RoutingConfig(local_prefill=False))
        self._only_them.workers = {worker.address: worker for worker in self._pair}
        start = pb.Start(
            request_id="probe",
            prompt=[0] * tokens,
            choices=[pb.Start.Choice()],
            sampling=pb.Sampling(max_tokens=2, repetition_penalty=1),
            resumed=True,
            skip_cache=True,
        )
        self.request = Lifecycle(start, self, self._only_them, self)

    def try_route(self) -> bool:
        self._only_them.refresh()
        return self.request.try_route()

    def on_progress(self, news: RequestEvent) -> None:
        if isinstance(news, Interruption):
            self.failure = news.detail or news.reason

    def on_scored(self, token: pb.Token) -> None:
        pass

    def on_token(self, token: pb.Token) -> bool:
        return bool(token.finish_reason)

    def on_end(self, error: ApiError | None) -> None:
        if error:
            self.failure = self.failure or str(error)
            return
        if self._pair in self._router.broken_pairs():
            log.info("KV transfer from %s to %s is up", *(worker.info.id for worker in self._pair))
        self._router.transfer_worked(*self._pair)

    def on_interrupted(self, request: Lifecycle) -> None:
        request.end(ApiError(Problem.UNAVAILABLE, "the probe failed"))

    def on_settled(self, request: Lifecycle) -> None:
        pass
