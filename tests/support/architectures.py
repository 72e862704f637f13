"""A tiny model of each listed architecture, with the features that set it apart turned on."""

from typing import NamedTuple

from tests.support import models


class Case(NamedTuple):
    kind: str
    features: dict
    """Each of these must matter, as must every tensor that a Llama lacks."""
    settings: dict | None = None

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
CASES |= HYBRIDS
