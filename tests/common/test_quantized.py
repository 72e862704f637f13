"""Each quantized layout against its dequantized weights in transformers."""

from functools import partial

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.distributed.rank import Rank
from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.backends import open_kernels
from kvrelay_kernels.cores import Cores
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import (
    WITH_8_BIT_INPUTS,
    compact_distance,
    distance,
    generate,
    load_engine,
    prompt_of,
)
from tests.support.quantizers import (
    awq,
    compressed_fp4,
    compressed_tensors,
    deepseek_mxfp4,
    fp8,
    gpt_oss_mxfp4,
    gptq,
    modelopt,
)

SIZES = {
    "hidden_size": 128,
    "intermediate_size": 256,
    "num_attention_heads": 8,
    "initializer_range": 0.08,
}
WIDENED, COMPACT = 2e-4, 1e-2
LAYOUTS = {
    "ct-4": partial(compressed_tensors, preset="W4A16"),
    "ct-4-zeros": partial(compressed_tensors, preset="W4A16_ASYM", group_size=32),
    "ct-8-packed": partial(compressed_tensors, preset="W8A16"),
    "ct-8": partial(compressed_tensors, preset="W8A8"),
    "ct-fp8-tensor": partial(compressed_tensors, preset="FP8"),
    "ct-fp8-channel": partial(compressed_tensors, preset="FP8_DYNAMIC"),
    "ct-fp8-block": partial(compressed_tensors, preset="FP8_BLOCK", block_structure=[32, 64]),
    "ct-nvfp4": partial(compressed_fp4, preset="NVFP4A16"),
    "ct-mxfp4": partial(compressed_fp4, preset="MXFP4A16"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    "modelopt-mxfp4": partial(modelopt, recipe="MXFP4_DEFAULT_CFG"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "fp8": fp8,
    "fp8-exponents": partial(fp8, scale_fmt="ue8m0", fmt="float8_e4m3fn"),
    "awq": partial(awq, group=64),
    "gptq-4": partial(gptq, bits=4, group=128),
    "gptq-4-reordered": partial(gptq, bits=4, group=32, sym=False, desc_act=True),
    "gptq-8-channel": partial(gptq, bits=8, group=-1, sym=False),
    "gptq-v2": partial(gptq, bits=4, group=64, sym=False, v2=True),
}


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize(
    "layout", [pytest.param(n, marks=[pytest.mark.thorough] * ("modelopt" in n)) for n in LAYOUTS]
)
def test_logits_agree_and_the_weights_stay_compact(tmp_path, layout):
    folder = LAYOUTS[layout](oracle := models.random_model(**SIZES), tmp_path)
    compact, widened = load_engine(folder), load_engine(folder, weights_dtype="fp32")
    assert distance(widened, oracle) < (
        2e-3 if layout in ("fp8", "modelopt-fp8") else WIDENED
    )  # Scales keep 16 bits.
    unquantized = models.random_model(**SIZES)
    assert compact_distance(folder, oracle) < COMPACT < compact_distance(folder, unquantized) / 4
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.45 * widened.weights_bytes
    request = EngineRequest(prompt_of(30), SamplingParams(max_tokens=5, top_logprobs=2))
    assert generate(load_engine(folder, "portable", chunk_tokens=7), request) == generate(
        compact, request
    )


@pytest.mark.quick_cases(1)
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
    assert compact_distance(folder, oracle) < 5 * COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.6 * widened.weights_bytes


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ["qwen2", "qwen3-moe", "phi3", "glm4"])
def test_biases_experts_fused_projections_and_reordered_dims(tmp_path, name):
    case = CASES[name]
    sizes = {"intermediate_size": 64, "moe_intermediate_size": 32, "num_experts": 4}
    oracle = models.random_model(case.kind, **(case.settings or {}) | case.features | sizes)
    assert compact_distance(awq(oracle, tmp_path, 32), oracle) < 3 * COMPACT
    assert distance(load_engine(tmp_path), oracle) < WITH_8_BIT_INPUTS


def assert_only_rounded(read, model):
    """So transformers reads the layout as it was written."""
    for name, parameter in model.named_parameters():
        assert (read.get_parameter(name) - parameter).norm() <= 0.2 * parameter.norm(), name


def test_gpt_oss_keeps_its_experts_in_mxfp4(tmp_path):
    oracle = gpt_oss_mxfp4(model := CASES["gpt-oss"].model(), tmp_path)
    assert_only_rounded(oracle, model)
    compact, widened = load_engine(tmp_path), load_engine(tmp_path, weights_dtype="fp32")
    assert distance(widened, oracle) < WIDENED
    assert compact_distance(tmp_path, oracle) < COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    in_experts = sum(p.numel() for name, p in oracle.named_parameters() if name.endswith("_proj"))
    assert widened.weights_bytes - compact.weights_bytes == in_experts * (4 - 4.25 / 8)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("name", "quantize"),
    [
        ("deepseek-v3.2", partial(compressed_fp4, preset="NVFP4", only="experts")),
        ("glm4-moe", partial(compressed_fp4, preset="MXFP4", only="experts")),
        ("deepseek-v2", partial(fp8, scale_fmt="ue8m0")),
    ],
)
def test_latent_attention_and_checkpoints_with_only_their_experts_quantized(
    tmp_path, name, quantize
):
    case = CASES[name]
    sizes = {"hidden_size": 192, "intermediate_size": 128, "moe_intermediate_size": 64}
    sizes |= {"qk_nope_head_dim": 32, "v_head_dim": 32, "initializer_range": 0.06}
    oracle = models.random_model(case.kind, **case.settings | case.features | sizes)
    folder = quantize(oracle, tmp_path)
    compact, widened = load_engine(folder), load_engine(folder, weights_dtype="fp32")
    assert distance(widened, oracle) < WIDENED
    assert compact_distance(folder, oracle) < COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.7 * widened.weights_bytes


@pytest.mark.thorough
def test_deepseek_v4_keeps_its_experts_in_mxfp4(tmp_path):
    oracle = deepseek_mxfp4(model := CASES["deepseek-v4"].model(), tmp_path)
    assert_only_rounded(oracle, model)
    compact, widened = load_engine(tmp_path), load_engine(tmp_path, weights_dtype="fp32")
    assert distance(widened, oracle) < WIDENED
    assert compact_distance(tmp_path, oracle) < COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.7 * widened.weights_bytes


@pytest.mark.thorough
def test_deepseek_v4_with_its_other_matrices_in_fp8(tmp_path):
    case = CASES["deepseek-v4"]
    model = case._replace(settings=case.settings | {"o_lora_rank": 32}).model()
    assert_only_rounded(oracle := deepseek_mxfp4(model, tmp_path, (32, 32)), model)
    compact, widened = load_engine(tmp_path), load_engine(tmp_path, weights_dtype="fp32")
    assert distance(widened, oracle) < WIDENED
    assert compact_distance(tmp_path, oracle) < COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.45 * widened.weights_bytes


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "layout"),
    [("llama4", "modelopt-fp8"), ("llama4", "modelopt-nvfp4"), ("gpt-oss", "modelopt-nvfp4")],
)
def test_modelopts_stacked_experts(tmp_path, name, layout):
    case = CASES[name]
    oracle = models.random_model(
        case.kind, **case.settings | case.features | {"intermediate_size": 64}
    )
    folder = LAYOUTS[layout](oracle, tmp_path)
    compact, widened = load_engine(folder), load_engine(folder, weights_dtype="fp32")
    assert distance(widened, oracle) < 2e-3
    assert compact_distance(folder, oracle) < COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.45 * widened.weights_bytes


@pytest.mark.thorough
def test_modelopts_mxfp4_for_the_weights_of_feed_forwards_alone(tmp_path):
    oracle = models.random_model(**SIZES)
    folder = modelopt(oracle, tmp_path, "MXFP4_MLP_WEIGHT_ONLY_CFG")
    compact, widened = load_engine(folder), load_engine(folder, weights_dtype="fp32")
    assert distance(widened, oracle) < WIDENED
    assert compact_distance(folder, oracle) < COMPACT
    assert distance(compact, oracle) < WITH_8_BIT_INPUTS
    assert compact.weights_bytes < 0.6 * widened.weights_bytes


def test_mimos_blocks_of_fp8_that_hold_both_keys_and_values(tmp_path):
    """Each rank's keys and values were quantized as one matrix. A rank has one head of a full
    layer, and two of a window's. These heads are to blocks of 32 as the real ones are to 128.
    """
    folder = models.save(oracle := CASES["mimo-v2"].model(), tmp_path)
    about = {"quant_method": "fp8", "weight_block_size": [32, 64]}
    models.edit_json(folder / "config.json", quantization_config=about)
    tensors = load_file(path := folder / "model.safetensors")
    for layer, heads, key_blocks, blocks in ((0, 2, 3, 5), (1, 1, 2, 3)):
        codes = (40 * torch.randn(2, rows := heads * (48 + 32), 96)).to(torch.float8_e4m3fn)
        scales = (torch.rand(2, blocks, 2) / 100).bfloat16().float()
        floats = codes.float() * scales[:, torch.arange(rows) // 32][..., torch.arange(96) // 64]
        parts = codes.split(heads * 48, 1), scales.split(key_blocks, 1), floats.split(heads * 48, 1)
        for name, own_codes, own_scales, own in zip("kv", *parts, strict=True):
            module = f"model.layers.{layer}.self_attn.{name}_proj.weight"
            tensors[module] = own_codes.flatten(0, 1)
            tensors[f"{module}_scale_inv"] = own_scales.flatten(0, 1)
            oracle.get_parameter(module).data = own.flatten(0, 1)
    save_file({name: each.clone() for name, each in tensors.items()}, path)
    assert distance(load_engine(folder, weights_dtype="fp32"), oracle) < WIDENED


def test_fp8_scales_that_do_not_fit_the_configs_blocks_are_refused(tmp_path):
    folder = fp8(models.random_model(**SIZES), tmp_path)
    about = {"quant_method": "fp8", "weight_block_size": [128, 128]}
    models.edit_json(folder / "config.json", quantization_config=about)
    with pytest.raises(StartupError, match="no size of group makes"):
        load_engine(folder)


def test_a_sigmoid_router_keeps_its_float32_weights_among_bf16_ones(tmp_path):
    folder = models.save(CASES["glm4-moe"].model(), tmp_path)
    loader = load_engine(folder, weights_dtype="bf16").profile.loader
    matrices = loader.load(open_kernels("reference", Cores.exactly(1)), Rank()).weights.matrices
    exact = [linear.modules for linear, matrix in matrices.items() if matrix.dtype == torch.float32]
    assert exact == [["mlp.gate"]]


def test_stacked_experts_in_fp8(tmp_path):
    oracle, tensors = CASES["granite-hybrid"].model(), {}
    for name, tensor in load_file(models.save(oracle, tmp_path) / "model.safetensors").items():
        tensors[name] = tensor.clone()
        if tensor.dim() == 3 and "moe" in name:
            scale = tensors[f"{name}_scale"] = (tensor.abs().amax(-1, True) / 400).half().float()
            tensors[name] = (tensor / scale).to(torch.float8_e4m3fn)
            own = "gate_up_proj" if "input" in name else "down_proj"
            experts = oracle.get_submodule(name.rsplit(".", 2)[0]).experts
            getattr(experts, own).data = tensors[name].float() * scale
    save_file(tensors, tmp_path / "model.safetensors")
    models.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "fp8"})
    assert distance(load_engine(tmp_path), oracle) < WIDENED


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
