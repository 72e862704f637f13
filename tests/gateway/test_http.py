import codecs
import gzip
import json
import urllib.request
import zlib

import openai
import pytest

from tests.support.models import BOS, EOS, TURN
from tests.support.templates import ADD, chain_of_references


@pytest.fixture
def sdk(scripted):
    with scripted.sdk() as client:
        yield client


@pytest.fixture
def model(sdk, scripted_model):
    [served] = sdk.models.list().data
    assert served.id == str(scripted_model)
    return served.id


def test_chat_through_the_official_sdk(sdk, model):
    ask = {"model": model, "messages": [{"role": "user", "content": "hi"}], "temperature": 0}
    ask |= {"max_completion_tokens": 3, "logprobs": True, "top_logprobs": 2}
    [choice] = sdk.chat.completions.create(**ask, extra_body={"return_token_ids": True}).choices
    assert (choice.message.role, choice.message.content) == ("assistant", "abc")
    assert choice.prompt_token_ids == [BOS, TURN, *b"user\nhi", EOS, TURN, *b"assistant\n"]
    assert [(e.token, e.bytes, len(e.top_logprobs)) for e in choice.logprobs.content] == [
        (letter, [ord(letter)], 2) for letter in "abc"
    ]

    pieces = [chunk.choices[0] for chunk in sdk.chat.completions.create(**ask, stream=True)]
    assert [piece.delta.role for piece in pieces] == ["assistant", None, None]
    assert [piece.delta.content for piece in pieces] == list("abc")
    assert [piece.logprobs.content[0] for piece in pieces] == choice.logprobs.content


def test_completion_logprobs_through_the_official_sdk(sdk, model):
    answer = sdk.completions.create(
        model=model, prompt="$", max_tokens=5, temperature=0, logprobs=2
    )
    logprobs = answer.choices[0].logprobs
    assert logprobs.tokens == [r"bytes:\xe2", r"bytes:\x82", r"bytes:\xac", "a", "b"]
    assert logprobs.text_offset == [0, 0, 0, 1, 2]
    assert logprobs.top_logprobs[3] == pytest.approx({"a": 0, "\0": -17}, abs=0.2)
    assert logprobs.token_logprobs[3] == logprobs.top_logprobs[3]["a"]


def test_other_ways_to_write_the_same_chat(scripted):
    def prompt_of(*messages, path="/v1/chat/completions", **extra):
        body = {"messages": messages, "max_tokens": 1, "return_token_ids": True} | extra
        return scripted.request(path, body)[1]["choices"][0]["prompt_token_ids"]

    parts = [{"type": "text", "text": "a"}, {"type": "text", "text": "b"}]
    plain = prompt_of({"role": "system", "content": "a\nb"}, {"role": "assistant", "content": ""})
    assert plain == prompt_of(
        {"role": "developer", "content": parts},
        {"role": "assistant", "content": None, "tool_calls": None, "thinking_blocks": []},
        path="/v1/chat/completions/",
        stream_options={"include_usage": None},
        user="u",
        stop=None,
        tools=[],
        logprobs=False,
    )


def test_chat_markers_in_the_output_are_left_out_and_logprobs_stay_aligned(sdk, model):
    messages = [{"role": "user", "content": "hi"}, {"role": "assistant", "content": "AB"}]
    options = {"max_tokens": 3, "temperature": 0, "logprobs": True}
    extra = {"continue_final_message": True, "echo": True}
    [choice] = sdk.chat.completions.create(
        model=model, messages=messages, **options, extra_body=extra
    ).choices
    assert choice.message.content == "ABCD"
    assert [entry.token for entry in choice.logprobs.content] == ["C", "<|turn|>", "D"]


def test_usage_comes_last_and_only_when_asked_for(scripted):
    def usages(**options):
        events = scripted.stream("z", max_tokens=2, stream_options=options)
        return [(len(e["choices"]), e.get("usage", {}).get("completion_tokens")) for e in events]

    assert usages() == usages(include_usage=False) == [(1, None), (1, None)]
    assert usages(include_usage=True) == [(1, None), (1, None), (0, 2)]
    assert usages(include_usage=True, continuous_usage_stats=True) == [(1, 1), (1, 2), (0, 2)]


def test_tokenize_and_detokenize(scripted):
    tokens = {
        "count": 3,
        "max_model_len": 3200,
        "tokens": [97, 32, EOS],
        "token_strs": ["a", "Ġ", "</s>"],
    }
    assert scripted.request("/tokenize", {"prompt": "a </s>", "return_token_strs": True}) == (
        200,
        tokens,
    )
    assert scripted.request("/detokenize/", {"tokens": [97, 32, EOS]}) == (
        200,
        {"prompt": "a </s>"},
    )
    chat = {"messages": [{"role": "user", "content": "a"}], "add_generation_prompt": False}
    assert scripted.request("/tokenize", chat)[1]["tokens"] == [BOS, TURN, *b"user\na", EOS]
    assert scripted.request("/tokenize", {"prompt": "a" * 50_000})[1]["count"] == 50_000
    assert scripted.request("/tokenize", {"prompt": "a" * (2 << 20)})[0] == 400
    assert scripted.request("/detokenize", {"tokens": [2**40]})[0] == 400
    assert scripted.request("/detokenize", {"tokens": [0] * 300_000})[0] == 400


def test_every_response_has_a_request_id(sdk, model):
    answer = sdk.completions.create(model=model, prompt="z", max_tokens=1)
    assert answer.id == f"cmpl-{answer._request_id}"
    with pytest.raises(openai.NotFoundError) as refused:
        sdk.completions.create(model="other", prompt="z", extra_headers={"X-Request-Id": "mine"})
    assert refused.value.request_id == "mine"


def post_encoded(client, encoding, data):
    headers = {"Content-Encoding": encoding}
    request = urllib.request.Request(f"{client.url}/v1/completions", data, headers)
    try:
        response = urllib.request.urlopen(request)
    except urllib.error.HTTPError as error:
        response = error
    with response:
        return response.status, json.load(response), response.headers


@pytest.mark.parametrize(
    ("encoding", "compress"),
    [
        ("gzip", gzip.compress),
        ("X-GZIP", lambda data: gzip.compress(data[:9]) + gzip.compress(data[9:])),
        ("deflate", zlib.compress),
        ("deflate", lambda data: zlib.compress(data, wbits=-15)),
        ("identity", bytes),
    ],
)
def test_a_compressed_body_is_served_within_the_limit_on_its_size(scripted, encoding, compress):
    body = b'{"prompt": "z", "max_tokens": 2, "temperature": 0%b}'
    answer = post_encoded(scripted, encoding, compress(body % (b" " * 300_000)))[1]
    assert answer["choices"][0]["text"] == "ab"
    assert post_encoded(scripted, encoding, compress(body % (b" " * (17 << 20))))[0] == 413
    assert post_encoded(scripted, encoding, b"\x08 not that")[0] == 400


@pytest.mark.parametrize("encoding", ["br", "zstd", "compress", "gzip, br"])
def test_any_other_encoding_gets_415(scripted, encoding):
    status, body, headers = post_encoded(scripted, encoding, b'{"prompt": "z"}')
    assert (status, headers["Accept-Encoding"]) == (415, "gzip, deflate")
    assert body["error"]["message"].startswith(f"Content-Encoding is {encoding!r}")


def test_a_body_with_a_byte_order_mark(scripted):
    body = codecs.BOM_UTF8 + b'{"prompt": [[122]],\r\n"max_tokens": 2, "temperature": 0}\r\n'
    with urllib.request.urlopen(f"{scripted.url}/v1/completions", body) as response:
        assert json.load(response)["choices"][0]["text"] == "ab"


@pytest.mark.parametrize(
    ("change", "status", "message"),
    [
        ({"model": "other"}, 404, "model is 'other'"),
        ({"prompt": None}, 400, "prompt is required"),
        ({"prompt": ""}, 400, "prompt is empty"),
        ({"prompt": []}, 400, "prompt is empty"),
        ({"prompt": [1.5]}, 400, "not a string or a list of token ids"),
        ({"prompt": ["a"] * 2049}, 400, "2049 prompts, above the limit of 2048"),
        ({"prompt": ["a"] * 2048, "n": 3}, 400, "n is 3, above the limit of 2"),
        ({"prompt": ["a", [261]]}, 400, "token id 261"),
        ({"prompt": [True]}, 400, "not a string or a list of token ids"),
        ({"stop": ["a"] * 65}, 400, "stop has a length of 65, above the limit of 64"),
        ({"stop": "a" * 1025}, 400, "at most 1024 characters"),
        ({"prompt_logprobs": 21}, 400, "prompt_logprobs is 21"),
        ({"prompt": ["z" * 3000] * 9, "n": 8, "prompt_logprobs": 20}, 400, "limit of 4000000"),
        ({"metadata": json.loads("[" * 64 + "]" * 64)}, 400, "65 levels of nesting"),
        ({"metadata": [[]] * 100_000}, 400, "arrays and objects, above the limit of 100000"),
        ({"stop": ["a"] * 250_000}, 400, "strings, above the limit of 250000"),
        ({"prompt": [0] * 1_100_001}, 400, "values, above the limit of 1100000"),
        ({"guided_regex": "("}, 400, "cannot be enforced"),
        ({"guided_regex": "a)|(b"}, 400, "guided_regex cannot be enforced"),
        ({"guided_regex": "a" * 4097}, 400, "regex of length 4097, above the limit of 4096"),
        ({"guided_json": {"items": {"pattern": "a" * 4097}}}, 400, "regex of length 4097"),
        ({"guided_json": {"const": "a" * (1 << 20)}}, 400, "above the limit of 1048576"),
        ({"guided_json": {"required": ["a"] * 5001}}, 400, "5001, above the limit of 5000"),
        ({"guided_json": chain_of_references(3400)}, 400, "depth of 10201, above the limit"),
        ({"guided_json": {"type": "nothing"}}, 400, "cannot be enforced"),
        ({"guided_json": {"$ref": "file:///schema"}}, 400, "cannot be enforced"),
        ({"guided_json": "{"}, 400, "guided_json is not JSON"),
        ({"guided_choice": []}, 400, "guided_choice has 0 of"),
        ({"guided_regex": "a", "guided_choice": ["a"]}, 400, "cannot go with guided_regex"),
        ({"guided_regex": "a", "ignore_eos": True}, 400, "ignore_eos cannot go with"),
        ({"guided_regex": "a", "min_tokens": 2}, 400, "min_tokens cannot go with"),
        ({"response_format": {"type": "json_schema"}}, 400, "json_schema is required"),
        ({"best_of": 2}, 400, "best_of is not supported"),
        ({"prompt": [261]}, 400, "token id 261, above the limit of 260"),
        ({"prompt": [-1]}, 400, "token id -1"),
        ({"prompt": "\ud800"}, 400, "not JSON in UTF-8"),
        ({"prompt": "z" * 200_000}, 400, "characters of 200000, above the limit of 102400"),
        ({"temperature": -1}, 400, "temperature is -1: input should be greater than or equal to 0"),
        ({"temperature": "nan"}, 400, "temperature is 'nan'"),
        ({"max_tokens": 10**15}, 400, "max_tokens is 1000000000000000, above"),
        ({"max_tokens": 2, "min_tokens": 3}, 400, "min_tokens is 3, above the limit of 2"),
        ({"n": 9}, 400, "n is 9, above the limit of 8"),
        ({"logit_bias": {"999": 1}}, 400, "logit_bias has the token id 999"),
        ({"logprobs": 21}, 400, "logprobs is 21"),
        ({"min_tokens": 1, "stop_token_ids": list(range(261))}, 400, "leaves no token"),
        ({"logprobs": True}, 400, "logprobs is True: input should be a valid integer"),
        ({"min_tokens": 5000}, 400, "min_tokens is 5000, above the limit of 3199"),
        ({"prompt": "z" * 3200}, 400, "prompt needs room for an answer of length 1"),
        ({"logit_bias": dict.fromkeys(range(5000))}, 400, "logit_bias has a length of 5000"),
        (dict.fromkeys(range(300)), 400, "the request has 302 fields, above the limit of 256"),
        ({"suffix": "a"}, 400, "suffix is not supported"),
        ({"max_token": 5}, 400, "max_token is not supported"),
    ],
)
def test_bad_completions_are_refused_before_any_event(scripted, change, status, message):
    code, body = scripted.request("/v1/completions", {"prompt": "z", "stream": True} | change)
    assert code == status
    assert message in body["error"]["message"]


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ({}, "messages is required"),
        ({"messages": [{}] * 10_001}, "messages has a length of 10001, above the limit of 10000"),
        ({"messages": []}, "messages is []"),
        ({"messages": [{"tool_calls": [{}] * 6000}] * 2}, "12000 tool calls, above the limit"),
        ({"messages": [{"role": "king", "content": "x"}]}, "messages.0.role is 'king'"),
        ({"messages": [{"role": "user", "content": [{"type": "image_url"}]}]}, "0 has no file"),
        ({"messages": [{"role": "user"}], "top_logprobs": 2}, "needs logprobs"),
        ({"messages": [{"role": "user"}], "tools": [{}]}, "tools.0.function is required"),
        (
            {"messages": [{"role": "user", "content": [{"type": "input_audio"}] * 120_000}]},
            "'input_audio' part",
        ),
        ({"messages": [{"role": "user"}], "tools": [ADD, ADD]}, "two functions with one name"),
        ({"messages": [{"role": "user"}], "tool_choice": "required"}, "there are no tools"),
        ({"messages": [{"role": "user"}], "tool_choice": {"function": {"name": "f"}}}, "names 'f'"),
        ({"messages": [{"role": "user"}], "chat_template": "x"}, "chat_template is not supported"),
    ],
)
def test_bad_chats_are_refused(scripted, body, message):
    code, refusal = scripted.request("/v1/chat/completions", body)
    assert code == 400
    assert message in refusal["error"]["message"]


@pytest.mark.parametrize(
    ("path", "body", "param"),
    [
        ("completions", {"prompt": "z" * 3201}, "prompt"),
        ("completions", {"prompt": "z" * 3000, "max_tokens": 201}, "max_tokens"),
        ("chat/completions", {"max_completion_tokens": 3200}, "max_completion_tokens"),
        ("responses", {"input": "z" * 200_000}, "input"),
        ("responses", {"input": "z", "max_output_tokens": 3200, "n": 1}, "max_output_tokens"),
    ],
)
def test_an_overflow_is_worded_as_clients_expect(scripted, path, body, param):
    messages = {"messages": [{"role": "user"}]} if "chat" in path else {}
    error = scripted.request(f"/v1/{path}", body | messages)[1]["error"]
    assert (error["param"], error["code"]) == (param, "context_length_exceeded")
    assert error["message"].startswith(f"{param} ")
    assert "This model's maximum context length is 3200 tokens" in error["message"]


def test_errors_have_openais_shape_everywhere(scripted, sdk, model):
    with pytest.raises(openai.BadRequestError) as refused:
        sdk.completions.create(model=model, prompt="z", top_p=2)
    assert (refused.value.param, refused.value.type) == ("top_p", "invalid_request_error")
    assert scripted.request("/nowhere")[1]["error"]["code"] == "not_found"
    assert scripted.request("/v1/completions")[0] == 405
    assert scripted.request("/v1/completions", {"prompt": "z" * (17 << 20)})[0] == 413
    assert scripted.request("/health")[0] == 200
