"""Recurrent state through the split, the caches and a failover, in real processes."""

import signal

import pytest

from kvrelay.client import Client
from tests.support import models
from tests.support.cluster import wait_until
from tests.support.engines import prompt_of
from tests.support.fleet import Fleet
from tests.support.mtp import Mtp
from tests.support.streams import calm, cold, disturbed, in_background

PROMPT = prompt_of(300)
FEW_WORDS = {"logit_bias": dict.fromkeys(("97", "98", "99"), 12)}  # So that some drafts are right.
MTP = "--speculate mtp"


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    mtp = Mtp(models.hybrid_model())
    mtp.model.bfloat16()
    return mtp.save(tmp_path_factory.mktemp("hybrid"))


@pytest.fixture(scope="module")
def bare(model):
    """A worker that neither saves a state nor moves one."""
    with Fleet(model) as fleet:
        yield fleet.start(prefill=0, decode_flags="--no-prefix-cache")


def next_turn(transcript):
    return [*PROMPT, *(token for tokens, *_ in transcript[0] for token in tokens)][:-3] + [1] * 20


def computed_by(client, prompt, expected):
    before = client.total("prompt_tokens_computed")
    assert calm(client, prompt, **FEW_WORDS) == expected
    return client.total("prompt_tokens_computed") - before


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("prefill", "decode"),
    [
        (f"{MTP} --block-size 7", f"{MTP} --tensor-parallel 2"),
        ("", ""),
        (f"{MTP} --tensor-parallel 4", f"{MTP} --block-size 12"),
        ("--transport grpc", "--tensor-parallel 3 --speculate ngram"),
    ],
)
def test_a_chat_goes_on_from_snapshots_in_the_pools_and_on_disk(
    model, bare, tmp_path, prefill, decode
):
    first = calm(bare, PROMPT, **FEW_WORDS)
    keeping, dropping = next_turn(first), [*PROMPT[:-5], *[2] * 20]
    expected = [calm(bare, prompt, **FEW_WORDS) for prompt in (keeping, dropping)]
    with Fleet(model) as fleet:
        fleet.start_with("always_drafts", "decode0")
        disk = f"--kv-disk-dir {tmp_path}"
        client = fleet.start(prefill_flags=f"{disk} {prefill}", decode_flags=decode)
        assert computed_by(client, PROMPT, first) == len(PROMPT)
        assert computed_by(client, keeping, expected[0]) <= 64 + 20, "pulled back"
        assert computed_by(client, dropping, expected[1]) <= 64 + 20, "from prefill's pool"
        assert client.prompt_tokens("decode") == 0
        if "speculate" in decode:
            assert all(fleet.status("decode0")["acceptance"]["accepted"][:2])
        fleet["prefill0"].signal(signal.SIGTERM)
        fleet.restart("prefill0")
        assert calm(client, PROMPT, **FEW_WORDS) == first
        assert client.total("prompt_tokens_computed") <= 64, "from disk"
        wait_until(lambda: fleet.status("prefill0")["tiers"][0]["blocks_loaded"])
        client.wait_until_idle()


@pytest.mark.thorough
def test_scoring_choices_preemption_and_a_kill_in_a_small_pool(model, bare):
    requests = [{"n": 1, "prompt_logprobs": 1}, {"n": 8}, {"max_tokens": 1, "min_tokens": 0}]
    with Fleet(model) as fleet:
        client = fleet.start(prefill_flags="--chunk-tokens 32", decode_flags="--kv-tokens 1600")
        for options in requests:
            assert cold(client, **options) == calm(bare, **options)
        assert selected(client) == selected(bare)
        streams = [in_background(cold, client, PROMPT, n=1, seed=seed) for seed in range(5)]
        assert [each.result() for each in streams] == [
            calm(bare, PROMPT, n=1, seed=s) for s in range(5)
        ]

        def kill():
            fleet["decode0"].signal(signal.SIGKILL)
            fleet.restart("decode0")

        assert disturbed(client, kill) == calm(bare)
        client.wait_until_idle()


def selected(client):
    with Client(client.grpc_address) as caller:
        return caller.select("Pick one: ", ["red", "green", "a long shade of blue"]).scores


def test_decode_computes_the_prompt_where_only_it_has_the_mtp_layer(model, bare):
    with Fleet(model) as fleet:
        client = fleet.start(decode_flags=MTP)
        assert calm(client) == calm(bare)
        assert client.prompt_tokens("prefill") == 0
        assert "--speculate mtp" in fleet["gateway"].output()
