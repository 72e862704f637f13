"""What every role does with a gateway's commands and the scheduler's notes. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import ClassVar, Protocol, TypeAlias

from kvrelay.engine.job import Admitted, Computed, Ended, Job, Outcome, Sampled
from kvrelay.engine.scheduler import Scheduler
from kvrelay.kv.leases import Leases
from kvrelay.worker.wire import job_from, token_from
from kvrelay_proto.v1 import worker_pb2 as pb

Reason: TypeAlias = pb.Ended.Reason.ValueType

_REASONS = {
    Outcome.DONE: pb.Ended.REASON_DONE,
    Outcome.PREEMPTED: pb.Ended.REASON_PREEMPTED,
    Outcome.NOT_FINITE: pb.Ended.REASON_NOT_FINITE,
}


class StartPull(Protocol):
    def __call__(
        self, lease: pb.Lease, blocks: Sequence[int], length: int, done: Callable[[str], None]
    ) -> Callable[[], object]:
        """See `KvReader.start_pull`."""


@dataclass(frozen=True)
class Equipment:
    """The mechanisms that every worker has. A role is a policy over them."""

    scheduler: Scheduler
    leases: Leases
    start_pull: StartPull
    wake: Callable[[], None]
    """Asks for a step, and for `Role.publish`, after a change that no command caused."""
    vocabulary: int
    max_waiting: int


@dataclass(eq=False)
class Link:
    """One gateway's stream."""

    send: Callable[[pb.Event], None]
    attempts: dict[int, "Attempt"] = field(default_factory=dict)


@dataclass(eq=False)
class Attempt:
    link: Link
    number: int
    request_id: str
    lend_kv: bool
    job: Job


class Role:
    kind: ClassVar[pb.Role.ValueType]
    parts: ClassVar[frozenset[pb.Part.ValueType]]

    def __init__(self, equipment: Equipment) -> None:
        self.equipment = equipment
        self.scheduler = equipment.scheduler
        self.attempts: dict[Job, Attempt] = {}

    def obey(self, link: Link, command: pb.Command) -> None:
        attempt = link.attempts.get(command.attempt)
        match command.WhichOneof("command"):
            case "start" if attempt is None:
                self._start(link, command.attempt, command.start)
            case "lease" if attempt:
                self.on_lease(attempt, command.lease)
            case "first_token" if attempt:
                self._take_first_token(attempt, command.first_token)
            case "stop_choice" if attempt:
                self.scheduler.stop_choice(attempt.job, command.stop_choice.choice)
            case "cancel" if attempt:
                self._drop(attempt)
        self.publish()

    def detach(self, link: Link) -> None:
        for attempt in list(link.attempts.values()):
            self._drop(attempt)
        self.publish()

    def publish(self) -> None:
        """Acts on the scheduler's notes. Call it after every change to the scheduler."""
        while notes := self.scheduler.notes:
            self.scheduler.notes = []
            for note in notes:
                if not (attempt := self.attempts.get(note.job)):
                    continue
                match note:
                    case Sampled():
                        attempt.link.send(pb.Event(attempt=attempt.number, token=token_from(note)))
                    case Admitted():
                        self.on_admitted(attempt, note.prompt_blocks)
                    case Computed():
                        self.on_computed(attempt, note.tokens)
                    case Ended(outcome=Outcome.DONE):
                        self.on_done(attempt)
                    case Ended():
                        self.end(attempt, _REASONS[note.outcome])

    def end(self, attempt: Attempt, reason: Reason, detail: str = "") -> None:
        if attempt.job in self.attempts:
            self._drop(attempt)
            _send_ended(attempt.link, attempt.number, reason, detail)

    def on_admitted(self, attempt: Attempt, prompt_blocks: Sequence[int]) -> None:
        """The attempt has its blocks."""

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
        try:
            if start.part not in self.parts:
                raise ValueError(f"{pb.Role.Name(self.kind)} does not take part {start.part}")
            job = job_from(start, self.scheduler.capacity, self.equipment.vocabulary)
        except ValueError as error:
            _send_ended(link, number, pb.Ended.REASON_REFUSED, str(error))
            return
        if len(self.scheduler.waiting) >= (limit := self.equipment.max_waiting):
            detail = f"{limit} requests are waiting (--max-waiting)"
            _send_ended(link, number, pb.Ended.REASON_QUEUE_FULL, detail)
            return
        attempt = Attempt(link, number, start.request_id, start.lend_kv, job)
        self.attempts[job] = link.attempts[number] = attempt
        self.scheduler.submit(job)

    def _take_first_token(self, attempt: Attempt, token: pb.Token) -> None:
        if token.token_id < self.equipment.vocabulary:
            self.scheduler.receive_first_token(attempt.job, token.choice, token.token_id)
        else:
            self.end(attempt, pb.Ended.REASON_REFUSED, "the first token is not in the vocabulary")

    def _drop(self, attempt: Attempt) -> None:
        del self.attempts[attempt.job], attempt.link.attempts[attempt.number]
        self.scheduler.cancel(attempt.job)
        self.on_dropped(attempt)


def _send_ended(link: Link, number: int, reason: Reason, detail: str) -> None:
    link.send(pb.Event(attempt=number, ended=pb.Ended(reason=reason, detail=detail)))
