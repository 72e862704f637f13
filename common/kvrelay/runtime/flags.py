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
    in_words: bool = False
    """Such a tuple may also be written as several words, or by giving the flag again."""
    from_variable: bool = True
    """KVRELAY_<FLAG> sets it too."""


def flag(default: object, description: str, *, secret: bool = False, **options: Any) -> Any:
    """A dataclass field. `options` go to `Flag`. `kind` is the default's type, or str for None."""
    options.setdefault("kind", str if default is None else type(default))
    return field(default=default, repr=not secret, metadata={"flag": Flag(description, **options)})


def port_flag(default: int, what: str) -> Any:
    return flag(default, f"Port for {what}; 0 takes any free one.", low=0, high=MAX_PORT)


def weights_root_flag() -> Any:
    what = "The folder under which an admin key may have adapters and new weights loaded."
    return flag(None, what)


def one_of(*names: str) -> dict[str, str]:
    return {name: name for name in names}


@dataclass(frozen=True, kw_only=True)
class ClusterSettings:
    cluster_cert: str | None = flag(
        None, "PEM certificate for mutual TLS between services, as server and client."
    )
    cluster_key: str | None = flag(None, "The PEM private key of --cluster-cert.")
    cluster_ca: str | None = flag(None, "PEM certificate of the CA that signs each --cluster-cert.")
    cluster_name: str | None = flag(
        None, "The DNS name in the workers' certificates. [default: their IP addresses]"
    )


@dataclass(frozen=True, kw_only=True)
class ServiceSettings(ClusterSettings):
    model: str = flag(DEFAULT_MODEL, "A name on the Hugging Face hub, a folder, or a GGUF file.")
    revision: str | None = flag(None, "The hub branch, tag or commit. [default: main]")
    host: str = flag("127.0.0.1", "Address to listen on.")
    trusted_network: bool = flag(
        False,
        "Whoever can reach this service's ports is trusted, so it may listen beyond loopback "
        "with no API key, with no mutual TLS, or with UCX.",
    )
    log_level: str = flag(
        "info", "The lowest level logged.", choices=one_of("debug", "info", "warning", "error")
    )
    log_format: str = flag("text", "How lines are logged.", choices=one_of("text", "json"))
