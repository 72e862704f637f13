"""Calls as Mistral's own library writes them, for each version of its tokenizer."""

import base64
import json

import pytest
from mistral_common.protocol.instruct.messages import AssistantMessage
from mistral_common.protocol.instruct.tool_calls import FunctionCall, ToolCall
from mistral_common.tokens.tokenizers import instruct
from mistral_common.tokens.tokenizers.base import (
    SpecialTokenPolicy,
    SpecialTokens,
    TokenizerVersion,
)
from mistral_common.tokens.tokenizers.tekken import Tekkenizer

from tests.gateway.test_call_formats import edit, form_of, loaded
from tests.gateway.test_reply_parser import at_every_split


def tokenizer_of_bytes(version):
    special = [
        {"rank": rank, "token_str": token.value, "is_control": True}
        for rank, token in enumerate(SpecialTokens)
    ]
    each_byte = [
        {"rank": byte, "token_bytes": base64.b64encode(bytes([byte])).decode(), "token_str": None}
        for byte in range(256)
    ]
    size = len(each_byte) + len(special)
    return Tekkenizer(each_byte, special, "(?s).", size, len(special), TokenizerVersion(version))


@pytest.mark.parametrize(
    ("version", "name"),
    [("v3", "mistral"), ("v7", "mistral"), ("v11", "mistral_v11"), ("v13", "mistral_v11")],
)
def test_we_read_what_mistrals_library_writes(version, name):
    made = edit(code='é "[ARGS]"\n', list=[1, None]) + edit()
    calls = [
        ToolCall(id="a1b2c3d4e", function=FunctionCall(name=tool, arguments=json.dumps(arguments)))
        for tool, arguments in made
    ]
    tokenizer = tokenizer_of_bytes(version)
    writer = getattr(instruct, f"InstructTokenizer{version.upper()}")(tokenizer)
    *ids, _end = writer.encode_assistant_message(AssistantMessage(tool_calls=calls), False, False)
    text = tokenizer.decode(ids, SpecialTokenPolicy.KEEP)
    reasoning, content, parsed, called = at_every_split(form_of(name), text)
    assert (reasoning, content, loaded(parsed), called) == ("", "", made, True)
