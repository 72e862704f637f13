"""Builds a worker's status message from its engine, role, KV reader and cache tiers."""

import time

from kvrelay.cache.offload.tiers import LowerTiers
from kvrelay.cache.transfer.reader import KvReader
from kvrelay.distributed.leader import Leader
from kvrelay.engine.engine import Engine
from kvrelay.planning.proto import describe_sums
from kvrelay.worker.adapters import AdapterCache
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay.worker.weights import WeightsUpdater
from kvrelay_proto.v1 import worker_pb2 as pb

STREAMS_FOR_A_SPEED = 8  # The decode speed is reported for a batch of this size.


class StatusTaker:
    def __init__(
        self,
        engine: Engine,
        lifecycle: WorkerLifecycle,
        reader: KvReader,
        lower: LowerTiers,
        leader: Leader | None,
        adapters: AdapterCache | None,
        updater: WeightsUpdater,
    ) -> None:
        self._leader, self._adapters, self._updater = leader, adapters, updater
        self._engine, self._lifecycle, self._reader, self._lower = engine, lifecycle, reader, lower
        self._started = time.monotonic()
        self._switch_began: float | None = None
        self._switch_seconds = self._switched_at = 0.0

    def note_state(self) -> None:
        """Call it at each change of state. It measures how long a role change takes."""
        if self._lifecycle.switching:
            self._switch_began = self._switch_began or time.monotonic()
        elif self._switch_began:
            self._switch_seconds, self._switch_began = time.monotonic() - self._switch_began, None
            self._switched_at = time.monotonic() - self._started

    def __call__(self) -> pb.WorkerStatus:
        engine, role = self._engine, self._lifecycle.role
        scheduler, counts = role.scheduler, engine.context
        kernels, speculator = engine.runner.kernels, engine.speculator
        return role.status(
            prompt_tokens_computed=counts.prompt_tokens_computed,
            tokens_generated=counts.tokens_generated,
            kv_bytes_received=self._reader.bytes_received,
            progress=self._lifecycle.progress(),
            threads=kernels.threads() + (self._leader.threads() if self._leader else 0),
            sources=self._reader.sources(),
            prompt_tokens_cached=counts.prompt_tokens_cached,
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
            steps=describe_sums(engine.steps),
            pull_time_ratio=role.context.pull_times.ratio(counts.cost.per_token),
            media_encoded=role.context.media.media_encoded if role.context.media else 0,
            adapters=len(self._adapters.held) if self._adapters else 0,
            adapter_bytes=self._adapters.held_bytes if self._adapters else 0,
            weights_error=self._updater.error,
            failed_weights_stamp=self._updater.failed_stamp,
            tiers=[tier.status() for tier in self._lower.tiers],
        )

    def _pressure(self) -> pb.Pressure:
        cost, speculator = self._engine.context.cost, self._engine.speculator
        pressure = pb.Pressure(
            steps=cost.steps,
            step_seconds=cost.total_seconds - (speculator.checking_seconds if speculator else 0),
            elapsed_seconds=time.monotonic() - self._started,
            fixed_step_seconds=cost.fixed,
            switch_seconds=self._switch_seconds,
            switched_at_seconds=self._switched_at,
        )
        self._lifecycle.role.add_streams(pressure)
        return pressure
