"""DeepSeek V4: compressed attention, hyper-connections, and some experts chosen by token."""

from functools import partial
from typing import Any

from transformers import DeepseekV4Config

from kvrelay.drafters.mtp import StreamsPredictor
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.compressed import CompressedAttention
from kvrelay.layers.compressor import EntryPlaces
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer, UnsupportedLayerError
from kvrelay.layers.router import Router
from kvrelay.layers.streams import HyperConnection, JoinStreams, SplitStreams
from kvrelay.layers.weights import rms_norm
from kvrelay_kernels.ops import Scoring

# The names that transformers saves it with.
RESAVED = {"attn.kv_norm": "attn.norm", "hc_head_": "hc_head.hc_", "embed": "embed_tokens"}


def build(config: DeepseekV4Config) -> Decoder:
    places, kinds = EntryPlaces(config), config.layer_types or []
    form: dict[str, Any] = {
        "input_norms": ("attn_norm", "ffn_norm"),
        "connection": partial(HyperConnection, config),
    }

    def block(number: int) -> list[Layer]:
        hashed = (config.mlp_layer_types or [])[number] == "hash_moe"
        return [CompressedAttention(config, kinds[number], places), _experts(config, hashed)]

    def predictor() -> StreamsPredictor:
        layers = CompressedAttention(config, "sliding_attention", places), _experts(config, False)
        return StreamsPredictor(config, "mtp.0", layers, BlockForm(rms_norm(config), **form))

    return Decoder(
        config,
        block,
        before_blocks=SplitStreams(config),
        after_blocks=JoinStreams(config, "hc_head"),
        embeddings="embed",
        head="head",
        other_names=RESAVED,
        predictor=predictor,
        **form,
    )


def _experts(config: Any, hashed: bool) -> Layer:
    scorings = {"sqrtsoftplus": Scoring.ROOT_SOFTPLUS, "sigmoid": Scoring.SIGMOID}
    if config.scoring_func not in scorings:
        raise UnsupportedLayerError(f"a scoring_func of {config.scoring_func!r}")
    router = Router(
        config,
        "ffn.gate",
        renormalize=True,
        count=config.n_routed_experts,
        correction="" if hashed else "ffn.gate.bias",
        table="ffn.gate.tid2eid" if hashed else "",
        scale=config.routed_scaling_factor,
        scoring=scorings[config.scoring_func],
        epsilon=1e-20,
    )
    gate, down, up = (f"ffn.shared_experts.w{number}" for number in "123")
    shared = Mlp(config, bias=config.mlp_bias, up=(gate, up), down=down, limit=config.swiglu_limit)
    return Experts(
        config,
        router,
        inner=config.moe_intermediate_size,
        shared=SharedExpert(shared),
        module="ffn.experts",
        up=("w1", "w3"),
        down="w2",
        limit=config.swiglu_limit,
    )
