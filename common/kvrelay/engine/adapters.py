"""The adapters in one rank's memory, and the form of its step that applies them."""

from collections.abc import Callable, Collection, Iterator
from dataclasses import replace
from functools import cache

import torch

from kvrelay.loader.factors import FactorReader, Share
from kvrelay.loader.native_model import NativeModel
from kvrelay_kernels.batch import MOST_ADAPTERS
from kvrelay_kernels.low_rank import Factors, LowRankTable
from kvrelay_kernels.memory import resident_zeros
from kvrelay_kernels.ops import CopyColumns, LowRank, Matmul, Op


class ResidentAdapters:
    """Use it only between steps. Every rank makes the same calls, and so has the same indices."""

    def __init__(self, reader: FactorReader, device: torch.device) -> None:
        self.reader, self._device = reader, device
        self.indices: dict[bytes, int] = {}
        """By digest."""
        self._tables = [
            LowRankTable(linear.inputs, [len(each.rows) for each in slices], reader.dtype, device)
            for linear, slices in reader.targets
        ]

    def put(self, digest: bytes, share: Share, evicted: Collection[bytes]) -> None:
        """If it raises, a part of the adapter may be left, so the next call must evict that."""
        for index in [self.indices.pop(each) for each in {*evicted} & self.indices.keys()]:
            for table in self._tables:
                table.remove(index)
        index = self.indices[digest] = min({*range(MOST_ADAPTERS)} - {*self.indices.values()})
        moved = cache(lambda tensor: tensor.to(self._device))  # Only now has a GPU room for them.
        for table, parts in zip(self._tables, share, strict=True):
            if any(parts):
                table.put(index, [each and Factors(*map(moved, each)) for each in parts])

    def record(self, model: NativeModel) -> Callable[[], None]:
        """A step with no adapter keeps the model's own program, and so pays nothing for them."""
        return model.kernels.record(list(self._with_adapters(model)))

    def _with_adapters(self, model: NativeModel) -> Iterator[Op]:
        matrices = (model.weights.matrices[each.linear] for each in model.factors.targets)
        tables = dict(zip(matrices, self._tables, strict=True))
        adapted = [op for op in model.ops if isinstance(op, Matmul) and op.weights in tables]
        rows, device = max((op.batch.max_rows for op in adapted), default=0), model.kernels.device
        # Each op is done with these before the next begins, so the widest one's serve all.
        inputs = max((op.x.shape[1] for op in adapted if op.norm), default=0)
        columns = max((each.columns for each in self._tables), default=0)
        normed, added = (
            resident_zeros((rows * width,), torch.float32, device) for width in (inputs, columns)
        )
        for op in model.ops:
            if not (isinstance(op, Matmul) and (table := tables.get(op.weights))):
                yield op
                continue
            batch, x = op.batch, op.x
            if op.norm:
                x = _first_rows(normed, batch.max_rows, table.inputs)
                yield CopyColumns(batch, op.x, x, 0, table.inputs, 0, op.norm)
            yield LowRank(batch, x, table, out := _first_rows(added, batch.max_rows, table.columns))
            yield replace(op, added=out)


def _first_rows(buffer: torch.Tensor, rows: int, width: int) -> torch.Tensor:
    return buffer[: rows * width].view(rows, width)
