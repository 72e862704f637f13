"""A router, which sends each token to its best few experts."""

from collections.abc import Generator
from typing import Any

from kvrelay.layers.layer import Forward, ResidualLayer
from kvrelay.layers.weights import FloatTensor, NormWeights, present, whole_linear
from kvrelay_kernels.ops import Op, Route, Routes, Scoring


class Router:
    def __init__(
        self,
        config: Any,
        module: str = "mlp.gate",
        *,
        renormalize: bool,
        count: int | None = None,
        top_k: int | None = None,
        bias: bool = False,
        exact: bool = False,
        norm: NormWeights | None = None,
        score_scale: float = 1,
        correction: str = "",
        expert_scales: str = "",
        table: str = "",
        scale: float = 1,
        **options: Any,
    ) -> None:
        """With `renormalize`, the weights of a token's experts add up to 1, before `scale`.

        The scores are a projection of the input, with `norm` in place of the layer's own.
        `correction` names the bias of `Route`, which describes the rest, and the options.
        """
        self.count: int = count or config.num_experts
        self.top_k: int = top_k or config.num_experts_per_tok
        if not (self.top_k and 0 < self.top_k <= self.count):
            raise ValueError(f"num_experts_per_tok is {self.top_k}, not 1 to {self.count}")
        self._linear = whole_linear(module, config.hidden_size, self.count, bias=bias, exact=exact)
        shape = config.vocab_size, self.top_k
        self._table = FloatTensor(table, shape, indices=True) if table else None
        self._correction, self._expert_scales = (
            FloatTensor(name, (self.count,)) if name else None
            for name in (correction, expert_scales)
        )
        self._norm, self._score_scale, self._scale = norm, score_scale, scale
        self._options: dict[str, Any] = options | {"renormalize": renormalize}
        self.weights = [
            self._linear,
            *present(norm, self._correction, self._expert_scales, self._table),
        ]

    def route(
        self, forward: Forward, residual: ResidualLayer, scale: float
    ) -> Generator[Op, None, Routes]:
        batch, weights, count, top_k = forward.batch, forward.weights, self.count, self.top_k
        key = "routes", self._linear.modules[0], count, top_k
        routes = forward.once(key, lambda: Routes(batch, count, top_k))
        scores = forward.buffer("scores", count)
        residual = residual._replace(input_norm=self._norm or residual.input_norm)
        yield forward.project(self._linear, residual, scores, scale=self._score_scale)
        yield Route(
            batch,
            scores,
            routes,
            scale=scale * self._scale,
            bias=weights.tensor(self._correction),
            expert_scales=weights.tensor(self._expert_scales),
            table=weights.tensor(self._table),
            **self._options,
        )
        return routes


def sigmoid_router(config: Any, module: str = "mlp.gate") -> Router:
    """DeepSeek V3's, which many have taken over: with a correction bias, and groups."""
    return Router(
        config,
        module,
        renormalize=bool(config.norm_topk_prob),
        count=config.num_local_experts,
        exact=True,  # Rounding would tip near ties among hundreds of experts.
        correction=f"{module}.e_score_correction_bias",
        scale=config.routed_scaling_factor,
        scoring=Scoring.SIGMOID,
        epsilon=1e-20,
        groups=config.n_group or 1,
        top_groups=config.topk_group or 1,
    )
