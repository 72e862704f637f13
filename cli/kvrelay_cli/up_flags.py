"""The flags of `kvrelay up`: its own, and those of its services, which it passes on."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, fields
from typing import Any

import click
from click.core import ParameterSource

from kvrelay.runtime.flags import DAY_SECONDS, MAX_PORT, flag
from kvrelay_cli.options import SettingsCommand, flag_name
from kvrelay_cli.services import SERVICES

Given = Mapping[str, Any]
"""The flags that the user set, by the name of their field."""

WORKER_PORTS = ("port", "metrics_port", "dist_port")


def _first_port(what: str) -> Any:
    description = f"The first worker's port for {what}; the others count up from it."
    return flag(None, f"{description} [default: any free one]", kind=int, low=0, high=MAX_PORT)


@dataclass(frozen=True, kw_only=True)
class UpSettings:
    encode: int = flag(
        0, "Encode workers. With 0, whoever computes a prompt encodes its images.", low=0, high=64
    )
    prefill: int = flag(1, "Prefill workers. With 0, decode computes prompts too.", low=0, high=64)
    decode: int = flag(1, "Decode workers.", low=1, high=64)
    gateway_args: str = flag("", "Flags for the gateway alone, as one quoted string.")
    encode_args: str = flag("", "Flags for the encode workers alone.")
    prefill_args: str = flag("", "Flags for the prefill workers alone.")
    decode_args: str = flag("", "Flags for the decode workers alone.")
    ask: str | None = flag(None, "A question to stream an answer to, once ready.", kind=str)

    # The services have the flags below too, but here they have another meaning or default.
    host: str = flag("127.0.0.1", "Address for the gateway to listen on. Workers stay on loopback.")
    port: int | None = _first_port("the gateway and other workers")
    metrics_port: int | None = _first_port("/metrics, /health and /ready")
    dist_port: int | None = _first_port("its ranks to meet at")
    worker_id: str | None = flag(
        None, "The worker's name, or with several, the start of each one's.", kind=str
    )
    workers: str = flag("", "Other workers for the gateway to use as well, each as host:port.")
    min_workers: int | None = flag(
        None,
        "How many workers must be ready before /ready first is. [default: all that it starts]",
        kind=int,
        low=1,
    )
    workers_on_host: int | None = flag(
        None,
        "How many workers share the host, or a GPU. [default: those that it starts there]",
        kind=int,
        low=1,
    )
    cores_file: str | None = flag(
        None, "The file by which workers borrow idle cores. [default: a private one]", kind=str
    )
    drain_seconds: float | None = flag(
        None,
        "Every service's time to finish its work after SIGTERM. [default: each service's own]",
        kind=float,
        low=0,
        high=DAY_SECONDS,
    )

    @property
    def counts(self) -> dict[str, int]:
        """How many workers each role gets."""
        return {"prefill": self.prefill, "decode": self.decode, "encode": self.encode}


class UpCommand(SettingsCommand):
    """Its flags follow from the services', so a new flag of theirs needs no change here."""

    def __init__(self, run: Callable[[UpSettings, Given], None]) -> None:
        super().__init__("up", UpSettings, lambda settings: run(settings, _given()))
        self.help = run.__doc__
        for service in SERVICES.values():
            known = {param.name for param in self.params}
            self.params += [param for param in service.params if param.name not in known]

    def _run_with(self, **values: object) -> None:
        super()._run_with(**{each.name: values[each.name] for each in fields(UpSettings)})


def arguments_for(service: str, values: Given) -> list[str]:
    """The command line that sets those of the values that this service has a flag for."""
    names, arguments = {param.name for param in SERVICES[service].params}, []
    for name, value in values.items():
        if name not in names or value is None or value is False:
            continue
        arguments.append(flag_name(name))
        if value is not True:
            arguments.append(",".join(map(str, value)) if isinstance(value, tuple) else str(value))
    return arguments


def _given() -> Given:
    context = click.get_current_context()
    return {
        name: value
        for name, value in context.params.items()
        if context.get_parameter_source(name) is not ParameterSource.DEFAULT
    }
