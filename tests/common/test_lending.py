import copy
from types import SimpleNamespace

import pytest

from kvrelay.engine.lending import CoreLending
from kvrelay_kernels.cores import Cores, CoreSlot


@pytest.fixture
def worker(tmp_path):
    slot = CoreSlot(tmp_path / "cores")

    def make(number, most=2, threads=1):
        own_slot = copy.copy(slot)
        own_slot.number = number
        kernels = SimpleNamespace(threads=lambda: threads, release_cores=lambda: None)
        return CoreLending(kernels, Cores(1, most, own_slot), pace_seconds=40)

    return make


def test_a_gap_is_stretched_to_the_pace_and_at_most_to_double(worker):
    prefill, decode = worker(0), worker(1)
    prefill.before_step(has_prompt=True)
    assert [decode.pause_after(step) for step in (5, 25, 40, 90)] == [5, 15, 0, 0]
    prefill.rest()
    assert decode.pause_after(5) == 0


def test_time_goes_only_from_streams_to_a_live_prompt_between_workers_that_borrow(worker):
    first, second = worker(0), worker(1)
    first.before_step(has_prompt=False)
    assert second.pause_after(5) == 0
    worker(0, most=1).before_step(has_prompt=True)
    assert second.pause_after(5) == 0

    first.before_step(has_prompt=True)
    assert worker(1, most=1).pause_after(5) == 0
    assert worker(1, threads=2).pause_after(5) == 0
    second.before_step(has_prompt=True)
    assert second.pause_after(5) == 0
