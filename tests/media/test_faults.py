"""A request with images outlives each of its workers, and leaves nothing behind."""

import signal
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from kvrelay_cli.http_client import call
from tests.support import vision
from tests.support.cluster import wait_until
from tests.support.pictures import ask, bits, cached, chat, noise

OPTIONS = {"max_tokens": 40, "temperature": 1, "seed": 3}


def parts(seed):
    return "x" * 50, noise(64, 40, seed), noise(30, 30, seed + 1000), "?"


def held(fleet, *names):
    """Holds these workers' towers. Returns a function that waits until each has a medium."""
    before = {name: fleet[name].output().count("encoding a medium") for name in names}
    for name in names:
        fleet[name].switch("tower_held").touch()
    return lambda: wait_until(
        lambda: all(fleet[n].output().count("encoding a medium") > c for n, c in before.items())
    )


@pytest.mark.thorough
def test_the_same_bits_after_the_loss_of_each_role(fleet):
    client = fleet.start(
        encode=2, prefill_flags="--no-prefix-cache", decode_flags="--no-prefix-cache"
    )
    expected = bits(ask(client, *parts(0), **OPTIONS))

    def asking(salt):
        return pool.submit(ask, client, *parts(0), cache_salt=salt, **OPTIONS)

    with ThreadPoolExecutor() as pool:
        # Prefill computes the text before the images, and other requests, while they are held.
        arrived, before = held(fleet, "encode0", "encode1"), client.total("prompt_tokens_computed")
        answer = asking("one encoder dies")
        arrived()
        wait_until(lambda: client.total("prompt_tokens_computed") > before + 50)
        client.complete("y" * 60, max_tokens=3)
        fleet["encode0"].signal(signal.SIGKILL)
        fleet["encode1"].switch("tower_held").unlink()
        assert bits(answer.result()) == expected
        assert not fleet.status("prefill0")["media_encoded"]

        client.hold.touch()
        answer = asking("decode dies")
        wait_until(lambda: fleet.status("decode0")["tokens_generated"] > 2 * 39 + 20)
        fleet["decode0"].signal(signal.SIGKILL)
        client.hold.unlink()
        fleet.restart("decode0")
        assert bits(answer.result()) == expected

        arrived, answer = held(fleet, "encode1"), asking("prefill dies")
        arrived()
        fleet["prefill0"].signal(signal.SIGKILL)
        fleet["encode1"].switch("tower_held").unlink()
        assert bits(answer.result()) == expected
        fleet.restart("prefill0")

        arrived, answer = held(fleet, "encode1"), asking("the last encoder dies")
        arrived()
        fleet["encode1"].signal(signal.SIGKILL)
        assert bits(answer.result()) == expected
        assert fleet.status("prefill0")["media_encoded"] == 2
    client.wait_until_idle()


@pytest.mark.thorough
def test_an_abort_a_drain_and_a_failed_transfer_leave_nothing_held(fleet):
    client = fleet.start(encode=1, prefill_flags="--media-cache-gib 0")
    arrived = held(fleet, "encode0")
    with pytest.raises(TimeoutError):
        call(f"{client.url}/v1/chat/completions", chat(*parts(1)), timeout=3)
    arrived()
    client.wait_until_idle()
    fleet["encode0"].switch("tower_held").unlink()
    assert client.total("media_encoded") == 0

    expected = bits(ask(client, *parts(1)))
    ask(client, "Another opening", *parts(1))
    assert fleet.status("encode0")["media_encoded"] == 2  # Its pool had them.

    fleet["prefill0"].switch("damage_once").touch()
    assert bits(ask(client, *parts(1), cache_salt="corrupt")) == expected
    assert "does not match its checksum" in fleet["prefill0"].output()
    assert fleet.status("prefill0")["media_encoded"]
    client.wait_until_idle()

    with ThreadPoolExecutor() as pool:
        arrived = held(fleet, "encode0")
        answer = pool.submit(ask, client, *parts(1), cache_salt="drain")
        arrived()
        fleet["encode0"].signal(signal.SIGTERM)
        fleet.wait_for("encode0", "draining")
        fleet["encode0"].switch("tower_held").unlink()
        assert bits(answer.result()) == expected
    assert fleet["encode0"].exit_code() == 0


@pytest.mark.thorough
def test_prefill_encodes_if_it_can_read_from_no_encode_worker(fleet):
    client = fleet.start(encode=3)
    fleet["prefill0"].switch("damage").touch()
    ask(client, "x", noise(30, 30))
    assert client.total("media_encoded", "encode") == 2
    assert fleet.status("prefill0")["media_encoded"] == 1


@pytest.mark.thorough
def test_an_encode_worker_with_another_tower_or_dtype_is_never_mixed_in(
    fleet, checkpoint, tmp_path
):
    model = vision.save(vision.FAMILIES["qwen3-vl"], tmp_path, torch.bfloat16)
    model.model.visual.merger.linear_fc2.bias.data += 1
    model.save_pretrained(tmp_path)
    fleet.add_worker("encode0", f"--model {tmp_path}")
    client = fleet.start()
    own = ask(client, *parts(2))
    assert (
        fleet.status("encode0")["media_encoded"],
        fleet.status("prefill0")["media_encoded"],
    ) == (0, 2)
    assert "they differ in tower" in fleet["gateway"].output()

    fleet.add_worker("encode1", "--weights-dtype fp32")
    other = ask(fleet.add_gateway("second"), *parts(2))
    assert bits(other) != bits(own)
    assert other["system_fingerprint"] != own["system_fingerprint"]
    assert cached(other) == 48  # Only the text before the images.
