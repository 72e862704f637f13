"""The key, the certificates and the trust that the chart gives its pods."""

import base64
import datetime

import pytest
from cryptography import x509

from tests.helm import chart
from tests.helm.chart import FailedError, container, env, mounts, pod, render

TRUSTED = "KVRELAY_TRUSTED_NETWORK"
OWN_SECRETS = {"apiKeys": {"name": "keys"}, "clusterTls": {"name": "inner"}}
GRPC = {"args": ["--transport", "grpc"]}


def test_the_defaults_have_a_key_and_mutual_tls():
    rendered = render()
    secrets = rendered["Secret"]
    source = mounts(rendered, "gateway")["/secrets/api-keys"]["secret"]
    [item] = source["items"]
    assert len(base64.b64decode(secrets[source["secretName"]]["data"][item["key"]])) == 40
    for pool in ("gateway", "prefill", "decode"):
        volume = {"name": "cluster-tls", "secret": {"secretName": "kvrelay-cluster-tls"}}
        assert volume in pod(rendered, pool)["spec"]["volumes"]
        assert (TRUSTED in env(rendered, pool)) == (pool != "gateway")
    for name in ("ca.crt", "tls.crt"):
        pem = base64.b64decode(secrets["kvrelay-cluster-tls"]["data"][name])
        expiry = x509.load_pem_x509_certificate(pem).not_valid_after_utc
        assert expiry.year >= datetime.date.today().year + 99
    # This render saw no cluster, so applying the next one must not replace them.
    assert all(secret["immutable"] for secret in secrets.values())


@pytest.mark.parametrize("flag", ["--api-versions=v1/Secret", "--is-upgrade"])
def test_a_render_for_a_cluster_that_it_cannot_read_needs_the_operators_secrets(flag):
    with pytest.raises(FailedError, match=r"secrets\.apiKeys\.name and secrets\.clusterTls\.name"):
        render(flags=[flag])
    first, second = (render({"secrets": OWN_SECRETS}, flags=[flag]) for _ in range(2))
    assert first == second
    assert "Secret" not in first


def test_the_keys_are_only_in_a_folder_that_the_kubelet_updates():
    rendered = render({"secrets": {"apiKeys": {"name": "own", "key": "list"}}})
    assert "KVRELAY_API_KEY" not in env(rendered, "gateway")
    assert env(rendered, "gateway")["KVRELAY_API_KEY_FILE"] == "/secrets/api-keys/keys"
    secret = {"secretName": "own", "items": [{"key": "list", "path": "keys"}]}
    whole = {"name": "api-keys", "readOnly": True, "secret": secret}
    assert mounts(rendered, "gateway")["/secrets/api-keys"] == whole
    assert "/secrets/api-keys" not in mounts(rendered, "decode")


def test_a_key_file_of_the_operators_works_beside_the_secret():
    own = {"name": "KVRELAY_API_KEY_FILE", "value": "/mine"}
    variables = container(render({"gateway": {"env": [own]}}), "gateway")["env"]
    source = {"secretKeyRef": {"name": "kvrelay-api-keys", "key": "keys"}}
    assert own in variables
    assert {"name": "KVRELAY_API_KEY", "valueFrom": source} in variables


def test_a_key_given_as_a_variable_replaces_the_secret():
    own = {"name": "KVRELAY_API_KEY", "value": "mine"}
    rendered = render({"secrets": OWN_SECRETS, "gateway": {"env": [own]}})
    assert "KVRELAY_API_KEY_FILE" not in env(rendered, "gateway")
    assert rendered["Pod"]["kvrelay-test"]["spec"]["containers"][0]["env"] == [own]


def test_a_key_and_certificates_given_as_variables_are_left_alone():
    files = [{"name": f"KVRELAY_CLUSTER_{k}", "value": "/mine"} for k in ("CERT", "KEY", "CA")]
    key = {"name": "KVRELAY_API_KEY", "valueFrom": {"secretKeyRef": {"name": "a", "key": "b"}}}
    rendered = render({"common": {"env": files}, "gateway": {"env": [key]}})
    assert "Secret" not in rendered
    assert "KVRELAY_CLUSTER_NAME" not in env(rendered, "gateway")
    assert rendered["Pod"]["kvrelay-test"]["spec"]["containers"][0]["env"] == [key]


@pytest.mark.parametrize(
    ("values", "reason"),
    [
        ({"networkPolicy": {"enabled": False}}, "networkPolicy.enabled is false"),
        ({"common": {"hostNetwork": True}}, "hostNetwork"),
        ({"common": {"annotations": {"k8s.v1.cni.cncf.io/networks": "fast"}}}, "cni.cncf.io"),
        ({"workers": {"resources": {"limits": {"rdma/hca": 1}}}}, "rdma/hca"),
        ({"workers": {"resources": {"requests": {"vpc.amazonaws.com/efa": 1}}}}, "efa"),
        ({"common": {"volumes": [{"name": "a", "hostPath": {"path": "/dev/infiniband"}}]}}, "/dev"),
    ],
)
def test_ucx_outside_the_network_policy_stops_the_chart_and_each_way_out_works(values, reason):
    values = values | {"secrets": OWN_SECRETS}
    with pytest.raises(FailedError, match=rf"(?s){reason}.*trustedNetwork.*--transport, grpc"):
        render(values)
    pools = {"a": {"role": "decode", "trustedNetwork": True}, "b": {"role": "decode"} | GRPC}
    rendered = render(values | {"pools": pools})
    assert [env(rendered, pool).get(TRUSTED) for pool in ("a", "b", "gateway")] == [
        "true",
        None,
        None,
    ]


def test_a_pool_with_no_tls_outside_the_network_policy_stops_the_chart():
    values = {
        "workers": GRPC | {"hostNetwork": True},
        "secrets": {"clusterTls": {"enabled": False}},
    }
    with pytest.raises(FailedError, match=r"(?s)no mutual TLS.*trustedNetwork"):
        render(values)


@pytest.mark.parametrize("step", [1, 2, 3])
def test_at_each_step_to_tls_the_gateways_have_whole_pools_and_the_policy_covers_all(step):
    rendered = render({"secrets": OWN_SECRETS | {"clusterTls": {"name": "inner", "step": step}}})
    pools = [name.removeprefix("kvrelay-") for name in rendered["Deployment"]]
    secured = {pool for pool in pools if "KVRELAY_CLUSTER_CERT" in env(rendered, pool)}
    expected = ["prefill-tls", "decode-tls", "gateway", "prefill", "decode"]
    assert secured == set(expected[: {1: 2, 2: 3, 3: 5}[step]])
    listed = env(rendered, "gateway")["KVRELAY_WORKERS"]
    reached = [p for p in pools if f"-{p}." in listed and (p in secured) == ("gateway" in secured)]
    assert {pool.removesuffix("-tls") for pool in reached} == {"prefill", "decode"}

    # The copies are still draining when the next upgrade has removed them.
    policies = render({"secrets": OWN_SECRETS})["NetworkPolicy"].values()
    for pool in set(pools) - {"gateway"}:
        assert not chart.admits(policies, {}, pod(rendered, pool)["metadata"]["labels"], 8110)
