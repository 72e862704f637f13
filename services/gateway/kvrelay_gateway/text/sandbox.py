"""A process that renders chat templates, in the Jinja dialect that transformers defines.

It reads a job and its variables as two lines of JSON, and answers with one. The kernel enforces
a job's limits on time and memory, so they hold even inside one operation such as `9 ** (9 ** 9)`.
It imports nothing but Jinja, which keeps it small and quick to start.
"""

import functools
import json
import resource
import signal
import sys
from datetime import datetime
from typing import Any, NoReturn

import jinja2
from jinja2.exceptions import SecurityError
from jinja2.ext import Extension, loopcontrols
from jinja2.parser import Parser
from jinja2.sandbox import ImmutableSandboxedEnvironment
from jinja2.utils import Namespace


class _GenerationTag(Extension):
    """`{% generation %}` marks text for training. Here it only writes what it encloses."""

    tags = {"generation"}  # noqa: RUF012

    def parse(self, parser: Parser) -> jinja2.nodes.Node:
        line = next(parser.stream).lineno
        body = parser.parse_statements(("name:endgeneration",), drop_needle=True)
        return jinja2.nodes.Scope(body, lineno=line)


class _Namespace(Namespace):
    """Refuses private names, with which it could pose as an object that Python or Jinja trusts."""

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        super().__init__()
        for name, value in dict(*args, **kwargs).items():
            self[name] = value

    def __setitem__(self, name: str, value: Any) -> None:
        if str(name).startswith("_"):
            raise SecurityError(f"the name {name!r} is unsafe in a namespace")
        super().__setitem__(name, value)


class _DictMaker:
    """Stands in for the class, which would give a template the methods that change a dict."""

    fromkeys = staticmethod(dict.fromkeys)

    def __call__(self, /, *args: Any, **kwargs: Any) -> dict[Any, Any]:
        return dict(*args, **kwargs)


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
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=[_GenerationTag, loopcontrols]
    )
    environment.filters["tojson"] = _to_json
    environment.globals.update(
        raise_exception=_raise_exception,
        strftime_now=lambda format: datetime.now().strftime(format),  # noqa: A006
        namespace=_Namespace,
        dict=_DictMaker(),
    )
    return environment.from_string(source)


def _run(job: dict[str, Any], variables: dict[str, Any]) -> dict[str, str]:
    _, most = resource.getrlimit(resource.RLIMIT_AS)
    memory = job["memory"] if most == resource.RLIM_INFINITY else min(job["memory"], most)
    resource.setrlimit(resource.RLIMIT_AS, (memory, most))
    signal.setitimer(signal.ITIMER_PROF, job["seconds"])  # Its signal ends the process.
    try:
        pieces, length = [], 0
        for piece in _compile(job["source"]).generate(variables):
            pieces.append(piece)
            if (length := length + len(piece)) > job["characters"]:
                return {"exceeded": "characters"}
        return {"text": "".join(pieces)}
    except MemoryError:
        return {"exceeded": "memory"}
    except jinja2.TemplateSyntaxError as error:
        return {"malformed": f"has an error on line {error.lineno}: {error.message}"}
    except Exception as error:  # A template is a program, and can raise anything.
        return {"raised": str(error).partition("\n")[0][:300]}
    finally:
        signal.setitimer(signal.ITIMER_PROF, 0)
        resource.setrlimit(resource.RLIMIT_AS, (most, most))


def main() -> None:
    # A signal that is sent to the whole service is for the gateway, which may still be draining.
    # This process ends when its input does.
    signal.signal(signal.SIGINT, signal.SIG_IGN)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    signal.signal(signal.SIGPIPE, signal.SIG_DFL)
    lines = map(json.loads, sys.stdin.buffer)
    for result in map(_run, lines, lines):
        print(json.dumps(result), flush=True)


if __name__ == "__main__":
    main()
