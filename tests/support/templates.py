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
