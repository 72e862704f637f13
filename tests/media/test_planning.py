"""How the gateway sizes media, in this process."""

from types import SimpleNamespace

import pytest

from kvrelay.loader.checkpoint import open_checkpoint
from kvrelay.runtime.errors import StartupError
from kvrelay_gateway.api.http.bodies import read_chat
from kvrelay_gateway.errors import ApiError
from kvrelay_gateway.requests.input_processor import InputProcessor
from kvrelay_gateway.settings import GatewaySettings
from tests.support import models, vision
from tests.support.pictures import chat, noise


def process(processor, context, *parts):
    limits = SimpleNamespace(context=context, short_context=context, image_tokens=4096, choices=1)
    limits.vocabulary, limits.pool_room = vision.VOCABULARY, lambda *_: context
    return processor.process(read_chat(chat(*parts))[0], limits, "")


@pytest.fixture(scope="module")
def processor(checkpoint):
    return InputProcessor(GatewaySettings(), open_checkpoint(str(checkpoint("qwen3-vl"))))


@pytest.mark.parametrize(
    "given", [noise(400, 400), [noise(200, 200)] * 40], ids=["picture", "video"]
)
def test_a_medium_takes_at_most_half_of_the_context_that_is_served(processor, given):
    [medium] = process(processor, 150, given).start(0).media
    assert 50 < sum(tile.rows * tile.columns for tile in medium.tiles) <= 75


def test_no_more_files_are_opened_once_the_context_is_full(processor):
    with pytest.raises(ApiError, match="maximum context length is 150"):
        process(processor, 150, *[noise(400, 400)] * 3, b"never opened")


def test_a_gateway_can_serve_only_the_text_of_a_checkpoint_whose_image_side_is_broken(tmp_path):
    vision.save(vision.FAMILIES["gemma3"], tmp_path)
    models.save_tokenizer(tmp_path)
    with pytest.raises(StartupError, match=r"lacks the image token .* --max-media 0"):
        InputProcessor(GatewaySettings(), open_checkpoint(str(tmp_path)))
    text_only = InputProcessor(GatewaySettings(max_media=0), open_checkpoint(str(tmp_path)))
    assert process(text_only, 150, "Hello").prompts[0].ids
    with pytest.raises(ApiError, match="only text is served: --max-media is 0"):
        process(text_only, 150, noise(9, 9))
