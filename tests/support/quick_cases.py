"""With `@pytest.mark.quick_cases(3)`, `make test` runs only three of a test's cases."""

import zlib
from collections import defaultdict

import pytest

# Ranks are not forked as services are, so each takes seconds to start.
_SHARDED = "--tensor-parallel 2", "--pipeline-parallel 2"
each_layout = pytest.mark.parametrize(
    "layout", ["", *(pytest.param(flags, marks=pytest.mark.thorough) for flags in _SHARDED)]
)


def mark_cases_beyond_the_quick(items):
    tests = defaultdict(dict)
    for item in items:
        mark = item.get_closest_marker("quick_cases")
        if mark and not item.get_closest_marker("thorough"):
            tests[item.parent, item.originalname, *mark.args][item.callspec.id] = item
    for (*_, count), cases in tests.items():
        for name in cases.keys() - least_alike(cases, count):
            cases[name].add_marker(pytest.mark.thorough)


def least_alike(names, count):
    """Takes, one at a time, the case whose name has the most words that none before it had."""
    left = sorted(names, key=lambda name: zlib.crc32(name.encode()))
    chosen, seen = set(), set()
    while left and len(chosen) < count:
        left.remove(name := max(left, key=lambda name: len(set(name.split("-")) - seen)))
        chosen.add(name)
        seen.update(name.split("-"))
    return chosen
