"""What `kvrelay up` gives each service, and what the commands say of flags that they lack."""

import re
import tomllib
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvrelay_cli import up
from kvrelay_cli.main import main
from kvrelay_cli.services import SERVICES
from tests.support.cluster import free_ports


def invoke(command, **env):
    return CliRunner().invoke(main, command, env=env, catch_exceptions=False)


@pytest.fixture
def plan(monkeypatch, tiny_model):
    """Runs `up` until it would start its services. Returns the settings that each would read."""
    children = []
    monkeypatch.setattr(up.Supervisor, "run", lambda self, *_: children.extend(self._children))

    def plan(flags, **env):
        children.clear()
        result = invoke(f"up --model {tiny_model} --http-port 0 --grpc-port 0 {flags}", **env)
        assert result.exit_code == 0, result.output
        assert not [c for c in children if "secret" in " ".join(c.arguments)]
        return {c.name: SERVICES[c.service].settings_from(c.arguments) for c in children}

    return plan


def test_up_has_every_flag_of_its_services():
    flags = {param.name for param in main.commands["up"].params}
    assert flags >= {param.name for service in SERVICES.values() for param in service.params}


def test_a_flag_goes_to_the_services_that_have_it(plan):
    gateway, prefill, decode = plan(
        "--max-model-len 4096 --lora adapter --no-prefix-cache --require-lane shm,tcp --pace-ms 0 "
        "--routing round-robin --log-level debug --threads 2 --decode-args '--threads 3'"
    ).values()
    for worker in (prefill, decode):
        assert (worker.max_model_len, worker.lora, worker.pace_ms) == (4096, "adapter", 0)
        assert (worker.no_prefix_cache, worker.require_lane) == (True, ("shm", "tcp"))
    assert (gateway.routing, prefill.threads, decode.threads) == ("round-robin", 2, 3)
    assert {each.log_level for each in (gateway, prefill, decode)} == {"debug"}


def test_encode_workers_take_flags_of_their_own(plan):
    workers = plan("--encode 1 --threads 1 --encode-args '--threads 2'")
    threads = {name: each.threads for name, each in workers.items() if name != "gateway"}
    assert threads == {"encode-0": 2, "prefill-0": 1, "decode-0": 1}


def test_each_service_keeps_its_own_default(plan):
    assert [each.drain_seconds for each in plan("").values()] == [86400, 30, 30]
    assert [each.drain_seconds for each in plan("--drain-seconds 5").values()] == [5, 5, 5]


def test_ports_and_names_differ_from_worker_to_worker(plan, monkeypatch):
    [port] = free_ports(1)
    [gateway, alone] = plan(f"--prefill 0 --port {port} --worker-id a --workers other:1").values()
    assert (alone.port, alone.worker_id) == (port, "a")
    assert gateway.workers == f"127.0.0.1:{port},other:1"
    _, *workers = plan(
        "--decode 2 --worker-id a --metrics-port 9100 --tensor-parallel 2 --dist-port 9200"
    ).values()
    assert [(w.worker_id, w.metrics_port, w.dist_port) for w in workers] == [
        ("a-prefill-0", 9100, 9200),
        ("a-decode-0", 9101, 9201),
        ("a-decode-1", 9102, 9202),
    ]


@pytest.mark.parametrize("way_out", ["--api-key secret", "--trusted-network"])
def test_only_the_gateway_listens_on_the_host(plan, monkeypatch, way_out):
    monkeypatch.setattr("kvrelay.runtime.network.is_loopback", lambda host: host == "127.0.0.1")
    hosts = [each.host for each in plan(f"--host localhost {way_out}").values()]
    assert hosts == ["localhost", "127.0.0.1", "127.0.0.1"]


@pytest.mark.parametrize(
    ("command", "message"),
    [
        ("up --host 0.0.0.0", "no API key.*KVRELAY_API_KEY.*--trusted-network.*"),
        ("up --decode-args '--host 0.0.0.0'", "no mutual TLS.*--trusted-network.*"),
        ("up --port 8000", "gateway's --http-port and prefill-0's --port are both 8000"),
        ("up --port 65535", "--port is 65535, so decode-0's would be above 65535"),
        ("up --max-model-len 1", "'--max-model-len': 1 is not in the range x>=2."),
        ("up --max-modle-len 9", r"--max-modle-len\. Did you mean --max-model-len\?"),
        ("up --max_model_len=9", r"Did you mean --max-model-len\?"),
        ("up --tensor-parallel-size 2", r"Did you mean --tensor-parallel\?"),
        ("up --swap-space 4", r"No such option: --swap-space\."),
        ("gateway --lora x", r"It is a flag of kvrelay up, prefill, decode, doctor\."),
    ],
)
def test_a_refusal_comes_at_once_and_with_no_wrong_hint(monkeypatch, command, message):
    monkeypatch.delenv("KVRELAY_API_KEY", raising=False)
    result = invoke(f"{command} --model /absent")
    assert result.exit_code
    assert re.search(f"{message}$", result.output), result.output


@pytest.mark.parametrize(
    ("flags", "key", "verdicts"),
    [
        ("", None, ["FAIL", "FAIL"]),
        ("", "secret", ["ok", "warn"]),
        ("--trusted-network", None, ["ok", "ok"]),
    ],
)
def test_doctor_agrees_on_who_may_listen(flags, key, verdicts):
    ports = "--url 127.0.0.1:{} --http-port {} --grpc-port {}".format(*free_ports(3))
    command = f"doctor --model /absent --host 0.0.0.0 --transport grpc {ports} {flags}"
    output = invoke(command, KVRELAY_API_KEY=key).output
    assert re.findall(r"(\w+) +network +a (?:gateway|worker)", output) == verdicts


def test_version():
    project = tomllib.loads((Path(__file__).parents[2] / "pyproject.toml").read_text())["project"]
    assert invoke("--version").output == f"kvrelay {project['version']}\n"
