"""Why turbo4's and turbo3's keys have their form: python -m benchmarks.key_forms.

Each form replaces the keys in transformers' own model, at equal bits and with exact values.
"""

import math
from functools import partial

import torch
from torch.nn import functional
from transformers import AttentionInterface, AutoModelForCausalLM

from benchmarks.perplexity import prose
from benchmarks.step import CHUNK
from kvrelay.runtime.flags import DEFAULT_MODEL
from kvrelay_kernels.quantized_kv.code import Code, KvQuant, Scaling, codes_for
from kvrelay_kernels.quantized_kv.tables import lloyd_max, rotation

PASSAGES = 8


def through(code, keys):
    return code.decode(code.encode(keys))


def plain(bits, scaling, keys):
    dims = keys.shape[1]
    return through(Code(dims, [lloyd_max(bits)], 2, scaling, rotation(dims, "keys")), keys)


def with_qjl(bits, keys):
    """The paper's: one bit fewer, and the signs of a random projection of what is left."""
    coarse, dims = plain(bits - 1, Scaling.RMS, keys), keys.shape[1]
    left, projection = keys - coarse, rotation(dims, "residual")
    signs = (left @ projection).sign() @ projection.T
    return coarse + math.sqrt(math.pi / 2 / dims) * left.norm(dim=1, keepdim=True) * signs


def shipped(bits, keys):
    return through(codes_for(KvQuant(bits), keys.shape[1])[0], keys)


@torch.no_grad()
def main():
    model = AutoModelForCausalLM.from_pretrained(DEFAULT_MODEL, dtype=torch.float32)
    tokens = torch.tensor([passage[:CHUNK] for passage in prose(DEFAULT_MODEL)[:PASSAGES]])

    def logprobs(form):
        def attend(module, queries, keys, values, mask, scaling, **_):
            keys = form(keys.flatten(0, 2)).view_as(keys)
            options = {"is_causal": True, "scale": scaling, "enable_gqa": True}
            mixed = functional.scaled_dot_product_attention(queries, keys, values, **options)
            return mixed.transpose(1, 2), None

        AttentionInterface.register("recoded", attend)
        model.set_attn_implementation("recoded")
        return model(tokens).logits.log_softmax(-1).flatten(0, 1)

    exact = logprobs(lambda keys: keys)
    for bits in (4, 3):
        for name, form in {
            "with a QJL bit": partial(with_qjl, bits),
            "plain": partial(plain, bits, Scaling.RMS),
            "plain, with an unbiased scale": partial(plain, bits, Scaling.UNBIASED),
            "outliers apart, with unbiased scales": partial(shipped, bits),
        }.items():
            apart = functional.kl_div(logprobs(form), exact, reduction="batchmean", log_target=True)
            print(f"{bits} bits, {name}: KL divergence {apart:.3f}")


if __name__ == "__main__":
    main()
