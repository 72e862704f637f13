"""A warm run has the bits of a cold one, and computes and moves only what is missing."""

import itertools
import random
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest

from kvrelay.client import Client
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet

BLOCK_BYTES = 16 * 256
OPTIONS = {"max_tokens": 20, "ignore_eos": True, "temperature": 1, "seed": 3, "logprobs": 1}
SEEDS = itertools.count()


def new_prompt(length):
    return random.Random(next(SEEDS)).choices(range(256), k=length)


def cost_of(client, prompt, **options):
    """Tokens cached; those computed by prefill and decode; the blocks that each received."""

    def counts():
        client.wait_until_idle()
        roles = ("prefill", "decode")
        computed = [client.total("prompt_tokens_computed", role) for role in roles]
        return computed + [client.total("kv_bytes_received", r) // BLOCK_BYTES for r in roles]

    before, warm = counts(), client.complete(prompt, **OPTIONS | options)
    costs = [now - then for now, then in zip(counts(), before, strict=True)]
    cold = client.complete(prompt, **OPTIONS | options | {"cache_salt": str(next(SEEDS))})
    assert warm["choices"] == cold["choices"]
    assert cold["usage"]["prompt_tokens_details"]["cached_tokens"] == 0
    return warm["usage"]["prompt_tokens_details"]["cached_tokens"], *costs


def second_turn(client):
    """100 tokens, an answer of 61, and 10 more. Decode has 160 of them, and prefill 96."""
    prompt = new_prompt(100)
    return prompt + client.choice(prompt, **OPTIONS | {"max_tokens": 61})["token_ids"] + [1] * 10


@pytest.fixture(scope="module")
def shared(tiny_model):
    """One pair behind three gateways, and one more that sees only decode."""
    with Fleet(tiny_model) as fleet:
        fleet.add_worker("decode0", "--chunk-tokens 8")
        fleet.colocated = fleet.add_gateway("colocated")
        fleet.add_worker("prefill0", "--chunk-tokens 8")
        fleet.client = fleet.add_gateway()
        fleet.forward_only = fleet.add_gateway("forward", "--no-pull-back")
        fleet.local_tail = fleet.add_gateway("tail", "--local-prefill-tokens 11")
        yield fleet


def test_a_prefix_that_is_warm_on_prefill_on_decode_or_on_both(shared):
    client, (cold, on_prefill, on_decode) = shared.client, (new_prompt(100) for _ in range(3))
    assert cost_of(client, cold) == (0, 100, 0, 0, 7)
    assert cost_of(client, cold) == (96, 4, 0, 0, 1)
    assert cost_of(client, cold[:96]) == (80, 16, 0, 0, 0)
    client.complete(on_prefill, max_tokens=1)
    assert cost_of(client, on_prefill) == (96, 4, 0, 0, 7)
    shared.colocated.complete(on_decode, max_tokens=2)
    assert cost_of(client, on_decode, n=2) == (96, 4, 0, 6, 1)


def test_each_way_to_a_chats_previous_answer(shared):
    assert cost_of(shared.client, second_turn(shared.client)) == (160, 11, 0, 4, 1)
    assert cost_of(shared.local_tail, second_turn(shared.client)) == (160, 0, 11, 0, 0)
    assert cost_of(shared.local_tail, [*second_turn(shared.client), 1]) == (160, 12, 0, 4, 1)
    assert cost_of(shared.forward_only, second_turn(shared.client)) == (96, 75, 0, 0, 1)


def test_a_prompts_logprobs_are_computed_though_it_is_cached(shared):
    shared.client.complete(prompt := new_prompt(40), max_tokens=2)
    assert cost_of(shared.client, prompt, echo=True) == (0, 40, 0, 0, 1)


def test_a_tenant_with_another_salt_gets_no_hit_on_any_api(shared):
    client, prompt = shared.client, new_prompt(40)
    salts = ["a", "b", None, "a", "A"]
    assert [cost_of(client, prompt, cache_salt=salt)[0] for salt in salts] == [0, 0, 0, 32, 0]
    with Client(client.grpc_address) as typed:
        usages = [typed.generate(prompt, max_tokens=2, cache_salt=s).result().usage for s in "ac"]
        usages += [typed.select(prompt, ["x"], cache_salt=salt).usage for salt in "bd"]
    assert [usage.cached_tokens for usage in usages] == [32, 0, 32, 0]
    ask = {"input": "x" * 40, "max_output_tokens": 16}
    bodies = [client.request("/v1/responses", ask | {"cache_salt": salt})[1] for salt in "aab"]
    assert [b["usage"]["input_tokens_details"]["cached_tokens"] for b in bodies] == [0, 48, 0]


def test_requests_that_arrive_together_compute_and_move_their_prefix_once(shared):
    client, prefix = shared.client, new_prompt(320)
    before = client.total("prompt_tokens_computed"), client.total("kv_bytes_received")
    with ThreadPoolExecutor(6) as pool:
        served = list(pool.map(lambda n: client.choice([*prefix, n], **OPTIONS), range(6)))
    assert client.total("prompt_tokens_computed") - before[0] == 320 + 6
    assert client.total("kv_bytes_received") - before[1] == (20 + 6) * BLOCK_BYTES
    assert served[5] == client.choice([*prefix, 5], **OPTIONS, cache_salt="cold")


@pytest.mark.parametrize("form", ["client", "colocated"])
@pytest.mark.parametrize(("prompt", "tokens"), [(4, 4000), (4000, 2)], ids=["answer", "prefill"])
def test_a_short_request_is_answered_during_a_long_one(shared, form, prompt, tokens):
    client = getattr(shared, form)
    progress = "tokens_generated" if tokens > prompt else "prompt_tokens_computed"
    slow = shared["prefill0" if form == "client" else "decode0"].switch("slow")
    slow.touch()  # So that the long one would last most of a minute.
    with Client(client.grpc_address) as typed:
        before = client.total(progress)
        with typed.generate(new_prompt(prompt), max_tokens=tokens, ignore_eos=True):
            wait_until(lambda: client.total(progress) > before + 8)
            client.complete(new_prompt(8), max_tokens=4)
            assert client.total(progress) - before < 4000
    slow.unlink()
    client.wait_until_idle()


def test_what_a_resume_finds_of_its_own_work_is_no_hit(fleet):
    client = fleet.start(1, 2, prefill_flags="--chunk-tokens 8")
    (stuck := fleet["prefill0"].switch("stuck_prompt")).touch()
    with ThreadPoolExecutor(1) as pool:
        answer = pool.submit(client.complete, new_prompt(200), max_tokens=2)
        wait_until(lambda: not stuck.exists())
        fleet.busy("decode").signal(signal.SIGKILL)
    assert client.total("prompt_tokens_cached", "prefill") >= 64
    assert answer.result()["usage"]["prompt_tokens_details"]["cached_tokens"] == 0


def test_a_pull_back_that_fails_is_computed_instead_and_only_a_bad_path_is_avoided(fleet):
    client, (late, arrive) = fleet.start(), map(fleet["prefill0"].switch, ("late", "arrive"))
    prompt = second_turn(client)
    late.touch()
    with ThreadPoolExecutor(1) as pool:
        cost = pool.submit(cost_of, client, prompt)
        wait_until(lambda: not late.exists())
        (lapse := fleet["decode0"].switch("lapse")).touch()
        wait_until(lambda: not lapse.exists())
        arrive.touch()
    assert cost.result()[:2] == (96, 75)
    assert cost_of(client, second_turn(client))[:2] == (160, 11)

    prompt = second_turn(client)
    fleet["prefill0"].switch("damage_once").touch()
    assert cost_of(client, prompt)[:3] == (96, 75, 0)
    assert cost_of(client, second_turn(client))[:4] == (96, 75, 0, 0)
    assert fleet["prefill0"].output().count("no prefix is pulled") == 1


def test_an_unlike_pair_reuses_prompts_but_not_answers(fleet):
    client = fleet.start(decode_flags="--kv-dtype fp32", gateway_flags="--local-prefill-tokens 99")
    assert cost_of(client, second_turn(client)) == (96, 75, 0, 0, 5)


def test_unlike_block_sizes_pull_back_and_a_worker_can_go_without_a_cache(fleet):
    client = fleet.start(prefill_flags="--block-size 7", decode_flags="--block-size 24")
    assert cost_of(client, second_turn(client))[:3] == (144, 27, 0)
    fleet.addresses.clear()
    fleet.add_worker("decode1", "--no-prefix-cache")
    client = fleet.add_gateway("uncached")
    assert cost_of(client, second_turn(client))[:3] == (0, 0, 171)


def test_a_new_gateway_learns_where_each_prefix_is(fleet):
    client, prompts = fleet.start(2, 2), [new_prompt(100) for _ in range(4)]
    for prompt in prompts:
        client.complete(prompt, **OPTIONS)
    assert all(worker["kv_blocks_cached"] for worker in client.workers())
    client = fleet.add_gateway("second")
    assert {cost_of(client, prompts[index]) for index in (0, 2, 3, 1)} == {(96, 4, 0, 0, 1)}


def test_the_disk_outlives_a_kill_and_a_damaged_file_is_a_miss(fleet):
    flags = f"--kv-disk-dir {fleet.folder}/kv"
    client, prompt = fleet.start(prefill_flags=flags, decode_flags=flags), new_prompt(100)
    client.complete(prompt, max_tokens=2)
    wait_until(lambda: all(w["tiers"][0]["blocks_written"] == 6 for w in client.workers()))
    damaged = sorted(Path(fleet.folder, "kv/decode-0").glob("*.kv"))[4]
    damaged.write_bytes(damaged.read_bytes()[:-1])
    for name in ("prefill0", "decode0"):
        fleet[name].signal(signal.SIGKILL)
        fleet.restart(name)
    assert cost_of(client, prompt) == (96, 4, 0, 0, 3)
    assert f"{damaged} is damaged" in fleet["decode0"].output()


def test_one_request_mends_the_disk_and_a_deleted_folder_comes_back(fleet):
    def cached_after_eviction():
        client.complete(new_prompt(1020), max_tokens=1)
        usage = client.complete(prompt, max_tokens=1)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    def wait_for(files):
        wait_until(lambda: all(path.exists() and path.stat().st_size > 4 for path in files))

    folder = Path(fleet.folder, "kv")
    client = fleet.start(0, decode_flags=f"--kv-tokens 1024 --kv-disk-dir {folder}")
    client.complete(prompt := new_prompt(970), max_tokens=1)
    wait_until(lambda: fleet.status("decode0")["tiers"][0]["blocks_written"] == 60)
    files = sorted(folder.glob("*/*.kv"))
    for path in files[::20]:
        path.write_bytes(b"torn")
    assert cached_after_eviction() == 0
    wait_for(files)
    # The worker may still be writing through its open folder, so one rmtree can find new files.
    trash = folder.rename(folder.with_name("trash"))
    wait_until(lambda: shutil.rmtree(trash, ignore_errors=True) or not trash.exists())
    assert cached_after_eviction() == 0
    wait_for(files)


def test_host_memory_gives_back_what_the_pool_evicted(fleet):
    client = fleet.start(0, decode_flags="--kv-tokens 128 --kv-host-gib 0.01")
    client.complete(prompt := new_prompt(100), max_tokens=1)
    wait_until(lambda: fleet.status("decode0")["tiers"][0]["blocks_written"] == 6)
    client.complete(new_prompt(120), max_tokens=1)
    assert cost_of(client, prompt) == (96, 0, 4, 0, 0)
