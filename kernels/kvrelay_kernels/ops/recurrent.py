"""The ops that keep a recurrent state for each sequence."""

import math
from typing import Annotated, NamedTuple

from torch import Tensor

from kvrelay_kernels.checks import require, require_indices
from kvrelay_kernels.ops.compute import ROWS, Compute
from kvrelay_kernels.ops.operands import Activation

STRIP = 32  # A recurrent head's matrix is stored in strips of so many columns.


class StateLayer(NamedTuple):
    """Where an op's part of a sequence's recurrent state is.

    A state has a share for each KV head, which lies in that head's bytes of the state's blocks. So
    ranks divide state as they divide KV, and whatever moves blocks can move it.
    """

    offset: int
    """Its first float in each share."""
    per_share: int
    """How many of the op's channels, or heads, each share holds."""


class _Recurrent(Compute):
    """Takes each sequence's rows one by one, in prefill as in decode, so the bits are the same.

    The batch says which state a sequence starts from, and after which rows it is stored where.
    """

    state: StateLayer

    def _check_state(self, count: int, floats_each: int) -> None:
        layout, (offset, per_share) = self.batch.cache.layout, self.state
        require(0 < count <= per_share * layout.heads, f"{count} do not fit shares of {per_share}")
        room = self.batch.tables.state_blocks * layout.share_floats
        require(0 <= offset <= room - per_share * floats_each, "the state is too small for an op")


class Convolve(_Recurrent):
    """A causal convolution of each channel over its sequence, with the oldest tap summed first.

    Its state is the last taps - 1 inputs, as [input][channel].
    """

    x: Annotated[Tensor, ROWS, "channels"]
    weights: Annotated[Tensor, "taps", "channels"]
    out: Annotated[Tensor, ROWS, "channels"]
    bias: Annotated[Tensor | None, "channels"] = None
    activation: Activation = Activation.NONE

    def check(self) -> None:
        require(self.sizes["taps"] > 1, "a convolution needs at least two taps")
        self._check_state(self.sizes["channels"], self.sizes["taps"] - 1)


class Compress(_Recurrent):
    """Makes one entry of each `rate` tokens: their mean, weighted by a softmax in every channel.

    A row gets the mean of its group so far. If x is twice as wide as `out`, its second half is for
    the token's own group, and its first half joins the next group.

    For each half its state is the largest gate, the weights' total and their sum, as [3][channel].
    """

    x: Annotated[Tensor, ROWS, "width"]
    gates: Annotated[Tensor, ROWS, "width"]
    bias: Annotated[Tensor, "rate", "width"]
    """Is added to the gates, by the token's place in its group."""
    out: Annotated[Tensor, ROWS, "channels"]
    lead: int = 0
    """The place of position 0 in its group. See `CacheLayer`."""

    def check(self) -> None:
        require(self.lead >= 0, f"lead is {self.lead}")
        width, channels = self.sizes["width"], self.sizes["channels"]
        fits = width in (channels, 2 * channels) and self.state.per_share == channels
        require(
            fits and self.sizes["rate"] > 0, f"cannot compress {width} channels into {channels}"
        )
        self._check_state(channels, 3 * width // channels)


class Scan(_Recurrent):
    """The recurrence of Mamba 2, or of a gated delta net. Each head has a matrix S.

    For each row: step = softplus(gate + step_bias), within its limits, and S *= exp(-rate * step).
    Then S += outer(key, update), and out = query @ S + skip * value.
    Mamba 2 calls step, log_rates and skip dt, A_log and D.

    In Mamba 2, update = step * value. With `delta_rule`, it is sigmoid(a second gate) * (value -
    key @ S), keys are scaled to length 1, and queries to length key_dim ** -0.5. In Kimi's form of
    that rule each row of S has a gate and a step bias of its own.

    Its state is [head][strip][key_dim][STRIP], where the last strip is padded.
    """

    x: Annotated[Tensor, ROWS, "width"]
    queries_at: int
    """The column of x at which the queries start. `keys_at` and `values_at` are alike."""
    keys_at: int
    values_at: int
    key_dim: int
    value_dim: int
    heads_per_key: int
    first_head: int
    """`out` and the state hold the model's heads from this one on."""
    gates: Annotated[Tensor, ROWS, "gates_width"]
    """The gates of each of the model's heads, and then their second gates."""
    log_rates: Annotated[Tensor, "all_heads"]
    step_bias: Annotated[Tensor, "all_gates"]
    out: Annotated[Tensor, ROWS, "out_width"]
    delta_rule: bool
    skip: Annotated[Tensor | None, "all_heads"] = None
    least_step: float = 0
    most_step: float = math.inf
    least_log_decay: float = 0
    """If not 0, S *= exp(this * sigmoid(rate * (gate + step_bias))) instead."""

    @staticmethod
    def head_floats(key_dim: int, value_dim: int) -> int:
        return key_dim * (value_dim + -value_dim % STRIP)

    @property
    def heads(self) -> int:
        return self.sizes["out_width"] // self.value_dim

    def check(self) -> None:
        every, (key_dim, value_dim) = self.sizes["all_heads"], (self.key_dim, self.value_dim)
        require(min(key_dim, value_dim, self.heads_per_key) > 0, "a head's size is not positive")
        gates = self.sizes["all_gates"]
        require(gates == every or (self.delta_rule and gates == every * key_dim), "wrong gates")
        whole = not (self.sizes["out_width"] % value_dim or every % self.heads_per_key)
        require(
            whole and self.sizes["gates_width"] == gates + every * self.delta_rule, "wrong heads"
        )
        require_indices("head", (self.first_head, self.first_head + self.heads - 1), every)
        keys = every // self.heads_per_key * key_dim
        parts = (self.queries_at, keys), (self.keys_at, keys), (self.values_at, every * value_dim)
        for at, count in parts:
            require_indices("x's column", (at, at + count - 1), self.sizes["width"])
        self._check_state(self.heads, self.head_floats(key_dim, value_dim))
