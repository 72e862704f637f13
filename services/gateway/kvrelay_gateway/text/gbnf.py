"""Translates GBNF, the grammar notation of llama.cpp and XGrammar, to Lark.

GBNF has no lexer, while llguidance's takes the longest lexeme and never goes back. So a small
grammar with no recursion becomes one terminal, and in any other each character is a lexeme.
llguidance's own translation makes longer lexemes, and thereby loses texts that a grammar allows.
"""

import re
import reprlib
import sys
from collections import deque
from collections.abc import Iterable, Iterator, Mapping
from typing import NamedTuple

from kvrelay_gateway.text.lark import FormatError, check_limit, derivable, literal, unenforceable

MAX_NESTING = 20
MAX_SYMBOLS = 10_000  # Parsing can take time quadratic in their number.

_MOST_ITEMS_IN_A_TERMINAL = 2000

_CHARACTER = re.compile(r"\\(?:x[0-9a-fA-F]{2}|u[0-9a-fA-F]{4}|U[0-9a-fA-F]{8}|.)|.", re.DOTALL)
_ESCAPED = dict(zip("abefnrtv0", "\a\b\x1b\f\n\r\t\v\0", strict=True))
_TOKEN = re.compile(
    r"(?P<blank>\s+|#.*)|(?P<head>[\w-]++)\s*::=|(?P<name>[\w-]+)"
    r"""|(?P<text>"(?:\\.|[^"\\])*+"|'(?:\\.|[^'\\])*+')|(?P<set>\[(?:\\.|[^\]\\])*+\]|\.)"""
    r"|(?P<count>[*+?]|\{\s*[0-9]{1,9}\s*(?:,\s*[0-9]{0,9}\s*)?\})|(?P<mark>[()|])"
)


class _Item(NamedTuple):
    kind: str
    """A group of `_TOKEN`, or "group"."""
    text: str = ""
    alternatives: "_Alternatives" = ()
    repeat: str = ""


_Alternatives = tuple[tuple[_Item, ...], ...]


def is_gbnf(grammar: str) -> bool:
    return bool(re.match(r"(?:\s|#.*+)*+[\w-]++\s*::=", grammar))


def to_lark(grammar: str) -> tuple[str, dict[str, str]]:
    """Also returns what the caller calls each of its rules."""
    rules = {name: _with_loops(name, body) for name, body in _parse(grammar).items()}
    if "root" not in rules:
        raise unenforceable("it has no rule called root")
    items = {name: list(_items_in(body)) for name, body in rules.items()}
    used = {name: [i.text for i in items[name] if i.kind == "name"] for name in rules}
    if unknown := {name for names in used.values() for name in names} - rules.keys():
        raise unenforceable(f"it has no rule called {reprlib.repr(min(unknown))}")
    sizes = expanded_sizes({name: (len(items[name]), used[name]) for name in rules})
    small = [name for name, size in sizes.items() if size <= _MOST_ITEMS_IN_A_TERMINAL]
    as_terminals = "root" in small
    kept = small if as_terminals else list(rules)
    names = {name: f"{'RULE' if as_terminals else 'rule'}_{i}" for i, name in enumerate(kept)}

    def written(alternatives: _Alternatives) -> str:
        return " | ".join(" ".join(map(item, items)) or '""' for items in alternatives)

    def item(given: _Item) -> str:
        if re.fullmatch(r"\{0+(,0+)?\}", given.repeat):
            return '""'
        if given.kind == "name":
            return names[given.text] + given.repeat
        if given.kind == "set":
            return _character_set(given.text) + given.repeat
        if given.kind == "group":
            return f"({written(given.alternatives)}){given.repeat}"
        text = unescaped(given.text[1:-1])
        return f"({literal(text) if as_terminals else ' '.join(map(literal, text))}){given.repeat}"

    lines = [f"start: {names['root']}", *(f"{names[n]}: {written(rules[n])}" for n in kept)]
    return "\n".join(lines), {ours: theirs for theirs, ours in names.items()} | {"start": "root"}


def check_symbols(tokens: Iterable[str]) -> None:
    count = sum(token != "|" for token in tokens)
    check_limit(count, MAX_SYMBOLS, "names, texts and operators", of="has symbols numbering")


def expanded_sizes(rules: Mapping[str, tuple[int, list[str]]]) -> dict[str, int]:
    """From each rule's own size and the rules that it uses. A recursive rule gets none."""
    sizes: dict[str, int] = {}
    for name in derivable([(name, used) for name, (_, used) in rules.items()]):
        own, used = rules[name]
        sizes[name] = min(own + sum(sizes[inner] for inner in used), sys.maxsize)
    return sizes


def unescaped(text: str) -> str:
    return "".join(map(_character, _CHARACTER.findall(text)))


def unexpected(grammar: str, position: int) -> FormatError:
    line, shown = grammar.count("\n", 0, position) + 1, grammar[position : position + 20]
    why = ": a grammar holds only text, and cannot name a token" if shown[:1] == "<" else ""
    return unenforceable(f"line {line} has an unexpected {shown!r}{why}")


def _parse(grammar: str) -> dict[str, _Alternatives]:
    tokens, position = deque[re.Match[str]](), 0
    while position < len(grammar):
        if not (token := _TOKEN.match(grammar, position)):
            raise unexpected(grammar, position)
        tokens.extend(() if token["blank"] else [token])
        position = token.end()
    check_symbols(token[0] for token in tokens)
    rules = {}
    while tokens:
        if not (name := (token := tokens.popleft())["head"]):
            raise unexpected(grammar, token.start())
        if name in rules:
            raise unenforceable(f"it has two rules called {reprlib.repr(name)}")
        rules[name] = _alternatives(tokens, depth=0)
    return rules


def _alternatives(tokens: deque[re.Match[str]], depth: int) -> _Alternatives:
    alternatives: list[list[_Item]] = [[]]
    check_limit(depth, MAX_NESTING, "parentheses", of="nests to a depth of")
    while tokens and not tokens[0]["head"] and tokens[0][0] != ")":
        token, items = tokens.popleft(), alternatives[-1]
        if token[0] == "|":
            alternatives.append([])
        elif token[0] == "(":
            items.append(_Item("group", alternatives=_alternatives(tokens, depth + 1)))
            if not tokens or tokens.popleft()[0] != ")":
                raise unexpected(token.string, token.start())
        elif not token["count"]:
            items.append(_Item(str(token.lastgroup), token[0]))
        elif items and not items[-1].repeat:
            items[-1] = items[-1]._replace(repeat="".join(token[0].split()))
        else:
            raise unexpected(token.string, token.start())
    return tuple(map(tuple, alternatives))


def _with_loops(name: str, body: _Alternatives) -> _Alternatives:
    """Turns `a ::= x a | y` into `a ::= x* y`, which takes no more memory as the text grows."""
    itself, spread = _Item("name", name), list[tuple[_Item, ...]]()
    for items in body:
        last = items[-1] if items else _Item("group")
        endings = last.alternatives or ((last._replace(repeat=""),),)
        if last.repeat == "?" and len(endings) == 1 and endings[0][-1:] == (itself,):
            spread += [items[:-1], items[:-1] + endings[0]]
        else:
            spread.append(items)
    loops = tuple(items[:-1] for items in spread if items[-1:] == (itself,))
    exits = tuple(items for items in spread if items[-1:] != (itself,))
    if not (loops and exits):
        return body
    return ((_Item("group", alternatives=loops, repeat="*"), _Item("group", alternatives=exits)),)


def _items_in(alternatives: _Alternatives) -> Iterator[_Item]:
    for items in alternatives:
        for item in items:
            yield item
            yield from _items_in(item.alternatives)


def _character_set(text: str) -> str:
    if text in (".", "[^]"):
        return "/(?s:.)/"
    negated = text.startswith("[^")
    members = deque(_CHARACTER.findall(text[1 + negated : -1]))
    ranges = []
    while members:
        ends = [members.popleft()]
        if len(members) > 1 and members[0] == "-":
            members.popleft()
            ends.append(members.popleft())
        ranges.append("-".join(f"\\x{{{ord(_character(end)):X}}}" for end in ends))
    if not ranges:
        raise unenforceable("it has [], which matches nothing")
    return f"/[{'^' * negated}{''.join(ranges)}]/"


def _character(spelt: str) -> str:
    if len(spelt) <= 2:
        return _ESCAPED.get(spelt[1], spelt[1]) if spelt[1:] else spelt
    code = int(spelt[2:], 16)
    if code > sys.maxunicode or 0xD800 <= code < 0xE000:
        raise unenforceable(f"{spelt} is not a character")
    return chr(code)
