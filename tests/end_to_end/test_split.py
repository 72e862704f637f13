"""Any deployment equals the simplest: a lone engine, on the portable tier, one at a time."""

import os
import random
import signal
from concurrent.futures import ThreadPoolExecutor

import pytest

from kvrelay.scheduler.request import EngineRequest, SamplingParams
from tests.support import models
from tests.support.cluster import up, wait_until
from tests.support.engines import generate, load_engine

GREEDY = {"max_tokens": 12}
SAMPLED = GREEDY | {
    "temperature": 0.9,
    "seed": 11,
    "top_k": 80,
    "top_p": 0.95,
    "min_p": 0.001,
    "repetition_penalty": 1.3,
    "frequency_penalty": 0.4,
    "presence_penalty": 0.3,
    "logit_bias": {9: 1.5},
}


@pytest.fixture(scope="module")
def assert_simplest_bits(tiny_model):
    engine = load_engine(tiny_model, "portable")

    def check(client, requests):
        def ask(request):
            prompt, n, options = request
            choices = client.complete(prompt, n=n, ignore_eos=True, logprobs=0, **options)[
                "choices"
            ]
            return [(c["token_ids"], c["logprobs"]["token_logprobs"]) for c in choices]

        with ThreadPoolExecutor(len(requests)) as pool:
            served = list(pool.map(ask, requests))
        for (prompt, n, options), choices in zip(requests, served, strict=True):
            sampling = SamplingParams(**options, top_logprobs=0)
            [picks] = generate(engine, EngineRequest(prompt, sampling, dict.fromkeys(range(n), ())))
            expected = [
                ([p.token for p in picks[i]], [p.logprob for p in picks[i]]) for i in range(n)
            ]
            assert choices == expected, (len(prompt), options)
        client.wait_until_idle()

    return check


def prompt_of(length, seed=0):
    return random.Random(length + 1000 * seed).choices(range(256), k=length)


EDGES = [
    (prompt_of(length), n, options)
    for length in (1, 15, 16, 17, 32, 49, 700)
    for n, options in ((1, GREEDY), (3, SAMPLED))
]


def test_colocated(fleet, assert_simplest_bits):
    client = fleet.start(prefill=0, decode_flags="--chunk-tokens 48")
    assert_simplest_bits(client, EDGES)
    [worker] = client.workers()
    assert (worker["role"], worker["kv_bytes_received"]) == ("decode", 0)


def test_split_between_unlike_block_sizes_over_grpc(fleet, assert_simplest_bits):
    fleet.add_worker("prefill0", "--block-size 7 --threads 2", env={"KVRELAY_TRANSPORT": "grpc"})
    fleet.add_worker("decode0", "--block-size 64 --transport grpc")
    client = fleet.add_gateway()
    assert_simplest_bits(client, EDGES)
    assert {worker["transport"] for worker in client.workers()} == {"grpc"}


@pytest.fixture(scope="module")
def two_by_two(tiny_model):
    flags = {"prefill_args": "--chunk-tokens 48", "decode_args": "--kv-tokens 1024"}
    with up(tiny_model, prefill=2, decode=2, **flags) as client:
        yield client


@pytest.mark.thorough
def test_split_over_several_workers(two_by_two, assert_simplest_bits):
    client = two_by_two
    before = client.prompt_tokens(), client.total("kv_bytes_received")
    assert_simplest_bits(client, EDGES)
    assert all(worker["tokens_generated"] for worker in client.workers())
    assert client.prompt_tokens("decode") == 0
    assert client.prompt_tokens() - before[0] >= sum(len(p) for p, *_ in EDGES)


@pytest.mark.thorough
def test_the_bytes_received_are_the_prompts_blocks(two_by_two):
    before = two_by_two.total("kv_bytes_received", "decode")
    two_by_two.complete(prompt_of(100), max_tokens=3, n=2, ignore_eos=True)
    token_bytes = 2 * 2 * 2 * 16 * 2  # Layers, heads, keys and values, dims, BF16.
    assert two_by_two.total("kv_bytes_received", "decode") - before == 112 * token_bytes


@pytest.mark.thorough
def test_answers_that_outgrow_the_pool_finish_unchanged(two_by_two, assert_simplest_bits):
    before = two_by_two.prompt_tokens()
    requests = [(prompt_of(128, seed), 1, SAMPLED | {"max_tokens": 500}) for seed in range(16)]
    assert_simplest_bits(two_by_two, requests)
    assert two_by_two.prompt_tokens() - before > 16 * 128, "nothing was preempted"


@pytest.mark.thorough
def test_a_dead_worker_is_restarted_and_used_again(two_by_two, assert_simplest_bits):
    victim = two_by_two.workers("prefill")[0]
    os.kill(victim["pid"], signal.SIGKILL)
    wait_until(
        lambda: (
            (w := two_by_two.workers("prefill")[0])["pid"] != victim["pid"]
            and w["state"] == "ready"
        )
    )
    assert_simplest_bits(two_by_two, EDGES)
    assert two_by_two.workers("prefill")[0]["prompt_tokens_computed"] > 0


def test_workers_with_different_weights_refuse_to_pair(fleet, tmp_path):
    other = models.save(models.random_model(seed=1).bfloat16(), tmp_path)
    fleet.add_worker("prefill0", f"--model {other}")
    fleet.add_worker("decode0")
    client = fleet.add_gateway(flags="--no-local-prefill", wait=False)
    wait_until(lambda: "refuse to pair" in fleet["gateway"].output())
    wait_until(lambda: len([w for w in client.workers() if w["pid"]]) == 2)
    for path, body in [("/ready", None), ("/v1/completions", {"prompt": "a"})]:
        status, refusal = client.request(path, body)
        assert status == 503
        assert "they differ in weights (" in refusal["error"]["message"]
        assert "config" not in refusal["error"]["message"]
