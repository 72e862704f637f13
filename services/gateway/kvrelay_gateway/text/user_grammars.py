"""Checks a caller's grammar, in Lark or GBNF, and writes it as the body of a rule of ours.

It is read token by token, and only the tokens that we know are passed on. That leaves it no way
to name a model's token, to match bytes that are not text, to change llguidance's options, or to
close the braces that keep its rules apart from ours.
"""

import functools
import json
import re
import reprlib
from collections.abc import Callable, Iterator, Mapping

from kvrelay_gateway.inputs.json_input import read_json_object
from kvrelay_gateway.text import gbnf
from kvrelay_gateway.text.lark import check_limit, derivable, literal, unenforceable
from kvrelay_gateway.text.regexes import as_terminal
from kvrelay_gateway.text.schema_tree import Schema

MAX_CHARACTERS = 1 << 16
MAX_RULES = 2000  # llguidance recurses through them.
MAX_TERMINAL_SYMBOLS = 4096  # A terminal is a regex, and takes memory as one does.

_NAME = r"[A-Za-z_](?:[A-Za-z0-9_]|-(?!>))*+"
_TOKEN = re.compile(
    rf"^[ \t]*+[?!]{{0,2}}(?P<head>{_NAME})(?:\.-?[0-9]+)?(?P<lazy>\[lazy\])?[ \t]*:"
    r"|(?P<blank>\n|[ \t\r]+|(?:#|//).*|%llguidance\s*\{\s*\})"
    rf"|(?P<directive>%ignore|%import)\b|(?P<json>%json)\s*|(?P<name>{_NAME})|->\s*{_NAME}"
    r"""|(?P<text>"(?:\\.|[^"\\\n])*+"|'(?:\\.|[^'\\\n])*+')(?P<any_case>i\b)?"""
    r"|/(?P<regex>(?:\\.|[^/\\])++)/(?P<flags>[imsux]*)"
    r"|~\s*(?P<least>[0-9]+)(?:\s*\.\.\s*(?P<most>[0-9]+))?"
    r"|\{[0-9 ]*(?:,[0-9 ]*)?\}|\.\.|[()\[\]|&*+?.,]",
    re.MULTILINE,
)
_MAY_BE_NONE = re.compile(r"[*?]|\{ *0* *[,}].*")


def grammar_rule(grammar: str, write_json: Callable[[Schema], str]) -> str:
    """`write_json` gives the body for each schema that the grammar has after `%json`."""
    check_limit(len(grammar), MAX_CHARACTERS, "characters", of="has a length of")
    names: Mapping[str, str] = {}
    if gbnf.is_gbnf(grammar := grammar.removeprefix("\ufeff")):
        grammar, names = gbnf.to_lark(grammar)
    lines: list[list[str]] = []
    for opens_line, token in _tokens(grammar, write_json):
        if opens_line:
            lines.append([])
        elif not lines:
            raise unenforceable("it begins with no rule, such as `root ::= …` or `start: …`")
        lines[-1].append(token)
    rules = {re.split(r"[\[:]", head)[0]: body for head, *body in lines if head.endswith(":")}
    check_limit(len(rules.keys() - {"start"}), MAX_RULES, "in a grammar", of="has rules numbering")
    if not names:  # GBNF was checked in its own terms.
        gbnf.check_symbols(token for line in lines for token in line)
        _check_terminals(lines, rules)
    if endless := _endless(rules):
        shown = reprlib.repr(names.get(endless[-1], endless[-1]))
        raise unenforceable(f"the rule {shown} leads back to itself, so that no text could end")
    if not rules:
        raise unenforceable("it has no rule, such as `root ::= …` or `start: …`")
    if "start" not in rules:  # As in vLLM, the first rule is then the start.
        lines.append(["start:", "root" if "root" in rules else next(iter(rules))])
    return "\n".join(["%lark {", *map(" ".join, lines), "}"])


def _tokens(grammar: str, write_json: Callable[[Schema], str]) -> Iterator[tuple[bool, str]]:
    """Each in llguidance's spelling, and whether it begins a rule or a directive."""
    position, terminal = 0, functools.cache(as_terminal)
    while position < len(grammar):
        if not (token := _TOKEN.match(grammar, position)):
            raise gbnf.unexpected(grammar, position)
        position = token.end()
        if token["head"]:
            yield True, f"{token['head']}{token['lazy'] or ''}:"
        elif token["json"]:
            try:
                start, position = position, json.JSONDecoder().raw_decode(grammar, position)[1]
                schema = read_json_object(grammar[start:position].encode())
            except (ValueError, RecursionError):
                raise gbnf.unexpected(grammar, token.start()) from None
            yield False, write_json(schema)
        elif token["text"]:
            yield False, literal(gbnf.unescaped(token["text"][1:-1])) + (token["any_case"] or "")
        elif token["regex"]:
            yield False, terminal(token["regex"], token["flags"])
        elif token["least"]:
            yield False, f"{{{token['least']},{token['most'] or token['least']}}}"
        elif not token["blank"]:
            yield bool(token["directive"]), token[0]


def _check_terminals(lines: list[list[str]], rules: Mapping[str, list[str]]) -> None:
    lazy = {head.partition("[")[0] for head, *_ in lines if head.endswith("[lazy]:")}
    bodies = {name: body for name, body in rules.items() if name.isupper() or name in lazy}
    bodies["%ignore"] = [token for head, *body in lines if head == "%ignore" for token in body]
    parts = {
        name: (
            sum(len(token) if token[0] == "/" else token != "|" for token in body),
            [token for token in body if token in bodies],
        )
        for name, body in bodies.items()
    }
    size, because = max(gbnf.expanded_sizes(parts).values(), default=0), "with those that it uses"
    check_limit(size, MAX_TERMINAL_SYMBOLS, because, of="has a terminal of size")


def _endless(rules: Mapping[str, list[str]]) -> list[str]:
    """The rules that no finite text matches."""
    productions: list[tuple[object, list[object]]] = [("text", [])]
    for name, body in rules.items():
        groups: list[tuple[object, list[object]]] = [(f"rule {name}", [])]
        for index, token in enumerate(body):
            head, needed = groups[-1]
            if token in ("(", "["):
                groups.append(((name, index), []))
            elif token == "|":
                productions.append(groups.pop())
                groups.append((head, []))
            elif token in (")", "]") and len(groups) > 1:
                productions.append(groups.pop())
                groups[-1][1].append(head if token == ")" else "text")
            elif _MAY_BE_NONE.fullmatch(token):
                del needed[-1:]
            else:
                needed.append(f"rule {token}" if token in rules else "text")
        productions += groups
    finite = derivable(productions)
    return [name for name in rules if f"rule {name}" not in finite]
