"""The base of every role: handles gateways' commands and scheduler events, without any I/O."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, ClassVar

from kvrelay.cache.leases import Lease
from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.table import BlockTable
from kvrelay.cache.transfer.pull import OnPulled, Pull, TransferError
from kvrelay.runtime.aborts import Aborts, concerns
from kvrelay.runtime.occupancy import Occupancy
from kvrelay.scheduler.events import Admitted, Computed, Ended, Outcome, Reused, Sampled, Scored
from kvrelay.scheduler.media import Embeddings
from kvrelay.scheduler.request import EngineRequest
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.worker import cache_news
from kvrelay.worker.attempt import Attempt, Link, Loan, Reason, Record
from kvrelay.worker.borrower import Borrower
from kvrelay.worker.context import WorkerContext
from kvrelay.worker.lookup import Lookup
from kvrelay.worker.media_fetch import MediaFetch
from kvrelay.worker.popular import PopularPrefixes
from kvrelay.worker.prefix_attempts import PrefixAttempts
from kvrelay.worker.prompt_field import prefix_start_of
from kvrelay.worker.wire import request_from, sampled_event, scored_from
from kvrelay_proto.v1 import worker_pb2 as pb

_REASONS = {
    Outcome.DONE: pb.Ended.REASON_DONE,
    Outcome.PREEMPTED: pb.Ended.REASON_PREEMPTED,
    Outcome.NOT_FINITE: pb.Ended.REASON_NOT_FINITE,
    Outcome.BAD_GRAMMAR: pb.Ended.REASON_BAD_GRAMMAR,
}


class Role:
    kind: ClassVar[pb.Role.ValueType]
    parts: ClassVar[frozenset[pb.Part.ValueType]]

    def __init__(self, context: WorkerContext, scheduler: Scheduler[Any]) -> None:
        self.context = context
        self.scheduler = scheduler
        self.attempts: dict[EngineRequest, Attempt] = {}
        self.state = pb.Condition.STATE_READY
        self.aborts = Aborts()
        self.on_engine_ended: Callable[[Ended], None] = lambda event: None
        """Called for every request that the scheduler ends, before the role handles that."""
        self.new_record: Callable[[Attempt, pb.Start], Record] = lambda *_: Record()
        self.on_switch_asked: Callable[[], None] = lambda: None
        self.links: list[Link] = []
        self.popular = PopularPrefixes(scheduler.capacity)
        self._occupancy = Occupancy(context.max_waiting)
        self._borrower = Borrower(context, self.pull, self._after_lookup)
        self._lookup = Lookup(context, scheduler, self._borrower, self.end)
        done = partial(self.end, reason=pb.Ended.REASON_DONE)
        self._prefixes = PrefixAttempts(context, scheduler.spare_blocks, self.lend, done)
        self._media_fetches: dict[Attempt, MediaFetch] = {}

    def give_way_to(self, successor: "Role") -> None:
        """Passes the gateways and the state to the next role, or to itself with new weights.

        No attempts may be left.
        """
        info = self.context.info
        info.role, info.generation = successor.kind, info.generation + 1
        successor.state, successor.aborts, successor.popular = self.state, self.aborts, self.popular
        self._report_cache_changes()
        links, self.links = self.links, []
        for link in links:
            link.peers = {}
            link.send(pb.Event(info=info))
            successor.attach(link)

    def attach(self, link: Link) -> None:
        self._report_cache(link)
        self.links.append(link)
        link.send(pb.Event(condition=pb.Condition(state=self.state)))

    def tick(self) -> None:
        self.aborts.tick()
        self.context.leases.tick()
        self.context.pull_times.tick()
        self.scheduler.pool.tick()
        self._report_cache_changes()

    def announce(self, state: pb.Condition.State.ValueType) -> None:
        self.state = state
        self._broadcast(pb.Event(condition=pb.Condition(state=state)))

    def obey(self, link: Link, command: pb.Command) -> None:
        attempt = link.attempts.get(command.attempt)
        match command.WhichOneof("command"):
            case "start" if command.attempt > link.last_started:
                link.last_started = command.attempt
                self._start(link, command.attempt, command.start)
            case "lease" if attempt:
                self.on_lease(attempt, command.lease)
            case "first_token" if attempt:
                self.on_first_token(attempt, command.first_token)
            case "prefix" if attempt:
                self._borrower.on_prefix(attempt, command.prefix)
            case "handed_on":
                self.popular.on_answer(link, self.links, no_taker=command.handed_on.no_taker)
            case "pace":
                link.pace = copy.copy(command.pace)
            case "supply" if attempt in self._media_fetches:
                self._media_fetches[attempt].on_supply(command.supply)
            case "adapter_piece" if self.context.adapters:
                self.context.adapters.receive(command.adapter_piece)
            case "stop_choice" if attempt:
                self.scheduler.stop_choice(attempt.request, command.stop_choice.choice)
            case "cancel" if attempt:
                self._drop(attempt)
            case "abort" if not self.aborts.cover(command.abort.request_id, command.abort.tenant):
                self._abort(command.abort)
            case "pair":
                link.peers = {peer.address: copy.copy(peer) for peer in command.pair.peers}
            case "report_cache":
                self._report_cache(link)
            case "switch_role" if self._is_ready_as(command.switch_role.generation):
                self.on_switch_asked()
        self.publish()

    def detach(self, link: Link) -> None:
        self.links.remove(link)
        self.popular.on_answer(link, self.links)
        for attempt in list(link.attempts.values()):
            self._drop(attempt)
        self.publish()

    def status(self, **more: Any) -> pb.WorkerStatus:
        """The fields that every role has, and any others that are given."""
        return pb.WorkerStatus(
            running=len(self.scheduler.running),
            waiting=self.waiting(),
            queued_tokens=self.queued_tokens(),
            kv_blocks_held=self.scheduler.pool.held,
            kv_blocks_cached=self.scheduler.pool.idle,
            condition=pb.Condition(state=self.state),
            **more,
        )

    def add_other_gateways(self, link: Link, status: pb.WorkerStatus) -> None:
        """Fills in the parts of a status that differ for each gateway."""
        ids = {each.pace.gateway_id for each in self.links} - {""}
        status.foreign_attempts += len(self.attempts) - len(link.attempts)
        status.gateways = len(ids)
        status.gateway_rank = sum(each < link.pace.gateway_id for each in ids)

    def flush_cache_news(self, link: Link) -> None:
        self._report_cache_changes()
        cache_news.flush(self.context.landmarks, link)

    def publish(self) -> None:
        """Acts on the scheduler's events. Call it after every change to the scheduler."""
        while events := self.scheduler.events:
            self.scheduler.events = []
            for event in events:
                if isinstance(event, Sampled):
                    self.on_sampled(event)
                    continue
                if isinstance(event, Ended):
                    self.on_engine_ended(event)
                if not (attempt := self.attempts.get(event.request)):
                    continue
                attempt.record.on_event(event)
                match event:
                    case Scored():
                        attempt.tell(scored=scored_from(event))
                    case Admitted() if event.request in self.scheduler.states:
                        self.on_admitted(attempt, event.prompt)
                        self._lookup.begin(attempt, event.prompt)
                    case Computed() if event.tokens >= len(event.request.prompt):
                        attempt.tell(prefilled=attempt.record.prefilled())
                        self.on_computed(attempt, event.tokens)
                    case Computed() | Reused():
                        self.on_computed(attempt, event.tokens)
                    case Ended(outcome=Outcome.DONE):
                        self.on_done(attempt)
                    case Ended():
                        self.end(attempt, _REASONS[event.outcome], event.detail)
        self._report_cache_changes()

    def end(self, attempt: Attempt, reason: Reason, detail: str = "", medium: int = 0) -> None:
        if attempt.request in self.attempts:
            self._drop(attempt, reason)
            attempt.tell(ended=pb.Ended(reason=reason, detail=detail, medium=medium))

    def pull(self, attempt: Attempt, loan: Loan, prompt: PromptBlocks, then: OnPulled) -> None:
        """Pulls what the prompt lacks of the loan, and calls `then` with the failure or None."""
        peer, lease_id, tokens = loan

        def pulled(failure: TransferError | None) -> None:
            attempt.cancel_fetch = None
            if not failure:
                prompt.note_transfer(tokens)
                self.scheduler.receive_prompt(attempt.request, tokens, pulled=True)
            then(failure)
            self.context.wake()

        blocks, positions = prompt.table.to_transfer(tokens), range(prompt.computed, tokens)
        pull = Pull(peer, lease_id, blocks, positions, attempt.record.on_transfer)
        if tokens < prompt.length:  # The time for a whole prompt includes computing it.
            note = partial(self.context.pull_times.note, peer.boot_id, len(positions))
            pull = pull._replace(timed=note)
        attempt.cancel_fetch = self.context.start_pull(pull, pulled)

    def fetch_media(self, attempt: Attempt, indices: Sequence[int]) -> None:
        """Calls `on_embeddings` for each, or else ends the attempt."""

        def done(index: int, outcome: Embeddings | pb.Ended) -> None:
            if not isinstance(outcome, pb.Ended):
                self.on_embeddings(attempt, index, outcome)
            else:
                if outcome.reason == pb.Ended.REASON_EMBEDDINGS_LOST:
                    attempt.record.on_transfer_failed(outcome.detail)
                self.end(attempt, outcome.reason, outcome.detail, index)
            self.context.wake()

        if indices and (sources := self.context.media):
            self._media_fetches[attempt] = MediaFetch(attempt, sources, done)
            self._media_fetches[attempt].begin(indices)

    def lend(
        self, attempt: Attempt, table: BlockTable, tokens: int, on_end: Callable[[bool], None]
    ) -> Lease:
        """Grants a lease on the table's blocks, which ends with the attempt at the latest."""

        def ended(delivered: bool) -> None:
            table.truncate()
            self.scheduler.admit()
            on_end(delivered)
            self.context.wake()

        attempt.lease = self.context.leases.grant(table.to_transfer(tokens), tokens, ended)
        return attempt.lease

    def lend_until_read(self, attempt: Attempt, table: BlockTable, tokens: int) -> Lease:
        """Lends a prompt as it is computed. The attempt ends when the lease does."""

        def ended(delivered: bool) -> None:
            if attempt.lease and attempt.lease.lapsed:
                attempt.record.on_transfer_failed("the lease lapsed, since its reader was silent")
            self.end(attempt, pb.Ended.REASON_DONE if delivered else pb.Ended.REASON_LEASE_LOST)

        return self.lend(attempt, table.fork(table.tail(tokens)), tokens, ended)

    def stop_lending(self, attempt: Attempt) -> None:
        lease, attempt.lease = attempt.lease, None
        if lease:
            self.context.leases.end(lease)

    def can_hand_over(self, attempt: Attempt) -> bool:
        """Whether another worker could take the attempt over with little work lost."""
        return False

    def add_streams(self, pressure: pb.Pressure) -> None:
        """Adds the streams that this role is decoding to the worker's load report."""

    def waiting(self) -> int:
        """How many attempts hold no blocks yet."""
        return len(self.scheduler.waiting)

    def is_waiting(self, attempt: Attempt) -> bool:
        return self.scheduler.is_waiting(attempt.request)

    def queued_tokens(self) -> int:
        return self.scheduler.queued_tokens()

    def read_request(self, start: pb.Start) -> EngineRequest:
        """Raises ValueError for one that cannot be served here."""
        return request_from(start, self.context.info, 0)

    def on_started(self, attempt: Attempt, start: pb.Start) -> None:
        self.scheduler.submit(attempt.request)

    def on_admitted(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        """The attempt has its blocks."""

    def on_lookup_done(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        """Called when every cache has been read. The request is paused until `proceed`."""
        self.scheduler.proceed(attempt.request)
        self.fetch_media(attempt, self.scheduler.media_needed(attempt.request))
        self.context.wake()

    def on_embeddings(self, attempt: Attempt, index: int, embeddings: Embeddings) -> None:
        self.scheduler.receive_media(attempt.request, index, embeddings)

    def on_lease(self, attempt: Attempt, lease: pb.Lease) -> None:
        """Another worker is computing the attempt's prompt."""

    def on_first_token(self, attempt: Attempt, token: pb.Token) -> None:
        """Another worker has sampled a choice's first token."""

    def on_computed(self, attempt: Attempt, tokens: int) -> None:
        """The prompt's first `tokens` now have their KV."""

    def on_sampled(self, event: Sampled) -> None:
        for choice, position, token, logprobs, finish in event:
            if attempt := self.attempts.get(choice.request):
                attempt.record.on_token()
                attempt.link.send_token(
                    sampled_event(attempt.number, choice.index, position, token, logprobs, finish)
                )

    def on_done(self, attempt: Attempt) -> None:
        """The engine has nothing more to compute for the attempt."""
        self.end(attempt, pb.Ended.REASON_DONE)

    def on_dropped(self, attempt: Attempt) -> None:
        """The attempt has ended, for whatever reason. Releases anything that was kept for it."""

    def _start(self, link: Link, number: int, start: pb.Start) -> None:
        try:
            if not (ended := self._refusal(start)):
                request = self.read_request(start)
        except ValueError as error:
            ended = pb.Ended(reason=pb.Ended.REASON_REFUSED, detail=str(error))
        if ended:
            link.send(pb.Event(attempt=number, ended=ended))
            return
        attempt = Attempt(
            link,
            number,
            start.request_id,
            start.part,
            start.lend_kv,
            link.loan(start.pull_back),
            (start.offer.boot_id, start.offer.tokens),
            prefix_start_of(start),
            request,
            start.stays_on_drain,
        )
        attempt.record = self.new_record(attempt, start)
        self.attempts[request] = link.attempts[number] = attempt
        self._occupancy.take(request.tenant, request.weight)
        if start.part == pb.PART_PREFIX:
            self._prefixes.start(attempt)
        else:
            self.on_started(attempt, start)

    def _after_lookup(self, attempt: Attempt, prompt: PromptBlocks) -> None:
        if pb.PART_PREFIX in self.parts:
            self.popular.note_hit(attempt, prompt)
        self.on_lookup_done(attempt, prompt)

    def _report_cache(self, link: Link) -> None:
        self._report_cache_changes()
        cache_news.report_whole(self.context.landmarks, link)

    def _report_cache_changes(self) -> None:
        cache_news.report_changes(self.context.landmarks, self.links)

    def _is_ready_as(self, generation: int, *, or_draining: bool = False) -> bool:
        draining = or_draining and self.state == pb.Condition.STATE_DRAINING
        ready = draining or self.state == pb.Condition.STATE_READY
        return ready and generation == self.context.info.generation

    def _refusal(self, start: pb.Start) -> pb.Ended | None:
        if self.aborts.cover(start.request_id, start.tenant):
            return pb.Ended(reason=pb.Ended.REASON_ABORTED)
        # A gateway sends a resume to a draining worker only if no other worker can take it.
        last_resort = start.resumed and start.stays_on_drain
        lends = start.part == pb.PART_PREFIX and start.lend_kv
        if not self._is_ready_as(start.generation, or_draining=last_resort or lends):
            return pb.Ended(reason=pb.Ended.REASON_HANDED_OVER)
        if start.part not in self.parts:
            detail = f"{pb.Role.Name(self.kind)} does not take that part"
            return pb.Ended(reason=pb.Ended.REASON_REFUSED, detail=detail)
        tenant = start.tenant, start.tenant_weight or 1
        if not (start.resumed or self._occupancy.has_room(*tenant, used=self.waiting())):
            detail = f"{self.context.max_waiting} requests are waiting (--max-waiting)"
            return pb.Ended(reason=pb.Ended.REASON_QUEUE_FULL, detail=detail)
        return None

    def _abort(self, abort: pb.Abort) -> None:
        self.aborts.add(abort)
        for attempt in list(self.attempts.values()):
            if concerns(abort, attempt.request_id, attempt.request.tenant):
                self.end(attempt, pb.Ended.REASON_ABORTED)
        self._broadcast(pb.Event(aborted=abort))

    def _broadcast(self, event: pb.Event) -> None:
        for link in self.links:
            link.send(event)

    def _drop(self, attempt: Attempt, reason: Reason | None = None) -> None:
        del self.attempts[attempt.request], attempt.link.attempts[attempt.number]
        self._occupancy.give_back(attempt.request.tenant)
        if attempt.cancel_fetch:
            attempt.cancel_fetch()
            attempt.cancel_fetch = None  # The cancelled task refers back to the attempt.
        if fetch := self._media_fetches.pop(attempt, None):
            fetch.cancel()
        self._borrower.forget(attempt)
        self._prefixes.release(attempt)
        self.scheduler.cancel(attempt.request)
        attempt.record.on_dropped(reason)
        self.on_dropped(attempt)
        self.stop_lending(attempt)
        if not attempt.link.attempts:  # The chat's next turn may come before the next keepalive.
            self.flush_cache_news(attempt.link)
