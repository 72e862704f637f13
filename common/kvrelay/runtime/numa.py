"""The host's NUMA nodes, each a set of cores with the memory that is nearest to them."""

import contextlib
import os
import sys
from pathlib import Path

import psutil

NODES = Path("/sys/devices/system/node")


def own_nodes() -> dict[int, list[int]]:
    """The cores that this process may use, by node. Empty where the system does not say."""
    if sys.platform != "linux":
        return {}
    allowed, nodes = os.sched_getaffinity(0), dict[int, list[int]]()
    for link in NODES.glob("node[0-9]*/cpu[0-9]*"):
        if (core := int(link.name.removeprefix("cpu"))) in allowed:
            nodes.setdefault(int(link.parent.name.removeprefix("node")), []).append(core)
    return {node: sorted(cores) for node, cores in sorted(nodes.items())}


def domains(most: int) -> list[list[int]]:
    """The cores in up to `most` sets of whole nodes, with neighbouring nodes together."""
    nodes = list(own_nodes().values())
    count = min(most, len(nodes))
    shares = (nodes[len(nodes) * i // count : len(nodes) * (i + 1) // count] for i in range(count))
    return [[core for node in share for core in node] for share in shares]


def stay_on(cores: list[int]) -> None:
    """Moves every thread there. Linux then takes new memory from their node while it has any."""
    if sys.platform == "linux":
        for thread in psutil.Process().threads():
            with contextlib.suppress(ProcessLookupError):  # It has just ended.
                os.sched_setaffinity(thread.id, cores)
