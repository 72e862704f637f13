"""What a gateway knows of one worker, and the attempts that it has open there. No I/O."""

import itertools
from collections.abc import Callable
from contextlib import ExitStack
from typing import Any

from kvrelay_proto.v1 import worker_pb2 as pb

Listener = Callable[[pb.Event | None], None]
"""Gets each of an attempt's events, or None if its worker is lost."""


class Worker:
    def __init__(self, address: str) -> None:
        self.address = address
        self.info = pb.WorkerInfo(id=address)
        """The last that it reported, which is kept after a disconnection."""
        self.status = pb.WorkerStatus()
        self.state = pb.Condition.STATE_UNSPECIFIED
        self.retired = False
        """It has left the member list, so it only finishes what it has."""
        self.connection_error = ""
        self.pace = pb.Pace()
        """The last that it was sent."""
        self.bookings = self.booked_tokens = self.started_tokens = self.last_turn = 0
        self.newly_booked_tokens = 0
        """These counters are updated by `Placement`. The last counts from the latest status."""
        self._booked_before_status = 0  # In the period before it, so that it may lack them too.
        self._send: Callable[[pb.Command], None] | None = None
        self._listeners: dict[int, Listener] = {}
        self._numbers = itertools.count(1)

    @property
    def attached(self) -> bool:
        return self._send is not None

    @property
    def ready(self) -> bool:
        return self.attached and self.state == pb.Condition.STATE_READY and not self.retired

    @property
    def finishing(self) -> bool:
        """It gets no new requests, but can still take a resume that no ready worker can."""
        if not self.attached or self.info.protocol.version < 2:
            return False
        serving = self.state == pb.Condition.STATE_READY
        return self.state == pb.Condition.STATE_DRAINING or (serving and self.retired)

    @property
    def has_prompts(self) -> bool:
        """Whether it has prompts to compute, for this gateway or another."""
        return bool(self.bookings or (self.status.foreign_attempts and self.status.queued_tokens))

    @property
    def queued_tokens(self) -> int:
        """An estimate from both its status, which lags, and its bookings, which do not shrink."""
        status = self.status
        if status.foreign_attempts:
            return max(status.queued_tokens, self.booked_tokens)
        unreported = self.newly_booked_tokens + self._booked_before_status
        return min(status.queued_tokens + unreported, self.booked_tokens)

    @property
    def open_attempts(self) -> int:
        return len(self._listeners)

    @property
    def load(self) -> int:
        return self.open_attempts + self.status.foreign_attempts

    @property
    def empty_tokens(self) -> int:
        """The room in its pool that holds no KV, not even cached."""
        used = self.status.kv_blocks_held + self.status.kv_blocks_cached
        return (self.info.kv_blocks_total - used) * self.info.block_size

    def take_status(self, status: pb.WorkerStatus) -> None:
        self.status = status
        self._booked_before_status, self.newly_booked_tokens = self.newly_booked_tokens, 0

    def keepalive_periods(self) -> int:
        return 1 if self._listeners else self.pace.idle_periods or 1

    def attach(self, info: pb.WorkerInfo, send: Callable[[pb.Command], None]) -> None:
        self.info, self._send = info, send
        self.state = pb.Condition.STATE_UNSPECIFIED

    def detach(self) -> None:
        self._send = None
        with ExitStack() as endings:  # Each listener is called, even if an earlier one raises.
            for attempt in reversed(self._listeners):
                endings.callback(self._lose, attempt)

    def receive(self, event: pb.Event) -> None:
        if listener := self._listeners.get(event.attempt):
            if event.HasField("ended"):
                del self._listeners[event.attempt]
            listener(event)

    def send(self, command: pb.Command) -> None:
        if self._send:
            self._send(command)

    def start(self, start: pb.Start, listener: Listener) -> "Attempt":
        leg, start.generation = Attempt(self, next(self._numbers)), self.info.generation
        self._listeners[leg.attempt] = listener
        command = pb.Command(attempt=leg.attempt)
        command.start.CopyFrom(start)  # The constructor would encode a long prompt and parse it.
        self.send(command)
        return leg

    def lease_from(self, source: "Worker", lease: pb.Lease) -> pb.Lease:
        """Pairs this worker with the source. The lease must be in the next command to it."""
        info = source.info
        peer = pb.Peer(address=source.address, boot_id=info.boot_id, generation=info.generation)
        self.send(pb.Command(pair=pb.Pair(peers=[peer])))
        return pb.Lease(id=lease.id, address=source.address, tokens=lease.tokens)

    def ask(self, command: pb.Command, listener: Listener) -> None:
        """For a command that is answered by one event."""

        def once(event: pb.Event | None) -> None:
            self._listeners.pop(number, None)
            listener(event)

        number = command.attempt = next(self._numbers)
        self._listeners[number] = once
        self.send(command)

    def _lose(self, attempt: int) -> None:
        if listener := self._listeners.pop(attempt, None):
            listener(None)


class Attempt:
    """A request's part on one worker. Once it has ended, it sends and receives nothing."""

    def __init__(self, worker: Worker, attempt: int) -> None:
        self.worker = worker
        self.attempt = attempt

    def send(self, **command: Any) -> None:
        if self.attempt in self.worker._listeners:
            self.worker.send(pb.Command(attempt=self.attempt, **command))

    def cancel(self) -> None:
        self.send(cancel=pb.Command.Cancel())
        self.worker._listeners.pop(self.attempt, None)
