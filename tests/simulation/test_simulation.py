import logging
from collections import Counter
from itertools import product

import pytest

from kvrelay.engine.scheduler import Scheduler
from kvrelay.kv.leases import Leases
from kvrelay.worker.names import ROLES
from kvrelay.worker.upkeep import Upkeep
from kvrelay_decode.role import DecodeRole
from kvrelay_gateway.cache_index import CacheIndex
from kvrelay_gateway.lifecycle import NEXT, Lifecycle, Phase
from tests.simulation.world import simulate

SEEDS = range(3000)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_schedules_hold_every_invariant_and_make_every_move_of_the_life_cycle(monkeypatch):
    made, move = set(), Lifecycle._move
    monkeypatch.setattr(Lifecycle, "_move", lambda s, m: (made.add((s.phase, m)), move(s, m)))
    endings = simulate(SEEDS, reuses := Counter())
    assert min(reuses[way] for way in ("load", "pull back", "pull the rest", "draft")) > 20, reuses
    assert made == set(NEXT)
    stages = "unnoticed", "finishing", "unannounced", "done"
    assert [met for met in product(ROLES, stages, Phase) if not reuses[met]] == []
    assert endings["FINISHED"] > 0.8 * endings.total()


def confirm_a_lapsed_lease(self, lease, *, delivered=False, end=Leases.end):
    return end(self, lease, delivered=delivered) or delivered


def release_in_mid_step(self, blocks):
    self.pool.release(blocks)


def forget_the_prefill_leg(self):
    if self._decode:
        self._decode.cancel()
    self._decode = self._transfer_failure = None


def trust_a_transfer_at_once(self, request, owed, place=Scheduler._place):
    if placed := place(self, request, owed):
        self.pool.cache(request.prompt_blocks, request.keys)
    return placed


def never_report_a_failed_transfer(self, attempt, reason, detail="", end=DecodeRole.end):
    if "lease" not in detail:
        end(self, attempt, reason, detail)


@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (Leases, "end", confirm_a_lapsed_lease),
        (Scheduler, "_release", release_in_mid_step),
        (Scheduler, "_place", trust_a_transfer_at_once),
        (Scheduler, "proceed", lambda self, job: None),
        (CacheIndex, "remove", lambda self, worker, landmarks: None),
        (Scheduler, "release", lambda self, blocks: None),
        (Lifecycle, "_cancel_legs", forget_the_prefill_leg),
        (Upkeep, "hand_over", lambda self: None),
        (DecodeRole, "end", never_report_a_failed_transfer),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError, match=r"^seed \d+: ") as found:
        simulate(SEEDS)
    print(found.value)
