"""The architectures that are served from GGUF, and how llama.cpp's converter stores each."""

from collections.abc import Callable, Mapping
from functools import partial
from typing import NamedTuple

from kvrelay.loader.gguf import config
from kvrelay.loader.gguf.config import Fields
from kvrelay.loader.gguf.header import Header
from kvrelay.loader.gguf.metadata import WAY_OUT, Metadata

# GGUF's name for each module, by transformers' name within its block. A * is an expert's number.
_MODULES = {
    "embed_tokens": "token_embd",
    "norm": "output_norm",
    "lm_head": "output",
    "input_layernorm": "attn_norm",
    "post_attention_layernorm": "ffn_norm",
    **{f"self_attn.{part}_proj": f"attn_{part}" for part in "qkv"},
    **{f"self_attn.{part}_norm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.o_proj": "attn_output",
    **{f"mlp.{part}_proj": f"ffn_{part}" for part in ("gate", "up", "down")},
    **{f"mlp.experts.*.{part}_proj": f"ffn_{part}_exps" for part in ("gate", "up", "down")},
    "mlp.gate": "ffn_gate_inp",
}
_NUMBERED = {"w1": "gate", "w2": "down", "w3": "up"}
_MIXTRAL = _MODULES | {
    "block_sparse_moe.gate": "ffn_gate_inp",
    **{f"block_sparse_moe.experts.*.{n}": f"ffn_{part}_exps" for n, part in _NUMBERED.items()},
}
_PHI = _MODULES | {"self_attn.qkv_proj": "attn_qkv", "mlp.gate_up_proj": "ffn_up"}
_POST_NORM = _MODULES | {"post_attention_layernorm": "post_attention_norm"}
_BOTH_NORMS = _POST_NORM | {
    "pre_feedforward_layernorm": "ffn_norm",
    "post_feedforward_layernorm": "post_ffw_norm",
}
_GPT_OSS = _POST_NORM | {"mlp.router": "ffn_gate_inp", "self_attn.sinks": "attn_sinks.weight"}
_GLM = _MODULES | {
    "mlp.gate_up_proj": "ffn_up",
    "post_self_attn_layernorm": "post_attention_norm",
    "post_mlp_layernorm": "post_ffw_norm",
}
_GLM_MOE = _POST_NORM | {
    "mlp.gate.e_score_correction_bias": "exp_probs_b.bias",
    **{f"mlp.shared_experts.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
}
_LFM = _MODULES | {
    "embedding_norm": "token_embd_norm",
    "operator_norm": "attn_norm",
    "ffn_norm": "ffn_norm",
    **{f"conv.{part}": f"shortconv.{part}" for part in ("conv", "in_proj", "out_proj")},
    **{f"self_attn.{part}_layernorm": f"attn_{part}_norm" for part in "qk"},
    "self_attn.out_proj": "attn_output",
    **{f"feed_forward.{number}": f"ffn_{part}" for number, part in _NUMBERED.items()},
    **{f"feed_forward.experts.*.{n}": f"ffn_{part}_exps" for n, part in _NUMBERED.items()},
    "feed_forward.gate": "ffn_gate_inp",
    "feed_forward.expert_bias": "exp_probs_b.bias",
}
_QWEN3_5 = _POST_NORM | {
    "linear_attn.in_proj_qkv": "attn_qkv",
    "linear_attn.in_proj_z": "attn_gate",
    "linear_attn.in_proj_a": "ssm_alpha",
    "linear_attn.in_proj_b": "ssm_beta",
    "linear_attn.conv1d": "ssm_conv1d",
    "linear_attn.A_log": "ssm_a",
    "linear_attn.dt_bias": "ssm_dt.bias",
    "linear_attn.norm": "ssm_norm",
    "linear_attn.out_proj": "ssm_out",
    **{f"mlp.shared_expert.{part}_proj": f"ffn_{part}_shexp" for part in ("gate", "up", "down")},
    "mlp.shared_expert_gate": "ffn_gate_inp_shexp",
}


class Architecture(NamedTuple):
    model_types: tuple[str, ...]
    """The families that are converted to it. A derived config has the first, unless it says so."""
    fields: Callable[[Metadata], Fields] = config.dense
    modules: Mapping[str, str] = _MODULES
    paired_rows: bool = False
    """In each query and key head, the two dims that RoPE rotates together are adjacent."""
    norms_plus_one: bool = False
    """The 1 that the model adds to each norm's weights has been added already."""
    tiled_heads: bool = False
    """A delta net has the first value head of every key head, then every second one, and so on."""


_with_delta_nets = partial(Architecture, modules=_QWEN3_5, norms_plus_one=True, tiled_heads=True)
ARCHITECTURES = {
    "llama": Architecture(
        ("llama", "mistral", "mixtral"), config.llama, _MIXTRAL, paired_rows=True
    ),
    "smollm3": Architecture(("smollm3",), config.smollm3, paired_rows=True),
    "granite": Architecture(("granite",), config.granite, paired_rows=True),
    "qwen2": Architecture(("qwen2",)),
    "qwen3": Architecture(("qwen3",)),
    "qwen3moe": Architecture(("qwen3_moe",), config.qwen3_moe),
    "qwen3vl": Architecture(("qwen3_vl_text",), config.qwen3_vl),
    "qwen3vlmoe": Architecture(("qwen3_vl_moe_text",), config.qwen3_vl_moe),
    "qwen35": _with_delta_nets(("qwen3_5_text",), config.qwen3_5),
    "qwen35moe": _with_delta_nets(("qwen3_5_moe_text",), config.qwen3_5_moe),
    "gemma2": Architecture(("gemma2",), config.gemma2, _BOTH_NORMS, norms_plus_one=True),
    "gemma3": Architecture(("gemma3_text",), config.gemma3, _BOTH_NORMS, norms_plus_one=True),
    "phi3": Architecture(("phi3",), config.phi3, _PHI),
    "gpt-oss": Architecture(("gpt_oss",), config.gpt_oss, _GPT_OSS),
    "olmo2": Architecture(("olmo3",), config.olmo3, _BOTH_NORMS),
    "glm4": Architecture(("glm4",), config.glm4, _GLM),
    "glm4moe": Architecture(("glm4_moe",), config.glm4_moe, _GLM_MOE),
    "lfm2": Architecture(("lfm2",), config.lfm2, _LFM),
    "lfm2moe": Architecture(("lfm2_moe",), config.lfm2_moe, _LFM),
}


def architecture_of(header: Header) -> Architecture:
    name = header.metadata.get("general.architecture")
    if (kind := header.metadata.get("general.type", "model")) != "model":
        raise header.unsupported(f"its general.type is {kind!r}: give the model's own file")
    if any(key.startswith("prism.hadamard.") for key in header.metadata):
        raise header.unsupported("its weights are rotated: use a plain quantization of the model")
    if not isinstance(name, str) or name not in ARCHITECTURES:
        raise header.unsupported(
            f"its architecture is {name!r}, and GGUF is read only for {', '.join(ARCHITECTURES)}: "
            "use the model's safetensors"
        )
    return ARCHITECTURES[name]


def derive_config(header: Header) -> Fields:
    architecture, file = architecture_of(header), Metadata(header)
    try:
        fields = config.common(file) | architecture.fields(file)
    except (TypeError, ValueError) as error:
        raise header.unsupported(f"a value in its metadata has the wrong type ({error})") from error
    if file.unread:  # It might change the arithmetic.
        raise header.unsupported(f"{file.prefix}{min(file.unread)} is not understood: {WAY_OUT}")
    return {"model_type": architecture.model_types[0]} | fields


def adapt_config(header: Header, given: Fields) -> Fields:
    """From the text model's part of a config.json that lies beside the file."""
    kinds, file = architecture_of(header).model_types, Metadata(header)
    own: Fields = {"hidden_size": file.count("embedding_length"), "num_hidden_layers": file.layers}
    if given["model_type"] not in kinds:
        own = {"model_type": kinds[0]}
    for name, value in own.items():
        if given.get(name, value) != value:
            raise header.unsupported(
                f"its {name} is {value!r}, but the config.json beside it has {given[name]!r}: "
                "move one of them to another folder"
            )
    fields = {name: value for name, value in given.items() if name != "quantization_config"}
    if fields["model_type"] == "gemma3_text":  # The converter drops the embeddings' padding.
        fields["vocab_size"] = file.vocabulary
    return fields
