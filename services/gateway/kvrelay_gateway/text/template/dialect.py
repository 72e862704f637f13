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
from jinja2.runtime import Context, Macro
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
    """Has no private names, with which it could pose as an object that Python or Jinja trusts.

    The compiler refuses an assignment to one.
    """

    __getattribute__ = object.__getattribute__  # Jinja's own are slow Python functions.
    __setitem__ = object.__setattr__

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        for name in (own := dict(*args, **kwargs) if args else kwargs):
            if str(name)[:1] == "_":
                raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        self.__dict__ = own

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
    Namespace = _Namespace

    def __init__(self) -> None:
        extensions = [_GenerationTag, loopcontrols]
        super().__init__(trim_blocks=True, lstrip_blocks=True, extensions=extensions)

    def getattr(self, obj: Any, attribute: str) -> Any:
        if type(obj) is dict and attribute not in DICT_ATTRIBUTES:
            return obj[attribute] if attribute in obj else self.undefined(obj=obj, name=attribute)
        return super().getattr(obj, attribute)

    def callee(self, context: Context, obj: Any) -> Any:
        """Jinja asks each callee whether it is safe and what else it takes. These never differ."""
        if (kind := type(obj)) is BuiltinMethodType and type(obj.__self__) in (str, dict):
            return obj
        if obj is _Namespace or obj is safe_range:
            return obj
        if kind is Macro:
            return functools.partial(obj, context.eval_ctx)
        return functools.partial(self.call, context, obj)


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
