"""csrc/api.h in ctypes."""

import ctypes
import functools
import importlib.util
import itertools
from ctypes import POINTER, Structure, c_char_p, c_double, c_float, c_int, c_int32, c_int64
from ctypes import c_void_p as pointer


def _fields(kind: type, names: str) -> list[tuple[str, type]]:
    return [(name, kind) for name in names.split()]


class Batch(Structure):
    _fields_ = (
        *_fields(pointer, "rows tokens positions table_starts blocks sources"),
        *_fields(c_int64, "max_rows max_context"),
    )


class Matrix(Structure):
    _fields_ = (
        *_fields(pointer, "data bias order"),
        *_fields(c_int64, "dtype experts panels depth outputs gated run runs has_zeros"),
    )


class Norm(Structure):
    _fields_ = (*_fields(pointer, "weight bias"), ("epsilon", c_float))


class Routes(Structure):
    _fields_ = (
        *_fields(pointer, "chosen order starts weights"),
        *_fields(c_int64, "experts picks"),
    )


class Section(Structure):
    _fields_ = (
        *_fields(c_int64, "bits first_dim dims first_unit"),
        *_fields(pointer, "magnitudes bounds"),
        ("levels", ctypes.c_uint16 * 32),
    )


class Code(Structure):
    _fields_ = (
        *_fields(pointer, "turn turn_back"),
        *_fields(c_int64, "dims units streams first_scale scaling section_count"),
        ("sections", Section * 2),
    )


class KvLayer(Structure):
    _fields_ = (
        ("data", pointer),
        *_fields(c_int64, "dtype block_bytes block_size slots heads head_dim"),
        ("codes", POINTER(Code) * 2),
    )


class Embed(Structure):
    _fields_ = (
        ("batch", Batch),
        ("table", Matrix),
        *_fields(pointer, "out positions"),
        ("first_token", c_int64),
        ("scale", c_float),
    )


class SelectRows(Structure):
    _fields_ = (("batch", Batch), *_fields(pointer, "x out"), ("width", c_int64))


class Matmul(Structure):
    _fields_ = (
        ("batch", Batch),
        ("weights", Matrix),
        ("norm", Norm),
        ("routes", Routes),
        *_fields(pointer, "x out"),
        *_fields(c_int64, "trips_per_input accumulate activation"),
        ("cap", c_float),
    )


class AddNormed(Structure):
    _fields_ = (("batch", Batch), ("norm", Norm), *_fields(pointer, "x out"), ("width", c_int64))


class Route(Structure):
    _fields_ = (("batch", Batch), ("routes", Routes), ("scores", pointer), ("among_picks", c_int64))


class Combine(Structure):
    _fields_ = (
        ("batch", Batch),
        ("routes", Routes),
        *_fields(pointer, "x out"),
        ("width", c_int64),
    )


class RopeStore(Structure):
    _fields_ = (
        ("batch", Batch),
        ("kv", KvLayer),
        *_fields(pointer, "qkv rotations"),
        ("query_heads", c_int64),
        ("norms", Norm * 2),
        ("rotation_rows", pointer),
    )


class Attend(Structure):
    _fields_ = (
        ("batch", Batch),
        ("kv", KvLayer),
        *_fields(pointer, "qkv out"),
        *_fields(c_int64, "query_heads window"),
        *_fields(c_float, "scale cap"),
    )


OP_KINDS = (Embed, SelectRows, Matmul, AddNormed, Route, Combine, RopeStore, Attend)


class Op(Structure):
    _fields_ = (("kind", c_int64), ("arguments", pointer))


class Draw(Structure):
    _fields_ = (
        *_fields(pointer, "logits penalized shifted shifts allowed given"),
        *_fields(c_int64, "penalized_count shifted_count top_k top_count"),
        ("uniform", c_double),
        *_fields(c_float, "temperature top_p min_p repetition_penalty"),
        ("top_tokens", POINTER(c_int32)),
        ("top_logprobs", POINTER(c_float)),
        *_fields(c_int32, "token rank"),
        ("logprob", c_float),
    )


class Sharing(Structure):
    _fields_ = (("board", pointer), *_fields(c_int64, "seat own_threads most_threads"))


_SIGNATURES: dict[str, tuple[type | None, list[type]]] = {
    "kvk_tier": (c_char_p, [c_int]),
    "kvk_open": (pointer, [c_char_p, POINTER(Sharing)]),
    "kvk_close": (None, [pointer]),
    "kvk_run": (c_int, [pointer, POINTER(Op), c_int64]),
    "kvk_sample": (c_int, [pointer, POINTER(Draw), c_int64, c_int64]),
    "kvk_checksums": (None, [pointer, c_int64, c_int64]),
    "kvk_encode": (None, [POINTER(Code), pointer, pointer, c_int64]),
    "kvk_decode": (None, [POINTER(Code), pointer, pointer, c_int64]),
    "kvk_rest": (None, [pointer]),
    "kvk_progress": (ctypes.c_uint64, [pointer]),
    "kvk_threads": (c_int, [pointer]),
    "kvk_probe_multiply_add": (c_double, [pointer, c_int64, c_int]),
    "kvk_probe_read": (c_double, [pointer, pointer, c_int64, c_int]),
}


def load_library(path: str) -> ctypes.CDLL:
    library = ctypes.CDLL(path)
    for name, (result, arguments) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


@functools.cache
def installed_library() -> ctypes.CDLL | None:
    """None if kvrelay was installed without a C compiler."""
    spec = importlib.util.find_spec("kvrelay_kernels.cpu._library")
    return load_library(spec.origin) if spec and spec.origin else None


def runnable_tiers(library: ctypes.CDLL | None) -> list[str]:
    names = map(library.kvk_tier, itertools.count()) if library else ()
    return [name.decode() for name in itertools.takewhile(bool, names)]
