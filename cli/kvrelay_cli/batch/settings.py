from dataclasses import dataclass

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import DAY_SECONDS, flag
from kvrelay_cli.http_client import ClientSettings


@dataclass(frozen=True, kw_only=True)
class BatchSettings(ClientSettings):
    input_file: str = flag("", "Also -i. The requests, in OpenAI's batch format. Required.")
    output_file: str = flag(
        "", "Also -o. Where results are added. Requests that it answers are skipped. Required."
    )
    concurrency: int = flag(32, "The most requests that are open at once.", low=1, high=4096)
    priority: int = flag(
        1000,
        "Each request's priority, unless its own is higher. Lower goes first.",
        low=0,
        high=10**6,
    )
    retry_seconds: float = flag(
        300.0,
        "How long a request is retried while the gateway is busy or away.",
        low=0,
        high=DAY_SECONDS,
    )
    timeout_seconds: float = flag(
        3600.0, "The longest wait for one answer.", low=0.001, high=DAY_SECONDS
    )

    def __post_init__(self) -> None:
        if not (self.input_file and self.output_file):
            raise StartupError("give both files: kvrelay batch -i REQUESTS.jsonl -o RESULTS.jsonl")
