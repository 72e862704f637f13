"""The dialect of Jinja that transformers defines for chat templates, in Jinja's sandbox."""

import functools
import json
from datetime import datetime
from types import BuiltinMethodType
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.runtime import Context, LoopContext, Macro
from jinja2.sandbox import ImmutableSandboxedEnvironment, safe_range
from jinja2.utils import Namespace

from kvrelay_gateway.text.template.compiler import DICT_ATTRIBUTES, Compiler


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
        self.__dict__[name] = value

    def __repr__(self) -> str:
        return f"<Namespace {vars(self)!r}>"


class _DictMaker:
    """Stands in for the class, which would give a template the methods that change a dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


class _Environment(ImmutableSandboxedEnvironment):
    """The same sandbox, with its commonest decisions made once. They took most of its time."""

    code_generator_class = Compiler

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)
        self._safe: set[tuple[type, str]] = set()

    def getattr(self, obj: Any, attribute: str) -> Any:
        if (kind := type(obj)) is _Namespace and attribute in (own := obj.__dict__):
            return own[attribute]
        if kind is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        if (kind, attribute) in self._safe:
            return getattr(obj, attribute)
        return super().getattr(obj, attribute)

    def call(self, context: Context, obj: Any, /, *args: Any, **kwargs: Any) -> Any:
        """Jinja asks each callee whether it is safe and what else it takes. These never differ."""
        is_method = type(obj) is BuiltinMethodType and type(obj.__self__) in (str, dict)
        if type(obj) is Macro:
            args = (context.eval_ctx, *args)
        elif not (is_method or obj is _Namespace or obj is safe_range):
            return super().call(context, obj, *args, **kwargs)
        kwargs.pop("_loop_vars", None)  # Only for a callee that takes the context.
        kwargs.pop("_block_vars", None)
        return obj(*args, **kwargs)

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
def compiled(source: str) -> jinja2.Template:
    environment = _Environment()
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),  # noqa: A006
        namespace=_Namespace,
        dict=_DictMaker(),
    )
    return environment.from_string(source)
