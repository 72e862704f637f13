"""Decides about the fields of a request that are not ours.

Clients add fields all the time, so an unknown one is left out and its name is logged. It is refused
only if it looks like a misspelling of ours, is known to change the answer, or stands in for the
main field of its object, such as a message's content.
"""

import difflib
import functools
import logging
import threading
from collections import defaultdict
from collections.abc import Iterator, Mapping
from typing import Any

from kvrelay_gateway.inputs.foreign_fields import (
    HARMLESS,
    LOOKALIKES,
    MAIN_FIELDS,
    UnsupportedFields,
)

log = logging.getLogger(__name__)

MAX_FIELDS = 256  # Of one object, counted before any of them is looked at.
MAX_LOGGED_NAMES = 256
MAX_NAME_CHARACTERS = 64
_SHORTEST_WITH_TYPO = 4  # Nearly every short name is one letter away from another.
_SHORTEST_WITH_TWO_TYPOS = 10


class FieldError(ValueError):
    """Its message is written to follow the field's name, which is empty for a whole object."""

    def __init__(self, name: str, complaint: str) -> None:
        super().__init__(complaint)
        self.name = name


class IgnoredNames:
    """Logs each name once, up to a limit, since callers choose the names."""

    def __init__(self, kind: str) -> None:
        self._kind = kind
        self._seen: set[str] = set()
        self._lock = threading.Lock()

    def add(self, name: str) -> None:
        name = name[:MAX_NAME_CHARACTERS]
        with self._lock:
            if name in self._seen or len(self._seen) == MAX_LOGGED_NAMES:
                return
            self._seen.add(name)
            log.warning("ignoring the %s %a, here and in later requests", self._kind, name)
            if len(self._seen) == MAX_LOGGED_NAMES:
                log.warning("no further %s will be logged", self._kind)


_ignored = IgnoredNames("unknown field")


def known_fields(
    fields: Mapping[str, Any], ours: frozenset[str], unsupported: UnsupportedFields
) -> dict[str, Any]:
    """Returns those of `fields` that are ours and not null, or raises a FieldError."""
    if len(fields) > MAX_FIELDS:
        raise FieldError("", f"has {len(fields)} fields, above the limit of {MAX_FIELDS}")
    known, unknown = {}, []
    for name, value in fields.items():
        if value is None:
            continue
        if name in ours:
            known[name] = value
        elif rule := unsupported.get(name):
            if not any(_equal(value, neutral) for neutral in rule.neutral):
                instead = f": use {rule.instead}" if rule.instead else ""
                raise FieldError(name, f"is not supported{instead}")
        elif name not in HARMLESS:
            if name not in LOOKALIKES and (meant := near_miss(name, ours)):
                raise FieldError(name, f"is not supported: did you mean {meant}?")
            unknown.append(name)
    for name in unknown:
        if fields[name] and isinstance(fields[name], str | list | dict):
            _check_main_field(name, fields, ours)
        _ignored.add(name)
    return known


def _check_main_field(unknown: str, fields: Mapping[str, Any], ours: frozenset[str]) -> None:
    for main in ours & MAIN_FIELDS.keys():
        if all(fields.get(name) is None for name in MAIN_FIELDS[main] & ours):
            raise FieldError(unknown, f"is not supported, and there is no {main}: use {main}")


def near_miss(name: str, ours: frozenset[str]) -> str | None:
    """The name of ours that differs only in case, separators or a typo, if there is one."""
    if len(name) > MAX_NAME_CHARACTERS:
        return None
    spellings, bare = _spellings(ours), _bare(name)
    shorter = (each for each in _without_a_letter(bare) if len(each) >= _SHORTEST_WITH_TYPO - 1)
    found = {own for each in (bare, *shorter) for own in spellings.get(each, ())}
    return difflib.get_close_matches(name.lower(), found, n=1, cutoff=0)[0] if found else None


@functools.cache
def _spellings(ours: frozenset[str]) -> Mapping[str, set[str]]:
    """Our names, under each spelling that leaves out up to two of their letters.

    Two names that are one typo apart become equal when a letter is left out of one or both, so a
    caller's name costs one look-up for each of its letters.
    """
    spellings = defaultdict[str, set[str]](set)
    for name in ours:
        forms = {_bare(name)}
        typos = (len(name) >= _SHORTEST_WITH_TYPO) + (len(name) >= _SHORTEST_WITH_TWO_TYPOS)
        for _ in range(typos + 1):
            for form in forms:
                spellings[form].add(name)
            forms = {shorter for form in forms for shorter in _without_a_letter(form)}
    return spellings


def _bare(name: str) -> str:
    return "".join(filter(str.isalnum, name.lower()))


def _without_a_letter(name: str) -> Iterator[str]:
    return (name[:index] + name[index + 1 :] for index in range(len(name)))


def _equal(value: object, neutral: object) -> bool:
    """Triton's callers write numbers and booleans as strings."""
    if isinstance(value, str) and isinstance(neutral, int):
        return value.lower() in (str(neutral).lower(), str(float(neutral)))
    return value == neutral
