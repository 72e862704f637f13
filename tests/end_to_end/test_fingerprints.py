"""What decides an answer's bits is named in the answer, and is never mixed in one."""

import re

import torch
from click.testing import CliRunner

from kvrelay.client import Client
from kvrelay_cli.main import main
from tests.support import models
from tests.support.architectures import CASES
from tests.support.fleet import Fleet

CHAT = {"messages": [{"role": "user", "content": "a"}], "max_tokens": 3}


def test_two_sets_of_weights_behind_one_gateway_show_in_answers_status_and_doctor(fleet, tmp_path):
    other = models.save(models.random_model(seed=1).bfloat16(), tmp_path)
    for name in ("prefill0", "decode0", "prefill1", "decode1"):
        fleet.add_worker(name, f"--model {other}" * name.endswith("1"))
    client = fleet.client = fleet.add_gateway()
    names = [fleet.status(name)["system_fingerprint"] for name in ("decode0", "decode1")]
    answers = [client.complete([1, 2], max_tokens=9, ignore_eos=True) for _ in range(4)]
    seen = {(each["system_fingerprint"], str(each["choices"])) for each in answers}
    assert sorted(name for name, _ in seen) == sorted(names)
    assert "have different weights" in fleet["gateway"].output()

    events = client.events("/v1/chat/completions", CHAT)
    assert {event["system_fingerprint"] for event in events} < set(names)
    response = client.request("/v1/responses", {"input": "a", "max_output_tokens": 1})[1]
    assert response["system_fingerprint"] in names
    with Client(client.grpc_address) as caller:
        assert caller.generate("a", max_tokens=2).result().system_fingerprint in names
        assert caller.select("a", ["b"]).system_fingerprint in names
        both = caller.generate(["a", "b"], max_tokens=2).result()
        assert both.system_fingerprint == "+".join(sorted(names))

    status, doctor = (
        CliRunner().invoke(main, [*command, "--url", client.url]).output
        for command in (["status"], ["doctor", "--cluster-only"])
    )
    for output in (status, doctor):
        assert re.search(rf"{names[0]} \(prefill0, decode0\) has weights \w+, --model ", output)
        assert re.search(
            rf"{names[1]} \(prefill1, decode1\) has weights \w+, --model {other}", output
        )
    assert re.findall(r"(\w+) +pair +(\w+ to \w+)", doctor) == [
        ("ok", "prefill0 to decode0"),
        ("ok", "prefill1 to decode1"),
    ]
    assert re.findall(r"FAIL +(\w+)", doctor) == ["models"]


@torch.no_grad()
def test_longrope_gives_each_request_one_set_of_factors_whatever_is_cached(tmp_path):
    oracle, prompt = CASES["phi3"].model(), list(range(20))
    with Fleet(models.save(oracle, tmp_path)) as fleet:
        client = fleet.start()
        for stated, length in ((None, 12), (13, 13), (12, 12), (40, 40)):
            choice = client.choice(prompt, max_tokens=stated, ignore_eos=True, logprobs=0)
            answer = choice["token_ids"]
            assert len(answer) == length
            # The oracle chooses its factors by the length of the whole sequence.
            logits = oracle(torch.tensor([prompt + answer])).logits[0, len(prompt) - 1 : -1]
            expected = logits.log_softmax(-1)[range(length), answer]
            served = torch.tensor(choice["logprobs"]["token_logprobs"])
            assert (served - expected).abs().max() < 1e-4
        assert client.total("prompt_tokens_cached", "prefill") == 2 * 16
        events = client.stream([1] * 32, ignore_eos=True)  # It is long already, so it goes on.
        assert not any(next(events)["choices"][0]["finish_reason"] for _ in range(40))
