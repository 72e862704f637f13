"""Recent responses, kept in this gateway's memory so that a later request can refer to them."""

import re
import reprlib
from collections.abc import Sequence
from typing import NamedTuple

import orjson
from pydantic_core import to_json

from kvrelay.runtime.expiring import ExpiringCache
from kvrelay_gateway.api.http.responses.items import as_items
from kvrelay_gateway.api.http.writer import Json, exact_json
from kvrelay_gateway.errors import ApiError, Problem, at_most
from kvrelay_gateway.inputs.request import MAX_REQUEST_BYTES
from kvrelay_gateway.inputs.validation import type_of

MAX_STORED_BYTES = 128 << 20
STORED_SECONDS = 3600
HOW_TO_DO_WITHOUT = (
    "Have the client send the whole history as input: set store to false (AI SDK, LangChain), or "
    "pass result.to_input_list() or a session instead of an id (Agents SDK)"
)
_UNTYPED_REFERENCE = re.compile(rb'"id": ?"[^"]*"\s*(\}|,\s*"type": ?null)')


class _Stored(NamedTuple):
    """Items are kept as JSON, which is compact and needs no parsing to go into another body."""

    input: bytes
    """All of its input items, with commas between."""
    output: Sequence[bytes]

    @property
    def size(self) -> int:
        return len(self.input) + sum(map(len, self.output))


class StoredResponses:
    """When it is full, the tenant that holds most loses its oldest, so none can flush another's."""

    def __init__(self, most_bytes: int = MAX_STORED_BYTES) -> None:
        self._most_bytes = most_bytes
        self._caches: dict[str, ExpiringCache[_Stored]] = {}

    def get(self, tenant: str, request_id: str) -> _Stored | None:
        cache = self._caches.get(tenant)
        return cache.get(request_id) if cache else None

    def put(self, tenant: str, request_id: str, stored: _Stored) -> None:
        """Only from the event loop."""
        caches = self._caches = {name: each for name, each in self._caches.items() if each.size}
        if tenant not in caches:
            caches[tenant] = ExpiringCache(self._most_bytes, STORED_SECONDS, lambda each: each.size)
        caches[tenant].put(request_id, stored)
        while sum(each.size for each in caches.values()) > self._most_bytes:
            max(caches.values(), key=lambda each: each.size).evict_oldest()


def item_id(prefix: str, request_id: str, index: int) -> str:
    """The id of an output item says where it is stored."""
    return f"{prefix}_{request_id}_{index}"


def may_refer(body: bytes | bytearray) -> bool:
    """Tells without parsing. A letter that is spelt as an escape could be part of either name."""
    named = b'"previous_response_id"' in body or b'"item_reference"' in body
    return named or bool(re.search(rb"\\u00[5-7]", body) or _UNTYPED_REFERENCE.search(body))


def _is_reference(item: object) -> bool:
    """Its type may be left out."""
    given = [name for name, value in item.items() if value] if isinstance(item, dict) else []
    return given == ["id"] or type_of(item) == "item_reference"


class ResponseStore:
    """One tenant's view of the cache."""

    def __init__(
        self, cache: StoredResponses, tenant: str, most_bytes: int = MAX_REQUEST_BYTES
    ) -> None:
        self._cache, self._tenant, self._most_bytes = cache, tenant, most_bytes

    def add(self, request_id: str, input_json: bytes, output: Sequence[Json]) -> None:
        stored = _Stored(input_json[1:-1], list(map(orjson.dumps, output)))
        if stored.size <= self._most_bytes:  # No request could hold a larger one.
            self._cache.put(self._tenant, request_id, stored)

    def expanded(self, fields: Json) -> bytes:
        """The body that the caller would have sent if nothing were stored."""
        given, items, size = as_items(fields.get("input") or []), list[bytes](), 0
        if previous := fields.get("previous_response_id"):
            if not (stored := self._find(str(previous).removeprefix("resp_"))):
                raise _not_found("previous_response_id", previous, "previous_response_not_found")
            items, size = [stored.input, *stored.output], stored.size
        if not isinstance(given, list):
            return to_json(fields)
        for index, item in enumerate(given):
            refers = _is_reference(item)
            items.append(self._item(item.get("id"), index) if refers else to_json(item))
            size, counted = size + len(items[-1]), "has a size in bytes of at least"
            at_most("input", size, self._most_bytes, "with what it refers to", of=counted)
        written = {name: exact_json(value) for name, value in fields.items() if name != "input"}
        return orjson.dumps(written | {"input": orjson.Fragment(b"[%b]" % b",".join(items))})

    def _item(self, id_: object, index: int) -> bytes:
        request_id, _, position = str(id_).partition("_")[2].partition("_")
        if (stored := self._find(request_id)) and position.isdecimal() and len(position) < 9:
            for item in stored.output[int(position) : int(position) + 1]:
                return item
        raise _not_found(f"input.{index}.id", id_, "item_not_found")

    def _find(self, request_id: str) -> _Stored | None:
        return self._cache.get(self._tenant, request_id)


def _not_found(field: str, id_: object, code: str) -> ApiError:
    message = (
        f"{field} is {reprlib.repr(id_)}, which this gateway does not have. Each gateway keeps "
        f"only its own recent responses, in memory. {HOW_TO_DO_WITHOUT}"
    )
    return ApiError(Problem.INVALID, message, field, code)
