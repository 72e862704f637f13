"""`kvrelay doctor` and `status`, and the lanes that they report."""

import re
import signal
import socket
from pathlib import Path

import pytest
from click.testing import CliRunner

from kvrelay.cache.transfer.lanes import rdma_devices
from kvrelay_cli.main import main
from tests.support import models
from tests.support.cluster import Process, wait_until
from tests.support.shapes import save_shape

YAMA = Path("/proc/sys/kernel/yama/ptrace_scope")


def run(command, **env):
    result = CliRunner().invoke(main, command.split(), env=env, catch_exceptions=False)
    return result.exit_code, result.output


def test_each_fault_of_the_machine_comes_with_its_cure(tiny_model, monkeypatch):
    monkeypatch.setattr("kvrelay_cli.doctor.command.ask_gateway", lambda settings: None)
    doctor = f"doctor --model {tiny_model} --transport grpc --http-port 0 --grpc-port 0"
    assert run(doctor, KVRELAY_PORT="tcp://10.0.0.1:80")[0] == 0
    with socket.create_server(("127.0.0.1", 0)) as taken:
        for flags, env, finding in [
            ("", {"KVRELAY_KERNELS": "reference"}, "kernels .*reference.*\n.*C compiler"),
            ("--kv-tokens 999999999999", {}, "memory .*GiB is free\n.*more memory"),
            (f"--port {taken.getsockname()[1]}", {}, "ports .*in use.*\n.*change --port"),
            ("", {"UCX_NET_DEVICES": "mlx9_9:1"}, "ucx .*'mlx9_9'.*\n.*name one"),
            ("--require-lane RDMA", {}, "ucx .*can use only grpc.*\n.*Cure"),
        ]:
            code, output = run(f"{doctor} {flags}", **env)
            assert (code, output.count("FAIL")) == (1, 1)
            assert re.search(f"FAIL +{finding}", output), output


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize(
    ("flags", "devices"),
    [
        ("--device-gib 141", "6 of 141 GiB hold it with a context of 163,840"),
        ("--device-gib 80 --max-model-len 8192", "10 of 80 GiB hold it with a context of 8,192"),
        ("--device-gib 12", "no number of 12 GiB holds it"),
    ],
)
def test_what_a_model_that_is_too_large_for_this_machine_needs(
    tmp_path, monkeypatch, flags, devices
):
    monkeypatch.setattr("kvrelay_cli.doctor.command.ask_gateway", lambda settings: None)
    save_shape(tmp_path, "deepseek-v3.2", model_type="deepseek_v3")
    models.save_tokenizer(tmp_path)
    doctor = f"doctor --model {tmp_path} --load-format random --weights-dtype fp8 --transport grpc"
    _, output = run(f"{doctor} --http-port 0 --grpc-port 0 {flags}", COLUMNS="200")
    assert re.search(r"deepseek_v3 is served, with 6[0-9][0-9]\.\d\d GiB of weights", output)
    assert "70,272 bytes of bf16 KV for each token" in output
    assert "asked for calls in the hermes one" in output
    assert devices in output


def test_a_worker_can_refuse_the_reference_tier():
    with Process(
        "decode", "--no-reference-kernels", env={"KVRELAY_KERNELS": "reference"}
    ) as worker:
        assert worker.popen.wait(60) == 1
    assert "refuses the reference backend" in worker.output()


@pytest.mark.skipif(bool(rdma_devices()), reason="UCX might choose RDMA")
def test_each_pair_shows_the_lane_that_its_bytes_took(fleet, tiny_model):
    tcp = {"UCX_TLS": "tcp"}
    fleet.add_worker("prefill0")
    fleet.add_worker("decode0")
    fleet.add_worker("decode1", env=tcp)
    fleet.add_worker("decode2", "--transport grpc")
    fleet.add_worker("decode3", "--require-lane shm,rdma", env=tcp)
    client = fleet.add_gateway()

    code, output = run(f"doctor --url {client.url} --model {tiny_model} --transport grpc")
    lanes = dict(re.findall(r"ok +pair +prefill0 to (\w+): [\d,.]+ MB/s over (\w+)", output))
    guarded = YAMA.exists() and int(YAMA.read_text())  # It may forbid reading another process.
    assert lanes.pop("decode0") in (("shm", "tcp") if guarded else ("shm",))
    assert (code, lanes) == (1, {"decode1": "tcp", "decode2": "grpc"})
    assert re.search(
        r"FAIL +pair .*decode3.*came over tcp, but --require-lane.*\n.*UCX_TLS", output
    )
    assert client.request("/status/probe", {"prefill": "decode0", "decode": "decode0"})[0] == 400

    with Process("status", "--watch", "--url", client.url) as watching:
        wait_until(lambda: re.search(r"prefill0 +decode1 +tcp +[\d,.]+ MB/s", watching.output()))
        fleet["decode2"].signal(signal.SIGKILL)
        wait_until(lambda: re.search(r"decode2 +decode +down", watching.output()))


def test_a_cluster_that_cannot_serve_fails_though_each_worker_is_well(fleet, tiny_model):
    fleet.add_worker("decode0")
    client = fleet.client = fleet.add_gateway(flags="--no-local-prefill", wait=False)
    wait_until(lambda: "attached" in fleet["gateway"].output())
    fleet.wait_for("decode0", "ready")
    code, output = run(f"doctor --url {client.url} --model {tiny_model} --transport grpc")
    assert (code, output.count("FAIL")) == (1, 1)
    assert "it is not ready: no prefill worker" in output


@pytest.mark.parametrize(
    ("flags", "finding"),
    [
        ("", r"ok +canary +a short request took"),
        ("--max-num-seqs 1 --max-model-len 99", r"FAIL +canary .*one of 95 tokens ended\n.*-seqs"),
    ],
)
def test_the_canary_passes_only_if_a_short_request_overtakes(fleet, tiny_model, flags, finding):
    client = fleet.start(decode_flags=flags)
    code, output = run(f"doctor --canary --url {client.url} --model {tiny_model} --transport grpc")
    assert re.search(finding, output), output
    assert code == output.count("FAIL") == bool(flags)
    client.wait_until_idle()


def test_the_cluster_can_be_checked_where_there_is_no_model(scripted):
    code, output = run(f"doctor --cluster-only --model /absent --url {scripted.url}")
    assert (code, "prefill0 to decode0" in output) == (0, True)
