"""Small chat templates that write tools and reasoning as each family of models does."""


def _template(call, thought=""):
    return (
        "{{ bos_token }}{% if tools %}<|turn|>tools\n{{ tools | tojson }}</s>{% endif %}"
        "{% for m in messages %}<|turn|>{{ m.role }}\n"
        + thought
        + "{{ m.content }}{% for c in m.tool_calls %}"
        + call
        + "{% endfor %}</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n"
        "{% if enable_thinking is false %}<think></think>{% endif %}".replace(
            "<think></think>", "<think></think>" if thought else ""
        )
        + "{% endif %}"
    )


def _object(key):
    return '{"name": "{{ c.function.name }}", "' + key + '": {{ c.function.arguments | tojson }}'


HERMES = _template(
    "<tool_call>\n" + _object("arguments") + "}\n</tool_call>",
    "{% if m.reasoning_content %}<think>{{ m.reasoning_content }}</think>{% endif %}",
)
LLAMA3 = _template(_object("parameters") + "}")
MISTRAL = _template(
    "{% if c.id | length != 9 %}{{ raise_exception('an id has 9 characters') }}{% endif %}"
    "[TOOL_CALLS] [" + _object("arguments") + ', "id": "{{ c.id }}"}]'
)

ADD = {
    "type": "function",
    "function": {
        "name": "add",
        "description": "Adds",
        "parameters": {
            "type": "object",
            "properties": {"a": {"type": "integer", "minimum": 0, "maximum": 99}},
            "required": ["a"],
        },
    },
}
PAINT = {
    "type": "function",
    "function": {
        "name": "paint",
        "parameters": {
            "$defs": {"colour": {"enum": ["red", "blå"]}},
            "properties": {
                "colours": {"type": "array", "items": {"$ref": "#/$defs/colour"}, "maxItems": 2},
                "note": {"type": "string", "maxLength": 4},
            },
            "required": ["colours", "note"],
        },
    },
}


def chain_of_references(links):
    defined = {f"d{n}": {"$ref": f"#/$defs/d{n + 1}"} for n in range(links)}
    return {"$ref": "#/$defs/d0", "$defs": defined | {f"d{links}": {"type": "null"}}}


def _require(condition, complaint):
    return "{% if not (" + condition + ") %}{{ raise_exception('" + complaint + "') }}{% endif %}"


def _turns(body="{{ m.content }}", over="messages", before=""):
    return (
        before + "{% for m in " + over + " %}<|turn|>{{ m.role }}\n" + body + "</s>{% endfor %}"
        "{% if add_generation_prompt %}<|turn|>assistant\n{% endif %}"
    )


def _with_calls(arguments="{{ c.function.arguments | tojson }}", calls="m.tool_calls or []"):
    call = (
        '<tool_call>{"name": "{{ c.function.name }}", "arguments": ' + arguments + "}</tool_call>"
    )
    return "{{ m.content }}{% for c in " + calls + " %}" + call + "{% endfor %}"


_TOOLS = "{% if tools %}<|turn|>tools\n{{ tools | tojson }}</s>{% endif %}"
_PARTS = "{% for part in m.content %}{{ part.text }}{% endfor %}"
_SYSTEM_APART = (
    "{% set system = messages[0].content if messages[0].role == 'system' else none %}"
    "{% set rest = messages if system is none else messages[1:] %}"
)
_ALTERNATE = _require("m.role == loop.cycle('user', 'assistant')", "turns must alternate")
_EACH_ARGUMENT = (
    '{{ "{" }}{% for k, v in c.function.arguments ITEMS %}"{{ k }}": {{ v | tojson }}'
    '{{ "" if loop.last else ", " }}{% endfor %}{{ "}" }}'
)

# Each has a habit with which published templates refuse a chat or lose a part of it.
HABITS = {
    "takes anything": HERMES,
    "knows no tools": _turns(),
    "reads only parts": _turns(_PARTS),
    "reads the first part of what is not system text": _turns(
        "{{ m.content if m.role == 'system' else m.content[0].text }}"
    ),
    "reads parts and knows tools": _turns(
        _with_calls().replace("{{ m.content }}", _PARTS), before=_TOOLS
    ),
    "skips a later system message": _turns(
        _with_calls(), "rest if m.role != 'system'", _SYSTEM_APART + "{{ system or '' }}" + _TOOLS
    ),
    "raises on a later system message": _turns(
        _require("loop.first or m.role != 'system'", "system comes first") + "{{ m.content }}"
    ),
    "gathers system messages at the top": _turns(
        over="messages if m.role != 'system'",
        before="{{ messages | selectattr('role', 'eq', 'system') | join(' ', 'content') }}",
    ),
    "alternates and takes no system": _turns(_ALTERNATE + "{{ m.content | trim }}"),
    "alternates after a system": _turns(
        _ALTERNATE + "{{ system if system and loop.first }}{{ m.content }}", "rest", _SYSTEM_APART
    ),
    "alternates and takes no empty turn": _turns(
        _ALTERNATE + _require("m.content", "a turn is empty") + "{{ m.content }}"
    ),
    "alternates around calls, with the system in a last user turn": _turns(
        "{{ system if system and loop.last and m.role == 'user' }}"
        "{% if m.tool_calls %}[TOOL_CALLS]{{ m.tool_calls | map(attribute='function') | list"
        " | tojson }}{% else %}{{ m.content }}{% endif %}",
        "rest",
        _SYSTEM_APART
        + "{% for m in rest if m.role != 'tool' and not m.tool_calls %}"
        + _ALTERNATE
        + "{% endfor %}"
        + _TOOLS,
    ),
    "takes one call with no text, and quotes results": _turns(
        "{% if m.tool_calls %}"
        + _require("m.tool_calls | length == 1", "one call at a time")
        + "{% set c = m.tool_calls[0] %}"
        + _object("parameters")
        + "}{% else %}{{ m.content | tojson if m.role == 'tool' else m.content }}{% endif %}",
        before=_TOOLS,
    ),
    "writes only the first call": _turns(
        _with_calls(calls="(m.tool_calls or [])[:1]"), before=_TOOLS
    ),
    "loops over arguments": _turns(
        _with_calls(_EACH_ARGUMENT.replace("ITEMS", "| items")), before=_TOOLS
    ),
    "skips arguments that are no object": _turns(
        _with_calls("{{ c.function.arguments | tojson if c.function.arguments is mapping }}"),
        before=_TOOLS,
    ),
    "skips results": _turns(_with_calls(), "messages if m.role != 'tool'", _TOOLS),
    "needs a user": _turns(
        before=_require("messages | selectattr('role', 'eq', 'user') | list", "no user asked")
    ),
}
# No rewrite gets every chat past these, and no small probe shows that.
LOSSY = {
    "keeps the last five messages": _turns(over="messages[-5:]"),
    "cuts long texts": _turns("{{ m.content[:150] }}"),
    "keeps first lines": _turns("{{ m.content.partition('\\n')[0] }}"),
    "sorts long chats": _turns(
        over="(messages | sort(attribute='role') if messages | length > 4 else messages)"
    ),
}
