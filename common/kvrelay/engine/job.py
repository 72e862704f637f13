"""What the engine is asked to do, and what it reports back."""

import math
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from enum import Enum, auto
from functools import cached_property

from kvrelay_kernels.draw import Pick

PRIORITY_STEP_NS = 60 * 10**9


@dataclass(frozen=True)
class Sampling:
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
    grammar: str = ""
    grammar_prefix: Sequence[int] = ()
    """Tokens that the grammar takes before each choice's own."""
    banned_after: Mapping[int, Mapping[tuple[int, ...], Sequence[int]]] = field(
        default_factory=dict
    )
    """The tokens that may not follow each ending of a choice, grouped by the ending's length."""
    allowed: bytes | None = None
    """A bit for each token that may be sampled, as in `Draw`."""
    given: Sequence[Sequence[int]] = ()
    """If any, each choice's tokens by its index. They are reported on instead of sampled."""

    def most_tokens(self, choice: int) -> int:
        return len(self.given[choice]) if self.given else self.max_tokens


class Part(Enum):
    """Which part of a request this engine does."""

    PROMPT = auto()
    """Compute the prompt and sample each choice's first token."""
    ANSWER = auto()
    """Receive the prompt's KV and the first tokens, then generate the rest."""
    WHOLE = auto()


@dataclass(frozen=True, eq=False, repr=False)
class Job:
    """One attempt at a request. It compares by identity, and never prints its prompt."""

    part: Part
    prompt: Sequence[int]
    sampling: Sampling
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
    paused: bool = False
    """Once admitted, it leaves its blocks to be filled from elsewhere, until `proceed`."""

    @cached_property
    def rank(self) -> int:
        """Its age, of which priority only shifts the start, so that no priority starves.

        Each doubling shifts it by one more step. The lowest is admitted first and never preempted.
        """
        steps = math.copysign(math.log2(1 + abs(self.priority)), self.priority)
        return self.arrival + round(steps * PRIORITY_STEP_NS)

    @property
    def answers(self) -> bool:
        """Whether this engine goes on past the prompt."""
        return self.part is not Part.PROMPT and self.sampling.max_tokens > 0


class Finish(Enum):
    STOP_TOKEN = auto()
    LENGTH = auto()


class Outcome(Enum):
    DONE = auto()
    PREEMPTED = auto()
    NOT_FINITE = auto()
    BAD_GRAMMAR = auto()


@dataclass(frozen=True)
class Admitted:
    job: Job
    prompt_blocks: Sequence[int]
    lacking: range
    """The positions whose KV may be fetched instead of computed. All before them have theirs."""
    keys: Sequence[bytes]
    """Of the prompt's full blocks."""


@dataclass(frozen=True)
class Computed:
    """The prompt's first `tokens` have their KV in the pool."""

    job: Job
    tokens: int


@dataclass(frozen=True)
class Reused:
    """The same, but nothing was computed for this job to get there."""

    job: Job
    tokens: int


@dataclass(frozen=True)
class Scored:
    job: Job
    position: int
    pick: Pick


@dataclass(frozen=True)
class Sampled:
    job: Job
    choice: int
    position: int
    pick: Pick
    finish: Finish | None


@dataclass(frozen=True)
class Ended:
    """The last note about a job. A cancelled job gets none."""

    job: Job
    outcome: Outcome
    detail: str = ""


Note = Admitted | Computed | Reused | Scored | Sampled | Ended
