"""Gets a request's media to the worker that computes its prompt. No I/O or clock."""

from collections.abc import Callable, Sequence
from functools import partial

from kvrelay_gateway.routing.request import RoutingRequest
from kvrelay_gateway.routing.router import Router
from kvrelay_gateway.routing.worker import Attempt, Listener, Worker
from kvrelay_gateway.text.placed_medium import PlacedMedium
from kvrelay_proto.v1 import worker_pb2 as pb

PIECE_BYTES = 128 << 10  # So that even a message full of pieces arrives within the keepalive.
_ORDINARY_ENDS = (pb.Ended.REASON_DONE, pb.Ended.REASON_LEASE_LOST)  # The reader reports a loss.


class MediaSupply:
    """Any failure ends the whole attempt. The next one finds in caches what has been done."""

    def __init__(
        self,
        start: pb.Start,
        media: Sequence[PlacedMedium],
        router: Router,
        guarded: Callable[[Listener, pb.Event | None], None],
        on_failure: Callable[[Worker, pb.Event | None], None],
    ) -> None:
        """`guarded` passes an event to a listener. `on_failure` gets an encode attempt's end."""
        self._start, self._media, self._router = start, media, router
        self._guarded, self._on_failure = guarded, on_failure
        self._attempts: dict[int, Attempt] = {}

    def choose_numerics(
        self, request: RoutingRequest, origin: pb.WorkerInfo | None, kept: str
    ) -> str:
        """The numerics id of the tower to use. It is `kept` if a usable worker has that, so that a
        resume does not change the output. Otherwise it is the first encode worker's, or else that
        of `origin`, which computes the prompt.
        """
        encoders = self._router.encoders(request, origin.fingerprint if origin else None)
        ids = [each.info.vision.numerics_id for each in encoders]
        ids.append(origin.vision.numerics_id if origin else "")
        return kept if kept and kept in ids else ids[0]

    def supply(self, asker: Attempt, indices: Sequence[int], request: RoutingRequest) -> bool:
        """Returns False if no worker is left that has the attempt's numerics."""
        start, info = self._start, asker.worker.info
        usable = self._router.encoders(request, info.fingerprint)
        encoders = [w for w in usable if w.info.vision.numerics_id == start.encoder_numerics_id]
        if not (encoders or info.vision.numerics_id == start.encoder_numerics_id):
            return False
        for index in indices:
            if encoder := self._router.placement.encode(encoders, start.media[index].digest):
                listener = partial(self._guarded, partial(self._on_event, asker, index))
                self._attempts[index] = encoder.start(self._order(index), listener)
            else:
                _send_file(asker, index, self._media[index].file)
        return True

    def encoder_of(self, index: int) -> Worker | None:
        return self._attempts[index].worker if index in self._attempts else None

    def field_of(self, index: int) -> str:
        return self._media[index].field

    def cancel(self) -> None:
        while self._attempts:
            self._attempts.popitem()[1].cancel()

    def _order(self, index: int) -> pb.Start:
        start = self._start
        return pb.Start(
            request_id=start.request_id,
            part=pb.PART_ENCODE,
            arrival_unix_ns=start.arrival_unix_ns,
            priority=start.priority,
            tenant=start.tenant,
            tenant_weight=start.tenant_weight,
            resumed=True,  # Prefill has admitted the request, so a full queue must not refuse it.
            trace_context=start.trace_context,
            media=[start.media[index]],
            encoder_numerics_id=start.encoder_numerics_id,
        )

    def _on_event(self, asker: Attempt, index: int, event: pb.Event | None) -> None:
        attempt = self._attempts[index]
        if event and event.HasField("media_wanted"):
            _send_file(attempt, 0, self._media[index].file)
        elif event and event.HasField("leased"):
            lease = asker.worker.lease_from(attempt.worker, event.leased)
            asker.send(supply=pb.Command.Supply(medium=index, lease=lease))
        elif event is None:
            self._on_failure(attempt.worker, None)
        elif event.HasField("ended") and event.ended.reason not in _ORDINARY_ENDS:
            event.ended.medium = index
            self._on_failure(attempt.worker, event)


def _send_file(attempt: Attempt, index: int, file: bytes) -> None:
    for first in range(0, len(file), PIECE_BYTES):
        piece, is_last = file[first : first + PIECE_BYTES], first + PIECE_BYTES >= len(file)
        attempt.send(supply=pb.Command.Supply(medium=index, piece=piece, is_last_piece=is_last))
