"""The libraries that agents are built on, against one split cluster with scripted replies.

Each is imported by its fixture. They take seconds to load, and every pytest process collects this.
"""

import json
import socket

import openai
import pytest

from tests.agents import checkpoint
from tests.agents.checkpoint import hermes_call
from tests.support import templates
from tests.support.fleet import Fleet
from tests.support.replies import Replies

KEY, MODEL, CONTEXT = "the-key", "coder", 2048
QUESTION, THOUGHT = "What is the weather in Tromsø?", "I must look that up."
RESULT, ANSWER = "sleet, -2 degrees", "There is sleet. Take a coat."
FOLLOW_UP, LAST_ANSWER = "And a hat?", "Yes, a hat too."
ARGUMENTS = {"city": "Tromsø", "days": 2}
SCHEMA = {
    "type": "object",
    "properties": {"city": {"type": "string"}, "days": {"type": "integer"}},
    "required": ["city", "days"],
}
ASKED = [{"role": "user", "content": QUESTION}]
HELLO = {"model": MODEL, "max_tokens": 200, "messages": [{"role": "user", "content": "Hello."}]}

either_way = pytest.mark.parametrize("streamed", [False, True], ids=["whole", "streamed"])


@pytest.fixture(scope="module")
def cluster(tmp_path_factory):
    with Fleet(checkpoint.save(tmp_path_factory.mktemp("agents"), templates.HERMES)) as fleet:
        for name in ("prefill0", "decode0"):
            fleet.add_worker(name, f"--max-model-len {CONTEXT}")
        flags = f"--served-model-name {MODEL} --api-key {KEY}"
        fleet.client = fleet.add_gateway(flags=flags, api_key=KEY)
        yield fleet
        fleet.client.wait_until_idle()


@pytest.fixture(autouse=True)
def replies(cluster):
    (replies := Replies(cluster.folder)).script(
        {
            "": "Good morning. How are you?",
            QUESTION: f"<think>{THOUGHT}</think>" + hermes_call("weather", **ARGUMENTS),
            RESULT: ANSWER,
            FOLLOW_UP: LAST_ANSWER,
        }
    )
    return replies


@pytest.fixture(autouse=True)
def only_the_cluster(monkeypatch):
    """Turns off the libraries' telemetry and downloads, and fails if one looks up another host."""
    for name in ("MODEL_COST_MAP", "ANTHROPIC_BETA_HEADERS"):
        monkeypatch.setenv(f"LITELLM_LOCAL_{name}", "True")
    monkeypatch.setenv("LITELLM_MODE", "PRODUCTION")  # Otherwise it loads any .env file.
    monkeypatch.setenv("OPENAI_AGENTS_DISABLE_TRACING", "1")
    monkeypatch.setenv("no_proxy", "*")
    monkeypatch.delenv("ANTHROPIC_AUTH_TOKEN", raising=False)
    real, others = socket.getaddrinfo, []

    def getaddrinfo(host, *arguments, **options):
        if host not in ("127.0.0.1", b"127.0.0.1"):
            others.append(host)
            raise socket.gaierror(socket.EAI_NONAME, "not the cluster")
        return real(host, *arguments, **options)

    monkeypatch.setattr(socket, "getaddrinfo", getaddrinfo)
    yield
    assert not others


class TestAnthropic:
    @pytest.fixture
    def anthropic(self):
        import anthropic

        return anthropic

    @pytest.fixture
    def client(self, anthropic, cluster):
        """It checks each answer against the SDK's types."""
        with anthropic.Anthropic(
            base_url=cluster.client.url,
            api_key=KEY,
            max_retries=0,
            _strict_response_validation=True,
        ) as client:
            yield client

    @pytest.fixture
    def ask(self, client, streamed):
        def ask(**changes):
            if not streamed:
                return client.messages.create(**HELLO | changes)
            with client.messages.stream(**HELLO | changes) as stream:
                return stream.get_final_message()

        return ask

    @either_way
    def test_thinking_a_call_and_its_result(self, ask, replies):
        options = {
            "system": [
                {"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}
            ],
            "tools": [{"name": "weather", "input_schema": SCHEMA}],
            "thinking": {"type": "enabled", "budget_tokens": 1024},
            "max_tokens": 1100,
        }
        first = ask(messages=ASKED, **options)
        thinking, call = first.content
        assert (first.stop_reason, thinking.thinking) == ("tool_use", THOUGHT)
        assert (call.name, call.input) == ("weather", ARGUMENTS)

        result = {"type": "tool_result", "tool_use_id": call.id, "content": RESULT}
        sent_back = [
            {"role": "assistant", "content": first.content},
            {"role": "user", "content": [result]},
        ]
        second = ask(messages=ASKED + sent_back, **options)
        assert (second.stop_reason, [b.text for b in second.content]) == ("end_turn", [ANSWER])
        before, after = replies.prompts()
        assert "Be brief." in before.text
        assert after.text.startswith(f"{before.text}<think>{THOUGHT}</think><tool_call>")
        usage = second.usage
        uncached = usage.input_tokens + (usage.cache_creation_input_tokens or 0)
        assert uncached + usage.cache_read_input_tokens == after.tokens
        assert usage.cache_read_input_tokens == after.cached >= 0.9 * before.tokens

    @either_way
    def test_why_a_reply_stopped(self, ask):
        stopped = ask(stop_sequences=["never", " How"])
        assert (stopped.stop_reason, stopped.stop_sequence) == ("stop_sequence", " How")
        assert stopped.content[0].text == "Good morning."
        cut = ask(max_tokens=3)
        assert (cut.stop_reason, cut.usage.output_tokens) == ("max_tokens", 3)

    def test_count_tokens_gives_the_length_of_the_prompt(self, client, replies):
        request = {"model": MODEL, "messages": ASKED, "system": "Be brief."}
        request["tools"] = [{"name": "weather", "input_schema": SCHEMA}]
        counted = client.messages.count_tokens(**request)
        assert not replies.prompts()
        client.messages.create(**request, max_tokens=1)
        assert [each.tokens for each in replies.prompts()] == [counted.input_tokens]

    @either_way
    @pytest.mark.parametrize(
        ("changes", "error", "kind", "text"),
        [
            ({"model": "other"}, "NotFoundError", "not_found_error", "other"),
            ({"max_tokens": -1}, "BadRequestError", "invalid_request_error", "max_tokens"),
            (  # Claude Code shortens its history when it reads these words.
                {"system": "word " * 2 * CONTEXT},
                "BadRequestError",
                "invalid_request_error",
                r"prompt is too long: \d+ tokens > \d+",
            ),
        ],
        ids=["model", "max_tokens", "too long"],
    )
    def test_errors_have_their_types(self, anthropic, ask, changes, error, kind, text):
        with pytest.raises(getattr(anthropic, error), match=text) as raised:
            ask(**changes)
        assert (raised.value.body["type"], raised.value.body["error"]["type"]) == ("error", kind)

    def test_the_key_may_come_as_x_api_key(self, anthropic, client):
        """The SDK itself sends a bearer token, which is left out here."""

        def ask(key):
            headers = {"X-Api-Key": key, "Authorization": anthropic.omit}
            return client.messages.create(**HELLO, extra_headers=headers)

        assert ask(KEY).stop_reason == "end_turn"
        with pytest.raises(anthropic.AuthenticationError) as raised:
            ask("wrong")
        assert raised.value.body["type"] == "error"
        assert raised.value.body["error"]["type"] == "authentication_error"


class TestOpenAiAgents:
    @pytest.fixture
    def calls(self):
        return []

    @pytest.fixture
    async def run(self, cluster, calls, streamed):
        import agents

        @agents.function_tool
        def weather(city: str, days: int) -> str:
            """Gives the forecast."""
            calls.append({"city": city, "days": days})
            return RESULT

        async def run(text, **options):
            agent = agents.Agent(
                "forecaster", instructions="Be brief.", model=model, tools=[weather]
            )
            options["run_config"] = agents.RunConfig(tracing_disabled=True)
            if not streamed:
                return await agents.Runner.run(agent, text, **options)
            result = agents.Runner.run_streamed(agent, text, **options)
            raw = [e.data async for e in result.stream_events() if e.type == "raw_response_event"]
            deltas = [each.delta for each in raw if each.type == "response.output_text.delta"]
            assert "".join(deltas) == result.final_output
            return result

        url = f"{cluster.client.url}/v1"
        async with openai.AsyncOpenAI(base_url=url, api_key=KEY, max_retries=0) as client:
            model = agents.OpenAIResponsesModel(MODEL, client)
            yield run

    @either_way
    async def test_a_run_with_a_function_tool(self, run, calls, replies):
        result = await run(QUESTION)
        assert (result.final_output, calls) == (ANSWER, [ARGUMENTS])
        before, after = replies.prompts()
        assert after.text.startswith(f"{before.text}<think>{THOUGHT}</think><tool_call>")
        assert result.context_wrapper.usage.input_tokens == before.tokens + after.tokens

    @either_way
    async def test_previous_response_id_gives_the_prompt_of_the_whole_history(self, run, replies):
        first = await run(QUESTION, auto_previous_response_id=True)
        second = await run(FOLLOW_UP, previous_response_id=first.last_response_id)
        assert (first.final_output, second.final_output) == (ANSWER, LAST_ANSWER)
        assert len(prompts := [each.text for each in replies.prompts()]) == 3
        await run([*first.to_input_list(), {"role": "user", "content": FOLLOW_UP}])
        assert [each.text for each in replies.prompts()] == prompts


@pytest.mark.filterwarnings("ignore:.*`ReadOnly` qualifier", "ignore:Accessing the 'model_")
class TestLiteLlm:
    @either_way
    @pytest.mark.parametrize(("provider", "path"), [("openai", "/v1"), ("anthropic", "")])
    def test_a_call_and_its_result(self, cluster, replies, provider, path, streamed):
        import litellm

        options = {"stream_options": {"include_usage": True}} if streamed else {}
        if provider == "anthropic":  # That API shows thinking only to those who ask for it.
            options["thinking"] = {"type": "enabled", "budget_tokens": 1024}
            options["allowed_openai_params"] = ["thinking"]

        def ask(messages):
            answer = litellm.completion(
                f"{provider}/{MODEL}",
                messages,
                api_base=cluster.client.url + path,
                api_key=KEY,
                tools=[{"type": "function", "function": {"name": "weather", "parameters": SCHEMA}}],
                max_tokens=1100,
                max_retries=0,
                stream=streamed,
                **options,
            )
            return litellm.stream_chunk_builder(list(answer)) if streamed else answer

        [first] = ask(ASKED).choices
        [call] = first.message.tool_calls
        assert (first.finish_reason, first.message.reasoning_content) == ("tool_calls", THOUGHT)
        assert (call.function.name, json.loads(call.function.arguments)) == ("weather", ARGUMENTS)

        result = {"role": "tool", "tool_call_id": call.id, "content": RESULT}
        second = ask([*ASKED, first.message.model_dump(exclude_none=True), result])
        [choice] = second.choices
        assert (choice.finish_reason, choice.message.content) == ("stop", ANSWER)
        before, after = replies.prompts()
        assert second.usage.prompt_tokens == after.tokens
        assert second.usage.prompt_tokens_details.cached_tokens >= 0.8 * before.tokens
