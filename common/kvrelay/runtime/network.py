"""Addresses, listening sockets and API keys in headers."""

import contextlib
import ipaddress
import random
import socket

from kvrelay.runtime.errors import StartupError

# Below the ephemeral port ranges of Linux and macOS.
_SPARE_PORTS = range(20_000, 30_000)


def join_address(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    """Whether every address that the name resolves to is a loopback address."""
    try:
        entries = socket.getaddrinfo(host or "0.0.0.0", None)
    except (OSError, UnicodeError) as error:
        raise StartupError(f"--host is {host!r}, which does not resolve: {error}") from error
    return all(ipaddress.ip_address(entry[4][0]).is_loopback for entry in entries)


def refuse_if_exposed(host: str, trusted_network: bool, danger: str, fix: str) -> None:
    """For an unprotected service. `danger` says what it lacks, and `fix` how to add that."""
    if not trusted_network and not is_loopback(host):
        raise StartupError(
            f"--host is {host!r}, which is beyond loopback, and {danger}. Either {fix}, or give "
            "--trusted-network if everyone who can reach its ports is trusted"
        )


def allow_sockets(wanted: int) -> int:
    """Raises the limit on open files towards `wanted`. Returns how many of those are allowed."""
    import resource  # Windows has none, and the Python client imports this file.

    soft, hard = resource.getrlimit(resource.RLIMIT_NOFILE)
    allowed = wanted if hard == resource.RLIM_INFINITY else min(hard, wanted)
    if 0 <= soft < allowed:
        try:
            resource.setrlimit(resource.RLIMIT_NOFILE, (allowed, hard))
        except (OSError, ValueError):
            return soft
    return allowed


def listen(host: str, port: int, flag: str) -> socket.socket:
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        return socket.create_server((host, port), family=family, backlog=2048)
    except OSError as error:
        raise StartupError(f"cannot listen on {host} with {flag} {port}: {error}") from error


def listen_on_spare_port(host: str, flag: str) -> socket.socket:
    """Avoids ephemeral ports, which another socket could be given as soon as this one closes."""
    for port in random.sample(_SPARE_PORTS, 100):
        with contextlib.suppress(StartupError):
            return listen(host, port, flag)
    return listen(host, 0, flag)


def key_to_send(api_keys: str | None) -> str:
    """The first of a comma-separated list of keys, as a gateway's --api-key takes them."""
    key = (api_keys or "").partition(",")[0].strip()
    if not (key.isascii() and key.isprintable()):
        raise StartupError("the API key has a character that no header can carry")
    return key
