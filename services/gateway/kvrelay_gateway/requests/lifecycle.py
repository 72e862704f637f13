"""The state machine of one request across its attempts on workers. No I/O or clock.

Resume is the one recovery mechanism: whatever interrupts an attempt, the request queues again
with the tokens that it has delivered.
"""

from collections.abc import Sequence
from functools import partial
from typing import Protocol

from kvrelay.runtime.fingerprint import system_fingerprint
from kvrelay_gateway.errors import ApiError, Problem, invalid
from kvrelay_gateway.requests.events import (
    Interruption,
    NumericsChanged,
    OutputHandler,
    Queued,
    ResumeReason,
    Served,
    Started,
)
from kvrelay_gateway.requests.failures import Failures
from kvrelay_gateway.requests.media_supply import MediaSupply
from kvrelay_gateway.requests.phases import NEXT, Move, Phase
from kvrelay_gateway.requests.prefixes import PrefixSupply
from kvrelay_gateway.routing.placement import Booking
from kvrelay_gateway.routing.request import ANY_NUMERICS, Numerics, RoutingRequest
from kvrelay_gateway.routing.router import Route, Router
from kvrelay_gateway.routing.worker import Attempt, Listener, Worker
from kvrelay_gateway.text.placed_medium import PlacedMedium
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

BACKLOG_TOKENS = 4096  # With this many tokens started on prefill, a prompt must queue for a turn.

ABORTED = Problem.ABORTED, "the request was aborted"


class LifecycleOwner(Protocol):
    def on_interrupted(self, request: "Lifecycle") -> None:
        """The request is queued again, and needs a `try_route`."""

    def on_settled(self, request: "Lifecycle") -> None:
        """The request has ended, or has its first token since a failure."""


class Lifecycle:
    def __init__(
        self,
        start: pb.Start,
        output: OutputHandler,
        router: Router,
        owner: LifecycleOwner,
        media: Sequence[PlacedMedium] = (),
    ) -> None:
        self.phase = Phase.QUEUED
        self.start = start
        self.failures = Failures()
        self._output = output
        self._router = router
        self._owner = owner
        self._unfinished: dict[int, list[int]] = {choice.index: [] for choice in start.choices}
        self._model: Fingerprint | None = None  # Of the tokens delivered so far, like the numerics.
        self._numerics = ANY_NUMERICS
        self._origin = pb.WorkerInfo()  # The worker that computes this attempt's prompt.
        self._unannounced: Served | None = None  # Reported with this attempt's first token.
        self._answering: Worker | None = None  # Once its numerics are noted, in this attempt.
        self._prompt_length = len(start.prompt)
        self._routing = RoutingRequest(start)
        self._turn: Attempt | None = None
        self._lost_turn = False
        self._decode: Attempt | None = None
        self._prefill: Attempt | None = None
        self._booking: Booking | None = None
        self._transfer_failure: str | None = None
        self._transfer_proven = False
        self._prefixes = PrefixSupply(start, router)
        self._media = (
            MediaSupply(start, media, router, self._on_event, self._on_attempt_ended)
            if media
            else None
        )

    def try_route(self) -> bool:
        """Starts an attempt, if there are workers for one."""
        if not self._model and self._router.is_updating_to(self.start.weights):
            return False
        self._choose_encoder(None)
        route = self._find_route()
        if not route and self._shorten_to_fit():
            route = self._find_route()
        if not route:
            return False
        decode, self._booking = route
        self._origin = route.booking.info
        self._choose_encoder(self._origin)
        if decode is None:
            self._await_turn(route.booking.worker)
        else:
            self._start_on(route.booking.worker, decode)
        return True

    def end(self, error: ApiError | None = None) -> None:
        if self.phase is not Phase.ENDED:
            self._move(Move.END)
            self._cancel_attempts()
            self._media = None  # A cycle with it would keep the files in memory.
            self._output.on_end(error)
            self._owner.on_settled(self)

    def _find_route(self) -> Route | None:
        """Prefers the same numerics, even on a draining worker, so the output is unchanged."""
        router = self._router
        local = self.failures.suggest_local_prefill and router.rules.local_prefill
        for numerics in dict.fromkeys([self._numerics, ANY_NUMERICS]):
            self._routing = RoutingRequest(self.start, numerics, self._model, self.failures.blamed)
            if route := router.route(self._routing, local=local):
                return route
            if self._model and (route := router.last_resort(self._routing)):
                return route
        return None

    def _choose_encoder(self, origin: pb.WorkerInfo | None) -> None:
        """Sets the encoder's numerics id, which cache keys include. It is called before routing, as
        a guess, and again once the worker that computes the prompt is known.
        """
        if self._media:
            request = RoutingRequest(self.start, blamed=self.failures.blamed)
            self.start.encoder_numerics_id = self._media.choose_numerics(
                request, origin, self._numerics.media
            )

    def _on_media_wanted(self, asker: Attempt, wanted: pb.Event.MediaWanted) -> None:
        if self._media and not self._media.supply(asker, wanted.media, self._routing):
            self._interrupt(Interruption("drained"))

    def _shorten_to_fit(self) -> bool:
        """Lowers a default max_tokens if the workers that remain have less room for it."""
        start, limits, length = self.start, self._router.limits, len(self.start.prompt)
        if not (start.open_ended and limits):
            return False
        room = min(limits.context - length, limits.pool_room(length, len(start.choices)))
        least = max(start.sampling.min_tokens, 1 + max(map(len, self._unfinished.values())))
        short_context = self._origin.short_context
        if self._model and short_context < length + start.sampling.max_tokens:
            least = max(least, short_context + 1 - length)  # It must keep LongRoPE's long factors.
        if shortens := least <= room < start.sampling.max_tokens:
            start.sampling.max_tokens = room
        return shortens

    def _await_turn(self, prefill: Worker) -> None:
        own = pb.Start(part=pb.PART_PROMPT, wait_for_turn=True)
        if self._decode:
            self._decode.cancel()
        self._decode, self._lost_turn = None, False
        self._move(Move.AWAIT_TURN)
        self._turn = self._start_attempt(prefill, own, self._on_turn)

    def _start_on(self, prefill: Worker, decode: Worker) -> None:
        """Starts the attempt. In colocated serving, both arguments are the same worker."""
        answering = decode.info if self._routing.answers else self._origin
        adapter, encoder = self.start.adapter.digest, self.start.encoder_numerics_id
        fingerprint = system_fingerprint(self._origin, answering, adapter, encoder)
        self._unannounced = Served(fingerprint, answering.weights.version)
        if prefill is decode:
            self._start_whole(decode)
        elif not self._routing.answers:
            self._start_prefill(prefill, pb.Start())
        else:
            self._move(Move.RESERVE)
            lends = self._router.rules.pull_back and self._may_use_kv_of(decode)
            own = pb.Start(
                part=pb.PART_ANSWER, prompt_numerics_id=self._origin.numerics_id, lend_kv=lends
            )
            self._decode = self._start_attempt(decode, own, self._on_decode)

    def _on_turn(self, event: pb.Event | None) -> None:
        assert self._turn
        prefill = self._turn.worker
        if event is None or event.HasField("ended"):
            self._on_attempt_ended(prefill, event)
        elif event.HasField("turn") and self.phase is Phase.AWAITING_TURN:
            if decode := self._router.decode_for(prefill, self._routing):
                self._start_on(prefill, decode)
            else:
                self._interrupt(Interruption("drained"))

    def _give_up_turn(self) -> None:
        if self._turn:
            self._turn.cancel()
        self._turn = None

    def _may_use_kv_of(self, decode: Worker) -> bool:
        """Whether KV from this decode worker would be identical to the prefill worker's."""
        return decode.info.numerics_id == self._origin.numerics_id and not self.start.score_from

    def _on_reserved(self, decode: Worker, reserved: pb.Event.Reserved) -> None:
        assert self._booking
        router, prefill, info = self._router, self._booking.worker, self._booking.info
        tail = len(self.start.prompt) - reserved.cached_tokens
        is_short = max(tail, 1) <= router.rules.local_prefill_tokens
        if is_short and self._may_use_kv_of(decode):
            self._cancel_attempts()
            self._start_whole(decode)
        elif not (prefill.ready and prefill.info is info and router.can_pair(prefill, decode)):
            self._interrupt(Interruption("no_prefill"))
        elif self._lost_turn and prefill.started_tokens >= BACKLOG_TOKENS:
            self._await_turn(prefill)
        else:
            self._transfer_proven = not tail  # Decode has it all, so nothing is transferred.
            lent = prefill.lease_from(decode, reserved.lease) if reserved.lease.id else None
            own = pb.Start(lend_kv=tail > 0, pull_back=lent)
            own.resumed = bool(self._turn)  # It was admitted once, so a full queue accepts it.
            self._start_prefill(prefill, own)
            self._give_up_turn()

    def _start_prefill(self, prefill: Worker, own: pb.Start) -> None:
        assert self._booking
        self._move(Move.PREFILL)
        self._router.placement.mark_started(self._booking)
        own.MergeFrom(
            pb.Start(part=pb.PART_PROMPT, offer=self._prefixes.offer(self._routing, prefill))
        )
        self._prefill = self._start_attempt(prefill, own, self._on_prefill)

    def _start_whole(self, decode: Worker) -> None:
        self._move(Move.DECODE)
        own = pb.Start(part=pb.PART_WHOLE, offer=self._prefixes.offer(self._routing, decode))
        self._decode = self._start_attempt(decode, own, self._on_decode)

    def _on_prefilled(self, prefilled: pb.Event.Prefilled) -> None:
        self._release_booking()
        self._prefixes.cancel()
        self._output.on_progress(prefilled)

    def _release_booking(self) -> None:
        if self._booking:
            self._router.placement.release(self._booking)
        self._booking = None

    def _on_decode(self, event: pb.Event | None) -> None:
        assert self._decode
        decode = self._decode.worker
        if event and event.HasField("token"):
            if self._prefill and not self._transfer_proven:
                self._transfer_proven = True
                self._router.transfer_worked(self._prefill.worker, decode)
            self._deliver(event.token, decode)
        elif event and event.ended.reason == pb.Ended.REASON_TRANSFER_FAILED and self._prefill:
            self._transfer_failure = event.ended.detail
            self._judge_transfer()
        elif event is None or event.HasField("ended"):
            self._on_attempt_ended(decode, event)
        elif event.HasField("reserved") and self.phase is Phase.RESERVING:
            self._on_reserved(decode, event.reserved)
        elif event.HasField("waiting"):  # Decode has no free KV, so prefill should not wait.
            self._lost_turn = self._origin.protocol.version >= 2
            self.start.resumed = True  # It has begun to wait, so no full queue may refuse it now.
            self._give_up_turn()
        else:
            self._on_prompt_event(self._decode, event)

    def _on_prefill(self, event: pb.Event | None) -> None:
        assert self._prefill
        if event and event.ended.reason in (pb.Ended.REASON_DONE, pb.Ended.REASON_LEASE_LOST):
            self._move(Move.DECODE)  # If the KV did not arrive, decode says so.
            self._judge_transfer()
        elif event is None or event.HasField("ended"):
            self._on_attempt_ended(self._prefill.worker, event)
        elif event.HasField("leased") and self._decode:
            self._decode.send(
                lease=self._decode.worker.lease_from(self._prefill.worker, event.leased)
            )
        elif event.HasField("token"):
            self._deliver(event.token, self._prefill.worker)
        else:
            self._on_prompt_event(self._prefill, event)

    def _on_prompt_event(self, attempt: Attempt, event: pb.Event) -> None:
        """What a worker of either role says while it computes the prompt."""
        if event.HasField("media_wanted"):
            self._on_media_wanted(attempt, event.media_wanted)
        elif event.HasField("prefix_wanted"):
            self._prefixes.supply(attempt)
        elif event.HasField("scored"):
            self._deliver_scored(event.scored, attempt.worker)
        elif event.HasField("prefilled"):
            self._on_prefilled(event.prefilled)

    def _judge_transfer(self) -> None:
        """Counts a failed transfer only once prefill has finished, since it may have died."""
        failed = self._transfer_failure is not None
        if failed and self.phase is Phase.DECODING and self._decode and self._prefill:
            pair = self._prefill.worker, self._decode.worker
            self._router.transfer_failed(*pair)
            self.failures.blamed += pair
            self._fail("transfer", f"{self._decode.worker.info.id}: {self._transfer_failure}")

    def _deliver_scored(self, token: pb.Token, worker: Worker) -> None:
        start = self.start
        if not 0 < start.score_from <= token.position:  # A repeat.
            return
        if token.position > start.score_from:
            self._fail("skipped", f"{worker.info.id} skipped to position {token.position}")
            return
        self._note_origin()
        self._output.on_scored(token)
        start.score_from = (token.position + 1) % len(start.prompt)
        if not (start.score_from or start.sampling.max_tokens):
            self.end()

    def _deliver(self, token: pb.Token, worker: Worker) -> None:
        delivered = self._unfinished.get(token.choice)
        position = token.position - self._prompt_length
        if delivered is None or position < len(delivered):  # After a stop string, or a repeat.
            return
        if position > len(delivered):
            self._fail("skipped", f"{worker.info.id} skipped to position {token.position}")
            return
        if worker is not self._answering:
            self._note_origin(worker.info.numerics_id if position else "")
            self._answering = worker if position else None
        delivered.append(token.token_id)
        ended = self._output.on_token(token)
        if ended:
            del self._unfinished[token.choice]
        if self._decode and ended:
            self._decode.send(stop_choice=pb.Command.StopChoice(choice=token.choice))
        elif self._decode and worker is not self._decode.worker:
            self._decode.send(first_token=token)
        if not self._unfinished:
            self.end()
        if self.failures.in_a_row:
            self.failures.end_row()
            self._owner.on_settled(self)

    def _note_origin(self, answer_numerics_id: str = "") -> None:
        self._model = self._origin.fingerprint
        if self._unannounced:
            self._output.on_progress(self._unannounced)
            self._unannounced = None
        new = Numerics(self._origin.numerics_id, answer_numerics_id, self.start.encoder_numerics_id)
        if (old := self._numerics) != new:
            if not old.admits(new):
                self._output.on_progress(NumericsChanged(old, new))
            self._numerics = new._replace(answer=new.answer or old.answer)

    def _on_attempt_ended(self, worker: Worker, event: pb.Event | None) -> None:
        name, ended = worker.info.id, event.ended if event else pb.Ended()
        match ended.reason if event else None:
            case pb.Ended.REASON_ABORTED:
                self.end(ApiError(*ABORTED))
            case pb.Ended.REASON_BAD_GRAMMAR:
                self.end(invalid("structured_outputs", f"cannot be enforced: {ended.detail}"))
            case pb.Ended.REASON_BAD_ADAPTER:
                self.end(invalid("model", f"is an adapter that cannot be served: {ended.detail}"))
            case pb.Ended.REASON_BAD_MEDIA if self._media:
                self.end(invalid(self._media.field_of(ended.medium), ended.detail))
            case pb.Ended.REASON_EMBEDDINGS_LOST if self._media:
                self.failures.blamed.append(self._media.encoder_of(ended.medium) or worker)
                self._fail("transfer", f"{name} did not get an image's embeddings: {ended.detail}")
            case pb.Ended.REASON_QUEUE_FULL:
                self.end(ApiError(Problem.OVERLOADED, f"{name} is at capacity: {ended.detail}"))
            case pb.Ended.REASON_PREEMPTED:
                self._interrupt(Interruption("preempted"))
            case pb.Ended.REASON_HANDED_OVER:
                self._interrupt(Interruption("drained"))
            case None:
                self._fail("worker_lost", f"{name} was lost", loss=True)
            case pb.Ended.REASON_STALLED:
                self._fail("stalled", f"{name} stalled", loss=True)
            case pb.Ended.REASON_NOT_FINITE:
                why = f"logits on {name} were not finite"
                self._fail("not_finite", why, loss=True, problem=Problem.FAILED)
            case _:
                self.failures.blamed.append(worker)
                self._fail("refused", f"{name}: {ended.detail or 'it ended the attempt early'}")

    def _fail(
        self,
        reason: ResumeReason,
        why: str,
        *,
        loss: bool = False,
        problem: Problem = Problem.UNAVAILABLE,
    ) -> None:
        if verdict := self.failures.add(loss=loss):
            self.end(ApiError(problem, f"{verdict}; last, {why}"))
        else:
            self._interrupt(Interruption(reason, why))

    def _interrupt(self, interruption: Interruption) -> None:
        self._move(Move.INTERRUPT)
        self._output.on_progress(interruption)
        self._cancel_attempts()
        self.start.resumed = True
        self._owner.on_interrupted(self)

    def _cancel_attempts(self) -> None:
        for leg in (self._turn, self._decode, self._prefill):
            if leg:
                leg.cancel()
        if self._media:
            self._media.cancel()
        self._prefixes.cancel()
        self._turn = self._decode = self._prefill = self._answering = self._transfer_failure = None
        self._transfer_proven = self._lost_turn = False
        self._release_booking()

    def _start_attempt(self, worker: Worker, own: pb.Start, listener: Listener) -> Attempt:
        order = pb.Start()
        order.CopyFrom(self.start)
        order.MergeFrom(own)
        order.stays_on_drain = True
        del order.choices[:]
        for index, delivered in self._unfinished.items():
            order.choices.add(index=index, generated=delivered)
        name = worker.info.id
        self._output.on_progress(Queued(name) if own.wait_for_turn else Started(own.part, name))
        return worker.start(order, partial(self._on_event, listener))

    def _on_event(self, listener: Listener, event: pb.Event | None) -> None:
        try:
            if not (event and event.HasField("leaving")):
                listener(event)
            elif self._router.can_route(RoutingRequest(self.start, self._numerics, self._model)):
                self._interrupt(Interruption("drained"))
        except Exception as error:  # A token may have been half delivered, so it cannot resume.
            kind = type(error).__name__
            self.end(ApiError(Problem.FAILED, f"the gateway met an unexpected {kind}"))
            raise

    def _move(self, move: Move) -> None:
        self.phase = NEXT[self.phase, move]
