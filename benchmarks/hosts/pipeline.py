"""The TTFT of a long prompt on two stages with one core each, beside one core alone.

The stages are in two network namespaces, joined by a link that delays each packet. Linux only.
"""

import argparse
import collections
import contextlib
import fcntl
import os
import random
import select
import statistics
import struct
import subprocess
import threading
import time

from tests.chaos.network import OVER_TCP, enter_own_network, new_namespace, run_inside
from tests.support.cluster import KVRELAY, Client, Process, free_ports, wait_until

HERE, THERE = "10.78.0.1", "10.78.0.2"
TUNSETIFF, IFF_TUN, IFF_NO_PI = 0x400454CA, 0x1, 0x1000
MTU = 65000  # Few packets, so that carrying them takes little of the two cores.


def delayed_link(namespace, seconds):
    """Not every kernel has netem, so a thread carries the packets between two TUN devices."""
    ends = []
    for address, inside in ((THERE, namespace), (HERE, None)):
        ends.append(os.open("/dev/net/tun", os.O_RDWR))
        fcntl.ioctl(ends[-1], TUNSETIFF, struct.pack("16sH", b"eth0", IFF_TUN | IFF_NO_PI))
        if inside:
            run_inside(f"ip link set eth0 netns {inside}")
        run_inside("ip link set lo up", f"ip addr add {address}/24 dev eth0", inside=inside)
        run_inside(f"ip link set eth0 mtu {MTU} up", inside=inside)

    def carry():
        under_way = collections.deque()
        while True:
            wait = max(under_way[0][0] - time.monotonic(), 0) if under_way else None
            for end in select.select(ends, [], [], wait)[0]:
                under_way.append((time.monotonic() + seconds, sum(ends) - end, os.read(end, MTU)))
            while under_way and under_way[0][0] <= time.monotonic():
                os.write(*under_way.popleft()[1:])

    threading.Thread(target=carry, daemon=True).start()


@contextlib.contextmanager
def cluster(model, namespace, stages):
    """The gateway and the decode worker use the same two cores."""
    prefill, decode, meeting, http, grpc = free_ports(5)
    shared = ["--model", model, "--host", "0.0.0.0", "--trusted-network"]
    worker = [*shared, "--threads", 1, "--kv-tokens", 8192]
    cores = sorted(os.sched_getaffinity(0))
    with contextlib.ExitStack() as started:
        for node in range(stages):
            prefix = ["nsenter", f"--net={namespace}"] * node + ["taskset", "-c", str(cores[node])]
            own = f"--pipeline-parallel 2 --nnodes 2 --node-rank {node}"
            own = f"{own} --dist-address {HERE}:{meeting}".split() * (stages - 1)
            arguments = "prefill", *worker, "--port", prefill, *own
            started.enter_context(Process(*arguments, env=OVER_TCP, prefix=prefix))
        started.enter_context(Process("decode", *worker, "--port", decode, env=OVER_TCP))
        workers = f"--workers {HERE}:{prefill},{HERE}:{decode} --min-workers 2"
        ports = f"--http-port {http} --grpc-port {grpc}"
        started.enter_context(Process("gateway", *shared, *workers.split(), *ports.split()))
        wait_until((client := Client(http, grpc)).is_ready, 300)
        yield client


def seconds_for(client, tokens, seed):
    prompt, began = random.Random(seed).choices(range(1000), k=tokens), time.monotonic()
    answer = client.choice(prompt, max_tokens=2, min_tokens=2, logprobs=0)
    assert client.prompt_tokens("decode") == 0
    return time.monotonic() - began, answer


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", help="a folder, since the namespaces reach no hub")
    parser.add_argument("--tokens", type=int, default=4096)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--delay-ms", type=float, default=1, help="in each direction")
    arguments = parser.parse_args()
    enter_own_network("benchmarks.hosts.pipeline")
    holder, namespace = new_namespace()
    delayed_link(namespace, arguments.delay_ms / 1000)
    with (
        cluster(arguments.model, namespace, 1) as one,
        cluster(arguments.model, namespace, 2) as two,
    ):
        subprocess.run([*KVRELAY, "doctor", "--cluster-only", "--url", two.url], check=False)
        ratios = []
        for seed in range(arguments.rounds):
            (alone, a), (staged, b) = (seconds_for(c, arguments.tokens, seed) for c in (one, two))
            assert a == b
            ratios.append(alone / staged)
            print(
                f"one core {alone:.1f} s, two stages {staged:.1f} s: {ratios[-1]:.2f}x", flush=True
            )
    holder.kill()
    print(f"median {statistics.median(ratios):.2f}x, with the same tokens and logprobs")


if __name__ == "__main__":
    main()
