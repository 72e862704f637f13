"""Each family that takes images: transformers' logprobs, and the same bits however it is served."""

import pytest

from kvrelay.media.format import FAMILIES as SERVED
from tests.support import vision
from tests.support.fleet import Fleet
from tests.support.pictures import ask, bits, cached, noise

PICTURES = " Look: ", noise(50, 37), noise(21, 90, 1), "and this.", noise(64, 64, 2), " What?"
FRAMES = [noise(40, 24, seed) for seed in range(5)]
NO_MEDIA_TOKEN = {str(token): -100 for token in range(vision.FIRST_WORD, vision.VOCABULARY)}


def parts_for(family):
    return [*PICTURES, FRAMES, "Well?"] if family.takes_video else list(PICTURES)


def test_every_family_that_is_served_is_tested():
    assert {family.model_type for family in vision.FAMILIES.values()} == set(SERVED)


@pytest.mark.quick_cases(1)
@pytest.mark.parametrize("name", vision.FAMILIES)
def test_logprobs_match_transformers_through_all_three_roles(name, tmp_path):
    family = vision.FAMILIES[name]
    oracle, parts = (
        vision.Oracle(family, vision.save(family, tmp_path), tmp_path),
        parts_for(family),
    )
    with Fleet(tmp_path) as fleet:
        client = fleet.start(encode=1, prefill_flags="--chunk-tokens 37")
        body = ask(client, *parts, logit_bias=NO_MEDIA_TOKEN)
        assert client.total("media_encoded", "encode") == 3 + family.takes_video
    [choice] = body["choices"]
    prompt, expected = oracle.logprobs(parts, choice["token_ids"])
    image, video = range(vision.FIRST_WORD, vision.FIRST_WORD + 2)
    if (
        family.kind is vision.GEMMA_4
    ):  # Not every tokenizer has the video's, and neither is looked up.
        prompt = [image if token == video else token for token in prompt]
    assert body["prompt_token_ids"] == prompt
    assert body["usage"]["prompt_tokens"] == len(prompt)
    for token, ours, theirs in zip(
        choice["token_ids"], choice["logprobs"]["content"], expected, strict=True
    ):
        assert ours["logprob"] == pytest.approx(float(theirs[token]), abs=1e-4)
        top = [each["logprob"] for each in ours["top_logprobs"]]
        assert top == pytest.approx(theirs.topk(5).values.tolist(), abs=1e-4)


@pytest.mark.thorough
@pytest.mark.parametrize("name", vision.FAMILIES)
def test_the_bits_do_not_depend_on_how_it_is_served(name, checkpoint):
    parts, options = parts_for(vision.FAMILIES[name]), {"temperature": 1, "seed": 5, "n": 2}
    other_question, stages = [*parts[:-1], "Why?"], 1 if name == "gemma4" else 2  # It shares KV.
    ranks = f"--tensor-parallel 2 --pipeline-parallel {stages}"
    with Fleet(checkpoint(name)) as fleet:
        client = fleet.start(prefill=0, decode_flags="--no-prefix-cache --chunk-tokens 1000")
        expected = [bits(ask(client, *each, **options)) for each in (parts, other_question)]
    with Fleet(checkpoint(name)) as fleet:
        client = fleet.start(
            encode=2,
            encode_flags="--threads 3",
            prefill_flags=f"--chunk-tokens 7 --block-size 6 {ranks}",
            prefill_hosts=2 * stages,
            decode_flags="--speculate ngram",
        )
        cold, warm, second = (
            ask(client, *each, **options) for each in (parts, parts, other_question)
        )
        assert [bits(cold), bits(second)] == expected
        assert bits(warm) == expected[0]
        assert (cached(cold), cached(second) > cold["usage"]["prompt_tokens"] - 60) == (0, True)
        client.wait_until_idle()
