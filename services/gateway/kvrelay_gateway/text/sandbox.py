"""A process that renders chat templates, in the Jinja dialect that transformers defines.

It imports little but Jinja, which keeps it small and quick to start.
"""

import functools
import itertools
import json
import marshal
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import LoopContext
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace

from kvrelay.runtime.sandboxed import serve

_DICT_ATTRIBUTES = frozenset(dir(dict))


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only writes what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Refuses private names, with which it could pose as an object that Python or Jinja trusts."""

    __getattribute__ = object.__getattribute__  # Jinja's own is a slow Python function.

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        vars(self)[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {vars(self)!r}>"


class _DictMaker:
    """Stands in for the class, which would give a template the methods that change a dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Environment(ImmutableSandboxedEnvironment):
    """The same sandbox, with its commonest decisions made once. They took most of its time."""

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._safe: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if (kind := type(obj)) is dict and attribute not in _DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._safe:
            return getattr(obj, attribute)
        if kind is _Namespace and attribute in vars(obj):
            return vars(obj)[attribute]
        return super().getattr(obj, attribute)

    def is_safe_attribute(self, obj: Any, attr: str, value: Any) -> bool:
        """For these types it goes by the name alone, but `str.format` must always be wrapped."""
        safe = super().is_safe_attribute(obj, attr, value)
        if safe and type(obj) in (str, dict, LoopContext) and not attr.startswith("format"):
            self._safe.add((type(obj), attr))
        return safe


def _raise_exception(message: str) -> NoReturn:
    raise jinja2.TemplateError(message)


def _to_json(
    value: Any,
    ensure_ascii: bool = False,
    indent: Any = None,
    separators: Any = None,
    sort_keys: bool = False,
) -> str:
    """Jinja's own filter would escape HTML and sort the keys."""
    return json.dumps(
        value, ensure_ascii=ensure_ascii, indent=indent, separators=separators, sort_keys=sort_keys
    )


@functools.lru_cache
def _compile(source: str) -> jinja2.Template:
    environment = _Environment()
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),  # noqa: A006
        namespace=_Namespace,
        dict=_DictMaker(),
    )
    return environment.from_string(source)


def _run(job: dict[str, Any], given: bytes) -> tuple[str, bytes]:
    outcome, text = _render(job, marshal.loads(given))
    return outcome, text.encode(errors="surrogatepass")


def _render(job: dict[str, Any], variables: dict[str, Any]) -> tuple[str, str]:
    try:
        generated, pieces, length = _compile(job["source"]).generate(variables), [], 0
        while some := list(itertools.islice(generated, 64)):
            pieces += some
            if (length := length + sum(map(len, some))) > job["characters"]:
                return "exceeded", "characters"
        return "text", "".join(pieces)
    except MemoryError:
        raise
    except jinja2.TemplateSyntaxError as error:
        return "malformed", f"has an error on line {error.lineno}: {error.message}"
    except Exception as error:  # A template is a program, and can raise anything.
        return "raised", str(error).partition("\n")[0][:300]


if __name__ == "__main__":
    serve(_run)
