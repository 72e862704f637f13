import subprocess
import sys
from pathlib import Path

import pytest

from tests.chaos.layouts import MODELS
from tests.chaos.network import can_make_namespaces

pytestmark = pytest.mark.thorough


def run(module, *arguments):
    command = [sys.executable, "-m", f"tests.chaos.{module}", *arguments]
    result = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert result.returncode == 0, result.stdout[-20_000:] + result.stderr[-5000:]
    return result.stdout


@pytest.mark.skipif(not can_make_namespaces(), reason="needs network namespaces")
@pytest.mark.parametrize("model", ["hybrid", "full", "windows", "hosts"])
def test_chaos(model):
    options = "--faults", "12", "--pauses", "0", "--seed", "1", "--model", model
    assert "no block is held" in run("faults", *options)


@pytest.mark.skipif(not can_make_namespaces(), reason="needs network namespaces")
@pytest.mark.parametrize(
    "options", ["--model hybrid --pair stages", *(f"--model {name}" for name in MODELS)]
)
def test_layouts_across_hosts(options):
    assert "every layout has the bits of one rank" in run("layouts", *options.split())


def test_soak():
    assert "no block is held" in run("soak", "--minutes", "0.15")
