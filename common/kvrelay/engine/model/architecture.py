"""The numbers and features that describe a model, checked. Aliases are config.json's names."""

from typing import Literal, TypeVar

from pydantic import (
    BaseModel,
    Field,
    NonNegativeFloat,
    NonNegativeInt,
    PositiveFloat,
    PositiveInt,
    ValidationError,
)

from kvrelay.checkpoint import Checkpoint
from kvrelay.engine.model.families import FAMILIES, Config, Names
from kvrelay.engine.model.rope import Rope, rope_settings
from kvrelay.errors import first_reason
from kvrelay_kernels.ops import Activation

ACTIVATIONS = dict.fromkeys(("silu", "swish"), Activation.SILU) | dict.fromkeys(
    ("gelu_new", "gelu_pytorch_tanh", "gelu_fast"), Activation.GELU
)


class Shape(BaseModel, frozen=True):
    """What every model has, and all that the rest of the engine needs to know."""

    layers: PositiveInt = Field(alias="num_hidden_layers")
    hidden: PositiveInt = Field(alias="hidden_size")
    intermediate: PositiveInt = Field(
        default_factory=lambda known: 4 * known["hidden"], alias="intermediate_size"
    )
    query_heads: PositiveInt = Field(32, alias="num_attention_heads")
    kv_heads: PositiveInt = Field(
        default_factory=lambda known: known["query_heads"], alias="num_key_value_heads"
    )
    head_dim: PositiveInt = Field(
        default_factory=lambda known: known["hidden"] // known["query_heads"]
    )
    vocabulary: PositiveInt = Field(alias="vocab_size")
    context: PositiveInt = Field(alias="max_position_embeddings")

    @property
    def floats_per_row(self) -> int:
        """In a step's buffers."""
        attention = 2 * (self.query_heads + self.kv_heads) * self.head_dim
        return 2 * self.hidden + attention + self.intermediate


class Architecture(Shape, frozen=True):
    """A model that the shared layers can compute. Beyond its shape, only its family sets these."""

    names: Names
    tied_embeddings: bool = Field(False, alias="tie_word_embeddings")
    scaled_embeddings: bool = False
    logit_cap: NonNegativeFloat = Field(0, alias="final_logit_softcapping")

    norm_epsilon: NonNegativeFloat = Field(1e-6, alias="rms_norm_eps")
    norm_offset: float = 0
    norm_bias: bool = False

    attention_bias: bool = False
    out_bias: bool = Field(default_factory=lambda known: known["attention_bias"])
    query_pre_attn_scalar: PositiveFloat = Field(default_factory=lambda known: known["head_dim"])
    scale_attn_weights: bool = True
    scale_attn_by_inverse_layer_idx: bool = False
    score_cap: NonNegativeFloat = Field(0, alias="attn_logit_softcapping")
    rope: Rope
    window_rope: Rope | None = None
    rope_interleaved: bool = False
    sliding_window: NonNegativeInt = 0
    layer_types: tuple[Literal["full_attention", "sliding_attention"], ...] = ()
    first_sliding_layer: NonNegativeInt = Field(0, alias="max_window_layers")
    full_every: NonNegativeInt = Field(0, alias="sliding_window_pattern")

    hidden_act: str = "silu"
    gated: bool = True
    mlp_bias: bool = False
    experts: NonNegativeInt = Field(0, alias="num_experts")
    picks: NonNegativeInt = Field(0, alias="num_experts_per_tok")
    expert_intermediate: NonNegativeInt = Field(0, alias="moe_intermediate_size")
    softmax_among_picks: bool = Field(False, alias="norm_topk_prob")
    experts_every: PositiveInt = Field(1, alias="decoder_sparse_step")
    dense_layers: tuple[int, ...] = Field((), alias="mlp_only_layers")

    @property
    def floats_per_row(self) -> int:
        return super().floats_per_row + self.picks * (self.hidden + self.expert_intermediate)

    def window(self, layer: int) -> int:
        if self.layer_types:
            return self.sliding_window * (self.layer_types[layer] == "sliding_attention")
        full = self.full_every and (layer + 1) % self.full_every == 0
        return 0 if full or layer < self.first_sliding_layer else self.sliding_window

    def rope_of(self, layer: int) -> Rope:
        return self.window_rope if self.window_rope and self.window(layer) else self.rope

    def score_scale(self, layer: int) -> float:
        scale: float = self.query_pre_attn_scalar**-0.5 if self.scale_attn_weights else 1
        return scale / (layer + 1) if self.scale_attn_by_inverse_layer_idx else scale

    def has_experts(self, layer: int) -> bool:
        sparse = layer not in self.dense_layers and (layer + 1) % self.experts_every == 0
        return sparse and self.experts > 0


def read_architecture(
    checkpoint: Checkpoint, served_context: int | None = None
) -> Architecture | None:
    """None if it is not one that the shared layers can compute."""
    if not (family := FAMILIES.get(checkpoint.text_config["model_type"])):
        return None
    checkpoint.refuse_other_heads()
    config = family.defaults | checkpoint.text_config
    shared = [field.alias or name for name, field in Shape.model_fields.items()]
    shared += "tie_word_embeddings", "rms_norm_eps", "hidden_act"
    try:
        fields = {name: config.get(name) for name in shared} | family.traits(config)
    except TypeError as error:
        raise checkpoint.invalid(f"a value is of the wrong type ({error})") from error
    if "partial_rotary_factor" not in family.defaults:  # transformers ignores it in the others.
        config.pop("partial_rotary_factor", None)
    for name in ("rope", "window_rope"):
        if name == "rope" or name in fields:
            fields[name] = rope_settings(config, fields.get(name), served_context)
    shape = validated(Architecture, fields | {"names": family.names}, checkpoint)
    pairs = shape.rope.rotated_dims(shape.head_dim) // 2
    for wrong, reason in (
        (
            len(shape.layer_types) not in (0, shape.layers),
            "layer_types needs an entry for each layer",
        ),
        (
            shape.experts and not 0 < shape.picks <= shape.experts,
            f"num_experts_per_tok is {shape.picks}, not 1 to {shape.experts}",
        ),
        (
            not {len(shape.rope.short_factor), len(shape.rope.long_factor)} <= {0, pairs},
            f"each list of RoPE factors needs {pairs} entries",
        ),
    ):
        if wrong:
            raise checkpoint.invalid(reason)
    if shape.rope.rope_type == "yarn":  # Users add it to a config, and leave the length as it was.
        stretched = int(shape.rope.factor * shape.rope.trained_on)
        shape = shape.model_copy(update={"context": max(shape.context, stretched)})
    return shape if shape.hidden_act in ACTIVATIONS else None


S = TypeVar("S", bound=Shape)


def validated(kind: type[S], fields: Config, checkpoint: Checkpoint) -> S:
    try:
        shape = kind.model_validate({k: v for k, v in fields.items() if v is not None})
    except ValidationError as error:
        raise checkpoint.invalid(first_reason(error)) from error
    if not shape.head_dim or shape.head_dim % 2 or shape.query_heads % shape.kv_heads:
        raise checkpoint.invalid(
            f"head_dim ({shape.head_dim}) must be even, and num_key_value_heads "
            f"({shape.kv_heads}) must divide num_attention_heads ({shape.query_heads})"
        )
    return shape
