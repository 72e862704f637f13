"""What the scheduler reports about its requests."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto

from kvrelay.cache.prompt import PromptBlocks
from kvrelay.scheduler.output import Choice
from kvrelay.scheduler.request import EngineRequest, Finish
from kvrelay_kernels.sampled import Logprobs


class Outcome(Enum):
    DONE = auto()
    PREEMPTED = auto()
    NOT_FINITE = auto()
    BAD_GRAMMAR = auto()


@dataclass(slots=True)
class Admitted:
    request: EngineRequest
    prompt: PromptBlocks


@dataclass(slots=True)
class Computed:
    """A step has computed the prompt up to its first `tokens`."""

    request: EngineRequest
    tokens: int


@dataclass(slots=True)
class Reused:
    """The KV of the prompt's first `tokens` was found or fetched."""

    request: EngineRequest
    tokens: int


@dataclass(slots=True)
class Scored:
    """The logprobs of one of the prompt's own tokens."""

    request: EngineRequest
    position: int
    logprobs: Logprobs


@dataclass(slots=True)
class Sampled:
    """A new token for each of some choices, in columns, since a step has many."""

    choices: Sequence[Choice]
    positions: Sequence[int]
    tokens: list[int]
    """Negative for a choice that got none."""
    logprobs: Mapping[int, Logprobs]
    """This and `finishes` are by index, for the tokens that have any."""
    finishes: dict[int, Finish] = field(default_factory=dict)

    def __iter__(self) -> Iterator[tuple[Choice, int, int, Logprobs | None, Finish | None]]:
        for index, (choice, position) in enumerate(zip(self.choices, self.positions, strict=True)):
            if (token := self.tokens[index]) >= 0:
                yield choice, position, token, self.logprobs.get(index), self.finishes.get(index)


@dataclass(slots=True)
class Ended:
    """A request's last event. A cancelled request has none."""

    request: EngineRequest
    outcome: Outcome
    detail: str = ""


EngineEvent = Admitted | Computed | Reused | Scored | Sampled | Ended
