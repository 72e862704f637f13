"""Makes a command's flags from its settings dataclass."""

import dataclasses
import difflib
import math
from collections import defaultdict
from collections.abc import Callable, Mapping
from typing import Any, get_origin

import click
from click.core import ParameterSource

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import Flag

INTERRUPTED = 130  # The exit status after Ctrl-C.
NEAR_MISS = 0.7  # The least similarity, from 0 to 1, at which a flag is suggested for another.


class SettingsCommand(click.Command):
    """Each flag field is a `--flag` and a KVRELAY_<FLAG> variable; a plain field is an argument."""

    def __init__(
        self,
        name: str,
        settings_type: type,
        run: Callable[[Any], None],
        short: Mapping[str, str] | None = None,
    ) -> None:
        """`short` gives some fields a one-letter flag too."""
        params: list[click.Parameter] = [
            _option(field, (short or {}).get(field.name)) if field.metadata else _argument(field)
            for field in dataclasses.fields(settings_type)
        ]
        super().__init__(name, params=params, help=run.__doc__, callback=self._run_with)
        self._settings_type = settings_type
        self._run = run

    def settings_from(self, arguments: list[str]) -> Any:
        """What running this command with these arguments would use."""
        with self.make_context(f"kvrelay {self.name}", list(arguments)) as context:
            return self._settings_type(**context.params)

    def parse_args(self, ctx: click.Context, args: list[str]) -> list[str]:
        try:
            return super().parse_args(ctx, self._with_words_joined(args))
        except click.NoSuchOption as error:
            message = f"No such option: {error.option_name}.{self._hint(ctx, error.option_name)}"
            raise click.UsageError(message, ctx) from error

    def _with_words_joined(self, args: list[str]) -> list[str]:
        """click gives an option a fixed number of words, so those of a list are made one."""
        in_words = [each.opts[0] for each in self.params if getattr(each, "in_words", False)]
        lists, rest, taking = defaultdict[str, list[str]](list), [], None
        for word in args:
            flag, _, value = word.partition("=")
            if flag in in_words:
                (taking := lists[flag]).extend(filter(None, [value]))
            elif taking is not None and not word.startswith("-"):
                taking.append(word)
            else:
                rest.append(word)
                taking = None
        return [*(f"{flag}={','.join(words)}" for flag, words in lists.items()), *rest]

    def _hint(self, context: click.Context, unknown: str) -> str:
        """click's own hint counts the dashes as a likeness, and so suggests unrelated flags."""
        commands = getattr(context.find_root().command, "commands", {})
        if takers := [name for name, other in commands.items() if unknown in _flags_of(other)]:
            return f" It is a flag of kvrelay {', '.join(takers)}."
        names = [each.lstrip("-") for each in _flags_of(self)]
        wanted = unknown.lstrip("-").replace("_", "-").lower()
        near = difflib.get_close_matches(wanted, names, n=1, cutoff=NEAR_MISS)
        return f" Did you mean --{near[0]}?" if near else ""

    def _run_with(self, **values: object) -> None:
        try:
            self._run(self._settings_type(**values))
        except StartupError as error:
            raise click.ClickException(str(error)) from error


class SettingsGroup(SettingsCommand, click.Group):
    """A command that runs by itself unless one of its subcommands is named."""

    def __init__(
        self, name: str, settings_type: type, run: Callable[[Any], None], *commands: click.Command
    ) -> None:
        super().__init__(name, settings_type, run)
        self.invoke_without_command, self.no_args_is_help = True, False
        self.subcommand_metavar = "[COMMAND [ARGS]...]"
        for command in commands:
            self.add_command(command)

    def _run_with(self, **values: object) -> None:
        context = click.get_current_context()
        if context.invoked_subcommand is None:
            super()._run_with(**values)
            return
        for name in values:
            if context.get_parameter_source(name) is ParameterSource.COMMANDLINE:
                context.fail(f"{flag_name(name)} cannot come before {context.invoked_subcommand}")


def flag_name(field_name: str) -> str:
    return f"--{field_name.replace('_', '-')}"


def _flags_of(command: click.Command) -> list[str]:
    return [param.opts[0] for param in command.params if isinstance(param, click.Option)]


class _Option(click.Option):
    in_words = False

    def resolve_envvar_value(self, ctx: click.Context) -> str | None:
        """For a Service called kvrelay, Kubernetes sets KVRELAY_PORT=tcp://… in every pod."""
        value = super().resolve_envvar_value(ctx)
        return None if value and value.startswith(("tcp://", "udp://", "sctp://")) else value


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


class _Many(click.types.StringParamType):
    def __init__(self, kind: Any) -> None:
        self._kind = click.types.convert_type(kind)
        self.choices = getattr(self._kind, "choices", ())
        self.name = f"{self._kind.name.removesuffix(' range')},..."

    def get_metavar(self, param: click.Parameter, ctx: click.Context) -> str | None:
        return f"[{'|'.join(self.choices)}],..." if self.choices else None

    def convert(self, value: Any, param: click.Parameter | None, ctx: click.Context | None) -> Any:
        items = value.split(",") if isinstance(value, str) else value
        return tuple(self._kind.convert(item, param, ctx) for item in items)


def _argument(field: "dataclasses.Field[Any]") -> click.Argument:
    """A tuple takes all the remaining words."""
    count = -1 if get_origin(field.type) is tuple else 1
    return click.Argument([field.name], nargs=count, required=True)


def _option(field: "dataclasses.Field[Any]", short: str | None = None) -> click.Option:
    about: Flag = field.metadata["flag"]
    kind: Any = about.kind
    if about.choices:
        kind = _Spellings(about.choices)
    elif about.kind in (int, float):
        bounded: Any = click.IntRange if about.kind is int else _Number
        kind = bounded(about.low, about.high)
    unset = field.default in (None, "") and "[default: " not in about.description
    option = _Option(
        [flag_name(field.name), *([short] if short else [])],
        type=_Many(kind) if about.many else kind,
        is_flag=about.kind is bool,
        default=field.default,
        show_default=bool(field.default) or field.default == 0,
        envvar=f"KVRELAY_{field.name.upper()}" if about.from_variable else None,
        help=about.description + " [default: none]" * unset,
    )
    option.in_words = about.in_words
    return option
