"""Asks the gateway for the media that an attempt lacks, and follows each until it has arrived."""

from collections.abc import Callable, Sequence
from functools import partial

from kvrelay.scheduler.media import Embeddings
from kvrelay.worker.attempt import Attempt
from kvrelay.worker.context import MediaSources
from kvrelay_proto.v1 import worker_pb2 as pb


class MediaFetch:
    def __init__(
        self,
        attempt: Attempt,
        sources: MediaSources,
        done: Callable[[int, Embeddings | pb.Ended], None],
    ) -> None:
        """`done` is given a medium's index, with what `OnEmbeddings` is."""
        self._attempt, self._sources, self._done = attempt, sources, done
        self._pieces: dict[int, list[bytes]] = {}  # Of each medium that awaits its Supply.
        self._cancels: dict[int, Callable[[], object]] = {}

    def begin(self, indices: Sequence[int]) -> None:
        """A medium that the prompt has several times is asked for once."""
        media, asked = self._attempt.request.media, set[bytes]()
        for index in indices:
            if (cached := self._sources.cached(media[index])) is not None:
                self._done(index, cached)
            elif media[index].key not in asked:
                asked.add(media[index].key)
                self._pieces[index] = []
        if self._pieces:
            self._attempt.record.on_media_wanted()
            self._attempt.tell(media_wanted=pb.Event.MediaWanted(media=self._pieces))

    def on_supply(self, supply: pb.Command.Supply) -> None:
        attempt, index = self._attempt, supply.medium
        if (pieces := self._pieces.get(index)) is None:
            return
        pieces.append(supply.piece)
        if not (supply.is_last_piece or supply.HasField("lease")):
            return
        del self._pieces[index]
        medium, arrived = attempt.request.media[index], partial(self._arrived, index)
        if supply.is_last_piece:
            file, tenant = b"".join(pieces), attempt.request.tenant
            self._cancels[index] = self._sources.start_encoding(medium, file, tenant, arrived)
        elif peer := attempt.link.peers.get(supply.lease.address):
            report = attempt.record.on_transfer
            self._cancels[index] = self._sources.start_pull(
                medium, peer, supply.lease.id, report, arrived
            )
        else:
            detail = "the lease is not from a paired worker"
            self._done(index, pb.Ended(reason=pb.Ended.REASON_EMBEDDINGS_LOST, detail=detail))

    def cancel(self) -> None:
        while self._cancels:
            self._cancels.popitem()[1]()

    def _arrived(self, index: int, outcome: Embeddings | pb.Ended) -> None:
        del self._cancels[index]
        if isinstance(outcome, pb.Ended):
            self._done(index, outcome)
            return
        if not (self._pieces or self._cancels):
            self._attempt.record.on_media_arrived()
        media = self._attempt.request.media
        for other in range(index, len(media)):
            if media[other].key == media[index].key:
                self._done(other, outcome)
