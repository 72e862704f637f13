"""GGUF files, written with the gguf library: against transformers, and against its dequantizer."""

import shutil
import subprocess
import sys
from unittest import mock

import gguf
import numpy as np
import pytest
import torch
from gguf import GGMLQuantizationType as Kind

from kvrelay.distributed.rank import Rank
from kvrelay.engine.settings import EngineSettings
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.config import read_config
from kvrelay.loader.gguf import blocks, weights
from kvrelay.loader.gguf.architectures import ARCHITECTURES
from kvrelay.loader.loaders import loader_for
from kvrelay.loader.source import TensorSlice
from kvrelay.loader.stored import stored_weights
from kvrelay.runtime.errors import StartupError
from kvrelay_kernels.backends import open_kernels
from kvrelay_kernels.cores import Cores
from kvrelay_kernels.quantized import stack
from tests.support import models
from tests.support.engines import C_BACKENDS, answer_logits, distance, load_engine, prompt_of
from tests.support.fleet import Fleet
from tests.support.gguf_files import FAMILIES, convert, tokenizer_keys
from tests.support.hub import ON_HUB, environment, serving_hub

CLOSE = 1e-4
COMPACT = [Kind.Q4_0, Kind.Q5_0, Kind.Q8_0, Kind.MXFP4, *(Kind[f"Q{n}_K"] for n in range(2, 7))]
WIDE = {"hidden_size": 256, "num_attention_heads": 4, "intermediate_size": 256}


pytestmark = pytest.mark.usefixtures("derived_files")


@pytest.fixture(scope="module")
def llama():
    return convert("llama", models.random_model())


@pytest.fixture(scope="module")
def wide():
    return convert("llama", models.random_model(**WIDE))


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.gguf"


def loader_of(model):
    return loader_for(open_checkpoint(str(model)), EngineSettings(), digest=True)


def logits_of(engine):
    return torch.cat([answer_logits(engine, prompt_of(length), 1) for length in (5, 12, 20)])


def test_every_architecture_has_a_case():
    served = {(name, kind) for name, each in ARCHITECTURES.items() for kind in each.model_types}
    assert {(name, case.kind) for name, case in FAMILIES.values()} == served


@pytest.mark.quick_cases(10)
@pytest.mark.parametrize("name", FAMILIES)
def test_logits_agree_with_transformers(path, name):
    architecture, case = FAMILIES[name]
    convert(architecture, oracle := case.model()).write(path)
    assert distance(load_engine(path), oracle) < CLOSE


@pytest.mark.parametrize(("name", "layers"), [("gemma2", 46), ("gemma3", 62)])
def test_the_largest_gemmas_scale_scores_by_their_width(path, name, layers):
    architecture, case = FAMILIES[name]
    convert(architecture, case.model()).changed({f"{name}.block_count": layers}).write(path)
    assert open_checkpoint(str(path)).config["query_pre_attn_scalar"] == 96 // 6


@pytest.mark.parametrize(("base", "window"), [(1e4, 4096), (1e6, None)])
def test_only_the_first_mistral_has_a_window(llama, path, base, window):
    sizes = {"block_count": 32, "feed_forward_length": 14336, "context_length": 32768}
    changes = {f"llama.{key}": value for key, value in (sizes | {"rope.freq_base": base}).items()}
    llama.changed(changes).write(path)
    assert getattr(read_config(open_checkpoint(str(path))), "sliding_window", None) == window


@pytest.mark.parametrize(
    ("name", "fused"),
    [
        ("qwen2", {"attn_qkv": ["attn_q", "attn_k", "attn_v"]}),
        (
            "qwen3.5-moe",
            {
                "attn_qkv_gate": ["attn_qkv", "attn_gate"],
                "ssm_beta_alpha": ["ssm_beta", "ssm_alpha"],
                "ffn_gate_up_exps": ["ffn_gate_exps", "ffn_up_exps"],
            },
        ),
    ],
)
def test_modules_that_the_converter_fused_are_found(path, name, fused):
    architecture, case = FAMILIES[name]
    contents = convert(architecture, oracle := case.model())
    for whole, modules in fused.items():
        for suffix, axis in ("weight", -2), ("bias", -1):
            parts = [contents.tensors.pop(f"blk.0.{each}.{suffix}", None) for each in modules]
            if parts[0] is not None:
                contents.tensors[f"blk.0.{whole}.{suffix}"] = np.concatenate(parts, axis)
    assert distance(load_engine(contents.write(path)), oracle) < CLOSE


def test_a_layer_for_multi_token_prediction_is_left_out(llama, path):
    keys = {"llama.block_count": 3, "llama.nextn_predict_layers": 1}
    llama.changed(keys, {"blk.2.nextn.enorm.weight": np.ones(96, np.float32)}).write(path)
    assert loader_of(path).shape.layers == 2


@pytest.mark.parametrize("kind", COMPACT, ids=lambda kind: kind.name)
def test_random_blocks_keep_the_values_that_the_library_gives(kind):
    count, size = gguf.GGML_QUANT_SIZES[kind]
    data = np.random.default_rng(0).integers(0, 256, (40, 512 // count * size), np.uint8)
    with np.errstate(all="ignore"):
        expected = torch.from_numpy(gguf.quants.dequantize(data, kind))
    weight, form = blocks.to_quantized(kind, torch.from_numpy(data)), blocks.common_form([kind])
    usable = expected.isfinite()  # A random scale may be no number.
    if kind is Kind.MXFP4:  # An exponent of 255 is none either, though the library takes it as one.
        usable &= torch.from_numpy(data[:, ::size] != 255).repeat_interleave(count, 1)
    assert usable.float().mean() > 0.8
    assert torch.equal(weight.floats()[usable], expected[usable])
    assert (weight.coding, weight.run) == (form.coding, form.run)
    if count == 256:
        assert torch.equal(blocks.in_short_runs(weight).floats()[usable], expected[usable])


def test_the_form_of_a_stack_is_known_beforehand():
    def zeros(kind):
        count, size = gguf.GGML_QUANT_SIZES[kind]
        return blocks.to_quantized(kind, torch.zeros(2, 256 // count * size, dtype=torch.uint8))

    for kinds in ((one, other) for one in COMPACT for other in COMPACT):
        if form := blocks.common_form(kinds):
            whole = stack(list(map(zeros, kinds)))
            held = 256 * whole.coding.bits / 8 + whole.headers[0].nbytes
            assert held == 256 * form.bytes_per_weight(256), kinds
        else:
            with pytest.raises(ValueError, match="not quantized alike"):
                stack(list(map(zeros, kinds)))


_DELTA_NET = WIDE | {"linear_num_value_heads": 4, "linear_value_head_dim": 128}
MIXES = {
    "q4_k_m": ("llama-3", WIDE, Kind.Q4_K, {"attn_v": Kind.Q6_K, "output": Kind.Q6_K}),
    "q5_0": ("llama-linear", {}, Kind.Q5_0, {"attn_v": Kind.Q8_0}),
    "unlike": ("mixtral", WIDE, Kind.Q4_K, {"attn_k": Kind.Q8_0, "ffn_down_exps": Kind.Q4_1}),
    "heads in halves of blocks": ("qwen3.5", _DELTA_NET, Kind.Q5_K, {}),
    "mxfp4": ("gpt-oss", {}, Kind.MXFP4, {"attn_q": Kind.Q8_0, "attn_k": Kind.Q8_0}),
}
MORE_MIXES = {
    "heads in blocks": ("qwen3.5-moe", _DELTA_NET, Kind.Q4_0, {}),
    "heads across blocks": ("qwen3.5", _DELTA_NET | {"linear_value_head_dim": 64}, Kind.Q4_K, {}),
    **{f"heads in {k.name}": ("qwen3.5", _DELTA_NET, k, {}) for k in COMPACT},
    **{name: (name, {}, Kind.Q4_0, {}) for name in FAMILIES},
    # Gemma rounds the root of its width to the weights' dtype, which leaves that of 256 as it is.
    **{name: (name, WIDE, Kind.Q4_0, {}) for name in ("gemma2", "gemma3")},
}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "mix", [*MIXES, *(pytest.param(each, marks=pytest.mark.thorough) for each in MORE_MIXES)]
)
def test_a_quantized_file_answers_as_its_values_do(tmp_path, monkeypatch, mix):
    monkeypatch.setattr(weights, "WEIGHTS_AT_ONCE", 20_000)  # So a tensor takes several turns.
    name, sizes, usual, by_module = (MIXES | MORE_MIXES)[mix]
    architecture, case = FAMILIES[name]
    model = case._replace(settings=(case.settings or {}) | sizes).model()
    contents = convert(architecture, model).quantized(usual, **by_module)
    path = contents.write(tmp_path / "quantized.gguf")
    expected = logits_of(load_engine(contents.dequantized().write(tmp_path / "floats.gguf")))
    assert torch.equal(logits_of(load_engine(path, weights_dtype="fp32")), expected)
    engine = load_engine(path)
    assert (engine.weights_dtype, engine.runner.cache.layout.dtype) == (
        "bf16+codes",
        torch.bfloat16,
    )
    # The kernels round their inputs, which now and then changes the choice of an expert.
    assert ((logits_of(engine) - expected).norm(dim=1) / expected.norm(dim=1)).median() < 0.1


@pytest.mark.parametrize("kind", [Kind.F16, Kind.BF16], ids=lambda kind: kind.name)
def test_a_file_of_floats_keeps_their_dtype(llama, tmp_path, kind):
    contents = llama.quantized(kind)
    path = contents.write(tmp_path / "halves.gguf")
    assert loader_of(path).floats == blocks.FLOATS[kind]
    expected = logits_of(load_engine(contents.dequantized().write(tmp_path / "floats.gguf")))
    assert torch.equal(logits_of(load_engine(path, weights_dtype="fp32")), expected)


def test_four_bits_take_at_most_a_tenth_more_than_their_file(wide, path):
    wide.quantized(Kind.Q4_K, output=Kind.Q6_K).write(path)
    model = loader_of(path).load(open_kernels(C_BACKENDS[0], Cores.exactly(1)), Rank())
    held = sum(each.data.nbytes for each in model.weights.matrices.values())
    assert held < 1.1 * path.stat().st_size
    assert loader_of(path).size(Rank()).bytes == pytest.approx(held, rel=0.05)


def test_only_the_wanted_rows_are_unpacked(wide, path):
    source = stored_weights(open_checkpoint(str(wide.quantized(Kind.Q4_K).write(path))))
    every = TensorSlice("layers.0.self_attn.q_proj.weight", (256, 256), range(256))
    with mock.patch.object(blocks, "to_quantized", wraps=blocks.to_quantized) as unpack:
        share = source.read(every._replace(rows=range(64, 128)))
    assert [len(call.args[1]) for call in unpack.call_args_list] == [64]
    assert torch.equal(share.floats(), source.read(every).floats()[64:128])


def test_the_digest_follows_the_tensors_and_not_the_files(llama, tmp_path):
    llama.write(tmp_path / "split.gguf", split_max_tensors=8)
    head = llama.tensors["output.weight"].copy()
    head[-1, -1] += 1
    whole, split, other = (
        load_engine(each).weights_digest
        for each in (
            llama.write(tmp_path / "whole.gguf"),
            tmp_path / "split-00002-of-00003.gguf",
            llama.changed(tensors={"output.weight": head}).write(tmp_path / "other.gguf"),
        )
    )
    assert whole == split != other


@pytest.mark.thorough
def test_a_cluster_with_two_ranks_answers_as_one_rank_does(wide, path, derived_files):
    wide.quantized(Kind.Q4_K, attn_v=Kind.Q6_K).write(path)
    prompt, variables = prompt_of(20), {"HF_ASSETS_CACHE": str(derived_files)}
    expected = answer_logits(load_engine(path), prompt, 5).argmax(-1).tolist()
    with Fleet(path) as fleet:
        fleet.add_worker("decode0", "--tensor-parallel 2", env=variables)
        client = fleet.add_gateway(env=variables)
        assert client.choice(prompt, max_tokens=5, return_token_ids=True)["token_ids"] == expected


def test_a_model_is_found_by_its_folder_its_quantization_or_its_content(llama, tmp_path):
    def found(model):
        return open_checkpoint(str(model)).weight_files()

    first = llama.write(tmp_path / "m-Q4_K_M.gguf")
    (tmp_path / "mmproj-m-f16.gguf").touch()
    assert found(tmp_path) == [str(first)]
    llama.write(tmp_path / "m.Q8_0.gguf", split_max_tensors=11)
    parts = [f"{tmp_path}/m.Q8_0-0000{number}-of-00002.gguf" for number in (1, 2)]
    assert found(f"{tmp_path}:q8_0") == parts
    assert found(shutil.copy(first, tmp_path / "sha256-1f")) == [f"{tmp_path}/sha256-1f"]
    for model, said in {
        tmp_path: "fits 2 of the GGUF models there: after a colon, name one of m-Q4_K_M.gguf, m.Q8",
        f"{tmp_path}:K_M": "fits none of",
        tmp_path / "other.gguf": "there is no such file",
        shutil.copy(parts[0], tmp_path / "part"): "is one of 2 parts, but its name says 1",
    }.items():
        with pytest.raises(StartupError, match=said):
            found(model)
    (tmp_path / parts[1]).unlink()
    with pytest.raises(StartupError, match=r"00002-of-00002\.gguf: No such file"):
        found(parts[0])
    (tmp_path / "model.safetensors").touch()
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert found(tmp_path) == ["model.safetensors"]


_FROM_THE_HUB = """
import sys
from pathlib import Path
from kvrelay.loader.checkpoint import open_checkpoint

for name in sys.argv[1:]:
    try:
        checkpoint = open_checkpoint(name)
    except Exception as error:
        print(error)
        continue
    [path] = map(Path, checkpoint.weight_files())
    before = path.exists()
    checkpoint.fetch_weights()
    divisors = checkpoint.config["rope_parameters"]["long_factor"]
    print(path.name, before, path.exists(), round(max(divisors)), "torch" in sys.modules)
"""


def test_the_hub_gives_only_the_header_until_the_weights_are_wanted(path, tmp_path):
    def opened(*names, offline="0"):
        variables = environment(hub, tmp_path / "home", offline)
        command = [sys.executable, "-c", _FROM_THE_HUB, *names]
        return subprocess.check_output(command, env=variables, text=True).splitlines()

    data = convert("llama", FAMILIES["llama-3"].case.model()).write(path).read_bytes()
    files = {"4/m-Q4_K_M.gguf": data, "m-Q8_0.gguf": b"other"}
    with serving_hub() as hub, mock.patch.dict(ON_HUB, files, clear=True):
        assert opened("acme/open:Q4_K_M", "acme/open/4/m-Q4_K_M.gguf", "acme/open") == [
            "m-Q4_K_M.gguf False True 8 False",
            "m-Q4_K_M.gguf True True 8 False",
            "--model is 'acme/open', which has GGUF files: choose one, as in acme/open:Q4_K_M",
        ]
        assert opened("acme/open:Q4_K_M", offline="1") == ["m-Q4_K_M.gguf True True 8 False"]
    assert not list(tmp_path.rglob("m-Q8_0.gguf"))


def test_a_config_and_a_tokenizer_beside_the_file_are_used(tmp_path, path):
    oracle = models.random_model("mistral", sliding_window=9)  # The converter drops the window.
    convert("llama", oracle).changed(
        {"llama.attention.sliding_window": None} | tokenizer_keys(pre="new")
    ).write(path)
    (models.save(oracle, tmp_path) / "model.safetensors").unlink()
    models.edit_json(tmp_path / "config.json", quantization_config={"quant_method": "other"})
    assert distance(load_engine(path), oracle) < CLOSE
    models.edit_json(tmp_path / "config.json", hidden_act="mish")
    with pytest.raises(StartupError, match="own code, which rules out GGUF"):
        loader_of(path)
    models.edit_json(tmp_path / "config.json", model_type="qwen2")
    with pytest.raises(StartupError, match=r"'llama', but the config\.json beside it has 'qwen2'"):
        loader_of(path)


def test_a_config_with_no_tokenizer_is_ignored(llama, tmp_path, path):
    (tmp_path / "config.json").write_text('{"model_type": "llama"}')
    assert open_checkpoint(str(llama.write(path))).config["hidden_size"] == 96


_ONES = np.ones(96, np.float32)


@pytest.mark.parametrize(
    ("metadata", "tensors", "said"),
    [
        ({"general.architecture": "falcon"}, {}, "its architecture is 'falcon'.*safetensors"),
        ({"general.type": "adapter"}, {}, "its general.type is 'adapter'"),
        ({"prism.hadamard.version": 1}, {}, "its weights are rotated"),
        ({"llama.attention.clamp_kqv": 8.0}, {}, "clamp_kqv is not understood: put the original"),
        ({"llama.attention.causal": False}, {}, "causal is False, not True"),
        ({"llama.rope.dimension_count": 8}, {}, "dimension_count is 8, not 16"),
        ({"llama.rope.scaling.type": "new"}, {}, "RoPE scaling, of type 'new'"),
        ({"llama.block_count": None}, {}, "its metadata lacks llama.block_count"),
        ({"llama.attention.head_count": [6, 3]}, {}, r"is \[6, 3\], not a positive integer"),
        ({"llama.attention.layer_norm_rms_epsilon": -1.0}, {}, "the config in .* is not valid"),
        (tokenizer_keys(pre="new"), {}, "its pre-tokenizer is 'new'.*tokenizer files beside it"),
        (tokenizer_keys(pre=None), {}, "its pre-tokenizer is None"),
        (tokenizer_keys(model="bert"), {}, "its tokenizer is of the kind 'bert'"),
        (tokenizer_keys(merges=["no such"]), {}, "its merges are wrong"),
        (tokenizer_keys(merges=[1]), {}, "its tokenizer has the wrong type"),
        (tokenizer_keys(eos_token_id="2"), {}, "its tokenizer has the wrong type"),
        (tokenizer_keys(tokens=None), {}, "it has no whole vocabulary"),
        ({}, {"blk.0.attn_q.scale": _ONES}, "no use for tensor blk.0.attn_q.scale"),
        ({}, {"blk.1.ffn_norm.weight": None}, "lacks the tensor blk.1.ffn_norm.weight"),
        ({}, {"output_norm.weight": _ONES[1:]}, r"is F32 \[95\], but the config calls for"),
        ({}, {"output_norm.weight": _ONES.astype(np.int32)}, "is I32, which the gguf library"),
    ],
)
def test_what_cannot_be_served_is_refused_with_its_cause(llama, path, metadata, tensors, said):
    with pytest.raises(StartupError, match=said):
        loader_of(llama.changed(metadata, tensors).write(path))


@pytest.mark.parametrize(
    ("damage", "said"),
    [
        (lambda data: data[:-100], "is cut short: download it again"),
        (lambda data: data[:500], "is cut short"),
        (lambda data: data[:24] + b"\xff" * 8 + data[32:], "is cut short"),
        (lambda d: d[:24] + (70 << 20).to_bytes(8, "little") + bytes(71 << 20), "over 64 MiB"),
        (lambda data: b"version https://git-lfs", "it starts with b'vers', not b'GGUF'"),
        (lambda data: b"", "it starts with b''"),
        (lambda data: b"GGUF\0\0\0\3" + data[8:], "little-endian 2 and 3 are read"),
    ],
)
def test_a_damaged_file_is_refused_as_it_is_opened(llama, path, damage, said):
    path.write_bytes(damage(llama.write(path).read_bytes()))
    with pytest.raises(StartupError, match=said):
        open_checkpoint(str(path))
