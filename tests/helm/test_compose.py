"""What Compose makes of compose.yaml. test_built_image.py runs its services."""

import pytest

from tests.helm import compose
from tests.helm.chart import FailedError, container, render


@pytest.mark.parametrize("variables", [{}, {"KVRELAY_API_KEY": ""}])
def test_it_does_not_start_without_a_key(variables):
    with pytest.raises(FailedError, match=r"KVRELAY_API_KEY.*the key that callers must send"):
        compose.services(**variables)


def test_only_the_gateway_and_the_viewer_have_ports_and_only_on_loopback():
    services = compose.services(KVRELAY_API_KEY="key")
    published = {
        (name, port.get("host_ip"), port["target"])
        for name, service in services.items()
        for port in service.get("ports", [])
    }
    wanted = [("server", 8000), ("server", 50051), ("jaeger", 16686)]
    assert published == {(name, "127.0.0.1", port) for name, port in wanted}
    assert not any("network_mode" in service for service in services.values())


def test_it_runs_the_image_that_the_chart_does():
    services = compose.services(KVRELAY_API_KEY="key")
    for role in ("gateway", "prefill", "decode"):
        assert services["server"]["image"] == container(render(), role)["image"]


def test_no_service_trusts_the_network_which_every_local_user_can_reach():
    for service in compose.services(KVRELAY_API_KEY="key").values():
        assert "KVRELAY_TRUSTED_NETWORK" not in service.get("environment", {})
        assert "--trusted-network" not in (service.get("command") or [])
