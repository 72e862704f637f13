"""RoPE, and the ops that write and read the paged KV cache."""

from enum import IntEnum
from typing import Annotated

from torch import Tensor

from kvrelay_kernels.checks import require
from kvrelay_kernels.ops.compute import ROWS, Compute
from kvrelay_kernels.ops.operands import CacheLayer, Norm

MOST_BLOCK_ROWS = 128


class Sight(IntEnum):
    """The kind of attention mask: where a row's window starts, and whether it is causal."""

    SLIDING = 0
    CHUNKED = 1
    """The window starts at the latest multiple of its size."""
    BLOCK = 2
    """For DFlash: a sequence's rows in the step, at most MOST_BLOCK_ROWS, start where the first's
    window does.
    """
    WHOLE_BLOCK = 3
    """Like BLOCK, but each of those rows also sees the later ones."""


class Rotate(Compute):
    """Norms each head of x in place, and rotates its dims from `first_dim` on."""

    x: Annotated[Tensor, ROWS, "width"]
    head_dim: int
    rotations: Annotated[Tensor, "batch.rotations", "rotated"]
    norm: Annotated[Norm | None, "head_dim"] = None
    first_dim: int = 0
    interleaved: bool = False
    """The pairs are adjacent dims."""
    inverse: bool = False
    earlier: int = 0
    """It uses the rotation of the position so many before the row's."""

    def check(self) -> None:
        width, dims, rotated = self.sizes["width"], self.head_dim, self.sizes["rotated"]
        require(dims > 0 and not width % dims, f"{width} are no heads of {dims}")
        fits = rotated > 0 and not rotated % 2 and 0 <= self.first_dim <= dims - rotated
        require(fits and self.earlier >= 0, f"cannot rotate {rotated} of {dims} dims")
        require(self.norm is None or self.norm.bias is None, "a head's norm has no bias")


class _OverHeads(Compute):
    layer: CacheLayer
    query_heads: int

    @property
    def kv_heads(self) -> int:
        return self.batch.cache.layout.heads * self.layer.heads

    @property
    def key_dim(self) -> int:
        return self.batch.cache.layout.head_dim * self.layer.pieces

    @property
    def value_dim(self) -> int:
        return self.batch.cache.layout.value_dim * self.layer.pieces

    @property
    def values_width(self) -> int:
        """That of one value for each query head."""
        return self.query_heads * self.value_dim


class RopeStore(_OverHeads):
    """Rotates queries and keys in place, then stores keys and values in the cache.

    Afterwards, only the queries in `qkv` are meaningful.
    """

    qkv: Annotated[Tensor, ROWS, "qkv_width"]
    """Each row is the query heads, then the key heads, then the value heads."""
    rotations: Annotated[Tensor | None, "batch.rotations", "key_dim"]
    """In each row, key_dim / 2 cosines and then as many sines. The batch says which row to use.

    None is for a layer without RoPE, and stands for a table in which every angle is zero.
    """
    norms: Annotated[tuple[Norm, Norm] | None, "key_dim"] = None
    """For each query head and each key head, before it is rotated."""
    value_norm: Annotated[Norm | None, "value_dim"] = None

    @property
    def qkv_width(self) -> int:
        return self.query_heads * self.key_dim + self.kv_heads * (self.key_dim + self.value_dim)

    def check(self) -> None:
        require(self.query_heads >= 0, f"there are {self.query_heads} query heads")
        norms = [*(self.norms or ()), *filter(None, [self.value_norm])]
        require(all(norm.bias is None for norm in norms), "a head's norm has no bias")
        require(len({norm.epsilon for norm in self.norms or ()}) < 2, "the norms' epsilons differ")


class Attend(_OverHeads):
    """Causal attention over the cache, which must already hold the rows' own keys and values.

    With a BF16 or a quantized cache the queries and the softmax weights are rounded to BF16.
    What lies before the window of a sequence's first row in the step may be anything, even NaN.
    """

    queries: Annotated[Tensor, ROWS, "stride"]
    """Each row begins with its query heads."""
    scale: float
    out: Annotated[Tensor, ROWS, "values_width"]
    window: int = 0
    """If not 0, a row sees only so many positions, its own among them."""
    cap: float = 0
    """If not 0, a scaled score becomes cap * tanh(score / cap)."""
    skips_first: bool = False
    """No row sees position 0, whose KV must still be finite. A row there gets no valid output."""
    sight: Sight = Sight.SLIDING
    sinks: Annotated[Tensor | None, "query_heads"] = None
    """Each head's softmax also has this scaled score, whose value is zero."""
    query_scales: Annotated[Tensor | None, "batch.max_context"] = None
    """A factor on the queries at each position."""
    latent_queries: Annotated[Tensor | None, ROWS, "values_width"] = None
    """In latent attention a value is also the rest of its key. This is the rest of each query."""
    selected: Annotated[Tensor | None, ROWS, "list_width"] = None
    """A row sees only the positions that `SelectKeys` has listed here. With none, it gets zeros."""
    log_totals: Annotated[Tensor | None, ROWS, "query_heads"] = None
    """Receives each softmax's log-sum-exp, for `MergeAttended`."""
    ahead: Annotated[Tensor | None, ROWS, "one"] = None
    """A row also sees so many later rows of its sequence, as the tokens of one image may.

    No row may see further than the next row of its sequence does.
    """

    def check(self) -> None:
        heads, kv_heads = self.query_heads, self.kv_heads
        grouped = heads > 0 and heads % kv_heads == 0
        require(grouped, f"{heads} query heads do not form groups over {kv_heads} KV heads")
        require(self.sizes["stride"] >= heads * self.key_dim, "the rows are short of queries")
        require(self.scale > 0, f"scale is {self.scale}, not positive")
        require(min(self.window, self.cap) >= 0, "a window or a cap is negative")
        plain = not self.window and self.sight is Sight.SLIDING
        require(self.selected is None or plain, "selected positions have no window")
        require(self.selected is None or self.ahead is None, "selected positions are causal")
        require(self.selected is not None or self.layer.rate == 1, "entries must be selected")


class MergeAttended(Compute):
    """Makes `out` the attention over its own keys and those of x, as if by one softmax."""

    x: Annotated[Tensor, ROWS, "width"]
    x_log_totals: Annotated[Tensor, ROWS, "heads"]
    out: Annotated[Tensor, ROWS, "width"]
    out_log_totals: Annotated[Tensor, ROWS, "heads"]

    def check(self) -> None:
        require(not self.sizes["width"] % self.sizes["heads"], "the heads do not divide the rows")


class SelectKeys(_OverHeads):
    """The indexer of sparse attention. It chooses the entries that each row will attend to.

    Its keys are the values of a layer with one head. An entry's score is the sum over the query
    heads of weight * max(query @ key, 0). The best are chosen, the earlier first among equals.
    """

    queries: Annotated[Tensor | None, ROWS, "values_width"]
    """If `top_k` leaves nothing out, there need be none."""
    weights: Annotated[Tensor | None, ROWS, "query_heads"]
    top_k: int
    out: Annotated[Tensor, ROWS, "list_width"]
    """How many positions there are, and then those, in rising order."""
    keeps_first: bool = False
    """The first entry is always chosen, so that `Attend.skips_first` knows where it is."""
    whole_groups: bool = False
    """Lists every token that a chosen entry stands for, and those that have no entry yet."""

    @staticmethod
    def width_for(top_k: int, group: int = 1) -> int:
        return (top_k + 1) * group

    def check(self) -> None:
        rate, context = self.layer.rate, self.batch.max_context
        entries = (context + self.layer.lead) // rate
        scores = self.queries is not None and self.weights is not None and self.query_heads > 0
        require(scores or self.top_k >= entries, "a choice needs queries")
        require(self.kv_heads == 1 and self.top_k > 0, "an indexer chooses by one key head")
        require(self.keeps_first or not self.layer.lead, "a lone first entry must be kept")
        width = self.width_for(self.top_k, rate if self.whole_groups else 1)
        require(self.sizes["list_width"] == width, f"the lists must be {width} wide")
        require(context <= 1 << 24, "a float32 cannot hold every position")
