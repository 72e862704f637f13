"""`kvrelay up`: works out a local cluster's command lines, and runs them."""

import contextlib
import fcntl
import os
import shlex
import tempfile
from dataclasses import dataclass, replace

import click

from kvrelay.checkpoint import open_checkpoint
from kvrelay.errors import StartupError
from kvrelay.flags import ServiceSettings, flag, port_flag
from kvrelay.network import join_address, listen, listen_on_spare_port
from kvrelay_cli.services import SERVICES, usable_tier
from kvrelay_cli.supervisor import Child, Supervisor
from kvrelay_cli.welcome import ask, show_usage

_SAME_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True, kw_only=True)
class UpSettings(ServiceSettings):
    prefill: int = flag(1, "Prefill workers. With 0, decode computes prompts too.", low=0, high=64)
    decode: int = flag(1, "Decode workers.", low=1, high=64)
    http_port: int = port_flag(8000, "the HTTP API")
    grpc_port: int = port_flag(50051, "the gRPC API")
    gateway_args: str = flag("", "More flags for the gateway, as one quoted string.")
    prefill_args: str = flag("", "More flags for each prefill worker.")
    decode_args: str = flag("", "More flags for each decode worker.")
    ask: str | None = flag(None, "A question to stream an answer to, once ready.", kind=str)


def run_up(settings: UpSettings) -> None:
    """Run a gateway and its workers here, restarting any that die."""
    usable_tier()
    with contextlib.ExitStack() as held_ports:
        workers = _plan_workers(settings, held_ports)
        gateway = _plan_gateway(settings, workers, held_ports)
        for model, revision in {(w.settings.model, w.settings.revision) for w in workers}:
            open_checkpoint(model, revision, weights=True)  # Downloads once, with progress.

    front = gateway.settings
    host = _SAME_MACHINE.get(front.host, front.host)
    url = f"http://{join_address(host, front.http_port)}"

    def on_ready() -> None:
        if settings.ask:
            ask(url, settings.ask)
        show_usage(url, join_address(host, front.grpc_port), front.model)

    Supervisor([gateway, *workers]).run(f"{url}/ready", on_ready)


def _plan_workers(settings: UpSettings, held_ports: contextlib.ExitStack) -> list[Child]:
    if settings.prefill_args and not settings.prefill:
        raise StartupError("--prefill-args has no worker to apply to, since --prefill is 0")
    names = [("prefill", index) for index in range(settings.prefill)]
    names += [("decode", index) for index in range(settings.decode)]
    cores_file = _nameless_file()
    workers = []
    for role, index in names:
        name = f"{role}-{index}"
        arguments = ["--worker-id", name, "--workers-on-host", str(len(names))]
        arguments += ["--cores-file", f"/dev/fd/{cores_file}"]
        # Only the gateway listens on --host: workers have no authentication.
        child = _plan(name, role, settings, [*arguments, "--host", "127.0.0.1"])
        child = replace(child, descriptors=(cores_file,))
        workers.append(_hold_port(child, "--port", child.settings.port, held_ports))
    return workers


def _nameless_file() -> int:
    """It goes with the last process that holds it, however that ends."""
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)  # Clear of a child's own 0, 1 and 2.


def _plan_gateway(
    settings: UpSettings, workers: list[Child], held_ports: contextlib.ExitStack
) -> Child:
    addresses = [
        join_address(_SAME_MACHINE.get(w.settings.host, w.settings.host), w.settings.port)
        for w in workers
    ]
    arguments = ["--host", settings.host, "--workers", ",".join(addresses)]
    arguments += ["--min-workers", str(len(workers))]
    arguments += ["--http-port", str(settings.http_port), "--grpc-port", str(settings.grpc_port)]
    child = _plan("gateway", "gateway", settings, arguments)
    if child.settings.no_local_prefill and not settings.prefill:
        raise StartupError("--prefill 0 with --no-local-prefill leaves nothing to compute prompts")
    child = _hold_port(child, "--http-port", child.settings.http_port, held_ports)
    return _hold_port(child, "--grpc-port", child.settings.grpc_port, held_ports)


def _plan(name: str, service: str, settings: UpSettings, arguments: list[str]) -> Child:
    """The user's own flags come last, so they win. They are checked here, before anything loads."""
    shared = ["--model", settings.model, "--log-level", settings.log_level]
    shared += ["--drain-seconds", str(settings.drain_seconds)]
    shared += ["--revision", settings.revision] if settings.revision else []
    try:
        arguments = [*shared, *arguments, *shlex.split(getattr(settings, f"{service}_args"))]
        return Child(name, service, arguments, SERVICES[service].settings_from(arguments))
    except (ValueError, click.UsageError) as error:
        reason = error.format_message() if isinstance(error, click.UsageError) else error
        raise StartupError(f"in --{service}-args: {reason}") from error


def _hold_port(child: Child, name: str, port: int, held_ports: contextlib.ExitStack) -> Child:
    """Proves the port free, and settles port 0, so that a restart returns at the same address."""
    host = child.settings.host
    held = listen(host, port, name) if port else listen_on_spare_port(host, name)
    held_ports.enter_context(held)
    arguments = [*child.arguments, name, str(held.getsockname()[1])]
    return replace(
        child, arguments=arguments, settings=SERVICES[child.service].settings_from(arguments)
    )
