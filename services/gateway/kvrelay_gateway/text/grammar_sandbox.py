"""A process in which llguidance tries callers' grammars.

Its own limits count steps, and one step of combining a few regexes can take gigabytes. This module
imports little else, which keeps the process small and quick to start.
"""

import functools
from typing import Any

from llguidance import LLMatcher, LLParserLimits, LLTokenizer, TokenizerWrapper

from kvrelay.runtime.sandboxed import Answers, serve
from kvrelay.runtime.threads import deep_threads
from kvrelay.text.matchers import new_matcher


class _Bytes:
    eos_token_id = bos_token_id = None

    def __init__(self, first_id: int) -> None:
        self._first_id = first_id
        self.tokens = [b""] * first_id + [bytes([byte]) for byte in range(256)]

    def __call__(self, text: bytes) -> list[int]:
        return [self._first_id + byte for byte in text]


@functools.cache
def byte_tokenizer(first_byte_id: int) -> LLTokenizer:
    """A tokenizer with ids for the markers and then the bytes, far smaller than the model's."""
    return LLTokenizer(TokenizerWrapper(_Bytes(first_byte_id)), slices=[])


def _error_in(grammar: str, first_byte_id: int | None) -> str:
    if first_byte_id is None:
        return LLMatcher.validate_grammar(grammar, limits=LLParserLimits(verbose_errors=False))
    return new_matcher(byte_tokenizer(first_byte_id), grammar).get_error()


def _main() -> None:
    thread = deep_threads(1, "grammar")

    def run(job: dict[str, Any], given: bytes) -> Answers:
        error = thread.submit(_error_in, given.decode(), job["first_byte_id"]).result()
        yield "done", error.encode()

    serve(run)


if __name__ == "__main__":
    _main()
