"""The cache that is bounded in bytes and in time, against a plain list of what it should hold."""

import weakref
from types import SimpleNamespace
from unittest import mock

from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.runtime import expiring
from kvrelay.runtime.expiring import ENTRY_BYTES, ExpiringCache

MOST, SECONDS = 4 * ENTRY_BYTES, 5
STEPS = st.tuples(
    st.sampled_from(["get", "get", "put", "put", "put", "evict", "wait"]),
    st.integers(0, 4),
    st.sampled_from([ENTRY_BYTES + 1, 2 * ENTRY_BYTES, MOST, MOST + 1]),
)


@settings(max_examples=300)
@given(st.lists(STEPS, min_size=10))
def test_it_holds_the_most_recently_used_that_fit_and_are_fresh(steps):
    now, held = 0, []  # Each has a key, a size and its last use. The oldest is first.
    cache = ExpiringCache(MOST, SECONDS, lambda size: size - ENTRY_BYTES)
    with mock.patch.object(expiring, "time", SimpleNamespace(monotonic=lambda: now)):
        for action, key, size in steps:
            others = [each for each in held if each[0] != key]
            if action == "get":
                found = next((each[1] for each in held if each[0] == key), None)
                assert cache.get(key) == found
                held = others + [(key, found, now)] * bool(found)
            elif action == "put":
                cache.put(key, size)
                held = others + [(key, size, now)] * (size <= MOST)
                while sum(each[1] for each in held) > MOST:
                    del held[0]
            elif action == "evict":
                assert cache.size == sum(each[1] for each in held)
                cache.evict_oldest()
                del held[:1]
            else:
                now += key
                held = [each for each in held if now - each[2] < SECONDS]
        assert cache.size == sum(each[1] for each in held)


def test_what_has_expired_is_freed_although_its_cache_is_not_used_again():
    cache, now = ExpiringCache(MOST, SECONDS, len), 0
    with mock.patch.object(expiring, "time", SimpleNamespace(monotonic=lambda: now)):
        cache.put("key", value := {"a prompt"})
        kept = weakref.ref(value)
        del value
        for now in (SECONDS - 1, SECONDS):
            expiring.drop_all_expired()
            assert (kept() is None) == (now == SECONDS)
