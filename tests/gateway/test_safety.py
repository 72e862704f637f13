"""Nothing listens unprotected by accident, and one key learns nothing of another's prompts."""

import pytest

from kvrelay.client import Client as GrpcClient
from kvrelay.runtime.errors import StartupError
from kvrelay.worker import exposure
from kvrelay.worker.settings import WorkerSettings
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants import keys
from tests.support.cluster import Client, wait_until
from tests.support.streams import PROMPT

MUTUAL_TLS = {"cluster_cert": "cert", "cluster_key": "key", "cluster_ca": "ca"}


@pytest.mark.parametrize("host", ["0.0.0.0", "::", "", "192.0.2.1"])
@pytest.mark.parametrize(
    ("check", "kind", "flags", "cure"),
    [
        (keys.check_exposure, GatewaySettings, {}, "KVRELAY_API_KEY"),
        (exposure.check_exposure, WorkerSettings, {"transport": "grpc"}, "--cluster-cert"),
        (exposure.check_exposure, WorkerSettings, MUTUAL_TLS, "--transport grpc"),
        (exposure.check_exposure, WorkerSettings, MUTUAL_TLS | {"transport": "ucx"}, "grpc"),
    ],
)
def test_an_unprotected_service_names_both_ways_out(host, check, kind, flags, cure):
    with pytest.raises(StartupError, match=f"Either .*{cure}.*, or give --trusted-network"):
        check(kind(host=host, **flags))
    check(kind(host=host, trusted_network=True, **flags))
    check(kind(host="localhost", **flags))


def test_a_protected_service_needs_no_trust():
    keys.check_exposure(GatewaySettings(host="0.0.0.0", api_key="secret"))
    exposure.check_exposure(WorkerSettings(host="0.0.0.0", transport="grpc", **MUTUAL_TLS))


def test_the_services_stop_before_they_listen(fleet):
    fleet.add_worker("decode0", host="0.0.0.0")
    fleet.add_gateway(flags="--host 0.0.0.0", wait=False)
    for name in ("decode0", "gateway"):
        assert fleet[name].exit_code() == 1
        assert "--trusted-network" in fleet[name].output()


def test_the_cache_is_private_to_each_key_in_the_pools_on_disk_and_in_routing(fleet, tmp_path):
    for name in ("prefill0", "prefill1", "decode0"):
        fleet.add_worker(name, f"--kv-disk-dir {tmp_path / name}")
    first = fleet.client = fleet.add_gateway(flags="--api-key one,two,three", api_key="one")
    second = Client(first.url.rpartition(":")[2], api_key="two")

    def cached(client, **options):
        usage = client.complete(PROMPT, max_tokens=2, **options)["usage"]
        return usage["prompt_tokens_details"]["cached_tokens"]

    assert [cached(first), cached(first), cached(second)] == [0, 64, 0]
    assert [w["prompt_tokens_computed"] for w in first.workers("prefill")] == [76, 70]
    assert [cached(client, cache_salt="same") for client in (first, second, first)] == [0, 0, 64]
    with GrpcClient(first.grpc_address, api_key="two") as caller:
        assert caller.generate(PROMPT, max_tokens=2).result().usage.cached_tokens == 64

    wait_until(lambda: all(w["tiers"][0]["blocks_written"] >= 4 for w in first.workers()))
    for name in ("prefill0", "prefill1", "decode0"):
        fleet[name].process.terminate()
    for name in ("prefill0", "prefill1", "decode0"):
        fleet.restart(name)
    third = Client(first.url.rpartition(":")[2], api_key="three")
    assert [cached(third), cached(first)] == [0, 64]
