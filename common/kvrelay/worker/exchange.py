"""What gateways tell each other through this worker: the catalog, and their tallies. No I/O."""

import copy
import itertools
from collections.abc import Callable
from dataclasses import dataclass, field

from kvrelay.runtime.catalog import Catalog, highest_stamp
from kvrelay.worker.attempt import Link
from kvrelay_proto.v1 import worker_pb2 as pb

COMMANDS = ("catalog", "weights", "tally")


@dataclass
class _Gateway:
    """What one has said. A gateway of protocol 1 says none of it."""

    catalog_stamp: int | None = None
    weights: pb.Weights | None = None
    tallies: dict[str, pb.Tally] = field(default_factory=dict)


class Exchange:
    def __init__(self) -> None:
        self.on_weights_wanted: Callable[[], None] = lambda: None
        self._catalog = Catalog()
        self._gateways: dict[Link, _Gateway] = {}

    @property
    def catalog_stamp(self) -> int:
        stamps = (each.catalog_stamp for each in self._gateways.values())
        return min((each for each in stamps if each is not None), default=0)

    @property
    def latest_weights(self) -> pb.Weights:
        return self._catalog.weights

    def weights_wanted(self) -> pb.Weights:
        """The oldest that any gateway still needs."""
        wanted = (each.weights for each in self._gateways.values() if each.weights is not None)
        return min(wanted, key=lambda each: each.stamp, default=pb.Weights())

    def attach(self, link: Link) -> None:
        self._gateways[link] = _Gateway()
        link.send(pb.Event(catalog=self._catalog.whole()))

    def detach(self, link: Link) -> None:
        del self._gateways[link]
        self.on_weights_wanted()

    def obey(self, link: Link, command: pb.Command) -> None:
        gateway = self._gateways[link]
        if command.HasField("catalog"):
            gateway.catalog_stamp = max(gateway.catalog_stamp or 0, highest_stamp(command.catalog))
            if changes := self._catalog.merge(command.catalog):
                for other in self._gateways.keys() - {link}:
                    other.send(pb.Event(catalog=changes))
        elif command.HasField("weights"):
            gateway.weights = copy.copy(command.weights)
            self.on_weights_wanted()
        else:
            tally = command.tally
            gateway.tallies[tally.tenant] = copy.copy(tally)
            if not (tally.requests or any(tally.tokens)):
                del gateway.tallies[tally.tenant]
            if command.attempt:
                link.send(pb.Event(attempt=command.attempt, tally=self._sum(tally.tenant, gateway)))

    def _sum(self, tenant: str, without: _Gateway) -> pb.Tally:
        others = (each for each in self._gateways.values() if each is not without)
        tallies = [each.tallies[tenant] for each in others if tenant in each.tallies]
        seconds = itertools.zip_longest(*(each.tokens for each in tallies), fillvalue=0)
        return pb.Tally(requests=sum(each.requests for each in tallies), tokens=map(sum, seconds))
