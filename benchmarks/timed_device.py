"""Runs a worker on a device that only takes time: python -m benchmarks.timed_device FILE TIMING …

The host does all that it would for a GPU, up to the replay of a step's graph and the sampler's
launch. FILE keeps the device's `TOTALS`, and TIMING is one of `TIMINGS`. The worker's role and
flags follow.
"""

import math
import os
import random
import re
import sys
import time

import numpy as np

os.environ["TRITON_INTERPRET"] = "1"  # So that the cuda backend takes the host's memory.

from kvrelay.engine.runner import Runner
from kvrelay_cli.main import main
from kvrelay_kernels.cuda import backend
from kvrelay_kernels.cuda.kv import CudaKvCache
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.sampling import FlatSampling

STEP_SECONDS = 0.005
TOTALS = "steps", "samples"
_NOT_ZERO = re.compile(rb"[^\0]")


def roofline(step):
    """Like an 8B model on a modest GPU. The planner's costs, a plain sum, cannot fit it exactly."""
    _, positions, _, slots, _ = step.rows
    reading_weights, multiplying = 0.025, 0.01 * math.ceil(len(positions) / 64)
    is_alone = np.bincount(slots)[slots] == 1  # Such a row reads its context's KV for itself.
    attending = float(positions @ np.where(is_alone, 2e-7, 8e-9))
    return max(reading_weights, multiplying) + attending


TIMINGS = {"fixed": lambda step: STEP_SECONDS, "roofline": roofline}


class TimedKernels(backend.CudaKernels):
    totals, step_seconds = np.zeros(len(TOTALS)), 0.0

    def __init__(self, device):
        super().__init__(device)
        self._free_at, self._rng = 0.0, np.random.default_rng(0)

    def record(self, recorded):
        program = super().record(recorded)
        program._graphs = {1 << power: self for power in range(16)}
        return program

    def replay(self):
        """Stands in for a CUDA graph's."""
        self._free_at = max(self._free_at, time.monotonic()) + self.step_seconds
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


def _time_steps(timing):
    launch = Runner.launch

    def timed(runner, step):
        TimedKernels.step_seconds = timing(step)
        launch(runner, step)

    Runner.launch = timed


if __name__ == "__main__":
    TimedKernels.totals = np.asarray(np.memmap(sys.argv[1], float, "r+"))
    backend.CudaKernels = TimedKernels
    # Triton's interpreter would take seconds over a prompt's KV.
    CudaKvCache._checksums, CudaKvCache._move = KvCache._checksums, KvCache._move
    _time_steps(TIMINGS[sys.argv[2]])
    main([*sys.argv[3:], "--device", "cuda", "--load-format", "random"])
