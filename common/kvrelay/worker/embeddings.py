"""Gets a medium's embeddings in the background: from a cache, an encode worker, or its file."""

import logging
from collections.abc import Awaitable, Callable

from kvrelay.cache.transfer.embeddings import BLOCK_TOKENS, EmbeddingBlocks
from kvrelay.cache.transfer.pull import Pull, Transfer, TransferError
from kvrelay.cache.transfer.rank_pool import LocalRankPool
from kvrelay.cache.transfer.reader import Destination, KvReader
from kvrelay.cache.transfer.worker_pool import WorkerPool
from kvrelay.cache.writer import Writer
from kvrelay.loader.tower import TowerLoader
from kvrelay.media.limits import BadMediaError
from kvrelay.runtime.expiring import ExpiringCache
from kvrelay.runtime.tasks import spawn
from kvrelay.scheduler.media import Embeddings, Medium
from kvrelay.vision.embedder import Embedder
from kvrelay.worker.context import OnEmbeddings
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

log = logging.getLogger(__name__)

CACHE_SECONDS = 3600


class EmbeddingSources:
    def __init__(
        self, loader: TowerLoader, embedder: Embedder, reader: KvReader | None, cache_bytes: int
    ) -> None:
        """An encode worker has no reader. Its pool is its cache, so it needs none here."""
        self._width, self._embedder, self._reader = loader.tower.spec.width, embedder, reader
        self._cache = ExpiringCache[Embeddings](
            cache_bytes, CACHE_SECONDS, lambda rows: rows.nbytes
        )

    @property
    def media_encoded(self) -> int:
        return self._embedder.media_encoded

    def cached(self, medium: Medium) -> Embeddings | None:
        return self._cache.get(medium.key)

    def start_encoding(
        self, medium: Medium, file: bytes, tenant: str, done: OnEmbeddings
    ) -> Callable[[], object]:
        return self._start(medium, lambda: self._embedder.embed(medium, file, tenant), done)

    def start_pull(
        self,
        medium: Medium,
        peer: pb.Peer,
        lease_id: str,
        report: Callable[[Transfer], None],
        done: OnEmbeddings,
    ) -> Callable[[], object]:
        async def pull() -> Embeddings:
            assert self._reader
            ours, into = self._reader.own.fingerprint, EmbeddingBlocks(self._width, medium.tokens)
            theirs = Fingerprint(config=ours.config, tokenizer=ours.tokenizer, tower=ours.tower)
            (share, cache), fetcher = into.shard, self._reader.fetcher
            pool = WorkerPool(
                [LocalRankPool(into.shard, share, fetcher)], cache.layout, cache.block_count
            )
            blocks, positions = range(cache.block_count), range(cache.block_count * BLOCK_TOKENS)
            await self._reader.pull(
                Pull(peer, lease_id, [blocks], positions, report),
                Destination(pool, Writer(), theirs),
            )
            return into.rows

        return self._start(medium, pull, done)

    def _start(
        self, medium: Medium, get: Callable[[], Awaitable[Embeddings]], done: OnEmbeddings
    ) -> Callable[[], object]:
        async def run() -> None:
            try:
                embeddings = await get()
            except BadMediaError as error:
                done(pb.Ended(reason=pb.Ended.REASON_BAD_MEDIA, detail=str(error)))
            except TransferError as error:
                done(pb.Ended(reason=pb.Ended.REASON_EMBEDDINGS_LOST, detail=str(error)))
            except Exception as error:  # `done` must be called in any case, or the request hangs.
                log.exception("a medium could not be encoded")
                done(pb.Ended(reason=pb.Ended.REASON_REFUSED, detail=str(error)))
            else:
                self._cache.put(medium.key, embeddings)
                done(embeddings)

        return spawn(run())
