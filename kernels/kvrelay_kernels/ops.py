"""The op interface. A model is a list of these ops, recorded once and replayed for every step.

An op checks its shapes when it is made, and `Batch.arrange` checks the indices of each step, so a
back end may trust both. Activations are float32, with one row per row of the batch.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Protocol

import torch

from kvrelay_kernels.batch import Batch
from kvrelay_kernels.checks import require, require_apart, require_floats, require_indices
from kvrelay_kernels.draw import Draw, Pick


@dataclass(frozen=True, eq=False)
class Matrix:
    """Weights in a back end's own form; see `Kernels.pack`."""

    data: torch.Tensor
    bias: torch.Tensor | None
    inputs: int
    outputs: int
    gated: bool
    scales: torch.Tensor | None = None


@dataclass(frozen=True, eq=False)
class RmsNorm:
    weight: torch.Tensor
    epsilon: float


@dataclass(frozen=True, eq=False)
class Embed:
    """out = each token's row of the table, or zeros for a token that the table lacks."""

    batch: Batch
    table: Matrix
    out: torch.Tensor
    first_token: int = 0

    def __post_init__(self) -> None:
        require(not self.table.gated, "an embedding table cannot be gated")
        require_floats("out", self.out, self.batch.device, self.batch.max_rows, self.table.inputs)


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
    """out = norm(x) @ weights + bias, through SwiGLU if the weights are gated.

    With BF16 weights the input is rounded to BF16 first, and with int8 weights to 16-bit integers,
    scaled to each row's largest. A GPU rounds it to the weights' dtype, or to BF16 for int8. Sums
    are float32.
    """

    batch: Batch
    x: torch.Tensor
    weights: Matrix
    out: torch.Tensor
    norm: RmsNorm | None = None
    accumulate: bool = False
    """Add to `out`, as a residual connection does."""

    def __post_init__(self) -> None:
        require_floats("x", self.x, self.batch.device, self.batch.max_rows, self.weights.inputs)
        require_floats(
            "out", self.out, self.batch.device, self.batch.max_rows, self.weights.outputs
        )
        require_apart(self.x, self.out)
        require(not (self.accumulate and self.weights.gated), "a gated matmul cannot accumulate")
        if self.norm:
            require_floats("norm", self.norm.weight, self.batch.device, self.weights.inputs)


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
    """For each position, head_dim / 2 cosines and then as many sines."""

    def __post_init__(self) -> None:
        super().__post_init__()
        head_dim = self.batch.cache.layout.head_dim
        require_floats(
            "rotations", self.rotations, self.batch.device, self.batch.max_context, head_dim
        )


@dataclass(frozen=True, eq=False)
class Attend(_OverHeads):
    """Causal attention over the cache, which must already hold the rows' own keys and values.

    With a BF16 or a compact cache the queries and the softmax weights are rounded to BF16.
    """

    scale: float
    out: torch.Tensor

    def __post_init__(self) -> None:
        super().__post_init__()
        width = self.query_heads * self.batch.cache.layout.head_dim
        require(self.scale > 0, f"scale is {self.scale}, not positive")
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


Compute = Embed | SelectRows | Matmul | RopeStore | Attend
Op = Compute | Exchange


class Kernels(Protocol):
    """A back end. Only `progress` and `threads` may be called while another call is running."""

    tier: str
    numerics: str
    """Equal for two back ends only if they give the same bits."""
    device: torch.device

    def pack(
        self,
        weight: torch.Tensor,
        bias: torch.Tensor | None = None,
        *,
        gated: bool = False,
        dtype: torch.dtype | None = None,
    ) -> Matrix:
        """Copies an [outputs, inputs] weight. If gated, the gate's rows come first, then up's.

        `dtype` converts it, and torch.int8 quantizes it.
        """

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


def matrix_shape(weight: torch.Tensor, bias: torch.Tensor | None, gated: bool) -> tuple[int, int]:
    """The inputs and outputs of the op that `Kernels.pack`'s arguments describe."""
    require(weight.dim() == 2 and weight.numel() > 0, f"weight has shape {tuple(weight.shape)}")
    require(weight.is_floating_point(), f"weight is {weight.dtype}, not floats")
    require(not gated or len(weight) % 2 == 0, f"a gated weight has {len(weight)} rows, not even")
    require(bias is None or bias.shape == weight.shape[:1], "the bias does not fit the weight")
    return weight.shape[1], len(weight) // (2 if gated else 1)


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
