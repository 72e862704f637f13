"""The sizes that every decoder has, under the same names whatever its config calls them."""

from typing import Any, NamedTuple


class Shape(NamedTuple):
    layers: int
    hidden: int
    intermediate: int
    query_heads: int
    kv_heads: int
    head_dim: int
    vocabulary: int
    context: int


def shape_of(config: Any) -> Shape:
    """`config` is one of transformers' config objects. Some leave out what has a usual value."""
    hidden, heads = config.hidden_size, config.num_attention_heads
    return Shape(
        layers=config.num_hidden_layers,
        hidden=hidden,
        intermediate=getattr(config, "intermediate_size", None) or 4 * hidden,
        query_heads=heads,
        kv_heads=getattr(config, "num_key_value_heads", None) or heads,
        head_dim=getattr(config, "head_dim", None) or hidden // heads,
        vocabulary=config.vocab_size,
        context=config.max_position_embeddings,
    )
