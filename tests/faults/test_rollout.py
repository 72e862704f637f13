"""What a rollout does to workers and gateways."""

import http.client
import signal
import threading
from concurrent.futures import ThreadPoolExecutor

from kvrelay.client import Client
from tests.support import models
from tests.support.cluster import Client as HttpClient
from tests.support.cluster import free_ports, transcript, wait_until
from tests.support.streams import OPTIONS, PROMPT, calm, in_background

SHORT = {"max_tokens": 20, "min_tokens": 20}


def test_new_weights_roll_out_and_back_under_load_and_no_pair_mixes_them(
    fleet, tiny_model, tmp_path
):
    changed = models.random_model().bfloat16()
    changed.model.layers[0].self_attn.v_proj.weight.data *= -1
    weights = {0: tiny_model, 1: models.save(changed, tmp_path), 2: tiny_model}
    ports = {f"{role}{n}": free_ports(1)[0] for n in weights for role in ("prefill", "decode")}

    def start(name):
        fleet.add_worker(name, f"--model {weights[int(name[-1])]}", port=ports[name])

    def stop(name):
        fleet[name].signal(signal.SIGTERM)
        assert fleet[name].exit_code() == 0

    def load():
        while not over.is_set():
            answers.append(calm(client, **SHORT))

    def next_answer():
        count = len(answers)
        wait_until(lambda: len(answers) > count + 1 or loading.done())
        return answers[-1]

    start("prefill0"), start("decode0")
    everyone = ",".join(f"127.0.0.1:{port}" for port in ports.values())
    client = fleet.client = fleet.add_gateway(flags=f"--workers {everyone}")
    answers, over, settled = [], threading.Event(), [calm(client, **SHORT)]
    with ThreadPoolExecutor(1) as pool:
        loading = pool.submit(load)
        try:
            for old, new in ((0, 1), (1, 2)):
                start(f"decode{new}")
                fleet.wait_for(f"decode{new}", "ready")
                assert next_answer() == settled[-1]
                assert fleet.status(f"decode{new}")["tokens_generated"] == 0
                stop(f"decode{old}")  # Until the new prefill is up, no two workers agree.
                assert client.is_ready()
                assert next_answer() != settled[-1]
                start(f"prefill{new}")
                fleet.wait_for(f"prefill{new}", "ready")
                stop(f"prefill{old}")
                settled.append(next_answer())
        finally:
            over.set()
        loading.result()
    assert settled[0] == settled[2] != settled[1]
    assert all(answer in settled for answer in answers)


def test_the_last_old_workers_finish_their_streams(fleet, tmp_path):
    """Both drain, and one is then killed, so its stream has only a draining worker to go to."""
    other = models.save(models.random_model(seed=1).bfloat16(), tmp_path)
    client = fleet.start(prefill=0, decode=2, decode_flags="--drain-seconds 0")
    expected, old = calm(client), ("decode0", "decode1")
    fleet.add_worker("decode2", f"--model {other}")
    everyone = ",".join(fleet.addresses.values())
    fleet["decode2"].signal(signal.SIGSTOP)
    client = fleet.client = fleet.add_gateway("new", f"--workers {everyone} --min-workers 2")
    client.hold.touch()
    streams = [client.stream(PROMPT, **OPTIONS, cache_salt=name) for name in old]
    begun = [[next(stream)] for stream in streams]
    assert [fleet.status(name)["running"] for name in old] == [1, 1]

    for name in old:
        fleet[name].signal(signal.SIGTERM)
    fleet["decode2"].signal(signal.SIGCONT)
    fleet.wait_for("decode2", "ready")
    assert client.choice(PROMPT, max_tokens=2, ignore_eos=True)["finish_reason"] == "length"
    states = {w["id"]: w for w in client.workers()}
    victim, survivor = sorted(old, key=lambda name: states[name]["running"])
    if states[victim]["running"]:
        fleet[victim].signal(signal.SIGKILL)
    client.hold.unlink()
    for first, stream in zip(begun, streams, strict=True):
        assert transcript([*first, *stream]) == expected
    assert fleet[survivor].exit_code() == 0


def test_a_request_with_no_token_yet_may_go_on_to_other_weights(fleet, tmp_path):
    other = models.save(models.random_model(seed=1).bfloat16(), tmp_path)
    client = fleet.start(prefill=0)
    fleet["decode0"].switch("frozen").touch()
    stream = in_background(calm, client, **SHORT)
    fleet.busy("decode").signal(signal.SIGKILL)
    fleet["decode0"].exit_code()
    fleet["decode0"].switch("frozen").unlink()
    fleet.add_worker("decode0", f"--model {other}", port=fleet.addresses["decode0"].split(":")[1])
    assert stream.result() == calm(client, **SHORT)


def test_a_workers_probes_say_what_it_can_do(fleet):
    client = fleet.start(prefill=0, decode_flags="--stall-seconds 1")
    probes = HttpClient(
        fleet.status("decode0")["metrics_url"].split(":")[2].removesuffix("/metrics")
    )

    def answers():
        return tuple(probes.request(path)[0] for path in ("/health", "/ready"))

    assert answers() == (200, 200)
    with Client(client.grpc_address) as caller:
        fleet["decode0"].switch("frozen").touch()
        pieces = iter(caller.generate("a", max_tokens=4000, ignore_eos=True))
        wait_until(lambda: answers() == (503, 503))
        fleet["decode0"].switch("frozen").unlink()
        next(pieces)
        fleet["decode0"].signal(signal.SIGTERM)
        wait_until(lambda: answers() == (200, 503))


def test_a_gateway_that_is_leaving_still_accepts_and_sheds_its_connections(fleet):
    flags = "--pre-stop-seconds 600 --max-connection-age-seconds 1"
    client = fleet.start(gateway_flags=flags)
    with Client(client.grpc_address) as caller:
        outliving = caller.generate("a", max_tokens=600, ignore_eos=True).result()
        assert outliving.usage.completion_tokens == 600
        fleet["gateway"].signal(signal.SIGTERM)
        wait_until(lambda: not client.is_ready())
        assert caller.generate("a", max_tokens=1).result().choices
    connection = http.client.HTTPConnection(client.url.removeprefix("http://"))
    connection.request("POST", "/v1/completions", '{"prompt": "a", "max_tokens": 1}')
    with connection.getresponse() as response:
        assert (response.status, response.will_close) == (200, True)


def test_a_draining_gateway_closes_idle_connections_and_finishes_grpc_streams(fleet):
    client = fleet.start()
    idle = http.client.HTTPConnection(client.url.removeprefix("http://"), timeout=60)
    idle.request("GET", "/health")
    idle.getresponse().read()
    with Client(client.grpc_address) as caller:
        next(iter(stream := caller.generate("a", max_tokens=300, ignore_eos=True)))
        fleet["decode0"].switch("frozen").touch()
        fleet["gateway"].signal(signal.SIGTERM)
        assert idle.sock.recv(1) == b""
        fleet["decode0"].switch("frozen").unlink()
        assert stream.result().usage.completion_tokens == 300
    idle.close()
    assert fleet["gateway"].exit_code() == 0
