"""Gets cached prefixes from one worker to another. No I/O or clock.

Nothing here can fail a request: a worker that gets no lease computes the prompt.
"""

from collections.abc import Callable

from kvrelay.worker.prompt_field import prefix_start_of
from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_gateway.routing.router import Router
from kvrelay_gateway.routing.worker import Attempt, Worker
from kvrelay_proto.v1 import worker_pb2 as pb


class PrefixSupply:
    """For one request, on the worker that computes its prompt."""

    def __init__(self, start: pb.Start, router: Router) -> None:
        self._start, self._router = start, router
        self._lender: Worker | None = None
        self._lending: Attempt | None = None

    def offer(self, request: RoutingRequest, borrower: Worker) -> pb.Start.Offer | None:
        """Scored tokens need their logits, so a prompt that has any is offered nothing."""
        start = self._start
        found = None if start.score_from else self._router.offer(request, borrower.info, borrower)
        self._lender = found.worker if found else None
        return (
            pb.Start.Offer(boot_id=found.worker.info.boot_id, tokens=found.tokens)
            if found
            else None
        )

    def supply(self, asker: Attempt) -> None:
        lender, self._lender = self._lender, None

        def answer(lease: pb.Lease | None) -> None:
            asker.send(prefix=asker.worker.lease_from(lender, lease) if lender and lease else {})

        if lender and lender.attached:
            self._lending = _ask_to_lend(lender, self._start, answer)
        elif not self._lending:
            answer(None)

    def cancel(self) -> None:
        if self._lending:
            self._lending.cancel()
        self._lender = self._lending = None


def hand_on(router: Router, leaving: Worker, start: pb.Start) -> None:
    """Has another worker pull the prefix, unless one has it already, and then asks for the next."""
    heir, request = router.heir_of(leaving), RoutingRequest(start)
    theirs = router.offer(request, leaving.info, leaving)
    whole = max((tokens for tokens, _ in request.lendable(leaving.info)), default=0)

    def done() -> None:
        leaving.send(pb.Command(handed_on=pb.Command.HandedOn(no_taker=not heir)))

    def on_pulled(event: pb.Event | None) -> None:
        lending.cancel()
        done()

    def on_lease(lease: pb.Lease | None) -> None:
        if heir and heir.ready and lease:
            heir.start(_with_prompt(start, pull_back=heir.lease_from(leaving, lease)), on_pulled)
        else:
            on_pulled(None)

    if heir and not (theirs and theirs.worker.ready and theirs.tokens >= whole):
        lending = _ask_to_lend(leaving, start, on_lease)
    else:
        done()


def _ask_to_lend(
    lender: Worker, start: pb.Start, answer: Callable[[pb.Lease | None], None]
) -> Attempt:
    """`answer` is called once, unless the attempt is cancelled first."""
    answered = False

    def listen(event: pb.Event | None) -> None:
        nonlocal answered
        if not answered:
            answered = True
            answer(event.leased if event and event.HasField("leased") else None)

    return lender.start(_with_prompt(start, lend_kv=True), listen)


def _with_prompt(
    start: pb.Start, *, lend_kv: bool = False, pull_back: pb.Lease | None = None
) -> pb.Start:
    order = prefix_start_of(start)
    order.MergeFrom(
        pb.Start(
            request_id=start.request_id,
            tenant=start.tenant,
            tenant_weight=start.tenant_weight,
            lend_kv=lend_kv,
            pull_back=pull_back,
        )
    )
    order.prompt.MergeFrom(start.prompt)
    return order
