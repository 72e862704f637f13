"""Each worker keeps to its own NUMA nodes, on a host that the test describes."""

import json
import os
import subprocess
import sys

import pytest

from kvrelay.runtime import numa

pytestmark = pytest.mark.skipif(sys.platform != "linux", reason="only Linux is asked for its nodes")

WORKER = """
import json, os, pathlib, sys, threading
from kvrelay.engine.settings import EngineSettings
from kvrelay.engine.sizing import share_cores
from kvrelay.runtime import numa
numa.NODES = pathlib.Path(sys.argv[1])
earlier = threading.Thread(target=threading.Event().wait, daemon=True)
earlier.start()
cores = share_cores(EngineSettings(**json.loads(sys.argv[2])), 8)
cores.slot.ask_for_time(cores.slot.domain == 0)
allowed = sorted(os.sched_getaffinity(earlier.native_id))
print(json.dumps([allowed, cores.own, cores.most, cores.slot.anyone_asking()]), flush=True)
sys.stdin.read()
"""


def describe(folder, nodes):
    for number, cores in enumerate(nodes):
        (folder / f"node{number}").mkdir(parents=True)
        (folder / f"node{number}/cpulist").touch()
        for core in cores:
            (folder / f"node{number}/cpu{core}").touch()
    return folder


def test_domains_are_whole_nodes_of_the_cores_that_are_allowed(tmp_path, monkeypatch):
    monkeypatch.setattr(numa, "NODES", describe(tmp_path, [[n, n + 12] for n in range(12)] + [[]]))
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: {1, 2, 3, 10, 13})
    assert numa.domains(1) == [[1, 13, 2, 3, 10]]
    assert numa.domains(2) == [[1, 13, 2], [3, 10]]
    assert numa.domains(9) == [[1, 13], [2], [3], [10]]


@pytest.mark.parametrize("fixed", [False, True])
def test_workers_take_the_nodes_in_turn_and_borrow_only_within_their_own(tmp_path, fixed):
    everywhere = sorted(os.sched_getaffinity(0))
    if len(everywhere) < 2:
        pytest.skip("it needs two cores")
    first, second = nodes = everywhere[:1], everywhere[1:2]
    flags = {"workers_on_host": 3, "cores_file": str(tmp_path / "cores")} | {
        "threads": fixed or None
    }
    command = [sys.executable, "-c", WORKER, describe(tmp_path, nodes), json.dumps(flags)]
    workers, found = [], []
    for _ in range(3):
        workers.append(subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE))
        found.append(json.loads(workers[-1].stdout.readline()))
    for worker in workers:
        worker.communicate()
    moved = [[first, 2, 4, True], [second, 4, 4, False], [first, 2, 4, True]]
    assert found == ([[everywhere, 1, 1, True]] * 3 if fixed else moved)
