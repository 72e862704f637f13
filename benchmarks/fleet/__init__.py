"""The fleet's shared cache, its planner, its autoscaling and its scale."""

from pathlib import Path

from kvrelay_cli.plan.kinds import read_kinds

[H100] = read_kinds(str(Path(__file__).with_name("h100.yaml"))).values()
