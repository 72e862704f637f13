"""Shares this machine's CPU and GPUs among the workers of `kvrelay up`."""

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from kvrelay.runtime.errors import StartupError
from kvrelay.worker.settings import ServingSettings, WorkerSettings
from kvrelay_cli.services import usable_backend
from kvrelay_kernels.backends import CUDA

_CPU = range(-1, 0)


class DeviceAssignment(NamedTuple):
    arguments: list[str]
    sharers: int
    """How many workers its memory is divided among."""


def assign_devices(workers: Sequence[ServingSettings]) -> list[DeviceAssignment]:
    """A worker on `cuda` with no number gets the GPUs that the fewest others have."""
    engines = [w for w in workers if isinstance(w, WorkerSettings)]
    if nodes := [w.nnodes for w in engines if w.nnodes > 1]:
        raise StartupError(
            f"--nnodes is {nodes[0]}, but kvrelay up runs one host: "
            "run kvrelay prefill or kvrelay decode on each"
        )
    for port, count in Counter(w.meeting_place[1] for w in engines).items():
        if port and count > 1:
            raise StartupError(f"--dist-port is {port} for {count} workers, but each needs its own")
    spans = [
        range(w.first_gpu, w.first_gpu + w.ranks_per_node) if usable_backend(w) == CUDA else _CPU
        for w in workers
    ]
    unplaced = [
        i for i, w in enumerate(workers) if spans[i] != _CPU and ":" not in (w.device or "")
    ]
    users = Counter(each for i, span in enumerate(spans) if i not in unplaced for each in span)
    for index in unplaced:
        size = len(spans[index])
        options = [range(first, first + size) for first in range(max(_gpus() - size + 1, 1))]
        spans[index] = min(options, key=lambda span: sum(users[each] for each in span))
        users.update(spans[index])
    return [
        DeviceAssignment(
            ["--device", f"cuda:{span.start}"] * (span != _CPU), max(users[i] for i in span)
        )
        for span in spans
    ]


def _gpus() -> int:
    import torch

    return torch.cuda.device_count()
