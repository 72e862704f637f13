"""Every feature at once: python -m tests.chaos.everything [--draws N] [--seed FIRST].

Each seed gives a family, dtypes, a layout, caches and speculation. On that deployment are drawn
several requests, each with an adapter, media, a grammar and a fault. Every answer must have the
bits that one plain worker gives it, or else the deployment must be refused as it starts.
"""

import argparse
import itertools
import re
import signal
import tempfile
from collections import Counter
from pathlib import Path

import torch

from tests.chaos.draws import ADAPTERS, Draw
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet, preload_program
from tests.support.streams import in_background

# The manual lists what cannot work together, each with some words of its error.
_MANUAL = (Path(__file__).parents[2] / "docs/models.md").read_text()
_LISTED = _MANUAL.partition("## Features that cannot be combined")[2].partition("\n## ")[0]
REFUSALS = [re.escape(each) for each in re.findall(r"`([^`]+)` \|$", _LISTED, re.M)]
REQUESTS_A_DEPLOYMENT = 16


class RefusedError(Exception):
    pass


def check(seed, requests=REQUESTS_A_DEPLOYMENT):
    """Returns how often each choice was drawn, and each feature took effect."""
    draw = Draw(seed)
    asked = [draw.request() for _ in range(requests)]
    print(f"Seed {seed}: {draw}", flush=True)
    with tempfile.TemporaryDirectory() as scratch:
        draw.save(folder := Path(scratch))
        try:
            with Fleet(folder / "model") as plain, Fleet(folder / "model") as drawn:
                plain.add_worker("decode0", _flags(draw, "--no-prefix-cache", folder))
                _add_workers(drawn, draw, folder)
                _add_gateways([plain, drawn], folder)
                expected = [_answer(plain.client, each) for each in asked]
                seen = _serve(drawn, asked, expected)
        except RefusedError as error:
            print(f"  is refused: {error}")
            return Counter(refused=1)
    chosen = (each for request in asked for each in _choices(request))
    return seen + Counter(chosen) + Counter(deployments=1, draws=requests)


def _choices(request):
    yield from (f"grammar: {request.grammar}", f"fault: {request.fault}")
    yield from ["with an adapter"] * bool(request.adapter) + ["with media"] * bool(request.media)


def _flags(draw, own, folder):
    return f"{draw.numerics} {own} --weights-cache {folder}/packed".format(folder=folder)


def _add_workers(fleet, draw, folder):
    for worker in draw.workers:
        flags, env = _flags(draw, worker.flags, folder), {"KVRELAY_KERNELS": worker.backend}
        if worker.name.startswith("encode"):
            flags = f"{re.search('--weights-dtype [^ ]+', flags)[0]} {worker.flags}"
        fleet.start_with("always_drafts", worker.name)
        if worker.hosts > 1:
            hosts = [("127.0.0.1", {"env": env})] * worker.hosts
            fleet.add_hosts(worker.name, worker.hosts, flags, hosts)
        else:
            fleet.add_worker(worker.name, flags, env=env)


def _add_gateways(fleets, folder):
    modules = " ".join(f"{name}={folder / name}" for name in ADAPTERS)
    for fleet in fleets:
        fleet.client = fleet.add_gateway(flags=f"--lora-modules {modules}", wait=False)
    services = [each for fleet in fleets for each in fleet.services.values()]

    def ended():
        return [each for each in services if each.process.exitcode is not None]

    wait_until(lambda: ended() or all(fleet.client.is_ready() for fleet in fleets), 200)
    if failed := ended():
        output = "".join(each.output() for each in services)
        found = re.search(f".*({'|'.join(REFUSALS)}).*", output)
        assert found, f"{failed[0].name} ended: {failed[0].output()[-2000:]}"
        assert "Traceback" not in output, output
        raise RefusedError(found[0])


def _serve(fleet, asked, expected):
    client, seen = fleet.client, Counter()
    for number, request in enumerate(asked):
        if request.fault == "a crowd":
            crowd = range(max(number - 4, 0), number + 1)
            answers = {each: in_background(_answer, client, asked[each]) for each in crowd}
        else:
            answers = {number: _with_fault(fleet, request, seen)}
        for each, answer in answers.items():
            assert answer.result() == expected[each], f"request {each}: {asked[each]}"
        client.wait_until_idle()
    workers = client.workers()
    drafts = (sum(w["acceptance"]["accepted"]) for w in workers if w.get("acceptance"))
    seen["tokens cached"] += sum(worker["prompt_tokens_cached"] for worker in workers)
    seen["drafts accepted"] += sum(drafts)
    return seen


def _with_fault(fleet, request, seen):
    """Returns the future answer, once the fault has struck and the fleet is whole again."""

    def switches(fault, role):
        return [fleet[name].switch(fault) for name in fleet.addresses if name.startswith(role)]

    role, _, how = request.fault.partition(" ")
    on = {
        "decode killed": [fleet.client.hold],
        "decode drained": [fleet.client.hold],
        "prefill killed": switches("frozen", "prefill"),
        "encode killed": switches("tower_held", "encode"),
        "damaged transfer": switches("damage_once", "decode"),
        "lapsed lease": switches("lapse", "prefill"),
    }.get(request.fault, [])
    for switch in on:
        switch.touch()
    answer = in_background(_answer, fleet.client, request, holds := [])
    if how in ("killed", "drained"):

        def victims():
            begun = role != "decode" or len(holds) > 5
            return [w["id"] for w in fleet.client.workers(role) if w["running"] and begun]

        wait_until(lambda: answer.done() or victims())
        struck = victims()[:1]  # None, if a cache left that role nothing to do.
        for name in struck:
            fleet.hosts_of(name)[0].signal(signal.SIGKILL if how == "killed" else signal.SIGTERM)
            seen["workers struck"] += 1
    else:
        struck = []
        answer.result()
    for switch in on:
        switch.unlink(missing_ok=True)
    for name in struck:
        fleet.restart(name)
    return answer


def _answer(client, request, events=None):
    """All that its caller sees of each choice. `events` gets each event as it comes."""
    choices, events = {}, [] if events is None else events
    for event in client.events("/v1/chat/completions", request.body):
        assert "error" not in event, event
        events.append(event)
        for piece in event["choices"]:
            choices.setdefault(piece["index"], []).append(piece)
    assert all(len(pieces) > 30 for pieces in choices.values()), choices
    return choices


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--draws", type=int, default=2000, help="Requests in all.")
    parser.add_argument("--seed", type=int, default=0, help="That of the first deployment.")
    asked, seen = parser.parse_args(), Counter()
    torch.set_num_threads(1)
    preload_program("tests.chaos.draws")
    for seed in itertools.count(asked.seed):
        if seen["draws"] >= asked.draws:
            break
        seen += check(seed)
    print("Every answer had a plain worker's bits:", dict(sorted(seen.items())))


if __name__ == "__main__":
    main()
