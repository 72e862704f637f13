"""Gives every worker new weights, or none of them.

First each worker loads them beside the old ones, and any failure ends the update there. Then they
enter the catalog. From then on it needs no leader: new requests wait for the new weights, and the
workers take them once every gateway has finished its requests on the old.
"""

import asyncio
import logging
from collections.abc import Sequence

from kvrelay.runtime.catalog import is_due
from kvrelay.runtime.tasks import first_of, spawn, until
from kvrelay_gateway.cluster.cluster import Cluster
from kvrelay_gateway.cluster.link import WorkerLink
from kvrelay_gateway.errors import ApiError, Problem, invalid
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb

log = logging.getLogger(__name__)

STAGING_SECONDS = SWITCHING_SECONDS = 3600


class WeightsUpdates:
    def __init__(self, cluster: Cluster) -> None:
        self._cluster, self._running = cluster, asyncio.Lock()

    async def update(self, path: str, version: str | None, drain_seconds: float) -> pb.Weights:
        """Returns once every worker serves them."""
        self._cluster.limits()  # It raises while the gateway is starting.
        if self._running.locked():
            raise ApiError(Problem.OVERLOADED, "another update of the weights is running")
        async with self._running:
            catalog = self._cluster.catalog
            links = [each for each in self._cluster.links() if _has_weights(each.worker)]
            digest = await self._stage(path, [each for each in links if each.worker.attached])
            weights = pb.Weights(
                stamp=catalog.next_stamp(),
                path=path,
                digest=digest,
                version=version or digest[-12:],
                replaces={each.worker.info.started_with for each in links} - {""},
                drain_seconds=drain_seconds,
            )
            catalog.publish(pb.Catalog(weights=weights))
            log.info("the weights %r from %r are next", weights.version, path)
            await self._until_served(weights)
        return weights

    async def _stage(self, path: str, links: Sequence[WorkerLink]) -> str:
        """Returns their digest. A worker that is lost meanwhile loads them when it is back."""
        try:
            staged = await asyncio.gather(*(e.stage_weights(path, STAGING_SECONDS) for e in links))
            digests = {link.worker.info.id: each for link, each in zip(links, staged, strict=True)}
            by_digest = {digest: name for name, digest in digests.items() if digest}
            if not by_digest:
                raise ApiError(Problem.UNAVAILABLE, "no worker is there to load them")
            if len(by_digest) > 1:
                names = " and ".join(list(by_digest.values())[:2])
                raise invalid("model_path", f"is {path[:200]!r}, where {names} find unlike weights")
        except BaseException:
            for link in links:
                spawn(link.unstage_weights())
            raise
        return next(iter(by_digest))

    async def _until_served(self, weights: pb.Weights) -> None:
        router = self._cluster.router

        def lacking() -> list[Worker]:
            serving = (each for each in router.workers.values() if each.attached)
            return [each for each in serving if is_due(weights, each.info)]

        def errors() -> list[str]:
            failed = (w for w in lacking() if w.status.failed_weights_stamp == weights.stamp)
            return [f"{each.info.id} {each.status.weights_error}" for each in failed]

        settled = until(lambda: errors() or (not lacking() and router.decoders()))
        await first_of(settled, asyncio.sleep(seconds := weights.drain_seconds + SWITCHING_SECONDS))
        if failures := errors():
            raise ApiError(Problem.UNAVAILABLE, f"the update stands, but {failures[0]}")
        if lacking() or not router.decoders():
            message = f"the update stands, but not all workers took it in {seconds:g} s"
            raise ApiError(Problem.UNAVAILABLE, message)


def _has_weights(worker: Worker) -> bool:
    return bool(worker.info.boot_id) and worker.info.role != pb.ROLE_ENCODE and not worker.retired
