from dataclasses import dataclass
from typing import Any

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.flags import flag
from kvrelay_cli.http_client import ClientSettings
from kvrelay_cli.options import flag_name


def _count(description: str, low: int = 1) -> Any:
    return flag(None, description, kind=int, low=low, high=1_000_000, from_variable=False)


def _amount(description: str) -> Any:
    return flag(None, description, kind=float, low=0.0001, high=10_000_000)


@dataclass(frozen=True, kw_only=True)
class PlanSettings(ClientSettings):
    costs: tuple[str, ...] | None = flag(
        None,
        "Files from `kvrelay plan measure`. [default: the steps so far of the workers at --url]",
        kind=str,
        many=True,
        in_words=True,
    )
    rate: float | None = _amount("Requests a second. [default: the trace's]")
    prompt_tokens: int | None = _count("The length of each prompt.")
    output_tokens: int | None = _count("The length of each answer.")
    shared_tokens: int | None = _count("How many tokens all prompts begin with.", low=0)
    trace: str | None = flag(None, "An Azure or Mooncake trace, in place of those three.", kind=str)
    length_scale: float | None = _amount("Multiplies the trace's lengths.")
    max_ttft_ms: float | None = _amount("The target for a request's first token.")
    max_mean_gap_ms: float | None = _amount("The target for its mean time between tokens.")
    attainment: float = flag(
        0.9, "The share of requests that must meet them.", low=0.01, high=0.999
    )
    prefill: int | None = _count("With --decode, judge these pools instead of searching.", low=0)
    decode: int | None = _count("See --prefill.")
    values: str | None = flag(None, "Also write the Helm values to this file.", kind=str)
    plot: str | None = flag(
        None, "Draw the deployments that were tried, as PNG, SVG or PDF.", kind=str
    )

    def __post_init__(self) -> None:
        for name in ("rate", "prompt_tokens", "output_tokens") if not self.trace else ():
            if getattr(self, name) is None:
                raise StartupError(f"a load needs {flag_name(name)}, unless it is a --trace")
        for name in ("prompt_tokens", "output_tokens", "shared_tokens") if self.trace else ():
            if getattr(self, name) is not None:
                raise StartupError(f"--trace cannot be used with {flag_name(name)}")
        if self.length_scale and not self.trace:
            raise StartupError("--length-scale needs --trace")
        if (self.shared_tokens or 0) > (self.prompt_tokens or 0):
            shared, prompt = self.shared_tokens, self.prompt_tokens
            raise StartupError(f"--shared-tokens is {shared}, above --prompt-tokens {prompt}")
        if not self.max_ttft_ms:
            raise StartupError("a plan needs --max-ttft-ms, or any queue would do")
        if (self.prefill is None) != (self.decode is None):
            raise StartupError("--prefill and --decode go together; --prefill 0 is colocated")
        if self.plot and not self.plot.lower().endswith((".png", ".svg", ".pdf")):
            raise StartupError(f"--plot is {self.plot}, which does not end in .png, .svg or .pdf")


@dataclass(frozen=True, kw_only=True)
class MeasureSettings(ClientSettings):
    output: str = flag("costs.yaml", "The file to write.", from_variable=False)
    seconds: float = flag(
        60.0,
        "For how long to load the cluster. 0 sends nothing, and takes the workers' steps so far.",
        low=0,
        high=3600,
        from_variable=False,
    )
