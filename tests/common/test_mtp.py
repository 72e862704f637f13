"""`--speculate mtp` against a plain torch version of each published layer."""

import pytest
import torch

from kvrelay.runtime.errors import StartupError
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_decode.speculation.attached import StepwiseDrafter
from kvrelay_kernels.backends import CUDA
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import (
    C_BACKENDS,
    draft_logits,
    generate,
    generate_in_loop,
    load_engine,
    prompt_of,
    step,
)
from tests.support.mtp import Mtp

FAMILIES = "qwen3.5", "qwen3.5-moe", "qwen3-next", "nemotron-h"
LARGE = "glm4-moe", "mimo-v2", "deepseek-v3", "deepseek-v3.2", "glm-5", "glm5-next", "deepseek-v4"


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, C_BACKENDS[0]) for name in (*FAMILIES, *LARGE)),
        *((name, "reference") for name in ("qwen3.5", "glm5-next")),
        *(pytest.param(n, CUDA, marks=pytest.mark.thorough) for n in ("qwen3.5", "glm5-next")),
    ],
)
def test_drafts_have_the_published_layers_logits_cold_and_after_a_prefix_hit(
    tmp_path, name, backend
):
    case, length = CASES[name], 70 if backend == CUDA else 90
    assert case.features.get("index_topk", 0) < length / 4
    mtp = Mtp(case.model())
    engine = load_engine(
        mtp.save(tmp_path), backend, speculate="mtp", chunk_tokens=30, max_num_seqs=1
    )
    for prompt in (prompt_of(length), prompt_of(length)[:-5], prompt_of(2)):
        engine.scheduler.submit(
            request := EngineRequest(prompt, SamplingParams(9), cache_root=b"r")
        )
        for generated in (1, 3):
            while (
                not (streams := engine.scheduler.streams()) or len(streams[0].generated) < generated
            ):
                step(engine)
            expected = mtp.draft_logits(prompt + streams[0].generated, 3)
            assert (draft_logits(engine, streams[0], 3) - expected).abs().max() < 1e-4
        engine.scheduler.cancel(request)
    assert engine.context.prompt_tokens_cached
    assert not engine.scheduler.pool.held


@pytest.mark.parametrize("name", ["deepseek-v3", "glm4-moe"])
@torch.no_grad()
def test_where_transformers_runs_the_layer_it_agrees_with_the_plain_version(tmp_path, name):
    from transformers.modeling_layers import MtpModel

    mtp, tokens = Mtp(CASES[name].model()), torch.tensor([prompt_of(40)])
    model = type(mtp.model).from_pretrained(mtp.save(tmp_path), attn_implementation="eager")
    # It finds the layer by the number that it has in the real model.
    model._keys_to_ignore_on_load_unexpected = [rf"layers\.{model.config.num_hidden_layers}\."]
    hidden, positions = model.model(tokens[:, :-1]).last_hidden_state, torch.arange(1, 40)[None]
    _, logits, _ = MtpModel.from_pretrained(model)(tokens[:, 1:], hidden, None, positions, None)
    assert (logits[0] - mtp.draft_logits(tokens[0].tolist(), 1)).abs().max() < 1e-4


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    "name", [*FAMILIES, *(pytest.param(name, marks=pytest.mark.thorough) for name in LARGE)]
)
async def test_drafts_are_accepted_and_rejected_and_change_no_bit(tmp_path, drafting, name):
    folder = Mtp(CASES[name].model()).save(tmp_path)
    sampling = SamplingParams(80, temperature=2, top_logprobs=1, logit_bias={7: 20, 8: 20, 9: 20})
    requests = [EngineRequest(prompt_of(n), sampling, {0: (), 1: ()}) for n in (1, 40)]
    plain, size = load_engine(folder), 5 * CASES[name].block_multiple
    engine = load_engine(folder, speculate="MTP", speculate_tokens=3, block_size=size)
    engine.speculator.drafter = StepwiseDrafter(engine.runner, engine.context.cache)
    assert await generate_in_loop(engine, *requests) == generate(plain, *requests)
    accepted, drafted = engine.speculator.accepted, engine.speculator.drafted
    assert drafted[0] > accepted[0] > accepted[1] > accepted[2] > 0
    assert engine.weights_digest == plain.weights_digest


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_a_checkpoint_without_the_layer_is_refused(tmp_path, name):
    with pytest.raises(StartupError, match="has no MTP layer that kvrelay can run"):
        load_engine(models.save(CASES[name].model(), tmp_path), speculate="mtp")
