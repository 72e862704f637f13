"""With every feature on at once, each way to serve a request gives a bare worker's bits."""

import signal
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import pytest
from click.testing import CliRunner
from peft import LoraConfig, get_peft_model

from kvrelay_cli.main import main
from tests.support import models
from tests.support.cluster import wait_until
from tests.support.collector import Collector
from tests.support.fleet import Fleet
from tests.support.streams import calm, cold, disturbed

SAMPLED = {"max_tokens": 60, "min_tokens": 60, "logit_bias": dict.fromkeys(("97", "98", "99"), 12)}
CONSTRAINED = {"max_tokens": 60, "min_tokens": 0, "guided_regex": "(one two [a-c] ){9}"}
REQUESTS = [SAMPLED, CONSTRAINED | {"priority": -1}, SAMPLED | {"prompt_logprobs": 1, "n": 1}]


@pytest.fixture(
    scope="module", params=[models.hybrid_model, models.random_model, models.windowed_model]
)
def new_model(request):
    return request.param


@pytest.fixture(scope="module")
def tiny_model(new_model, tmp_path_factory):
    return models.save(new_model().bfloat16(), tmp_path_factory.mktemp("model"))


@pytest.mark.thorough
def test_the_bits_hold_however_it_is_served(fleet, new_model, tiny_model, tmp_path):
    adapter = LoraConfig(target_modules="all-linear", init_lora_weights=False)
    get_peft_model(new_model(), adapter).save_pretrained(tmp_path / "adapter")
    numerics = f"--weights-dtype int8 --kv-dtype turbo4 --lora {tmp_path}/adapter"
    with Fleet(tiny_model) as bare:
        client = bare.start(prefill=0, decode_flags=f"{numerics} --no-prefix-cache")
        expected = [calm(client, **each) for each in REQUESTS]

    flags = f"{numerics} --kv-host-gib 0.01 --speculate {tiny_model}"
    with Collector() as collector:
        traced = collector.variables("grpc") | {"OTEL_BSP_SCHEDULE_DELAY": "50"}
        for name, own in {
            "prefill0": "--tensor-parallel 2 --block-size 8 --chunk-tokens 24",
            "decode0": "--block-size 12 --mixed-prefill 9",
            "decode1": "--transport grpc",
        }.items():
            fleet.start_with("always_drafts", name)
            fleet.add_worker(name, f"{flags} {own} --kv-disk-dir {tmp_path / name}", env=traced)
        client = fleet.client = fleet.add_gateway(env=traced)

        def served(way):
            return [way(client, **each) for each in REQUESTS]

        assert served(calm) == expected, "split"
        assert served(calm) == expected, "from the pools"
        with ThreadPoolExecutor(6) as pool:
            together = pool.map(lambda each: cold(client, **each), 2 * REQUESTS)
            assert list(together) == 2 * expected, "in a batch"
        assert all(sum(w["acceptance"]["accepted"]) for w in client.workers("decode"))
        wait_until(collector.spans)

        def change_role():
            name = fleet.busy("decode").name
            order = ["role", "--url", client.url, name, "prefill"]
            assert CliRunner().invoke(main, order).exit_code == 0

        assert disturbed(client, change_role, **SAMPLED) == expected[0], "handed over"
        [last] = (worker["id"] for worker in client.workers("decode"))

        def restart(how):
            fleet[last].signal(how)
            fleet.restart(last)

        resumed = disturbed(client, partial(restart, signal.SIGKILL), **SAMPLED)
        assert resumed == expected[0], "resumed"
        for worker in client.workers("prefill"):
            fleet[worker["id"]].signal(signal.SIGKILL)
        assert served(calm) == expected, "colocated"
        restart(signal.SIGTERM)  # This one waits for its writes.
        assert served(calm) == expected, "colocated, from disk"
        wait_until(lambda: fleet.status(last)["tiers"][-1]["blocks_loaded"])
