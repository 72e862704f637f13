"""`kvrelay up`: works out a local cluster's command lines, and runs them."""

import contextlib
import fcntl
import os
import shlex
import tempfile
from dataclasses import dataclass, fields, replace
from functools import partial

import click

from kvrelay.checkpoint import open_checkpoint
from kvrelay.errors import StartupError
from kvrelay.flags import ServiceSettings, flag
from kvrelay.network import join_address, listen, listen_on_spare_port
from kvrelay_cli.devices import deal_devices
from kvrelay_cli.http_client import call, trusting
from kvrelay_cli.options import flag_name
from kvrelay_cli.services import SERVICES
from kvrelay_cli.supervisor import Child, Supervisor
from kvrelay_cli.welcome import ask, can_chat, show_usage
from kvrelay_gateway.keys import read_keys
from kvrelay_gateway.settings import FrontSettings

_SAME_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_KEY = "KVRELAY_API_KEY"  # It reaches the gateway as a variable, which ps does not show.


@dataclass(frozen=True, kw_only=True)
class UpSettings(FrontSettings):
    prefill: int = flag(1, "Prefill workers. With 0, decode computes prompts too.", low=0, high=64)
    decode: int = flag(1, "Decode workers.", low=1, high=64)
    device: str | None = flag(None, "Every worker's: cpu, cuda or cuda:N. [default: cpu]", kind=str)
    gateway_args: str = flag("", "More flags for the gateway, as one quoted string.")
    prefill_args: str = flag("", "More flags for each prefill worker.")
    decode_args: str = flag("", "More flags for each decode worker.")
    ask: str | None = flag(None, "A question to stream an answer to, once ready.", kind=str)


def run_up(settings: UpSettings) -> None:
    """Run a gateway and its workers here, restarting any that die."""
    with contextlib.ExitStack() as held_ports:
        workers = _plan_workers(settings, held_ports)
        gateway = _plan_gateway(settings, workers, held_ports)
        key = next(iter(read_keys(gateway.settings)), None)
        needs = {(w.settings.model, w.settings.revision, w.settings.reads_weights) for w in workers}
        for model, revision, weights in needs:
            _download(model, revision, weights, "--model")
        for model, weights in {(w.settings.draft_model, w.settings.reads_weights) for w in workers}:
            if model:
                _download(model, None, weights, "--speculate")

    front = gateway.settings
    host = _SAME_MACHINE.get(front.host, front.host)
    tls = trusting(front.tls_cert, "--tls-cert") if front.tls_cert else None
    if tls:
        tls.check_hostname = False  # It is the gateway's own certificate, whatever its name.
    url = f"{'https' if tls else 'http'}://{join_address(host, front.http_port)}"
    call_gateway = partial(call, api_key=key, tls=tls)

    def on_ready() -> None:
        if settings.ask:
            ask(call_gateway, url, settings.ask)
        name = (front.served_model_name or [front.model])[0]
        show_usage(
            url,
            join_address(host, front.grpc_port),
            name,
            keyed=bool(key),
            chats=can_chat(call_gateway, url),
        )

    def ask_ready() -> None:
        call_gateway(f"{url}/ready", timeout=0.5).close()

    Supervisor([gateway, *workers]).run(ask_ready, on_ready)


def _download(model: str, revision: str | None, weights: bool, named_by: str) -> None:
    """Once for all the workers, with progress."""
    checkpoint = open_checkpoint(model, revision, flag=named_by)
    if weights and checkpoint.hub_name:
        if not any(checkpoint.folder.glob("*.safetensors")):  # The check takes seconds to import.
            from kvrelay.engine.model.loaders import check_config

            check_config(checkpoint)
        checkpoint.fetch_weights()


def _plan_workers(settings: UpSettings, held_ports: contextlib.ExitStack) -> list[Child]:
    if settings.prefill_args and not settings.prefill:
        raise StartupError("--prefill-args has no worker to apply to, since --prefill is 0")
    names = [("prefill", index) for index in range(settings.prefill)]
    names += [("decode", index) for index in range(settings.decode)]
    places = deal_devices([_plan(role, role, settings, []).settings for role, _ in names])
    cores_file = _nameless_file()
    workers = []
    for (role, index), (device, sharers) in zip(names, places, strict=True):
        name = f"{role}-{index}"
        arguments = ["--worker-id", name, "--workers-on-host", str(sharers)]
        arguments += ["--cores-file", f"/dev/fd/{cores_file}"]
        # Only the gateway listens on --host: workers take no API key.
        child = _plan(name, role, settings, [*arguments, "--host", "127.0.0.1"])
        child = replace(child, descriptors=(cores_file,), arguments=[*child.arguments, *device])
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
    arguments = ["--workers", ",".join(addresses), "--min-workers", str(len(workers))]
    arguments += ["--no-request-log"] * bool(settings.ask)  # It would break into the answer.
    child = _plan("gateway", "gateway", settings, arguments)
    if child.settings.no_local_prefill and not settings.prefill:
        raise StartupError("--prefill 0 with --no-local-prefill leaves nothing to compute prompts")
    child = _hold_port(child, "--http-port", child.settings.http_port, held_ports)
    child = _hold_port(child, "--grpc-port", child.settings.grpc_port, held_ports)
    if (key := settings.api_key) is None or child.settings.api_key not in (
        None,
        os.environ.get(_KEY),
    ):
        return child
    return replace(child, variables={_KEY: key}, settings=replace(child.settings, api_key=key))


def _plan(name: str, service: str, settings: UpSettings, arguments: list[str]) -> Child:
    """The user's own flags come last, so they win. They are checked here, before anything loads."""
    shared = []
    for each in fields(FrontSettings if service == "gateway" else ServiceSettings):
        if isinstance(value := getattr(settings, each.name), bool):
            shared += [flag_name(each.name)] * value
        elif value is not None and each.repr:
            shared += [
                flag_name(each.name),
                ",".join(value) if isinstance(value, tuple) else str(value),
            ]
    if settings.device and service != "gateway":
        shared += ["--device", settings.device]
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
