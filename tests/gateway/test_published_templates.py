"""An agent's chat on the templates that models are published with, of which TRL has copies."""

from pathlib import Path

import pytest
from transformers.utils.chat_template_utils import _compile_jinja_template

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay_gateway.inputs.request import Chat
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.efforts import LEVELS
from kvrelay_gateway.text.template.dialect import compiled
from kvrelay_gateway.text.template.fitting import with_arguments_as_json
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support.templates import ADD

FOLDER = Path(__file__).parents[2] / "build/tools/trainers/site-packages/trl/chat_templates"
pytestmark = [
    pytest.mark.thorough,
    pytest.mark.skipif(not FOLDER.exists(), reason="`make test-all` installs TRL"),
]

FORMATS = {
    "deepseekv3": "deepseek_v3",
    "deepseekv3_v2": "deepseek_v3",
    "deepseekv3_v4": "deepseek_v3",
    "deepseekv3_v5": "deepseek_v31",
    "gemma4": "gemma4",
    "glm4moe": "glm45",
    "glm5_2": "glm47",
    "gptoss": "harmony",
    "lfm2_2_5_v5": "lfm2",
    "llama3_1": "llama3_json",
    "mistral_medium_3_5": "mistral_v11",
    "nemotron_3_nano": "qwen3_coder",
    "olmo3_instruct": "olmo3",
    "qwen3": "hermes",
    "qwen3_6": "qwen3_coder",
    "qwen3_8": "qwen3_coder",
    "qwen3_coder": "qwen3_coder",
}
TASK = [{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Add them."}]


def turn(number):
    function = {"name": "add", "arguments": {"a": number}}
    call = {"id": f"call_{number}", "type": "function", "function": function}
    return [
        {"role": "assistant", "content": "Next.", "reasoning": "A plan.", "tool_calls": [call]},
        {"role": "tool", "content": f"Result {number}", "tool_call_id": call["id"]},
    ]


@pytest.mark.parametrize("name", FORMATS)
def test_its_calls_are_known_any_effort_is_taken_and_its_history_stays(tiny_model, name):
    tokenizer = Tokenizer(open_checkpoint(str(tiny_model)))
    template = ChatTemplate(tokenizer, GatewaySettings(chat_template=f"{FOLDER}/{name}.jinja"))
    assert template.own_tool_format == FORMATS[name]

    def prompt(messages, **fields):
        return tokenizer.decode(template.encode(Chat(messages=messages, tools=[ADD], **fields)).ids)

    for effort in LEVELS:
        assert "Add them." in prompt(TASK, reasoning_effort=effort)
    history = TASK + turn(1) + turn(2)
    grown = prompt([*history, *turn(3), {"role": "system", "content": "A note."}])
    assert grown.partition("Result 2")[0] == prompt(history).partition("Result 2")[0]
    assert "A note." in grown.partition("Result 3")[2]


@pytest.mark.parametrize("name", FORMATS)
def test_it_writes_what_it_does_in_transformers(name):
    source, messages = (FOLDER / f"{name}.jinja").read_text(), [*TASK, *turn(1), *turn(2)]
    if name.startswith("deepseek"):  # Which take arguments only as text.
        messages = with_arguments_as_json(messages)
    given = {"messages": messages, "tools": [ADD], "bos_token": "<s>", "eos_token": "</s>"}
    given["strftime_now"] = lambda _: "today"
    assert compiled(source).render(given) == _compile_jinja_template(source).render(given)
