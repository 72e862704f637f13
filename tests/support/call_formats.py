"""Replies, tokens and chat templates for each format of tool calls."""

import json
import re

from kvrelay_gateway.text.calls.formats import TOOL_FORMATS, LiteralArguments, TaggedArguments
from kvrelay_gateway.text.reasoning_formats import REASONING_FORMATS

_REASONING = {"harmony": "harmony", "gemma4": "gemma4", "mistral_v11": "mistral"}


def reasoning_name(name):
    return _REASONING.get(name, "think")


def reasoning_of(name):
    return REASONING_FORMATS[reasoning_name(name)]


def tokens_of(name):
    """What a model with this format has tokens for."""
    markers = " ".join([*TOOL_FORMATS[name].markers, *reasoning_of(name).markers])
    return sorted(
        set(re.findall(r"\uff5cDSML\uff5c|<(?!/?\uff5cDSML)[^<>]+>|\[[/A-Z_]+\]", markers))
    )


def reply(name, calls, thought="", said=""):
    reasoning = reasoning_of(name)
    if said and name == "harmony":
        header = "<|channel|>commentary<|message|>" if calls else reasoning.before_answer
        said = header + said + reasoning.closer * bool(calls)
    thought = thought and f"{reasoning.opener}\n{thought}{reasoning.closer}"
    return thought + said + (TOOL_FORMATS[name].spell(calls) if calls else "")


def template_of(name):
    """A chat template that lists tools, and writes calls and reasoning in the format."""
    spelt, reasoning = TOOL_FORMATS[name], reasoning_of(name)
    members = "{% for k, v in c.function.arguments | items %}BODY{% endfor %}"
    if isinstance(syntax := spelt.arguments, TaggedArguments):
        value = "{{ v if v is string else v | tojson }}"
        fields = {"key": "{{ k }}", "value": value, "is_string": "{{ v is string | tojson }}"}
        arguments = members.replace("BODY", _exactly(syntax.pattern, fields))
    elif isinstance(syntax, LiteralArguments):
        quoted = f"'{syntax.quote}' ~ v ~ '{syntax.quote}' if v is string else " * bool(
            syntax.quote
        )
        body = f"{{{{ k }}}}{syntax.assign}{{{{ {quoted}v | tojson }}}}"
        body += f"{{{{ '{syntax.comma}' if not loop.last }}}}"
        arguments = members.replace("BODY", body).join(map(_exactly, syntax.brackets))
    else:
        arguments = "{{ c.function.arguments | tojson }}"
    fields = {"name": "{{ c.function.name }}", "arguments": arguments, "id": "{{ c.id }}"}
    call = _exactly(spelt.call.replace(spelt.id_pattern or "$id", "$id"), fields)
    return (
        "{{ tools | tojson if tools }}{% for m in messages %}<|turn|>{{ m.role }}\n"
        f"{{% if m.reasoning %}}{reasoning.opener}{{{{ m.reasoning }}}}{reasoning.closer}"
        f"{reasoning.before_answer}{{% endif %}}"
        "{{ m.content }}{% for c in m.tool_calls %}"
        f"{{% if loop.first %}}{_exactly(spelt.before)}"
        f"{{% else %}}{_exactly(spelt.between)}{{% endif %}}"
        f"{call}{{% if loop.last %}}{_exactly(spelt.after)}{{% endif %}}"
        "{% endfor %}</s>{% endfor %}{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def _exactly(pattern, fields=None):
    """Jinja that writes the pattern, newlines and braces included."""
    pieces = re.split(r"\$(\w+)", pattern)
    return "".join(
        fields[piece] if index % 2 else f"{{{{ {json.dumps(piece, ensure_ascii=False)} }}}}"
        for index, piece in enumerate(pieces)
    )
