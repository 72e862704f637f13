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

    def all(self) -> list["Rank"]:
        return [Rank(number, self.of) for number in range(self.of)]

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


def times(heads: range, each: int) -> range:
    """The dims of some heads, or the like."""
    return range(heads.start * each, heads.stop * each)


def check_divisible(config: Any, ranks: int) -> None:
    sizes = "hidden_size", "intermediate_size", "moe_intermediate_size", "vocab_size"
    for name in ("num_attention_heads", *sizes):
        if ranks > (size := getattr(config, name, None) or 0) > 0:
            raise StartupError(f"--tensor-parallel is {ranks}, above the model's {name} of {size}")
