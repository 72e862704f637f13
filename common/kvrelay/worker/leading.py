"""What a worker's first rank does only because it has others."""

from dataclasses import dataclass

from kvrelay.distributed.leader import Leader
from kvrelay.engine.engine import Engine
from kvrelay.runtime.keepalive import periods_in
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay_proto.v1 import worker_pb2 as pb

MOST_STALLED_SECONDS = 30.0  # A shorter stall may be a GPU that is compiling a kernel.


def describe_ranks(info: pb.WorkerInfo, engine: Engine, leader: Leader, per_node: int) -> None:
    first = engine.profile.rank
    info.tensor_parallel, info.pipeline_parallel = first.of, first.stages
    info.expert_parallel = first.expert_groups
    for rank in first.world():
        hello, size = leader.hellos[rank.index], engine.profile.loader.size(rank).bytes
        node, stage = rank.index // per_node, rank.stage
        info.ranks.add(node=node, host=hello.host, pid=hello.pid, stage=stage, weights_bytes=size)


@dataclass
class StuckWatch:
    """Ends a worker that stays stalled while its other ranks may be waiting in a collective."""

    leader: Leader
    lifecycle: WorkerLifecycle
    engine: Engine
    _periods: int = 0

    def tick(self) -> None:
        together = self.engine.context.cache.stepping or self.leader.is_echoing
        stalled = together and self.lifecycle.role.state == pb.Condition.STATE_STALLED
        self._periods = self._periods + 1 if stalled else 0
        if self._periods > periods_in(MOST_STALLED_SECONDS):
            self.leader.end("no rank is making progress in a step, so this worker ends")
