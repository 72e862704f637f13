"""The process of a rank other than the first: it loads its slice, and serves the leader."""

import asyncio
import gc
import logging
import secrets

from kvrelay.distributed.follower import Follower
from kvrelay.distributed.member import check_meeting_place
from kvrelay.distributed.traits import traits_of
from kvrelay.engine.loading import load_rank
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.staging import Stager
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.network import listen
from kvrelay.runtime.tasks import StopSignals, every_period, first_of
from kvrelay.runtime.tls import cluster_tls
from kvrelay.worker.exposure import check_exposure
from kvrelay.worker.follower_changes import FollowerChanges
from kvrelay.worker.monitor import start_monitor
from kvrelay.worker.pools import own_pool, serve_pool
from kvrelay.worker.settings import WorkerSettings
from kvrelay.worker.transports import check_lanes, open_transport
from kvrelay_proto.v1.worker_pb2 import Condition

log = logging.getLogger(__name__)


async def serve_follower(settings: WorkerSettings, role: str, backend: str, local: int = 0) -> None:
    """`local` is its number on this host. The first there starts the others, and answers probes."""
    check_meeting_place(settings)
    check_exposure(settings)
    tls = cluster_tls(settings)
    if not local:
        listen(settings.host, settings.metrics_port, "--metrics-port").close()
    checkpoint = open_checkpoint(settings.model, settings.revision)
    with Follower(settings, settings.node_rank * settings.ranks_per_node + local) as follower:
        if not local:
            follower.start_local_ranks(settings, role, backend, checkpoint)
        others = await follower.join(traits_of(settings, role, backend, checkpoint))
        transport = open_transport(settings, secrets.token_hex(8), backend, others.address, local)
        check_lanes(settings, transport)
        profile = MemoryProfile(checkpoint, settings, backend, local_rank=local)
        runner = load_rank(profile, settings, backend, others).runner
        pool, fetcher = own_pool(profile, runner.cache, settings, transport, tls)
        service = await serve_pool(pool, profile, others, follower.lease_id)
        gc.freeze()  # A full collection would scan torch's objects, and every rank would wait.
        gc.enable()
        signals = StopSignals().listen()
        follower.start_steps(
            runner, FollowerChanges(Stager(profile, settings, runner, others)).obey
        )
        if not local:
            probes = listen(settings.host, settings.metrics_port, "--metrics-port")
            await start_monitor(probes, None, lambda: Condition.STATE_READY)
            log.info("ready as %s: %s kernels, over %s", follower.name, backend, transport.name)

        async def pass_on_signals() -> None:
            """The leader ends this process once the worker has drained."""
            for asked in (signals.drain, signals.hurry):
                await asked.wait()
                await asyncio.to_thread(follower.ask_to_drain, hurry=asked is signals.hurry)
            await service.wait_for_termination()

        await first_of(pass_on_signals(), every_period(fetcher.tick))
