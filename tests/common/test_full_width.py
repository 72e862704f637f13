"""One layer of each kind at a large model's real width, with few experts and a small vocabulary."""

import gc

import pytest
import torch
from transformers import AutoConfig

from kvrelay.engine.memory_profile import MemoryProfile
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime import host
from tests.support import models
from tests.support.engines import C_BACKENDS, distance, load_engine

TWO_KINDS = {"num_hidden_layers": 2, "layer_types": ["sliding_attention", "full_attention"]}
EXPERTS = {"n_routed_experts": 4, "num_experts_per_tok": 2, "n_group": 1, "topk_group": 1}
ONE = EXPERTS | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
LINEAR = ONE | {"num_hidden_layers": 2, "mlp_layer_types": ["sparse"] * 2}
YARN = {"rope_type": "yarn", "factor": 40.0, "original_max_position_embeddings": 4096}
YARN |= {"rope_theta": 10000.0, "mscale": 1.0, "mscale_all_dim": 1.0}
# The config classes default to a real model's sizes.
WIDE = {
    "gpt_oss": TWO_KINDS | {"num_local_experts": 4},
    "gemma4_text": {"num_hidden_layers": 4, "layer_types": TWO_KINDS["layer_types"] * 2}
    | {
        "num_kv_shared_layers": 2,
        "vocab_size_per_layer_input": models.VOCABULARY,
        "sliding_window": 128,
    }
    | {"attention_k_eq_v": True, "num_global_key_value_heads": 1}
    | {
        "enable_moe_block": True,
        "num_experts": 8,
        "top_k_experts": 4,
        "moe_intermediate_size": 704,
    },
    "glm4_moe": ONE | {"head_dim": 128},
    "minimax_m2": {"num_hidden_layers": 1, "num_local_experts": 8, "rotary_dim": 64},
    "llama4_text": {"num_hidden_layers": 2, "num_local_experts": 2, "attention_chunk_size": 128}
    | {"no_rope_layers": [1, 0], "moe_layers": [0]},
    "mimo_v2_flash": TWO_KINDS | EXPERTS | {"mlp_layer_types": ["sparse"] * 2},
    "deepseek_v2": ONE
    | {"hidden_size": 2048, "num_attention_heads": 16, "q_lora_rank": None}
    | {"moe_intermediate_size": 1408},
    "deepseek_v3": ONE | {"rope_parameters": YARN, "max_position_embeddings": 163840},
    "mistral4": ONE,
    "kimi_linear": {"num_hidden_layers": 2, "num_local_experts": 8}
    | {"layer_types": ["linear_attention", "full_attention"]},
    "deepseek_v32": ONE | {"index_topk": 128},
    "glm_moe_dsa": LINEAR | {"index_topk": 128, "indexer_types": ["full", "shared"]},
    "glm5_next_text": LINEAR
    | {"index_topk": 64, "layer_types": ["linear_attention", "indexed_attention"]},
    "deepseek_v4": LINEAR
    | {"index_topk": 16, "num_hidden_layers": 3, "mlp_layer_types": ["hash_moe", "moe", "moe"]}
    | {
        "layer_types": [
            "sliding_attention",
            "compressed_sparse_attention",
            "heavily_compressed_attention",
        ]
    },
}


@pytest.mark.thorough
@pytest.mark.parametrize("kind", WIDE)
def test_logits_agree_with_transformers(tmp_path, kind):
    gc.collect()  # The oracles before this one are in reference cycles, and take gigabytes.
    host.return_freed_memory()
    torch.manual_seed(0)
    small = {
        "vocab_size": models.VOCABULARY,
        "pad_token_id": None,
        "bos_token_id": 1,
        "eos_token_id": 2,
    }
    oracle = models.model_for(AutoConfig.for_model(kind, **small | WIDE[kind]))
    for name, table in oracle.named_buffers():
        if name.endswith("tid2eid"):
            table += torch.rand(len(table), 4).argsort()[:, :2]
    engine = load_engine(models.save(oracle, tmp_path), kv_tokens=256, max_num_seqs=1, threads=2)
    (tmp_path / "model.safetensors").unlink()
    assert distance(engine, oracle, length=140, count=2) < 1e-3


@pytest.mark.parametrize(
    ("kind", "kv_dtype", "each"),
    [
        ("deepseek_v3", "bf16", 70_272),
        ("deepseek_v3", "fp8", 35_868),
        ("deepseek_v4", "bf16", 10_368),
    ],
)
def test_the_cache_of_a_token(tmp_path, kind, kv_dtype, each):
    settings = EngineSettings(load_format="random", kv_dtype=kv_dtype)
    files = Checkpoint(tmp_path, {"model_type": kind, "n_routed_experts": 16})
    profile = MemoryProfile(files, settings, C_BACKENDS[0])
    of_every_position = sum(not spec.window for spec in profile.groups)
    assert of_every_position * profile.layout.block_bytes == each * settings.block_size


def test_a_gpus_pool_leaves_room_for_the_rotations_of_a_very_long_context(tmp_path):
    config = {"model_type": "llama4_text", "max_position_embeddings": 10 << 20}
    settings = EngineSettings(load_format="random", tensor_parallel=8)
    profile = MemoryProfile(Checkpoint(tmp_path, config), settings, C_BACKENDS[0])
    profile.on_gpu, rank, memory = True, profile.ranks[0], 80 << 30
    capacity = profile.capacity(memory, memory)
    held = profile.loader.size(rank).bytes + capacity.blocks * profile.block_bytes(rank)
    assert profile.loader.floats_per_position == 128  # Its layers without RoPE have no table.
    rotations = 4 * 128 * capacity.max_context
    assert 0.9 * memory < held + rotations < memory - profile.gpu_working_bytes(0)
