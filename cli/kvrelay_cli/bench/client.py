"""What the load generator needs from a protocol's client."""

from abc import ABC, abstractmethod
from collections.abc import Collection
from dataclasses import dataclass, field
from typing import Any

from kvrelay.runtime.credentials import Credential
from kvrelay_cli.bench.results import Result
from kvrelay_cli.bench.workload import Spec

CONNECT_SECONDS = 10


class RequestError(Exception):
    """The message is safe to print and to keep."""


@dataclass
class Client(ABC):
    model: str | None
    chat: bool
    credential: Credential = field(repr=False)
    omit_fields: Collection[str] = ()
    max_model_len: int | None = None
    """None unless the server reports it."""

    @abstractmethod
    def prepare(self, spec: Spec) -> Any:
        """Does all the work that can be done before the request is due."""

    @abstractmethod
    async def stream(self, prepared: Any, result: Result) -> str:
        """Records events and counts in `result`, and returns the answer's text.

        Raises RequestError if the request fails. Cancelling disconnects.
        """
