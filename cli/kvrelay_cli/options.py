"""Makes a command's flags from its settings dataclass."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any

import click

from kvrelay.errors import StartupError
from kvrelay.flags import Flag


class SettingsCommand(click.Command):
    """Each flag field is a `--flag` and a KVRELAY_<FLAG> variable; a plain field is an argument."""

    def __init__(self, name: str, settings_type: type, run: Callable[[Any], None]) -> None:
        params: list[click.Parameter] = [
            _option(field) if field.metadata else click.Argument([field.name])
            for field in dataclasses.fields(settings_type)
        ]
        super().__init__(name, params=params, help=run.__doc__, callback=self._run_with)
        self._settings_type = settings_type
        self._run = run

    def settings_from(self, arguments: list[str]) -> Any:
        """What running this command with these arguments would use."""
        with self.make_context(f"kvrelay {self.name}", list(arguments)) as context:
            return self._settings_type(**context.params)

    def _run_with(self, **values: object) -> None:
        try:
            self._run(self._settings_type(**values))
        except StartupError as error:
            raise click.ClickException(str(error)) from error


class _Spellings(click.Choice[str]):
    """A choice that also takes each value's other names, in any letter case."""

    def __init__(self, spellings: Mapping[str, str]) -> None:
        super().__init__(dict.fromkeys(spellings.values()))
        self._spellings = spellings

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> str:
        return super().convert(self._spellings.get(value.strip().lower(), value), param, ctx)


class _Number(click.FloatRange):
    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        number = super().convert(value, param, ctx)
        return self.fail(f"{value} is not a number.", param, ctx) if math.isnan(number) else number


def _option(field: "dataclasses.Field[Any]") -> click.Option:
    about: Flag = field.metadata["flag"]
    kind: Any = about.kind
    if about.choices:
        kind = _Spellings(about.choices)
    elif about.kind in (int, float):
        bounded: Any = click.IntRange if about.kind is int else _Number
        kind = bounded(about.low, about.high)
    return click.Option(
        [f"--{field.name.replace('_', '-')}"],
        type=kind,
        is_flag=about.kind is bool,
        default=field.default,
        show_default=bool(field.default) or field.default == 0,
        envvar=f"KVRELAY_{field.name.upper()}",
        help=about.description,
    )
