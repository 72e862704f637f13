"""KServe v2, with the inputs and outputs of Triton's vLLM back end."""

import asyncio
import reprlib
from collections.abc import AsyncIterator, Sequence
from importlib.metadata import version
from typing import Annotated, Literal

from pydantic import BeforeValidator, Field

from kvrelay_gateway.api.answer import Answer, Delta
from kvrelay_gateway.api.frontend import Frontend
from kvrelay_gateway.api.grpc.call import Call
from kvrelay_gateway.api.grpc.kserve_tensors import add_output, read_inputs
from kvrelay_gateway.api.grpc.middleware import Method
from kvrelay_gateway.api.grpc.protobuf_input import read_leading, read_message
from kvrelay_gateway.api.input_pool import Body
from kvrelay_gateway.api.timeline import Timeline
from kvrelay_gateway.errors import ApiError, Problem, invalid
from kvrelay_gateway.inputs.foreign_fields import OF_KSERVE
from kvrelay_gateway.inputs.request import Options, Request
from kvrelay_gateway.inputs.unknown_fields import MAX_FIELDS
from kvrelay_gateway.inputs.validation import (
    JsonObject,
    RequestModel,
    as_list,
    check_length,
    known_to,
    take,
    validate,
)
from kvrelay_proto.v1 import inference_pb2
from kvrelay_proto.v1 import kserve_pb2 as pb

KSERVE = "inference.GRPCInferenceService"
VERSION = "1"
REQUESTS_PER_STREAM = 1024  # With this many open, the stream is not read further.

_EXTRAS = {"finish_reason": "BYTES", "num_input_tokens": "UINT32", "num_output_tokens": "UINT32"}
_OUTPUTS = {"text_output": "BYTES"} | _EXTRAS
_INPUTS = {"text_input": "BYTES", "sampling_parameters": "BYTES", "max_tokens": "INT32"}
_INPUTS |= dict.fromkeys(
    ["stream", "exclude_input_in_output", *(f"return_{n}" for n in _EXTRAS)], "BOOL"
)
_CONFIG_TYPES = {"BOOL": 1, "UINT32": 4, "INT32": 8, "BYTES": 13}


class _Inputs(RequestModel):
    text_input: str
    stream: bool = False
    exclude_input_in_output: bool | None = None
    sampling_parameters: JsonObject = Field({})
    return_finish_reason: bool = False
    return_num_input_tokens: bool = False
    return_num_output_tokens: bool = False


class _Spellings(RequestModel):
    """Options as Triton's callers write them."""

    structured_outputs: JsonObject | None = None
    stop_token_ids: Annotated[list[int], BeforeValidator(as_list)] = Field([])
    return_logprobs: Literal[False] = False
    return_cumulative_logprob: Literal[False] = False


class KserveService:
    def __init__(self, frontend: Frontend) -> None:
        self._frontend = frontend
        self.methods = {
            "ServerLive": Method(self._live, pb.KserveQuery, needs_key=False),
            "ServerReady": Method(self._ready, pb.KserveQuery, needs_key=False),
            "ModelReady": Method(self._ready, pb.KserveQuery, needs_key=False),
            "ServerMetadata": Method(self._server_metadata, pb.KserveQuery),
            "ModelMetadata": Method(self._model_metadata, pb.KserveQuery),
            "ModelConfig": Method(self._model_config, pb.KserveQuery),
            "ModelInfer": Method(self._infer),
            "ModelStreamInfer": Method(self._stream_infer, streams_in=True),
        }

    async def _live(self, query: pb.KserveQuery, call: Call) -> pb.KserveVerdict:
        return pb.KserveVerdict(yes=True)

    async def _ready(self, query: pb.KserveQuery, call: Call) -> pb.KserveVerdict:
        known = query.name in ("", *self._frontend.model_names) and query.version in ("", VERSION)
        return pb.KserveVerdict(yes=known and not self._frontend.cluster.readiness_error())

    async def _server_metadata(self, query: pb.KserveQuery, call: Call) -> pb.KserveServerMetadata:
        extensions = ["model_configuration", "parameters"]
        return pb.KserveServerMetadata(
            name="kvrelay", version=version("kvrelay"), extensions=extensions
        )

    async def _model_metadata(self, query: pb.KserveQuery, call: Call) -> pb.KserveModelMetadata:
        name = self._model(query.name, query.version, call)
        metadata = pb.KserveModelMetadata(name=name, versions=[VERSION], platform="kvrelay")
        for name, datatype in _INPUTS.items():
            metadata.inputs.add(name=name, datatype=datatype, shape=[1])
        for name, datatype in _OUTPUTS.items():
            metadata.outputs.add(name=name, datatype=datatype, shape=[-1])
        return metadata

    async def _model_config(self, query: pb.KserveQuery, call: Call) -> pb.KserveModelConfig:
        config = pb.KserveModelConfig.Config(name=self._model(query.name, query.version, call))
        config.backend, config.model_transaction_policy.decoupled = "kvrelay", True
        for name, datatype in _INPUTS.items():
            port = config.input.add(name=name, data_type=_CONFIG_TYPES[datatype], input_dims=[1])
            port.optional = name != "text_input"
        for name, datatype in _OUTPUTS.items():
            config.output.add(name=name, data_type=_CONFIG_TYPES[datatype], output_dims=[-1])
        return pb.KserveModelConfig(config=config)

    async def _infer(self, body: Body, call: Call) -> pb.KserveInferResponse:
        head = _head(body.data)
        with self._frontend.timeline("text_completion", call.headers, call.tenant()) as timeline:
            answer, wanted = await self._submit(body, call, timeline, may_stream=False)
            with answer:
                [response] = [each async for each in _responses(head, answer, *wanted)]
        return response

    async def _stream_infer(self, messages: AsyncIterator[bytes], call: Call) -> None:
        room = asyncio.Semaphore(REQUESTS_PER_STREAM)
        try:
            async with asyncio.TaskGroup() as running:
                async for data in messages:
                    task = running.create_task(self._stream_one([data], call))
                    task.add_done_callback(lambda _: room.release())
                    del data  # The stream may now be idle for hours.
                    await room.acquire()
        except ExceptionGroup as errors:
            raise errors.exceptions[0] from None

    async def _stream_one(self, message: list[bytes], call: Call) -> None:
        """Pops the message from its list, so that it is freed once it has been parsed."""
        head = _head(message[0])
        try:
            with self._frontend.timeline(
                "text_completion", call.headers, call.tenant()
            ) as timeline:
                (body := Body(self._frontend.input_pool, call.tenant())).hold(message.pop())
                answer, wanted = await self._submit(body, call, timeline, may_stream=True)
                with answer:
                    async for response in _responses(head, answer, *wanted):
                        await call.write(pb.KserveStreamResponse(infer_response=response), answer)
            return
        except ApiError as error:
            last = pb.KserveStreamResponse(error_message=str(error))
        last.infer_response.CopyFrom(_response(head, final=True))
        await call.write(last)

    async def _submit(
        self, body: Body, call: Call, timeline: Timeline, *, may_stream: bool
    ) -> tuple[Answer, tuple[list[str], bool]]:
        """Also returns the extra outputs that were asked for, and whether to stream."""

        def read() -> tuple[Request, tuple[list[str], bool]]:
            request = read_message(pb.KserveInferRequest, body.take())
            self._model(request.model_name, request.model_version, call)
            asked, inputs, extras = _read(request)
            if inputs.stream and not may_stream:
                raise invalid("stream", "needs ModelStreamInfer")
            return asked, (extras, inputs.stream)

        with body:
            return await self._frontend.submit(read, body.size, timeline, call.tenant())

    def _model(self, name: str, wanted: str, call: Call) -> str:
        if wanted not in ("", VERSION):
            message = f"the model's version is {reprlib.repr(wanted)}, but only {VERSION} is served"
            raise ApiError(Problem.NOT_FOUND, message)
        self._frontend.adapter_for(name, call.tenant())
        return name or self._frontend.model_names[0]


def _head(data: bytes | bytearray) -> pb.KserveInferRequest:
    """Reads only the model name and id, which even a refusal must repeat."""
    return read_leading(pb.KserveInferRequest, data, "model_name", "id")


def _read(request: pb.KserveInferRequest) -> tuple[Request, _Inputs, list[str]]:
    """Options may come as parameters, in sampling_parameters, or as tensors. The later wins."""
    tensors = known_to((_Inputs, _Spellings, Options), read_inputs(request), OF_KSERVE)
    inputs = take(_Inputs, tensors)
    check_length("parameters", request.parameters, MAX_FIELDS)
    fields = {
        name: value
        for name, parameter in request.parameters.items()
        for _, value in parameter.ListFields()
        if not name.startswith("triton_")
    }
    excluded = inputs.exclude_input_in_output
    fields["echo"] = not (inputs.stream if excluded is None else excluded)
    fields |= inputs.sampling_parameters
    if misplaced := fields.keys() & _Inputs.model_fields.keys():
        raise invalid(min(misplaced), "is an input tensor, not a parameter")
    fields = known_to((_Inputs, _Spellings, Options), fields, OF_KSERVE) | tensors
    fields |= take(_Spellings, fields).model_dump(exclude_defaults=True)
    options = validate(Options, fields)
    for name in ("logprobs", "prompt_logprobs", "return_token_ids", "return_timing"):
        if getattr(options, name) is not Options.model_fields[name].default:
            raise invalid(name, "has no output in KServe; kvrelay.v1.Inference has")
    check_length("outputs", request.outputs, len(_OUTPUTS))
    named = {output.name for output in request.outputs}
    if unknown := named - _OUTPUTS.keys():
        raise invalid(
            "outputs", f"has {reprlib.repr(min(unknown))}, not one of {', '.join(_OUTPUTS)}"
        )
    extras = [name for name in _EXTRAS if name in named or getattr(inputs, f"return_{name}")]
    return Request(request.model_name, [inputs.text_input], options), inputs, extras


async def _responses(
    request: pb.KserveInferRequest, answer: Answer, extras: Sequence[str], streamed: bool
) -> AsyncIterator[pb.KserveInferResponse]:
    """Yields a response for each token, or one in all. Tensors have an element for each choice."""
    finishes, unfinished = ["None"] * answer.choices, answer.choices
    texts: list[list[str]] = [[] for _ in finishes]
    async for items in answer:
        for delta in (item for item in items if isinstance(item, Delta)):
            texts[delta.choice].append(delta.text)
            if delta.finish:
                cut_short = delta.finish == inference_pb2.FINISH_REASON_LENGTH
                finishes[delta.choice] = "length" if cut_short else "stop"
                unfinished -= 1
            if streamed or not unfinished:
                values: dict[str, Sequence[str | int]] = {
                    "text_output": ["".join(pieces) for pieces in texts],
                    "finish_reason": finishes,
                    "num_input_tokens": [answer.prompt_tokens],
                    "num_output_tokens": [len(pieces) if delta.token else 0 for pieces in texts],
                }
                response = _response(request, final=not unfinished)
                if not unfinished:
                    fingerprint = response.parameters["system_fingerprint"]
                    fingerprint.string_param = answer.system_fingerprint
                if answer.weight_version and not unfinished:
                    response.parameters["weight_version"].string_param = answer.weight_version
                if answer.numerics_changed and not unfinished:
                    response.parameters["numerics_changed"].bool_param = True
                for name in ("text_output", *extras):
                    add_output(response, name, values[name])
                texts = [[] for _ in finishes]
                yield response


def _response(request: pb.KserveInferRequest, final: bool) -> pb.KserveInferResponse:
    response = pb.KserveInferResponse(
        model_name=request.model_name, model_version=VERSION, id=request.id
    )
    response.parameters["triton_final_response"].bool_param = final
    return response
