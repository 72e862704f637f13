"""Refuses to start a worker that would listen beyond loopback without authentication."""

from importlib.util import find_spec

from kvrelay.runtime.network import refuse_if_exposed
from kvrelay.worker.settings import ServingSettings


def check_exposure(settings: ServingSettings) -> None:
    """Call it before any port is opened, UCX's included."""
    gaps = {}
    if not settings.cluster_cert:
        gaps["the worker has no mutual TLS"] = "--cluster-cert, --cluster-key and --cluster-ca"
    if settings.transport == "ucx" or (settings.transport == "auto" and find_spec("nixl_cu13")):
        gaps["UCX has no authentication"] = "--transport grpc"
    if gaps:
        danger, fix = ", and ".join(gaps), "give " + ", with ".join(gaps.values())
        refuse_if_exposed(settings.host, settings.trusted_network, danger, fix)
