"""What the engine is asked to do."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property
from typing import NamedTuple

from kvrelay.scheduler.media import Medium

PRIORITY_STEP_NS = 60 * 10**9


class Finish(Enum):
    STOP_TOKEN = auto()
    LENGTH = auto()


class Adapter(NamedTuple):
    """As in worker.proto."""

    digest: bytes
    config: str = ""
    file_bytes: int = 0
    parameters: int = 0


@dataclass(frozen=True)
class SamplingParams:
    max_tokens: int
    min_tokens: int = 0
    stop_tokens: frozenset[int] = frozenset()
    seed: int = 0
    temperature: float = 0.0
    top_k: int = 0
    top_p: float = 1.0
    min_p: float = 0.0
    repetition_penalty: float = 1.0
    frequency_penalty: float = 0.0
    presence_penalty: float = 0.0
    logit_bias: Mapping[int, float] = field(default_factory=dict)
    top_logprobs: int | None = None
    top_prompt_logprobs: int = 0
    processed_logprobs: bool = False
    routed_experts: bool = False
    grammar: str = ""
    grammar_prefix: Sequence[int] = ()
    """Tokens that the grammar takes before each choice's own."""
    banned_after: Mapping[int, Mapping[tuple[int, ...], Sequence[int]]] = field(
        default_factory=dict
    )
    """The tokens that may not follow each ending of a choice, grouped by the ending's length."""
    allowed: bytes | None = None
    """A bit for each token that may be sampled, lowest first."""
    given: Sequence[Sequence[int]] = ()
    """If any, each choice's tokens by its index. They are scored instead of sampled."""

    def most_tokens(self, choice: int) -> int:
        return len(self.given[choice]) if self.given else self.max_tokens

    def finish_of(self, choice: int, generated: Sequence[int]) -> Finish | None:
        if generated[-1] in self.stop_tokens:
            return Finish.STOP_TOKEN
        return Finish.LENGTH if len(generated) >= self.most_tokens(choice) else None


@dataclass(frozen=True, eq=False, repr=False)
class EngineRequest:
    """One attempt at a request. It compares by identity, and never prints its prompt."""

    prompt: Sequence[int]
    sampling: SamplingParams
    choices: Mapping[int, Sequence[int]] = field(default_factory=lambda: {0: ()})
    """Each unfinished choice's index, and the tokens that earlier attempts delivered."""
    arrival: int = 0
    """In nanoseconds."""
    score_from: int | None = None
    """The first prompt position whose token's logprob is wanted, if any is."""
    priority: int = 0
    cache_root: bytes = b""
    """What its blocks' keys start from. With none, it neither uses the cache nor adds to it."""
    caches_answer: bool = True
    """Whether generated KV has the bits that it would have as part of a prompt."""
    retention: int = 0
    """For how many ticks of the pool its cached blocks are evicted after others."""
    computes_from: int = 0
    """The first position that this worker may compute. KV before it comes from another worker."""
    paused: bool = False
    """Once admitted, it computes nothing until `proceed`, so that KV can be fetched first."""
    media: Sequence[Medium] = ()
    adapter: Adapter | None = None
    """It must be in the runner before the request proceeds."""
    tenant: str = ""
    weight: float = 1
    """The tenant's."""

    @cached_property
    def queue_order(self) -> int:
        """Its place among its tenant's requests. The lowest is admitted first, and preempted last.

        It is the arrival time, moved by a minute for each doubling of the priority. So a request
        of low priority waits longer, but does not starve.
        """
        steps = math.copysign(math.log2(1 + abs(self.priority)), self.priority)
        return self.arrival + round(steps * PRIORITY_STEP_NS)

    @property
    def reusable(self) -> int:
        """How many prompt tokens need no logits here, so that their KV need not be computed."""
        return max((self.score_from or len(self.prompt)) - 1, self.computes_from)
