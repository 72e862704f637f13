"""A caller's JSON is held to its limits, whatever its strings contain."""

import json
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay_gateway.inputs import json_input
from kvrelay_gateway.inputs.json_input import TooMuchJsonError, read_json_object

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=300)
texts = st.text('{}[]:,"\\ \naé', max_size=6)
values = st.recursive(
    st.none() | st.integers(-9, 9) | texts,
    lambda inner: st.lists(inner, max_size=3) | st.dictionaries(texts, inner, max_size=3),
    max_leaves=5,
)


def depths_of_containers(value, depth=1):
    if isinstance(value, dict | list):
        yield depth
        for member in value.values() if isinstance(value, dict) else value:
            yield from depths_of_containers(member, depth + 1)


@seeded
@given(values, st.integers(60, 66))
def test_nesting_is_counted_outside_strings_only(value, levels):
    for _ in range(levels):
        value = {'\\"{': value}
    data = json.dumps(value).encode()
    if max(depths_of_containers(value)) <= 64:
        assert read_json_object(data) == value
    else:
        with pytest.raises(TooMuchJsonError, match="levels of nesting, above the limit of 64"):
            read_json_object(data)


@pytest.mark.parametrize("levels", [1023, 1024, 90_000])
def test_nesting_that_the_parser_refuses_gets_the_same_message(levels):
    with pytest.raises(TooMuchJsonError, match="levels of nesting, above the limit of 64"):
        read_json_object(b'{"a":' + b"[" * levels + b"]" * levels + b"}")


@seeded
@given(values, st.sampled_from([1, 2, 3, 7, 9999]))
def test_containers_are_counted_outside_strings_only(value, piece):
    data, count = json.dumps(value := {"a": value}).encode(), len(list(depths_of_containers(value)))
    with mock.patch.multiple(json_input, _PIECE_BYTES=piece, MAX_CONTAINERS=count):
        assert read_json_object(data) == value
        with pytest.raises(TooMuchJsonError, match=f"{count + 1} arrays and objects"):
            read_json_object(b'{"b":' + data + b"}")
