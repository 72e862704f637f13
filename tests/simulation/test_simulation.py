import logging
from collections import Counter
from itertools import product

import pytest

from kvrelay.cache.leases import Leases
from kvrelay.cache.manager import CacheManager
from kvrelay.cache.prompt import PromptBlocks
from kvrelay.cache.states import States
from kvrelay.cache.table import BlockTable
from kvrelay.scheduler.scheduler import Scheduler
from kvrelay.worker.lifecycle import WorkerLifecycle
from kvrelay.worker.names import SWITCHING_ROLES
from kvrelay_decode.role import DecodeRole
from kvrelay_decode.state import Stream
from kvrelay_gateway.requests.lifecycle import Lifecycle
from kvrelay_gateway.requests.phases import NEXT, Phase
from kvrelay_gateway.routing.cache_index import CacheIndex
from tests.simulation.world import simulate

SEEDS = range(3000)


@pytest.fixture(autouse=True)
def quiet():
    logging.disable()
    yield
    logging.disable(logging.NOTSET)


def test_some_schedules_hold_every_invariant():
    assert (endings := simulate(SEEDS[:300]))["FINISHED"] > 0.8 * endings.total()


@pytest.mark.thorough
def test_schedules_hold_every_invariant_and_make_every_move_of_the_life_cycle(monkeypatch):
    made, move = set(), Lifecycle._move
    monkeypatch.setattr(Lifecycle, "_move", lambda s, m: (made.add((s.phase, m)), move(s, m)))
    endings = simulate(SEEDS, reuses := Counter())
    ways = "load", "pull back", "pull the rest", "draft", "lend a prefix", "hand on"
    assert min(reuses[way] for way in ways) > 20, {way: reuses[way] for way in ways}
    assert min(reuses["state", role] for role in SWITCHING_ROLES) > 20, reuses
    assert made == set(NEXT)
    stages = "unnoticed", "finishing", "unannounced", "done"
    assert [met for met in product(SWITCHING_ROLES, stages, Phase) if not reuses[met]] == []
    assert endings["FINISHED"] > 0.8 * endings.total()


def confirm_a_lapsed_lease(self, lease, *, delivered=False, end=Leases.end):
    return end(self, lease, delivered=delivered) or delivered


def release_in_mid_step(self, blocks):
    self.pool.release(blocks)


def forget_the_prefill_leg(self):
    if self._decode:
        self._decode.cancel()
    self._decode = self._transfer_failure = None


def trust_a_transfer_at_once(self, hit, spare, admit=PromptBlocks.admit):
    if admitted := admit(self, hit, spare):
        self.table.add_to_cache(0, self.keys)
    return admitted


def slide_too_far(self, position, slide=BlockTable.slide):
    slide(self, position + 1)


def draft_over_the_live_state(self, most):
    return most


def cache_a_snapshot_before_it_is_stored(self, position, pin=States.pin):
    if pinned := pin(self, position):
        self._add_to_cache(position)
    return pinned


def never_report_a_failed_transfer(self, attempt, reason, detail="", end=DecodeRole.end):
    if "lease" not in detail:
        end(self, attempt, reason, detail)


@pytest.mark.quick_cases(2)
@pytest.mark.parametrize(
    ("owner", "method", "bug"),
    [
        (Leases, "end", confirm_a_lapsed_lease),
        (CacheManager, "release", release_in_mid_step),
        (PromptBlocks, "admit", trust_a_transfer_at_once),
        (BlockTable, "slide", slide_too_far),
        (PromptBlocks, "note_transfer", lambda self, tokens: None),
        (Stream, "pin_draft_states", draft_over_the_live_state),
        (States, "pin", cache_a_snapshot_before_it_is_stored),
        (States, "release", lambda self, for_replay: None),
        (Scheduler, "proceed", lambda self, job: None),
        (CacheIndex, "remove", lambda self, worker, landmarks, weight: None),
        (BlockTable, "truncate", lambda self, count=0: None),
        (Lifecycle, "_cancel_attempts", forget_the_prefill_leg),
        (WorkerLifecycle, "hand_over", lambda self: None),
        (DecodeRole, "end", never_report_a_failed_transfer),
    ],
)
def test_a_planted_bug_is_found_and_its_seed_named(monkeypatch, owner, method, bug):
    monkeypatch.setattr(owner, method, bug)
    with pytest.raises(AssertionError, match=r"^seed \d+: ") as found:
        simulate(SEEDS)
    print(found.value)
