import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]
# Each runs in a process of its own, since the caps hold for a whole process.
WITH_FAULTS = """
from tests.fuzz import __main__ as fuzzer
from tests.fuzz.parsers import Parser
fuzzer.MOST_CPU_SECONDS = 0.1
for fault in (lambda: bytes(1 << 30), lambda: [0 for _ in iter(int, 1) if False], lambda: 1 / 0):
    parser = Parser(lambda data: data == b"example" or fault(), [b"example"], ValueError)
    assert fuzzer.fuzz("planted", parser, range(3))["faults"]
"""


def python(*arguments):
    result = subprocess.run([sys.executable, *arguments], cwd=ROOT, capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5000:]
    return result.stdout


@pytest.mark.thorough
def test_no_parser_fails_on_damaged_input():
    lines = python("-m", "tests.fuzz", "--inputs", "300").splitlines()
    assert lines
    assert all("accepted" in line for line in lines)


@pytest.mark.thorough
def test_the_fuzzer_finds_each_kind_of_fault():
    printed = python("-c", WITH_FAULTS)
    assert all(name in printed for name in ("MemoryError", "TooSlow", "ZeroDivisionError"))
