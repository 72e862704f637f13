"""Streams from any OpenAI-compatible server. Events that arrive together share a timestamp."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import perf_counter
from typing import Any

import aiohttp
import orjson

from kvrelay.runtime.errors import StartupError
from kvrelay_cli.bench.client import CONNECT_SECONDS, Client, RequestError
from kvrelay_cli.bench.results import Result
from kvrelay_cli.bench.workload import Spec
from kvrelay_cli.http_session import KEY_REFUSED, http_session
from kvrelay_cli.terminal import safe_message

_MAX_LINE_BYTES = 1 << 20
_WRONG_SHAPE = (ValueError, LookupError, TypeError, AttributeError)
_OPTIONAL_FIELDS = {"temperature": 0, "ignore_eos": True, "stream_options": {"include_usage": True}}


class OpenAiClient(Client):
    @contextlib.asynccontextmanager
    async def open(self, url: str, tls_ca: str | None) -> AsyncIterator[Client]:
        base = url.rstrip("/").removesuffix("/completions").removesuffix("/chat")
        self._base = base.removesuffix("/v1") + "/v1"
        async with http_session(self.credential.key, tls_ca) as self._http:
            await self._look_up_model()
            yield self

    async def _look_up_model(self) -> None:
        url = f"{self._base}/models"
        try:
            async with asyncio.timeout(CONNECT_SECONDS):
                async with self._http.get(url, allow_redirects=False) as response:
                    body = await response.read()
        except (aiohttp.ClientError, OSError) as error:
            reason = self._safe(str(error) or f"nothing in {CONNECT_SECONDS} s")
            raise StartupError(f"no answer from {url}: {reason}") from None
        contexts = {}
        with contextlib.suppress(*_WRONG_SHAPE):
            contexts = {str(m["id"]): m.get("max_model_len") for m in orjson.loads(body)["data"]}
        if self.model is None:
            if len(contexts) != 1:
                found = ", ".join(contexts) or f"HTTP {response.status}: {_message_in(body)}"
                hint = "--api-key" if response.status in KEY_REFUSED else "--model"
                found = self._safe(found, response.status)
                raise StartupError(f"give {hint}, because {url} answers: {found}")
            [self.model] = contexts
        context = contexts.get(self.model)
        self.max_model_len = context if isinstance(context, int) else None

    def prepare(self, spec: Spec) -> bytes:
        body: dict[str, Any] = {
            k: v for k, v in _OPTIONAL_FIELDS.items() if k not in self.omit_fields
        }
        body |= {"model": self.model, "max_tokens": spec.output_tokens, "stream": True}
        if self.chat:
            return orjson.dumps(body | {"messages": spec.messages()})
        return orjson.dumps(body | {"prompt": spec.whole_prompt()})

    async def stream(self, prepared: bytes, result: Result) -> str:
        url = f"{self._base}/chat/completions" if self.chat else f"{self._base}/completions"
        status = 0
        try:
            async with self._http.post(url, data=prepared, allow_redirects=False) as response:
                if (status := response.status) != 200:
                    message = _message_in(await response.read())
                    raise RequestError(f"HTTP {response.status}: {message}")
                return await _read_events(response.content, result)
        except (RequestError, aiohttp.ClientError, OSError) as error:
            raise RequestError(self._safe(str(error) or type(error).__name__, status)) from None
        except _WRONG_SHAPE:
            raise RequestError("an event is not in OpenAI's format") from None

    def _safe(self, message: str, status: int = 0) -> str:
        """For a refused key, it also says why none was sent."""
        message = safe_message(message, self.credential.key)
        return self.credential.explain(message) if status in KEY_REFUSED else message


async def _read_events(content: aiohttp.StreamReader, result: Result) -> str:
    texts: list[str] = []
    rest, done, finished_at, finish_had_text = b"", False, None, False
    while not done and (data := await content.readany()):
        now = perf_counter()
        *lines, rest = (rest + data).split(b"\n")
        if len(rest) > _MAX_LINE_BYTES:
            raise RequestError(f"an event is longer than {_MAX_LINE_BYTES} bytes")
        for line in lines:
            if not line.startswith(b"data:"):
                if line.startswith(b"error:"):  # llama.cpp's own field.
                    raise RequestError(_message_in(line[6:]))
                continue
            payload = line[5:].strip()
            if payload == b"[DONE]":
                done = True
                break
            event = orjson.loads(payload or b"{}")
            if event.get("error") or event.get("object") == "error":
                raise RequestError(_message_in(payload))
            if usage := event.get("usage"):
                result.prompt_tokens = _count(usage.get("prompt_tokens"))
                result.output_tokens = _count(usage.get("completion_tokens"))
                cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens")
                result.cached_tokens = cached if isinstance(cached, int) else None
            for choice in event.get("choices") or ():
                if has_tokens := _has_tokens(choice):
                    result.events.append(now)
                    texts += _reasoning_of(choice) or "", _text_of(choice) or ""
                if reason := choice.get("finish_reason"):
                    if reason in ("abort", "error"):
                        raise RequestError(f"the answer ended with finish_reason {reason}")
                    finished_at, finish_had_text = now, has_tokens
    if finished_at is None and not (done and result.output_tokens):
        raise RequestError("the stream ended before its answer did")
    # A final event with no text counts as a token only if the usage shows that one is missing.
    tokens, seen = result.output_tokens, len(result.events)
    if finished_at and not finish_had_text and tokens and seen in (0, tokens - 1):
        result.events.append(finished_at)
    return "".join(texts)


def _text_of(choice: dict[str, Any]) -> Any:
    return (choice.get("delta") or {}).get("content", choice.get("text"))


def _reasoning_of(choice: dict[str, Any]) -> Any:
    """A server with no parser has it in the text, and so must every server's next turn."""
    delta = choice.get("delta") or {}
    return delta.get("reasoning_content") or delta.get("reasoning")


def _has_tokens(choice: dict[str, Any]) -> bool:
    """A token may have no text, as when it is part of a character."""
    delta, text = choice.get("delta") or {}, _text_of(choice)
    if text or _reasoning_of(choice) or delta.get("tool_calls"):
        return True
    return text == "" and not delta.get("role") and not choice.get("finish_reason")


def _count(value: object) -> int | None:
    return value if isinstance(value, int) and value > 0 else None


def _message_in(body: bytes) -> str:
    with contextlib.suppress(*_WRONG_SHAPE):
        parsed = orjson.loads(body)
        error = parsed.get("error") or parsed
        return str(error.get("message") or error if isinstance(error, dict) else error)
    return body.decode(errors="replace").strip()
