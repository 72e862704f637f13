"""The names of the protocol's roles and states in logs, metrics and /status."""

from kvrelay_proto.v1 import worker_pb2 as pb

STATES = {
    pb.Condition.STATE_READY: "ready",
    pb.Condition.STATE_DRAINING: "draining",
    pb.Condition.STATE_SWITCHING: "switching",
    pb.Condition.STATE_STALLED: "stalled",
}
ROLES = {pb.ROLE_ENCODE: "encode", pb.ROLE_PREFILL: "prefill", pb.ROLE_DECODE: "decode"}
SWITCHING_ROLES = (pb.ROLE_PREFILL, pb.ROLE_DECODE)
"""A worker that has one of these can take the other."""


def state_name(state: pb.Condition.State.ValueType) -> str:
    return STATES.get(state, "down")


def role_name(role: pb.Role.ValueType) -> str:
    return ROLES.get(role, "unknown")
