"""GLM-5: DeepSeek V3.2, in which a layer may reuse the choice of the indexer before it."""

from typing import Any

from transformers import GlmMoeDsaConfig

from kvrelay.layers.compressor import EntryPlaces
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.indexer import TokenIndexer
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import Rope
from kvrelay.models import deepseek_v3


def build(config: GlmMoeDsaConfig) -> Decoder:
    rope, places = Rope.from_config(config, interleaved=True), EntryPlaces(config)

    def attention(number: int) -> Layer:
        indexer = None if shares_choice(config, number) else TokenIndexer(config, places, rope)
        return LatentAttention(config, rope, indexer=indexer, sparse=True)

    return deepseek_v3.deepseek(config, attention)


def shares_choice(config: Any, number: int) -> bool:
    shares = config.indexer_types[number : number + 1] == ["shared"]
    if shares and "indexed_attention" not in config.layer_types[:number]:
        raise ValueError(f"indexer_types gives layer {number} no indexer, and none to share")
    return bool(shares)
