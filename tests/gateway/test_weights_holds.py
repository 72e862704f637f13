"""How long answers keep the cluster on their weights."""

from dataclasses import dataclass

from kvrelay.runtime.keepalive import periods_in
from kvrelay_gateway.api.weights_holds import WeightsHolds
from kvrelay_gateway.cluster.catalog import GatewayCatalog
from kvrelay_proto.v1 import worker_pb2 as pb


@dataclass(eq=False)
class Answer:
    is_generating: bool = True

    def fail(self, error):
        self.is_generating = False


class Worker:
    needed = None

    def send(self, command):
        if command.HasField("weights"):
            self.needed = command.weights.stamp


def updated_under(answer):
    """Returns the holds, and a worker that hears which weights the gateway needs."""
    holds = WeightsHolds(catalog := GatewayCatalog())
    catalog.receive(worker := Worker(), pb.Catalog())
    holds.hold(answer)
    catalog.publish(pb.Catalog(weights=pb.Weights(stamp=7, drain_seconds=5)))
    return holds, worker


def test_an_answer_that_only_waits_to_be_read_does_not_hold_up_an_update():
    holds, worker = updated_under(answer := Answer())
    holds.tick()
    assert worker.needed == 0
    answer.is_generating = False
    holds.tick()
    assert worker.needed == 7


def test_only_older_answers_are_aborted_and_only_when_the_drain_ends():
    holds, worker = updated_under(old := Answer())
    holds.hold(new := Answer())
    for _ in range(periods_in(5)):
        assert (old.is_generating, worker.needed) == (True, 0)
        holds.tick()
    assert (old.is_generating, new.is_generating, worker.needed) == (False, True, 7)
