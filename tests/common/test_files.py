"""Bytes become the text that was saved, or are refused."""

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kvrelay.loader.checkpoint import open_checkpoint, read_json
from kvrelay.runtime.errors import StartupError
from kvrelay.runtime.files import decoded, read_text
from kvrelay_cli.batch.input_file import InputFile
from kvrelay_cli.bench.trace import read_trace


@settings(max_examples=200, derandomize=True, deadline=None, database=None)
@given(
    text=st.text("ak0-_+/{%}|<> \n\r\x1b\xa0é▁你🦊\u200b"),
    encoding=st.sampled_from(["utf-8", "utf-8-sig", "utf-16"]),
)
def test_unicode_is_never_guessed_at(text, encoding):
    assert decoded(text.encode(encoding)) == text


@pytest.mark.parametrize("encoding", ["cp1252", "utf-16-le", "utf-32"])
def test_a_template_in_another_encoding_is_refused(tmp_path, encoding):
    (path := tmp_path / "t").write_bytes("{# coding: cp1252 #}café {{ messages }}".encode(encoding))
    with pytest.raises(StartupError, match=r"--chat-template .* not text in UTF-8"):
        read_text(str(path), "--chat-template")


@pytest.mark.parametrize("encoding", ["utf-32", "utf-16-be", "utf-16-le", "cp1251", "shift_jis"])
def test_a_trace_is_read_whatever_its_encoding(tmp_path, encoding):
    text = "Запросы\ntimestamp,input_length,output_length\n0,12,3\n1500,40,5\n"
    (path := tmp_path / "t").write_bytes(text.encode(encoding))
    shapes = [(each.due, each.prompt_tokens, each.output_tokens) for each in read_trace(path)]
    assert shapes == [(0, 12, 3), (1.5, 40, 5)]


@pytest.mark.parametrize("read", [lambda path: read_text(path, "--f"), InputFile, open_checkpoint])
def test_a_path_that_lacks_the_slash_after_its_tilde_is_named(read):
    with pytest.raises(StartupError, match="~models/a"):
        read("~models/a")


def test_json_that_nests_too_deeply_is_refused(tmp_path):
    (path := tmp_path / "config.json").write_text("[" * 100_000)
    with pytest.raises(StartupError, match="not valid JSON"):
        read_json(path)
