"""A worker of several ranks: the bits of one, and a prompt end when any of them is lost."""

import shutil
import signal
import socket
from urllib.request import urlopen

import psutil
import pytest
from safetensors.torch import load_file, save_file

from kvrelay_cli.doctor.links import judge
from tests.support import models
from tests.support.architectures import CASES
from tests.support.cluster import free_ports, wait_until
from tests.support.fleet import Fleet, Service
from tests.support.streams import calm, cold, disturbed

BRIEF = {"max_tokens": 12, "min_tokens": 12}
HOST = socket.gethostname()
STAGES = "--pipeline-parallel 2"


def ranks_of(service):
    leader = psutil.Process(service.process.pid)
    return [leader, *leader.children()]


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


@pytest.mark.thorough
@pytest.mark.parametrize("weights", ["bf16", "int8"])
def test_ranks_that_divide_nothing_evenly_give_the_same_bits(fleet, weights):
    fleet.add_worker("decode0", f"--weights-dtype {weights}")
    fleet.add_worker("decode1", f"--weights-dtype {weights} --tensor-parallel 3")
    client = fleet.add_gateway()
    assert cold(client, **BRIEF) == cold(client, **BRIEF)
    assert all(worker["tokens_generated"] for worker in client.workers())


@pytest.mark.thorough
def test_followers_read_the_config_as_their_leader_does(tmp_path):
    """Kimi K2 is a DeepSeek V3 under another model_type."""
    folder = models.save(CASES["deepseek-v3"].model().bfloat16(), tmp_path)
    models.edit_json(folder / "config.json", model_type="kimi_k2")
    with Fleet(folder) as fleet:
        client = fleet.start(prefill=0, decode_flags="--tensor-parallel 2")
        assert client.complete([1, 2, 3], **BRIEF)["usage"]["completion_tokens"] == 12


@pytest.mark.thorough
def test_ranks_meet_on_loopback_and_a_death_ends_the_worker_with_its_cause(fleet):
    [port] = free_ports(1)
    client = fleet.start(prefill=0, decode_flags=f"--tensor-parallel 2 --dist-port {port}")
    calm(client, **BRIEF)
    leader, follower = ranks = ranks_of(fleet["decode0"])
    listening = {c.laddr for r in ranks for c in r.net_connections() if c.status == "LISTEN"}
    assert ("127.0.0.1", port) in listening
    assert {address.ip.removeprefix("::ffff:") for address in listening} == {"127.0.0.1"}

    follower.kill()
    assert fleet["decode0"].exit_code() == 1
    cause = f"(pid {follower.pid} on {HOST}) is lost, so this worker ends: it was ended by SIGKILL"
    assert cause in fleet["decode0"].output()

    fleet.restart("decode0")
    leader, follower = ranks_of(fleet["decode0"])
    leader.kill()
    wait_until(lambda: has_ended(follower))


@pytest.mark.thorough
def test_a_frozen_rank_ends_the_worker_and_leaves_no_process(fleet):
    fleet.start_with("real_timing", "decode0")
    client = fleet.start(prefill=0, decode_flags="--tensor-parallel 2")
    follower = ranks_of(fleet["decode0"])[1]
    follower.send_signal(signal.SIGSTOP)
    assert fleet["decode0"].exit_code() == 1
    assert "it was silent for 4 s, so it is frozen or cut off" in fleet["decode0"].output()
    wait_until(lambda: has_ended(follower) and not client.is_ready())


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("fault", ["killed", "stuck"])
def test_a_stream_outlives_a_host_and_every_rank_gives_the_cause(fleet, fault):
    fleet.add_hosts("decode0", 2, f"{STAGES} --stall-seconds {600 if fault == 'killed' else 3}")
    client = fleet.client = fleet.add_gateway()
    expected, other = calm(client), fleet["decode0.1"]

    def strike():
        other.process.kill() if fault == "killed" else other.switch("frozen_rank").touch()
        client.hold.unlink()
        assert fleet.wait_for_end("decode0") == [-signal.SIGKILL if fault == "killed" else 1, 1]
        other.switch("frozen_rank").unlink(missing_ok=True)
        fleet.restart("decode0")

    assert disturbed(client, strike) == expected
    if fault == "killed":
        assert f"on {HOST}) is lost, so this worker ends: it" in fleet["decode0"].output()
    else:
        for each in fleet.hosts_of("decode0"):
            assert "no rank is making progress in a step" in each.output()


@pytest.mark.thorough
def test_a_host_waits_for_a_leader_that_is_slow_to_open_its_model(fleet):
    fleet.start_with("real_timing", "decode0", "decode0.1")
    fleet.start_with("slow_start", "decode0")
    fleet.add_hosts("decode0", 2, STAGES)
    assert calm(fleet.add_gateway(), **BRIEF)


@pytest.mark.thorough
def test_sigterm_on_every_host_is_one_drain_and_strangers_change_nothing(fleet):
    [probes] = free_ports(1)
    fleet.add_hosts("decode0", 2, STAGES, own_flags={1: f"--metrics-port {probes}"})
    client = fleet.client = fleet.add_gateway()
    expected, leader, follower = calm(client), fleet["decode0"], fleet["decode0.1"]
    assert urlopen(f"http://127.0.0.1:{probes}/ready").status == 200
    worker = fleet.status("decode0")
    assert [(r["node"], r["stage"]) for r in worker["ranks"]] == [(0, 1), (1, 0)]
    assert (worker["pipeline_parallel"], worker["tensor_parallel"]) == (2, 1)

    arguments = follower._recipe[1]
    host, port = arguments[arguments.index("--dist-address") + 1].split(":")
    for junk in (b"GET / HTTP/1.1\r\n\r\n", b"\2\0\0\0\xff\xff", b"\0\0\0\0"):
        with socket.create_connection((host, port)) as stranger:
            stranger.sendall(junk)
            assert stranger.recv(1) == b""
    twin = Service(fleet, "twin", [*arguments, "--metrics-port", "0"])
    assert twin.exit_code() == 1
    assert "is refused: the worker has that rank already" in twin.output()
    links = client.request("/status/links", {"worker": "decode0"})[1]["links"]
    assert [(each["first"], each["second"]) for each in links] == [(0, 1)]
    assert client.request("/status/links", {"worker": "nobody"})[0] == 400

    def stop():
        follower.signal(signal.SIGTERM)
        fleet.wait_for("decode0", "draining")
        leader.signal(signal.SIGTERM)

    assert disturbed(client, stop) == expected
    assert fleet.wait_for_end("decode0") == [0, 0]


@pytest.mark.parametrize(
    ("flags", "reason"),
    [
        ("--block-size 32", "is refused: --block-size is 32 there, but 16 on rank 0"),
        ("", "is refused: the version is"),
    ],
)
def test_a_rank_with_other_flags_or_another_version_is_refused_by_name(fleet, flags, reason):
    fleet.start_with("other_version", *["decode0.1"] * (not flags))
    fleet.add_hosts("decode0", 2, STAGES, own_flags={1: flags})
    assert fleet.wait_for_end("decode0") == [1, 1]
    named = f"rank 1 (pid {fleet['decode0.1'].process.pid} on {HOST}) {reason}"
    assert all(named in each.output() for each in fleet.hosts_of("decode0"))


@pytest.mark.parametrize("layout", [STAGES, "--tensor-parallel 2"])
def test_a_host_with_one_other_number_in_its_weights_is_refused(
    fleet, tiny_model, tmp_path, layout
):
    copy = shutil.copytree(tiny_model, tmp_path / "copy")
    tensors = {name: each.clone() for name, each in load_file(copy / "model.safetensors").items()}
    tensors["model.layers.0.mlp.down_proj.weight"][-1, -1] += 1
    save_file(tensors, copy / "model.safetensors")
    fleet.add_hosts("decode0", 2, layout, own_flags={1: f"--model {copy}"})
    assert fleet.wait_for_end("decode0") == [1, 1]
    named = f"rank 1 (pid {fleet['decode0.1'].process.pid} on {HOST}) has other weights than rank 0"
    assert all(named in each.output() for each in fleet.hosts_of("decode0"))


@pytest.mark.parametrize("node", [0, 1])
def test_ranks_meet_beyond_loopback_only_on_a_trusted_network(fleet, node):
    flags = f"{STAGES} --nnodes 2 --node-rank {node} --dist-address first.invalid:9000"
    fleet.add_worker("decode0", flags)
    assert fleet["decode0"].exit_code() == 1
    assert "beyond loopback, and ranks neither authenticate" in fleet["decode0"].output()


def test_doctor_names_a_link_that_is_slow_or_slower_than_its_peers():
    ranks = [{"node": node, "host": f"h{node}"} for node in (0, 0, 1, 1)]

    def findings(*speeds, round_trip=1e-4):
        pairs = zip([(0, 1), (0, 2), (1, 3)], speeds, strict=True)
        links = [
            {"first": a, "second": b, "bytes_per_second": s, "round_trip_seconds": round_trip}
            for (a, b), s in pairs
        ]
        return [each[:3:2] for each in judge({"id": "w", "ranks": ranks}, links)]

    assert [verdict for verdict, _ in findings(3e11, 4e10, 3e10)] == ["ok"]
    slow = (
        "w has a slow link: rank 1 on h0 to rank 3 on h1, at 8 Gbit/s with a round trip of 0.10 ms"
    )
    assert findings(3e11, 4e10, 1e9) == [("warn", slow)]
    assert len(findings(3e11, 1e7, 1e7)) == 2
    assert len(findings(3e11, 4e10, 3e10, round_trip=0.02)) == 3


def _case(name, flags=""):
    return pytest.param(name, flags, id=name)


@pytest.mark.thorough
@pytest.mark.parametrize(
    ("name", "flags"),
    [
        *map(_case, ["deepseek-v4", "gpt2", "gemma4-moe", "nemotron-latent", "mamba2", "glm-5"]),
        *map(_case, ["glm5-next", "llama4"]),
        _case("gpt-oss", "--weights-dtype int8 --kv-dtype fp8"),
        _case("qwen3-moe", "--weights-dtype int4"),
    ],
)
def test_each_kind_of_layer_keeps_its_bits_in_stages_with_its_experts_apart(tmp_path, name, flags):
    with Fleet(models.save(CASES[name].model().bfloat16(), tmp_path)) as fleet:
        fleet.add_worker("decode0", flags)
        alone = fleet.add_gateway("gateway0")
        fleet.addresses.clear()
        fleet.start_with("fixed_sizes", "prefill0", "prefill0.1")
        fleet.add_hosts("prefill0", 2, f"{flags} --expert-parallel 2 --chunk-tokens 16")
        fleet.add_hosts("decode1", 2, f"{flags} {STAGES} --block-size 8")
        split = fleet.add_gateway("gateway1")
        assert cold(split, **BRIEF) == cold(alone, **BRIEF)
        assert split.prompt_tokens("decode") == 0
        assert len({w["system_fingerprint"] for w in alone.workers() + split.workers()}) == 1
