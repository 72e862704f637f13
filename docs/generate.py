"""Writes the tables of flags.md from the commands, and that of models.md from its tests."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

from kvrelay.layers.compressed import CompressedAttention
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.experts import Experts
from kvrelay.layers.feed_forward import SideBySide
from kvrelay.layers.indexer import Indexer
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import KvLayer
from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.loader.config import build_decoder
from kvrelay_cli.main import main
from tests.support import mtp
from tests.support.architectures import CASES, PUBLISHED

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


def pages() -> Iterator[tuple[Path, str]]:
    for name, tables in (("flags.md", flag_tables()), ("models.md", family_table())):
        before, after = GENERATED.split((path := Path(__file__).with_name(name)).read_text())
        yield path, f"{before}{tables}\n{after}"


if __name__ == "__main__":
    for path, text in pages():
        path.write_text(text)
