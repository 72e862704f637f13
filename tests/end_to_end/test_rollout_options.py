"""What trainers ask of a rollout, against transformers."""

import base64
import signal

import numpy as np
import pytest
import torch

from kvrelay.client import Client
from kvrelay.scheduler.events import Scored
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.architectures import CASES
from tests.support.cluster import wait_until
from tests.support.engines import load_engine, picks_of, prompt_of, step
from tests.support.fleet import Fleet
from tests.support.streams import in_background

PROMPT = prompt_of(90)


@torch.no_grad()
def experts_taken(model, tokens):
    """As [token][layer][top k], each token's in order of id."""
    taken = []
    hooks = [
        module.register_forward_pre_hook(lambda _, given: taken.append(given[1]))
        for name, module in model.named_modules()
        if name.endswith(".experts")
    ]
    model(torch.tensor([tokens]), use_cache=False)
    for hook in hooks:
        hook.remove()
    return torch.stack(taken, 1).sort(-1).values.tolist()


def unpacked(data, like):
    return np.sort(np.frombuffer(data, "<i4").reshape(np.shape(like))).tolist()


@pytest.mark.parametrize("name", ["deepseek-v3", "qwen3-next", "gpt-oss", "gemma4-moe"])
def test_each_family_reports_the_experts_that_transformers_takes(tmp_path, name):
    engine = load_engine(models.save(model := CASES[name].model(), tmp_path))
    sampling = SamplingParams(max_tokens=4, top_logprobs=0, routed_experts=True)
    engine.scheduler.submit(request := EngineRequest(PROMPT, sampling, score_from=1))
    while step(engine):
        pass
    scored = [each.logprobs for each in engine.scheduler.events if isinstance(each, Scored)]
    picks = picks_of(engine, [request])[0][0]
    expected = experts_taken(model, PROMPT + [each.token for each in picks[:-1]])
    assert unpacked(b"".join(each.experts for each in (*scored, *picks)), expected) == expected


@pytest.mark.thorough
def test_experts_come_through_stages_speculation_and_a_failover(tmp_path):
    with Fleet(models.save(model := CASES["qwen3-moe"].model(), tmp_path)) as fleet:
        fleet.add_worker("decode1", "--speculate ngram")
        client = fleet.start(
            prefill_flags="--pipeline-parallel 2", decode_flags="--speculate ngram"
        )
        options = {"max_tokens": 50, "ignore_eos": True, "return_routed_experts": True, "n": 2}
        options |= {"temperature": 1, "seed": 1}
        choices = client.complete(PROMPT, **options)["choices"]
        for choice in choices:
            expected = experts_taken(model, PROMPT + choice["token_ids"][:-1])
            assert unpacked(base64.b64decode(choice["routed_experts"]), expected) == expected
            assert choice["logprobs"] is None
        before = client.total("tokens_generated", "decode")
        client.hold.touch()
        again = in_background(client.complete, PROMPT, **options)
        wait_until(lambda: client.total("tokens_generated", "decode") > before + 20)
        fleet.busy("decode").signal(signal.SIGKILL)
        client.hold.unlink()
        assert again.result()["choices"] == choices
        with Client(client.grpc_address) as grpc:
            first = grpc.generate(PROMPT, **options).result().choices[0]
        assert first.routed_experts == base64.b64decode(choices[0]["routed_experts"])
        assert first.logprobs == first.prompt_logprobs == []


def test_processed_logprobs_are_after_temperature_and_tokens_can_be_named_by_id(tmp_path):
    with Fleet(models.save(model := models.random_model(), tmp_path)) as fleet:
        client = fleet.start()
        options = {
            "max_tokens": 9,
            "temperature": 0.6,
            "seed": 1,
            "logprobs": 2,
            "ignore_eos": True,
        }
        raw = client.choice(PROMPT, **options)
        processed = client.choice(PROMPT, **options, logprobs_mode="processed_logprobs")
        by_default = fleet.add_gateway("processing", "--logprobs-mode processed_logprobs")
        assert by_default.choice(PROMPT, **options) == processed
        assert by_default.choice(PROMPT, **options, logprobs_mode="raw_logprobs") == raw
        ids = raw["token_ids"]
        logits = model(torch.tensor([PROMPT + ids[:-1]])).logits[0, len(PROMPT) - 1 :].detach()
        for choice, temperature in ((raw, 1), (processed, 0.6)):
            expected = (logits / temperature).log_softmax(-1)[range(9), ids].tolist()
            assert choice["logprobs"]["token_logprobs"] == pytest.approx(expected, abs=1e-4)

        named = client.choice(PROMPT, **options, return_tokens_as_token_ids=True)["logprobs"]
        assert named["tokens"] == [f"token_id:{each}" for each in ids]
        assert next(iter(named["top_logprobs"][0])) == f"token_id:{logits[0].argmax()}"
        status, body = client.request(
            "/v1/completions", {"prompt": [1], "return_routed_experts": True}
        )
        assert (status, body["error"]["param"]) == (400, "return_routed_experts")
