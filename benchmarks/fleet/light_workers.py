"""Many workers in one process: python -m benchmarks.fleet.light_workers MODEL OTHERS STREAMS PORT…

Each has the real gRPC service, role and scheduler, and steps that only take time. Each acts as if
OTHERS more gateways were attached, whose requests keep about STREAMS on every decode worker.
"""

import asyncio
import collections
import random
import secrets
import sys

import uvloop

from benchmarks.fleet import H100
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.fingerprint import fingerprint_of
from kvrelay.runtime.keepalive import MOST_IDLE_PERIODS
from kvrelay.runtime.network import allow_sockets
from kvrelay.runtime.rpc import grpc_server
from kvrelay.runtime.tasks import every_period
from kvrelay.worker.attempt import Link
from kvrelay.worker.exchange import Exchange
from kvrelay.worker.service import WorkerService
from kvrelay_cli.plan.kinds import StepSeconds
from kvrelay_cli.plan.worker import SimulatedWorker
from kvrelay_decode.role import DecodeRole
from kvrelay_prefill.role import PrefillRole
from kvrelay_proto.v1 import worker_pb2 as pb
from kvrelay_proto.v1.worker_pb2_grpc import add_WorkerServicer_to_server

COSTS = StepSeconds(stream_step=0.02, prompt_step=0.02, prompt_token=1e-5)
# What the others' requests add to a worker's cache in a period, at 20 s and 20 landmarks each.
LANDMARKS_A_STREAM, KEPT_LANDMARKS = 0.5, 500


class OtherGateways:
    def __init__(self, worker, ids, streams):
        self._worker, self._ids, self._streams = worker, ids, streams
        self._keys = collections.deque()
        worker.role.links += [
            Link(lambda _: None, pace=pb.Pace(gateway_id=i, idle_periods=MOST_IDLE_PERIODS))
            for i in ids
        ]

    def status(self):
        """They fill up whatever the real gateways leave, but for half of a home worker."""
        status, own = self._worker.status(), len(self._worker.role.attempts)
        if self._worker.role.kind == pb.ROLE_DECODE:
            status.foreign_attempts = max(self._streams - own, self._streams // 2)
        return status

    def tick(self):
        landmarks = self._worker.context.landmarks
        for _ in range(int(LANDMARKS_A_STREAM * self._streams)):
            self._keys.append((1).to_bytes(4) + random.randbytes(28))
            landmarks.add(self._keys[-1])
            if len(self._keys) > KEPT_LANDMARKS:
                landmarks.remove(self._keys.popleft())
        self._worker.tick()
        for link in self._worker.role.links[: len(self._ids)]:
            link.unreported.clear()


async def serve(model, others, streams, ports):
    allow_sockets(1 << 16)
    checkpoint, peers, kept = open_checkpoint(model), {}, []
    ids = [secrets.token_hex(8) for _ in range(others)]
    sizes = {"max_num_seqs": 512, "max_model_len": 2048, "kv_blocks": 4096 if ports[1:] else 65536}
    kind = H100.model_copy(update={"step_seconds": COSTS, **sizes})
    for index, port in enumerate(ports):
        role, address = (DecodeRole, PrefillRole)[index % 2], f"127.0.0.1:{port}"
        worker = peers[address] = SimulatedWorker(
            address, role, kind, asyncio.get_running_loop(), peers
        )
        worker.info.fingerprint.MergeFrom(fingerprint_of(checkpoint))
        worker.info.vocabulary = checkpoint.config["vocab_size"]
        rest = OtherGateways(worker, ids, streams)
        server, _ = grpc_server("127.0.0.1", port, "PORT")
        add_WorkerServicer_to_server(
            WorkerService(worker.lifecycle, worker.info, rest.status, Exchange()), server
        )
        await server.start()
        kept.append((server, rest))
    # Each on its own timer, or the loop would stand still for all of them.
    async with asyncio.TaskGroup() as ticks:
        for _, rest in kept:
            ticks.create_task(every_period(rest.tick))
            await asyncio.sleep(0.5 / len(kept))


if __name__ == "__main__":
    others, streams, *ports = map(int, sys.argv[2:])
    uvloop.run(serve(sys.argv[1], others, streams, ports))
