"""Workers on one host borrow each other's idle cores."""

import copy
import os
import struct
import subprocess
import sys
import threading
from functools import partial
from pathlib import Path

import pytest
import torch

from kvrelay_kernels import ops
from kvrelay_kernels.backends import available_backends, open_kernels
from kvrelay_kernels.cores import TABLE_BYTES, Cores, CoreSlot
from kvrelay_kernels.matrix import Unpacked
from tests.kernels.test_ops import batch_of
from tests.support.cluster import wait_until


class Worker:
    def __init__(self, slot, number, own, most):
        slot = copy.copy(slot)  # A process has one slot, and these workers share a process.
        slot.number = number
        self.kernels = open_kernels(available_backends()[0], Cores(own, most, slot))
        torch.manual_seed(0)
        x, weights, self.out = torch.randn(8, 64), torch.randn(2048, 64), torch.zeros(8, 2048)
        matmul = ops.Matmul(
            batch_of(8), x, self.kernels.pack(Unpacked(weights)), self.out, accumulate=True
        )
        self._step = self.kernels.record([matmul] * 20)

    def step(self):
        """Returns how many threads it had at the end."""
        self.out.zero_()
        self._step()
        return self.kernels.threads()


@pytest.fixture
def table(tmp_path):
    return tmp_path / "cores"


def mark_busy(table, threads_by_slot):
    """As workers in the middle of steps that never end."""
    with open(table, "r+b") as file:
        file.write(struct.pack("II", 0, max(threads_by_slot) + 1))
        for number, threads in threads_by_slot.items():
            file.seek(64 * (number + 1))
            file.write(struct.pack("qH", 2**62, threads))


def test_cores_are_borrowed_while_a_neighbour_is_idle_and_no_bit_changes(table):
    slot = CoreSlot(table)
    worker, neighbour = Worker(slot, 0, own=1, most=4), Worker(slot, 1, own=3, most=4)
    assert worker.step() == 4
    expected = worker.out.clone()

    def has(threads):
        found = worker.step()
        assert torch.equal(worker.out, expected)
        return found == threads

    def come_and_go():
        """It changes in the middle of the worker's steps, and then waits until that is seen."""
        while not done.wait(0.001):
            if wanted == 1:
                neighbour.step()
            else:
                neighbour.kernels.release_cores()

    wait_until(lambda: neighbour.step() and has(1))  # Its claim lapses if this thread is held up.
    neighbour.kernels.release_cores()
    assert has(4)

    wanted, done, thread = 4, threading.Event(), threading.Thread(target=come_and_go)
    thread.start()
    try:
        for wanted in (1, 4) * 10:
            wait_until(partial(has, wanted))
    finally:
        done.set()
        thread.join()


def test_the_claim_of_a_worker_that_froze_lapses(table):
    slot = CoreSlot(table)
    worker, frozen = Worker(slot, 0, own=1, most=2), Worker(slot, 1, own=1, most=2)
    wait_until(lambda: frozen.step() and worker.step() == 1)
    wait_until(lambda: worker.step() == 2)


@pytest.mark.parametrize(
    ("busy", "threads"),
    [({4: 2}, 5), ({0: 2}, 4), ({0: 2, 4: 2}, 3), ({0: 2, 1: 2, 4: 2}, 2), ({0: 60000}, 2)],
)
def test_busy_workers_divide_the_idle_cores(table, busy, threads):
    worker = Worker(CoreSlot(table), 2, own=2, most=9)
    mark_busy(table, {2: 2} | busy)
    assert worker.step() == threads


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_helper_never_runs_on_a_busy_neighbours_core(table):
    others = set(os.listdir("/proc/self/task"))
    worker = Worker(CoreSlot(table), 0, own=1, most=2)
    helper = Path("/proc/self/task", min(set(os.listdir("/proc/self/task")) - others, key=int))
    assert worker.step() == 2
    mark_busy(table, {1: 1})
    wait_until(lambda: worker.step() == 1 and "(sleeping)" in (helper / "status").read_text())
    time_on_a_core = (helper / "schedstat").read_text()
    for _ in range(50):
        worker.step()
    assert (helper / "schedstat").read_text() == time_on_a_core


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
def test_a_core_is_given_back_and_borrowed_again_in_the_middle_of_an_op(table):
    slot, others = CoreSlot(table), set(os.listdir("/proc/self/task"))
    kernels = open_kernels("portable", Cores(1, 2, slot))
    helper = Path("/proc/self/task", min(set(os.listdir("/proc/self/task")) - others, key=int))
    neighbour, rows = Worker(slot, 1, own=1, most=2), 96 * 8
    weights = kernels.pack(Unpacked(torch.ones(4096, 256)))

    def is_seen():
        """A busy machine may hold this thread up until the op is over."""
        op = ops.Matmul(batch_of(rows), torch.ones(rows, 256), weights, torch.zeros(rows, 4096))
        running = threading.Thread(target=kernels.record([op]))
        running.start()
        wait_until(lambda: op.out[-96 * 4 :].any())  # The helper starts halfway down.
        neighbour.step()
        wait_until(lambda: "(sleeping)" in (helper / "status").read_text())
        given_back = (op.out == 0).float().mean() > 0.1
        neighbour.kernels.release_cores()
        wait_until(lambda: kernels.threads() == 2 or not running.is_alive())
        borrowed = kernels.threads() == 2
        running.join()
        assert (op.out == 256).all()
        return given_back and borrowed

    wait_until(is_seen)


def test_a_slot_is_free_again_once_its_process_is_killed(table):
    code = f"from {CoreSlot.__module__} import CoreSlot\n"
    code += f"print((s := CoreSlot({str(table)!r})).number); input()"
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-uc", code], **pipes) as first:
        assert first.stdout.readline() == b"0\n"
        assert CoreSlot(table).number == 1
        first.kill()
    assert CoreSlot(table).number == 0
    assert table.stat().st_size == TABLE_BYTES
