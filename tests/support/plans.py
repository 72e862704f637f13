"""A kind of worker for simulated fleets. A prompt of 500 tokens takes it about half a second."""

from pathlib import Path

from kvrelay_cli.plan.kinds import read_kinds

COSTS_FILE = Path(__file__).parents[1] / "surface/samples/costs-1.yaml"
[SMALL] = read_kinds(str(COSTS_FILE)).values()
