"""In every format, a call that loses its worker in the middle arrives as if it had not."""

import json
import random
import re
import signal

import pytest
from tokenizers import Tokenizer

from kvrelay_gateway.text.calls.formats import TOOL_FORMATS
from tests.gateway.test_call_formats import CODE
from tests.support import models
from tests.support.call_formats import reply, template_of, tokens_of
from tests.support.cluster import wait_until
from tests.support.fleet import Fleet
from tests.support.replies import Replies

# Inside a string, a grammar allows neither its closing tag nor a marker's token.
ENFORCEABLE = [each for each in CODE if not re.search("parameter|think|tool_call", each)]
LISTED = {"code": {"type": "string"}, "lines": {"type": "array"}}
TOOL = {"function": {"name": "edit", "parameters": {"properties": LISTED}}}


def pieces_of(event):
    return [
        call["function"]["arguments"] for call in event["choices"][0]["delta"].get("tool_calls", ())
    ]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("formats")
    words = sorted({word for name in TOOL_FORMATS for word in tokens_of(name)})
    models.random_model(vocab_size=models.VOCABULARY + len(words)).save_pretrained(folder)
    models.save_tokenizer(folder, words)
    return folder


@pytest.fixture(scope="module")
def fleet(folder):
    with Fleet(folder) as fleet:
        fleet.add_worker("prefill0")
        fleet.add_worker("decode0")
        yield fleet


def drawn_arguments(rng, pieces):
    code = "".join(rng.choices(pieces, k=6))
    return {"code": code, "lines": [rng.randrange(99), None, rng.choice(pieces)]}


@pytest.mark.thorough
@pytest.mark.parametrize("name", TOOL_FORMATS)
def test_any_call_survives_a_failover_at_any_token(fleet, folder, name):
    rng = random.Random(name)
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    (path := folder / f"{name}.jinja").write_text(template_of(name))
    client = fleet.add_gateway(name, f"--chat-template {path}")
    for choice in ("auto", "required", "required"):
        arguments = drawn_arguments(rng, CODE if choice == "auto" else ENFORCEABLE)
        text = reply(name, [("edit", arguments)], "hm")
        Replies(fleet.folder).script({"(cue)": text})
        body = {"messages": [{"role": "user", "content": "(cue)"}], "tools": [TOOL]}
        [whole] = client.request("/v1/chat/completions", body)[1]["choices"]
        [call] = whole["message"]["tool_calls"]
        assert json.loads(call["function"]["arguments"]) == arguments
        assert (whole["message"]["reasoning"], whole["message"]["content"]) == ("hm", None)

        client.wait_until_idle()
        first, last = (len(tokenizer.encode(t)) for t in (reply(name, [], "hm"), text))
        client.hold.write_text(str(rng.randrange(first, last - 1)))
        stream = client.events("/v1/chat/completions", body | {"tool_choice": choice})
        events = [next(stream)]
        wait_until((held := client.hold.with_name("held")).exists)
        fleet["decode0"].signal(signal.SIGKILL)
        fleet["decode0"].exit_code()
        client.hold.unlink()
        held.unlink()
        fleet["decode0"].start()
        events += stream
        assert "".join(p for e in events for p in pieces_of(e)) == call["function"]["arguments"]
        assert events[-1]["choices"][0]["finish_reason"] == "tool_calls"
    fleet[name].signal(signal.SIGKILL)
