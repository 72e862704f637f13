"""What reading a request costs, and how the readers name a mistake."""

import tracemalloc

import pytest

from kvrelay_gateway.api.http.bodies import read_chat
from kvrelay_gateway.api.http.responses.body import read_responses
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.inputs.content import attachment
from kvrelay_gateway.inputs.validation import RequestModel

USER = {"role": "user", "content": "hi"}


def test_a_data_url_full_of_escapes_takes_little_more_memory_than_its_text():
    url = "data:image/png;base64," + "%2B%2f%0D%0A" * 20_000 + "AA%3D%3D"
    tracemalloc.start()
    try:
        [file] = attachment("image", url).sources
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert file == b"\xfb\xff\xbf" * 10_000 + b"\0"
    assert peak < 5 * len(url)


def test_a_tool_that_comes_again_is_left_out_without_comparing_every_pair(monkeypatch):
    monkeypatch.setattr(RequestModel, "__eq__", lambda *_: pytest.fail("tools were compared"))
    a, b = ({"type": "function", "name": name} for name in "ab")
    more = {"type": "additional_tools", "tools": [a, b]}
    request, _ = read_responses({"tools": [a], "input": [more, USER, more]})
    assert [tool.function.name for tool in request.prompts[0].tools] == ["a", "b"]


def test_a_local_shells_result_names_its_call_by_id_as_in_openais_types():
    result = {"type": "local_shell_call_output", "id": "call_1", "output": "done"}
    request, _ = read_responses({"input": [result]})
    assert request.prompts[0].messages[0].tool_call_id == "call_1"


@pytest.mark.parametrize(
    ("read", "fields", "field"),
    [
        (read_chat, {"messages": [USER]}, "tool_choice.function"),
        (read_responses, {"input": "a"}, "tool_choice.name"),
    ],
)
def test_a_mistake_in_tool_choice_has_the_callers_name_for_the_field(read, fields, field):
    with pytest.raises(ApiError, match=f"^{field} is required"):
        read(fields | {"tool_choice": {"type": "function"}})
