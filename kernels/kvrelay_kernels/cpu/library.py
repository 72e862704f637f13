"""Loads the C library. cffi reads its interface from the headers, on first use."""

import functools
import importlib.util
import itertools
import re
from pathlib import Path
from typing import Any

SOURCES = Path(__file__).with_name("csrc")


@functools.cache
def ffi() -> Any:
    import cffi  # With its C parser it takes some 40 ms, which most commands need not pay.

    text = "".join((SOURCES / name).read_text() for name in ("api.h", "ops.h"))
    parser = cffi.FFI()
    parser.cdef(re.sub(r"^#(.*\\\n)*.*|^EXPORT", "", text, flags=re.MULTILINE))
    return parser


def library_path() -> str | None:
    """None if kvrelay was installed without a C compiler."""
    spec = importlib.util.find_spec("kvrelay_kernels.cpu._library")
    return spec.origin if spec else None


@functools.cache
def installed_library() -> Any:
    return ffi().dlopen(path) if (path := library_path()) else None


def runnable_backends(library: Any) -> list[str]:
    names = map(library.kvk_backend, itertools.count()) if library else ()
    return [ffi().string(name).decode() for name in itertools.takewhile(bool, names)]


def pointer(array: Any) -> Any:
    """The address of a tensor or of a buffer, which the caller must keep alive."""
    start = array.data_ptr() if hasattr(array, "data_ptr") else ffi().from_buffer(array)
    return ffi().cast("void *", start)
