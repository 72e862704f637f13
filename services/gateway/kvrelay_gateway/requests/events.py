"""The events that a request's life cycle reports, and the handler that receives them."""

from typing import Literal, NamedTuple, Protocol, TypeAlias

from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.routing.request import Numerics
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
    weight_version: str = ""


ResumeReason = Literal[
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


class Interruption(NamedTuple):
    """Why an attempt was given up."""

    reason: ResumeReason
    detail: str = ""
    """Empty if nothing failed."""


class NumericsChanged(NamedTuple):
    """The request resumed on workers with other numerics, so later tokens may differ."""

    old: Numerics
    new: Numerics


RequestEvent: TypeAlias = (
    Queued | Started | Served | pb.Event.Prefilled | Interruption | NumericsChanged
)


class OutputHandler(Protocol):
    def on_progress(self, news: RequestEvent) -> None:
        """Called when an attempt starts, finishes its prefill, or is interrupted."""

    def on_scored(self, token: pb.Token) -> None:
        """Gets each scored token of the prompt once and in order, before any other."""

    def on_token(self, token: pb.Token) -> bool:
        """Gets each token once and in order. Returns whether its choice has ended."""

    def on_end(self, error: ApiError | None) -> None:
        """Called once, last."""
