"""A prefix that one worker holds is pulled by another, and gives the bits of a cold run."""

import itertools
import random
import signal

import pytest

from tests.support import models
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.mtp import Mtp

OPTIONS = {"max_tokens": 12, "ignore_eos": True, "temperature": 1, "seed": 3, "logprobs": 1}
SEEDS = itertools.count(1000)


def new_prompt(length):
    return random.Random(next(SEEDS)).choices(range(256), k=length)


def cached_for(client, prompt, **options):
    """Also checks the answer against that of a run with no cache, and that all blocks come back."""
    warm = client.complete(prompt, **OPTIONS | options)
    cold = client.complete(prompt, **OPTIONS | options | {"cache_salt": str(next(SEEDS))})
    assert warm["choices"] == cold["choices"]
    client.wait_until_idle()
    return warm["usage"]["prompt_tokens_details"]["cached_tokens"]


def holder_and_newcomer(fleet, role, flags="", newcomer_flags=None, gateway_flags=""):
    """Returns a client of only the first. It hands nothing on if it is cordoned."""
    fleet.add_worker(f"{role}0", f"--drain-seconds 0 {flags}")
    if role == "prefill":
        fleet.add_worker("decode0", "--no-prefix-cache")
    first = fleet.add_gateway("first")
    fleet.add_worker(f"{role}1", flags if newcomer_flags is None else newcomer_flags)
    fleet.client = fleet.add_gateway(flags=gateway_flags)
    return first


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("role", ["prefill", "decode"])
def test_a_new_worker_pulls_a_prefix_instead_of_computing_it(fleet, role):
    first, prompt = holder_and_newcomer(fleet, role), new_prompt(1100)
    first.complete(prompt, max_tokens=1)
    first.complete(salted := new_prompt(100), max_tokens=1, cache_salt="mine")
    fleet.cordon(f"{role}0")
    # The gateway knows only of the landmark at 1,024. The lender has more.
    assert cached_for(fleet.client, [*prompt, 7, 8, 9], n=2) == 1088
    assert fleet.status(f"{role}1")["prompt_tokens_computed"] == 15 + 1103
    assert cached_for(fleet.client, salted) == 0
    assert cached_for(fleet.client, salted, cache_salt="mine") == 96


def test_a_prefix_that_only_a_lower_tier_has_is_lent_to_unlike_blocks(fleet, tmp_path):
    flags = f"--kv-tokens 512 --kv-disk-dir {tmp_path}"
    first, prompt = holder_and_newcomer(fleet, "decode", flags, "--block-size 7"), new_prompt(300)
    first.complete(prompt, max_tokens=1)
    wait_until(lambda: fleet.status("decode0")["tiers"][0]["blocks_written"] == 18)
    first.complete(new_prompt(505), max_tokens=1)
    fleet.cordon("decode0")
    assert cached_for(fleet.client, prompt) == 288
    assert fleet.status("decode0")["tiers"][0]["blocks_loaded"] == 18


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("newcomer", "gateway"), [("--kv-dtype fp32", ""), ("", "--no-pull-back")], ids=["bits", "flag"]
)
def test_nothing_is_pulled_that_has_other_bits_or_against_the_flag(fleet, newcomer, gateway):
    first, prompt = holder_and_newcomer(fleet, "decode", "", newcomer, gateway), new_prompt(100)
    first.complete(prompt, max_tokens=1)
    fleet.cordon("decode0")
    assert cached_for(fleet.client, prompt) == 0


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("fault", ["damage", "freeze"])
def test_a_lender_that_fails_costs_only_time(fleet, fault):
    first, prompt = holder_and_newcomer(fleet, "prefill"), new_prompt(100)
    first.complete(prompt, max_tokens=1)
    fleet.cordon("prefill0")
    if fault == "freeze":
        fleet["prefill0"].signal(signal.SIGSTOP)
    else:
        fleet["prefill1"].switch("damage_once").touch()
    assert cached_for(fleet.client, prompt) == 0


def test_a_draining_worker_hands_on_what_was_used_again_and_then_exits(fleet):
    fleet.add_worker("decode0")
    first, system, once = fleet.add_gateway("first"), new_prompt(200), new_prompt(200)
    chat = new_prompt(100)
    for prompt in (once, *(system + new_prompt(30) for _ in range(3))):
        first.complete(prompt, max_tokens=1)
    for _ in range(3):
        first.complete(chat := chat + new_prompt(50), max_tokens=1)
    fleet["first"].signal(signal.SIGINT)
    fleet.add_worker("decode1")
    fleet.client = fleet.add_gateway()
    fleet["decode0"].signal(signal.SIGTERM)
    assert fleet["decode0"].exit_code() == 0
    assert fleet.status("decode1")["prompt_tokens_computed"] == 0
    found = [cached_for(fleet.client, each) for each in ([*system, 1], chat, once)]
    assert found == [192, 192, 0]


@pytest.fixture
def hybrid_model(tmp_path):
    return Mtp(models.hybrid_model()).save(tmp_path)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("model", ["windowed_model", "hybrid_model"])
def test_windows_and_recurrent_state_are_lent_and_handed_on(request, model):
    with Fleet(request.getfixturevalue(model)) as fleet:
        fleet.add_worker("decode0")
        first, lent, handed = fleet.add_gateway("first"), new_prompt(300), new_prompt(300)
        for prompt in (lent, handed, [*handed, 1]):
            first.complete(prompt, max_tokens=1)
        fleet["first"].signal(signal.SIGINT)
        fleet.add_worker("decode1")
        fleet.client = fleet.add_gateway()
        fleet.cordon("decode0")
        assert cached_for(fleet.client, [*lent, 1]) >= 256
        fleet["decode0"].signal(signal.SIGTERM)
        assert fleet["decode0"].exit_code() == 0
        assert cached_for(fleet.client, [*handed, 2]) >= 256
