"""The op that maps a drafter's logits from its smaller vocabulary to the model's."""

from typing import Annotated

from torch import Tensor

from kvrelay_kernels.checks import require_indices
from kvrelay_kernels.ops.compute import ROWS, Compute


class GatherColumns(Compute):
    """out[:, i] = x[:, sources[i]], or `missing` where that source is negative."""

    x: Annotated[Tensor, ROWS, "width"]
    sources: Annotated[Tensor, "out_width"]
    out: Annotated[Tensor, ROWS, "out_width"]
    missing: float

    def check(self) -> None:
        require_indices("column", [int(self.sources.clamp(min=0).max())], self.sizes["width"])
