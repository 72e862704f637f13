from dataclasses import dataclass
from typing import Any

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import flag, one_of
from kvrelay_cli.options import flag_name

_CONFLICTS = (
    ("concurrency", "rate"),
    ("concurrency", "search"),
    ("concurrency", "time_scale"),
    ("rate", "time_scale"),
    ("trace", "prompt_tokens"),
    ("trace", "output_tokens"),
    ("trace", "seed"),
    ("turns", "rate"),
    ("turns", "search"),
    ("turns", "trace"),
)
_NEEDS_ONE_OF = {
    "time_scale": ("trace",),
    "length_scale": ("trace",),
    "clip": ("trace",),
    "seed": ("rate", "search", "turns"),
    **dict.fromkeys(("system_tokens", "tools", "tool_result_tokens", "pause_seconds"), ("turns",)),
    "search": ("max_ttft_ms", "max_mean_gap_ms"),
    "attainment": ("max_ttft_ms", "max_mean_gap_ms"),
}


def _count(description: str, low: int = 1, many: bool = False) -> Any:
    return flag(None, description, kind=int, low=low, high=1_000_000, many=many)


def _amount(description: str, many: bool = False) -> Any:
    return flag(None, description, kind=float, low=0.0001, high=10_000_000, many=many)


@dataclass(frozen=True, kw_only=True)
class BenchSettings:
    """Flags that apply only to some loads default to None, so that other loads can refuse them."""

    url: str = flag("http://127.0.0.1:8000", "An OpenAI-compatible server, or grpc://HOST:PORT.")
    model: str | None = flag(None, "The served name. [default: from /v1/models]", kind=str)
    api_key: str | None = flag(
        None,
        "Bearer token. [default: $KVRELAY_API_KEY or $OPENAI_API_KEY, each for its own server]",
        kind=str,
        secret=True,
        from_variable=False,
    )
    tls_ca: str | None = flag(
        None,
        "PEM authority of the server's certificate. With it, grpc:// uses TLS. "
        "[default: the system's]",
        kind=str,
    )
    api: str = flag("completions", "The route to load.", choices=one_of("completions", "chat"))
    omit_fields: tuple[str, ...] | None = flag(
        None,
        "Fields that the server refuses.",
        kind=str,
        choices=one_of("ignore_eos", "stream_options", "temperature"),
        many=True,
    )
    text_prompts: bool = flag(False, "Send words, not token ids. Chats and --turns always do.")
    max_token_id: int | None = _count("The highest id in a prompt. [default: 10000]", low=100)
    max_model_len: int | None = _count("The server's context. [default: from /v1/models]", low=2)

    requests: int | None = _count(
        "Requests in each run. [default: 5 for each stream (1 with --turns), "
        "100 at a rate, or the whole trace]"
    )
    prompt_tokens: int | None = _count("The length of each prompt. [default: 256]")
    output_tokens: int | None = _count("The length of each answer. [default: 64]")
    concurrency: tuple[int, ...] | None = _count(
        "Keep this many streams open. A list sweeps. [default: 4, or fewer --requests]", many=True
    )
    rate: tuple[float, ...] | None = _amount(
        "Mean arrivals a second, Poisson or the trace's. A list sweeps.", many=True
    )
    seed: int | None = flag(
        None, "Fixes Poisson arrivals and pauses, but never prompts. [default: 0]", kind=int, low=0
    )
    trace: str | None = flag(None, "Replay this Azure or Mooncake file.", kind=str)
    time_scale: float | None = _amount("Multiplies the trace's times: 2 is half the rate.")
    length_scale: float | None = _amount("Multiplies the trace's prompt and answer lengths.")
    clip: bool = flag(False, "Shorten the trace's requests that do not fit the context.")

    turns: int | None = flag(
        None,
        "Make each of --requests an agent's conversation of so many turns.",
        kind=int,
        low=2,
        high=1000,
    )
    system_tokens: int | None = _count("The system prompt that agents share. [default: 1024]")
    tools: int | None = flag(
        None,
        "Tools defined after the system prompt, of about 100 tokens each. [default: 8]",
        kind=int,
        low=0,
        high=1024,
    )
    tool_result_tokens: int | None = _count("What each later turn adds. [default: 128]")
    pause_seconds: float | None = flag(
        None, "The mean time that a tool takes. [default: 1]", kind=float, low=0, high=3600
    )

    max_ttft_ms: float | None = _amount("Target for the time from due to first token.")
    max_mean_gap_ms: float | None = _amount("Target for a request's mean gap between tokens.")
    attainment: float | None = flag(
        None, "The share that must meet the targets. [default: 0.9]", kind=float, low=0.01, high=1
    )
    search: bool = flag(False, "Find the highest rate that meets the targets, from --rate.")

    warmup: int = flag(2, "Short requests to send first, unmeasured.", low=0, high=10_000)
    timeout_seconds: float = flag(600.0, "The longest a request may take.", low=0.001, high=86400)
    label: str | None = flag(None, "Names this server in plots and comparisons.", kind=str)
    report: str | None = flag(None, "Write a JSON report to this file.", kind=str)
    plots: str | None = flag(None, "Draw plots in this folder.", kind=str)

    def __post_init__(self) -> None:
        for one, other in _CONFLICTS:
            if self._has(one) and self._has(other):
                raise StartupError(f"{flag_name(one)} cannot be used with {flag_name(other)}")
        for name, needed in _NEEDS_ONE_OF.items():
            if self._has(name) and not any(map(self._has, needed)):
                raise StartupError(f"{flag_name(name)} needs {' or '.join(map(flag_name, needed))}")
        if self.max_token_id and self.sends_text:
            raise StartupError(
                "--max-token-id cannot be used with --text-prompts, --turns or --api chat"
            )
        if self.search and self.rate and len(self.rate) > 1:
            raise StartupError(f"--search starts from one --rate, not {len(self.rate)}")

    @property
    def sends_text(self) -> bool:
        return self.text_prompts or self.api == "chat" or self.turns is not None

    def _has(self, name: str) -> bool:
        return getattr(self, name) is not None and getattr(self, name) is not False


@dataclass(frozen=True, kw_only=True)
class CompareSettings:
    reports: tuple[str, ...]
    plots: str | None = flag(None, "Draw plots in this folder.", kind=str)
