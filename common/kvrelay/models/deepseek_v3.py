"""DeepSeek V3 and R1, and Kimi K2: latent attention, experts after a few dense blocks, and MTP."""

from collections.abc import Callable
from typing import Any

from transformers import DeepseekV3Config

from kvrelay.drafters.mtp import Predictor
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import Mlp, mlp_in
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.layers.router import Router, sigmoid_router
from kvrelay.layers.weights import rms_norm


def build(config: DeepseekV3Config) -> Decoder:
    rope = Rope.from_config(config, interleaved=bool(config.rope_interleave))
    return deepseek(config, lambda number: LatentAttention(config, rope))


def deepseek(
    config: Any,
    mixer: Callable[[int], Layer],
    router: Callable[[Any], Router] = sigmoid_router,
    *,
    bias: bool = False,
    limit: float = 0,
    **decoder_options: Any,
) -> Decoder:
    """The MTP layer is stored as one more block, and `mixer` is asked for that too."""

    def experts() -> Layer:
        inner, count = config.moe_intermediate_size, config.n_shared_experts
        mlp = mlp_in("mlp.shared_experts", config, inner * count, bias=bias, limit=limit)
        return Experts(config, router(config), inner=inner, shared=SharedExpert(mlp), limit=limit)

    def block(number: int) -> list[Layer]:
        kinds = getattr(config, "mlp_layer_types", None)
        sparse = kinds[number] == "sparse" if kinds else number >= config.first_k_dense_replace
        return [mixer(number), experts() if sparse else Mlp(config, bias=bias, limit=limit)]

    def predictor() -> Predictor:
        name, form = f"layers.{config.num_hidden_layers}", BlockForm(rms_norm(config))
        blocks = {name: [mixer(config.num_hidden_layers), experts()]}
        return Predictor(config, blocks, form, module=name, final_norm=f"{name}.shared_head.norm")

    return Decoder(config, block, predictor=predictor, **decoder_options)
