"""A key in the environment goes only to the server that it is for."""

import json
import threading
from concurrent.futures import ThreadPoolExecutor
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from types import SimpleNamespace

import grpc
import pytest
from click.testing import CliRunner

from kvrelay.client import AuthenticationError, Client
from kvrelay_cli.main import main

WITHHELD = "KVRELAY_API_KEY was not sent, since it is only for"


@pytest.fixture(autouse=True)
def _environment(monkeypatch, tmp_path):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "in.jsonl").write_text("{}")
    for name in ("URL", "ADDRESS", "HTTP_PORT", "GRPC_PORT"):
        monkeypatch.delenv(f"KVRELAY_{name}", raising=False)
    monkeypatch.delenv("OPENAI_BASE_URL", raising=False)
    monkeypatch.setenv("KVRELAY_API_KEY", "ours,second")
    monkeypatch.setenv("OPENAI_API_KEY", "openai")


@pytest.fixture(scope="module")
def servers():
    """An HTTP server and a gRPC one, which note each call's key and refuse it."""
    keys = []

    class Http(BaseHTTPRequestHandler):
        def do_GET(self):
            keys.append(self.headers.get("Authorization"))
            self.rfile.read(int(self.headers.get("Content-Length", 0)))
            self.send_response(302 if self.path.startswith("/moved") else 401)
            self.send_header("Location", "/status")
            self.end_headers()
            self.wfile.write(json.dumps({"error": {"message": "no entry"}}).encode())

        do_POST = do_GET  # noqa: N815

        def log_message(self, *_):
            pass

    def refuse(request, context):
        keys.append(dict(context.invocation_metadata()).get("authorization"))
        context.abort(grpc.StatusCode.UNAUTHENTICATED, "no entry")

    handlers = {"Generate": grpc.unary_stream_rpc_method_handler(refuse)}
    service = grpc.method_handlers_generic_handler("kvrelay.v1.Inference", handlers)
    rpc = grpc.server(ThreadPoolExecutor(1), [service])
    grpc_port = rpc.add_insecure_port("127.0.0.1:0")
    rpc.start()
    with ThreadingHTTPServer(("127.0.0.1", 0), Http) as http:
        threading.Thread(target=http.serve_forever, args=[0.01], daemon=True).start()
        yield SimpleNamespace(keys=keys, http=http.server_port, grpc=grpc_port)
        http.shutdown()
    rpc.stop(None)


def run(servers, command, **env):
    """The keys that the servers saw, and what the command printed."""
    servers.keys.clear()
    env = {name: value.format(**vars(servers)) for name, value in env.items()}
    result = CliRunner().invoke(main, command.format(**vars(servers)), input="hi\n", env=env)
    assert result.exit_code == 1, result.output
    return set(servers.keys), result.output


@pytest.mark.parametrize(
    "command",
    [
        "bench --url http://127.0.0.1:{http}",
        "bench --url 127.0.0.1:{http} --model m",
        "bench --url 127.0.0.1:{http} --model m --warmup 0 --requests 4",
        "bench --url grpc://127.0.0.1:{grpc}",
        "batch -i in.jsonl -o out.jsonl --url http://127.0.0.1:{http}",
        "status --url http://127.0.0.1:{http}",
        "doctor --cluster-only --url http://127.0.0.1:{http}",
        "cordon decode-0 --url http://127.0.0.1:{http}",
        "uncordon decode-0 --url http://127.0.0.1:{http}",
        "role decode-0 prefill --url http://127.0.0.1:{http}",
        "chat --address 127.0.0.1:{grpc}",
    ],
)
def test_a_command_sends_a_key_only_where_it_belongs(servers, command):
    keys, output = run(servers, command)
    assert keys == {None}
    assert WITHHELD in " ".join(output.split())
    assert run(servers, f"{command} --api-key given")[0] == {"Bearer given"}
    for env in (
        {"KVRELAY_URL": "http://127.0.0.1:{http}/", "KVRELAY_ADDRESS": "127.0.0.1:{grpc}"},
        {"KVRELAY_HTTP_PORT": "{http}", "KVRELAY_GRPC_PORT": "{grpc}"},
    ):
        keys, output = run(servers, command, **env)
        assert keys == {"Bearer ours"}
        assert "was not sent" not in output


def test_openais_key_goes_to_openais_address_alone(servers):
    command, url = "bench --url 127.0.0.1:{http}", "http://127.0.0.1:{http}/v1"
    assert "OPENAI_API_KEY was not sent" in run(servers, command)[1]
    assert run(servers, command, OPENAI_BASE_URL=url)[0] == {"Bearer openai"}
    assert run(servers, "status --url 127.0.0.1:{http}", OPENAI_BASE_URL=url)[0] == {None}


def test_a_redirect_takes_no_key_along(servers):
    run(servers, "status", KVRELAY_URL="127.0.0.1:{http}/moved")
    assert servers.keys == ["Bearer ours", None]
    run(servers, "bench", KVRELAY_URL="127.0.0.1:{http}/moved")
    assert servers.keys == ["Bearer ours"]
    run(servers, "batch -i in.jsonl -o out.jsonl", KVRELAY_URL="127.0.0.1:{http}/moved")
    assert servers.keys == ["Bearer ours"]


def test_the_python_client_follows_the_same_rule(servers, monkeypatch):
    def refusal(**options):
        with Client(address, **options) as client, pytest.raises(AuthenticationError) as error:
            client.generate("hi").result()
        return servers.keys[-1], WITHHELD in str(error.value)

    address = f"127.0.0.1:{servers.grpc}"
    assert refusal() == (None, True)
    assert refusal(api_key="given") == ("Bearer given", False)
    monkeypatch.setenv("KVRELAY_ADDRESS", address)
    assert refusal() == ("Bearer ours", False)


@pytest.mark.parametrize(
    ("named", "url", "sent"),
    [
        ("", "http://127.0.0.1:8000", True),
        ("", "https://localhost:50051", True),
        ("", "http://[::1]:8000/v1", True),
        ("", "http://127.0.0.1:8001", False),
        ("", "http://localhost.example:8000", False),
        ("", "http://other.example@localhost:8000", False),
        ("", "http://localhost:port", False),
        ("https://llm.example", "https://LLM.example:443/v1", True),
        ("llm.example:8000", "https://llm.example:8000", True),
        ("grpc://llm.example:50051", "http://dns:///llm.example:50051", True),
        ("dns:///llm.example:50051", "http://dns:///other.example:50051", False),
        ("https://llm.example:8000", "http://llm.example:8000", False),
        ("https://llm.example", "https://llm.example:8443", False),
        ("https://llm.example", "http://127.0.0.1:8000", False),
    ],
)
def test_which_addresses_are_the_same_server(monkeypatch, named, url, sent):
    from kvrelay.runtime.credentials import credential_for

    monkeypatch.setenv("KVRELAY_URL", named)
    assert credential_for(url, None).key == ("ours" if sent else "")


def test_a_gateways_key_file_stands_in_for_the_variable(monkeypatch, tmp_path):
    from kvrelay.runtime.credentials import credential_for

    local, remote = "http://127.0.0.1:8000", "https://llm.example"
    (tmp_path / "keys").write_text("# Ours, for now\n\nfirst, second\nthird\n")
    monkeypatch.setenv("KVRELAY_API_KEY_FILE", "keys")
    assert credential_for(local, None).key == "ours"
    monkeypatch.delenv("KVRELAY_API_KEY")
    assert credential_for(local, None).key == "first"
    assert credential_for(remote, None).key == ""
    monkeypatch.setenv("KVRELAY_URL", remote)
    assert [credential_for(url, None).key for url in (local, remote)] == ["", "first"]
    (tmp_path / "keys").unlink()
    assert "cannot read KVRELAY_API_KEY_FILE" in credential_for(remote, None).withheld
