"""Reserves room for answers, pulls what it lacks of their prompts' KV, and generates them."""

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.transfer.pull import LeaseEndedError, TransferError
from kvrelay.scheduler.request import EngineRequest
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.role import Role
from kvrelay.worker.wire import request_from
from kvrelay_decode.scheduler import DecodeScheduler
from kvrelay_proto.v1 import worker_pb2 as pb


class DecodeRole(Role):
    """It also takes whole requests, which is colocated serving."""

    kind = pb.ROLE_DECODE
    parts = frozenset({pb.PART_ANSWER, pb.PART_WHOLE, pb.PART_PREFIX})
    scheduler: DecodeScheduler

    def __init__(self, context: WorkerContext) -> None:
        super().__init__(context, DecodeScheduler(context.scheduling))
        self._reserved: dict[Attempt, PromptBlocks] = {}

    def tick(self) -> None:
        for attempt in self.attempts.values():
            if attempt.lease and attempt.part == pb.PART_ANSWER:
                self.context.leases.renew(attempt.lease)  # Prefill may not read for a long time.
        super().tick()

    def can_hand_over(self, attempt: Attempt) -> bool:
        state = self.scheduler.states.get(attempt.request)
        return bool(state and state.is_answering)

    def add_streams(self, pressure: pb.Pressure) -> None:
        for state in self.scheduler.running:
            if state.is_answering:
                pressure.streams += state.sequences
                pressure.prompt_tokens += state.prompt.length
                pressure.answer_tokens += sum(len(c.generated) for c in state.choices.values())

    def read_request(self, start: pb.Start) -> EngineRequest:
        computes_from = len(start.prompt) if start.part == pb.PART_ANSWER else 0
        return request_from(start, self.context.info, computes_from)

    def on_started(self, attempt: Attempt, start: pb.Start) -> None:
        super().on_started(attempt, start)
        if start.part == pb.PART_ANSWER and self.scheduler.lacks_room(attempt.request):
            attempt.tell(waiting=pb.Event.Waiting())

    def on_lookup_done(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        super().on_lookup_done(attempt, prompt)
        if not attempt.request.computes_from:  # It is colocated, so no other worker takes part.
            return
        cached = prompt.lendable()
        if prompt.lacking:
            self._reserved[attempt] = prompt
        reserved = pb.Event.Reserved(cached_tokens=cached if prompt.lacking else prompt.length)
        # Prefill needs the last token's logits, so it computes that one in any case.
        tokens = min(cached, prompt.length - 1)
        if attempt.lend_kv and tokens:
            lease = self.lend(attempt, prompt.share_prefix(cached), tokens, lambda _: None)
            self.context.leases.extend(lease, tokens)
            reserved.lease.id, reserved.lease.tokens = lease.id, tokens
        attempt.tell(reserved=reserved)

    def on_lease(self, attempt: Attempt, lease: pb.Lease) -> None:
        if (prompt := self._reserved.pop(attempt, None)) is None:
            return
        if (loan := attempt.link.loan(lease)) is None:
            self.end(attempt, pb.Ended.REASON_REFUSED, "the lease is not from a paired worker")
            return

        def pulled(failure: TransferError | None) -> None:
            if failure:
                why = f"KV from {loan.peer.address}: {failure}"
                # A cancel may reach the source first. If the lease lapsed, the source says so.
                if not isinstance(failure, LeaseEndedError):
                    attempt.record.on_transfer_failed(why)
                self.end(attempt, pb.Ended.REASON_TRANSFER_FAILED, why)
            else:  # Prefill is done, and the lease may hold blocks that the answer needs.
                self.stop_lending(attempt)

        self.pull(attempt, loan._replace(tokens=prompt.length), prompt, pulled)

    def on_first_token(self, attempt: Attempt, token: pb.Token) -> None:
        request, choice = attempt.request, token.choice
        known = token.token_id < self.context.info.vocabulary and choice in request.choices
        if known and not request.sampling.finish_of(choice, [token.token_id]):
            self.stop_lending(attempt)
            self.scheduler.receive_first_token(request, choice, token.token_id)
        else:
            self.end(attempt, pb.Ended.REASON_REFUSED, "no choice can go on from that first token")

    def on_dropped(self, attempt: Attempt) -> None:
        self._reserved.pop(attempt, None)
