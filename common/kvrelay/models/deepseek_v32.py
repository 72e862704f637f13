"""DeepSeek V3.2: V3 with an indexer that picks the positions that each token attends to."""

from transformers import DeepseekV32Config

from kvrelay.layers.compressor import EntryPlaces
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.indexer import TokenIndexer
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.models import deepseek_v3


def build(config: DeepseekV32Config) -> Decoder:
    rope, places = Rope.from_config(config, interleaved=True), EntryPlaces(config)

    def attention(number: int) -> Layer:
        indexer = TokenIndexer(config, places, Rope.from_config(config))
        return LatentAttention(config, rope, indexer=indexer, sparse=True)

    return deepseek_v3.deepseek(config, attention)
