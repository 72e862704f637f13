"""The sizes that every decoder has, under the same names whatever its config calls them."""

import math
from typing import Any, NamedTuple

WIDEST_PIECE = 256  # Quantized KV and the GPU kernels take no wider.
UNUSED_KEY_DIMS = 16  # A latent with no key beside it still has the narrowest for each piece.


class KvHeads(NamedTuple):
    """What a layer caches for each token."""

    total: int
    key_dim: int
    value_dim: int


class Shape(NamedTuple):
    """Its KV heads are those of the pool's blocks. Each layer's own are a multiple of them."""

    layers: int
    hidden: int
    intermediate: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int
    value_dim: int

    def multiples(self, own: KvHeads) -> tuple[int, int]:
        """How many times as many heads a layer has, and how many times as wide."""
        heads, pieces = own.total // self.kv_heads, own.value_dim // self.value_dim
        if own != (heads * self.kv_heads, pieces * self.head_dim, pieces * self.value_dim):
            raise ValueError(
                f"a layer has {own}, which is no multiple of "
                f"{self.kv_heads} heads of {self.head_dim} and {self.value_dim} dims"
            )
        return heads, pieces


def shape_of(config: Any) -> Shape:
    """`config` is one of transformers' config objects. Some leave out what has a usual value."""
    hidden, kv = config.hidden_size, _common_piece(config)
    return Shape(
        layers=config.num_hidden_layers,
        hidden=hidden,
        intermediate=getattr(config, "intermediate_size", None) or 4 * hidden,
        query_heads=config.num_attention_heads,
        kv_heads=kv.total,
        head_dim=kv.key_dim,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
        value_dim=kv.value_dim,
    )


def kv_heads_of(config: Any) -> KvHeads:
    """Latent attention has one head: its key is the rotated dims, and its value is the latent."""
    if latent := _latent_dims(config):
        rotated = config.qk_rope_head_dim if declares(config, "kv_lora_rank") else 0
        return KvHeads(
            1, rotated or UNUSED_KEY_DIMS * latent // _piece_of(config, [latent]), latent
        )
    heads = config.num_attention_heads
    dims = getattr(config, "head_dim", None) or config.hidden_size // heads
    value_dim = config.v_head_dim if declares(config, "v_head_dim") else dims
    return KvHeads(getattr(config, "num_key_value_heads", None) or heads, dims, value_dim)


def declares(config: Any, field: str) -> bool:
    """Whether the model has a use for the field. A config also keeps those that it has none for."""
    return hasattr(type(config), field)


def _latent_dims(config: Any) -> int:
    """In DeepSeek V4 the one head is a latent too."""
    if declares(config, "kv_lora_rank"):
        return int(config.kv_lora_rank)
    return config.head_dim if declares(config, "compress_rates") else 0


def _piece_of(config: Any, widths: list[int]) -> int:
    width = math.gcd(*widths, config.index_head_dim if declares(config, "index_head_dim") else 0)
    while _latent_dims(config) and width > WIDEST_PIECE and not width % 2:
        width //= 2
    return width


def _common_piece(config: Any) -> KvHeads:
    differ = getattr(config, "is_heterogeneous", False)
    every = [kv_heads_of(each) for each in (config.per_layer_config if differ else [config])]
    width = _piece_of(config, [each.value_dim for each in every])
    key_dim = every[0].key_dim * width // max(every[0].value_dim, 1)
    return KvHeads(math.gcd(*(each.total for each in every)), key_dim, width)
