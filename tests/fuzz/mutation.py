"""Damages a well-formed input, in the ways that most often break a parser."""

import re

LONGEST = 200_000  # Long enough that quadratic time runs into the limit.

_NUMBER = re.compile(rb"-?\d+(\.\d+)?")
_WORD = re.compile(rb'"[^"]*"|\w+|\W')
_ODD_NUMBERS = [b"0", b"-1", b"0.5", b"65536", b"4294967296", b"1e308", b"1e999", b"9" * 5000]
_ODD_WORDS = [
    *(b"null", b"true", b"NaN", b'""', b"[]", b"{}", b"[[]]", b"\\", b"\\ud800", b"\\u0000"),
    *(b"\0", b"\r", b"\n", b"\xff", b"\xef\xbb\xbf", "\N{ARABIC-INDIC DIGIT ONE}²".encode()),
]
_ODD_BYTES = [b"\0", b"\1", b"\x09", b"\x7f", b"\x80", b"\xff", b"\0" * 4, b"\xff" * 4, b"\xff" * 8]


def mutated(examples, rng):
    """One of the examples, with a few edits."""
    data = rng.choice(examples)
    for _ in range(rng.choice([1, 1, 1, 2, 2, 3, 6])):
        start, end, new = rng.choice(_EDITS)(data, rng.choice(examples), rng)
        data = (data[:start] + new + data[end:])[:LONGEST]
    return data


def _span(data, rng, longest=40):
    start = rng.randint(0, len(data))
    return start, start + rng.randint(1, longest)


def _match(pattern, data, rng):
    found = pattern.search(data, rng.randint(0, len(data))) or pattern.search(data)
    return found.span() if found else (0, 0)


def _delete(data, other, rng):
    return *_span(data, rng, rng.choice([1, 8, LONGEST])), b""


def _overwrite(data, other, rng):
    """It keeps the length, and so the rest of a binary format."""
    start, new = _span(data, rng)[0], rng.choice([*_ODD_BYTES, rng.randbytes(1)])
    return start, start + len(new), new


def _splice(data, other, rng):
    return *_span(data, rng), other[slice(*_span(other, rng))]


def _repeat(data, other, rng):
    start, end = _span(data, rng, rng.choice([1, 4, 40]))
    return start, end, data[start:end] * rng.choice([2, 3, 70, 1100, LONGEST])


def _change_number(data, other, rng):
    return *_match(_NUMBER, data, rng), rng.choice(_ODD_NUMBERS)


def _change_word(data, other, rng):
    borrowed = other[slice(*_match(_WORD, other, rng))]
    return *_match(_WORD, data, rng), rng.choice([borrowed, rng.choice(_ODD_WORDS)])


_EDITS = _delete, _overwrite, _splice, _repeat, _change_number, _change_word, _change_word
