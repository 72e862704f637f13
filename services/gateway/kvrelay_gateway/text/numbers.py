"""Keeps a schema's numbers exact. llguidance reads them as floats, and not always the nearest."""

import decimal
import json
import math
from collections.abc import Iterator
from decimal import Decimal
from fractions import Fraction
from typing import Any, TypeGuard

from kvrelay_gateway.text.lark import unenforceable
from kvrelay_gateway.text.schema_tree import Schema, transformed, types_of

_LOWER = ("minimum", "exclusiveMinimum")
_UPPER = ("maximum", "exclusiveMaximum")
BOUNDS = _LOWER + _UPPER

# llguidance reads a number exactly if it is within these.
_LARGEST_INTEGER = 2**53
_MOST_DIGITS = 15
_LARGEST_EXPONENT = 22
_LARGEST_BOUND = 10**40
_LEAST_BOUND_EXPONENT = -40  # llguidance nests a group of its regex for each decimal place.


def is_number(value: Any) -> TypeGuard[float]:
    return isinstance(value, int | float) and not isinstance(value, bool)


def rounded_in(value: Any) -> float | None:
    """Finds a float above 2^53, which may stand for an integer that it does not equal."""
    huge = (n for n in _numbers_in(value) if isinstance(n, float) and abs(n) > _LARGEST_INTEGER)
    return next(huge, None)


def needs_exactness(node: Schema) -> bool:
    """Whether llguidance could get a number wrong that this node itself asks for."""
    listed = _numbers_in([node.get("const"), node.get("enum")])
    return not all(map(_is_read_exactly, listed)) or has_only_huge_numbers(node)


def has_only_huge_numbers(node: Schema) -> bool:
    return any(
        is_number(bound := node.get(key)) and _sign(key) * bound >= _LARGEST_INTEGER
        for key in BOUNDS
    )


def as_json_rule(schema: Schema) -> str:
    """With bounds narrowed to what llguidance reads exactly, and no number that it does not."""
    return f"%json {json.dumps(transformed(schema, _approximated), ensure_ascii=False)}"


def spelling_of(number: float, node: Schema) -> str | None:
    """None if the node's type, bounds or `multipleOf` rule the number out."""
    exact, types = _exact(number), types_of(node)
    if not ("number" in types or ("integer" in types and exact.denominator == 1)):
        return None
    for sign, bound, exclusive in _bounds_of(node):
        if sign * (exact - _exact(bound)) < 0 or (exclusive and exact == _exact(bound)):
            return None
    if is_number(step := node.get("multipleOf")) and step and exact % _exact(step):
        return None
    return str(exact) if exact.denominator == 1 else repr(number)


def huge_integers(node: Schema) -> str | None:
    """A Lark terminal for integers within the bounds of a node that has only huge numbers."""
    ends: dict[int, list[int]] = {1: [], -1: []}
    for sign, bound, exclusive in _bounds_of(node):
        if isinstance(bound, float) and abs(bound) > _LARGEST_INTEGER:
            bound = math.nextafter(bound, sign * math.inf)  # It may have been rounded either way.
        inward = math.floor(sign * bound) + 1 if exclusive else math.ceil(sign * bound)
        ends[sign].append(inward)
    sign = 1 if max(ends[1], default=0) >= _LARGEST_INTEGER else -1
    least = max(ends[sign])
    if least > _LARGEST_BOUND or "multipleOf" in node:
        why = "go with multipleOf" if "multipleOf" in node else "be beyond 10^40"
        raise unenforceable(f"a bound that admits only numbers beyond 2^53 cannot {why}")
    most = min([-end for end in ends[-sign]] + [_LARGEST_BOUND * 10]) if ends[-sign] else least * 10
    ranges = (
        [
            _between(str(max(least, 10 ** (digits - 1))), str(min(most, 10**digits - 1)))
            for digits in range(len(str(least)), len(str(most)) + 1)
        ]
        if least <= most
        else []
    )
    return f"/{'-' * (sign < 0)}({'|'.join(ranges)})/" if ranges else None


def _between(low: str, high: str) -> str:
    """A regex for the strings of digits from one to another of the same length."""
    rest = len(low) - 1
    if low == high:
        return low
    if low[1:] == "0" * rest and high[1:] == "9" * rest:
        return f"[{low[0]}-{high[0]}][0-9]{{{rest}}}"
    if low[0] == high[0]:
        return low[0] + _between(low[1:], high[1:])
    ranges = [(low, low[0] + "9" * rest), (high[0] + "0" * rest, high)]
    if (first := int(low[0]) + 1) <= (last := int(high[0]) - 1):
        ranges.append((f"{first}{'0' * rest}", f"{last}{'9' * rest}"))
    return f"({'|'.join(_between(*ends) for ends in ranges)})"


def _approximated(node: Schema) -> Schema:
    if needs_exactness(node):  # A grammar of our own enforces these keywords.
        ours = ("const", *BOUNDS, *["enum"] * isinstance(node.get("enum"), list))
        return {key: value for key, value in node.items() if key not in ours}
    return node | {key: _narrowed(key, node[key]) for key in BOUNDS if is_number(node.get(key))}


def _narrowed(keyword: str, bound: float) -> float:
    sign = _sign(keyword)
    if abs(bound) >= 10**_MOST_DIGITS:
        return sign * max(math.ceil(sign * bound), -_LARGEST_INTEGER)
    if bound == int(bound):
        return int(bound)
    inward = decimal.ROUND_CEILING if sign > 0 else decimal.ROUND_FLOOR
    context = decimal.Context(_MOST_DIGITS, inward, Emin=_LEAST_BOUND_EXPONENT)
    return float(context.create_decimal(repr(bound)))


def _bounds_of(node: Schema) -> Iterator[tuple[int, float, bool]]:
    """Each one's sign, its value, and whether it is exclusive."""
    for inclusive, exclusive in (_LOWER, _UPPER):
        if is_number(bound := node.get(inclusive)):
            yield _sign(inclusive), bound, node.get(exclusive) is True  # As draft 4 says it.
        if is_number(bound := node.get(exclusive)):
            yield _sign(exclusive), bound, True


def _sign(keyword: str) -> int:
    return 1 if keyword in _LOWER else -1


def _exact(number: float) -> Fraction:
    return Fraction(repr(number))


def _is_read_exactly(number: float) -> bool:
    if isinstance(number, int):
        return abs(number) <= _LARGEST_INTEGER
    _, digits, exponent = Decimal(repr(number)).as_tuple()
    return len(digits) <= _MOST_DIGITS and abs(int(exponent)) <= _LARGEST_EXPONENT


def _numbers_in(value: Any) -> Iterator[float]:
    if isinstance(value, dict | list):
        for inner in value.values() if isinstance(value, dict) else value:
            yield from _numbers_in(inner)
    elif is_number(value):
        yield value
