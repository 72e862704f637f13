"""The engine against transformers, and against itself however the work is cut up."""

import dataclasses

import pytest
import torch

from kvrelay.scheduler.events import Admitted
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.engines import C_BACKENDS, distance, generate, load_engine, prompt_of, step


@pytest.mark.parametrize("backend", [*C_BACKENDS, "reference"])
def test_fp32_logits_agree_with_transformers(tmp_path, backend):
    oracle = models.random_model()
    folder = models.save(oracle, tmp_path, max_shard_size="100KB")
    assert len(list(folder.glob("*.safetensors"))) > 1
    assert distance(load_engine(folder, backend, chunk_tokens=50), oracle, 130, 12) < 1e-4


SAMPLED = SamplingParams(
    max_tokens=20,
    seed=5,
    temperature=0.9,
    top_k=100,
    top_p=0.95,
    min_p=0.001,
    repetition_penalty=1.2,
    frequency_penalty=0.3,
    presence_penalty=0.2,
    logit_bias={7: 2.0},
    top_logprobs=3,
)
REQUESTS = [
    EngineRequest(prompt_of(1), SamplingParams(max_tokens=20, top_logprobs=3)),
    EngineRequest(prompt_of(16, 1), SAMPLED, {0: (), 1: ()}),
    EngineRequest(prompt_of(101, 2), SAMPLED, {0: (), 1: (), 2: ()}),
]


@pytest.mark.quick_cases(4)
@pytest.mark.parametrize("backend", C_BACKENDS)
@pytest.mark.parametrize(
    "dtypes",
    ["bf16 bf16", "fp16 fp16", "fp32 fp32", "bf16 fp32", "int8 bf16", "int4 bf16", "fp8 bf16"],
)
def test_same_bits_however_the_work_is_cut_up(tiny_model, backend, dtypes):
    kinds = dict(zip(("weights_dtype", "kv_dtype"), dtypes.split(), strict=True))
    simplest = load_engine(tiny_model, "portable", **kinds)
    alone = [generate(simplest, request)[0] for request in REQUESTS]
    for block_size, chunk_tokens, threads in [(16, 1, 1), (64, 33, 2), (5, 16, 3), (1, 512, 2)]:
        flags = {"block_size": block_size, "chunk_tokens": chunk_tokens, "threads": threads}
        assert generate(load_engine(tiny_model, backend, **flags, **kinds), *REQUESTS) == alone, (
            flags
        )


def test_a_choice_depends_on_its_index_and_seed_but_not_on_its_siblings(tiny_model):
    engine = load_engine(tiny_model)
    request = REQUESTS[2]
    [together, only_last, reseeded] = generate(
        engine,
        request,
        dataclasses.replace(request, choices={2: ()}),
        dataclasses.replace(request, sampling=dataclasses.replace(SAMPLED, seed=6)),
    )
    assert only_last[2] == together[2]
    assert len({tuple(picks) for picks in (*together.values(), *reseeded.values())}) == 6


def test_a_resumed_request_continues_with_the_same_bits(tiny_model):
    engine = load_engine(tiny_model, chunk_tokens=4)
    [whole] = generate(engine, REQUESTS[2])
    cuts = {0: 13, 1: 0, 2: 1}
    delivered = {index: [pick.token for pick in whole[index][:cut]] for index, cut in cuts.items()}
    [rest] = generate(engine, dataclasses.replace(REQUESTS[2], choices=delivered))
    assert rest == {index: whole[index][cut:] for index, cut in cuts.items()}


@pytest.mark.parametrize("backend", C_BACKENDS)
def test_prefilling_prompt_and_answer_gives_the_kv_that_decode_had(tiny_model, backend):
    engine, prompt = load_engine(tiny_model, backend), prompt_of(40)
    engine.scheduler.submit(EngineRequest(prompt, SamplingParams(max_tokens=60)))
    fed, blocks = list(prompt), []
    while output := step(engine):
        fed += output.decodes.tokens
        for table in output.decodes.tables:
            blocks = table.groups[0] or blocks
    decoded = engine.runner.cache.read(blocks, range(99))

    other = load_engine(tiny_model, backend, block_size=32)
    other.scheduler.submit(EngineRequest(fed, SamplingParams(max_tokens=1)))
    [admitted] = other.scheduler.events
    assert isinstance(admitted, Admitted)
    [blocks] = admitted.prompt.table.groups
    step(other)
    prefilled = other.runner.cache.read(blocks, range(99))
    assert torch.equal(torch.stack(decoded), torch.stack(prefilled))


def test_penalties_and_bias_act_as_documented(scripted_model):
    engine = load_engine(scripted_model)

    def answer(prompt, **settings):
        [picks] = generate(engine, EngineRequest(list(prompt), SamplingParams(**settings)))
        return bytes(pick.token for pick in picks[0])

    # The script's token has a logit of 16.9, and every other has 0.
    assert answer(b"a", max_tokens=4) == b"bcde"
    star = {"max_tokens": 4, "logit_bias": {ord("*"): 20.0}}
    assert answer(b"a", **star) == b"****"
    assert answer(b"a", **star, frequency_penalty=2) == b"**+,"
    assert answer(b"a", **star, presence_penalty=2) == b"****"
    assert answer(b"a", **star, presence_penalty=4) == b"*+,-"
    weak_star = {"max_tokens": 2, "logit_bias": {ord("*"): 10.0}}
    assert answer(b"ca", **weak_star) == b"bc"
    assert answer(b"ca", **weak_star, repetition_penalty=2) == b"b*"
