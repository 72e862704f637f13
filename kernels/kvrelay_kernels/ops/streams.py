"""The ops of hyper-connections, where the hidden state is several residual streams."""

from typing import Annotated

from torch import Tensor

from kvrelay_kernels.checks import require
from kvrelay_kernels.ops.compute import ROWS, Compute

MOST_STREAMS = 8


class ReadStreams(Compute):
    """The input of a layer with hyper-connections, whose hidden state is several streams.

    With logits = mixes * scales + bias: out = the sum of (sigmoid(logit) + epsilon) * stream.
    """

    streams: Annotated[Tensor, ROWS, "streams_width"]
    mixes: Annotated[Tensor, ROWS, "mixes_width"]
    scales: Annotated[Tensor, "mixes_width"]
    bias: Annotated[Tensor, "mixes_width"]
    epsilon: float
    out: Annotated[Tensor, ROWS, "width"]

    def check(self) -> None:
        count, rest = divmod(self.sizes["streams_width"], self.sizes["width"])
        require(not rest and 0 < count <= self.sizes["mixes_width"], "the streams do not fit")


class WriteStreams(Compute):
    """out's stream j = 2 * sigmoid(logit) * x + the sum of matrix[i][j] * its stream i.

    Those logits follow the ones that `ReadStreams` uses, and then come the matrix's. It starts as
    a softmax of each row. Then its columns and rows are scaled in turn to add up to 1 (Sinkhorn).
    """

    x: Annotated[Tensor, ROWS, "width"]
    mixes: Annotated[Tensor, ROWS, "mixes_width"]
    scales: Annotated[Tensor, "mixes_width"]
    bias: Annotated[Tensor, "mixes_width"]
    epsilon: float
    iterations: int
    out: Annotated[Tensor, ROWS, "streams_width"]

    def check(self) -> None:
        count, rest = divmod(self.sizes["streams_width"], self.sizes["width"])
        fits = not rest and self.sizes["mixes_width"] == count * (count + 2)
        require(fits and count <= MOST_STREAMS and self.iterations > 0, "the streams do not fit")
