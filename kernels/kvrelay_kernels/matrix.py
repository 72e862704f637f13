"""Weights in a backend's own layout, and the part of packing them that all backends share."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import torch

from kvrelay_kernels.checks import require
from kvrelay_kernels.hadamard import rotate_exactly
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.quantized import Quantized, Weight, WeightDtype, WeightQuant
from kvrelay_kernels.quantizing import convert


class Unpacked(NamedTuple):
    weight: Weight
    """[outputs, inputs], one expert after another. If gated: the gate's rows, then up's."""
    bias: torch.Tensor | None = None
    gated: bool = False
    experts: int = 1
    dtype: WeightDtype | None = None
    """The dtype to convert the weight to, if any."""


@dataclass(frozen=True, eq=False)
class Matrix:
    data: torch.Tensor
    dtype: WeightDtype
    inputs: int
    outputs: int
    """The outputs of one expert, after gating."""
    gated: bool
    experts: int
    bias: torch.Tensor | None = None
    run: int = 0
    """This and the next three are as in `Quantized`."""
    order: torch.Tensor | None = None
    headers: torch.Tensor | None = None
    factors: torch.Tensor | None = None
    has_zeros: bool = False
    rotated: bool = False
    """As hadamard.py describes."""

    @property
    def header_words(self) -> int:
        if isinstance(self.dtype, torch.dtype):
            return 0
        return self.dtype.header_words(self.run, mins=self.has_zeros)

    def to(self, device: torch.device) -> "Matrix":
        tensors = {name: each for name, each in vars(self).items() if torch.is_tensor(each)}
        moved: dict[str, Any] = {name: each.to(device) for name, each in tensors.items()}
        return replace(self, **moved)

    def columns(self, panel: int) -> int:
        """The columns of one expert, padded to a multiple of `panel`."""
        return -(-self.outputs * (1 + self.gated) // panel) * panel


class Packing:
    """Orders a weight's rows as a backend's columns, and pads each expert's to a multiple of
    `panel`. If gated, `stripe` columns of the gate alternate with as many of the up projection.
    """

    def __init__(
        self,
        source: Unpacked,
        panel: int,
        stripe: int,
        device: torch.device = HOST,
        *,
        rotates: bool = False,
    ) -> None:
        """With `rotates`, floats that become integers are rotated first."""
        self._device = device
        weight, bias, gated, experts, self._dtype = source
        shape, parts = tuple(weight.shape), experts * (1 + gated)
        require(len(shape) == 2 and min(shape) > 0, f"weight has shape {shape}")
        require(shape[0] % parts == 0, f"{shape[0]} rows do not make {parts} equal parts")
        require(bias is None or bias.shape == shape[:1], "the bias does not fit the weight")
        if isinstance(weight, torch.Tensor):
            require(weight.is_floating_point(), f"weight is {weight.dtype}, not floats")
        self._weight, sample = weight, convert(weight[:1], self._dtype)
        sizes = shape[1], shape[0] // parts, gated, experts
        if isinstance(sample, Quantized):
            order = None if sample.order is None else sample.order.int()
            rotated = (
                rotates
                and isinstance(weight, torch.Tensor)
                and sample.coding is not WeightQuant.FP8
            )
            self._form = Matrix(
                sample.codes, sample.coding, *sizes, run=sample.run, order=order, rotated=rotated
            )
        else:
            self._form = Matrix(sample, sample.dtype, *sizes)
        # Padding repeats the last row, and its sums are never stored.
        outputs = self._form.outputs
        own = torch.arange(self._form.columns(panel) // (1 + gated)).clamp_(max=outputs - 1)
        rows = torch.arange(parts)[:, None] * outputs + own
        self._rows = rows.view(experts, 1 + gated, -1, stripe).transpose(1, 2).flatten()
        self.columns = len(self._rows)
        self._bias = None if bias is None else bias[self._rows].float()
        factors = weight.factors if isinstance(weight, Quantized) and self._form.run else None
        self._factors = None if factors is None else factors[self._rows]
        self._has_zeros = False

    def chunks(self, size: int) -> Iterator[tuple[int, Weight]]:
        """Yields each chunk's first column and its rows. Converting in chunks saves memory."""
        return ((first, self.chunk(first, size)) for first in range(0, self.columns, size))

    def chunk(self, first: int, size: int) -> Weight:
        """Several threads may call this at once."""
        rows = self._weight[self._rows[first : first + size]].to(self._device)
        if self._form.rotated and isinstance(rows, torch.Tensor):
            rows = rotate_exactly(rows)
        rows = convert(rows, self._dtype)
        if isinstance(rows, Quantized) and rows.has_zeros:
            self._has_zeros = True
        return rows

    def finish(self, data: torch.Tensor, headers: torch.Tensor | None = None) -> Matrix:
        small = self._bias, self._form.order, self._factors
        bias, order, factors = (t if t is None else t.to(data.device) for t in small)
        form = replace(self._form, bias=bias, order=order, factors=factors)
        return replace(form, data=data, headers=headers, has_zeros=self._has_zeros)
