"""Runs recorded ops, and samples tokens, in the C library."""

import itertools
import weakref
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.checks import require
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.cpu.encoding import encode
from kvrelay_kernels.cpu.library import ffi, pointer, runnable_backends
from kvrelay_kernels.cpu.packing import Packer
from kvrelay_kernels.matrix import Matrix, Unpacked
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_kernels.sampling import FlatSampling, SamplingMetadata

NUMERICS_VERSION = 2


class CpuKernels(ops.Kernels):
    numerics = f"cpu-{NUMERICS_VERSION}"
    device = HOST

    def __init__(self, backend: str, cores: Cores, library: Any) -> None:
        if library is None or backend not in runnable_backends(library):
            raise ValueError(f"the {backend} kernels cannot run on this machine")
        require(0 < cores.own <= cores.most, f"cannot run {cores.own} to {cores.most} threads")
        self.backend = backend
        self._library = library
        sharing = ffi().new("struct sharing *", [ffi().NULL, 0, cores.own, cores.most])
        if cores.slot:
            sharing.table, sharing.slot = pointer(cores.slot.table), cores.slot.number
        self._runtime = library.kvk_open(backend.encode(), sharing)
        if not self._runtime:
            raise MemoryError(f"cannot start {cores.most} kernel threads")
        # At exit another thread may still be inside a step.
        weakref.finalize(self, _close, library, self._runtime, cores).atexit = False
        self._packer = Packer(cores.most)

    def pack(self, source: Unpacked, /) -> Matrix:
        return self._packer.pack(source)

    def record(self, recorded: Sequence[ops.Op], /) -> Callable[[], None]:
        segments: list[Callable[[], None]] = []
        runs = itertools.groupby(recorded, lambda op: isinstance(op, ops.Collective))
        for collectives, run in runs:
            together: list[Any] = list(run)
            segments += together if collectives else [self._in_one_call(together)]

        def step() -> None:
            for segment in segments:
                segment()

        return step

    def sample(self, logits: torch.Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        require(logits.is_cpu, "the CPU kernels need host memory")
        flat, count = FlatSampling(logits, metadata), len(metadata.params)
        results = np.empty((count, flat.result_words), np.int32)
        arrays = map(
            pointer, (logits, metadata.counts.data, flat.params, flat.constraints, results)
        )
        sizes = count, metadata.counts.vocabulary, flat.result_words
        self._call("kvk_sample", ffi().new("struct sampling *", [*arrays, *sizes]))
        return flat.output(results)

    def release_cores(self) -> None:
        self._library.kvk_release_cores(self._runtime)

    def progress(self) -> int:
        return int(self._library.kvk_progress(self._runtime))

    def threads(self) -> int:
        return int(self._library.kvk_threads(self._runtime))

    def _in_one_call(self, recorded: Sequence[ops.Compute]) -> Callable[[], None]:
        """One native call runs all of these ops, so that the GIL changes hands once."""
        structs = [encode(op) for op in recorded]
        kinds = [getattr(self._library, op.name.upper()) for op in recorded]
        table = ffi().new("struct op[]", list(zip(kinds, structs, strict=True)))

        def run(alive: object = (recorded, structs)) -> None:  # C holds only their addresses.
            self._call("kvk_run", table, len(table))

        return run

    def _call(self, function: str, *arguments: object) -> None:
        if getattr(self._library, function)(self._runtime, *arguments):
            raise MemoryError("no memory left for the kernels' scratch space")


def _close(library: Any, runtime: object, cores: Cores) -> None:
    """Takes `cores` to keep it alive until now, since the threads read its table."""
    library.kvk_close(runtime)
