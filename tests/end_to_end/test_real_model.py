"""SmolLM2-135M-Instruct through real processes."""

import argparse
import inspect
import sys
import textwrap
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import grpc
import psutil
import pytest
import torch
from transformers import AutoModelForCausalLM, AutoTokenizer

from benchmarks.perplexity import perplexity
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay.runtime.host import usable_cores
from kvrelay.scheduler.request import EngineRequest, SamplingParams
from kvrelay_kernels.quantized import WeightQuant
from kvrelay_proto.v1 import inference_pb2, inference_pb2_grpc
from tests.support.cluster import up, wait_until
from tests.support.engines import C_BACKENDS, generate, load_engine

TOKEN_BYTES = 23_040
linux_only = pytest.mark.skipif(sys.platform != "linux", reason="NIXL and /proc are Linux's")


@pytest.fixture(scope="module")
def client():
    with up(DEFAULT_MODEL) as started:
        yield started


@pytest.fixture(scope="module")
def prompts():
    """Real prose and code, from the standard library."""
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    code, prose = (tokenizer.encode(t) for t in (inspect.getsource(textwrap), argparse.__doc__))
    question = [{"role": "user", "content": "Why is the sky blue?"}]
    chat = tokenizer.apply_chat_template(question, add_generation_prompt=True)["input_ids"]
    return [code[:2000], prose[:1], chat, prose[:257], code[900:1500]]


def test_the_first_long_prompt_allocates_nothing(client, prompts):
    workers = [psutil.Process(worker["pid"]) for worker in client.workers()]
    before = [worker.memory_info().rss for worker in workers]
    client.complete(prompts[4], max_tokens=4, logprobs=5, temperature=1)
    growth = [worker.memory_info().rss - rss for worker, rss in zip(workers, before, strict=True)]
    assert max(growth) < 600 * TOKEN_BYTES // 2, growth  # Well under that prompt's KV alone.


@pytest.mark.thorough
def test_every_greedy_token_is_near_the_best_logit_of_fp32_transformers(client, prompts):
    oracle = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    received = client.total("kv_bytes_received")
    worst = 0.0
    for prompt in prompts:
        cold = client.choice(prompt, max_tokens=64, ignore_eos=True, cache_salt="cold")
        answer = cold["token_ids"]
        with torch.no_grad():
            logits = oracle(torch.tensor([prompt + answer[:-1]]), logits_to_keep=64).logits[0]
        worst = max(worst, float((logits.amax(-1) - logits[range(64), answer]).max()))
    print(f"worst distance from the best logit: {worst:.4f}")
    assert worst < 0.3
    assert client.total("prompt_tokens_computed", "decode") == 0
    in_whole_blocks = sum(len(prompt) + -len(prompt) % 16 for prompt in prompts)
    assert client.total("kv_bytes_received") - received == in_whole_blocks * TOKEN_BYTES


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("tier", C_BACKENDS)
def test_a_split_batch_has_the_bits_of_a_lone_engine_on_each_tier(client, prompts, tier):
    engine = load_engine(DEFAULT_MODEL, tier, threads=2, block_size=24, chunk_tokens=19)
    sampled = {"temperature": 1.0, "seed": 4, "top_p": 0.9, "repetition_penalty": 1.1}
    requests = [(prompts[2], {}), (prompts[2], sampled), (prompts[3][:70], sampled)]

    def ask(request):
        return client.choice(request[0], max_tokens=10, ignore_eos=True, logprobs=0, **request[1])

    with ThreadPoolExecutor(3) as pool:
        served = list(pool.map(ask, requests))
    for (prompt, options), choice in zip(requests, served, strict=True):
        [picks] = generate(
            engine, EngineRequest(prompt, SamplingParams(10, top_logprobs=0, **options))
        )
        assert choice["token_ids"] == [pick.token for pick in picks[0]]
        assert choice["logprobs"]["token_logprobs"] == [pick.logprob for pick in picks[0]]


def test_each_worker_borrows_the_cores_that_the_other_leaves_idle(client, prompts):
    client.complete(prompts[2], max_tokens=8, ignore_eos=True)
    assert [worker["threads"] for worker in client.workers()] == [usable_cores()] * 2


@pytest.mark.thorough
def test_int8_weights_keep_the_perplexity():
    exact, rounded = (perplexity(DEFAULT_MODEL, d, 4) for d in (torch.bfloat16, WeightQuant.INT8))
    assert exact != rounded == pytest.approx(exact, rel=0.01)


def test_a_chat_ends_by_itself_with_a_sensible_answer(client):
    question = [{"role": "user", "content": "What is the capital of France? Answer briefly."}]
    _, body = client.request("/v1/chat/completions", {"messages": question, "temperature": 0})
    [choice] = body["choices"]
    assert "Paris" in choice["message"]["content"]
    assert choice["finish_reason"] == "stop"


def test_a_disconnect_mid_answer_frees_the_pools(client):
    before = client.total("tokens_generated")
    events = client.stream("Once", max_tokens=2000, n=2, ignore_eos=True)
    for _ in range(8):
        next(events)
    assert client.total("kv_blocks_held", "decode") > 0
    events.close()
    client.wait_until_idle()
    assert client.total("tokens_generated") - before < 2000


def test_a_grpc_cancel_mid_transfer_frees_both_pools(client, prompts):
    computed, received = client.total("prompt_tokens_computed"), client.total("kv_bytes_received")
    with grpc.insecure_channel(client.grpc_address) as channel:
        request = inference_pb2.GenerateRequest(prompt_token_ids={"ids": prompts[0] * 3})
        call = inference_pb2_grpc.InferenceStub(channel).Generate(request)
        wait_until(lambda: client.total("kv_bytes_received") > received)
        assert all(worker["kv_blocks_held"] >= 375 for worker in client.workers())
        call.cancel()
        client.wait_until_idle()
    assert client.total("prompt_tokens_computed") - computed < 6000


@linux_only
def test_the_kv_crosses_over_ucx_and_each_process_maps_only_what_it_needs(client):
    assert [worker["transport"] for worker in client.workers()] == ["ucx", "ucx"]
    for child in psutil.Process(client.process.popen.pid).children():
        mapped = Path(f"/proc/{child.pid}/maps").read_text()
        assert ("libtorch" in mapped) == ("gateway" not in child.cmdline())
        assert "/models--" not in mapped, "a second copy of the weights"
        addresses = {c.laddr.ip for c in child.net_connections() if c.status == psutil.CONN_LISTEN}
        assert addresses <= {"127.0.0.1", "::1", "::ffff:127.0.0.1"}
