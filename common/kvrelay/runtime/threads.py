"""Thread pools with large stacks, for parsing callers' schemas and grammars."""

import threading
from concurrent.futures import ThreadPoolExecutor

# llguidance recurses through a schema, and a stack overflow would end the process. This reserves
# only address space, and is several times what the deepest schema that a gateway accepts needs.
STACK_BYTES = 128 << 20


def deep_threads(count: int, name: str) -> ThreadPoolExecutor:
    threading.stack_size(STACK_BYTES)
    return ThreadPoolExecutor(count, thread_name_prefix=name)
