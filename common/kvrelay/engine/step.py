"""A step as arrays, in which form the leader sends it to the other ranks."""

from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray

from kvrelay.engine.media_rows import NO_MEDIA
from kvrelay.layers.media import MEDIA_FIELDS
from kvrelay_kernels.batch import FIELDS

NO_CELLS, NO_ADAPTERS = np.zeros((2, 0), np.int32), np.zeros((1, 0), np.int32)


class Step(NamedTuple):
    """What every rank needs of a step."""

    copies: NDArray[np.int32]
    """Source blocks, and target blocks."""
    table_updates: NDArray[np.int32]
    """Indices into the block tables, and their blocks."""
    rows: NDArray[np.int32]
    """As `Batch.take` has them."""
    outputs: NDArray[np.int32]
    """Those of the rows whose logits are wanted."""
    cells: NDArray[np.int32]
    """As `Batch.take_cells` has them, if the model has recurrent state."""
    media: NDArray[np.int32] = NO_MEDIA[0]
    embeddings: NDArray[np.int32] = NO_MEDIA[1]
    """These two are as `place_media` gives them."""
    adapters: NDArray[np.int32] = NO_ADAPTERS
    """As `Batch.take_adapters` has them, if any row has one."""
    drafts: bool = False
    """Whether it runs only the attached drafter."""

    def to_bytes(self) -> bytes:
        arrays = self[:-1]
        header = [self.drafts, *(each.shape[1] for each in arrays)]
        return np.concatenate([header, *(each.ravel() for each in arrays)], dtype="i").tobytes()

    @classmethod
    def from_bytes(cls, data: bytes) -> "Step":
        heights = np.array([2, 2, FIELDS, FIELDS, 2, MEDIA_FIELDS, 1, 1])  # Of each array.
        message = np.frombuffer(bytearray(data), np.int32)
        [drafts], widths, rest = np.split(message, [1, 1 + len(heights)])
        flat = np.split(rest, (heights * widths).cumsum()[:-1])
        return cls._make([*map(np.reshape, flat, zip(heights, widths, strict=True)), bool(drafts)])
