"""A worker's state at this moment, gathered from its parts."""

import time

from kvrelay.engine.engine import Engine
from kvrelay.offload.tiers import LowerTiers
from kvrelay.transfer.reader import KvReader
from kvrelay.worker.upkeep import Upkeep
from kvrelay_proto.v1 import worker_pb2 as pb

STREAMS_FOR_A_SPEED = 8


class StatusTaker:
    def __init__(self, engine: Engine, upkeep: Upkeep, reader: KvReader, lower: LowerTiers) -> None:
        self._engine, self._upkeep, self._reader, self._lower = engine, upkeep, reader, lower
        self._started = time.monotonic()
        self._switch_began: float | None = None
        self._switch_seconds = self._switched_at = 0.0

    def note_state(self) -> None:
        """Call it at each change, so that it can time a change of role."""
        if self._upkeep.switching:
            self._switch_began = self._switch_began or time.monotonic()
        elif self._switch_began:
            self._switch_seconds, self._switch_began = time.monotonic() - self._switch_began, None
            self._switched_at = time.monotonic() - self._started

    def __call__(self) -> pb.WorkerStatus:
        engine, role = self._engine, self._upkeep.role
        scheduler, kernels, speculator = engine.scheduler, engine.runner.kernels, engine.speculator
        return pb.WorkerStatus(
            running=len(scheduler.running),
            waiting=role.waiting(),
            kv_blocks_held=scheduler.pool.held,
            prompt_tokens_computed=scheduler.prompt_tokens_computed,
            tokens_generated=scheduler.tokens_generated,
            kv_bytes_received=self._reader.bytes_received,
            progress=kernels.progress(),
            threads=kernels.threads() * role.equipment.info.tensor_parallel,
            condition=pb.Condition(state=role.state),
            queued_tokens=role.queued_tokens(),
            sources=self._reader.sources(),
            prompt_tokens_cached=scheduler.prompt_tokens_cached,
            kv_blocks_cached=scheduler.pool.idle,
            prompt_tokens_per_second=engine.speed(scheduler.capacity.chunk_tokens),
            answer_tokens_per_second=engine.speed(STREAMS_FOR_A_SPEED),
            acceptance=pb.Acceptance(
                drafted=speculator.drafted,
                accepted=speculator.accepted,
                streams=speculator.streams_checked,
            )
            if speculator
            else None,
            pressure=self._pressure(),
            tiers=[
                pb.TierStatus(
                    name=tier.name,
                    bytes_used=tier.used,
                    bytes_limit=tier.limit,
                    blocks_written=tier.blocks_written,
                    blocks_loaded=tier.blocks_loaded,
                )
                for tier in self._lower.tiers
            ],
        )

    def _pressure(self) -> pb.Pressure:
        scheduler, speculator = self._engine.scheduler, self._engine.speculator
        cost, answering = scheduler.policy.cost, [r for r in scheduler.running if r.is_answering]
        return pb.Pressure(
            steps=cost.steps,
            step_seconds=cost.total_seconds - (speculator.checking_seconds if speculator else 0),
            elapsed_seconds=time.monotonic() - self._started,
            fixed_step_seconds=cost.fixed,
            streams=sum(request.sequences for request in answering),
            prompt_tokens=sum(len(request.job.prompt) for request in answering),
            answer_tokens=sum(len(c.generated) for r in answering for c in r.choices.values()),
            switch_seconds=self._switch_seconds,
            switched_at_seconds=self._switched_at,
        )
