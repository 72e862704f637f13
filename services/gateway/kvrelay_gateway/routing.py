"""Which workers may serve a request, and in which pairs. No I/O."""

import itertools
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.fingerprint import differences
from kvrelay_gateway.demand import Demand
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.limits import Limits
from kvrelay_gateway.placement import Booking, Group, Placement
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

PAIR_FAILURES = 2  # Transfers that fail in a row before their pair is out of service.


@dataclass(frozen=True)
class Rules:
    """`GatewaySettings` explains them."""

    local_prefill: bool = True
    local_prefill_tokens: int = 0
    pull_back: bool = True
    round_robin: bool = False


class Route(NamedTuple):
    decode: Worker | None
    """None if the prompt must first wait for its turn. `Router.decode_for` then chooses."""
    booking: Booking
    """On whichever worker is to compute the prompt, which may be that one."""


class Router:
    def __init__(self, fingerprint: Fingerprint, rules: Rules) -> None:
        self.workers: dict[str, Worker] = {}
        self.rules = rules
        self.limits: Limits | None = None
        """None until a decode worker has been seen. One that is down or gone may be replaced."""
        self.placement = Placement(round_robin=rules.round_robin)
        self._fingerprint = fingerprint  # The gateway's own, which has no weights.
        self._pair_failures: dict[tuple[Worker, Worker], int] = {}
        self._groups: dict[tuple[int, bytes | None], Group] = {}
        self._decoders: list[Worker] | None = None

    def refresh(self) -> None:
        """Call whenever a worker comes, goes, retires or changes state."""
        self._groups, self._decoders = {}, None

    def update_limits(self) -> None:
        members = [worker.info for worker in self.workers.values() if not worker.retired]
        known = [info for info in members if not differences(self._fingerprint, info.fingerprint)]
        if any(info.role == pb.ROLE_DECODE for info in known):
            self.limits = Limits(known)

    def route(
        self, demand: Demand, model: Fingerprint | None, blamed: Sequence[Worker], *, local: bool
    ) -> Route | None:
        """A pair or, failing that or if `local` is true, a decode worker that may do without."""
        model, placement = model or self._fingerprint, self.placement
        decodes, prefills = self._ready(pb.ROLE_DECODE, model), self._ready(pb.ROLE_PREFILL, model)
        if not any(map(demand.fits, decodes.workers)):
            return None

        has_partner = partial(self._has_partner, demand)
        if not local and (prefill := placement.prefill(prefills, has_partner, demand, blamed)):
            waits = self._must_wait_for_turn(prefill, demand)
            decode = None if waits else self.decode_for(prefill, demand, blamed)
            return Route(decode, placement.book(prefill, prefills, demand))
        return self._colocated(decodes, demand, blamed) if self.rules.local_prefill else None

    def last_resort(self, demand: Demand, model: Fingerprint) -> Route | None:
        """A worker that is on its way out, for a stream whose weights no ready worker has."""
        leaving = [
            worker
            for worker in self.workers.values()
            if worker.finishing
            and (worker.info.role, worker.info.fingerprint) == (pb.ROLE_DECODE, model)
        ]
        return self._colocated(Group(pb.ROLE_DECODE, leaving), demand, ())

    def can_route(self, demand: Demand, model: Fingerprint | None) -> bool:
        """Whether `route` would find workers. It books nothing."""
        model = model or self._fingerprint
        decodes, prefills = self._ready(pb.ROLE_DECODE, model), self._ready(pb.ROLE_PREFILL, model)
        if self.rules.local_prefill and any(map(demand.fits_whole, decodes.workers)):
            return True
        return any(self._has_partner(demand, prefill) for prefill in prefills.workers)

    def decode_for(
        self, prefill: Worker, demand: Demand, blamed: Sequence[Worker]
    ) -> Worker | None:
        return self.placement.decode(
            self._partners(prefill),
            lambda each: self.can_pair(prefill, each) and demand.fits(each),
            *(demand, blamed, prefill.info.numerics_id),
        )

    def decoders(self) -> list[Worker]:
        """Those with a prefill worker to pair with or, failing that, those that may do without."""
        if self._decoders is None:
            ready = self._ready(pb.ROLE_DECODE, self._fingerprint).workers
            paired = list(filter(self.is_paired, ready))
            self._decoders = paired or (ready if self.rules.local_prefill else [])
        return self._decoders

    def weights_served(self) -> list[str]:
        """For each set of weights that new requests may get, the id of a decode worker with it."""
        return list({w.info.fingerprint.weights: w.info.id for w in self.decoders()}.values())

    def is_paired(self, decode: Worker) -> bool:
        return any(self.can_pair(prefill, decode) for prefill in self._partners(decode).workers)

    def can_pair(self, prefill: Worker, decode: Worker) -> bool:
        return self._pair_failures.get((prefill, decode), 0) < PAIR_FAILURES

    def transfer_failed(self, prefill: Worker, decode: Worker) -> None:
        if prefill.attached:
            self._pair_failures[prefill, decode] = self._pair_failures.get((prefill, decode), 0) + 1
            self._decoders = None

    def transfer_worked(self, prefill: Worker, decode: Worker) -> None:
        if self._pair_failures.pop((prefill, decode), None):
            self._decoders = None

    def broken_pairs(self) -> list[tuple[Worker, Worker]]:
        return [pair for pair in self._pair_failures if not self.can_pair(*pair)]

    def forget(self, worker: Worker) -> None:
        """Whatever next answers at its address starts afresh."""
        self.placement.forget(worker)
        self._pair_failures = {p: n for p, n in self._pair_failures.items() if worker not in p}
        self.refresh()

    def unavailable(self) -> ApiError:
        """Why there are no decoders."""
        if mismatch := self.mismatch():
            return ApiError(Problem.MISMATCHED, mismatch)
        if self._ready(pb.ROLE_DECODE, None).workers and not self.rules.local_prefill:
            return ApiError(Problem.UNAVAILABLE, "no prefill worker can serve (--no-local-prefill)")
        return ApiError(Problem.UNAVAILABLE, "no decode worker is ready")

    def mismatch(self) -> str:
        """Names a ready worker whose model leaves it with no partner, and why. Else empty."""
        infos = [worker.info for worker in self.workers.values() if worker.ready]
        ready = {(info.role, _model_of(info.fingerprint)): info for info in infos[::-1]}
        models = Counter(model for _, model in ready)
        pairs = [("the gateway", self._fingerprint, info) for info in ready.values()] + [
            (prefill.id, prefill.fingerprint, decode)
            for prefill, decode in itertools.product(ready.values(), repeat=2)
            if (prefill.role, decode.role) == (pb.ROLE_PREFILL, pb.ROLE_DECODE)
            and any(models[_model_of(each.fingerprint)] == 1 for each in (prefill, decode))
        ]
        for name, fingerprint, other in pairs:
            if differing := differences(fingerprint, other.fingerprint):
                return f"{name} and {other.id} refuse to pair: they differ in {differing}"
        return ""

    def _has_partner(self, demand: Demand, prefill: Worker) -> bool:
        decodes = self._partners(prefill).workers if demand.fits(prefill) else ()
        return any(self.can_pair(prefill, decode) and demand.fits(decode) for decode in decodes)

    def _must_wait_for_turn(self, prefill: Worker, demand: Demand) -> bool:
        """Not if decode takes no part, or if it may lack so little that prefill takes none."""
        if not (demand.answers and prefill.has_prompts and prefill.info.protocol.version >= 2):
            return False
        tail, origin = self.rules.local_prefill_tokens, prefill.info.numerics_id
        decodes = self._partners(prefill)
        return not (tail and self.placement.may_hold(decodes, demand, origin, demand.length - tail))

    def _colocated(self, decodes: Group, demand: Demand, blamed: Sequence[Worker]) -> Route | None:
        decode = self.placement.decode(decodes, demand.fits_whole, demand, blamed, None)
        return Route(decode, self.placement.book(decode, decodes, demand)) if decode else None

    def _partners(self, worker: Worker) -> Group:
        other = pb.ROLE_DECODE if worker.info.role == pb.ROLE_PREFILL else pb.ROLE_PREFILL
        return self._ready(other, worker.info.fingerprint)

    def _ready(self, role: pb.Role.ValueType, model: Fingerprint | None) -> Group:
        if (key := (role, model and _model_of(model))) not in self._groups:
            ready = [w for w in self.workers.values() if w.ready and w.info.role == role]
            serving = [w for w in ready if not (model and differences(model, w.info.fingerprint))]
            self._groups[key] = Group(role, serving)
        return self._groups[key]


def _model_of(fingerprint: Fingerprint) -> bytes:
    return fingerprint.SerializeToString()
