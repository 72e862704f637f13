"""What a request's life cycle tells those who wait for its answer."""

from typing import Literal, NamedTuple, Protocol, TypeAlias

from kvrelay_gateway.demand import Numerics
from kvrelay_gateway.errors import ApiError
from kvrelay_proto.v1 import worker_pb2 as pb


class Started(NamedTuple):
    part: pb.Part.ValueType
    worker: str


class Queued(NamedTuple):
    """The prompt waits for its turn on this prefill worker."""

    worker: str


class Served(NamedTuple):
    """The tokens that follow come from these weights and this arithmetic."""

    system_fingerprint: str


Cause = Literal[
    "worker_lost",
    "stalled",
    "drained",
    "preempted",
    "transfer",
    "not_finite",
    "no_prefill",
    "refused",
    "skipped",
]


class Setback(NamedTuple):
    """Why an attempt was given up."""

    reason: Cause
    detail: str = ""
    """Empty if nothing failed."""


class NumericsChanged(NamedTuple):
    """What follows is not what a calm run would have given, since no worker like the last is up."""

    old: Numerics
    new: Numerics


Progress: TypeAlias = Queued | Started | Served | pb.Event.Prefilled | Setback | NumericsChanged


class Audience(Protocol):
    def on_progress(self, news: Progress) -> None:
        """Hears of each leg that starts, of its prompt's timing, and of each interruption."""

    def on_scored(self, token: pb.Token) -> None:
        """Gets each scored token of the prompt once and in order, before any other."""

    def on_token(self, token: pb.Token) -> bool:
        """Gets each token once and in order. Returns whether its choice has ended."""

    def on_end(self, error: ApiError | None) -> None:
        """Called once, last."""
