"""GLM's hybrid: delta attention, sparse latent attention without RoPE, and hyper-connections."""

from functools import partial

from transformers import Glm5NextTextConfig

from kvrelay.layers.compressor import EntryPlaces
from kvrelay.layers.decoder import Decoder
from kvrelay.layers.delta_attention import DeltaAttention
from kvrelay.layers.indexer import TokenIndexer
from kvrelay.layers.latent import LatentAttention
from kvrelay.layers.layer import Layer, UnsupportedLayerError
from kvrelay.layers.rope import NO_ROPE
from kvrelay.layers.streams import HyperConnection, JoinStreams, SplitStreams
from kvrelay.models import deepseek_v3, glm_moe_dsa


def build(config: Glm5NextTextConfig) -> Decoder:
    if not config.index_kpool_always_select_tail:
        raise UnsupportedLayerError("an indexer that may leave a token nothing to attend to")
    places, kinds = EntryPlaces(config), list(config.layer_types or ())

    def mixer(number: int) -> Layer:
        if kinds[number : number + 1] == ["linear_attention"]:
            shape, bound = (config.linear_num_heads,), config.linear_lower_bound or 0
            return DeltaAttention(config, rates_shape=shape, least_log_decay=bound)
        indexer, is_mtp = None, number == config.num_hidden_layers
        if not glm_moe_dsa.shares_choice(config, number):
            indexer = TokenIndexer(config, places, None, config.index_kpool, first_alone=is_mtp)
        return LatentAttention(
            config, NO_ROPE, indexer=indexer, sparse=True, epsilon=config.rms_norm_eps
        )

    return deepseek_v3.deepseek(
        config,
        mixer,
        limit=config.swiglu_limit,
        before_blocks=SplitStreams(config),
        connection=partial(HyperConnection, config),
        after_blocks=JoinStreams(config),
    )
