"""Writes the tables of flags.md from the commands themselves."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path

import click

from kvrelay_cli.main import main

PAGE = Path(__file__).with_name("flags.md")
MARK = "<!-- `make docs` writes the rest. -->\n"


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


def page() -> str:
    """A flag stands once, under all the commands that have it."""
    takers, tables = defaultdict(list), defaultdict(str)
    for name, command in commands():
        for option in command.params:
            if isinstance(option, click.Option):
                takers[row(option)].append(f"`{name}`")
    for line, names in takers.items():
        tables[", ".join(names)] += line
    heading = "| Flag | Default | Meaning |\n|---|---|---|\n"
    generated = "".join(f"\n## {names}\n\n{heading}{lines}" for names, lines in tables.items())
    return PAGE.read_text().partition(MARK)[0] + MARK + generated


if __name__ == "__main__":
    PAGE.write_text(page())
