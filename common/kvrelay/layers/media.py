"""How the embeddings of images enter a decoder's step, in place of their placeholder tokens."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import torch
from numpy.typing import NDArray

from kvrelay.layers.layer import AHEAD, Forward
from kvrelay_kernels.memory import upload
from kvrelay_kernels.ops import MapColumns, Op

MEDIA_FIELDS = 5
_EMBEDDINGS, _IS_MEDIA = "media embeddings", "is media"  # In `Forward.kept`.


@dataclass(frozen=True)
class MediaSpec:
    """What a family's decoder does with an image's tokens."""

    hidden: int
    depths: int = 1
    """A token has so many vectors. The first is its embedding, and the others are added to the
    outputs of the first blocks (DeepStack).
    """
    rope_sections: Sequence[int] = ()
    """With M-RoPE: how many frequencies follow a token's time, row and column. They take turns."""
    bidirectional: bool = False
    """Whether a tile's tokens see each other both ways, in the layers that have `sees_ahead`."""
    stand_in: int | None = None
    """The token that the model's own tables are given for a placeholder."""

    @property
    def width(self) -> int:
        return self.depths * self.hidden


class MediaInputs:
    """The buffers of one recorded pass. Make it before the pass's first layer."""

    def __init__(self, spec: MediaSpec, forward: Forward) -> None:
        self._spec, self._rotations, self._device = spec, forward.rotations, forward.batch.device
        self._first_spare_row = forward.batch.rotations - forward.batch.max_rows
        widths = {_EMBEDDINGS: spec.width, _IS_MEDIA: 1} | (
            {AHEAD: 1} if spec.bidirectional else {}
        )
        self._buffers = {name: forward.buffer(name, width) for name, width in widths.items()}
        self._marks = [self._buffers[name] for name in widths if name != _EMBEDDINGS]
        self._in_use = False
        forward.kept |= self._buffers

    def ops(self, forward: Forward, depth: int) -> Iterator[Op]:
        """Depth 0 follows the token embeddings, and depth n comes before block n."""
        if depth >= self._spec.depths:
            return
        x, only, hidden = forward.kept[_EMBEDDINGS], forward.kept[_IS_MEDIA], forward.hidden
        parts = {
            hidden.own: forward.rank.share(self._spec.hidden),
            hidden.whole: range(self._spec.hidden),
        }
        for out, columns in parts.items():
            first = depth * self._spec.hidden + columns.start
            yield MapColumns(
                forward.batch, x, out, first, len(columns), accumulate=depth > 0, only=only
            )
        if depth == self._spec.depths - 1:
            del forward.kept[_EMBEDDINGS], forward.kept[_IS_MEDIA]

    def load(self, fields: NDArray[np.int32], embeddings: NDArray[np.float32]) -> None:
        """`fields` has a column for each of a step's image tokens: its row, how many later rows it
        sees, and its three coordinates for M-RoPE. Call it for every step.
        """
        if self._in_use:
            for marks in self._marks:
                marks.zero_()
        self._in_use = bool(fields.size)
        if not fields.size:
            return
        rows, ahead, *coordinates = upload(fields.astype(np.int64), self._device)
        self._buffers[_EMBEDDINGS][rows] = upload(embeddings.reshape(len(rows), -1), self._device)
        self._buffers[_IS_MEDIA][rows] = 1
        if self._spec.bidirectional:
            self._buffers[AHEAD][rows, 0] = ahead.float()
        for table in self._rotations.tables.values() if self._spec.rope_sections else ():
            axes = upload(self._axes(table.shape[1] // 2), self._device)
            positions = torch.stack(coordinates, dim=1)[:, axes]
            table[self._first_spare_row + rows] = table.gather(0, positions)

    def _axes(self, frequencies: int) -> NDArray[np.int64]:
        """Which coordinate each column of a table of rotations follows."""
        turn, axis = np.divmod(np.arange(frequencies, dtype=np.int64), 3)
        return np.tile(axis * (turn < np.array(self._spec.rope_sections)[axis]), 2)
