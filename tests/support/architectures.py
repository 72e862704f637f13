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
