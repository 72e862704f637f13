"""Times the links between ranks, over the same process group as a step's collectives."""

import itertools
import time
from collections.abc import Iterator

import torch
from torch import distributed

from kvrelay.distributed.rank import Rank

LEAST_BYTES, MOST_BYTES = 16, 16 << 20
LONG_ENOUGH_SECONDS = 0.03


def links_of(rank: Rank) -> Iterator[tuple[int, int]]:
    """Those that steps use: within a stage, and to the rank of the same number in the next."""
    for a, b in itertools.combinations(rank.world(), 2):
        if a.stage == b.stage or (a.number == b.number and a.stage == b.stage + 1):
            yield a.index, b.index


def echo(first: int, second: int, size: int, device: torch.device) -> float:
    """Both ranks call it. Returns the seconds for so many bytes to go there and back."""
    data, leads = (
        torch.zeros(size, dtype=torch.uint8, device=device),
        distributed.get_rank() == first,
    )
    for payload in (data[:1], data):  # The first round only makes sure that both are ready.
        began = time.perf_counter()
        for move in (distributed.send, distributed.recv)[:: 1 if leads else -1]:
            move(payload, second if leads else first)
        payload[0].item()  # A GPU has only queued them so far.
    return time.perf_counter() - began
