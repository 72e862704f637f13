"""A tiny model of each listed architecture, with the features that set it apart turned on."""

from typing import NamedTuple

from tests.support import models


class Case(NamedTuple):
    kind: str
    features: dict
    """Each of these must matter, as must every tensor that a Llama lacks."""
    settings: dict | None = None
    block_multiple: int = 1

    def config(self):
        return models.tiny_config(self.kind, **(self.settings or {}) | self.features)

    def model(self):
        return models.random_model(self.kind, **(self.settings or {}) | self.features)


def rope(kind, **settings):
    return {"rope_parameters": {"rope_type": kind, "rope_theta": 500.0} | settings}


TRAINED_ON = {"original_max_position_embeddings": 32}
FACTORS = {"short_factor": [1, 1, 1, 2, 2, 3], "long_factor": [1, 2, 3, 5, 8, 13]}
WINDOW = {"sliding_window": 9}
MULTIPLIERS = {"embedding_multiplier": 3.0, "attention_multiplier": 0.2}
MULTIPLIERS |= {"residual_multiplier": 0.7, "logits_scaling": 1.5}
GEMMA = {"head_dim": 32, "attention_bias": False}

QWEN_HYBRID = models.DELTA_NET | {"head_dim": 32, "num_hidden_layers": 3}
QWEN_HYBRID |= {"layer_types": ["linear_attention", "full_attention", "linear_attention"]}
QWEN_EXPERTS = {"num_experts": 12, "moe_intermediate_size": 24}
QWEN_EXPERTS |= {"shared_expert_intermediate_size": 40}
NEMOTRON = {"mamba_num_heads": 6, "mamba_head_dim": 20, "ssm_state_size": 24, "n_groups": 2}
NEMOTRON |= {"head_dim": 16, "n_routed_experts": 12, "moe_intermediate_size": 24, "chunk_size": 16}
NEMOTRON |= {"moe_shared_expert_intermediate_size": 40, "num_hidden_layers": ...}
GRANITE_MAMBA = {"mamba_n_heads": 6, "mamba_d_state": 24, "mamba_chunk_size": 16}
GRANITE_MAMBA |= {"shared_intermediate_size": 40, "intermediate_size": 24}
GRANITE_MAMBA |= {"layer_types": ["linear_attention", "full_attention"]}
MAMBA = {"num_heads": 6, "head_dim": 32, "state_size": 24, "n_groups": 3, "chunk_size": 16}
MAMBA |= dict.fromkeys(("num_attention_heads", "num_key_value_heads"), ...)
MAMBA |= dict.fromkeys(("max_position_embeddings", "intermediate_size"), ...)
LFM = {"num_hidden_layers": 3, "layer_types": ["conv", "full_attention", "conv"]}

TWO_KINDS = ["sliding_attention", "full_attention"]
GEMMA_4 = {"head_dim": 16, "global_head_dim": 32, "vocab_size_per_layer_input": models.VOCABULARY}
EXPERTS = {"n_routed_experts": 12, "num_experts_per_tok": 3, "moe_intermediate_size": 32}
EXPERTS |= {"first_k_dense_replace": 1}
GROUPS = {"n_group": 3, "topk_group": 2, "routed_scaling_factor": 1.5}
LATENT = {"kv_lora_rank": 64, "q_lora_rank": 32, "num_key_value_heads": 6}
LATENT |= {"qk_rope_head_dim": 32, "qk_nope_head_dim": 24, "v_head_dim": 16}
# With few heads many scores would be zero, and transformers breaks ties in no fixed way.
INDEXED = LATENT | {"index_n_heads": 24, "index_head_dim": 48, "kv_lora_rank": 96}
KIMI = {"linear_num_heads": 3, "linear_head_dim": 40, "num_hidden_layers": 3}
KIMI |= {"num_local_experts": 6, "num_experts_per_tok": 2, "moe_intermediate_size": 32}
STREAMS = {"hc_mult": 3}
COMPRESSED = "compressed_sparse_attention", "heavily_compressed_attention"

HYBRIDS = {
    "qwen3.5": Case("qwen3_5_text", rope("default", partial_rotary_factor=0.5), QWEN_HYBRID),
    "qwen3.5-moe": Case("qwen3_5_moe_text", {"num_experts_per_tok": 2}, QWEN_HYBRID | QWEN_EXPERTS),
    "qwen3-next": Case(
        "qwen3_next",
        {"norm_topk_prob": False, "num_experts_per_tok": 2},
        QWEN_HYBRID | QWEN_EXPERTS | {"mlp_only_layers": [1], "attention_bias": True},
    ),
    "nemotron-h": Case(
        "nemotron_h",
        {"n_group": 3, "routed_scaling_factor": 2.5, "norm_topk_prob": False},
        NEMOTRON | {"hybrid_override_pattern": "ME*-M", "num_experts_per_tok": 3},
    ),
    "nemotron-latent": Case(
        "nemotron_h",
        {"time_step_limit": (0.6, 0.9)},
        NEMOTRON | {"hybrid_override_pattern": "E*ME", "moe_latent_size": 40, "mlp_bias": True},
    ),
    "granite-hybrid": Case(
        "granitemoehybrid", MULTIPLIERS, GRANITE_MAMBA | {"num_local_experts": 5}
    ),
    "granite-hybrid-dense": Case(
        "granitemoehybrid",
        {"position_embedding_type": "rope"},
        GRANITE_MAMBA | {"num_local_experts": 0, "mamba_proj_bias": True},
    ),
    "lfm2": Case("lfm2", {}, LFM | {"conv_bias": True, "block_multiple_of": 8}),
    "lfm2-moe": Case(
        "lfm2_moe",
        {"routed_scaling_factor": 1.5, "num_experts_per_tok": 2},
        LFM | {"num_experts": 6, "moe_intermediate_size": 24, "num_dense_layers": 0},
    ),
    "mamba2": Case("mamba2", {}, MAMBA),
    "kimi-linear": Case(
        "kimi_linear",
        {"routed_scaling_factor": 1.5},
        LATENT | KIMI | {"layer_types": ["linear_attention", "full_attention", "linear_attention"]},
    ),
    "glm5-next": Case(
        "glm5_next_text",
        {"index_topk": 16, "swiglu_limit": 1.0, "linear_lower_bound": -0.2},
        INDEXED
        | EXPERTS
        | STREAMS
        | {"index_kpool": 4, "qk_rope_head_dim": 0, "linear_num_heads": 3, "linear_head_dim": 40}
        | {"num_hidden_layers": 3, "mlp_layer_types": ["dense", "sparse", "sparse"]}
        | {"layer_types": ["indexed_attention", "linear_attention", "indexed_attention"]},
        block_multiple=2,
    ),
    "deepseek-v4": Case(
        "deepseek_v4",
        WINDOW | {"index_topk": 5, "swiglu_limit": 1.0, "hc_sinkhorn_iters": 1},
        EXPERTS
        | STREAMS
        | {"head_dim": 64, "num_key_value_heads": 1, "partial_rotary_factor": 0.25}
        | {
            "q_lora_rank": 32,
            "o_groups": 3,
            "o_lora_rank": 16,
            "index_n_heads": 24,
            "index_head_dim": 32,
        }
        | {"compress_rates": dict(zip(COMPRESSED, (4, 12), strict=True)), "intermediate_size": ...}
        | {"num_hidden_layers": 4, "layer_types": [*COMPRESSED, "sliding_attention", COMPRESSED[0]]}
        | {"mlp_layer_types": ["hash_moe", "moe", "moe", "moe"]},
        block_multiple=2,
    ),
}
LARGE = {
    "gpt-oss": Case(
        "gpt_oss",
        WINDOW | {"swiglu_limit": 1.5, "num_experts_per_tok": 2},
        {"num_local_experts": 6, "head_dim": 32, "intermediate_size": 64},
    ),
    "gemma4": Case(
        "gemma4_text",
        WINDOW | {"final_logit_softcapping": 3.0},
        GEMMA_4
        | {"num_kv_shared_layers": 2, "use_double_wide_mlp": True, "num_hidden_layers": 4}
        | {"layer_types": TWO_KINDS * 2, "hidden_size_per_layer_input": 8},
    ),
    "gemma4-moe": Case(
        "gemma4_text",
        WINDOW,
        GEMMA_4
        | {"attention_k_eq_v": True, "num_key_value_heads": 6, "num_global_key_value_heads": 2}
        | {"layer_types": TWO_KINDS, "hidden_size_per_layer_input": 0, "enable_moe_block": True}
        | {"num_experts": 6, "top_k_experts": 2, "moe_intermediate_size": 24},
    ),
    "glm4-moe": Case(
        "glm4_moe",
        {"routed_scaling_factor": 1.5, "n_group": 3},
        EXPERTS | {"head_dim": 32, "attention_bias": True, "use_qk_norm": True},
    ),
    "minimax-m2": Case(
        "minimax_m2",
        rope("default", partial_rotary_factor=0.5),
        {"num_local_experts": 6, "num_experts_per_tok": 2, "head_dim": 32},
    ),
    "llama4": Case(
        "llama4_text",
        {
            "attention_chunk_size": 13,
            "floor_scale": 10,
            "attn_scale": 0.5,
            "num_experts_per_tok": 2,
        },
        {"no_rope_layers": [1, 0], "moe_layers": [0], "num_local_experts": 5}
        | {"head_dim": 32, "intermediate_size_mlp": 64},
    ),
    "mimo-v2": Case(
        "mimo_v2_flash",
        WINDOW | {"attention_value_scale": 0.5},
        {"num_attention_heads": 8, "head_dim": 48, "v_head_dim": 32, "layer_types": TWO_KINDS}
        | {"n_routed_experts": 12, "moe_intermediate_size": 32, "num_experts_per_tok": 3},
    ),
    "deepseek-v2": Case(
        "deepseek_v2",
        {"topk_method": "group_limited_greedy", "routed_scaling_factor": 2.0},
        LATENT | EXPERTS | {"q_lora_rank": None, "n_group": 3, "topk_group": 1},
    ),
    "deepseek-v3": Case(
        "deepseek_v3",
        rope("yarn", factor=128.0, mscale=1.0, mscale_all_dim=1.0, **TRAINED_ON)
        | {"rope_interleave": False},
        LATENT | EXPERTS | GROUPS | {"kv_lora_rank": 320, "attention_bias": True},
    ),
    "mistral4": Case(
        "mistral4",
        {"n_group": 3, "routed_scaling_factor": 2.0}
        | rope("yarn", factor=128.0, llama_4_scaling_beta=0.5, **TRAINED_ON),
        LATENT | EXPERTS,
    ),
    "deepseek-v3.2": Case("deepseek_v32", {"index_topk": 12}, INDEXED | EXPERTS | GROUPS),
    "glm-5": Case(
        "glm_moe_dsa",
        {"index_topk": 12},
        INDEXED | EXPERTS | {"num_hidden_layers": 3, "indexer_types": ["full", "full", "shared"]},
    ),
}
CASES = {
    "llama-biases": Case("llama", {}, {"attention_bias": True, "mlp_bias": True, "head_dim": 24}),
    "llama-linear": Case("llama", rope("linear", factor=4.0), {"tie_word_embeddings": True}),
    "llama-3": Case(
        "llama", rope("llama3", factor=8.0, low_freq_factor=1.0, high_freq_factor=4.0, **TRAINED_ON)
    ),
    "mistral": Case("mistral", WINDOW),
    "qwen2": Case("qwen2", {"use_sliding_window": True}, WINDOW | {"max_window_layers": 1}),
    "qwen3": Case("qwen3", rope("yarn", factor=128.0, **TRAINED_ON), {"head_dim": 32}),
    "qwen3-moe": Case(
        "qwen3_moe",
        {"norm_topk_prob": True, "num_experts_per_tok": 3},
        {
            "num_experts": 9,
            "moe_intermediate_size": 40,
            "mlp_only_layers": [1],
            "num_hidden_layers": 3,
        },
    ),
    "gemma2": Case(
        "gemma2",
        WINDOW
        | {
            "attn_logit_softcapping": 2.0,
            "final_logit_softcapping": 3.0,
            "query_pre_attn_scalar": 20,
        },
        GEMMA,
    ),
    "qwen3-vl": Case("qwen3_vl_text", {}, {"head_dim": 16, "attention_bias": True}),
    "qwen3-vl-moe": Case(
        "qwen3_vl_moe_text",
        {"num_experts_per_tok": 2},
        {"head_dim": 16, "num_experts": 6, "moe_intermediate_size": 24, "mlp_only_layers": [0]},
    ),
    "gemma3": Case(
        "gemma3_text",
        WINDOW
        | {
            "rope_parameters": {
                "full_attention": rope("linear", factor=8.0)["rope_parameters"],
                "sliding_attention": {"rope_type": "default", "rope_theta": 50.0},
            }
        },
        GEMMA
        | {"layer_types": ["sliding_attention", "full_attention"], "query_pre_attn_scalar": 32},
    ),
    "phi3": Case(
        "phi3", WINDOW | rope("longrope", partial_rotary_factor=0.75, **FACTORS), TRAINED_ON
    ),
    "glm": Case("glm", rope("default", partial_rotary_factor=0.25), {"head_dim": 32}),
    "glm4": Case("glm4", {}, {"head_dim": 32}),
    "olmo3": Case("olmo3", WINDOW, {"layer_types": ["sliding_attention", "full_attention"]}),
    "smollm3": Case("smollm3", {"no_rope_layers": [1, 0]}, {"tie_word_embeddings": False}),
    "granite": Case("granite", MULTIPLIERS),
    "mixtral": Case("mixtral", WINDOW | {"num_experts_per_tok": 3}, {"num_local_experts": 5}),
    "gpt2": Case("gpt2", {"scale_attn_by_inverse_layer_idx": True}),
}
CASES |= HYBRIDS | LARGE

# What each family is published as. `make docs` lists them in docs/models.md, in this order.
PUBLISHED = {
    "llama": "Llama 2 and 3, SmolLM 1 and 2",
    "llama4_text": "Llama 4",
    "smollm3": "SmolLM3",
    "mistral": "Mistral",
    "mixtral": "Mixtral",
    "mistral4": "Mistral Small 4",
    "qwen2": "Qwen 2 and 2.5",
    "qwen3": "Qwen 3",
    "qwen3_moe": "Qwen 3",
    "qwen3_vl_text": "Qwen3-VL",
    "qwen3_vl_moe_text": "Qwen3-VL",
    "qwen3_next": "Qwen3-Next",
    "qwen3_5_text": "Qwen 3.5 and later",
    "qwen3_5_moe_text": "Qwen 3.5 and later",
    "deepseek_v2": "DeepSeek V2",
    "deepseek_v3": "DeepSeek V3 and R1, Kimi K2 to K2.6",
    "deepseek_v32": "DeepSeek V3.2",
    "deepseek_v4": "DeepSeek V4",
    "kimi_linear": "Kimi Linear",
    "glm": "GLM-4, in its `-hf` builds",
    "glm4": "GLM-4, in its `0414` builds",
    "glm4_moe": "GLM-4.5 to 4.7",
    "glm_moe_dsa": "GLM-5",
    "glm5_next_text": "GLM's hybrid",
    "gpt_oss": "gpt-oss",
    "gemma2": "Gemma 2",
    "gemma3_text": "Gemma 3",
    "gemma4_text": "Gemma 4",
    "minimax_m2": "MiniMax M2",
    "mimo_v2_flash": "MiMo V2 Flash",
    "nemotron_h": "Nemotron-H and Nemotron 3",
    "granite": "Granite 3, dense",
    "granitemoehybrid": "Granite 4",
    "lfm2": "LFM2 and LFM2.5",
    "lfm2_moe": "LFM2",
    "olmo3": "Olmo 3",
    "phi3": "Phi-3 and Phi-4",
    "mamba2": "Mamba 2 in transformers' format, with a context of 1,048,576",
    "gpt2": "GPT-2",
}
