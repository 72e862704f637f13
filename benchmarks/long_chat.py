"""What the gateway costs an agent's long conversation: python -m benchmarks.long_chat.

A chat of 128,000 tokens, 400 messages and 60 tools grows turn by turn, through each API. The model
is tiny, and has the default model's tokenizer. The gateway's time is that of its own stages. A
caller that polls meanwhile shows for how long the event loop keeps others waiting.
"""

import argparse
import http.client
import itertools
import json
import multiprocessing
import random
import statistics
import tempfile
import time
from pathlib import Path

from transformers import AutoTokenizer

from benchmarks.servers import ours
from kvrelay.runtime.flags import DEFAULT_MODEL
from tests.support import models
from tests.support.call_formats import template_of

TOKENS, MESSAGES, TOOLS, TURNS = 128_000, 400, 60, 21
GATEWAY_STAGES = ("receive", "tokenize", "route")
SOURCE = Path(__file__).parents[1] / "common"


class Conversation:
    """Its results are pieces of this project's own code."""

    def __init__(self, result_characters, seed):
        self._code = "\n".join(path.read_text() for path in sorted(SOURCE.rglob("*.py")))
        self._rng, self._numbers = random.Random(seed), itertools.count()
        self.system = self._text(8000)
        self.tools = [self._tool(number) for number in range(TOOLS)]
        self._result_characters = result_characters
        self.turns = []
        for _ in range(MESSAGES // 2 - TURNS // 2):
            self.grow()

    def grow(self):
        arguments = {"path": f"src/{self._rng.randrange(999)}.py", "text": self._text(100)}
        said, result = self._text(100), self._text(self._result_characters)
        self.turns.append((f"call_{next(self._numbers)}", said, arguments, result))

    def chat(self):
        messages = [{"role": "system", "content": self.system}, {"role": "user", "content": "Go"}]
        for id_, said, arguments, result in self.turns:
            call = {"id": id_, "function": {"name": "tool_1", "arguments": json.dumps(arguments)}}
            messages.append({"role": "assistant", "content": said, "tool_calls": [call]})
            messages.append({"role": "tool", "tool_call_id": id_, "content": result})
        tools = [{"type": "function", "function": tool} for tool in self.tools]
        return "/v1/chat/completions", {"messages": messages, "tools": tools, "max_tokens": 2}

    def messages(self):
        messages = [{"role": "user", "content": "Go"}]
        for id_, said, arguments, result in self.turns:
            call = {"type": "tool_use", "id": id_, "name": "tool_1", "input": arguments}
            answer = {"type": "tool_result", "tool_use_id": id_, "content": result}
            messages.append(
                {"role": "assistant", "content": [{"type": "text", "text": said}, call]}
            )
            messages.append({"role": "user", "content": [answer]})
        tools = [
            {"name": t["name"], "description": t["description"], "input_schema": t["parameters"]}
            for t in self.tools
        ]
        body = {"system": self.system, "messages": messages, "tools": tools, "max_tokens": 2}
        return "/v1/messages", body

    def responses(self):
        items = [{"role": "user", "content": "Go"}]
        for id_, said, arguments, result in self.turns:
            call = {"call_id": id_, "name": "tool_1", "arguments": json.dumps(arguments)}
            items += [{"role": "assistant", "content": said}, {"type": "function_call", **call}]
            items.append({"type": "function_call_output", "call_id": id_, "output": result})
        tools = [{"type": "function", **tool} for tool in self.tools]
        body = {"instructions": self.system, "input": items, "tools": tools, "store": False}
        return "/v1/responses", body | {"max_output_tokens": 2}

    def _text(self, characters):
        start = self._rng.randrange(len(self._code) - characters)
        return self._code[start : start + characters]

    def _tool(self, number):
        names = ("path", "text", "mode", "reason")
        listed = {name: {"type": "string", "description": self._text(60)} for name in names}
        parameters = {"type": "object", "properties": listed, "required": ["path"]}
        return {"name": f"tool_{number}", "description": self._text(300), "parameters": parameters}


def post(port, path, body):
    data, connection = json.dumps(body), http.client.HTTPConnection("127.0.0.1", port, timeout=600)
    connection.connect()
    began = time.monotonic()
    connection.request("POST", path, data, {"Content-Type": "application/json"})
    return began, connection.getresponse()


def result_size(port):
    """The characters in a tool's result with which the chat has TOKENS, on this template."""

    def tokens(characters):
        conversation = Conversation(characters, "sizing")
        for _ in range(TURNS // 2):  # The middle turn of a measurement is the one of that size.
            conversation.grow()
        _, body = conversation.chat()
        _, response = post(port, "/tokenize", {name: body[name] for name in ("messages", "tools")})
        return json.load(response)["count"]

    empty, full = tokens(0), tokens(2000)
    return round(2000 * (TOKENS - empty) / (full - empty))


def watch(port, pipe):
    """Asks for /health in a loop. Like a token, each answer takes one turn of the event loop."""
    connection, waits = http.client.HTTPConnection("127.0.0.1", port), []
    while not pipe.poll(0.002):
        began = time.monotonic()
        connection.request("GET", "/health")
        connection.getresponse().read()
        waits.append((began, time.monotonic() - began))
    pipe.send(waits)


def measure(port, conversation, spelling):
    """Returns each turn's prompt tokens, its stages, and when the gateway was working on it."""
    turns = []
    for _ in range(TURNS + 1):
        conversation.grow()
        path, body = spelling(conversation)
        began, response = post(port, path, body | {"return_timing": True})
        usage = (reply := json.load(response))["usage"]
        tokens = usage.get("prompt_tokens") or usage["input_tokens"]
        tokens += usage.get("cache_read_input_tokens", 0)
        stages = {stage["name"]: stage["ms"] for stage in reply["timing"]["stages"]}
        turns.append((tokens, stages, began, time.monotonic()))
        time.sleep(0.2)
    return turns


def report(name, turns, waits):
    (_, first, *_), *later = turns
    own = [sum(stages[stage] for stage in GATEWAY_STAGES) for _, stages, *_ in later]
    whole = [sum(stages.values()) for _, stages, *_ in later]
    line = f"{name}: {later[len(later) // 2][0]:,} tokens; gateway {statistics.median(own):.1f} ms"
    line += f" (at most {max(own):.1f}; {first['tokenize']:.0f} for the first turn)"
    line += f" of a TTFT of {statistics.median(whole):.0f} ms"
    if waits:
        longest = [max(w for at, w in waits if began - w <= at <= end) for *_, began, end in later]
        line += f"; others wait {1000 * statistics.median(longest):.1f} ms at the longest"
        line += f" ({1000 * max(longest):.1f} in the worst turn)"
    print(line, flush=True)


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks.long_chat", description=__doc__)
    parser.add_argument("--chat-template", type=Path, help="[default: a plain one, with XML calls]")
    given = parser.parse_args().chat_template
    tokenizer = AutoTokenizer.from_pretrained(DEFAULT_MODEL)
    plain = (
        template_of("qwen3_coder").replace("<|turn|>", "<|im_start|>").replace("</s>", "<|im_end|>")
    )
    tokenizer.chat_template = given.read_text() if given else plain
    with tempfile.TemporaryDirectory() as folder:
        sizes = {"hidden_size": 32, "num_attention_heads": 1, "num_key_value_heads": 1}
        sizes |= {"num_hidden_layers": 1, "sliding_window": 256, "max_position_embeddings": 1 << 18}
        models.random_model("mistral", vocab_size=len(tokenizer), **sizes).save_pretrained(folder)
        tokenizer.save_pretrained(folder)
        with ours("kvrelay", folder, "--kv-tokens 262144 --threads 1") as server:
            for process in server.processes():
                process.resume()
            port = int(server.url.rpartition(":")[2])
            size = result_size(port)
            for spelling in (Conversation.chat, Conversation.messages, Conversation.responses):
                name = spelling.__name__
                report(name, measure(port, Conversation(size, name), spelling), [])
                near, far = multiprocessing.Pipe()
                watcher = multiprocessing.Process(target=watch, args=(port, far), daemon=True)
                watcher.start()
                turns = measure(port, Conversation(size, f"watched {name}"), spelling)
                near.send("stop")
                report(f"{name}, beside a caller that polls", turns, near.recv())


if __name__ == "__main__":
    main()
