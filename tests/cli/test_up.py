import contextlib
import json
import re
import shutil
import signal
import socket
import subprocess

import psutil
import pytest

from tests.support import models
from tests.support.cluster import KVRELAY, Process, up, wait_until

ANY_PORTS = ("--http-port", 0, "--grpc-port", 0)


def failure_of(*arguments, env=None):
    """What a command prints as it fails. It must leave no process behind."""
    children = set()
    with Process(*arguments, env=env) as process:
        launcher = psutil.Process(process.popen.pid)

        def ended():
            children.update(launcher.children())
            return process.popen.poll() is not None

        wait_until(ended)
    assert process.popen.returncode > 0
    assert not [child for child in children if child.is_running()]
    assert "Traceback" not in process.output()
    return process.output()


@pytest.mark.quick_cases(3)
@pytest.mark.parametrize(
    ("arguments", "env", "message"),
    [
        (
            ["up", "--http-port", "70000"],
            {},
            "'--http-port': 70000 is not in the range 0<=x<=65535",
        ),
        (["decode"], {"KVRELAY_PORT": "-1"}, "'--port': -1 is not in the range"),
        (["decode", "--device", "cpu"], {"KVRELAY_KERNELS": "cuda"}, "but --device is cpu"),
        (["prefill"], {"KVRELAY_KERNELS": "sse1"}, "KVRELAY_KERNELS is 'sse1'"),
        (["up", "--device", "cpu"], {"KVRELAY_KERNELS": "cuda"}, "but --device is cpu"),
        (["prefill", "--device", "tpu"], {}, "--device is 'tpu', not cpu, cuda or cuda:N"),
        (
            ["up", "--decode-args", "--kv-dtype fp4"],
            {},
            "in --decode-args: Invalid value for '--kv-dtype'",
        ),
        (["up", "--prefill-args", "--bogus"], {}, "in --prefill-args: No such option"),
        (["up", "--prefill", "0", "--prefill-args", "--threads 1"], {}, "--prefill is 0"),
        (["gateway", "--workers", "localhost"], {}, "--workers has 'localhost'"),
    ],
)
def test_bad_flags_are_refused_before_the_model_is_looked_for(arguments, env, message):
    assert message in failure_of(*arguments, "--model", "/absent", env=env)


def test_a_port_in_use_is_named(tiny_model):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        output = failure_of("up", "--model", tiny_model, "--http-port", 0, "--grpc-port", port)
    assert f"--grpc-port {port}" in output
    assert "in use" in output


@pytest.mark.thorough
def test_a_bad_tokenizer_is_named(tiny_model, tmp_path):
    folder = shutil.copytree(tiny_model, tmp_path / "model")
    (folder / "tokenizer.json").write_text('{"version": ')
    output = failure_of("up", "--model", folder, *ANY_PORTS)
    assert "tokenizer.json" in output
    assert "exited with code 1" in output


@pytest.mark.thorough
def test_a_missing_shard_is_named(tmp_path):
    folder = models.save(models.random_model(), tmp_path, max_shard_size="200KB")
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.unlink()
    output = failure_of("up", "--model", folder, *ANY_PORTS)
    assert f"{shard.name} is missing" in output
    assert "exited with code 1" in output


def test_ask_streams_an_answer_and_ctrl_c_stops_everything(scripted_model):
    flags = ("--ask", "hi", "--prefill-args", "--no-prefix-cache")
    with Process("up", "--model", scripted_model, *flags, *ANY_PORTS) as process:
        wait_until(lambda: "Ctrl-C" in process.output())
        children = psutil.Process(process.popen.pid).children()
        process.popen.send_signal(signal.SIGINT)
        assert process.popen.wait(30) == 0
    assert len(children) == 3
    assert not [child for child in children if child.is_running()]
    assert "abcdefgh" in process.output()
    assert re.search(r"TTFT.*\n +receive(.*\n)+ +prefill +[\d.]+ ms +#", process.output())


@pytest.mark.thorough
@pytest.mark.parametrize("hurried", [False, True])
def test_sigterm_lets_a_stream_finish_and_ctrl_c_does_not(tiny_model, hurried):
    with up(tiny_model, prefill=0, gateway_args="--resume-wait-seconds 200") as client:
        launcher, worker = client.process.popen, psutil.Process(client.workers()[0]["pid"])
        stream = client.stream([1], max_tokens=3000, ignore_eos=True)
        events = [next(stream)]
        worker.suspend()
        launcher.terminate()
        wait_until(lambda: "draining 1 requests" in client.process.output())
        if hurried:
            launcher.send_signal(signal.SIGINT)
        worker.kill()  # The stream can go on only if the launcher starts it again.
        with contextlib.suppress(AssertionError):  # A stream that is cut has no [DONE].
            events.extend(stream)
        assert launcher.wait(60) == 0
    if hurried:
        assert "shut down" in events[-1]["error"]["message"]
    else:
        assert sum(len(event["choices"][0]["token_ids"]) for event in events) == 3000


@pytest.mark.thorough
def test_children_end_when_the_launcher_is_killed(tiny_model):
    with up(tiny_model, prefill=0) as client:
        children = psutil.Process(client.process.popen.pid).children()
        client.process.popen.kill()
        wait_until(lambda: not any(map(is_alive, children)))


def is_alive(process):
    try:
        return process.status() != psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return False


def test_status(scripted):
    command = [*KVRELAY, "status", "--url", scripted.url]
    workers = json.loads(subprocess.check_output([*command, "--json"]))["workers"]
    assert [w["pid"] for w in workers] == [w["pid"] for w in scripted.workers()]
    assert [(w["role"], w["state"]) for w in workers] == [("prefill", "ready"), ("decode", "ready")]
    assert "decode0" in subprocess.check_output(command, text=True)


def test_a_url_that_is_not_the_http_port_gets_one_sentence(scripted):
    for url in (scripted.grpc_address, "127.0.0.1:abc"):
        result = subprocess.run([*KVRELAY, "status", "--url", url], capture_output=True, text=True)
        assert result.stderr.startswith(f"Error: no answer from http://{url}: ")
