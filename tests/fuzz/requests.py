"""A well-formed request for each HTTP API, with as many kinds of part as it takes."""

_PARAMETERS = {"type": "object", "properties": {"path": {"type": "string"}}}
_FUNCTION = {"name": "read", "description": "Reads a file.", "parameters": _PARAMETERS}
_ARGUMENTS = '{"path": "a"}'
_PICTURE = "data:image/png;base64,iVBORw0KGgo="
_CACHED = {"cache_control": {"type": "ephemeral", "ttl": "1h"}}
_SAMPLING = {"model": "m", "temperature": 0.5, "top_p": 0.9, "stream": True}

COMPLETION = _SAMPLING | {
    "prompt": [[1, 2], [3]],
    "stop": ["a"],
    "logit_bias": {"7": -1.5},
    "n": 2,
    "seed": 3,
    "logprobs": 2,
    "echo": False,
    "guided_choice": ["yes", "no"],
    "stream_options": {"include_usage": True},
}
CHAT = _SAMPLING | {
    "messages": [
        {"role": "system", "content": [{"type": "text", "text": "Be brief."} | _CACHED]},
        {"role": "user", "content": [{"type": "image_url", "image_url": {"url": _PICTURE}}]},
        {
            "role": "assistant",
            "content": None,
            "reasoning": "Hm.",
            "tool_calls": [
                {
                    "id": "1",
                    "type": "function",
                    "function": {"name": "read", "arguments": _ARGUMENTS},
                }
            ],
        },
        {"role": "tool", "tool_call_id": "1", "content": "text"},
    ],
    "tools": [{"type": "function", "function": _FUNCTION}],
    "tool_choice": {"type": "function", "function": {"name": "read"}},
    "response_format": {"type": "json_schema", "json_schema": {"name": "a", "schema": _PARAMETERS}},
    "max_completion_tokens": 9,
    "prompt_cache_retention": "24h",
}
RESPONSES = _SAMPLING | {
    "instructions": "Be brief.",
    "input": [
        {"role": "user", "content": [{"type": "input_image", "image_url": _PICTURE}]},
        {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": "Hm"}]},
        {"type": "function_call", "call_id": "1", "name": "read", "arguments": _ARGUMENTS},
        {"type": "function_call_output", "call_id": "1", "output": "text"},
        {"type": "custom_tool_call", "call_id": "2", "name": "patch", "input": "a"},
        {"type": "custom_tool_call_output", "call_id": "2", "output": "done"},
    ],
    "tools": [
        {"type": "function"} | _FUNCTION,
        {"type": "namespace", "name": "files", "tools": [{"type": "function"} | _FUNCTION]},
        {"type": "custom", "name": "patch", "format": {"type": "text"}},
    ],
    "tool_choice": {"type": "function", "name": "read"},
    "text": {"format": {"type": "json_schema", "name": "a", "schema": _PARAMETERS}},
    "reasoning": {"effort": "low"},
    "max_output_tokens": 90,
}
MESSAGES = _SAMPLING | {
    "system": [{"type": "text", "text": "Be brief."} | _CACHED],
    "messages": [
        {
            "role": "user",
            "content": [
                {
                    "type": "image",
                    "source": {"type": "base64", "media_type": "image/png", "data": "iVBORw0KGgo="},
                }
            ],
        },
        {
            "role": "assistant",
            "content": [
                {"type": "thinking", "thinking": "Hm.", "signature": "a"},
                {"type": "tool_use", "id": "1", "name": "read", "input": {"path": "a"}},
            ],
        },
        {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "1", "content": "a"}]},
    ],
    "tools": [{"name": "read", "input_schema": _PARAMETERS}],
    "tool_choice": {"type": "auto", "disable_parallel_tool_use": True},
    "thinking": {"type": "enabled", "budget_tokens": 1024},
    "stop_sequences": ["a"],
    "max_tokens": 2000,
}
