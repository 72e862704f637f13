"""The parsers that we wrote, each with well-formed examples and the error that it may raise."""

import functools
import io
import json
import struct
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import ExifTags, Image

from kvrelay.cache.keys import KEY_BYTES
from kvrelay.cache.offload.disk import DiskStore
from kvrelay.cache.offload.store import UnusableError
from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.loader.gguf.files import GgufFiles
from kvrelay.loader.gguf.header import read_header
from kvrelay.loader.packed_file import DamagedError, map_packed, write_packed
from kvrelay.media.limits import BadMediaError
from kvrelay.media.pictures import FORMATS, picture_size, read_picture
from kvrelay.runtime.errors import StartupError
from kvrelay_cli.batch.input_file import InputFile
from kvrelay_cli.bench.trace import read_trace
from kvrelay_cli.plan.kinds import read_kinds
from kvrelay_gateway.api.grpc.kserve_tensors import read_inputs
from kvrelay_gateway.api.grpc.protobuf_input import MAX_ENTRIES, read_leading, read_message
from kvrelay_gateway.api.http.bodies import read_chat, read_completion
from kvrelay_gateway.api.http.messages.body import read_messages
from kvrelay_gateway.api.http.responses.body import read_responses
from kvrelay_gateway.errors import ApiError, invalid
from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_gateway.inputs.request import Function, StructuredOutputs
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.tenants.keys import read_callers
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.grammar import GrammarCompiler
from kvrelay_gateway.text.reply_form import ReplyForm, Thinking
from kvrelay_gateway.text.reply_parser import ReplyParser
from kvrelay_gateway.text.tokenizer import Tokenizer
from kvrelay_proto.v1 import inference_pb2, kserve_pb2
from tests.fuzz import requests
from tests.support import models
from tests.support.call_formats import reasoning_of, reply
from tests.support.gguf_files import Contents

SCHEMA = {
    "type": "object",
    "properties": {
        "path": {"type": "string", "pattern": "^[a-z/]{1,9}$", "maxLength": 40},
        "line": {"type": "integer", "minimum": 1, "exclusiveMaximum": 900, "multipleOf": 3},
        "day": {"anyOf": [{"type": "string", "format": "date"}, {"enum": [None, 2.5]}]},
        "parts": {"type": "array", "items": {"$ref": "#/$defs/part"}, "minItems": 1},
    },
    "required": ["path"],
    "additionalProperties": False,
    "$defs": {"part": {"oneOf": [{"const": "all"}, {"type": ["number", "boolean"]}]}},
}
COMBINED = {
    "allOf": [{"$ref": "#/definitions/a~1b"}, {"required": ["x1"]}],
    "patternProperties": {"^x": {"type": "number", "exclusiveMinimum": -0.25, "maximum": 1e3}},
    "properties": {"pair": {"prefixItems": [{"$ref": "#"}, True], "items": False, "maxItems": 2}},
    "definitions": {"a/b": {"type": "object", "nullable": True, "default": {}}},
}
ARGUMENTS = {"path": 'a/"b"\n', "line": 12, "day": None, "parts": ["all", -1.5, True]}
GRAMMARS = [
    'root ::= item ("," ws item){0,3} # A list.\nitem ::= [^\\x00-\\x1f"]+ | "\\u00e9" root?\n'
    "ws ::= [ \\t]*",
    'start: pair+ | "no"i\n?pair: KEY "=" value~1..3 -> one\nKEY.2: /[a-z]\\w{0,8}/i\n'
    'value: %json {"type": "integer"} | ["a".."f"]\n%import common.WS\n%ignore WS',
]
REGEXES = [r"^(?:\d{1,3}\.){3}[^\s\]a-f]+?$", r"(?i)(?P<n>a|\u00e9\x41)*\p{L}{2,}[\w.-]"]
TENANTS = """tenants:
  - &first {name: search, keys: [k-1, k-2], weight: 2.5, admin: true}
  - <<: *first
    name: "chat"
    keys: k-3, k-4
    tokens_per_minute: 60000
    adapters: [sql-*]
"""
TRACES = [
    "TIMESTAMP,ContextTokens,GeneratedTokens\n2023-11-16 18:15:46.6805900,374,44\n"
    "2023-11-16 18:15:50.9951690+01:00,396,109\n",
    'TIMESTAMP;ContextTokens;GeneratedTokens\r\n16/11/2023 6:15:46 PM;"1.374";44\r\n',
    '{"timestamp": 20, "input_length": 700, "output_length": 50, "hash_ids": [0, 1]}\n' * 2,
]


class Parser(NamedTuple):
    parse: Callable
    """It takes bytes."""
    examples: list
    refusal: type | tuple
    """Any other exception is a fault."""


def _text(data):
    return data.decode(errors="replace")


def _encoded(texts):
    return [each.encode() for each in texts]


def _of_file(path, read, examples):
    def parse(data):
        path.write_bytes(data)
        read(path)

    return Parser(parse, examples, StartupError)


@functools.cache
def _compiler(folder):
    return GrammarCompiler(Tokenizer(open_checkpoint(str(models.save_scripted(folder)))), {})


def json_body(folder):
    return Parser(read_json_object, _encoded(map(json.dumps, [SCHEMA, ARGUMENTS])), ValueError)


def _body(data):
    try:
        return read_json_object(data)
    except ValueError as error:
        raise invalid("the body", str(error)) from None


def _of_request(read, example):
    return Parser(lambda data: read(_body(data)), [json.dumps(example).encode()], ApiError)


def completions(folder):
    return _of_request(read_completion, requests.COMPLETION)


def chats(folder):
    return _of_request(read_chat, requests.CHAT)


def responses(folder):
    return _of_request(read_responses, requests.RESPONSES)


def messages(folder):
    return _of_request(read_messages, requests.MESSAGES)


def protobuf(folder):
    def parse(data):
        read_leading(inference_pb2.GenerateRequest, data, "request_id")
        read_message(inference_pb2.GenerateRequest, data + padding)

    # Only a long message is scanned, and two messages together are one.
    padding = inference_pb2.GenerateRequest(prompt="a" * 2 * MAX_ENTRIES).SerializeToString()
    options = {"max_tokens": 9, "temperature": 0.5, "stop": ["a", "b"]}
    request = inference_pb2.GenerateRequest(
        request_id="r", prompt_token_ids={"ids": [1, 300]}, options=options
    )
    return Parser(parse, [request.SerializeToString()], ApiError)


def kserve_tensors(folder):
    kind = kserve_pb2.KserveInferRequest
    text = {"name": "text_input", "datatype": "BYTES", "shape": [1]}
    count = {"name": "max_tokens", "datatype": "INT32", "shape": [1, 1]}
    requests = [
        kind(inputs=[text, count], raw_input_contents=[b"\2\0\0\0Hi", struct.pack("<i", 9)]),
        kind(inputs=[text | {"contents": {"bytes_contents": [b"Hi"]}}]),
    ]
    examples = [each.SerializeToString() for each in requests]
    return Parser(lambda data: read_inputs(read_message(kind, data)), examples, ApiError)


def _of_format(folder, field, examples):
    def parse(data):
        _compiler(folder).compile(StructuredOutputs(**{field: _text(data)}), ReplyForm())

    return Parser(parse, _encoded(examples), ApiError)


def grammars(folder):
    return _of_format(folder, "grammar", GRAMMARS)


def regexes(folder):
    return _of_format(folder, "regex", REGEXES)


def schemas(folder):
    def parse(data):
        structure = StructuredOutputs(json=_body(data))
        _compiler(folder).compile(structure, ReplyForm())

    return Parser(parse, _encoded(map(json.dumps, [SCHEMA, COMBINED])), ApiError)


def continued_json(folder):
    def parse(data):
        _compiler(folder).compile(StructuredOutputs(json=SCHEMA), ReplyForm(begun=_text(data)))

    return Parser(parse, [b'{ "line": 12,\n "path": "a\\/\\u0062", "parts": [true, 1'], ApiError)


def replies(folder):
    """A reply is never refused. An example's first byte chooses the format."""

    def parse(data):
        name = names[sum(data[:1]) % len(names)]
        form = ReplyForm(Thinking.MAY_OPEN, TOOL_FORMATS[name], tools, reasoning=reasoning_of(name))
        parser, text = ReplyParser(form), _text(data[1:])
        for at in range(0, len(text) + 1, 7):
            parser.push(text[at : at + 7], last=at + 7 > len(text))

    names, tools = list(TOOL_FORMATS), [Function(name="edit", parameters=SCHEMA)]
    said = (reply(name, [("edit", ARGUMENTS)], "Hm.", "Yes.") for name in names)
    return Parser(parse, [bytes([n]) + each.encode() for n, each in enumerate(said)], ())


def gguf_header(folder):
    metadata = {"general.alignment": 32, "a.rate": 0.5, "a.sizes": [1, 2], "a.tokens": ["x", "y"]}
    path = Contents("llama", metadata, {"w": np.ones((1, 2), np.float32)}).write(folder / "a.gguf")
    files = GgufFiles(folder, (path.name,))
    return _of_file(path, lambda _: read_header(files, vocabulary=True), [path.read_bytes()])


def disk_blocks(folder):
    def parse(data):
        path.write_bytes(data)
        assert store.read(key, len(block)) == block

    store, key, block = DiskStore(str(folder), "decode"), bytes(KEY_BYTES), bytes(range(64))
    store.write(key, block)
    [path] = store.path.iterdir()
    return Parser(parse, [path.read_bytes()], UnusableError)


def packed_weights(folder):
    def parse(data):
        path.write_bytes(data)
        with path.open("rb") as file:
            assert map_packed(file) == ([None], "digest")

    path, example = folder / "packed", io.BytesIO()
    write_packed(example, [None], lambda: "digest")
    return Parser(parse, [example.getvalue()], DamagedError)


def pictures(folder):
    def parse(data):
        height, width = picture_size(data)
        if height * width < 1 << 22:  # Larger ones rightly need more memory than the cap.
            assert read_picture(data).size == (width, height)

    def saved(form):
        Image.new("RGB", (24, 16), "red").save(file := io.BytesIO(), form, exif=exif)
        return file.getvalue()

    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return Parser(parse, [saved(form) for form in FORMATS], BadMediaError)


def tenants_file(folder):
    def read(path):
        read_callers(GatewaySettings(tenants_file=str(path)))

    return _of_file(folder / "tenants.yaml", read, [TENANTS.encode()])


def key_file(folder):
    def read(path):
        read_callers(GatewaySettings(api_key_file=str(path)))

    text = "# The keys.\nsk-1a2b, sk-3c4d\r\nsk-5e6f\n"
    return _of_file(folder / "keys", read, [text.encode(), text.encode("utf-16")])


def batch_file(folder):
    line = {"custom_id": "1", "method": "POST", "url": "/v1/completions", "body": {"prompt": "a"}}
    text = f"{json.dumps(line)}\n" * 2
    examples = [text.encode(), text.encode("utf-16")]
    return _of_file(folder / "batch.jsonl", lambda path: InputFile(str(path)).close(), examples)


def traces(folder):
    return _of_file(folder / "trace", read_trace, _encoded(TRACES))


def costs_file(folder):
    example = Path(__file__).parents[2] / "benchmarks/fleet/h100.yaml"
    return _of_file(folder / "costs", lambda path: read_kinds(str(path)), [example.read_bytes()])


PARSERS = {
    each.__name__: each
    for each in (
        *(json_body, protobuf, kserve_tensors, grammars, regexes, schemas, continued_json, replies),
        *(completions, chats, responses, messages),
        *(gguf_header, disk_blocks, packed_weights, pictures),
        *(tenants_file, key_file, batch_file, traces, costs_file),
    )
}
