"""KServe's tensors, to and from Python values."""

import math
import reprlib
import struct
from collections.abc import Sequence
from typing import Any

from kvrelay_gateway.errors import at_most, invalid
from kvrelay_gateway.inputs.unknown_fields import MAX_FIELDS
from kvrelay_gateway.inputs.validation import check_length
from kvrelay_proto.v1 import kserve_pb2 as pb

MAX_ELEMENTS = 1024

# Each datatype's struct code, and the field that holds it when it is not sent raw.
_NUMBERS = {
    "BOOL": ("?", "bool_contents"),
    "INT32": ("i", "int_contents"),
    "INT64": ("q", "int64_contents"),
    "UINT32": ("I", "uint_contents"),
    "UINT64": ("Q", "uint64_contents"),
    "FP32": ("f", "fp32_contents"),
    "FP64": ("d", "fp64_contents"),
}


def read_inputs(request: pb.KserveInferRequest) -> dict[str, Any]:
    """A tensor of one element becomes that element, and any other a list."""
    inputs, raws = request.inputs, request.raw_input_contents
    check_length("inputs", inputs, MAX_FIELDS)
    if raws and len(raws) != len(inputs):
        raise invalid("raw_input_contents", f"has {len(raws)} entries for {len(inputs)} inputs")
    values = {}
    for index, tensor in enumerate(inputs):
        name = tensor.name[:100]
        check_length(f"{name}'s shape", tensor.shape, 8)
        count = math.prod(tensor.shape)
        at_most(name, abs(count), MAX_ELEMENTS, "the most elements", of="has a size of")
        elements = _elements(name, tensor, count, raws[index] if raws else None)
        if len(elements) != count:
            raise invalid(name, f"does not hold the {count} elements of its shape")
        values[name] = elements[0] if count == 1 else elements
    return values


def add_output(response: pb.KserveInferResponse, name: str, values: Sequence[str | int]) -> None:
    is_text = isinstance(values[0], str)
    response.outputs.add(name=name, datatype="BYTES" if is_text else "UINT32", shape=[len(values)])
    raw = bytearray()
    for value in values:
        data = value.encode() if isinstance(value, str) else b""
        raw += struct.pack("<I", len(data) if is_text else value) + data
    response.raw_output_contents.append(bytes(raw))


def _elements(name: str, tensor: pb.KserveTensor, count: int, raw: bytes | None) -> list[Any]:
    try:
        if tensor.datatype == "BYTES":
            pieces = (
                tensor.contents.bytes_contents[: count + 1] if raw is None else _split(raw, count)
            )
            return [piece.decode() for piece in pieces]
        if tensor.datatype not in _NUMBERS:
            datatype, known = reprlib.repr(tensor.datatype), ", ".join(_NUMBERS)
            raise invalid(name, f"has the datatype {datatype}, not BYTES, {known}")
        code, listed = _NUMBERS[tensor.datatype]
        if raw is None:
            return list(getattr(tensor.contents, listed)[: count + 1])
        return list(struct.unpack(f"<{count}{code}", raw))
    except UnicodeDecodeError:
        raise invalid(name, "is not text in UTF-8") from None
    except struct.error:
        raise invalid(name, f"does not hold the {count} elements of its shape") from None


def _split(raw: bytes, count: int) -> list[bytes]:
    pieces, at = [], 0
    for _ in range(count):
        [size] = struct.unpack_from("<I", raw, at)
        pieces.append(raw[at + 4 : (at := at + 4 + size)])
    if at != len(raw):
        raise struct.error
    return pieces
