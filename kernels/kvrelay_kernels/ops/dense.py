"""Embeddings, matmuls, norms and copies."""

import math
from typing import Annotated

from torch import Tensor

from kvrelay_kernels.checks import require, require_indices
from kvrelay_kernels.low_rank import LowRankTable
from kvrelay_kernels.matrix import Matrix
from kvrelay_kernels.ops.compute import ROWS, Compute
from kvrelay_kernels.ops.operands import Activation, Norm, Routes
from kvrelay_kernels.quantized import FP4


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

    With BF16 weights the input is rounded to BF16 first, and with integer or FP4 weights to 8-bit
    integers, with a scale for each 16 to 64 inputs. A GPU rounds it to the weights' dtype; if they
    are quantized, it rounds both to BF16. Sums are float32.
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
    added: Annotated[Tensor | None, ROWS, "added_width"] = None
    """Rows with an adapter add this after the bias. If gated: the gate's columns, then up's."""

    def check(self) -> None:
        columns = self.weights.outputs * (1 + self.weights.gated)
        adds_well = self.added is None or (self.added.shape[1] == columns and not self.routes)
        require(adds_well, f"what is added must have {columns} columns, and no routes")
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


class LowRank(Compute):
    """out = x @ down.T @ up, by each row's own adapter. Rows with none are left as they are.

    Nothing is rounded, and sums are float32.
    """

    x: Annotated[Tensor, ROWS, "table.inputs"]
    table: LowRankTable
    out: Annotated[Tensor, ROWS, "table.columns"]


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
        _check_columns(self)


class MapColumns(Compute):
    """out[:, at : at + count] = activation(x[:, first : first + count] * scale), once clamped."""

    x: Annotated[Tensor, ROWS, "width"]
    out: Annotated[Tensor, ROWS, "out_width"]
    first: int
    count: int
    at: int = 0
    scale: float = 1
    low: float = -math.inf
    high: float = math.inf
    """The activation's input is clamped to these."""
    activation: Activation = Activation.NONE
    accumulate: bool = False
    multiply: bool = False
    """These two are as in `Matmul`."""
    only: Annotated[Tensor | None, ROWS, "one"] = None
    """Rows where this is zero are left as they are."""

    def check(self) -> None:
        _check_columns(self)
        require(not (self.accumulate and self.multiply), "it cannot both add and multiply")


def _check_columns(op: CopyColumns | MapColumns) -> None:
    require(op.count > 0, f"count is {op.count}, not positive")
    for name, rows, start in (("x", op.x, op.first), ("out", op.out, op.at)):
        require_indices(f"{name}'s column", (start, start + op.count - 1), rows.shape[1])
