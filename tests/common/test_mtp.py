"""`--speculate mtp` against a plain torch version of each published layer."""

import pytest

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


@pytest.mark.parametrize(
    ("name", "backend"),
    [
        *((name, C_BACKENDS[0]) for name in (*FAMILIES, *LARGE)),
        ("qwen3.5", "reference"),
        pytest.param("qwen3.5", CUDA, marks=pytest.mark.thorough),
    ],
)
def test_drafts_have_the_published_layers_logits_cold_and_after_a_prefix_hit(
    tmp_path, name, backend
):
    case, length = CASES[name], 70 if backend == CUDA else 90
    if name == "glm5-next":  # The published layer's groups of keys start a token later.
        case = case._replace(features=case.features | {"index_topk": 128})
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


@pytest.mark.parametrize("name", FAMILIES)
async def test_drafts_are_accepted_and_rejected_and_change_no_bit(tmp_path, drafting, name):
    folder = Mtp(CASES[name].model()).save(tmp_path)
    sampling = SamplingParams(80, temperature=2, top_logprobs=1, logit_bias={7: 20, 8: 20, 9: 20})
    requests = [EngineRequest(prompt_of(n), sampling, {0: (), 1: ()}) for n in (1, 40)]
    plain, engine = (
        load_engine(folder),
        load_engine(folder, speculate="MTP", speculate_tokens=3, block_size=5),
    )
    engine.speculator.drafter = StepwiseDrafter(engine.runner, engine.context.cache)
    assert await generate_in_loop(engine, *requests) == generate(plain, *requests)
    accepted, drafted = engine.speculator.accepted, engine.speculator.drafted
    assert drafted[0] > accepted[0] > accepted[1] > accepted[2] > 0
    assert engine.weights_digest == plain.weights_digest


@pytest.mark.parametrize("name", ["qwen3.5", "lfm2"])
def test_a_checkpoint_without_the_layer_is_refused(tmp_path, name):
    with pytest.raises(StartupError, match="has no MTP layer that kvrelay can run"):
        load_engine(models.save(CASES[name].model(), tmp_path), speculate="mtp")
