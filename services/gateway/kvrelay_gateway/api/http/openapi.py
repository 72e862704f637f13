"""The OpenAPI document. Its request bodies come from the models that validate them."""

import functools
from collections.abc import Collection, Sequence
from importlib.metadata import version

from pydantic import BaseModel
from pydantic.json_schema import models_json_schema

from kvrelay.worker.names import STATES
from kvrelay_gateway.api.http import admin, bodies
from kvrelay_gateway.api.http.messages.body import MESSAGES_MODELS
from kvrelay_gateway.api.http.middleware import OPEN_PATHS
from kvrelay_gateway.api.http.responses.body import RESPONSES_MODELS
from kvrelay_gateway.api.http.writer import Json
from kvrelay_gateway.errors import Problem
from kvrelay_gateway.inputs.request import BEYOND_ONE_CHOICE

_TEXT: Json = {"type": "string"}
_INTEGER: Json = {"type": "integer"}


def _object(optional: Json | None = None, /, **required: Json) -> Json:
    return {"type": "object", "properties": required | (optional or {}), "required": [*required]}


def _list(items: Json) -> Json:
    return {"type": "array", "items": items}


def _or_null(kind: str) -> Json:
    return {"type": [kind, "null"]}


def _answer(kind: str, **choice: Json) -> Json:
    extras = {"token_ids": _list(_INTEGER), "prompt_token_ids": _list(_INTEGER)}
    extras["stop_reason"] = {"type": ["string", "integer", "null"]}
    finish = {"enum": ["stop", "length", "tool_calls"]}
    choice |= {"index": _INTEGER, "logprobs": _or_null("object"), "finish_reason": finish}
    usage = _object(prompt_tokens=_INTEGER, completion_tokens=_INTEGER, total_tokens=_INTEGER)
    head = {"id": _TEXT, "object": {"const": kind}, "created": _INTEGER, "model": _TEXT}
    return _object(**head, choices=_list(_object(extras, **choice)), usage=usage)


_EVENT = _object({"event": _TEXT}, data=_TEXT)  # In OpenAPI 3.1, a stream has one event's schema.
_ERROR = _object(error=_object(message=_TEXT, type=_TEXT, param=_or_null("string"), code=_TEXT))
_CALL = _object(id=_TEXT, type=_TEXT, function=_object(name=_TEXT, arguments=_TEXT))
_MESSAGE = _object(
    {"reasoning": _TEXT, "tool_calls": _list(_CALL)}, role=_TEXT, content=_or_null("string")
)
_RESPONSE = _object(
    id=_TEXT,
    object={"const": "response"},
    status={"enum": ["completed", "incomplete"]},
    output=_list(_object(id=_TEXT, type=_TEXT)),
    usage=_object(input_tokens=_INTEGER, output_tokens=_INTEGER, total_tokens=_INTEGER),
)
_ANTHROPIC_ERROR = _object(type={"const": "error"}, error=_object(type=_TEXT, message=_TEXT))
_ANTHROPIC_MESSAGE = _object(
    id=_TEXT,
    type={"const": "message"},
    content=_list(_object(type={"enum": ["thinking", "text", "tool_use"]})),
    stop_reason=_TEXT,
    usage=_object(input_tokens=_INTEGER, cache_read_input_tokens=_INTEGER, output_tokens=_INTEGER),
)
_TOKENS = _object(count=_INTEGER, max_model_len=_INTEGER, tokens=_list(_INTEGER))
_MODEL = _object(id=_TEXT, object=_TEXT, created=_INTEGER, max_model_len=_or_null("integer"))
_WORKER = _object(id=_TEXT, state={"enum": [*STATES.values(), "down"]})


@functools.cache
def document() -> Json:
    groups: list[Sequence[type[BaseModel]]] = [*bodies.TOKENIZE_MODELS, [bodies.Detokenizing]]
    groups += [admin.ADMIN_MODELS]
    groups += [bodies.COMPLETION_MODELS, bodies.CHAT_MODELS, RESPONSES_MODELS, MESSAGES_MODELS]
    references, described = models_json_schema(
        [(model, "validation") for group in groups for model in group],
        ref_template="#/components/schemas/{model}",
    )
    schemas = described["$defs"]

    def body(models: Sequence[type[BaseModel]], without: Collection[str] = ()) -> Json:
        parts = [schemas[references[m, "validation"]["$ref"].rpartition("/")[2]] for m in models]
        fields = {k: v for part in reversed(parts) for k, v in part["properties"].items()}
        return {
            "type": "object",
            "properties": {name: fields[name] for name in sorted(fields.keys() - set(without))},
            "required": [name for part in parts for name in part.get("required", ())],
        }

    paths = {
        "/v1/completions": _operation(
            "Continue prompts",
            _answer("text_completion", text=_TEXT),
            body(bodies.COMPLETION_MODELS),
        ),
        "/v1/chat/completions": _operation(
            "Answer a chat", _answer("chat.completion", message=_MESSAGE), body(bodies.CHAT_MODELS)
        ),
        "/v1/responses": _operation(
            "Answer a chat, in the Responses form",
            _RESPONSE,
            body(RESPONSES_MODELS, [*BEYOND_ONE_CHOICE, "max_tokens"]),
        ),
        "/v1/messages": _operation(
            "Answer a chat, in Anthropic's form",
            _ANTHROPIC_MESSAGE,
            body(MESSAGES_MODELS, BEYOND_ONE_CHOICE),
            error="AnthropicError",
        ),
        "/v1/messages/count_tokens": _operation(
            "Count the tokens of such a chat",
            _object(input_tokens=_INTEGER),
            body(MESSAGES_MODELS, [*BEYOND_ONE_CHOICE, "stream"]),
            error="AnthropicError",
        ),
        "/tokenize": _operation(
            "Tokenize a text or a chat", _TOKENS, {"anyOf": [*map(body, bodies.TOKENIZE_MODELS)]}
        ),
        "/detokenize": _operation(
            "Turn tokens into text", _object(prompt=_TEXT), body([bodies.Detokenizing])
        ),
        "/v1/models": _operation(
            "List the model's names, and its adapters", _object(data=_list(_MODEL))
        ),
        "/v1/models/{model}": _operation("Describe the model", _MODEL),
        "/health": _operation("Whether the gateway is alive", _object(status=_TEXT)),
        "/ready": _operation("Whether a request can be served now", _object(status=_TEXT)),
        "/status": _operation("Each worker's state", _object(workers=_list(_WORKER))),
        "/status/probe": _operation(
            "Send KV between two workers", _object(error=_or_null("string")), body([admin.Pair])
        ),
        "/status/links": _operation(
            "Time the links between a worker's ranks",
            _object(links=_list(_object(first=_INTEGER, second=_INTEGER))),
            body([admin.OneWorker]),
        ),
        "/v1/load_lora_adapter": _operation(
            "Load or replace an adapter", _object(digest=_TEXT), body([admin.AdapterFolder])
        ),
        "/v1/unload_lora_adapter": _operation(
            "Unload an adapter", _object(lora_name=_TEXT), body([admin.AdapterName])
        ),
        "/update_weights_from_disk": _operation(
            "Give every worker new weights", _object(weight_version=_TEXT), body([admin.NewWeights])
        ),
        "/metrics": _operation("Metrics, for Prometheus", _TEXT, media="text/plain"),
    }
    name = {"name": "model", "in": "path", "required": True, "schema": _TEXT}
    paths["/v1/models/{model}"]["get"]["parameters"] = [name]
    for path in paths.keys() & set(OPEN_PATHS):
        paths[path]["get"]["security"] = []
    return {
        "openapi": "3.1.0",
        "info": {"title": "kvrelay", "version": version("kvrelay")},
        "paths": paths,
        "security": [{"key": []}, {}],
        "components": {
            "schemas": schemas | {"Error": _ERROR, "AnthropicError": _ANTHROPIC_ERROR},
            "securitySchemes": {"key": {"type": "http", "scheme": "bearer"}},
        },
    }


def _operation(
    summary: str,
    result: Json,
    body: Json | None = None,
    media: str = "application/json",
    error: str = "Error",
) -> Json:
    content = {media: {"schema": result}}
    if body and "stream" in body.get("properties", ()):
        content["text/event-stream"] = {"schema": _EVENT}
    failure = {"application/json": {"schema": {"$ref": f"#/components/schemas/{error}"}}}
    responses = {"200": {"description": "OK", "content": content}} | {
        str(problem.http_status): {"description": problem.name.capitalize(), "content": failure}
        for problem in reversed(Problem)
    }
    operation = {"summary": summary, "responses": responses}
    if body is None:
        return {"get": operation}
    required = {"required": True, "content": {"application/json": {"schema": body}}}
    return {"post": operation | {"requestBody": required}}
