"""What every rank does as it starts: agrees on the pool's size, loads its slice, and connects."""

from dataclasses import replace
from typing import Any, NamedTuple

import torch

from kvrelay.cache.specs import Capacity
from kvrelay.distributed.rendezvous import Rendezvous
from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.runner import Runner
from kvrelay.engine.settings import ComputeSettings, EngineSettings
from kvrelay.engine.sizing import share_cores
from kvrelay.runtime import host
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.backends import CUDA, open_kernels
from kvrelay_kernels.cores import Cores

_SIZES = "blocks", "max_context", "chunk_tokens"  # They follow from each rank's free memory.


class LoadedRank(NamedTuple):
    runner: Runner
    capacity: Capacity
    cores: Cores
    weights_digest: str
    """Only the leader has it."""


def take_cores(settings: ComputeSettings, backend: str) -> Cores:
    torch.set_num_threads(1)  # Its threads would compete with the kernels' own.
    # A rank on a GPU needs one core, and neither lends nor borrows any.
    return Cores.exactly(1) if backend == CUDA else share_cores(settings, host.usable_cores())


def load_rank(
    profile: MemoryProfile, settings: EngineSettings, backend: str, others: Rendezvous | None
) -> LoadedRank:
    def from_all(topic: str, value: object) -> list[Any]:
        return others.exchange(topic, value) if others else [value]

    # No rank loads before all have measured their free memory.
    capacity = profile.capacity(*profile.memory_bytes())
    rooms = from_all("room", {name: getattr(capacity, name) for name in _SIZES})
    capacity = replace(capacity, **{name: min(each[name] for each in rooms) for name in _SIZES})

    cores = take_cores(settings, backend)
    kernels, loader = open_kernels(backend, cores, profile.device), profile.loader
    model = loader.load(kernels, profile.rank)
    host.return_freed_memory()

    loaded = from_all("loaded", [kernels.numerics, model.numerics, loader.report])
    (of_kernels, of_models, reports), digest = zip(*loaded, strict=True), ""
    if not profile.rank.index:
        names = others.names if others else []
        for name, numerics in zip(names, of_kernels, strict=False):
            if numerics != kernels.numerics:
                raise StartupError(f"{name} has {numerics} kernels, but rank 0 {kernels.numerics}")
        digest, model.numerics = loader.digest(reports, names), max(of_models)
    if others:
        others.connect(profile.device)
    runner = Runner(model, kernels, profile.new_cache(capacity), capacity)
    if profile.adapter_parameters:
        runner.allow_adapters()
    return LoadedRank(runner, capacity, cores, digest)
