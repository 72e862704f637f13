"""Reads --tenants-file. No message shows any part of a key."""

import difflib
import fnmatch
import re
from collections.abc import Callable, Iterable
from typing import Annotated

from pydantic import BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.yaml_files import read_yaml

MOST_TENANTS = 100_000


def _as_list(given: object) -> object:
    """A text is a list with commas between, as --api-key is."""
    if isinstance(given, str):
        return list(filter(None, map(str.strip, given.split(","))))
    return given or []


def _blank_as_none(given: object) -> object:
    return None if given == "" else given


_Limit = Annotated[Annotated[int, Field(ge=1, le=10**15)] | None, BeforeValidator(_blank_as_none)]


class TenantEntry(BaseModel):
    model_config = ConfigDict(extra="forbid")

    name: str = Field(min_length=1, max_length=100, pattern=r"^\P{C}*$")
    keys: Annotated[list[str], BeforeValidator(_as_list)] = Field(repr=False)
    weight: float = Field(1, ge=0.001, le=1e6)
    tokens_per_minute: _Limit = None
    max_concurrent: _Limit = None
    adapters: Annotated[list[str] | None, BeforeValidator(_as_list)] = None
    admin: bool = False


def read_tenants(path: str) -> list[TenantEntry]:
    source = f"--tenants-file {path}"
    document = read_yaml(path, "--tenants-file", as_text=True)
    listed = document.get("tenants") if isinstance(document, dict) else None
    if not isinstance(listed, list) or not 0 < len(listed) <= MOST_TENANTS:
        raise StartupError(
            f"{source} needs `tenants:`, with a list of 1 to {MOST_TENANTS} under it"
        )
    if stray := document.keys() & TenantEntry.model_fields.keys():
        raise StartupError(f"{source} has {min(stray)} outside any tenant: indent it under one")
    entries: dict[str, TenantEntry] = {}
    for number, fields in enumerate(listed, 1):
        try:
            entry = TenantEntry.model_validate(fields)
        except ValidationError as error:
            raise StartupError(f"in {source}, tenant {number} {_complaint(error)}") from None
        if entries.setdefault(entry.name, entry) is not entry:
            raise StartupError(f"{source} has two tenants named {entry.name!r}")
    return list(entries.values())


def matching(patterns: Iterable[str]) -> Callable[[str], object]:
    """A * in one stands for any characters."""
    return re.compile("|".join([*map(fnmatch.translate, patterns), "(?!)"])).match


def _complaint(error: ValidationError) -> str:
    first = min(error.errors(), key=lambda each: each["type"] == "missing")
    name, why = str(first["loc"][0]) if first["loc"] else "", first["msg"].lower()
    if first["type"] == "extra_forbidden":  # The field itself may be a misplaced key.
        near = difflib.get_close_matches(name, TenantEntry.model_fields, n=1)
        fields = ", ".join(TenantEntry.model_fields)
        return f"has {name}: write {near[0]}" if near else f"has a field that is none of {fields}"
    if first["type"] == "missing":
        return f"has no {name}"
    if not name:
        return "is not a mapping with a name and keys"
    if name == "keys" or not isinstance(first["input"], str):
        return f"has {name} in the wrong form ({why})"
    return f"has {name} {first['input'][:40]!r} ({why})"
