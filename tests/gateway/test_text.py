import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer as Backend
from tokenizers import decoders, models

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay.text.token_bytes import TokenBytes
from kvrelay_gateway.text.stops import TextStream
from kvrelay_gateway.text.tokenizer import Tokenizer

seeded = settings(derandomize=True, deadline=None, database=None, max_examples=400)
words = st.text("ab€😀", min_size=1, max_size=4)


@seeded
@given(st.text("ab€😀", max_size=20), st.lists(words, max_size=3), st.sets(st.integers(0, 60)))
def test_streamed_text_is_the_text_up_to_the_first_stop_wherever_tokens_split(text, stops, cuts):
    data, stream, out = text.encode(), TextStream(stops), ""
    edges = sorted({0, len(data)} | {cut for cut in cuts if cut < len(data)})
    for start, end in zip(edges, edges[1:], strict=False):  # noqa: RUF007
        out += stream.push(data[start:end])
        seen = data[:end].decode(errors="ignore")
        matches = [seen.index(stop) for stop in stops if stop in seen]
        assert bool(stream.stopped_by) == bool(matches)
        if matches:
            assert out + stream.finish() == seen[: min(matches)]
            return
        held = seen.removeprefix(out)
        assert not held or any(stop.startswith(held) for stop in stops)
    assert out + stream.finish() == text


@seeded
@given(
    st.lists(st.sampled_from("abXY"), max_size=10),
    st.lists(st.text("abXY", min_size=1, max_size=4), min_size=1, max_size=3),
    st.booleans(),
)
def test_a_skipped_token_is_seen_only_by_stop_strings_that_spell_it(tokens, stops, keep):
    """X and Y stand for the special tokens <a> and <b>."""

    def spelt(text):
        return text.replace("X", "<a>").replace("Y", "<b>")

    def shown(some):
        return "".join(filter(str.islower, some))

    stream, out = TextStream(list(map(spelt, stops)), keep_stop=keep), ""
    for end, token in enumerate(tokens, 1):
        special = token.isupper()
        out += stream.push(b"", skipped=spelt(token)) if special else stream.push(token.encode())
        matches = []
        for stop in stops:
            seen = "".join(each for each in tokens[:end] if each.islower() or each in stop)
            if seen.endswith(stop):
                matches.append((shown(seen.removesuffix(stop)), spelt(stop)))
        if matches:
            before, stop = min(matches)
            assert (out, stream.stopped_by) == (before + stop * keep, stop)
            return
        assert not stream.stopped_by
    assert out + stream.finish() == shown(tokens)


def test_a_stop_string_before_min_tokens_is_plain_text():
    stream = TextStream(["ab", "abc!"])
    pieces = [stream.push(b"ab", may_stop=False), stream.push(b"c"), stream.push(b"xab")]
    assert ("".join(pieces), stream.stopped_by) == ("abcx", "ab")


def test_sentencepiece_tokens_keep_their_spaces_and_bytes():
    backend = Backend(models.BPE({"▁hi": 0, "s": 1, "<0xE2>": 2}, [], byte_fallback=True))
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    backend.decoder = decoders.Sequence([*steps, decoders.Strip(" ", 1, 0)])
    assert [TokenBytes(backend)[token] for token in range(4)] == [b" hi", b"s", b"\xe2", b""]


@pytest.fixture(scope="module")
def real():
    from transformers import AutoTokenizer

    checkpoint = open_checkpoint(DEFAULT_MODEL)
    return Tokenizer(checkpoint), AutoTokenizer.from_pretrained(checkpoint.folder)


@seeded
@given(st.lists(st.integers(0, 49151) | st.integers(0, 300), max_size=12))
def test_token_bytes_decode_as_transformers_does(real, ids):
    ours, theirs = real
    assert b"".join(map(ours.bytes_of, ids)).decode(errors="replace") == theirs.decode(ids)
