"""Threads for work on callers' input."""

import threading
from concurrent.futures import ThreadPoolExecutor

# llguidance recurses through a schema, and an overflow would end the process. This is address
# space, and holds the deepest schema that the gateway admits several times over.
STACK_BYTES = 128 << 20


def deep_threads(count: int, name: str) -> ThreadPoolExecutor:
    threading.stack_size(STACK_BYTES)
    return ThreadPoolExecutor(count, thread_name_prefix=name)
