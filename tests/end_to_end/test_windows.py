"""A model with sliding windows through the split, in real processes."""

import signal

import pytest

from tests.support.cluster import wait_until
from tests.support.engines import prompt_of
from tests.support.fleet import Fleet
from tests.support.streams import calm

PROMPT = prompt_of(1000)
SHORT = {"max_tokens": 50, "min_tokens": 50}
BLOCK_BYTES = 3 * 2 * 2 * 32 * 2 * 16  # Layers, heads, keys and values, dims, bytes, tokens.


@pytest.fixture(scope="module")
def expected(windowed_model):
    """From a worker that gives no block back, and so reads nothing that could be stale."""
    with Fleet(windowed_model) as bare:
        bare.start_with("keeps_every_position", "decode0")
        client = bare.start(prefill=0, decode_flags="--no-prefix-cache")
        first = calm(client, PROMPT, **SHORT)
        next_turn = [*PROMPT, *(token for tokens, *_ in first[0] for token in tokens), 1, 2]
        return first, next_turn, calm(client, next_turn, **SHORT)


def test_only_the_last_window_crosses_the_split_and_a_pool_below_every_layers_kv_serves(
    windowed_model, expected
):
    with Fleet(windowed_model) as fleet:
        flags = "--kv-tokens 512 --chunk-tokens 32"
        client = fleet.start(prefill_flags=flags, decode_flags=flags)
        assert calm(client, PROMPT, **SHORT) == expected[0]
        of_windows = 2 * 5 * BLOCK_BYTES // 3  # Two blocks of five layers. The sixth is padding.
        assert client.total("kv_bytes_received", "decode") == 63 * BLOCK_BYTES + of_windows
        assert client.prompt_tokens("decode") == 0
        client.wait_until_idle()


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(("prefill_blocks", "decode_blocks"), [(16, 16), (7, 32), (40, 5)])
def test_a_next_turn_is_pulled_back_and_then_loaded_from_disk(
    windowed_model, expected, tmp_path, prefill_blocks, decode_blocks
):
    first, next_turn, second = expected
    with Fleet(windowed_model) as fleet:
        disk = f"--kv-disk-dir {tmp_path} --block-size"
        client = fleet.start(
            prefill_flags=f"{disk} {prefill_blocks}", decode_flags=f"{disk} {decode_blocks}"
        )
        assert calm(client, PROMPT, **SHORT) == first
        assert calm(client, next_turn, **SHORT) == second
        assert client.total("prompt_tokens_computed") <= 1000 + decode_blocks + prefill_blocks
        for name in ("prefill0", "decode0"):
            fleet[name].signal(signal.SIGTERM)
            fleet.restart(name)
        assert calm(client, PROMPT, **SHORT) == first
        assert client.total("prompt_tokens_computed") <= prefill_blocks
        wait_until(lambda: all(worker["tiers"][0]["blocks_loaded"] for worker in client.workers()))
        client.wait_until_idle()


@pytest.mark.parametrize("older", ["prefill0", "decode0"])
def test_decode_computes_the_prompt_where_only_one_of_a_pair_has_groups(
    windowed_model, expected, older
):
    with Fleet(windowed_model) as fleet:
        fleet.start_with("keeps_every_position", older)
        client = fleet.start()
        assert calm(client, PROMPT, **SHORT) == expected[0]
        assert client.prompt_tokens("prefill") == client.total("kv_bytes_received") == 0
