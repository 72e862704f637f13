"""The op interface. A model is a list of these ops, recorded once and replayed for every step.

Each op is declared here once. Its shape checks, its C struct (see kernels/generate.py) and the
replay tables follow from the declaration, and each backend implements it as `run_<name>`.
`Batch.take` checks the indices of each step, so a backend may trust both shapes and indices.
"""

import math
import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from enum import IntEnum
from operator import attrgetter
from typing import Annotated, Any, ClassVar, NamedTuple, Protocol, dataclass_transform, get_args

import torch
from torch import Tensor

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import require, require_apart, require_indices, require_tensor
from kvrelay_kernels.matrix import Matrix, Unpacked
from kvrelay_kernels.quantized import FP4
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_kernels.sampling import SamplingMetadata

ROWS = "batch.max_rows"
MOST_PIECES, MOST_STREAMS, MOST_BLOCK_ROWS = 8, 8, 128
STRIP = 32  # A recurrent head's matrix is stored in strips of so many columns.
OPS: list[type["Compute"]] = []


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    """The tanh approximation."""
    SIGMOID = 3
    SQUARED_RELU = 4
    QUICK_GELU = 5
    """x * sigmoid(1.702 * x)."""


class Scoring(IntEnum):
    """How a router's scores become weights."""

    SOFTMAX = 0
    SIGMOID = 1
    ROOT_SOFTPLUS = 2


class Sight(IntEnum):
    """Where a row's window starts, and whether the row sees past itself."""

    SLIDING = 0
    CHUNKED = 1
    """At the latest multiple of its size."""
    BLOCK = 2
    """As for the first of its sequence's rows in the step, which are at most MOST_BLOCK_ROWS."""
    WHOLE_BLOCK = 3
    """The same, and it sees the later ones of those too."""


@dataclass_transform(frozen_default=True, eq_default=False, field_specifiers=(field,))
class _Frozen:
    def __init_subclass__(cls) -> None:
        dataclass(frozen=True, eq=False)(cls)


class Norm(_Frozen):
    """An RMS norm. With a bias it is a layer norm, which first takes away the mean."""

    weight: Tensor
    epsilon: float
    bias: Tensor | None = None


class Routes:
    """The experts that each row goes to. An assignment is one such pair: row * top_k + rank."""

    def __init__(self, batch: Batch, experts: int, top_k: int) -> None:
        require(0 < top_k <= experts, f"cannot pick {top_k} of {experts} experts")
        self.batch, self.experts, self.top_k = batch, experts, top_k
        self.max_assignments = batch.max_rows * top_k
        self.weights = torch.zeros(self.max_assignments, device=batch.device)
        self.chosen, self.order, self.starts = (
            torch.zeros(size, dtype=torch.int32, device=batch.device)
            for size in (self.max_assignments, self.max_assignments, experts + 1)
        )
        """Each assignment's expert, the assignments sorted by expert, and each expert's start."""


class CacheLayer(NamedTuple):
    """Where a layer's keys and values are.

    All of a block's layers have one shape. A layer of the model with more heads than that, or with
    wider ones, takes several in a row. Its KV heads are cut into pieces, and each of the block's
    heads holds the next `span` of those, one in each layer.
    """

    group: int
    """Which of a sequence's block tables lists its blocks."""
    index: int  # type: ignore[assignment]  # It hides tuple.index.
    """Its first place among the layers of a block."""
    heads: int = 1
    """How many KV heads it has for each of the block's."""
    pieces: int = 1
    """How many times as wide they are."""
    rate: int = 1
    """A compressed layer keeps one entry for so many tokens, which the last of them writes."""
    lane: int = 0
    """It is kept so many positions before that token, so that several layers share one place.

    The block size must keep it in that token's block, since a full block never changes.
    """

    @property
    def span(self) -> int:
        return self.heads * self.pieces


class StateLayer(NamedTuple):
    """Where an op's part of a sequence's recurrent state is.

    A state has a share for each KV head, which lies in that head's bytes of the state's blocks. So
    ranks divide state as they divide KV, and whatever moves blocks can move it.
    """

    offset: int
    """Its first float in each share."""
    per_share: int
    """How many of the op's channels, or heads, each share holds."""


class Compute(_Frozen):
    """An op over a batch's rows. Its tensors are float32, and `out` overlaps none of the others.

    A tensor or a norm is annotated with its shape. Each size there is an attribute of the op, or
    else a new name, which takes its value from the first operand that has it.
    """

    name: ClassVar[str]
    operands: ClassVar[dict[str, tuple[object, tuple[str, ...]]]] = {"batch": (Batch, ())}
    """Each operand's type and shape."""
    size_names: ClassVar[list[str]]
    batch: Batch
    sizes: dict[str, int] = field(init=False, default_factory=dict)

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        cls.name = re.sub(r"\B([A-Z])", r"_\1", cls.__name__).lower()
        for name, hint in cls.__annotations__.items():
            kind, *shape = get_args(hint) if hasattr(hint, "__metadata__") else [hint]
            cls.operands = cls.operands | {name: (kind, tuple(shape))}
        sizes = dict.fromkeys(size for _, shape in cls.operands.values() for size in shape)
        known = {*cls.operands, *dir(cls)}
        cls.size_names = [size for size in sizes if size.partition(".")[0] not in known]
        if not cls.name.startswith("_"):
            OPS.append(cls)

    def __post_init__(self) -> None:
        for name, (_, shape) in self.operands.items():
            self._check_operand(name, getattr(self, name), shape)
        self.sizes.update(dict.fromkeys(self.size_names, 0) | self.sizes)  # Of absent operands.
        self.check()

    def check(self) -> None:
        """Checks what the shapes cannot express."""

    def _check_operand(self, name: str, value: object, shape: tuple[str, ...]) -> None:
        match value:
            case Tensor():
                new = zip(shape, (*value.shape, *[0] * len(shape)), strict=False)
                self.sizes.update({k: n for k, n in new if k in self.size_names} | self.sizes)
                sizes = (self.sizes[k] if k in self.sizes else attrgetter(k)(self) for k in shape)
                require_tensor(name, value, self.batch.device, *sizes)
                if name != "out" and hasattr(self, "out"):
                    require_apart(value, self.out)
            case Routes():
                require(value.batch is self.batch, "the routes are another batch's")
            case CacheLayer():
                require_indices("cache group", [value.group], self.batch.tables.groups)
                require(0 < value.pieces <= min(value.span, MOST_PIECES), f"{value} is not valid")
                aligned = math.gcd(value.rate, self.batch.cache.layout.block_size)
                require(value.rate > 0 and 0 <= value.lane < aligned, f"{value} leaves its block")
                ends = value.index, value.index + value.span - 1
                require_indices("layer", ends, self.batch.cache.layout.layers)
            case Norm() | tuple():
                for part in (value.weight, value.bias) if isinstance(value, Norm) else value:
                    self._check_operand(name, part, shape)


class Embed(Compute):
    """out = each token's row of the table * scale, or zeros for a token that the table lacks."""

    table: Matrix
    out: Annotated[Tensor, ROWS, "table.inputs"]
    first_token: int = 0
    scale: float = 1
    positions: Annotated[Tensor | None, "batch.max_context", "table.inputs"] = None
    """A row to add for each position."""

    def check(self) -> None:
        plain = not self.table.gated and self.table.experts == 1 and self.table.order is None
        require(plain, "an embedding table cannot be gated, routed or reordered")
        require(self.table.dtype not in FP4, "an embedding table cannot be of 4-bit floats")


class SelectRows(Compute):
    """out[row] = x[batch.sources[row]]."""

    x: Annotated[Tensor, "batch.max_source_rows", "width"]
    out: Annotated[Tensor, ROWS, "width"]


class Matmul(Compute):
    """out = activation(norm(x) @ weights + bias). If gated: activation(gate) * up.

    With BF16 weights the input is rounded to BF16 first, and with integer or FP4 weights to 16-bit
    integers, scaled to each row's largest. A GPU rounds it to the weights' dtype; if they are
    quantized, it rounds both to BF16. Sums are float32.
    """

    x: Annotated[Tensor, "x_rows", "weights.inputs"]
    weights: Matrix
    out: Annotated[Tensor, "out_rows", "weights.outputs"]
    norm: Annotated[Norm | None, "weights.inputs"] = None
    accumulate: bool = False
    """Add to `out`, as a residual connection does."""
    activation: Activation = Activation.NONE
    cap: float = 0
    """If not 0, an output becomes cap * tanh(output / cap)."""
    routes: Routes | None = None
    """With routes, `out` has a row for each assignment, from its expert's weights. So may `x`."""
    scale: float = 1
    """Multiplies the output after the bias, activation and cap, before it is accumulated."""
    multiply: bool = False
    """Multiply `out` by the result, as an output gate does."""
    limit: float = 0
    """If gated and not 0, the gate is at most this, and up is at most this far from zero."""
    up_offset: float = 0
    """With a limit, this is then added to up."""
    weighs_inputs: bool = False
    """Each assignment's normed input is multiplied by its weight in the routes."""

    def check(self) -> None:
        require(bool(self.routes) or not self.weighs_inputs, "only routes have weights")
        experts, rows = self.routes.experts if self.routes else 1, self.batch.max_rows
        require(experts == self.weights.experts, "the routes do not fit the weights")
        require(not (self.accumulate and self.multiply), "a matmul cannot both add and multiply")
        fits = len(self.out) == rows * self.top_k and len(self.x) in (rows, len(self.out))
        require(fits, f"x has shape {self.x.shape} and out {self.out.shape}, for {rows} rows")

    @property
    def top_k(self) -> int:
        return self.routes.top_k if self.routes else 1

    @property
    def assignments_per_input(self) -> int:
        return len(self.out) // len(self.x)


class AddNormed(Compute):
    """out = (out + norm(x)) * scale."""

    x: Annotated[Tensor, ROWS, "width"]
    norm: Annotated[Norm, "width"]
    out: Annotated[Tensor, ROWS, "width"]
    scale: float = 1


class NormGroups(Compute):
    """out = an RMS norm of each `size` columns of x. Shorter weights repeat along the row."""

    x: Annotated[Tensor, ROWS, "width"]
    norm: Annotated[Norm, "period"]
    size: int
    out: Annotated[Tensor, ROWS, "width"]

    def check(self) -> None:
        width, period, size = self.sizes["width"], self.sizes["period"], self.size
        fits = size > 0 and not period % size and not width % period and self.norm.bias is None
        require(fits, f"cannot norm groups of {size} in {width} columns with {period} weights")


class CopyColumns(Compute):
    """out[:, at : at + count] = norm(x)[:, first : first + count]."""

    x: Annotated[Tensor, ROWS, "width"]
    out: Annotated[Tensor, ROWS, "out_width"]
    first: int
    count: int
    at: int
    norm: Annotated[Norm | None, "width"] = None

    def check(self) -> None:
        require(self.count > 0, f"count is {self.count}, not positive")
        for name, rows, start in (("x", self.x, self.first), ("out", self.out, self.at)):
            require_indices(f"{name}'s column", (start, start + self.count - 1), rows.shape[1])


class Route(Compute):
    """Chooses each row's top-k experts, lower id first among equals, and their weights."""

    scores: Annotated[Tensor, ROWS, "routes.experts"]
    routes: Routes
    renormalize: bool
    """The weights are divided by their sum over the chosen experts."""
    scale: float = 1
    scoring: Scoring = Scoring.SOFTMAX
    bias: Annotated[Tensor | None, "routes.experts"] = None
    """Is added to the weights, for the choice only."""
    groups: int = 1
    top_groups: int = 1
    """Only so many groups of experts may be chosen from: those whose best add up to most."""
    epsilon: float = 0
    """Is added to the sum that `renormalize` divides by."""
    best_of_group: int = 2
    """How many of a group's experts count for it: 1 or 2."""
    expert_scales: Annotated[Tensor | None, "routes.experts"] = None
    """A last factor for each expert's weight."""
    table: Annotated[Tensor | None, "batch.vocabulary", "routes.top_k"] = None
    """Each token's experts, in place of a choice."""

    def check(self) -> None:
        if self.table is not None:
            ends = [int(each) for each in self.table.aminmax()]
            require_indices("expert", ends, self.routes.experts)
        experts, groups, kept = self.routes.experts, self.groups, self.top_groups
        plain = self.bias is None and self.table is None
        require(self.scoring != Scoring.SOFTMAX or plain, "a softmax has no bias or table")
        fits = 0 < kept <= groups and not experts % groups and self.best_of_group in (1, 2)
        fits = fits and (kept == groups or experts >= groups * self.best_of_group)
        enough = fits and self.routes.top_k <= kept * experts // groups
        require(
            enough, f"cannot pick {self.routes.top_k} of {experts} from {kept} of {groups} groups"
        )


class RouteToAll(Compute):
    """Sends each row to every expert, in order. A matmul then gives each head its own matrix."""

    routes: Routes

    def check(self) -> None:
        require(self.routes.top_k == self.routes.experts, "the routes leave experts out")


class Combine(Compute):
    """out (+)= the sum of each row's assignments in x, best expert first."""

    x: Annotated[Tensor, "routes.max_assignments", "width"]
    routes: Routes
    out: Annotated[Tensor, ROWS, "width"]
    accumulate: bool = True
    weighs: bool = True
    """Each is multiplied by its weight."""


class ReadStreams(Compute):
    """The input of a layer with hyper-connections, whose hidden state is several streams.

    With logits = mixes * scales + bias: out = the sum of (sigmoid(logit) + epsilon) * stream.
    """

    streams: Annotated[Tensor, ROWS, "streams_width"]
    mixes: Annotated[Tensor, ROWS, "mixes_width"]
    scales: Annotated[Tensor, "mixes_width"]
    bias: Annotated[Tensor, "mixes_width"]
    epsilon: float
    out: Annotated[Tensor, ROWS, "width"]

    def check(self) -> None:
        count, rest = divmod(self.sizes["streams_width"], self.sizes["width"])
        require(not rest and 0 < count <= self.sizes["mixes_width"], "the streams do not fit")


class WriteStreams(Compute):
    """out's stream j = 2 * sigmoid(logit) * x + the sum of matrix[i][j] * its stream i.

    Those logits follow the ones that `ReadStreams` uses, and then come the matrix's. It starts as
    a softmax of each row. Then its columns and rows are scaled in turn to add up to 1 (Sinkhorn).
    """

    x: Annotated[Tensor, ROWS, "width"]
    mixes: Annotated[Tensor, ROWS, "mixes_width"]
    scales: Annotated[Tensor, "mixes_width"]
    bias: Annotated[Tensor, "mixes_width"]
    epsilon: float
    iterations: int
    out: Annotated[Tensor, ROWS, "streams_width"]

    def check(self) -> None:
        count, rest = divmod(self.sizes["streams_width"], self.sizes["width"])
        fits = not rest and self.sizes["mixes_width"] == count * (count + 2)
        require(fits and count <= MOST_STREAMS and self.iterations > 0, "the streams do not fit")


class GatherColumns(Compute):
    """out[:, i] = x[:, sources[i]], or `missing` where that source is negative."""

    x: Annotated[Tensor, ROWS, "width"]
    sources: Annotated[Tensor, "out_width"]
    out: Annotated[Tensor, ROWS, "out_width"]
    missing: float

    def check(self) -> None:
        require_indices("column", [int(self.sources.clamp(min=0).max())], self.sizes["width"])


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
    rotations: Annotated[Tensor, "batch.rotations", "key_dim"]
    """In each row, key_dim / 2 cosines and then as many sines. The batch says which row to use."""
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
    """Receives the logarithm of what each softmax divides by, for `MergeAttended`."""

    def check(self) -> None:
        heads, kv_heads = self.query_heads, self.kv_heads
        grouped = heads > 0 and heads % kv_heads == 0
        require(grouped, f"{heads} query heads do not form groups over {kv_heads} KV heads")
        require(self.sizes["stride"] >= heads * self.key_dim, "the rows are short of queries")
        require(self.scale > 0, f"scale is {self.scale}, not positive")
        require(min(self.window, self.cap) >= 0, "a window or a cap is negative")
        plain = not self.window and self.sight is Sight.SLIDING
        require(self.selected is None or plain, "selected positions have no window")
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
        scores = self.queries is not None and self.weights is not None and self.query_heads > 0
        require(scores or self.top_k >= context // rate, "a choice needs queries")
        require(self.kv_heads == 1 and self.top_k > 0, "an indexer chooses by one key head")
        width = self.width_for(self.top_k, rate if self.whole_groups else 1)
        require(self.sizes["list_width"] == width, f"the lists must be {width} wide")
        require(context <= 1 << 24, "a float32 cannot hold every position")


class _Recurrent(Compute):
    """Takes each sequence's rows one by one, in prefill as in decode, so the bits are the same.

    The batch says which state a sequence starts from, and after which rows it is stored where.
    """

    state: StateLayer

    def _check_state(self, count: int, floats_each: int) -> None:
        layout, (offset, per_share) = self.batch.cache.layout, self.state
        require(0 < count <= per_share * layout.heads, f"{count} do not fit shares of {per_share}")
        room = self.batch.tables.state_blocks * layout.share_floats
        require(0 <= offset <= room - per_share * floats_each, "the state is too small for an op")


class Convolve(_Recurrent):
    """A causal convolution of each channel over its sequence, with the oldest tap summed first.

    Its state is the last taps - 1 inputs, as [input][channel].
    """

    x: Annotated[Tensor, ROWS, "channels"]
    weights: Annotated[Tensor, "taps", "channels"]
    out: Annotated[Tensor, ROWS, "channels"]
    bias: Annotated[Tensor | None, "channels"] = None
    activation: Activation = Activation.NONE

    def check(self) -> None:
        require(self.sizes["taps"] > 1, "a convolution needs at least two taps")
        self._check_state(self.sizes["channels"], self.sizes["taps"] - 1)


class Compress(_Recurrent):
    """Makes one entry of each `rate` tokens: their mean, weighted by a softmax in every channel.

    A row gets the mean of its group so far. If x is twice as wide as `out`, its second half is for
    the token's own group, and its first half joins the next group.

    For each half its state is the largest gate, the weights' total and their sum, as [3][channel].
    """

    x: Annotated[Tensor, ROWS, "width"]
    gates: Annotated[Tensor, ROWS, "width"]
    bias: Annotated[Tensor, "rate", "width"]
    """Is added to the gates, by the token's place in its group."""
    out: Annotated[Tensor, ROWS, "channels"]

    def check(self) -> None:
        width, channels = self.sizes["width"], self.sizes["channels"]
        fits = width in (channels, 2 * channels) and self.state.per_share == channels
        require(
            fits and self.sizes["rate"] > 0, f"cannot compress {width} channels into {channels}"
        )
        self._check_state(channels, 3 * width // channels)


class Scan(_Recurrent):
    """The recurrence of Mamba 2, or of a gated delta net. Each head has a matrix S.

    For each row: step = softplus(gate + step_bias), within its limits, and S *= exp(-rate * step).
    Then S += outer(key, update), and out = query @ S + skip * value.

    In Mamba 2, update = step * value. With `delta_rule`, it is sigmoid(a second gate) * (value -
    key @ S), keys are scaled to length 1, and queries to length key_dim ** -0.5. In Kimi's form of
    that rule each row of S has a gate and a step bias of its own.

    Its state is [head][strip][key_dim][STRIP], where the last strip is padded.
    """

    x: Annotated[Tensor, ROWS, "width"]
    queries_at: int
    """The column of x at which the model's first query is. The next two are alike."""
    keys_at: int
    values_at: int
    key_dim: int
    value_dim: int
    heads_per_key: int
    first_head: int
    """`out` and the state hold the model's heads from this one on."""
    gates: Annotated[Tensor, ROWS, "gates_width"]
    """The gates of each of the model's heads, and then their second gates."""
    log_rates: Annotated[Tensor, "all_heads"]
    step_bias: Annotated[Tensor, "all_gates"]
    out: Annotated[Tensor, ROWS, "out_width"]
    delta_rule: bool
    skip: Annotated[Tensor | None, "all_heads"] = None
    least_step: float = 0
    most_step: float = math.inf
    least_log_decay: float = 0
    """If not 0, S *= exp(this * sigmoid(rate * (gate + step_bias))) instead."""

    @staticmethod
    def head_floats(key_dim: int, value_dim: int) -> int:
        return key_dim * (value_dim + -value_dim % STRIP)

    @property
    def heads(self) -> int:
        return self.sizes["out_width"] // self.value_dim

    def check(self) -> None:
        every, (key_dim, value_dim) = self.sizes["all_heads"], (self.key_dim, self.value_dim)
        require(min(key_dim, value_dim, self.heads_per_key) > 0, "a head's size is not positive")
        gates = self.sizes["all_gates"]
        require(gates == every or (self.delta_rule and gates == every * key_dim), "wrong gates")
        whole = not (self.sizes["out_width"] % value_dim or every % self.heads_per_key)
        require(
            whole and self.sizes["gates_width"] == gates + every * self.delta_rule, "wrong heads"
        )
        require_indices("head", (self.first_head, self.first_head + self.heads - 1), every)
        keys = every // self.heads_per_key * key_dim
        parts = (self.queries_at, keys), (self.keys_at, keys), (self.values_at, every * value_dim)
        for at, count in parts:
            require_indices("x's column", (at, at + count - 1), self.sizes["width"])
        self._check_state(self.heads, self.head_floats(key_dim, value_dim))


class Collective(_Frozen):
    """A collective between the ranks of one worker. It runs for an empty batch too."""

    batch: Batch
    over_rows: Callable[[int], None]
    """Is called with a row count that covers the batch, and is the same on every rank."""

    def __call__(self) -> None:
        self.over_rows(max(self.batch.rows, 1))


Op = Compute | Collective


def replay_table(functions: Mapping[str, Any]) -> dict[type[Compute], Callable[..., None]]:
    """Finds a backend's `run_<name>` for every op, so that a missing one fails at import."""
    return {op: functions[f"run_{op.name}"] for op in OPS}


class Kernels(Protocol):
    """A backend. Only `progress` and `threads` may be called while another call is running."""

    backend: str
    numerics: str
    """Equal for two back ends only if they give the same bits."""
    device: torch.device

    def pack(self, source: Unpacked, /) -> Matrix:
        """Copies the weight into the backend's layout, and keeps no reference to it."""

    def record(self, ops: Sequence[Op], /) -> Callable[[], None]:
        """Returns a function that runs the ops over whatever their batches then hold.

        On a GPU it only queues them.
        """

    def sample(self, logits: Tensor, metadata: SamplingMetadata) -> SamplerOutput:
        """Samples tokens. On return, all of the step's writes are done."""

    def release_cores(self) -> None:
        """Lets other workers borrow the cores until the next step runs."""
        return

    def progress(self) -> int:
        """A count that keeps rising while a step runs."""

    def threads(self) -> int:
        """How many threads the latest op could use, borrowed ones included."""
        return 1


class QueuingKernels(Kernels, Protocol):
    """A backend whose device runs a step while the host prepares the next."""

    def queue_sample(
        self, logits: Tensor, metadata: SamplingMetadata
    ) -> Callable[[], SamplerOutput]:
        """Returns a function that waits for the samples, and so ends the step.

        The next step may be queued before that. In its batch, token ~i stands for the i-th sample.
        """
