"""The commands that run one service. Each imports it only after its flags are validated."""

import gc
import logging
import os
import signal
import socket
from collections.abc import Callable, Coroutine
from typing import Any

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import ServiceSettings
from kvrelay.telemetry.logs import start_logging
from kvrelay.worker.settings import ServingSettings, WorkerSettings
from kvrelay_cli.options import SettingsCommand
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_kernels.backends import REFERENCE, choose_backend
from kvrelay_kernels.errors import BackendUnavailableError, gpu_failure

REFERENCE_FIX = "install a C compiler and reinstall kvrelay, and leave KVRELAY_KERNELS unset"


def run_gateway(settings: GatewaySettings) -> None:
    """Serve the public APIs in front of the workers."""
    _begin_loading()
    from kvrelay_gateway.server import serve_gateway

    _serve("gateway", None, settings, lambda: serve_gateway(settings))


def run_encode(settings: ServingSettings) -> None:
    """Run a worker that encodes images and video, and lends their embeddings."""
    _begin_loading()
    backend = _required_backend(settings)
    from kvrelay_encode.server import serve_encode

    _serve("encode", settings.worker_id, settings, lambda: serve_encode(settings, backend))


def run_prefill(settings: WorkerSettings) -> None:
    """Run a worker that computes prompts and lends their KV."""
    _run_worker("prefill", settings)


def run_decode(settings: WorkerSettings) -> None:
    """Run a worker that pulls KV and generates answers."""
    _run_worker("decode", settings)


def usable_backend(settings: ServingSettings) -> str:
    try:
        return choose_backend(settings.device)
    except BackendUnavailableError as error:
        raise StartupError(str(error)) from error


def _begin_loading() -> None:
    """Makes start-up fast and interruptible. A service undoes this once it is serving."""
    signal.signal(signal.SIGTERM, lambda *_: os._exit(0))  # There is nothing to drain yet.
    gc.disable()  # Collections would take a fifth of the imports' time, and find little.
    gc.set_threshold(20_000)  # Or each step's tokens, or each long chat, would cause one.


def _required_backend(settings: ServingSettings) -> str:
    backend = usable_backend(settings)
    if backend == REFERENCE and settings.no_reference_kernels:
        raise StartupError(f"--no-reference-kernels refuses the reference backend: {REFERENCE_FIX}")
    return backend


def _run_worker(name: str, settings: WorkerSettings) -> None:
    _begin_loading()
    backend = _required_backend(settings)
    from kvrelay.engine.engine import Engine
    from kvrelay.worker.context import WorkerContext
    from kvrelay.worker.role import Role
    from kvrelay.worker.server import serve_worker
    from kvrelay_decode.role import DecodeRole
    from kvrelay_decode.speculation.setup import speculator_for
    from kvrelay_prefill.role import PrefillRole

    def make_roles(engine: Engine, context: WorkerContext) -> list[Role]:
        """Every worker has both roles, since it may be told to switch."""
        prefill, decode = PrefillRole(context), DecodeRole(context)
        engine.speculator = speculator_for(engine, decode.scheduler, settings)
        return [prefill, decode] if name == "prefill" else [decode, prefill]

    _serve(
        name,
        settings.log_name(name) if settings.node_rank else settings.worker_id,
        settings,
        lambda: serve_worker(settings, name, backend, make_roles),
    )


def _serve(
    service: str,
    name: str | None,
    settings: ServiceSettings,
    serve: Callable[[], Coroutine[Any, Any, None]],
) -> None:
    import uvloop

    from kvrelay.telemetry.tracing import flush_spans, start_tracing

    start_logging(name or service, settings.log_level, settings.log_format)
    status = 0
    try:
        start_tracing(service, name or f"{socket.gethostname()}-{os.getpid()}")
        uvloop.run(serve())
    except StartupError as error:
        if settings.log_format == "text":
            raise
        logging.error("%s", error)
        raise SystemExit(1) from error
    except Exception as error:
        if not (reason := gpu_failure(error)):
            raise
        logging.critical("%s", reason)
        status = 1
    flush_spans()
    # A normal exit would wait for a frozen step or a blocked read, and spend a second on torch.
    logging.shutdown()
    os._exit(status)


SERVICES = {
    "gateway": SettingsCommand("gateway", GatewaySettings, run_gateway),
    "encode": SettingsCommand("encode", ServingSettings, run_encode),
    "prefill": SettingsCommand("prefill", WorkerSettings, run_prefill),
    "decode": SettingsCommand("decode", WorkerSettings, run_decode),
}
