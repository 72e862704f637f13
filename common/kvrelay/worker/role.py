"""What every role does with a gateway's commands and the scheduler's notes. No I/O."""

import copy
from collections.abc import Callable, Sequence
from typing import ClassVar

from kvrelay.engine.job import (
    Admitted,
    Computed,
    Ended,
    Job,
    Note,
    Outcome,
    Reused,
    Sampled,
    Scored,
)
from kvrelay.engine.sampler import finish_of
from kvrelay.tombstones import Tombstones
from kvrelay.transfer.errors import TransferError
from kvrelay.worker.attempt import Attempt, Link, Reason, Record
from kvrelay.worker.equipment import Equipment
from kvrelay.worker.wire import job_from, sampled_from, scored_from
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

    def __init__(self, equipment: Equipment) -> None:
        self.equipment = equipment
        self.scheduler = equipment.scheduler
        self.attempts: dict[Job, Attempt] = {}
        self.state = pb.Condition.STATE_READY
        self.tombstones = Tombstones()
        self.overhear: Callable[[Note], None] = lambda note: None
        """Gets every note before the role acts on it."""
        self.new_record: Callable[[Attempt, pb.Start], Record] = lambda *_: Record()
        self.on_switch_asked: Callable[[], None] = lambda: None
        self._links: list[Link] = []
        self._cache_sequence = 0
        if equipment.landmarks not in self.scheduler.pool.watchers:
            self.scheduler.pool.watchers.append(equipment.landmarks)

    def give_way_to(self, successor_type: "type[Role]") -> "Role":
        """Call it with no attempts left. The successor has this one's gateways and state."""
        info, successor = self.equipment.info, successor_type(self.equipment)
        info.role, info.generation = successor.kind, info.generation + 1
        successor.state, successor.tombstones = self.state, self.tombstones
        successor.new_record = self.new_record
        self._report_cache_changes()
        for link in self._links:
            link.peers = {}
            link.send(pb.Event(info=info))
            successor.attach(link)
        return successor

    def attach(self, link: Link) -> None:
        self._report_cache(link)
        self._links.append(link)
        link.send(pb.Event(condition=pb.Condition(state=self.state)))

    def tick(self) -> None:
        self.tombstones.tick()
        self.equipment.leases.tick()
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
                self._take_first_token(attempt, command.first_token)
            case "stop_choice" if attempt:
                self.scheduler.stop_choice(attempt.job, command.stop_choice.choice)
            case "cancel" if attempt:
                self._drop(attempt)
            case "abort" if command.abort.request_id not in self.tombstones:
                self._abort(command.abort)
            case "pair":
                link.peers = {peer.address: peer for peer in command.pair.peers}
            case "report_cache":
                self._report_cache(link)
            case "switch_role" if self._is_ready_as(command.switch_role.generation):
                self.on_switch_asked()
        self.publish()

    def detach(self, link: Link) -> None:
        self._links.remove(link)
        for attempt in list(link.attempts.values()):
            self._drop(attempt)
        self.publish()

    def publish(self) -> None:
        """Acts on the scheduler's notes. Call it after every change to the scheduler."""
        while notes := self.scheduler.notes:
            self.scheduler.notes = []
            for note in notes:
                self.overhear(note)
                if not (attempt := self.attempts.get(note.job)):
                    continue
                attempt.record.on_note(note)
                match note:
                    case Sampled():
                        attempt.tell(token=sampled_from(note))
                    case Scored():
                        attempt.tell(scored=scored_from(note))
                    case Admitted():
                        self.on_admitted(attempt, note.prompt_blocks)
                        self._load(attempt, note)
                    case Computed() | Reused():
                        self.on_computed(attempt, note.tokens)
                    case Ended(outcome=Outcome.DONE):
                        self.on_done(attempt)
                    case Ended():
                        self.end(attempt, _REASONS[note.outcome], note.detail)
        self._report_cache_changes()

    def end(self, attempt: Attempt, reason: Reason, detail: str = "") -> None:
        if attempt.job in self.attempts:
            self._drop(attempt, reason)
            _send_ended(attempt.link, attempt.number, reason, detail)

    def pull(
        self,
        attempt: Attempt,
        peer: pb.Peer,
        lease_id: str,
        blocks: Sequence[int],
        positions: range,
        then: Callable[[TransferError | None], None],
    ) -> None:
        """Fetches some of the prompt's KV. `then` gets the failure, if any."""

        def pulled(failure: TransferError | None) -> None:
            attempt.cancel_fetch = None
            if not failure:
                self.scheduler.receive_prompt(attempt.job, positions.stop)
            then(failure)
            self.equipment.wake()

        attempt.cancel_fetch = self.equipment.start_pull(
            peer, lease_id, blocks, positions, pulled, attempt.record.on_transfer
        )

    def waiting(self) -> int:
        """How many attempts hold no blocks yet."""
        return len(self.scheduler.waiting)

    def is_waiting(self, attempt: Attempt) -> bool:
        return self.scheduler.is_waiting(attempt.job)

    def queued_tokens(self) -> int:
        return self.scheduler.queued_tokens()

    def on_started(self, attempt: Attempt, start: pb.Start) -> None:
        self.scheduler.submit(attempt.job)

    def on_admitted(self, attempt: Attempt, prompt_blocks: Sequence[int]) -> None:
        """The attempt has its blocks."""

    def on_lacking(self, attempt: Attempt, blocks: Sequence[int], lacking: range) -> None:
        """This worker's caches have given what they had. The job is paused until this says."""
        self.scheduler.proceed(attempt.job)
        self.equipment.wake()

    def on_lease(self, attempt: Attempt, lease: pb.Lease) -> None:
        """Another worker is computing the attempt's prompt."""

    def on_computed(self, attempt: Attempt, tokens: int) -> None:
        """That many of the prompt's tokens have their KV."""

    def on_done(self, attempt: Attempt) -> None:
        """The engine has nothing more to compute for the attempt."""
        self.end(attempt, pb.Ended.REASON_DONE)

    def on_dropped(self, attempt: Attempt) -> None:
        """The attempt is over, in whatever way: let go of anything kept for it."""

    def _start(self, link: Link, number: int, start: pb.Start) -> None:
        if refusal := self._refusal(start):
            _send_ended(link, number, *refusal)
            return
        try:
            job = job_from(start, self.equipment.info)
        except ValueError as error:
            _send_ended(link, number, pb.Ended.REASON_REFUSED, str(error))
            return
        pull_back = copy.copy(start.pull_back)  # A part would keep its whole message alive.
        attempt = Attempt(
            link, number, start.request_id, start.lend_kv, pull_back, job, start.stays_on_drain
        )
        attempt.record = self.new_record(attempt, start)
        self.attempts[job] = link.attempts[number] = attempt
        self.on_started(attempt, start)

    def _load(self, attempt: Attempt, admitted: Admitted) -> None:
        size, lacking = self.scheduler.capacity.block_size, admitted.lacking
        blocks, whole = admitted.prompt_blocks, slice(lacking.start // size, lacking.stop // size)

        def loaded(count: int) -> None:
            attempt.cancel_fetch, known = None, lacking.start + count * size
            if count:
                self.scheduler.receive_prompt(attempt.job, known)
            self.on_lacking(attempt, blocks, range(known, lacking.stop))

        attempt.cancel_fetch = self.equipment.start_load(
            admitted.keys[whole], blocks[whole], loaded
        )
        if not attempt.cancel_fetch:
            loaded(0)

    def _report_cache(self, link: Link) -> None:
        self._report_cache_changes()
        stored = self.equipment.landmarks.copies.keys()
        news = pb.CacheNews(sequence=self._cache_sequence, whole=True, stored=stored)
        link.send(pb.Event(cache=news))

    def _report_cache_changes(self) -> None:
        landmarks = self.equipment.landmarks
        if changed := landmarks.changed:
            self._cache_sequence += 1
            stored = {each for each in changed if each in landmarks.copies}
            news = pb.CacheNews(
                sequence=self._cache_sequence, stored=stored, removed=changed - stored
            )
            changed.clear()
            self._broadcast(pb.Event(cache=news))

    def _is_ready_as(self, generation: int, *, or_draining: bool = False) -> bool:
        draining = or_draining and self.state == pb.Condition.STATE_DRAINING
        ready = draining or self.state == pb.Condition.STATE_READY
        return ready and generation == self.equipment.info.generation

    def _refusal(self, start: pb.Start) -> tuple[Reason, str] | None:
        if start.request_id in self.tombstones:
            return pb.Ended.REASON_ABORTED, ""
        # A gateway sends a resume to a draining worker only if no other worker can take it.
        last_resort = start.resumed and start.stays_on_drain
        if not self._is_ready_as(start.generation, or_draining=last_resort):
            return pb.Ended.REASON_HANDED_OVER, ""
        if start.part not in self.parts:
            return pb.Ended.REASON_REFUSED, f"{pb.Role.Name(self.kind)} does not take that part"
        if not start.resumed and self.waiting() >= self.equipment.max_waiting:
            limit = self.equipment.max_waiting
            return pb.Ended.REASON_QUEUE_FULL, f"{limit} requests are waiting (--max-waiting)"
        return None

    def _abort(self, abort: pb.Abort) -> None:
        self.tombstones.add(abort.request_id)
        for attempt in [a for a in self.attempts.values() if a.request_id == abort.request_id]:
            self.end(attempt, pb.Ended.REASON_ABORTED)
        self._broadcast(pb.Event(aborted=abort))

    def _broadcast(self, event: pb.Event) -> None:
        for link in self._links:
            link.send(event)

    def _take_first_token(self, attempt: Attempt, token: pb.Token) -> None:
        job, choice = attempt.job, token.choice
        known = token.token_id < self.equipment.info.vocabulary
        if (
            known
            and choice in job.choices
            and not finish_of(job.sampling, choice, [token.token_id])
        ):
            self.scheduler.receive_first_token(job, choice, token.token_id)
        else:
            self.end(attempt, pb.Ended.REASON_REFUSED, "no choice can go on from that first token")

    def _drop(self, attempt: Attempt, reason: Reason | None = None) -> None:
        del self.attempts[attempt.job], attempt.link.attempts[attempt.number]
        if attempt.cancel_fetch:
            attempt.cancel_fetch()
            attempt.cancel_fetch = None  # The cancelled task refers back to the attempt.
        self.scheduler.cancel(attempt.job)
        attempt.record.on_dropped(reason)
        self.on_dropped(attempt)


def _send_ended(link: Link, number: int, reason: Reason, detail: str) -> None:
    link.send(pb.Event(attempt=number, ended=pb.Ended(reason=reason, detail=detail)))
