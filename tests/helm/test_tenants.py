"""What the chart renders for tenants, and who gets an admin's key."""

import json

import pytest

from tests.helm.chart import CHART, env, mounts, pod, render, run

TENANTS = {"tenants": {"name": "teams"}}
OWN_KEYS = {"apiKeys": {"name": "own"}}
ADMIN = {"adminKey": {"name": "operator", "key": "token"}}


def test_the_file_is_in_a_folder_that_only_gateways_mount():
    rendered = render({"secrets": {"tenants": {"name": "teams", "key": "all.yml"}} | OWN_KEYS})
    assert env(rendered, "gateway")["KVRELAY_TENANTS_FILE"] == "/secrets/tenants/all.yml"
    assert "KVRELAY_API_KEY_FILE" in env(rendered, "gateway")
    mounted = mounts(rendered, "gateway")
    whole = {"name": "tenants", "readOnly": True, "secret": {"secretName": "teams"}}
    assert mounted["/secrets/tenants"] == whole
    assert mounted["/secrets/admin"]["secret"]["items"] == [{"key": "admin-key", "path": "key"}]
    assert "teams" not in json.dumps([pod(rendered, pool) for pool in ("prefill", "decode")])


@pytest.mark.parametrize("required", [True, False])
def test_tenants_alone_count_as_keys(required):
    secrets = TENANTS | {"apiKeys": {"required": required}, "clusterTls": {"name": "inner"}}
    rendered = render({"secrets": secrets}, flags=["--is-upgrade"])
    assert "Secret" not in rendered
    others = {"KVRELAY_API_KEY", "KVRELAY_API_KEY_FILE", "KVRELAY_TRUSTED_NETWORK"}
    assert not env(rendered, "gateway").keys() & others


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("secrets", "expected"),
    [
        ({}, ("kvrelay-api-keys", "keys")),
        (OWN_KEYS, ("own", "keys")),
        (OWN_KEYS | ADMIN, ("operator", "token")),
        (OWN_KEYS | TENANTS, ("teams", "admin-key")),
        (TENANTS | ADMIN, ("operator", "token")),
        ({"apiKeys": {"required": False}}, None),
    ],
)
def test_the_test_and_the_monitor_send_an_admins_key(secrets, expected):
    rendered = render({"secrets": secrets, "serviceMonitor": {"enabled": True}})
    gateways, workers = rendered["ServiceMonitor"]["kvrelay"]["spec"]["endpoints"]
    [test] = rendered["Pod"]["kvrelay-test"]["spec"]["containers"]
    sent = [each["valueFrom"]["secretKeyRef"] for each in test.get("env", [])]
    sent += [gateways["authorization"]["credentials"]] if "authorization" in gateways else []
    assert [(each["name"], each["key"]) for each in sent] == ([expected] * 2 if expected else [])
    assert "authorization" not in workers


@pytest.mark.parametrize("checks", [{}, {"serverName": "llm.example"}], ids=str)
def test_the_monitor_sends_a_key_over_tls_only_if_it_checks_the_certificate(checks):
    monitor = {"enabled": True, "tlsConfig": checks}
    rendered = render({"secrets": {"tls": {"name": "tls"}}, "serviceMonitor": monitor})
    gateways, _ = rendered["ServiceMonitor"]["kvrelay"]["spec"]["endpoints"]
    assert ("authorization" in gateways) == bool(checks)


def test_the_notes_give_the_admins_key_or_say_that_every_caller_is_one():
    def notes(secrets):
        values = json.dumps({"secrets": secrets, "weights": {"volume": {"emptyDir": {}}}})
        output = run("helm", "install", "a", CHART, "--dry-run=client", "-f", "-", text=values)
        return output.partition("NOTES:")[2]

    assert "every caller is an admin" in notes({})
    with_tenants = notes(TENANTS | ADMIN | {"apiKeys": {"required": False}})
    assert "get secret operator" in with_tenants
    assert "WARNING" not in with_tenants
