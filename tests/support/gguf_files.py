"""GGUF files of tiny models, laid out as llama.cpp's converter lays them out."""

import re
import tempfile
from collections import defaultdict
from dataclasses import dataclass, replace
from typing import NamedTuple

import gguf
import numpy as np
import torch
from gguf import GGMLQuantizationType as Kind
from gguf import TokenType
from safetensors.torch import load_file
from transformers.convert_slow_tokenizer import bytes_to_unicode

from tests.support import models
from tests.support.architectures import CASES, GEMMA, LFM, TRAINED_ON, WINDOW, Case, rope


class Family(NamedTuple):
    architecture: str
    case: Case


_GEMMA_2 = WINDOW | {"attn_logit_softcapping": 2.0, "final_logit_softcapping": 3.0}
_GEMMA = GEMMA | {"query_pre_attn_scalar": 32}
_QWEN_EXPERTS = {"num_experts": 9, "moe_intermediate_size": 40}
_GPT_OSS = CASES["gpt-oss"]
# Each has only settings that GGUF records, or that the family's published models share.
FAMILIES = {
    **{n: Family("llama", CASES[n]) for n in ("llama-biases", "llama-linear", "llama-3")},
    "mistral": Family("llama", Case("mistral", {"sliding_window": None})),
    "mixtral": Family("llama", CASES["mixtral"]._replace(features={"num_experts_per_tok": 3})),
    "smollm3": Family("smollm3", CASES["smollm3"]),
    "granite": Family("granite", CASES["granite"]),
    "qwen2": Family("qwen2", Case("qwen2", rope("default"))),
    "qwen3": Family("qwen3", CASES["qwen3"]),
    "qwen3-moe": Family("qwen3moe", CASES["qwen3-moe"]._replace(settings=_QWEN_EXPERTS)),
    "qwen3.5": Family("qwen35", CASES["qwen3.5"]),
    "qwen3.5-moe": Family("qwen35moe", CASES["qwen3.5-moe"]),
    "gemma2": Family("gemma2", Case("gemma2", _GEMMA_2, _GEMMA)),
    "gemma3": Family(
        "gemma3",
        CASES["gemma3"]._replace(settings=_GEMMA | {"num_hidden_layers": 6, "vocab_size": 259}),
    ),
    "qwen3-vl": Family("qwen3vl", CASES["qwen3-vl"]),
    "qwen3-vl-moe": Family(
        "qwen3vlmoe", CASES["qwen3-vl-moe"]._replace(settings=_QWEN_EXPERTS | {"head_dim": 16})
    ),
    "olmo3": Family("olmo2", CASES["olmo3"]),
    "glm4": Family("glm4", CASES["glm4"]),
    "glm4-moe": Family("glm4moe", CASES["glm4-moe"]),
    "lfm2": Family("lfm2", CASES["lfm2"]._replace(settings=LFM | {"block_multiple_of": 8})),
    "lfm2-moe": Family("lfm2moe", CASES["lfm2-moe"]._replace(features={"num_experts_per_tok": 2})),
    "phi3": Family("phi3", CASES["phi3"]),
    "gpt-oss": Family(
        "gpt-oss",
        _GPT_OSS._replace(
            features=WINDOW
            | {"num_experts_per_tok": 2}
            | rope("yarn", factor=128.0, truncate=False, **TRAINED_ON)
        ),
    ),
}
_KEYS = {
    "block_count": "num_hidden_layers",
    "context_length": "max_position_embeddings",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attention.rope_pattern": "no_rope_layers",
    "attention.scale": "attention_multiplier",
    "embedding_scale": "embedding_multiplier",
    "residual_scale": "residual_multiplier",
    "logit_scale": "logits_scaling",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
    "expert_shared_count": "n_shared_experts",
    "expert_group_count": "n_group",
    "expert_group_used_count": "topk_group",
    "expert_weights_scale": "routed_scaling_factor",
    "leading_dense_block_count": "first_k_dense_replace",
    "shortconv.l_cache": "conv_L_cache",
    "ssm.conv_kernel": "linear_conv_kernel_dim",
    "ssm.state_size": "linear_key_head_dim",
    "ssm.group_count": "linear_num_key_heads",
    "ssm.time_step_rank": "linear_num_value_heads",
}
_FLOAT_SCALES = {Kind.Q2_K: (80, 82), Kind.Q3_K: (108,), Kind.Q6_K: (208,)}
_FLOAT_SCALES |= dict.fromkeys((Kind.Q4_K, Kind.Q5_K), (0, 2))
"""Where in a block of a K-quant its float16 are."""


@dataclass(frozen=True)
class Contents:
    architecture: str
    metadata: dict
    tensors: dict
    """Arrays of floats, or pairs of a kind and its bytes."""

    def write(self, path, **options):
        writer = gguf.GGUFWriter(path, self.architecture, **options)
        for key, value in self.metadata.items():
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
        for name, tensor in self.tensors.items():
            kind, data = tensor if isinstance(tensor, tuple) else (None, tensor)
            writer.add_tensor(name, np.ascontiguousarray(data), raw_dtype=kind)
        writer.write_header_to_file()
        writer.write_kv_data_to_file()
        writer.write_tensors_to_file()
        writer.close()
        return path

    def changed(self, metadata=None, tensors=None):
        """A value of None removes its key."""
        own = self.metadata | (metadata or {}), self.tensors | (tensors or {})
        kept = ({key: value for key, value in each.items() if value is not None} for each in own)
        return Contents(self.architecture, *kept)

    def quantized(self, usual, **by_module):
        """With random blocks in each matrix whose rows are whole blocks, except for routers."""
        tensors = {}
        for seed, (name, values) in enumerate(self.tensors.items()):
            kind = by_module.get(name.split(".")[-2], usual) if "." in name else usual
            fits = values.ndim > 1 and not values.shape[-1] % gguf.GGML_QUANT_SIZES[kind][0]
            if fits and name.endswith("weight") and "gate_inp" not in name:
                tensors[name] = kind, random_blocks(kind, values.shape, seed)
        return self.changed(tensors=tensors)

    def dequantized(self):
        tensors = {
            name: gguf.quants.dequantize(each[1], each[0]) if isinstance(each, tuple) else each
            for name, each in self.tensors.items()
        }
        return replace(self, tensors=tensors)


def random_blocks(kind, shape, seed=0):
    """Weights of about 0.05. The library cannot round to K-quants, so those are random bytes."""
    random = np.random.default_rng(seed)
    if kind not in _FLOAT_SCALES:
        return gguf.quants.quantize(random.normal(0, 0.05, shape).astype(np.float32), kind)
    blocks = random.integers(0, 256, (np.prod(shape) // 256, gguf.GGML_QUANT_SIZES[kind][1]), "u1")
    mean_code = {Kind.Q2_K: 1.5, Kind.Q4_K: 7.5, Kind.Q5_K: 15.5}.get(kind, 0)

    def set_scales(scale):
        for at, gain in zip(_FLOAT_SCALES[kind], (1, mean_code), strict=False):
            scales = scale * gain * random.uniform(0.8, 1.2, (len(blocks), 1))
            blocks[:, at : at + 2] = scales.astype(np.float16).view(np.uint8)

    set_scales(1.0)
    set_scales(0.05 / gguf.quants.dequantize(blocks, kind).std())
    return blocks.reshape(*shape[:-1], -1)


def byte_vocabulary():
    """That of `models.save_tokenizer`."""
    tokens = [*map(bytes_to_unicode().get, range(256)), "<s>", "</s>", "<|turn|>"]
    padding = [f"[PAD{id_}]" for id_ in range(len(tokens), models.VOCABULARY)]
    types = [TokenType.NORMAL] * 256 + [TokenType.CONTROL] * 3 + [TokenType.UNUSED] * len(padding)
    fields = {"model": "gpt2", "pre": "gpt-2", "tokens": tokens + padding}
    fields |= {"token_type": list(map(int, types))}
    fields |= {"bos_token_id": models.BOS, "eos_token_id": models.EOS}
    return tokenizer_keys(**fields) | {"tokenizer.chat_template": models.TEMPLATE}


def tokenizer_keys(**fields):
    return {f"tokenizer.ggml.{name}": value for name, value in fields.items()}


def convert(architecture, model):
    config = model.config
    keys = {key: getattr(config, name, None) for key, name in _KEYS.items()}
    keys["expert_count"] = getattr(config, "num_local_experts", getattr(config, "num_experts", 0))
    if architecture == "gpt-oss":
        keys["expert_feed_forward_length"] = config.intermediate_size
    if architecture.startswith("qwen35"):
        keys["ssm.inner_size"] = config.linear_num_value_heads * config.linear_value_head_dim
        keys["attention.recurrent_layers"] = [k == "linear_attention" for k in config.layer_types]
    if architecture == "olmo2":
        slides = [kind == "sliding_attention" for kind in config.layer_types]
        keys["attention.sliding_window_pattern"] = slides
    if architecture == "glm4moe":
        keys["expert_weights_norm"] = config.norm_topk_prob
    if architecture.startswith("lfm2"):
        heads = [config.num_key_value_heads * (kind != "conv") for kind in config.layer_types]
        keys["attention.head_count_kv"] = heads
        keys["attention.layer_norm_rms_epsilon"] = config.norm_eps
    if architecture == "lfm2":
        keys["feed_forward_length"] = model.model.layers[0].feed_forward.w1.out_features
    rope_keys, rope_tensors = _rope(model)
    metadata = {f"{architecture}.{k}": value for k, value in (keys | rope_keys).items() if value}
    tensors = {name: each.numpy() for name, each in _tensors(architecture, model).items()}
    return Contents(architecture, metadata | byte_vocabulary(), tensors | rope_tensors)


def _rope(model):
    config, given = model.config, model.config.rope_parameters
    local, given = given.get("sliding_attention", {}), given.get("full_attention", given)
    head_dim = getattr(config, "head_dim", 0) or config.hidden_size // config.num_attention_heads
    keys = {"freq_base": given["rope_theta"], "freq_base_swa": local.get("rope_theta")}
    keys["dimension_count"] = int(head_dim * given.get("partial_rotary_factor", 1))
    kind, tensors, rotary = given["rope_type"], {}, model.model.rotary_emb
    if kind in ("linear", "yarn"):
        keys |= {"scaling.type": kind, "scaling.factor": given["factor"]}
    if kind in ("yarn", "longrope"):
        keys["scaling.original_context_length"] = given["original_max_position_embeddings"]
    if kind == "longrope":
        keys["scaling.attn_factor"] = rotary.attention_scaling
        tensors = {f"rope_factors_{n}.weight": given[f"{n}_factor"] for n in ("short", "long")}
    if kind == "llama3":
        plain = given["rope_theta"] ** -(torch.arange(0, head_dim, 2) / head_dim)
        tensors = {"rope_freqs.weight": (plain / rotary.inv_freq).tolist()}
    arrays = {name: np.float32(values) for name, values in tensors.items()}
    return {f"rope.{key}": value for key, value in keys.items()}, arrays


def _tensors(architecture, model):
    with tempfile.TemporaryDirectory() as folder:  # Saving gives the names that checkpoints have.
        model.save_pretrained(folder)
        saved = {n: each.clone() for n, each in load_file(f"{folder}/model.safetensors").items()}
    number = next(n for n, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    names, tensors = gguf.TensorNameMap(number, model.config.num_hidden_layers), {}
    for name, values in _with_stacked_experts(architecture, saved).items():
        name = name.replace("language_model.", "").replace("dt_bias", "dt_proj.bias")
        name = name.replace("correction_bias", "correction.bias")
        name += ".weight" * name.endswith("sinks") + ".bias" * name.endswith("expert_bias")
        own = names.get_name(name, try_suffixes=(".weight", ".bias"))
        tensors[own] = _as_stored(architecture, model.config, own.split("."), values)
    return tensors


def _with_stacked_experts(architecture, saved):
    tensors, experts = {}, defaultdict(dict)
    for name, values in saved.items():
        if each := re.fullmatch(r"(.*experts)\.(\d+)(\..*)", name):
            whole = re.sub(
                r"model\.(.*)(block_sparse_moe|feed_forward)", r"\1feed_forward", each[1] + each[3]
            )
            experts[whole][int(each[2])] = values
        elif each := re.fullmatch(r"(.*experts\.)(gate_up|down)_proj(_bias)?", name):
            suffix = "bias" if each[3] else "weight"
            values = values if each[3] or architecture != "gpt-oss" else values.mT
            halves = values[:, ::2], values[:, 1::2]
            halves = halves if architecture == "gpt-oss" else values.chunk(2, dim=1)
            parts = dict(zip(("gate", "up"), halves, strict=True))
            for part, own in ({"down": values} if each[2] == "down" else parts).items():
                tensors[f"{each[1]}{part}_proj.{suffix}"] = own
        else:
            tensors[name] = values
    return tensors | {n: torch.stack([e[i] for i in sorted(e)]) for n, e in experts.items()}


def _as_stored(architecture, config, name, values):
    module = name[2] if name[0] == "blk" else name[0]
    if architecture in ("llama", "smollm3", "granite") and module in ("attn_q", "attn_k"):
        heads = config.num_attention_heads if module == "attn_q" else config.num_key_value_heads
        return values.unflatten(0, (heads, 2, -1)).transpose(1, 2).flatten(0, 2)
    if architecture.startswith(("gemma", "qwen35")) and module.endswith("norm"):
        return values + (module != "ssm_norm")
    if not architecture.startswith("qwen35"):
        return values.squeeze(1) if module == "shortconv" else values

    def tiled(rows):
        heads = config.linear_num_key_heads, config.linear_num_value_heads
        return rows.unflatten(0, (heads[0], heads[1] // heads[0], -1)).transpose(0, 1).flatten(0, 2)

    keys = 2 * config.linear_num_key_heads * config.linear_key_head_dim
    match module:
        case "attn_qkv" | "ssm_conv1d":
            return torch.cat([values[:keys], tiled(values[keys:])]).squeeze()
        case "attn_gate" | "ssm_alpha" | "ssm_beta" | "ssm_dt":
            return tiled(values)
        case "ssm_a":
            return -tiled(values).exp()
        case "ssm_out":
            return tiled(values.T).T
    return values
