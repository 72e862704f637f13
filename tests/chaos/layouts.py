"""Workers of several hosts, each in a network namespace, against the bits of one rank.

Each pair of layouts serves a chat with caching and speculation on. The next pair finds its prompt
in the disk cache that this one has left.
"""

import argparse
import signal
import sys
import tempfile
from pathlib import Path

from tests.chaos.network import OVER_TCP, Network, can_make_namespaces, enter_own_network
from tests.support import models
from tests.support.architectures import CASES
from tests.support.engines import prompt_of
from tests.support.fleet import Fleet, preload_program
from tests.support.mtp import Mtp
from tests.support.streams import calm, cold, in_background

PROMPT = prompt_of(200)
# So that some drafts are right.
OPTIONS = {"logit_bias": dict.fromkeys(("97", "98", "99"), 12), "max_tokens": 40, "min_tokens": 40}
HYBRID = CASES["qwen3.5-moe"].settings | {"num_experts_per_tok": 3}
MODELS = {
    "dense": (lambda: models.random_model(num_hidden_layers=3), "ngram"),
    "hybrid": (lambda: models.random_model("qwen3_5_moe_text", **HYBRID), "mtp"),
    "latent": (CASES["deepseek-v3"].model, "mtp"),
}
TENSOR, STAGES, EXPERTS = "--tensor-parallel", "--pipeline-parallel", "--expert-parallel"
PAIRS = {  # The hosts and flags of prefill, and of decode.
    "stages": ((2, f"{STAGES} 2 --chunk-tokens 24"), (3, f"{TENSOR} 3 --block-size 7")),
    "experts": ((2, f"{TENSOR} 2"), (3, f"{EXPERTS} 3")),
    "grpc": ((2, f"{EXPERTS} 2 --transport grpc"), (2, f"{STAGES} 2 --transport grpc")),
    "all": (
        (4, f"{STAGES} 2 {TENSOR} 2 {EXPERTS} 2 --chunk-tokens 40"),
        (4, f"{STAGES} 2 {TENSOR} 4 {EXPERTS} 2 --block-size 12"),
    ),
}


def ask(client, prompt):
    """The answer, and how many prompt tokens it took to compute."""
    before = client.total("prompt_tokens_computed")
    return calm(client, prompt, **OPTIONS), client.total("prompt_tokens_computed") - before


def crowd(client):
    streams = [in_background(cold, client, prompt_of(30 + 20 * n, n), **OPTIONS) for n in range(5)]
    return [each.result() for each in streams]


def check(folder, speculate, pairs, network):
    with Fleet(folder / "model") as fleet:
        bare = fleet.start(prefill=0, decode_flags="--no-prefix-cache")
        first, of_crowd = ask(bare, PROMPT)[0], crowd(bare)
        turn = [*PROMPT, *(token for tokens, *_ in first[0] for token in tokens), *[1] * 10]
        second, fingerprint = ask(bare, turn)[0], bare.workers()[0]["fingerprint"]
    for order, name in enumerate(pairs):
        with Fleet(folder / "model") as fleet:
            fleet.start_with("always_drafts", "decode0")
            for role, (nodes, flags) in zip(("prefill", "decode"), PAIRS[name], strict=True):
                hosts = (network.add_host(f"{role}{node}") for node in range(nodes))
                placed = [(host, {"namespace": ns, "env": OVER_TCP}) for host, ns in hosts]
                disk = {0: f"--kv-disk-dir {folder}/kv"} if role == "prefill" else {}
                flags += f" --trusted-network --speculate {speculate}"
                fleet.add_hosts(f"{role}0", nodes, flags, placed, disk)
            client = fleet.client = fleet.add_gateway()
            assert all(worker["fingerprint"] == fingerprint for worker in client.workers())
            answer, computed = ask(client, PROMPT)
            assert answer == first
            assert computed <= 64 if order else computed == len(PROMPT), "from another's disk"
            answer, computed = ask(client, turn)
            assert answer == second
            assert computed <= 64 + 10, "from the pools"
            assert crowd(client) == of_crowd
            assert client.prompt_tokens("decode") == 0
            assert fleet.status("decode0")["acceptance"]["accepted"][0]
            client.wait_until_idle()
            fleet["prefill0.1"].signal(signal.SIGTERM)
            assert not any(fleet.wait_for_end("prefill0"))
        print(f"  {name}: the bits of one rank", flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", choices=MODELS, action="append", help="by default, each in turn")
    parser.add_argument("--pair", choices=PAIRS, action="append", help="by default, each in turn")
    arguments = parser.parse_args()
    if not can_make_namespaces():
        sys.exit("This needs Linux, iproute2, and leave to make network namespaces.")
    enter_own_network("tests.chaos.layouts")
    preload_program("tests.support.mtp", "tests.support.engines")
    network = Network()
    for name in arguments.model or MODELS:
        print(f"the model: {name}", flush=True)
        new_model, speculate = MODELS[name]
        with tempfile.TemporaryDirectory() as scratch:
            (model := Path(scratch, "model")).mkdir()
            if speculate == "mtp":
                (mtp := Mtp(new_model())).model.bfloat16()
                mtp.save(model)
            else:
                models.save(new_model().bfloat16(), model)
            check(Path(scratch), speculate, arguments.pair or PAIRS, network)
    print("every layout has the bits of one rank")


if __name__ == "__main__":
    main()
