"""Any prefill worker pairs with any decode worker, and a resume on that pair keeps the bits."""

import importlib.util
import signal
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay.client import Client
from kvrelay.loader.source import KV_DTYPES
from kvrelay_kernels.kv_layout import KvLayout
from tests.support import models
from tests.support.architectures import CASES
from tests.support.cluster import transcript, wait_until
from tests.support.engines import C_BACKENDS
from tests.support.fleet import Fleet
from tests.support.streams import OPTIONS, PROMPT, calm, cold, with_decode_killed

IDENTICAL, LOGPROB_TOLERANCE = 0, 0.1
COMPACT_TOLERANCE = 2  # The tiny model has 16 dims to a head, and very sharp attention.
BRIEF = {"max_tokens": 24, "min_tokens": 24}
# A step in Triton's interpreter takes a second, and a search for top_p another.
BRIEFEST = {"max_tokens": 4, "min_tokens": 4, "n": 1, "top_p": 1, "prompt": PROMPT[:19]}
ON_TRITON = BRIEF if torch.cuda.is_available() else BRIEFEST
needs_triton = pytest.mark.skipif(not importlib.util.find_spec("triton"), reason="needs Triton")


def tolerate_silence(fleet):
    """Triton's interpreter stores KV on the event loop, which then misses seconds of keepalives."""
    fleet.start_with("tolerates_silence", "prefill0", "decode0", "gateway")


def both_ways(name, one, other, tolerance=IDENTICAL, marks=()):
    return [
        pytest.param(*pair, tolerance, id=f"{name}-{way}", marks=marks)
        for way, pair in (("there", (one, other)), ("back", (other, one)))
    ]


def add(fleet, name, unlike):
    """`unlike` is some flags, or the name of a C tier."""
    flags, env = ("", {"KVRELAY_KERNELS": unlike}) if unlike in C_BACKENDS else (unlike, {})
    fleet.add_worker(name, flags, env=env)


def furthest_from(plain, choices, prompt):
    """The largest difference from the logprobs that a plain cluster gives to the same tokens."""
    differences = []
    for pieces in choices.values():
        tokens = [token for ids, *_ in pieces for token in ids]
        ours = [each for _, _, logprobs, _ in pieces for each in logprobs["token_logprobs"]]
        scored = plain.choice(prompt + tokens, echo=True, logprobs=0, max_tokens=0)
        theirs = scored["logprobs"]["token_logprobs"][len(prompt) :]
        differences += [abs(a - b) for a, b in zip(ours, theirs, strict=True)]
    return max(differences)


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("prefill", "decode", "tolerance"),
    [
        *both_ways("blocks", "--block-size 16", "--block-size 64"),
        *both_ways("threads", "--threads 1", "--threads 3"),
        *both_ways("instructions", C_BACKENDS[0], C_BACKENDS[-2 if len(C_BACKENDS) > 2 else -1]),
        *both_ways("transport", "--transport auto", "--transport grpc"),
        *both_ways("ranks-1-2", "", "--tensor-parallel 2", 0, pytest.mark.thorough),
        *both_ways(
            "ranks-2-4",
            "--tensor-parallel 2 --block-size 7",
            "--tensor-parallel 4",
            0,
            pytest.mark.thorough,
        ),
        *both_ways("kv", "--kv-dtype fp32", "--kv-dtype bf16", LOGPROB_TOLERANCE),
        *both_ways("fp8", "--kv-dtype fp8", "", COMPACT_TOLERANCE),
        *both_ways("turbo", "--kv-dtype turbo4", "--block-size 7", COMPACT_TOLERANCE),
        *both_ways(
            "triton", "", "--device cuda", LOGPROB_TOLERANCE, [needs_triton, pytest.mark.thorough]
        ),
        pytest.param(
            *("--kv-dtype turbo4", "--kv-dtype turbo4 --device cuda", COMPACT_TOLERANCE),
            id="triton-turbo",
            marks=[needs_triton, pytest.mark.thorough],
        ),
    ],
)
def test_unlike_pairs(fleet, tiny, prefill, decode, tolerance):
    options = BRIEF
    if "cuda" in prefill + decode:
        options = ON_TRITON
        tolerate_silence(fleet)
    add(fleet, "prefill0", prefill)
    add(fleet, "decode0", decode)
    client = fleet.add_gateway()
    served = calm(client, **options)
    shown = ("block_size", "threads", "kernels", "transport", "tensor_parallel", "numerics_id")
    assert len({tuple(map(worker.get, shown)) for worker in client.workers()}) == 2
    if tolerance == IDENTICAL:
        assert served == calm(tiny, **options)
    else:
        assert 0 < furthest_from(tiny, served, options.get("prompt", PROMPT)) < tolerance
    assert with_decode_killed(fleet, client, options) == served
    assert client.prompt_tokens("decode") == 0
    assert "resumed on" not in fleet["gateway"].output()
    client.wait_until_idle()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("dtype", ["fp8", "turbo4", "turbo3"])
def test_compact_kv_travels_compact_and_keeps_its_bits_however_it_is_served(fleet, dtype):
    fleet.add_worker("prefill0", f"--kv-dtype {dtype} --block-size 8 --chunk-tokens 11")
    fleet.add_worker("decode0", f"--kv-dtype {dtype}", env={"KVRELAY_KERNELS": C_BACKENDS[-1]})
    client = fleet.add_gateway()
    served = calm(client, **BRIEF)
    layout = KvLayout(2, 2, 16, 8, KV_DTYPES[dtype])
    assert client.total("kv_bytes_received") == layout.blocks_for(len(PROMPT)) * layout.block_bytes
    assert with_decode_killed(fleet, client, BRIEF) == served
    fleet["prefill0"].signal(signal.SIGKILL)
    wait_until(lambda: client.workers("prefill")[0]["state"] == "down")
    assert cold(client, **BRIEF) == served


@needs_triton
@pytest.mark.thorough
def test_triton_gives_the_same_bits_split_resumed_and_colocated(fleet):
    if (ranks := 1 if torch.cuda.device_count() == 1 else 2) == 1:
        warnings.warn("with one GPU, NCCL and CUDA IPC go untested", stacklevel=1)
    tolerate_silence(fleet)
    fleet.add_worker("prefill0", f"--device cuda --block-size 7 --tensor-parallel {ranks}")
    fleet.add_worker("decode0", "--device cuda --chunk-tokens 11")
    client = fleet.add_gateway()
    resumed = with_decode_killed(fleet, client, ON_TRITON)
    assert client.total("kv_bytes_received") > 0
    fleet["prefill0"].signal(signal.SIGKILL)
    wait_until(lambda: client.workers("prefill")[0]["state"] == "down")
    assert cold(client, **ON_TRITON) == resumed


@needs_triton
@pytest.mark.thorough
@pytest.mark.skipif(torch.cuda.device_count() == 1, reason="NCCL needs a GPU for each rank")
def test_triton_gives_the_same_bits_with_experts_apart_and_in_stages(tmp_path):
    with Fleet(models.save(CASES["mixtral"].model().bfloat16(), tmp_path)) as fleet:
        tolerate_silence(fleet)
        fleet.add_worker("prefill0", "--device cuda --expert-parallel 2")
        fleet.add_worker("decode0", "--device cuda --pipeline-parallel 2 --block-size 7")
        split = cold(client := fleet.add_gateway(), **ON_TRITON)
        assert client.prompt_tokens("decode") == 0
        fleet.addresses.clear()
        fleet.add_worker("decode1", "--device cuda")
        assert cold(fleet.add_gateway("gateway1"), **ON_TRITON) == split


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize(
    ("fault", "sentence"),
    [
        ("gpu_lost", "the GPU has failed (unspecified launch failure): see nvidia-smi"),
        ("gpu_full", "the GPU is out of memory: lower --kv-tokens"),
    ],
)
def test_a_failed_gpu_ends_its_worker_with_one_sentence_and_streams_move_on(
    fleet, tiny, ranks, fault, sentence
):
    fleet.add_worker("prefill0")
    fleet.add_worker("decode0", f"--tensor-parallel {ranks}")
    fleet.add_worker("decode1")
    client = fleet.add_gateway()
    fleet["decode0"].switch(fault).touch()
    events = list(client.stream(PROMPT, **OPTIONS | BRIEF))
    assert transcript(events) == calm(tiny, **BRIEF)
    assert fleet["decode0"].exit_code() == 1
    assert sentence in fleet["decode0"].output()  # The fleet fails the test for any traceback.


def test_a_resume_prefers_its_numerics_and_says_when_they_are_gone(fleet, tiny):
    fleet.add_worker("prefill0")
    for name, dtype in {"decode0": "bf16", "decode1": "fp32", "decode2": "bf16"}.items():
        fleet.add_worker(name, f"--kv-dtype {dtype}")
    client = fleet.client = fleet.add_gateway()

    fleet["decode0"].switch("killed_midway").touch()
    events = list(client.stream(PROMPT, **OPTIONS | BRIEF))
    assert fleet["decode0"].exit_code() == -signal.SIGKILL
    assert transcript(events) == calm(tiny, **BRIEF)
    assert not any("numerics_changed" in event for event in events)

    fleet["decode1"].switch("killed_midway").touch()  # It is next, having had no turn.
    events = list(client.stream(PROMPT[::-1], **OPTIONS | BRIEF))
    assert events[-1]["numerics_changed"] is True
    assert furthest_from(tiny, transcript(events), PROMPT[::-1]) < LOGPROB_TOLERANCE
    assert "bf16, since no workers have" in fleet["gateway"].output()

    fleet.restart("decode1")
    fleet["decode1"].switch("killed_midway").touch()
    with Client(client.grpc_address) as grpc:
        result = grpc.generate([1, 2, 3], max_tokens=9, ignore_eos=True).result()
    assert (result.numerics_changed, result.usage.completion_tokens) == (True, 9)


def test_without_nixl_kv_travels_over_grpc_with_a_notice(fleet, tiny):
    fleet.add_worker("prefill0")
    fleet.start_with("no_nixl", "decode0")
    fleet.add_worker("decode0")
    client = fleet.add_gateway()
    assert calm(client, **BRIEF) == calm(tiny, **BRIEF)
    assert client.workers("decode")[0]["transport"] == "grpc"
    assert "NIXL is missing" in fleet["decode0"].output()


def test_work_divides_between_a_fast_and_a_slow_prefill_worker(fleet):
    fleet.start_with("real_timing", "gateway")
    client = fleet.start(prefill=2, prefill_flags="--chunk-tokens 32")
    fleet["prefill1"].switch("slow").touch()

    def computed_after(requests):
        with ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda _: cold(client, max_tokens=1, min_tokens=1), range(requests)))
        return [worker["prompt_tokens_computed"] for worker in client.workers("prefill")]

    before, after = computed_after(24), computed_after(80)
    fast, slow = (now - then for now, then in zip(after, before, strict=True))
    assert fast > 3 * slow
