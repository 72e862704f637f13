"""Drafts change no bit of any kind of request."""

import re
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from click.testing import CliRunner

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.http_client import call
from kvrelay_cli.main import main
from tests.support import models
from tests.support.architectures import CASES
from tests.support.cluster import transcript
from tests.support.drafters import DRAFTERS, saved
from tests.support.engines import load_engine
from tests.support.fleet import Fleet
from tests.support.mtp import Mtp
from tests.support.streams import OPTIONS, PROMPT, in_background

FEW_TOKENS = {str(token): 12 for token in b"abc"}  # So that the text repeats itself.
PLAIN = {"max_tokens": 100, "ignore_eos": True, "logprobs": 2, "logit_bias": FEW_TOKENS}
REQUESTS = [
    PLAIN,
    PLAIN | {"temperature": 0.7, "seed": 1, "top_k": 20},
    OPTIONS | {"max_tokens": 60, "min_tokens": 40, "logit_bias": FEW_TOKENS, "temperature": 0.4},
    PLAIN | {"stop": ["cab", "aaaaaaa", "bbbbbbb", "ccccccc"], "max_tokens": 200},
    {"max_tokens": 80, "logprobs": 1, "structured_outputs": {"regex": "(one two [a-c] ){12}end"}},
    PLAIN
    | {
        "temperature": 1,
        "seed": 2,
        "ignore_eos": False,
        "structured_outputs": {"regex": "(ab?|c)+!"},
    },
]


@pytest.fixture(scope="module")
def similar_model(tmp_path_factory):
    """It agrees with the tiny model more often than not."""
    model = models.random_model()
    for parameter in model.parameters():
        parameter.data += 0.004 * torch.randn_like(parameter)
    return models.save(model.bfloat16(), tmp_path_factory.mktemp("similar"))


def answer(client, options):
    return transcript(client.stream(PROMPT, **options))


def counts(client, name):
    return client.workers("decode")[0]["acceptance"][name]


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("drafter", ["NGram", "model"])
def test_the_bits_are_those_of_no_speculation(fleet, tiny, similar_model, drafter):
    flags = "--block-size 5 --speculate " + drafter.replace("model", str(similar_model))
    fleet.add_worker("prefill0")
    fleet.start_with("always_drafts", "decode0")
    fleet.add_worker("decode0", flags)
    client = fleet.add_gateway(flags="--worker-wait-seconds 200")
    expected = [answer(tiny, options) for options in REQUESTS]
    for options, calm in zip(REQUESTS, expected, strict=True):
        before = sum(counts(client, "accepted"))
        assert answer(client, options) == calm
        # A draft model knows no grammar, and a stop string may come before any draft.
        hopeless = "stop" in options or (drafter != "NGram" and options is REQUESTS[4])
        assert hopeless or sum(counts(client, "accepted")) > before, options
    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(answer, [client] * len(REQUESTS), REQUESTS)) == expected
    assert sum(counts(client, "drafted")) > sum(counts(client, "accepted"))

    [worker] = client.workers("decode")
    with call(worker["metrics_url"]) as response:
        metrics = response.read().decode()
    assert f'accepted_total{{position="1"}} {counts(client, "accepted")[1]}.0' in metrics

    fleet["decode0"].switch("killed_midway").touch()
    resumed = in_background(answer, client, REQUESTS[4])
    assert fleet["decode0"].exit_code() == -signal.SIGKILL
    fleet["decode0"].start()
    assert resumed.result() == expected[4]
    client.wait_until_idle()


@pytest.mark.thorough
def test_a_worker_of_several_ranks_drafts_on_the_first(fleet, tiny, similar_model):
    fleet.start_with("always_drafts", "decode0")
    client = fleet.start(prefill=0, decode_flags=f"--speculate {similar_model} --tensor-parallel 2")
    assert answer(client, PLAIN | {"max_tokens": 30}) == answer(tiny, PLAIN | {"max_tokens": 30})
    assert any(counts(client, "accepted"))


def test_doctors_verdicts_on_a_live_worker(fleet, tiny_model):
    """The model drafts for itself, so every draft is right until the text repeats by chance."""
    fleet.start_with("always_drafts", "decode0")
    flags = f"--speculate {tiny_model} --weights-dtype bf16"
    client = fleet.start(prefill=0, decode_flags=flags)
    doctor = ["doctor", "--model", str(tiny_model), "--url", client.url, "--transport", "grpc"]
    assert "too little traffic" in CliRunner().invoke(main, doctor).output
    for seed in range(9):
        client.complete(PROMPT[seed:], max_tokens=60, ignore_eos=True, temperature=1, seed=seed)
    result = CliRunner().invoke(main, doctor)
    assert result.exit_code == 1
    assert re.search("FAIL +drafts .* is 1.00", result.output)

    answer(client, REQUESTS[1])
    assert re.search("ok +drafts .* healthy", CliRunner().invoke(main, doctor).output)
    fleet["decode0"].signal(signal.SIGKILL)
    fleet.wait_for("decode0", "down")
    assert re.search("warn +drafts .* cannot judge", CliRunner().invoke(main, doctor).output)


def test_a_model_that_cannot_draft_is_refused(tiny_model, tmp_path):
    retokenized = shutil.copytree(tiny_model, tmp_path / "retokenized")
    saved = (retokenized / "tokenizer.json").read_text()
    swapped = saved.replace('"a": 97', '"a": 98').replace('"b": 98', '"b": 97')
    (retokenized / "tokenizer.json").write_text(swapped)
    for model, message in [
        (retokenized, "whose tokenizer is not --model's: token 97 is 'b', not 'a'"),
        (tmp_path / "absent", "--speculate is .* not a folder"),
    ]:
        with pytest.raises(StartupError, match=message):
            load_engine(tiny_model, speculate=str(model))


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "family"),
    [
        *((name, None) for name in ("dflash", "eagle")),
        *((name, "deepseek-v3") for name in ("dflash", "eagle")),
        *(("mtp", each) for each in ("deepseek-v3.2", "mimo-v2", "glm5-next", "deepseek-v4")),
    ],
)
def test_a_drafters_cache_crosses_the_split_between_unlike_workers(tmp_path, name, family):
    """The drafter's logits are those that it has alone, and the answer is that of no drafts."""
    if name in DRAFTERS:
        _, model, speculate = saved(tmp_path, name, family and CASES[family].model())
    else:
        model, speculate = Mtp(CASES[family].model()).save(tmp_path), name
    flag, answers, drafts = f"--speculate {speculate} --speculate-tokens 3", [], []
    sampled = {"max_tokens": 60, "ignore_eos": True, "logprobs": 2, "temperature": 2, "seed": 1}
    ranks = "--tensor-parallel 2 --pipeline-parallel 2"
    for prefill, decode in ((0, ""), (0, flag), (1, f"{flag} {ranks}")):
        with Fleet(model) as fleet:
            fleet.start_with("always_drafts", "decode0")
            fleet.start_with("prints_drafts", "decode0")
            client = fleet.start(
                prefill=prefill,
                prefill_flags=f"{flag} --block-size 6",
                decode_flags=decode,
                decode_hosts=4 if prefill else 1,
            )
            answers.append(answer(client, sampled))
            drafts.append(dict(re.findall(r"drafted (.*) at (.*)", fleet["decode0"].output())))
            assert bool(client.total("kv_bytes_received")) == prefill
    assert answers == answers[:1] * 3
    _, alone, split = drafts
    assert len(alone.items() & split.items()) > 0.8 * len(alone) > 20
