"""Scripted replies from real workers. They compute all KV, and only the sampled tokens are ours.

    replies = Replies(fleet.folder)
    replies.script({"": "Hello.", "What is 2 + 2?": "4"})

A reply depends only on the prompt, so any worker can go on with it after a failover.
"""

import functools
import json
from pathlib import Path
from typing import NamedTuple

from tokenizers import Tokenizer

END = "</s>"


class Prompt(NamedTuple):
    text: str
    tokens: int
    cached: int
    """How many of its first tokens no worker computed."""


class Replies:
    """The script of every worker that has its switches in this folder."""

    def __init__(self, folder):
        self._script, self._record = Path(folder, "replies"), Path(folder, "prompts")

    def script(self, replies):
        """Maps cues to replies. A prompt gets the reply of the last listed cue that it contains.

        A reply is a text, or a list of token ids, and the end token follows it. A prompt with no
        cue gets the model's own tokens. Under a grammar, the reply must be one that it allows.
        """
        self._record.write_text("")
        self._script.with_suffix(".new").write_text(json.dumps(replies))
        self._script.with_suffix(".new").replace(self._script)

    def prompts(self):
        """Each different prompt that workers have computed since `script`, oldest first."""
        found = {}
        for line in self._record.read_text().splitlines():
            text, tokens, start = json.loads(line)
            cached = min(start, found[text].cached) if text in found else start
            found[text] = Prompt(text, tokens, cached)
        return list(found.values())

    def replace_samples(self, runner_class, model):
        """Called in a worker. It needs a backend that launches no step ahead, such as the CPU's."""
        real = runner_class.run
        tokenizer = functools.cache(lambda: Tokenizer.from_file(f"{model}/tokenizer.json"))

        @functools.lru_cache(256)
        def text_of(request):
            return tokenizer().decode(list(request.prompt), skip_special_tokens=False)

        @functools.lru_cache(256)
        def reply_to(request):
            script = json.loads(self._script.read_text())
            if not (cues := [cue for cue in script if cue in text_of(request)]):
                return None
            if isinstance(reply := script[cues[-1]], str):
                reply = tokenizer().encode(reply, add_special_tokens=False).ids
            return [*reply, tokenizer().token_to_id(END)]

        def run(runner, output, following=None):
            sampled = real(runner, output, following)
            if not self._script.exists():
                return sampled
            assert following is None
            for chunk in output.chunks:
                if chunk.choice is None and len(chunk.request.prompt) > 1:  # Not the warm-up.
                    self._note(text_of(chunk.request), len(chunk.request.prompt), chunk.start)
            for index, request, position in _samples(output):
                if reply := reply_to(request):
                    sampled.tokens[index] = reply[min(position, len(reply) - 1)]
            return sampled

        runner_class.run = run

    def _note(self, text, tokens, start):
        with self._record.open("ab", buffering=0) as record:  # One write, as workers share it.
            record.write(json.dumps([text, tokens, start]).encode() + b"\n")


def _samples(output):
    """Each sample's index in the sampler's output, its request, and its position in the reply."""
    for index, choice in enumerate(output.decodes.choices):
        yield index, choice.request, len(choice.generated)
    for chunk, indices in zip(output.chunks, output.sample_ranges(), strict=True):
        for index, sample in zip(indices[len(chunk.scored) :], chunk.samples, strict=True):
            yield index, chunk.request, len(sample.generated) + len(sample.draft)
