"""Each listed architecture against transformers, and against itself however it is served."""

import dataclasses
import itertools
import json
import re
import shutil
from pathlib import Path

import pytest
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoConfig

from kvrelay import models as families
from kvrelay.loader.checkpoint import FAMILIES, Checkpoint
from kvrelay.loader.config import build_decoder, read_config
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.speculation.speculator import Drafter, Speculator
from kvrelay_kernels.backends import CUDA
from kvrelay_kernels.cells import NO_CELL
from tests.support import models
from tests.support.architectures import CASES, HYBRIDS, PUBLISHED, TRAINED_ON, rope
from tests.support.engines import (
    C_BACKENDS,
    answer_logits,
    distance,
    generate,
    generate_in_loop,
    load_engine,
    load_with_shadow,
    prompt_of,
)

CLOSE, FAR = 1e-4, 2e-2
LONGER = "llama4", "deepseek-v3.2", "glm-5", "glm5-next", "deepseek-v4"  # Past a chunk or a top-k.


def decoder_of(config):
    checkpoint = Checkpoint(Path(), config)
    return build_decoder(checkpoint, read_config(checkpoint))


@pytest.fixture(scope="module", params=CASES)
def saved(request, tmp_path_factory):
    case = CASES[request.param]
    oracle = case.model()
    return case, oracle, models.save(oracle, tmp_path_factory.mktemp(request.param))


def test_every_family_has_a_case():
    assert {case.kind for case in CASES.values()} == set(FAMILIES) == set(PUBLISHED)


@pytest.mark.quick_cases(44)
@pytest.mark.parametrize("backend", [C_BACKENDS[0], "reference"])
def test_logits_agree_with_transformers(saved, backend):
    _, oracle, folder = saved
    engine = load_engine(folder, backend, chunk_tokens=30)
    assert "transformers" not in engine.runner.numerics
    assert distance(engine, oracle, count=50) < CLOSE


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", CASES)
def test_logits_agree_on_triton(tmp_path, name):
    """Its kernels also pass the check that they get as a worker starts."""
    pytest.importorskip("triton")
    folder = models.save(oracle := CASES[name].model(), tmp_path)
    engine = load_with_shadow(folder, max_num_seqs=1, chunk_tokens=15)
    assert distance(engine, oracle, 12 + 14 * (name in LONGER), 2) < CLOSE


@pytest.mark.quick_cases(4)
def test_without_any_one_of_its_features_they_would_not(saved, tmp_path):
    case, oracle, folder = saved
    for feature in case.features:
        config = json.loads((folder / "config.json").read_text())
        del config[feature]
        (shutil.copytree(folder, tmp_path / feature) / "config.json").write_text(json.dumps(config))
        assert distance(load_engine(tmp_path / feature), oracle) > FAR, feature
    engine, tried = load_engine(folder), set(dict(models.random_model().named_parameters()))
    for name, parameter in oracle.named_parameters():
        # A kind of tensor is removed from the first layer that has one, whichever layer that is.
        if (kind := re.sub(r"\.\d+\.", ".0.", name)) not in tried:
            tried.add(kind)
            kept, parameter.data = parameter.data, torch.full_like(parameter, "norm" in name)
            changed, parameter.data = distance(engine, oracle, count=1), kept
            assert changed > FAR, name


@pytest.mark.quick_cases(12)
def test_same_bits_batched_chunked_and_resumed(saved):
    sampling = SamplingParams(max_tokens=14, temperature=1, seed=3, top_logprobs=2)
    requests = [EngineRequest(prompt_of(length, length), sampling) for length in (1, 8, 77)]
    simplest = load_engine(saved[2], "portable", weights_dtype="bf16")
    alone = [generate(simplest, request)[0] for request in requests]
    size = 5 * saved[0].block_multiple
    engine = load_engine(
        saved[2], weights_dtype="bf16", block_size=size, chunk_tokens=13, threads=2
    )
    assert generate(engine, *requests) == alone
    resumed = dataclasses.replace(
        requests[1], choices={0: [pick.token for pick in alone[1][0][:6]]}
    )
    assert generate(engine, resumed) == [{0: alone[1][0][6:]}]


class WrongInTurn(Drafter):
    """Drafts the true tokens, but for one whose place moves on with each draft."""

    def __init__(self, answer):
        self.answer, self.places = answer, itertools.cycle(range(5))

    def estimate(self, stream, streams):
        return 1, 0

    def draft(self, wanted):
        [(stream, count)], wrong = wanted.items(), next(self.places)
        true = self.answer[len(stream.generated) :][:count]
        return {stream: [token ^ (place == wrong) for place, token in enumerate(true)]}


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", HYBRIDS)
async def test_a_hybrids_bits_hold_after_any_token_and_any_rejected_draft(tmp_path, drafting, name):
    folder = models.save(CASES[name].model().bfloat16(), tmp_path)
    sampling = SamplingParams(max_tokens=24, temperature=1, seed=3, top_logprobs=2)
    request = EngineRequest(prompt_of(70), sampling, cache_root=b"root")
    [expected] = generate(load_engine(folder, "portable"), request)
    answer = [pick.token for pick in expected[0]]
    engine = load_engine(
        folder, block_size=3 * CASES[name].block_multiple, chunk_tokens=11, threads=2
    )
    engine.speculator = Speculator(engine.scheduler, WrongInTurn(answer), 4)
    for known in range(24):
        resumed = dataclasses.replace(request, choices={0: answer[:known]})
        assert await generate_in_loop(engine, resumed) == [{0: expected[0][known:]}]
    assert engine.context.prompt_tokens_cached
    assert all(engine.speculator.accepted)


@pytest.mark.parametrize("kind", FAMILIES)
def test_a_family_is_one_short_file_that_needs_only_its_model_type(kind):
    no_default = {"num_experts_per_tok": 6} if kind == "deepseek_v2" else {}
    decoder = decoder_of({"model_type": kind} | no_default)
    assert len(decoder.blocks) == AutoConfig.for_model(kind).num_hidden_layers
    lines = Path(families.__file__).with_name(f"{kind}.py").read_text().splitlines()
    assert len(lines) < 80


@pytest.mark.parametrize(
    ("name", "legacy"),
    [
        ("llama-linear", {"rope_theta": 500, "rope_scaling": {"type": "linear", "factor": 4}}),
        (
            "qwen3",
            {"rope_theta": 500, "rope_scaling": {"type": "yarn", "factor": 128, **TRAINED_ON}},
        ),
        ("granite-hybrid", {"layer_types": ["mamba", "attention"]}),
        ("nemotron-h", {"layers_block_type": None, "hybrid_override_pattern": "ME*-M"}),
        ("glm-5", {"layer_types": ["deepseek_sparse_attention"] * 3}),
        ("mamba2", {"time_step_limit": [0.0, float("inf")]}),
        (
            "gemma3",
            {
                "rope_theta": 500,
                "rope_local_base_freq": 50,
                "sliding_window_pattern": 2,
                "layer_types": None,
                "rope_scaling": {"rope_type": "linear", "factor": 8},
            },
        ),
    ],
)
def test_configs_as_older_versions_of_transformers_saved_them(tmp_path, name, legacy):
    folder = models.save(oracle := CASES[name].model(), tmp_path)
    models.edit_json(folder / "config.json", rope_parameters=None, **legacy)
    assert distance(load_engine(folder), oracle) < CLOSE


@pytest.mark.parametrize(
    "scaling",
    [
        rope("dynamic", factor=2.0),
        rope(
            "yarn",
            factor=128.0,
            mscale=2.0,
            mscale_all_dim=1.0,
            beta_fast=4,
            truncate=False,
            **TRAINED_ON,
        ),
    ],
)
def test_rarer_rope_settings(tmp_path, scaling):
    oracle = models.random_model(**scaling)
    assert distance(load_engine(models.save(oracle, tmp_path)), oracle) < CLOSE


@pytest.mark.parametrize(
    "backend", [*C_BACKENDS, "reference", pytest.param(CUDA, marks=pytest.mark.thorough)]
)
def test_longrope_takes_its_short_factors_for_a_short_request(tmp_path, backend):
    folder = models.save(oracle := CASES["phi3"].model(), tmp_path)
    engine = load_engine(folder, backend, max_num_seqs=1, chunk_tokens=15)
    assert distance(engine, oracle, 31, 1) < CLOSE
    assert distance(engine, oracle, 33, 1) < CLOSE


def test_longrope_takes_its_short_factors_for_a_short_context(tmp_path):
    folder = models.save(oracle := CASES["phi3"].model(), tmp_path)
    short, both = load_engine(folder, max_model_len=32), load_engine(folder)
    assert max(distance(short, oracle, 20), distance(both, oracle, 20)) < CLOSE
    assert short.weights_digest != both.weights_digest


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("name", HYBRIDS)
def test_a_hybrid_that_loses_its_state_is_far_off_long_after(tmp_path, name):
    """So the other tests would notice. A short convolution forgets by design, but attention not."""
    engine = load_engine(models.save(CASES[name].model(), tmp_path), chunk_tokens=50)
    logits, launch = answer_logits(engine, prompt_of(70), 1), engine.runner.launch

    def forget(step):
        step.cells[0, 0] = NO_CELL
        launch(step)

    engine.runner.launch = forget
    assert (answer_logits(engine, prompt_of(70), 1) - logits).abs().max() > FAR


def test_yarn_lengthens_the_context_of_a_config_that_it_is_added_to():
    yarn = {"type": "yarn", "factor": 4, "original_max_position_embeddings": 32768}
    config = {"model_type": "qwen2", "max_position_embeddings": 32768, "rope_scaling": yarn}
    assert decoder_of(config).shape.context == 131072


def test_a_tied_table_may_be_stored_as_the_head(tmp_path):
    folder = models.save(oracle := models.random_model(tie_word_embeddings=True), tmp_path)
    tensors = load_file(path := folder / "model.safetensors")
    tensors["lm_head.weight"] = tensors.pop("model.embed_tokens.weight")
    save_file({name: tensor.clone() for name, tensor in tensors.items()}, path)
    assert distance(load_engine(folder), oracle) < 2e-4
