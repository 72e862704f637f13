"""Which workers may serve a request, and in which pairs. No I/O."""

import itertools
from collections import Counter
from collections.abc import Iterable
from dataclasses import dataclass
from functools import partial
from typing import NamedTuple

from kvrelay.runtime.catalog import is_due
from kvrelay.runtime.fingerprint import differences
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.routing.group import Seat, WorkerGroup
from kvrelay_gateway.routing.lenders import Lenders, Offer, is_alike
from kvrelay_gateway.routing.limits import Limits
from kvrelay_gateway.routing.placement import Booking, Placement, Reach
from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

PAIR_FAILURES = 2  # Transfers that fail in a row before their pair is out of service.
ENCODERS_TRIED = 2  # After so many fail a request in a row, whoever computes its prompt encodes.


@dataclass(frozen=True)
class RoutingConfig:
    """The routing flags, which `GatewaySettings` documents."""

    local_prefill: bool = True
    local_prefill_tokens: int = 0
    pull_back: bool = True
    round_robin: bool = False


class Route(NamedTuple):
    decode: Worker | None
    """None if the prompt must first wait for its turn. `Router.decode_for` then chooses."""
    booking: Booking
    """On the worker that computes the prompt, which is `decode` in colocated serving."""


class Router:
    def __init__(self, fingerprint: Fingerprint, rules: RoutingConfig) -> None:
        self.workers: dict[str, Worker] = {}
        self.rules = rules
        self.limits: Limits | None = None
        """None until a decode worker is seen. Workers that are down still count toward it."""
        self.placement = Placement(round_robin=rules.round_robin)
        self._fingerprint = fingerprint  # The gateway's own, which has no weights.
        self._pair_failures: dict[tuple[Worker, Worker], int] = {}
        self._groups: dict[tuple[int, bytes | None], WorkerGroup] = {}
        self._decoders: list[Worker] | None = None
        self._updating: dict[int, bool] = {}  # By the weights' stamp.
        self._lenders: Lenders | None = None
        self._mismatch: str | None = None
        self._limits_are_current = False
        self._seat = Seat()

    def refresh(self) -> None:
        """Call whenever a worker comes, goes, retires or changes state."""
        self._groups, self._decoders, self._updating, self._lenders = {}, None, {}, None
        self._mismatch, self._limits_are_current = None, False

    def update_seat(self) -> None:
        """By the worker that knows the most gateways, since one that has just started knows few."""
        statuses = (each.status for each in self.workers.values() if each.ready)
        status = max(statuses, key=lambda each: each.gateways, default=pb.WorkerStatus())
        if (seat := Seat(status.gateway_rank, status.gateways or 1)) != self._seat:
            self._seat, self._groups = seat, {}

    def update_limits(self) -> None:
        if self._limits_are_current:
            return
        self._limits_are_current = True
        members = [worker.info for worker in self.workers.values() if not worker.retired]
        known = [info for info in members if not differences(self._fingerprint, info.fingerprint)]
        if any(info.role == pb.ROLE_DECODE for info in known):
            self.limits = Limits(known)

    def route(self, request: RoutingRequest, *, local: bool = False) -> Route | None:
        """Chooses a pair. With none, or with `local`, a decode worker computes the prompt too."""
        model, placement = request.model or self._fingerprint, self.placement
        decodes, prefills = self._ready(pb.ROLE_DECODE, model), self._ready(pb.ROLE_PREFILL, model)
        if not any(map(request.fits, decodes.workers)):
            return None

        has_partner, reach = partial(self._has_partner, request), self._reach(request)
        if not local and (prefill := placement.prefill(prefills, has_partner, request, reach)):
            waits = self._must_wait_for_turn(prefill, request)
            decode = None if waits else self.decode_for(prefill, request)
            return Route(decode, placement.book(prefill, prefills, request, reach))
        return self._colocated(decodes, request) if self.rules.local_prefill else None

    def is_updating_to(self, weights: pb.Weights) -> bool:
        """Whether some worker is about to take them. One that must first load them is unfit."""
        if weights.stamp not in self._updating:
            self._updating[weights.stamp] = any(
                (each.ready or (each.attached and each.state == pb.Condition.STATE_SWITCHING))
                and is_due(weights, each.info)
                for each in self.workers.values()
            )
        return self._updating[weights.stamp]

    def last_resort(self, request: RoutingRequest) -> Route | None:
        """Chooses a draining worker, for a stream whose weights no ready worker has."""
        leaving = [
            worker
            for worker in self.workers.values()
            if worker.finishing
            and (worker.info.role, worker.info.fingerprint) == (pb.ROLE_DECODE, request.model)
        ]
        return self._colocated(WorkerGroup(pb.ROLE_DECODE, leaving, Seat()), request)

    def can_route(self, request: RoutingRequest) -> bool:
        """Whether `route` would find workers. It books nothing."""
        model = request.model or self._fingerprint
        decodes, prefills = self._ready(pb.ROLE_DECODE, model), self._ready(pb.ROLE_PREFILL, model)
        if self.rules.local_prefill and any(map(request.fits_whole, decodes.workers)):
            return True
        return any(self._has_partner(request, prefill) for prefill in prefills.workers)

    def decode_for(self, prefill: Worker, request: RoutingRequest) -> Worker | None:
        def eligible(decode: Worker) -> bool:
            return self.can_pair(prefill, decode) and request.fits(decode)

        origin = prefill.info.numerics_id
        return self.placement.decode(self._partners(prefill), eligible, request, origin)

    def offer(
        self, request: RoutingRequest, like: pb.WorkerInfo, but: Worker | None = None
    ) -> Offer | None:
        """The longest prefix of the prompt that a worker `like` this could pull."""
        self._lenders = self._lenders or self.placement.lenders_among(self.workers.values())
        return self._lenders.best(request, like, but) if self.rules.pull_back else None

    def heir_of(self, leaving: Worker) -> Worker | None:
        """The like worker of its role with the most empty room. In a rollout that is a new one."""
        info = leaving.info
        ready = self._ready(info.role, info.fingerprint).workers if self.rules.pull_back else ()
        able = (
            each
            for each in ready
            if each.info.cache_space == info.cache_space and is_alike(info, each.info)
        )
        return max(able, key=lambda each: (each.empty_tokens, -each.load), default=None)

    def encoders(self, request: RoutingRequest, model: Fingerprint | None = None) -> list[Worker]:
        """Those that have not just failed the request, and that have the tower of this model."""
        if sum(each.info.role == pb.ROLE_ENCODE for each in request.blamed) >= ENCODERS_TRIED:
            return []
        ready = self._ready(pb.ROLE_ENCODE, self._fingerprint).workers
        usable = [each for each in ready if request.fits(each) and each not in request.blamed]
        return [
            each for each in usable if not (model and differences(each.info.fingerprint, model))
        ]

    def decoders(self) -> list[Worker]:
        """The decode workers that have a prefill partner, or else all that may serve colocated."""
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
        alike = prefill.info.cache_groups == decode.info.cache_groups
        return alike and self._pair_failures.get((prefill, decode), 0) < PAIR_FAILURES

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
        """Drops what is known of a worker, since another process may take over its address."""
        self.placement.forget(worker)
        self._pair_failures = {p: n for p, n in self._pair_failures.items() if worker not in p}
        self.refresh()

    def unavailable(self) -> ApiError:
        """The error that explains why `decoders` is empty."""
        if mismatch := self.mismatch():
            return ApiError(Problem.MISMATCHED, mismatch)
        if self._ready(pb.ROLE_DECODE, None).workers and not self.rules.local_prefill:
            return ApiError(Problem.UNAVAILABLE, "no prefill worker can serve (--no-local-prefill)")
        errors = (each.status.weights_error for each in self.workers.values() if each.attached)
        why = "; they cannot load the weights of the latest update" * any(errors)
        return ApiError(Problem.UNAVAILABLE, f"no decode worker is ready{why}")

    def mismatch(self) -> str:
        """Describes a ready worker whose model or cache fits no partner's, or else is empty."""
        if self._mismatch is None:
            self._mismatch = self._find_mismatch()
        return self._mismatch

    def _find_mismatch(self) -> str:
        infos = [worker.info for worker in self.workers.values() if worker.ready]
        ready = {(info.role, _model_of(info.fingerprint)): info for info in infos[::-1]}

        def kinds(role: pb.Role.ValueType) -> Iterable[pb.WorkerInfo]:
            return {str(info.cache_groups): info for info in infos if info.role == role}.values()

        models = Counter(model for _, model in ready)
        pairs = [("the gateway", self._fingerprint, info) for info in ready.values()] + [
            (prefill.id, prefill.fingerprint, decode)
            for prefill, decode in itertools.product(ready.values(), repeat=2)
            if (prefill.role, decode.role) == (pb.ROLE_PREFILL, pb.ROLE_DECODE)
            and any(models[_model_of(each.fingerprint)] == 1 for each in (prefill, decode))
        ]
        decodes = [info for info in ready.values() if info.role == pb.ROLE_DECODE]
        for encode in (info for info in ready.values() if info.role == pb.ROLE_ENCODE):
            if all(differences(encode.fingerprint, each.fingerprint) for each in decodes):
                pairs += [(encode.id, encode.fingerprint, each) for each in decodes]
        for name, fingerprint, other in pairs:
            if differing := differences(fingerprint, other.fingerprint):
                return f"{name} and {other.id} refuse to pair: they differ in {differing}"
        for prefill, decode in itertools.product(kinds(pb.ROLE_PREFILL), kinds(pb.ROLE_DECODE)):
            if (
                prefill.fingerprint == decode.fingerprint
                and prefill.cache_groups != decode.cache_groups
            ):
                return (
                    f"{prefill.id} and {decode.id} cannot pair, since their caches differ: they "
                    "need the same release, and --speculate mtp on both or on neither"
                )
        return ""

    def _has_partner(self, request: RoutingRequest, prefill: Worker) -> bool:
        decodes = self._partners(prefill).workers if request.fits(prefill) else ()
        return any(self.can_pair(prefill, decode) and request.fits(decode) for decode in decodes)

    def _must_wait_for_turn(self, prefill: Worker, request: RoutingRequest) -> bool:
        """Whether to queue on a busy prefill worker before reserving any KV on decode."""
        if not (request.answers and prefill.has_prompts and prefill.info.protocol.version >= 2):
            return False
        if not (tail := self.rules.local_prefill_tokens):
            return True
        decodes, origin = self._partners(prefill), prefill.info.numerics_id
        return not self.placement.may_hold(decodes, request, origin, request.length - tail)

    def _colocated(self, decodes: WorkerGroup, request: RoutingRequest) -> Route | None:
        decode = self.placement.decode(decodes, request.fits_whole, request, None)
        reach = self._reach(request)
        return (
            Route(decode, self.placement.book(decode, decodes, request, reach)) if decode else None
        )

    def _reach(self, request: RoutingRequest) -> Reach:
        known: dict[bytes, int] = {}

        def reach(worker: Worker) -> int:
            if (kind := worker.info.cache_space) not in known:
                offer = self.offer(request, worker.info)
                known[kind] = offer.tokens if offer else 0
            return known[kind]

        return reach

    def _partners(self, worker: Worker) -> WorkerGroup:
        other = pb.ROLE_DECODE if worker.info.role == pb.ROLE_PREFILL else pb.ROLE_PREFILL
        return self._ready(other, worker.info.fingerprint)

    def _ready(self, role: pb.Role.ValueType, model: Fingerprint | None) -> WorkerGroup:
        if (key := (role, model and _model_of(model))) not in self._groups:
            ready = [w for w in self.workers.values() if w.ready and w.info.role == role]
            serving = [w for w in ready if not (model and differences(model, w.info.fingerprint))]
            self._groups[key] = WorkerGroup(role, serving, self._seat)
        return self._groups[key]


def _model_of(fingerprint: Fingerprint) -> bytes:
    return fingerprint.SerializeToString()
