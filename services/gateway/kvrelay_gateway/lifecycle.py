"""One request's way through the workers, attempt after attempt. No I/O or clock.

Resume is the one recovery mechanism: whatever interrupts an attempt, the request queues again
with the tokens that it has delivered.
"""

from collections.abc import Callable
from enum import Enum, auto
from typing import Protocol

from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.routing import Router
from kvrelay_gateway.worker import Leg, Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

MAX_FAILURES_IN_A_ROW = 3


class Phase(Enum):
    QUEUED = auto()
    RESERVING = auto()
    PREFILLING = auto()
    DECODING = auto()
    ENDED = auto()


class Move(Enum):
    RESERVE = auto()
    PREFILL = auto()
    DECODE = auto()
    INTERRUPT = auto()
    END = auto()


_ATTEMPTING = (Phase.RESERVING, Phase.PREFILLING, Phase.DECODING)

NEXT: dict[tuple[Phase, Move], Phase] = {
    (Phase.QUEUED, Move.RESERVE): Phase.RESERVING,
    (Phase.QUEUED, Move.PREFILL): Phase.PREFILLING,  # One token needs no decode worker.
    (Phase.QUEUED, Move.DECODE): Phase.DECODING,  # Colocated.
    (Phase.RESERVING, Move.PREFILL): Phase.PREFILLING,
    (Phase.PREFILLING, Move.DECODE): Phase.DECODING,
    **{(phase, Move.INTERRUPT): Phase.QUEUED for phase in _ATTEMPTING},
    **{(phase, Move.END): Phase.ENDED for phase in (Phase.QUEUED, *_ATTEMPTING)},
}

# Another attempt would not help with these.
_FINAL = {
    pb.Ended.REASON_NOT_FINITE: (Problem.FAILED, "the model's logits were not finite"),
    pb.Ended.REASON_QUEUE_FULL: (Problem.OVERLOADED, "the server is at capacity"),
}


class Audience(Protocol):
    def on_token(self, token: pb.Token) -> bool:
        """Gets each token once and in order. Returns whether its choice has ended."""

    def on_end(self, error: ApiError | None) -> None:
        """Called once, last."""


class Lifecycle:
    def __init__(
        self,
        start: pb.Start,
        audience: Audience,
        router: Router,
        requeue: Callable[["Lifecycle"], None],
    ) -> None:
        self.phase = Phase.QUEUED
        self.start = start
        self._audience = audience
        self._router = router
        self._requeue = requeue
        self._unfinished: dict[int, list[int]] = {choice.index: [] for choice in start.choices}
        self._model: Fingerprint | None = None
        self._decode: Leg | None = None
        self._prefill: Leg | None = None
        self._failures = 0

    def try_route(self) -> bool:
        """Starts an attempt, if there are workers for one."""
        router = self._router
        decode = router.least_loaded(router.decoders(self._model))
        if decode is None:
            return False
        self._model = decode.info.fingerprint
        if not router.prefills(self._model):
            self._move(Move.DECODE)
            self._decode = decode.start(self._order(pb.PART_WHOLE), self._on_decode)
        elif self.start.sampling.max_tokens == 1:
            self._start_prefill()
        else:
            self._move(Move.RESERVE)
            self._decode = decode.start(self._order(pb.PART_ANSWER), self._on_decode)
        return True

    def end(self, error: ApiError | None = None) -> None:
        if self.phase is not Phase.ENDED:
            self._move(Move.END)
            self._cancel_legs()
            self._audience.on_end(error)

    def _start_prefill(self) -> None:
        """Chosen only once decode has reserved, by the loads of that moment."""
        prefill = self._router.least_loaded(self._router.prefills(self._model))
        if prefill is None:
            self._interrupt()
            return
        self._move(Move.PREFILL)
        order = self._order(pb.PART_PROMPT)
        order.lend_kv = self._decode is not None
        self._prefill = prefill.start(order, self._on_prefill)

    def _on_decode(self, event: pb.Event | None) -> None:
        assert self._decode
        if event is None or event.HasField("ended"):
            self._on_leg_ended(self._decode.worker, event)
        elif event.HasField("reserved"):
            self._start_prefill()
        elif event.HasField("token"):
            self._deliver(event.token, self._decode.worker)

    def _on_prefill(self, event: pb.Event | None) -> None:
        assert self._prefill
        if event and event.ended.reason in (pb.Ended.REASON_DONE, pb.Ended.REASON_LEASE_LOST):
            self._move(Move.DECODE)  # If the KV did not arrive, decode will say so.
        elif event is None or event.HasField("ended"):
            self._on_leg_ended(self._prefill.worker, event)
        elif event.HasField("leased") and self._decode:
            lease = pb.Lease(id=event.leased.id, address=self._prefill.worker.address)
            self._decode.send(lease=lease)
        elif event.HasField("token"):
            self._deliver(event.token, self._prefill.worker)

    def _deliver(self, token: pb.Token, worker: Worker) -> None:
        delivered = self._unfinished.get(token.choice)
        if delivered is None:  # A stop string ended the choice while this token was on its way.
            return
        if token.position != len(self.start.prompt) + len(delivered):
            self._interrupt(f"{worker.info.id} sent position {token.position} out of order")
            return
        delivered.append(token.token_id)
        self._failures = 0
        ended = self._audience.on_token(token)
        if ended:
            del self._unfinished[token.choice]
        if not self._unfinished:
            self.end()
        elif self._decode and ended:
            self._decode.send(stop_choice=pb.Command.StopChoice(choice=token.choice))
        elif self._decode and worker is not self._decode.worker:
            self._decode.send(first_token=token)

    def _on_leg_ended(self, worker: Worker, event: pb.Event | None) -> None:
        if event is None:
            self._interrupt(f"{worker.info.id} was lost")
        elif event.ended.reason == pb.Ended.REASON_PREEMPTED:
            self._interrupt()
        elif event.ended.reason in _FINAL:
            problem, message = _FINAL[event.ended.reason]
            self.end(ApiError(problem, ": ".join(filter(None, (message, event.ended.detail)))))
        else:
            self._interrupt(f"{worker.info.id}: {event.ended.detail or 'it ended early'}")

    def _interrupt(self, failure: str = "") -> None:
        self._failures += bool(failure)
        if self._failures >= MAX_FAILURES_IN_A_ROW:
            message = f"the request failed {self._failures} times in a row; the last was: {failure}"
            self.end(ApiError(Problem.UNAVAILABLE, message))
            return
        self._move(Move.INTERRUPT)
        self._cancel_legs()
        self._requeue(self)

    def _cancel_legs(self) -> None:
        for leg in (self._decode, self._prefill):
            if leg:
                leg.cancel()
        self._decode = self._prefill = None

    def _order(self, part: pb.Part.ValueType) -> pb.Start:
        order = pb.Start()
        order.CopyFrom(self.start)
        order.part = part
        del order.choices[:]
        for index, delivered in self._unfinished.items():
            order.choices.add(index=index, generated=delivered)
        return order

    def _move(self, move: Move) -> None:
        self.phase = NEXT[self.phase, move]
