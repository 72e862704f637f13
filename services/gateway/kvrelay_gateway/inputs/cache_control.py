"""Reads Anthropic's `cache_control` as OpenAI's `prompt_cache_retention`.

Every prefix is cached anyway, so where the marks stand does not matter. They only say for how long
the conversation's KV is to be preferred.
"""

import re
from collections.abc import Iterable
from typing import Any

RETENTION = r"^(?:in[-_]memory|([0-9]{1,6})([smh]))$"
USUAL_RETENTION_SECONDS, MAX_RETENTION_SECONDS = 300, 24 * 3600
_UNIT_SECONDS = {"s": 1, "m": 60, "h": 3600}


def seconds_of(retention: str | None) -> int:
    if not retention:
        return 0
    if not ((match := re.match(RETENTION, retention)) and match[1]):
        return USUAL_RETENTION_SECONDS
    return min(int(match[1]) * _UNIT_SECONDS[match[2]], MAX_RETENTION_SECONDS)


def with_retention(fields: dict[str, Any]) -> dict[str, Any]:
    """A request's fields, with the longest `ttl` of its marks unless it has a retention."""
    marks = (each["cache_control"] for each in _markable(fields) if each.get("cache_control"))
    ttls = (str(mark.get("ttl")) if isinstance(mark, dict) else "usual" for mark in marks)
    if fields.get("prompt_cache_retention") or not (
        seconds := max(map(seconds_of, ttls), default=0)
    ):
        return fields
    return fields | {"prompt_cache_retention": f"{seconds}s"}


def _markable(fields: dict[str, Any]) -> list[dict[str, Any]]:
    entries = _objects_in(map(fields.get, ("tools", "system", "messages")))
    blocks = _objects_in(entry.get("content") for entry in entries)
    of_results = _objects_in(block.get("content") for block in blocks)
    return [fields, *entries, *blocks, *of_results]


def _objects_in(values: Iterable[object]) -> list[dict[str, Any]]:
    lists = [each for each in values if isinstance(each, list)]
    return [each for listed in lists for each in listed if isinstance(each, dict)]
