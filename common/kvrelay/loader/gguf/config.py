"""Derives the fields of config.json from GGUF metadata: those of every model, and of each family.

Where the file leaves a setting out, it has the value that the family's published models have.
"""

import math
from typing import Any

from gguf import ExpertGatingFuncType

from kvrelay.loader.gguf.metadata import Metadata

Fields = dict[str, Any]

ROPE_TENSORS = "rope_freqs.weight", "rope_factors_short.weight", "rope_factors_long.weight"
_MISTRAL_V01 = {"model_type": "mistral", "sliding_window": 4096}
_YARN = {"attention_factor": "attn_factor"} | {n: n for n in ("beta_fast", "beta_slow", "truncate")}


def common(file: Metadata) -> Fields:
    heads = file.count("attention.head_count")
    kv_heads = file.get("attention.head_count_kv", heads)
    if isinstance(kv_heads, list) and len(set(kv_heads) - {0}) == 1:  # 0 is for no attention.
        kv_heads = max(kv_heads)
    file.expect("attention.value_length", file.head_dim)
    file.expect("attention.causal", True)
    file.get("vocab_size", None)  # The embeddings give it.
    return {
        "vocab_size": file.vocabulary,
        "num_hidden_layers": file.layers,
        "hidden_size": file.count("embedding_length"),
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "head_dim": file.head_dim,
        "max_position_embeddings": file.count("context_length"),
        "rms_norm_eps": file.get("attention.layer_norm_rms_epsilon"),
        "tie_word_embeddings": "output.weight" not in file.header.tensors,
        **dict.fromkeys(("bos_token_id", "eos_token_id", "pad_token_id")),
    }


def dense(file: Metadata, *, partial: bool = False) -> Fields:
    return {
        "intermediate_size": file.count("feed_forward_length"),
        "attention_bias": file.has_tensor("attn_output.bias"),
        "mlp_bias": file.has_tensor("ffn_down.bias"),
        "rope_parameters": _rope(file, partial),
    }


def llama(file: Metadata) -> Fields:
    if not file.get("expert_count", 0):
        file.expect("expert_used_count", 0)
        return dense(file) | (_MISTRAL_V01 if _is_mistral_v01(file) else {})
    return dense(file) | _experts(file, "num_local_experts") | {"model_type": "mixtral"}


def granite(file: Metadata) -> Fields:
    file.expect("rope.scaling.finetuned", True)  # False stands for no RoPE at all.
    return dense(file) | {
        "attention_multiplier": file.get("attention.scale", file.head_dim**-0.5),
        "embedding_multiplier": file.get("embedding_scale", 1.0),
        "residual_multiplier": file.get("residual_scale", 1.0),
        "logits_scaling": file.get("logit_scale"),
    }


def smollm3(file: Metadata) -> Fields:
    rotates = file.get("attention.rope_pattern", _all_but_each(4, file.layers))
    return dense(file) | {"no_rope_layers": list(map(int, rotates))}


def phi3(file: Metadata) -> Fields:
    trained_on = file.count("rope.scaling.original_context_length", file.count("context_length"))
    return dense(file, partial=True) | {
        "sliding_window": file.get("attention.sliding_window", 0) or None,
        "original_max_position_embeddings": trained_on,
    }


def gemma2(file: Metadata) -> Fields:
    cap = {"attn_logit_softcapping": file.get("attn_logit_softcapping")}
    return _gemma(file, period=2, layers_of_27b=46) | cap


def gemma3(file: Metadata) -> Fields:
    return _gemma(file, period=6, layers_of_27b=62) | _two_ropes(file, 10000.0)


def olmo3(file: Metadata) -> Fields:
    return dense(file) | _windows(file, period=4) | _two_ropes(file, file.get("rope.freq_base"))


def glm4(file: Metadata) -> Fields:
    return dense(file, partial=True) | {
        "attention_bias": file.has_tensor("attn_q.bias", "attn_qkv.bias")
    }


def glm4_moe(file: Metadata) -> Fields:
    return {
        **glm4(file),
        **_sigmoid_experts(file, "n_routed_experts"),
        "first_k_dense_replace": file.get("leading_dense_block_count", 0),
        "n_shared_experts": file.count("expert_shared_count"),
        "n_group": file.count("expert_group_count", 1),
        "topk_group": file.count("expert_group_used_count", 1),
        "norm_topk_prob": file.get("expert_weights_norm", False),
        "use_qk_norm": file.has_tensor("attn_q_norm.weight"),
    }


def lfm2(file: Metadata) -> Fields:
    attends = file.get("attention.head_count_kv")
    return dense(file) | {
        "layer_types": ["full_attention" if each else "conv" for each in attends],
        "conv_L_cache": file.count("shortconv.l_cache"),
        "norm_eps": file.get("attention.layer_norm_rms_epsilon"),
        "block_auto_adjust_ff_dim": False,  # The file has the adjusted size.
    }


def lfm2_moe(file: Metadata) -> Fields:
    return {
        **lfm2(file),
        **_sigmoid_experts(file, "num_experts"),
        "num_dense_layers": file.get("leading_dense_block_count", 0),
        "use_expert_bias": file.has_tensor("exp_probs_b.bias"),
    }


def gpt_oss(file: Metadata) -> Fields:
    fields = dense(file) | _experts(file, "num_local_experts") | _windows(file, period=2)
    if fields["rope_parameters"]["rope_type"] == "yarn":
        fields["rope_parameters"].setdefault("truncate", False)
    return fields | {"intermediate_size": file.count("expert_feed_forward_length")}


def qwen3_moe(file: Metadata) -> Fields:
    return {
        **dense(file),
        **_experts(file, "num_experts"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "norm_topk_prob": True,
    }


def qwen3_vl(file: Metadata) -> Fields:
    _skip_images(file)
    return dense(file)


def qwen3_vl_moe(file: Metadata) -> Fields:
    _skip_images(file)
    return qwen3_moe(file)


def qwen3_5(file: Metadata) -> Fields:
    return _delta_nets(file) | {"intermediate_size": file.count("feed_forward_length")}


def qwen3_5_moe(file: Metadata) -> Fields:
    file.get("feed_forward_length", None)  # No layer is dense.
    return {
        **_delta_nets(file),
        **_experts(file, "num_experts"),
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "shared_expert_intermediate_size": file.count("expert_shared_feed_forward_length"),
    }


def _skip_images(file: Metadata) -> None:
    for key in ("rope.dimension_sections", "n_deepstack_layers"):
        file.get(key, None)


def _delta_nets(file: Metadata) -> Fields:
    _skip_images(file)
    usual = _all_but_each(file.count("full_attention_interval", 4), file.layers)
    recurrent = file.get("attention.recurrent_layers", usual)[: file.layers]
    heads = file.count("ssm.time_step_rank")
    return {
        "layer_types": ["linear_attention" if each else "full_attention" for each in recurrent],
        "linear_conv_kernel_dim": file.count("ssm.conv_kernel"),
        "linear_num_key_heads": file.count("ssm.group_count"),
        "linear_key_head_dim": file.count("ssm.state_size"),
        "linear_num_value_heads": heads,
        "linear_value_head_dim": file.count("ssm.inner_size") // heads,
        "attention_bias": file.has_tensor("attn_output.bias"),
        "rope_parameters": _rope(file, partial=True),
    }


def _is_mistral_v01(file: Metadata) -> bool:
    """Its file passes for a Llama's and lacks its window. Later versions have another RoPE base."""
    keys = "block_count", "feed_forward_length", "context_length", "rope.freq_base"
    return [file.get(key, None) for key in keys] == [32, 14336, 32768, 10000]


def _gemma(file: Metadata, period: int, layers_of_27b: int) -> Fields:
    """The file lacks the scale of the scores, which only in the 27B models is not by `head_dim`."""
    width = file.count("embedding_length") // file.count("attention.head_count")
    return {
        **dense(file),
        **_windows(file, period),
        "query_pre_attn_scalar": width if file.layers == layers_of_27b else file.head_dim,
        "final_logit_softcapping": file.get("final_logit_softcapping", None),
    }


def _windows(file: Metadata, period: int) -> Fields:
    slides = file.get("attention.sliding_window_pattern", period)
    if isinstance(slides, int):
        slides = _all_but_each(slides, file.layers)
    return {
        "sliding_window": file.count("attention.sliding_window"),
        "layer_types": ["sliding_attention" if each else "full_attention" for each in slides],
    }


def _all_but_each(period: int, layers: int) -> list[bool]:
    return [not period or (number + 1) % period != 0 for number in range(layers)]


def _experts(file: Metadata, count_field: str) -> Fields:
    count, used = file.count("expert_count"), file.count("expert_used_count")
    return {count_field: count, "num_experts_per_tok": used}


def _sigmoid_experts(file: Metadata, count_field: str) -> Fields:
    file.expect("expert_gating_func", ExpertGatingFuncType.SIGMOID)
    return _experts(file, count_field) | {
        "moe_intermediate_size": file.count("expert_feed_forward_length"),
        "routed_scaling_factor": file.get("expert_weights_scale", 1.0),
    }


def _two_ropes(file: Metadata, usual_theta: float) -> Fields:
    """The layers with a window have a RoPE of their own, which is never scaled."""
    local = {"rope_type": "default", "rope_theta": file.get("rope.freq_base_swa", usual_theta)}
    return {"rope_parameters": {"full_attention": _rope(file, False), "sliding_attention": local}}


def _rope(file: Metadata, partial: bool) -> Fields:
    rope: Fields = {"rope_type": "default", "rope_theta": file.get("rope.freq_base", 10000.0)}
    if partial:
        dims = file.count("rope.dimension_count", file.head_dim)
        share = dims / file.head_dim  # Its product with head_dim is later rounded down.
        exact = int(share * file.head_dim) == dims
        rope["partial_rotary_factor"] = share if exact else math.nextafter(share, 1)
    else:
        file.expect("rope.dimension_count", file.head_dim)
    kind, header = file.get("rope.scaling.type", "none"), file.header
    match kind, [header.floats(name) for name in ROPE_TENSORS if name in header.tensors]:
        case "none", []:
            return rope
        case "linear", []:
            return rope | {"rope_type": kind, "factor": file.get("rope.scaling.factor")}
        case "yarn", []:
            given = {name: file.get(f"rope.scaling.yarn_{k}", None) for name, k in _YARN.items()}
            return {
                **rope,
                **{name: value for name, value in given.items() if value is not None},
                **_stretch(kind, file.count("rope.scaling.original_context_length")),
                "factor": file.get("rope.scaling.factor"),
            }
        case "none", [divisors] if ROPE_TENSORS[0] in header.tensors:
            # Llama 3's scaling is stored as a divisor for each frequency. LongRoPE has just that
            # form, and with one context it has no other effect.
            factors = {"short_factor": divisors, "long_factor": divisors}
            plain = {"factor": 1.0, "attention_factor": 1.0}
            return rope | factors | plain | _stretch("longrope", file.count("context_length"))
        case "none" | "longrope", [short, long] if ROPE_TENSORS[0] not in header.tensors:
            trained_on = file.count("rope.scaling.original_context_length")
            return {
                **rope,
                **_stretch("longrope", trained_on),
                "short_factor": short,
                "long_factor": long,
                "factor": file.count("context_length") / trained_on,
                "attention_factor": file.get("rope.scaling.attn_factor", 1.0),
            }
    raise header.unsupported(f"its RoPE scaling, of type {kind!r}, is in no known form")


def _stretch(kind: str, trained_on: int) -> Fields:
    return {"rope_type": kind, "original_max_position_embeddings": trained_on}
