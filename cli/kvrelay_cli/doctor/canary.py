"""`kvrelay doctor --canary`: is a short request answered while a long one streams?"""

import secrets
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

from kvrelay_cli.doctor.findings import DoctorSettings, Finding
from kvrelay_cli.http_client import NoAnswerError, ask_gateway, call_gateway, events

PROMPT_TOKENS, SHORT_TOKENS, LONG_TOKENS = 4, 4, 2048
TIMEOUT_SECONDS = 60

_FIX = "raise the workers' --max-num-seqs and --kv-tokens, or add workers"


def check(settings: DoctorSettings) -> Iterator[Finding]:
    try:
        yield _race(settings)
    except NoAnswerError as error:
        yield Finding("FAIL", "canary", f"a request was not answered: {error.reason}", _FIX)


def _race(settings: DoctorSettings) -> Finding:
    context = ask_gateway(settings, "/v1/models")["data"][0]["max_model_len"] or LONG_TOKENS
    long = _request(min(context - PROMPT_TOKENS, LONG_TOKENS)) | {"stream": True}
    with (
        ThreadPoolExecutor(1) as thread,
        call_gateway(settings, "/v1/completions", long, TIMEOUT_SECONDS) as response,
    ):
        short = None
        for event in events(response):
            if event["choices"][0]["finish_reason"]:
                break
            short = short or thread.submit(_time_short_request, settings)
            if short.done():
                text = f"a short request took {short.result():.2f} s while a long one streamed"
                # These events may have waited in a buffer since the long one ended.
                if any(worker["running"] for worker in ask_gateway(settings, "/status")["workers"]):
                    return Finding("ok", "canary", text)
                break
        else:
            return Finding(
                "FAIL", "canary", "the long request was cut off", "read the gateway's log"
            )
    text = f"a short request was still waiting when one of {long['max_tokens']} tokens ended"
    return Finding("FAIL", "canary", text, _FIX)


def _time_short_request(settings: DoctorSettings) -> float:
    began = time.perf_counter()
    ask_gateway(settings, "/v1/completions", _request(SHORT_TOKENS), TIMEOUT_SECONDS)
    return time.perf_counter() - began


def _request(tokens: int) -> dict[str, Any]:
    own = {"prompt": [0] * PROMPT_TOKENS, "cache_salt": secrets.token_hex()}
    return own | {"max_tokens": tokens, "ignore_eos": True}
