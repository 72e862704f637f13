"""The op interface. A model is a list of these ops, recorded once and replayed for every step.

An op checks its shapes when it is made, and `Batch.arrange` checks the indices of each step, so a
back end may trust both. Activations are float32, with one row per row of the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from enum import IntEnum
from typing import Protocol

import torch

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import require, require_apart, require_floats, require_indices
from kvrelay_kernels.draw import Draw, Pick
from kvrelay_kernels.matrix import Matrix, Unpacked


class Activation(IntEnum):
    NONE = 0
    SILU = 1
    GELU = 2
    """Its tanh form."""


@dataclass(frozen=True, eq=False)
class Norm:
    """An RMS norm. With a bias it is a layer norm, which first takes away the mean."""

    weight: torch.Tensor
    epsilon: float
    bias: torch.Tensor | None = None

    def check(self, device: torch.device, width: int) -> None:
        for vector in (self.weight, self.weight if self.bias is None else self.bias):
            require_floats("norm", vector, device, width)


class Routes:
    """Which experts each row goes to. A trip is one row to one expert: row * picks + its rank."""

    def __init__(self, batch: Batch, experts: int, picks: int) -> None:
        require(0 < picks <= experts, f"cannot pick {picks} of {experts} experts")
        self.batch, self.experts, self.picks = batch, experts, picks
        self.max_trips = batch.max_rows * picks
        self.weights = torch.zeros(self.max_trips, device=batch.device)
        self.chosen, self.order, self.starts = (
            torch.zeros(size, dtype=torch.int32, device=batch.device)
            for size in (self.max_trips, self.max_trips, experts + 1)
        )
        """Each trip's expert; the trips, sorted by expert; and where each expert's start there."""


@dataclass(frozen=True, eq=False)
class Embed:
    """out = each token's row of the table * scale, or zeros for a token that the table lacks."""

    batch: Batch
    table: Matrix
    out: torch.Tensor
    first_token: int = 0
    scale: float = 1
    positions: torch.Tensor | None = None
    """A row to add for each position."""

    def __post_init__(self) -> None:
        table, batch = self.table, self.batch
        plain = not table.gated and table.experts == 1 and table.order is None
        require(plain, "an embedding table cannot be gated, routed or reordered")
        require_floats("out", self.out, batch.device, batch.max_rows, table.inputs)
        if self.positions is not None:
            require_floats(
                "positions", self.positions, batch.device, batch.max_context, table.inputs
            )


@dataclass(frozen=True, eq=False)
class SelectRows:
    """out[row] = x[batch.sources[row]]."""

    batch: Batch
    x: torch.Tensor
    out: torch.Tensor

    def __post_init__(self) -> None:
        require_floats("x", self.x, self.batch.device, self.batch.max_source_rows, self.x.shape[-1])
        require_floats("out", self.out, self.batch.device, self.batch.max_rows, self.x.shape[-1])
        require_apart(self.x, self.out)


@dataclass(frozen=True, eq=False)
class Matmul:
    """out = activation(norm(x) @ weights + bias). If gated: activation(gate) * up.

    With BF16 weights the input is rounded to BF16 first, and with integer weights to 16-bit
    integers, scaled to each row's largest. A GPU rounds it to the weights' dtype; if they are
    quantized, it rounds both to BF16. Sums are float32.
    """

    batch: Batch
    x: torch.Tensor
    weights: Matrix
    out: torch.Tensor
    norm: Norm | None = None
    accumulate: bool = False
    """Add to `out`, as a residual connection does."""
    activation: Activation = Activation.NONE
    cap: float = 0
    """If not 0, an output becomes cap * tanh(output / cap)."""
    routes: Routes | None = None
    """Then `out` has a row for each trip, by its expert's weights. `x` may have one too."""

    def __post_init__(self) -> None:
        batch, weights, routes = self.batch, self.weights, self.routes
        fits = (routes.batch, routes.experts) if routes else (batch, 1)
        require(fits == (batch, weights.experts), "the routes do not fit the batch and the weights")
        rows = batch.max_rows * self.picks
        x_rows = rows if len(self.x) == rows else batch.max_rows
        require_floats("x", self.x, batch.device, x_rows, weights.inputs)
        require_floats("out", self.out, batch.device, rows, weights.outputs)
        require_apart(self.x, self.out)
        if self.norm:
            self.norm.check(batch.device, weights.inputs)

    @property
    def picks(self) -> int:
        return self.routes.picks if self.routes else 1

    @property
    def trips_per_input(self) -> int:
        return len(self.out) // len(self.x)


@dataclass(frozen=True, eq=False)
class AddNormed:
    """out += norm(x)."""

    batch: Batch
    x: torch.Tensor
    norm: Norm
    out: torch.Tensor

    def __post_init__(self) -> None:
        self.norm.check(self.batch.device, width := len(self.norm.weight))
        for name, rows in (("x", self.x), ("out", self.out)):
            require_floats(name, rows, self.batch.device, self.batch.max_rows, width)
        require_apart(self.x, self.out)


@dataclass(frozen=True, eq=False)
class Route:
    """Picks each row's best experts, the lower of two equals first, and weighs them by softmax."""

    batch: Batch
    scores: torch.Tensor
    routes: Routes
    among_picks: bool
    """The softmax is over the picks, and not over all the experts."""

    def __post_init__(self) -> None:
        batch = self.batch
        require(self.routes.batch is batch, "the routes are another batch's")
        require_floats("scores", self.scores, batch.device, batch.max_rows, self.routes.experts)


@dataclass(frozen=True, eq=False)
class Combine:
    """out += each of a row's trips in x by its weight, best first."""

    batch: Batch
    x: torch.Tensor
    routes: Routes
    out: torch.Tensor

    def __post_init__(self) -> None:
        batch, width = self.batch, self.x.shape[-1]
        require(self.routes.batch is batch, "the routes are another batch's")
        require_floats("x", self.x, batch.device, self.routes.max_trips, width)
        require_floats("out", self.out, batch.device, batch.max_rows, width)
        require_apart(self.x, self.out)


@dataclass(frozen=True, eq=False)
class _OverHeads:
    batch: Batch
    layer: int
    query_heads: int
    qkv: torch.Tensor
    """Each row is the query heads, then the key heads, then the value heads."""

    def __post_init__(self) -> None:
        layout = self.batch.cache.layout
        require_indices("layer", [self.layer], layout.layers)
        require(
            self.query_heads > 0 and self.query_heads % layout.heads == 0,
            f"{self.query_heads} query heads do not form groups over {layout.heads} KV heads",
        )
        width = (self.query_heads + 2 * layout.heads) * layout.head_dim
        require_floats("qkv", self.qkv, self.batch.device, self.batch.max_rows, width)


@dataclass(frozen=True, eq=False)
class RopeStore(_OverHeads):
    """Rotates queries and keys in place, then stores keys and values in the cache.

    Only the queries are of use afterwards.
    """

    rotations: torch.Tensor
    """In each row, head_dim / 2 cosines and then as many sines. The batch says which row to use."""
    norms: tuple[Norm, Norm] | None = None
    """For each query head and each key head, before it is rotated."""

    def __post_init__(self) -> None:
        super().__post_init__()
        head_dim = self.batch.cache.layout.head_dim
        for norm in self.norms or ():
            norm.check(self.batch.device, head_dim)
            require(norm.bias is None, "a head's norm has no bias")
        require(len({norm.epsilon for norm in self.norms or ()}) < 2, "the norms' epsilons differ")
        require_floats(
            "rotations", self.rotations, self.batch.device, self.batch.rotations, head_dim
        )


@dataclass(frozen=True, eq=False)
class Attend(_OverHeads):
    """Causal attention over the cache, which must already hold the rows' own keys and values.

    With a BF16 or a compact cache the queries and the softmax weights are rounded to BF16.
    """

    scale: float
    out: torch.Tensor
    window: int = 0
    """If not 0, a row sees only so many positions, its own among them."""
    cap: float = 0
    """If not 0, a scaled score becomes cap * tanh(score / cap)."""

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.query_heads * self.batch.cache.layout.head_dim
        require(self.scale > 0, f"scale is {self.scale}, not positive")
        require(min(self.window, self.cap) >= 0, "a window or a cap is negative")
        require_floats("out", self.out, self.batch.device, self.batch.max_rows, width)
        require_apart(self.qkv, self.out)


@dataclass(frozen=True, eq=False)
class Exchange:
    """A collective between the ranks of one worker. It runs for an empty batch too."""

    batch: Batch
    over_rows: Callable[[int], None]
    """Gets at least the batch's rows, and the same number on every rank."""

    def __call__(self) -> None:
        self.over_rows(max(self.batch.rows, 1))


Compute = Embed | SelectRows | Matmul | AddNormed | Route | Combine | RopeStore | Attend
Op = Compute | Exchange


class Kernels(Protocol):
    """A back end. Only `progress` and `threads` may be called while another call is running."""

    tier: str
    numerics: str
    """Equal for two back ends only if they give the same bits."""
    device: torch.device

    def pack(self, source: Unpacked, /) -> Matrix:
        """Keeps only a copy."""

    def record(self, ops: Sequence[Op], /) -> Callable[[], None]:
        """Returns a function that runs the ops over whatever their batches then hold.

        On a GPU it only queues them.
        """

    def sample(self, logits: torch.Tensor, draws: Sequence[Draw]) -> list[Pick | None]:
        """Ends the step: all its writes are done on return. None is for logits not finite."""

    def rest(self) -> None:
        """No step is waiting, so other workers may borrow the cores until one runs."""

    def progress(self) -> int:
        """A count that keeps rising while a step runs."""

    def threads(self) -> int:
        """How many the latest op could use, borrowed ones included."""


class QueuingKernels(Kernels, Protocol):
    """A back end that works while the host goes on."""

    def queue_sample(
        self, logits: torch.Tensor, draws: Sequence[Draw]
    ) -> Callable[[], list[Pick | None]]:
        """Returns a function that waits for the picks, and so ends the step.

        The next step may be queued before that. In its batch, token ~i stands for the i-th pick.
        """


def check_draws(logits: torch.Tensor, device: torch.device, draws: Sequence[Draw]) -> None:
    rows, vocabulary = logits.shape
    require_floats("logits", logits, device, rows, vocabulary)
    for draw in draws:
        require_indices("row", [draw.row], rows)
        require_indices("penalized token", draw.penalized, vocabulary)
        require_indices("shifted token", draw.shifts, vocabulary)
        require_indices("top_logprobs", [draw.top_logprobs or 0], vocabulary + 1)
        require_indices("given token", [draw.given or 0], vocabulary)
        require(draw.allowed is None or 8 * len(draw.allowed) >= vocabulary, "the mask is short")
