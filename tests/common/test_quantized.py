"""Each quantized layout against its dequantized weights in transformers."""

from functools import partial

import pytest
from safetensors.torch import load_file, save_file

from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import distance, generate, load_engine, prompt_of
from tests.support.quantizers import awq, compressed_tensors, fp8, gptq

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "initializer_range": 0.08,
}
WIDENED, IN_16_BITS = 2e-4, 1e-2  # Against integer codes, the input is rounded too.
LAYOUTS = {
    "ct-4": partial(compressed_tensors, preset="W4A16"),
    "ct-4-zeros": partial(compressed_tensors, preset="W4A16_ASYM", group_size=32),
    "ct-8-packed": partial(compressed_tensors, preset="W8A16"),
    "ct-8": partial(compressed_tensors, preset="W8A8"),
    "ct-fp8-tensor": partial(compressed_tensors, preset="FP8"),
    "ct-fp8-channel": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "ct-fp8-block": partial(compressed_tensors, preset="FP8_BLOCK", block_structure=[32, 64]),
    "fp8": fp8,
    "awq": partial(awq, group=64),
    "gptq-4": partial(gptq, bits=4, group=128),
    "gptq-4-reordered": partial(gptq, bits=4, group=32, sym=False, desc_act=True),
    "gptq-8-channel": partial(gptq, bits=8, group=-1, sym=False),
    "gptq-v2": partial(gptq, bits=4, group=64, sym=False, v2=True),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_logits_agree_and_the_weights_stay_compact(tmp_path, layout):
    folder = LAYOUTS[layout](oracle := models.random_model(**SIZES), tmp_path)
    compact, widened = load_engine(folder), load_engine(folder, weights_dtype="fp32")
    assert distance(widened, oracle) < (
        2e-3 if layout == "fp8" else WIDENED
    )  # Scales keep 16 bits.
    assert (
        distance(compact, oracle) < IN_16_BITS < distance(compact, models.random_model(**SIZES)) / 4
    )
    assert compact.weights_bytes < 0.45 * widened.weights_bytes
    request = EngineRequest(prompt_of(30), SamplingParams(max_tokens=5, top_logprobs=2))
    assert generate(load_engine(folder, "portable", chunk_tokens=7), request) == generate(
        compact, request
    )


@pytest.mark.parametrize(
    ("name", "layout"),
    [
        ("qwen3.5", "ct-4-zeros"),
        ("qwen3-next", "fp8"),
        ("granite-hybrid-dense", "ct-fp8-channel"),
        ("lfm2", "gptq-4-reordered"),
        ("mamba2", "ct-8"),
    ],
)
def test_recurrent_layers_take_their_rows_from_quantized_projections(tmp_path, name, layout):
    case = CASES[name]
    sizes = {"linear_value_head_dim": 32, "linear_key_head_dim": 32, "linear_num_value_heads": 16}
    sizes |= {
        "intermediate_size": 192,
        "shared_intermediate_size": 64,
        "mlp_only_layers": [0, 1, 2],
    }
    sizes |= {"hidden_size": 192, "num_heads": 12, "conv_bias": False, "attention_bias": False}
    oracle = models.random_model(case.kind, **case.settings | case.features | sizes)
    folder = LAYOUTS[layout](oracle, tmp_path)
    compact, widened = load_engine(folder), load_engine(folder, weights_dtype="fp32")
    assert distance(widened, oracle) < (1e-2 if layout == "fp8" else 5 * WIDENED)
    assert distance(compact, oracle) < 5 * IN_16_BITS
    assert compact.weights_bytes < 0.6 * widened.weights_bytes


@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe", "phi3", "glm4"])
def test_biases_experts_fused_projections_and_reordered_dims(tmp_path, name):
    case = CASES[name]
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 32, "num_experts": 4}
    oracle = models.random_model(case.kind, **(case.settings or {}) | case.features | sizes)
    assert distance(load_engine(awq(oracle, tmp_path, 32)), oracle) < 3 * IN_16_BITS


def test_experts_that_each_reorder_their_inputs(tmp_path):
    sizes = {"moe_intermediate_size": 64, "num_experts": 3, "num_experts_per_tok": 2}
    oracle = models.random_model("qwen3_moe", **SIZES | sizes)
    folder = gptq(oracle, tmp_path, 4, 32, desc_act=True)
    tensors = load_file(path := folder / "model.safetensors")
    name = "model.layers.0.mlp.experts.1.down_proj.g_idx"
    save_file({k: (v.flip(0) if k == name else v).clone() for k, v in tensors.items()}, path)
    with pytest.raises(StartupError, match="not quantized alike: --weights-dtype bf16"):
        load_engine(folder)
    assert load_engine(folder, weights_dtype="bf16").weights_dtype == "bf16"


@pytest.mark.parametrize(
    ("part", "change", "message"),
    [
        ("weight_scale", None, "lack the tensor model.layers.1.mlp.up_proj.weight_scale"),
        (
            "weight_packed",
            lambda t: t[:, 1:],
            r"up_proj.weight_packed .* \[256, 15\], but .* \[256, 16\]",
        ),
        ("weight_scale", lambda t: t.repeat(1, 8), "groups of 16 are no multiple of 32"),
    ],
)
def test_a_wrong_part_is_named(tmp_path, part, change, message):
    folder = compressed_tensors(models.random_model(**SIZES), tmp_path, "W4A16")
    tensors = {k: v.clone() for k, v in load_file(folder / "model.safetensors").items()}
    tensor = tensors.pop(name := f"model.layers.1.mlp.up_proj.{part}")
    save_file(
        tensors | ({name: change(tensor).contiguous()} if change else {}),
        folder / "model.safetensors",
    )
    with pytest.raises(StartupError, match=message):
        load_engine(folder)
