"""Translates callers' regexes to Rust's syntax, which is llguidance's.

JSON Schema's patterns are ECMAScript's. What has a meaning only in Rust or Python, such as flags
and POSIX classes, keeps it.
"""

import re

from llguidance import regex_to_lark

from kvrelay_gateway.text.lark import check_limit, complaint_about

MAX_REGEX_CHARACTERS = 4096  # A regex can take memory quadratic in its length.

_ESCAPE = (
    r"\\(?:u[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}|u[0-9a-fA-F]{4}"
    r"|U[0-9a-fA-F]{8}|x[0-9a-fA-F]{2}|[pPux]\{[^{}]*\}|[pP][A-Z]|c[A-Za-z]|0[0-7]{0,2}|.)"
)
_POSIX_CLASS = r"\[:\^?[a-z]+:\]"
_MEMBER = re.compile(rf"{_POSIX_CLASS}|{_ESCAPE}|.", re.DOTALL)
# A bracket that comes first ends a class in ECMAScript, and is a member of it elsewhere. It is
# taken as a member if another follows that would otherwise close nothing.
_PIECE = re.compile(
    rf"(?P<escape>{_ESCAPE})"
    rf"|\[(?P<negated>\^?+)(?P<members>(?:\](?=(?:\\.|[^\[\]\\])*+\]))?"
    rf"(?:{_POSIX_CLASS}|\\.|[^\]\\])*+)\]"
    r"|(?P<lookaround>\(\?<?[=!])|(?P<named>\(\?P?<[^<>()]+>)|\(\?(?P<flags>[a-zA-Z-]+)[:)]"
    r"|\{\d+(?:,\d*)?\}|.",
    re.DOTALL,
)
_COUNTED_PIECE = re.compile(
    rf"{_ESCAPE}|\[(?:\\.|[^\]\\])*+\]|\{{\s*(?P<least>[0-9]+)[\s,0-9]*+\}}|.", re.DOTALL
)
# Validators disagree on whether a few characters are spaces, so these match neither \s nor \S.
_SPACES = r"\t-\r\x20\xA0\x{1680}\x{2000}-\x{200A}\x{2028}\x{2029}\x{202F}\x{205F}\x{3000}"
_DISPUTED_SPACES = r"\x1C-\x1F\x85\x{FEFF}"
_OUTSIDE_CLASSES = {".": r"[^\n\r\x{2028}\x{2029}]", "{": r"\{", "}": r"\}", "]": r"\]"}


def check_regex(regex: str) -> None:
    check_limit(len(regex), MAX_REGEX_CHARACTERS, "characters", of="has a regex of length")


def as_terminal(regex: str, flags: str = "") -> str:
    """Returns a Lark terminal. The regex is read as Rust's, or failing that as ECMAScript's."""
    check_regex(regex)
    terminal = f"/{regex_to_lark(regex or '()', 'dw')}/{flags}"
    if complaint_about(terminal):
        return f"/{regex_to_lark(from_ecmascript(regex), 'dw')}/{flags}"
    return terminal


def certain_length(regex: str) -> int:
    """An upper bound on the run of characters that the regex forces, with no choice."""
    groups = [[0]]  # The lengths of the items in each open group.
    for piece in _COUNTED_PIECE.finditer(regex):
        if piece[0] == "(":
            groups.append([0])
        elif piece[0] == ")" and len(groups) > 1:
            length = sum(groups.pop())
            groups[-1].append(length)
        elif piece["least"]:
            groups[-1][-1] *= max(int(piece["least"]), 1)
        else:
            groups[-1].append(1)
    return sum(map(sum, groups))


def from_ecmascript(pattern: str, *, loosen: bool = False) -> str:
    """`loosen` leaves out lookarounds and word boundaries, so that the result matches more."""
    check_regex(pattern)
    pieces: list[str] = []
    skipping, dot_is_flagged = 0, False  # `skipping` counts the open groups of a lookaround.
    for piece in _PIECE.finditer(pattern):
        text = piece[0]
        if skipping or (loosen and piece["lookaround"]):
            skipping += text.startswith("(") - text.endswith(")") * (not piece["escape"])
        elif piece["escape"]:
            pieces.append("" if loosen and text in (r"\b", r"\B") else _escape(text))
        elif piece["members"] is not None:
            pieces.append(_class(piece["members"], bool(piece["negated"])))
        elif piece["named"]:
            pieces.append("(?:")
        else:
            dot_is_flagged |= "s" in (piece["flags"] or "")
            keep = text == "." and dot_is_flagged
            pieces.append(text if keep else _OUTSIDE_CLASSES.get(text, text))
    return "".join(pieces)


def _class(members: str, negated: bool) -> str:
    listed = _MEMBER.findall(members)
    if not listed or {r"\s", r"\S"} <= set(listed):
        return r"[\s\S]" if negated != bool(listed) else r"[^\s\S]"
    parts, index = [], 0
    while index < len(listed):
        ends = listed[index : index + 3 : 2]
        if len(ends) == 2 and listed[index + 1] == "-" and not any(map(_is_set, ends)):
            parts.append("-".join(_member(end, negated) for end in ends))
            index += 3
        else:
            parts.append(_member(listed[index], negated))
            index += 1
    return f"[{'^' * negated}{''.join(parts)}]"


def _is_set(member: str) -> bool:
    return bool(re.match(r"\\[dDwWsSpP]|\[:", member))


def _member(member: str, negated: bool) -> str:
    if len(member) == 1:
        return _character(ord(member))
    if member == r"\b":
        return _character(8)
    return _escape(member, negated) if member.startswith("\\") else member


def _escape(text: str, negated: bool = False) -> str:
    letter, rest = text[1], text[2:]
    if letter in "sS":
        disputed = _DISPUTED_SPACES if (letter == "S") != negated else ""
        return f"[{'^' * (letter == 'S')}{_SPACES}{disputed}]"
    if letter == "u" and rest.startswith(("d", "D")) and "\\" in rest:  # A surrogate pair.
        return _character(ord(bytes.fromhex(rest.replace("\\u", "")).decode("utf-16-be")))
    if letter == "c" and rest:
        return _character(ord(rest) % 32)
    if letter == "0":
        return _character(int(text[1:], 8))
    if letter == "Z":
        return "$"
    return text if letter.isascii() and letter.isalnum() else _character(ord(letter))


def _character(code: int) -> str:
    return chr(code) if chr(code).isalnum() else f"\\x{{{code:X}}}"
