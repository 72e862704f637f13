"""Writes the manual's tables of flags, models, routes, metrics and Helm values from the source."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from unittest.mock import Mock

import click
import yaml

from kvrelay.layers.compressed import CompressedAttention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.feed_forward import SideBySide
from kvrelay.layers.indexer import Indexer
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import KvLayer
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import build_decoder
from kvrelay.telemetry.metrics import Metrics
from kvrelay.worker.monitor import WorkerMetrics
from kvrelay_cli.main import main
from kvrelay_gateway.api.http import openapi
from kvrelay_gateway.api.metrics import GatewayMetrics, TenantMetrics
from tests.support import mtp
from tests.support.architectures import CASES, PUBLISHED

VALUES = Path(__file__).parents[1] / "helm/kvrelay/values.yaml"
GENERATED = re.compile(
    r"(?<=<!-- `make docs` writes this\. -->\n).*(?=<!-- Up to here\. -->)", re.S
)
TRAITS = {
    "windows": lambda part: isinstance(part, KvLayer) and part.cache_spec.window,
    "latent": lambda part: isinstance(part, LatentAttention),
    "compressed": lambda part: isinstance(part, CompressedAttention),
    "sparse": lambda part: isinstance(part, Indexer),
    "state": lambda part: part.state_floats,
    "experts": lambda part: isinstance(part, Experts | SideBySide),
}


def commands(group: click.Group = main, prefix: str = "") -> Iterator[tuple[str, click.Command]]:
    for name, command in group.commands.items():
        yield prefix + name, command
        if isinstance(command, click.Group):
            yield from commands(command, f"{name} ")


def row(option: click.Option) -> str:
    meaning, stated = re.fullmatch(r"(.*?) ?(?:\[default: (.*)\])?", option.help).groups()
    default = "off" if option.is_flag else stated or f"`{option.default}`"
    if choices := getattr(option.type, "choices", None):
        how_many = "Any" if option.type.name.endswith("...") else "One"
        meaning += f" {how_many} of {', '.join(f'`{choice}`' for choice in choices)}."
    meaning = re.sub(r"\*|<\w+>", r"`\g<0>`", meaning)  # Markdown would swallow them.
    return f"| `{option.opts[0]}` | {default} | {meaning} |\n"


def flag_tables() -> str:
    """A flag stands once, under all the commands that have it."""
    takers, tables = defaultdict(list), defaultdict(str)
    for name, command in commands():
        for option in command.params:
            if isinstance(option, click.Option):
                takers[row(option)].append(f"`{name}`")
    for line, names in takers.items():
        tables[", ".join(names)] += line
    heading = "| Flag | Default | Meaning |\n|---|---|---|\n"
    return "".join(f"\n## {names}\n\n{heading}{lines}" for names, lines in tables.items())


def traits_of(decoder: Decoder) -> set[str]:
    parts = [residual.layer for residual in decoder.residuals]
    for part in parts:
        parts += part.parts
    return {name for name, holds in TRAITS.items() if any(map(holds, parts))}


def family_table() -> str:
    traits = defaultdict(set, {kind: {"MTP"} for kind in mtp.PUBLISHED})
    for case in CASES.values():
        traits[case.kind] |= traits_of(build_decoder(Checkpoint(Path(), {}), case.config()))
    table = "\n| `model_type` | Models | With |\n|---|---|---|\n"
    for kind, models in PUBLISHED.items():
        own = ", ".join(name for name in (*TRAITS, "MTP") if name in traits[kind])
        table += f"| `{kind}` | {models} | {own} |\n"
    return table


def route_table() -> str:
    table = "\n| Route | Purpose | Needs a key |\n|---|---|---|\n"
    for path, methods in openapi.document()["paths"].items():
        for method, operation in methods.items():
            needs_key = "No" if operation.get("security") == [] else "Yes"
            table += f"| `{method.upper()} {path}` | {operation['summary']} | {needs_key} |\n"
    return table


def metric_rows(kind: type[Metrics], *arguments: object) -> list[str]:
    """Records each metric as it is declared, since a scrape omits labels that have no value yet."""
    rows = []

    def record(name: str, type_: str, meaning: str, labels: tuple[str, ...]) -> Mock:
        shown = ", ".join(f"`{label}`" for label in labels)
        rows.append(f"| `{name}` | {type_} | {shown} | {meaning} |\n")
        return Mock()

    class Recorded(kind):
        def counter(self, name, meaning, *labels):
            return record(name, "counter", meaning, labels)

        def histogram(self, name, meaning, buckets, *labels):
            return record(name, "histogram", meaning, labels)

        def watch(self, name, meaning, read, *labels):
            record(name, "counter" if name.endswith("_total") else "gauge", meaning, labels)

    metrics = Recorded(*arguments)
    if kind is not TenantMetrics:
        metrics.watch_file_errors(int)  # Each service adds this one after it has its files.
    return rows


def metric_tables() -> str:
    gateway = metric_rows(GatewayMetrics, Mock(), int) + metric_rows(TenantMetrics)
    worker = metric_rows(WorkerMetrics, Mock(), Mock())
    sections = {
        "On a gateway": [row for row in gateway if row not in worker],
        "On a worker": [row for row in worker if row not in gateway],
        "On both": [row for row in gateway if row in worker],
    }
    heading = "| Metric | Type | Labels | Meaning |\n|---|---|---|---|\n"
    return "".join(f"\n## {name}\n\n{heading}{''.join(rows)}" for name, rows in sections.items())


def chart_values() -> Iterator[tuple[str, str, str]]:
    """Yields each key's dotted path, its default as written, and the comments above and after it.

    A map that is written over several lines has no default, and is followed by its own keys.
    """
    lines = (text := VALUES.read_text()).splitlines()

    def walk(parent: yaml.MappingNode, prefix: str) -> Iterator[tuple[str, str, str]]:
        for key, value in parent.value:
            first = number = key.start_mark.line
            while lines[first - 1].lstrip().startswith("#"):
                first -= 1
            has_keys = isinstance(value, yaml.MappingNode) and not value.flow_style
            rest = lines[number][(key if has_keys else value).end_mark.column :]
            comments = (line.partition("# ")[2] for line in (*lines[first:number], rest))
            default = "" if has_keys else text[value.start_mark.index : value.end_mark.index]
            yield prefix + key.value, default, " ".join(filter(None, comments))
            if has_keys:
                yield from walk(value, f"{prefix}{key.value}.")

    return walk(yaml.compose(text), "")


def value_tables() -> str:
    """Each top-level map gets a section, and the other top-level values share the last."""
    heading = "| Value | Default | Comment |\n|---|---|---|\n"
    sections, others = "", ""
    for path, default, comment in chart_values():
        comment = re.sub(r"docs/([\w-]+)\.md", r"[\1](\1.md)", comment)
        line = f"| `{path}` | {default and f'`{default}`'} | {comment} |\n"
        if "." in path:
            sections += line if default or comment else ""
        elif default:
            others += line
        else:
            sections += f"\n## `{path}`\n\n" + f"{comment}\n\n" * bool(comment) + heading
    return f"{sections}\n## Other values\n\n{heading}{others}"


TABLES = {
    "api.md": route_table,
    "flags.md": flag_tables,
    "metrics.md": metric_tables,
    "models.md": family_table,
    "values.md": value_tables,
}


def page(name: str) -> str:
    """Returns the page's text, with its generated part up to date."""
    before, after = GENERATED.split(Path(__file__).with_name(name).read_text())
    return f"{before}{TABLES[name]()}\n{after}"


if __name__ == "__main__":
    for name in TABLES:
        Path(__file__).with_name(name).write_text(page(name))
