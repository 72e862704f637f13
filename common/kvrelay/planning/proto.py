"""Sums over steps, to and from their protobuf form."""

from kvrelay.planning.costs import StepSums
from kvrelay_proto.v1 import worker_pb2 as pb


def describe_sums(sums: StepSums) -> pb.StepSums:
    moments = sums.moments.ravel().tolist()
    return pb.StepSums(totals=sums.totals.tolist(), moments=moments, prompts=int(sums.prompts))


def sums_from(given: pb.StepSums) -> StepSums:
    return StepSums.of(given.totals, given.moments, given.prompts)
