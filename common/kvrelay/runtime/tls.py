"""Loads TLS certificates, and checks them at start-up so that a bad one is reported by name."""

import ssl
import tempfile
from typing import NamedTuple

import grpc

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text
from kvrelay.runtime.flags import ClusterSettings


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


class ClusterTls(NamedTuple):
    """Mutual TLS: each end must show a certificate from the cluster's authority."""

    server: grpc.ServerCredentials
    channel: grpc.ChannelCredentials
    name: str | None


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
    identity = read_identity(settings.cluster_cert, settings.cluster_key, "--cluster")
    if not (identity or settings.cluster_ca or settings.cluster_name):
        return None
    if not identity or not settings.cluster_ca:
        raise StartupError("mutual TLS needs --cluster-cert, --cluster-key and --cluster-ca")
    authority = read_authority(settings.cluster_ca, "--cluster-ca")
    return ClusterTls(
        grpc.ssl_server_credentials([identity], authority, require_client_auth=True),
        grpc.ssl_channel_credentials(authority, *identity),
        settings.cluster_name,
    )


def _read_pem(path: str, flag: str) -> bytes:
    text = read_text(path, flag)
    if "-----BEGIN " not in text:
        raise StartupError(f"{flag} {path} is not in PEM form")
    return text.encode("ascii", "ignore")
