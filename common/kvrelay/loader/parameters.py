"""Measures and loads one rank's shard of a model's weights."""

import itertools
import logging
import math
import time
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple, TypeVar

import torch

from kvrelay.layers.decoder import Decoder
from kvrelay.layers.weights import FloatTensor, Linear, LoadedWeights, NormWeights
from kvrelay.loader.source import DTYPE_NAMES, TensorSlice, Weights
from kvrelay.loader.weight_map import WeightMap
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.matrix import Matrix, Unpacked
from kvrelay_kernels.ops import Kernels, Norm
from kvrelay_kernels.quantized import K_QUANTS, Quantized, Weight, WeightDtype, WeightQuant, stack
from kvrelay_kernels.quantizing import convert, own_run

log = logging.getLogger(__name__)

PROGRESS_SECONDS = 2.0

Rows = TypeVar("Rows", torch.Tensor, Weight)


class Precision(NamedTuple):
    floats: torch.dtype
    chosen: WeightDtype | None
    """The dtype from --weights-dtype. If None, each weight keeps its stored dtype."""

    @property
    def dequantizes(self) -> bool:
        return isinstance(self.chosen, torch.dtype)

    def target(self, linear: Linear) -> WeightDtype:
        """The dtype in which to hold a weight that is stored as floats."""
        if linear.exact:
            return torch.float32
        if not (self.chosen and linear.quantizable):
            return self.floats
        if self.chosen is WeightQuant.Q4K:
            return next(each for each in K_QUANTS if each.bits == linear.int4_bits)
        return self.chosen


class Size(NamedTuple):
    bytes: int
    dtype_name: str
    """It ends in "+codes" if some weights stay quantized as the checkpoint stores them."""


def measure(weight_map: WeightMap, precision: Precision) -> Size:
    """Returns the size that the weights will take, and checks every tensor's header."""
    total, name = 0.0, DTYPE_NAMES[precision.chosen or precision.floats]
    for tensor in itertools.chain(*weight_map.floats.values()):
        weight_map.stored.check(tensor)
        total += 4 * _count(tensor)
    for linear, tensors in weight_map.matrices.items():
        dtype = precision.target(linear)
        each = _bytes_per_weight(dtype, linear.inputs)
        stored = list(map(weight_map.stored.check, tensors))
        widened = precision.dequantizes or linear.inverts or (precision.chosen and None in stored)
        for tensor, quantized_bytes in zip(tensors, stored, strict=True):
            if quantized_bytes and not widened:
                total += max(filter(None, stored)) * _count(tensor)  # Stacking widens the others.
                name = name.removesuffix("+codes") + "+codes"
            else:
                total += each * _count(tensor)
    return Size(int(total), name)


def pack_matrices(
    weight_map: WeightMap, kernels: Kernels, precision: Precision
) -> Iterator[Matrix | None]:
    """One for each of the map's matrices, in order. None is an LM head that shares the table."""
    weights = weight_map.stored

    def matrix(linear: Linear) -> Matrix:
        weight = _stacked(linear, weight_map.matrices[linear], weights, precision)
        if linear.kernel and isinstance(weight, torch.Tensor):
            weight = weight.flatten(1)
        biases = weight_map.floats.get(linear)
        bias = _stacked(linear, biases, weights, precision) if biases else None
        assert not isinstance(bias, Quantized)
        experts = len(weight_map.matrices[linear]) // len(linear.projections)
        experts = weight.shape[0] // linear.head_rows if linear.head_rows else experts
        if linear.inverts:
            plain = weight.floats() if isinstance(weight, Quantized) else weight
            weight = plain.view(experts, linear.head_rows, -1).transpose(1, 2).flatten(0, 1)
        kept = isinstance(weight, Quantized) and not precision.dequantizes
        dtype = None if kept else precision.target(linear)
        return kernels.pack(Unpacked(weight, bias, linear.gated, experts, dtype))

    done, total = 0, sum(linear.size for linear in weight_map.matrices)
    reported = time.monotonic()
    for linear in weight_map.matrices:
        yield None if _repeats_embeddings(weight_map, linear) else matrix(linear)
        done += linear.size
        if time.monotonic() - reported >= PROGRESS_SECONDS:
            reported = time.monotonic()
            log.info("loading: %.0f%% of the weights", 100 * done / total)


def load_floats(weight_map: WeightMap, device: torch.device) -> LoadedWeights:
    """All but the matrices, which `add_matrices` takes."""

    def floats(tensor: TensorSlice) -> torch.Tensor:
        read = weight_map.stored.read(tensor)
        widened = read.floats() if isinstance(read, Quantized) else read
        return widened.to(device, torch.float32, copy=True)

    loaded = LoadedWeights(weight_map.stored.dtype)
    for spec, tensors in weight_map.floats.items():
        if isinstance(spec, NormWeights):
            stored = [floats(each)[list(spec.order or range(spec.width))] for each in tensors]
            scales, *bias = stored or [torch.ones(spec.width, device=device)]
            loaded.norms[spec] = Norm(scales + spec.offset, spec.epsilon, *bias)
        elif isinstance(spec, FloatTensor):
            loaded.tensors[spec] = floats(tensors[0])
    return loaded


def add_matrices(
    loaded: LoadedWeights, weight_map: WeightMap, matrices: Iterable[Matrix | None]
) -> None:
    pairs = zip(weight_map.matrices, matrices, strict=True)
    loaded.matrices = {linear: matrix for linear, matrix in pairs if matrix}
    if isinstance(model := weight_map.model, Decoder) and model.embeddings in loaded.matrices:
        loaded.matrices.setdefault(model.head, loaded.matrices[model.embeddings])


def in_order(rows: Rows, order: Sequence[int]) -> Rows:
    """Applies a projection's `order`."""
    if not order:
        return rows
    starts = torch.arange(0, rows.shape[0], len(order))
    return rows[(starts[:, None] + torch.tensor(order)).flatten()]


def _repeats_embeddings(weight_map: WeightMap, linear: Linear) -> bool:
    """Whether it is the LM head of a checkpoint that stores its tied weights twice."""
    decoder = weight_map.model
    if not (isinstance(decoder, Decoder) and linear is decoder.head and decoder.tied):
        return False
    if decoder.embeddings not in weight_map.matrices:
        return False
    tables = decoder.head, decoder.embeddings
    a, b = (weight_map.stored.read(weight_map.matrices[table][0]) for table in tables)
    return isinstance(a, torch.Tensor) and isinstance(b, torch.Tensor) and torch.equal(a, b)


def _stacked(
    linear: Linear, tensors: Sequence[TensorSlice], weights: Weights, precision: Precision
) -> Weight:
    parts = list(map(weights.read, tensors))
    for index, projection in zip(range(len(parts)), itertools.cycle(linear.projections)):
        parts[index] = in_order(parts[index], projection.order)
    if precision.dequantizes and len(parts) > 1 and len(tensors[0].shape) > 1:
        parts = [convert(part, precision.chosen) for part in parts]
    elif precision.chosen and len({isinstance(part, Quantized) for part in parts}) > 1:
        parts = [convert(part, precision.floats) for part in parts]  # As after --lora.
    try:
        return stack(parts)
    except ValueError as error:
        raise StartupError(
            f"{tensors[0].name} to {tensors[-1].name} are multiplied together, but {error}: "
            "--weights-dtype bf16 would hold them as floats"
        ) from error


def _bytes_per_weight(dtype: WeightDtype, inputs: int) -> float:
    if isinstance(dtype, torch.dtype):
        return dtype.itemsize
    run = own_run(dtype, inputs)
    return dtype.bytes_per_weight(run) * (inputs + -inputs % run) / inputs


def _count(tensor: TensorSlice) -> int:
    return len(tensor.rows) * math.prod(tensor.shape[1:])
