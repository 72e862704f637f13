"""`kvrelay up`: works out a local cluster's command lines, and runs them."""

import contextlib
import fcntl
import os
import shlex
import tempfile
from dataclasses import replace
from functools import partial

import click

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import MAX_PORT
from kvrelay.runtime.network import join_address, listen, listen_on_spare_port
from kvrelay.worker import exposure
from kvrelay.worker.settings import WorkerSettings
from kvrelay_cli.devices import assign_devices
from kvrelay_cli.http_client import call, trusting
from kvrelay_cli.options import flag_name
from kvrelay_cli.services import SERVICES
from kvrelay_cli.supervisor import Child, Supervisor
from kvrelay_cli.up_flags import WORKER_PORTS, Given, UpSettings, arguments_for
from kvrelay_cli.welcome import ask, can_chat, show_usage
from kvrelay_gateway.tenants.keys import check_exposure, read_callers

_SAME_MACHINE = {"0.0.0.0": "127.0.0.1", "::": "::1"}
_KEY = "KVRELAY_API_KEY"  # It reaches the gateway as a variable, which ps does not show.


def run_up(settings: UpSettings, given: Given) -> None:
    """Run a gateway and its workers here, restarting any that die.

    It takes every flag of those services, and gives it to the ones that have it.
    """
    gateway, workers = _plan_gateway(settings, given), _plan_workers(settings, given)
    _refuse_shared_ports([gateway, *workers])
    with contextlib.ExitStack() as held_ports:
        for name in ("http_port", "grpc_port"):
            gateway = _hold_port(gateway, name, held_ports)
        workers = [_hold_port(worker, "port", held_ports) for worker in workers]
        gateway = _with_workers(gateway, workers, settings.workers)
        key = next(iter(read_callers(gateway.settings)), None)
        needs = {(w.settings.model, w.settings.revision, w.settings.reads_weights) for w in workers}
        for model, revision, weights in needs:
            _download(model, revision, weights, "--model")
        drafting = [w.settings for w in workers if isinstance(w.settings, WorkerSettings)]
        for model, weights in {(each.draft_model, each.reads_weights) for each in drafting}:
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
    """Downloads the model once for all workers, showing progress."""
    checkpoint = open_checkpoint(model, revision, flag=named_by)
    if weights and checkpoint.hub_name:
        files = (
            checkpoint.gguf.paths if checkpoint.gguf else checkpoint.folder.glob("*.safetensors")
        )
        if not any(path.exists() for path in files):  # The check takes seconds to import.
            from kvrelay.loader.loaders import check_config

            check_config(checkpoint)
        checkpoint.fetch_weights()


def _plan_gateway(settings: UpSettings, given: Given) -> Child:
    defaults = {
        "min_workers": sum(settings.counts.values()),
        "no_request_log": bool(settings.ask),  # Logs would interleave with the answer.
    }
    withheld = {"api_key": None, "workers": None}  # These two reach the gateway in other ways.
    child = _plan("gateway", "gateway", settings, {**defaults, **given, **withheld})
    if child.settings.no_local_prefill and not (settings.prefill or settings.workers):
        raise StartupError("--prefill 0 with --no-local-prefill leaves nothing to compute prompts")
    key_in_args = child.settings.api_key not in (None, os.environ.get(_KEY))
    if (key := given.get("api_key")) is not None and not key_in_args:
        child = replace(child, variables={_KEY: key}, settings=replace(child.settings, api_key=key))
    check_exposure(child.settings)
    return child


def _plan_workers(settings: UpSettings, given: Given) -> list[Child]:
    for role, count in settings.counts.items():
        if getattr(settings, f"{role}_args") and not count:
            raise StartupError(f"--{role}-args has no worker to apply to, since --{role} is 0")
    names = [(role, index) for role, count in settings.counts.items() for index in range(count)]
    own = [
        {**given, **_own_flags(settings, f"{role}-{index}", number)}
        for number, (role, index) in enumerate(names)
    ]
    places = assign_devices(
        [
            _plan(role, role, settings, own[number]).settings
            for number, (role, _) in enumerate(names)
        ]
    )
    cores_file = _nameless_file()
    workers = []
    for (role, index), values, (device, sharers) in zip(names, own, places, strict=True):
        defaults = {"workers_on_host": sharers, "cores_file": f"/dev/fd/{cores_file}"}
        child = _plan(f"{role}-{index}", role, settings, defaults | values)
        exposure.check_exposure(child.settings)
        arguments = [*child.arguments, *device]
        workers.append(replace(child, descriptors=(cores_file,), arguments=arguments))
    return workers


def _own_flags(settings: UpSettings, name: str, number: int) -> Given:
    """The flags that a worker does not share with the others, or with the gateway."""
    if settings.worker_id:
        alone = sum(settings.counts.values()) == 1
        name = settings.worker_id if alone else f"{settings.worker_id}-{name}"
    # Only the gateway listens on --host, since workers take no API key.
    own: dict[str, object] = {"worker_id": name, "host": "127.0.0.1"}
    for port in WORKER_PORTS:
        if first := getattr(settings, port):
            if first + number > MAX_PORT:
                raise StartupError(
                    f"{flag_name(port)} is {first}, so {name}'s would be above {MAX_PORT}"
                )
            own[port] = first + number
    return own


def _nameless_file() -> int:
    """Opens an unlinked file, which disappears with the last process that holds it."""
    with tempfile.TemporaryFile(dir="/dev/shm" if os.access("/dev/shm", os.W_OK) else None) as file:
        return fcntl.fcntl(file, fcntl.F_DUPFD_CLOEXEC, 3)  # Above stdin, stdout and stderr.


def _with_workers(gateway: Child, workers: list[Child], others: str) -> Child:
    """A --workers in --gateway-args comes later on the command line, and so replaces these."""
    addresses = [
        join_address(_SAME_MACHINE.get(w.settings.host, w.settings.host), w.settings.port)
        for w in workers
    ]
    listed = ",".join(filter(None, [*addresses, others]))
    return replace(gateway, arguments=["--workers", listed, *gateway.arguments])


def _plan(name: str, service: str, settings: UpSettings, values: Given) -> Child:
    """The flags for this service alone come last, so they win. All are checked here, at once."""
    try:
        arguments = arguments_for(service, values)
        arguments += shlex.split(getattr(settings, f"{service}_args"))
        return Child(name, service, arguments, SERVICES[service].settings_from(arguments))
    except (ValueError, click.UsageError) as error:
        reason = error.format_message() if isinstance(error, click.UsageError) else error
        raise StartupError(f"in --{service}-args: {reason}") from error


def _refuse_shared_ports(children: list[Child]) -> None:
    users: dict[tuple[str, int], str] = {}
    for child in children:
        for name in ("http_port", "grpc_port", *WORKER_PORTS):
            if port := getattr(child.settings, name, 0):
                user = f"{child.name}'s {flag_name(name)}"
                if (first := users.setdefault((child.settings.host, port), user)) != user:
                    raise StartupError(f"{first} and {user} are both {port}")


def _hold_port(child: Child, name: str, held_ports: contextlib.ExitStack) -> Child:
    """Checks that the port is free, and resolves port 0, so that restarts keep the address."""
    host, port, flag = child.settings.host, getattr(child.settings, name), flag_name(name)
    held = listen(host, port, flag) if port else listen_on_spare_port(host, flag)
    port = held_ports.enter_context(held).getsockname()[1]
    return replace(
        child,
        arguments=[*child.arguments, flag, str(port)],
        settings=replace(child.settings, **{name: port}),
    )
