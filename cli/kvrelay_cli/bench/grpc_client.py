"""Streams from kvrelay.v1.Inference."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from time import perf_counter

import grpc

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.rpc import CHANNEL_OPTIONS, grpc_channel
from kvrelay.runtime.tls import read_authority
from kvrelay_cli.bench.client import CONNECT_SECONDS, Client, RequestError
from kvrelay_cli.bench.results import Result
from kvrelay_cli.bench.workload import Spec
from kvrelay_cli.terminal import safe_message
from kvrelay_proto.v1 import inference_pb2 as pb
from kvrelay_proto.v1.inference_pb2_grpc import InferenceStub


class GrpcClient(Client):
    @contextlib.asynccontextmanager
    async def open(self, address: str, tls_ca: str | None) -> AsyncIterator[Client]:
        if tls_ca:
            trust = grpc.ssl_channel_credentials(read_authority(tls_ca, "--tls-ca"))
            channel = grpc.aio.secure_channel(address, trust, CHANNEL_OPTIONS)
        else:
            channel = grpc_channel(address)
        self._stub, key = InferenceStub(channel), self.credential.key
        self._metadata = (("authorization", f"Bearer {key}"),) if key else ()
        async with channel:
            try:
                await asyncio.wait_for(channel.channel_ready(), CONNECT_SECONDS)
            except TimeoutError:
                message = f"no answer from grpc://{address} in {CONNECT_SECONDS} s"
                raise StartupError(message) from None
            yield self

    def prepare(self, spec: Spec) -> pb.GenerateRequest:
        options = pb.GenerateOptions(max_tokens=spec.output_tokens, temperature=0, ignore_eos=True)
        request = pb.GenerateRequest(model=self.model or "", options=options)
        if not isinstance(prompt := spec.whole_prompt(), str):
            request.prompt_token_ids.ids.extend(prompt)
        elif self.chat:
            for message in spec.messages():
                request.chat.messages.add(**message)
        else:
            request.prompt = prompt
        return request

    async def stream(self, prepared: pb.GenerateRequest, result: Result) -> str:
        texts = []
        call = self._stub.Generate(prepared, metadata=self._metadata)
        try:
            async for response in call:
                texts.append(response.text)
                if response.HasField("token_id"):
                    result.events.append(perf_counter())
                if response.HasField("usage"):
                    result.prompt_tokens = response.usage.prompt_tokens
                    result.output_tokens = response.usage.completion_tokens
                    result.cached_tokens = response.usage.cached_tokens
        except grpc.aio.AioRpcError as error:
            message = safe_message(f"{error.code().name}: {error.details()}", self.credential.key)
            if error.code() is grpc.StatusCode.UNAUTHENTICATED:
                message = self.credential.explain(message)
            raise RequestError(message) from None
        finally:
            call.cancel()
        if result.output_tokens is None:
            raise RequestError("the stream ended before its answer did")
        return "".join(texts)
