"""Nemotron-H and Nemotron 3: each block is one layer, of Mamba 2, attention, an MLP or experts."""

from transformers import NemotronHConfig

from kvrelay.drafters.mtp import Predictor
from kvrelay.layers.attention import Attention
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts, SharedExpert
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.recurrent import Heads
from kvrelay.layers.rope import NO_ROPE
from kvrelay.layers.router import sigmoid_router
from kvrelay.layers.weights import Linear, NormWeights, Projection, Stacked
from kvrelay.models import mamba2


def build(config: NemotronHConfig) -> Decoder:
    norm = NormWeights(config.hidden_size, config.layer_norm_epsilon)

    def predictor() -> Predictor:
        blocks = {
            f"mtp.layers.{n}": [_layer(config, kind)]
            for n, kind in enumerate(config.mtp_layers_block_type or ())
        }
        form, last = BlockForm(norm, ["norm"]), f"mtp.layers.{len(blocks) - 1}.final_layernorm"
        return Predictor(config, blocks, form, module="mtp.layers.0", final_norm=last)

    return Decoder(
        config,
        lambda number: [_layer(config, config.layer_types[number])],
        norm=norm,
        input_norms=("norm",),
        embeddings="embeddings",
        final_norm="norm_f",
        predictor=predictor,
    )


def _layer(config: NemotronHConfig, kind: str) -> Layer:
    if kind == "linear_attention":
        sizes = config.n_groups, config.ssm_state_size, config.mamba_head_dim
        return mamba2.mixer(config, Heads(config.mamba_num_heads, *sizes), config.mamba_hidden_act)
    if kind == "full_attention":
        return Attention(
            config, NO_ROPE, qkv=[f"mixer.{n}_proj" for n in "qkv"], out="mixer.o_proj"
        )
    return _experts(config) if kind == "moe" else _mlp(config, "mixer", config.intermediate_size)


def _mlp(config: NemotronHConfig, module: str, inner: int) -> Mlp:
    act, up, down = config.mlp_hidden_act, [f"{module}.up_proj"], f"{module}.down_proj"
    return Mlp(
        config, activation=act, inner=inner, bias=config.mlp_bias, gated=False, up=up, down=down
    )


def _experts(config: NemotronHConfig) -> Experts:
    hidden, narrow, bias = config.hidden_size, config.moe_latent_size or 0, config.mlp_bias
    into = Linear(["mixer.fc1_latent_proj"], hidden, [Projection(narrow)], bias)
    back = Linear(["mixer.fc2_latent_proj"], narrow, [Projection(hidden)], bias)
    shared = _mlp(config, "mixer.shared_experts", config.moe_shared_expert_intermediate_size)
    return Experts(
        config,
        sigmoid_router(config, "mixer.gate"),
        inner=config.moe_intermediate_size,
        activation=config.mlp_hidden_act,
        shared=SharedExpert(shared),
        latent=(into, back) if narrow else None,
        module="mixer.experts",
        up=["up_proj"],
        stacked=(Stacked("up_proj"), Stacked("down_proj")),
    )
