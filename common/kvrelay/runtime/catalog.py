"""One service's copy of the cluster's adapters and weights. See `Catalog` in worker.proto."""

import copy
import heapq

from kvrelay_proto.v1 import worker_pb2 as pb

MOST_UNLOADED = 10_000  # An unloaded name is remembered, or a stale copy would bring it back.


class Catalog:
    def __init__(self) -> None:
        self.adapters: dict[str, pb.NamedAdapter] = {}
        self.weights = pb.Weights()
        self.stamp = 0
        """The highest that it has seen."""
        self._unloaded: dict[str, pb.NamedAdapter] = {}

    def whole(self) -> pb.Catalog:
        entries = *self.adapters.values(), *self._unloaded.values()
        return pb.Catalog(adapters=entries, weights=self.weights)

    def merge(self, other: pb.Catalog) -> pb.Catalog | None:
        """Returns the entries that were newer than its own, if there are any."""
        changes, self.stamp = pb.Catalog(), max(self.stamp, highest_stamp(other))
        for entry in other.adapters:
            own = self.adapters.get(entry.name) or self._unloaded.get(entry.name)
            if own is None or _precedence(entry) > _precedence(own):
                changes.adapters.append(entry)
                self.adapters.pop(entry.name, None)
                self._unloaded.pop(entry.name, None)
                kept = self.adapters if entry.HasField("adapter") else self._unloaded
                kept[entry.name] = copy.copy(entry)  # Or it would keep all of `other` in memory.
        if (excess := len(self._unloaded) - MOST_UNLOADED) > 0:
            for entry in heapq.nsmallest(excess, self._unloaded.values(), lambda e: e.stamp):
                del self._unloaded[entry.name]
        if other.weights.stamp > self.weights.stamp:
            changes.weights.CopyFrom(other.weights)
            self.weights = changes.weights
        return changes if changes.ListFields() else None


def applies_to(weights: pb.Weights, info: pb.WorkerInfo) -> bool:
    """Whether an update is meant for a worker. One that has taken any follows all later ones."""
    follows = info.weights.stamp > 0 or info.started_with in weights.replaces
    return follows and info.role != pb.ROLE_ENCODE


def is_due(weights: pb.Weights, info: pb.WorkerInfo) -> bool:
    """Whether the worker has yet to take them."""
    return applies_to(weights, info) and info.weights.stamp < weights.stamp


def highest_stamp(catalog: pb.Catalog) -> int:
    return max([catalog.weights.stamp, *(entry.stamp for entry in catalog.adapters)])


def _precedence(entry: pb.NamedAdapter) -> tuple[bool, int, bytes]:
    return not entry.from_flags, entry.stamp, entry.adapter.digest
