"""What `kvrelay plan` shows: a table, Helm values, and a plot of what it tried."""

import json
import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import matplotlib
import yaml
from matplotlib.figure import Figure
from rich import box
from rich.console import Console
from rich.table import Table
from rich.text import Text

from kvrelay_cli.bench.plots import STYLE
from kvrelay_cli.bench.results import Target
from kvrelay_cli.plan.search import cost_of
from kvrelay_cli.plan.trial import Deployment, Load, Outcome, Pool

TOKENS_A_GATEWAY = 15_000  # A second. Under a third of the most that one has carried.
LEAST_GATEWAYS = 2


def print_table(columns: Mapping[str, Outcome]) -> None:
    rows: dict[str, Callable[[Outcome], str]] = {
        "Prefill workers": lambda each: _describe(each.deployment.prefill),
        "Decode workers": lambda each: _describe(each.deployment.decode),
        _cost_name(columns.values()): lambda each: f"{cost_of(*each.deployment.pools):,.6g}",
        "Met the targets, %": lambda each: f"{100 * each.attainment:.1f}",
        "Goodput, requests/s": lambda each: f"{each.goodput:,.4g}",
        "TTFT p90, ms": lambda each: _milliseconds(each.ttft_p90_ms),
        "Mean gap p90, ms": lambda each: _milliseconds(each.mean_gap_p90_ms),
        "Prompt tokens cached, %": lambda each: f"{100 * each.cached_share:.0f}",
    }
    table = Table("", box=box.SIMPLE_HEAD)
    for name in columns:
        table.add_column(name, justify="right", overflow="fold")
    for name, cell in rows.items():
        table.add_row(name, *(Text(cell(each)) for each in columns.values()))
    Console().print(table)


def helm_values(deployment: Deployment, load: Load, target: Target) -> str:
    pools: dict[str, Any] = {}
    for role, pool in deployment._asdict().items():
        if pool:
            kind = pool.kind
            args = ["--max-num-seqs", kind.max_num_seqs, "--chunk-tokens", kind.chunk_tokens]
            if role == "decode" and target.max_mean_gap_ms:
                args += ["--target-gap-ms", target.max_mean_gap_ms]
            own = {
                "role": role,
                "replicas": pool.workers,
                "args": [*args, *kind.values.get("args", ())],
            }
            pools[role] = kind.values | own
    gateways = math.ceil(load.rate * (load.stream_tokens + 1) / TOKENS_A_GATEWAY)
    gateway = {
        "replicas": max(gateways, LEAST_GATEWAYS),
        "args": ["--target-ttft-ms", target.max_ttft_ms],
    }
    # Through JSON's types, so that a kind that serves both roles is written out twice.
    values = json.loads(json.dumps({"pools": pools, "gateway": gateway}, default=str))
    return yaml.safe_dump(values, sort_keys=False, default_flow_style=None)


def plot(tried: Iterable[Outcome], chosen: Iterable[Outcome], target: Target, path: str) -> None:
    series: dict[str, list[tuple[float, float]]] = {}
    for each in (tried := list(tried)):
        label = " prefill, ".join(pool.name for pool in each.deployment.pools)
        label += " decode" if each.deployment.prefill else " colocated"
        series.setdefault(label, []).append(_point(each))
    with matplotlib.rc_context(STYLE):
        axes = (figure := Figure(figsize=(7, 4.2))).subplots()
        for label, points in series.items():
            axes.plot(*zip(*sorted(points), strict=True), "o-", label=label)
        for each in chosen:
            axes.plot(*_point(each), "ko", markersize=13, fillstyle="none")
        axes.axhline(100 * target.attainment, color="grey", linestyle="--", label="target")
        axes.set(xlabel=_cost_name(tried), ylabel="Requests that met the targets, %", ylim=(0, 105))
        figure.legend(loc="outside lower center", frameon=False)
        figure.savefig(path)


def _point(outcome: Outcome) -> tuple[float, float]:
    return cost_of(*outcome.deployment.pools), 100 * outcome.attainment


def _cost_name(outcomes: Iterable[Outcome]) -> str:
    priced = any(each.deployment.decode.kind.price for each in outcomes)
    return "Price an hour" if priced else "Devices"


def _describe(pool: Pool | None) -> str:
    return f"{pool.workers:,} of {pool.name}" if pool else "none"


def _milliseconds(value: float | None) -> str:
    return "none" if value is None else f"{value:,.1f}"
