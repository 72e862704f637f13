"""`make chaos`: real processes and UCX under load, while faults strike at random.

Every stream must equal the calm, cold run's, and no block may be left. Linux only.
"""

import argparse
import contextlib
import random
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections import Counter
from concurrent.futures import FIRST_EXCEPTION, ThreadPoolExecutor, wait
from functools import partial
from pathlib import Path

from tests.chaos.network import OVER_TCP, Network, can_make_namespaces, enter_own_network
from tests.support import models
from tests.support.cluster import KVRELAY, wait_until
from tests.support.fleet import Fleet, preload_program
from tests.support.streams import calm, longest_pause

PREFILLS, DECODES = ("prefill0", "prefill1"), ("decode0", "decode1", "decode2")
FLAGS = "--chunk-tokens 32 --drain-seconds 0 --stall-seconds 2"
# Each tier holds a part of the load's KV, so that blocks keep moving between them.
HOST_GIB, DISK_GIB = 0.0002, 0.0004
CLIENTS = 4
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 16}
EXPERTS |= {"shared_expert_intermediate_size": 16}
# Each with the size of its KV, relative to the first's, and the tokens in a pool.
MODELS = {"full": (models.random_model, 1, 512), "windows": (models.windowed_model, 9, 512)}
MODELS["hybrid"] = models.hybrid_model, 9, 1280  # Its state is as large as 260 tokens' KV.

MODELS["hosts"] = partial(models.hybrid_model, "qwen3_5_moe_text", **EXPERTS), 9, 1280
LAYOUTS = {
    **dict.fromkeys(("prefill0", "decode0"), "--pipeline-parallel 2"),
    **dict.fromkeys(("prefill1", "decode1"), "--expert-parallel 2"),
    "decode2": "--tensor-parallel 2",
}

# Two faults run at once, on different workers: one of each table. No request meets more than two
# outages, since one that loses three workers is rightly failed.
OUTAGES = {"kill": 76, "freeze": 8, "engine_freeze": 5, "partition": 7, "bad_logits": 4}
NUISANCES = {"damage": 30, "drain": 22, "late": 12, "hiccup": 22, "cordon": 11, "pair_partition": 3}
NUISANCES |= {"role": 8}


class Chaos:
    def __init__(self, fleet, network, seed, scale, tokens):
        self.fleet, self.network, self.seed = fleet, network, seed
        for name in (*PREFILLS, *DECODES):
            flags = f"{FLAGS} --kv-tokens {tokens} --trusted-network"
            tiers = f"--kv-disk-dir {fleet.folder}/kv --kv-host-gib {HOST_GIB * scale}"
            self.add_worker(name, flags, f"{tiers} --kv-disk-gib {DISK_GIB * scale}")
        self.gateways = [fleet.add_gateway(name) for name in ("gateway0", "gateway1")]
        fleet.client = self.gateways[0]
        self.faults, self.streams, self.done = Counter(), 0, threading.Event()
        self.struck_hosts = Counter()
        self._outages, self._began_after = 0, [0] * CLIENTS  # Each client's open request.
        self._struck, self._lock = set(), threading.Lock()

        rng = random.Random(seed)
        self.expected = []
        for index in range(24):
            prompt, length = rng.choices(range(256), k=rng.randint(1, 200)), rng.randint(2, 100)
            if index % 2:  # The next turn of the last chat, or a part of it.
                earlier, _, answers = self.expected[-1]
                answer = [token for tokens, *_ in answers[0] for token in tokens]
                prompt = [*earlier, *answer, *prompt][: rng.randint(50, 250)]
            options = {"max_tokens": length, "min_tokens": rng.randint(0, length), "seed": index}
            options |= {"n": rng.choice([1, 1, 2]), "temperature": rng.choice([0, 1, 1])}
            cold = calm(fleet.client, prompt, **options, cache_salt=str(index))
            self.expected.append((prompt, options, cold))

    def add_worker(self, name, flags, tiers):
        self.fleet.start_with("real_timing", name)
        host, namespace = self.network.add_host(name)
        self.fleet.add_worker(
            name, f"{flags} {tiers}", host, 7000, namespace=namespace, env=OVER_TCP
        )

    def run(self, count):
        with ThreadPoolExecutor(CLIENTS + 2) as pool:
            loads = [pool.submit(self._load, index) for index in range(CLIENTS)]
            strikes = [pool.submit(self._strike, table, count) for table in (OUTAGES, NUISANCES)]
            for load in loads:
                load.add_done_callback(lambda _: self.done.set())  # Only a failure ends one early.
            wait(strikes, return_when=FIRST_EXCEPTION)
            self.done.set()
        for task in loads + strikes:
            task.result()
        self.fleet.client.wait_until_idle()
        assert {worker["state"] for worker in self.fleet.client.workers()} == {"ready"}

    def _load(self, index):
        rng = random.Random(self.seed + index)
        while not self.done.is_set():
            prompt, options, expected = rng.choice(self.expected)
            self._began_after[index] = self._outages
            assert calm(self.gateways[index % 2], prompt, **options) == expected
            with self._lock:
                self.streams += 1

    def _strike(self, table, count):
        rng = random.Random(f"{self.seed} {list(table)}")
        untried = list(table)  # Even a short run has each kind once.
        while not self.done.is_set() and (untried or self.faults.total() < count):
            fault = untried.pop() if untried else rng.choices(list(table), list(table.values()))[0]
            getattr(self, fault)(rng)
            self.faults[fault] += 1
            if self.faults.total() % 50 == 0:
                print(f"{self.faults.total()} faults, {self.streams} streams", flush=True)
            if table is OUTAGES:
                self._outages += 1
                wait_until(
                    lambda: min(self._began_after) >= self._outages - 1 or self.done.is_set()
                )
            served = self.streams
            wait_until(lambda served=served: self.streams > served or self.done.is_set())

    @contextlib.contextmanager
    def _victim(self, rng, names=PREFILLS + DECODES, *, leads=False):
        """A host of a worker that the other fault is not using, and if `leads`, its first.

        Both gateways have the worker back afterwards.
        """
        with self._lock:
            name = rng.choice([name for name in names if name not in self._struck])
            self._struck.add(name)
        hosts = self.fleet.hosts_of(name)
        victim = self.fleet[name] if leads or not hosts[1:] else rng.choice(hosts)
        self.struck_hosts[victim.name == name] += 1
        yield victim
        pid = self.fleet[name].process.pid
        for gateway in self.gateways:
            wait_until(
                lambda g=gateway: (pid, "ready") in {(w["pid"], w["state"]) for w in g.workers()}
            )
        self._struck.remove(name)

    def kill(self, rng):
        with self._victim(rng) as worker:
            worker.signal(signal.SIGKILL)
            self.restart(worker)

    def drain(self, rng):
        with self._victim(rng) as worker:
            worker.signal(signal.SIGTERM)
            assert not any(self.fleet.wait_for_end(worker.worker))
            self.restart(worker)

    def restart(self, host):
        self.fleet.restart(host.worker)

    def cordon(self, rng):
        with self._victim(rng, leads=True) as worker:
            for command in ("cordon", "uncordon"):
                address = self.fleet.addresses[worker.name]
                subprocess.run([*KVRELAY, command, address], check=True, capture_output=True)

    def role(self, rng):
        """There and back, since the other faults know a worker's role by its name."""
        with self._victim(rng, leads=True) as worker:
            command = [*KVRELAY, "role", "--url", self.fleet.client.url, "--force", worker.name]
            for role in ("decode", "prefill")[:: 1 if worker.name in PREFILLS else -1]:
                subprocess.run([*command, role], check=True, capture_output=True)
                wait_until(lambda role=role: self.fleet.status(worker.name)["role"] == role)
                self.fleet.wait_for(worker.name, "ready")

    def freeze(self, rng, seconds=None):
        with self._victim(rng) as worker:
            worker.signal(signal.SIGSTOP)
            time.sleep(seconds or rng.uniform(4, 6))  # Around the keepalive and lease timeouts.
            worker.signal(signal.SIGCONT)

    def hiccup(self, rng):
        Chaos.freeze(self, rng, rng.uniform(0.05, 0.6))

    def engine_freeze(self, rng, switch="frozen", state="stalled"):
        with self._victim(rng, leads=True) as worker:
            worker.switch(switch).touch()
            self.fleet.wait_for(worker.name, state)
            worker.switch(switch).unlink()

    def bad_logits(self, rng):
        Chaos.engine_freeze(self, rng, "nan", "down")

    def partition(self, rng):
        with self._victim(rng) as worker:
            self.network.unplug(worker.name, True)
            time.sleep(rng.uniform(3, 6))
            self.network.unplug(worker.name, False)

    def pair_partition(self, rng):
        with self._victim(rng, PREFILLS) as prefill, self._victim(rng, DECODES) as decode:
            self.network.separate((prefill.name, decode.name), True)
            time.sleep(rng.uniform(3, 7))
            self.network.separate((prefill.name, decode.name), False)

    def damage(self, rng):
        with self._victim(rng, DECODES) as worker:
            self._once(worker, "damage_once")

    def late(self, rng):
        """A read waits until its lease has lapsed, and the load has had the blocks."""
        with self._victim(rng, DECODES) as worker:
            self._once(worker, "late")
            for name in PREFILLS:
                self.fleet[name].switch("lapse").touch()
            time.sleep(0.7)
            self._once(worker, "arrive")

    def _once(self, worker, fault):
        worker.switch(fault).touch()
        wait_until(lambda: not worker.switch(fault).exists() or self.done.is_set())

    def pauses(self, number, repeats):
        """A lone stream's longest gap when its decode worker gets this signal, and its TTFT."""
        measured = []
        for _ in range(repeats):
            struck = []

            def strike(struck=struck):
                struck.append(self.fleet.busy("decode"))
                struck[0].signal(number)

            measured.append(
                longest_pause(self.fleet.client, strike, max_tokens=150, min_tokens=150)
            )
            struck[0].process.kill()
            self.fleet.restart(struck[0].name)
        ttfts, gaps = zip(*measured, strict=True)
        return (
            f"median {statistics.median(gaps):.2f} s, worst {max(gaps):.2f} s, "
            f"of which the re-prefill is about {statistics.median(ttfts):.2f} s"
        )


class TwoHostChaos(Chaos):
    """Each worker has two hosts. An outage of either must end both, and each must say why."""

    def add_worker(self, name, flags, tiers):
        self.fleet.start_with("real_timing", name, f"{name}.1")
        hosts = map(self.network.add_host, (name, f"{name}.1"))
        placed = [(host, {"namespace": namespace, "env": OVER_TCP}) for host, namespace in hosts]
        flags += f" {LAYOUTS[name]} --stall-seconds 6"
        self.fleet.add_hosts(name, 2, flags, placed, {0: tiers})

    def restart(self, host):
        hosts = self.fleet.hosts_of(host.worker)
        for each, code in zip(hosts, self.fleet.wait_for_end(host.worker), strict=True):
            assert code in (0, -signal.SIGKILL) or "so this worker ends" in each.output()[-300:]
        super().restart(host)

    def freeze(self, rng):
        with self._victim(rng) as host:
            host.signal(signal.SIGSTOP)
            self._other_ends(host)
            host.signal(signal.SIGCONT)
            self.restart(host)

    def engine_freeze(self, rng):
        with self._victim(rng) as host:
            host.switch("frozen_rank").touch()
            wait_until(lambda: host.process.exitcode or self.done.is_set())
            host.switch("frozen_rank").unlink()
            if host.process.exitcode:
                self.restart(host)

    def partition(self, rng):
        with self._victim(rng) as host:
            self.network.unplug(host.name, True)
            self._other_ends(host)
            assert host.exit_code() == 1
            self.network.unplug(host.name, False)
            self.restart(host)

    def _other_ends(self, host):
        [other] = [each for each in self.fleet.hosts_of(host.worker) if each is not host]
        assert other.exit_code() == 1


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--faults", type=int, default=1000)
    parser.add_argument("--pauses", type=int, default=7, help="how often to time each pause")
    parser.add_argument("--seed", type=int, default=random.randrange(10**6))
    parser.add_argument("--model", choices=MODELS, action="append", help="by default, each in turn")
    arguments = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This needs Linux, iproute2, and leave to make network namespaces.")
    enter_own_network("tests.chaos.faults")
    preload_program("tests.support.models")

    print(f"seed {arguments.seed}", flush=True)
    network = Network()
    for name in (names := arguments.model or MODELS):
        print(f"the model: {name}", flush=True)
        # Workers of one host divide their count among the models.
        count = arguments.faults // (1 if name == "hosts" else len(set(names) - {"hosts"}))
        strike(TwoHostChaos if name == "hosts" else Chaos, *MODELS[name], network, arguments, count)


def strike(kind, new_model, scale, tokens, network, arguments, faults):
    with tempfile.TemporaryDirectory() as folder:
        model = models.save(new_model().bfloat16(), Path(folder))
        with Fleet(model) as fleet:
            chaos = kind(fleet, network, arguments.seed, scale, tokens)
            for name, number in (("kill", signal.SIGKILL), ("freeze", signal.SIGSTOP)):
                if arguments.pauses:
                    print(
                        f"pause after a {name}: {chaos.pauses(number, arguments.pauses)}",
                        flush=True,
                    )
            chaos.run(faults)
            workers = fleet.client.workers()
            loaded = sum(tier["blocks_loaded"] for worker in workers for tier in worker["tiers"])
            assert loaded, "the lower tiers were not used"
            resumes = sum(fleet[f"gateway{index}"].output().count("resuming:") for index in (0, 1))
    print(f"{chaos.faults.total()} faults: {dict(chaos.faults)}")
    if followers := chaos.struck_hosts[False]:
        print(f"{followers} of {chaos.struck_hosts.total()} struck a rank that is not the first")
    print(f"{chaos.streams} streams equal the calm run's, after {resumes} failed attempts")
    print("no block is held")


if __name__ == "__main__":
    main()
