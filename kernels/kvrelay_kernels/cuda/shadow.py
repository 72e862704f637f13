"""Checks the GPU's kernels against the reference's, on the first steps that use them.

Each distinct op runs twice: on the device, and on the host over copies of its operands. Every
backend rounds in its own way, so this finds a kernel that is wrong, and not one that is imprecise.
"""

import copy
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay_kernels import ops
from kvrelay_kernels.batch import Batch
from kvrelay_kernels.cuda import weights
from kvrelay_kernels.cuda.signature import signature_of
from kvrelay_kernels.errors import WrongKernelError
from kvrelay_kernels.kv_cache import KvCache
from kvrelay_kernels.low_rank import Factors, LowRankTable
from kvrelay_kernels.memory import HOST
from kvrelay_kernels.reference.backend import REPLAY, ReferenceKernels
from kvrelay_kernels.sampling import SamplingMetadata, TokenCounts, default_params

TOLERANCE = 0.05  # Of a number's own size, plus the typical size of the op's results.
MOST_BEYOND = 0.005  # The share of results that may be further off, as near-ties may go either way.
MOST_BEYOND_WITH_CODES = 0.2  # Quantized KV's queries are rounded in another basis.
MOST_ROWS_CHECKED, MOST_CACHE_BYTES = 1024, 512 << 20  # More would take the host too long.
OUTPUTS_CHECKED = 512  # Of a matrix, spread evenly over its experts and outputs.
_SAMPLES: tuple[dict[str, float], ...] = (
    {},
    {"temperature": 1},
    {"temperature": 1.5, "top_k": 20},
    {"temperature": 1.5, "top_k": 280, "top_p": 0.7},
    {"temperature": 1, "top_p": 0.95, "min_p": 0.2},
)


class Shadow:
    def __init__(self) -> None:
        self._checked: set[object] = set()

    def run(self, op: ops.Op, queue: Callable[[], None], size: object, fed: torch.Tensor) -> None:
        """Calls `queue`, and checks the op unless its like was checked in a step of that `size`.

        `fed` has the tokens that the step before sampled.
        """
        if (
            isinstance(op, ops.Collective)
            or not op.batch.rows
            or (key := (signature_of(op), size)) in self._checked
            or len(_blocks_used(op)) * op.batch.cache.layout.block_bytes > MOST_CACHE_BYTES
        ):
            queue()
            return
        before, plain = _on_host(op, fed), _on_host(op, fed)
        queue()
        REPLAY[type(op)](plain, op.batch.rows)
        has_codes = isinstance(op, ops.Attend) and op.batch.cache.layout.codes
        for results in zip(*map(_results, (before, plain, _on_host(op, fed))), strict=True):
            if (share := _share_beyond(*results)) > (
                MOST_BEYOND_WITH_CODES if has_codes else MOST_BEYOND
            ):
                raise WrongKernelError(f"{op.name} kernel", f"{share:.0%} of its results")
        self._checked.add(key)

    def check_sampler(self, kernels: ops.Kernels, vocabulary: int) -> None:
        if vocabulary in self._checked:
            return
        self._checked.add(vocabulary)
        # Some hundred tokens have all of the weight, so rounding seldom changes which is drawn.
        logits = torch.full((1, vocabulary), -50.0)
        likely = logits[0, :: max(vocabulary // 300, 1)]
        likely.uniform_(0, 4, generator=torch.Generator().manual_seed(0))
        params = default_params(len(samples := _SAMPLES * 4))
        params["uniform"] = np.linspace(0.03, 0.97, len(params))
        for record, options in zip(params, samples, strict=True):
            for name, value in options.items():
                record[name] = value
        ours, plain = (
            each.sample(
                logits.to(each.device),
                SamplingMetadata(params.copy(), {}, TokenCounts(1, vocabulary, each.device)),
            ).tokens
            for each in (kernels, ReferenceKernels(1))
        )
        if np.not_equal(ours, plain).sum() > 1:
            raise WrongKernelError("sampler", "its tokens")


def _on_host(op: ops.Compute, fed: torch.Tensor) -> ops.Compute:
    """A copy for the reference. Of a matrix it has only some outputs."""
    twin, batch = copy.copy(op), _batch_on_host(op, fed)
    operands: dict[str, Any] = {name: _copied(getattr(op, name)) for name in op.operands}
    if isinstance(op, ops.Embed):
        wanted = torch.from_numpy(batch.tokens[: batch.rows] - op.first_token).long()
        inside = (wanted >= 0) & (wanted < op.table.outputs)
        operands["table"] = weights.unpack(op.table, wanted.where(inside, 0))
        batch.tokens[: batch.rows] = np.where(inside, op.first_token + np.arange(batch.rows), -1)
    if isinstance(op, ops.Matmul):
        matrix = op.weights
        count = min(max(OUTPUTS_CHECKED // matrix.experts, 2), matrix.outputs)
        outputs = torch.linspace(0, matrix.outputs - 1, count).long()
        operands |= {"weights": weights.unpack(matrix, outputs), "out": operands["out"][:, outputs]}
        if op.added is not None:
            by_half = operands["added"].unflatten(1, (-1, matrix.outputs))
            operands["added"] = by_half[..., outputs].flatten(1)
    vars(twin).update(operands, batch=batch)
    return twin


def _batch_on_host(op: ops.Compute, fed: torch.Tensor) -> Batch:
    """If the op uses the cache, that has only the blocks of the batch's sequences."""
    batch, tokens = copy.copy(op.batch), op.batch.tokens
    batch.tokens = np.where(tokens < 0, fed.to(HOST).numpy()[np.maximum(~tokens, 0)], tokens)
    if len(used := _blocks_used(op)):
        tables = batch.tables = copy.copy(batch.tables)
        tables.blocks, cache = used.searchsorted(tables.blocks).astype(np.int32), batch.cache
        memory = cache.memory[used.tolist()].to(HOST)
        batch.cache = KvCache(cache.layout, memory, cache.heads.start)
    return batch


def _blocks_used(op: ops.Compute) -> NDArray[np.int32]:
    batch, uses_cache = op.batch, bool({"layer", "state"} & op.operands.keys())
    slots = np.unique(batch.slots[: batch.rows * uses_cache])
    return np.unique(batch.tables.blocks.reshape(batch.tables.slots, -1)[slots])


def _copied(operand: Any) -> Any:
    match operand:
        case torch.Tensor():
            return operand.to(HOST, copy=True)
        case ops.Norm():
            return replace(operand, weight=_copied(operand.weight), bias=_copied(operand.bias))
        case (ops.Norm(), ops.Norm()):
            return tuple(map(_copied, operand))
        case ops.Routes():
            routes = copy.copy(operand)
            routes.weights, routes.chosen = _copied(operand.weights), _copied(operand.chosen)
            return routes
        case LowRankTable():
            table = copy.copy(operand)
            table.held = {
                index: [each and Factors(*map(_copied, each)) for each in parts]
                for index, parts in operand.held.items()
            }
            return table
    return operand


def _results(op: ops.Compute) -> Iterator[torch.Tensor]:
    """All that the op may write."""
    cache = op.batch.cache
    if isinstance(op, ops.RopeStore):
        yield op.qkv[:, : op.query_heads * op.key_dim]
        blocks, first = range(cache.block_count), op.layer.index
        tokens = range(len(blocks) * cache.layout.block_size)
        yield from cache.read(blocks, tokens, slice(first, first + op.layer.span))
        return
    has_padding = isinstance(op, ops.Scan) and op.value_dim % ops.STRIP  # It may hold anything.
    if "state" in op.operands and not has_padding:
        yield cache.memory.view(torch.float32)
    if isinstance(op, ops.Route):
        yield from (op.routes.weights, op.routes.chosen)
    yield from (each for each in vars(op).values() if isinstance(each, torch.Tensor))


def _share_beyond(before: torch.Tensor, plain: torch.Tensor, ours: torch.Tensor) -> float:
    """Among the numbers that the reference changed."""
    changed = (plain != before) & plain.isfinite()
    plain, ours = plain[changed].double(), ours[changed].double()
    allowed = TOLERANCE * (plain.abs() + plain.square().mean().sqrt()) * before.is_floating_point()
    # One result alone is never too many: with few, nothing says what their typical size is.
    return int((~((ours - plain).abs() <= allowed)).sum()) / max(len(plain), 1 / MOST_BEYOND)
