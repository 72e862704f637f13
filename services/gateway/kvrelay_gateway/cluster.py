"""The gateway's workers: its links to them, whether they can serve, and their status."""

import asyncio
import logging
import math
from typing import Any

from kvrelay.keepalive import PERIOD_SECONDS
from kvrelay.tasks import every_period, first_of
from kvrelay_gateway.dispatcher import Dispatcher, unavailable
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_gateway.link import WorkerLink
from kvrelay_gateway.routing import Limits, Router
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.kv_pb2 import Fingerprint

log = logging.getLogger(__name__)

_ROLES = {pb.ROLE_PREFILL: "prefill", pb.ROLE_DECODE: "decode"}


class Cluster:
    def __init__(self, settings: GatewaySettings, fingerprint: Fingerprint) -> None:
        self.router = Router(fingerprint)
        patience = math.ceil(settings.worker_wait_seconds / PERIOD_SECONDS)
        self.dispatcher = Dispatcher(self.router, patience)
        self.changed = asyncio.Event()
        self._min_workers = settings.min_workers
        self._started = False
        self._links: list[WorkerLink] = []
        for address in settings.worker_addresses():
            worker = self.router.workers[address] = Worker(address)
            self._links.append(WorkerLink(worker, self._on_change))

    async def run(self) -> None:
        await first_of(every_period(self.dispatcher.tick), *(link.run() for link in self._links))

    def trouble(self) -> ApiError | None:
        """Why no request can be served now, if that is so."""
        if not self._started:
            message = f"starting: waiting for {self._min_workers} workers to be ready"
            return ApiError(Problem.UNAVAILABLE, message)
        return None if self.router.decoders() else unavailable(self.router)

    def limits(self) -> Limits:
        """Raises unless waiting for a worker is likely to help."""
        limits, trouble = self.router.limits(), self.trouble()
        if trouble and (
            not self._started or limits is None or trouble.problem is Problem.MISMATCHED
        ):
            raise trouble
        assert limits
        return limits

    async def status(self) -> list[dict[str, Any]]:
        statuses = await asyncio.gather(*(link.fresh_status() for link in self._links))
        return [_describe(link.worker, s) for link, s in zip(self._links, statuses, strict=True)]

    def _on_change(self) -> None:
        self._started |= sum(link.worker.ready for link in self._links) >= self._min_workers
        if mismatch := self.router.mismatch():
            log.error("%s", mismatch)
        self.dispatcher.retry()
        self.changed.set()


def _describe(worker: Worker, status: pb.WorkerStatus | None) -> dict[str, Any]:
    info, counts = worker.info, status or pb.WorkerStatus()
    return {
        "id": info.id,
        "address": worker.address,
        "role": _ROLES.get(info.role),
        "state": "ready" if status else "down",
        "pid": info.pid or None,
        "kernels": info.kernels,
        "numerics_id": info.numerics_id,
        "transport": info.transport,
        "running": counts.running,
        "waiting": counts.waiting,
        "block_size": info.block_size,
        "kv_blocks_total": info.kv_blocks_total,
        "kv_blocks_held": counts.kv_blocks_held,
        "prompt_tokens_computed": counts.prompt_tokens_computed,
        "tokens_generated": counts.tokens_generated,
        "kv_bytes_received": counts.kv_bytes_received,
    }
