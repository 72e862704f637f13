"""In every format, a call that loses its worker in the middle arrives as if it had not."""

import json
import signal

import pytest

from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from tests.support import models
from tests.support.call_formats import reply, template_of, tokens_of
from tests.support.faulty import HELD_AFTER_TOKENS
from tests.support.fleet import Fleet
from tests.support.replies import Replies

ARGUMENTS = {"code": f"  if a <b:\n\t{'x' * HELD_AFTER_TOKENS}('é')\n\n", "lines": [1, None]}
LISTED = {"code": {"type": "string"}, "lines": {"type": "array"}}
TOOL = {"function": {"name": "edit", "parameters": {"properties": LISTED}}}
SOME = ("qwen3_coder", "gemma4", "harmony")


def pieces_of(event):
    return [
        call["function"]["arguments"] for call in event["choices"][0]["delta"].get("tool_calls", ())
    ]


@pytest.mark.thorough
@pytest.mark.parametrize("names", [SOME, sorted(TOOL_FORMATS.keys() - SOME)])
def test_a_call_survives_a_failover(tmp_path, names):
    words = sorted({word for name in names for word in tokens_of(name)})
    models.random_model(vocab_size=models.VOCABULARY + len(words)).save_pretrained(tmp_path)
    models.save_tokenizer(tmp_path, words)
    with Fleet(tmp_path) as fleet:
        fleet.add_worker("prefill0")
        fleet.add_worker("decode0")
        Replies(fleet.folder).script(
            {f"({n})": reply(n, [("edit", ARGUMENTS)], "hm") for n in names}
        )
        for name in names:
            (path := tmp_path / f"{name}.jinja").write_text(template_of(name))
            client = fleet.add_gateway(name, f"--chat-template {path}")
            body = {"messages": [{"role": "user", "content": f"({name})"}], "tools": [TOOL]}
            [whole] = client.request("/v1/chat/completions", body)[1]["choices"]
            [call] = whole["message"]["tool_calls"]
            assert json.loads(call["function"]["arguments"]) == ARGUMENTS
            assert (whole["message"]["reasoning"], whole["message"]["content"]) == ("hm", None)

            client.wait_until_idle()
            client.hold.touch()
            stream = client.events("/v1/chat/completions", body | {"tool_choice": "required"})
            events = [next(stream) for _ in range(HELD_AFTER_TOKENS)]
            fleet["decode0"].signal(signal.SIGKILL)
            fleet["decode0"].exit_code()
            client.hold.unlink()
            fleet["decode0"].start()
            events += stream
            assert "".join(p for e in events for p in pieces_of(e)) == call["function"]["arguments"]
            assert events[-1]["choices"][0]["finish_reason"] == "tool_calls"
            fleet[name].signal(signal.SIGKILL)
