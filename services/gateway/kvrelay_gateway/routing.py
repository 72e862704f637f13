"""Which workers may serve a request, and which of them should. No I/O."""

import itertools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from kvrelay.fingerprint import differences
from kvrelay.kv.pool import room_per_choice
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

PAIR_FAILURES = 2  # Transfers that fail in a row before their pair is out of service.


@dataclass(frozen=True)
class Limits:
    """What every worker can serve, so that a request can be resumed on any of them."""

    workers: list[pb.WorkerInfo]

    @property
    def vocabulary(self) -> int:
        return min(info.vocabulary for info in self.workers)

    @property
    def context(self) -> int:
        return min(info.max_context for info in self.workers)

    @property
    def choices(self) -> int:
        return min(info.max_sequences for info in self._decoders())

    def pool_room(self, prompt: int, choices: int) -> int:
        return min(
            room_per_choice(prompt, choices, info.kv_blocks_total, info.block_size)
            for info in self._decoders()
        )

    def _decoders(self) -> list[pb.WorkerInfo]:
        return [info for info in self.workers if info.role == pb.ROLE_DECODE]


class Router:
    def __init__(self, fingerprint: Fingerprint, *, local_prefill: bool) -> None:
        self.workers: dict[str, Worker] = {}
        self._fingerprint = fingerprint  # The gateway's own, which has no weights.
        self.local_prefill = local_prefill
        self._limits: Limits | None = None
        self._turns = itertools.count(1)
        self._last_turn: dict[Worker, int] = {}
        self._pair_failures: dict[tuple[Worker, Worker], int] = {}

    def limits(self) -> Limits | None:
        """None until a decode worker has been seen. One that is down or gone may be replaced."""
        members = [worker for worker in self.workers.values() if not worker.retired]
        known = [worker.info for worker in members if self._serves(worker, self._fingerprint)]
        if any(info.role == pb.ROLE_DECODE for info in known):
            self._limits = Limits(known)
        return self._limits

    def decoders(
        self, model: Fingerprint | None = None, start: pb.Start | None = None
    ) -> list[Worker]:
        """Those with a prefill worker to pair with or, failing that, those that may do without.

        A decode worker that differs from every ready prefill worker is a mistake, and never serves.
        """
        ready = self._ready(pb.ROLE_DECODE, model or self._fingerprint, start)
        paired = [decode for decode in ready if self.prefills(decode, start)]
        if paired or not self.local_prefill:
            return paired
        none_at_all = not self._ready(pb.ROLE_PREFILL, None)
        return [d for d in ready if none_at_all or self._ready(pb.ROLE_PREFILL, d.info.fingerprint)]

    def prefills(self, decode: Worker, start: pb.Start | None = None) -> list[Worker]:
        return [
            prefill
            for prefill in self._ready(pb.ROLE_PREFILL, decode.info.fingerprint, start)
            if self._pair_failures.get((prefill, decode), 0) < PAIR_FAILURES
        ]

    def transfer_failed(self, prefill: Worker, decode: Worker) -> None:
        if prefill.attached:
            self._pair_failures[prefill, decode] = self._pair_failures.get((prefill, decode), 0) + 1

    def transfer_worked(self, prefill: Worker, decode: Worker) -> None:
        self._pair_failures.pop((prefill, decode), None)

    def broken_pairs(self) -> list[tuple[Worker, Worker]]:
        return [pair for pair, count in self._pair_failures.items() if count >= PAIR_FAILURES]

    def forget(self, worker: Worker) -> None:
        """Whatever next answers at its address starts afresh."""
        self._last_turn.pop(worker, None)
        self._pair_failures = {p: n for p, n in self._pair_failures.items() if worker not in p}

    def least_loaded(self, workers: Iterable[Worker], blamed: Sequence[Worker]) -> Worker | None:
        """Of those that this request has failed on least. Equally loaded workers take turns."""
        best = min(
            workers,
            key=lambda w: (blamed.count(w), w.load, self._last_turn.get(w, 0)),
            default=None,
        )
        if best:
            self._last_turn[best] = next(self._turns)
        return best

    def unavailable(self) -> ApiError:
        """Why there are no decoders."""
        if mismatch := self.mismatch():
            return ApiError(Problem.MISMATCHED, mismatch)
        if self._ready(pb.ROLE_DECODE, None) and not self.local_prefill:
            return ApiError(Problem.UNAVAILABLE, "no prefill worker can serve (--no-local-prefill)")
        return ApiError(Problem.UNAVAILABLE, "no decode worker is ready")

    def mismatch(self) -> str:
        """Says which ready workers refuse to serve together, and why. Empty if there are none."""
        ready = [worker.info for worker in self.workers.values() if worker.ready]
        pairs = [("the gateway", self._fingerprint, info) for info in ready] + [
            (prefill.id, prefill.fingerprint, decode)
            for prefill, decode in itertools.product(ready, repeat=2)
            if (prefill.role, decode.role) == (pb.ROLE_PREFILL, pb.ROLE_DECODE)
        ]
        for name, fingerprint, other in pairs:
            if differing := differences(fingerprint, other.fingerprint):
                return f"{name} and {other.id} refuse to pair: they differ in {differing}"
        return ""

    def _ready(
        self, role: pb.Role.ValueType, model: Fingerprint | None, start: pb.Start | None = None
    ) -> list[Worker]:
        return [
            worker
            for worker in self.workers.values()
            if worker.info.role == role and worker.ready and self._serves(worker, model)
            if start is None or _fits(worker.info, start)
        ]

    @staticmethod
    def _serves(worker: Worker, model: Fingerprint | None) -> bool:
        return model is None or not differences(model, worker.info.fingerprint)


def _fits(info: pb.WorkerInfo, start: pb.Start) -> bool:
    """A worker that joined after a request was accepted may be too small for it."""
    prompt, choices, most = len(start.prompt), len(start.choices), start.sampling.max_tokens
    if prompt + most > info.max_context:
        return False
    room = room_per_choice(prompt, choices, info.kv_blocks_total, info.block_size)
    answers = info.role == pb.ROLE_DECODE and most
    return not answers or (choices <= info.max_sequences and most <= room)
