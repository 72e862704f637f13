"""The process that rewrites a chat for its template, renders it, and checks the result.

It imports little but Jinja, which keeps it small and quick to start.
"""

import gc
import itertools
import marshal
import re
import secrets
from typing import Any

import jinja2

from kvrelay.runtime.sandboxed import DRAFT, Answers, serve
from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from kvrelay_gateway.text.template import fitting
from kvrelay_gateway.text.template.dialect import compiled
from kvrelay_gateway.text.template.fitting import Messages, Parts, Recipe, Tools
from kvrelay_gateway.text.template.tags import TaggedChat


class _NoTextError(Exception):
    """Its arguments are the job's outcome, and the reason."""


def _run(job: dict[str, Any], given: bytes) -> Answers:
    """Answers with the prompt, and then says whether it has all of the chat."""
    recipe, most = Recipe(*job["recipe"]), job["characters"]
    messages, tools, variables = marshal.loads(given)
    tagged = None
    try:
        yield DRAFT, _encoded(_prompt(recipe, messages, tools, variables, most))
        tagged = TaggedChat(messages, tools)
        lost = tagged.lost_in(_prompt(recipe, tagged.messages, tagged.tools, variables, most))
        yield ("lost", lost.encode()) if lost else ("whole", b"")
    except _NoTextError as error:
        outcome, reason = error.args
        yield outcome, _encoded((tagged.without_tags(reason) if tagged else reason)[:300])


def _encoded(text: str) -> bytes:
    return text.encode(errors="surrogatepass")


def _prompt(
    recipe: Recipe, messages: Messages, tools: Tools, variables: dict[str, Any], most: int
) -> str:
    messages, tools = _rewritten(recipe, messages, tools)
    end = ""
    if variables.get("continue_final_message"):
        # The prompt is cut at this tag. Its space shows whether the template trims the text.
        end, final = f"{10**15 + secrets.randbelow(10**15)} ", messages[-1]
        messages = [*messages[:-1], final | {"content": final["content"] + end}]
    messages = fitting.with_content_as_parts(messages, recipe.roles_with_parts)
    messages = fitting.with_media_as_parts(messages, re.compile(recipe.medium), recipe.media_parts)
    given = variables | {"messages": messages, "tools": tools or None}
    rendered = _rendered(recipe.source, given, most)
    if not end:
        return rendered
    before, found, after = rendered.rpartition(end.rstrip())
    if not found:
        raise _NoTextError("raised", "it does not write the final message, which is to continue")
    return before if after.startswith(" ") else before.rstrip()


def _rewritten(recipe: Recipe, messages: Messages, tools: Tools) -> tuple[Messages, Tools]:
    tool_format, as_text = TOOL_FORMATS[recipe.tool_format], Parts(recipe.as_text)
    if Parts.CALLS in as_text:
        messages = fitting.with_calls_as_text(messages, tool_format)
    if Parts.RESULTS in as_text:
        messages = fitting.with_results_from_user(messages)
    if Parts.TOOLS in as_text:
        messages, tools = fitting.with_tools_described(messages, tools, tool_format), []
    for name in recipe.rewrites:
        messages = getattr(fitting, name)(messages)
    if pattern := tool_format.id_pattern:
        messages = fitting.with_ids_of_pattern(messages, pattern)
    return messages, tools


def _rendered(source: str, variables: dict[str, Any], most_characters: int) -> str:
    pieces, length = list[str](), 0
    try:
        generated = compiled(source).generate(variables)
        while length <= most_characters and (some := list(itertools.islice(generated, 64))):
            pieces += some
            length += sum(map(len, some))
    except MemoryError:
        raise
    except jinja2.TemplateSyntaxError as error:
        complaint = f"has an error on line {error.lineno}: {error.message}"
        raise _NoTextError("malformed", complaint) from None
    except Exception as error:  # A template is a program, and can raise anything.
        raise _NoTextError("raised", str(error).partition("\n")[0]) from None
    if length > most_characters:
        raise _NoTextError("exceeded", "characters")
    return "".join(pieces)


if __name__ == "__main__":
    gc.set_threshold(100_000)  # Or a long chat would cause many collections, which find nothing.
    serve(_run)
