"""The gateway's part in the catalog: it passes changes on, and says which weights it needs."""

from collections import Counter
from collections.abc import Callable

from kvrelay.runtime.catalog import Catalog
from kvrelay.runtime.clock import steady_unix_ns
from kvrelay_gateway.routing.worker import Worker
from kvrelay_proto.v1 import worker_pb2 as pb


class GatewayCatalog(Catalog):
    def __init__(self) -> None:
        super().__init__()
        self.watchers: list[Callable[[pb.Catalog], None]] = []
        """Each is given every change."""
        self._greeted: dict[Worker, None] = {}
        self._open_requests = Counter[int]()  # By the stamp of their weights.
        self._held: dict[int, pb.Weights] = {}
        self._declared = 0

    def next_stamp(self) -> int:
        return max(steady_unix_ns(), self.stamp + 1)

    def publish(self, catalog: pb.Catalog) -> None:
        if changes := self.merge(catalog):
            self._send(pb.Command(catalog=changes))
            self._declare()
            for watcher in self.watchers:
                watcher(changes)

    def receive(self, worker: Worker, catalog: pb.Catalog) -> None:
        """A worker's first is its whole catalog, which is answered with ours."""
        self.publish(catalog)
        if worker not in self._greeted:
            self._greeted[worker] = None
            worker.send(pb.Command(catalog=self.whole()))
            worker.send(pb.Command(weights=self._needed()))

    def forget(self, worker: Worker) -> None:
        self._greeted.pop(worker, None)

    def hold_weights(self) -> pb.Weights:
        """The latest, for a new request. Workers take no later ones until it is released."""
        self._open_requests[self.weights.stamp] += 1
        return self._held.setdefault(self.weights.stamp, self.weights)

    def release_weights(self, stamp: int) -> None:
        self._open_requests[stamp] -= 1
        if not self._open_requests[stamp]:
            del self._open_requests[stamp], self._held[stamp]
            self._declare()

    def _needed(self) -> pb.Weights:
        return self._held[min(self._held)] if self._held else self.weights

    def _declare(self) -> None:
        if (needed := self._needed()).stamp != self._declared:
            self._declared = needed.stamp
            self._send(pb.Command(weights=needed))

    def _send(self, command: pb.Command) -> None:
        for worker in self._greeted:
            worker.send(command)
