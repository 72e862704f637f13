"""What the chart renders for adapters and new weights."""

import pytest

from kvrelay_cli.services import SERVICES
from tests.helm.chart import env, mounts, render

POOLS = {
    "encode": {"role": "encode"},
    "prefill": {"role": "prefill", "nodes": 2, "tensorParallel": 2},
    "decode": {"role": "decode"},
}


def test_the_volume_is_read_only_and_at_one_path():
    volume = {"persistentVolumeClaim": {"claimName": "tuned"}}
    rendered = render({"weights": {"volume": volume}, "pools": POOLS})
    claim = {"persistentVolumeClaim": {"claimName": "tuned", "readOnly": True}}
    for pool in ("gateway", "prefill", "decode"):
        root = env(rendered, pool)["KVRELAY_WEIGHTS_ROOT"]
        assert mounts(rendered, pool)[root] == {"name": "weights", "readOnly": True} | claim
    assert "/weights" not in mounts(rendered, "encode")


def test_an_encode_pool_mounts_it_for_a_model_that_is_on_it():
    volume = {"nfs": {"server": "files.test", "path": "/tuned"}}
    values = {"weights": {"volume": volume}, "model": {"name": "/weights/base"}, "pools": POOLS}
    rendered = render(values)
    assert mounts(rendered, "encode")["/weights"]["nfs"] == volume["nfs"]
    assert "KVRELAY_WEIGHTS_ROOT" not in env(rendered, "encode")


def test_the_gateway_reads_the_adapters_as_they_were_given(monkeypatch):
    adapters = {"sql": "adapters/sql v3", "team/chat": "/mine/chat", "dropped": None}
    rendered = render({"weights": {"volume": {"emptyDir": {}}, "adapters": adapters}})
    monkeypatch.setenv("KVRELAY_LORA_MODULES", env(rendered, "gateway")["KVRELAY_LORA_MODULES"])
    expected = "sql=/weights/adapters/sql v3", "team/chat=/mine/chat"
    assert SERVICES["gateway"].settings_from([]).lora_modules == expected
    emptied = render({"weights": {"volume": {"emptyDir": {}}}})
    monkeypatch.setenv("KVRELAY_LORA_MODULES", env(emptied, "gateway")["KVRELAY_LORA_MODULES"])
    assert not any(SERVICES["gateway"].settings_from([]).lora_modules)  # Empty, which is not None.


def test_with_no_volume_and_no_adapters_the_gateway_gets_an_empty_list(monkeypatch):
    monkeypatch.setenv("KVRELAY_LORA_MODULES", env(render(), "gateway")["KVRELAY_LORA_MODULES"])
    assert not any(SERVICES["gateway"].settings_from([]).lora_modules)


@pytest.mark.parametrize(
    ("gateway", "expected"),
    [
        ({"env": [{"name": "KVRELAY_LORA_MODULES", "value": "a=/a"}]}, "a=/a"),
        ({"args": ["--lora-modules", "a=/a"]}, None),
        ({"envFrom": [{"configMapRef": {"name": "mine"}}]}, None),
    ],
)
def test_the_empty_list_does_not_hide_the_operators_own(gateway, expected):
    assert env(render({"gateway": gateway}), "gateway").get("KVRELAY_LORA_MODULES") == expected


def test_copies_of_adapters_go_to_a_disk_with_no_limit():
    rendered = render({"pools": POOLS})
    for pool in ("gateway", "prefill", "decode"):
        assert mounts(rendered, pool)["/tmp"] == {"name": "tmp", "emptyDir": {}}
