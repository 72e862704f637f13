"""Settings are dataclasses whose fields describe their own flags. The CLI reads them from here."""

from collections.abc import Mapping
from dataclasses import dataclass, field
from typing import Any

DEFAULT_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
MAX_PORT = 65535
DAY_SECONDS = 86400.0


@dataclass(frozen=True)
class Flag:
    description: str
    kind: type
    low: float | None = None
    high: float | None = None
    choices: Mapping[str, str] | None = None
    """Each accepted spelling, and the value that it stands for."""
    many: bool = False
    """The value is a tuple, written with commas."""
    from_variable: bool = True
    """KVRELAY_<FLAG> sets it too."""


def flag(
    default: object,
    description: str,
    *,
    kind: type | None = None,
    low: float | None = None,
    high: float | None = None,
    choices: Mapping[str, str] | None = None,
    many: bool = False,
    secret: bool = False,
    from_variable: bool = True,
) -> Any:
    """A dataclass field. `kind` is needed only where the default is None."""
    about = Flag(description, kind or type(default), low, high, choices, many, from_variable)
    return field(default=default, repr=not secret, metadata={"flag": about})


def port_flag(default: int, what: str) -> Any:
    return flag(default, f"Port for {what}; 0 takes any free one.", low=0, high=MAX_PORT)


def one_of(*names: str) -> dict[str, str]:
    return {name: name for name in names}


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    cluster_cert: str | None = flag(
        None, "PEM certificate for mutual TLS between services, as server and client.", kind=str
    )
    cluster_key: str | None = flag(None, "Its PEM private key.", kind=str)
    cluster_ca: str | None = flag(None, "PEM authority that signs every service's.", kind=str)
    cluster_name: str | None = flag(
        None, "The DNS name in the workers' certificates. [default: their IP addresses]", kind=str
    )


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(ClusterSettings):
    model: str = flag(DEFAULT_MODEL, "A name on the Hugging Face hub, or a folder.")
    revision: str | None = flag(None, "The hub branch, tag or commit. [default: main]", kind=str)
    host: str = flag("127.0.0.1", "Address to listen on.")
    trusted_network: bool = flag(
        False,
        "Whoever can reach this service's ports is trusted, so it may listen beyond loopback "
        "with no API key, with no mutual TLS, or with UCX.",
    )
    log_level: str = flag(
        "info", "The least that is logged.", choices=one_of("debug", "info", "warning", "error")
    )
    log_format: str = flag("text", "How lines are logged.", choices=one_of("text", "json"))
