"""Request lengths and arrival times, and the random prompts that are made afresh for them."""

import functools
import itertools
import json
import random
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Any

from kvrelay.runtime.errors import StartupError

MOONCAKE_BLOCK_TOKENS = 512
MAX_TOKEN_ID = 10_000
TOOL_TOKENS = 100  # About one tool's definition, in the common vocabularies.
_TOOL_WORDS = 50

# After a space, each is one token in the common vocabularies.
_WORDS = """time year people way day man thing woman life child world school state family student
    group country problem hand part place case week company system program question work number
    night point home water room mother area money story fact month lot right study book eye job word
    business issue side kind head house service friend father power hour game line end member law
    car city name team minute idea body back parent face level office door health person art war
    history party result change morning reason research girl food moment air teacher force music"""


@dataclass(frozen=True)
class Agent:
    """What makes a request the first turn of an agent's conversation."""

    system_tokens: int
    tools: int
    result_tokens: int
    pauses: tuple[float, ...]
    """The seconds that a tool takes before each later turn."""


@dataclass(frozen=True)
class Shape:
    """A request without its prompt. Requests share a prefix as far as their block ids do."""

    due: float
    """Seconds from the start of the run."""
    prompt_tokens: int
    output_tokens: int
    block_ids: tuple[int, ...] = ()
    block_tokens: float = MOONCAKE_BLOCK_TOKENS
    agent: Agent | None = None


@dataclass(frozen=True)
class Spec:
    due: float
    prompt: list[int] | str
    output_tokens: int
    history: tuple[tuple[str, str], ...] = ()
    """The role and text of each message before the prompt. Only a text prompt has any."""
    tool_results: tuple[tuple[float, str], ...] = ()
    """For each later turn, the pause before it in seconds, and its new message."""

    def messages(self) -> list[dict[str, Any]]:
        every = *self.history, ("user", self.prompt)
        return [{"role": role, "content": content} for role, content in every]

    def whole_prompt(self) -> list[int] | str:
        """For a completion. Nothing is put between messages, so each turn extends the last."""
        if not isinstance(self.prompt, str):
            return self.prompt
        return "".join(text for _, text in self.history) + self.prompt

    def followed_by(self, answer: str, tool_result: str) -> "Spec":
        history = *self.history, ("user", str(self.prompt)), ("assistant", answer)
        return Spec(self.due, tool_result, self.output_tokens, history)


def poisson(
    count: int, prompt_tokens: int, output_tokens: int, rate: float = 1, seed: int = 0
) -> list[Shape]:
    """The mean rate is exact, and a seed gives the same pattern at every rate."""
    draw = random.Random(seed).expovariate
    times = itertools.accumulate((draw(1) for _ in range(count - 1)), initial=0.0)
    return at_rate([Shape(due, prompt_tokens, output_tokens) for due in times], rate)


def as_agents(
    shapes: Sequence[Shape],
    *,
    turns: int,
    system_tokens: int,
    tools: int,
    result_tokens: int,
    pause_seconds: float,
    seed: int = 0,
) -> list[Shape]:
    """Pauses vary by half either way, so that the conversations do not keep in step."""
    draw = random.Random(seed).uniform

    def agent() -> Agent:
        pauses = tuple(pause_seconds * draw(0.5, 1.5) for _ in range(turns - 1))
        return Agent(system_tokens, tools, result_tokens, pauses)

    return [replace(shape, agent=agent()) for shape in shapes]


def every_turn(shapes: Sequence[Shape]) -> list[Shape]:
    """One shape for each request that will be sent, with the length of its whole prompt."""
    requests = []
    for shape in shapes:
        if not (agent := shape.agent):
            requests.append(shape)
            continue
        first = agent.system_tokens + agent.tools * TOOL_TOKENS + shape.prompt_tokens
        growth = shape.output_tokens + agent.result_tokens
        for turn in range(len(agent.pauses) + 1):
            requests.append(Shape(shape.due, first + turn * growth, shape.output_tokens))
    return requests


def mean_rate(shapes: Sequence[Shape]) -> float | None:
    span = shapes[-1].due - shapes[0].due
    return (len(shapes) - 1) / span if span else None


def at_rate(shapes: Sequence[Shape], rate: float) -> list[Shape]:
    own_rate = mean_rate(shapes)
    if own_rate is None and len(shapes) > 1:
        raise StartupError(
            f"all {len(shapes)} requests arrive at once, so they have no rate to change; "
            "take more of the trace with --requests"
        )
    return scaled(shapes, time=(own_rate or rate) / rate)


def scaled(shapes: Sequence[Shape], *, time: float = 1, length: float = 1) -> list[Shape]:
    return [
        Shape(
            shape.due * time,
            max(1, round(shape.prompt_tokens * length)),
            max(1, round(shape.output_tokens * length)),
            shape.block_ids,
            shape.block_tokens * length,
        )
        for shape in shapes
    ]


def clipped(shape: Shape, context: int) -> Shape:
    """Fits a request to the context: first its prompt, down to half of it, then its output."""
    prompt = min(shape.prompt_tokens, max(context - shape.output_tokens, context // 2))
    output = min(shape.output_tokens, context - prompt)
    return replace(shape, prompt_tokens=prompt, output_tokens=output)


def with_prompts(
    shapes: Sequence[Shape], *, text: bool = False, max_token_id: int = MAX_TOKEN_ID
) -> list[Spec]:
    """Every call draws new prompts, so no prefix cache can have seen them. Send each list once.

    Agents' conversations need `text`.
    """
    draw = random.Random().choices  # Seeded by the system, whatever the caller has seeded.
    # Special tokens are at the very bottom of a vocabulary, or at its top.
    ids = range(max_token_id // 10, max_token_id + 1)
    alphabet: list[Any] = _WORDS.split() if text else list(ids)
    blocks: dict[tuple[int, int], list[Any]] = {}
    specs = []

    def words(count: int) -> str:
        return " ".join(draw(alphabet, k=count))

    @functools.cache  # So that the conversations of one call share it.
    def system_prompt(tokens: int, tools: int) -> str:
        definitions = (_tool(number, words(_TOOL_WORDS)) for number in range(tools))
        return "\n".join([words(tokens), *definitions, ""])

    for shape in shapes:
        prompt: list[Any] = []
        for position, block_id in enumerate(shape.block_ids):
            if (position, block_id) not in blocks:
                size = round((position + 1) * shape.block_tokens) - len(prompt)
                blocks[position, block_id] = draw(alphabet, k=size)
            prompt += blocks[position, block_id]
        del prompt[shape.prompt_tokens :]
        prompt += draw(alphabet, k=shape.prompt_tokens - len(prompt))
        spec = Spec(shape.due, " ".join(prompt) if text else prompt, shape.output_tokens)
        if agent := shape.agent:
            system = "system", system_prompt(agent.system_tokens, agent.tools)
            results = tuple((pause, f"\n{words(agent.result_tokens)}") for pause in agent.pauses)
            spec = replace(spec, history=(system,), tool_results=results)
        specs.append(spec)
    return specs


def _tool(number: int, description: str) -> str:
    """A tool's definition, as a chat template would write it into the system prompt.

    It is not sent in `tools`, which servers write out differently, ignore, or refuse.
    """
    parameters = {
        "type": "object",
        "properties": {"path": {"type": "string"}},
        "required": ["path"],
    }
    function = {"name": f"tool_{number}", "description": description, "parameters": parameters}
    return json.dumps({"type": "function", "function": function})
