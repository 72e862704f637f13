"""The blocking client and the asyncio one."""

import asyncio
import os
from collections.abc import AsyncIterator, Callable, Iterator, Sequence
from contextlib import AbstractAsyncContextManager, AbstractContextManager
from typing import Any, Generic, Self, TypeVar, Unpack

import grpc
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

from kvrelay.client import requests, results
from kvrelay.client.errors import AbortedError, InvalidRequestError, typed_errors
from kvrelay.client.requests import ChatOptions, Json, Options, Prompt, SelectOptions
from kvrelay.client.results import Choice, Result, Selection
from kvrelay.runtime.credentials import Credential, credential_for
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.rpc import CHANNEL_OPTIONS
from kvrelay.runtime.tls import read_authority
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub

DEFAULT_ADDRESS = "127.0.0.1:50051"


class _Stream:
    def __init__(self, call: Any, request_id: str, credential: Credential) -> None:
        self.request_id = request_id
        """Known before any response, so that any client can abort the request by it."""
        self._call = call
        self._credential = credential
        self._responses: list[pb.GenerateResponse] = []
        self._cancelled = False

    def cancel(self) -> None:
        """Stops the request on every worker. Leaving a `with` block does too."""
        self._cancelled |= self._call.cancel()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.cancel()

    def _keep(self, response: pb.GenerateResponse) -> Iterator[Choice]:
        if not results.is_keepalive(response):
            self._responses.append(response)
            yield results.choice_from([response])


class Stream(_Stream):
    """A running request. Iterate over it for its deltas, or call `result`, or both."""

    def __iter__(self) -> Iterator[Choice]:
        with typed_errors(self._credential):
            for response in self._call:
                yield from self._keep(response)

    def result(self) -> Result:
        for _ in self:
            pass
        return results.result_from(self._responses)


class AsyncStream(_Stream, AbstractAsyncContextManager["AsyncStream"]):
    """The asyncio form of `Stream`."""

    async def __aexit__(self, *_: object) -> None:
        self.cancel()

    async def __aiter__(self) -> AsyncIterator[Choice]:
        with typed_errors(self._credential):
            while not self._cancelled and (response := await self._read()):
                for piece in self._keep(response):
                    yield piece
        if self._cancelled:
            raise AbortedError("the stream was cancelled")

    async def result(self) -> Result:
        async for _ in self:
            pass
        return results.result_from(self._responses)

    async def _read(self) -> Any:
        try:
            return await self._call.read()
        except asyncio.CancelledError:  # gRPC also raises this when only the call was cancelled.
            if (task := asyncio.current_task()) and task.cancelling():
                raise
            self._cancelled = True
            return None


StreamType = TypeVar("StreamType", Stream, AsyncStream)


class _Client(Generic[StreamType]):
    _grpc: Any
    _stream_type: Callable[[Any, str, Credential], StreamType]

    def __init__(
        self,
        address: str = DEFAULT_ADDRESS,
        *,
        api_key: str | None = None,
        tls: bool | str | os.PathLike[str] = False,
        model: str = "",
        timeout: float | None = None,
    ) -> None:
        """`api_key` defaults to $KVRELAY_API_KEY, if `address` is $KVRELAY_ADDRESS or, with no
        server named in the environment, the local gateway. `tls` is True to trust the system's
        certificate authorities, or the path of one's PEM file. `timeout` is the default deadline
        of a call, in seconds."""
        if address.startswith(("http://", "https://")):
            raise InvalidRequestError(f"address is {address!r}: give the gRPC port, as host:port")
        address = address.removeprefix("grpc://")
        try:
            self._credential = credential_for(f"{'https' if tls else 'http'}://{address}", api_key)
            pem = tls if tls and not isinstance(tls, bool) else None
            authority = read_authority(os.fspath(pem), "the authority") if pem else None
        except StartupError as error:
            raise InvalidRequestError(str(error)) from None
        key = self._credential.key
        self._metadata = [("authorization", f"Bearer {key}")] if key else []
        self._model = model
        self._timeout = timeout
        if tls:
            trusted = grpc.ssl_channel_credentials(authority)
            self._channel = self._grpc.secure_channel(address, trusted, CHANNEL_OPTIONS)
        else:
            self._channel = self._grpc.insecure_channel(address, CHANNEL_OPTIONS)
        self._stub: Any = InferenceStub(self._channel)

    def generate(
        self,
        prompt: Prompt | Sequence[Prompt],
        *,
        timeout: float | None = None,
        **options: Unpack[Options],
    ) -> StreamType:
        """Continues a text, a list of token ids, or each of a list of those."""
        return self._stream(requests.generate_request(prompt, options), timeout)

    def chat(
        self,
        messages: Sequence[Json],
        *,
        timeout: float | None = None,
        **options: Unpack[ChatOptions],
    ) -> StreamType:
        """Generates the next message of a chat, given in OpenAI's format.

        A part of a message may hold a file's bytes, as {"type": "image", "image": BYTES} or
        {"type": "video", "video": BYTES}. A video may also be a list of frames, with "fps".
        """
        return self._stream(requests.chat_request(messages, options), timeout)

    def _stream(self, request: pb.GenerateRequest, timeout: float | None) -> StreamType:
        call = self._call("Generate", request, timeout)
        return self._stream_type(call, request.request_id, self._credential)

    def _call(self, method: str, request: Any, timeout: float | None) -> Any:
        if hasattr(request, "model"):
            request.model = self._model
        timeout = self._timeout if timeout is None else timeout
        trace_context: dict[str, str] = {}
        TraceContextTextMapPropagator().inject(trace_context)
        metadata = [*self._metadata, *trace_context.items()]
        return getattr(self._stub, method)(request, timeout=timeout, metadata=metadata)


class Client(_Client[Stream], AbstractContextManager["Client"]):
    """A blocking client. Threads may share one."""

    _grpc, _stream_type = grpc, Stream

    def select(
        self,
        prompt: Prompt | Sequence[Json],
        candidates: Sequence[str],
        *,
        per_token: bool = False,
        timeout: float | None = None,
        **options: Unpack[SelectOptions],
    ) -> Selection:
        """Scores each candidate as a continuation. `per_token` ranks them by mean logprob."""
        request = requests.select_request(prompt, candidates, per_token, options)
        with typed_errors(self._credential):
            return results.selection_from(self._call("Select", request, timeout), candidates)

    def abort(self, request_id: str, *, timeout: float | None = None) -> None:
        """Ends a request, whichever client, API and gateway it came through."""
        with typed_errors(self._credential):
            self._call("Abort", pb.AbortRequest(request_id=request_id), timeout)

    def close(self) -> None:
        self._channel.close()

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Client[AsyncStream], AbstractAsyncContextManager["AsyncClient"]):
    """The asyncio form of `Client`. Create it on the event loop that will use it."""

    _grpc, _stream_type = grpc.aio, AsyncStream

    async def select(
        self,
        prompt: Prompt | Sequence[Json],
        candidates: Sequence[str],
        *,
        per_token: bool = False,
        timeout: float | None = None,
        **options: Unpack[SelectOptions],
    ) -> Selection:
        request = requests.select_request(prompt, candidates, per_token, options)
        with typed_errors(self._credential):
            return results.selection_from(await self._call("Select", request, timeout), candidates)

    async def abort(self, request_id: str, *, timeout: float | None = None) -> None:
        with typed_errors(self._credential):
            await self._call("Abort", pb.AbortRequest(request_id=request_id), timeout)

    async def close(self) -> None:
        await self._channel.close()

    async def __aexit__(self, *_: object) -> None:
        await self.close()
