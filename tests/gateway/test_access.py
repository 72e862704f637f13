"""Keys, TLS, CORS and connections."""

import codecs
import http.client
import json
import re
import socket
import ssl
import subprocess
from queue import SimpleQueue
from types import SimpleNamespace

import grpc
import psutil
import pytest
import trustme
from click.testing import CliRunner

from kvrelay.client import AuthenticationError, Client, UnavailableError
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import ClusterSettings
from kvrelay.runtime.tls import cluster_tls
from kvrelay_cli.http_client import trusting
from kvrelay_cli.main import main
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.keys import read_keys
from kvrelay_proto.v1.worker_pb2 import GetStatusRequest
from kvrelay_proto.v1.worker_pb2_grpc import WorkerStub
from tests.support import cluster
from tests.support.cluster import KVRELAY, wait_until
from tests.support.streams import cold

BODY = json.dumps({"prompt": "a", "max_tokens": 2})


def issue(folder, *names):
    folder.mkdir()
    authority, files = (
        trustme.CA(),
        SimpleNamespace(**{n: folder / n for n in ("ca", "cert", "key")}),
    )
    leaf = authority.issue_cert(*names)
    authority.cert_pem.write_to_path(files.ca)
    leaf.cert_chain_pems[0].write_to_path(files.cert)
    leaf.private_key_pem.write_to_path(files.key)
    return files


def exchange(client, method, path, body=None, **headers):
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
    connection.request(method, path, body, {k.replace("_", "-"): v for k, v in headers.items()})
    response = connection.getresponse()
    response.text = response.read().decode()
    connection.close()
    return response


def test_keys_guard_both_apis_and_never_reach_a_log(fleet, tmp_path):
    (keys := tmp_path / "keys").write_text("# team\nsk-one\n")
    client = fleet.start(gateway_flags=f"--api-key-file {keys} --api-key sk-two --log-level debug")
    for header in (
        "",
        "Bearer",
        "Bearer sk-on",
        "Bearer sk-onee",
        "Basic sk-one",
        "Bearer # team",
        "Bearer é",
    ):
        refused = exchange(client, "POST", "/v1/completions", BODY, Authorization=header)
        assert (refused.status, json.loads(refused.text)["error"]["code"]) == (
            401,
            "invalid_api_key",
        )
    for header in ("Bearer sk-one", "bearer  sk-two"):
        assert exchange(client, "POST", "/v1/completions", BODY, Authorization=header).status == 200
    paths = ("/health", "/ready/", "/openapi.json", "/status", "/v1/models", "/health/../status")
    assert [exchange(client, "GET", path).status for path in paths] == [200] * 3 + [401] * 3
    with socket.create_connection(client.url.removeprefix("http://").split(":")) as raw:
        raw.sendall(b"GET / HTTP/1.1\r\nAuthorization: Bearer sk-one\0\r\n\r\n")
        assert b" 400 " in raw.recv(99)

    with Client(client.grpc_address, api_key="sk-two,sk-one") as keyed:
        assert keyed.select("a", ["b"]).text == "b"
    with Client(client.grpc_address, api_key="sk-wrong") as other:
        for call in (
            other.generate("a").result,
            lambda: other.select("a", ["b"]),
            lambda: other.abort(""),
        ):
            with pytest.raises(AuthenticationError):
                call()
    with grpc.insecure_channel(client.grpc_address) as channel:
        assert channel.unary_unary("/inference.GRPCInferenceService/ServerLive")(b"")
        with pytest.raises(grpc.RpcError, match="API key is missing"):
            next(
                channel.stream_stream("/inference.GRPCInferenceService/ModelStreamInfer")(
                    iter([b""])
                )
            )
    assert "sk-" not in fleet["gateway"].output()


def test_a_key_file_reads_the_same_however_it_was_saved(tmp_path):
    def keys(data):
        (tmp_path / "keys").write_bytes(data)
        return read_keys(GatewaySettings(api_key_file=str(tmp_path / "keys")))

    for data in (
        b"a\nb",
        codecs.BOM_UTF8 + b"a \r\n\r\nb,\r\n",
        "a\r\nb\r\n".encode("utf-16"),
        b"a\rb",
    ):
        assert keys(data) == ["a", "b"]
    for data, message in [
        (b"# none\n", "no key"),
        (b'a\n"secret"', "line 2"),
        (b"a\0b\0", "UTF-8"),
        (b"API_Key\r\nsecret", "heading.*line 1"),
        (b"# team\nname,key\nalice,secret", "heading.*line 2"),
        (b"sep=,\r\nsecret", "line 1"),
        (b"```text\nsecret\n```", "line 1"),
        (b"secret,#NAME?", "line 1"),
        (b"secret\n1.23457E+19", "line 2"),
        (b"KVRELAY_API_KEY=secret", "line 1 that is a variable"),
        (b"a\n$(secret)", "line 2 that is a variable"),
    ]:
        with pytest.raises(StartupError, match=message) as refused:
            keys(data)
        assert "secret" not in str(refused.value).replace(str(tmp_path), "")


@pytest.mark.thorough
def test_up_with_a_key_tls_at_the_front_and_mutual_tls_behind(tiny_model, tmp_path):
    front, inside = issue(tmp_path / "front", "127.0.0.1"), issue(tmp_path / "inside", "kvrelay")
    stranger = issue(tmp_path / "stranger", "kvrelay")
    ports = cluster.free_ports(2)
    mutual = f"--cluster-cert {inside.cert} --cluster-key {inside.key}"
    mutual += f" --cluster-ca {inside.ca} --cluster-name kvrelay"
    flags = f"--model {tiny_model} --http-port {ports[0]} --grpc-port {ports[1]}"
    flags += " --ask hi --api-key sk-one"
    flags += f" --tls-cert {front.cert} --tls-key {front.key} {mutual} --served-model-name tiny"
    env = {"KVRELAY_KV_TOKENS": "4096", "KVRELAY_TRANSPORT": "grpc"}
    with cluster.Process("up", *flags.split(), env=env) as process:
        wait_until(lambda: "is ready." in process.output() or process.popen.poll(), timeout=200)
        assert "TTFT" in process.output()
        assert "sk-one" not in process.output() + str(
            [c.cmdline() for c in psutil.Process(process.popen.pid).children()]
        )
        client = cluster.Client(*ports, api_key="sk-one", tls=trusting(front.ca, ""))
        assert client.complete("a", model="tiny", max_tokens=3, ignore_eos=True)["model"] == "tiny"
        assert client.total("kv_bytes_received") > 0
        assert not cluster.Client(*ports).is_ready()
        assert not cluster.Client(*ports, tls=ssl.create_default_context()).is_ready()
        with Client(client.grpc_address, api_key="sk-one", tls=front.ca) as secure:
            assert secure.select("a", ["b"]).text == "b"
        with (
            pytest.raises(UnavailableError),
            Client(client.grpc_address, api_key="sk-one") as plain,
        ):
            plain.select("a", ["b"])
        load = (
            f"--requests 1 --concurrency 1 --max-token-id 255 --tls-ca {front.ca} --api-key sk-one"
        )
        for url in (client.url, f"grpc://{client.grpc_address}"):
            result = CliRunner().invoke(main, f"bench --url {url} {load}")
            assert result.exit_code == 0, result.output

        def reaches_worker(*identity):
            credentials = grpc.ssl_channel_credentials(
                inside.ca.read_bytes(), *(f.read_bytes() for f in identity)
            )
            named = [("grpc.ssl_target_name_override", "kvrelay")]
            with grpc.secure_channel(client.workers()[0]["address"], credentials, named) as channel:
                return not WorkerStub(channel).GetStatus.future(GetStatusRequest()).exception()

        assert reaches_worker(inside.key, inside.cert)
        assert not reaches_worker(stranger.key, stranger.cert)
        assert not reaches_worker()
        cordon = (
            f"cordon prefill-0 --url {client.url} --tls-ca {front.ca} --api-key sk-one {mutual}"
        )
        assert b"is draining" in subprocess.check_output([*KVRELAY, *cordon.split()])


def test_certificates_are_checked_at_start(tmp_path):
    ours, other = issue(tmp_path / "ours", "a"), issue(tmp_path / "other", "a")
    good = {"cluster_cert": ours.cert, "cluster_key": ours.key, "cluster_ca": ours.ca}
    ours.cert.write_bytes(ours.cert.read_text().replace("\n", "\r\n").encode("utf-16"))
    assert cluster_tls(ClusterSettings(**good))
    for change, message in [
        ({"cluster_key": other.key}, "not a certificate and its unencrypted key"),
        ({"cluster_key": None}, "give both"),
        ({"cluster_ca": None}, "needs --cluster-cert, --cluster-key and --cluster-ca"),
        ({"cluster_ca": ours.key}, "holds no certificate"),
        ({"cluster_ca": tmp_path / "absent"}, "cannot read --cluster-ca"),
    ]:
        with pytest.raises(StartupError, match=message):
            cluster_tls(ClusterSettings(**good | change))


def test_new_certificates_are_taken_with_no_restart(fleet, tmp_path):
    old, new = (issue(tmp_path / name, "kvrelay", "127.0.0.1") for name in ("old", "new"))
    (live := tmp_path / "live").symlink_to("old")  # Kubernetes moves such a link.
    mutual = f"--cluster-cert {live}/cert --cluster-key {live}/key --cluster-ca {live}/ca"
    mutual += " --cluster-name kvrelay"
    for name in ("prefill0", "decode0"):
        fleet.add_worker(name, f"{mutual} --transport grpc")
    flags = f"{mutual} --tls-cert {live}/cert --tls-key {live}/key"
    client = fleet.client = fleet.add_gateway(flags=flags, tls=trusting(str(old.ca), ""))
    expected = cold(client)
    (tmp_path / "next").symlink_to("new")
    (tmp_path / "next").rename(live)
    wait_until(lambda: all("read again" in each.output() for each in fleet.services.values()))
    wait_until(lambda: not client.is_ready())
    client.access["tls"] = trusting(str(new.ca), "")
    for name in ("prefill0", "decode0"):  # Each then meets a peer that started with the old ones.
        fleet[name].process.kill()
        fleet.restart(name)
        assert cold(client) == expected
        assert client.total("prompt_tokens_computed", "decode") == 0
    new.key.write_text("half written")
    assert "not in PEM form" in wait_until(lambda: client.request("/status")[1]["file_errors"])[0]
    trusts_new = grpc.ssl_channel_credentials(new.ca.read_bytes())
    with grpc.secure_channel(client.grpc_address, trusts_new) as channel:
        grpc.channel_ready_future(channel).result(timeout=60)


def test_cors_is_off_until_a_flag_names_an_origin(fleet):
    closed = fleet.start()
    opened = fleet.add_gateway("opened", "--allowed-origins HTTPS://App.test/ --api-key k")
    asking = {"Origin": "https://app.test", "Access_Control_Request_Headers": "authorization"}
    preflight = exchange(opened, "OPTIONS", "/v1/completions", **asking)
    assert (preflight.status, preflight.headers["Access-Control-Allow-Headers"]) == (
        204,
        "authorization",
    )
    streamed = json.dumps(json.loads(BODY) | {"stream": True})
    for client, origin, key, allowed in [
        (opened, "https://app.test", "k", True),
        (opened, "https://app.test", "wrong", True),
        (opened, "https://app.test.other.test", "k", False),
        (closed, "https://app.test", "k", False),
    ]:
        response = exchange(
            client,
            "POST",
            "/v1/completions",
            streamed,
            Origin=origin,
            Authorization=f"Bearer {key}",
        )
        assert response.headers["Access-Control-Allow-Origin"] == (origin if allowed else None)
        assert (response.status == 400) != allowed
    as_json = {"Origin": "https://app.test", "Content_Type": "application/json"}
    assert exchange(closed, "POST", "/v1/completions", BODY, **as_json).status == 200


def test_a_mistake_in_mutual_tls_is_named(fleet, tmp_path):
    files = issue(tmp_path / "inside", "kvrelay")
    mutual = f"--cluster-cert {files.cert} --cluster-key {files.key} --cluster-ca {files.ca}"
    named = f"{mutual} --cluster-name kvrelay"
    client = fleet.start(prefill_flags=named, decode_flags=mutual, gateway_flags=named)
    with Client(client.grpc_address) as caller, caller.generate("abc", ignore_eos=True):
        wait_until(lambda: re.search(r"Verification.*--cluster", fleet["gateway"].output()))

    unnamed = fleet.add_gateway("unnamed", mutual, wait=False)
    wait_until(lambda: re.search(r"cannot connect to .*Verification", fleet["unnamed"].output()))
    assert "Verification" in unnamed.request("/ready")[1]["error"]["message"]
    assert any("Verification" in str(worker["connection_error"]) for worker in unnamed.workers())


@pytest.mark.thorough
def test_slow_requests_are_cut_off_and_slow_answers_are_not(fleet):
    client = fleet.start(gateway_flags="--receive-seconds 3")
    head = b"POST /v1/completions HTTP/1.1\r\nHost: x\r\nContent-Length: %d\r\n\r\n"
    sockets = [
        socket.create_connection(client.url.removeprefix("http://").split(":")) for _ in range(4)
    ]
    for each, sent in zip(
        sockets, (b"", head[:20], head % 9 + b"{", head % (17 << 20)), strict=True
    ):
        each.sendall(sent)
    assert len(client.choice("a", max_tokens=800, ignore_eos=True)["token_ids"]) == 800
    assert [each.recv(999).split()[1] for each in sockets] == [b"408", b"408", b"408", b"413"]
    for each in sockets:
        each.close()

    never = iter(SimpleQueue().get, None)
    with (
        grpc.insecure_channel(client.grpc_address) as channel,
        pytest.raises(grpc.RpcError, match="did not arrive"),
    ):
        next(channel.stream_stream("/kvrelay.v1.Inference/Generate")(never))


def test_connections_beyond_the_limit_are_refused_until_one_closes(fleet):
    client = fleet.start(gateway_flags="--max-connections 2")
    held = [
        socket.create_connection(client.url.removeprefix("http://").split(":")) for _ in range(2)
    ]
    status, body = client.request("/health")
    assert (status, body["error"]["message"]) == (503, "2 connections are open (--max-connections)")
    for each in held:
        each.close()
    wait_until(client.is_ready)

    with Client(client.grpc_address) as one, Client(client.grpc_address) as two:
        assert one.select("a", ["b"]).text == two.select("a", ["b"]).text
        with pytest.raises(UnavailableError), Client(client.grpc_address) as three:
            three.select("a", ["b"])
