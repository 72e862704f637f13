"""Loads TLS certificates, again whenever they change, and reports a bad one by name."""

import ssl
import tempfile
from collections.abc import Callable
from functools import lru_cache
from typing import Any, NamedTuple

import grpc

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text
from kvrelay.runtime.flags import ClusterSettings
from kvrelay.runtime.reloading import Reloaded


class Identity(NamedTuple):
    """A private key and its certificate chain, in PEM."""

    key: bytes
    chain: bytes

    def server_context(self) -> ssl.SSLContext:
        context = ssl.create_default_context(ssl.Purpose.CLIENT_AUTH)
        with tempfile.NamedTemporaryFile() as both:  # ssl reads files only, and no BOM or UTF-16.
            both.write(b"\n".join(self))
            both.flush()
            context.load_cert_chain(both.name, password="")
        return context


class PublicTls:
    """The gateway's certificate. Each new connection gets the latest."""

    def __init__(self, cert: str | None, key: str | None) -> None:
        self.files = Reloaded([cert, key], lambda: read_identity(cert, key, "--tls"))

    def __bool__(self) -> bool:
        return bool(self.files.value)

    def for_http(self) -> ssl.SSLContext:
        context_of = lru_cache(1)(Identity.server_context)

        def use_latest(connection: Any, *_: object) -> None:
            connection.context = context_of(self.files.value)

        (context := context_of(self.files.value)).sni_callback = use_latest
        return context

    def for_grpc(self) -> grpc.ServerCredentials:
        return _server_credentials(lambda: (self.files.value, None))


class ClusterTls:
    """Mutual TLS: each end must show a certificate from the cluster's authority."""

    def __init__(self, settings: ClusterSettings) -> None:
        def read() -> tuple[Identity, bytes, grpc.ChannelCredentials]:
            identity = read_identity(settings.cluster_cert, settings.cluster_key, "--cluster")
            if not identity or not settings.cluster_ca:
                raise StartupError(
                    "mutual TLS needs --cluster-cert, --cluster-key and --cluster-ca"
                )
            authority = read_authority(settings.cluster_ca, "--cluster-ca")
            return identity, authority, grpc.ssl_channel_credentials(authority, *identity)

        paths = settings.cluster_cert, settings.cluster_key, settings.cluster_ca
        self.files, self.name = Reloaded(paths, read), settings.cluster_name

    @property
    def server(self) -> grpc.ServerCredentials:
        return _server_credentials(lambda: self.files.value[:2], mutual=True)

    @property
    def channel(self) -> grpc.ChannelCredentials:
        """Another object once the files have changed. A channel keeps those it was made with."""
        return self.files.value[2]


def read_identity(cert: str | None, key: str | None, prefix: str) -> Identity | None:
    """Reads the files given as the flags `prefix`-cert and `prefix`-key."""
    if not cert and not key:
        return None
    if not cert or not key:
        raise StartupError(f"{prefix}-cert and {prefix}-key go together: give both")
    identity = Identity(_read_pem(key, f"{prefix}-key"), _read_pem(cert, f"{prefix}-cert"))
    try:
        identity.server_context()
    except ssl.SSLError as error:
        raise StartupError(
            f"{prefix}-cert {cert} and {prefix}-key {key} are not a certificate and its "
            f"unencrypted key: {error.reason or error}"
        ) from error
    return identity


def read_authority(path: str, flag: str) -> bytes:
    pem = _read_pem(path, flag)
    try:
        ssl.create_default_context(cadata=pem.decode())
    except ssl.SSLError as error:
        raise StartupError(f"{flag} {path} holds no certificate") from error
    return pem


def cluster_tls(settings: ClusterSettings) -> ClusterTls | None:
    given = settings.cluster_cert, settings.cluster_key, settings.cluster_ca, settings.cluster_name
    return ClusterTls(settings) if any(given) else None


def _server_credentials(
    latest: Callable[[], tuple[Any, bytes | None]], *, mutual: bool = False
) -> grpc.ServerCredentials:
    """`latest` gives an identity, and the authority for clients. gRPC asks at each handshake."""
    used = latest()

    def configuration() -> Any:
        return grpc.ssl_server_certificate_configuration([used[0]], used[1])

    def if_changed() -> Any:
        nonlocal used
        before, used = used, latest()
        return None if used == before else configuration()

    return grpc.dynamic_ssl_server_credentials(configuration(), if_changed, mutual)


def _read_pem(path: str, flag: str) -> bytes:
    text = read_text(path, flag)
    if "-----BEGIN " not in text:
        raise StartupError(f"{flag} {path} is not in PEM form")
    return text.encode("ascii", "ignore")
