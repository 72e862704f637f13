"""SmolVLM-256M-Instruct through encode, prefill and decode."""

import pytest
import torch
from transformers import AutoModelForImageTextToText, AutoProcessor

from tests.support.cluster import up
from tests.support.pictures import ask, cached, number, part

MODEL = "HuggingFaceTB/SmolVLM-256M-Instruct"
QUESTION = "What number is in the picture?"
NUMBERS = ["4721", "308", "95", "6150", "872", "2049", "513", "7", "1986", "640"]

pytestmark = pytest.mark.thorough


@pytest.fixture(scope="module")
def client():
    with up(MODEL, encode=1) as started:
        yield started


def answer_of(body):
    return body["choices"][0]["message"]["content"]


@pytest.mark.parametrize("text", NUMBERS)
def test_it_reads_a_number(client, text):
    before = client.total("media_encoded", "encode")
    body = ask(client, part(number(text), detail="low"), QUESTION, max_tokens=16, ignore_eos=False)
    assert text in answer_of(body)
    assert body["usage"]["prompt_tokens"] < 100
    assert client.total("media_encoded", "encode") == client.total("media_encoded") == before + 1


def test_a_picture_in_full_detail_has_the_prompt_and_the_logprobs_of_transformers(client):
    picture, processor = number("4721", (400, 110)), AutoProcessor.from_pretrained(MODEL)
    body = ask(client, picture, QUESTION, max_tokens=8)
    assert "4721" in answer_of(body)
    content = [{"type": "image"}, part(QUESTION)]
    text = processor.apply_chat_template(
        [{"role": "user", "content": content}], add_generation_prompt=True
    )
    inputs, [choice] = processor(text=text, images=[picture], return_tensors="pt"), body["choices"]
    prompt = inputs["input_ids"][0].tolist()
    assert body["prompt_token_ids"] == prompt
    oracle = AutoModelForImageTextToText.from_pretrained(MODEL, dtype=torch.float32)
    with torch.no_grad():
        logits = oracle(
            torch.tensor([prompt + choice["token_ids"][:-1]]), pixel_values=inputs["pixel_values"]
        ).logits
    theirs = logits[0, len(prompt) - 1 :].log_softmax(-1)
    errors = [
        abs(ours["logprob"] - float(row[token]))
        for ours, row, token in zip(
            choice["logprobs"]["content"], theirs, choice["token_ids"], strict=True
        )
    ]
    print(f"the worst logprob is {max(errors):.4f} from that of transformers")
    assert max(errors) < 0.1
    assert cached(ask(client, picture, "What colour is it?")) > len(prompt) - 32
