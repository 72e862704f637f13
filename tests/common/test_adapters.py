"""Unmerged adapters in one engine, against PEFT's own output."""

import math

import pytest
import torch
from safetensors.torch import load_file, save_file

from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.adapters import adapt, page_in, projections_of
from tests.support.architectures import CASES
from tests.support.engines import C_BACKENDS, distance, generate, load_engine, prompt_of
from tests.support.quantizers import compressed_tensors

SCORED = SamplingParams(max_tokens=8, top_logprobs=2, temperature=1)
UNEVEN = {"use_rslora": True, "rank_pattern": {"q_proj": 3}, "alpha_pattern": {"1.mlp.up_proj": 3}}
LATENT = ["q_a_proj", "q_b_proj", "kv_a_proj_with_mqa", "o_proj"]
OF_HYBRIDS = ["in_proj_qkvz", "in_proj_ba", "out_proj", "q_proj", "k_proj", "o_proj"]
RENAMED = "deepseek-v4", "kimi-linear"  # Transformers' names for them are not the checkpoint's.


@pytest.mark.quick_cases(5)
@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("mistral", {"r": 16}),
        ("mistral", UNEVEN),
        ("mistral", {"target_modules": ["q_proj", "v_proj"], "layers_to_transform": [1]}),
        ("llama-biases", {}),
        ("gemma2", {}),
        ("phi3", {}),
        ("glm", {}),
        ("gpt2", {"fan_in_fan_out": True}),
        ("qwen3-moe", {"target_modules": ["q_proj", "o_proj"]}),
        ("deepseek-v3", {"target_modules": LATENT}),
        ("qwen3-next", {"target_modules": OF_HYBRIDS}),
    ],
    ids=str,
)
def test_logprobs_agree_with_peft(tmp_path, name, settings):
    engine = load_engine(models.save(base := CASES[name].model(), tmp_path / "base"))
    oracle = adapt(base, tmp_path / "adapter", **settings)
    adapter, prompt = page_in(engine, tmp_path / "adapter"), prompt_of(70)
    [picks] = generate(engine, EngineRequest(prompt, SCORED, adapter=adapter))
    tokens = [each.token for each in picks[0]]
    with torch.no_grad():
        logits = oracle(torch.tensor([prompt + tokens[:-1]]), use_cache=False).logits[0, 69:]
    expected = logits.log_softmax(-1)[range(len(tokens)), tokens].tolist()
    assert [each.logprob for each in picks[0]] == pytest.approx(expected, abs=1e-4)
    assert distance(engine, oracle) > 1e-2


@pytest.mark.parametrize(
    "name", [pytest.param(n, marks=() if n in RENAMED else pytest.mark.thorough) for n in CASES]
)
def test_every_projection_of_every_family_can_be_adapted_by_name_and_merged(tmp_path, name):
    folder = models.save(base := CASES[name].model(), tmp_path / "base")
    every, engine = projections_of(base), load_engine(folder)
    unmerged = [each for each in every if not each.endswith("kv_b_proj")]
    oracle = adapt(base, tmp_path / "named", target_modules=unmerged)
    adapter = page_in(engine, tmp_path / "named")
    assert distance(engine, oracle, adapter=adapter) < 1e-4 < distance(engine, oracle) / 100
    oracle = adapt(oracle.unload(), tmp_path / "merged", target_modules=every)
    assert distance(load_engine(folder, lora=str(tmp_path / "merged")), oracle) < 1e-4


def test_a_module_may_have_the_checkpoints_name_instead_but_not_both(tmp_path):
    engine = load_engine(models.save(base := CASES["kimi-linear"].model(), tmp_path / "base"))
    oracle = adapt(base, folder := tmp_path / "adapter", target_modules=["f_a_proj"])
    tensors = load_file(path := folder / "adapter_model.safetensors")
    renamed = {name.replace("forget_gate.", ""): each.clone() for name, each in tensors.items()}
    save_file(renamed, path)
    adapter = page_in(engine, folder)
    assert distance(engine, oracle, adapter=adapter) < distance(engine, oracle) / 100
    save_file(tensors | renamed, path)
    with pytest.raises(StartupError, match=r"f_a_proj\.weight twice, under two names"):
        page_in(engine, folder)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("backend", [*C_BACKENDS[1:], "reference", "cuda"])
def test_also_on_the_other_backends(tmp_path, backend):
    folder = models.save(base := models.random_model(), tmp_path / "base")
    oracle = adapt(base, tmp_path / "adapter", **UNEVEN)
    engine = load_engine(folder, backend, chunk_tokens=16, max_num_seqs=2)
    assert distance(engine, oracle, 9, 2, adapter=page_in(engine, tmp_path / "adapter")) < 1e-4


def test_a_quantized_base_stays_quantized(tmp_path):
    folder = compressed_tensors(base := models.random_model(), tmp_path / "base", "FP8_DYNAMIC")
    engine, oracle = load_engine(folder), adapt(base, tmp_path / "adapter")
    adapted = distance(engine, oracle, adapter=page_in(engine, tmp_path / "adapter"))
    assert engine.weights_dtype.endswith("+codes")
    assert adapted < distance(engine, oracle) / 10


@pytest.mark.parametrize("dtype", ["auto", "int8"])
def test_bits_are_the_same_alone_and_among_others_and_the_bases_are_unchanged(
    tiny_model, tmp_path, dtype
):
    folders = [tmp_path / str(rank) for rank in (1, 6, 16)]
    for folder in folders:
        adapt(models.random_model(), folder, r=int(folder.name))

    def request(index, adapter):
        return EngineRequest(prompt_of(20 + 13 * index), SCORED, adapter=adapter)

    alone, lone = [], load_engine(tiny_model, weights_dtype=dtype)
    alone += generate(lone, request(0, None))
    for index, folder in enumerate(folders, 1):  # Each takes the place of the one before.
        alone += generate(
            lone, request(index, page_in(lone, folder, [*lone.runner.adapters.indices]))
        )
    shared = load_engine(tiny_model, C_BACKENDS[-1], weights_dtype=dtype, chunk_tokens=7, threads=3)
    adapters = [None, *(page_in(shared, folder) for folder in folders)]
    assert generate(shared, *map(request, range(4), adapters)) == alone
    assert generate(shared, request(1, None)) != alone[1:2]


def spoil(folder, change):
    tensors = load_file(path := folder / "adapter_model.safetensors")
    change(tensors, min(tensors))
    save_file(tensors, path)


@pytest.mark.parametrize(
    ("sizes", "settings", "change", "message"),
    [
        ({}, {"use_dora": True}, None, "use_dora is True"),
        ({}, {"modules_to_save": ["norm"]}, None, "norm.weight, but .* merge it with --lora"),
        ({}, {"target_modules": ["embed_tokens"]}, None, "embed_tokens.* merge it with --lora"),
        ({"intermediate_size": 50}, {}, None, r"is F32 \[4, 50\], but .* \[4, 100\]"),
        ({"num_hidden_layers": 3}, {}, None, "layers.2.* changes no weight"),
        ({}, {}, dict.pop, "lora_B.weight, but not its partner"),
        ({}, {}, lambda tensors, name: tensors[name][0].fill_(math.nan), "not finite"),
    ],
)
def test_one_that_cannot_be_served_is_refused(
    tiny_model, tmp_path, sizes, settings, change, message
):
    adapt(models.random_model(**sizes), tmp_path, **settings)
    if change:
        spoil(tmp_path, change)
    with pytest.raises(StartupError, match=message):
        page_in(load_engine(tiny_model), tmp_path)
