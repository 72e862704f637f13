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
from kvrelay_kernels.sampled import SamplerOutput
from kvrelay_kernels.sampling import SamplingMetadata

ROWS, HEAD_DIM = "batch.max_rows", "batch.cache.layout.head_dim"
STRIP = 32  # A recurrent head's matrix is stored in strips of so many columns.
OPS: list[type["Compute"]] = []


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    """The tanh approximation."""
    SIGMOID = 3
    SQUARED_RELU = 4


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
    """Where a layer's keys and values are."""

    group: int
    """Which of a sequence's block tables lists its blocks."""
    index: int  # type: ignore[assignment]  # It hides tuple.index.
    """Its place among the layers of a block."""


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
                require_indices("layer", [value.index], self.batch.cache.layout.layers)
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


class SelectRows(Compute):
    """out[row] = x[batch.sources[row]]."""

    x: Annotated[Tensor, "batch.max_source_rows", "width"]
    out: Annotated[Tensor, ROWS, "width"]


class Matmul(Compute):
    """out = activation(norm(x) @ weights + bias). If gated: activation(gate) * up.

    With BF16 weights the input is rounded to BF16 first, and with integer weights to 16-bit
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

    def check(self) -> None:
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
    """out += norm(x)."""

    x: Annotated[Tensor, ROWS, "width"]
    norm: Annotated[Norm, "width"]
    out: Annotated[Tensor, ROWS, "width"]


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
    sigmoid: bool = False
    """A weight is the sigmoid of its score, and not a softmax. The fields below need this."""
    bias: Annotated[Tensor | None, "routes.experts"] = None
    """Is added to the weights for the choice only."""
    groups: int = 1
    top_groups: int = 1
    """Only so many groups of experts may be chosen from: those whose best two add up to most."""
    epsilon: float = 0
    """Is added to the sum that `renormalize` divides by."""

    def check(self) -> None:
        experts, groups, kept = self.routes.experts, self.groups, self.top_groups
        require(
            self.sigmoid or (self.bias is None and groups == 1), "a softmax has no bias or groups"
        )
        fits = 0 < kept <= groups and not experts % groups and (groups == 1 or experts > groups)
        enough = fits and self.routes.top_k <= kept * experts // groups
        require(
            enough, f"cannot pick {self.routes.top_k} of {experts} from {kept} of {groups} groups"
        )


class Combine(Compute):
    """out (+)= the sum of each row's assignments in x, times their weights, best expert first."""

    x: Annotated[Tensor, "routes.max_assignments", "width"]
    routes: Routes
    out: Annotated[Tensor, ROWS, "width"]
    accumulate: bool = True


class _OverHeads(Compute):
    layer: CacheLayer
    query_heads: int
    qkv: Annotated[Tensor, ROWS, "qkv_width"]
    """Each row is the query heads, then the key heads, then the value heads."""

    @property
    def query_width(self) -> int:
        return self.query_heads * self.batch.cache.layout.head_dim

    @property
    def qkv_width(self) -> int:
        layout, heads = self.batch.cache.layout, self.query_heads
        grouped = heads > 0 and heads % layout.heads == 0
        require(grouped, f"{heads} query heads do not form groups over {layout.heads} KV heads")
        return (heads + 2 * layout.heads) * layout.head_dim


class RopeStore(_OverHeads):
    """Rotates queries and keys in place, then stores keys and values in the cache.

    Afterwards, only the queries in `qkv` are meaningful.
    """

    rotations: Annotated[Tensor, "batch.rotations", HEAD_DIM]
    """In each row, head_dim / 2 cosines and then as many sines. The batch says which row to use."""
    norms: Annotated[tuple[Norm, Norm] | None, HEAD_DIM] = None
    """For each query head and each key head, before it is rotated."""

    def check(self) -> None:
        require(all(norm.bias is None for norm in self.norms or ()), "a head's norm has no bias")
        require(len({norm.epsilon for norm in self.norms or ()}) < 2, "the norms' epsilons differ")


class Attend(_OverHeads):
    """Causal attention over the cache, which must already hold the rows' own keys and values.

    With a BF16 or a quantized cache the queries and the softmax weights are rounded to BF16.
    What lies before the window of a sequence's first row in the step may be anything, even NaN.
    """

    scale: float
    out: Annotated[Tensor, ROWS, "query_width"]
    window: int = 0
    """If not 0, a row sees only so many positions, its own among them."""
    cap: float = 0
    """If not 0, a scaled score becomes cap * tanh(score / cap)."""
    skips_first: bool = False
    """No row sees position 0, whose KV must still be finite. A row there gets no valid output."""

    def check(self) -> None:
        require(self.scale > 0, f"scale is {self.scale}, not positive")
        require(min(self.window, self.cap) >= 0, "a window or a cap is negative")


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


class Scan(_Recurrent):
    """The recurrence of Mamba 2, or of a gated delta net. Each head has a matrix S.

    For each row: step = softplus(gate + step_bias), within its limits, and S *= exp(-rate * step).
    Then S += outer(key, update), and out = query @ S + skip * value.

    In Mamba 2, update = step * value. With `delta_rule`, it is sigmoid(a second gate) * (value -
    key @ S), keys are scaled to length 1, and queries to length key_dim ** -0.5.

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
    """The gate of each of the model's heads, and then their second gates."""
    log_rates: Annotated[Tensor, "all_heads"]
    step_bias: Annotated[Tensor, "all_heads"]
    out: Annotated[Tensor, ROWS, "out_width"]
    delta_rule: bool
    skip: Annotated[Tensor | None, "all_heads"] = None
    least_step: float = 0
    most_step: float = math.inf

    @staticmethod
    def head_floats(key_dim: int, value_dim: int) -> int:
        return key_dim * (value_dim + -value_dim % STRIP)

    @property
    def heads(self) -> int:
        return self.sizes["out_width"] // self.value_dim

    def check(self) -> None:
        every, (key_dim, value_dim) = self.sizes["all_heads"], (self.key_dim, self.value_dim)
        require(min(key_dim, value_dim, self.heads_per_key) > 0, "a head's size is not positive")
        whole = not (self.sizes["out_width"] % value_dim or every % self.heads_per_key)
        require(whole and self.sizes["gates_width"] == every * (1 + self.delta_rule), "wrong heads")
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
