"""Which slice of a model each of a worker's ranks computes."""

from collections.abc import Callable
from typing import Any, NamedTuple

from kvrelay.layers.shape import Shape
from kvrelay.runtime.errors import StartupError


class Heads(NamedTuple):
    query: range
    kv: range


class Rank(NamedTuple):
    """Ranks split a matmul by output columns, never its sums, so any number gives the same bits."""

    number: int = 0
    of: int = 1
    """These two count the ranks of its pipeline stage."""
    stage: int = 0
    stages: int = 1
    expert_groups: int = 1
    """A stage's ranks form so many groups of neighbours, each with experts of its own."""

    @property
    def index(self) -> int:  # type: ignore[override]  # It hides tuple.index.
        """Its number in the whole worker. The last stage comes first, so rank 0 has the logits."""
        return (self.stages - 1 - self.stage) * self.of + self.number

    def all(self) -> list["Rank"]:
        """Those of its stage."""
        return [self._replace(number=number) for number in range(self.of)]

    def world(self) -> list["Rank"]:
        """Those of every stage, in order of `index`."""
        stages = (self._replace(stage=stage) for stage in reversed(range(self.stages)))
        return [rank for each in stages for rank in each.all()]

    @property
    def expert_group(self) -> "Rank":
        """Its group, as one rank among the groups. Its `share` of the experts is the group's."""
        return Rank(self.number * self.expert_groups // self.of, self.expert_groups)

    @property
    def in_expert_group(self) -> "Rank":
        """Itself within its group, whose ranks divide each expert as they would a dense layer."""
        size = self.of // self.expert_groups
        return Rank(self.number % size, size)

    def share(self, total: int) -> range:
        return range(total * self.number // self.of, total * (self.number + 1) // self.of)

    @staticmethod
    def everything(total: int) -> Callable[["Rank"], range]:
        """In place of `share`, for what every rank computes whole."""
        return lambda rank: range(total)

    def heads(self, shape: Shape) -> Heads:
        """With more ranks than KV heads, ranks replicate a KV head and split its query heads."""
        group = shape.query_heads // shape.kv_heads
        if self.of <= shape.kv_heads:
            kv = self.share(shape.kv_heads)
            return Heads(times(kv, group), kv)
        replicas = [Rank(head, shape.kv_heads).share(self.of) for head in range(shape.kv_heads)]
        head, ranks = next(each for each in enumerate(replicas) if self.number in each[1])
        own, first = Rank(self.number - ranks.start, len(ranks)).share(group), head * group
        return Heads(range(first + own.start, first + own.stop), range(head, head + 1))


def rank_name(index: int, pid: int, host: str) -> str:
    return f"rank {index} (pid {pid} on {host})"


def times(heads: range, each: int) -> range:
    """The dims of some heads, or the like."""
    return range(heads.start * each, heads.stop * each)


def check_divisible(config: Any, rank: Rank) -> None:
    ranks = rank.of
    flag = "--expert-parallel" if rank.expert_groups == ranks else "--tensor-parallel"
    sizes = "hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"
    for name in ("num_attention_heads", *sizes):
        if ranks > (size := getattr(config, name, None) or 0) > 0:
            raise StartupError(f"{flag} is {ranks}, above the model's {name} of {size}")
