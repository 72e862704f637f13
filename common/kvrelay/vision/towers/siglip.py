"""SigLIP, the tower of Idefics 3 and Gemma 3: square tiles of one size, with learned positions."""

from typing import Any

from kvrelay.layers.attention import Attention
from kvrelay.layers.blocks import BlockForm
from kvrelay.layers.feed_forward import Mlp
from kvrelay.layers.layer import Layer
from kvrelay.layers.rope import NO_ROPE
from kvrelay.layers.weights import FloatTensor, NormWeights
from kvrelay.vision.positions import LearnedPositions, by_place
from kvrelay.vision.tower import Sizes, Tower, linear


def layer_norm(vision: Any) -> NormWeights:
    return NormWeights(vision.hidden_size, vision.layer_norm_eps, bias=True)


def siglip(vision: Any, module: str, **options: Any) -> Tower:
    sizes, patch = Sizes.of(vision), vision.patch_size
    shape = (vision.image_size // patch) ** 2, sizes.hidden_size

    def block() -> list[Layer]:
        attention = Attention(sizes, NO_ROPE, sees_ahead=True, bias=True, out="self_attn.out_proj")
        names: dict[str, Any] = {"up": ["mlp.fc1"], "down": "mlp.fc2"}
        return [
            attention,
            Mlp(sizes, activation=vision.hidden_act, bias=True, gated=False, **names),
        ]

    embeddings, kernel = f"{module}.embeddings", (3, patch, patch)
    return Tower(
        sizes,
        block,
        BlockForm(layer_norm(vision), ("layer_norm1", "layer_norm2")),
        blocks=f"{module}.encoder.layers",
        patches=linear(
            f"{embeddings}.patch_embedding",
            3 * patch**2,
            sizes.hidden_size,
            bias=True,
            kernel=kernel,
        ),
        positions=LearnedPositions(
            FloatTensor(f"{embeddings}.position_embedding.weight", shape), by_place
        ),
        **options,
    )
