"""Which API key a client sends. A key in the environment goes only to the server that it is for."""

import os
from collections.abc import Iterator
from typing import NamedTuple
from urllib.parse import urlsplit

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import read_text
from kvrelay.runtime.network import join_address, key_to_send

_DEFAULT_PORTS = {"http": 80, "https": 443}
_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_RESOLVER = "dns:///"  # gRPC allows this before a host and port.
_KEY_FILE = "KVRELAY_API_KEY_FILE"


class Credential(NamedTuple):
    key: str
    """Empty if there is none to send."""
    withheld: str = ""
    """Why a key in the environment is not sent, to add to the server's refusal."""

    def explain(self, refusal: str) -> str:
        return f"{refusal} ({self.withheld})" if self.withheld else refusal


def credential_for(url: str, given: str | None, *, openai: bool = False) -> Credential:
    """A `given` key is sent to any server. With `openai`, $OPENAI_API_KEY is considered too.

    A gRPC server's `url` begins with https:// if the channel has TLS, and otherwise with http://.
    """
    if given is not None:
        return Credential(key_to_send(given))
    owners = dict.fromkeys(["KVRELAY_API_KEY", _KEY_FILE], _gateway_addresses())
    if openai:
        owners["OPENAI_API_KEY"] = _openai_addresses()
    reasons = []
    for variable, (addresses, description) in owners.items():
        if value := os.environ.get(variable):
            if any(_is_same_server(url, address) for address in addresses):
                is_file = variable == _KEY_FILE
                return _from_file(value) if is_file else Credential(key_to_send(value))
            reasons.append(f"{variable} was not sent, since it is only for {description}")
    return Credential("", "; ".join(reasons))


def listed_keys(text: str) -> Iterator[tuple[int, str]]:
    """Yields each key with its line's number. A line that starts with # is a comment."""
    for number, line in enumerate(text.splitlines(), 1):
        if not line.lstrip().startswith("#"):
            yield from ((number, key) for key in map(str.strip, line.split(",")) if key)


def _from_file(path: str) -> Credential:
    """An unreadable file is reported only if the server turns out to need a key."""
    try:
        keys = (key for _, key in listed_keys(read_text(path, _KEY_FILE)))
        return Credential(key_to_send(next(keys, "")))
    except StartupError as error:
        return Credential("", str(error))


def _gateway_addresses() -> tuple[list[str], str]:
    if named := [name for name in ("KVRELAY_URL", "KVRELAY_ADDRESS") if os.environ.get(name)]:
        return [os.environ[name] for name in named], f"the server in {' and '.join(named)}"
    ports = _port_in("KVRELAY_HTTP_PORT", 8000), _port_in("KVRELAY_GRPC_PORT", 50051)
    return (
        [join_address(host, port) for host in _LOOPBACK for port in ports],
        f"the local gateway on ports {ports[0]} and {ports[1]}, unless KVRELAY_URL or "
        "KVRELAY_ADDRESS names another",
    )


def _openai_addresses() -> tuple[list[str], str]:
    if url := os.environ.get("OPENAI_BASE_URL"):
        return [url], "the server in OPENAI_BASE_URL"
    return ["https://api.openai.com"], "OpenAI, unless OPENAI_BASE_URL names another server"


def _port_in(variable: str, default: int) -> int:
    value = os.environ.get(variable, "").strip()
    return int(value) if value.isdecimal() else default


def _is_same_server(url: str, address: str) -> bool:
    """The host and the port must match, and a key for a server with TLS never travels without."""
    scheme, _, target = url.strip().lower().partition("://")
    their_scheme, _, rest = address.strip().removeprefix(_RESOLVER).rpartition("://")
    if their_scheme.lower() == "https" and scheme != "https":
        return False
    ours = _endpoint(scheme, target.removeprefix(_RESOLVER))
    return ours is not None and ours == _endpoint(their_scheme.lower() or scheme, rest)


def _endpoint(scheme: str, address: str) -> tuple[str, int | None] | None:
    """None unless the address clearly names one host, which no library could parse differently."""
    try:
        parts = urlsplit(f"//{address}")
        if parts.hostname and "@" not in parts.netloc and not parts.netloc.endswith(":"):
            return parts.hostname, parts.port or _DEFAULT_PORTS.get(scheme)
    except ValueError:
        pass
    return None
