"""EAGLE-3 and DFlash drafters, against the library that trains them."""

import pytest
import torch

from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.backends import CUDA
from tests.support import models
from tests.support.architectures import CASES
from tests.support.drafters import DRAFTERS, Drafter, saved
from tests.support.engines import (
    C_BACKENDS,
    draft_logits,
    generate,
    generate_in_loop,
    load_engine,
    prompt_of,
    step,
)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, C_BACKENDS[0]) for name in DRAFTERS),
        *((name, "reference") for name in ("dflash", "dflash-anchor")),
        *(
            pytest.param(name, CUDA, marks=pytest.mark.thorough)
            for name in ("dflash", "dflash-anchor")
        ),
    ],
)
def test_drafts_have_the_librarys_logits_cold_and_after_a_prefix_hit(tmp_path, name, backend):
    assert_the_librarys_logits(*saved(tmp_path, name), backend)


@pytest.mark.parametrize(
    ("name", "family", "backend"),
    [
        ("eagle", "deepseek-v3", C_BACKENDS[0]),
        ("dflash", "deepseek-v3.2", C_BACKENDS[0]),
        *(
            pytest.param(*case, marks=pytest.mark.thorough)
            for case in (
                ("eagle-normed", "kimi-linear", C_BACKENDS[0]),
                ("eagle-3.1", "glm-5", "reference"),
                ("dflash-anchor", "mistral4", C_BACKENDS[-1]),
                ("dflash", "mimo-v2", C_BACKENDS[0]),
                ("dflash", "deepseek-v2", CUDA),
            )
        ),
    ],
)
def test_also_where_the_models_blocks_have_another_shape(tmp_path, name, family, backend):
    assert_the_librarys_logits(*saved(tmp_path, name, CASES[family].model()), backend)


@pytest.mark.thorough
@pytest.mark.parametrize("kv_heads", [1, 4])
def test_also_with_narrower_heads_than_the_models(tmp_path, kv_heads):
    model = models.random_model(head_dim=32, num_key_value_heads=1)
    own = {"head_dim": 20, "num_key_value_heads": kv_heads}
    assert_the_librarys_logits(*saved(tmp_path, "dflash", model, **own), C_BACKENDS[0])


def assert_the_librarys_logits(drafter, model, folder, backend):
    length = 40 if backend == CUDA else 90
    engine = load_engine(model, backend, speculate=folder, chunk_tokens=30, max_num_seqs=1)
    for prompt in (prompt_of(length), prompt_of(length)[:-5], prompt_of(2)):
        request = EngineRequest(prompt, SamplingParams(20), cache_root=b"r")
        engine.scheduler.submit(request)
        for generated in (1, 3):
            while (
                not (streams := engine.scheduler.streams()) or len(streams[0].generated) < generated
            ):
                step(engine)
            expected, logits = (
                drafter.draft_logits(prompt + streams[0].generated, 3),
                draft_logits(engine, streams[0], 3),
            )
            assert (logits[:, drafter.tokens] - expected).abs().max() < 2e-4
            assert torch.isin(logits.topk(len(drafter.tokens)).indices, drafter.tokens).all()
        engine.scheduler.cancel(request)
    assert engine.context.prompt_tokens_cached
    assert not engine.scheduler.pool.held


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize("name", ["eagle-normed", "dflash"])
@pytest.mark.parametrize(
    ("new_model", "kv_dtype"),
    [
        (models.random_model, "auto"),
        (models.hybrid_model, "auto"),
        pytest.param(CASES["deepseek-v3"].model, "bf16", id="latent"),
        pytest.param(CASES["deepseek-v3.2"].model, "fp8", id="sparse", marks=pytest.mark.thorough),
    ],
)
async def test_a_drafter_changes_no_bits(tmp_path, drafting, name, new_model, kv_dtype):
    _, model, folder = saved(tmp_path, name, new_model())
    sampling = SamplingParams(max_tokens=40, temperature=1, seed=3, top_logprobs=2)
    requests = [EngineRequest(prompt_of(n, n), sampling, cache_root=b"r") for n in (5, 70)]
    plain = load_engine(model, kv_dtype=kv_dtype)
    engine = load_engine(model, speculate=folder, block_size=5, chunk_tokens=20, kv_dtype=kv_dtype)
    assert await generate_in_loop(engine, *requests) == generate(plain, *requests)
    assert engine.speculator.drafted[0]


@pytest.mark.parametrize("name", ["eagle-normed", "dflash-anchor"])
async def test_a_drafter_that_is_built_to_be_right_is_accepted(tmp_path, drafting, name):
    """The model says the token after its last. So does the drafter, from the embedding alone."""
    model = models.scripted_llama({}, models.VOCABULARY, layers=2).float()
    kind, layers, settings = DRAFTERS[name]
    drafter = Drafter(kind, model, layers, **settings | {"draft_vocab_size": models.VOCABULARY})
    own, width = drafter.own.requires_grad_(False), model.config.hidden_size
    for layer in own.layers:
        layer.self_attn.o_proj.weight.zero_()
        layer.mlp.down_proj.weight.zero_()
    own.norm.weight.fill_(1)
    if kind == "eagle3":  # Its hidden state is the embedding of the token before.
        own.input_norm.weight.fill_(1)
        own.fc.weight.copy_(torch.eye(width, 3 * width))
        own.lm_head.weight.copy_(model.lm_head.weight.roll(1, 0))
    folder = drafter.save(tmp_path / "drafter")
    engine = load_engine(
        models.save(model, tmp_path / "model"), speculate=folder, speculate_tokens=1
    )
    [picks] = await generate_in_loop(engine, EngineRequest([3, 4], SamplingParams(max_tokens=40)))
    assert [pick.token for pick in picks[0]] == list(range(5, 45))
    assert engine.speculator.accepted == engine.speculator.drafted > [10]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"speculators_model_type": "medusa"}, "of type 'medusa', not eagle3 or dflash"),
        ({"aux_hidden_state_layer_ids": [0, 1, 9]}, r"no plain hidden states after \[0, 1, 9\]"),
        ({"block_size": 1}, "block_size is 1"),
        ({"transformer_layer_config": {"hidden_size": 64}}, "for a hidden size of 64"),
    ],
)
def test_a_drafter_that_does_not_fit_is_refused(tmp_path, change, message):
    _, model, folder = saved(tmp_path, "dflash")
    with pytest.raises(StartupError, match="a drafter: give it as --speculate"):
        load_engine(folder)
    models.edit_json(tmp_path / "drafter/config.json", **change)
    with pytest.raises(StartupError, match=message):
        load_engine(model, speculate=folder)


@pytest.mark.parametrize(
    ("family", "layers", "message"),
    [
        ("deepseek-v3.2", {"head_dim": 256}, "heads of 256 dims are too wide"),
        ("mimo-v2", {"num_key_value_heads": 1}, "no multiple of 2 heads"),
        ("deepseek-v4", {}, "no plain hidden states"),
    ],
)
def test_a_drafter_that_the_model_has_no_place_for_is_refused(tmp_path, family, layers, message):
    _, model, folder = saved(tmp_path, "eagle", CASES[family].model(), **layers)
    with pytest.raises(StartupError, match=message):
        load_engine(model, speculate=folder)
