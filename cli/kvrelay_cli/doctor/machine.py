"""The checks that need no cluster."""

import os
from collections.abc import Callable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING, Any

import psutil

from kvrelay.cache.transfer.lanes import rdma_devices
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime import host
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.network import is_loopback, listen
from kvrelay.worker import exposure
from kvrelay_cli.doctor.findings import DoctorSettings, Finding
from kvrelay_cli.options import flag_name
from kvrelay_cli.services import REFERENCE_FIX, usable_backend
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants import keys
from kvrelay_kernels.backends import CUDA, REFERENCE
from kvrelay_kernels.errors import BackendUnavailableError

if TYPE_CHECKING:
    from kvrelay.engine.memory_profile import MemoryProfile


def check(settings: DoctorSettings, serving: bool) -> Iterator[Finding]:
    """With `serving`, a running cluster may be using the ports and memory, which is no fault."""
    try:
        backend = usable_backend(settings)
    except StartupError as error:
        fix = "add what it needs, or correct or unset KVRELAY_KERNELS or --device"
        yield Finding("FAIL", "kernels", str(error), fix)
        yield Finding("skip", "memory", "there are no kernels to size it for")
        backend = REFERENCE  # UCX can still be tried on the host's memory.
    else:
        yield _kernels(backend)
        yield from _model(settings, backend, serving)
    try:
        private = is_loopback(settings.host)
    except StartupError as error:
        yield Finding("FAIL", "network", str(error), "correct --host")
        return
    gateway, worker = _gateway_refusal(settings), _refusal(exposure.check_exposure, settings)
    if not private:
        yield from _network(settings, {"a gateway": gateway, "a worker": worker})
    yield Finding("skip", "ports", "a cluster is running") if serving else _ports(settings)
    # Where a worker may not open UCX to the network, `kvrelay up` still runs one on loopback.
    yield _ucx(replace(settings, host="127.0.0.1") if worker else settings, backend)


def _network(settings: DoctorSettings, refusals: dict[str, str]) -> Iterator[Finding]:
    """A machine may be meant for just one kind of service, so it fails only if neither starts."""
    for service, refusal in refusals.items():
        if not refusal:
            yield Finding("ok", "network", f"{service} may listen on {settings.host}")
            continue
        text = f"{service} would not start: {refusal}"
        yield Finding("FAIL" if all(refusals.values()) else "warn", "network", text)


def _gateway_refusal(settings: DoctorSettings) -> str:
    front = GatewaySettings(
        host=settings.host,
        trusted_network=settings.trusted_network,
        api_key=settings.api_key or os.environ.get("KVRELAY_API_KEY") or None,
        api_key_file=settings.api_key_file,
        tenants_file=settings.tenants_file,
    )
    return _refusal(keys.check_exposure, front)


def _refusal(check_exposure: Callable[[Any], None], settings: object) -> str:
    try:
        check_exposure(settings)
    except StartupError as error:
        return str(error)
    return ""


def _kernels(backend: str) -> Finding:
    if backend == REFERENCE:
        text = "the reference backend is slow, and its bits can change with the batch"
        return Finding("FAIL", "kernels", text, REFERENCE_FIX)
    where = "" if backend == CUDA else f", on {host.usable_cores()} cores"
    return Finding("ok", "kernels", backend + where)


def _model(settings: DoctorSettings, backend: str, serving: bool) -> Iterator[Finding]:
    from kvrelay.engine.memory_profile import MemoryProfile
    from kvrelay_cli.doctor.model import describe

    try:
        files = replace(open_checkpoint(settings.model, settings.revision), only_headers=True)
        profile = MemoryProfile(files, settings, backend)
    except StartupError as error:
        if isinstance(error.__cause__, BackendUnavailableError):
            yield Finding("FAIL", "device", str(error), "add what it needs, or change --device")
        else:
            yield Finding("FAIL", "model", str(error), "correct --model, or the flag that is named")
        return
    yield from describe(settings, files, profile)
    yield _memory(settings, profile, serving)


def _memory(settings: DoctorSettings, profile: "MemoryProfile", serving: bool) -> Finding:
    total, free = profile.memory_bytes()
    try:
        capacity = profile.capacity(total, room := total if serving else free)
    except StartupError as error:
        fix = "change that flag, give the worker more memory, or try --weights-dtype int8"
        return Finding("FAIL", "memory", str(error), fix)
    pool, tokens = capacity.blocks * profile.layout.block_bytes, capacity.tokens
    text = (
        f"{profile.weights_bytes / 2**30:.2f} GiB of weights and a pool of {pool / 2**30:.2f} GiB"
    )
    text += f" ({tokens:,} tokens) fit in {room / 2**30:.1f} GiB"
    if capacity.max_context < (wanted := settings.max_model_len or profile.shape.context):
        text += f", but the pool is smaller than the model's context of {wanted:,}"
        return Finding("warn", "memory", text, "raise --kv-tokens, or give the worker more memory")
    return Finding("ok", "memory", text)


def _ports(settings: DoctorSettings) -> Finding:
    names = ("http_port", "grpc_port", "port", "metrics_port")
    ports = {flag_name(name): port for name in names if (port := getattr(settings, name))}
    for name, port in ports.items():
        try:
            listen(settings.host, port, name).close()
        except StartupError as error:
            return Finding("FAIL", "ports", str(error), f"stop what holds it, or change {name}")
    return Finding("ok", "ports", f"free on {settings.host}: {', '.join(map(str, ports.values()))}")


def _ucx(settings: DoctorSettings, backend: str) -> Finding:
    from kvrelay.worker.transports import check_lanes, open_transport

    rdma = rdma_devices()
    interfaces = sorted(name for name, stats in psutil.net_if_stats().items() if stats.isup)
    devices = f"interfaces {', '.join(interfaces)}; RDMA devices: {', '.join(rdma) or 'none'}"
    chosen = os.environ.get("UCX_NET_DEVICES", "all").removeprefix("^").split(",")
    if missing := {name.partition(":")[0] for name in chosen} - {"all", *rdma, *interfaces}:
        text = f"UCX_NET_DEVICES names {min(missing)!r}, but there are only {devices}"
        return Finding("FAIL", "ucx", text, "name one of those, or unset it")
    try:
        transport = open_transport(settings, "doctor", backend)
    except StartupError as error:
        return Finding("FAIL", "ucx", str(error), "correct or unset the UCX_* variables")
    try:
        check_lanes(settings, transport)
    except StartupError as error:
        return Finding("FAIL", "ucx", str(error), "change --require-lane, or add what it needs")
    if transport.name == "ucx":
        return Finding("ok", "ucx", f"it starts, with {devices}")
    if settings.transport == "grpc":
        return Finding("skip", "ucx", "--transport is grpc")
    fix = "install nixl-cu13, which needs Linux; on a GPU, let UCX_TLS allow cuda"
    return Finding(
        "warn", "ucx", "NIXL is missing or cannot serve, so KV will travel over gRPC", fix
    )
