"""Keeps the cluster on an answer's weights while it is generated, for a limited time."""

import math
from dataclasses import dataclass

from kvrelay.runtime.keepalive import periods_in
from kvrelay_gateway.api.answer import Answer
from kvrelay_gateway.cluster.catalog import GatewayCatalog
from kvrelay_gateway.errors import ApiError, Problem
from kvrelay_proto.v1 import worker_pb2 as pb


@dataclass
class _Hold:
    stamp: int
    periods_left: float = math.inf


class WeightsHolds:
    def __init__(self, catalog: GatewayCatalog) -> None:
        self._catalog, self._holds = catalog, dict[Answer, _Hold]()
        catalog.watchers.append(self._on_change)

    def hold(self, answer: Answer) -> None:
        """For an answer that has just begun on the latest weights."""
        self._holds[answer] = _Hold(self._catalog.hold_weights().stamp)

    def release(self, answer: Answer) -> None:
        if hold := self._holds.pop(answer, None):
            self._catalog.release_weights(hold.stamp)

    def tick(self) -> None:
        for hold in self._holds.values():
            hold.periods_left -= 1
        self._end_overdue()

    def _on_change(self, changes: pb.Catalog) -> None:
        if changes.HasField("weights"):
            for hold in self._holds.values():
                hold.periods_left = min(
                    hold.periods_left, periods_in(changes.weights.drain_seconds)
                )
            self._end_overdue()

    def _end_overdue(self) -> None:
        for answer, hold in list(self._holds.items()):
            if hold.periods_left <= 0:
                answer.fail(ApiError(Problem.ABORTED, "the request was aborted for new weights"))
            if not answer.is_generating:  # Its caller may be slow to read the rest.
                self.release(answer)
