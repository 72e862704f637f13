"""A chat template is a program from a model's files, and runs within limits."""

from concurrent.futures import ThreadPoolExecutor

import psutil
import pytest

from kvrelay.loader.checkpoint import Checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.request import MAX_MESSAGES, Chat
from kvrelay_gateway.settings import GatewaySettings
from kvrelay_gateway.text.chat import ChatTemplate
from kvrelay_gateway.text.tokenizer import Tokenizer
from tests.support import models
from tests.support.fleet import Fleet
from tests.support.templates import HABITS

HELLO = [{"role": "user", "content": "hi"}]
LOOP = "{% for a in range(99999) %}{% for b in range(99999) %}BODY{% endfor %}{% endfor %}"
SPIN = LOOP.replace("BODY", "")
DOUBLE = (
    "{% set n = namespace(s='a') %}{% for _ in range(60) %}{% set n.s = n.s ~ n.s %}{% endfor %}"
)


def if_asked(program):
    return "{% if asked %}" + program + "{% endif %}" + models.TEMPLATE


def sandboxes():
    children = psutil.Process().children()
    return {
        child for child in children if "kvrelay_gateway.text.template.sandbox" in child.cmdline()
    }


@pytest.fixture(scope="module")
def tokenizer(tmp_path_factory):
    models.save_tokenizer(folder := tmp_path_factory.mktemp("tokenizer"))
    return Tokenizer(Checkpoint(folder, {"model_type": "llama"}))


@pytest.fixture
def load(tokenizer):
    return lambda source: ChatTemplate(tokenizer, GatewaySettings(chat_template=source))


@pytest.fixture
def short_limit(monkeypatch):
    monkeypatch.setattr("kvrelay_gateway.text.template.renderer.SECONDS", 0.3)


@pytest.mark.parametrize(
    ("program", "limit"),
    [
        (SPIN, "s of processor time"),
        ("{{ 9 ** (asked * 9 ** 9) > 0 }}", "s of processor time"),
        (LOOP.replace("BODY", "{{ 'a' * 999 }}"), "characters of output"),
        ("{{ 'a'.ljust(asked * 10 ** 10) | length }}", "bytes of memory"),
        (DOUBLE, "(bytes of memory|s of processor time)"),
    ],
)
@pytest.mark.usefixtures("short_limit")
def test_a_template_is_stopped_at_its_limits_and_serves_the_next_chat(load, program, limit):
    others = sandboxes()
    template = load(if_asked(program))
    before = template.encode(Chat(messages=HELLO))
    with pytest.raises(ApiError, match=rf"chat template: it passed its limit of [\d.]+ {limit}"):
        template.encode(Chat(messages=HELLO, chat_template_kwargs={"asked": 1}))
    assert sandboxes() <= others
    assert template.encode(Chat(messages=HELLO)) == before


@pytest.mark.parametrize("program", [SPIN, "{{ 9 ** (9 ** 9) }}"])
@pytest.mark.usefixtures("short_limit")
def test_a_template_that_never_ends_stops_the_start(load, program):
    with pytest.raises(StartupError, match=r"passed its limit of .* --chat-template"):
        load(program + models.TEMPLATE)


def test_the_longest_chat_is_within_the_limits(load, tokenizer):
    messages = [{"role": "user", "content": "§"}] * MAX_MESSAGES
    ids, *_ = load(HABITS["takes anything"]).encode(Chat(messages=messages))
    assert tokenizer.decode(ids).count("§") == MAX_MESSAGES


def test_a_sandbox_that_was_killed_is_replaced(load):
    others = sandboxes()
    template = load(models.TEMPLATE)
    before, [sandbox] = template.encode(Chat(messages=HELLO)), sandboxes() - others
    sandbox.kill()
    sandbox.wait()
    assert template.encode(Chat(messages=HELLO)) == before


@pytest.mark.usefixtures("short_limit")
def test_a_check_that_passes_a_limit_refuses_a_chat_that_was_rendered(load):
    """Only the checked copy, with its tags, has a longer text."""
    program = "{% if messages[0].content | length > 2 %}" + SPIN + "{% endif %}"
    template = load(if_asked(program))
    before = template.encode(Chat(messages=HELLO))
    with pytest.raises(ApiError, match=r"passed its limit of 0\.3 s"):
        template.encode(Chat(messages=HELLO, chat_template_kwargs={"asked": 1}))
    assert template.encode(Chat(messages=HELLO)) == before


def test_a_chat_that_fails_while_it_is_checked_leaves_no_answer_for_the_next(load, monkeypatch):
    others = sandboxes()
    template = load(models.TEMPLATE)
    before, running = template.encode(Chat(messages=HELLO)), sandboxes() - others
    with monkeypatch.context() as patch:
        patch.setattr(template.markers, "encode", lambda *_: 1 / 0)
        with pytest.raises(ZeroDivisionError):
            template.encode(Chat(messages=[{"role": "user", "content": "another's text"}]))
    assert template.encode(Chat(messages=HELLO)) == before
    assert sandboxes() - others == running


def test_a_process_keeps_nothing_of_earlier_chats(load, monkeypatch):
    """A macro that calls anything leaves a reference cycle, which holds the whole chat."""
    macro = "{% macro text(m) %}{{ m.content.strip() }}{% endmacro %}"
    monkeypatch.setattr("kvrelay_gateway.text.template.renderer.MEMORY", 64 << 20)
    template = load(macro + "{% for m in messages %}{{ text(m) }}{% endfor %}")
    monkeypatch.setattr(template.markers, "encode", lambda text, _: [len(text)])
    chat = Chat(messages=[{"role": "user", "content": "a" * 1_000_000}])
    assert [template.encode(chat).ids for _ in range(60)] == [[1_000_000]] * 60


def test_a_chat_that_is_being_tokenized_holds_no_process(load, monkeypatch):
    monkeypatch.setattr("kvrelay.runtime.sandboxes.IDLE_PROCESSES", 1)
    monkeypatch.setattr("kvrelay.runtime.sandboxes.WAIT_SECONDS", 20)
    others = sandboxes()
    template, meanwhile = load(models.TEMPLATE), []

    def encode_another(*_):
        meanwhile.append(sandboxes() - others)
        return template.encode(Chat(messages=HELLO)).ids if len(meanwhile) == 1 else [1]

    monkeypatch.setattr(template.markers, "encode", encode_another)
    template.encode(Chat(messages=HELLO))
    assert list(map(len, meanwhile)) == [1, 1]


def test_templates_have_all_that_transformers_gives_them(load, tokenizer):
    source = (
        "{{ bos_token }}{{ strftime_now('%Y') | length }}{{ documents }}{{ tools }}\n"
        "{% set n = namespace(dict(a=1), b=2) %}{% set n.a = n.a + n.b %}{{ n.a }}\n"
        "  {% for m in messages %}\n{% generation %}{{ m | tojson(indent=1) }}{% endgeneration %}"
        "{{ dict.fromkeys('aba') | list }}{% if loop.last %}{% break %}{% endif %}\n{% endfor %}\n"
        "{{ {'b': '<é>', 'a': 1} | tojson(separators=(',', ':'), sort_keys=True) }}\n"
    )
    theirs = tokenizer.loaded.apply_chat_template(HELLO, chat_template=source, tokenize=False)
    assert tokenizer.decode(load(source).encode(Chat(messages=HELLO))[0]) == theirs


def test_other_chats_are_answered_while_a_template_spins(scripted_model, tmp_path):
    (path := tmp_path / "template.jinja").write_text(if_asked(SPIN))
    body = {"messages": HELLO, "max_tokens": 3, "temperature": 0}
    with Fleet(scripted_model) as fleet, ThreadPoolExecutor() as threads:
        cluster = fleet.start(gateway_flags=f"--chat-template {path}")
        asked = body | {"chat_template_kwargs": {"asked": True}}
        spinning, answered = threads.submit(cluster.request, "/v1/chat/completions", asked), 0
        while not spinning.done():
            _, answer = cluster.request("/v1/chat/completions", body)
            assert answer["choices"][0]["message"]["content"] == "abc"
            answered += 1
        status, refusal = spinning.result()
    assert answered > 2
    assert status == 400
    assert "passed its limit of 2.0 s of processor time" in refusal["error"]["message"]
