"""Runs a worker on a device that only takes time: python -m benchmarks.timed_device FILE decode …

The host does all that it would for a GPU, up to the replay of a step's graph and the sampler's
launch. FILE keeps the device's `TOTALS`.
"""

import os
import random
import re
import sys
import time

import numpy as np

os.environ["TRITON_INTERPRET"] = "1"  # So that the cuda backend takes the host's memory.

from kvrelay_cli.main import main
from kvrelay_kernels.cuda import backend
from kvrelay_kernels.sampling import FlatSampling

STEP_SECONDS = 0.005
TOTALS = "steps", "samples"
_NOT_ZERO = re.compile(rb"[^\0]")


class TimedKernels(backend.CudaKernels):
    totals = np.zeros(len(TOTALS))

    def __init__(self, device):
        super().__init__(device)
        self._free_at, self._rng = 0.0, np.random.default_rng(0)

    def record(self, recorded):
        program = super().record(recorded)
        program._graphs = {1 << power: self for power in range(16)}
        return program

    def replay(self):
        """Stands in for a CUDA graph's."""
        self._free_at = max(self._free_at, time.monotonic()) + STEP_SECONDS
        self.totals[0] += 1

    def queue_sample(self, logits, metadata):
        flat, done_at = FlatSampling(logits, metadata), self._free_at
        np.concatenate([flat.params.ravel(), np.frombuffer(flat.constraints, np.int32)])
        results = np.zeros((len(flat.params), flat.result_words), np.int32)
        results[:, 0] = self._rng.integers(300, logits.shape[1], len(results))
        for index, each in metadata.constraints.items():
            if each.allowed:
                results[index, 0] = _any_of(each.allowed)
        self.totals[1] += len(results)

        def wait():
            time.sleep(max(done_at - time.monotonic(), 0))
            return flat.output(results)

        return wait


def _any_of(mask):
    found = _NOT_ZERO.search(mask, random.randrange(len(mask))) or _NOT_ZERO.search(mask)
    return 8 * found.start() + mask[found.start()].bit_length() - 1


if __name__ == "__main__":
    TimedKernels.totals = np.asarray(np.memmap(sys.argv[1], float, "r+"))
    backend.CudaKernels = TimedKernels
    main([*sys.argv[2:], "--device", "cuda", "--load-format", "random"])
